"""What the columns of a result's table are.

Every table has `id` and `group`, which say which item a row belongs to. A result class declares the columns that its
probe writes. All the others are input columns: they were carried over from the user's file, to label the rows.
"""

from collections.abc import Container
from dataclasses import dataclass

import pandas as pd

# Some results read a meaning into the mere presence of these columns, so no input column may keep such a name.
RESERVED = frozenset(
    {"found_on", "tried_on", "span", "part", "anchors", "anchor", "paired_by", "token"}
    | {"error_effect", "exact_effect", "estimate", "noise_floor", "gap", "n", "recovery"}
)


@dataclass(frozen=True)
class Columns:
    """The columns that a probe writes. A table need not have all of them.

    For example, `Columns(keys=("layer",), values=("norm",))` is a table with a norm for each item and layer.

    Attributes:
        keys: They say what was measured. The summary has a row for each combination of them.
        values: The numbers that the summary averages. The finding is about the first.
        details: Whatever else the probe writes, such as a token's text or the metric before an edit.
    """

    keys: tuple[str, ...] = ()
    values: tuple[str, ...] = ()
    details: tuple[str, ...] = ()

    def inputs_in(self, table: pd.DataFrame) -> list[str]:
        """List the table's input columns."""
        declared = {"id", "group", *self.keys, *self.values, *self.details}
        return [name for name in table if name not in declared]


def input_column_name(name: str, taken: Container[str]) -> str:
    """Name an input column in a table that has the columns `taken`: "effect" may become "input_effect"."""
    while name in taken or name in RESERVED:
        name = f"input_{name}"
    return name
