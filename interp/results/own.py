"""The rows of a user's own probe. They open without its code."""

import pandas as pd
import plotly.graph_objects as go

from interp.analysis.statistics import means
from interp.results.base import Result, merged_keys
from interp.results.text import interval


class OwnResult(Result):
    @property
    def _measure(self) -> str:  # type: ignore[override]
        return self._arguments["values"][0]

    @property
    def _averaged(self) -> tuple[str, ...]:  # type: ignore[override]
        return tuple(self._arguments["values"])

    def _summary(self, by: list[str]) -> pd.DataFrame:
        shares = [name for name in self._averaged if self.table[name].isin([0, 1]).all()]
        return means(self.table, merged_keys(by, self._arguments["by"]), self._averaged, shares)

    def _finding(self) -> str:
        return f"The mean is {interval(self._cells.iloc[0], self._measure)}."

    def _figure(self) -> go.Figure:
        return self._panels("own")
