"""A model's own ratings of how alike two senses are."""

import pandas as pd
import plotly.graph_objects as go

from interp.plots import theme
from interp.results import description
from interp.results.base import Result
from interp.results.columns import Columns
from interp.results.compare import CompareResult
from interp.results.text import counted, doubt_of_words, interval
from interp.stats.judgements import agreement_by_item, correlations
from interp.stats.statistics import means


class RateComparison(CompareResult):
    probes = ("rate",)
    compared = Columns(values=("rating",))
    _unit = "points"

    def _subject(self, row: pd.Series) -> str:
        return "the model's rating"


class RateResult(Result):
    question = "How alike does the model say that two senses are?"
    comparison = RateComparison

    @property
    def columns(self) -> Columns:
        of_method = ("mass_on_scale",) if self.arguments["method"] == "expectation" else ("reply", "prompt")
        return Columns(values=("rating",), details=("word", "human", "same", "status", *of_method))

    @property
    def measured_by(self) -> str:
        return f"ratings from 1 to {self._top}"

    def _summarise(self, by: list[str]) -> pd.DataFrame:
        rows = []
        for key, own in self.table.groupby(by, sort=False, dropna=False) if by else [((), self.table)]:
            counts = own["status"].value_counts()
            row = dict(zip(by, key, strict=True)) | {"pairs": len(own), "usable": counts.get("ok", 0)}
            row |= {"no_copy": counts.get("no copy", 0), "no_number": counts.get("no number", 0)}
            row |= means(own, [], ["rating"]).drop(columns="n").iloc[0].to_dict()
            rows.append(row | correlations(own["rating"].to_numpy()[None], own).iloc[0].to_dict())
        return pd.DataFrame(rows)

    def _support_by_item(self, values: pd.Series) -> pd.Series:
        found = [name for name in ("spearman", "auc") if pd.notna(self._leading_row.get(name))]
        return agreement_by_item(values, self.table, found[0], self._leading_row[found[0]]) if found else values

    def _describe_inputs(self) -> list[str]:
        return description.inputs_in_words(self.provenance, self.records(), as_requests=True)

    def _describe_procedure(self) -> str:
        method = self.arguments["method"]
        asked = "The model was asked how alike the word's senses are in the two sentences."
        if method == "expectation":
            return f"{asked} Its rating is the mean of the numbers 1 to 7 under its probabilities for them."
        how = "sampled with two beams" if method == "beams" else "sampled"
        return (
            f"{asked} Its reply was {how}, for up to {self.arguments['max_tokens']} tokens. A reply counted only if "
            "it copied both sentences and gave a number from 1 to 100."
        )

    def _describe_statistics(self) -> str:
        return f"{super()._describe_statistics()} {description.CORRELATION_INTERVALS}"

    @property
    def _top(self) -> int:
        """The highest rating."""
        return 7 if self.arguments["method"] == "expectation" else 100

    def _state_finding(self, row: pd.Series) -> str:
        finding = (
            f"The model rated how alike a word's two senses are, from 1 to {self._top}. "
            f"{row['usable']:.0f} of {row['pairs']:.0f} ratings are usable."
        )
        if pd.notna(row.get("spearman")):
            name, words, chance = "spearman", "Spearman correlation with people's", 0.0
        elif pd.notna(row.get("auc")):
            name, words, chance = "auc", "AUC for same against different senses", 0.5
        elif pd.notna(row["rating"]):
            return f"{finding} Their mean is {interval(row, 'rating')}."
        else:
            return finding
        pairs = counted(row.get(f"{name}_n", row["n"]), "pair")
        return f"{finding} Their {words} is {interval(row, name)}, over {pairs}.{doubt_of_words(row, name, chance)}"

    def _draw(self) -> go.Figure:
        ratings = self.table["rating"].dropna()
        figure = self._new_figure(f"The model's ratings: {len(ratings)} usable of {len(self.table)}")
        if ratings.empty:
            figure.add_annotation(
                text="No reply had a usable rating.", showarrow=False, xref="x domain", yref="y domain", x=0.5, y=0.5
            )
        top, width = self._top, 0.1 if self._top == 7 else 1
        figure.add_histogram(
            x=ratings,
            xbins={"start": 1 - width / 2, "end": top + width / 2, "size": width},
            marker_color=theme.colour(0),
        )
        return figure.update_xaxes(title=f"rating (1 to {top})", range=[1 - 2 * width, top + 2 * width]).update_yaxes(
            title="pairs"
        )
