"""Where a word stands in its sentence: by its form, its index or its characters."""

import re
import unicodedata
from collections.abc import Sequence
from difflib import SequenceMatcher

from interp.stimuli.pairs import STRAIGHT_QUOTES
from interp.stimuli.tables import Row
from interp.stimuli.word_edits import LETTER

Span = tuple[int, int]
SIDES = ("first", "second")
# A letter of a script that puts spaces between words. Thai, kana and Han have no boundaries to match.
# It is slow to compile, so it is never made part of a pattern for one word.
_LETTER = re.compile(rf"(?![\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]){LETTER}")
_WORD = re.compile(rf"(?:{_LETTER.pattern})+")
# Other ways to count characters, each with what must be added to a start and to an end to give Python's.
_OTHER_COUNTS = {
    "ends name the word's last character": (0, 1),
    "starts and ends count from 1": (-1, -1),
    "starts count from 1, and ends name the word's last character": (-1, 0),
}


def word_span(row: Row, side: str) -> Span:
    """Find the word's characters in the row's sentence `side`, which is "first" or "second"."""
    if (span := _given_span(row, side)) is not None:
        return _checked_span(row, side, span)
    if (start := _whole_number(row, f"{side}_start")) is not None:
        return _span_from(row, side, start)
    sentence, form = row.text(side), _form(row, side)
    places = places_of(sentence, form)
    if (index := _whole_number(row, f"{side}_index")) is not None:
        return _indexed_span(row, side, index, places)
    if not places:
        raise row.error(
            f'the word "{form}" is not in the {side} sentence, "{sentence[:80]}". '
            f"Give its form there as {side}_form, or its place (from 0) as {side}_index."
        )
    if len(places) > 1:
        raise row.error(
            f'the word "{form}" stands in the {side} sentence {len(places)} times. '
            f"Give the place of the one you mean (counting words from 0) as {side}_index."
        )
    return places[0]


def places_of(sentence: str, form: str) -> list[Span]:
    """Find where a form stands as a whole word, in any letter case."""
    # A lookahead also finds a match that overlaps an earlier one, which may have been part of a longer word.
    matches = re.finditer(f"(?=({_spellings(form)}))", sentence.translate(STRAIGHT_QUOTES), re.IGNORECASE)
    spans = [found.span(1) for found in matches]
    return [span for span in spans if not any(_is_inside_a_word(sentence, edge) for edge in span)]


def require_pythons_count(rows: Sequence[Row]) -> None:
    """Refuse starts and ends that would give more whole words if they were counted in another way.

    This judges all rows together, because one row may rightly name part of a word, such as a stem after a prefix.
    """
    given = [(row, side, span) for row in rows for side in SIDES if (span := _given_span(row, side))]
    doubtful = [(row, side, span) for row, side, span in given if not _looks_right(row, side, *span)]
    for count, (to_start, to_end) in _OTHER_COUNTS.items():
        right = sum(_looks_right(row, side, start + to_start, end + to_end) for row, side, (start, end) in given)
        if right > len(given) - len(doubtful):
            row, side, (start, end) = doubtful[0]
            raise row.error(
                f'characters {start} to {end} of "{side}" are "{row.text(side)[start:end]}". It looks as though '
                f"{count}. Count from 0, and give as the end the character after the word."
            )


def _looks_right(row: Row, side: str, start: int, end: int) -> bool:
    sentence = row.text(side)
    if not 0 <= start < end <= len(sentence):
        return False
    found = sentence[start:end]
    if _is_spelt(_form(row, side), found):
        return True
    is_cut = _is_inside_a_word(sentence, start) or _is_inside_a_word(sentence, end)
    return not is_cut and bool(_LETTER.match(found[0]) and _LETTER.match(found[-1]))


def _given_form(row: Row, side: str) -> str:
    return row.label(f"{side}_form") or row.label("form")


def _form(row: Row, side: str) -> str:
    return _given_form(row, side) or row.required_label("word")


def _is_inside_a_word(sentence: str, edge: int) -> bool:
    return edge > 0 and bool(_LETTER.match(sentence, edge - 1) and _LETTER.match(sentence, edge))


def _is_spelt(form: str, found: str) -> bool:
    return bool(re.fullmatch(_spellings(form), found.translate(STRAIGHT_QUOTES), re.IGNORECASE))


def _spellings(form: str) -> str:
    """A pattern for the form, whether its accents are characters of their own or not."""
    form = form.translate(STRAIGHT_QUOTES)
    spellings = dict.fromkeys([unicodedata.normalize("NFD", form), unicodedata.normalize("NFC", form)])
    return f"(?:{'|'.join(map(re.escape, spellings))})"


def _whole_number(row: Row, name: str) -> int | None:
    cell = row.label(name)
    if cell and not re.fullmatch(r"\d{1,9}([.,]0+)?", cell):
        raise row.error(f'"{name}" is "{cell}". Give a whole number, counting from 0.')
    return int(re.split("[.,]", cell)[0]) if cell else None


def _given_span(row: Row, side: str) -> Span | None:
    """The start and the end, where the row gives both."""
    if ranges := row.label(f"{side}_range"):
        return _span_of_ranges(row, side, ranges)
    start, end = (_whole_number(row, f"{side}_{edge}") for edge in ("start", "end"))
    if end is None:
        return None
    if start is None:
        raise row.error(f"{side}_end is {end}, but there is no {side}_start. Give both, or only the start.")
    return start, end


def _span_of_ranges(row: Row, side: str, cell: str) -> Span:
    """Read "4-10", or "4-8,9-11" for a phrase."""
    if not re.fullmatch(r"\d{1,9}-\d{1,9}(, *\d{1,9}-\d{1,9})*", cell):
        raise row.error(f'{side}_range is "{cell}". Give the word\'s start and its end, as in 4-10.')
    start, *inner, end = map(int, re.findall(r"\d+", cell))
    for gap_start, gap_end in zip(inner[::2], inner[1::2], strict=True):
        if gap_end < gap_start or row.text(side)[gap_start:gap_end].strip():
            raise row.error(
                f'{side}_range is "{cell}", so the word is in parts with other words between them. '
                "A word is read in one place. Keep one of the ranges, or remove the row."
            )
    return start, end


def _checked_span(row: Row, side: str, span: Span) -> Span:
    sentence, form = row.text(side), _given_form(row, side)
    start, end = span
    if end > len(sentence) or not sentence[start:end].strip():
        raise row.error(
            f'characters {start} to {end} are no word of "{side}", which has {len(sentence)} characters. '
            f"Correct {side}_start and {side}_end."
        )
    found = sentence[start:end]
    if form and not _is_spelt(form, found.strip()):
        raise row.error(f'characters {start} to {end} of "{side}" are "{found}", not "{form}". Correct one of them.')
    # Part of one word may be a stem. Parts of two words, or a part and a space, mean that the sentence has shifted.
    is_cut = _is_inside_a_word(sentence, start) or _is_inside_a_word(sentence, end)
    if is_cut and not _WORD.fullmatch(found) and not _is_spelt(_form(row, side), found):
        raise row.error(
            f'characters {start} to {end} of "{side}" are "{found}", which cuts through a word. '
            f"Correct {side}_start and {side}_end, or if that is meant, give it as {side}_form too."
        )
    return start + len(found) - len(found.lstrip()), start + len(found.rstrip())


def _span_from(row: Row, side: str, start: int) -> Span:
    """A form is taken letter for letter. A lemma stands for the whole word that starts there."""
    sentence, form = row.text(side), _form(row, side)
    is_lemma = not _given_form(row, side)
    if found := re.match(_spellings(form), sentence[start:].translate(STRAIGHT_QUOTES), re.IGNORECASE):
        end = start + found.end()
        while is_lemma and _is_inside_a_word(sentence, end):
            end += 1
        return start, end
    if is_lemma and (inflected := _inflected_at(sentence, form, start)):
        return inflected
    raise row.error(
        f'"{form}" does not start at character {start} of "{side}". Correct {side}_start, which counts from 0. '
        f"If the word has another form there, give that as {side}_form, or its end as {side}_end."
    )


def _inflected_at(sentence: str, lemma: str, start: int) -> Span | None:
    """The word at `start`, such as "ran" for "run", if no word of the sentence is more like the lemma."""
    words = {found.start(): found[0] for found in _WORD.finditer(sentence)}
    if start not in words or not _WORD.fullmatch(lemma) or words[start][0].casefold() != lemma[0].casefold():
        return None
    likeness = {at: SequenceMatcher(None, lemma.casefold(), word.casefold()).ratio() for at, word in words.items()}
    return (start, start + len(words[start])) if likeness[start] == max(likeness.values()) else None


def _indexed_span(row: Row, side: str, index: int, places: list[Span]) -> Span:
    words = list(re.finditer(r"\S+", row.text(side)))
    if index >= len(words):
        raise row.error(f"{side}_index is {index}, but the sentence has {len(words)} words. Count from 0.")
    word = words[index]
    for place in places:
        if word.start() <= place[0] < word.end():
            return place
    # An index may point at an inflected form. But where the word stands as it is just beside an unrelated
    # one, the file most likely counts from 1.
    bare = re.search(f"{LETTER}(.*{LETTER})?", word.group())
    beside = index > 0 and any(words[index - 1].start() <= start < word.start() for start, _ in places)
    if bare is None or _given_form(row, side) or (beside and bare.group()[0].lower() != row.label("word")[0].lower()):
        raise row.error(
            f'{side}_index is {index}, which points at "{word.group()}" and not at the word. '
            f"Count words from 0, or give the form there as {side}_form."
        )
    return word.start() + bare.start(), word.start() + bare.end()
