"""What an edit does to an activation, other than the engine's own `SET` and `ADD`. All of these work in float32."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from interp.backend.bases import Basis, Subspace
from interp.backend.network import Network
from interp.backend.sites import Site
from interp.edits.options import EditFunction
from interp.edits.vectors import Vectors, is_edited_by_unit
from interp.engine.cells import Operation
from interp.errors import InputError


@dataclass(frozen=True)
class ProjectOut(Operation):
    """Remove the part of the activation that lies in the span of the user's vectors. It uses no values."""

    vectors: Vectors
    # An orthonormal basis of that span, which `for_site` fills in.
    directions: Float[Tensor, "rank width"] | None = None

    @property
    def arguments(self) -> dict[str, object]:
        return {"vector": self.vectors.digest}

    def for_site(self, network: Network, site: Site, swept: bool) -> Self:
        shape, by_unit, anywhere = network.shape(site), is_edited_by_unit(site, swept), replace(site, at=None)
        if by_unit and len(shape) == 1 and site.name != "pattern":
            unit = "feature" if site.basis else site.name
            raise InputError(f'One {unit} is one number, with no direction to remove from {anywhere}. Use "zero".')
        # At a site with heads, a vector is as wide as one head or as all of them together.
        widths = {shape[-1]} if by_unit else {shape[-1], math.prod(shape)}
        expected = " or ".join(f"[{width}] or [rank, {width}]" for width in sorted(widths))
        vectors = self.vectors.checked_for_site(site, lambda size: len(size) in (1, 2) and size[-1] in widths, expected)
        directions = _orthonormal(torch.atleast_2d(vectors))
        if not len(directions):
            raise InputError(f"The vector for {anywhere} is zero, so it has no direction to remove.")
        return replace(self, directions=directions)

    def __call__(self, activation: Tensor, values: Tensor) -> Tensor:
        assert self.directions is not None
        directions = self.directions.to(activation.device)
        rows = activation.float().reshape(-1, directions.shape[1])
        return (rows - rows @ directions.T @ directions).view(activation.shape)


def _orthonormal(vectors: Float[Tensor, "vector width"]) -> Float[Tensor, "rank width"]:
    """Give a basis of their span. A short vector counts as much as a long one, so each is normalised first."""
    normalised = torch.nn.functional.normalize(vectors.double(), dim=1, eps=1e-300)
    _, singular_values, directions = torch.linalg.svd(normalised, full_matrices=False)
    return directions[singular_values > 1e-5 * singular_values[0]].float()


@dataclass(frozen=True)
class CallFunction(Operation):
    """Call a user's function with the activation and the values, which it knows as `source`.

    The other fields are for error messages. `where` names the item, which an edited model does not know.
    """

    function: EditFunction
    site: Site | None = None
    where: str | None = None
    lacks_source: bool = False

    @property
    def arguments(self) -> dict[str, object]:
        return {"function": self.function}

    @property
    def is_users_code(self) -> bool:
        return True

    def for_site(self, network: Network, site: Site, swept: bool) -> Self:
        return replace(self, site=replace(site, at=None))

    def __call__(self, activation: Tensor, values: Tensor) -> Tensor:
        activation, shape = activation.float(), list(activation.shape)
        # The function gets copies, since it may change its arguments in place.
        returned: object = self.function(activation.clone(), values.to(torch.float32, copy=True))
        if not isinstance(returned, Tensor | np.ndarray) or returned.shape != activation.shape:
            shown = list(returned.shape) if hasattr(returned, "shape") else f"{returned!r:.60}"
            raise InputError(f"At {self.site} the function must return a tensor of shape {shape}, not {shown}.")
        new = torch.as_tensor(returned).to(activation)
        if self.where is not None and not new.isfinite().all() and activation.isfinite().all():
            message = (
                f"at {self.site} the function must return finite numbers of shape {shape}, but a value is not finite."
            )
            if self.lacks_source:
                message += " If it uses `source`: a single text has none. Add a corrupt column, or give source=."
            raise InputError(f"{self.where}: {message}")
        return new


@dataclass(frozen=True)
class HideKeys(Operation):
    """Give a pattern the weights that it would have if these keys were masked before the softmax.

    Its value for a query is 1 if that query then sees no key at all, and otherwise 0.
    """

    keys: Sequence[int]
    has_sinks: bool
    # The least positive number in the model's precision.
    least_weight: float

    def __call__(self, activation: Float[Tensor, "... key"], values: Tensor) -> Tensor:
        weights = activation.float()
        kept = weights.clone()
        kept[..., [key for key in self.keys if key < kept.shape[-1]]] = 0
        total = kept.sum(-1, keepdim=True)
        if self.has_sinks:
            total = total + (1 - weights.sum(-1, keepdim=True)).clamp(min=0)
        # If the other weights were all rounded to zero, their ratios are lost. The NaN has that refused later.
        is_lost = total < self.least_weight
        return torch.where(is_lost, torch.where(values > 0, 0, torch.nan), kept / total.masked_fill(is_lost, 1))


@dataclass(frozen=True)
class InBasis(Operation):
    """Apply operations to a basis's features, and add to the activation `decode(new) − decode(old)`.

    Each step is an operation with its feature, or with None for all of them. The values hold each step's columns in
    turn, and then a transcoder's inputs.
    """

    basis: Basis
    steps: Sequence[tuple[int | None, Operation]]

    @property
    def is_users_code(self) -> bool:
        return not isinstance(self.basis, Subspace) or any(operation.is_users_code for _, operation in self.steps)

    @property
    def input_site(self) -> str | None:
        return self.basis.reads

    def __call__(self, activation: Tensor, values: Tensor) -> Tensor:
        activation = activation.float()
        widths = [self.basis.size if feature is None else 1 for feature, _ in self.steps]
        *values_by_step, inputs = values.float().split([*widths, values.shape[1] - sum(widths)], dim=1)
        old = self.basis.encode(activation, inputs)
        new = old.clone()
        for (feature, operation), step_values in zip(self.steps, values_by_step, strict=True):
            if feature is None:
                new[:] = operation(new.clone(), step_values)
            else:
                new[:, feature] = operation(new[:, feature].clone(), step_values[:, 0])
        return activation + self.basis.shift(activation, inputs, old, new)
