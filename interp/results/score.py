"""Whether the model notices the difference."""

import pandas as pd
import plotly.graph_objects as go

from interp.analysis.statistics import means
from interp.results import theme
from interp.results.base import Result, merged_keys
from interp.results.text import interval


class ScoreResult(Result):
    _measure = "delta_sum"
    _averaged = ("delta", "delta_sum")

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
        right = (
            (self.table["delta_sum"] > 0)
            .astype(float)
            .where((self.table["span"] == "full") & self.table["delta_sum"].notna())
        )
        return means(self.table.assign(accuracy=right), keys, ["delta", "delta_sum", "accuracy"], shares=["accuracy"])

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
        low, high = row[["delta_sum_low", "delta_sum_high"]].fillna(row["delta_sum"])
        verdict = "higher" if low > 0 else "lower" if high < 0 else "not clearly different"
        return (
            f"The log-probability of {subject} is {verdict} on the clean side: "
            f"clean minus corrupt is {interval(row, 'delta_sum')} nats."
        )

    def _figure(self) -> go.Figure:
        """Each span has its own axis, since the effect on an answer or a follow-up is small beside the others."""
        shown = self.table[~self.table["span"].isin(["prefix", "context", "edit"])].dropna(subset="delta")
        spans = dict(list(shown.groupby("span", sort=False)))
        figure = self._panels("Log-probability, clean minus corrupt", list(spans) or [""], across=True)
        for col, rows in enumerate(spans.values(), 1):
            theme.add_box(figure, rows["delta_sum"], rows["id"], "summed", 0, col=col)
            theme.add_box(figure, rows["delta"], rows["id"], "per token", 1, col=col)
        return figure.update_yaxes(rangemode="tozero").update_yaxes(title="nats", col=1)
