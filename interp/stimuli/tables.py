"""Rows under known column names, from any file, DataFrame or list of dicts. Every reader starts here."""

import ast
import csv
import io
import json
import math
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias

import pandas as pd

from interp.errors import InputError, warn
from interp.stimuli import formats
from interp.stimuli.formats import FilePath, Grid, require_within, spreadsheet_safe

__all__ = ["Row", "Schema", "Source", "column_key", "numbers", "read_rows", "spreadsheet_safe", "with_ids"]

Source: TypeAlias = FilePath | pd.DataFrame | Iterable[Mapping[str, Any]]
Cell = str | list[Any]
Records = list[dict[str, Cell]]

_HEADER_WITHIN = 100
_SEPARATORS = (",", "\t", ";", "|")
_SPREADSHEET_DATE = re.compile(r"\d{4}-\d\d-\d\d 00:00:00")
_NO_NUMBER = ("", "na", "n/a", "nan", "none", "null")


def column_key(name: str) -> str:
    """What is left of a column's name when case, spaces, hyphens and underscores do not count."""
    return re.sub(r"[\s_\-\ufeff\u200b]+", "", name).casefold()


@dataclass(frozen=True)
class Schema:
    """The columns that a reader knows, each with the other names that it goes by."""

    required: Mapping[str, tuple[str, ...]]
    optional: Mapping[str, tuple[str, ...]]
    reserved: tuple[str, ...] = ()  # Not read, but no other column may keep these names.
    endings: tuple[str, ...] = ()  # Any name with such an ending may be given in `columns=`.

    def choices(self, columns: Mapping[str, str], header: Iterable[str]) -> dict[str, tuple[str, ...]]:
        """For each of our names, the file's names to look for, best first."""
        choices = {ours: (ours, *others) for ours, others in {**self.required, **self.optional}.items()}
        present = set(map(column_key, header))

        def fit(ours: str, theirs: str) -> tuple[bool, bool]:
            return ours in choices or ours.endswith(self.endings), column_key(theirs) in present

        for left, right in columns.items():
            left, right = str(left), str(right)
            ours, theirs = max((left, right), (right, left), key=lambda names: fit(*names))
            if not fit(ours, theirs)[0]:
                raise InputError(f'columns= maps "{left}" to "{right}", but neither is one of: {", ".join(choices)}.')
            choices = {n: tuple(c for c in cs if column_key(c) != column_key(theirs)) for n, cs in choices.items()}
            choices[ours] = (theirs,)
        return choices

    def matched(self, columns: Mapping[str, str], header: Sequence[str]) -> dict[str, str]:
        """Our name for each column of the header that we know, to the header's name."""
        present = {column_key(name): name for name in header}
        return {
            ours: found[0]
            for ours, names in self.choices(columns, header).items()
            if (found := [present[column_key(name)] for name in names if column_key(name) in present])
        }

    def likeness(self, columns: Mapping[str, str], cells: Sequence[str]) -> tuple[int, int]:
        """How much a row looks like the header: the required columns that it names, then all it names."""
        matched = self.matched(columns, cells)
        required = sum(name in matched for name in self.required)
        # Complete headers tie, so that the first wins and no row above a later one is taken for a title.
        return required, min(len(matched), len(self.required))


@dataclass(frozen=True)
class Row:
    """One data row: the known columns under our names, and the others as text."""

    number: int
    where: str
    cells: Mapping[str, Cell]
    extra: Mapping[str, str]

    def error(self, message: str) -> InputError:
        return InputError(f"{self.where}: {message}")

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

    def items(self, name: str) -> list[str] | None:
        """The cell's members if it is a list, real or written out as JSON or by pandas."""
        cell: Any = self.cells.get(name, "")
        if isinstance(cell, str) and cell.strip().startswith("["):
            cell = _written_list(cell.strip())
        if not isinstance(cell, list):
            return None
        members = [item.get("content", item) if isinstance(item, Mapping) else item for item in cell]
        if any(isinstance(item, Mapping | list) for item in members):
            raise self.error(f'"{name}" is a nested list. Give a flat list of texts.')
        return [_text(item) for item in members]


def read_rows(source: Source, schema: Schema, columns: Mapping[str, str] | None, encoding: str) -> list[Row]:
    """Every row that is not empty, numbered from 1. All have the same columns."""
    if not isinstance(columns := columns or {}, Mapping):
        raise InputError('columns= takes a dict from our name to the file\'s, such as {"clean": "good"}.')
    if isinstance(source, str | PathLike):
        path = formats.existing_file(source)
        name, records = path.name, _file_records(path, schema, columns, encoding)
    else:
        name = "the DataFrame" if isinstance(source, pd.DataFrame) else "the list"
        records = _records(name, source)
    records = [record for record in records if any(_text(cell).strip() for cell in record.values())]
    if not records:
        raise InputError(f"{name} has no rows of data.")
    header = list(dict.fromkeys(column for record in records for column in record))
    known = _known_columns(name, header, schema, columns)
    others = _other_columns(header, known, schema, records)
    rows = [
        Row(
            number,
            f"{name}, row {number}",
            {ours: record.get(theirs, "") for ours, theirs in known.items()},
            {kept: _label(record.get(theirs, "")) for kept, theirs in others.items()},
        )
        for number, record in enumerate(records, 1)
    ]
    for row in rows:
        for column, cell in row.cells.items():
            formats.require_text(f'{row.where}: "{column}"', _text(cell))
            if _SPREADSHEET_DATE.fullmatch(_text(cell)):
                raise row.error(f'"{column}" has become the date {cell[:10]}. Format the cell as text and retype it.')
    for column in ("group", "rater", "item"):
        _warn_about_labels(rows, column)
    return rows


def with_ids(rows: Sequence[Row]) -> list[Row]:
    """The rows with a unique `id` each, which `where` then names too."""
    named: dict[str, Row] = {}
    for row in rows:
        id = row.required_label("id") if "id" in row.cells else str(row.number)
        if id in named:
            raise row.error(f'duplicate id "{id}", which row {named[id].number} has too. Give each row its own.')
        named[id] = replace(row, where=f"{row.where} (id {id})", cells={**row.cells, "id": id})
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


def _known_columns(name: str, header: list[str], schema: Schema, columns: Mapping[str, str]) -> dict[str, str]:
    known, choices = schema.matched(columns, header), schema.choices(columns, header)
    asked = {str(column) for names in columns.items() for column in names}
    missing = [
        choices[ours][0] if choices[ours] else ours
        for ours in choices
        if ours not in known and (ours in schema.required or (choices[ours] and {ours, *choices[ours]} <= asked))
    ]
    if missing:
        quoted = " or ".join(f'"{column}"' for column in missing)
        listed = ", ".join(column[:40] for column in header[:30])
        raise InputError(
            f"{name} has no column {quoted}. Its columns are: {listed}. Rename one in the header, "
            f'or map it, as in columns={{"{next(iter(schema.required))}": "its name in the file"}}.'
        )
    for theirs in known.values():
        if len(twins := [column for column in header if column_key(column) == column_key(theirs)]) > 1:
            raise InputError(f'{name} has both "{twins[0]}" and "{twins[1]}" as columns. Keep one spelling.')
    return known


def _other_columns(header: list[str], known: dict[str, str], schema: Schema, records: Records) -> dict[str, str]:
    taken = set(map(column_key, [*schema.required, *schema.optional, *schema.reserved, *known]))
    others = {}
    for column in header:
        is_index = re.fullmatch(r"Unnamed: 0(\.\d+)?", column) and all(
            _text(record.get(column, "")).strip().isdigit() or not record.get(column) for record in records
        )
        if column not in known.values() and not is_index:
            others[f"file_{column}" if column_key(column) in taken else column] = column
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


def _file_records(path: Path, schema: Schema, columns: Mapping[str, str], encoding: str) -> Records:
    name, suffix = path.name, path.suffix.lower()
    if suffix in (".parquet", ".pq"):
        return _records(name, formats.parquet_frame(path))
    if suffix in (".xlsx", ".xlsm"):
        return _grid_records(name, _best_sheet(path, schema, columns), ragged=True)
    if suffix not in (".csv", ".tsv", ".tab", ".txt", ".json", ".jsonl", ".ndjson", ""):
        raise InputError(f"Cannot read {name}. Save it as CSV, TSV, JSON, JSON Lines, Parquet or xlsx.")
    text = formats.read_text(path, encoding)
    if formats.looks_like_json(path, text):
        values = [value for _, value in formats.json_values(name, text)]
        return _records(name, _unwrapped(values[0], schema, columns) if len(values) == 1 else values)
    lines = io.StringIO(text).readlines()
    # The header is the first line that names most of what we need, and it shows the separator.
    candidates = [
        (start, separator, next(csv.reader([line[:10_000]], delimiter=separator)))
        for start, line in enumerate(lines[:_HEADER_WITHIN])
        for separator in _SEPARATORS
        if line.strip()
    ]
    if not candidates:
        return []
    start, separator, cells = max(candidates, key=lambda found: schema.likeness(columns, found[2]))
    if not schema.likeness(columns, cells)[1]:
        start, separator, _ = max(candidates[: len(_SEPARATORS)], key=lambda found: len(found[2]))
    return _grid_records(name, formats.delimited_rows(name, lines, start, separator), ragged=False)


def _best_sheet(path: Path, schema: Schema, columns: Mapping[str, str]) -> Grid:
    found = []
    for title, rows in formats.workbook_sheets(path).items():
        if rows := [row for row in rows if any(row[1])]:
            scores = [schema.likeness(columns, cells) for _, cells in rows[:_HEADER_WITHIN]]
            found.append((max(scores)[0], title, rows[scores.index(max(scores)) :]))
    if not found:
        raise InputError(f"{path.name} has no rows of data.")
    _, title, rows = max(found, key=lambda sheet: sheet[0])
    if others := [other for score, other, _ in found if score == len(schema.required) and other != title]:
        warn(f'{path.name}: read only the sheet "{title}". To read {", ".join(others)}, save each as a file.')
    return iter(rows)


def _grid_records(name: str, grid: Grid, ragged: bool) -> Records:
    _, typed = next(grid)
    header = [cell.strip() for cell in typed]
    header[0] = header[0] or "Unnamed: 0"
    _require_distinct(name, [column for column in header if column])
    width = max(place for place, column in enumerate(header, 1) if column)
    records: Records = []
    for place, cells in grid:
        if not any(cell.strip() for cell in cells):
            continue
        if cells == typed:
            warn(f"{name}, {place}: passed over a repeat of the header.")
            continue
        stray = [cell for i, cell in enumerate(cells) if cell.strip() and not (i < width and header[i])]
        if stray:
            raise InputError(
                f'{name}, {place}: "{stray[0][:40]}" stands under no column name. Name that column, or put '
                'straight quotes (") around a cell that holds the separator.'
            )
        if len(cells) < width and not ragged:
            raise InputError(
                f'{name}, {place}: the row that starts "{cells[0][:40]}" has {len(cells)} of the header\'s '
                f"{width} cells. Add the missing separators, or remove the line if it is not data."
            )
        cells = [*cells, *[""] * (width - len(cells))]
        records.append({column: cell for column, cell in zip(header, cells, strict=False) if column})
        require_within(name, len(records), formats.MAX_ROWS, "rows")
    return records


def _require_distinct(name: str, header: Sequence[str]) -> None:
    if len(set(header)) < len(header):
        twice = next(column for column in header if header.count(column) > 1)
        raise InputError(f'{name} has two columns named "{twice}". Rename or remove one.')


def _unwrapped(value: Any, schema: Schema, columns: Mapping[str, str]) -> Any:
    """The rows of a JSON document: a list, a list under one key, pandas' columns, or a single row."""
    if not isinstance(value, dict):
        return value
    if schema.likeness(columns, list(value))[0] < len(schema.required):
        lists = [item for item in value.values() if isinstance(item, list) and item and isinstance(item[0], dict)]
        return lists[0] if len(lists) == 1 else [value]
    return value if all(isinstance(item, dict | list) for item in value.values()) else [value]


def _records(name: str, source: Any) -> Records:
    if isinstance(source, Mapping):
        try:
            source = pd.DataFrame(dict(source), dtype=object)
        except ValueError as error:
            raise InputError(f"{name} must be a list of rows, or columns of equal length ({error}).") from None
    if isinstance(source, pd.DataFrame):
        require_within(name, len(source), formats.MAX_ROWS, "rows")
        named = [level for level in source.index.names if level is not None and level not in source.columns]
        frame = source.reset_index(named) if named else source
        header = [str(column).strip() for column in frame.columns]
        _require_distinct(name, header)
        source = (dict(zip(header, row, strict=True)) for row in frame.itertuples(index=False, name=None))
    if not isinstance(source, Iterable) or isinstance(source, str | bytes):
        raise InputError(f"Expected a file's path, a DataFrame or a list of dicts, not {type(source).__name__}.")
    records = []
    for number, record in enumerate(source, 1):
        require_within(name, number, formats.MAX_ROWS, "rows")
        record = record.record() if hasattr(record, "record") else record
        if not isinstance(record, Mapping):
            raise InputError(f"{name}, row {number}: expected a dict of column names, not {record!r:.60}.")
        records.append(dict(_flattened(record)))
    return records


def _flattened(record: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Cell]]:
    for key, value in record.items():
        name = prefix + str(key).strip()
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{name}.")
        else:
            yield name, list(value) if pd.api.types.is_list_like(value) else _text(value)


def _text(value: Any) -> str:
    if isinstance(value, str):
        return str(value)
    if isinstance(value, list):
        return json.dumps(value, ensure_ascii=False, default=str)
    if value is None or value is pd.NA or value is pd.NaT or (isinstance(value, float) and math.isnan(value)):
        return ""
    # pandas turns a column of whole numbers into floats as soon as one is missing.
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _label(value: Any) -> str:
    return unicodedata.normalize("NFC", _text(value).strip())


def _written_list(text: str) -> Any:
    try:
        return json.loads(text, parse_int=str, parse_float=str)
    except (ValueError, RecursionError):
        try:
            return ast.literal_eval(text)
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return None
