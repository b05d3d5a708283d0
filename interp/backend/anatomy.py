"""Where in a block each site lies, found from the bridge's map of the model. No model family is named here.

A *component* is what TransformerLens puts in place of one of the model's modules. It has a hook point at its input
and one at its output. A *mixer* carries information between tokens without attention, as Mamba's layers do.
"""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from transformer_lens.hook_points import HookPoint

from interp.backend.joints import ColumnNumbers, Joint
from interp.backend.linear import features
from interp.backend.modules import is_component, unwrapped
from interp.backend.sites import HOOKS

MIXERS = ("linear_attn", "mamba", "mixer", "ssm", "conv")
# The sites that are as wide as the residual stream.
STREAM_WIDE = ("resid_pre", "attn_in", "attn_out", "mlp_in", "mlp_out", "resid_post")
# By site, the shape of one token's activation.
Shapes = dict[str, tuple[int, ...]]


class Port(NamedTuple):
    """The input or the output of a component, or some `columns` of it, times `scale`. `side` is "in" or "out"."""

    component: Any
    side: str
    scale: float = 1.0
    columns: ColumnNumbers | None = None

    @property
    def module(self) -> Any:
        return unwrapped(self.component)


@dataclass(frozen=True, eq=False)
class Layer:
    """The parts and sites of one block. It has the sites in `shapes`.

    A site is tapped at its entry of `ports` in the model's modules, and at its entry of `hooks` in the bridge.
    Besides users' sites there are `attn_in` and `mlp_in`, which are what attention and the MLP read, after any norm.
    """

    block: Any
    ports: dict[str, Port]
    shapes: Shapes
    hooks: dict[str, str] = field(default_factory=dict)
    mixers: Sequence[Any] = ()
    joints: Sequence[Joint] = ()
    router: Any = None
    experts: Any = None

    def part(self, *path: str) -> Any:
        """Return the component at that path, as in `part("mlp", "in")`, or None."""
        return _part(self.block, *path)

    @property
    def joint_qkv(self) -> Joint | None:
        return next((joint for joint in self.joints if len(joint.parts) == 3), None)

    @property
    def kind(self) -> tuple[object, ...]:
        """A value that is equal for blocks that are built alike."""
        return tuple(self.shapes.items()), tuple(type(unwrapped(child)) for child in self.block.children())


def _part(component: Any, *path: str) -> Any:
    for name in path:
        component = None if component is None else component._modules.get(name)
    return component if is_component(component) else None


def layer_of(bridge: Any, index: int, points: Mapping[str, HookPoint], parallel: bool) -> Layer:
    block, cfg = bridge.blocks[index], bridge.cfg
    attn, mlp = _part(block, "attn"), _part(block, "mlp")
    candidates = (_part(block, name) for name in MIXERS)
    mixers = [mixer for mixer in candidates if mixer is not None and mixer.original_component is not None]
    hooks, ports = _hooks_and_ports(block, f"blocks.{index}.", points, mixers)

    shapes: Shapes = {site: (cfg.d_model,) for site in hooks if site in STREAM_WIDE}
    if "attn_out" in shapes and "mlp_out" in shapes and not parallel:
        shapes["resid_mid"] = (cfg.d_model,)
    shapes |= _attention_shapes(attn, ports, cfg.n_heads)
    if "pattern" in hooks:
        shapes["pattern"] = shapes.get("head", (cfg.n_heads,))[:1]
    # In a mixture of experts, the bridge gives the neurons' name to the output of the whole MLP.
    down = ports.get("neuron")
    if down and down.side == "in" and features(down.module):
        shapes["neuron"] = features(down.module)[:1]
    router, experts = _router_and_experts(unwrapped(mlp))
    if router is not None:
        n_experts = len(router.weight) if features(router) is None else features(router)[1]
        shapes["router"] = (n_experts,)
        if experts is not None:
            shapes["expert"] = (n_experts, cfg.d_model)
    joints = Joint.find(attn, "qkv", shapes.get("k", (1,))[0]), Joint.find(mlp, ("gate", "in"))
    return Layer(block, ports, shapes, hooks, mixers, [joint for joint in joints if joint], router, experts)


def _hooks_and_ports(
    block: Any, prefix: str, points: Mapping[str, HookPoint], mixers: Sequence[Any]
) -> tuple[dict[str, str], dict[str, Port]]:
    hooks = {site: prefix + hook for site, hook in HOOKS.items() if prefix + hook in points}
    port_of_point = _ports_by_hook_point(block)
    ports = {site: port_of_point[points[name]] for site, name in hooks.items() if points[name] in port_of_point}
    # Some families scale what attention and the MLP add to the residual stream.
    if hasattr(block, "residual_contribution_scale"):
        if "attn_out" in hooks:
            ports["attn_out"] = Port(
                _part(block, block.scaled_attn_submodule), "out", block.residual_contribution_scale
            )
        if "mlp_out" in hooks:
            ports["mlp_out"] = Port(_part(block, block.scaled_mlp_submodule), "out", block.mlp_contribution_scale)

    # The remaining sites have no usual name, so their hook points are found from their components.
    name_of_point = {point: name for name, point in points.items() if name.startswith(prefix)}

    def add(site: str, component: Any, side: str) -> None:
        if component is not None and (name := name_of_point.get(getattr(component, f"hook_{side}"))):
            hooks[site], ports[site] = name, Port(component, side)

    attention_or_mixers = [part for part in (_part(block, "attn"), *mixers) if part is not None]
    if len(attention_or_mixers) == 1:
        if "attn_out" not in hooks:
            add("attn_out", attention_or_mixers[0], "out")
        add("attn_in", attention_or_mixers[0], "in")
    mlp = _part(block, "mlp")
    # Some blocks hold the MLP's projections themselves, and never call the bridge's MLP.
    is_called = any(child is mlp for child in unwrapped(block).modules())
    add("mlp_in", mlp if is_called else _part(mlp, "in"), "in")
    return hooks, ports


def _ports_by_hook_point(component: Any) -> dict[HookPoint, Port]:
    ports = {}
    for name, child in component._modules.items():
        if name in ("hook_in", "hook_out"):
            ports[child] = Port(component, name.removeprefix("hook_"))
        elif is_component(child):
            ports |= _ports_by_hook_point(child)
    return ports


def _attention_shapes(attn: Any, ports: dict[str, Port], n_heads: int) -> Shapes:
    if "head" not in ports or not features(ports["head"].module):
        return {}
    width = features(ports["head"].module)[0]
    stated = (getattr(unwrapped(attn), name, None) for name in ("v_head_dim", "head_dim", "head_size"))
    d_head = next(filter(None, stated), width // n_heads)
    shapes: Shapes = {"head": (width // d_head, d_head)}
    if all(site in ports and features(ports[site].module) for site in "qkv"):
        shapes["q"] = shapes["head"]
        shapes |= {site: (features(ports[site].module)[1] // d_head, d_head) for site in "kv"}
    return shapes


def _router_and_experts(mlp: Any) -> tuple[Any, Any]:
    """The experts can be tapped only if they are called with the rows, each row's chosen experts, and their weights."""
    children = {name: unwrapped(child) for name, child in getattr(mlp, "_modules", {}).items()}
    router, experts = children.get("gate", children.get("router")), children.get("experts")
    if experts is None or getattr(router, "weight", None) is None:
        return None, None
    without_adapter = getattr(experts, "base_layer", experts)
    return router, experts if len(inspect.signature(type(without_adapter).forward).parameters) == 4 else None
