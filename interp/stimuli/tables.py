"""Rows under known column names, from any file, DataFrame or list of dicts. Every reader starts here."""

import ast
import json
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from os import PathLike
from typing import Any, TypeAlias, get_args

import pandas as pd

from interp.arguments import Idle
from interp.errors import InputError, require_choice, warn
from interp.stimuli import formats
from interp.stimuli.formats import FilePath, Quotes
from interp.stimuli.items import Items
from interp.stimuli.records import PLAIN_TEXT, Cell, Records, as_text, file_records, given_records
from interp.stimuli.schema import Columns, Schema, column_key

TableLike: TypeAlias = FilePath | pd.DataFrame | Iterable[Any]

ALREADY_READ = Idle(lambda call: isinstance(call["source"], Items), "these items have been read already")
ENCODING_IDLE = Idle(lambda call: not formats.is_text_file(call["source"]), "only a text file has an encoding")
QUOTES_IDLE = Idle(lambda call: not formats.is_delimited(call["source"]), "it is only for CSV and TSV files")

FILE_PREFIX = "file_"

_SPREADSHEET_DATE = re.compile(r"\d{4}-\d\d-\d\d 00:00:00")
_BROKEN_LIST = re.compile(r"""\s*\[\s*["'“‘{].""")
_NO_NUMBER = ("", "na", "n/a", "nan", "none", "null")


@dataclass(frozen=True)
class Row:
    """One data row: the known columns under our names, and the others as text."""

    number: int
    where: str
    cells: Mapping[str, Cell]
    extra: Mapping[str, str]
    numbered: bool = False
    # By our name, that of the column in the file.
    sources: Mapping[str, str] = field(default_factory=dict)
    # All its cells as they are in the file.
    typed: Mapping[str, Cell] = field(default_factory=dict)
    # The names of all the file's columns.
    header: Sequence[str] = ()
    # The names that `columns=` maps or leaves out, so that nothing about them is a guess.
    stated: Collection[str] = ()

    @property
    def unused(self) -> tuple[str, ...]:
        """The columns that were not read in any role, as the user spelt them."""
        return tuple(column for column in self.header if column not in self.sources.values())

    def error(self, message: str) -> InputError:
        return InputError(f"{self.where}: {message}")

    def file_error(self, message: str) -> InputError:
        """An error about the whole file. The message goes on from its name, as in "has no column …"."""
        return InputError(f"{self.where.partition(', row ')[0]} {message}")

    def text(self, name: str) -> str:
        """The cell as typed, which must not be empty."""
        cell = self.cells[name]
        if isinstance(cell, list):
            raise self.error(f'"{name}" is a list. Give one text.')
        if not cell.strip():
            raise self.error(f'"{name}" is empty. Fill it in or remove the row.')
        return cell

    def label(self, name: str, default: str = "") -> str:
        """The cell without outer spaces, or `default` where it is empty or absent."""
        return _label(self.cells.get(name, "")) or default

    def required_label(self, name: str) -> str:
        return _label(self.text(name))

    def members(self, name: str) -> list[Any] | None:
        """The cell's members if it is a list, real or written out as JSON or by pandas."""
        cell: Any = self.cells.get(name, "")
        if isinstance(cell, str) and cell.strip().startswith("["):
            cell = _written_list(cell.strip())
        return cell if isinstance(cell, list) else None

    def texts(self, name: str) -> list[str]:
        """The members of a list as texts, or else the one text in the cell."""
        members = self.members(name)
        return [as_text(self.cells[name])] if members is None else [as_text(member) for member in members]

    def items(self, name: str) -> list[str] | None:
        """The members as texts. Of a message, that is its content."""
        if (cell := self.members(name)) is None:
            if _BROKEN_LIST.match(str(self.cells.get(name, ""))):
                warn(f'{self.where}: "{name}" starts like a list but is not a valid one, so it is read as one text.')
            return None
        members = [item.get("content", item) if isinstance(item, Mapping) else item for item in cell]
        if any(isinstance(item, Mapping | list) for item in members):
            raise self.error(f'"{name}" is a nested list. Give a flat list of texts.')
        return [as_text(item) for item in members]


def read_rows(
    source: TableLike, schema: Schema, columns: Columns | None, encoding: str, quotes: Quotes = "csv"
) -> list[Row]:
    """Every row that is not empty, numbered from 1. All have the same columns."""
    require_choice("way to read quotes", quotes, get_args(Quotes))
    columns = columns or {}
    if isinstance(source, str | PathLike):
        path = formats.existing_file(source)
        name, records = path.name, file_records(path, schema, columns, encoding, quotes)
    else:
        name = "the DataFrame" if isinstance(source, pd.DataFrame) else "the list"
        records = given_records(name, source)
    if any(PLAIN_TEXT in record for record in records):
        return _rows_of_texts(name, records, schema, columns)
    records = [record for record in records if any(as_text(cell).strip() for cell in record.values())]
    if not records:
        raise InputError(f"{name} has no rows of data.")
    header = list(dict.fromkeys(column for record in records for column in record))
    known = _known_columns(name, header, schema, columns)
    header = [column for column in header if column in known.values() or not _is_index(column, records)]
    left_out = {column for column in header if column_key(column) in schema.left_out(columns)} - {*known.values()}
    others = _other_columns(header, known, schema, left_out)
    stated = {*schema.mapped(columns, header), *(column for column, value in columns.items() if value is None)}
    rows = [
        Row(
            number,
            f"{name}, row {number}",
            {ours: record.get(theirs, "") for ours, theirs in known.items()},
            {kept: _label(record.get(theirs, "")) for kept, theirs in others.items()},
            sources=known,
            typed={column: cell for column, cell in record.items() if column not in left_out} if left_out else record,
            header=header,
            stated=stated,
        )
        for number, record in enumerate(records, 1)
    ]
    for row in rows:
        for column, cell in row.cells.items():
            formats.require_text(f'{row.where}: "{column}"', as_text(cell))
            if _SPREADSHEET_DATE.fullmatch(as_text(cell)):
                raise row.error(f'"{column}" has become the date {cell[:10]}. Format the cell as text and retype it.')
    for column in ("group", "rater", "item"):
        _warn_about_labels(rows, column)
    return rows


def set_aside(column: str) -> str:
    """A name under which a column is carried along, and is not taken for one of ours when the items are read again."""
    return FILE_PREFIX + column.replace(".", "_")


def roles_of_columns(sources: Mapping[str, str]) -> dict[str, str]:
    """Turn a row's `sources` around: from each header, as the user spelt it, to the role that it was read as.

    A column that was mapped twice has both roles, as in "clean and corrupt".
    """
    roles: dict[str, list[str]] = {}
    for role, header in sources.items():
        roles.setdefault(header, []).append(role)
    return {header: " and ".join(names) for header, names in roles.items()}


def with_ids(rows: Sequence[Row]) -> list[Row]:
    """The rows with a unique `id` each, which `where` then names too."""
    named: dict[str, Row] = {}
    for row in rows:
        id = row.required_label("id") if "id" in row.cells else str(row.number)
        if id in named:
            raise row.error(f'duplicate id "{id}", which row {named[id].number} has too. Give each row its own.')
        named[id] = replace(
            row, where=f"{row.where} (id {id})", cells={**row.cells, "id": id}, numbered="id" not in row.cells
        )
    return list(named.values())


def numbers(rows: Sequence[Row], name: str) -> list[float | None]:
    """A column of numbers with decimal points or commas. Empty and NA cells are None."""
    cells = [row.label(name).replace("−", "-") for row in rows]
    thousands = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
    comma_is_decimal = any("," in cell and not thousands.fullmatch(cell) for cell in cells)
    values: list[float | None] = []
    for row, cell in zip(rows, cells, strict=True):
        if cell.casefold() in _NO_NUMBER:
            values.append(None)
        elif thousands.fullmatch(cell) and not comma_is_decimal:
            raise row.error(
                f'"{name}" is "{cell}", which could be {cell.replace(",", ".")} or {cell.replace(",", "")}. '
                "Write it as one of these."
            )
        elif re.fullmatch(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d\d?)?", cell):
            values.append(float(cell.replace(",", ".")))
        else:
            raise row.error(f'"{name}" is "{cell}", which is not a number. Write it like 4 or 0.75.')
    return values


def _rows_of_texts(name: str, records: Records, schema: Schema, columns: Columns) -> list[Row]:
    """A row for each entry of a list of texts. An empty one is refused, as leaving it out would renumber the rest."""
    if not schema.of_texts:
        needed = ", ".join(schema.required)
        raise InputError(f"{name} holds plain texts, where rows with the columns {needed} are needed. Give a table.")
    rows = []
    for number, record in enumerate(records, 1):
        if PLAIN_TEXT not in record:
            raise InputError(f"{name}, row {number} has columns, and others are plain texts. Give only one kind.")
        rows.append(Row(number, f"{name}, row {number}", {schema.of_texts: record[PLAIN_TEXT]}, {}))
        formats.require_text(rows[-1].where, rows[-1].text(schema.of_texts))
    if columns:
        raise InputError(f"{name} holds plain texts, which are not in columns. Leave columns= out.")
    return rows


def _known_columns(name: str, header: list[str], schema: Schema, columns: Columns) -> dict[str, str]:
    """Our name for each column that is read, to the header's name."""
    known, mapped = schema.matched(columns, header), schema.mapped(columns, header)
    lacking, present = schema.lacking(known), set(map(column_key, header))
    left_out = [str(column) for column, value in columns.items() if value is None]
    if needed := [column for column in left_out if column in lacking]:
        raise InputError(f'columns= leaves out "{needed[0]}", which is needed. Map it to a column of {name}.')
    if lacking:
        lacking += [ours for ours in schema.spared if ours not in known and schema.instead.get(ours) not in known]
    missing = [
        *(ours for ours in lacking if ours not in mapped and ours not in left_out),
        *(theirs for ours, theirs in mapped.items() if ours not in known),
        *(column for column in left_out if column not in schema.names and column_key(column) not in present),
    ]
    if missing:
        quoted = " or ".join(f'"{column}"' for column in missing)
        listed = ", ".join(column[:40] for column in header[:30])
        example = lacking[0] if lacking else next(iter(schema.required))
        raise InputError(
            f"{name} has no column {quoted}. Its columns are: {listed}. Rename one in the header, "
            f'or map it, as in columns={{"{example}": "its name in the file"}}.'
        )
    for theirs in known.values():
        if len(twins := [column for column in header if column_key(column) == column_key(theirs)]) > 1:
            raise InputError(f'{name} has both "{twins[0]}" and "{twins[1]}" as columns. Keep one spelling.')
    return known


def _is_index(column: str, records: Records) -> bool:
    """Whether the column holds the numbers of the rows, as pandas writes them."""
    return bool(re.fullmatch(r"Unnamed: 0(\.\d+)?", column)) and all(
        as_text(record.get(column, "")).strip().isdigit() or not record.get(column) for record in records
    )


def _other_columns(header: list[str], known: dict[str, str], schema: Schema, left_out: set[str]) -> dict[str, str]:
    """From the name under which each unread column is carried along, to the header's name."""
    taken = set(map(column_key, [*schema.names, *schema.reserved, *known]))
    others = {}
    for column in header:
        if column in left_out:
            others[set_aside(column)] = column
        elif column not in known.values():
            others[f"{FILE_PREFIX}{column}" if column_key(column) in taken else column] = column
    return others


def _warn_about_labels(rows: Sequence[Row], column: str) -> None:
    """Statistics count these labels, so a blank one or a second spelling would change a result unseen."""
    first_rows = {row.label(column): row for row in reversed(rows)}
    if column == "group" and "" in first_rows and len(first_rows) > 1:
        warn(f'{first_rows[""].where}: "group" is empty, so this row and any like it get the default group.')
    spellings: dict[str, str] = {}
    for label, row in first_rows.items():
        if (other := spellings.setdefault(label.casefold(), label)) != label:
            warn(f'{row.where}: the {column} "{label}" is also written "{other}". They count as two.')
            return


def _label(value: Any) -> str:
    return unicodedata.normalize("NFC", as_text(value).strip())


def _written_list(text: str) -> Any:
    try:
        return json.loads(text, parse_int=str, parse_float=str)
    except (ValueError, RecursionError):
        try:
            return ast.literal_eval(text)
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return None
