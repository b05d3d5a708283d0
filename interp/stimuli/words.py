"""One word in two sentences: the items of word-sense studies, and their files.

A file gives the word's place by its form, by its index among the words, or by its characters. The *form* is the word as
the sentence spells it, such as "ran" for the lemma "run". A `side` is "first" or "second".
"""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from difflib import SequenceMatcher
from itertools import dropwhile
from os import PathLike
from pathlib import Path
from typing import Any

from interp.arguments import checked
from interp.errors import InputError
from interp.stimuli import formats, tables
from interp.stimuli.formats import FilePath, Quotes, as_text
from interp.stimuli.items import Items, Range
from interp.stimuli.pairs import STRAIGHT_QUOTES, Pair, Pairs
from interp.stimuli.records import Schema
from interp.stimuli.tables import ALREADY_READ, ENCODING_IDLE, QUOTES_IDLE, Row, TableLike
from interp.stimuli.word_edits import LETTER

_WORD_PAIRS = Schema(
    required={"word": ("lemma",), "first": ("sentence1",), "second": ("sentence2",)},
    optional={
        "id": (),
        "group": (),
        "human": ("mean_relatedness",),
        "same": (),
        "form": ("string",),
        **{f"{side}_{part}": () for side in ("first", "second") for part in ("form", "index")},
        "first_start": ("start1",),
        "first_end": ("end1",),
        "first_range": ("ranges1",),
        "second_start": ("start2",),
        "second_end": ("end2",),
        "second_range": ("ranges2",),
    },
)
_SAME_LABELS = {
    **dict.fromkeys(("t", "true", "1", "y", "yes", "same"), True),
    **dict.fromkeys(("f", "false", "0", "n", "no", "different"), False),
}
_WIC_LINE = re.compile(r"([^\t]+)\t([^\t]+)\t *(\d+)-(\d+) *\t([^\t]+)\t([^\t]+)")
_SIDES = ("first", "second")
# The name of the word's span, once word pairs have become pairs.
WORD_SPAN = "word"
# A letter of a script that puts spaces between words. Thai, kana and Han have no boundaries to match.
# Unlike in notation.UNSPACED, Tibetan is not among them, since it marks the ends of its syllables.
# This is slow to compile, so it is never made part of a pattern for one word.
_SPACED_LETTER = re.compile(rf"(?![\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]){LETTER}")
_WORD = re.compile(rf"(?:{_SPACED_LETTER.pattern})+")
# Other ways to count characters, each with what must be added to a start and to an end to give Python's.
_OTHER_CONVENTIONS = {
    "ends name the word's last character": (0, 1),
    "starts and ends count from 1": (-1, -1),
    "starts count from 1, and ends name the word's last character": (-1, 0),
}


@dataclass(frozen=True)
class WordPair:
    """A word, two sentences, and the range of characters where it stands in each.

    `human` is how related people found its two senses, and `same` whether they are one. The rest is as in `Pair`.
    """

    id: str
    word: str
    first: str
    second: str
    first_span: Range
    second_span: Range
    human: float | None = None
    same: bool | None = None
    group: str = ""
    extra: Mapping[str, str] = field(default_factory=dict, hash=False)
    where: str = field(default="", compare=False, repr=False)
    numbered: bool = field(default=False, compare=False, repr=False)
    read_as: Mapping[str, str] = field(default_factory=dict, compare=False, repr=False)
    unused: tuple[str, ...] = field(default=(), compare=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "group", self.group or self.word.casefold())

    def record(self) -> dict[str, Any]:
        """Write the pair as a row of a word-pair file. Forms and starts appear only where they are needed."""
        row: dict[str, Any] = {"id": self.id, "group": self.group, "word": self.word}
        row |= {"first": self.first, "second": self.second}
        row |= {name: value for name, value in (("human", self.human), ("same", self.same)) if value is not None}
        for side, text, span in (("first", self.first, self.first_span), ("second", self.second, self.second_span)):
            form = text[slice(*span)]
            if _places_of(text, self.word) != [span]:
                row[f"{side}_form"] = form
                if _places_of(text, form) != [span]:
                    row[f"{side}_start"] = span[0]
        return row | {name: text for name, text in self.extra.items() if name not in row}


class WordPairs(Items[WordPair]):
    """Word pairs. Index by position, slice or mask; `filter` by column; join with `+`."""

    def to_pairs(self) -> Pairs:
        """Make the first sentence of each the clean text and the second the corrupt one, with the span "word"."""
        pairs = []
        for pair in self:
            forms = pair.first[slice(*pair.first_span)], pair.second[slice(*pair.second_span)]
            judged = {
                name: str(value) for name, value in (("human", pair.human), ("same", pair.same)) if value is not None
            }
            pairs.append(
                Pair(
                    id=pair.id,
                    clean=pair.first,
                    corrupt=pair.second,
                    group=pair.group,
                    kind="sentence",
                    spans={WORD_SPAN: forms},
                    span_starts={WORD_SPAN: (pair.first_span[0], pair.second_span[0])},
                    extra={"word": pair.word, **judged, **pair.extra},
                    where=pair.where,
                    numbered=pair.numbered,
                    read_as=pair.read_as,
                    unused=pair.unused,
                )
            )
        return Pairs(pairs)


@checked(encoding=ENCODING_IDLE, quotes=QUOTES_IDLE, **dict.fromkeys(("columns", "labels"), ALREADY_READ))
def read_word_pairs(
    source: TableLike | WordPairs,
    *,
    columns: Mapping[str, Any] | None = None,
    encoding: str = "utf-8",
    labels: FilePath | None = None,
    quotes: Quotes = "csv",
) -> WordPairs:
    """Read `word, first, second` rows, or the files of RAW-C, WiC or MCL-WiC.

    Args:
        source: a file, a DataFrame or a list of dicts.
        columns: maps our names to the file's, as in `{"word": "target"}`.
        encoding: that of a text file.
        labels: a file like WiC's or MCL-WiC's gold labels. By default, the one that lies beside their data.
        quotes: "text" reads the quotes in a CSV or TSV file as part of its texts.
    Returns: `WordPairs`, for `similarity`, `rate` and `sweep`. They are indexed, filtered and saved as `Pairs` are.
    Example:
        >>> interp.read_word_pairs([{"word": "bank", "first": "The bank closed.", "second": "The bank was muddy."}])
    """
    if isinstance(source, WordPairs):
        return source
    path = formats.existing_file(source) if isinstance(source, str | PathLike) else None
    rows = _wic_rows(path, encoding) if path else []
    if path and labels is None and (rows or path.suffix == ".data"):
        # WiC keeps the labels of dev.data.txt in dev.gold.txt, and MCL-WiC those of dev.en-en.data in dev.en-en.gold.
        gold = path.with_name(re.sub(r"\.data(\.txt)?$", r".gold\1", path.name))
        labels = gold if gold != path and gold.exists() else None
    rows = tables.with_ids(rows or tables.read_rows(source, _WORD_PAIRS, columns, encoding, quotes))
    _require_offsets_from_zero(rows)
    if labels is not None:
        rows = _with_labels(rows, formats.existing_file(labels), encoding)
    return WordPairs(
        WordPair(
            id=row.label("id"),
            word=row.required_label("word"),
            first=row.text("first"),
            second=row.text("second"),
            first_span=_word_span(row, "first"),
            second_span=_word_span(row, "second"),
            human=human,
            same=_same(row),
            group=row.label("group"),
            extra=row.extra,
            where=row.where,
            numbered=row.numbered,
            read_as=row.read_as,
            unused=row.unused,
        )
        for row, human in zip(rows, tables.read_numbers(rows, "human"), strict=True)
    )


def _wic_rows(path: Path, encoding: str) -> list[Row]:
    """Read a file in WiC's layout, which has no header and no quoting. Any other file gives no rows."""
    if path.suffix.lower() not in (".txt", ".tsv"):
        return []
    # Lines with fewer than three cells at the top are titles.
    lines = list(dropwhile(lambda line: line.count("\t") < 2, formats.filled_lines(formats.read_text(path, encoding))))
    if not lines or not _WIC_LINE.fullmatch(lines[0]):
        return []
    formats.require_few_rows(path.name, len(lines))
    rows = []
    for number, line in enumerate(lines, 1):
        where = f"{path.name}, row {number}"
        if not (match := _WIC_LINE.fullmatch(line)):
            raise InputError(
                f"{where}: expected WiC's five cells between tabs: the word, its part of speech, "
                "two word indices such as 2-1, and two sentences."
            )
        word, pos, i, j, first, second = map(_unquote, match.groups())
        cells = {"word": word, "first": first, "second": second, "first_index": i, "second_index": j}
        rows.append(Row(number, where, cells, {"pos": pos}))
    return rows


def _unquote(cell: str) -> str:
    """WiC quotes nothing, but a spreadsheet that saves it again quotes the cells that hold a quote."""
    quoted = re.fullmatch(r'"((?:[^"]*"")+[^"]*)"', cell.strip())
    return quoted[1].replace('""', '"') if quoted else cell.strip()


def _with_labels(rows: list[Row], path: Path, encoding: str) -> list[Row]:
    """Fill in "same" from a T or F a line, or from MCL-WiC's JSON, like [{"id": "dev.en-en.0", "tag": "T"}]."""
    name, text = path.name, formats.read_text(path, encoding)
    labels = text.split()
    if formats.looks_like_json(path, text):
        tags = {}
        for _, value in formats.json_values(name, text):
            for entry in value if isinstance(value, list) else [value]:
                if not isinstance(entry, dict) or not {"id", "tag"} <= set(entry):
                    raise InputError(f'{name}: a label in JSON needs an "id" and a "tag". Or give one T or F a line.')
                tags[as_text(entry["id"])] = as_text(entry["tag"])
        if unlabelled := [row for row in rows if row.label("id") not in tags]:
            raise unlabelled[0].error(f"{name} has no label with this id. Give the labels of these pairs with labels=.")
        labels = [tags[row.label("id")] for row in rows]
    if len(labels) != len(rows):
        raise InputError(f"{name} has {len(labels)} labels for {len(rows)} pairs. Give one T or F a line.")
    return [replace(row, cells={**row.cells, "same": label}) for row, label in zip(rows, labels, strict=True)]


def _same(row: Row) -> bool | None:
    label = row.label("same")
    if label and label.casefold() not in _SAME_LABELS:
        raise row.error(f'the label "{label}" for "same" is neither true nor false. Write T or F.')
    return _SAME_LABELS.get(label.casefold())


def _word_span(row: Row, side: str) -> Range:
    """Find the word's characters, from the most exact of the row's columns."""
    if (span := _stated_span(row, side)) is not None:
        return _checked_span(row, side, span)
    if (start := _whole_number(row, f"{side}_start")) is not None:
        return _span_starting_at(row, side, start)
    sentence, form = row.text(side), _form(row, side)
    places = _places_of(sentence, form)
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


def _places_of(sentence: str, form: str) -> list[Range]:
    """Find where a form stands as a whole word, in any letter case."""
    # A lookahead also finds a match that overlaps an earlier one, which may have been part of a longer word.
    matches = re.finditer(f"(?=({_spellings(form)}))", sentence.translate(STRAIGHT_QUOTES), re.IGNORECASE)
    spans = [match.span(1) for match in matches]
    return [span for span in spans if not _is_inside_a_word(sentence, *span)]


def _require_offsets_from_zero(rows: Sequence[Row]) -> None:
    """Refuse starts and ends that would give more whole words if they were counted in another way.

    This judges all rows together, because one row may rightly name part of a word, such as a stem after a prefix.
    """
    spans = [(row, side, span) for row in rows for side in _SIDES if (span := _stated_span(row, side))]
    doubtful = [(row, side, span) for row, side, span in spans if not _looks_right(row, side, *span)]
    for convention, (to_start, to_end) in _OTHER_CONVENTIONS.items():
        right = sum(_looks_right(row, side, start + to_start, end + to_end) for row, side, (start, end) in spans)
        if right > len(spans) - len(doubtful):
            row, side, (start, end) = doubtful[0]
            raise row.error(
                f'characters {start} to {end} of "{side}" are "{row.text(side)[start:end]}". It looks as though '
                f"{convention}. Count from 0, and give as the end the character after the word."
            )


def _looks_right(row: Row, side: str, start: int, end: int) -> bool:
    sentence = row.text(side)
    if not 0 <= start < end <= len(sentence):
        return False
    excerpt = sentence[start:end]
    if _is_spelt(_form(row, side), excerpt):
        return True
    return not _is_inside_a_word(sentence, start, end) and all(map(_SPACED_LETTER.match, (excerpt[0], excerpt[-1])))


def _stated_form(row: Row, side: str) -> str:
    return row.label(f"{side}_form") or row.label("form")


def _form(row: Row, side: str) -> str:
    return _stated_form(row, side) or row.required_label("word")


def _is_inside_a_word(sentence: str, *edges: int) -> bool:
    """Whether any of these places between characters has a letter on both sides."""
    letter = _SPACED_LETTER.match
    return any(edge > 0 and letter(sentence, edge - 1) and letter(sentence, edge) for edge in edges)


def _is_spelt(form: str, excerpt: str) -> bool:
    return bool(re.fullmatch(_spellings(form), excerpt.translate(STRAIGHT_QUOTES), re.IGNORECASE))


def _spellings(form: str) -> str:
    """Make a pattern for the form, whether its accents are characters of their own or not."""
    form = form.translate(STRAIGHT_QUOTES)
    spellings = dict.fromkeys([unicodedata.normalize("NFD", form), unicodedata.normalize("NFC", form)])
    return f"(?:{'|'.join(map(re.escape, spellings))})"


def _whole_number(row: Row, name: str) -> int | None:
    cell = row.label(name)
    if cell and not re.fullmatch(r"\d{1,9}([.,]0+)?", cell):
        raise row.error(f'"{name}" is "{cell}". Give a whole number, counting from 0.')
    return int(re.split("[.,]", cell)[0]) if cell else None


def _stated_span(row: Row, side: str) -> Range | None:
    """Give the word's start and end, if the row states both."""
    if ranges := row.label(f"{side}_range"):
        return _span_of_ranges(row, side, ranges)
    start, end = (_whole_number(row, f"{side}_{edge}") for edge in ("start", "end"))
    if end is None:
        return None
    if start is None:
        raise row.error(f"{side}_end is {end}, but there is no {side}_start. Give both, or only the start.")
    return start, end


def _span_of_ranges(row: Row, side: str, cell: str) -> Range:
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


def _checked_span(row: Row, side: str, span: Range) -> Range:
    sentence, form = row.text(side), _stated_form(row, side)
    start, end = span
    if end > len(sentence) or not sentence[start:end].strip():
        raise row.error(
            f'characters {start} to {end} are no word of "{side}", which has {len(sentence)} characters. '
            f"Correct {side}_start and {side}_end."
        )
    excerpt = sentence[start:end]
    if form and not _is_spelt(form, excerpt.strip()):
        raise row.error(f'characters {start} to {end} of "{side}" are "{excerpt}", not "{form}". Correct one of them.')
    # Part of one word may be a stem. Parts of two words, or a part and a space, mean that the sentence has shifted.
    if (
        _is_inside_a_word(sentence, start, end)
        and not _WORD.fullmatch(excerpt)
        and not _is_spelt(_form(row, side), excerpt)
    ):
        raise row.error(
            f'characters {start} to {end} of "{side}" are "{excerpt}", which cuts through a word. '
            f"Correct {side}_start and {side}_end, or if that is meant, give it as {side}_form too."
        )
    return start + len(excerpt) - len(excerpt.lstrip()), start + len(excerpt.rstrip())


def _span_starting_at(row: Row, side: str, start: int) -> Range:
    """A form is taken letter for letter. A lemma stands for the whole word that starts there."""
    sentence, form = row.text(side), _form(row, side)
    is_lemma = not _stated_form(row, side)
    if match := re.match(_spellings(form), sentence[start:].translate(STRAIGHT_QUOTES), re.IGNORECASE):
        end = start + match.end()
        while is_lemma and _is_inside_a_word(sentence, end):
            end += 1
        return start, end
    if is_lemma and (inflected := _inflected_at(sentence, form, start)):
        return inflected
    raise row.error(
        f'"{form}" does not start at character {start} of "{side}". Correct {side}_start, which counts from 0. '
        f"If the word has another form there, give that as {side}_form, or its end as {side}_end."
    )


def _inflected_at(sentence: str, lemma: str, start: int) -> Range | None:
    """Give the word at `start`, such as "ran" for "run", if no word of the sentence is more like the lemma."""
    words = {match.start(): match[0] for match in _WORD.finditer(sentence)}
    if start not in words or not _WORD.fullmatch(lemma) or words[start][0].casefold() != lemma[0].casefold():
        return None
    likeness = {at: SequenceMatcher(None, lemma.casefold(), word.casefold()).ratio() for at, word in words.items()}
    return (start, start + len(words[start])) if likeness[start] == max(likeness.values()) else None


def _indexed_span(row: Row, side: str, index: int, places: list[Range]) -> Range:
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
    if bare is None or _stated_form(row, side) or (beside and bare.group()[0].lower() != row.label("word")[0].lower()):
        raise row.error(
            f'{side}_index is {index}, which points at "{word.group()}" and not at the word. '
            f"Count words from 0, or give the form there as {side}_form."
        )
    return word.start() + bare.start(), word.start() + bare.end()
