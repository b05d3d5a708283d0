"""The gradients of the metric that a sweep's estimates are made from."""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from interp.edits.alignment import other_side
from interp.edits.patching import Target
from interp.engine.cells import Edit
from interp.engine.runner import Runner
from interp.errors import InputError
from interp.methods.patching.estimators import GradientEstimator


@torch.enable_grad()
def metric_gradients(
    runner: Runner, estimator: GradientEstimator, targets: Sequence[Target], swaps: Sequence[Sequence[Edit]]
) -> list[list[Float[Tensor, "node ..."]]]:
    """Give the metric's gradient at the activations that `swaps[i][j]` replaces in `targets[i]`, for every i and j."""
    nudges, passes = [], []
    for target, item_swaps in zip(targets, swaps, strict=True):
        require_gradient(runner, target, estimator.follows_path)
        item_nudges = [torch.zeros_like(swap.values, dtype=torch.float32, requires_grad=True) for swap in item_swaps]
        nudges.append(item_nudges)
        passes += estimator.backward_passes(target, item_swaps, item_nudges)
    runner.backpropagate([cells for cells, _ in passes], [leaves for _, leaves in passes])

    def mean_gradient(nudge: Tensor) -> Tensor:
        if nudge.grad is None:
            # This site cannot reach the metric, so its gradient is zero, like the nudge itself.
            return nudge.detach()
        return nudge.grad / estimator.steps if estimator.follows_path else nudge.grad

    gradients = [[mean_gradient(nudge) for nudge in item_nudges] for item_nudges in nudges]
    runner.require_finite(*(gradient for item_gradients in gradients for gradient in item_gradients))
    return gradients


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
