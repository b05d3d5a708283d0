"""Writing items to a file that a spreadsheet can open, and that reads back the same."""

import csv
import io
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from interp.errors import InputError
from interp.stimuli.atomic import require_replaceable, write_file, writing_to
from interp.stimuli.formats import FilePath, spreadsheet_safe


def writable_path(target: FilePath) -> Path:
    path = Path(target).expanduser()
    if path.suffix.lower() not in (".csv", ".tsv", ".jsonl", ".xlsx"):
        raise InputError(f"Cannot save as {path.name}. End the name in .csv, .tsv, .jsonl or .xlsx.")
    with writing_to(path):
        require_replaceable(path)
    return path


def write_records(path: Path, records: Sequence[Mapping[str, Any]]) -> None:
    """Write records that all have the same keys, in the format that the path's ending names."""
    suffix = path.suffix.lower()
    if suffix == ".jsonl":
        content = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records).encode()
    else:
        rows = [list(records[0]), *([_written(value) for value in record.values()] for record in records)]
        # openpyxl keeps each sheet in a temporary file, so making a workbook can fail on a full disk too.
        with writing_to(path):
            content = _workbook(rows) if suffix == ".xlsx" else _delimited(rows, "\t" if suffix == ".tsv" else ",")
    write_file(path, content)


def _written(value: Any) -> str:
    if isinstance(value, list):
        return json.dumps(value, ensure_ascii=False)
    return "" if value is None else str(value)


def _delimited(rows: list[list[str]], separator: str) -> bytes:
    for number, row in enumerate(rows):
        if separator == "\t" and any("\t" in cell and "\n" in cell for cell in row):
            raise InputError(f"Row {number} has a cell with both a tab and a line break. Save as .jsonl.")
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([map(spreadsheet_safe, row) for row in rows])
    # Without the mark, Excel opens UTF-8 as a legacy code page. Plain ASCII is spared it, for other programs.
    return text.getvalue().encode("ascii" if text.getvalue().isascii() else "utf-8-sig")


def _workbook(rows: list[list[str]]) -> bytes:
    import openpyxl
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE

    book, content = openpyxl.Workbook(), io.BytesIO()
    for number, row in enumerate(rows):
        for column, text in enumerate(row):
            if len(text) > 32_767 or ILLEGAL_CHARACTERS_RE.search(text):
                raise InputError(
                    f'Row {number}: "{rows[0][column]}" holds a control character or over 32,767 characters, '
                    "which a workbook cannot. Save as .jsonl."
                )
            cell = book.active.cell(number + 1, column + 1, text)
            cell.data_type, cell.number_format = "s", "@"
    book.save(content)
    return content.getvalue()
