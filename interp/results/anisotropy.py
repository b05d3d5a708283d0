"""How far unrelated tokens' vectors point the same way."""

import pandas as pd
import plotly.graph_objects as go

from interp.analysis.geometry import TOP_DIMENSIONS
from interp.analysis.statistics import means
from interp.results import theme
from interp.results.base import Result, merged_keys
from interp.results.text import interval

CELL = ["correction", "readout", "layer"]


class AnisotropyResult(Result):
    _measure = "cosine"
    _averaged = ("cosine", "cosine_in_top")

    def _summary(self, by: list[str]) -> pd.DataFrame:
        summary = means(self.table, merged_keys(by, CELL, always=CELL), ["cosine", "cosine_in_top"])
        # A share of a mean that is all but zero says nothing.
        share = (summary["cosine_in_top"] / summary["cosine"]).where(summary["cosine"] > 0.02)
        return summary.drop(columns=summary.filter(like="cosine_in_top").columns).assign(top_share=share)

    def _overview(self) -> pd.DataFrame:
        summary = self.summary()
        return summary[summary["layer"].isna()]

    def _headline_rows(self) -> pd.DataFrame:
        table = self.table
        return table[(table["readout"] == "final") & (table["correction"] == table["correction"].iloc[0])]

    def _finding(self) -> str:
        row = self.summary().query("readout == 'final'").iloc[0]
        after = "" if row["correction"] == "none" else f", corrected by {row['correction']},"
        share = f" {TOP_DIMENSIONS} dimensions make {row['top_share']:.0%} of it." if pd.notna(row["top_share"]) else ""
        return f"After the final norm{after} random tokens have a mean cosine of {interval(row, 'cosine')}.{share}"

    def _figure(self) -> go.Figure:
        figure = self._panels("Anisotropy by layer")
        for index, (correction, rows) in enumerate(self.summary().groupby("correction", sort=False)):
            theme.add_by_readout(figure, rows, "cosine", "uncorrected" if correction == "none" else correction, index)
        return figure.update_yaxes(title="mean cosine of random tokens")
