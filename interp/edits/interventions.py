"""From a user's `replace_with` to an *intervention*: an operation, and the values that it works with.

`SET` and `ADD` are the engine's operations. Those here work in float32. An edited model's taps are made here too.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import get_args

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from interp.backend.arrays import Vectors, is_edited_by_unit
from interp.backend.bases import Basis, Subspace
from interp.backend.network import Network, StandingEdit
from interp.backend.sites import Site
from interp.edits.kinds import EDIT_KINDS, kind_named
from interp.edits.options import Add, EditFunction, NamedEdit, Remove, UsersEdit, edit_name, vectors_of
from interp.edits.token_means import token_means
from interp.edits.values import Constant, EditValues, Mean, OtherRun, Resample
from interp.engine.cells import ADD, SET, Operation
from interp.engine.runner import Runner
from interp.errors import InputError
from interp.stimuli.pairs import Pair

NAMED_EDITS = get_args(NamedEdit)


class ProjectOut(Operation):
    """Remove the part of the activation that lies in the span of the user's vectors. It uses no values."""

    def __init__(self, vectors: Vectors, directions: Float[Tensor, "rank width"] | None = None) -> None:
        # `for_site` works out the directions, which are an orthonormal basis of the span.
        self.vectors, self.directions = vectors, directions
        self.arguments = {"vector": vectors.digest}

    def for_site(self, network: Network, site: Site, swept: bool) -> Operation:
        shape, by_unit, anywhere = network.shape(site), is_edited_by_unit(site, swept), replace(site, at=None)
        if by_unit and len(shape) == 1 and not site.is_pattern:
            unit = "feature" if site.basis else site.name
            raise InputError(f'One {unit} is one number, with no direction to remove from {anywhere}. Use "zero".')
        # At a site with heads, a vector is as wide as one head or as all of them together.
        widths = {shape[-1]} if by_unit else {shape[-1], math.prod(shape)}
        expected = " or ".join(f"[{width}] or [rank, {width}]" for width in sorted(widths))
        vectors = self.vectors.checked_for_site(site, lambda size: len(size) in (1, 2) and size[-1] in widths, expected)
        if self.vectors.is_one_for_each_site and vectors.ndim == 2:
            if by_unit and site.unit is None:
                raise InputError(
                    f"The direction for {anywhere} spans all its heads, so it cannot be removed from each in turn. "
                    "Name one head."
                )
            vectors = vectors.flatten() if site.unit is None else vectors[site.unit]
        # A short vector counts as much as a long one, so each is normalised first.
        normalised = torch.nn.functional.normalize(torch.atleast_2d(vectors).double(), dim=1, eps=1e-300)
        _, singular_values, directions = torch.linalg.svd(normalised, full_matrices=False)
        directions = directions[singular_values > 1e-5 * singular_values[0]].float()
        if not len(directions):
            raise InputError(f"The vector for {anywhere} is zero, so it has no direction to remove.")
        return ProjectOut(self.vectors, directions)

    def __call__(self, activation: Tensor, values: Tensor) -> Tensor:
        assert self.directions is not None
        directions = self.directions.to(activation.device)
        rows = activation.float().reshape(-1, directions.shape[1])
        return (rows - rows @ directions.T @ directions).view(activation.shape)


@dataclass
class CallFunction(Operation):
    """Call a user's function with the activation and the values, which it knows as `source`.

    The other fields are for error messages. `where` names the item, which an edited model does not know.
    """

    function: EditFunction
    site: Site | None = None
    where: str | None = None
    lacks_source: bool = False
    is_users_code = True

    def __post_init__(self) -> None:
        self.arguments = {"function": self.function}

    def for_site(self, network: Network, site: Site, swept: bool) -> Operation:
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
            message = f"the function must return finite numbers of shape {shape}, but a value is not finite."
            if self.lacks_source:
                message += " If it uses `source`: a single text has none. Add a corrupt column, or give source=."
            raise InputError(f"{self.where}: at {self.site} {message}")
        return new


class InBasis(Operation):
    """Apply operations to a basis's features, and add to the activation `decode(new) − decode(old)`.

    Each step is an operation with its feature, or with None for all of them. The values hold each step's columns in
    turn, and then a transcoder's inputs.
    """

    def __init__(self, basis: Basis, steps: Sequence[tuple[int | None, Operation]]) -> None:
        self.basis, self.steps = basis, steps
        self.is_users_code = not isinstance(basis, Subspace) or any(operation.is_users_code for _, operation in steps)
        self.input_site = basis.reads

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


@dataclass(frozen=True)
class Intervention:
    """Its `name` is its key in `EDIT_KINDS`, and what a result records as `replace_with`."""

    name: str
    operation: Operation
    values: EditValues
    _by_site: dict[tuple[Site, bool], Operation] = field(default_factory=dict, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if self.name not in EDIT_KINDS:
            raise LookupError(f'No result could describe the edit "{self.name}". Give it words in EDIT_KINDS.')

    @property
    def arguments(self) -> dict[str, object]:
        """What a saved result records of it."""
        return {"replace_with": self.name, **self.operation.arguments, **self.values.arguments}

    @property
    def takes_any_shape(self) -> bool:
        """Whether it suits any number of features, such as those of what an autoencoder leaves out."""
        return self.name in NAMED_EDITS

    def operation_at(self, network: Network, site: Site, swept: bool) -> Operation:
        if (site, swept) not in self._by_site:
            self._by_site[site, swept] = self.operation.for_site(network, site, swept)
        return self._by_site[site, swept]


def as_intervention(replace_with: str | UsersEdit, source: OtherRun | None = None, seed: int = 0) -> Intervention:
    """Give the intervention that a user's `replace_with` stands for."""
    name = edit_name(replace_with)
    if name == "pair":
        return Intervention(name, SET, source or OtherRun())
    if callable(replace_with):
        return Intervention(name, CallFunction(replace_with), replace(source or OtherRun(), for_function=True))
    if source:
        raise InputError('source= says where the values of "pair" or of a function come from. This edit takes none.')
    if isinstance(replace_with, Add):
        return Intervention(name, ADD, Constant(vectors_of(replace_with), replace_with.scale))
    if isinstance(replace_with, Remove):
        return Intervention(name, ProjectOut(vectors_of(replace_with)), Constant())
    if name == "set":
        return Intervention(name, SET, Constant(Vectors(replace_with)))
    return Intervention(name, SET, {"zero": Constant(), "mean": Mean(), "resample": Resample(seed)}[name])


def standing_edits(
    runner: Runner, sites: Sequence[Site], replace_with: str | UsersEdit, texts: Sequence[Pair] = ()
) -> list[StandingEdit]:
    """Make the edits that a model from `Model.edited` applies at every token. The `texts` are for a "mean"."""
    name = edit_name(replace_with)
    is_unknown_word = isinstance(replace_with, str) and name not in NAMED_EDITS
    if is_unknown_word or not kind_named(name).in_model:
        raise InputError(
            f'"{name}" is no edit that a model can make alone. Use Add, Remove, an array, a function, "zero" or "mean".'
        )
    for site in sites:
        _require_editable_everywhere(site)
    if name != "mean":
        return [_standing_edit(runner.network, site, as_intervention(replace_with)) for site in sites]
    means = token_means(runner, texts, sites)
    return [
        _standing_edit(runner.network, site, Intervention(name, SET, Constant(Vectors(mean))))
        for site, mean in zip(sites, means, strict=True)
    ]


def _require_editable_everywhere(site: Site) -> None:
    if site.at is not None:
        raise InputError(f"An edited model edits every token, so {site} can have no positions. Use patch or steer.")
    if site.is_pattern:
        raise InputError(f'{site} has no fixed size, so a model cannot be edited there. Use "head", or patch.')
    if site.basis and site.basis.reads:
        raise InputError("A model cannot be edited through a transcoder. Use patch or steer.")


def _standing_edit(network: Network, site: Site, intervention: Intervention) -> StandingEdit:
    operation = intervention.operation.for_site(network, site, swept=False)
    if isinstance(intervention.values, Constant):
        values = intervention.values.for_site(network, site, swept=False)
    else:
        # It is a function, and there is no other run to be its `source`.
        values = torch.full(network.shape(site), torch.nan)
        _require_token_by_token(operation, site, network)
    if site.basis is None:
        values = values if site.unit is None else values[site.unit]
        return StandingEdit(site, partial(_edit_every_token, operation, values, site.unit), intervention.arguments)
    values = values if site.unit is None else values[site.unit, None]
    tap = partial(_edit_every_token, InBasis(site.basis, [(site.unit, operation)]), values, None)
    return StandingEdit(site, tap, intervention.arguments | {"basis": site.basis.digest})


def _edit_every_token(operation: Operation, values: Tensor, unit: int | None, activation: Tensor) -> Tensor:
    if not len(activation):
        return activation
    values = values.to(activation.device).expand(len(activation), *values.shape)
    if unit is None:
        return operation(activation, values).to(activation)
    return activation.select_scatter(operation(activation[:, unit], values).to(activation), 1, unit)


@torch.no_grad()
def _require_token_by_token(function: Operation, site: Site, network: Network) -> None:
    """Try the function on random tokens. Replay gives it many texts' tokens at once, and decoding gives it one."""
    shape = network.shape(site) if site.unit is None else network.shape(site)[1:]
    tokens = torch.randn(5, *shape, generator=torch.Generator().manual_seed(0), device="cpu").to(network.device)
    no_source = torch.full_like(tokens, torch.nan)
    together = function(tokens, no_source)
    if not together.isfinite().any() and function(tokens, tokens).isfinite().any():
        raise InputError("An edited model has no other run, so its function cannot use `source`. Use patch.")
    try:
        alone = torch.cat([function(token, no_source[:1]) for token in tokens.split(1)])
    except (IndexError, RuntimeError):
        alone = torch.full_like(tokens, torch.nan)
    if not torch.allclose(together, alone, rtol=1e-3, atol=1e-3, equal_nan=True):
        raise InputError(
            f"At {site} the function gives a token other values among others than alone. An edited model needs one "
            "that treats each token by itself, the same each time. For one that looks at positions, use patch."
        )
