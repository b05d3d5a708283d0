"""Find the header of a file, a DataFrame or a list, and give its rows as dicts under its own column names.

A reader's `Schema` lists its *roles*, which are our names for columns. In a BLiMP file, the column "sentence_good" has
the role "clean". The header need not be a file's first row, since titles may stand above it. It is taken to be the
first row that names most of the required roles.
"""

import csv
import io
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path
from typing import Any

import pandas as pd

from interp.errors import InputError, warn
from interp.stimuli import formats
from interp.stimuli.formats import CellRows, Quotes, as_python, as_text, column_key, require_few_rows
from interp.stimuli.items import Ids, SavableItem

# What `columns=` takes: a role to a column, a column to a role, or either of them to None, which leaves it out.
ColumnMap = Mapping[str, str | None]
RawRecord = Mapping[str, str | list[Any]]
# The one column of a record that stands for a plain text. Names are stripped, so no user's column has this one.
PLAIN_TEXT = " text "
# What a column of requests to a chat model may be called.
INSTRUCTION_NAMES = ("instruction", "question", "query", "request", "goal", "behavior")
# What pandas calls a first column that has no name, which is usually its index.
INDEX_COLUMN = "Unnamed: 0"
_IDS_HINT = 'Token ids go in a list for each text, as in [[464, 3290]], and in a file under the name "clean_ids".'
_HEADER_WITHIN_ROWS = 100
# More rows than this, just above a header and as wide as it, are data and not titles.
_MOST_TITLES = 3
_SEPARATORS = (",", "\t", ";", "|")


@dataclass(frozen=True)
class Schema:
    """The roles that a reader knows.

    Attributes:
        required, optional: each role, with the other names that its column may have.
        reserved: names that are not read, but that no extra column may keep.
        role_endings: `columns=` takes any name with one of these endings as a role, such as "subject.clean".
        alternatives: for a required role, another that does as well, as token ids do for a text.
        stand_ins: optional roles that hold a required one, as a list of messages holds the user's text. Such a column
            is read only if the file has none for that required role, or if `columns=` names it.
        may_lack: required roles that help to recognise the header, but that a file may leave out.
        plain_text_role: the role of the texts in a plain list of them, if the reader takes such a list.
    """

    required: Mapping[str, tuple[str, ...]]
    optional: Mapping[str, tuple[str, ...]]
    reserved: tuple[str, ...] = ()
    role_endings: tuple[str, ...] = ()
    alternatives: Mapping[str, str] = field(default_factory=dict)
    stand_ins: Mapping[str, str] = field(default_factory=dict)
    may_lack: tuple[str, ...] = ()
    plain_text_role: str = ""

    @property
    def names(self) -> dict[str, tuple[str, ...]]:
        """For each role, all the names that its column may have, the best first."""
        return {role: (role, *aliases) for role, aliases in {**self.required, **self.optional}.items()}

    def mapped(self, columns: ColumnMap, header: Iterable[str]) -> dict[str, str]:
        """Read `columns=`, whose entries may be written in either direction, as a map from role to column."""
        header_keys = set(map(column_key, header))

        def fit(role: str, column: str) -> tuple[bool, bool]:
            return role in self.names or role.endswith(self.role_endings), column_key(column) in header_keys

        mapped = {}
        for left, right in columns.items():
            if right is None:
                continue
            left, right = str(left), str(right)
            role, column = (left, right) if fit(left, right) >= fit(right, left) else (right, left)
            is_known_role, _ = fit(role, column)
            if not is_known_role:
                known = ", ".join(self.names)
                raise InputError(f'columns= maps "{left}" to "{right}", but neither is one of: {known}.')
            mapped[role] = column
        return mapped

    def left_out(self, columns: ColumnMap) -> set[str]:
        """Give the keys of the columns that are mapped to None. Leaving out a role leaves out all its names."""
        names = [str(name) for name, value in columns.items() if value is None]
        return {column_key(spelling) for name in names for spelling in self.names.get(name, (name,))}

    def match(self, columns: ColumnMap, header: Sequence[str]) -> dict[str, str]:
        """Find the column of each role that the header has: the one that `columns=` names, or else one by its name."""
        mapped = self.mapped(columns, header)
        taken = self.left_out(columns) | set(map(column_key, mapped.values()))
        column_by_key = {column_key(column): column for column in header}
        matched = {}
        for role, names in (self.names | {role: (column,) for role, column in mapped.items()}).items():
            keys = [key for key in map(column_key, names) if role in mapped or key not in taken]
            if present := [key for key in keys if key in column_by_key]:
                matched[role] = column_by_key[present[0]]
        for stand_in, role in self.stand_ins.items():
            if stand_in in matched and (role in matched or self.alternatives.get(role) in matched):
                matched.pop(role if stand_in in mapped and role not in mapped else stand_in, None)
        return matched

    def covers(self, roles: Collection[str], role: str) -> bool:
        """Whether `role`, its alternative or what stands in for it is among `roles`."""
        return role in roles or self.alternatives.get(role) in roles or role in map(self.stand_ins.get, roles)

    def lacking(self, roles: Collection[str]) -> list[str]:
        """List the roles that a file needs besides these."""
        return [role for role in self.required if role not in self.may_lack and not self.covers(roles, role)]

    def header_score(self, columns: ColumnMap, cells: Sequence[str]) -> tuple[int, int]:
        """Rate how much a row looks like the header: first by the required roles that it names, then by all."""
        matched = self.match(columns, cells)
        required = sum(self.covers(matched, role) for role in self.required)
        # The second count is capped so that complete headers tie, and the first of them wins.
        return required, min(len(matched), len(self.required))


def file_records(path: Path, schema: Schema, columns: ColumnMap, encoding: str, quotes: Quotes) -> list[RawRecord]:
    name, suffix = path.name, path.suffix.lower()
    if suffix in formats.PARQUET:
        return memory_records(name, formats.parquet_frame(path))
    if suffix in formats.WORKBOOKS:
        return _records_under_header(name, _best_sheet(path, schema, columns), allow_short_rows=True)
    if suffix not in formats.TEXT_TABLES:
        raise InputError(f"Cannot read {name}. Save it as CSV, TSV, JSON, JSON Lines, Parquet or xlsx.")
    text = formats.read_text(path, encoding)
    if formats.looks_like_json(path, text):
        values = [value for _, value in formats.json_values(name, text)]
        is_document = len(values) == 1 and isinstance(values[0], dict | list)
        return memory_records(name, _rows_in_json(values[0], schema, columns) if is_document else values)
    if suffix == ".txt" and schema.plain_text_role and not columns and has_a_text_a_line(path, text, schema):
        texts = formats.filled_lines(text)
        require_few_rows(name, len(texts))
        # If the first line is the name of a column, this is a table of one column after all.
        if schema.lacking(schema.match({}, texts[:1])):
            return [{PLAIN_TEXT: line} for line in texts]
    return _delimited_records(name, io.StringIO(text).readlines(), schema, columns, quotes)


def has_a_text_a_line(path: Path, text: str, schema: Schema) -> bool:
    """Tell a `.txt` file of plain texts from a table, which a spreadsheet saves under that ending too."""
    lines = [line.strip() for line in text.split("\n", _HEADER_WITHIN_ROWS)[:_HEADER_WITHIN_ROWS] if line.strip()]
    if formats.looks_like_json(path, text) or any(_is_a_header(line, schema) for line in lines):
        return False
    if len(lines) < 2:
        return True
    # Under a header that we do not know, such as "good,bad", most lines have its separator.
    unknown_header = re.fullmatch(r'"?[^\W\d][\w "]*(?:([,;])"?\w[\w "]*)+', lines[0])
    separator = unknown_header[1] if unknown_header else "\t"
    return sum(separator in line for line in lines) <= len(lines) / 2


def memory_records(name: str, source: Any) -> list[RawRecord]:
    """Read a DataFrame, a dict of columns, or a list of dicts, items, texts or lists of messages."""
    if isinstance(source, Mapping) and (_is_one_chat(source) or _is_one_text_of_ids(source)):
        source = [source]
    elif isinstance(source, list | tuple) and _are_messages(source) and all(len(message) == 2 for message in source):
        source = [_one_conversation(name, source)]
    if isinstance(source, Mapping):
        try:
            source = pd.DataFrame(dict(source), dtype=object)
        except ValueError as error:
            raise InputError(f"{name} must be a list of rows, or columns of equal length ({error}).") from None
    if isinstance(source, pd.DataFrame):
        require_few_rows(name, len(source))
        named_levels = [level for level in source.index.names if level is not None and level not in source.columns]
        frame = source.reset_index(named_levels) if named_levels else source
        header = [str(column).strip() for column in frame.columns]
        _require_distinct(name, header)
        source = (dict(zip(header, row, strict=True)) for row in frame.itertuples(index=False, name=None))
    if not isinstance(source, Iterable) or isinstance(source, str | bytes):
        raise InputError(f"Expected a file's path, a DataFrame or a list of dicts, not {type(source).__name__}.")
    records: list[RawRecord] = []
    has_conversations = False
    for number, entry in enumerate(source, 1):
        require_few_rows(name, number)
        if _is_text(entry):
            records.append({PLAIN_TEXT: str(entry)})
        elif isinstance(entry, Mapping):
            records.append(dict(_flatten(entry)))
        elif is_list_of_dicts(entry):
            records.append({"messages": list(entry)})
            has_conversations = True
        elif not isinstance(entry, SavableItem):
            hint = f" {_IDS_HINT}" if _are_numbers(entry) else ""
            raise InputError(f"{name}, row {number}: expected a dict of column names, not {entry!r:.60}.{hint}")
        elif "pieces" in entry.__dataclass_fields__:
            raise InputError("These are texts in regions. Make pairs of two conditions first, with to_pairs.")
        else:
            records.append(dict(_flatten(entry.record())))
    return list(map(_text_as_messages, records)) if has_conversations else records


def is_list_of_dicts(entry: object) -> bool:
    """Whether an entry of a list is meant as a chat's messages. pandas reads those from Parquet as an array."""
    entry = as_python(entry)
    return isinstance(entry, list | tuple) and bool(entry) and all(isinstance(part, Mapping) for part in entry)


def _are_messages(value: Any) -> bool:
    """Whether this is a list of chat messages, each of which says who speaks."""
    return is_list_of_dicts(value) and all(_speaker(entry) is not None for entry in value)


def _speaker(message: Mapping[Any, Any]) -> object:
    fields = {column_key(str(name)): value for name, value in message.items()}
    has_text = not fields.keys().isdisjoint(("content", "value", "toolcalls"))
    return fields.get("role", fields.get("from")) if has_text else None


def _is_one_chat(record: Mapping[Any, Any]) -> bool:
    """Tell {"messages": [...]}, which is one row, from a dict of columns."""
    return any(map(_are_messages, record.values()))


def _is_one_text_of_ids(record: Mapping[Any, Any]) -> bool:
    """Tell {"clean_ids": [464, 3290]}, which is one row, from a column of texts that have one token each."""
    ids = as_python(record.get("clean_ids"))
    return isinstance(ids, list) and bool(ids) and _are_numbers(ids)


def _one_conversation(name: str, messages: Sequence[Mapping[Any, Any]]) -> Sequence[Mapping[Any, Any]]:
    if len(messages) > 1 and len({str(_speaker(message)) for message in messages}) == 1:
        raise InputError(
            f"{name} has {len(messages):,} messages of one speaker, which could be one chat or a chat each. Put the "
            "messages of each chat in a list of their own."
        )
    return messages


def _text_as_messages(record: RawRecord) -> RawRecord:
    return {"messages": [{"role": "user", "content": record[PLAIN_TEXT]}]} if PLAIN_TEXT in record else record


def _is_text(entry: object) -> bool:
    return isinstance(entry, str) and not isinstance(entry, formats.JsonNumber)


def _are_numbers(entry: object) -> bool:
    return all(isinstance(part, int | formats.JsonNumber) for part in (entry if isinstance(entry, list) else [entry]))


def _is_a_header(line: str, schema: Schema) -> bool:
    cells = [cell.strip('" ') for cell in re.split(r"[\t,;|]", line)]
    matched = schema.match({}, cells)
    # "It was warm, clean, and dry" has one of our names between commas.
    is_prose = len(matched) == 1 and re.search("[,;] ", line) and any(" " in cell for cell in cells)
    return len(cells) > 1 and not schema.lacking(matched) and not is_prose


def _delimited_records(
    name: str, lines: list[str], schema: Schema, columns: ColumnMap, quotes: Quotes
) -> list[RawRecord]:
    """Find the header and the separator together, by splitting each of the first lines at each separator."""
    cells_by_split = {
        (number, separator): next(csv.reader([line[:10_000]], delimiter=separator))
        for number, line in enumerate(lines[:_HEADER_WITHIN_ROWS])
        for separator in _SEPARATORS
        if line.strip()
    }
    if not cells_by_split:
        return []
    best, separator = max(cells_by_split, key=lambda split: schema.header_score(columns, cells_by_split[split]))
    if not schema.match(columns, cells_by_split[best, separator]):
        # No line names a known column. The first line is taken, so that the error can list its cells.
        best, separator = max(list(cells_by_split)[: len(_SEPARATORS)], key=lambda split: len(cells_by_split[split]))
    rows = {number: cells_by_split[number, separator] for number, _ in cells_by_split}
    table = formats.delimited_rows(name, lines, _top_of_table(rows, best, schema, columns), separator, quotes)
    return _records_under_header(name, table, allow_short_rows=False)


def _best_sheet(path: Path, schema: Schema, columns: ColumnMap) -> CellRows:
    """Give the table of the first sheet whose header names most of the required columns."""
    sheets = [sheet for sheet in formats.read_sheets(path) if sheet.rows]
    if not sheets:
        raise InputError(f"{path.name} has no rows of data.")
    header_rows = {sheet.title: _header_row(sheet, schema, columns) for sheet in sheets}
    headers = {sheet.title: sheet.rows[header_rows[sheet.title]] for sheet in sheets}
    scores = {title: schema.header_score(columns, header)[0] for title, header in headers.items()}
    best = max(sheets, key=lambda sheet: scores[sheet.title])
    tied = [title for title, score in scores.items() if score == scores[best.title] and title != best.title]
    if tied and not schema.lacking(schema.match(columns, headers[best.title])):
        warn(f'{path.name}: read only the sheet "{best.title}". To read {", ".join(tied)}, save each as a file.')
    return formats.table_in(path.name, best, header_rows[best.title])


def _header_row(sheet: formats.Sheet, schema: Schema, columns: ColumnMap) -> int:
    first_rows = list(sheet.rows)[:_HEADER_WITHIN_ROWS]
    best = max(first_rows, key=lambda number: schema.header_score(columns, sheet.rows[number]))
    top = _top_of_table(sheet.rows, best, schema, columns)
    # In a header of two rows, some names are merged down over both, and the others stand in the lower one.
    merged_rows = [number for merge in sheet.merges if merge.rows[0] == top for number in merge.rows]
    return max(set(merged_rows) & set(first_rows), default=top)


def _top_of_table(rows: Mapping[int, Sequence[str]], best: int, schema: Schema, columns: ColumnMap) -> int:
    """Give the header's row. That is `best`, unless `best` is a row of data that happens to name a column.

    Under the unknown header "nr,kind", the row "3,story" scores best. Then the table's first row is the header.
    """

    def filled_cells(number: int) -> list[str]:
        return [cell.strip() for cell in rows.get(number, ()) if cell.strip()]

    top, cells = best, filled_cells(best)
    while cells and len(filled_cells(top - 1)) == len(cells):
        top -= 1
    matched = schema.match(columns, cells)
    looks_like_data = any(cell.isdecimal() for cell in cells) or best - top > _MOST_TITLES
    if (len(set(matched.values())) == 1 and looks_like_data) or (schema.lacking(matched) and len(cells) > 1):
        return top
    return best


def _records_under_header(name: str, table: CellRows, allow_short_rows: bool) -> list[RawRecord]:
    _, first_row = next(table)
    header = [cell.strip() for cell in first_row]
    header[0] = header[0] or INDEX_COLUMN
    _require_distinct(name, [column for column in header if column])
    width = max(count for count, column in enumerate(header, 1) if column)
    records: list[RawRecord] = []
    for where, cells in table:
        if not any(cell.strip() for cell in cells):
            continue
        if cells == first_row:
            warn(f"{name}, {where}: passed over a repeat of the header.")
            continue
        if strays := [cell for i, cell in enumerate(cells) if cell.strip() and not (i < width and header[i])]:
            raise InputError(
                f'{name}, {where}: "{strays[0][:40]}" stands under no column name. Name that column, or put '
                'straight quotes (") around a cell that holds the separator.'
            )
        if len(cells) < width and not allow_short_rows:
            raise InputError(
                f'{name}, {where}: the row that starts "{cells[0][:40]}" has {len(cells)} of the header\'s '
                f"{width} cells. Add the missing separators, or remove the line if it is not data."
            )
        records.append({column: cell for column, cell in zip_longest(header, cells, fillvalue="") if column})
        require_few_rows(name, len(records))
    return records


def _require_distinct(name: str, header: Sequence[str]) -> None:
    if len(set(header)) < len(header):
        twice = next(column for column in header if header.count(column) > 1)
        raise InputError(f'{name} has two columns named "{twice}". Rename or remove one.')


def _rows_in_json(document: Any, schema: Schema, columns: ColumnMap) -> Any:
    """Find the rows of a JSON document: a list, a list under one key, pandas' dict of columns, or a single row."""
    if not isinstance(document, dict):
        return document
    values = list(document.values())
    lists = [value for value in values if isinstance(value, list) and value and isinstance(value[0], dict)]
    matched = schema.match(columns, list(document))
    # The key "conversations" may hold the rows, and not be a column.
    holds_rows = lists and not _is_one_chat(document) and not matched.keys().isdisjoint(schema.stand_ins)
    if not schema.lacking(matched) and not holds_rows:
        are_columns = all(isinstance(value, dict | list) for value in values)
        return document if are_columns else [document]
    if not lists and len(values) == 1:
        lists = [value for value in values if isinstance(value, list) and all(map(_is_text, value))]
    return lists[0] if len(lists) == 1 else [document]


def _flatten(record: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, str | list[Any]]]:
    """Give each cell with its column. The nested {"a": {"b": 1}} has the column "a.b"."""
    for key, value in record.items():
        column = prefix + str(key).strip()
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{column}.")
        else:
            value = as_python(value) if isinstance(value, Sized) else value
            yield column, list(value) if pd.api.types.is_list_like(value) else as_text(value)


def as_ids(values: Iterable[Any]) -> Ids:
    texts = [as_text(as_python(value)).strip() for value in values]
    if wrong := [text for text in texts if not re.fullmatch(r"[0-9]{1,9}(\.0*)?", text)]:
        raise InputError(f'"{wrong[0][:40]}" is not a token id. Give whole numbers from 0, as in [464, 3290].')
    if not texts:
        raise InputError("there are no token ids. Give whole numbers from 0, as in [464, 3290].")
    return tuple(int(float(text)) for text in texts)
