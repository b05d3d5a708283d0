"""From sites and positions to edits: which run is patched, and where the new values come from."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

import pandas as pd
import torch

from interp.backend.bases import Coder, LeftOut
from interp.backend.network import Network
from interp.backend.sites import Site, as_at
from interp.edits.alignment import Aligned, naming, other
from interp.edits.fixed import Added, at_scale
from interp.edits.metrics import build_metric, read_nodes, require_measurable, require_metric, tree_and_chains
from interp.edits.options import At, MetricChoice
from interp.edits.replacements import Fixed, FromRun, Replacement, Runs
from interp.edits.swap import Swap
from interp.engine.cells import Cells, Edit, Metric, Pass, Wanted
from interp.engine.features import Part, through
from interp.engine.runner import Runner
from interp.errors import InputError, require_choice
from interp.stimuli.pairs import SIDES

DIRECTIONS = ("sufficiency", "necessity")


def wanted_for(sites: Iterable[Site]) -> Wanted:
    """Most sites are kept in every layer, for the next sweep. A pattern or every expert's output is too large."""
    sites = list(sites)
    read = {site.basis.reads for site in sites if site.basis and site.basis.reads}
    return read | {(site.name, site.layer) if site.name in ("pattern", "expert") else site.name for site in sites}


@dataclass(frozen=True)
class Patching:
    """`keys` are those of every pattern that has none of its own."""

    direction: str
    replacement: Replacement = field(default_factory=FromRun)
    metric: MetricChoice = None
    seed: int = 0
    keys: At | None = None

    def __post_init__(self) -> None:
        require_choice("direction", self.direction, DIRECTIONS)
        require_metric(self.metric)
        object.__setattr__(self, "keys", None if self.keys is None else as_at(self.keys))

    @property
    def arguments(self) -> dict[str, object]:
        options = {name: getattr(self, name) for name in ("direction", "metric", "seed", "keys")}
        return options | {"source": None} | self.replacement.arguments

    @property
    def into(self) -> str:
        return "corrupt" if self.direction == "sufficiency" and not self.replacement.ablates else "clean"

    @property
    def doses(self) -> dict[float, "Patching"]:
        """Give the same patching at each scale of an `Add` that has a list of them. Otherwise there are none."""
        edit = self.replacement.edit if isinstance(self.replacement, Fixed) else None
        if not isinstance(edit, Added) or not isinstance(edit.scale, list):
            return {}
        return {scale: replace(self, replacement=Fixed(at_scale(edit, scale))) for scale in edit.scale}

    def positions(self, item: Aligned, at: At) -> list[int]:
        """The positions of the patched run that `at` selects."""
        return self.replacement.positions(item, at, self.into)

    def placed(self, site: Site, at: At) -> Site:
        """The site with the call's positions and keys, where it has none of its own."""
        keys = self.keys if site.name == "pattern" and site.keys is None else site.keys
        if site.at is not None and keys == site.keys:
            return site
        return replace(site, at=at if site.at is None else site.at, keys=keys)

    def check(
        self, runner: Runner, items: Sequence[Aligned], sites: Sequence[Site], at: At, swept: bool = False
    ) -> None:
        """Refuse before any work what could not be done. Where `swept`, each unit is edited by itself."""
        if self.keys is not None and all(site.name != "pattern" for site in sites):
            raise InputError('keys= narrows attention patterns, so it needs the site "pattern".')
        sites = [self.placed(site, at) for site in sites]
        next(iter(self.doses.values()), self).replacement.check(runner, items, sites, swept)
        ats, keys = ats_of(sites, at), {site.keys for site in sites if site.keys is not None}
        if "each" in keys:
            raise InputError(
                'The keys of a pattern are edited together, so there is no keys="each". For all of them at once, use '
                '"all". For one at a time, make a call for each, with keys=0, keys=1 and so on.'
            )
        for item in items:
            with naming(item.pair.where):
                if not item.open_ended:
                    require_measurable(item, self.metric)
                for place in (*ats, *keys):
                    self.positions(item, place)
        for place in ("answer", "answer:first"):
            if place in (*ats, *keys) and not any(item.positions(place, self.into) for item in items):
                raise InputError(
                    f'Every answer and foil is one token, after which nothing is scored, so "{place}" selects '
                    'nothing. Use "last", the token that predicts the answer.'
                )

    def prepared(self, runner: Runner, items: Sequence[Aligned], sites: Sequence[Site], at: At) -> "Patching":
        placed = [self.placed(site, at) for site in (*sites, *self.left_out(sites))]
        return replace(self, replacement=self.replacement.prepared(runner, items, placed, wanted_for(sites)))

    def left_out(self, sites: Iterable[Site]) -> list[Site]:
        """For each autoencoder among the sites, what it does not rebuild, if the same edit can be made there."""
        coded = dict.fromkeys(replace(site, unit=None) for site in sites if isinstance(site.basis, Coder))
        return [replace(site, basis=LeftOut(site.basis)) for site in coded if self.replacement.takes_any_shape]

    def targets(self, runner: Runner, items: Sequence[Aligned], sites: Wanted) -> list["Target"]:
        donors = self.replacement.donors(runner, items, other(self.into), sites)
        passes = runner.passes([tree_and_chains(item, side)[0] for item in items for side in SIDES], sites)
        return [
            self.target(runner, item, passes[2 * index], passes[2 * index + 1], donors[index] if donors else None)
            for index, item in enumerate(items)
        ]

    def target(self, runner: Runner, item: Aligned, clean: Pass, corrupt: Pass, donor: Pass | None = None) -> "Target":
        logits = runner.logits(clean, read_nodes(item, "clean")) if self.metric == "kl" else None
        metrics = {side: build_metric(item, side, self.metric, logits) for side in SIDES if not item.open_ended}
        return Target(self, runner.network, item, {"clean": clean, "corrupt": corrupt}, metrics, donor)


def ats_of(sites: Iterable[Site], at: At) -> list[At]:
    return list(dict.fromkeys(at if site.at is None else site.at for site in sites)) or [at]


def at_each_dose(targets: Sequence["Target"], measure: Callable[[Sequence["Target"]], pd.DataFrame]) -> pd.DataFrame:
    """The table that `measure` gives. With several scales it is that of each in turn, with the column `scale`."""
    frames = []
    for scale, patching in targets[0].patching.doses.items():
        frames.append(table := measure([replace(target, patching=patching) for target in targets]))
        table.insert(0, "scale", scale)
    if not frames:
        return measure(targets)
    return pd.concat(frames, ignore_index=True).sort_values("index", kind="stable", ignore_index=True)


@dataclass(frozen=True, eq=False)
class Target:
    """One pair, run and ready to be patched."""

    patching: Patching
    network: Network
    item: Aligned
    passes: dict[str, Pass]
    metrics: dict[str, Metric]
    donor: Pass | None

    @property
    def base(self) -> Pass:
        return self.passes[self.patching.into]

    def baselines(self) -> list[Cells]:
        return [Cells(self.passes[side], self.metrics[side]) for side in SIDES]

    def cells(self, edits: Sequence[Edit], count: int = 1) -> Cells:
        return Cells(self.base, self.metrics[self.patching.into], edits, count)

    def patched(self, sites: Sequence[Site], at: At) -> Cells:
        """One cell, in which all these sites are patched."""
        return self.cells(self.edits(sites, at))

    def edits(self, sites: Sequence[Site], at: At, only: int | None = None) -> list[Edit]:
        """Make the sites' edits, with `only` at that one of the positions.

        The features of one basis at one place change together.
        """
        alike: dict[Site, list[tuple[int | None, Swap]]] = {}
        for site in sites:
            swap = self.swap(site, at)
            place = self.patching.placed(replace(site, unit=None), at) if site.basis else site
            alike.setdefault(place, []).append((site.unit, swap if only is None else swap.at(only)))
        return [
            _of_features(site, swaps) if site.basis else swaps[0][1].edit(site.unit) for site, swaps in alike.items()
        ]

    def swap(self, site: Site, at: At, swept: bool = False) -> Swap:
        into = self.patching.into
        runs = Runs(self.network, self.item, into, self.base, self.donor or self.passes[other(into)])
        site = self.patching.placed(site, at)
        return self.patching.replacement.swap(runs, site, at if site.at is None else site.at, swept)


def _of_features(site: Site, swaps: Sequence[tuple[int | None, Swap]]) -> Edit:
    values = torch.cat([swap.values if unit is None else swap.values[:, unit, None] for unit, swap in swaps], dim=1)
    change = through(site.basis, [Part(unit, swap.add, swap.change) for unit, swap in swaps])
    first = swaps[0][1]
    if first.change:
        change = change._replace(alone_from=first.change.alone_from)
    return Edit.of(site.name, site.layer, first.nodes, values, change=change)
