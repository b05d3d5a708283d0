"""Edits that steer a text: at tokens of its prompt and, if asked, at every token after it.

A *shift* is the mean, over some pairs, of the clean activation minus the corrupt one. Steering with it adds it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Self

import numpy as np
from torch import Tensor

from interp.backend.sites import Site, as_at
from interp.edits.alignment import Aligned
from interp.edits.interventions import Intervention, as_intervention
from interp.edits.options import Add, At, MetricChoice
from interp.edits.patching import Patching, Target, activations_to_keep, distinct_ats
from interp.edits.values import Constant, OtherRun, UsersVector, Zeros
from interp.edits.vectors import Vectors
from interp.engine.batching import a_few_at_a_time, in_parts
from interp.engine.cells import ADD, Edit, read_site
from interp.engine.runner import Runner
from interp.errors import InputError
from interp.methods.generation.options import Generate, Steer


@dataclass(frozen=True)
class Steering:
    """A patching with its sites. `steps` says whether it goes on after the prompt.

    For a shift, `shift_from` is the patch whose changes are averaged, and `patching` adds zeros until it is `prepared`.
    """

    sites: Sequence[Site]
    at: At
    patching: Patching
    shift_from: Patching | None
    scale: float
    steps: str

    @classmethod
    def from_options(
        cls, runner: Runner, sites: Sequence[Site], options: Steer | Generate, metric: MetricChoice
    ) -> Self:
        at, replace_with = as_at(options.at), options.replace_with
        if isinstance(replace_with, str) and replace_with == "shift":
            from_pair = as_intervention(runner, "pair", options.source)
            shift_from = Patching(options.direction, from_pair, metric, options.seed)
            intervention = Intervention("shift", ADD, Zeros())
        else:
            shift_from, intervention = None, as_intervention(runner, replace_with, options.source, options.seed)
            if options.scale != 1:
                remedy = "Give it to Add" if isinstance(replace_with, Add) else "Leave it out"
                raise InputError(f'scale multiplies a shift, and "{intervention.name}" has none. {remedy}.')
        for pattern in (site for site in sites if site.name == "pattern"):
            hides_keys = intervention.name == "zero" and pattern.keys is not None
            if shift_from or (options.steps == "every" and not hides_keys):
                raise InputError(
                    'A pattern has no fixed size, so it has no shift, and only "zero" on some keys can go on at every '
                    'step. Use "head", "q" or "k".'
                )
        if len(set(map(str, sites))) < len(sites):
            raise InputError("A site is steered in one basis. Join the bases, or steer with each by itself.")
        if "each" in distinct_ats(sites, at):
            raise InputError('Steering edits its positions together, so it has no at="each". Use "all".')
        patching = Patching(options.direction, intervention, metric, options.seed)
        return cls(sites, at, patching, shift_from, options.scale, options.steps)

    @property
    def arguments(self) -> dict[str, object]:
        """What a saved result records of it."""
        options = {"sites": self.sites, "at": self.at, "scale": self.scale, "steps": self.steps}
        if self.shift_from:
            return options | self.shift_from.arguments | {"replace_with": "shift"}
        return options | self.patching.arguments

    def check(self, runner: Runner, sources: Sequence[Aligned], items: Sequence[Aligned]) -> None:
        """Refuse before any work what could not be done. A shift comes from `sources`, and `items` are steered."""
        intervention = self.patching.intervention
        if items is not sources and not isinstance(intervention.values, Constant):
            raise InputError(
                f'"{intervention.name}" takes its values from the steered pairs, so it has no on=. Use "shift".'
            )
        if self.shift_from:
            self.shift_from.check(runner, sources, self.sites, self.at)
        self.patching.check(runner, items, self.sites, self.at)

    def prepared(self, runner: Runner, sources: Sequence[Aligned]) -> Self:
        """Give a copy that holds the shift, or whatever else the edit needs from all the pairs."""
        if not self.shift_from:
            return replace(self, patching=self.patching.prepared(runner, sources, self.sites, self.at))
        sites = dict.fromkeys(self.patching.placed(site, self.at) for site in self.sites)
        make_targets = partial(self.shift_from.targets, runner, wanted=activations_to_keep(self.sites))
        shifts: dict[Site, Tensor] = {}
        for batch in a_few_at_a_time(sources):
            for targets in in_parts(make_targets, runner, batch):
                for target, site in product(targets, sites):
                    shifts[site] = shifts.get(site, 0) + _clean_minus_corrupt(target, site) / len(sources)
        scale = self.scale if self.patching.into == "corrupt" else -self.scale
        intervention = Intervention("shift", ADD, UsersVector(Vectors(shifts), float(scale)))
        return replace(self, patching=replace(self.patching, intervention=intervention))

    @property
    def vectors(self) -> dict[str, np.ndarray]:
        """The vector that is added at each site, before it is scaled. A shift has one once it is `prepared`."""
        operation, values = self.patching.intervention.operation, self.patching.intervention.values
        if operation != ADD or not isinstance(values, UsersVector):
            return {}
        return {str(site): values.vectors.for_site(self.patching.placed(site, self.at)).numpy() for site in self.sites}

    def edits(self, target: Target, sites: Sequence[Site]) -> tuple[list[Edit], list[Edit]]:
        """Give the edits of the prompt, and those whose last entry is to be repeated at each later token."""
        edits = target.edits(sites, self.at)
        repeating = [edit for edit in edits if len(edit.nodes)] if self.steps == "every" else []
        return edits, repeating


def _clean_minus_corrupt(target: Target, site: Site) -> Tensor:
    """Give one pair's difference, averaged over the site's tokens. A `Source` stands for the unedited side."""
    other_run, item = target.patching.intervention.values, target.item
    assert isinstance(other_run, OtherRun) and site.at is not None
    # For a shift, "all" stops at "last", as it does in `collect`.
    at = "each" if site.at == "all" else site.at
    if target.into == "clean" and other_run.at is None:
        # The tokens are selected in the corrupt text, so that both directions have the same shift.
        partners = item.partners(at, "corrupt")
        base_nodes, source_nodes = list(partners.values()), list(partners)
    else:
        partners = other_run.partners(item, at, target.into)
        base_nodes, source_nodes = list(partners), list(partners.values())
    if not partners:
        raise InputError(f'{item.where}: "{at}" selects no token to take a shift from. Use "last".')
    source = read_site(target.source.activations, other_run.source_site(site), source_nodes).float().mean(0).cpu()
    base = read_site(target.base.activations, site, base_nodes).float().mean(0).cpu()
    difference = source - base if target.into == "corrupt" else base - source
    return difference if site.unit is None else difference[site.unit]
