"""The cells of an xlsx workbook, as a person sees them in a spreadsheet."""

import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import iterparse

from interp.errors import InputError
from interp.stimuli import formats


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


def read_sheets(path: Path) -> list[Sheet]:
    """Read every sheet of a workbook, in order."""
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            unpacked = sum(member.file_size for member in archive.infolist())
        formats.require_within(f"{path.name}, unpacked,", unpacked, formats.MAX_BYTES, "bytes")
        with path.open("rb") as file:
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            return [_read_sheet(worksheet) for worksheet in book.worksheets]
    except InputError:
        raise
    except (zipfile.BadZipFile, KeyError, OSError, SyntaxError, TypeError, ValueError) as error:
        raise InputError(f"{path.name} is not a readable workbook ({error}). Save it again as .xlsx.") from None


def table_in(name: str, sheet: Sheet, header_row: int) -> formats.CellRows:
    """Give the rows from the header on, unless one of their cells is broken or lies under two column names."""
    for number, fault in sheet.faults.items():
        if number >= header_row:
            raise InputError(f"{name}, {fault}")
    header = sheet.rows[header_row]
    for merge in sheet.merges:
        covered = [header[column].strip() for column in merge.columns if _cell(header, column).strip()]
        if merge.rows[0] > header_row and len(covered) > 1 and _value_of(merge, sheet).strip():
            raise InputError(
                f'{name}, cells {merge.name}: "{_value_of(merge, sheet)[:40]}" is merged across the columns '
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
    for merge in sheet.merges:
        _fill_down(merge, sheet)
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


def _fill_down(merge: Merge, sheet: Sheet) -> None:
    """Copy a merged cell's value, which the file holds only in its first row, into its other rows.

    A row that is otherwise empty is not in `sheet.rows`, so it does not become a copy of the row above.
    """
    value, column = _value_of(merge, sheet), merge.columns[0]
    for number in merge.rows[1:]:
        if cells := sheet.rows.get(number):
            cells += [""] * (column + 1 - len(cells))
            cells[column] = value


def _value_of(merge: Merge, sheet: Sheet) -> str:
    return _cell(sheet.rows.get(merge.rows[0], []), merge.columns[0])


def _cell(cells: Sequence[str], column: int) -> str:
    return cells[column] if column < len(cells) else ""
