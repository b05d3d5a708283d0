"""People beside models: do they prefer the clean side, and on the same items?"""

from collections.abc import Hashable, Mapping
from functools import cached_property
from os import PathLike

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from interp.arguments import checked
from interp.errors import InputError, warn
from interp.plots import theme
from interp.results import description
from interp.results.base import Result, rows_of
from interp.results.columns import Columns
from interp.results.matching import numbered_in, records_of
from interp.results.meta import digest
from interp.results.saving import derived
from interp.results.text import and_list, counted, doubt, interval, number
from interp.stats.intervals import jackknife_margin
from interp.stats.judgements import agreement_by_item
from interp.stats.statistics import bonferroni, group_means, spearman, wilcoxon_p, with_interval
from interp.stimuli.ratings import RATINGS, names_conditions, ratings_in
from interp.stimuli.tables import TableLike, read_rows

PEOPLE = "people"
# name: (span, column of a score's table)
MEASURES = {"delta": ("full", "delta"), "delta_sum": ("full", "delta_sum"), "followup": ("followup", "delta")}
# Columns of the table and the summary, which a column of the user's would overwrite.
TAKEN = ("judge", "measure", "value", "z", "human", "items", "mean", "positive", "p", "spearman")
# A finding gives the numbers of so many conditions.
MOST_STATED = 6


@checked()
def agreement(
    ratings: TableLike,
    scores: Mapping[str, Result] | None = None,
    *,
    by: str | None = None,
    neutral: float = 4,
    out: str | PathLike[str] | None = None,
) -> "AgreementResult":
    """Set ratings beside the named results of `score`, matching a rating's `item` to a pair's `id`.

    Args:
        by: a column of the ratings or of the scores, such as "word", to test each value of. An item that was rated
            under several values, such as two conditions, has a mean for each.
        neutral: the rating that prefers neither side.
    """
    table, scores = ratings_in(read_rows(ratings, RATINGS, None, "utf-8"), by), dict(scores or {})
    for name, result in scores.items():
        if name == PEOPLE or result.provenance.probe != "score":
            raise InputError(f'"{name}" must name a result of score, and cannot be "{PEOPLE}".')
        result.require_rows()
    _require_same_numbering(scores)
    scored = pd.concat([r.table for r in scores.values()] or [table.assign(id=table["item"], group=table["item"])])
    facts = scored.drop_duplicates("id").set_index("id")
    targets = table[table["item"].isin(facts.index)]
    if targets.empty:
        raise InputError(f'No rated item, such as "{table["item"][0]}", is among the ids, such as "{facts.index[0]}".')
    labels = None if by is None else _labels(by, table, scored)
    # What a rating is of: an item, or an item in one condition.
    rated = ["item"] if by is None or by == "rater" or labels is not None else ["item", by]
    _require_conditions_apart(table, rated)

    rows = _judged(table, scores, facts["group"])
    tables = {"table": rows}
    if by is not None and labels is not None:
        rows[by] = rows["id"].map(labels)
    elif by is not None:
        # An item was rated under several values of `by`, so it gets a row for each, with the ratings of that one.
        parts = [
            _judged(table, scores, facts["group"], table[by] == value).dropna(subset="human").assign(**{by: value})
            for value in table[by].unique()
        ]
        tables = {"table": pd.concat(parts, ignore_index=True), "pooled": rows}
    subsets = {"all": table} | ({"scored": targets} if len(targets) < len(table) else {})
    tables["icc"] = pd.DataFrame([{"items": name, **_icc(subset, rated)} for name, subset in subsets.items()])
    arguments = {"by": by, "neutral": neutral, "ratings": digest(table.to_csv())}
    return derived(AgreementResult, "agreement", tables, scores, arguments, out)


def _labels(by: str, ratings: pd.DataFrame, scored: pd.DataFrame) -> pd.Series | None:
    """Give each item's value of the column `by`, or None where an item's ratings have several."""
    if by not in ratings and by not in scored:
        raise InputError(f'Neither the ratings nor the scores have a column "{by}".')
    if by in TAKEN:
        raise InputError(f'The result has a column "{by}" of its own, so it cannot go by yours. Rename that one.')
    found = pd.Series(dtype=object)
    if by in scored:
        values = scored.groupby("id", sort=False)[by]
        if by not in ratings and (counts := values.nunique()).max() > 1:
            raise InputError(
                f'The scores of the item "{counts.idxmax()}" have several values of "{by}", and its ratings do not '
                "say which they are of. Go by a column that has one value for each item, or add it to the ratings."
            )
        found = values.first()
    if by not in ratings:
        return found
    # A label may be filled in for only one of an item's ratings.
    filled = ratings[ratings[by] != ""].groupby("item", sort=False)[by]
    if filled.nunique().max() > 1:
        return None
    return filled.first().combine_first(found).combine_first(ratings.groupby("item")[by].first())


def _require_conditions_apart(ratings: pd.DataFrame, rated: list[str]) -> None:
    """The mean of an item's good and bad versions is the rating of neither."""
    for column in filter(names_conditions, ratings.columns):
        filled = ratings[ratings[column] != ""]
        mixed = filled[filled.groupby(rated)[column].transform("nunique") > 1]
        if len(mixed):
            raise InputError(
                f'The item "{mixed["item"].iloc[0]}" was rated under several values of "{column}". To keep them '
                f'apart, pass by="{column}". To average them, read the input first with read_ratings and '
                f'columns={{"{column}": None}}.'
            )


def _judged(
    ratings: pd.DataFrame, scores: Mapping[str, Result], groups: pd.Series, kept: pd.Series | slice = slice(None)
) -> pd.DataFrame:
    """Give a row for each judge, measure and item, with people's values from the ratings that are `kept`.

    `groups` has the group of each scored item. A rater's z-scores are over all of their ratings of those items.
    """
    targets = ratings[ratings["item"].isin(groups.index)]
    ratings = ratings.assign(z=targets.groupby("rater")["value"].transform(_standardised))
    people = ratings[kept].groupby("item", sort=False)[["value", "z"]].mean()
    judges = [pd.DataFrame({"judge": PEOPLE, "measure": "rating", "value": people["value"], "z": people["z"]})]
    for name, result in scores.items():
        for measure, (span, column) in MEASURES.items():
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


def _mean_of_items(values: np.ndarray, groups: pd.Series) -> dict[str, float]:
    margin = float(jackknife_margin(lambda kept: values[kept].mean(), groups))
    return {"mean": values.mean(), "mean_low": values.mean() - margin, "mean_high": values.mean() + margin}


def _icc(ratings: pd.DataFrame, rated: list[str]) -> dict[str, float]:
    """ICC(A,k) of McGraw and Wong: how far the mean of these raters would agree with that of others."""
    grid = ratings.pivot(index=rated, columns="rater", values="value")
    x = grid.dropna().to_numpy()
    if len(rated) > 1 and len(x) < len(grid) / 2:
        return _one_way_icc(grid)
    n, k = x.shape
    if n < len(grid):
        warn(f"{len(grid) - n} of {len(grid)} items lack a rating from someone, and are left out of the ICC.")
    if min(n, k) < 2:
        return {"n": n, "raters": k, "icc": np.nan}
    between_items, between_raters = k * x.mean(1).var(ddof=1), n * x.mean(0).var(ddof=1)
    error = np.square(x - x.mean(0) - x.mean(1, keepdims=True) + x.mean()).sum() / (n - 1) / (k - 1)
    # Where items differ far less than raters' errors, this variance comes out negative, and there is no ratio.
    variance = between_items + (between_raters - error) / n
    return {"n": n, "raters": k, "icc": (between_items - error) / variance if variance > 0 else np.nan}


def _one_way_icc(grid: pd.DataFrame) -> dict[str, float]:
    """ICC(1,k), for a design such as a Latin square, in which each version of an item has its own raters."""
    raters = grid.shape[1]
    grid = grid[grid.count(axis=1) > 1]
    counts, means, icc = grid.count(axis=1), grid.mean(axis=1), np.nan
    if len(grid) > 1:
        between = (counts * (means - np.average(means, weights=counts)) ** 2).sum() / (len(grid) - 1)
        within = np.average(grid.var(axis=1), weights=counts - 1)
        icc = (between - within) / between if between > 0 else np.nan
    return {"n": len(grid), "raters": raters, "icc": icc, "one_way": True}


class AgreementResult(Result):
    question = "Do people and models prefer the clean side, and on the same items?"
    columns = Columns(keys=("judge", "measure"), values=("value", "z"), details=("human",))

    @property
    def icc(self) -> pd.DataFrame:
        """The raters' ICC(A,k), or where `one_way` their ICC(1,k), over all rated items and over the scored ones."""
        return self.tables["icc"]

    @property
    def _item_rows(self) -> pd.DataFrame:
        """The table with one row for each judge, measure and item, also where `by` splits an item's ratings."""
        return self.tables.get("pooled", self.table)

    @cached_property
    def _scored_ids(self) -> pd.Index:
        """The items that a model scored, or without models all."""
        of_models = self._item_rows[self._item_rows["judge"] != PEOPLE]
        return pd.Index((of_models if len(of_models) else self._item_rows)["id"].unique())

    def _of_scored_items(self, rows: pd.DataFrame) -> pd.DataFrame:
        return rows[rows["id"].isin(self._scored_ids)]

    def _summarise(self, by: list[str]) -> pd.DataFrame:
        by = by or list(filter(None, [self.arguments["by"]]))
        keys = list(dict.fromkeys(["judge", "measure", *by]))
        # Items that no model scored, such as distractors, are described but neither tested nor pooled.
        rows = self._item_rows
        pooled = self._of_scored_items(rows)
        summary = self._described(pooled, ["judge", "measure"]).assign(**dict.fromkeys(keys[2:], "all"))
        if keys[2:]:
            split = rows if set(keys) <= set(rows) else self.table
            summary = pd.concat([self._described(split, keys), summary], ignore_index=True)
        order = summary.groupby(["judge", "measure"], sort=False).ngroup()
        return summary.take(order.argsort(kind="stable")).reset_index(drop=True)

    def _described(self, table: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
        rows = []
        for key, own in table.groupby(keys, sort=False, dropna=False):
            row = dict(zip(keys, key, strict=True)) | {"items": len(own)}
            is_people = row["judge"] == PEOPLE
            neutral = self.arguments["neutral"] if is_people else 0
            values = own["value"].to_numpy()
            row |= _mean_of_items(values, own["group"])
            row |= {"positive": int((values > neutral).sum()), "z": own["z"].mean(), "z_se": own["z"].sem()}
            groups = group_means(self._of_scored_items(own), [], ["value", "z"])
            row |= {"p": wilcoxon_p(groups["value"] - neutral, "greater"), "p_z": wilcoxon_p(groups["z"], "greater")}
            if not is_people and len(rated := own.dropna(subset="human")) > 2:
                found = with_interval(spearman, rated["value"].to_numpy(), rated["human"].to_numpy(), rated["group"])
                row |= dict(zip(("spearman", "spearman_low", "spearman_high"), found, strict=True))
            rows.append(row)
        cells = pd.DataFrame(rows)
        for name in ("p", "p_z"):
            cells.insert(
                cells.columns.get_loc(name), f"{name}_corrected", cells.groupby(keys[:2])[name].transform(bonferroni)
            )
        return cells.drop(columns="p_z")

    @property
    def _pooled(self) -> pd.DataFrame:
        """Give the row of all items, for the people and for each model."""
        return self.default_summary.query("measure in ('rating', 'delta')").groupby("judge", sort=False).tail(1)

    @property
    def _split_by(self) -> str | None:
        """The column `by`, if an item was rated under several of its values."""
        return self.arguments["by"] if "pooled" in self.tables else None

    @property
    def _stated_rows(self) -> pd.DataFrame:
        """The rows that a finding may state: those of each condition, or else those of all items."""
        if self._split_by is None:
            return self._pooled
        return self.default_summary.query("measure in ('rating', 'delta')").drop(self._pooled.index)

    def _choose_leading_row(self) -> Hashable:
        """The first model that can be set beside people, or else the people."""
        rows = self._stated_rows
        return rows["spearman"].notna().idxmax() if "spearman" in rows else rows.index[0]

    def _rows_behind_finding(self) -> pd.DataFrame:
        if self._split_by:
            return self._of_scored_items(rows_of(self.table, self._leading_row, ["judge", "measure", self._split_by]))
        return self._of_scored_items(rows_of(self._item_rows, self._leading_row, ["judge", "measure"]))

    def _support_by_item(self, values: pd.Series) -> pd.Series:
        if self._leading_row["judge"] == PEOPLE:
            return values if self._leading_row["mean"] >= self.arguments["neutral"] else -values
        return agreement_by_item(values, self._rows_behind_finding(), "spearman", self._leading_row["spearman"])

    def _describe_procedure(self) -> str:
        models = and_list(list(self.provenance.sources))
        beside = f" They were matched by id with the scores of {models}, as clean minus corrupt." if models else ""
        within = f' and value of "{self._split_by}"' if self._split_by else ""
        return (
            f"People's ratings were averaged for each item{within}, where {number(self.arguments['neutral'])} prefers "
            f"neither side.{beside}"
        )

    def _describe_statistics(self) -> str:
        return (
            "Preferences were tested over groups by a one-sided Wilcoxon test, with Bonferroni's correction. "
            f"{description.CORRELATION_INTERVALS}"
        )

    def _state_finding(self, row: pd.Series) -> str:
        raters = self._of_the_raters()
        if self._split_by:
            return f"{self._of_each_condition(self._split_by)} {raters}"
        if row["judge"] == PEOPLE:
            return (
                f"People's mean rating is {interval(row, 'mean')}, over {counted(row['items'], 'item')}, where "
                f"{number(self.arguments['neutral'])} prefers neither "
                f"side.{doubt(row, 'mean', self.arguments['neutral'])} {raters}"
            )
        others = self._pooled.dropna(subset="spearman").drop(row.name)
        return (
            f"The Spearman correlation of people's mean rating with {row['judge']}'s preference for the clean side "
            f"(its delta, in nats per token) is {interval(row, 'spearman')}, "
            f"over {counted(self._rows_behind_finding()['human'].count(), 'item')}.{doubt(row, 'spearman')} "
            + "".join(f"For {own['judge']} it is {interval(own, 'spearman')}. " for _, own in others.iterrows())
            + raters
        )

    def _of_each_condition(self, by: str) -> str:
        """State the conditions in their order, so that none is picked for its size."""
        neutral, sentences = self.arguments["neutral"], []
        for judge, rows in self._stated_rows.groupby("judge", sort=False):
            if judge == PEOPLE:
                name, nothing = "mean", neutral
                subject = f"People's mean rating, where {number(neutral)} prefers neither side,"
            else:
                name, nothing = "spearman", 0
                subject = (
                    f"The Spearman correlation of people's mean rating with {judge}'s preference for the clean side "
                    "(its delta, in nats per token)"
                )
            measured = rows.dropna(subset=name) if name in rows else rows[:0]
            for _, row in measured.head(MOST_STATED).iterrows():
                sentences.append(
                    f'{subject} is {interval(row, name)} for {by} "{row[by]}", over {counted(row["items"], "item")}.'
                    f"{doubt(row, name, nothing)}"
                )
                subject = "It"
            if len(measured) > MOST_STATED:
                sentences.append(f"The summary has {len(measured) - MOST_STATED} more.")
        return " ".join(sentences)

    def _of_the_raters(self) -> str:
        icc, items, raters = self.icc.iloc[0][["icc", "n", "raters"]]
        is_one_way = "one_way" in self.icc and pd.notna(self.icc["one_way"].iloc[0])
        kind = "ICC(1,k)" if is_one_way else "ICC(A,k)"
        has_versions = self._split_by not in (None, "rater")
        things = "versions of items" if has_versions else "items"
        who = "several raters" if is_one_way else f"all {raters}"
        if raters < 2:
            return "There is only one rater, so there is no agreement between raters (ICC) to measure."
        if items < 2:
            return f"The raters' agreement (ICC) was not measured, as it needs two {things} that {who} have rated."
        rated = ((self.table if has_versions else self._item_rows)["judge"] == PEOPLE).sum()
        on = f" on the {items:,} {things}" if has_versions else ""
        if items < rated:
            on = f" on the {items:,} of {rated:,} {things} that {'several' if is_one_way else 'all'} of them rated"
        if not 0 < icc <= 1:
            return (
                f"The raters show no agreement{on}: the items' mean ratings differ no more than the raters' "
                f"disagreement would make them, so the {kind} is not above zero."
            )
        return f"The raters' agreement{on}, as an {kind} from 0 to 1, is {number(icc)}."

    def _draw(self) -> go.Figure:
        summary = self.summary().query("measure in ('rating', 'delta')").dropna(subset="z")
        summary = summary.assign(z_low=summary["z"] - summary["z_se"], z_high=summary["z"] + summary["z_se"])
        by = self.arguments["by"]
        names = ["preference for the clean side", "correlation of delta with people"][: 1 + ("spearman" in summary)]
        figure = theme.panels("People beside models", names, across=True)
        for index, (judge, rows) in enumerate(summary.groupby("judge", sort=False)):
            labels = rows[by] if by else ["all"]
            theme.add_points(figure, rows[: -1 if by else None], labels[: -1 if by else None], "z", judge, index)
            if judge != PEOPLE and "spearman" in rows:
                theme.add_points(figure, rows, labels, "spearman", judge, index, col=2, lead=self._leading_row)
        figure.update_yaxes(title="mean z-score ± standard error", col=1).update_yaxes(
            title="Spearman, with 95% interval", col=2
        )
        return figure.update_xaxes(title=theme.literal(by or "")).update_layout(legend={"orientation": "h", "y": -0.2})
