"""Taps: functions that read or change a site's activations while a batch runs.

A tap gets an activation whose first axis is the row, with one row for each token of the batch. At a site with units,
the second axis is the unit. It returns the activation to go on with. A tap that changes nothing must return the very
tensor that it got, which lets its caller skip the work of writing it back.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.overrides import TorchFunctionMode

Tap = Callable[[Tensor], Tensor]
# The taps to apply, in order, at each (site, layer).
Taps = Mapping[tuple[str, int], Sequence[Tap]]


class Misshapen(ValueError):
    """An activation does not have its site's width."""


def apply_taps(taps: Taps, site: str, layer: int, activation: Tensor) -> Tensor:
    for tap in taps.get((site, layer), ()):
        activation = tap(activation)
    return activation


def tap_features(tap: Tap, rows: Float[Tensor, "row feature"], shape: tuple[int, ...]) -> Float[Tensor, "row feature"]:
    """Apply a tap to a module's flat features, which it sees in the `shape` of its site."""
    if len(shape) == 2 and rows.shape[1] == 2 * math.prod(shape):
        # Gated attention puts each head's gate after its query.
        queries, gates = rows.unflatten(1, (shape[0], 2, -1)).unbind(2)
        tapped = tap(queries)
        return rows if tapped is queries else torch.stack([tapped, gates], dim=2).flatten(1)
    if rows.shape[1] != math.prod(shape):
        raise Misshapen(f"{rows.shape[1]} features do not have the shape {list(shape)}")
    shaped = rows.unflatten(1, shape)
    tapped = tap(shaped)
    return rows if tapped is shaped else tapped.flatten(1)


def with_stream(added_tap: Tap, stream_tap: Tap, stream: Tensor, added: Tensor) -> Tensor:
    """Tap what is `added` to the residual stream, and then the sum. Return what to add.

    No module returns the sum, so a change to it is made by adding that much more.
    """
    added = added_tap(added)
    total = stream.to(added.device) + added
    tapped = stream_tap(total)
    return added if tapped is total else added + (tapped - total)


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
