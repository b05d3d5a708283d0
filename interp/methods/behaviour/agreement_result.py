"""People's ratings beside models' scores. A *judge* is the people, or one of the models."""

from collections.abc import Hashable
from functools import cached_property

import pandas as pd
import plotly.graph_objects as go

from interp.plots import theme
from interp.results import description
from interp.results.base import Columns, Result, rows_of
from interp.results.text import and_list, counted, doubt, interval, number
from interp.stats.intervals import jackknife_margin
from interp.stats.statistics import agreement_by_item, bonferroni, group_means, spearman, wilcoxon_p, with_interval

PEOPLE = "people"
# A finding gives the numbers of so many conditions.
MOST_STATED = 6
CORRELATION = (
    "The Spearman correlation of people's mean rating with {}'s preference for the clean side (its delta, in nats per "
    "token)"
)


class AgreementResult(Result):
    question = "Do people and models prefer the clean side, and on the same items?"
    columns = Columns(keys=("judge", "measure"), values=("value", "z"), details=("human",))

    @property
    def icc(self) -> pd.DataFrame:
        """The raters' ICC(A,k), or where `one_way` their ICC(1,k), over all rated items and over the scored ones."""
        return self.tables["icc"]

    @property
    def _split_by(self) -> str | None:
        """The column `by`, if an item was rated under several of its values and so has a row for each."""
        return self.arguments["by"] if "pooled" in self.tables else None

    @property
    def _unsplit_table(self) -> pd.DataFrame:
        return self.tables.get("pooled", self.table)

    @cached_property
    def _scored_ids(self) -> pd.Series:
        """The items that a model scored, or all of them if there is no model."""
        ids = self._unsplit_table["id"]
        is_model = self._unsplit_table["judge"] != PEOPLE
        return (ids[is_model] if is_model.any() else ids).drop_duplicates()

    def _only_scored(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Leave out the items that no model scored, such as distractors. They are neither tested nor pooled."""
        return rows[rows["id"].isin(self._scored_ids)]

    def _summarise(self, by: list[str]) -> pd.DataFrame:
        """For each judge and measure, give a row for each value of `by`, and then one for "all"."""
        if not by and self.arguments["by"]:
            by = [self.arguments["by"]]
        by = [name for name in by if name not in self._summary_keys]
        summary = self._statistics(self._only_scored(self._unsplit_table), []).assign(**dict.fromkeys(by, "all"))
        if by:
            table = self._unsplit_table if set(by) <= set(self._unsplit_table) else self.table
            summary = pd.concat([self._statistics(table, by), summary], ignore_index=True)
        order = summary.groupby(self._summary_keys, sort=False).ngroup()
        return summary.take(order.argsort(kind="stable")).reset_index(drop=True)

    def _statistics(self, table: pd.DataFrame, by: list[str]) -> pd.DataFrame:
        keys = [*self._summary_keys, *by]
        summary = pd.DataFrame(
            dict(zip(keys, labels, strict=True)) | self._statistics_of_judge(rows)
            for labels, rows in table.groupby(keys, sort=False, dropna=False)
        )
        for name in ("p", "p_z"):
            corrected = summary.groupby(self._summary_keys)[name].transform(bonferroni)
            summary.insert(summary.columns.get_loc(name), f"{name}_corrected", corrected)
        return summary.drop(columns="p_z")

    def _statistics_of_judge(self, rows: pd.DataFrame) -> dict[str, float]:
        is_people = rows["judge"].iloc[0] == PEOPLE
        neutral = self.arguments["neutral"] if is_people else 0
        values = rows["value"].to_numpy()
        margin = float(jackknife_margin(lambda kept: values[kept].mean(), rows["group"]))
        groups = group_means(self._only_scored(rows), [], ["value", "z"])
        statistics = {
            "items": len(rows),
            "mean": values.mean(),
            "mean_low": values.mean() - margin,
            "mean_high": values.mean() + margin,
            "positive": int((values > neutral).sum()),
            "z": rows["z"].mean(),
            "z_se": rows["z"].sem(),
            "p": wilcoxon_p(groups["value"] - neutral, "greater"),
            "p_z": wilcoxon_p(groups["z"], "greater"),
        }
        rated = rows.dropna(subset="human")
        if not is_people and len(rated) > 2:
            correlation = with_interval(spearman, rated["value"].to_numpy(), rated["human"].to_numpy(), rated["group"])
            statistics |= dict(zip(("spearman", "spearman_low", "spearman_high"), correlation, strict=True))
        return statistics

    @property
    def _main_rows(self) -> pd.DataFrame:
        """The summary's rows of people's rating and of each model's delta."""
        return self.default_summary.query("measure in ('rating', 'delta')")

    @property
    def _stated_rows(self) -> pd.DataFrame:
        """The rows that a finding may state: those of each condition, or else each judge's row of all items."""
        of_all_items = self._main_rows.groupby("judge", sort=False).tail(1)
        return self._main_rows.drop(of_all_items.index) if self._split_by else of_all_items

    def _choose_leading_row(self) -> Hashable:
        """Choose the first model that can be set beside people, or else the people."""
        rows = self._stated_rows
        return rows["spearman"].notna().idxmax() if "spearman" in rows else rows.index[0]

    def _rows_behind_finding(self) -> pd.DataFrame:
        keys = [*self._summary_keys, self._split_by] if self._split_by else self._summary_keys
        return self._only_scored(rows_of(self.table, self._leading_row, keys))

    def _support_by_item(self, values: pd.Series) -> pd.Series:
        row = self._leading_row
        if row["judge"] == PEOPLE:
            return values if row["mean"] >= self.arguments["neutral"] else -values
        return agreement_by_item(values, self._rows_behind_finding(), "spearman", row["spearman"])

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
        neutral = self.arguments["neutral"]
        if self._split_by:
            sentences = self._state_each_condition(self._split_by)
        elif row["judge"] == PEOPLE:
            sentences = [
                f"People's mean rating is {interval(row, 'mean')}, over {counted(row['items'], 'item')}, where "
                f"{number(neutral)} prefers neither side.{doubt(row, 'mean', neutral)}"
            ]
        else:
            items = counted(self._rows_behind_finding()["human"].count(), "item")
            subject = CORRELATION.format(row["judge"])
            sentences = [f"{subject} is {interval(row, 'spearman')}, over {items}.{doubt(row, 'spearman')}"]
            for _, other in self._stated_rows.dropna(subset="spearman").drop(row.name).iterrows():
                sentences.append(f"For {other['judge']} it is {interval(other, 'spearman')}.")
        return " ".join([*sentences, self._state_icc()])

    def _state_each_condition(self, by: str) -> list[str]:
        """State the conditions in their order, so that none is picked for its size."""
        neutral, sentences = self.arguments["neutral"], []
        for judge, rows in self._stated_rows.groupby("judge", sort=False):
            if judge == PEOPLE:
                name, chance = "mean", neutral
                subject = f"People's mean rating, where {number(neutral)} prefers neither side,"
            else:
                name, chance, subject = "spearman", 0, CORRELATION.format(judge)
            if name not in rows:
                continue
            measured = rows.dropna(subset=name)
            for _, row in measured.head(MOST_STATED).iterrows():
                sentences.append(
                    f'{subject} is {interval(row, name)} for {by} "{row[by]}", over {counted(row["items"], "item")}.'
                    f"{doubt(row, name, chance)}"
                )
                subject = "It"
            if len(measured) > MOST_STATED:
                sentences.append(f"The summary has {len(measured) - MOST_STATED} more.")
        return sentences

    def _state_icc(self) -> str:
        icc, n_used, raters = self.icc.iloc[0][["icc", "n", "raters"]]
        is_one_way = pd.notna(self.icc.iloc[0].get("one_way"))
        kind = "ICC(1,k)" if is_one_way else "ICC(A,k)"
        has_versions = self._split_by not in (None, "rater")
        items = "versions of items" if has_versions else "items"
        if raters < 2:
            return "There is only one rater, so there is no agreement between raters (ICC) to measure."
        if n_used < 2:
            who = "several raters" if is_one_way else f"all {raters}"
            return f"The raters' agreement (ICC) was not measured, as it needs two {items} that {who} have rated."
        n_rated = ((self.table if has_versions else self._unsplit_table)["judge"] == PEOPLE).sum()
        on = f" on the {n_used:,} {items}" if has_versions else ""
        if n_used < n_rated:
            on = f" on the {n_used:,} of {n_rated:,} {items} that {'several' if is_one_way else 'all'} of them rated"
        if not 0 < icc <= 1:
            return (
                f"The raters show no agreement{on}: the items' mean ratings differ no more than the raters' "
                f"disagreement would make them, so the {kind} is not above zero."
            )
        return f"The raters' agreement{on}, as an {kind} from 0 to 1, is {number(icc)}."

    def _draw(self) -> go.Figure:
        by, summary = self.arguments["by"], self._main_rows.dropna(subset="z")
        summary = summary.assign(z_low=summary["z"] - summary["z_se"], z_high=summary["z"] + summary["z_se"])
        names = ["preference for the clean side"]
        if "spearman" in summary:
            names.append("correlation of delta with people")
        figure = theme.panels("People beside models", names, across=True)
        for index, (judge, rows) in enumerate(summary.groupby("judge", sort=False)):
            if by:
                # The last row is of all items, whose mean z-score is zero.
                theme.add_points(figure, rows[:-1], rows[by][:-1], "z", judge, index)
            else:
                theme.add_points(figure, rows, ["all"], "z", judge, index)
            if judge != PEOPLE and "spearman" in rows:
                labels = rows[by] if by else ["all"]
                theme.add_points(figure, rows, labels, "spearman", judge, index, col=2, lead=self._leading_row)
        figure.update_yaxes(title="mean z-score ± standard error", col=1)
        figure.update_yaxes(title="Spearman, with 95% interval", col=2)
        return figure.update_xaxes(title=theme.literal(by or "")).update_layout(legend={"orientation": "h", "y": -0.2})
