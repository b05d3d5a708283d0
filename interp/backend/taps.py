"""Taps: functions that read or change a site's activations while a batch runs.

A tap gets an activation whose first axis is the row, with one row for each token of the batch. At a site with units,
the second axis is the unit. It returns the activation to go on with. A tap that changes nothing must return the very
tensor that it got, which lets its caller skip the work of writing it back.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from torch.overrides import TorchFunctionMode

from interp.backend.sites import ENCODER, in_encoder

Tap = Callable[[Tensor], Tensor]
# A site's name and a layer. Besides users' sites there are some of our own, such as FINAL.
Location = tuple[str, int]
# The taps to apply, in order, at each location.
Taps = Mapping[Location, Sequence[Tap]]
# What the unembedding reads.
FINAL: Location = ("final", 0)
_MULTIPLIES = (torch.nn.functional.linear, torch.matmul, Tensor.matmul, Tensor.__matmul__)


class Misshapen(ValueError):
    """An activation does not have its site's width."""


class PassStopped(Exception):
    """Ends a pass whose later layers are not wanted."""


def stopping_after(taps: Taps) -> Taps:
    """Add a tap that ends the pass with `PassStopped` after the last layer that is tapped."""
    in_decoder = [layer for site, layer in taps if not in_encoder(site)]
    last = ("resid_post", max(in_decoder)) if in_decoder else (f"{ENCODER}resid_post", max(layer for _, layer in taps))
    return chained(taps, {last: [_stop_the_pass]})


def _stop_the_pass(activation: Tensor) -> Tensor:
    raise PassStopped


def chained(*tables: Taps) -> Taps:
    """Join tables of taps. At each location, the taps of an earlier table go first."""
    joined: dict[Location, list[Tap]] = {}
    for table in tables:
        for location, taps in table.items():
            joined.setdefault(location, []).extend(taps)
    return joined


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


def through_experts(forward: Callable[..., Tensor], tap: Tap, n_experts: int, *arguments: Any, **named: Any) -> Tensor:
    """Run a mixture's experts, and tap each one's weighted output before they are summed. An idle one gives zeros.

    The module returns only the sum, so each row is passed to it once for each of its chosen experts.
    """
    x, chosen, weights = *arguments, *named.values()
    rows = x.reshape(-1, x.shape[-1]).repeat_interleave(chosen.shape[1], dim=0)
    by_choice = forward(rows, chosen.reshape(-1, 1), weights.reshape(-1, 1)).view(*chosen.shape, -1)
    index = chosen.long().to(by_choice.device)[..., None].expand_as(by_choice)
    by_expert = by_choice.new_zeros(len(chosen), n_experts, by_choice.shape[-1]).scatter_add(1, index, by_choice)
    return tap(by_expert).sum(1).view(x.shape)


def through_router(
    router: Any, forward: Callable[..., Any], tap: Tap, n_experts: int, *arguments: Any, **named: Any
) -> Any:
    """Run a mixture's router, and tap its logits before the experts are chosen by them."""
    if not type(router).__module__.startswith("transformers"):
        # It is a linear layer, perhaps quantised or adapted, and its parent module chooses.
        return _tap_logits(forward(*arguments, **named), tap)
    with _TapAtMultiply(tap, n_experts):
        return forward(*arguments, **named)


def _tap_logits(logits: Float[Tensor, "*row expert"], tap: Tap) -> Float[Tensor, "*row expert"]:
    return tap(logits.reshape(-1, logits.shape[-1])).view(logits.shape)


class _TapAtMultiply(TorchFunctionMode):
    """transformers' routers multiply and choose in one step, so their logits are caught as they leave the multiply."""

    def __init__(self, tap: Tap, n_experts: int) -> None:
        super().__init__()
        self.tap, self.n_experts = tap, n_experts

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), named: Any = None) -> Any:
        out = function(*arguments, **named or {})
        return _tap_logits(out, self.tap) if function in _MULTIPLIES and out.shape[-1] == self.n_experts else out
