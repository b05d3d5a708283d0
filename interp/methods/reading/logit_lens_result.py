"""Each layer's predictions on one text."""

from collections.abc import Hashable

import pandas as pd
import plotly.graph_objects as go

from interp.plots import theme
from interp.plots.lettering import shortened
from interp.results.base import Result
from interp.results.columns import Columns
from interp.results.text import number, quoted

# In pixels.
CELL_WIDTH, FONT_SIZE = 62, 10
# With more tokens than this, the predictions are shown only on hover.
MOST_WORDED = 60


class LensResult(Result):
    question = "What would each layer predict?"
    columns = Columns(
        keys=("layer",),
        values=("probability",),
        details=("position", "token", "prediction", "answer_probability", "answer_rank"),
    )

    @property
    def _position(self) -> int:
        at = self.arguments.get("at")
        return int(self.table["position"].max()) if at is None else at

    def _summarise(self, by: list[str]) -> pd.DataFrame:
        """Follow one token, layer by layer. One text has no interval."""
        rows = self.table[self.table["position"] == self._position]
        names = ("layer", "prediction", "probability", "answer_probability", "answer_rank")
        return rows[list(dict.fromkeys([*by, *(name for name in names if name in rows)]))].reset_index(drop=True)

    def _choose_leading_row(self) -> Hashable:
        return self.default_summary.index[-1]

    def _rows_for_display(self) -> pd.DataFrame:
        return self.default_summary[::-1]

    def _rows_behind_finding(self) -> pd.DataFrame:
        return self.table[self.table["position"] == self._position].nlargest(1, "layer")

    def _describe_procedure(self) -> str:
        return (
            "Nothing was edited. At each token, the residual stream after each layer was read through the final norm "
            "and the unembedding, which gives probabilities for the next token."
        )

    def _describe_statistics(self) -> str:
        return "This describes one text, so there is no interval or test."

    def _state_finding(self, row: pd.Series) -> str:
        token, summary = self._rows_behind_finding()["token"].iloc[0], self.default_summary
        since = max(summary["layer"][summary["prediction"] != row["prediction"]], default=-1) + 1
        finding = (
            f"After {quoted(token)} (position {self._position}) the model predicts {quoted(row['prediction'])}, with "
            f"probability {number(row['probability'])}; it is the top token from layer {since} on."
        )
        if "answer_rank" in row:
            finding += (
                f" In the last layer, the answer's first token has probability {number(row['answer_probability'])} "
                f"there, and rank {row['answer_rank']:,.0f}."
            )
        return finding

    def _draw(self) -> go.Figure:
        return self.draw_between(0, len(self.table))

    def draw_between(self, first: int, last: int) -> go.Figure:
        """Draw only the positions from `first` to `last`."""
        table = self.table[self.table["position"].between(first, last)]
        grid = table.pivot(index="layer", columns="position", values="probability")
        tokens = table.groupby("position")["token"].first()
        grid.columns = theme.token_labels(tokens, tokens.index)
        figure = self._new_figure("Logit lens: each layer's top next token", height=max(440, 200 + 18 * len(grid)))
        theme.add_heatmap(figure, grid, "token (position)", "layer, and its prediction at the mark", "probability")
        theme.mark_cell(figure, self._position - first, len(grid) - 1)
        words = table.pivot(index="layer", columns="position", values="prediction").map(theme.visible)
        ticks = [f"{theme.literal(word)}  {layer}" for layer, word in words[self._position].items()]
        figure.update_yaxes(tickmode="array", tickvals=list(grid.index), ticktext=ticks)
        figure.update_traces(
            text=words.map(lambda word: theme.literal(shortened(word, CELL_WIDTH - 4, FONT_SIZE))).to_numpy().tolist(),
            customdata=words.map(theme.literal).to_numpy().tolist(),
            hovertemplate="%{x}<br>%{customdata}: %{z:.3f}<extra></extra>",
        )
        if len(tokens) <= MOST_WORDED:
            figure.update_traces(texttemplate="%{text}", textfont_size=FONT_SIZE)
            figure.update_layout(width=280 + CELL_WIDTH * len(tokens) if len(tokens) > 10 else None)
        return theme.from_zero_to_one(figure)
