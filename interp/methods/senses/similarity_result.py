"""Cosines between a word's vectors, beside people's judgements of its senses."""

from collections.abc import Hashable

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from interp.arguments import checked, require_type
from interp.errors import InputError, require_choice
from interp.methods.senses.word_readings import BLEND, reading_named
from interp.methods.senses.word_vectors import WordVectors, cross_validate
from interp.plots import theme
from interp.results import description
from interp.results.base import Columns, Result, merged_keys, rows_of
from interp.results.compare import require_matched
from interp.results.text import and_list, counted, doubt_of_words, interval, number
from interp.stats.statistics import agreement_by_item, correlations, means, spearman, with_interval

KEYS = ["reading", "correction", "readout", "layer"]
# Each statistic as the finding states it, and as an axis names it. The first that the summary has is used.
STATISTICS = {
    "spearman": ("a Spearman correlation with people's ratings", "Spearman with people"),
    "auc": ("an AUC for same against different senses", "AUC for same against different"),
    "cosine": ("a mean", "mean cosine"),
}


class SimilarityResult(Result):
    """The figures of single pairs take `readout=`, `layer=`, `reading=` and `correction=`.

    By default they show the blend's own read-out if there is one, and otherwise `final`.
    """

    question = "Does the model represent a word alike where people find its senses alike?"

    @property
    def columns(self) -> Columns:
        overlap = ("overlap",) if self._coded_layers else ()
        return Columns(keys=tuple(KEYS), values=("cosine",), details=("word", "human", "same", *overlap))

    @property
    def _coded_layers(self) -> list[int]:
        """The layers whose features were compared, if there was a basis."""
        return self.meta.get("coded", [])

    @checked()
    def held_out(self, seed: int | None = None) -> pd.DataFrame:
        """Measure agreement with people where the read-out and correction are chosen and fitted on other words.

        Words are split into five folds, the statistic is taken in each, and the five are averaged.
        """
        self.require_rows()
        pairs = self.table.drop_duplicates("id")
        shape = self.meta["layers"], self.meta["d_model"], self._coded_layers
        vectors = WordVectors(self.tables, list(pairs["id"]), *shape)
        seed = self.arguments["seed"] if seed is None else seed
        return cross_validate(vectors, pairs, self.arguments["reading"], seed)

    @checked()
    def three_way(self, ratings: Result, **cell: object) -> pd.DataFrame:
        """Give the Spearman correlation between each two of people, a result of `rate`, and the cosines."""
        if ratings.provenance.probe != "rate" or ratings.table.empty:
            raise InputError("three_way needs a result of rate that has rows.")
        rows = self._one_cell(**cell).set_index("id")
        names = require_matched(self.tables["items"], ratings.tables["items"])
        rated = ratings.table.assign(id=ratings.table["id"].map(names)).dropna(subset="id").set_index("id")["rating"]
        values = pd.DataFrame({"people": rows["human"], "cosine": rows["cosine"], "group": rows["group"]})
        values["model rating"] = rated
        table = []
        for first, second in (("model rating", "people"), ("cosine", "people"), ("cosine", "model rating")):
            both = values.dropna(subset=[first, second])
            correlation = np.full(3, np.nan)
            if len(both) > 2:
                correlation = with_interval(spearman, both[first].to_numpy(), both[second].to_numpy(), both["group"])
            table.append((f"{first} with {second}", len(both), *correlation))
        return pd.DataFrame(table, columns=["between", "n", "spearman", "spearman_low", "spearman_high"])

    @checked()
    def scatter(self, **cell: object) -> go.Figure:
        """Draw people's ratings against the cosines, with the sentences on hover."""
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
        figure.update_xaxes(title="people's rating" if column == "human" else "same sense")
        return figure.update_yaxes(title="cosine")

    @checked()
    def class_figure(self, by: str = "class", **cell: object) -> go.Figure:
        """Draw the cosines' distribution for each value of a column, in the order of their means."""
        rows = self._one_cell(**cell)
        require_choice("column", by, list(rows.columns))
        figure = self._new_figure(f"Cosines by {by} ({_cell_name(rows.iloc[0])})")
        for name, pairs in sorted(rows.groupby(by), key=lambda entry: entry[1]["cosine"].mean()):
            theme.add_box(figure, pairs["cosine"], pairs["id"], str(name), 0)
        return figure.update_xaxes(title=theme.literal(by)).update_yaxes(title="cosine")

    @checked()
    def sense_figure(self, word: str, **cell: object) -> go.Figure:
        """Draw a word's senses against each other: by `first_sense` and `second_sense`, or else by sentence."""
        rows = self._one_cell(**cell)
        require_choice("word", word, list(rows["word"].unique()))
        rows = rows[rows["word"] == word]
        if "first_sense" not in rows:
            texts = pd.DataFrame(self.records()).set_index("id")
            rows = rows.assign(**{f"{side}_sense": rows["id"].map(texts[side]) for side in ("first", "second")})
        panels = {"cosine": "cosine"}
        if rows["human"].notna().any():
            panels["human"] = "people's rating"
        title = f'The senses of "{word}" ({_cell_name(rows.iloc[0])})'
        figure = self._new_figure(title, list(panels.values()), across=True, shared_yaxes=True)
        for col, value in enumerate(panels, 1):
            grid = rows.pivot_table(value, "first_sense", "second_sense")
            grid = grid.rename(index=theme.literal, columns=theme.literal)
            theme.add_heatmap(figure, grid, "second sentence", "first sentence", "similarity", col=col)
        # Cosines and ratings have different ranges, so each panel has its own scale and prints its values.
        separate_scale = {"coloraxis": None, "colorscale": theme.SEQUENTIAL, "showscale": False}
        return theme.write_values(figure, number).update_traces(**separate_scale).update_yaxes(title=None, col=2)

    def _one_cell(self, **cell: object) -> pd.DataFrame:
        """Give each pair's row under one reading, correction and read-out: those in `cell`, or else the usual."""
        self.require_rows()
        rows = self.table
        for name, value in cell.items():
            require_choice("argument", name, KEYS)
            require_type(name, value, int if name == "layer" else str)
            if not (rows[name] == value).any():
                raise InputError(
                    f"No cosine has {name}={value!r}. There are: {', '.join(map(str, rows[name].dropna().unique()))}."
                )
            rows = rows[rows[name] == value]
        for usual in ("upper", "final"):
            if (rows["readout"] == usual).any():
                rows = rows[rows["readout"] == usual]
        return rows_of(rows, rows.iloc[0], KEYS)

    def _summarise(self, by: list[str]) -> pd.DataFrame:
        keys = merged_keys(by, KEYS, always=KEYS)
        series = [key for key in keys if key not in ("readout", "layer")]
        frames = []
        for _, rows in self.table.groupby(series, sort=False, dropna=False):
            pairs = rows.drop_duplicates("id")
            # A pair's rows follow one another, with one for each read-out.
            cosines = rows["cosine"].to_numpy().reshape(len(pairs), -1).T
            frame = means(rows, keys, ["cosine"]).drop(columns="n").join(correlations(cosines, pairs))
            if self._coded_layers:
                overlaps = rows["overlap"].to_numpy().reshape(len(pairs), -1).T
                frame = frame.join(means(rows, keys, ["overlap"]).filter(like="overlap"))
                frame = frame.join(correlations(overlaps, pairs).drop(columns="n").add_prefix("overlap_"))
            frames.append(frame)
        return pd.concat(frames, ignore_index=True)

    @property
    def _statistic(self) -> str:
        return next(name for name in STATISTICS if name in self.default_summary)

    def _rows_for_display(self) -> pd.DataFrame:
        """Of the single layers, show only the best of each reading and correction."""
        summary = self.default_summary
        if self._coded_layers:
            return summary
        best = summary.sort_values(self._statistic, ascending=False).groupby(["reading", "correction"]).head(1)
        return summary[(summary["layer"].isna() & (summary["readout"] != "embed")) | summary.index.isin(best.index)]

    def _rows_behind_finding(self) -> pd.DataFrame:
        return self._one_cell()

    def _choose_leading_row(self) -> Hashable:
        """Choose the usual read-out, and not the best, which would have been picked on these very pairs."""
        return rows_of(self.default_summary, self._one_cell().iloc[0], KEYS).index[0]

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
        vectors = "features" if self._coded_layers else "vectors"
        read = f"A word's {vectors} in two sentences were compared {_cell_in_words(row)}."
        statistic = self._statistic
        if pd.isna(row[statistic]):
            return f"{read} Their cosines are too few, or all equal, to compare with people."
        claim, _ = STATISTICS[statistic]
        pairs = counted(row.get(f"{statistic}_n", row["n"]), "pair")
        doubt = "" if statistic == "cosine" else doubt_of_words(row, statistic, 0.5 if statistic == "auc" else 0)
        return f"{read} Their cosines have {claim} of {interval(row, statistic)}, over {pairs}.{doubt}"

    def _draw(self) -> go.Figure:
        statistic, lead = self._statistic, self._leading_row
        figure = self._new_figure("Word similarity by layer")
        series = self.default_summary.groupby(["reading", "correction"], sort=False)
        for index, ((reading, correction), rows) in enumerate(series):
            name = reading[:40] if correction == "none" else f"{reading[:40]}, {correction}"
            if self._coded_layers:
                theme.add_line(figure.update_xaxes(title="layer"), rows, "layer", statistic, name, index, lead=lead)
            else:
                theme.add_by_readout(figure, rows, statistic, name, index, lead)
        _, title = STATISTICS[statistic]
        return figure.update_yaxes(title=title).update_layout(showlegend=True)


def _cell_in_words(row: pd.Series) -> str:
    """Such as "at the word, after the final norm"."""
    if row["reading"] == BLEND:
        place = "in eight ways, whose cosines were averaged"
    else:
        place = reading_named(row["reading"]).in_words
    if pd.notna(row["layer"]):
        depth = f"after layer {row['layer']}"
    else:
        depth = "after the final norm" if row["readout"] == "final" else f"over the {row['readout']} layers"
    corrected = "" if row["correction"] == "none" else f' and with the correction "{row["correction"]}"'
    return f"{place}, {depth}{corrected}"


def _cell_name(row: pd.Series) -> str:
    """Such as "echo, layer 7, centre"."""
    depth = row["readout"] if pd.isna(row["layer"]) else f"layer {row['layer']}"
    name = f"{row['reading'][:40]}, {depth}"
    return name if row["correction"] == "none" else f"{name}, {row['correction']}"
