"""A result's items as the rows of an input file, so that they can be pruned and run again."""

from collections.abc import Mapping, Sequence
from typing import Any

from interp.results.base import Result
from interp.results.marked import TEXTS
from interp.stimuli.joins import with_every_join

InputRow = dict[str, Any]


def item_rows(result: Result) -> list[InputRow]:
    """Give every column of each item, and then its values from `result.items()`, in that table's order.

    That table shows only the texts, which would be read back without their groups, spans and joins.
    """
    ranked = result.items()
    added = [column for column in ranked if column not in ("id", *TEXTS)]
    values = {row["id"]: {column: row[column] for column in added} for row in ranked.to_dict("records")}
    records = result.records()
    if any("pieces" in record for record in records):
        rows = _rows_of_pieces(records, values)
    else:
        ranks = {id: rank for rank, id in enumerate(values)}
        records = sorted(records, key=lambda record: ranks.get(record["id"], len(ranks)))
        rows = with_every_join([_with_values(record, values.get(record["id"], {})) for record in records])
    columns = dict.fromkeys(column for row in rows for column in row)
    return [{column: row.get(column) for column in columns} for row in rows]


def _rows_of_pieces(records: Sequence[InputRow], values: Mapping[str, InputRow]) -> list[InputRow]:
    """Texts in regions have a row for each piece. They keep the input's order, which is also that of the conditions."""
    rows = {}
    for record in records:
        for _region, _region_number, row, join, cells in record["pieces"]:
            rows[row] = _with_values({**cells, "join": join}, values.get(record["id"], {}))
    return [rows[row] for row in sorted(rows)]


def _with_values(record: InputRow, values: InputRow) -> InputRow:
    """A column of the input that is named like a value is prefixed with `input_`, as in a result's table."""
    row = {}
    for column, cell in record.items():
        name = column
        if column in values and values[column] != cell:
            while name in values or name in record:
                name = f"input_{name}"
        row[name] = cell
    return row | values
