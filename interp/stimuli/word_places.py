"""Where a word stands in its sentence: by its form, its index or its first character."""

import re
import unicodedata

from interp.stimuli.edits import LETTER
from interp.stimuli.pairs import STRAIGHT_QUOTES
from interp.stimuli.tables import Row

# A letter of a script that puts spaces between words. Thai, kana and Han have no boundaries to match.
_LETTER = rf"(?![\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]){LETTER}"


def word_span(row: Row, side: str) -> tuple[int, int]:
    sentence, given = row.text(side), row.label(f"{side}_form") or row.label("form")
    form = given or row.required_label("word")
    if (start := _whole_number(row, f"{side}_start")) is not None:
        found = re.match(_spellings(form), sentence[start:].translate(STRAIGHT_QUOTES), re.IGNORECASE)
        if found is None:
            raise row.error(f'"{form}" does not start at character {start} of "{side}". Correct {side}_start.')
        return start, start + found.end()
    places = places_of(sentence, form)
    if (index := _whole_number(row, f"{side}_index")) is not None:
        return _indexed_span(row, side, index, places, exact=bool(given))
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


def places_of(sentence: str, form: str) -> list[tuple[int, int]]:
    """Find where a form stands as a whole word, in any letter case."""
    pattern = _spellings(form)
    before = f"(?<!{_LETTER})" if re.match(_LETTER, form[:1]) else ""
    after = f"(?!{_LETTER})" if re.match(_LETTER, form[-1:]) else ""
    matches = re.finditer(before + pattern + after, sentence.translate(STRAIGHT_QUOTES), re.IGNORECASE)
    return [found.span() for found in matches]


def _spellings(form: str) -> str:
    """A pattern for the form, whether its accents are characters of their own or not."""
    form = form.translate(STRAIGHT_QUOTES)
    spellings = (unicodedata.normalize("NFD", form), unicodedata.normalize("NFC", form))
    return f"(?:{'|'.join(map(re.escape, spellings))})"


def _whole_number(row: Row, name: str) -> int | None:
    cell = row.label(name)
    if cell and not re.fullmatch(r"\d{1,9}([.,]0+)?", cell):
        raise row.error(f'"{name}" is "{cell}". Give a whole number, counting from 0.')
    return int(re.split("[.,]", cell)[0]) if cell else None


def _indexed_span(row: Row, side: str, index: int, places: list[tuple[int, int]], exact: bool) -> tuple[int, int]:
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
    if bare is None or exact or (beside and bare.group()[0].lower() != row.label("word")[0].lower()):
        raise row.error(
            f'{side}_index is {index}, which points at "{word.group()}" and not at the word. '
            f"Count words from 0, or give the form there as {side}_form."
        )
    return word.start() + bare.start(), word.start() + bare.end()
