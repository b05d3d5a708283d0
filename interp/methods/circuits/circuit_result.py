"""A circuit's members, and how faithful it is on held-out pairs."""

import json
from collections.abc import Hashable
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd
import plotly.graph_objects as go

from interp.arguments import checked
from interp.errors import InputError, require_count
from interp.methods.circuits.drawing import draw_graph
from interp.methods.circuits.searches import helpful_first, search_in
from interp.methods.circuits.with_circuit import WithCircuit, member_names
from interp.methods.patching.patch_result import gap_is_clear
from interp.plots import theme
from interp.results.base import merged_keys
from interp.results.columns import Columns
from interp.results.edit_words import PER_TOKEN, effect_sign, effect_unit, unit_in_words
from interp.results.text import and_list, counted, interval, number, picked_doubt
from interp.stats import intervals
from interp.stats.picking import Pick, largest_mean
from interp.stats.statistics import group_means, means
from interp.stimuli import mib
from interp.stimuli.atomic import write_file
from interp.stimuli.circuits import Circuit

# A circuit counts as faithful if it recovers this share of the gap.
FAITHFUL = 0.85
USUALLY_DRAWN, MOST_DRAWN = 60, 200
GRAPH_TITLE = "The circuit"


class CircuitResult(WithCircuit):
    """`table` has a row for each held-out pair and size, from the empty circuit up to the whole model."""

    question = "How little of the model does the task need?"
    _share_column = "recovery"

    @property
    def columns(self) -> Columns:
        metrics = tuple(f"metric_{run}" for run in ("clean", "corrupt", "empty", "circuit", "random"))
        return Columns(keys=(self._size,), values=("effect", "kl", "random_kl"), details=("edges", *metrics))

    @property
    def _size(self) -> str:
        """Either "edges" or "nodes", which names the column of a circuit's size and the table of ranked members."""
        return f"{self._level}s"

    @property
    def _has_gap(self) -> bool:
        """Whether the mean gap is clearly not zero. Only then can a circuit recover a share of it."""
        return self.default_summary["recovery"].notna().any()

    @property
    def _has_several_sizes(self) -> bool:
        """Whether more than one size was tested, besides the empty circuit and the whole model."""
        return len(self.arguments[self._size]) > 3

    @property
    def _shown_value(self) -> str:
        return "recovery" if self._has_gap else "effect"

    def _ranked(self, name: str, count: int | None) -> pd.DataFrame:
        if count is not None:
            require_count("count", count, least=0)
        ranked = self._extra_table(name, 'Find the circuit with level="node".')
        if not ranked["estimated_effect"].any():
            raise InputError(
                "No edge has any effect on the training pairs, so there is no ranking. Do their texts differ?"
            )
        chosen = ranked[:count]
        chosen.attrs["places"] = self._places
        return chosen

    @checked()
    def edges(self, count: int | None = None) -> pd.DataFrame:
        """List the top `count` edges, each with its estimated effect on the training pairs.

        They are ranked by the size of that, unless they were learned.
        """
        return self._ranked("edges", count)

    @checked()
    def nodes(self, count: int | None = None) -> pd.DataFrame:
        """List the heads and MLPs, as `sender`, of a circuit that was found with `level="node"`."""
        return self._ranked("nodes", count)

    def _circuit(self, size: int | None) -> Circuit:
        self.require_rows()
        # Without a gap, the finding is about no circuit. So take the largest that is not the whole model.
        row = self._leading_row if self._has_gap else self.default_summary.iloc[-2]
        scored = self._ranked(self._size, None)
        ranking, by_sign = scored.drop(columns="estimated_effect"), helpful_first(scored, self.arguments)
        return Circuit(ranking[: int(row[self._size])], ranking, by_sign, self._places, self._shape).top(size)

    @checked()
    def to_json(self, path: str | PathLike[str], count: int | None = None) -> Path:
        """Write a circuit's nodes and edges: by default, the smallest tested one that recovers 85%."""
        self.require_rows()
        if count is None and not self._has_gap:
            raise InputError(f"{self.finding()} To write the top {self._size} anyway, give their count.")
        members = self._ranked(self._size, self._smallest_faithful()[self._size] if count is None else count)
        document = {"model": self.provenance.model, "level": self._level, "places": self._places, "shape": self._shape}
        if self._level == "edge":
            document["nodes"] = sorted({*members["sender"], *members["receiver"].map(self._node_of)})
        return _write_json(path, document | {self._size: members.to_dict("records")})

    @checked()
    def to_mib(self, path: str | PathLike[str], size: int | None = None) -> Path:
        """Write every edge with its score in MIB's format, with those of the finding's circuit marked as in it.

        A score is positive if the member helps. A learned member's is its rank, from 1 for the best down to near 0.
        """
        if self._places:
            raise InputError("MIB's format has no places. Use to_json.")
        count, members = len(self._circuit(size).members), self._ranked(self._size, None)
        scores = search_in(self.arguments).signed_scores(members, effect_sign(self.arguments))
        members = members.assign(score=scores, kept=members.index < count)
        if self._level == "edge":
            return _write_json(path, mib.as_document(members, None, self._shape))
        return _write_json(path, mib.as_document(self.edges().assign(score=0.0, kept=False), members, self._shape))

    def _edges_to_draw(self, count: int) -> pd.DataFrame:
        """Give the top edges with the `node` that each goes into. In a circuit of nodes, they lie between its nodes."""
        edges = self.edges().assign(node=lambda table: table["receiver"].map(self._node_of))
        if self._level == "node":
            nodes = self._circuit(None).members
            from_member = member_names(edges.drop(columns="receiver")).isin(member_names(nodes))
            into_member = edges["node"].isin(["logits", *nodes["sender"]]) | edges["node"].str.match(r"[kv]\.")
            edges = edges[(from_member | (edges["sender"] == "embed")) & into_member]
        return edges[:count]

    @checked()
    def graph(self, count: int = USUALLY_DRAWN) -> go.Figure:
        """Draw the top `count` edges by layer and place. Width shows the estimated effect, and colour its sign."""
        require_count("count", count, least=0)
        edges = self._edges_to_draw(count)
        if self._level == "edge":
            title = f"edges, {search_in(self.arguments).order_in_words}"
        else:
            title = f"edges among {counted(len(self._circuit(None).members), 'node')}, by estimated effect"
        figure = self._new_figure(f"The top {len(edges)} {title}")
        return draw_graph(figure, edges, self.meta["layers"], list(map(str, self._places)))

    def node_details(self, node: str) -> tuple[str, pd.DataFrame, go.Figure | None]:
        """Give the effect in words, the drawn edges and the attention of a node in the report's graph."""
        drawn, sent = self._edges_to_draw(self._count_drawn), self.edges().query("sender == @node")
        edges = drawn[(drawn["sender"] == node) | (drawn["node"] == node)].drop(columns="node")
        effect = f"{node} sends nothing."
        if len(sent):
            effect = (
                f"The estimated effect of {node} on the training pairs, through all its edges, is "
                f"{number(sent['estimated_effect'].sum())} {unit_in_words(self.arguments, self.records())}."
            )
        rows = self.tables.get("attention", pd.DataFrame({"layer": [], "unit": []}))
        rows = rows["head." + rows["layer"].astype(str) + "." + rows["unit"].astype(str) == node]
        if rows.empty:
            return effect, edges, None
        tokens = rows.drop_duplicates("key")
        labels = dict(zip(tokens["key"], theme.token_labels(tokens["key_token"], tokens["key"]), strict=True))
        figure = self._new_figure(f"Attention of {node} in the first held-out text", height=520)
        grid = rows.pivot(index="query", columns="key", values="weight").rename(index=labels, columns=labels)
        theme.add_heatmap(figure, grid, "key", "query", "weight")
        return effect, edges, theme.from_zero_to_one(figure).update_yaxes(autorange="reversed")

    def _summarise(self, by: list[str]) -> pd.DataFrame:
        keys = merged_keys(by, self._summary_keys, always=self._summary_keys)
        table = self.table.assign(gap=self.table["metric_clean"] - self.table["metric_empty"])
        table["random_effect"] = table["metric_random"] - table["metric_empty"]
        values = ["effect", "random_effect", "gap"]
        effects = means(table, keys, values)
        groups_by_row = group_means(table, keys, values).groupby(keys, sort=False, dropna=False)
        summary = effects[keys].assign(share=effects[self._size] / self.arguments[self._size][-1], n=effects["n"])
        clear = gap_is_clear(effects)
        for name, value in (("recovery", "effect"), ("random_recovery", "random_effect")):
            summary[name] = (effects[value] / effects["gap"]).where(clear)
            summary[[f"{name}_low", f"{name}_high"]] = [
                intervals.of_ratio(groups[value].to_numpy(), groups["gap"].to_numpy()) if usable else intervals.NONE
                for (_, groups), usable in zip(groups_by_row, clear, strict=True)
            ]
        shown = [name + end for name in ("effect", "random_effect") for end in ("", "_low", "_high")]
        summary = summary.join(effects[shown])
        return summary.join(means(table, keys, ["kl", "random_kl"]).drop(columns=[*keys, "n"]))

    def _smallest_faithful(self) -> pd.Series:
        """Give the summary's first row that is faithful, or else that of the whole model."""
        summary = self.default_summary
        return pd.concat([summary[summary["recovery"] >= FAITHFUL], summary[-1:]]).astype(object).iloc[0]

    def _choose_leading_row(self) -> Hashable:
        """Choose the smallest circuit that is faithful, or else the largest that is not the whole model."""
        if not self._has_gap:
            return self.default_summary.index[-1]
        smallest = self._smallest_faithful()
        return self.default_summary.index[-2] if smallest["share"] == 1 else smallest.name

    def _ranking_value(self) -> tuple[str, pd.Series]:
        return self._shown_value, self._leading_row

    def _rows_for_display(self) -> pd.DataFrame:
        rows = self.default_summary.dropna(axis=1, how="all")
        return rows.drop(columns=rows.filter(regex="^random_(effect|kl)"))

    def report_extras(self) -> dict[str, go.Figure | pd.DataFrame]:
        count = self._leading_row[self._size]
        if not self._has_gap or "edges" not in self.tables or not count:
            return {}
        areas = {"MIB's areas": self._areas()} if "curve" in self.tables else {}
        members = {f"Its {self._size}, the best first": self._ranked(self._size, count)}
        return {GRAPH_TITLE: self.graph(self._count_drawn), **members, **areas}

    @property
    def _count_drawn(self) -> int:
        if self._level == "edge" and self._leading_row["edges"]:
            return min(self._leading_row["edges"], MOST_DRAWN)
        return USUALLY_DRAWN

    def _describe_procedure(self) -> str:
        arguments = self.arguments
        how = search_in(arguments).in_words()
        sizes = and_list([f"{size:,}" for size in arguments[self._size]], 12)
        return (
            f"Every {self._level} was ranked on the training items by {how}. Circuits of the top {sizes} "
            f"{self._level}s were then run exactly on {counted(arguments['held_out'], 'held-out item')}. "
            f"{self._describe_circuit_runs()}"
        )

    def _describe_statistics(self) -> str:
        if not self._has_several_sizes:
            return super()._describe_statistics()
        return (
            f"{super()._describe_statistics()} The test of the smallest circuit that recovers {FAITHFUL:.0%} allows "
            "for the number of sizes, by Bonferroni's rule."
        )

    def _test_of_size(self, row: pd.Series) -> Pick:
        """Test the leading circuit. Unless it was picked for passing the mark, it is simply the largest."""
        # The empty circuit and the whole model are no candidates.
        among = max(len(self.default_summary) - 2, 1) if row["recovery"] >= FAITHFUL else 1
        alone = largest_mean(self._rows_behind_finding(), [], "effect").p
        return Pick(min(alone * among, 1), among)

    def _state_finding(self, row: pd.Series) -> str:
        if not self._has_gap:
            gap = self._value_in_words(row, "effect", unit_in_words(self.arguments, self.records()))
            return (
                f"The held-out gap between the whole model and the empty circuit is {gap}. "
                "That may be chance and the true gap may be zero, so no circuit can be said to recover it."
            )
        kind = search_in(self.arguments).circuit_in_words
        sentences = [
            f"A {kind} of {counted(row[self._size], self._level)}, {row['share']:.1%} of all, {self._how_it_ran()}.",
            f"The share of the held-out gap that it recovers is {self._value_in_words(row, 'recovery')}."
            + picked_doubt(row, "recovery", self._test_of_size(row), "size"),
        ]
        if self._has_several_sizes and row["recovery"] >= FAITHFUL:
            sentences.append(f"It is the smallest tested circuit that recovers {FAITHFUL:.0%}.")
        elif self._has_several_sizes:
            sentences.append(f"It is the largest tested circuit, and none recovers {FAITHFUL:.0%}.")
        if pd.notna(row["random_recovery"]):
            sentences.append(f"Random circuits of that size recover {interval(row, 'random_recovery')}.")
        sentences.append(self._gap_in_words(self.default_summary["effect"].iloc[-1]))
        if pd.notna(row["kl"]):
            sentences.append(f"The circuit's KL divergence from the model is {interval(row, 'kl', PER_TOKEN)}.")
        if row[self._size] and self._size in self.tables:
            members = self.tables[self._size][: row[self._size]]
            largest = members.sort_values("estimated_effect", key=abs, ascending=False, kind="stable")[:3]
            names = and_list(member_names(largest).tolist())
            sentences.append(f"On the training pairs, the largest estimated effects in it are those of {names}.")
        return " ".join(sentences)

    def _draw(self) -> go.Figure:
        figure = self._new_figure("Faithfulness on held-out pairs")
        summary = self.default_summary[self.default_summary[self._size] > 0]
        theme.add_line(figure, summary, self._size, self._shown_value, "circuit", 0, lead=self._leading_row)
        theme.add_line(figure, summary, self._size, f"random_{self._shown_value}", "random circuits", 7)
        unit = "share of the gap" if self._has_gap else effect_unit(self.arguments)
        # Powers of ten would leave a size that was asked for alone without its number.
        ticks = {"tickvals": summary[self._size].tolist(), "tickformat": ","} if len(summary) <= 2 else {"dtick": 1}
        figure.update_xaxes(title=self._size, type="log", **ticks)
        return figure.update_yaxes(title=f"{self._shown_value} ({unit})")


def _write_json(path: str | PathLike[str], document: dict[str, Any]) -> Path:
    try:
        return write_file(Path(path), json.dumps(document, indent=1, allow_nan=False).encode())
    except ValueError as error:
        raise InputError(f"Cannot write {path}: {error}") from None
