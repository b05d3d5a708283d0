"""Tell the pieces of one text from several versions of it that lack a condition of their own."""

import re
from collections.abc import Sequence

from interp.stimuli.notation import are_alike
from interp.stimuli.records import as_text
from interp.stimuli.tables import Row

_SENTENCE_END = re.compile(r"[.!?…。！？][\"'”’»)」]*$")


def require_one_version(rows: Sequence[Row]) -> None:
    """Refuse rows of one item and condition that are two sentences to compare, which would be read as one text."""
    if len(rows) < 2 or "position" in rows[0].cells:
        return
    for column in _carried_columns(rows):
        versions: dict[str, list[Row]] = {}
        for row in rows:
            versions.setdefault(_cell(row, column), []).append(row)
        if len(versions) > 1 and _are_versions(list(versions.values()), list(versions)):
            first, second = list(versions)[:2]
            raise versions[second][0].error(
                f"row {versions[first][0].number} starts another whole text with the same item and condition, where "
                f'"{column}" is "{first[:40]}" and here "{second[:40]}". {as_conditions(rows[0], column)} '
                'If they are parts of one text, number the rows in a column "position".'
            )
    are_whole = _start_alike([rows[:1], rows[1:2]]) and all(is_sentence(row.label("text")) for row in rows)
    if are_whole and are_alike(rows[0].label("text"), rows[1].label("text")):
        raise rows[1].error(
            f"row {rows[0].number} has much the same sentence, with the same item and condition. If they are two "
            'texts, tell them apart in the column "condition". If they are parts of one text, number the rows in '
            'a column "position".'
        )


def differing_columns(first: Row, second: Row) -> list[str]:
    """The columns that have no role, in which two rows differ."""
    return [column for column in _carried_columns([first]) if _cell(first, column) != _cell(second, column)]


def as_conditions(row: Row, column: str) -> str:
    """Say how to make conditions of a column's values."""
    if "condition" in row.cells:
        return f'If they are separate texts, make "{column}" part of each one\'s name in the column of conditions.'
    return f'If they are separate texts, pass columns={{"condition": "{column}"}}.'


def is_sentence(text: str) -> bool:
    """Whether a text has several words, and starts or ends as a sentence does."""
    words = text.split()
    if _SENTENCE_END.search(text):
        return len(words) > 1 or text[-1] in "。！？」"
    return len(words) > 2 and text[0].isupper()


def _carried_columns(rows: Sequence[Row]) -> list[str]:
    """Those with the fewest values come first, since a factor has fewer than a row's number or a reading time."""
    used = set(rows[0].sources.values())
    columns = [column for column in rows[0].typed if column not in used and not column.startswith("Unnamed: 0")]
    return sorted(columns, key=lambda column: (len({_cell(row, column) for row in rows}), _is_numeric(rows, column)))


def _is_numeric(rows: Sequence[Row], column: str) -> bool:
    return all(_cell(row, column).isdecimal() for row in rows)


def _are_versions(versions: list[list[Row]], levels: list[str]) -> bool:
    if not _start_alike(versions):
        return False
    regions = {tuple(dict.fromkeys(map(_region, rows))) for rows in versions}
    texts = [_text(rows) for rows in versions]
    if all(len(rows) == 1 for rows in versions):
        if all(map(is_sentence, texts)):
            return True
        return len(texts[0].split()) > 2 and are_alike(*texts[:2])
    if len(regions) == 1 and len(regions.pop()) > 1:
        return True
    # A story with a word in each row may well number its sentences.
    is_counted = levels == [str(number) for number in range(1, len(levels) + 1)] and len(levels) > 2
    return not is_counted and all(map(is_sentence, texts)) and are_alike(*texts[:2])


def _start_alike(versions: Sequence[Sequence[Row]]) -> bool:
    """Sentences in regions of their own, such as a context and a target, follow one another."""
    return len({_region(rows[0]) for rows in versions}) == 1


def _region(row: Row) -> tuple[str, str]:
    return row.label("region"), row.label("region_number")


def _cell(row: Row, column: str) -> str:
    return as_text(row.typed.get(column, "")).strip()


def _text(rows: Sequence[Row]) -> str:
    return " ".join(filter(None, (row.label("text") for row in rows)))
