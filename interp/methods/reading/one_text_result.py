"""The results of `logit_lens` and `attention`, which describe a single text."""

import math
from collections.abc import Hashable

import pandas as pd
import plotly.graph_objects as go

from interp.plots import theme
from interp.plots.lettering import shortened
from interp.results.base import Columns, Result
from interp.results.text import and_list, number, quoted

# In pixels.
CELL_WIDTH, FONT_SIZE = 62, 10
# With more tokens than this, the predictions are shown only on hover.
MOST_WORDED = 60


class OneTextResult(Result):
    """Its table covers the whole text, and its summary and finding are about one token."""

    _position_column: str

    @property
    def _position(self) -> int:
        """The token that was asked for, or else the last."""
        at = self.arguments["at"]
        return int(self.table[self._position_column].max()) if at is None else at

    def _describe_statistics(self) -> str:
        return "This describes one text, so there is no interval or test."


class LensResult(OneTextResult):
    question = "What would each layer predict?"
    columns = Columns(
        keys=("layer",),
        values=("probability",),
        details=("position", "token", "prediction", "answer_probability", "answer_rank"),
    )
    _position_column = "position"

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


class AttentionResult(OneTextResult):
    question = "Where do this layer's heads look?"
    columns = Columns(keys=("layer", "unit"), values=("weight",), details=("query", "key", "query_token", "key_token"))
    _position_column = "query"

    def _summarise(self, by: list[str]) -> pd.DataFrame:
        """Give each head's strongest key, and as `other_key` its strongest after the first token.

        Many heads rest on the first token, which says little.
        """
        rows = self.table[self.table["query"] == self._position]
        top = _strongest_by_head(rows)
        other = _strongest_by_head(rows[rows["key"] > 0]) if self._position else top
        summary = top[list(dict.fromkeys([*by, "layer", "unit", "key", "key_token", "weight"]))]
        return summary.join(other[["key", "key_token", "weight"]].add_prefix("other_"))

    def _choose_leading_row(self) -> Hashable:
        return self.default_summary["other_weight"].idxmax()

    def _rows_for_display(self) -> pd.DataFrame:
        first = ["layer", "unit", "other_key", "other_key_token", "other_weight"]
        columns = list(dict.fromkeys([*first, *self.default_summary]))
        return self.default_summary[columns].sort_values("other_weight", ascending=False)

    def _rows_behind_finding(self) -> pd.DataFrame:
        unit, key = self._leading_row[["unit", "other_key"]]
        return self.table[(self.table[["query", "unit", "key"]] == [self._position, unit, key]).all(axis=1)]

    def _describe_procedure(self) -> str:
        heads = and_list([f"head.{self.arguments['layer']}.{head}" for head in self.arguments["heads"]])
        return f"Nothing was edited. The attention weights were read for {heads}, and sum to 1 for each token."

    def _state_finding(self, row: pd.Series) -> str:
        query = self._rows_behind_finding()["query_token"].iloc[0]
        finding = (
            f"From {quoted(query)} (position {self._position}), head {row['layer']}.{row['unit']} puts "
            f"{number(row['other_weight'])} of its attention on {quoted(row['other_key_token'])} "
            f"(position {row['other_key']})."
        )
        if len(self.default_summary) > 1 and self._position:
            finding += (
                f" In this one text, that is the most that any of the {len(self.default_summary)} heads gives to a "
                "token after the first."
            )
        if row["key"] != row["other_key"]:
            finding += f" It rests on the first token with {number(row['weight'])}."
        return finding

    def _draw(self) -> go.Figure:
        return self.draw_from(0)

    def draw_from(self, start: int) -> go.Figure:
        """The tokens before `start` are folded: they are left out as queries, and summed as one key."""
        heads = dict(list(self.table.groupby("unit", sort=False)))
        tokens = self.table.groupby("key")["key_token"].first()
        labels = theme.token_labels(tokens, tokens.index)
        keys = [f"{start} shared tokens", *labels[start:]] if start else labels
        names = [f"head {self.arguments['layer']}.{unit}" for unit in heads]
        height = max(480, min(220 + 11 * len(keys), 1300)) if len(heads) == 1 else 330
        figure = self._new_figure("Attention", names, across=True, height=height, shared_yaxes=True)
        for index, (unit, rows) in enumerate(heads.items()):
            folded = rows[rows["query"] >= start].assign(key=rows["key"].clip(lower=start - 1))
            grid = folded.groupby(["query", "key"])["weight"].sum().unstack()
            grid.index, grid.columns = labels[start:], keys
            place = theme.place_of(figure, index)
            theme.add_heatmap(figure, grid, "key (position)", "query (position)", "attention weight", **place)
            figure.update_yaxes(title=None if place["col"] > 1 else "query (position)", **place)
            if unit == self._leading_row["unit"]:
                key_column = max(self._leading_row["other_key"] - max(start - 1, 0), 0)
                theme.mark_cell(figure, key_column, self._position - start, **place)
        if len(heads) > 1:
            ticks = {"dtick": math.ceil(len(labels) / 14), "tickfont_size": 10}
            figure.update_xaxes(tickangle=-90, **ticks).update_yaxes(**ticks).update_layout(width=None)
        return theme.from_zero_to_one(figure.update_yaxes(autorange="reversed"))


def _strongest_by_head(rows: pd.DataFrame) -> pd.DataFrame:
    return rows.loc[rows.groupby("unit", sort=False)["weight"].idxmax()].reset_index(drop=True)
