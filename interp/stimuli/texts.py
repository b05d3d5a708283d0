"""Read plain texts, and tell them from a table where a reader may be given either."""

import re
from collections.abc import Mapping, Sequence
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import Any, TypeGuard

import pandas as pd

from interp.arguments import Idle, checked
from interp.errors import InputError
from interp.stimuli import formats
from interp.stimuli.formats import FilePath, Quotes, as_text
from interp.stimuli.pairs import Pair
from interp.stimuli.records import PLAIN_TEXT, Schema, file_records, has_a_text_a_line
from interp.stimuli.regions import Regions
from interp.stimuli.tables import ENCODING_IDLE, QUOTES_IDLE, TableLike, read_rows
from interp.stimuli.words import WordPair

_NEEDS_TEXT = (
    "these are token ids, which do not say where a word or a region ends. Give the texts, or use "
    "score(model, ids, surprisal=True) for each token's surprisal."
)
_TEXTS = Schema(required={"text": ("sentence",)}, optional={}, plain_text_role="text")


def _is_txt_file(source: object) -> TypeGuard[FilePath]:
    return isinstance(source, str | PathLike) and str(source).lower().endswith(".txt")


def _has_no_columns(source: TableLike) -> bool:
    if isinstance(source, str | PathLike):
        return _is_txt_file(source)
    return isinstance(source, Sequence) and not any(isinstance(entry, Mapping) for entry in source)


@checked(
    encoding=ENCODING_IDLE,
    quotes=QUOTES_IDLE,
    columns=Idle(lambda call: _has_no_columns(call["source"]), "these texts are not in columns"),
)
def read_texts(
    source: TableLike, *, columns: Mapping[str, Any] | None = None, encoding: str = "utf-8", quotes: Quotes = "csv"
) -> list[str]:
    """Read the lines of a `.txt` file, a table's `text` column, a list of texts (also as JSON), or pairs' sides.

    Args:
        source: a file, a DataFrame, a list, or items that were read already. A side that repeats is given once.
        columns: names the table's column of texts, as in `{"text": "utterance"}`.
        encoding: that of a text file.
        quotes: "text" reads the quotes in a CSV or TSV file as part of its cells.
    """
    entries: Any = source
    if isinstance(source, Regions):
        entries = [passage.text for passage in source]
    elif _is_txt_file(source):
        path = formats.existing_file(source)
        entries = formats.filled_lines(formats.read_text(path, encoding))
        formats.require_few_rows(path.name, len(entries))
    elif not isinstance(source, str | PathLike | pd.DataFrame | Mapping):
        entries = list(source)
    if not isinstance(entries, list) or any(isinstance(entry, Mapping) for entry in entries):
        return [row.text("text") for row in read_rows(entries, _TEXTS, columns, encoding, quotes)]
    if not entries:
        raise InputError("There are no texts.")
    formats.require_few_rows("The list", len(entries))
    if not all(isinstance(entry, str) for entry in entries):
        return _sides_of(entries)
    for number, text in enumerate(entries, 1):
        formats.require_text(f"Text {number}", text)
    return entries


def _sides_of(pairs: Sequence[object]) -> list[str]:
    texts = []
    for pair in pairs:
        if isinstance(pair, Pair):
            texts += [pair.clean, pair.corrupt]
        elif isinstance(pair, WordPair):
            texts += [pair.first, pair.second]
        else:
            raise InputError(f"Give only texts, or only pairs. The list has {pair!r:.60} among them.")
    return list(dict.fromkeys(texts))


def plain_texts_in(source: Any, schema: Schema, encoding: str) -> list[str] | None:
    """Give the texts of a list or a file that has no columns, and None for a table. `schema` knows a table's header."""
    if isinstance(source, str | PathLike):
        path = formats.existing_file(source)
        return read_texts(path, encoding=encoding) if _holds_plain_texts(path, schema, encoding) else None
    first = source[0] if isinstance(source, list) and source else source
    if isinstance(first, Mapping | pd.DataFrame) and _has_only_ids([str(column) for column in first], schema):
        raise InputError(f"The input has no texts: {_NEEDS_TEXT}")
    if not isinstance(source, list) or any(isinstance(entry, Mapping) for entry in source):
        return None
    for number, entry in enumerate(source, 1):
        if _are_ids(entry):
            raise InputError(f"Text {number}: {_NEEDS_TEXT}")
        if isinstance(entry, Pair) and entry.kind != "sentence":
            raise InputError(
                f"{entry.where}: a {entry.kind} has more than one text, and only its clean and corrupt sides would be "
                "read. Use score(model, pairs, surprisal=True), or give the whole texts."
            )
        if isinstance(entry, list | tuple):
            raise InputError(f"Text {number} is a list. Join its words, or give a table with a row for each word.")
    return read_texts(source)


def refuse_ids(name: str, column: str, cells: Sequence[Any]) -> None:
    """Refuse a column of token ids where texts in pieces are needed, or they would be read as digits."""
    # Numbers with spaces between them are also a text, so there the column's name decides.
    pattern = r"\[?[\d\s,;]+\]?" if re.search(r"(?<![a-z])ids$", column.lower()) else r"\[\d+(, ?\d+)+\]"
    if all(re.fullmatch(pattern, as_text(cell).replace('"', "")) for cell in cells):
        raise InputError(f'{name}, column "{column}": {_NEEDS_TEXT}')


def _has_only_ids(header: Sequence[str], schema: Schema) -> bool:
    return bool({"input_ids", "clean_ids"} & set(header)) and "text" not in schema.match({}, header)


def _are_ids(entry: Any) -> bool:
    if isinstance(entry, Pair):
        return "clean_ids" in entry.record()
    values = formats.as_python(entry)
    if isinstance(values, list | tuple):
        return bool(values) and all(isinstance(value, Integral) for value in values)
    return isinstance(values, Integral)


def _holds_plain_texts(path: Path, schema: Schema, encoding: str) -> bool:
    """Whether a file is a `.txt` file with a text on each line, or a JSON list of strings."""
    if _is_txt_file(path):
        return has_a_text_a_line(path, formats.read_text(path, encoding), schema)
    if "json" not in path.suffix.lower():
        return False
    return any(PLAIN_TEXT in record for record in file_records(path, _TEXTS, {}, encoding, "csv"))
