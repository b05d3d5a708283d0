"""What a patch is measured by: from the user's `metric` to the engine's `Metric` for one side of one item."""

import re
from functools import partial
from numbers import Real
from typing import get_args

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from interp.edits.alignment import Aligned, Chain
from interp.edits.options import MetricChoice, MetricFunction, NamedMetric
from interp.engine.cells import Metric
from interp.errors import InputError
from interp.stimuli.pairs import SIDES, Pair

METRICS = get_args(NamedMetric)


def _scored_chains(item: Aligned, side: str) -> list[Chain]:
    """Give the chains of the answers and foils or, if there are none, one chain of the text's scored tokens."""
    ids = item.texts[side].ids
    return item.chains(side) or [[(position - 1, ids[position]) for position in item.scored(side)]]


def read_nodes(item: Aligned, side: str) -> list[int]:
    """List the nodes whose logits a metric reads."""
    if item.is_bare:
        return [item.last(side)]
    return sorted({node for chain in _scored_chains(item, side) for node, _ in chain})


def require_measurable(item: Aligned, choice: MetricChoice) -> None:
    if item.is_bare and choice != "kl" and not callable(choice):
        item.scored("clean")  # This raises the error for a text with no token to score.
    counts = {len(read_nodes(item, side)) for side in SIDES}
    if choice == "kl" and len(counts) > 1:
        raise InputError("kl compares the two texts token by token, but the scored tokens differ in number.")
    if choice == "prob_diff" and not item.pair.foils:
        raise InputError('prob_diff needs a foil. Add a foil column, or use the metric "prob".')


def build_metric(
    item: Aligned, side: str, choice: MetricChoice, clean_logits: Float[Tensor, "read vocab"] | None
) -> Metric:
    """Only "kl" needs the `clean_logits`, which it compares each cell's with."""
    reads = read_nodes(item, side)
    if callable(choice):
        return Metric(reads, "vocabulary", partial(_users_metric, choice, item.pair))
    if choice == "kl" and clean_logits is not None:
        return Metric(reads, "vocabulary", partial(_divergence, clean_logits.log_softmax(-1)))
    text, chains = item.texts[side], _scored_chains(item, side)

    def combine(logprobs: Float[Tensor, "cell token"]) -> Float[Tensor, " cell"]:
        if not text.answers and choice != "prob":
            return logprobs.mean(-1)
        by_chain = logprobs.split([len(chain) for chain in chains], dim=-1)
        totals = torch.stack([chain_logprobs.sum(-1) for chain_logprobs in by_chain], dim=-1)
        # The probabilities of several answers add.
        answer = totals[:, : len(text.answers) or 1].logsumexp(-1)
        if choice == "prob":
            return answer.exp()
        if not text.foils:
            return answer
        foil = totals[:, len(text.answers) :].logsumexp(-1)
        return answer.exp() - foil.exp() if choice == "prob_diff" else answer - foil

    # Between single tokens the softmax's normaliser cancels, so the rest of the vocabulary is not needed.
    cancels = choice in (None, "logp") and bool(text.foils) and len(reads) == 1
    row_of_node = {node: row for row, node in enumerate(reads)}
    rows = [row_of_node[node] for chain in chains for node, _ in chain]
    tokens = [token for chain in chains for _, token in chain]
    return Metric(reads, "logits" if cancels else "logprobs", combine, rows, tokens)


def _divergence(clean: Float[Tensor, "read vocab"], logits: Float[Tensor, "cell read vocab"]) -> Tensor:
    return (clean.exp() * (clean - logits.log_softmax(-1))).sum(-1).mean(-1)


def _users_metric(function: MetricFunction, pair: Pair, logits: Float[Tensor, "cell read vocab"]) -> Tensor:
    values = torch.stack([_one_number(function, cell, pair) for cell in logits])
    if not values.isfinite().all() and not logits.isnan().any():
        raise InputError(
            f"{pair.where or pair.id}: the metric gave {values[~values.isfinite()][0].item()}, which is not finite. "
            "Look in it for a division by zero, or the logarithm or root of a value that is not positive."
        )
    return values


def _one_number(function: MetricFunction, logits: Tensor, pair: Pair) -> Float[Tensor, ""]:
    try:
        value: object = function(logits, pair)
    except RuntimeError as error:
        if logits.requires_grad and re.search("requires grad|Inference tensors|in-place", str(error)):
            raise InputError(f'The metric has no gradient: {error} Or use method="exact".') from error
        raise
    if not isinstance(value, Tensor | np.ndarray | np.generic | Real | list):
        raise InputError(f"{pair.where or pair.id}: the metric must return one number, not {value!r:.60}.")
    number = torch.as_tensor(value)
    if number.numel() != 1:
        raise InputError(f"The metric must return one number, not a tensor of shape {list(number.shape)}.")
    return number.reshape(()).float().to(logits.device)
