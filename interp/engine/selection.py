"""From the ways to name sites to those that a model has."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from interp.arguments import listed
from interp.backend.bases import Basis
from interp.backend.sites import Site
from interp.engine.runner import Runner
from interp.errors import InputError, require_count, warn

Sites = Site | str | Iterable[Site | str]


def as_sites(runner: Runner, sites: Sites, basis: Any = None) -> list[Site]:
    """`basis` is that of every site that has none of its own: one for all, or a dict of them by layer."""
    bases, found = bases_in(basis), []
    for site in listed("sites", sites):
        if bases and not getattr(site, "basis", None):
            site = Site.parse(str(site), next(iter(bases.values())))
            if (own := bases.get(site.layer, bases.get(None))) is None:
                raise InputError(f"There is no basis for layer {site.layer}, only for {', '.join(map(str, bases))}.")
            site = replace(site, basis=own)
        found.append(Site.parse(site))
    found = listed("sites", found)
    for site in found:
        runner.routing.require(site)
    return found


def bases_in(basis: Any) -> dict[int | None, Basis]:
    """Give the bases by layer. One that serves any layer is under None."""
    if not isinstance(basis, Mapping):
        return {} if basis is None else {None: Basis.of(basis)}
    if not basis:
        raise InputError("basis is empty. Give one for each layer, as in {6: basis}.")
    for layer in (layer for layer in basis if layer is not None):
        require_count("a basis's layer", layer, least=0)
    return {layer if layer is None else int(layer): Basis.of(own) for layer, own in basis.items()}


def places(
    runner: Runner, sites: str | Iterable[str], layers: int | Iterable[int] | None, basis: Any = None
) -> list[Site]:
    """Each kind of site in each layer: by default, in every layer that has it, or that the basis is for."""
    found, bases = [], bases_in(basis)
    if layers is None and bases:
        own = [getattr(own, "layer", None) if layer is None else layer for layer, own in bases.items()]
        layers = None if None in own else own  # type: ignore[assignment]
    for name in listed("sites", sites):
        if not isinstance(name, str):
            raise InputError(f'Give kinds of site, such as "head", and choose among them with layers=, not {name!r}.')
        first = Site(name, 0)
        chosen: list[int] = listed("layers", layers) if layers is not None else runner.network.layers_with(name) or [0]
        found += [Site(first.name, layer) for layer in sorted(chosen)]
    return as_sites(runner, found, bases or None)


def sites_or_kinds(runner: Runner, sites: Sites, layers: int | Iterable[int] | None, basis: Any = None) -> list[Site]:
    """Sites as they are, and each kind among them in `layers`."""
    named, basis = listed("sites", sites), bases_in(basis) or None
    kinds = [site for site in named if isinstance(site, str) and "." not in site]
    if layers is not None and not kinds:
        warn("layers= does nothing here: every site has a layer of its own.")
    chosen = (places(runner, own, layers, basis) if own in kinds else as_sites(runner, own, basis) for own in named)
    return list(dict.fromkeys(site for own in chosen for site in own))
