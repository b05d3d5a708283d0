"""The attention patterns of one layer on one text."""

import pandas as pd
import plotly.graph_objects as go

from interp.results import theme
from interp.results.base import Result
from interp.results.text import number


class AttentionResult(Result):
    _measure = "weight"

    def _summary(self, by: list[str]) -> pd.DataFrame:
        """For each head, the key that the last token attends to most. One text has no interval."""
        last = self.table[self.table["query"] == self.table["query"].max()]
        top = last.loc[last.groupby("unit", sort=False)["weight"].idxmax()]
        return top[list(dict.fromkeys([*by, "layer", "unit", "key", "key_token", "weight"]))].reset_index(drop=True)

    def _finding(self) -> str:
        top = self.summary().sort_values("weight").iloc[-1]
        return (
            f"From the last token, head {top['layer']}.{top['unit']} puts {number(top['weight'])} of its attention "
            f'on "{top["key_token"].strip()}" (position {top["key"]}).'
        )

    def _figure(self) -> go.Figure:
        heads = dict(list(self.table.groupby("unit", sort=False)))
        tokens = self.table.groupby("key")["key_token"].first()
        labels = theme.token_labels(tokens, tokens.index)
        names = [f"head {self._arguments['layer']}.{unit}" for unit in heads]
        figure = self._panels("Attention", names, height=max(480, min(220 + 11 * len(labels), 1300)))
        for row, rows in enumerate(heads.values(), 1):
            grid = rows.pivot(index="query", columns="key", values="weight").set_axis(labels).set_axis(labels, axis=1)
            theme.add_heatmap(figure, grid, "key (position)", "query (position)", "attention weight", row)
        return theme.from_zero_to_one(figure.update_yaxes(autorange="reversed"))
