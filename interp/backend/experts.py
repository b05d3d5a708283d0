"""The sites of a mixture of experts, which its modules compute but do not give out."""

from collections.abc import Callable
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.overrides import TorchFunctionMode

from interp.backend.taps import Tap

MULTIPLIES = (torch.nn.functional.linear, torch.matmul, Tensor.matmul, Tensor.__matmul__)


def through_experts(forward: Callable[..., Tensor], tap: Tap, count: int, *arguments: Any, **named: Any) -> Tensor:
    """The experts' sum, after `tap` has had each one's weighted output. Those not chosen give zeros."""
    x, chosen, weights = *arguments, *named.values()
    rows = x.reshape(-1, x.shape[-1])
    slots = forward(rows.repeat_interleave(chosen.shape[1], dim=0), chosen.reshape(-1, 1), weights.reshape(-1, 1))
    return tap(_by_expert(slots.view(*chosen.shape, -1), chosen, count)).sum(1).view(x.shape)


def _by_expert(
    slots: Float[Tensor, "row slot d_model"], chosen: Int[Tensor, "row slot"], count: int
) -> Float[Tensor, "row expert d_model"]:
    index = chosen.long().to(slots.device)[..., None].expand_as(slots)
    return slots.new_zeros(len(slots), count, slots.shape[-1]).scatter_add(1, index, slots)


def through_router(
    router: Any, forward: Callable[..., Any], tap: Tap, count: int, *arguments: Any, **named: Any
) -> Any:
    """The router's choice, made from the logits that `tap` gives back."""
    if not type(router).__module__.startswith("transformers"):
        # A linear layer, perhaps quantised or adapted, whose owner chooses.
        return _tapped(forward(*arguments, **named), tap)
    with _AtLogits(tap, count):
        return forward(*arguments, **named)


def _tapped(logits: Float[Tensor, "*row expert"], tap: Tap) -> Float[Tensor, "*row expert"]:
    return tap(logits.reshape(-1, logits.shape[-1])).view(logits.shape)


class _AtLogits(TorchFunctionMode):
    """A router multiplies and chooses in one step, so its logits are caught as they leave the multiply."""

    def __init__(self, tap: Tap, count: int) -> None:
        super().__init__()
        self.tap, self.count = tap, count

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), named: Any = None) -> Any:
        out = function(*arguments, **named or {})
        return _tapped(out, self.tap) if function in MULTIPLIES and out.shape[-1] == self.count else out
