"""Projections that a model keeps in one matrix and its bridge in several: q, k and v, or an MLP's two inputs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from interp.backend.linear import features, is_plain, matrix_of
from interp.backend.modules import is_altered, swapped, unwrapped


class Columns(nn.Module):
    """Some outputs of a joint projection, in place of the bridge's copy of their weights."""

    def __init__(self, joint: nn.Module, columns: Int[Tensor, " out"]) -> None:
        super().__init__()
        # Not as a child, since the model has it already.
        vars(self).update(joint=joint, columns=columns, copies={})
        self.in_features, self.out_features = features(joint)[0], len(columns)

    @property
    def weight(self) -> Float[Tensor, "out in"]:
        return self._shown("weight", matrix_of(vars(self)["joint"]))

    @property
    def bias(self) -> Float[Tensor, " out"] | None:
        bias = vars(self)["joint"].bias
        return None if bias is None else self._shown("bias", bias.detach())

    @torch.inference_mode(False)
    def _shown(self, name: str, whole: Tensor) -> Tensor:
        """A view of the outputs if they lie side by side. Otherwise a copy, whose edits `settle` passes on."""
        columns, copies = vars(self)["columns"], vars(self)["copies"]
        if int(columns[-1] - columns[0]) + 1 == len(columns):
            return whole[int(columns[0]) : int(columns[-1]) + 1]
        if whole.is_meta:
            return whole[columns]
        shown, before = copies.get(name, (None, None))
        if shown is None or (shown.dtype, shown.device) != (whole.dtype, whole.device):
            shown = whole[columns]
        else:
            if not torch.equal(shown, before):
                whole[columns] = torch.where(shown == before, whole[columns], shown)
            shown.copy_(whole[columns])
        copies[name] = shown, shown.clone()
        return shown

    def settle(self) -> None:
        """Write what has been edited in the copies of the weight and the bias into the joint projection."""
        for name in list(vars(self)["copies"]):
            getattr(self, name)

    def forward(self, x: Float[Tensor, "*row in"]) -> Float[Tensor, "*row out"]:
        out = vars(self)["joint"](x)
        return out.index_select(-1, vars(self)["columns"].to(out.device))


@dataclass(frozen=True, eq=False)
class Joint:
    """The model's `module`, and the bridge's `parts` of it. Their outputs come in turn, once or `groups` times."""

    module: nn.Module
    parts: Sequence[Any]
    groups: int

    @classmethod
    def find(cls, owner: Any, names: Sequence[str], groups: int = 1) -> "Joint | None":
        """Look among the children of the component `owner`, if the model's own module lacks the parts `names`."""
        parts = [owner._modules.get(name) for name in names] if owner is not None else [None]
        if any(part is None or part.original_component is None for part in parts):
            return None
        children = [unwrapped(child) for child in unwrapped(owner)._modules.values() if child is not None]
        if any(unwrapped(part) is child for part in parts for child in children):
            return None
        shape = features(unwrapped(parts[0]))[0], sum(features(unwrapped(part))[1] for part in parts)
        return next((cls(child, parts, groups) for child in children if features(child) == shape), None)

    def layouts(self) -> Iterator[Sequence[Int[Tensor, " out"]]]:
        widths = [features(unwrapped(part))[1] for part in self.parts]
        for groups in dict.fromkeys((1, self.groups)):
            stretches = torch.arange(sum(widths), device="cpu").view(groups, -1)
            yield [own.flatten() for own in stretches.split([width // groups for width in widths], dim=1)]

    def columns(self) -> Sequence[Int[Tensor, " out"]] | None:
        """Each part's outputs among the module's. None if their weights differ, as after an edit of one of them."""
        parts = [unwrapped(part) for part in self.parts]
        if isinstance(parts[0], Columns):
            return [vars(part)["columns"] for part in parts]
        if matrix_of(self.module).is_meta:
            return None
        return next((own for own in self.layouts() if all(map(self._holds, parts, own))), None)

    def _holds(self, part: Any, columns: Int[Tensor, " out"]) -> bool:
        whole = Columns(self.module, columns)
        both = ((whole.weight, part.weight), (whole.bias, part.bias))
        return is_plain(part) and all(
            (own is None or not own.any())
            if joint is None
            else own is not None and torch.equal(joint, own.to(joint.device))
            for joint, own in both
        )

    @property
    def has_copies(self) -> bool:
        """Whether the bridge's parts have weights of their own."""
        return not isinstance(unwrapped(self.parts[0]), Columns)

    def part_weights(self) -> list[Tensor]:
        return [weight for part in self.parts for weight in unwrapped(part).parameters()]

    def views(self) -> list[Tensor]:
        """Those weights of the parts that lie in the module's own memory."""
        spans = [(weight.data_ptr(), weight.data_ptr() + weight.nbytes) for weight in self.module.parameters()]
        return [
            weight for weight in self.part_weights() if any(start <= weight.data_ptr() < end for start, end in spans)
        ]

    def renew_parts(self, columns: Sequence[Int[Tensor, " out"]]) -> None:
        """Give the parts the module's weights as they are."""
        for part, outputs in zip(map(unwrapped, self.parts), columns, strict=True):
            whole = Columns(self.module, outputs)
            part.weight.data = whole.weight
            if (bias := whole.bias) is not None and part.bias is not None:
                part.bias.data = bias

    @property
    def is_bypassed(self) -> bool:
        """Whether the bridge's parts leave out something that the module does, such as an adapter or a hook."""
        return self.has_copies and (not is_plain(self.module) or is_altered(self.module))

    def rejoined(self, columns: Sequence[Int[Tensor, " out"]]) -> Iterator[Any]:
        """Contexts in which the bridge's parts call the module."""
        for part, own in zip(self.parts, columns, strict=True):
            yield swapped(part._modules, "_original_component", Columns(self.module, own))
