"""A model's own ratings of how alike two senses are."""

import pandas as pd
import plotly.graph_objects as go

from interp.methods.senses.ways_of_rating import WAYS_OF_RATING, WayOfRating
from interp.plots import theme
from interp.results import description
from interp.results.base import Columns, Result
from interp.results.compare import CompareResult
from interp.results.text import counted, doubt_of_words, interval
from interp.stats.statistics import agreement_by_item, correlations, means

# Each statistic in words, and its value by chance.
AGAINST_PEOPLE = {
    "spearman": ("Spearman correlation with people's", 0.0),
    "auc": ("AUC for same against different senses", 0.5),
}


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
    def _way(self) -> WayOfRating:
        return WAYS_OF_RATING[self.arguments["method"]]

    @property
    def columns(self) -> Columns:
        evidence = ("reply", "prompt") if self._way.beams else ("mass_on_scale",)
        return Columns(values=("rating",), details=("word", "human", "same", "status", *evidence))

    @property
    def measured_by(self) -> str:
        return f"ratings from 1 to {self._way.highest}"

    def _summarise(self, by: list[str]) -> pd.DataFrame:
        rows = []
        for labels, pairs in self.table.groupby(by, sort=False, dropna=False) if by else [((), self.table)]:
            counts = pairs["status"].value_counts()
            row = dict(zip(by, labels, strict=True)) | {"pairs": len(pairs), "usable": counts.get("ok", 0)}
            row |= {"no_copy": counts.get("no copy", 0), "no_number": counts.get("no number", 0)}
            row |= means(pairs, [], ["rating"]).drop(columns="n").iloc[0].to_dict()
            rows.append(row | correlations(pairs["rating"].to_numpy()[None], pairs).iloc[0].to_dict())
        return pd.DataFrame(rows)

    @property
    def _statistic(self) -> str | None:
        """How the ratings are compared with people's judgements, if they can be."""
        return next((name for name in AGAINST_PEOPLE if pd.notna(self._leading_row.get(name))), None)

    def _support_by_item(self, values: pd.Series) -> pd.Series:
        name = self._statistic
        return agreement_by_item(values, self.table, name, self._leading_row[name]) if name else values

    def _describe_inputs(self) -> list[str]:
        return description.inputs_in_words(self.provenance, self.records(), as_requests=True)

    def _describe_procedure(self) -> str:
        asked = "The model was asked how alike the word's senses are in the two sentences."
        if not self._way.beams:
            return f"{asked} Its rating is the mean of the numbers 1 to 7 under its probabilities for them."
        return (
            f"{asked} Its reply was {self._way.in_words}, for up to {self.arguments['max_tokens']} tokens. A reply "
            "counted only if it copied both sentences and gave a number from 1 to 100."
        )

    def _describe_statistics(self) -> str:
        return f"{super()._describe_statistics()} {description.CORRELATION_INTERVALS}"

    def _state_finding(self, row: pd.Series) -> str:
        finding = (
            f"The model rated how alike a word's two senses are, from 1 to {self._way.highest}. "
            f"{row['usable']:.0f} of {row['pairs']:.0f} ratings are usable."
        )
        name = self._statistic
        if name is None:
            return finding if pd.isna(row["rating"]) else f"{finding} Their mean is {interval(row, 'rating')}."
        words, chance = AGAINST_PEOPLE[name]
        pairs = counted(row.get(f"{name}_n", row["n"]), "pair")
        return f"{finding} Their {words} is {interval(row, name)}, over {pairs}.{doubt_of_words(row, name, chance)}"

    def _draw(self) -> go.Figure:
        ratings = self.table["rating"].dropna()
        figure = self._new_figure(f"The model's ratings: {len(ratings)} usable of {len(self.table)}")
        if ratings.empty:
            figure.add_annotation(
                text="No reply had a usable rating.", showarrow=False, xref="x domain", yref="y domain", x=0.5, y=0.5
            )
        top = self._way.highest
        width = 1 if self._way.beams else 0.1
        bins = {"start": 1 - width / 2, "end": top + width / 2, "size": width}
        figure.add_histogram(x=ratings, xbins=bins, marker_color=theme.colour(0))
        figure.update_xaxes(title=f"rating (1 to {top})", range=[1 - 2 * width, top + 2 * width])
        return figure.update_yaxes(title="pairs")
