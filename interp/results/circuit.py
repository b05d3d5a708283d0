"""A circuit's edges, and how faithful it is on held-out pairs."""

import json
from collections.abc import Hashable
from os import PathLike
from pathlib import Path

import pandas as pd
import plotly.graph_objects as go

from interp.analysis import intervals
from interp.analysis.statistics import group_means, means
from interp.arguments import checked
from interp.errors import InputError, require_count, warn
from interp.results import files, theme
from interp.results.base import By, Result, merged_keys
from interp.results.effects import NO_GAP, effect_sign, effect_unit, gap_is_clear, metric_in_words
from interp.results.graph import draw_graph
from interp.results.text import counted, doubt, interval

FAITHFUL = 0.85
MOST_DRAWN = 200


class CircuitResult(Result):
    _question = "How few edges does the model need for the task?"
    _measure = "effect"
    _averaged = ("effect",)

    @checked()
    def edges(self, count: int | None = None) -> pd.DataFrame:
        """The top `count` edges by the size of their estimated effect on the training pairs."""
        if count is not None:
            require_count("count", count, least=0)
        edges = self._extra("edges", "")
        if not edges["estimated_effect"].any():
            raise InputError(
                "No edge has any effect on the training pairs, so there is no ranking. Do their texts differ?"
            )
        return edges[:count]

    @checked()
    def to_json(self, path: str | PathLike[str], count: int | None = None) -> Path:
        """Write a circuit's nodes and edges: by default, the smallest tested one that recovers 85%."""
        self._require_rows()
        if count is None and self._value == "effect":
            raise InputError(f"{self.finding()} To write the top edges anyway, give their count.")
        edges = self.edges(self._smallest()["edges"] if count is None else count)
        nodes = sorted({*edges["sender"], *edges["receiver"].map(self._node)})
        described = {"model": self.meta["model"], "nodes": nodes, "edges": edges.to_dict("records")}
        return files.write_file(Path(path), json.dumps(described, indent=1).encode())

    @checked()
    def graph(self, count: int = 60) -> go.Figure:
        """The top `count` edges, by layer. Width shows an edge's estimated effect, and colour its sign."""
        edges = self.edges(count).assign(node=lambda table: table["receiver"].map(self._node))
        figure = self._panels(f"The top {len(edges)} edges, by estimated effect")
        return draw_graph(figure, edges, self.meta["layers"])

    def _node(self, receiver: str) -> str:
        """The head that a query, key or value belongs to. One that heads share is a node of its own."""
        kind, _, place = receiver.partition(".")
        return f"head.{place}" if kind == "q" or (kind in ("k", "v") and not self.meta["shared_keys"]) else receiver

    @checked()
    def summary(self, by: By = None) -> pd.DataFrame:
        summary = super().summary(by)
        if summary["recovery"].isna().all():
            warn(NO_GAP)
        return summary

    def _summary(self, by: list[str]) -> pd.DataFrame:
        keys = merged_keys(by, ["edges"], always=["edges"])
        table = self.table.assign(gap=self.table["metric_clean"] - self.table["metric_empty"])
        table["random_effect"] = table["metric_random"] - table["metric_empty"]
        values = ["effect", "random_effect", "gap"]
        effects = means(table, keys, values)
        cells = group_means(table, keys, values).groupby(keys, sort=False, dropna=False)
        summary = effects[keys].assign(share=effects["edges"] / self._arguments["edges"][-1], n=effects["n"])
        clear = gap_is_clear(effects)
        for name, value in (("recovery", "effect"), ("random_recovery", "random_effect")):
            summary[name] = (effects[value] / effects["gap"]).where(clear)
            summary[[f"{name}_low", f"{name}_high"]] = [
                intervals.of_ratio(groups[value].to_numpy(), groups["gap"].to_numpy()) if usable else intervals.NONE
                for (_, groups), usable in zip(cells, clear, strict=True)
            ]
        shown = [f"{value}{end}" for value in values[:2] for end in ("", "_low", "_high")]
        return summary.join(effects[shown])

    @property
    def _value(self) -> str:
        return "recovery" if self._cells["recovery"].notna().any() else "effect"

    def _smallest(self) -> pd.Series:
        summary = self._cells
        return pd.concat([summary[summary["recovery"] >= FAITHFUL], summary[-1:]]).astype(object).iloc[0]

    @property
    def _keys(self) -> list[str]:
        return ["edges"]

    def _leading(self) -> Hashable:
        """The smallest circuit that is faithful, or else the largest that is not the whole model."""
        if self._value == "effect":
            return self._cells.index[-1]
        smallest = self._smallest()
        return self._cells.index[-2] if smallest["share"] == 1 else smallest.name

    def _headline(self) -> tuple[str, pd.Series]:
        return self._value, self._lead

    def _shown_rows(self) -> pd.DataFrame:
        return self._cells.dropna(axis=1, how="all")

    def _more(self) -> dict[str, go.Figure | pd.DataFrame]:
        if self._value == "effect" or "edges" not in self._tables or not (count := self._lead["edges"]):
            return {}
        return {"The circuit": self.graph(min(count, MOST_DRAWN)), "Its edges, the largest first": self.edges(count)}

    def _finding(self, row: pd.Series) -> str:
        if self._value == "effect":
            return (
                f"The held-out gap between clean and corrupt is {self._stated(row, 'effect')}. It may be zero, "
                "so no circuit can be said to recover it."
            )
        metric = metric_in_words(self._arguments["metric"], self._records())
        wrong_way = self._cells["effect"].iloc[-1] * effect_sign(self._arguments) < 0
        finding = (
            f"A circuit of {counted(row['edges'], 'edge')}, {row['share']:.1%} of all, recovers a share of the "
            "held-out gap "
            f"of {self._stated(row, 'recovery')}.{doubt(row, 'recovery')} The gap is in {metric}"
            f"{', and is in favour of the corrupt side' * int(wrong_way)}."
        )
        if pd.notna(row["random_recovery"]):
            finding += f" Random circuits of that size recover {interval(row, 'random_recovery')}."
        if row["edges"] and "edges" in self._tables:
            largest = self._tables["edges"][: min(row["edges"], 3)]
            finding += f" Its largest edges are {', '.join(largest['sender'] + ' → ' + largest['receiver'])}."
        return finding

    def _figure(self) -> go.Figure:
        figure = self._panels("Faithfulness on held-out pairs")
        summary = self._cells.query("edges > 0")
        theme.add_line(figure, summary, "edges", self._value, "circuit", 0, lead=self._lead)
        theme.add_line(figure, summary, "edges", f"random_{self._value}", "random circuits", 7)
        unit = "share of the gap" if self._value == "recovery" else effect_unit(self._arguments)
        return figure.update_xaxes(title="edges", type="log", dtick=1).update_yaxes(title=f"{self._value} ({unit})")
