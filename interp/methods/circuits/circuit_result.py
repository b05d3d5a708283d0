"""The result of `circuit`: the ranked members, how faithful they are on held-out pairs, and their drawing."""

import json
from collections.abc import Hashable
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from interp.arguments import checked
from interp.errors import InputError, require_count
from interp.methods.circuits.faithfulness import WithCircuit, as_columns, member_names, shares_of_gap
from interp.methods.circuits.searches import helpful_first, search_in
from interp.plots import theme
from interp.plots.graph import Edge, Node, draw_graph
from interp.results.base import Columns, merged_keys
from interp.results.description import short_name
from interp.results.edit_words import PER_TOKEN, effect_sign, effect_unit, unit_in_words
from interp.results.text import and_list, counted, interval, number, picked_doubt, quoted
from interp.stats.picking import Pick, largest_mean
from interp.stats.statistics import group_means, means
from interp.stimuli.atomic import write_file
from interp.stimuli.circuits import Circuit, as_mib_document

# A circuit counts as faithful if it recovers this share of the gap.
FAITHFUL = 0.85
USUALLY_DRAWN, MOST_DRAWN = 60, 200
GRAPH_TITLE = "The circuit"


class CircuitResult(WithCircuit):
    """The table has a row for each held-out pair and number of `edges` or `nodes`, from none to all. `metric_clean`,
    `metric_corrupt`, `metric_empty`, `metric_circuit` and `metric_random` are the metric, by default in nats, in the
    two runs and with the empty circuit, this one and random ones. `effect` is circuit minus empty, and `kl` is the
    divergence from the whole model in nats. The summary adds each size's `share` of all members, and `recovery`: the
    mean effect over that of the whole model. `random_effect`, `random_recovery` and `random_kl` are of random circuits.

    Example:
        >>> interp.circuit(model, pairs, edges=100, steps=1, controls=0).edges(5)
    """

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
        """List the top `count` edges: as learned, or by the size of their estimated effects on the training pairs."""
        return self._ranked("edges", count)

    @checked()
    def nodes(self, count: int | None = None) -> pd.DataFrame:
        """List the top `count` heads and MLPs, as `sender`, of a circuit that was found with `level="node"`."""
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
        """Write the top `count` members to `path`, and give the path. By default, the smallest tested circuit that
        recovers 85%.
        """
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
        """Write every edge with its score to `path` in MIB's format, and give the path.

        The top `size` members, by default those of the finding's circuit, are marked as in the circuit. A score is
        positive if the member helps. A learned member's is its rank, from 1 for the best down to near 0.
        """
        if self._places:
            raise InputError("MIB's format has no places. Use to_json.")
        count, members = len(self._circuit(size).members), self._ranked(self._size, None)
        scores = search_in(self.arguments).signed_scores(members, effect_sign(self.arguments))
        members = members.assign(score=scores, kept=members.index < count)
        if self._level == "edge":
            return _write_json(path, as_mib_document(members, None, self._shape))
        return _write_json(path, as_mib_document(self.edges().assign(score=0.0, kept=False), members, self._shape))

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
        edges, at = _with_ends(edges), list(map(str, self._places))
        ends = {*zip(edges["sender"], edges["start"], strict=True), *zip(edges["node"], edges["end"], strict=True)}
        # The tokens that are in no named place come first.
        places = sorted({place for _, place in ends}, key=lambda place: at.index(place) if place in at else -1)
        return draw_graph(
            [_drawn_node(node, place, places.index(place), self.meta["layers"]) for node, place in sorted(ends)],
            list(map(_drawn_edge, edges.itertuples())),
            places if at else [],
            title=f"The top {len(edges)} {title} · {short_name(self.model_name)}",
            value=f"estimated effect ({effect_unit(self.arguments)})",
            column_title="place",
        )

    @checked()
    def node_details(self, node: str) -> tuple[str, pd.DataFrame, go.Figure | None]:
        """Give the effect in words, the drawn edges and the attention of a node in the report's graph.

        A node that is drawn at several places is described as a whole.
        """
        node = node.partition("@")[0]
        if node != "logits" and node not in {
            *self.edges()["sender"],
            *map(self._node_of, set(self.edges()["receiver"])),
        }:
            raise InputError(f'The circuit has no node {quoted(node)}. Nodes are named like "head.9.9" and "mlp.0".')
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
        summary = effects[keys].assign(share=effects[self._size] / self.arguments[self._size][-1], n=effects["n"])
        groups = group_means(table, keys, values).groupby(keys, sort=False, dropna=False)
        for name, value in (("recovery", "effect"), ("random_recovery", "random_effect")):
            shares = [shares_of_gap(rows[value].to_numpy(), rows["gap"].to_numpy()) for _, rows in groups]
            summary = summary.assign(**as_columns(name, np.transpose(shares)))
        summary = summary.join(effects.loc[:, "effect":"random_effect_high"])
        return summary.join(means(table, keys, ["kl", "random_kl"]).loc[:, "kl":])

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
        rows = super()._rows_for_display()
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
        how = search_in(self.arguments).in_words()
        sizes = and_list([f"{size:,}" for size in self.arguments[self._size]], 12)
        return (
            f"Every {self._level} was ranked on the training items by {how}. Circuits of the top {sizes} "
            f"{self._level}s were then run exactly on {counted(self.arguments['held_out'], 'held-out item')}. "
            f"{self._describe_circuit_runs()}"
        )

    def _describe_statistics(self) -> str:
        if not self._has_several_sizes:
            return super()._describe_statistics()
        return (
            f"{super()._describe_statistics()} The test of the smallest circuit that recovers {FAITHFUL:.0%} allows "
            "for the number of sizes, by Bonferroni's rule."
        )

    def _state_finding(self, row: pd.Series) -> str:
        if not self._has_gap:
            gap = self._value_in_words(row, "effect", unit_in_words(self.arguments, self.records()))
            return (
                f"The held-out gap between the whole model and the empty circuit is {gap}. "
                "That may be chance and the true gap may be zero, so no circuit can be said to recover it."
            )
        # A circuit that passes the mark was picked from all sizes but the empty circuit and the whole model.
        among = max(len(self.default_summary) - 2, 1) if row["recovery"] >= FAITHFUL else 1
        test = Pick(min(largest_mean(self._rows_behind_finding(), [], "effect").p * among, 1), among)
        kind = search_in(self.arguments).circuit_in_words
        ran = self._run_in_words(f"A {kind} of {counted(row[self._size], self._level)}, {row['share']:.1%} of all,")
        recovery, doubt = self._value_in_words(row, "recovery"), picked_doubt(row, "recovery", test, "size")
        sentences = [f"{ran}. The share of the held-out gap that it recovers is {recovery}.{doubt}"]
        if self._has_several_sizes and row["recovery"] >= FAITHFUL:
            sentences.append(f"It is the smallest tested circuit that recovers {FAITHFUL:.0%}.")
        elif self._has_several_sizes:
            sentences.append(f"It is the largest tested circuit, and none recovers {FAITHFUL:.0%}.")
        sentences.append(self._controls_and_gap_in_words(row, self.default_summary["effect"].iloc[-1]))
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


def _with_ends(edges: pd.DataFrame) -> pd.DataFrame:
    """Add the places of each edge's `start` and `end`, which are empty in a circuit without places.

    A key or a value is read from other tokens, so an edge into one ends at the place where its head sends most.
    """
    places = edges["at"] if "at" in edges else pd.Series("", edges.index)
    sent = edges["estimated_effect"].abs().groupby([edges["sender"], places]).sum()
    main_place = dict(sent.sort_values(kind="stable").index)
    ends = [
        main_place.get(node, place) if receiver.startswith(("k.", "v.", "attn.")) else place
        for node, receiver, place in zip(edges["node"], edges["receiver"], places, strict=True)
    ]
    return edges.assign(start=places, end=ends)


def _drawn_name(node: str, place: str) -> str:
    return f"{node}@{place}" if place else node


def _drawn_edge(edge: Any) -> Edge:
    """Make the line for a row of `_with_ends`."""
    port = edge.receiver[0] if edge.receiver != edge.node else ""
    return Edge(_drawn_name(edge.sender, edge.start), _drawn_name(edge.node, edge.end), edge.estimated_effect, port)


def _drawn_node(node: str, place: str, column: int, n_layers: int) -> Node:
    """Make a node's box. Within a layer, shared keys and values come first, then the heads, and then the MLP."""
    kind, *numbers = node.split(".")
    if numbers:
        row = int(numbers[0]) + {"head": 0.25, "attn": 0.25, "mlp": 0.5}.get(kind, 0)
    else:
        row = -1 if kind == "embed" else n_layers
    label = node.removeprefix("head.").replace("mlp.", "MLP ")
    return Node(_drawn_name(node, place), label, column, row, kind=kind)
