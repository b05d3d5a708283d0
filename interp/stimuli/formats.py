"""File formats and their limits: the cells or JSON values that a file holds, before any column has a meaning."""

import csv
import json
import os
import re
from collections.abc import Iterator, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Literal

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


def _unescape(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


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
            yield f"line {first + 1}", [_unescape(cell) for cell in cells]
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
            raise InputError(
                f"{name}, line {error.lineno}, character {error.colno}: not valid JSON ({error.msg})."
            ) from None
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
