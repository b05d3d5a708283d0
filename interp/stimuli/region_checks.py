"""The mistakes that a file of regions is refused for, since the model would silently read the wrong text."""

import unicodedata
from collections import Counter
from collections.abc import Sequence

from interp.errors import InputError, warn
from interp.stimuli import notation
from interp.stimuli.notation import are_alike, is_sentence
from interp.stimuli.records import INDEX_COLUMN
from interp.stimuli.regions import Regions, by_item, find_ditto_blank
from interp.stimuli.tables import Row

_AS_TYPED = 'read the input first with read_regions and join=" ", which takes every text as it is typed.'
_KEEP_MARKS = f"If it is part of the text, {_AS_TYPED}"


def require_no_notation(passages: Regions) -> None:
    """Refuse marks, signs and placeholders that are meant for people. A model would read them."""
    texts = [passage.text for passage in passages]
    in_conditions = any(passage.condition for passage in passages)
    if mark := notation.region_mark(texts, in_conditions):
        passage = passages[mark.index]
        remedy = "remove it from the cells"
        if len(passage.pieces) == 1 or (passage.numbered and not passage.regions):
            remedy = f'read the input first with read_regions, and pass split="{mark.text}"'
        raise InputError(
            f'{passage.where}: "{passage.text[:60]}" has "{mark.text}" in it, which the model would read. '
            f"If that divides regions, {remedy}. {_KEEP_MARKS}"
        )
    if sign := notation.judgement(texts, in_conditions):
        passage = passages[sign.index]
        raise InputError(
            f'{passage.where}: "{passage.text[:60]}" has "{sign.text}" before a word, which the model would read. '
            f"If that says how acceptable the sentence is, remove it. {_KEEP_MARKS}"
        )
    if blank := find_ditto_blank(passages):
        passage, region = blank
        raise InputError(
            f'{passage.where}: the region "{region}" is blank, so the model would read only "{passage.text[:60]}". '
            f"If blank means the same as above, fill in every row. If the region is empty, {_AS_TYPED}"
        )
    if not in_conditions:
        return
    for passage in passages:
        if notation.has_joined_words(passage.text):
            raise InputError(
                f'{passage.where}: "{passage.text[:60]}" has "_" between words, which the model would read. If that '
                f'joins the words of a region, write spaces, put "/" between regions and pass split="/". {_KEEP_MARKS}'
            )
        for piece in passage.pieces:
            if piece.region and notation.is_placeholder(passage.text[slice(*passage.regions[piece.region])]):
                raise InputError(
                    f'{passage.where}: the region "{piece.region}" is "{piece.text}", which the model would read. '
                    f"If that stands for an empty region, leave the cell empty. {_KEEP_MARKS}"
                )


def check_design(name: str, passages: Regions) -> None:
    """Check that ids are unique and that an item is in one group, and warn of items that lack a condition."""
    if twice := [id for id, count in Counter(passage.id for passage in passages).items() if count > 1]:
        raise InputError(f'{name}: two texts would both be called "{twice[0]}". Take the "/" out of the names.')
    suites_conditions = list(dict.fromkeys((passage.suite, passage.condition) for passage in passages))
    gaps = []
    for (suite, item), by_condition in by_item(passages).items():
        if len({passage.group for passage in by_condition.values()}) > 1:
            raise InputError(f'{name}: the conditions of item {item} are in several groups. Rename the column "group".')
        conditions = [condition for in_suite, condition in suites_conditions if in_suite == suite]
        if missing := [condition for condition in conditions if condition not in by_condition]:
            gaps.append(f"item {item} has no condition {' or '.join(missing)}")
    if gaps:
        _require_one_spelling(name, "item", [(text.suite, text.item, text.condition) for text in passages])
        _require_one_spelling(name, "condition", [(text.suite, text.condition, text.item) for text in passages])
        if len(gaps) > 5:
            gaps[5:] = [f"and {len(gaps) - 5} more items lack one"]
        warn(f"{name}: {'; '.join(gaps)}.")


def _require_one_spelling(name: str, role: str, labels: Sequence[tuple[str, str, str]]) -> None:
    """Refuse a slip such as "Comma" for "comma", which would split a text in two.

    `labels` has each passage's suite, its label in this `role`, and its other label: an item's condition, or a
    condition's item. Two spellings that occur with just the same other labels are meant to differ.
    """
    occurs_with: dict[tuple[str, str], set[str]] = {}
    for suite, label, other_label in labels:
        occurs_with.setdefault((suite, label), set()).add(other_label)
    spellings: dict[tuple[str, str], str] = {}
    for suite, label in occurs_with:
        first = spellings.setdefault((suite, unicodedata.normalize("NFKC", label).casefold().rstrip(".")), label)
        if occurs_with[suite, first] != occurs_with[suite, label]:
            raise InputError(f'{name} has both the {role} "{first}" and "{label}". Spell it in one way.')


def require_one_version(rows: Sequence[Row]) -> None:
    """Refuse rows of one item and condition that are really two versions of a sentence, which would be run together.

    That happens when the versions are told apart by a column that has no role, such as "ambiguity".
    """
    if len(rows) < 2 or "position" in rows[0].cells:
        return
    for column in _likely_factors(rows):
        versions: dict[str, list[Row]] = {}
        for row in rows:
            versions.setdefault(_level(row, column), []).append(row)
        if len(versions) > 1 and _are_versions(versions):
            first, second = list(versions)[:2]
            raise versions[second][0].error(
                f"row {versions[first][0].number} starts another whole text with the same item and condition, where "
                f'"{column}" is "{first[:40]}" and here "{second[:40]}". {advice_on_conditions(rows[0], column)} '
                'If they are parts of one text, number the rows in a column "position".'
            )
    are_whole = region_of(rows[0]) == region_of(rows[1]) and all(is_sentence(row.label("text")) for row in rows)
    if are_whole and are_alike(rows[0].label("text"), rows[1].label("text")):
        raise rows[1].error(
            f"row {rows[0].number} has much the same sentence, with the same item and condition. If they are two "
            'texts, tell them apart in the column "condition". If they are parts of one text, number the rows in '
            'a column "position".'
        )


def differing_columns(first: Row, second: Row) -> list[str]:
    """List the columns without a role in which two rows differ."""
    return [column for column in _likely_factors([first]) if _level(first, column) != _level(second, column)]


def advice_on_conditions(row: Row, column: str) -> str:
    """Say how to make conditions of a column's values."""
    if "condition" in row.cells:
        return f'If they are separate texts, make "{column}" part of each one\'s name in the column of conditions.'
    return f'If they are separate texts, pass columns={{"condition": "{column}"}}.'


def region_of(row: Row) -> tuple[str, str]:
    return row.label("region"), row.label("region_number")


def _likely_factors(rows: Sequence[Row]) -> list[str]:
    """List the columns without a role, those with the fewest values first. A factor has fewer than a reading time."""

    def unlikeliness(column: str) -> tuple[int, bool]:
        levels = {_level(row, column) for row in rows}
        return len(levels), all(map(str.isdecimal, levels))

    unread = [column for column in rows[0].file_cells if column not in rows[0].column_of.values()]
    return sorted((column for column in unread if not column.startswith(INDEX_COLUMN)), key=unlikeliness)


def _level(row: Row, column: str) -> str:
    return row.file_text(column).strip()


def _are_versions(rows_by_level: dict[str, list[Row]]) -> bool:
    """Whether the rows of each level of a column look like a version of one sentence, and not like parts of a text."""
    versions = list(rows_by_level.values())
    # Sentences in regions of their own, such as a context and a target, follow one another.
    if len({region_of(rows[0]) for rows in versions}) > 1:
        return False
    texts = [" ".join(filter(None, (row.label("text") for row in rows))) for rows in versions]
    if all(len(rows) == 1 for rows in versions):
        return all(map(is_sentence, texts)) or (len(texts[0].split()) > 2 and are_alike(*texts[:2]))
    region_orders = {tuple(dict.fromkeys(map(region_of, rows))) for rows in versions}
    if len(region_orders) == 1 and len(region_orders.pop()) > 1:
        return True
    # A story with a word in each row may well number its sentences.
    is_counted = len(versions) > 2 and list(rows_by_level) == [str(n) for n in range(1, len(versions) + 1)]
    return not is_counted and all(map(is_sentence, texts)) and are_alike(*texts[:2])
