"""Whether the model notices the difference."""

import pandas as pd
import plotly.graph_objects as go

from interp.results import theme
from interp.results.base import Result, merged_keys
from interp.results.statistics import means
from interp.results.text import interval


class ScoreResult(Result):
    _measure = "delta_sum"

    @property
    def tokens(self) -> pd.DataFrame:
        """Each token's log-probability, and its surprisal in bits."""
        return self._extra("tokens", "Score again with surprisal=True.")

    @property
    def words(self) -> pd.DataFrame:
        """The same, summed over the tokens of each stretch between spaces."""
        return self._extra("words", "Score again with surprisal=True.")

    def _summary(self, by: list[str]) -> pd.DataFrame:
        keys = merged_keys(by, ["span"])
        if self.meta["kinds"] != ["sentence"]:
            return means(self.table, keys, ["delta", "delta_sum"])
        right = (self.table["delta_sum"] > 0).astype(float).where(self.table["span"] == "full")
        summary = means(self.table.assign(accuracy=right), keys, ["delta", "delta_sum", "accuracy"])
        return summary.assign(**{end: summary[end].clip(0, 1) for end in ("accuracy_low", "accuracy_high")})

    def _main_span(self) -> str:
        return next(span for span in ("answer", "followup", "full") if (self.table["span"] == span).any())

    def _headline_rows(self) -> pd.DataFrame:
        return self.table[self.table["span"] == self._main_span()]

    def _finding(self) -> str:
        span = self._main_span()
        row = self.summary().set_index("span").loc[span]
        if "accuracy" in row:
            return f"The model prefers the clean sentence with an accuracy of {interval(row, 'accuracy')}."
        subject = {"answer": "the answer", "followup": "the follow-up", "full": "the whole text"}[span]
        verdict = (
            "higher"
            if row["delta_sum_low"] > 0
            else "lower"
            if row["delta_sum_high"] < 0
            else "not clearly different"
        )
        return (
            f"The log-probability of {subject} is {verdict} on the clean side: "
            f"clean minus corrupt is {interval(row, 'delta_sum')} nats."
        )

    def _figure(self) -> go.Figure:
        titles = {"delta": "nats per token", "delta_sum": "nats"}
        figure = self._panels(
            "Log-probability, clean minus corrupt", ["per token (delta)", "summed (delta_sum)"], across=True
        )
        shown = self.table[~self.table["span"].isin(["prefix", "context", "edit"])]
        for col, (value, unit) in enumerate(titles.items(), 1):
            for index, (span, rows) in enumerate(shown.groupby("span", sort=False)):
                theme.add_box(figure, rows[value], rows["id"], span, index, col=col)
            figure.update_yaxes(title=unit, col=col).update_xaxes(title="span", col=col)
        return figure
