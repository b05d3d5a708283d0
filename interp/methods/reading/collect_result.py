"""Activations, with a table that says which item and token each row is from."""

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from interp.errors import InputError
from interp.plots import theme
from interp.results import edit_words
from interp.results.base import Columns, Result, merged_keys, rows_of
from interp.results.files import name_of
from interp.results.text import and_list, counted
from interp.stats.statistics import means

# The sites that have no units.
STREAM = ("resid", "attn_out", "mlp_out")


class CollectResult(Result):
    """`result["resid_post", 6]` has a row for each row of `table`: `[row, width]`, or `[row, head, d_head]`."""

    question = "What are the activations?"
    # The summary is of another table, "norms", which has a row for each item and site.
    columns = Columns(details=("position", "token"))
    _main_value = "norm"

    def __getitem__(self, site: object) -> np.ndarray:
        self.require_rows()
        sites, name = self.arguments["sites"], name_of(site)
        if name in sites:
            return self.arrays[name]
        # A unit, such as "head.9.6", can be taken from its whole site, "head.9".
        whole, _, unit = name.rpartition(".")
        has_units = (
            whole in sites
            and whole.count(".") == 1
            and (whole in self.provenance.bases or not whole.startswith(STREAM))
        )
        if has_units and unit.isdecimal() and int(unit) < self.arrays[whole].shape[1]:
            return self.arrays[whole][:, int(unit)]
        listing = ", ".join(sites if len(sites) <= 8 else [*sites[:4], "…", *sites[-2:]])
        raise InputError(f"{name:.60} was not collected. These were: {listing}.")

    @property
    def _summary_keys(self) -> list[str]:
        return ["site", "layer", "unit"] if self.tables["norms"]["unit"].notna().any() else ["site", "layer"]

    def _split_columns(self) -> list[str]:
        return [*self._summary_keys, "id", "group", *self.input_columns]

    def _summarise(self, by: list[str]) -> pd.DataFrame:
        norms, keys = self.tables["norms"], self._summary_keys
        labels = self.table.drop_duplicates("id").set_index("id")[[name for name in by if name not in norms]]
        return means(norms.join(labels, on="id"), merged_keys(by, keys, always=keys), ["norm"])

    def _rows_behind_finding(self) -> pd.DataFrame:
        return rows_of(self.tables["norms"], self._leading_row, self._summary_keys)

    def _describe_procedure(self) -> str:
        arguments = self.arguments
        side = f" of the {arguments['side']} text" if edit_words.has_sides(self.records()) else ""
        pooled = ", and averaged over those tokens" if arguments["pool"] else ""
        return (
            f"Nothing was edited. The activations of {and_list(arguments['sites'])} were read at "
            f"{edit_words.at_in_words(arguments['at'])}{side}{pooled}. The summary gives the vectors' Euclidean length."
        )

    def _state_finding(self, row: pd.Series) -> str:
        sites = self.arguments["sites"]
        tokens = edit_words.at_in_words(self.arguments["at"])
        read = f"as a mean over {tokens}" if self.arguments["pool"] else f"at {tokens}"
        side = f" in the {self.arguments['side']} text" if edit_words.has_sides(self.records()) else ""
        where = sites[0] if len(sites) == 1 else f"each of {counted(len(sites), 'site')}"
        coded = " The vectors of a site with a basis hold its features." if self.provenance.bases else ""
        return (
            f"Collected {counted(len(self.table), 'vector')} of {where}, {read}{side}."
            f"{coded} At {sites[0]} their mean length is {self._value_in_words(row, 'norm')}."
        )

    def _draw(self) -> go.Figure:
        figure = self._new_figure("The length of the collected vectors")
        summary, lead = self.default_summary, self._leading_row
        if "unit" in summary:
            theme.add_points(figure, summary, self.arguments["sites"], "norm", "", 0, lead=lead)
            return figure.update_yaxes(title="mean length")
        for index, (site, rows) in enumerate(summary.groupby("site", sort=False)):
            theme.add_line(figure, rows.sort_values("layer"), "layer", "norm", site, index, lead=lead)
        return figure.update_xaxes(title="layer").update_yaxes(title="mean length").update_layout(showlegend=True)
