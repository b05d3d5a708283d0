"""Tell plain texts from a table, where a reader of regions may be given either."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd

from interp.errors import InputError
from interp.stimuli import formats
from interp.stimuli.pairs import Pair
from interp.stimuli.records import holds_lines
from interp.stimuli.schema import Schema
from interp.stimuli.texts import holds_plain_texts, read_texts
from interp.stimuli.token_ids import NEEDS_TEXT


def plain_texts(source: Any, schema: Schema, encoding: str) -> list[str] | None:
    """Give the texts of a list or a file that has no columns, and None for a table. `schema` knows a table's header."""
    if isinstance(source, str | PathLike):
        path = formats.existing_file(source)
        return read_texts(path, encoding=encoding) if _holds_texts(path, schema, encoding) else None
    first = source[0] if isinstance(source, list) and source else source
    if isinstance(first, Mapping | pd.DataFrame) and _has_only_ids([str(column) for column in first], schema):
        raise InputError(f"The input has no texts: {NEEDS_TEXT}")
    if not isinstance(source, list) or any(isinstance(entry, Mapping) for entry in source):
        return None
    for number, entry in enumerate(source, 1):
        if _are_ids(entry):
            raise InputError(f"Text {number}: {NEEDS_TEXT}")
        if isinstance(entry, Pair) and entry.kind != "sentence":
            raise InputError(
                f"{entry.where}: a {entry.kind} has more than one text, and only its clean and corrupt sides would be "
                "read. Use score(model, pairs, surprisal=True), or give the whole texts."
            )
        if isinstance(entry, list | tuple):
            raise InputError(f"Text {number} is a list. Join its words, or give a table with a row for each word.")
    return read_texts(source)


def _has_only_ids(header: Sequence[str], schema: Schema) -> bool:
    return bool({"input_ids", "clean_ids"} & set(header)) and "text" not in schema.matched({}, header)


def _are_ids(entry: Any) -> bool:
    if isinstance(entry, Pair):
        return "clean_ids" in entry.record()
    values = entry.tolist() if hasattr(entry, "tolist") else entry
    if isinstance(values, list | tuple):
        return bool(values) and all(isinstance(value, Integral) for value in values)
    return isinstance(values, Integral)


def _holds_texts(path: Path, schema: Schema, encoding: str) -> bool:
    if path.suffix.lower() != ".txt":
        return holds_plain_texts(path, encoding)
    return holds_lines(path, formats.read_text(path, encoding), schema)
