"""From the ways to name sites to those that a model has."""

from collections.abc import Iterable

from interp.arguments import listed
from interp.backend.sites import Site
from interp.engine.runner import Runner
from interp.errors import InputError, warn

Sites = Site | str | Iterable[Site | str]


def as_sites(runner: Runner, sites: Sites) -> list[Site]:
    found = listed("sites", [Site.parse(site) for site in listed("sites", sites)])
    for site in found:
        runner.routing.require(site)
    return found


def places(runner: Runner, sites: str | Iterable[str], layers: int | Iterable[int] | None) -> list[Site]:
    """Each kind of site in each layer: by default, in every layer that has it."""
    found = []
    for name in listed("sites", sites):
        if not isinstance(name, str):
            raise InputError(f'Give kinds of site, such as "head", and choose among them with layers=, not {name!r}.')
        first = Site(name, 0)
        chosen: list[int] = listed("layers", layers) if layers is not None else runner.network.layers_with(name) or [0]
        found += [Site(first.name, layer) for layer in sorted(chosen)]
    return as_sites(runner, found)


def sites_or_kinds(runner: Runner, sites: Sites, layers: int | Iterable[int] | None) -> list[Site]:
    """Sites as they are, and each kind among them in `layers`."""
    named = listed("sites", sites)
    kinds = [site for site in named if isinstance(site, str) and "." not in site]
    if layers is not None and not kinds:
        warn("layers= does nothing here: every site has a layer of its own.")
    chosen = (places(runner, site, layers) if site in kinds else as_sites(runner, site) for site in named)
    return list(dict.fromkeys(site for own in chosen for site in own))
