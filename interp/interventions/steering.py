"""Edits that steer a text: on its prompt, and if asked at every token after it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from torch import Tensor

from interp.backend.sites import Site
from interp.engine.batching import a_few_at_a_time
from interp.engine.cells import Edit
from interp.engine.retries import in_parts
from interp.engine.runner import Runner
from interp.errors import InputError, require_choice
from interp.interventions.alignment import Aligned, At
from interp.interventions.metrics import MetricChoice
from interp.interventions.patching import REPLACEMENTS, Patching, Target, wanted_for
from interp.stimuli.pairs import SIDES


@dataclass(frozen=True)
class Steering:
    sites: Sequence[Site]
    at: At
    direction: str
    replace_with: str
    scale: float
    steps: str
    metric: MetricChoice
    seed: int
    ready: Patching | None = None
    shifts: dict[Site, Tensor] = field(default_factory=dict)

    def __post_init__(self) -> None:
        require_choice("replace_with", self.replace_with, ("shift", *REPLACEMENTS))
        require_choice("steps", self.steps, ("prompt", "every"))
        if self.scale != 1 and self.replace_with != "shift":
            raise InputError(f'scale multiplies a shift, and "{self.replace_with}" has none. Leave it out.')
        if "pattern" in self.kinds:
            raise InputError('A pattern has no fixed size, so it cannot steer. Use "head", "q" or "k".')
        if "each" in self.ats:
            raise InputError('Steering edits its positions together, so it has no at="each". Use "all".')

    @property
    def arguments(self) -> dict[str, object]:
        names = ("sites", "at", "direction", "replace_with", "scale", "steps", "metric", "seed")
        return {name: getattr(self, name) for name in names}

    @property
    def kinds(self) -> set[str]:
        return {site.name for site in self.sites}

    @property
    def ats(self) -> set[At]:
        return set(map(self._at, self.sites))

    @property
    def patching(self) -> Patching:
        kind = "pair" if self.replace_with == "shift" else self.replace_with
        return self.ready or Patching(self.direction, kind, self.metric, self.seed)

    def _at(self, site: Site) -> At:
        return self.at if site.at is None else site.at

    def check(self, sources: Sequence[Aligned], items: Sequence[Aligned]) -> None:
        """Shifts come from the pairs `sources`, and `items` are steered."""
        if items is not sources and self.replace_with not in ("shift", "zero"):
            raise InputError(
                f'"{self.replace_with}" takes its values from the steered pairs, so it has no on=. Use "shift".'
            )
        self.patching.check(sources, self.kinds, self.ats)
        if items is not sources:
            self.patching.check(items, self.kinds, self.ats)

    def prepared(self, runner: Runner, sources: Sequence[Aligned]) -> "Steering":
        if self.replace_with != "shift":
            return replace(self, ready=self.patching.prepared(runner, sources, wanted_for(self.sites), self.ats))
        shifts: dict[Site, Tensor] = {}
        run = partial(self.patching.targets, runner, sites=wanted_for(self.sites))
        for targets in (part for some in a_few_at_a_time(sources) for part in in_parts(run, runner, some)):
            for target in targets:
                for site in self.sites:
                    partners = target.item.partners(self._at(site), "corrupt")
                    clean, corrupt = (target.passes[side][site.name, site.layer].float() for side in SIDES)
                    change = (clean[list(partners.values())] - corrupt[list(partners)]).mean(0).cpu()
                    shifts[site] = shifts.get(site, 0) + change / len(sources)
        return replace(self, shifts=shifts)

    def edits(self, target: Target) -> tuple[list[Edit], list[Edit]]:
        """The edits of the prompt, and those to repeat at each later token: the prompt's last values."""
        edits = []
        for site in self.sites:
            if self.replace_with == "shift":
                nodes = list(target.item.positions(self._at(site), self.patching.into))
                shift = self.shifts[site] * self.scale * (1 if self.patching.into == "corrupt" else -1)
                values = shift.to(target.base.final.device).expand(len(nodes), *shift.shape)
                edits.append(Edit.of(site.name, site.layer, nodes, values, site.unit, add=True))
            else:
                edits.append(target.swap(site.name, site.layer, self._at(site)).edit(site.unit))
        return edits, [edit for edit in edits if len(edit.nodes) and self.steps == "every"]
