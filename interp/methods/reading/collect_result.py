"""Activations, with a table that says whose each row is."""

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from interp.errors import InputError
from interp.plots import theme
from interp.results import description, edit_words
from interp.results.arrays import name_of
from interp.results.base import Result, merged_keys, rows_of
from interp.results.text import counted
from interp.stats.statistics import means

# The sites that have no units.
STREAM = ("resid", "attn_out", "mlp_out")


class CollectResult(Result):
    """`result["resid_post", 6]` has a row for each row of `table`: `[row, width]`, or `[row, head, d_head]`."""

    _question = "What are the activations?"
    _measure = "norm"

    def __getitem__(self, site: object) -> np.ndarray:
        self._require_rows()
        sites, name = self._arguments["sites"], name_of(site)
        if name in sites:
            return self._arrays[name]
        whole, _, unit = name.rpartition(".")
        has_units = (
            whole in sites
            and whole.count(".") == 1
            and (whole in (self.meta.get("bases") or ()) or not whole.startswith(STREAM))
        )
        if has_units and unit.isdecimal() and int(unit) < self._arrays[whole].shape[1]:
            return self._arrays[whole][:, int(unit)]
        listing = ", ".join(sites if len(sites) <= 8 else [*sites[:4], "…", *sites[-2:]])
        raise InputError(f"{name:.60} was not collected. These were: {listing}.")

    @property
    def _keys(self) -> list[str]:
        return ["site", "layer", "unit"] if self._tables["norms"]["unit"].notna().any() else ["site", "layer"]

    def _labels(self) -> list[str]:
        return [*self._keys, "id", *self.table.loc[:, "group":]]

    def _summary(self, by: list[str]) -> pd.DataFrame:
        columns = self.table.drop_duplicates("id").set_index("id")[[n for n in by if n not in self._tables["norms"]]]
        return means(self._tables["norms"].join(columns, on="id"), merged_keys(by, self._keys, self._keys), ["norm"])

    def _headline_rows(self) -> pd.DataFrame:
        return rows_of(self._tables["norms"], self._lead, self._keys)

    def _procedure(self) -> str:
        arguments = self._arguments
        side = f" of the {arguments['side']} text" if edit_words.has_sides(self._records()) else ""
        pooled = ", and averaged over those tokens" if arguments["pool"] else ""
        return (
            f"Nothing was edited. The activations of {description.and_list(arguments['sites'])} were read at "
            f"{edit_words.at_in_words(arguments['at'])}{side}{pooled}. The summary gives the vectors' Euclidean length."
        )

    def _finding(self, row: pd.Series) -> str:
        sites = self._arguments["sites"]
        tokens = edit_words.at_in_words(self._arguments["at"])
        read = f"as a mean over {tokens}" if self._arguments["pool"] else f"at {tokens}"
        side = f" in the {self._arguments['side']} text" if edit_words.has_sides(self._records()) else ""
        where = sites[0] if len(sites) == 1 else f"each of {counted(len(sites), 'site')}"
        coded = " The vectors of a site with a basis hold its features." if self.meta.get("bases") else ""
        return (
            f"Collected {counted(len(self.table), 'vector')} of {where}, {read}{side}."
            f"{coded} At {sites[0]} their mean length is {self._stated(row, 'norm')}."
        )

    def _figure(self) -> go.Figure:
        figure = self._panels("The length of the collected vectors")
        if "unit" in self._keys:
            theme.add_points(figure, self._cells, self._arguments["sites"], "norm", "", 0, lead=self._lead)
            return figure.update_yaxes(title="mean length")
        for index, (site, rows) in enumerate(self._cells.groupby("site", sort=False)):
            theme.add_line(figure, rows.sort_values("layer"), "layer", "norm", site, index, lead=self._lead)
        return figure.update_xaxes(title="layer").update_yaxes(title="mean length").update_layout(showlegend=True)
