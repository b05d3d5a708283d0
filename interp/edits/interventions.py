"""From a user's `replace_with` to an *intervention*: an operation, and the values that it works with.

An intervention makes the engine's `Edit` for any item and site. It also makes the tap of an edited model.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, get_args

import torch
from torch import Tensor

from interp.backend.network import Network, StandingEdit
from interp.backend.sites import Site
from interp.edits.ablations import Mean, Resample
from interp.edits.alignment import Aligned
from interp.edits.operations import CallFunction, InBasis, ProjectOut
from interp.edits.options import Add, At, NamedEdit, Remove, Replacing, UsersEdit, vectors_of
from interp.edits.values import Constant, EditValues, OtherRun, SourceModel, UsersVector, Zeros
from interp.edits.vectors import Vectors
from interp.engine.cells import ADD, SET, Edit, Operation
from interp.engine.runner import Runner
from interp.errors import InputError
from interp.model import Source, source_runner

if TYPE_CHECKING:
    from interp.edits.patching import Target

NAMED_EDITS = get_args(NamedEdit)


@dataclass(frozen=True)
class Intervention:
    """Its `name` is what a result records as `replace_with`."""

    name: str
    operation: Operation
    values: EditValues
    _by_site: dict[tuple[Site, bool], Operation] = field(default_factory=dict, init=False, repr=False, compare=False)

    @property
    def arguments(self) -> dict[str, object]:
        """What a saved result records of it."""
        return {"replace_with": self.name} | self.operation.arguments | self.values.arguments

    @property
    def takes_any_shape(self) -> bool:
        """Whether it suits any number of features, such as those of what an autoencoder leaves out."""
        return self.name in NAMED_EDITS

    def by_scale(self) -> dict[float, "Intervention"]:
        """Split an `Add` that has a list of scales into one intervention for each. Anything else gives none."""
        if not isinstance(self.values, UsersVector) or not isinstance(self.values.scale, list):
            return {}
        return {scale: replace(self, values=UsersVector(self.values.vectors, scale)) for scale in self.values.scale}

    def check(self, runner: Runner, items: Sequence[Aligned], sites: Sequence[Site], swept: bool) -> None:
        self.values.check(runner, items, sites, swept)
        for site in sites:
            self._operation_at(runner.network, site, swept)

    def _operation_at(self, network: Network, site: Site, swept: bool) -> Operation:
        if (site, swept) not in self._by_site:
            self._by_site[site, swept] = self.operation.for_site(network, site, swept)
        return self._by_site[site, swept]

    def edit(self, target: "Target", site: Site, at: At, swept: bool) -> Edit:
        """Edit every unit of the site at the tokens `at`. If the site has a basis, this is an edit of its features."""
        edit = self.values.edit(target, site, at, swept)
        if self.operation == SET:
            return edit
        operation = self._operation_at(target.network, site, swept)
        if not isinstance(operation, CallFunction):
            return replace(edit, operation=operation)
        item = target.item
        lacks_source = isinstance(self.values, OtherRun) and self.values.lacks_source(item)
        # The function sees the prompt's tokens together. It sees an answer's one at a time, so that nothing reaches
        # back from an answer into the prompt, or across into a foil.
        in_prompt = sum(not item.branches[target.into].holds(node) for node in edit.nodes.tolist())
        operation = replace(operation, where=item.where, lacks_source=lacks_source)
        return replace(edit, operation=operation, joint_rows=in_prompt)


def as_intervention(
    runner: Runner, replace_with: Replacing, source: Source | None = None, seed: int = 0
) -> Intervention:
    """Give the intervention that a user's `replace_with` and `source` stand for."""
    name = replace_with if isinstance(replace_with, str) else None
    source = source or Source()
    if name == "pair" or callable(replace_with):
        other_runner = source_runner(source.model, runner)
        model = SourceModel(other_runner) if other_runner else None
        if callable(replace_with):
            return Intervention(
                "function", CallFunction(replace_with), OtherRun(model, source.layer, source.at, for_function=True)
            )
        return Intervention("pair", SET, OtherRun(model, source.layer, source.at))
    if source != Source():
        raise InputError('source= says where the values of "pair" or of a function come from. This edit takes none.')
    if isinstance(replace_with, Add):
        return Intervention("add", ADD, UsersVector(vectors_of(replace_with), replace_with.scale))
    if isinstance(replace_with, Remove):
        return Intervention("remove", ProjectOut(vectors_of(replace_with)), Zeros())
    if name is not None:
        values = {"zero": Zeros(), "mean": Mean(), "resample": Resample(seed)}[name]
        return Intervention(name, SET, values)
    return Intervention("set", SET, UsersVector(Vectors(replace_with)))


def standing_edit(runner: Runner, site: Site, replace_with: str | UsersEdit) -> StandingEdit:
    """Make the edit that a model from `Model.edited` applies at this site, at every token of every pass."""
    if site.at is not None:
        raise InputError(f"An edited model edits every token, so {site} can have no positions. Use patch or steer.")
    if site.name == "pattern":
        raise InputError(f'{site} has no fixed size, so a model cannot be edited there. Use "head", or patch.')
    if site.basis and site.basis.reads:
        raise InputError("A model cannot be edited through a transcoder. Use patch or steer.")
    if isinstance(replace_with, str) and replace_with != "zero":
        raise InputError(
            f'"{replace_with}" is no edit that a model can make alone. Use Add, Remove, an array, a function or "zero".'
        )
    network = runner.network
    intervention = as_intervention(runner, "zero" if isinstance(replace_with, str) else replace_with)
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
