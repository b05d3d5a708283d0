"""How a combined result holds its parts: "0-table" is the first one's table, and "table" has the rows of them all."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

import pandas as pd

from interp.results.files import Tables

Value = TypeVar("Value")
# What a part is called, by column, such as {"model": "gpt2"}.
Labels = dict[str, str]


def stacked(tables: Sequence[tuple[Labels, pd.DataFrame]]) -> pd.DataFrame:
    """Put the tables end to end, each with its labels in the first columns."""
    frames = [pd.concat([pd.DataFrame(labels, table.index, dtype="str"), table], axis=1) for labels, table in tables]
    return pd.concat(frames, ignore_index=True)


def gathered(parts: Sequence[tuple[Labels, Tables]]) -> Tables:
    """Make a combined result's tables from those of its parts."""
    kept = {f"{number}-{name}": table for number, (_, tables) in enumerate(parts) for name, table in tables.items()}
    return kept | {"table": stacked([(labels, tables["table"]) for labels, tables in parts])}


def of_part(by_name: Mapping[str, Value], number: int) -> dict[str, Value]:
    """Take one part's tables or arrays out of a combined result's, under the names that they have in the part."""
    prefix = f"{number}-"
    return {name.removeprefix(prefix): value for name, value in by_name.items() if name.startswith(prefix)}
