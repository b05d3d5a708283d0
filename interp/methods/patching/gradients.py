"""Estimates of many patches' effects from a few backward passes."""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from interp.backend.sites import WITH_UNITS
from interp.edits.alignment import other
from interp.edits.patching import Target
from interp.edits.swap import Swap
from interp.engine.runner import Runner
from interp.errors import InputError


def estimated_changes(
    runner: Runner, targets: Sequence[Target], swaps: Sequence[Sequence[Swap]], steps: int | None
) -> list[list[Float[Tensor, "node unit"]]]:
    """For each target's each swap, how far patching one node and unit alone would move the metric.

    The estimate is the change of the activation times the metric's gradient.
    """
    return [
        [
            _total(swap, (swap.values - swap.current(target.base)).float() * slope)
            for swap, slope in zip(own, slopes, strict=True)
        ]
        for target, own, slopes in zip(targets, swaps, gradients(runner, targets, swaps, steps), strict=True)
    ]


@torch.enable_grad()
def gradients(
    runner: Runner, targets: Sequence[Target], swaps: Sequence[Sequence[Swap]], steps: int | None
) -> list[list[Float[Tensor, "node ..."]]]:
    """For each target's each swap, which holds plain new values, the metric's gradient at its nodes.

    Without `steps`, one backward pass gives it at all the swaps. With `steps`, each swap is made by degrees, by
    itself, and its gradient is the mean over the midpoints of that many equal stretches.
    """
    cells, leaves, found = [], [], []
    for target, own in zip(targets, swaps, strict=True):
        require_slope(runner, target, along_the_way=steps is not None)
        found.append(nudges := [torch.zeros_like(swap.values, dtype=torch.float32, requires_grad=True) for swap in own])
        if steps is None:
            nudged = (swap._replace(values=nudge, add=True) for swap, nudge in zip(own, nudges, strict=True))
            cells.append(target.cells([swap.edit() for swap in nudged]))
            leaves.append(nudges)
            continue
        for swap, nudge in zip(own, nudges, strict=True):
            change = (swap.values - swap.current(target.base)).float()
            for step in range(steps):
                partway = swap._replace(values=change * (step + 0.5) / steps + nudge, add=True)
                cells.append(target.cells([partway.edit()]))
                leaves.append([nudge])
    runner.backpropagate(cells, leaves)
    # Only a swap that cannot reach the metric is left without a gradient.
    slopes = [[nudge.detach() if nudge.grad is None else nudge.grad / (steps or 1) for nudge in own] for own in found]
    runner.require_finite(*(slope for own in slopes for slope in own))
    return slopes


@torch.enable_grad()
def require_slope(runner: Runner, target: Target, along_the_way: bool) -> None:
    """A user's metric must have a gradient in the run that is patched, or somewhere on the way to the other run."""
    if not callable(target.patching.metric):
        return
    into = target.patching.into
    metric = target.metrics[into]
    own, far = (runner.logits(target.passes[side], target.metrics[side].reads) for side in (into, other(into)))
    way = far - own if far.shape == own.shape else own.flip(-1) - own

    def slope(share: float) -> float:
        logits = (own + share * way).requires_grad_()
        value = metric.combine(logits[None]).sum()
        gradient = torch.autograd.grad(value, logits, allow_unused=True)[0] if value.requires_grad else None
        if gradient is None:
            raise InputError(
                f"{target.item.where}: the metric has no gradient. Return a tensor that is computed from the logits, "
                'with no .item(), float(), .detach() or comparison on the way, or use method="exact".'
            )
        return gradient.abs().max().item()

    # At a minimum, as a divergence from this very run has, only rounding is left of the gradient.
    flat = not any(map(slope, (0, 0.25, 0.5, 0.75, 1))) if along_the_way else slope(0) <= slope(0.05) / 100
    if flat:
        raise InputError(
            f"{target.item.where}: the metric's gradient is zero in the {into} run, so it estimates nothing. "
            'Use method="exact".'
        )


def _total(swap: Swap, products: Tensor) -> Float[Tensor, "node unit"]:
    if swap.site not in WITH_UNITS:
        products = products[:, None]
    return products.sum(-1) if products.ndim == 3 else products
