"""Edits that steer a text: on its prompt, and if asked at every token after it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, Self

import numpy as np
from torch import Tensor

from interp.backend.sites import Site
from interp.edits.alignment import Aligned, other
from interp.edits.fixed import Added, Zero, unscaled
from interp.edits.options import Add, At, MetricChoice, Replacing
from interp.edits.patching import Patching, Target, ats_of, wanted_for
from interp.edits.replacements import NAMES, Fixed, FromRun, replacement_of
from interp.edits.source import Source, origin_of
from interp.engine.batching import a_few_at_a_time, in_parts
from interp.engine.cells import Edit
from interp.engine.features import read
from interp.engine.runner import Runner
from interp.errors import InputError, require_choice


@dataclass(frozen=True)
class Steering:
    """With a `shift`, the patching only says which differences to average, until it is `prepared`."""

    sites: Sequence[Site]
    at: At
    patching: Patching
    shift: bool
    scale: float
    steps: str

    @classmethod
    def of(
        cls,
        runner: Runner,
        sites: Sequence[Site],
        at: At,
        direction: str,
        replace_with: Literal["shift"] | Replacing,
        source: Source | None,
        scale: float,
        steps: str,
        metric: MetricChoice,
        seed: int,
    ) -> Self:
        if isinstance(replace_with, str):
            require_choice("replace_with", replace_with, ("shift", *NAMES))
        require_choice("steps", steps, ("prompt", "every"))
        shift = isinstance(replace_with, str) and replace_with == "shift"
        replacement = replacement_of(
            runner, "pair" if isinstance(replace_with, str) and replace_with == "shift" else replace_with, source, seed
        )
        if scale != 1 and not shift:
            remedy = "Give it to Add" if isinstance(replace_with, Add) else "Leave it out"
            raise InputError(
                f'scale multiplies a shift, and "{replacement.arguments["replace_with"]}" has none. {remedy}.'
            )
        is_zero = isinstance(replacement, Fixed) and isinstance(replacement.edit, Zero)
        if any(
            site.name == "pattern" and (shift or (steps == "every" and not (is_zero and site.keys is not None)))
            for site in sites
        ):
            raise InputError(
                'A pattern has no fixed size, so it has no shift, and only "zero" on some keys can go on at every '
                'step. Use "head", "q" or "k".'
            )
        if len(set(map(str, sites))) < len(sites):
            raise InputError("A site is steered in one basis. Join the bases, or steer with each by itself.")
        if "each" in ats_of(sites, at):
            raise InputError('Steering edits its positions together, so it has no at="each". Use "all".')
        return cls(sites, at, Patching(direction, replacement, metric, seed), shift, scale, steps)

    @property
    def arguments(self) -> dict[str, object]:
        options = {name: getattr(self, name) for name in ("sites", "at", "scale", "steps")}
        return options | self.patching.arguments | ({"replace_with": "shift"} if self.shift else {})

    def check(self, runner: Runner, sources: Sequence[Aligned], items: Sequence[Aligned]) -> None:
        """Shifts come from the pairs `sources`, and `items` are steered."""
        if items is not sources and not self.shift and not isinstance(self.patching.replacement, Fixed):
            raise InputError(
                f'"{self.patching.arguments["replace_with"]}" takes its values from the steered pairs, so it has no '
                'on=. Use "shift".'
            )
        if self.shift:
            self.patching.check(runner, sources, self.sites, self.at)
        steered = (
            replace(self.patching, replacement=Fixed(Added(Add(self._zeros(runner))))) if self.shift else self.patching
        )
        steered.check(runner, items, self.sites, self.at)

    def _zeros(self, runner: Runner) -> dict[Site, np.ndarray]:
        return {self.patching.placed(site, self.at): np.zeros(runner.network.shape(site)) for site in self.sites}

    def prepared(self, runner: Runner, sources: Sequence[Aligned]) -> Self:
        patching = self.patching
        if not self.shift:
            ready = patching.prepared(runner, sources, self.sites, self.at)
            return replace(self, patching=ready)
        shifts: dict[Site, Tensor] = {}
        run = partial(patching.targets, runner, sites=wanted_for(self.sites))
        for targets in (part for some in a_few_at_a_time(sources) for part in in_parts(run, runner, some)):
            for target in targets:
                for site in dict.fromkeys(patching.placed(site, self.at) for site in self.sites):
                    shifts[site] = shifts.get(site, 0) + self._difference(target, site) / len(sources)
        added = Add(shifts, self.scale if patching.into == "corrupt" else -self.scale)
        return replace(self, patching=replace(patching, replacement=Fixed(Added(added))))

    def _difference(self, target: Target, site: Site) -> Tensor:
        """Give the mean over the site's tokens of clean minus corrupt. A source stands for the side not patched.

        For a shift, "all" stops at "last", as it does in `collect`.
        """
        replacement, into = self.patching.replacement, self.patching.into
        assert isinstance(replacement, FromRun) and site.at is not None
        at = "each" if site.at == "all" else site.at
        partners = replacement.partners(target.item, at, into if replacement.source.at is not None else "corrupt")
        if not partners:
            raise InputError(f'{target.item.where}: "{at}" selects no token to take a shift from. Use "last".')
        ours, theirs = list(partners), list(partners.values())
        if into == "clean" and replacement.source.at is None:
            ours, theirs = theirs, ours
        given = read(
            (target.donor or target.passes[other(into)]).activations, origin_of(site, replacement.source), theirs
        )
        change = given.float().mean(0).cpu() - read(target.base.activations, site, ours).float().mean(0).cpu()
        change = change if site.unit is None else change[site.unit]
        return change if into == "corrupt" else -change

    @property
    def vectors(self) -> dict[str, np.ndarray]:
        """By site, what is added once it is prepared, before any scale."""
        edit = self.patching.replacement.edit if isinstance(self.patching.replacement, Fixed) else None
        if not isinstance(edit, Added):
            return {}
        return {str(site): unscaled(edit, self.patching.placed(site, self.at)).numpy() for site in self.sites}

    def edits(self, target: Target, sites: Sequence[Site]) -> tuple[list[Edit], list[Edit]]:
        """The edits of the prompt, and those to repeat at each later token: the prompt's last values."""
        edits = target.edits(sites, self.at)
        return edits, [edit for edit in edits if len(edit.nodes) and self.steps == "every"]
