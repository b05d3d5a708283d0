"""Estimates of many patches' effects from a few backward passes."""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from interp.backend.sites import WITH_UNITS
from interp.engine.runner import Runner
from interp.errors import InputError
from interp.interventions.alignment import other
from interp.interventions.patching import Target
from interp.interventions.swap import Swap


@torch.enable_grad()
def estimated_changes(
    runner: Runner, targets: Sequence[Target], swaps: Sequence[Sequence[Swap]], steps: int | None
) -> list[list[Float[Tensor, "node unit"]]]:
    """For each target's each swap, how far patching one node and unit alone would move the metric.

    The swaps hold plain new values. The estimate is the change of the activation times the metric's gradient.
    Without `steps`, one backward pass gives the gradient at all the swaps. With `steps`, each swap is made by
    degrees, by itself, and its gradient is the mean over the midpoints of that many equal stretches.
    """
    cells, leaves, found = [], [], []
    for target, own in zip(targets, swaps, strict=True):
        require_slope(runner, target, along_the_way=steps is not None)
        changes = [(swap.values - swap.current(target.base)).float() for swap in own]
        nudges = [torch.zeros_like(change, requires_grad=True) for change in changes]
        found.append(list(zip(own, changes, nudges, strict=True)))
        if steps is None:
            cells.append(target.cells([swap._replace(values=nudge, add=True).edit() for swap, _, nudge in found[-1]]))
            leaves.append(nudges)
            continue
        for swap, change, nudge in found[-1]:
            for step in range(steps):
                partway = swap._replace(values=change * (step + 0.5) / steps + nudge, add=True)
                cells.append(target.cells([partway.edit()]))
                leaves.append([nudge])
    runner.backpropagate(cells, leaves)
    totals = [[_total(swap, change, nudge.grad) / (steps or 1) for swap, change, nudge in own] for own in found]
    runner.require_finite(*(total for own in totals for total in own))
    return totals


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


def _total(swap: Swap, change: Tensor, gradient: Tensor | None) -> Float[Tensor, "node unit"]:
    # Only a swap that cannot reach the metric is left without a gradient.
    products = torch.zeros_like(change) if gradient is None else change * gradient
    if swap.site not in WITH_UNITS:
        products = products[:, None]
    return products.sum(-1) if products.ndim == 3 else products
