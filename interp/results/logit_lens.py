"""Each layer's predictions on one text."""

import pandas as pd
import plotly.graph_objects as go

from interp.results import theme
from interp.results.base import Result
from interp.results.text import number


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
            text=words.to_numpy().tolist(), hovertemplate="%{x}, layer %{y}<br>%{text}: %{z:.3f}<extra></extra>"
        )
        return theme.from_zero_to_one(
            figure.update_traces(texttemplate="%{text}" if len(tokens) <= 24 else None, textfont_size=10)
        )
