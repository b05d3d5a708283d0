"""The model's own layers, run on a flat list of rows from many texts. Only attention is ours.

They run in a copy of the model that shares its weights, so the bridge stays as it is. In the copy, the modules
at which the bridge has its hook points are wrapped with taps. A batch's state belongs to its thread.
"""

import math
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from interp.backend.anatomy import Layer
from interp.backend.attention import Mask, Rule
from interp.backend.lanes import stop_if_abandoned
from interp.backend.linear import Linear, speed_up
from interp.backend.modules import copied, unwrapped
from interp.backend.network import Network
from interp.backend.taps import Taps, apply_taps, tap_features, through_experts, through_router, with_stream
from interp.backend.unembedding import Unembedding, scale_and_cap

IMPLEMENTATION = "interp_replay"
OUTSIDE_THE_INTERFACE = "its attention does not go through transformers' attention interface"
# The steps of a block that a row may be spared, in order.
ATTENTION, ATTENTION_OUTPUT, MLP, MLP_OUTPUT = range(N_STEPS := 4)
# By layer and step: how many leading rows need it, or which ones. The others get zeros.
NeededRows = Mapping[tuple[int, int], int | Int[Tensor, " row"]]
Forward = Callable[..., Any]


class Attend(Protocol):
    """Decides which earlier tokens each row sees."""

    def __call__(self, rule: Rule, q: Tensor, k: Tensor, v: Tensor) -> Float[Tensor, "row head d_head"]: ...

    def mix(self, layer: int, mixer: Forward, x: Float[Tensor, "row d_model"]) -> Float[Tensor, "row d_model"]: ...


@dataclass
class _Batch:
    """`stream` holds the rows that have joined, of `size` in all; None stands for the embeddings of them all."""

    size: int
    attend: Attend
    taps: Taps
    needed: NeededRows
    stream: Tensor | None
    layer: int = 0
    attended: set[int] = field(default_factory=set)
    final: Tensor | None = None

    def tap(self, site: str, x: Tensor) -> Tensor:
        return apply_taps(self.taps, site, self.layer, x)

    def has(self, site: str) -> bool:
        return (site, self.layer) in self.taps

    @property
    def rows(self) -> int:
        return self.size if self.stream is None else self.stream.shape[0]


_BATCH: ContextVar[_Batch] = ContextVar("batch")


class Stack:
    """Raises NotImplementedError, with the reason, for a network that cannot be replayed."""

    def __init__(self, network: Network) -> None:
        if network.bridge.compatibility_mode:
            raise NotImplementedError("the bridge is in compatibility mode")
        self.network = network
        self._copies: dict[nn.Module, nn.Module] = {}
        configs: dict[int, Any] = {}
        self._model = copied(network.model, self._copies, configs)
        for config in configs.values():
            config._attn_implementation_internal = IMPLEMENTATION
            vars(config).update(_output_attentions=False, output_hidden_states=False, output_router_logits=False)
        routers = {
            self._copies[part]
            for layer in network.layers
            if layer.router is not None
            for part in layer.router.modules()
        }
        for module in self._copies.values():
            if module not in routers:
                speed_up(module)
        head = self._copy(network.bridge.unembed)
        self.unembedding = Unembedding(Linear.of(head, network.dtype, network.device), *scale_and_cap(network))
        _wrap(head, _keep_final)
        # What each block gives back after the stream, which its stand-in must give too while it has no rows.
        self._extras: dict[int, tuple[None, ...] | None] = {}
        for index, layer in enumerate(network.layers):
            self._add_taps(layer)
            _wrap(self._copy(layer.block), partial(self._block, index))

    @property
    def longest(self) -> float:
        """Beyond so many tokens or rows, the model treats a position by the length of its batch."""
        config = self.network.config
        rope = getattr(config, "rope_parameters", None) or {}
        limits = [rope.get("original_max_position_embeddings") if rope.get("rope_type") == "longrope" else None]
        limits += [config.floor_scale - 1] if getattr(config, "attn_temperature_tuning", False) else []
        return min(filter(None, limits), default=math.inf)

    def forward(
        self,
        tokens: Int[np.ndarray, " row"],
        positions: Int[np.ndarray, " row"],
        attend: Attend,
        taps: Taps,
        needed: NeededRows,
        start_empty: bool = False,
    ) -> Float[Tensor, "row d_model"]:
        """What the unembedding reads. Unless the tokens are `embedded`, taps must add the stream's rows."""
        network = self.network
        ids, places = torch.as_tensor(np.stack([tokens, positions])[:, None], device=network.device)
        empty = None if not start_empty else torch.empty(0, network.d_model, dtype=network.dtype, device=network.device)
        token = _BATCH.set(batch := _Batch(len(tokens), attend, network.after_standing(taps), needed, empty))
        try:
            # Without a mask, transformers would take every jump in the positions for the start of a text.
            self._model(input_ids=ids, position_ids=places, attention_mask=torch.ones_like(ids), use_cache=False)
        except (TypeError, AttributeError) as error:
            if Mask.__name__ in str(error):
                raise NotImplementedError(OUTSIDE_THE_INTERFACE) from error
            raise
        finally:
            _BATCH.reset(token)
        if batch.final is None:
            raise NotImplementedError("it does not call its unembedding")
        return batch.final.to(network.device)

    def _copy(self, component: Any) -> nn.Module:
        if (module := unwrapped(component)) not in self._copies:
            raise NotImplementedError(f"the bridge's {type(module).__name__} is not one of the model's own modules")
        return self._copies[module]

    def _block(self, index: int, forward: Forward, *arguments: Any, **named: Any) -> Any:
        stop_if_abandoned()
        batch = _BATCH.get()
        incoming, *rest = arguments or [named.pop("hidden_states")]
        batch.layer = index
        x = batch.stream = batch.tap(
            "resid_pre", self.network.with_jitter(incoming[0]) if batch.stream is None else batch.stream
        )
        if len(x):
            if len(x) < batch.size:
                rest, named = (
                    _cut(rest, batch.size, len(x)),
                    dict(zip(named, _cut(list(named.values()), batch.size, len(x)), strict=True)),
                )
            out = forward(x[None], *rest, **named)
            self._extras[index] = (None,) * (len(out) - 1) if isinstance(out, tuple) else None
            x = _first(out)[0]
            if index not in batch.attended and self.network.layers[index].part("attn") is not None:
                raise NotImplementedError(OUTSIDE_THE_INTERFACE)
        batch.stream = batch.tap("resid_post", x)
        out = batch.stream[None] if len(batch.stream) == batch.size else incoming
        return out if (extras := self._extras[index]) is None else (out, *extras)

    def _add_taps(self, layer: Layer) -> None:
        """Each wrapper goes around the earlier ones, so that a tap sees every row, and a module only those needed."""
        places, shapes = layer.ports, layer.shapes
        projections: dict[str, tuple[Any, Tensor | None]] = {
            site: (self._copies.get(places[site].module), None) for site in "qkv" if site in shapes
        }
        inputs = [
            self._copies.get(unwrapped(layer.part("mlp", name))) for name in ("gate", "in", "dense_gate", "dense_in")
        ]
        for joint in layer.joints:
            if (columns := self.network.columns(joint)) is None:
                raise NotImplementedError("the bridge's parts of a joint projection differ from the model's")
            if len(columns) == 3:
                projections = {site: (self._copy(joint.module), own) for site, own in zip("qkv", columns, strict=True)}
            else:
                inputs.append(self._copy(joint.module))
        if any(module is None for module, _ in projections.values()):
            raise NotImplementedError("the bridge's q, k and v are not the model's own modules")

        steps = {module: ATTENTION for module, _ in projections.values()}
        steps |= {self._copy(places["head"].component): ATTENTION_OUTPUT} if "head" in shapes else {}
        if "neuron" in shapes:
            steps |= dict.fromkeys(inputs, MLP) | {self._copy(places["neuron"].component): MLP_OUTPUT}
        for module, step in steps.items():
            if module is not None:
                _wrap(module, partial(_where_needed, step))
        if "mlp_in" in shapes and places["mlp_in"].component is layer.part("mlp"):
            _wrap(self._copy(layer.part("mlp")), _mlp)
        for mixer in layer.mixers:
            if len(layer.mixers) > 1:
                raise NotImplementedError("a block has several recurrent mixers")
            _wrap(self._copy(mixer), partial(_mixer, layer.part("attn") is None and "attn_out" in shapes))

        for site, (module, outputs) in projections.items():
            _wrap(module, partial(_tap_output, site, shapes[site], outputs, 1.0))
        for site in ("head", "attn_out", "neuron", "mlp_out", "attn_in", "mlp_in"):
            if site in shapes and (place := places.get(site)):
                tap = (
                    partial(_tap_input, site, shapes[site])
                    if place.side == "in"
                    else partial(_tap_output, site, shapes[site], None, place.scale)
                )
                _wrap(self._copy(place.component), tap)
        if "router" in shapes:
            _wrap(
                router := self._copy(layer.router),
                partial(_in_mixture, "router", partial(through_router, router), shapes["router"][0]),
            )
        if "expert" in shapes:
            _wrap(self._copy(layer.experts), partial(_in_mixture, "expert", through_experts, shapes["expert"][0]))


def _wrap(module: Any, wrapper: Forward) -> None:
    vars(module)["forward"] = partial(wrapper, module.forward)


def _first(out: Any) -> Tensor:
    return out[0] if isinstance(out, tuple) else out


def _with_first(out: Any, x: Tensor) -> Any:
    return (x, *out[1:]) if isinstance(out, tuple) else x


def _cut(value: Any, size: int, rows: int) -> Any:
    """A block's argument, such as its rotary tables, for the first `rows` of `size`."""
    if isinstance(value, tuple | list):
        return type(value)(_cut(own, size, rows) for own in value)
    if not isinstance(value, Tensor) or size not in value.shape:
        return value
    return value.narrow(1 if value.shape[:2] == (1, size) else value.ndim - 1, 0, rows)


def _keep_final(forward: Forward, x: Float[Tensor, "1 row d_model"]) -> Tensor:
    _BATCH.get().final = x[0]
    return x[..., :1]


def _where_needed(step: int, forward: Forward, x: Float[Tensor, "*text row in"], *rest: Any, **named: Any) -> Any:
    batch = _BATCH.get()
    needed, rows = batch.needed.get((batch.layer, step)), x.shape[-2]
    # Inside an MLP that has been given only some rows, there is nothing more to spare.
    if needed is None or rows != batch.rows or rest or named:
        return forward(x, *rest, **named)
    if isinstance(needed, int):
        # One row is run even where none is needed, since not every module takes none.
        out = forward(x[..., : max(needed, 1), :])
        return _with_first(out, nn.functional.pad(_first(out), (0, 0, 0, rows - max(needed, 1))))
    needed = needed.to(x.device)
    some = _first(out := forward(x.index_select(-2, needed)))
    whole = some.new_zeros(*some.shape[:-2], rows, some.shape[-1])
    return _with_first(out, whole.index_copy_(-2, needed.to(some.device), some))


def _mlp(forward: Forward, *arguments: Any, **named: Any) -> Any:
    if not arguments or any(map(_BATCH.get().has, ("neuron", "router", "expert"))):
        return forward(*arguments, **named)
    return _where_needed(MLP_OUTPUT, forward, *arguments, **named)


def _mixer(is_the_attention: bool, forward: Forward, *arguments: Any, **named: Any) -> Any:
    """A recurrent mixer gets each row's whole text, and nothing else: the rest is masks and caches."""
    batch, outs = _BATCH.get(), []
    x, *rest = arguments or [named.pop("hidden_states")]

    def mixer(texts: Float[Tensor, "text token d_model"]) -> Float[Tensor, "text token d_model"]:
        outs.append(
            forward(texts, *[None] * len(rest), **{k: v if isinstance(v, bool) else None for k, v in named.items()})
        )
        return _first(outs[-1])

    needed = batch.needed.get((batch.layer, ATTENTION), batch.rows) if is_the_attention else batch.rows
    mixed = batch.attend.mix(batch.layer, mixer, batch.tap("mixed", x[0])[: max(needed, 1)])
    return _with_first(outs[0], nn.functional.pad(mixed, (0, 0, 0, batch.rows - len(mixed)))[None])


def _tap_input(site: str, shape: tuple[int, ...], forward: Forward, *arguments: Any, **named: Any) -> Any:
    if not (batch := _BATCH.get()).has(site):
        return forward(*arguments, **named)
    x, *rest = arguments or [named["hidden_states"]]
    x = tap_features(partial(batch.tap, site), x.reshape(batch.rows, -1), shape).view(x.shape)
    return forward(x, *rest, **named) if arguments else forward(**named | {"hidden_states": x})


def _tap_output(
    site: str,
    shape: tuple[int, ...],
    columns: Tensor | None,
    scale: float,
    forward: Forward,
    *arguments: Any,
    **named: Any,
) -> Any:
    out, batch = forward(*arguments, **named), _BATCH.get()
    tap: Any = partial(batch.tap, site)
    if site == "attn_out" and batch.has("resid_mid") and batch.stream is not None:
        tap = partial(with_stream, tap, partial(batch.tap, "resid_mid"), batch.stream)
    elif not batch.has(site):
        return out
    rows = _first(out).reshape(batch.rows, -1)
    own = rows if columns is None else rows.index_select(1, columns := columns.to(rows.device))
    own = own if scale == 1 else own * scale
    if (new := tap_features(tap, own, shape)) is own:
        return out
    new = new if scale == 1 else new / scale
    return _with_first(out, (new if columns is None else rows.index_copy(1, columns, new)).view(_first(out).shape))


def _in_mixture(site: str, through: Forward, count: int, forward: Forward, *arguments: Any, **named: Any) -> Any:
    if not (batch := _BATCH.get()).has(site):
        return forward(*arguments, **named)
    return through(forward, partial(batch.tap, site), count, *arguments, **named)


def _attention(
    module: nn.Module,
    query: Float[Tensor, "1 head row d_head"],
    key: Float[Tensor, "1 kv row d_head"],
    value: Float[Tensor, "1 kv row d_value"],
    attention_mask: Mask | None = None,
    **named: Any,
) -> tuple[Float[Tensor, "1 row head d_value"], None]:
    batch = _BATCH.get()
    batch.attended.add(batch.layer)
    if not isinstance(attention_mask, Mask):
        raise NotImplementedError("it makes attention masks of its own")
    scale = query.shape[-1] ** -0.5 if named.get("scaling") is None else named["scaling"]
    pattern = partial(batch.tap, "pattern") if batch.has("pattern") else None
    rule = Rule(batch.layer, attention_mask, scale, named.get("softcap"), named.get("s_aux"), pattern)
    q, k, v = (x[0].transpose(0, 1) for x in (query, key, value))
    rows = max(int(batch.needed.get((batch.layer, ATTENTION), len(q))), 1)
    z = batch.attend(rule, q[:rows], batch.tap("keys", k)[:rows], batch.tap("values", v)[:rows])
    return (z if rows == len(q) else nn.functional.pad(z, (0, 0, 0, 0, 0, len(q) - rows)))[None], None


def _mask(mask_function: Forward, local_size: int | None = None, device: Any = "cpu", **_: Any) -> Mask:
    return Mask(mask_function if local_size or mask_function.__name__ != "causal_mask_function" else None, device)


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, _mask)
