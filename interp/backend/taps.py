"""Taps: functions that read or change a site's activations while a batch runs.

A tap gets an activation whose first axis is the row, with one row for each token of the batch. At a site with units,
the second axis is the unit. It returns the activation to go on with. A tap that changes nothing must return the very
tensor that it got, which lets its caller skip the work of writing it back.
"""

import math
from collections.abc import Callable, Mapping, Sequence

import torch
from jaxtyping import Float
from torch import Tensor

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
