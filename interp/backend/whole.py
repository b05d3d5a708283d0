"""Whole passes through the bridge, with taps at its hook points, on a batch of texts of one length."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.backend.modules import swapped, unwrapped, users_hooks, with_users_hooks, without_users_hooks
from interp.backend.network import Network
from interp.backend.taps import Misshapen, Taps, apply_taps, tap_features, through_experts, through_router, with_stream
from interp.errors import InputError, warn

# The sites that lie outside the blocks.
OUTER = {"final": "unembed.hook_in", "logits": "unembed.hook_out"}


class SiteError(InputError):
    """A hook point does not give or take what its site is."""


def whole_logits(
    network: Network, tokens: Int[np.ndarray, "text token"], taps: Taps, reads: Sequence[int] | np.ndarray | None = None
) -> Float[Tensor, "read vocab"]:
    """Taps and `reads` count rows through the texts, end to end. A tap's key may also be (a hook's own name, 0)."""
    kept = None if reads is None else torch.as_tensor(reads, dtype=torch.long)
    # Only what is read is unembedded, unless a user's hook may be waiting for all of it.
    narrow = kept is not None and not network.is_hooked
    with _tapped(network, tokens.shape, taps, kept if narrow else None):
        logits = network.bridge(torch.as_tensor(tokens, device=network.device)).flatten(0, 1)
    return (logits if kept is None or narrow else logits[kept.to(logits.device)]).float().to(network.device)


def next_logits(
    network: Network, tokens: Int[np.ndarray, "text token"], taps: Taps, past: Any
) -> tuple[Float[Tensor, "text vocab"], Any]:
    """After `tokens`, which go on from transformers' cache `past`; and the cache with them in it."""
    last = None if network.is_hooked else torch.arange(1, len(tokens) + 1) * tokens.shape[1] - 1
    with _tapped(network, tokens.shape, taps, last):
        out = network.model(torch.as_tensor(tokens, device=network.device), past_key_values=past, use_cache=True)
    logits = out.logits[:, -1] if last is None else out.logits[0]
    return logits.float().to(network.device), out.past_key_values


def after_unembedding(network: Network) -> tuple[float, float | None]:
    """The factor and then the soft cap that the model puts on its logits. NotImplementedError if it does more."""
    probes = torch.tensor([2.0**-20, 2.0**30, -7, 1, 12], device=network.device)
    with network.unhooked():
        found = whole_logits(network, np.zeros((1, 1), int), {("logits", 0): [lambda _: probes[None]]})[0]
    small, large = (found[:2] / probes[:2]).tolist()
    cap = None if large > small / 2 else found[1].item()
    expected = probes * small if cap is None else torch.tanh(probes * small / cap) * cap
    if not torch.allclose(found, expected, rtol=1e-5):
        raise NotImplementedError("it changes its logits by more than a factor and a soft cap")
    return (1.0 if abs(small - 1) < 1e-6 else small), cap


@contextmanager
def _tapped(network: Network, shape: tuple[int, ...], taps: Taps, kept: Tensor | None) -> Iterator[None]:
    streams: dict[int, Tensor] = {}
    fired = set()
    taps = network.after_standing(taps)

    def tap(site: str, layer: int, activation: Tensor) -> Tensor:
        fired.add((site, layer))
        return apply_taps(taps, site, layer, activation)

    def at_point(activation: Tensor, hook: object, site: str, layer: int) -> Tensor:
        own = partial(tap, site, layer)
        if site in network.points:
            return own(activation[0])[None]
        if site in OUTER:
            rows = own(activation.flatten(0, 1))
            return (
                rows[kept.to(rows.device)][None]
                if site == "final" and kept is not None
                else rows.unflatten(0, activation.shape[:2])
            )
        if site == "pattern":
            return _at_pattern(activation, own, (shape[0], network.units(site, layer), shape[1], shape[1]))
        if site == "attn_out" and ("resid_mid", layer) in taps:
            own = partial(with_stream, own, partial(tap, "resid_mid", layer), streams[layer])
        try:
            out = tap_features(own, activation.reshape(shape[0] * shape[1], -1), network.layers[layer].shapes[site])
        except Misshapen:
            raise SiteError(f"its hook gives the shape {list(activation.shape)}") from None
        if site == "resid_pre":
            streams[layer] = out
        return out.reshape(activation.shape)

    places = {place for place in taps if place[0] != "resid_mid"} | ({("final", 0)} if kept is not None else set())
    # hook_resid_mid only feeds the MLP, so the stream is changed through what attention adds.
    places |= {(own, layer) for site, layer in taps if site == "resid_mid" for own in ("resid_pre", "attn_out")}
    with ExitStack() as stack:
        hooks: list[tuple[str, Any]] = []
        for site, layer in sorted(places, key=lambda place: (place[0] in network.points, place)):
            if site in ("router", "expert"):
                stack.enter_context(_in_mixture(network, site, layer, partial(tap, site, layer)))
            else:
                name = site if site in network.points else OUTER.get(site) or network.layers[layer].hooks[site]
                hooks.append((name, partial(at_point, site=site, layer=layer)))
        if network.jitter_seed is not None:
            hooks.insert(
                0, (network.layers[0].hooks["resid_pre"], lambda activation, hook: network.jittering(activation))
            )
        stack.enter_context(as_the_model_runs(network))
        stack.enter_context(network.bridge.hooks(fwd_hooks=hooks))
        yield
    if silent := set(taps) - fired:
        raise SiteError(f"This model never ran the hook at {sorted(silent)[0]}, so it has no effect.")


def _at_pattern(pattern: Float[Tensor, "text head query key"], tap: Any, shape: tuple[int | None, ...]) -> Tensor:
    if pattern.shape != shape:
        raise SiteError(f"its hook gives the shape {list(pattern.shape)}")
    rows = tap(pattern.transpose(1, 2).flatten(0, 1))
    return rows.unflatten(0, (len(pattern), -1)).transpose(1, 2).tril()


def _in_mixture(network: Network, site: str, index: int, tap: Any) -> Any:
    layer = network.layers[index]
    count = layer.shapes[site][0]
    if site == "router":
        return swapped(
            vars(layer.router), "forward", partial(through_router, layer.router, layer.router.forward, tap, count)
        )
    return swapped(vars(layer.experts), "forward", partial(through_experts, layer.experts.forward, tap, count))


@contextmanager
def as_the_model_runs(network: Network) -> Iterator[None]:
    """Without dropout, and with what the bridge would pass by: it calls some of the model's modules by their parts."""
    ran = set()
    with ExitStack() as stack:
        stack.enter_context(network.evaluating())
        for joint, columns in network.bypassed_joints():
            for context in joint.rejoined(columns):
                stack.enter_context(context)
        hooked = [module for module in network.own_modules if users_hooks(module)] if network.is_hooked else []
        for module in hooked:
            wrapper = network.wrappers.get(module)
            if wrapper is None:
                stack.enter_context(module.register_forward_pre_hook(lambda module, _: ran.add(module)))
                continue
            ran.add(module)
            for context in [*with_users_hooks(wrapper, module), *without_users_hooks([module])]:
                stack.enter_context(context)
        yield
    if skipped := [module for module in hooked if module not in ran]:
        warn(
            f"A hook on a {type(unwrapped(skipped[0])).__name__} never ran, since the bridge does not call that module."
        )
