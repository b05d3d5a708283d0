"""The records that a file, a DataFrame or a list holds, under its own column names."""

import csv
import io
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from interp.errors import InputError, warn
from interp.stimuli import formats, workbooks
from interp.stimuli.formats import Grid, Quotes, require_within
from interp.stimuli.schema import Columns, Schema

Cell = str | list[Any]
Records = list[dict[str, Cell]]
# The one column of a record that stands for a plain text. Names are stripped, so no user's column has this one.
PLAIN_TEXT = " text "
_HEADER_WITHIN = 100
# More rows than this, just above a header and as wide as it, are data and not titles.
_MOST_TITLES = 3
_SEPARATORS = (",", "\t", ";", "|")


def file_records(path: Path, schema: Schema, columns: Columns, encoding: str, quotes: Quotes) -> Records:
    name, suffix = path.name, path.suffix.lower()
    if suffix in formats.PARQUET:
        return given_records(name, formats.parquet_frame(path))
    if suffix in formats.WORKBOOKS:
        return _grid_records(name, _best_sheet(path, schema, columns), ragged=True)
    if suffix not in formats.TEXT_TABLES:
        raise InputError(f"Cannot read {name}. Save it as CSV, TSV, JSON, JSON Lines, Parquet or xlsx.")
    text = formats.read_text(path, encoding)
    if formats.looks_like_json(path, text):
        values = [value for _, value in formats.json_values(name, text)]
        is_document = len(values) == 1 and isinstance(values[0], dict | list)
        return given_records(name, _unwrapped(values[0], schema, columns) if is_document else values)
    lines = io.StringIO(text).readlines()
    if suffix == ".txt" and schema.of_texts and not columns and holds_lines(path, text, schema):
        texts = [line.strip() for line in lines if line.strip()]
        require_within(name, len(texts), formats.MAX_ROWS, "rows")
        # A table of one column starts with its name.
        if schema.lacking(schema.matched({}, texts[:1])):
            return [{PLAIN_TEXT: line} for line in texts]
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
    above = {line: cells for line, split_at, cells in candidates if split_at == separator and line <= start}
    start = _top_of_table(above, start, schema, columns)
    return _grid_records(name, formats.delimited_rows(name, lines, start, separator, quotes), ragged=False)


def holds_lines(path: Path, text: str, schema: Schema) -> bool:
    """Whether a `.txt` file has a text on each line. A spreadsheet saves a table under that ending too."""
    lines = [line.strip() for line in text.split("\n", _HEADER_WITHIN)[:_HEADER_WITHIN] if line.strip()]
    if formats.looks_like_json(path, text) or any(_is_a_header(line, schema) for line in lines):
        return False
    if len(lines) < 2:
        return True
    # Under a header that we do not know, such as "good,bad", most lines have its separator.
    unknown = re.fullmatch(r'"?[^\W\d][\w "]*(?:([,;])"?\w[\w "]*)+', lines[0])
    separator = unknown[1] if unknown else "\t"
    return sum(separator in line for line in lines) <= len(lines) / 2


def _is_a_header(line: str, schema: Schema) -> bool:
    cells = [cell.strip('" ') for cell in re.split(r"[\t,;|]", line)]
    matched = schema.matched({}, cells)
    # "It was warm, clean, and dry" has one of our names between commas.
    is_prose = len(matched) == 1 and re.search("[,;] ", line) and any(" " in cell for cell in cells)
    return len(cells) > 1 and not schema.lacking(matched) and not is_prose


def given_records(name: str, source: Any) -> Records:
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
    records: Records = []
    for number, record in enumerate(source, 1):
        require_within(name, number, formats.MAX_ROWS, "rows")
        if hasattr(record, "pieces"):
            raise InputError("These are texts in regions. Make pairs of two conditions first, with to_pairs.")
        if is_text(record):
            records.append({PLAIN_TEXT: str(record)})
            continue
        record = record.record() if hasattr(record, "record") else record
        if not isinstance(record, Mapping):
            raise InputError(f"{name}, row {number}: expected a dict of column names, not {record!r:.60}.")
        records.append(dict(_flattened(record)))
    return records


def is_text(entry: object) -> bool:
    return isinstance(entry, str) and not isinstance(entry, formats.JsonNumber)


def as_text(value: Any) -> str:
    if isinstance(value, str):
        return str(value)
    if isinstance(value, list):
        return json.dumps(value, ensure_ascii=False, default=_written)
    if value is None or value is pd.NA or value is pd.NaT or (isinstance(value, float) and math.isnan(value)):
        return ""
    # pandas turns a column of whole numbers into floats as soon as one is missing.
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _written(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _best_sheet(path: Path, schema: Schema, columns: Columns) -> Grid:
    """The table of the first sheet whose header names most of the required columns."""
    sheets = [sheet for sheet in workbooks.read_sheets(path) if sheet.rows]
    if not sheets:
        raise InputError(f"{path.name} has no rows of data.")
    header_rows = {sheet.title: _header_row(sheet, schema, columns) for sheet in sheets}
    headers = {sheet.title: sheet.rows[header_rows[sheet.title]] for sheet in sheets}
    scores = {title: schema.likeness(columns, header)[0] for title, header in headers.items()}
    best = max(sheets, key=lambda sheet: scores[sheet.title])
    others = [title for title, score in scores.items() if score == scores[best.title] and title != best.title]
    if others and not schema.lacking(schema.matched(columns, headers[best.title])):
        warn(f'{path.name}: read only the sheet "{best.title}". To read {", ".join(others)}, save each as a file.')
    return workbooks.table_in(path.name, best, header_rows[best.title])


def _header_row(sheet: workbooks.Sheet, schema: Schema, columns: Columns) -> int:
    """The number of the first row that names most of what we need."""
    first_rows = list(sheet.rows)[:_HEADER_WITHIN]
    found = max(first_rows, key=lambda number: schema.likeness(columns, sheet.rows[number]))
    found = _top_of_table(sheet.rows, found, schema, columns)
    # In a header of two rows, some names are merged down over both, and the others stand in the lower one.
    spanned = [number for merge in sheet.merges if merge.rows[0] == found for number in merge.rows]
    return max(set(spanned) & set(first_rows), default=found)


def _top_of_table(rows: Mapping[int, Sequence[str]], found: int, schema: Schema, columns: Columns) -> int:
    """Give `found`, unless that is a row of data with a word such as "story" in it. Then give its table's first row.

    Under a header that we do not know, such a row names more of our columns than the header does.
    """

    def filled(number: int) -> list[str]:
        return [cell.strip() for cell in rows.get(number, ()) if cell.strip()]

    top, cells = found, filled(found)
    while cells and len(filled(top - 1)) == len(cells):
        top -= 1
    matched = schema.matched(columns, cells)
    looks_like_data = any(cell.isdecimal() for cell in cells) or found - top > _MOST_TITLES
    if (len(set(matched.values())) == 1 and looks_like_data) or (schema.lacking(matched) and len(cells) > 1):
        return top
    return found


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


def _unwrapped(value: Any, schema: Schema, columns: Columns) -> Any:
    """The rows of a JSON document: a list, a list under one key, pandas' columns, or a single row."""
    if not isinstance(value, dict):
        return value
    if schema.lacking(schema.matched(columns, list(value))):
        lists = [item for item in value.values() if isinstance(item, list) and item and isinstance(item[0], dict)]
        if not lists and len(value) == 1:
            lists = [item for item in value.values() if isinstance(item, list) and all(map(is_text, item))]
        return lists[0] if len(lists) == 1 else [value]
    return value if all(isinstance(item, dict | list) for item in value.values()) else [value]


def _flattened(record: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Cell]]:
    for key, value in record.items():
        name = prefix + str(key).strip()
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{name}.")
        else:
            value = value.tolist() if hasattr(value, "tolist") and hasattr(value, "__len__") else value
            yield name, list(value) if pd.api.types.is_list_like(value) else as_text(value)
