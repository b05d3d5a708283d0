"""A sweep's figure: a grid for each kind of site that has tokens or units, and lines by layer for the others."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from interp.methods.patching import anchors
from interp.plots import theme
from interp.results.text import number

MOST_UNITS_IN_A_GRID, LARGEST_CELLS = 128, 30
# A start without effects is folded if it has more tokens than this. Its last few stay.
LONGEST_START, KEPT_OF_START = 20, 3
# What the units of a site are, where they are not heads.
UNITS = {"neuron": "neuron", "router": "expert", "expert": "expert"}


def is_thin(cells: pd.DataFrame) -> pd.Series:
    """Whether a cell has under half of the groups that the fullest has, or only one of several."""
    most = cells["n"].max()
    return (2 * cells["n"] < most) | ((cells["n"] == 1) & (most > 1))


def by_size(cells: pd.DataFrame) -> pd.DataFrame:
    """The largest effects first, whatever their sign. Cells that few of the items have come last."""
    return cells.iloc[np.lexsort([-cells["effect"].abs(), is_thin(cells)])]


@dataclass(frozen=True)
class SweepPanels:
    """`cells` are the summary's rows, which are means of `rows`. `lead` is marked."""

    cells: pd.DataFrame
    rows: pd.DataFrame
    lead: pd.Series
    value: str
    fold: bool
    of_features: bool

    @cached_property
    def _by_name(self) -> tuple[dict[str, pd.DataFrame], dict[str, pd.DataFrame]]:
        """The cells of each grid, and of each line."""
        grids: dict[str, pd.DataFrame] = {}
        lines: dict[str, pd.DataFrame] = {}
        for key, cells in self.cells.groupby([name for name in ("site", "scale") if name in self.cells], sort=False):
            is_grid = "span" in self.rows or ("unit" in cells and cells["unit"].notna().any())
            (grids if is_grid else lines)[", scale ".join([key[0], *map(number, key[1:])])] = cells
        return grids, lines

    @property
    def names(self) -> list[str]:
        grids, lines = self._by_name
        return [*grids, ""] if lines else list(grids)

    def drawn(self, figure: go.Figure) -> go.Figure:
        grids, lines = self._by_name
        for row, cells in enumerate(grids.values(), 1):
            self._add_panel(figure, cells, row)
        for index, (name, cells) in enumerate(lines.items()):
            theme.add_line(figure, cells, "layer", "effect", name, index, row := len(grids) + 1, lead=self.lead)
            figure.update_xaxes(title="layer", zeroline=False, row=row).update_yaxes(title=self.value, row=row)
        if reach := self.cells["effect"][~is_thin(self.cells)].abs().max():
            figure.update_coloraxes(cmin=-reach, cmax=reach)
        return figure.update_layout(showlegend=bool(lines), legend={"y": 0, "yanchor": "bottom"} if grids else {})

    def _add_panel(self, figure: go.Figure, cells: pd.DataFrame, row: int) -> None:
        units = cells["unit"].nunique() if "unit" in cells else 0
        if self.of_features or units > MOST_UNITS_IN_A_GRID or (units and "span" in self.rows):
            self._add_largest(figure, cells, row)
            return
        if units:
            title, labels = UNITS.get(cells["site"].iloc[0], "head"), cells["unit"].astype(int)
            order = sorted(labels.unique())
        else:
            title, labels, order = self._by_position(cells) if "position" in cells else self._by_anchor(cells)
        grid = cells.assign(label=labels).pivot_table("effect", "layer", "label").reindex(columns=order)
        theme.add_heatmap(figure, grid, title, "layer", self.value, row)
        for label in labels[is_thin(self.cells)[cells.index]].unique():
            theme.veil_column(figure, order.index(label), row)
        if "position" in cells and (edit := self._edit_columns(cells, labels, order)):
            theme.bracket_columns(figure, *edit, row)
        if self.lead.name in cells.index:
            theme.mark_cell(figure, order.index(labels[self.lead.name]), grid.index.get_loc(self.lead["layer"]), row)

    def _add_largest(self, figure: go.Figure, cells: pd.DataFrame, row: int) -> None:
        full = cells[~is_thin(self.cells)[cells.index]]
        top = full.sort_values("effect", key=abs, ascending=False, kind="stable")[:LARGEST_CELLS]
        place = next((key for key in ("position", "anchor", "part") if key in top), None)
        labels = top["layer"].astype(str) + "." + top["unit"].astype(str)
        if place:
            labels += "@" + (top["span"] + ":" + top["part"] if place == "part" else top[place].astype(str))
        theme.add_points(figure, top, labels, "effect", "", 0, row=row, lead=self.lead)
        title = f"the largest cells, as layer.unit{'@place' if place else ''}"
        figure.update_xaxes(title=title, row=row).update_yaxes(title=self.value, row=row)

    def _by_position(self, cells: pd.DataFrame) -> tuple[str, pd.Series, list[str]]:
        tokens = cells.groupby("position")["token"].first()
        names = pd.Series(theme.token_labels(tokens, tokens.index), tokens.index)
        silent = int((cells["effect"] == 0).groupby(cells["position"]).all().cummin().sum())
        if self.fold and silent > LONGEST_START:
            names.iloc[: silent - KEPT_OF_START] = f"{silent - KEPT_OF_START} shared tokens"
        several = self.rows["id"].nunique() > 1
        return f"token{' of the first pair' * several} (position)", cells["position"].map(names), list(names.unique())

    def _edit_columns(self, cells: pd.DataFrame, labels: pd.Series, order: list[str]) -> tuple[int, int] | None:
        """The edit's first column, and the one after its last. They are equal for a deletion."""
        tokens = self.rows.drop_duplicates("position").set_index("position")
        named = tokens.get("anchors", pd.Series(dtype="str")).fillna("")
        columns = labels.groupby(cells["position"]).first().map(order.index)
        first, last, after = (
            columns[named.index[named.str.contains(f'"{anchor}"')]].tolist()
            for anchor in ("edit:first", "edit:last", "suffix:first")
        )
        ends = [*first, *(column + 1 for column in last), *after]
        return (min(ends), max(ends)) if ends else None

    def _by_anchor(self, cells: pd.DataFrame) -> tuple[str, pd.Series, list[str]]:
        def named(table: pd.DataFrame) -> pd.Series:
            return table["anchor"] if "anchor" in cells else table["span"] + ":" + table["part"]

        tokens = self.rows.drop_duplicates(["id", "position", "span", "part"])
        counts, most = cells["n"].groupby(named(cells)).max(), self.cells["n"].max()
        names = {
            anchor: theme.literal(
                {"suffix:first": "after the edit"}.get(anchor, anchor) if "anchor" in cells else anchor
            )
            + f" (n = {counts[anchor]})" * int(counts[anchor] < most)
            for anchor in anchors.in_reading_order(tokens.assign(name=named(tokens)), "name")
        }
        return "place (a middle is the mean of its tokens)", named(cells).map(names), list(names.values())
