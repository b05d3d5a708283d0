"""People beside models: do they prefer the clean side, and on the same items?"""

from collections.abc import Mapping
from os import PathLike

import numpy as np
import pandas as pd

from interp.arguments import checked
from interp.errors import InputError, warn
from interp.methods.behaviour.agreement_result import PEOPLE, AgreementResult
from interp.results.base import Result
from interp.results.compare import numbered_in, records_of
from interp.results.meta import digest
from interp.results.opening import RESULT_CLASSES
from interp.results.saving import derived
from interp.stimuli.ratings import RATINGS, names_conditions, ratings_in
from interp.stimuli.tables import TableLike, read_rows

# The measures of a model's preference, each with the span and the column of a score's table that it is read from.
MEASURE_SOURCES = {"delta": ("full", "delta"), "delta_sum": ("full", "delta_sum"), "followup": ("followup", "delta")}
# Columns of the table and the summary, which a column of the user's would overwrite.
TAKEN = ("judge", "measure", "value", "z", "human", "items", "mean", "positive", "p", "spearman")


@checked()
def agreement(
    ratings: TableLike,
    scores: Mapping[str, Result] | None = None,
    *,
    by: str | None = None,
    neutral: float = 4,
    out: str | PathLike[str] | None = None,
) -> AgreementResult:
    """Set ratings beside the named results of `score`, matching a rating's `item` to a pair's `id`.

    Args:
        ratings: a file or a table with the columns `rater`, `item` and `value`.
        scores: results of `score`, by the names to show them under.
        by: a column of the ratings or of the scores, such as "word", to test each value of. An item that was rated
            under several values, such as two conditions, has a mean for each.
        neutral: the rating that prefers neither side.
        out: a folder to save the result in.
    """
    table = ratings_in(read_rows(ratings, RATINGS, None, "utf-8"), by)
    scores = dict(scores or {})
    for name, result in scores.items():
        if name == PEOPLE or result.provenance.probe != "score":
            raise InputError(f'"{name}" must name a result of score, and cannot be "{PEOPLE}".')
        result.require_rows()
    _require_same_numbering(scores)
    if scores:
        scored = pd.concat([result.table for result in scores.values()])
    else:
        scored = table.assign(id=table["item"], group=table["item"])
    groups = scored.drop_duplicates("id").set_index("id")["group"]
    of_scored = table[table["item"].isin(groups.index)]
    if of_scored.empty:
        raise InputError(f'No rated item, such as "{table["item"][0]}", is among the ids, such as "{groups.index[0]}".')
    labels = None if by is None else _labels(by, table, scored)
    # What a rating is of: an item, or an item in one condition.
    rated = ["item"] if by is None or by == "rater" or labels is not None else ["item", by]
    _require_conditions_apart(table, rated)

    rows = _judgements(table, scores, groups)
    tables = {"table": rows}
    if by is not None and labels is not None:
        rows[by] = rows["id"].map(labels)
    elif by is not None:
        # An item was rated under several values of `by`, so it gets a row for each, with the ratings of that one.
        parts = [
            _judgements(table, scores, groups, table[by] == value).dropna(subset="human").assign(**{by: value})
            for value in table[by].unique()
        ]
        tables = {"table": pd.concat(parts, ignore_index=True), "pooled": rows}
    iccs = [{"items": "all", **_icc(table, rated)}]
    if len(of_scored) < len(table):
        iccs.append({"items": "scored", **_icc(of_scored, rated)})
    tables["icc"] = pd.DataFrame(iccs)
    arguments = {"by": by, "neutral": neutral, "ratings": digest(table.to_csv())}
    return derived(AgreementResult, "agreement", tables, scores, arguments, out)


def _labels(by: str, ratings: pd.DataFrame, scored: pd.DataFrame) -> pd.Series | None:
    """Give each item's value of the column `by`, or None where an item's ratings have several."""
    if by not in ratings and by not in scored:
        raise InputError(f'Neither the ratings nor the scores have a column "{by}".')
    if by in TAKEN:
        raise InputError(f'The result has a column "{by}" of its own, so it cannot go by yours. Rename that one.')
    from_scores = pd.Series(dtype=object)
    if by in scored:
        values = scored.groupby("id", sort=False)[by]
        counts = values.nunique()
        if by not in ratings and counts.max() > 1:
            raise InputError(
                f'The scores of the item "{counts.idxmax()}" have several values of "{by}", and its ratings do not '
                "say which they are of. Go by a column that has one value for each item, or add it to the ratings."
            )
        from_scores = values.first()
    if by not in ratings:
        return from_scores
    # A label may be filled in for only one of an item's ratings.
    filled = ratings[ratings[by] != ""].groupby("item", sort=False)[by]
    if filled.nunique().max() > 1:
        return None
    return filled.first().combine_first(from_scores).combine_first(ratings.groupby("item")[by].first())


def _require_conditions_apart(ratings: pd.DataFrame, rated: list[str]) -> None:
    """Refuse to average an item's good and bad versions, since that mean is the rating of neither."""
    for column in filter(names_conditions, ratings.columns):
        filled = ratings[ratings[column] != ""]
        mixed = filled[filled.groupby(rated)[column].transform("nunique") > 1]
        if len(mixed):
            raise InputError(
                f'The item "{mixed["item"].iloc[0]}" was rated under several values of "{column}". To keep them '
                f'apart, pass by="{column}". To average them, read the input first with read_ratings and '
                f'columns={{"{column}": None}}.'
            )


def _judgements(
    ratings: pd.DataFrame, scores: Mapping[str, Result], groups: pd.Series, kept: pd.Series | slice = slice(None)
) -> pd.DataFrame:
    """Give a row for each judge, measure and item, with people's values from the ratings that are `kept`.

    `groups` has the group of each scored item. A rater's z-scores are over all of their ratings of those items.
    """
    of_scored = ratings[ratings["item"].isin(groups.index)]
    ratings = ratings.assign(z=of_scored.groupby("rater")["value"].transform(_standardised))
    people = ratings[kept].groupby("item", sort=False)[["value", "z"]].mean()
    judges = [pd.DataFrame({"judge": PEOPLE, "measure": "rating", "value": people["value"], "z": people["z"]})]
    for name, result in scores.items():
        for measure, (span, column) in MEASURE_SOURCES.items():
            values = result.table[result.table["span"] == span].set_index("id")[column].dropna()
            judges.append(
                pd.DataFrame({"judge": name, "measure": measure, "value": values, "z": _standardised(values)})
            )
    rows = pd.concat(judges).rename_axis("id").reset_index()
    return rows.assign(human=rows["id"].map(people["value"]), group=rows["id"].map(groups).fillna(rows["id"]))


def _require_same_numbering(scores: Mapping[str, Result]) -> None:
    """A rating that names a row's number must mean the same item in every result."""
    seen: dict[str, tuple[str, str]] = {}
    for name, result in scores.items():
        items = result.tables["items"]
        records = records_of(items)
        for row in sorted(numbered_in(items)):
            other, text = seen.setdefault(row, (name, records[row]["clean"]))
            if text != records[row]["clean"]:
                raise InputError(
                    f'Row {row} has one text in "{other}" and another in "{name}", so its ratings could be of '
                    "either. Give the pairs an id column."
                )


def _standardised(values: pd.Series) -> pd.Series:
    return (values - values.mean()) / values.std()


def _icc(ratings: pd.DataFrame, rated: list[str]) -> dict[str, float]:
    """Give McGraw and Wong's intraclass correlation ICC(A,k): how far these raters' mean would agree with others'."""
    grid = ratings.pivot(index=rated, columns="rater", values="value")
    complete = grid.dropna().to_numpy()
    if len(rated) > 1 and len(complete) < len(grid) / 2:
        return _one_way_icc(grid)
    n, k = complete.shape
    if n < len(grid):
        warn(f"{len(grid) - n} of {len(grid)} items lack a rating from someone, and are left out of the ICC.")
    if min(n, k) < 2:
        return {"n": n, "raters": k, "icc": np.nan}
    item_means, rater_means = complete.mean(1), complete.mean(0)
    between_items, between_raters = k * item_means.var(ddof=1), n * rater_means.var(ddof=1)
    error = np.square(complete - rater_means - item_means[:, None] + complete.mean()).sum() / (n - 1) / (k - 1)
    # Where items differ far less than raters' errors, this variance comes out negative, and there is no ratio.
    variance = between_items + (between_raters - error) / n
    return {"n": n, "raters": k, "icc": (between_items - error) / variance if variance > 0 else np.nan}


def _one_way_icc(grid: pd.DataFrame) -> dict[str, float]:
    """Give ICC(1,k), for a design such as a Latin square, in which each version of an item has its own raters."""
    raters = grid.shape[1]
    grid = grid[grid.count(axis=1) > 1]
    counts, means, icc = grid.count(axis=1), grid.mean(axis=1), np.nan
    if len(grid) > 1:
        between = (counts * (means - np.average(means, weights=counts)) ** 2).sum() / (len(grid) - 1)
        within = np.average(grid.var(axis=1), weights=counts - 1)
        icc = (between - within) / between if between > 0 else np.nan
    return {"n": len(grid), "raters": raters, "icc": icc, "one_way": True}


RESULT_CLASSES["agreement"] = AgreementResult
