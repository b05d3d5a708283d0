"""How far unrelated tokens' vectors point the same way."""

from collections.abc import Hashable

import pandas as pd
import plotly.graph_objects as go

from interp.methods.senses.geometry import TOP_DIMENSIONS
from interp.plots import theme
from interp.results.base import Columns, Result, merged_keys
from interp.results.text import and_list, counted, direction_of, doubt, interval, percent
from interp.stats.statistics import means


class AnisotropyResult(Result):
    question = "Do the vectors of unrelated tokens point the same way?"
    columns = Columns(keys=("correction", "readout", "layer"), values=("cosine", "cosine_in_top"), details=("pair",))

    def _summarise(self, by: list[str]) -> pd.DataFrame:
        keys = merged_keys(by, self._summary_keys, always=self._summary_keys)
        summary = means(self.table, keys, self.columns.values)
        # A share of a mean that is all but zero says nothing.
        share = (summary["cosine_in_top"] / summary["cosine"]).where(summary["cosine"] > 0.02)
        return summary.drop(columns=summary.filter(like="cosine_in_top").columns).assign(top_share=share)

    def _choose_leading_row(self) -> Hashable:
        return self.default_summary.index[self.default_summary["readout"] == "final"][0]

    def _rows_for_display(self) -> pd.DataFrame:
        return self.default_summary[self.default_summary["layer"].isna()]

    def _describe_procedure(self) -> str:
        arguments = self.arguments
        source = "the texts"
        if arguments["generate"]:
            source = f"the {arguments['generate']} tokens that the model wrote after each text"
        corrections = and_list([name for name in arguments["correction"] if name != "none"])
        if not corrections:
            corrected = "with no correction"
        elif "none" in arguments["correction"]:
            corrected = f"also after the corrections {corrections}"
        else:
            corrected = f"after the corrections {corrections}"
        return (
            f"Nothing was edited. From {source}, {counted(arguments['pairs'], 'pair')} of tokens were drawn at random, "
            f"never a text's first. The cosine of each pair's vectors was taken at every layer, {corrected}."
        )

    def _state_finding(self, row: pd.Series) -> str:
        after = "" if row["correction"] == "none" else f' and the correction "{row["correction"]}"'
        pairs = counted(len(self._rows_behind_finding()), "pair")
        finding = (
            f"After the final norm{after}, the vectors of two random tokens have a mean cosine of "
            f"{interval(row, 'cosine')}, over {pairs}.{doubt(row, 'cosine')}"
        )
        if pd.isna(row["top_share"]) or direction_of(row, "cosine") <= 0:
            return finding
        # The other dimensions may lower the mean, and the share is then above 1.
        share = "all" if row["top_share"] >= 1 else percent(row["top_share"])
        return f"{finding} The {TOP_DIMENSIONS} dimensions that add most make up {share} of it."

    def _draw(self) -> go.Figure:
        figure = self._new_figure("Anisotropy by layer")
        for index, (correction, rows) in enumerate(self.default_summary.groupby("correction", sort=False)):
            name = "uncorrected" if correction == "none" else correction
            theme.add_by_readout(figure, rows, "cosine", name, index, self._leading_row)
        return figure.update_yaxes(title="mean cosine of random tokens")
