"""An explanation in the JSON format of Neuronpedia's viewer of attribution graphs."""

import re
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

import pandas as pd

from interp.results.description import short_name

# The format's own types are for embeddings, features, errors and logits. It allows any other name.
TYPES = {
    "embed": "embedding",
    "neuron": "cross layer transcoder",
    "feature": "cross layer transcoder",
    "error": "mlp reconstruction error",
    "head": "attention head",
    "attn_out": "attention layer",
    "mlp_out": "mlp",
}
WITHOUT_A_TYPE = {"head", "attn_out", "mlp_out"}


def as_graph(
    nodes: pd.DataFrame,
    edges: pd.DataFrame,
    tokens: pd.DataFrame,
    explained: Mapping[str, Any],
    model: str,
    finding: str,
) -> tuple[dict[str, Any], str]:
    """Give the graph as the format has it, and the sentences that say what of it the format cannot hold."""
    sizes = nodes["effect"].abs()
    # The nodes are in falling order, so an important one has a small cumulative share.
    influences = (sizes.cumsum() / sizes.sum()).fillna(1.0)
    entries = {
        node.name: _entry(node, tokens) | {"influence": influence, "activation": None}
        for node, influence in zip(nodes.itertuples(), influences, strict=True)
    }
    entries["logits"] = _logit_entry(explained)
    _separate_errors_from_features(entries)
    weights = edges.groupby(["sender", "target"], sort=False)["effect"].sum()
    links = [
        {"source": entries[sender]["node_id"], "target": entries[target]["node_id"], "weight": weight}
        for (sender, target), weight in weights.items()
    ]
    losses = _losses(set(nodes["kind"]), merged=len(edges) - len(links), answer_length=explained["answer_length"])
    # This label stands for the later tokens of one character, which the first of them shows.
    prompt = "".join(token for token in tokens["token"] if token != "⋯")
    metadata = {
        "slug": "-".join(["interp", *re.findall(r"[a-z0-9]+", prompt.lower())])[:60].rstrip("-"),
        "scan": short_name(model),
        "prompt_tokens": tokens["token"].tolist(),
        "prompt": prompt,
        "info": {"description": f"{finding} {losses}", "generator": {"name": "interp", "version": version("interp")}},
    }
    return {"metadata": metadata, "qParams": {}, "nodes": list(entries.values()), "links": links}, losses


def _entry(node: Any, tokens: pd.DataFrame) -> dict[str, Any]:
    layer, feature = str(node.layer), None
    if node.kind == "embed":
        layer, feature = "E", node.position
        stem = f"E_{tokens['token_id'][node.position]}"
    elif node.kind == "error":
        stem, feature = f"0_{node.layer}", -1
    elif node.kind in WITHOUT_A_TYPE:
        stem = node.name.partition("@")[0].replace("_", "").replace(".", "-")
    else:
        # The layer and the unit make one number, by Cantor's pairing.
        total = node.layer + int(node.unit)
        stem, feature = f"{node.layer}_{node.unit}", total * (total + 1) // 2 + int(node.unit)
    label = node.token if node.kind == "embed" else node.name.partition("@")[0]
    return _node(stem, node.position, layer, feature, TYPES[node.kind], f"{label} (effect {node.effect:.3g})")


def _logit_entry(explained: Mapping[str, Any]) -> dict[str, Any]:
    layer, token, label = explained["layers"] + 1, explained["token"], f'Output "{explained["answer"]}"'
    entry = _node(f"{layer}_{token}", explained["position"], str(layer), token, "logit", label)
    return entry | {"is_target_logit": True, "influence": None, "activation": None}


def _node(stem: str, position: int, layer: str, feature: int | None, kind: str, label: str) -> dict[str, Any]:
    return {
        "node_id": f"{stem}_{position}",
        "feature": feature,
        "layer": layer,
        "ctx_idx": position,
        "feature_type": kind,
        "jsNodeId": f"{stem}-{position}",
        "clerp": label,
    }


def _separate_errors_from_features(entries: Mapping[str, dict[str, Any]]) -> None:
    """The format's id of the error in layer l is also that of feature l in layer 0. If both occur, the error yields."""
    errors = [entry for entry in entries.values() if entry["feature_type"] == TYPES["error"]]
    taken = {entry["node_id"] for entry in entries.values() if entry["feature_type"] != TYPES["error"]}
    for entry in errors:
        if entry["node_id"] in taken:
            entry.update({key: f"error-{entry[key]}" for key in ("node_id", "jsNodeId")})


def _losses(kinds: set[str], merged: int, answer_length: int) -> str:
    losses = ["It has no place for estimates, and a node's effect is only in its label."]
    if kinds & WITHOUT_A_TYPE:
        losses.append("It has no heads and no whole MLPs, so these have types of our own that a viewer may not draw.")
    if "head" in kinds:
        losses.append("A link does not say whether it feeds a query, a key or a value.")
    if merged:
        losses.append("Edges between the same two nodes are one link, whose weight is the sum of their effects.")
    if "neuron" in kinds:
        losses.append("Neurons are written as features.")
    if answer_length > 1:
        losses.append("One logit node stands for all the scored tokens.")
    return " ".join(["Neuronpedia's format cannot hold all of this graph.", *losses])
