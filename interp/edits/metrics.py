"""What a patch is measured by."""

import re
from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import get_args

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from interp.edits.alignment import Aligned
from interp.edits.options import MetricChoice, NamedMetric
from interp.engine.cells import Metric
from interp.engine.trees import Tree, TreeBuilder
from interp.errors import InputError
from interp.stimuli.pairs import SIDES, Pair

METRICS = get_args(NamedMetric)
# One continuation: for each of its tokens, the node that predicts it and the token.
Chain = list[tuple[int, int]]


def tree_and_chains(item: Aligned, side: str) -> tuple[Tree, list[Chain]]:
    """A side's tokens, with a branch for each answer and then each foil, less their last tokens."""
    text = item.texts[side]
    builder = TreeBuilder()
    builder.add(Tree.line(text.ids))
    chains = []
    for tokens in text.answers + text.foils:
        nodes = builder.add(Tree.line(text.ids + tokens[:-1]))
        chains.append(list(zip(nodes[len(text.ids) - 1 :], tokens, strict=True)))
    return builder.build(), chains


def _chains(item: Aligned, side: str) -> list[Chain]:
    ids = item.texts[side].ids
    return tree_and_chains(item, side)[1] or [[(position - 1, ids[position]) for position in item.scored(side)]]


def read_nodes(item: Aligned, side: str) -> list[int]:
    if item.is_bare:
        return [item.last(side)]
    return sorted({node for chain in _chains(item, side) for node, _ in chain})


def require_measurable(item: Aligned, choice: MetricChoice) -> None:
    if item.is_bare and choice != "kl" and not callable(choice):
        item.scored("clean")
    counts = {len(read_nodes(item, side)) for side in SIDES}
    if choice == "kl" and len(counts) > 1:
        raise InputError("kl compares the two texts token by token, but the scored tokens differ in number.")
    if choice == "prob_diff" and not item.pair.foils:
        raise InputError('prob_diff needs a foil. Add a foil column, or use the metric "prob".')


def build_metric(
    item: Aligned, side: str, choice: MetricChoice, clean_logits: Float[Tensor, "read vocab"] | None
) -> Metric:
    if callable(choice):
        return Metric(read_nodes(item, side), "vocabulary", partial(_custom, choice, item.pair))
    if choice == "kl" and clean_logits is not None:
        return Metric(read_nodes(item, side), "vocabulary", partial(_divergence, clean_logits.log_softmax(-1)))
    text, chains = item.texts[side], _chains(item, side)
    reads = sorted({node for chain in chains for node, _ in chain})

    def combine(picked: Float[Tensor, "cell pick"]) -> Float[Tensor, " cell"]:
        if not text.answers and choice != "prob":
            return picked.mean(-1)
        totals = torch.stack([part.sum(-1) for part in picked.split([len(c) for c in chains], dim=-1)], dim=-1)
        answer = totals[:, : len(text.answers) or 1].logsumexp(-1)
        if choice == "prob":
            return answer.exp()
        if not text.foils:
            return answer
        foil = totals[:, len(text.answers) :].logsumexp(-1)
        return answer.exp() - foil.exp() if choice == "prob_diff" else answer - foil

    # Between single tokens the softmax's normaliser cancels, so the rest of the vocabulary is not needed.
    cancels = choice in (None, "logp") and bool(text.foils) and len(reads) == 1
    rows = {node: row for row, node in enumerate(reads)}
    picks = [pick for chain in chains for pick in chain]
    return Metric(
        reads, "logits" if cancels else "logprobs", combine, [rows[n] for n, _ in picks], [t for _, t in picks]
    )


def _divergence(clean: Float[Tensor, "read vocab"], logits: Float[Tensor, "cell read vocab"]) -> Tensor:
    return (clean.exp() * (clean - logits.log_softmax(-1))).sum(-1).mean(-1)


def _custom(function: Callable[[Tensor, Pair], Tensor], pair: Pair, logits: Tensor) -> Tensor:
    values = torch.stack([_one_number(function, cell, pair) for cell in logits])
    if not values.isfinite().all() and not logits.isnan().any():
        raise InputError(
            f"{pair.where or pair.id}: the metric gave {values[~values.isfinite()][0].item()}, which is not finite. "
            "Look in it for a division by zero, or the logarithm or root of a value that is not positive."
        )
    return values


def _one_number(function: Callable[[Tensor, Pair], Tensor], logits: Tensor, pair: Pair) -> Float[Tensor, ""]:
    try:
        value: object = function(logits, pair)
    except RuntimeError as error:
        if logits.requires_grad and re.search("requires grad|Inference tensors|in-place", str(error)):
            raise InputError(f'The metric has no gradient: {error} Or use method="exact".') from error
        raise
    if not isinstance(value, Tensor | np.ndarray | np.generic | Real | list):
        raise InputError(f"{pair.where or pair.id}: the metric must return one number, not {value!r:.60}.")
    if (number := torch.as_tensor(value)).numel() != 1:
        raise InputError(f"The metric must return one number, not a tensor of shape {list(number.shape)}.")
    return number.reshape(()).float().to(logits.device)
