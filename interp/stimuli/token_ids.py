"""Token ids in place of a text."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from interp.errors import InputError
from interp.stimuli.formats import as_python
from interp.stimuli.items import Ids
from interp.stimuli.records import as_text

NEEDS_TEXT = (
    "these are token ids, which do not say where a word or a region ends. Give the texts, or use "
    "score(model, ids, surprisal=True) for each token's surprisal."
)


def as_ids(values: Iterable[Any]) -> Ids:
    texts = [as_text(as_python(value)).strip() for value in values]
    if wrong := [text for text in texts if not re.fullmatch(r"[0-9]{1,9}(\.0*)?", text)]:
        raise InputError(f'"{wrong[0][:40]}" is not a token id. Give whole numbers from 0, as in [464, 3290].')
    if not texts:
        raise InputError("there are no token ids. Give whole numbers from 0, as in [464, 3290].")
    return tuple(int(float(text)) for text in texts)


def refuse_ids(name: str, column: str, cells: Sequence[Any]) -> None:
    """Refuse a column of token ids where texts in pieces are needed, or they would be read as digits."""
    # Numbers with spaces between them are also a text, so there the column's name decides.
    pattern = r"\[?[\d\s,;]+\]?" if re.search(r"(?<![a-z])ids$", column.lower()) else r"\[\d+(, ?\d+)+\]"
    if all(re.fullmatch(pattern, as_text(cell).replace('"', "")) for cell in cells):
        raise InputError(f'{name}, column "{column}": {NEEDS_TEXT}')
