"""What `steer` and `generate` share: checking the edit, and working out what it needs from all the items.

A *shift* is the mean, over some pairs, of the clean activation minus the corrupt one. Steering with it adds it.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import NamedTuple

from torch import Tensor

from interp.arguments import listed
from interp.backend.arrays import Vectors
from interp.backend.sites import Site, as_at, in_encoder
from interp.edits.alignment import Aligned
from interp.edits.coders import basis_facts, encoded_texts
from interp.edits.interventions import Intervention, as_intervention
from interp.edits.options import MOST_SCALES, Add, At
from interp.edits.patching import Patching, Target, activations_to_keep, distinct_ats
from interp.edits.values import Constant, OtherRun
from interp.engine.batching import a_few_at_a_time, in_parts
from interp.engine.cells import ADD, Edit, read_site
from interp.engine.runner import Runner
from interp.engine.selection import as_sites
from interp.errors import InputError, require_count
from interp.jobs.job import Job
from interp.loading import source_values
from interp.methods.generation.options import Generate, Steer
from interp.methods.inputs import pairs_of
from interp.methods.marking import mark_edit, mark_read
from interp.results.meta import digest


class Steering(NamedTuple):
    """A patching of the prompt's tokens `at`. With `every_step`, it goes on at every token after them."""

    sites: Sequence[Site]
    at: At
    patching: Patching
    every_step: bool

    def edits(self, target: Target, sites: Sequence[Site]) -> tuple[list[Edit], list[Edit]]:
        """Give the edits of the prompt, and those whose last entry is to be repeated at each later token."""
        edits = target.edits(sites, self.at)
        # An encoder-decoder's encoder has no later tokens.
        repeating = [edit for edit in edits if len(edit.nodes) and not in_encoder(edit.site)] if self.every_step else []
        return edits, repeating


class SteeringJob(Job):
    """What `steer` and `generate` share. A shift comes from the pairs `sources`, and `items` are steered."""

    def __init__(self, runner: Runner, sources: list[Aligned], items: list[Aligned], options: Steer | Generate) -> None:
        super().__init__(runner, pairs_of(items))
        self.sources, self.items, self.scale = sources, items, _as_scale(options.scale)
        sites = [] if options.sites is None else as_sites(runner, options.sites, options.basis)
        at = as_at(options.at)
        metric = options.metric if isinstance(options, Steer) else None
        # For a shift, this is the patch whose changes are averaged. Until that is done, the steering adds zeros.
        self.shift_from = None
        if isinstance(options.replace_with, str) and options.replace_with == "shift":
            from_pair = as_intervention("pair", source_values(runner, options.source))
            self.shift_from = Patching(options.direction, from_pair, metric, options.seed)
            intervention = Intervention("shift", ADD, Constant())
        else:
            intervention = as_intervention(options.replace_with, source_values(runner, options.source), options.seed)
            if self.scale != 1:
                remedy = "Give it to Add" if isinstance(options.replace_with, Add) else "Leave it out"
                raise InputError(f'scale multiplies a shift, and "{intervention.name}" has none. {remedy}.')
        patching = Patching(options.direction, intervention, metric, options.seed)
        self.steering = Steering(sites, at, patching, every_step=options.steps == "every")
        self._check()

        self.n_scales = len(self.scale if isinstance(self.scale, list) else patching.by_scale) or 1
        self.cells = len(items) * self.n_scales
        self.arguments = {"sites": sites, "at": at} | (self.shift_from or patching).arguments
        self.arguments["pairs"] = digest(repr([item.pair.record() for item in sources]))
        self.facts = basis_facts(runner, encoded_texts(items), sites)
        if sites:
            self.marked_item = mark_edit(runner, items[0], patching, sites, at, onwards=self.steering.every_step)
        else:
            self.marked_item = mark_read(runner, items[0], {patching.into: ()})
        if self.shift_from:
            self.arguments["replace_with"] = "shift"
            if isinstance(self.scale, list):
                # Results know several scales by the name that those of an `Add` have.
                self.arguments |= {"scale": self.scale, "times": self.scale}
            if sites and items is not sources:
                self.marked_item["shift_from"] = {"pairs": len(sources), "first": sources[0].id}

    def _check(self) -> None:
        sites, at, patching, every_step = self.steering
        intervention = patching.intervention
        for pattern in (site for site in sites if site.is_pattern):
            hides_keys = intervention.name == "zero" and pattern.keys is not None
            if self.shift_from or (every_step and not hides_keys):
                raise InputError(
                    'A pattern has no fixed size, so it has no shift, and only "zero" on some keys can go on at every '
                    'step. Use "head", "q" or "k".'
                )
        if len(set(map(str, sites))) < len(sites):
            raise InputError("A site is steered in one basis. Join the bases, or steer with each by itself.")
        if "each" in distinct_ats(sites, at):
            raise InputError('Steering edits its positions together, so it has no at="each". Use "all".')
        if self.items is not self.sources and not isinstance(intervention.values, Constant):
            raise InputError(
                f'"{intervention.name}" takes its values from the steered pairs, so it has no on=. Use "shift".'
            )
        if sites:
            if self.shift_from:
                self.shift_from.check(self.runner, self.sources, sites, at)
            patching.check(self.runner, self.items, sites, at)

    def prepare_steering(self) -> Steering:
        """Work out the shift, or whatever else the edit needs from all the pairs. Added vectors go into the result."""
        sites, at, patching, _ = self.steering
        placed = {str(site): patching.placed(site, at) for site in sites}
        added = None
        if placed and self.shift_from:
            shifts = _shifts(self.runner, self.shift_from, self.sources, list(dict.fromkeys(placed.values())))
            added, sign = Vectors(shifts), 1 if patching.into == "corrupt" else -1
            signed = Vectors({site: sign * shift for site, shift in shifts.items()})
            patching = replace(patching, intervention=Intervention("shift", ADD, Constant(signed, self.scale)))
        elif placed:
            patching = patching.prepared(self.runner, self.sources, sites, at)
            if patching.intervention.operation == ADD and isinstance(patching.intervention.values, Constant):
                added = patching.intervention.values.vectors
        self.arrays = {name: added.for_site(site).numpy() for name, site in placed.items()} if added else {}
        return self.steering._replace(patching=patching)


def _as_scale(scale: float | Iterable[float]) -> float | list[float]:
    if not isinstance(scale, Iterable):
        return float(scale)
    scales = [float(number) for number in listed("scale", scale)]
    require_count("the number of scales", len(scales), most=MOST_SCALES)
    return scales


def _shifts(
    runner: Runner, shift_from: Patching, sources: Sequence[Aligned], sites: Sequence[Site]
) -> dict[Site, Tensor]:
    make_targets = partial(shift_from.targets, runner, wanted=activations_to_keep(sites))
    shifts: dict[Site, Tensor] = {}
    for batch in a_few_at_a_time(sources):
        for targets in in_parts(make_targets, runner, batch):
            for target, site in product(targets, sites):
                shifts[site] = shifts.get(site, 0) + _clean_minus_corrupt(target, site) / len(sources)
    return shifts


def _clean_minus_corrupt(target: Target, site: Site) -> Tensor:
    """Give one pair's difference, averaged over the site's tokens. A `Source` stands for the unedited side."""
    other_run, item = target.patching.intervention.values, target.item.at_site(site.name).first_copy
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
