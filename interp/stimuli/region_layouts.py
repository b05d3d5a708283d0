"""Make a row for each region out of a row for each text: a wide table, or sentences with marks between regions."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from interp.errors import InputError
from interp.stimuli import formats
from interp.stimuli.records import as_text
from interp.stimuli.schema import column_key
from interp.stimuli.tables import Row
from interp.stimuli.token_ids import refuse_ids
from interp.stimuli.versions import as_conditions, differing_columns, is_sentence

LABELS = ("suite", "item", "condition")
# Conditions are often named after these, which are words of the text all the same.
_COMPLEMENTISERS = {"that", "what", "who", "which", "whether", "if"}
_NO_REGIONS = {"note", "notes", "comment", "comments", "remark", "remarks", "list", "experiment", "source", "question"}


def from_columns(name: str, rows: Sequence[Row], chosen: list[str] | None) -> list[Row]:
    """Give a row for each region of a wide table. `chosen` names the columns that are regions."""
    header = {column_key(column): column for row in rows for column in row.typed}
    listed = ", ".join(header.values())
    if unknown := [column for column in chosen or () if column_key(column) not in header]:
        raise InputError(f'{name} has no column "{unknown[0]}". Its columns are: {listed}.')
    regions = _unlabelled_columns(rows) if chosen is None else [header[column_key(column)] for column in chosen]
    if not regions or (chosen is None and _has_a_row_a_piece(rows, regions)):
        raise InputError(
            f'{name} has no column "text" or "word". Its columns are: {listed}. If each row is a region or a word, '
            f'name that column, as in columns={{"text": "{_likeliest_text(rows, regions)}"}}.'
        )
    _require_a_row_a_text(rows, regions)
    for column in regions:
        refuse_ids(name, column, [row.typed.get(column, "") for row in rows])
    if chosen is None and (odd := next((column for column in regions if _is_a_label(rows, column, regions)), None)):
        raise InputError(
            f'{name}: the column "{odd}" does not look like a region of the text. If it is one, pass '
            f"regions={regions}. If it is not, name the columns that are, in order, as in "
            f"regions={[column for column in regions if not _is_a_label(rows, column, regions)]}."
        )
    return [piece for row in rows for piece in _pieces(row, regions, ((name, _cell(row, name)) for name in regions))]


def from_marks(name: str, rows: Sequence[Row], mark: str, names: list[str] | None) -> list[Row]:
    """Give a row for each region of texts that `mark` divides. Without `names`, the regions are numbered from 1."""
    if not mark.strip():
        raise InputError('split= is the mark between regions, such as "/". Texts are split at spaces without it.')
    candidates = [rows[0].sources["text"]] if "text" in rows[0].cells else _unlabelled_columns(rows)
    marked = [column for column in candidates if any(mark in _cell(row, column) for row in rows)]
    if not marked:
        raise InputError(f'{name}: no text has "{mark}" in it. Give split= the mark that is between the regions.')
    if len(marked) > 1:
        raise InputError(
            f'{name}: both "{marked[0]}" and "{marked[1]}" have "{mark}" in them. '
            f'Name the texts, as in columns={{"text": "{marked[0]}"}}.'
        )
    if names and len(set(names)) < len(names):
        raise InputError("regions= has a name twice. Give each region its own.")
    _require_a_row_a_text(rows, marked)
    pieces, firsts = [], dict[tuple[str, str], tuple[Row, int]]()
    for row in rows:
        parts = [part.strip() for part in _cell(row, marked[0]).split(mark)]
        if names and len(parts) != len(names):
            raise row.error(
                f'"{mark}" divides the text into {len(parts)} regions, but regions= names {len(names)}. '
                f'Write "{mark} {mark}" where a region is empty.'
            )
        # Conditions are compared region by region. Another item, such as a filler, may have more or fewer.
        first, count = firsts.setdefault((row.label("suite"), row.label("item")), (row, len(parts)))
        if len(parts) != count:
            raise row.error(
                f'"{mark}" divides the text into {len(parts)} regions, but row {first.number} of the same item into '
                f'{count}, so unlike regions would be compared. Write "{mark} {mark}" where a region is empty.'
            )
        regions = names or [str(number) for number in range(1, len(parts) + 1)]
        pieces += _pieces(row, marked, zip(regions, parts, strict=True))
    return pieces


def _pieces(row: Row, columns: Collection[str], texts: Iterable[tuple[str, str]]) -> list[Row]:
    """Give a row for each region's name and text. The `columns` that they came from are not carried along."""
    labels, carried = _labels(row), {column: cell for column, cell in row.typed.items() if column not in columns}
    pieces = []
    for region, text in texts:
        formats.require_text(f'{row.where}: "{region}"', text)
        cells = {ours: row.cells[ours] for ours in labels} | {"region": region, "text": text}
        pieces.append(replace(row, cells=cells, typed=carried, sources=labels))
    return pieces


def _cell(row: Row, column: str) -> str:
    return as_text(row.typed.get(column, ""))


def _labels(row: Row) -> dict[str, str]:
    return {ours: theirs for ours, theirs in row.sources.items() if ours in (*LABELS, "group", "join")}


def _unlabelled_columns(rows: Sequence[Row]) -> list[str]:
    labels = _labels(rows[0]).values()
    header = dict.fromkeys(column for row in rows for column in row.typed)
    return [column for column in header if column not in labels and not column.startswith("Unnamed: 0")]


def _has_a_row_a_piece(rows: Sequence[Row], columns: Sequence[str]) -> bool:
    """Whether this is a long table after all: it numbers its pieces, or an item has many rows of single words."""
    if {"region", "region_number", "position"} & set(rows[0].cells):
        return True
    is_repeated = len({tuple(map(row.label, LABELS)) for row in rows}) < len(rows)
    cells = [_cell(row, column).split() for row in rows for column in columns]
    return is_repeated and sum(len(words) > 1 for words in cells) < len(rows) / 2


def _likeliest_text(rows: Sequence[Row], columns: Sequence[str]) -> str:
    """The column with the most different words, as an example for a message."""

    def words(column: str) -> int:
        return len({cell for row in rows if re.search(r"[^\W\d]", cell := _cell(row, column))})

    return max(columns, key=words, default="its name in the file")


def _require_a_row_a_text(rows: Sequence[Row], columns: Sequence[str]) -> None:
    seen: dict[tuple[str, ...], Row] = {}
    for row in rows:
        first = seen.setdefault(tuple(map(row.label, LABELS)), row)
        if first is row:
            continue
        factors = [column for column in differing_columns(first, row) if column not in columns]
        separate = as_conditions(row, factors[0]) if factors else 'Tell them apart in a column "condition".'
        raise row.error(
            f"row {first.number} has the same item and condition. {separate} If each row is a region or a word, "
            f'name that column, as in columns={{"text": "{_likeliest_text(rows, columns)}"}}.'
        )


def _is_a_label(rows: Sequence[Row], column: str, regions: Sequence[str]) -> bool:
    """Whether a column holds notes, numbers, the levels of a factor, or the whole text."""
    cells = [_cell(row, column).strip() for row in rows]
    if (column_key(column) in _NO_REGIONS and any(cells)) or all(re.fullmatch(r"[-+\d.]*\d", cell) for cell in cells):
        return True
    if _is_a_word_beside_a_sentence(rows, column, regions):
        return True
    levels = [re.split(r"[\W_]+", row.label("condition").casefold()) for row in rows]
    if len(set(cells)) > 1 and all(cell.casefold() in named for cell, named in zip(cells, levels, strict=True) if cell):
        return all(cells) and not {cell.casefold() for cell in cells} <= _COMPLEMENTISERS
    others = [[as_text(cell).strip() for name, cell in row.typed.items() if name != column] for row in rows]
    return all(sum(bool(part) and part in cell for part in rest) > 2 for cell, rest in zip(cells, others, strict=True))


def _is_a_word_beside_a_sentence(rows: Sequence[Row], column: str, regions: Sequence[str]) -> bool:
    """Such as "passive", before the start of the text or after its end."""
    if not all(re.fullmatch(r"[^\W\d][\w-]*", cell := _cell(row, column).strip()) and cell.islower() for row in rows):
        return False
    place = regions.index(column)
    before = [" ".join(_cell(row, name) for name in regions[:place]).strip() for row in rows]
    after = [" ".join(_cell(row, name) for name in regions[place + 1 :]).strip() for row in rows]
    if not any(before):
        return all(text[:1].isupper() and is_sentence(text) for text in after)
    return not any(after) and all(text.endswith((".", "!", "?")) and is_sentence(text) for text in before)
