"""Read texts in pieces: long tables, wide ones, SyntaxGym's suites and plain texts."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import groupby, pairwise
from os import PathLike
from typing import Any

import pandas as pd

from interp.arguments import checked, listed
from interp.errors import InputError, warn
from interp.stimuli import formats, notation, suites
from interp.stimuli.formats import Quotes
from interp.stimuli.plain_texts import plain_texts
from interp.stimuli.records import as_text
from interp.stimuli.region_layouts import LABELS, from_columns, from_marks
from interp.stimuli.regions import Passage, Piece, Regions, by_item, left_blank, split_at_spaces
from interp.stimuli.schema import Schema, column_key
from interp.stimuli.tables import ALREADY_READ, ENCODING_IDLE, QUOTES_IDLE, Row, TableLike, read_rows, roles_of_columns
from interp.stimuli.token_ids import refuse_ids
from interp.stimuli.versions import as_conditions, differing_columns, require_one_version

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
# The headers of SyntaxGym's CSV files, whose published results have a space before every region.
_SYNTAXGYM = {"itemnumber", "conditionname", "content"}
_AS_TYPED = 'read the input first with read_regions and join=" ", which takes every text as it is typed.'
_KEEP_MARKS = f"If it is part of the text, {_AS_TYPED}"


@checked(
    encoding=ENCODING_IDLE, quotes=QUOTES_IDLE, **dict.fromkeys(("columns", "join", "regions", "split"), ALREADY_READ)
)
def read_regions(
    source: TableLike | Regions,
    *,
    columns: Mapping[str, Any] | None = None,
    regions: str | Iterable[str] | None = None,
    split: str | None = None,
    join: str | None = None,
    encoding: str = "utf-8",
    quotes: Quotes = "csv",
) -> Regions:
    """Read a table with a row a region or word, one with a column a region, a SyntaxGym suite, or plain texts.

    Args:
        source: a file, a DataFrame, a list of dicts, or a list of texts. Plain texts are split into words.
        columns: maps our names to the file's, as in `{"text": "token"}`.
        regions: for a table with a column a region, those columns in order. By default, all that have no other meaning.
            With `split`, names for the regions, which are otherwise numbered from 1.
        split: the mark between the regions of whole sentences, such as "/" in "The key / to the / cabinet".
        join: what goes between two pieces, unless there is a column `join`. By default it is a space, but nothing
            before a full stop, and marks such as the * of an ungrammatical sentence are refused. With a `join`,
            every piece is taken as it is typed.
        encoding: that of a text file.
        quotes: "text" reads the quotes in a CSV or TSV file as part of its texts.
    """
    if isinstance(source, Regions):
        return source
    names = None if regions is None else listed("regions", regions)
    if not isinstance(source, str | PathLike | pd.DataFrame | Mapping):
        source = source.tolist() if hasattr(source, "tolist") else list(source)
        if source and all(isinstance(entry, Passage) for entry in source):
            return Regions(source)
    texts = None
    is_table = bool(columns) or (names is not None and split is None)
    if not is_table and (texts := plain_texts(source, _PIECES, encoding)) is not None:
        if split is None:
            return _words_of(texts, join)
        source = [{"item": number, "text": text} for number, text in enumerate(texts, 1)]

    name, suite, formulas = "the suite", source, tuple[str, ...]()
    if isinstance(source, str | PathLike):
        name, suite = (path := formats.existing_file(source)).name, suites.suite_in(path, encoding)
    if is_suite := suites.is_suite(suite):
        source, formulas = suites.rows_and_formulas(suite, name)  # type: ignore[arg-type]
    typed_rows = read_rows(source, _PIECES, columns, encoding, quotes)
    name = name if is_suite else typed_rows[0].where.partition(", row ")[0]
    rows = _a_row_a_piece(name, typed_rows, names, split, is_mapped=bool(columns))

    has_joins = "join" in rows[0].cells
    if has_joins and join not in (None, " "):
        warn("join= does nothing here: the table has a join column.")
    is_syntaxgym = is_suite or set(map(column_key, rows[0].sources.values())) >= _SYNTAXGYM
    if join is None and (has_joins or is_syntaxgym):
        join = " "
    members: dict[tuple[str, ...], list[tuple[int, Row]]] = {}
    for index, row in enumerate(rows):
        key = tuple(row.required_label(label) if label in row.cells else "" for label in LABELS)
        members.setdefault(key, []).append((index, row))
    read_as, unused = ({}, ()) if is_suite or texts else _use_of_columns(typed_rows[0], rows[0], split)
    found = Regions(
        replace(
            _passage(name, key, text_rows, join, formulas), read_as=read_as, unused=unused, numbered=texts is not None
        )
        for key, text_rows in members.items()
    )
    if join is None:
        _require_no_notation(found)
    _check_design(name, found)
    return found


def _words_of(texts: Sequence[str], join: str | None) -> Regions:
    if join not in (None, " "):
        raise InputError(
            "join= is for pieces, and these are whole texts. Give the mark between their pieces as split=."
        )
    found = split_at_spaces(texts)
    if join is None:
        _require_no_notation(found)
    return found


def _a_row_a_piece(
    name: str, rows: list[Row], regions: list[str] | None, split: str | None, is_mapped: bool
) -> list[Row]:
    if blank := next((row for row in rows if not row.label("item")), None):
        raise blank.error(
            f'"{blank.sources["item"]}" is empty. If the row belongs to the item above, repeat the item in it, and '
            "whatever else they share. Otherwise fill it in or remove the row."
        )
    if split is not None:
        return from_marks(name, rows, split, regions)
    if regions is not None or "text" not in rows[0].cells:
        return from_columns(name, rows, regions)
    if not is_mapped:
        _require_one_text_column(name, rows)
    refuse_ids(name, rows[0].sources["text"], [row.cells["text"] for row in rows])
    return rows


def _use_of_columns(typed: Row, piece: Row, split: str | None) -> tuple[dict[str, str], tuple[str, ...]]:
    """Give the role of each header that was read, and the other headers, from a row and the first piece made of it."""
    roles = roles_of_columns(piece.sources)
    # The columns that pieces were made of are the ones that a piece no longer has.
    role = "a region" if split is None else f'regions split at "{split}"'
    roles |= {column: role for column in typed.typed if column not in piece.typed}
    return roles, tuple(column for column in typed.header if column not in roles)


def _require_no_notation(texts: Regions) -> None:
    """A model would read the marks that are meant for people, and be surprised by them."""
    strings, in_conditions = [text.text for text in texts], any(text.condition for text in texts)
    if mark := notation.region_mark(strings, in_conditions):
        text = texts[mark.index]
        is_whole = len(text.pieces) == 1 or (text.numbered and not text.regions)
        remedy = (
            f'read the input first with read_regions, and pass split="{mark.text}"'
            if is_whole
            else "remove it from the cells"
        )
        raise InputError(
            f'{text.where}: "{text.text[:60]}" has "{mark.text}" in it, which the model would read. '
            f"If that divides regions, {remedy}. {_KEEP_MARKS}"
        )
    if mark := notation.judgement(strings, in_conditions):
        text = texts[mark.index]
        raise InputError(
            f'{text.where}: "{text.text[:60]}" has "{mark.text}" before a word, which the model would read. '
            f"If that says how acceptable the sentence is, remove it. {_KEEP_MARKS}"
        )
    if blank := left_blank(texts):
        text, region = blank
        raise InputError(
            f'{text.where}: the region "{region}" is blank, so the model would read only "{text.text[:60]}". If blank '
            f"means the same as above, fill in every row. If the region is empty, {_AS_TYPED}"
        )
    for text in texts if in_conditions else ():
        if notation.has_joined_words(text.text):
            raise InputError(
                f'{text.where}: "{text.text[:60]}" has "_" between words, which the model would read. If that joins '
                f'the words of a region, write spaces, put "/" between regions and pass split="/". {_KEEP_MARKS}'
            )
        for piece in text.pieces:
            if piece.region and notation.is_placeholder(text.text[slice(*text.regions[piece.region])]):
                raise InputError(
                    f'{text.where}: the region "{piece.region}" is "{piece.text}", which the model would read. '
                    f"If that stands for an empty region, leave the cell empty. {_KEEP_MARKS}"
                )


def _require_one_text_column(name: str, rows: Sequence[Row]) -> None:
    """Beside a column of words, "text" may be the whole text or its title."""
    word = next((column for column in rows[0].extra if column_key(column) == "word"), None)
    for first, second in pairwise(rows if word else ()):
        alike = all(first.label(own) == second.label(own) for own in (*LABELS, "text"))
        if alike and word and first.extra[word] != second.extra[word]:
            raise InputError(
                f'{name} has both "text" and "{word}". Name the pieces, as in columns={{"text": "{word}"}}.'
            )


def _whole_number(row: Row, name: str) -> int:
    if not re.fullmatch(r"\d{1,9}(\.0*)?", cell := row.label(name)):
        raise row.error(
            f'"{row.sources.get(name, name)}" is "{cell}", but it gives the order, so it is a whole number.'
        )
    return int(float(cell))


def _in_order(members: list[tuple[int, Row]]) -> list[tuple[int, Row]]:
    """Sort the pieces by the columns that number them, and otherwise as in the file."""
    rows = [row for _, row in members]
    require_one_version(rows)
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
            factors = differing_columns(earlier, row) if earlier.label("text") != row.label("text") else []
            remedy = as_conditions(row, factors[0]) if factors else "Keep one row a piece."
            raise row.error(f'row {earlier.number} has the same item, condition and "{name}". {remedy}')
        if len(order) == 1 and second[0] > first[0] + 1:
            warn(
                f'{row.where}: "{name}" jumps from {first[0]} to {second[0]}. If words are missing, so is their '
                f"context."
            )
            break
    return [(index, row) for _, index, row in keyed]


def _passage(
    name: str, key: tuple[str, ...], members: list[tuple[int, Row]], join: str | None, formulas: tuple[str, ...]
) -> Passage:
    suite, item, condition = key
    where = f"{name}, item {item}, condition {condition}" if condition else f"{name}, item {item}"
    pieces, counts = [], Counter[str]()
    stretches = groupby(_in_order(members), lambda own: (own[1].label("region"), own[1].label("region_number")))
    for count, ((region, number), stretch) in enumerate(stretches, 1):
        counts[region := region or number] += 1
        label = f"{region} ({counts[region]})" if region and counts[region] > 1 else region
        number = number or (region if region.isdecimal() else str(count))
        for index, row in stretch:
            if isinstance(text := row.cells["text"], list):
                raise row.error('"text" is a list. Give each piece a row of its own.')
            before = str(row.cells.get("join", join or ""))
            pieces.append(Piece(text.strip(), before, label, int(float(number)), index, _columns(row, region)))
    if join is None:
        joins = notation.natural_joins([piece.text for piece in pieces])
        pieces = [replace(piece, join=before) for piece, before in zip(pieces, joins, strict=True)]
    if not any(piece.text for piece in pieces):
        raise InputError(f"{where}: every piece is empty. Fill one in, or remove the rows.")
    if len(groups := {row.label("group") for _, row in members}) > 1:
        raise InputError(f"{where}: its rows are in several groups. Give them one.")
    group = groups.pop() or "/".join(filter(None, (suite, item)))
    return Passage(suite, item, condition, group, tuple(pieces), formulas, where)


def _columns(row: Row, region: str) -> dict[str, str]:
    """Give a row's columns, under our names first, and then the input's others under their own."""
    ours = {name: row.label(name) for name in LABELS if name in row.cells}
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
