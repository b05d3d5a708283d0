"""Read texts in pieces: long tables, wide ones and SyntaxGym's suites."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import groupby, pairwise
from os import PathLike
from typing import Any

from interp.arguments import checked, listed
from interp.errors import InputError, warn
from interp.stimuli import formats, suites
from interp.stimuli.records import as_text
from interp.stimuli.regions import Passage, Piece, Regions, by_item
from interp.stimuli.schema import Schema, column_key
from interp.stimuli.tables import ALREADY_READ, ENCODING_IDLE, Row, Source, read_rows

_PIECES = Schema(
    required={"item": ("item_number", "item_id", "item_no", "story", "story_id", "text_id", "sentence_id", "id")},
    optional={
        "text": ("word", "content"),
        "condition": ("condition_name", "cond"),
        "region": ("region_name",),
        "region_number": (),
        "position": ("zone", "word_number", "word_index", "word_position"),
        "suite": (),
        "group": (),
        "join": (),
    },
)
# Conditions are often named after these, which are words of the text all the same.
_COMPLEMENTISERS = {"that", "what", "who", "which", "whether", "if"}
_NO_REGIONS = {"note", "notes", "comment", "comments", "remark", "remarks", "list", "experiment", "source", "question"}
_LABELS = ("suite", "item", "condition")


@checked(encoding=ENCODING_IDLE, **dict.fromkeys(("columns", "join", "regions"), ALREADY_READ))
def read_regions(
    source: Source | Regions,
    *,
    columns: Mapping[str, Any] | None = None,
    regions: str | Iterable[str] | None = None,
    join: str = " ",
    encoding: str = "utf-8",
) -> Regions:
    """Read a table with a row a region or word, one with a column a region, or a SyntaxGym suite.

    Args:
        columns: maps our names to the file's, as in `{"text": "token"}`.
        regions: for a table with a column a region, those columns in order. By default, all that have no other meaning.
        join: what goes between two pieces, unless there is a column `join`.
    """
    if isinstance(source, Regions):
        return source
    name, suite, formulas = "the suite", source, tuple[str, ...]()
    if isinstance(source, str | PathLike):
        name, suite = (path := formats.existing_file(source)).name, suites.suite_in(path, encoding)
    if is_suite := suites.is_suite(suite):
        source, formulas = suites.rows_and_formulas(suite, name)  # type: ignore[arg-type]
    rows = read_rows(source, _PIECES, columns, encoding)
    name = name if is_suite else rows[0].where.partition(", row ")[0]
    if regions is not None or "text" not in rows[0].cells:
        rows = _lengthened(name, rows, None if regions is None else listed("regions", regions))
    elif not columns:
        _require_one_text_column(name, rows)
    if join != " " and "join" in rows[0].cells:
        warn("join= does nothing here: the table has a join column.")
    members: dict[tuple[str, ...], list[tuple[int, Row]]] = {}
    for index, row in enumerate(rows):
        key = tuple(row.required_label(own) if own in row.cells else "" for own in _LABELS)
        members.setdefault(key, []).append((index, row))
    found = Regions(_passage(name, key, own, join, formulas) for key, own in members.items())
    _check_design(name, found)
    return found


def _require_one_text_column(name: str, rows: Sequence[Row]) -> None:
    """Beside a column of words, "text" may be the whole text or its title."""
    word = next((column for column in rows[0].extra if column_key(column) == "word"), None)
    for first, second in pairwise(rows if word else ()):
        alike = all(first.label(own) == second.label(own) for own in (*_LABELS, "text"))
        if alike and word and first.extra[word] != second.extra[word]:
            raise InputError(
                f'{name} has both "text" and "{word}". Name the pieces, as in columns={{"text": "{word}"}}.'
            )


def _lengthened(name: str, rows: Sequence[Row], chosen: list[str] | None) -> list[Row]:
    """A row for each region of a wide table."""
    header = {column_key(column): column for row in rows for column in row.typed}
    labels = {ours: theirs for ours, theirs in rows[0].sources.items() if ours in (*_LABELS, "group", "join")}
    if unknown := [column for column in chosen or () if column_key(column) not in header]:
        raise InputError(f'{name} has no column "{unknown[0]}". Its columns are: {", ".join(header.values())}.')
    others = [own for own in header.values() if own not in labels.values() and not re.fullmatch(r"Unnamed: 0.*", own)]
    regions = others if chosen is None else [header[column_key(column)] for column in chosen]
    long = 'If each row is a region or a word, name that column, as in columns={"text": "its name in the file"}.'
    if not regions or (chosen is None and {"region", "region_number", "position"} & set(rows[0].cells)):
        raise InputError(f'{name} has no column "text". Its columns are: {", ".join(header.values())}. {long}')
    seen: dict[tuple[str, ...], Row] = {}
    for row in rows:
        if (first := seen.setdefault(tuple(map(row.label, _LABELS)), row)) is not row:
            raise row.error(f'row {first.number} has the same item and condition. Add a column "condition". {long}')
    if chosen is None and (odd := next((own for own in regions if _is_a_label(rows, own)), None)):
        raise InputError(
            f'{name}: the column "{odd}" does not look like a region of the text. '
            f"Name the columns that are, in order, as in regions={[own for own in regions if own != odd][:3]}."
        )
    lengthened = []
    for row in rows:
        kept = {column: cell for column, cell in row.typed.items() if column not in regions}
        for region in regions:
            formats.require_text(f'{row.where}: "{region}"', text := as_text(row.typed.get(region, "")))
            cells = {ours: row.cells[ours] for ours in labels} | {"region": region, "text": text}
            lengthened.append(replace(row, cells=cells, typed=kept, sources=labels))
    return lengthened


def _is_a_label(rows: Sequence[Row], column: str) -> bool:
    """Whether a column holds notes, numbers, the levels of a factor that the condition's name spells, or it all."""
    cells = [as_text(row.typed.get(column, "")).strip() for row in rows]
    if (column_key(column) in _NO_REGIONS and any(cells)) or all(re.fullmatch(r"[-+\d.]*\d", own) for own in cells):
        return True
    levels = [re.split(r"[\W_]+", row.label("condition").casefold()) for row in rows]
    if len(set(cells)) > 1 and all(cell.casefold() in own for cell, own in zip(cells, levels, strict=True) if cell):
        return all(cells) and not {cell.casefold() for cell in cells} <= _COMPLEMENTISERS
    others = [[as_text(own).strip() for name, own in row.typed.items() if name != column] for row in rows]
    return all(sum(bool(own) and own in cell for own in rest) > 2 for cell, rest in zip(cells, others, strict=True))


def _whole_number(row: Row, name: str) -> int:
    if not re.fullmatch(r"\d{1,9}(\.0*)?", cell := row.label(name)):
        raise row.error(
            f'"{row.sources.get(name, name)}" is "{cell}", but it gives the order, so it is a whole number.'
        )
    return int(float(cell))


def _in_order(members: list[tuple[int, Row]]) -> list[tuple[int, Row]]:
    """Sort the pieces by the columns that number them, and otherwise as in the file."""
    rows = [row for _, row in members]
    order = [name for name in ("region_number", "position") if name in rows[0].cells]
    regions = [name for name, _ in groupby((row.label("region"), row.label("region_number")) for row in rows)]
    periods = (size for size in range(2, len(regions) // 2 + 1) if not len(regions) % size)
    if "position" not in order and any(regions == regions[:size] * (len(regions) // size) for size in periods):
        raise rows[-1].error(
            f'the regions of the item "{rows[0].label("item")}" start again. If the rows are of several conditions, '
            'add or map a column "condition". If they are one text, number them in a column "position".'
        )
    if not order and all(row.label("region").isdecimal() for row in rows):
        order = ["region"]
    keyed = sorted(
        ((tuple(_whole_number(row, name) for name in order), index, row) for index, row in members),
        key=lambda own: own[:2],
    )
    for (first, _, earlier), (second, _, row) in pairwise(keyed if "position" in order else ()):
        name = row.sources["position"]
        if first == second:
            raise row.error(f'row {earlier.number} has the same item, condition and "{name}". Keep one row a piece.')
        if len(order) == 1 and second[0] > first[0] + 1:
            warn(
                f'{row.where}: "{name}" jumps from {first[0]} to {second[0]}. If words are missing, so is their '
                f"context."
            )
            break
    return [(index, row) for _, index, row in keyed]


def _passage(
    name: str, key: tuple[str, ...], members: list[tuple[int, Row]], join: str, formulas: tuple[str, ...]
) -> Passage:
    suite, item, condition = key
    where = f"{name}, item {item}" + f", condition {condition}" * bool(condition)
    pieces, counts = [], Counter[str]()
    stretches = groupby(_in_order(members), lambda own: (own[1].label("region"), own[1].label("region_number")))
    for count, ((region, number), stretch) in enumerate(stretches, 1):
        counts[region := region or number] += 1
        label = f"{region} ({counts[region]})" if region and counts[region] > 1 else region
        number = number or (region if region.isdecimal() else str(count))
        for index, row in stretch:
            if isinstance(text := row.cells["text"], list):
                raise row.error('"text" is a list. Give each piece a row of its own.')
            own = str(row.cells.get("join", join))
            pieces.append(Piece(text.strip(), own, label, int(float(number)), index, _columns(row, region)))
    if not any(piece.text for piece in pieces):
        raise InputError(f"{where}: every piece is empty. Fill one in, or remove the rows.")
    if len(groups := {row.label("group") for _, row in members}) > 1:
        raise InputError(f"{where}: its rows are in several groups. Give them one.")
    group = groups.pop() or "/".join(filter(None, (suite, item)))
    return Passage(suite, item, condition, group, tuple(pieces), formulas, where)


def _columns(row: Row, region: str) -> dict[str, str]:
    """Give a row's columns, under our names first, and then the input's others under their own."""
    ours = {name: row.label(name) for name in _LABELS if name in row.cells}
    if "region" in row.cells or "region_number" in row.cells:
        ours["region"] = region
    ours["text"] = as_text(row.cells["text"])
    for column, cell in row.typed.items():
        known = next((name for name, theirs in row.sources.items() if theirs == column), None)
        if known and column_key(column) == column_key(known):
            ours.setdefault(known, as_text(cell))
        elif not re.fullmatch(r"Unnamed: 0.*", column):
            ours[f"file_{column}" if column_key(column) in (*ours, *row.sources) else column] = as_text(cell)
    return ours


def _check_design(name: str, texts: Regions) -> None:
    if twice := [id for id, count in Counter(text.id for text in texts).items() if count > 1]:
        raise InputError(f'{name}: two texts would both be called "{twice[0]}". Take the "/" out of the names.')
    conditions: dict[str, dict[str, None]] = {}
    for text in texts:
        conditions.setdefault(text.suite, {})[text.condition] = None
    lacking = []
    for (suite, item), own in by_item(texts).items():
        if len({text.group for text in own.values()}) > 1:
            raise InputError(f'{name}: the conditions of item {item} are in several groups. Rename the column "group".')
        if missing := [condition for condition in conditions[suite] if condition not in own]:
            lacking.append(f"item {item} has no condition {' or '.join(missing)}")
    if lacking:
        _require_one_spelling(name, texts)
        warn(f"{name}: {'; '.join(lacking[:5])}{f'; and {len(lacking) - 5} more items lack one' * (len(lacking) > 5)}.")


def _require_one_spelling(name: str, texts: Regions) -> None:
    """A slip in one row's label would split its text in two. Names that always come together are meant to differ."""
    for label in ("item", "condition"):
        spellings: dict[tuple[str, str], str] = {}
        others: dict[tuple[str, str], set[str]] = {}
        for text in texts:
            own, other = (text.item, text.condition) if label == "item" else (text.condition, text.item)
            others.setdefault((text.suite, own), set()).add(other)
        for (suite, own), beside in others.items():
            first = spellings.setdefault((suite, unicodedata.normalize("NFKC", own).casefold().rstrip(".")), own)
            if others[suite, first] != beside:
                raise InputError(f'{name} has both the {label} "{first}" and "{own}". Spell it in one way.')
