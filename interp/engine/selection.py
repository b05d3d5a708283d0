"""From the ways in which users name sites to the checked sites of one model.

A *kind* of site is a name without a layer, such as "head".
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from interp.arguments import listed
from interp.backend.bases import Basis, Coder, as_basis
from interp.backend.coder_hooks import preparation_at, site_trained_at
from interp.backend.sites import SITES, Site, kind_of, require_site_name
from interp.engine.runner import Runner
from interp.errors import InputError, require_count, warn

Sites = Site | str | Iterable[Site | str]
Bases = dict[int | None, Basis]


def as_sites(runner: Runner, sites: Sites, basis: Any = None) -> list[Site]:
    """Parse the sites, and check them against the model.

    `basis` is that of every site that has none of its own. It is one basis for all, or a dict of them by layer.
    """
    bases = bases_in(basis)
    parsed = listed("sites", [_with_basis(site, bases) for site in listed("sites", sites)])
    prepared = _with_coders_prepared(runner, parsed)
    runner.routing.try_together(site.name for site in prepared)
    for site in prepared:
        runner.routing.require(site)
    return prepared


def _with_basis(site: Site | str, bases: Bases) -> Site:
    if not bases or (isinstance(site, Site) and site.basis):
        return Site.parse(site)
    # A site that has no units can name a feature only if it has a basis, so it is parsed with any of them.
    site = Site.parse(str(site), next(iter(bases.values())))
    if site.layer not in bases and None not in bases:
        raise InputError(f"There is no basis for layer {site.layer}, only for {', '.join(map(str, bases))}.")
    return replace(site, basis=bases.get(site.layer) or bases[None])


def _with_coders_prepared(runner: Runner, sites: list[Site]) -> list[Site]:
    """Tell each autoencoder how it gets, at its site of this model, the input that it was trained on."""
    coders: dict[tuple[str, int, Coder], Coder] = {}
    prepared = []
    for site in sites:
        if isinstance(site.basis, Coder):
            key = site.name, site.layer, site.basis
            if key not in coders:
                runner.routing.require(Site(site.name, site.layer))
                preparation = preparation_at(runner.network, site, site.basis.training)
                if preparation.reads in SITES:
                    runner.routing.require(Site(preparation.reads, site.layer))
                coders[key] = site.basis.prepared(preparation, runner.network.device)
            site = replace(site, basis=coders[key])
        prepared.append(site)
    return prepared


def bases_in(basis: Any) -> Bases:
    """Give the bases by layer. One that serves any layer is under None."""
    if not isinstance(basis, Mapping):
        return {} if basis is None else {None: as_basis(basis)}
    if not basis:
        raise InputError("basis is empty. Give one for each layer, as in {6: basis}.")
    for layer in (layer for layer in basis if layer is not None):
        require_count("a basis's layer", layer, least=0)
    return {layer if layer is None else int(layer): as_basis(value) for layer, value in basis.items()}


def sites_in_layers(
    runner: Runner, sites: str | Iterable[str], layers: int | Iterable[int] | None, basis: Any = None
) -> list[Site]:
    """Return each kind of site in each of `layers`: by default those that the basis is for, or all that have it."""
    bases = bases_in(basis)
    expanded = [site for kind in listed("sites", sites) for site in _in_layers(runner, kind, layers, bases)]
    return as_sites(runner, expanded, bases or None)


def _in_layers(runner: Runner, kind: object, layers: int | Iterable[int] | None, bases: Bases) -> list[Site]:
    if not isinstance(kind, str):
        raise InputError(f'Give kinds of site, such as "head", and choose among them with layers=, not {kind!r}.')
    require_site_name(kind)
    # An autoencoder that was given without a layer may know the one that it was trained on.
    basis_layers = [
        basis.layer if layer is None and isinstance(basis, Coder) else layer for layer, basis in bases.items()
    ]
    if layers is not None:
        chosen = listed("layers", layers)
    elif basis_layers and None not in basis_layers:
        chosen = basis_layers
    else:
        # If no layer has it, the check of layer 0 says why.
        chosen = runner.network.layers_with(kind) or [0]
    return [Site(kind, layer) for layer in sorted(chosen)]


def sites_or_kinds(runner: Runner, sites: Sites, layers: int | Iterable[int] | None, basis: Any = None) -> list[Site]:
    """Give single sites as they are, and each kind among them in `layers`."""
    named, bases = listed("sites", sites), bases_in(basis) or None
    kinds = [site for site in named if isinstance(site, str) and "." not in kind_of(site)]
    if layers is not None and not kinds:
        warn("layers= does nothing here: every site has a layer of its own.")
    expanded: list[Site | str] = []
    for site in named:
        expanded += _in_layers(runner, site, layers, bases or {}) if site in kinds else [site]
    return as_sites(runner, expanded, bases)


def kind_trained_on(runner: Runner, basis: Any) -> str | None:
    """Give the kind of site that the configs of these autoencoders name, if they name one."""
    coders = [coder for coder in bases_in(basis).values() if isinstance(coder, Coder)]
    kinds = {kind for coder in coders if (kind := site_trained_at(runner.network, coder.training))}
    if len(kinds) > 1:
        raise InputError(f"The autoencoders are for {' and '.join(sorted(kinds))}. Give each as a Site with its basis.")
    return kinds.pop() if kinds else None
