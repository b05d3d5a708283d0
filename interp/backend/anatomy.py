"""Where in a block each site lies, found from the bridge's map of the model. No model family is named here.

A *component* is what TransformerLens puts in place of one of the model's modules. It has a hook point at its input
and one at its output. A *mixer* carries information between tokens without attention, as Mamba's layers do.

A *joint* projection is one matrix in the model that the bridge shows as several *parts*, as GPT-2's for q, k and v. The
bridge gives each part a copy of its share of the weights, which are some *columns* of the matrix's output.
"""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from transformer_lens.hook_points import HookPoint

from interp.backend.linear import features, is_plain, matrix_of
from interp.backend.modules import all_of, is_altered, is_component, swapped, unwrapped
from interp.backend.sites import HOOKS

ColumnNumbers = Int[Tensor, " out"]
MIXERS = ("linear_attn", "mamba", "mixer", "ssm", "conv")
# The sites that are as wide as the residual stream.
STREAM_WIDE = ("resid_pre", "attn_in", "attn_out", "mlp_in", "mlp_out", "resid_post")
# By site, the shape of one token's activation.
Shapes = dict[str, tuple[int, ...]]


class JointPart(nn.Module):
    """Some outputs of a joint projection. It takes the place of the bridge's copy of their weights."""

    joint: Any
    columns: ColumnNumbers
    # By "weight" and "bias": the copy that was handed out, and what it held then.
    copies: dict[str, tuple[Tensor, Tensor]]

    def __init__(self, joint: nn.Module, columns: ColumnNumbers) -> None:
        super().__init__()
        # Plain assignment would make the projection a child of this module, and the model has it already.
        vars(self).update(joint=joint, columns=columns, copies={})
        self.in_features, self.out_features = features(joint)[0], len(columns)

    @property
    def weight(self) -> Float[Tensor, "out in"]:
        return self._share_of("weight", matrix_of(self.joint))

    @property
    def bias(self) -> Float[Tensor, " out"] | None:
        return None if self.joint.bias is None else self._share_of("bias", self.joint.bias.detach())

    @torch.inference_mode(False)
    def _share_of(self, name: str, whole: Tensor) -> Tensor:
        """Return a view if the columns lie side by side. Otherwise return a copy, after writing back its edits."""
        columns = self.columns
        if int(columns[-1] - columns[0]) + 1 == len(columns):
            return whole[int(columns[0]) : int(columns[-1]) + 1]
        if whole.is_meta:
            return whole[columns]
        copy, before = self.copies.get(name, (None, whole))
        if copy is None or (copy.dtype, copy.device) != (whole.dtype, whole.device):
            copy = whole[columns]
        else:
            if not torch.equal(copy, before):
                whole[columns] = torch.where(copy == before, whole[columns], copy)
            copy.copy_(whole[columns])
        self.copies[name] = copy, copy.clone()
        return copy

    def write_back(self) -> None:
        """Write what a user has edited in the copies of the weight and the bias into the joint projection."""
        for name in list(self.copies):
            getattr(self, name)

    def forward(self, x: Float[Tensor, "*row in"]) -> Float[Tensor, "*row out"]:
        out = self.joint(x)
        return out.index_select(-1, self.columns.to(out.device))


@dataclass(frozen=True, eq=False)
class Joint:
    """The model's `module`, and the bridge's `parts` of it.

    The parts' outputs come one after another, as in qqkkvv, or in turn for each of `groups` heads, as in qkvqkv.
    """

    module: nn.Module
    parts: Sequence[Any]
    groups: int

    @classmethod
    def find(cls, component: Any, names: Sequence[str], groups: int = 1) -> "Joint | None":
        """Find the joint projection behind a component's parts `names`, if they are not the model's own modules."""
        if component is None:
            return None
        parts = [component._modules.get(name) for name in names]
        if any(part is None or part.original_component is None for part in parts):
            return None
        children = [unwrapped(child) for child in unwrapped(component)._modules.values() if child is not None]
        if any(unwrapped(part) in children for part in parts):
            return None
        shape = features(unwrapped(parts[0]))[0], sum(features(unwrapped(part))[1] for part in parts)
        return next((cls(child, parts, groups) for child in children if features(child) == shape), None)

    def layouts(self) -> Iterator[Sequence[ColumnNumbers]]:
        """Yield each part's columns, for each of the two orders."""
        widths = [features(unwrapped(part))[1] for part in self.parts]
        for groups in dict.fromkeys((1, self.groups)):
            by_group = torch.arange(sum(widths), device="cpu").view(groups, -1)
            yield [columns.flatten() for columns in by_group.split([width // groups for width in widths], dim=1)]

    def columns(self) -> Sequence[ColumnNumbers] | None:
        """Return each part's columns, or None if the weights differ, as they do after an edit of one side."""
        parts = [unwrapped(part) for part in self.parts]
        if not self.has_copies:
            return [part.columns for part in parts]
        if matrix_of(self.module).is_meta:
            return None
        return next((layout for layout in self.layouts() if all(map(self._is_copy_of, parts, layout))), None)

    def _is_copy_of(self, part: Any, columns: ColumnNumbers) -> bool:
        share = JointPart(self.module, columns)
        return is_plain(part) and _is_copy(part.weight, share.weight) and _is_copy(part.bias, share.bias)

    @property
    def has_copies(self) -> bool:
        """Whether the bridge's parts have weights of their own."""
        return not isinstance(unwrapped(self.parts[0]), JointPart)

    def part_weights(self) -> list[Tensor]:
        return [weight for part in self.parts for weight in unwrapped(part).parameters()]

    def views(self) -> list[Tensor]:
        """Return those weights of the parts that lie in the module's own memory."""
        spans = [range(weight.data_ptr(), weight.data_ptr() + weight.nbytes) for weight in self.module.parameters()]
        return [weight for weight in self.part_weights() if any(weight.data_ptr() in span for span in spans)]

    def renew_parts(self, layout: Sequence[ColumnNumbers]) -> None:
        """Give the parts the module's present weights."""
        for part, columns in zip(map(unwrapped, self.parts), layout, strict=True):
            share = JointPart(self.module, columns)
            part.weight.data = share.weight
            if share.bias is not None and part.bias is not None:
                part.bias.data = share.bias

    @property
    def is_bypassed(self) -> bool:
        """Whether the bridge's parts leave out something that the module does, such as an adapter or a hook."""
        return self.has_copies and (not is_plain(self.module) or is_altered(self.module))

    def rejoined(self, layout: Sequence[ColumnNumbers]) -> AbstractContextManager[None]:
        """Make the bridge's parts call the module for a while."""
        return all_of(
            swapped(part._modules, "_original_component", JointPart(self.module, columns))
            for part, columns in zip(self.parts, layout, strict=True)
        )


def _is_copy(copy: Tensor | None, original: Tensor | None) -> bool:
    if original is None:
        # The bridge adds a bias of zeros where the model has none.
        return copy is None or not copy.any()
    return copy is not None and torch.equal(original, copy.to(original.device))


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
        shapes = tuple((site, shape) for site, shape in self.shapes.items() if not site.endswith("embed"))
        children = () if self.block is None else self.block.children()
        return shapes, tuple(type(unwrapped(child)) for child in children)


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
    if index == 0 and "embed.hook_out" in points:
        # Some families scale the embeddings on their way into the residual stream.
        ports["embed"] = Port(bridge.embed, "out", getattr(bridge.embed, "_output_contribution_scale", 1.0))
        hooks["embed"] = "embed.hook_out"
        shapes["embed"] = (getattr(ports["embed"].module, "embedding_dim", cfg.d_model),)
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
