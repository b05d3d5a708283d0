"""The result of `explain`: a graph of nodes and edges, each with its measured effect."""

import json
import math
from collections.abc import Hashable, Iterator
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd
import plotly.graph_objects as go

from interp.arguments import checked
from interp.errors import warn
from interp.methods.explanation import neuronpedia
from interp.plots.graph import Edge, Node, draw_graph
from interp.results import description, edit_words
from interp.results.base import Columns, Result
from interp.results.text import and_list, counted, number, percent, quoted
from interp.stimuli.atomic import write_file

RANDOM_DRAWS = 10
# These kinds of node are changed one at a time only. Changing the embeddings together would change the whole text.
ALONE = ("embed", "error")
NODE_COLUMNS = ["site", "layer", "unit", "position", "token", "estimate", "effect", "name", "promotes"]
NOUNS = {"head": "head", "attn_out": "attention layer", "mlp_out": "MLP", "neuron": "neuron", "feature": "feature"}
# How high in its layer a site is drawn.
HEIGHTS = {"resid_pre": 0.05, "head": 0.25, "attn_out": 0.25, "resid_mid": 0.4, "resid_post": 0.75}
ESTIMATES = {
    "relevance": "by relevance patching, which is one gradient with rules for norms and activation functions",
    "attribution": "by attribution patching, which is one plain gradient, since relevance has no rules for this model",
}
LONGEST_ANSWER = 40


class ExplanationResult(Result):
    """`nodes`, `edges` and `tokens` are the graph's tables, `figure()` draws it, and `to_neuronpedia(path)` exports it.

    An `effect` is how far the metric falls when a node or an edge is changed, so a positive one supports the answer. It
    is in nats, and is measured on the model. An `estimate` is the gradient's guess at it.

    The table has a row for each node: its `name`, `kind`, `site`, `layer`, `unit`, `position` and `token`, and the
    tokens that it `promotes`. `metric_clean` and `metric_corrupt` are the metric of the two texts, and `metric_patched`
    is that of the clean text with the node changed. In a low precision, `noise_floor` is how far rounding moves it.

    Example:
        >>> graph = interp.explain(model, "The capital of France is", nodes=5, edges=5)
        >>> graph.edges[["sender", "receiver", "effect"]]
    """

    question = "What made this prediction?"
    columns = Columns(
        keys=("name", "token"),
        values=("effect", "estimate"),
        details=(
            *("site", "layer", "unit", "position", "kind", "promotes"),
            *("metric_clean", "metric_corrupt", "metric_patched", "noise_floor"),
        ),
    )

    @property
    def tokens(self) -> pd.DataFrame:
        """Each token of the clean text: its `position`, the `token`, and the `estimate` of its embedding's effect.

        A token that has no partner in the corrupt text is never changed, and has no estimate.
        """
        return self._graph_table("tokens")[["position", "token", "estimate"]]

    @property
    def nodes(self) -> pd.DataFrame:
        """Each node's `site`, `layer`, `unit`, `position`, `token`, `estimate` and `effect`, the largest effect first.

        `name` is the node as a site for `patch`, such as "head.9.8@5". `promotes` lists the tokens whose logits it
        raises most directly: by its output, or with a corrupt text by how its output differs between the two runs.
        """
        self.require_rows()
        return self.table[NODE_COLUMNS]

    @property
    def edges(self) -> pd.DataFrame:
        """Each edge's `sender`, `receiver`, `estimate` and `effect`, the largest effect first.

        The sender is a node's name. The receiver is at the sender's position, as "k.9.8@4" is, or is "logits". `target`
        names the node that the receiver feeds, which for a key or a value may be at a later position.
        """
        return self._graph_table("edges")[["sender", "receiver", "estimate", "effect", "target"]]

    @property
    def together(self) -> pd.DataFrame:
        """The `effect` of changing several nodes at once, whose `names` are listed.

        `nodes` is "shown" in the first row, which has all shown nodes but embeddings and errors, and then "random".
        """
        return self._graph_table("together")[["nodes", "names", "effect"]]

    @property
    def answer(self) -> str:
        """The text whose prediction is explained."""
        return self._explained["answer"]

    @property
    def replace_with(self) -> str:
        """How a node was changed, as `patch` names it: "pair" with a corrupt text, and "zero" without one."""
        return self.arguments["replace_with"]

    def items(self) -> pd.DataFrame:
        """The item's texts, with the effect of the node that the finding states. A top token is shown as its text."""
        items = super().items()
        if self._explained["is_top_token"]:
            return items.assign(answer_ids=self.answer).rename(columns={"answer_ids": "answer"})
        return items

    @checked()
    def to_neuronpedia(self, path: str | PathLike[str]) -> Path:
        """Write the graph as JSON for Neuronpedia's viewer. A warning, and the file, say what that format cannot hold.

        Args:
            path: the file to write, such as "graph.json".
        Returns: The path of the file.
        """
        graph, losses = neuronpedia.as_graph(
            self.table, self.edges, self._graph_table("tokens"), self._explained, self.provenance.model, self.finding()
        )
        written = write_file(Path(path).expanduser(), json.dumps(graph, indent=1).encode())
        warn(losses)
        return written

    @property
    def _explained(self) -> dict[str, Any]:
        return self.meta["explained"]

    def _graph_table(self, name: str) -> pd.DataFrame:
        self.require_rows()
        return self._extra_table(name, "Run explain again.")

    @property
    def _unit(self) -> str:
        is_mean = edit_words.unit_in_words(self.arguments, self.records()) == edit_words.PER_TOKEN
        return edit_words.PER_TOKEN if is_mean else "nats"

    def _choose_leading_row(self) -> Hashable:
        """Every effect starts at an embedding, so the finding is about the strongest of the other nodes."""
        inner = self.table[self.table["kind"] != "embed"]
        name = (inner if len(inner) else self.table)["name"].iloc[0]
        return self.default_summary.index[self.default_summary["name"] == name][0]

    def _rows_for_display(self) -> pd.DataFrame:
        rows = self.default_summary[["name", "token", "n", "estimate", "effect", "effect_low", "effect_high"]]
        return rows.sort_values("effect", key=lambda effects: -effects.abs(), kind="stable")

    def _state_finding(self, row: pd.Series) -> str:
        sentences = [self._state_prediction(), self._state_node(row)]
        if "together" in self.tables:
            sentences += [self._state_together(), *self._state_missing_partners()]
        if "noise_floor" in self.table:
            floor = number(self.table["noise_floor"].iloc[0])
            sentences.append(f"In this precision, rounding alone moves the metric by up to {floor}.")
        if edit_words.what_is_scored(self.records()) == {"suffix"}:
            sentences.append("To explain the token that comes next instead, give it as the answer.")
        if self.replace_with == "zero":
            sentences.append("Zeroing also finds what every prediction needs. For a sharper graph, add a corrupt text.")
        return " ".join(filter(None, sentences))

    def _state_prediction(self) -> str:
        explained, first = self._explained, self.table.iloc[0]
        more_answers, more_foils = (f" (or {count:,} more)" if count else "" for count in explained["alternatives"])
        answer = quoted(_shortened(self.answer)) + more_answers
        clean, corrupt = first["metric_clean"], first["metric_corrupt"]
        has_corrupt = self.replace_with == "pair"
        if explained["foil"] is not None:
            foil = quoted(_shortened(explained["foil"])) + more_foils
            stated = f"The log-probability of {answer} minus that of {foil} is {number(clean)} nats"
        else:
            subject = f"The model's top token is {answer}. Its" if explained["is_top_token"] else "The"
            of_answer = "" if explained["is_top_token"] else f" of {answer}"
            chance = f" (probability {percent(math.exp(clean))})" if self._unit == "nats" else ""
            stated = f"{subject} log-probability{of_answer} is {number(clean)} {self._unit}{chance}"
        return f"{stated}, against {number(corrupt)} after the corrupt text." if has_corrupt else f"{stated}."

    def _state_node(self, row: pd.Series) -> str:
        change = "giving it its value from the corrupt run" if self.replace_with == "pair" else "zeroing it"
        is_embedding = self.table["kind"] == "embed"
        apart = ", embeddings apart," if is_embedding.any() and not is_embedding.all() else ""
        stated = (
            f"Of the {counted(len(self.table), 'node')} shown{apart or ','} the strongest is {row['name']}, at "
            f"{quoted(row['token'])}: {change} {'raises' if row['effect'] < 0 else 'lowers'} the metric. Its effect is "
            f"{number(row['effect'])} {self._unit}."
        )
        heads = self.table[self.table["kind"] == "head"]
        if heads.empty or heads["name"].iloc[0] == row["name"]:
            return stated
        return f"{stated} The strongest head is {heads['name'].iloc[0]}, with {number(heads['effect'].iloc[0])}."

    def _state_missing_partners(self) -> Iterator[str]:
        if tokens := [quoted(token) for token in self.tokens["token"][self.tokens["estimate"].isna()]]:
            yield f"The corrupt text has no token in the place of {and_list(tokens, 4)}, so there are no nodes there."
        if tokens := [quoted(token) for token in self.meta["shown"].get("unused", ())]:
            yield f"The clean text has no token in the place of {and_list(tokens, 4)}, so no value is taken from there."

    def _state_together(self) -> str:
        shown, random = self.together.iloc[0], self.together[1:]
        counts = self.table["kind"].value_counts()
        kinds = and_list([counted(counts[kind], noun) for kind, noun in NOUNS.items() if kind in counts])
        if not kinds:
            return ""
        stated = f"Changing the {kinds} at once has an effect of {number(shown['effect'])}."
        drawn = len(random["names"].iloc[0])
        if not drawn:
            return f"{stated} No others are left to compare them with."
        others = "as many others" if drawn == len(shown["names"]) else f"the {counted(drawn, 'other')} that are left"
        effects = random["effect"]
        is_weak = abs(shown["effect"]) <= effects.abs().max()
        verdict = " A random set does as much as the shown one, so the graph may explain little." if is_weak else ""
        return (
            f"{stated} Changing {others}, drawn at random, has {number(effects.mean())} on average (from "
            f"{number(effects.min())} to {number(effects.max())} in {counted(len(random), 'draw')}).{verdict}"
        )

    def _describe_procedure(self) -> str:
        explained, arguments = self._explained, self.arguments
        kinds = ["token embeddings", "heads", "neurons" if arguments["units"] == "neuron" else "MLPs"]
        if self.provenance.bases:
            kinds.append(f"the features of {and_list(list(self.provenance.bases), 4)}")
        if self.provenance.variance_explained:
            kinds.append("what these leave out")
        change = "setting it to zero"
        if self.replace_with == "pair":
            change = "giving it, in the clean run, its value at the partner token of the corrupt run"
        sentences = [
            f"The answer was the model's top token, {quoted(self.answer)}." if explained["is_top_token"] else "",
            f"The possible nodes were {and_list(kinds)}, each at one position"
            + ("." if self.provenance.masking else " other than that of a BOS token."),
            "The answer's own tokens had no nodes." if explained["answer_length"] > 1 and self._unit == "nats" else "",
            f"A node was changed by {change}, and an edge by making that change in what its receiver alone reads.",
            f"All effects were estimated {ESTIMATES[explained['estimator']]}.",
            f"The estimates chose up to {counted(arguments['nodes'], 'node')} and "
            f"{counted(arguments['edges'], 'edge')} between them, and each of these was then measured exactly.",
            edit_words.effect_as_sentences(arguments, self.records(), self.provenance),
        ]
        return " ".join(filter(None, sentences))

    def _describe_statistics(self) -> str:
        return (
            "The shown nodes other than embeddings and errors were also changed all at once, and so were "
            f"{RANDOM_DRAWS} random sets of as many other nodes, of the same kinds and where possible at the same "
            "positions. The nodes were chosen on this one item, so there is no interval and no test."
        )

    def _claim(self) -> None:
        return None

    def _draw(self) -> go.Figure:
        explained = self._explained
        nodes = [_drawn(node) for node in self.table.itertuples()]
        nodes.append(
            Node("logits", _shortened(self.answer), explained["position"], explained["layers"], None, "logits")
        )
        edges = []
        for edge in self.edges.itertuples():
            port = edge.receiver.partition(".")[0]
            edges.append(Edge(edge.sender, edge.target, edge.effect, port if port in ("q", "k", "v") else ""))
        title = f"What made {quoted(_shortened(self.answer))} · {description.short_name(self.model_name)}"
        return draw_graph(
            nodes,
            edges,
            self.tokens["token"].tolist(),
            title=title,
            value=f"effect ({self._unit})",
            column_title="token",
        )

    def report_extras(self) -> dict[str, go.Figure | pd.DataFrame]:
        if "edges" not in self.tables:
            return {}
        return {"The edges, the largest effect first": self.edges, "Each token's estimated effect": self.tokens}


def _shortened(text: str) -> str:
    return text if len(text) <= LONGEST_ANSWER else f"{text[:LONGEST_ANSWER]}…"


def _drawn(node: Any) -> Node:
    """Place a row of the table in the figure."""
    labels = {
        "embed": node.token,
        "head": f"{node.layer}.{node.unit}",
        "attn_out": f"attn {node.layer}",
        "mlp_out": f"MLP {node.layer}",
        "neuron": f"n{node.layer}.{node.unit}",
        "feature": f"f{node.layer}.{node.unit}",
        "error": f"error {node.layer}",
    }
    row = -1 if node.kind == "embed" else node.layer + HEIGHTS.get(node.site, 0.5)
    kind = {"attn_out": "head", "mlp_out": "mlp"}.get(node.kind, node.kind)
    note = f"promotes {', '.join(map(quoted, node.promotes))}" if node.promotes else ""
    return Node(node.name, labels[node.kind], node.position, row, node.effect, kind, note)
