"""One word in two sentences: the items of word-sense studies, and their files."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import dropwhile
from os import PathLike
from pathlib import Path
from typing import Any

from interp.arguments import checked
from interp.errors import InputError
from interp.stimuli.formats import FilePath, existing_file, read_text
from interp.stimuli.items import Items
from interp.stimuli.schema import Schema
from interp.stimuli.tables import ALREADY_READ, ENCODING_IDLE, Row, Source, numbers, read_rows, with_ids
from interp.stimuli.word_places import places_of, word_span

# The reading of a word pair that averages several others.
BLEND = "blend"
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
    # Whether the id is only a row's number, which does not say what item this is.
    numbered: bool = field(default=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "group", self.group or self.word.casefold())

    def record(self) -> dict[str, Any]:
        """The pair as a row of a word-pair file. Forms and starts appear only where they are needed."""
        names = ("id", "group", "word", "first", "second", "human", "same")
        row = {name: value for name in names if (value := getattr(self, name)) is not None}
        for side, text, span in (("first", self.first, self.first_span), ("second", self.second, self.second_span)):
            form = text[slice(*span)]
            if places_of(text, self.word) != [span]:
                row[f"{side}_form"] = form
                if places_of(text, form) != [span]:
                    row[f"{side}_start"] = span[0]
        return row | {name: text for name, text in self.extra.items() if name not in row}


class WordPairs(Items[WordPair]):
    """Word pairs. Index by position, slice or mask; `filter` by column; join with `+`."""


@checked(encoding=ENCODING_IDLE, **dict.fromkeys(("columns", "labels"), ALREADY_READ))
def read_word_pairs(
    source: Source | WordPairs,
    *,
    columns: Mapping[str, Any] | None = None,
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
            first_span=word_span(row, "first"),
            second_span=word_span(row, "second"),
            human=human,
            same=_same(row),
            group=row.label("group"),
            extra=row.extra,
            where=row.where,
            numbered=row.numbered,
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
