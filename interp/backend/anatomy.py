"""Where in a block each site lies, from the bridge's map of the model. No family is named here."""

import inspect
from dataclasses import dataclass
from typing import Any, NamedTuple

from transformer_lens.hook_points import HookPoint

from interp.backend.joints import Joint
from interp.backend.linear import features
from interp.backend.modules import is_component, unwrapped
from interp.backend.sites import HOOKS

# What a block may have in place of attention, or beside it, to carry anything between tokens.
MIXERS = ("linear_attn", "mamba", "mixer", "ssm", "conv")


class Place(NamedTuple):
    """The input or the output of one of the bridge's components, times `scale`."""

    component: Any
    side: str
    scale: float = 1.0

    @property
    def module(self) -> Any:
        return unwrapped(self.component)


@dataclass(frozen=True, eq=False)
class Layer:
    """The parts and sites of one block.

    `hooks`, `places` and `shapes` go by site; a shape is that of one token's activation.

    Besides users' sites there are `attn_in` and `mlp_in`: what attention and the MLP read, after any norm.
    """

    block: Any
    hooks: dict[str, str]
    places: dict[str, Place]
    shapes: dict[str, tuple[int, ...]]
    mixers: list[Any]
    joints: list[Joint]
    router: Any
    experts: Any

    def part(self, *path: str) -> Any:
        """The component of that name, or None."""
        return _part(self.block, *path)

    @property
    def kind(self) -> tuple[object, ...]:
        """Equal for blocks that are built alike."""
        return tuple(self.shapes.items()), tuple(type(unwrapped(child)) for child in self.block.children())


def _part(component: Any, *path: str) -> Any:
    for name in path:
        component = None if component is None else component._modules.get(name)
    return component if is_component(component) else None


def layer_of(bridge: Any, index: int, points: dict[str, HookPoint], parallel: bool) -> Layer:
    block, cfg = bridge.blocks[index], bridge.cfg
    attn, mlp = _part(block, "attn"), _part(block, "mlp")
    mixers = [
        mixer for name in MIXERS if (mixer := _part(block, name)) is not None and mixer.original_component is not None
    ]
    hooks = {site: name for site, hook in HOOKS.items() if (name := f"blocks.{index}.{hook}") in points}
    owners = _owners(block)
    places = {site: owners[id(points[name])] for site, name in hooks.items() if id(points[name]) in owners}
    if hasattr(block, "residual_contribution_scale"):
        for site, name, scale in (
            ("attn_out", block.scaled_attn_submodule, block.residual_contribution_scale),
            ("mlp_out", block.scaled_mlp_submodule, block.mlp_contribution_scale),
        ):
            places |= {site: Place(_part(block, name), "out", scale)} if site in hooks else {}

    names = {id(point): name for name, point in points.items() if name.startswith(f"blocks.{index}.")}

    def add(site: str, component: Any, side: str) -> None:
        if component is not None and id(point := getattr(component, f"hook_{side}")) in names:
            hooks[site], places[site] = names[id(point)], Place(component, side)

    carriers = [own for own in (attn, *mixers) if own is not None]
    if "attn_out" not in hooks and len(carriers) == 1:
        add("attn_out", carriers[0], "out")
    add("attn_in", carriers[0] if len(carriers) == 1 else None, "in")
    add("mlp_in", mlp if _is_a_module_of_its_own(mlp, block) else _part(mlp, "in"), "in")

    shapes: dict[str, tuple[int, ...]] = {
        site: (cfg.d_model,) for site in hooks if site.endswith(("_pre", "_post", "_in", "_out"))
    }
    if "attn_out" in shapes and "mlp_out" in shapes and not parallel:
        shapes["resid_mid"] = (cfg.d_model,)
    shapes |= _attention_shapes(attn, places, cfg)
    if "pattern" in hooks:
        shapes["pattern"] = shapes.get("head", (cfg.n_heads,))[:1]
    # For a mixture of experts, the bridge gives the name of the neurons to the whole MLP's output.
    if (down := places.get("neuron")) and down.side == "in" and (sizes := features(down.module)):
        shapes["neuron"] = sizes[:1]
    router, experts = _mixture(unwrapped(mlp))
    if router is not None:
        count = len(router.weight) if features(router) is None else features(router)[1]
        shapes |= {"router": (count,)} | ({} if experts is None else {"expert": (count, cfg.d_model)})
    found = Joint.find(attn, "qkv", shapes.get("k", (1,))[0]), Joint.find(mlp, ("gate", "in"))
    return Layer(block, hooks, places, shapes, mixers, [joint for joint in found if joint], router, experts)


def _is_a_module_of_its_own(component: Any, block: Any) -> bool:
    return component is not None and any(child is component for child in unwrapped(block).modules())


def _owners(component: Any) -> dict[int, Place]:
    """By a hook point's id: the component whose input or output it is."""
    found = {}
    for name, child in component._modules.items():
        if name in ("hook_in", "hook_out"):
            found[id(child)] = Place(component, name.removeprefix("hook_"))
        elif is_component(child):
            found |= _owners(child)
    return found


def _attention_shapes(attn: Any, places: dict[str, Place], cfg: Any) -> dict[str, tuple[int, ...]]:
    if "head" not in places or not (out := features(places["head"].module)):
        return {}
    sizes = (getattr(unwrapped(attn), name, None) for name in ("v_head_dim", "head_dim", "head_size"))
    width = next(filter(None, sizes), out[0] // cfg.n_heads)
    shapes: dict[str, tuple[int, ...]] = {"head": (out[0] // width, width)}
    projected = {name: features(places[name].module) for name in "qkv" if name in places}
    if len(projected) == 3 and all(projected.values()):
        shapes["q"] = shapes["head"]
        shapes |= {name: (projected[name][1] // width, width) for name in "kv"}
    return shapes


def _mixture(mlp: Any) -> tuple[Any, Any]:
    """The router, and the experts if they take the rows with each one's chosen experts and their weights."""
    children = {name: unwrapped(child) for name, child in getattr(mlp, "_modules", {}).items()}
    router = children.get("gate", children.get("router"))
    if children.get("experts") is None or getattr(router, "weight", None) is None:
        return None, None
    experts = children["experts"]
    own = getattr(experts, "base_layer", experts)
    return router, experts if len(inspect.signature(type(own).forward).parameters) == 4 else None
