"""Text that a model wrote with and without steering."""

import pandas as pd
import plotly.graph_objects as go

from interp.analysis.statistics import means
from interp.results import theme
from interp.results.shift import WithShift
from interp.results.text import interval


class GenerateResult(WithShift):
    _measure = "changed"
    _averaged = ("changed",)

    def _summary(self, by: list[str]) -> pd.DataFrame:
        return means(self.table, by, ["changed"], shares=["changed"])

    def _overview(self) -> pd.DataFrame:
        return self.table[["id", "prompt", "unsteered", "steered"]]

    def _finding(self) -> str:
        return f"The share of continuations that steering changed is {interval(self.summary().iloc[0], 'changed')}."

    def _figure(self) -> go.Figure:
        rows = self._overview()[:20]
        cells = {
            "values": [rows[name].map(theme.literal).tolist() for name in rows],
            "align": "left",
            "fill_color": "#F6F6F6",
        }
        table = go.Table(header={"values": list(rows), "align": "left"}, cells=cells, columnwidth=[1, 4, 4, 4])
        layout = self._panels("Continuations, without and with steering", height=160 + 50 * len(rows)).layout
        return go.Figure(table, layout).update_xaxes(visible=False).update_yaxes(visible=False)
