"""Read people's ratings: a row for each rater and item."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from interp.arguments import checked
from interp.errors import warn
from interp.stimuli.doubts import require_one_column_each
from interp.stimuli.formats import Quotes
from interp.stimuli.schema import Schema
from interp.stimuli.tables import ENCODING_IDLE, QUOTES_IDLE, Source, numbers, read_rows

_RATINGS = Schema(
    required={
        "rater": ("participant_id", "rater_id", "participant", "annotator"),
        "item": ("comparison_id", "item_id"),
        "value": ("preference_strength", "rating"),
    },
    optional={},
)


@checked(encoding=ENCODING_IDLE, quotes=QUOTES_IDLE)
def read_ratings(
    source: Source, *, columns: Mapping[str, Any] | None = None, encoding: str = "utf-8", quotes: Quotes = "csv"
) -> pd.DataFrame:
    """Read the columns `rater` and `item` (text) and `value` (a number), then any others as text."""
    rows = read_rows(source, _RATINGS, columns, encoding, quotes)
    require_one_column_each(rows, _RATINGS)
    records, unrated, seen = [], [], dict[tuple[str, str], int]()
    for row, value in zip(rows, numbers(rows, "value"), strict=True):
        rater, item = row.required_label("rater"), row.required_label("item")
        if value is None:
            unrated.append(row)
            continue
        if (earlier := seen.setdefault((rater, item), row.number)) != row.number:
            raise row.error(f'rater "{rater}" already rated item "{item}" in row {earlier}. Keep one, or their mean.')
        records.append({"rater": rater, "item": item, "value": value, **row.extra})
    if not records:
        raise rows[0].error('"value" is empty, as in every row. Map the column of ratings with columns=.')
    if unrated:
        warn(f"Left out {len(unrated)} of {len(rows)} ratings with no value. The first: {unrated[0].where}.")
    return pd.DataFrame(records)
