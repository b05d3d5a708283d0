"""Read plain texts: a line each, or a table's `text` column."""

from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd

from interp.arguments import Idle, checked
from interp.errors import InputError
from interp.stimuli import formats
from interp.stimuli.formats import FilePath, Quotes, existing_file, read_text, require_text, require_within
from interp.stimuli.pairs import Pair
from interp.stimuli.records import PLAIN_TEXT, file_records
from interp.stimuli.regions import Regions
from interp.stimuli.schema import Schema
from interp.stimuli.tables import ENCODING_IDLE, QUOTES_IDLE, TableLike, read_rows
from interp.stimuli.words import WordPair

_TEXTS = Schema(required={"text": ("sentence",)}, optional={}, of_texts="text")


def _has_no_columns(source: TableLike) -> bool:
    if isinstance(source, str | PathLike):
        return str(source).lower().endswith(".txt")
    return isinstance(source, Sequence) and not any(isinstance(entry, Mapping) for entry in source)


def holds_plain_texts(path: FilePath, encoding: str = "utf-8") -> bool:
    """Whether a file has texts and no columns: a `.txt` file, or a JSON list of strings."""
    if str(path).lower().endswith(".txt"):
        return True
    if "json" not in Path(path).suffix.lower():
        return False
    records = file_records(existing_file(path), _TEXTS, {}, encoding, "csv")
    return any(PLAIN_TEXT in record for record in records)


@checked(
    encoding=ENCODING_IDLE,
    quotes=QUOTES_IDLE,
    columns=Idle(lambda call: _has_no_columns(call["source"]), "these texts are not in columns"),
)
def read_texts(
    source: TableLike, *, columns: Mapping[str, Any] | None = None, encoding: str = "utf-8", quotes: Quotes = "csv"
) -> list[str]:
    """The lines of a `.txt` file, a table's `text` column, a list of texts (also as JSON), or the sides of pairs.

    Args:
        source: a file, a DataFrame, a list, or items that were read already. A side that repeats is given once.
        columns: names the table's column of texts, as in `{"text": "utterance"}`.
        encoding: that of a text file.
        quotes: "text" reads the quotes in a CSV or TSV file as part of its cells.
    """
    entries: Any = [text.text for text in source] if isinstance(source, Regions) else source
    if isinstance(source, str | PathLike) and str(source).lower().endswith(".txt"):
        path = existing_file(source)
        entries = [line.strip() for line in read_text(path, encoding).split("\n") if line.strip()]
        require_within(path.name, len(entries), formats.MAX_ROWS, "rows")
    elif not isinstance(source, str | PathLike | pd.DataFrame | Mapping):
        entries = list(entries)
    if not isinstance(entries, list) or any(isinstance(entry, Mapping) for entry in entries):
        return [row.text("text") for row in read_rows(entries, _TEXTS, columns, encoding, quotes)]
    if not entries:
        raise InputError("There are no texts.")
    require_within("The list", len(entries), formats.MAX_ROWS, "rows")
    if not all(isinstance(entry, str) for entry in entries):
        if strays := [entry for entry in entries if not isinstance(entry, Pair | WordPair)]:
            raise InputError(f"Give only texts, or only pairs. The list has {strays[0]!r:.60} among them.")
        sides = ((e.clean, e.corrupt) if isinstance(e, Pair) else (e.first, e.second) for e in entries)
        return list(dict.fromkeys(text for both in sides for text in both))
    for number, text in enumerate(entries, 1):
        require_text(f"Text {number}", text)
    return entries
