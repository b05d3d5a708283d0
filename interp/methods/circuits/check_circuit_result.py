"""Whether a given circuit is faithful, complete and minimal."""

from functools import cached_property

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from interp.methods.circuits.with_circuit import (
    WithCircuit,
    WithInterval,
    absolute,
    as_columns,
    effects_and_gaps,
    member_names,
    shares_of_gap,
)
from interp.plots import theme
from interp.results.base import Columns
from interp.results.edit_words import PER_TOKEN, unit_in_words
from interp.results.text import counted, doubt, interval, number
from interp.stats.statistics import means
from interp.stimuli.circuits import Circuit

# These columns say which run a row is. A check needs all of its runs, so a summary cannot go by them.
RUN = ("control", "subset", "member")


def _member_values(rows: pd.DataFrame) -> WithInterval:
    """Give each member's largest effect over the subsets."""
    table, gaps = effects_and_gaps(rows, ["member", "subset"])
    effects = table.to_numpy().reshape(len(gaps), rows["member"].nunique(), -1)
    # The weakest member's low end rests on one subset of each member, and its high end on each subset of one member.
    return absolute(shares_of_gap(effects, gaps, comparisons=max(effects.shape[1:]))).max(2)


def _check_value(check: str, rows: pd.DataFrame) -> WithInterval:
    """Give one circuit's value in one check."""
    if check == "minimal":
        return _member_values(rows).min(1)
    effects, gaps = effects_and_gaps(rows, ["subset"])
    shares = shares_of_gap(effects.to_numpy(), gaps, comparisons=effects.shape[1])
    return shares[:, 0] if check == "faithful" else absolute(shares).max(1)


class CheckResult(WithCircuit):
    """`table` has a row for each pair and run. `control` is 0 for the user's circuit, and counts the random ones."""

    question = "Is the circuit faithful, complete and minimal?"
    columns = Columns(keys=("check",), values=("effect", "gap", "kl", "empty_kl"), details=RUN)
    _share_column = "value"

    @cached_property
    def members(self) -> pd.DataFrame:
        """Each member's largest effect over the subsets, as a share of the gap. `member` is its number in `table`."""
        names = self._extra_table("members", "")
        values = as_columns("value", _member_values(self.table.query("check == 'minimal' and control == 0")))
        return names.assign(member=range(len(names)), **values).sort_values("value", kind="stable", ignore_index=True)

    @property
    def subsets(self) -> pd.DataFrame:
        """The members of each subset that was taken out. Subset 0 has none."""
        return self._extra_table("subsets", "").join(self._extra_table("members", ""), on="member")

    def _circuit(self, size: int | None) -> Circuit:
        return Circuit(self._extra_table("members", ""), places=self.arguments["at"], shape=self._shape).top(size)

    def _split_columns(self) -> list[str]:
        return [name for name in super()._split_columns() if name not in RUN]

    def _summarise(self, by: list[str]) -> pd.DataFrame:
        keys, summary = list(dict.fromkeys([*by, "check"])), []
        for labels, rows in self.table.groupby(keys, sort=False, dropna=False):
            row = dict(zip(keys, labels, strict=True)) | {"n": rows["group"].nunique()}
            value, *controls = (_check_value(row["check"], runs) for _, runs in rows.groupby("control"))
            row |= as_columns("value", value)
            row |= as_columns("random_value", np.mean(controls, axis=0) if controls else np.full(3, np.nan))
            if row["check"] == "faithful":
                is_control = rows["control"] > 0
                divergences = rows.assign(kl=rows["kl"].mask(is_control), random_kl=rows["kl"].where(is_control))
                row |= means(divergences, [], ["kl", "random_kl", "empty_kl"]).drop(columns="n").iloc[0].to_dict()
            summary.append(row)
        return pd.DataFrame(summary)

    def _rows_behind_finding(self) -> pd.DataFrame:
        return self.table.query("check == 'faithful' and control == 0")

    def report_extras(self) -> dict[str, go.Figure | pd.DataFrame]:
        if self.partial or pd.isna(self._leading_row["value"]):
            return {}
        areas = {"MIB's areas": self._areas()} if "curve" in self.tables else {}
        return {"Its members, the weakest first": self.members.drop(columns="member"), **areas}

    def _describe_procedure(self) -> str:
        arguments = self.arguments
        return (
            f"A given circuit of {counted(arguments['size'], self._level)} was run whole, with "
            f"{counted(arguments['subsets'], 'subset')} of its members taken out, and with each member taken out. "
            f"{self._describe_circuit_runs()}"
        )

    def _describe_statistics(self) -> str:
        return (
            f"{super()._describe_statistics()} The intervals of completeness and minimality allow for the search over "
            "subsets and members, by Bonferroni's rule."
        )

    def _state_finding(self, row: pd.Series) -> str:
        gap = means(self._rows_behind_finding(), [], ["gap"]).iloc[0]
        ran = f"The circuit of {counted(self.arguments['size'], self._level)} {self._how_it_ran()}."
        empty = f"where the empty circuit's is {number(row['empty_kl'])}"
        if pd.isna(row["value"]):
            size = interval(gap, "gap", unit_in_words(self.arguments, self.records()))
            return (
                f"{ran} Its KL divergence from the model is {self._value_in_words(row, 'kl', PER_TOKEN)}, {empty}. "
                f"The gap between the whole model and the empty circuit is {size}. "
                "That may be chance and the true gap may be zero, so no share of it is given."
            )
        _, complete, minimal = (check for _, check in self.default_summary.iterrows())
        return (
            f"{ran} The share of the gap that it recovers is {self._value_in_words(row, 'value')}."
            f"{doubt(row, 'value')} {self._controls_and_gap_in_words(row, gap['gap'])} "
            f"The circuit's KL divergence from the model is {interval(row, 'kl', PER_TOKEN)}, {empty}. "
            f"{self._completeness(complete)} {self._minimality(minimal)}"
        )

    def _completeness(self, row: pd.Series) -> str:
        # Subset 0 is the empty one.
        count = self.table["subset"].nunique() - 1
        sentence = f"Circuit and model differ by {interval(row, 'value')} of the gap."
        if count:
            sentence = (
                f"Whole, and with {counted(count, 'subset')} of its members taken out of both in turn, circuit and "
                f"model differ by up to {interval(row, 'value')} of the gap."
            )
        if row["value_low"] > 0:
            return f"{sentence} So it is not complete."
        return f"{sentence} That is no clear difference." if row["value_low"] == 0 else sentence

    def _minimality(self, row: pd.Series) -> str:
        name = "" if self.partial else f", {member_names(self.members)[0]},"
        sentence = f"Its weakest member{name} moves the metric by at most {interval(row, 'value')} of the gap."
        if row["value_low"] > 0:
            return f"{sentence} So every member has a clear effect."
        return f"{sentence} So not every member has a clear effect." if row["value_low"] == 0 else sentence

    def _draw(self) -> go.Figure:
        figure = self._new_figure(f"A circuit of {counted(self.arguments['size'], self._level)}")
        rows, value, unit = self.default_summary, "value", "share of the gap"
        if rows["value"].isna().all():
            rows, value, unit = rows[:1], "kl", "KL from the model (nats per token)"
        theme.add_points(figure, rows, rows["check"], value, "circuit", 0, lead=self._leading_row)
        theme.add_points(figure, rows, rows["check"], f"random_{value}", "random circuits", 7)
        best = "best at 1, at 0, and above 0" if value == "value" else ""
        return figure.update_xaxes(title=best).update_yaxes(title=unit)
