"""A circuit's edges, and how faithful it is on held-out pairs."""

import json
from os import PathLike
from pathlib import Path

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from interp.analysis import intervals
from interp.analysis.statistics import group_means, means
from interp.arguments import checked
from interp.errors import InputError, require_count, warn
from interp.results import files, theme
from interp.results.base import By, Result, merged_keys
from interp.results.patch import NO_GAP, effect_unit, gap_is_clear
from interp.results.text import interval

FAITHFUL = 0.85


class CircuitResult(Result):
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
        heights = {node: _height(node, self.meta["layers"]) for node in sorted({*edges["sender"], *edges["node"]})}
        rows = {height: row for row, height in enumerate(sorted(set(heights.values())))}
        places: dict[str, tuple[float, int]] = {}
        for height, row in rows.items():
            level = [node for node in heights if heights[node] == height]
            # Staggered, so that edges between lone nodes do not lie on one line.
            places |= {node: (i - (len(level) - 1) / 2 + 0.9 * np.sin(2.4 * row), row) for i, node in enumerate(level)}
        figure = self._panels(f"The top {len(edges)} edges, by estimated effect", height=max(420, 140 + 42 * len(rows)))
        largest = edges["estimated_effect"].abs().max() or 1
        shown = set()
        for edge in edges[::-1].itertuples():
            name = "raises the metric" if edge.estimated_effect > 0 else "lowers the metric"
            line = {
                "width": 0.6 + 6 * abs(edge.estimated_effect) / largest,
                "color": theme.colour(edge.estimated_effect <= 0, 0.55),
            }
            x, y = (np.linspace(a, b, 3) for a, b in zip(places[edge.sender], places[edge.node], strict=True))
            text = f"{edge.sender} → {edge.receiver}: {edge.estimated_effect:.3g} (estimate)"
            figure.add_scatter(
                x=x,
                y=y,
                mode="lines",
                line=line,
                name=name,
                legendgroup=name,
                showlegend=name not in shown,
                hovertext=text,
                hoverinfo="text",
            )
            shown.add(name)
        for node, (across, row) in places.items():
            figure.add_annotation(
                x=across, y=row, text=node, showarrow=False, bgcolor="white", bordercolor=theme.GREY, font_size=11
            )
        ticks = [str(int(height)) if 0 <= height < self.meta["layers"] else "" for height in rows]
        return figure.update_xaxes(visible=False).update_yaxes(
            title="layer", tickvals=list(rows.values()), ticktext=ticks, zeroline=False
        )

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

    def _headline_rows(self) -> pd.DataFrame:
        return self.table[self.table["edges"] == self._smallest()["edges"]]

    def _finding(self) -> str:
        if self._value == "effect":
            return (
                f"The held-out gap between clean and corrupt, {interval(self._cells.iloc[-1], 'effect')}, may be zero, "
                "so no circuit can be said to recover it."
            )
        row = self._smallest()
        if row["share"] == 1:
            row = self._cells.astype(object).iloc[-2]
        found = f"A circuit of {row['edges']:,} edges, {row['share']:.1%} of all, recovers {interval(row, 'recovery')}"
        if pd.isna(row["random_recovery"]):
            return f"{found} of the held-out gap."
        return f"{found} of the held-out gap; random circuits of that size recover {interval(row, 'random_recovery')}."

    def _figure(self) -> go.Figure:
        figure = self._panels("Faithfulness on held-out pairs")
        summary = self._cells.query("edges > 0")
        theme.add_line(figure, summary, "edges", self._value, "circuit", 0)
        theme.add_line(figure, summary, "edges", f"random_{self._value}", "random circuits", 7)
        unit = "share of the gap" if self._value == "recovery" else effect_unit(self._arguments)
        return figure.update_xaxes(title="edges", type="log", dtick=1).update_yaxes(title=f"{self._value} ({unit})")


def _height(node: str, layers: int) -> float:
    kind, *place = node.split(".")
    if not place:
        return -1 if kind == "embed" else layers
    return int(place[0]) + {"head": 0.25, "attn": 0.25, "mlp": 0.5}.get(kind, 0)
