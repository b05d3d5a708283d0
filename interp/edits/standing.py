"""An edit that a model makes at every token."""

from functools import partial

import torch
from torch import Tensor

from interp.backend.network import Network, Standing
from interp.backend.sites import Site
from interp.edits.fixed import Action, action_at, as_fixed, called
from interp.edits.options import EditFunction, Replacing
from interp.engine.cells import Change
from interp.engine.features import Part, through
from interp.errors import InputError


def standing(network: Network, site: Site, replace_with: Replacing) -> Standing:
    if site.at is not None:
        raise InputError(f"An edited model edits every token, so {site} can have no positions. Use patch or steer.")
    if site.name == "pattern":
        raise InputError(f'{site} has no fixed size, so a model cannot be edited there. Use "head", or patch.')
    if site.basis and site.basis.reads:
        raise InputError("A model cannot be edited through a transcoder. Use patch or steer.")
    shape = network.shape(site)
    if fixed := as_fixed(replace_with):
        action, described = action_at(fixed, site, shape), fixed._arguments
    elif callable(replace_with):
        _require_token_by_token(replace_with, site, shape if site.unit is None else shape[1:], network.device)
        action = Action(torch.full(shape, torch.nan), change=Change(partial(called, replace_with, site)))
        described = {"replace_with": "function", "function": replace_with}
    else:
        raise InputError(
            f'"{replace_with}" is no edit that a model can make alone. Use Add, Remove, an array, a function or "zero".'
        )
    if site.basis is None:
        return Standing(site, partial(_tap, action, site.unit), described)
    values = action.values if site.unit is None else action.values[site.unit, None]
    action = Action(values, change=through(site.basis, [Part(site.unit, action.add, action.change)]))
    return Standing(site, partial(_tap, action, None), described | {"basis": site.basis.digest})


def _tap(action: Action, unit: int | None, x: Tensor) -> Tensor:
    if not len(x):
        return x
    own, values = (x, action.values) if unit is None else (x[:, unit], action.values[unit])
    values = values.to(x.device).expand(len(own), *values.shape)
    if action.change:
        new = action.change.function(own.float(), values).to(x)
    else:
        new = own + values.to(x) if action.add else values.to(x).clone()
    return new if unit is None else x.select_scatter(new, 1, unit)


@torch.no_grad()
def _require_token_by_token(function: EditFunction, site: Site, shape: tuple[int, ...], device: torch.device) -> None:
    """Replay hands it tokens of many texts at once, and decoding one at a time."""
    own = torch.randn(5, *shape, generator=torch.Generator().manual_seed(0), device="cpu").to(device)
    none = torch.full_like(own, torch.nan)
    together = called(function, site, own, none)
    if not together.isfinite().any() and called(function, site, own, own).isfinite().any():
        raise InputError("An edited model has no other run, so its function cannot use `source`. Use patch.")
    try:
        alone = torch.cat([called(function, site, row, none[:1]) for row in own.split(1)])
    except (IndexError, RuntimeError):
        alone = none
    if not torch.allclose(together, alone, rtol=1e-3, atol=1e-3, equal_nan=True):
        raise InputError(
            f"At {site} the function gives a token other values among others than alone. An edited model needs one "
            "that treats each token by itself, the same each time. For one that looks at positions, use patch."
        )
