"""People beside models: do they prefer the clean side, and on the same items?"""

from collections.abc import Hashable, Mapping
from os import PathLike

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from interp.analysis.intervals import jackknife_margin
from interp.analysis.judgements import agreement_by_item
from interp.analysis.statistics import bonferroni, group_means, spearman, wilcoxon_p, with_interval
from interp.arguments import checked
from interp.errors import InputError, warn
from interp.results import description, theme
from interp.results.base import Result, rows_of
from interp.results.matching import numbered_in, records_of
from interp.results.meta import digest
from interp.results.saving import derived
from interp.results.text import counted, doubt, interval, number
from interp.stimuli.ratings import read_ratings
from interp.stimuli.tables import Source

PEOPLE = "people"
# name: (span, column of a score's table)
MEASURES = {"delta": ("full", "delta"), "delta_sum": ("full", "delta_sum"), "followup": ("followup", "delta")}


@checked()
def agreement(
    ratings: Source,
    scores: Mapping[str, Result] | None = None,
    *,
    by: str | None = None,
    neutral: float = 4,
    out: str | PathLike[str] | None = None,
) -> "AgreementResult":
    """Set ratings beside the named results of `score`, matching a rating's `item` to a pair's `id`.

    Args:
        by: a column of the ratings or of the scores, such as "word", to test each value of.
        neutral: the rating that prefers neither side.
    """
    table, scores = read_ratings(ratings), dict(scores or {})
    for name, result in scores.items():
        if name == PEOPLE or result.meta["probe"] != "score":
            raise InputError(f'"{name}" must name a result of score, and cannot be "{PEOPLE}".')
        result._require_rows()
    _require_same_numbering(scores)
    scored = pd.concat([r.table for r in scores.values()] or [table.assign(id=table["item"], group=table["item"])])
    facts = scored.drop_duplicates("id").set_index("id")
    targets = table[table["item"].isin(facts.index)]
    if targets.empty:
        raise InputError(f'No rated item, such as "{table["item"][0]}", is among the ids, such as "{facts.index[0]}".')
    if by is not None and by not in table and by not in facts:
        raise InputError(f'Neither the ratings nor the scores have a column "{by}".')

    human = table.groupby("item", sort=False)["value"].mean()
    z = targets.groupby("rater")["value"].transform(_standardised).groupby(targets["item"]).mean()
    judges = [pd.DataFrame({"judge": PEOPLE, "measure": "rating", "value": human, "z": z}).loc[human.index]]
    for name, result in scores.items():
        for measure, (span, column) in MEASURES.items():
            values = result.table[result.table["span"] == span].set_index("id")[column].dropna()
            judges.append(
                pd.DataFrame({"judge": name, "measure": measure, "value": values, "z": _standardised(values)})
            )
    rows = pd.concat(judges).rename_axis("id").reset_index()
    rows["human"], rows["group"] = rows["id"].map(human), rows["id"].map(facts["group"]).fillna(rows["id"])
    if by is not None:
        labels = [own[by] for own in (table.drop_duplicates("item").set_index("item"), facts) if by in own]
        rows[by] = rows["id"].map(labels[0].combine_first(labels[-1]))
    subsets = {"all": table} | ({"scored": targets} if len(targets) < len(table) else {})
    icc = pd.DataFrame([{"items": name, **_icc(subset)} for name, subset in subsets.items()])
    arguments = {"by": by, "neutral": neutral, "ratings": digest(table.to_csv())}
    return derived(AgreementResult, "agreement", {"table": rows, "icc": icc}, scores, arguments, out)


def _require_same_numbering(scores: Mapping[str, Result]) -> None:
    """A rating that names a row's number must mean the same item in every result."""
    seen: dict[str, tuple[str, str]] = {}
    for name, result in scores.items():
        items = result._tables["items"]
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


def _icc(ratings: pd.DataFrame) -> dict[str, float]:
    """ICC(A,k) of McGraw and Wong: how far the mean of these raters would agree with that of others."""
    grid = ratings.pivot(index="item", columns="rater", values="value")
    x = grid.dropna().to_numpy()
    n, k = x.shape
    if n < len(grid):
        warn(f"{len(grid) - n} of {len(grid)} items lack a rating from someone, and are left out of the ICC.")
    if min(n, k) < 2:
        return {"n": n, "raters": k, "icc": np.nan}
    between_items, between_raters = k * x.mean(1).var(ddof=1), n * x.mean(0).var(ddof=1)
    error = np.square(x - x.mean(0) - x.mean(1, keepdims=True) + x.mean()).sum() / (n - 1) / (k - 1)
    return {"n": n, "raters": k, "icc": (between_items - error) / (between_items + (between_raters - error) / n)}


class AgreementResult(Result):
    _question = "Do people and models prefer the clean side, and on the same items?"
    _measure = "value"
    _averaged = ("value", "z")

    @property
    def icc(self) -> pd.DataFrame:
        """The raters' ICC(A,k), over all rated items and over the scored ones."""
        return self._tables["icc"]

    def _summary(self, by: list[str]) -> pd.DataFrame:
        by = by or list(filter(None, [self._arguments["by"]]))
        keys = list(dict.fromkeys(["judge", "measure", *by]))
        # Items that no model scored, such as distractors, are described but neither tested nor pooled.
        pooled = self.table[self.table["z"].notna() | (self.table["judge"] != PEOPLE)]
        summary = self._described(pooled, ["judge", "measure"]).assign(**dict.fromkeys(keys[2:], "all"))
        if keys[2:]:
            summary = pd.concat([self._described(self.table, keys), summary], ignore_index=True)
        order = summary.groupby(["judge", "measure"], sort=False).ngroup()
        return summary.take(order.argsort(kind="stable")).reset_index(drop=True)

    def _described(self, table: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
        rows = []
        for key, own in table.groupby(keys, sort=False, dropna=False):
            row = dict(zip(keys, key, strict=True)) | {"items": len(own)}
            is_people = row["judge"] == PEOPLE
            neutral = self._arguments["neutral"] if is_people else 0
            values = own["value"].to_numpy()
            row |= _mean_of_items(values, own["group"])
            row |= {"positive": int((values > neutral).sum()), "z": own["z"].mean(), "z_se": own["z"].sem()}
            groups = group_means(own, [], ["value", "z"])
            tested = groups.dropna() if is_people and self.table["z"].notna().any() else groups
            row |= {"p": wilcoxon_p(tested["value"] - neutral, "greater"), "p_z": wilcoxon_p(groups["z"], "greater")}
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
        return self._cells.query("measure in ('rating', 'delta')").groupby("judge", sort=False).tail(1)

    def _leading(self) -> Hashable:
        """The first model that can be set beside people, or else the people."""
        pooled = self._pooled
        return pooled["spearman"].notna().idxmax() if "spearman" in pooled else pooled.index[0]

    def _headline_rows(self) -> pd.DataFrame:
        rows = rows_of(self.table, self._lead, ["judge", "measure"])
        return rows[rows["z"].notna()] if rows["z"].notna().any() else rows

    def _support(self, values: pd.Series) -> pd.Series:
        if self._lead["judge"] == PEOPLE:
            return values if self._lead["mean"] >= self._arguments["neutral"] else -values
        return agreement_by_item(values, self._headline_rows(), "spearman", self._lead["spearman"])

    def _procedure(self) -> str:
        models = description.and_list(list(self.meta["sources"]))
        beside = f" They were matched by id with the scores of {models}, as clean minus corrupt." if models else ""
        return (
            f"People's ratings were averaged for each item, where {number(self._arguments['neutral'])} prefers "
            f"neither side.{beside}"
        )

    def _test(self) -> str:
        return (
            "Preferences were tested over groups by a one-sided Wilcoxon test, with Bonferroni's correction. "
            f"{description.CORRELATION_INTERVALS}"
        )

    def _finding(self, row: pd.Series) -> str:
        raters = f"The raters agree with an ICC(A,k) of {number(self.icc['icc'][0])}."
        if row["judge"] == PEOPLE:
            return (
                f"People's mean rating is {interval(row, 'mean')}, over {counted(row['items'], 'item')}, where "
                f"{number(self._arguments['neutral'])} prefers neither "
                f"side.{doubt(row, 'mean', self._arguments['neutral'])} {raters}"
            )
        others = self._pooled.dropna(subset="spearman").drop(row.name)
        return (
            f"The Spearman correlation of {row['judge']}'s delta with people's mean rating is "
            f"{interval(row, 'spearman')}, "
            f"over {counted(self._headline_rows()['human'].count(), 'item')}.{doubt(row, 'spearman')} "
            + "".join(f"For {own['judge']} it is {interval(own, 'spearman')}. " for _, own in others.iterrows())
            + raters
        )

    def _figure(self) -> go.Figure:
        summary = self.summary().query("measure in ('rating', 'delta')").dropna(subset="z")
        summary = summary.assign(z_low=summary["z"] - summary["z_se"], z_high=summary["z"] + summary["z_se"])
        by = self._arguments["by"]
        names = ["preference for the clean side", "correlation of delta with people"][: 1 + ("spearman" in summary)]
        figure = theme.panels("People beside models", names, across=True)
        for index, (judge, rows) in enumerate(summary.groupby("judge", sort=False)):
            labels = rows[by] if by else ["all"]
            theme.add_points(figure, rows[: -1 if by else None], labels[: -1 if by else None], "z", judge, index)
            if judge != PEOPLE and "spearman" in rows:
                theme.add_points(figure, rows, labels, "spearman", judge, index, col=2, lead=self._lead)
        figure.update_yaxes(title="mean z-score ± standard error", col=1).update_yaxes(
            title="Spearman, with 95% interval", col=2
        )
        return figure.update_xaxes(title=theme.literal(by or "")).update_layout(legend={"orientation": "h", "y": -0.2})
