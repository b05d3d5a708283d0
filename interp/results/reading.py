"""Views of a single run."""

import pandas as pd
import plotly.graph_objects as go

from interp.results import theme
from interp.results.base import Result
from interp.results.text import number


def _from_zero_to_one(figure: go.Figure) -> go.Figure:
    return figure.update_layout(coloraxis={"colorscale": theme.SEQUENTIAL, "cmid": None, "cmin": 0, "cmax": 1})


class LensResult(Result):
    _measure = "probability"

    def _summary(self, by: list[str]) -> pd.DataFrame:
        """The last token, layer by layer. One text has no interval."""
        last = self.table[self.table["position"] == self.table["position"].max()]
        names = ("layer", "prediction", "probability", "answer_probability", "answer_rank")
        return last[list(dict.fromkeys([*by, *(name for name in names if name in last)]))].reset_index(drop=True)

    def _finding(self) -> str:
        layers = self.summary()
        final = layers.iloc[-1]
        since = layers["layer"][layers["prediction"] != final["prediction"]].max() + 1
        return (
            f'The model predicts "{final.prediction.strip()}" next, with probability {number(final.probability)}; '
            f"it is the top token from layer {0 if pd.isna(since) else since} on."
        )

    def _figure(self) -> go.Figure:
        grid = self.table.pivot(index="layer", columns="position", values="probability")
        tokens = self.table.groupby("position")["token"].first()
        grid.columns = theme.token_labels(tokens, tokens.index)
        figure = self._panels("Logit lens: each layer's top next token", height=max(440, 200 + 18 * len(grid)))
        theme.add_heatmap(figure, grid, "token (position)", "layer", "probability")
        words = self.table.pivot(index="layer", columns="position", values="prediction").map(theme.literal)
        figure.update_traces(
            text=words.to_numpy().tolist(),
            hovertemplate="%{x}, layer %{y}<br>%{text}: %{z:.3f}<extra></extra>",
        )
        return _from_zero_to_one(
            figure.update_traces(texttemplate="%{text}" if len(tokens) <= 24 else None, textfont_size=10)
        )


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
        return _from_zero_to_one(figure.update_yaxes(autorange="reversed"))
