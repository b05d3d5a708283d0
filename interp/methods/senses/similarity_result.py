"""Cosines between a word's vectors, beside people's judgements of its senses."""

from collections.abc import Hashable

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from interp.arguments import checked, require_type
from interp.errors import InputError, require_choice
from interp.methods.senses import word_folds
from interp.methods.senses.word_vectors import BANDS, WordVectors
from interp.plots import theme
from interp.results import description
from interp.results.base import Result, merged_keys, rows_of
from interp.results.columns import Columns
from interp.results.matching import require_matched
from interp.results.text import and_list, counted, doubt_of_words, interval, number, one_line
from interp.stats.judgements import agreement_by_item, correlations
from interp.stats.statistics import means, spearman, with_interval

SERIES = ["reading", "correction"]
CELL = [*SERIES, "readout", "layer"]
# Where each reading takes the word's vector from. The others take it from the last token of a cue.
PLACES = {
    "plain": "at the word",
    "echo": "at the word in a second copy of its sentence",
    "joint": "at the word in a second copy of both sentences",
    "recall": "at the word as it is repeated after its sentence",
    "generated": "at the word in the model's own copy of the sentences",
    "blend": "in eight ways, whose cosines were averaged",
}


class SimilarityResult(Result):
    """The figures of single pairs take `readout=`, `layer=`, `reading=` and `correction=`.

    By default they show the blend's own read-out if there is one, and otherwise `final`.
    """

    question = "Does the model represent a word alike where people find its senses alike?"

    @property
    def columns(self) -> Columns:
        overlap = ("overlap",) if self.meta.get("coded") else ()
        return Columns(keys=tuple(CELL), values=("cosine",), details=("word", "human", "same", *overlap))

    @checked()
    def held_out(self, seed: int | None = None) -> pd.DataFrame:
        """Agreement with people where the read-out and correction are chosen and fitted on other words.

        Words are dealt into five folds, the statistic is taken in each, and the five are averaged.
        """
        self.require_rows()
        pairs = self.table.drop_duplicates("id")
        vectors = WordVectors(
            self.tables, list(pairs["id"]), self.meta["layers"], self.meta["d_model"], self.meta.get("coded", ())
        )
        return word_folds.held_out(
            vectors, pairs, self.arguments["reading"], self.arguments["seed"] if seed is None else seed
        )

    @checked()
    def three_way(self, ratings: Result, **cell: object) -> pd.DataFrame:
        """Spearman between each two of people, a result of `rate`, and the cosines."""
        if ratings.provenance.probe != "rate" or ratings.table.empty:
            raise InputError("three_way needs a result of rate that has rows.")
        rows = self._one_cell(**cell).set_index("id")
        names = require_matched(self.tables["items"], ratings.tables["items"])
        rated = ratings.table.assign(id=ratings.table["id"].map(names)).dropna(subset="id").set_index("id")["rating"]
        values = {"people": rows["human"], "model rating": rated.reindex(rows.index), "cosine": rows["cosine"]}
        found = []
        for first, second in (("model rating", "people"), ("cosine", "people"), ("cosine", "model rating")):
            both = values[first].notna() & values[second].notna()
            ends = [np.nan] * 3
            if both.sum() > 2:
                ends = list(
                    with_interval(
                        spearman, values[first][both].to_numpy(), values[second][both].to_numpy(), rows["group"][both]
                    )
                )
            found.append((f"{first} with {second}", both.sum(), *ends))
        return pd.DataFrame(found, columns=["between", "n", "spearman", "spearman_low", "spearman_high"])

    @checked()
    def scatter(self, **cell: object) -> go.Figure:
        """People's ratings against the cosines, with the sentences on hover."""
        rows = self._one_cell(**cell)
        texts = {record["id"]: record for record in self.records()}
        hover = [
            "<br>".join(theme.literal(texts[name][key]) for key in ("word", "first", "second")) for name in rows["id"]
        ]
        column = "human" if rows["human"].notna().any() else "same"
        figure = self._new_figure(f"Cosines against people ({_cell_name(rows.iloc[0])})")
        figure.add_scatter(
            x=rows[column], y=rows["cosine"], hovertext=hover, mode="markers", marker_color=theme.colour(0, 0.6)
        )
        return figure.update_xaxes(title="people's rating" if column == "human" else "same sense").update_yaxes(
            title="cosine"
        )

    @checked()
    def class_figure(self, by: str = "class", **cell: object) -> go.Figure:
        """The cosines' distribution for each value of a column, in the order of their means."""
        rows = self._one_cell(**cell)
        require_choice("column", by, list(rows.columns))
        figure = self._new_figure(f"Cosines by {by} ({_cell_name(rows.iloc[0])})")
        for name, own in sorted(rows.groupby(by), key=lambda entry: entry[1]["cosine"].mean()):
            theme.add_box(figure, own["cosine"], own["id"], str(name), 0)
        return figure.update_xaxes(title=theme.literal(by)).update_yaxes(title="cosine")

    @checked()
    def sense_figure(self, word: str, **cell: object) -> go.Figure:
        """A word's senses against each other: by `first_sense` and `second_sense`, or else by sentence."""
        rows = self._one_cell(**cell)
        require_choice("word", word, list(rows["word"].unique()))
        rows = rows[rows["word"] == word]
        if "first_sense" not in rows:
            texts = pd.DataFrame(self.records()).set_index("id")
            rows = rows.assign(**{f"{side}_sense": rows["id"].map(texts[side]) for side in ("first", "second")})
        shown = {"cosine": "cosine"} | ({"human": "people's rating"} if rows["human"].notna().any() else {})
        figure = self._new_figure(
            f'The senses of "{word}" ({_cell_name(rows.iloc[0])})', list(shown.values()), across=True, shared_yaxes=True
        )
        for col, value in enumerate(shown, 1):
            grid = rows.pivot_table(value, "first_sense", "second_sense").rename(
                index=theme.literal, columns=theme.literal
            )
            theme.add_heatmap(figure, grid, "second sentence", "first sentence", "similarity", col=col)
        # Cosines and ratings have different ranges, so each panel has its own scale and prints its values.
        own_scale = {"coloraxis": None, "colorscale": theme.SEQUENTIAL, "showscale": False}
        return theme.write_values(figure, number).update_traces(**own_scale).update_yaxes(title=None, col=2)

    def _one_cell(self, **cell: object) -> pd.DataFrame:
        self.require_rows()
        rows = self.table
        for name, value in cell.items():
            require_choice("argument", name, CELL)
            require_type(name, value, int if name == "layer" else str)
            if not (rows[name] == value).any():
                raise InputError(
                    f"No cosine has {name}={value!r}. There are: {', '.join(map(str, rows[name].dropna().unique()))}."
                )
            rows = rows[rows[name] == value]
        preferred = next((name for name in (*BANDS, "final") if (rows["readout"] == name).any()), None)
        rows = rows[rows["readout"] == preferred] if preferred else rows
        return next(iter(rows.groupby(CELL, sort=False, dropna=False)))[1]

    def _summarise(self, by: list[str]) -> pd.DataFrame:
        keys = merged_keys(by, CELL, always=CELL)
        frames = []
        for _, rows in self.table.groupby(
            [key for key in keys if key not in ("readout", "layer")], sort=False, dropna=False
        ):
            pairs = rows.drop_duplicates("id")
            cells = means(rows, keys, ["cosine"]).drop(columns="n")
            frames.append(cells.join(correlations(rows["cosine"].to_numpy().reshape(len(pairs), -1).T, pairs)))
            if self.meta.get("coded"):
                overlaps = correlations(rows["overlap"].to_numpy().reshape(len(pairs), -1).T, pairs).drop(columns="n")
                frames[-1] = (
                    frames[-1]
                    .join(means(rows, keys, ["overlap"]).filter(like="overlap"))
                    .join(overlaps.add_prefix("overlap_"))
                )
        return pd.concat(frames, ignore_index=True)

    @property
    def _statistic(self) -> str:
        return next(name for name in ("spearman", "auc", "cosine") if name in self.default_summary)

    def _rows_for_display(self) -> pd.DataFrame:
        best = self.default_summary.sort_values(self._statistic, ascending=False).groupby(SERIES).head(1).index
        return self.default_summary[
            (self.default_summary["layer"].isna() & (self.default_summary["readout"] != "embed"))
            | self.default_summary.index.isin(best)
            | bool(self.meta.get("coded"))
        ]

    def _rows_behind_finding(self) -> pd.DataFrame:
        return self._one_cell()

    def _choose_leading_row(self) -> Hashable:
        """The usual read-out, and not the best, which would have been picked on these very pairs."""
        return rows_of(self.default_summary, self._one_cell().iloc[0], CELL).index[0]

    def _support_by_item(self, values: pd.Series) -> pd.Series:
        if self._statistic == "cosine":
            return values
        return agreement_by_item(values, self._one_cell(), self._statistic, self._leading_row[self._statistic])

    def _describe_procedure(self) -> str:
        arguments = self.arguments
        readings = and_list([f'"{name}"' for name in arguments["reading"]])
        several = {"mean": "averaged over them", "drop": "left out"}.get(
            arguments["multi_token"], f"read at the {arguments['multi_token']} of them"
        )
        corrected = f" The corrections were {and_list(arguments['correction'])}." if arguments["correction"] else ""
        return (
            "Nothing was edited. The word's vector in each sentence was taken at every layer under the reading "
            f"{readings}, and the two were compared by their cosine. A word of several tokens was "
            f"{several}.{corrected}"
        )

    def _describe_statistics(self) -> str:
        return description.CORRELATION_INTERVALS

    def _state_finding(self, row: pd.Series) -> str:
        vectors = "features" if self.meta.get("coded") else "vectors"
        read = f"A word's {vectors} in two sentences were compared {_cell_in_words(row)}."
        statistic = self._statistic
        if pd.isna(row[statistic]):
            return f"{read} Their cosines are too few, or all equal, to compare with people."
        claim = {
            "spearman": "have a Spearman correlation with people's ratings of",
            "auc": "have an AUC for same against different senses of",
            "cosine": "have a mean of",
        }[statistic]
        pairs = counted(row.get(f"{statistic}_n", row["n"]), "pair")
        doubt = "" if statistic == "cosine" else doubt_of_words(row, statistic, 0.5 if statistic == "auc" else 0)
        return f"{read} Their cosines {claim} {interval(row, statistic)}, over {pairs}.{doubt}"

    def _draw(self) -> go.Figure:
        title = {"spearman": "Spearman with people", "auc": "AUC for same against different", "cosine": "mean cosine"}[
            self._statistic
        ]
        figure = self._new_figure("Word similarity by layer")
        for index, ((reading, correction), rows) in enumerate(self.default_summary.groupby(SERIES, sort=False)):
            name = reading[:40] + ("" if correction == "none" else f", {correction}")
            if self.meta.get("coded"):
                theme.add_line(
                    figure.update_xaxes(title="layer"),
                    rows,
                    "layer",
                    self._statistic,
                    name,
                    index,
                    lead=self._leading_row,
                )
            else:
                theme.add_by_readout(figure, rows, self._statistic, name, index, self._leading_row)
        return figure.update_yaxes(title=title).update_layout(showlegend=True)


def _cell_in_words(row: pd.Series) -> str:
    """Such as "at the word, after the final norm"."""
    place = PLACES.get(row["reading"], f'at the last token of the cue "{one_line(row["reading"][:40])}"')
    if pd.notna(row["layer"]):
        depth = f"after layer {row['layer']}"
    else:
        depth = "after the final norm" if row["readout"] == "final" else f"over the {row['readout']} layers"
    corrected = "" if row["correction"] == "none" else f' and with the correction "{row["correction"]}"'
    return f"{place}, {depth}{corrected}"


def _cell_name(row: pd.Series) -> str:
    place = row["readout"] if pd.isna(row["layer"]) else f"layer {row['layer']}"
    return ", ".join([row["reading"][:40], place, *[row["correction"]] * (row["correction"] != "none")])
