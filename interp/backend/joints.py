"""Joint projections: one matrix in the model that the bridge shows as several *parts*.

GPT-2 computes q, k and v with one matrix, and some MLPs their two inputs. The bridge gives each part a copy of its
share of the weights. We must know which outputs of the matrix, its *columns*, belong to each part.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from interp.backend.linear import features, is_plain, matrix_of
from interp.backend.modules import all_of, is_altered, swapped, unwrapped

ColumnNumbers = Int[Tensor, " out"]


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
