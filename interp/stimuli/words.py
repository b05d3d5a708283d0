"""One word in two sentences: the items of word-sense studies, and their files."""

import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import dropwhile
from os import PathLike
from pathlib import Path
from typing import Any

from interp.errors import InputError
from interp.stimuli.edits import LETTER
from interp.stimuli.formats import FilePath, existing_file, read_text
from interp.stimuli.items import Items
from interp.stimuli.pairs import STRAIGHT_QUOTES
from interp.stimuli.tables import Row, Schema, Source, numbers, read_rows, with_ids

_WORD_PAIRS = Schema(
    required={"word": ("lemma",), "first": ("sentence1",), "second": ("sentence2",)},
    optional={
        "id": (),
        "group": (),
        "human": ("mean_relatedness",),
        "same": (),
        "form": ("string",),
        **{f"{side}_{part}": () for side in ("first", "second") for part in ("form", "index", "start")},
    },
)
_LABELS = {
    **dict.fromkeys(("t", "true", "1", "y", "yes", "same"), True),
    **dict.fromkeys(("f", "false", "0", "n", "no", "different"), False),
}
_WIC_LINE = re.compile(r"([^\t]+)\t([^\t]+)\t *(\d+)-(\d+) *\t([^\t]+)\t([^\t]+)")
# A letter of a script that puts spaces between words. Thai, kana and Han have no boundaries to match.
_LETTER = rf"(?![\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]){LETTER}"


@dataclass(frozen=True)
class WordPair:
    """A word, two sentences, and the range of characters where it stands in each."""

    id: str
    word: str
    first: str
    second: str
    first_span: tuple[int, int]
    second_span: tuple[int, int]
    human: float | None = None
    same: bool | None = None
    group: str = ""
    extra: Mapping[str, str] = field(default_factory=dict, hash=False)
    where: str = field(default="", compare=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "group", self.group or self.word.casefold())

    def record(self) -> dict[str, Any]:
        """The pair as a row of a word-pair file. Forms and starts appear only where they are needed."""
        names = ("id", "group", "word", "first", "second", "human", "same")
        row = {name: value for name in names if (value := getattr(self, name)) is not None}
        for side, text, span in (
            ("first", self.first, self.first_span),
            ("second", self.second, self.second_span),
        ):
            form = text[slice(*span)]
            if _places(text, self.word) != [span]:
                row[f"{side}_form"] = form
                if _places(text, form) != [span]:
                    row[f"{side}_start"] = span[0]
        return row | {name: text for name, text in self.extra.items() if name not in row}


class WordPairs(Items[WordPair]):
    """Word pairs. Index by position, slice or mask; `filter` by column; join with `+`."""


def read_word_pairs(
    source: Source | WordPairs,
    *,
    columns: Mapping[str, str] | None = None,
    encoding: str = "utf-8",
    labels: FilePath | None = None,
) -> WordPairs:
    """Read `word, first, second` rows, or the files of RAW-C or WiC. `labels` is a file like WiC's gold."""
    if isinstance(source, WordPairs):
        return source
    path = existing_file(source) if isinstance(source, str | PathLike) else None
    rows = _wic_rows(path, encoding) if path else []
    if rows and path and labels is None and path.name.endswith(".data.txt"):
        gold = path.with_name(path.name.removesuffix("data.txt") + "gold.txt")
        labels = gold if gold.exists() else None
    rows = with_ids(rows or read_rows(source, _WORD_PAIRS, columns, encoding))
    if labels is not None:
        rows = _labelled(rows, existing_file(labels), encoding)
    return WordPairs(
        WordPair(
            id=row.label("id"),
            word=row.required_label("word"),
            first=row.text("first"),
            second=row.text("second"),
            first_span=_span(row, "first"),
            second_span=_span(row, "second"),
            human=human,
            same=_same(row),
            group=row.label("group"),
            extra=row.extra,
            where=row.where,
        )
        for row, human in zip(rows, numbers(rows, "human"), strict=True)
    )


def _wic_rows(path: Path, encoding: str) -> list[Row]:
    """The rows of a file in WiC's layout, which has no header and no quoting; none for any other file."""
    if path.suffix.lower() not in (".txt", ".tsv"):
        return []
    lines = [line.strip() for line in read_text(path, encoding).split("\n") if line.strip()]
    lines = list(dropwhile(lambda line: line.count("\t") < 2, lines))  # Titles.
    if not lines or not _WIC_LINE.fullmatch(lines[0]):
        return []
    rows = []
    for number, line in enumerate(lines, 1):
        where = f"{path.name}, row {number}"
        if not (found := _WIC_LINE.fullmatch(line)):
            raise InputError(
                f"{where}: expected WiC's five cells between tabs: the word, its part of speech, "
                "two word indices such as 2-1, and two sentences."
            )
        word, pos, i, j, first, second = map(_unquoted, found.groups())
        cells = {"word": word, "first": first, "second": second, "first_index": i, "second_index": j}
        rows.append(Row(number, where, cells, {"pos": pos}))
    return rows


def _unquoted(cell: str) -> str:
    """WiC quotes nothing, but a spreadsheet that saves it again quotes the cells that hold a quote."""
    quoted = re.fullmatch(r'"((?:[^"]*"")+[^"]*)"', cell := cell.strip())
    return quoted[1].replace('""', '"') if quoted else cell


def _labelled(rows: list[Row], path: Path, encoding: str) -> list[Row]:
    labels = read_text(path, encoding).split()
    if len(labels) != len(rows):
        raise InputError(f"{path.name} has {len(labels)} labels for {len(rows)} pairs. Give one T or F a line.")
    return [replace(row, cells={**row.cells, "same": label}) for row, label in zip(rows, labels, strict=True)]


def _same(row: Row) -> bool | None:
    label = row.label("same")
    if label and label.casefold() not in _LABELS:
        raise row.error(f'the label "{label}" for "same" is neither true nor false. Write T or F.')
    return _LABELS.get(label.casefold())


def _spellings(form: str) -> str:
    """A pattern for the form, whether its accents are characters of their own or not."""
    form = form.translate(STRAIGHT_QUOTES)
    spellings = (unicodedata.normalize("NFD", form), unicodedata.normalize("NFC", form))
    return f"(?:{'|'.join(map(re.escape, spellings))})"


def _places(sentence: str, form: str) -> list[tuple[int, int]]:
    """Where a form stands as a whole word, in any letter case."""
    pattern = _spellings(form)
    before = f"(?<!{_LETTER})" if re.match(_LETTER, form[:1]) else ""
    after = f"(?!{_LETTER})" if re.match(_LETTER, form[-1:]) else ""
    matches = re.finditer(before + pattern + after, sentence.translate(STRAIGHT_QUOTES), re.IGNORECASE)
    return [found.span() for found in matches]


def _whole_number(row: Row, name: str) -> int | None:
    cell = row.label(name)
    if cell and not re.fullmatch(r"\d{1,9}([.,]0+)?", cell):
        raise row.error(f'"{name}" is "{cell}". Give a whole number, counting from 0.')
    return int(re.split("[.,]", cell)[0]) if cell else None


def _span(row: Row, side: str) -> tuple[int, int]:
    sentence, given = row.text(side), row.label(f"{side}_form") or row.label("form")
    form = given or row.required_label("word")
    if (start := _whole_number(row, f"{side}_start")) is not None:
        found = re.match(_spellings(form), sentence[start:].translate(STRAIGHT_QUOTES), re.IGNORECASE)
        if found is None:
            raise row.error(f'"{form}" does not start at character {start} of "{side}". Correct {side}_start.')
        return start, start + found.end()
    places = _places(sentence, form)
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
