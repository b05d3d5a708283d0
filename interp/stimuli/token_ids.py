"""Token ids in place of a text."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

from interp.errors import InputError
from interp.stimuli.items import Ids
from interp.stimuli.records import as_text
from interp.stimuli.tables import Row

NEEDS_TEXT = (
    "these are token ids, which do not say where a word or a region ends. Give the texts, or use "
    "score(model, ids, surprisal=True) for each token's surprisal."
)


def as_ids(values: Iterable[Any]) -> Ids:
    texts = [as_text(value.tolist() if hasattr(value, "tolist") else value).strip() for value in values]
    if wrong := [text for text in texts if not re.fullmatch(r"[0-9]{1,9}(\.0*)?", text)]:
        raise InputError(f'"{wrong[0][:40]}" is not a token id. Give whole numbers from 0, as in [464, 3290].')
    if not texts:
        raise InputError("there are no token ids. Give whole numbers from 0, as in [464, 3290].")
    return tuple(int(float(text)) for text in texts)


def written(ids: Sequence[int]) -> str:
    """What stands for the text where there are only ids."""
    return json.dumps(list(ids))


def refuse_ids(name: str, column: str, cells: Sequence[Any]) -> None:
    """Refuse a column of token ids where texts in pieces are needed, or they would be read as digits."""
    # Numbers with spaces between them are also a text, so there the column's name decides.
    pattern = r"\[?[\d\s,;]+\]?" if re.search(r"(?<![a-z])ids$", column.lower()) else r"\[\d+(, ?\d+)+\]"
    if all(re.fullmatch(pattern, as_text(cell).replace('"', "")) for cell in cells):
        raise InputError(f'{name}, column "{column}": {NEEDS_TEXT}')


def text_ids(row: Row, name: str) -> Ids:
    """The tokens of one text. There are none if the row has no such column."""
    return _read(row, name, _members(row, name)) if name in row.cells else ()


def answer_ids(row: Row, name: str) -> tuple[Ids, ...]:
    """Alternatives, each one token or, as a list of its own, several."""
    if name not in row.cells:
        return ()
    members = (own.tolist() if hasattr(own, "tolist") else own for own in _members(row, name) or [[]])
    options = [_read(row, name, own if isinstance(own, list | tuple) else [own]) for own in members]
    if len(set(options)) < len(options):
        raise row.error(f'"{name}" lists an id twice, which would count its probability twice. Remove one.')
    return tuple(options)


def _members(row: Row, name: str) -> list[Any]:
    if (members := row.members(name)) is not None:
        return members
    cell = row.label(name)
    # A spreadsheet divides thousands by a comma, or by a space that does not break.
    if parts := re.fullmatch(r"([1-9][0-9]{0,2})[,\xa0\u202f\u2009]([0-9]{3})", cell):
        one, two = "".join(parts.groups()), ", ".join(parts.groups())
        raise row.error(f'"{name}" is "{cell}", which could be one id or two. Write {one} or [{two}].')
    return re.findall(r"[^\s,;]+", cell.removeprefix("[").removesuffix("]") if cell.endswith("]") else cell)


def _read(row: Row, name: str, values: Iterable[Any]) -> Ids:
    try:
        return as_ids(values)
    except InputError as error:
        raise row.error(f'in "{name}", {error}') from None
