"""Read people's ratings: a row for each rater and item."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from interp.arguments import checked
from interp.errors import warn
from interp.stimuli.doubts import require_one_column_each
from interp.stimuli.formats import Quotes, column_key
from interp.stimuli.records import Schema
from interp.stimuli.tables import ENCODING_IDLE, QUOTES_IDLE, Row, TableLike, read_numbers, read_rows

RATINGS = Schema(
    required={
        "rater": ("participant_id", "rater_id", "participant", "annotator"),
        "item": ("comparison_id", "item_id"),
        "value": ("preference_strength", "rating"),
    },
    optional={},
)


@checked(encoding=ENCODING_IDLE, quotes=QUOTES_IDLE)
def read_ratings(
    source: TableLike, *, columns: Mapping[str, Any] | None = None, encoding: str = "utf-8", quotes: Quotes = "csv"
) -> pd.DataFrame:
    """Read people's ratings. A rater may rate an item once in each `condition`.

    Args:
        source, columns, encoding, quotes: as in `read_pairs`.
    Returns: A DataFrame with `rater` and `item` (text) and `value` (a number), then any other columns as text.
    Example:
        >>> interp.read_ratings([{"rater": "r1", "item": "only_1", "value": 6}])
    """
    return ratings_in(read_rows(source, RATINGS, columns, encoding, quotes))


def ratings_in(rows: Sequence[Row], by: str | None = None) -> pd.DataFrame:
    """Give the table of ratings. The column `by` tells a rater's ratings of an item apart, as `condition` does."""
    require_one_column_each(rows, RATINGS)
    conditions = [column for column in rows[0].extra if column == by or names_conditions(column)]
    records, unrated = [], []
    seen: dict[tuple[str, str], list[Row]] = {}
    for row, value in zip(rows, read_numbers(rows, "value"), strict=True):
        rater, item = row.required_label("rater"), row.required_label("item")
        if value is None:
            unrated.append(row)
            continue
        for earlier in seen.setdefault((rater, item), []):
            differing = [name for name, cell in row.extra.items() if cell and earlier.extra[name] not in ("", cell)]
            if set(differing) & set(conditions):
                continue
            remedy = "Keep one, or their mean."
            if differing:
                remedy = (
                    f"The rows differ in {', '.join(differing)}. If that makes them two conditions, name them in a "
                    'column "condition". Otherwise keep one, or their mean.'
                )
            raise row.error(f'rater "{rater}" already rated item "{item}" in row {earlier.number}. {remedy}')
        seen[rater, item].append(row)
        records.append({"rater": rater, "item": item, "value": value, **row.extra})
    if not records:
        raise rows[0].error('"value" is empty, as in every row. Map the column of ratings with columns=.')
    if unrated:
        warn(f"Left out {len(unrated)} of {len(rows)} ratings with no value. The first: {unrated[0].where}.")
    return pd.DataFrame(records)


def names_conditions(column: str) -> bool:
    return column_key(column) in ("condition", "cond")
