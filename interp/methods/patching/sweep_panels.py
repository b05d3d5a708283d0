"""The panels of a sweep's figure: heatmaps by token, unit or sentence, lines by layer, or the largest cells."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import pandas as pd
import plotly.graph_objects as go

from interp.backend.sites import in_encoder, kind_of
from interp.methods.patching import grouping
from interp.plots import theme
from interp.results.meta import Provenance
from interp.results.text import number

# With more units than a heatmap can show, the largest cells are drawn as points.
MOST_UNITS_IN_A_HEATMAP, MOST_POINTS = 128, 30
# A start without effects is folded into one column if it has more tokens than this. Its last few stay.
LONGEST_START, KEPT_OF_START = 20, 3
# What the units of a site are, where they are not heads.
UNIT_NAMES = {"neuron": "neuron", "router": "expert", "expert": "expert"}
AXIS_TITLES = {"layer": "layer", "sentence": "sentence", "key_sentence": "sentence attended to"}


def _sentences_in(cells: pd.DataFrame) -> list[str]:
    """Name the columns of sentences that these cells go by. Only a pattern has keys."""
    return [name for name in grouping.sentence_columns(cells) if cells[name].notna().any()]


@dataclass(frozen=True)
class SweepPanels:
    """A panel for each kind of site that has tokens, sentences or units, and one of lines by layer for the rest."""

    summary: pd.DataFrame
    # The rows that the summary averages.
    rows: pd.DataFrame
    leading_row: pd.Series
    value_title: str
    of_features: bool
    provenance: Provenance
    fold_start: bool = False

    @cached_property
    def _has_few_groups(self) -> pd.Series:
        return grouping.has_few_groups(self.summary)

    def draw(self, new_figure: Callable[[list[str]], go.Figure]) -> go.Figure:
        """Draw into the figure that `new_figure` makes from the panels' names."""
        # By name, the summary's rows for each panel, and for each line of the last panel.
        panels, lines = {}, {}
        for (site, *scale), cells in self.summary.groupby(["site", *self.summary.filter(["scale"])], sort=False):
            name = f"{site}, scale {number(scale[0])}" if scale else site
            if "span" in self.rows or _sentences_in(cells) or ("unit" in cells and cells["unit"].notna().any()):
                panels[name] = cells
            else:
                lines[name] = cells
        figure = new_figure([*panels, ""] if lines else list(panels))
        for row, cells in enumerate(panels.values(), 1):
            units = cells["unit"].nunique() if "unit" in cells else 0
            if _sentences_in(cells):
                self._add_sentences(figure, cells, row)
            elif self.of_features or units > MOST_UNITS_IN_A_HEATMAP or (units and "span" in self.rows):
                self._add_largest(figure, cells, row)
            else:
                self._add_heatmap(figure, cells, row)
        row = len(panels) + 1
        for index, (name, cells) in enumerate(lines.items()):
            theme.add_line(figure, cells, "layer", "effect", name, index, row, lead=self.leading_row)
            figure.update_xaxes(title="layer", zeroline=False, row=row).update_yaxes(title=self.value_title, row=row)
        if largest := self.summary["effect"][~self._has_few_groups].abs().max():
            figure.update_coloraxes(cmin=-largest, cmax=largest)
        return figure.update_layout(showlegend=bool(lines), legend={"y": 0, "yanchor": "bottom"} if panels else {})

    def _add_heatmap(self, figure: go.Figure, cells: pd.DataFrame, row: int) -> None:
        site, token = cells["site"].iloc[0], "token"
        rows = self.rows[grouping.is_of_encoder(self.rows) == in_encoder(site)]
        if self.provenance.has_encoder:
            token = "input token" if in_encoder(site) else "answer token"
        # `labels` has each cell's column, and `order` lists the columns from left to right.
        if "unit" in cells and cells["unit"].notna().any():
            title, labels = UNIT_NAMES.get(kind_of(site), "head"), cells["unit"].astype(int)
            order = sorted(labels.unique())
        elif "position" in cells:
            title = f"{token} of the first pair (position)" if rows["id"].nunique() > 1 else f"{token} (position)"
            labels, order = self._position_columns(cells)
        else:
            title = f"{token}, by its place in the text"
            labels, order = self._anchor_columns(cells, rows)
        effects = cells.assign(label=labels).pivot_table("effect", "layer", "label").reindex(columns=order)
        theme.add_heatmap(figure, effects, title, "layer", self.value_title, row)
        for label in labels[self._has_few_groups[cells.index]].unique():
            theme.veil_column(figure, order.index(label), row)
        if "position" in cells:
            _bracket_edit(figure, rows, labels.groupby(cells["position"]).first().map(order.index), row)
        if self.leading_row.name in cells.index:
            column = order.index(labels[self.leading_row.name])
            theme.mark_cell(figure, column, effects.index.get_loc(self.leading_row["layer"]), row)

    def _add_sentences(self, figure: go.Figure, cells: pd.DataFrame, row: int) -> None:
        """Draw a row for each sentence, and a column for each layer, or for each sentence of keys if both are swept."""
        down, across = [*_sentences_in(cells), "layer"][:2]
        # A square shows the largest of its cells, if it stands for several.
        largest = grouping.largest_first(cells).drop_duplicates([down, across])
        effects = largest.pivot(index=down, columns=across, values="effect").sort_index().sort_index(axis=1)
        texts, group_counts = grouping.sentence_texts(self.rows, down), cells.groupby(down)["n"].max()
        labels = []
        for sentence in effects.index:
            few = f" (n = {group_counts[sentence]})" if group_counts[sentence] < self.summary["n"].max() else ""
            labels.append(f"{sentence}. {theme.literal(grouping.shortened(texts[sentence]))}{few}")
        x_title, y_title = AXIS_TITLES[across], AXIS_TITLES[down]
        if self.rows["id"].nunique() > 1:
            y_title += ", as in the first item"
        if len(largest) < len(cells):
            x_title += f" (a square shows the largest of its {cells.groupby([down, across]).size().max():,} cells)"
        theme.add_heatmap(figure, effects.set_axis(labels), x_title, y_title, self.value_title, row)
        figure.update_yaxes(autorange="reversed", row=row)
        if self.leading_row.name in cells.index:
            lead = self.leading_row
            theme.mark_cell(figure, effects.columns.get_loc(lead[across]), effects.index.get_loc(lead[down]), row)

    def _position_columns(self, cells: pd.DataFrame) -> tuple[pd.Series, list[str]]:
        tokens = cells.groupby("position")["token"].first()
        names = pd.Series(theme.token_labels(tokens, tokens.index), tokens.index)
        before_first_effect = int((cells["effect"] == 0).groupby(cells["position"]).all().cummin().sum())
        if self.fold_start and before_first_effect > LONGEST_START:
            folded = before_first_effect - KEPT_OF_START
            names.iloc[:folded] = f"{folded} shared tokens"
        return cells["position"].map(names), list(names.unique())

    def _anchor_columns(self, cells: pd.DataFrame, rows: pd.DataFrame) -> tuple[pd.Series, list[str]]:
        def anchors_in(table: pd.DataFrame) -> pd.Series:
            return table["anchor"] if "anchor" in cells else table["span"] + ":" + table["part"]

        tokens = rows.drop_duplicates(["id", "position", "span", "part"])
        group_counts = cells["n"].groupby(anchors_in(cells)).max()
        labels = {"suffix:first": "after the edit"} if "anchor" in cells else {}
        labels |= {"after_blank:middle": "after the blank", "last": self._name_of_last(cells["site"].iloc[0])}
        names = {}
        for anchor in grouping.in_reading_order(tokens.assign(anchor=anchors_in(tokens))):
            names[anchor] = labels.get(anchor) or theme.literal(anchor)
            if group_counts[anchor] < self.summary["n"].max():
                names[anchor] += f" (n = {group_counts[anchor]})"
        return anchors_in(cells).map(names), list(names.values())

    def _name_of_last(self, site: str) -> str:
        if self.provenance.arguments.get("metric") == "cosine":
            return "word:last"
        if self.provenance.has_blank:
            return "blank:first"
        return "start" if self.provenance.has_encoder and not in_encoder(site) else "last"

    def _add_largest(self, figure: go.Figure, cells: pd.DataFrame, row: int) -> None:
        cells = cells[~self._has_few_groups[cells.index]]
        top = cells.sort_values("effect", key=abs, ascending=False, kind="stable")[:MOST_POINTS]
        labels = top["layer"].astype(str) + "." + top["unit"].astype(str)
        title = "the largest cells, as layer.unit"
        if place := next((key for key in ("position", "anchor", "part") if key in top), None):
            labels += "@" + (top["span"] + ":" + top["part"] if place == "part" else top[place].astype(str))
            title += "@place"
        theme.add_points(figure, top, labels, "effect", "", 0, row=row, lead=self.leading_row)
        figure.update_xaxes(title=title, row=row).update_yaxes(title=self.value_title, row=row)


def _bracket_edit(figure: go.Figure, rows: pd.DataFrame, column_by_position: pd.Series, row: int) -> None:
    """Mark the columns of the tokens that differ. For a deletion, the mark is a line between two columns."""
    if "anchors" not in rows:
        return
    anchors = rows.drop_duplicates("position").set_index("position")["anchors"].fillna("")
    edges = []
    for anchor, offset in (("edit:first", 0), ("edit:last", 1), ("suffix:first", 0)):
        edges += (column_by_position[anchors.index[anchors.str.contains(f'"{anchor}"')]] + offset).tolist()
    if edges:
        theme.bracket_columns(figure, min(edges), max(edges), row)
