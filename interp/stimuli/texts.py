"""Read plain texts: a line each, or a table's `text` column."""

from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any

import pandas as pd

from interp.arguments import Idle, checked
from interp.errors import InputError
from interp.stimuli.formats import Quotes, existing_file, read_text, require_text
from interp.stimuli.pairs import Pair
from interp.stimuli.regions import Regions
from interp.stimuli.schema import Schema
from interp.stimuli.tables import ENCODING_IDLE, QUOTES_IDLE, Source, read_rows
from interp.stimuli.words import WordPair

_TEXTS = Schema(required={"text": ("sentence",)}, optional={})


def _has_no_columns(source: Source) -> bool:
    if isinstance(source, str | PathLike):
        return str(source).lower().endswith(".txt")
    return isinstance(source, Sequence) and not any(isinstance(entry, Mapping) for entry in source)


@checked(
    encoding=ENCODING_IDLE,
    quotes=QUOTES_IDLE,
    columns=Idle(lambda call: _has_no_columns(call["source"]), "these texts are not in columns"),
)
def read_texts(
    source: Source, *, columns: Mapping[str, Any] | None = None, encoding: str = "utf-8", quotes: Quotes = "csv"
) -> list[str]:
    """The lines of a `.txt` file, a table's `text` column, a list of texts, or the distinct sides of pairs."""
    entries: Any = [text.text for text in source] if isinstance(source, Regions) else source
    if isinstance(source, str | PathLike) and str(source).lower().endswith(".txt"):
        entries = [line.strip() for line in read_text(existing_file(source), encoding).split("\n") if line.strip()]
    elif not isinstance(source, str | PathLike | pd.DataFrame):
        entries = list(entries)
    if not isinstance(entries, list) or any(isinstance(entry, Mapping) for entry in entries):
        return [row.text("text") for row in read_rows(entries, _TEXTS, columns, encoding, quotes)]
    if not entries:
        raise InputError("There are no texts.")
    if not all(isinstance(entry, str) for entry in entries):
        if strays := [entry for entry in entries if not isinstance(entry, Pair | WordPair)]:
            raise InputError(f"Give only texts, or only pairs. The list has {strays[0]!r:.60} among them.")
        sides = ((e.clean, e.corrupt) if isinstance(e, Pair) else (e.first, e.second) for e in entries)
        return list(dict.fromkeys(text for both in sides for text in both))
    for number, text in enumerate(entries, 1):
        require_text(f"Text {number}", text)
    return entries
