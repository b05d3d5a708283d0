"""File formats and their limits: the cells or JSON values that a file holds, before any column has a meaning."""

import csv
import json
import math
import os
import re
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any, Literal
from xml.etree.ElementTree import iterparse

import pandas as pd

from interp.arguments import require_type
from interp.errors import InputError, warn

MAX_BYTES = 256 * 2**20
MAX_ROWS = 1_000_000
MAX_CHARACTERS = 100_000

PARQUET, WORKBOOKS = (".parquet", ".pq"), (".xlsx", ".xlsm")
TEXT_TABLES = (".csv", ".tsv", ".tab", ".tok", ".data", ".txt", ".json", ".jsonl", ".ndjson", "")

FilePath = str | PathLike[str]
# In a CSV or TSV file, a " at the start of a cell either opens a quoted cell ("csv") or is part of the text ("text").
Quotes = Literal["csv", "text"]
# Each row's place in the file, such as "line 3", and its cells.
CellRows = Iterator[tuple[str, list[str]]]

_UNREADABLE_FILE = re.compile(r"\S+\.(xls|ods|numbers|docx?|rds|sav|gz|zip)")
_NOT_SPACE = re.compile(r"\S")
_FORMULA = re.compile(r"'*[=+\-@\t\r]")
_SIGNED_NUMBER = re.compile(r"[+-][0-9]*\.?[0-9]+([eE][+-]?[0-9]+)?")
_QUOTING_ADVICE = (
    'If the quotes in this file are part of its texts, pass quotes="text". Otherwise put a cell that starts with " '
    'in quotes, and double the quotes inside it: """Hi,"" she said."'
)


class JsonNumber(str):
    """A number of a JSON file, as it was typed: 1.50 keeps its zero."""


def spreadsheet_safe(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run as a formula. Reading takes it off again."""
    return f"'{text}" if _FORMULA.match(text) and not _SIGNED_NUMBER.fullmatch(text) else text


def require_within(name: str, size: int, limit: int, unit: str) -> None:
    if size > limit:
        raise InputError(f"{name} has more than the limit of {limit:,} {unit}. Split it into smaller parts.")


def require_few_rows(name: str, count: int) -> None:
    require_within(name, count, MAX_ROWS, "rows")


def require_text(name: str, text: str) -> None:
    require_within(name, len(text), MAX_CHARACTERS, "characters")
    if not text.isascii() and re.search("[\ud800-\udfff]", text):
        raise InputError(f"{name} holds half of a character (a lone surrogate). Remove or retype it.")


def as_python(value: Any) -> Any:
    """Turn an array, a tensor or a number of numpy or torch into plain Python. Any other value stays as it is."""
    return value.tolist() if hasattr(value, "tolist") else value


def as_text(value: object) -> str:
    """Write a cell's value as text. A list becomes JSON, and a missing value becomes ""."""
    if isinstance(value, str):
        return str(value)
    if isinstance(value, list):
        return json.dumps(value, ensure_ascii=False, default=lambda x: x.tolist() if hasattr(x, "tolist") else str(x))
    if value is None or value is pd.NA or value is pd.NaT or (isinstance(value, float) and math.isnan(value)):
        return ""
    # pandas turns a column of whole numbers into floats as soon as one is missing.
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def column_key(name: str) -> str:
    """Reduce a column's name to what is left when case, spaces, hyphens and underscores do not count."""
    return re.sub(r"[\s_\-\ufeff\u200b]+", "", name).casefold()


def filled_lines(text: str) -> list[str]:
    return [line.strip() for line in text.split("\n") if line.strip()]


def is_text_file(source: object) -> bool:
    return isinstance(source, str | PathLike) and Path(source).suffix.lower() not in (*PARQUET, *WORKBOOKS)


def is_delimited(source: object) -> bool:
    return is_text_file(source) and "json" not in Path(str(source)).suffix.lower()


def has_table_ending(text: str) -> bool:
    return text.lower().endswith(tuple(ending for ending in (*TEXT_TABLES, *PARQUET, *WORKBOOKS) if ending))


def names_a_file(text: str, may_be_a_prompt: bool = False) -> bool:
    """Tell a file's name from a text, where either may be given.

    The file need not exist or be readable, so that a slip in its name is refused and not given to the model.
    But a prompt may end like a name, as "Summarise notes.txt" does, so there a name with spaces must be a real file.
    """
    if len(text.split()) == 1:
        return has_table_ending(text) or bool(_UNREADABLE_FILE.fullmatch(text.lower()))
    # Unlike Path.is_file, this does not raise for a text that is too long to be a name.
    return has_table_ending(text) and (not may_be_a_prompt or os.path.isfile(text))  # noqa: PTH113


def existing_file(source: FilePath) -> Path:
    require_type("The file", source, FilePath)
    path = Path(source).expanduser()
    try:
        if path.is_dir():
            raise InputError(f"{path} is a folder. Name a file in it.")
        require_within(path.name, path.stat().st_size, MAX_BYTES, "bytes")
    except FileNotFoundError:
        # A name of several words, with neither a folder nor an ending, is more likely a text than a missing file.
        if len(str(source).split()) > 1 and not re.search(r"\S[/\\]\S|\.\w+\Z", str(source)):
            raise InputError(
                f'"{str(source)[:60]}" is taken for the name of a file, and there is none. If it is a text, put it in '
                "a list, or on a line of a .txt file."
            ) from None
        raise InputError(f"There is no file {source} (looked for {path.absolute()}).") from None
    except OSError as error:
        raise InputError(f"Cannot read {source}: {error.strerror}.") from None
    return path


def read_text(path: Path, encoding: str) -> str:
    remedy = 'Save it as UTF-8, or name its encoding, such as encoding="cp1252" or encoding="utf-16".'
    try:
        text = path.read_text(encoding=encoding)
    except UnicodeError:
        raise InputError(f"{path.name} is not {encoding} text. {remedy}") from None
    except LookupError:
        raise InputError(f'Unknown encoding="{encoding}". Try utf-8, cp1252 or utf-16.') from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if "\0" in text:
        raise InputError(f"{path.name} is not {encoding} text. {remedy}")
    return text.removeprefix("\ufeff")


def delimited_rows(name: str, lines: Sequence[str], start: int, separator: str, quotes: Quotes) -> CellRows:
    """Read the rows from the header at `lines[start]` on, and notice a stray quote that runs into later rows."""
    is_padded = separator != "\t" and lines[start].count(f"{separator} ") == lines[start].count(separator)
    quoting: Any = csv.QUOTE_NONE if quotes == "text" else csv.QUOTE_MINIMAL
    reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=is_padded, strict=True, quoting=quoting)
    first, width = start, 0
    try:
        for cells in reader:
            last = start + reader.line_num
            width = width or len(cells)
            if _swallows_rows(cells, lines[first:last], separator, width):
                doubt = f'{name}, line {first + 1}: a " opens a cell that runs on to line {last}'
                if separator == "\t":
                    raise InputError(f"{doubt}, over other rows. {_QUOTING_ADVICE}")
                warn(f"{doubt}, read as one row with line breaks. If they are several rows: {_QUOTING_ADVICE}")
            # This undoes `spreadsheet_safe`.
            yield f"line {first + 1}", [cell.removeprefix("'") if _FORMULA.match(cell) else cell for cell in cells]
            first = last
    except csv.Error as error:
        cause = 'a " opens a cell and does not close it'
        if "expected after" in str(error):
            cause = 'a " opens a cell, and the cell goes on after the next "'
        elif "limit" in str(error):
            cause = f"a cell is over the limit of {MAX_CHARACTERS:,} characters, or {cause}"
        raise InputError(f"{name}, line {first + 1}: {cause}. {_QUOTING_ADVICE}") from None


def _swallows_rows(cells: list[str], lines: Sequence[str], separator: str, width: int) -> bool:
    """Whether two stray quotes have made one well-formed cell out of the `lines` of several rows.

    Prose hardly holds tabs, so a cell with a tab and a line break is enough. It does hold commas, so there each line
    must be exactly as wide as the header, and one cell must span them all.
    """
    spanning = [cell for cell in cells if "\n" in cell and separator in cell]
    if separator == "\t" or not spanning:
        return bool(spanning)
    are_whole_rows = all(line.count(separator) == width - 1 for line in lines if line.strip())
    return are_whole_rows and spanning[0].count("\n") == len(lines) - 1


def looks_like_json(path: Path, text: str) -> bool:
    return "json" in path.suffix.lower() or bool(re.match(r'\s*(\[\s*)?\{\s*"', text))


def json_values(name: str, text: str) -> Iterator[tuple[int, Any]]:
    """Read each top-level value of JSON or JSON Lines, with the number of its line. Numbers stay as typed."""
    decoder = json.JSONDecoder(parse_int=JsonNumber, parse_float=JsonNumber)
    start, end, line = 0, 0, 1
    while next_value := _NOT_SPACE.search(text, end):
        line += text.count("\n", start, next_value.start())
        start = next_value.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            where = f"{name}, line {error.lineno}, character {error.colno}"
            raise InputError(f"{where}: not valid JSON ({error.msg}).") from None
        except RecursionError:
            raise InputError(f"{name}, line {line}: the JSON is nested too deeply to be data.") from None
        yield line, value


def parquet_frame(path: Path) -> pd.DataFrame:
    import pyarrow
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(path) as file:
            metadata = file.metadata
            unpacked = sum(metadata.row_group(i).total_byte_size for i in range(metadata.num_row_groups))
            require_few_rows(path.name, metadata.num_rows)
            require_within(f"{path.name}, unpacked,", unpacked, MAX_BYTES, "bytes")
            return file.read().to_pandas(integer_object_nulls=True)
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path.name} is not a readable Parquet file ({error}).") from None


@dataclass(frozen=True)
class Merge:
    """Cells that are shown as one, such as "A2:A5". Rows count from 1, as in the sheet, and columns from 0."""

    name: str
    rows: range
    columns: range


@dataclass
class Sheet:
    """The rows that are not empty, by their numbers. A merged cell's value stands in each of its rows."""

    title: str
    rows: dict[int, list[str]] = field(default_factory=dict)
    merges: list[Merge] = field(default_factory=list)
    # By the row's number, why one of its cells has no value. That matters only if the row is read.
    faults: dict[int, str] = field(default_factory=dict)

    def cell(self, row: int, column: int) -> str:
        cells = self.rows.get(row, [])
        return cells[column] if column < len(cells) else ""


def read_sheets(path: Path) -> list[Sheet]:
    """Read every sheet of a workbook, in order."""
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            unpacked = sum(member.file_size for member in archive.infolist())
        require_within(f"{path.name}, unpacked,", unpacked, MAX_BYTES, "bytes")
        with path.open("rb") as file:
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            return [_read_sheet(worksheet) for worksheet in book.worksheets]
    except InputError:
        raise
    except (zipfile.BadZipFile, KeyError, OSError, SyntaxError, TypeError, ValueError) as error:
        raise InputError(f"{path.name} is not a readable workbook ({error}). Save it again as .xlsx.") from None


def table_in(name: str, sheet: Sheet, header_row: int) -> CellRows:
    """Give the rows from the header on, unless one of their cells is broken or lies under two column names."""
    for number, fault in sheet.faults.items():
        if number >= header_row:
            raise InputError(f"{name}, {fault}")
    for merge in sheet.merges:
        value = sheet.cell(merge.rows[0], merge.columns[0])
        covered = list(filter(None, (sheet.cell(header_row, column).strip() for column in merge.columns)))
        if merge.rows[0] > header_row and len(covered) > 1 and value.strip():
            raise InputError(
                f'{name}, cells {merge.name}: "{value[:40]}" is merged across the columns '
                f'"{covered[0]}" and "{covered[1]}", so it could belong to each of them or to one. Unmerge the cells '
                "and type it where it belongs, or remove the row if it is a heading."
            )
    return ((f"sheet row {number}", cells) for number, cells in sheet.rows.items() if number >= header_row)


def _read_sheet(worksheet: Any) -> Sheet:
    sheet = Sheet(worksheet.title)
    worksheet.reset_dimensions()  # Some programs write a wrong size, which would cut rows off.
    for number, cells in enumerate(worksheet.iter_rows(), 1):
        texts = ["" if cell.value is None else str(cell.value) for cell in cells]
        if any(text.strip() for text in texts):
            sheet.rows[number] = texts
        for cell in cells:
            if cell.data_type == "e":
                sheet.faults[number] = (
                    f"cell {cell.coordinate}: the spreadsheet shows the error {cell.value}. "
                    "Format the cell as text and type it again."
                )
    _find_merges_and_formulas(worksheet, sheet)
    # The file holds a merged cell's value only in its first row. A row that is otherwise empty stays empty.
    for merge in sheet.merges:
        column = merge.columns[0]
        for number in merge.rows[1:]:
            if row := sheet.rows.get(number):
                row += [""] * (column + 1 - len(row))
                row[column] = sheet.cell(merge.rows[0], column)
    return sheet


def _find_merges_and_formulas(worksheet: Any, sheet: Sheet) -> None:
    """Read these from the sheet's XML. openpyxl reports them only in its slow mode, which builds every empty cell."""
    from openpyxl.utils.cell import coordinate_to_tuple, range_boundaries

    with worksheet._get_source() as xml:
        for _, element in iterparse(xml):
            tag = element.tag.rpartition("}")[2]
            if tag == "mergeCell":
                left, top, right, bottom = range_boundaries(element.attrib["ref"])
                sheet.merges.append(Merge(element.attrib["ref"], range(top, bottom + 1), range(left - 1, right)))
            elif tag == "c" and element.find("{*}f") is not None:
                # A formula whose value is an empty text has the type "str".
                if not element.findtext("{*}v") and element.get("t") != "str":
                    sheet.faults[coordinate_to_tuple(element.get("r"))[0]] = (
                        f"cell {element.get('r')}: the file holds a formula but not its value. Open the file in a "
                        "spreadsheet and save it again, or format the cell as text."
                    )
            elif tag == "row":
                element.clear()
