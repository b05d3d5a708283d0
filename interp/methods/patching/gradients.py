"""The gradients of the metric that a sweep's estimates are made from."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor

from interp.edits.alignment import other_side
from interp.edits.patching import Target
from interp.engine.cells import ADD, Edit
from interp.engine.runner import Runner
from interp.errors import InputError
from interp.methods.patching.estimators import Estimator


@torch.enable_grad()
def metric_gradients(
    runner: Runner, estimator: Estimator, targets: Sequence[Target], edits: Sequence[Sequence[Edit]]
) -> list[list[Float[Tensor, "node ..."]]]:
    """Give the metric's gradient at the activations that `edits[i][j]` sets in `targets[i]`, for every i and j."""
    nudges, cells, leaves = [], [], []
    for target, item_edits in zip(targets, edits, strict=True):
        require_gradient(runner, target, estimator.follows_path)
        # A nudge is a tensor of zeros. Added to an activation, it receives that activation's gradient.
        item_nudges = [torch.zeros_like(edit.values, dtype=torch.float32, requires_grad=True) for edit in item_edits]
        nudges.append(item_nudges)
        for shares in estimator.runs(len(item_edits), estimator.steps):
            additions = [_partway(target, item_edits[site], share, item_nudges[site]) for site, share in shares.items()]
            cells.append(target.cells(additions))
            leaves.append([item_nudges[site] for site in shares])
    with runner.relevance(estimator.uses_relevance):
        runner.backpropagate(cells, leaves)

    def mean_gradient(nudge: Tensor) -> Tensor:
        if nudge.grad is None:
            # This site cannot reach the metric, so its gradient is zero, like the nudge itself.
            return nudge.detach()
        return nudge.grad / estimator.steps if estimator.follows_path else nudge.grad

    gradients = [[mean_gradient(nudge) for nudge in item_nudges] for item_nudges in nudges]
    runner.require_finite(*(gradient for item_gradients in gradients for gradient in item_gradients))
    return gradients


def _partway(target: Target, edit: Edit, share: float, nudge: Tensor) -> Edit:
    """Make the edit that goes this share of the way to the new values, and adds the nudge."""
    values = share * (edit.values - edit.current(target.base)).float() + nudge if share else nudge
    return replace(edit, values=values, operation=ADD)


@torch.enable_grad()
def require_gradient(runner: Runner, target: Target, follows_path: bool) -> None:
    """Refuse a user's metric that is flat in the patched run, or with `follows_path` all the way to the other run."""
    if not callable(target.patching.metric):
        return
    into = target.patching.into
    start, end = (runner.logits(target.passes[side], target.metrics[side].reads) for side in (into, other_side(into)))
    if end.shape != start.shape:
        # The runs score different numbers of tokens, so any other logits of the right shape have to do.
        end = start.flip(-1)

    def steepness(share: float) -> float:
        logits = (start + share * (end - start)).requires_grad_()
        value = target.metrics[into].combine(logits[None]).sum()
        gradient = torch.autograd.grad(value, logits, allow_unused=True)[0] if value.requires_grad else None
        if gradient is None:
            raise InputError(
                f"{target.item.where}: the metric has no gradient. Return a tensor that is computed from the logits, "
                'with no .item(), float(), .detach() or comparison on the way, or use method="exact".'
            )
        return gradient.abs().max().item()

    # At a minimum, rounding still leaves a gradient. It is told by being far smaller than the one a little further on.
    is_flat = (
        not any(map(steepness, (0, 0.25, 0.5, 0.75, 1))) if follows_path else steepness(0) <= steepness(0.05) / 100
    )
    if is_flat:
        raise InputError(
            f"{target.item.where}: the metric's gradient is zero in the {into} run, so it estimates nothing. "
            'Use method="exact".'
        )
