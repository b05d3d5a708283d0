"""From sites and positions to the engine's cells, and from those to a table of effects.

A `Patching` holds what is the same for all items: the direction, the intervention and the metric. A `Target` is one
item with its two passes, and makes that item's edits and cells. An *effect* is how far an edit moves the metric: up
from the corrupt run's value, or down from the clean run's.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import get_args

import numpy as np
import pandas as pd
import torch

from interp.backend.bases import Coder, LeftOut
from interp.backend.network import Network
from interp.backend.sites import Site, as_at
from interp.edits.alignment import Aligned, naming, other_side
from interp.edits.interventions import Intervention
from interp.edits.metrics import build_metric, read_nodes, require_measurable
from interp.edits.operations import InBasis
from interp.edits.options import ABLATIONS, At, Direction, MetricChoice
from interp.edits.values import OtherRun
from interp.engine.cells import ADD, SET, Cells, Edit, Metric, Pass, Wanted
from interp.engine.runner import Runner
from interp.errors import InputError, require_choice
from interp.stimuli.pairs import SIDES

# In a coarse precision, the noise floor of an effect is the largest of so many changes by rounding alone.
JITTERS = 4


def activations_to_keep(sites: Iterable[Site]) -> Wanted:
    """List what a pass must keep for patching these sites.

    Most sites are kept in every layer, since the next sweep may want them. Patterns and experts are too large for that.
    """
    sites = list(sites)
    transcoder_inputs = {site.basis.reads for site in sites if site.basis and site.basis.reads}
    kept = {(site.name, site.layer) if site.name in ("pattern", "expert") else site.name for site in sites}
    return transcoder_inputs | kept


def distinct_ats(sites: Iterable[Site], at: At) -> list[At]:
    """List the positions at which these sites are edited. `at` is for those that have none of their own."""
    return list(dict.fromkeys(at if site.at is None else site.at for site in sites)) or [at]


@dataclass(frozen=True)
class Patching:
    """By default it patches from the pair's other text. `keys` are for every pattern that has none of its own."""

    direction: str
    intervention: Intervention = field(default_factory=lambda: Intervention("pair", SET, OtherRun()))
    metric: MetricChoice = None
    seed: int = 0
    keys: At | None = None

    def __post_init__(self) -> None:
        require_choice("direction", self.direction, get_args(Direction))
        if self.keys is not None:
            object.__setattr__(self, "keys", as_at(self.keys))

    @property
    def arguments(self) -> dict[str, object]:
        """What a saved result records of it."""
        options = {"direction": self.direction, "metric": self.metric, "seed": self.seed, "keys": self.keys}
        return options | {"source": None} | self.intervention.arguments

    @property
    def into(self) -> str:
        """The side whose run is edited."""
        return "corrupt" if self.direction == "sufficiency" and self.intervention.name not in ABLATIONS else "clean"

    @property
    def by_scale(self) -> dict[float, "Patching"]:
        """The same patching at each scale of an `Add` that has a list of them. Any other edit gives none."""
        return {scale: replace(self, intervention=scaled) for scale, scaled in self.intervention.by_scale().items()}

    def positions(self, item: Aligned, at: At) -> list[int]:
        """List the nodes of the edited run that `at` selects."""
        return self.intervention.values.positions(item, at, self.into)

    def placed(self, site: Site, at: At) -> Site:
        """Give the site the call's positions and keys, unless it has its own."""
        keys = self.keys if site.name == "pattern" and site.keys is None else site.keys
        if site.at is not None and keys == site.keys:
            return site
        return replace(site, at=at if site.at is None else site.at, keys=keys)

    def check(
        self, runner: Runner, items: Sequence[Aligned], sites: Sequence[Site], at: At, swept: bool = False
    ) -> None:
        """Refuse before any work what could not be done. If `swept`, each unit is edited by itself."""
        if self.keys is not None and all(site.name != "pattern" for site in sites):
            raise InputError('keys= narrows attention patterns, so it needs the site "pattern".')
        sites = [self.placed(site, at) for site in sites]
        at_first_scale = next(iter(self.by_scale.values()), self)
        at_first_scale.intervention.check(runner, items, sites, swept)
        keys = {site.keys for site in sites if site.keys is not None}
        if "each" in keys:
            raise InputError(
                'The keys of a pattern are edited together, so there is no keys="each". For all of them at once, use '
                '"all". For one at a time, make a call for each, with keys=0, keys=1 and so on.'
            )
        selections = [*distinct_ats(sites, at), *keys]
        for item in items:
            with naming(item.pair.where):
                if not item.open_ended:
                    require_measurable(item, self.metric)
                for selection in selections:
                    self.positions(item, selection)
        for selection in ("answer", "answer:first"):
            if selection in selections and not any(item.positions(selection, self.into) for item in items):
                raise InputError(
                    f'Every answer and foil is one token, after which nothing is scored, so "{selection}" selects '
                    'nothing. Use "last", the token that predicts the answer.'
                )

    def prepared(self, runner: Runner, items: Sequence[Aligned], sites: Sequence[Site], at: At) -> "Patching":
        """Give a copy that holds whatever its values need from all the items, such as their mean."""
        placed = [self.placed(site, at) for site in (*sites, *self.left_out(sites))]
        values = self.intervention.values.prepared(runner, items, placed, activations_to_keep(sites))
        return replace(self, intervention=replace(self.intervention, values=values))

    def left_out(self, sites: Iterable[Site]) -> list[Site]:
        """Give, for each autoencoder among the sites, a site for what it does not rebuild, if this edit suits that."""
        if not self.intervention.takes_any_shape:
            return []
        coded_sites = dict.fromkeys(replace(site, unit=None) for site in sites if isinstance(site.basis, Coder))
        return [replace(site, basis=LeftOut(site.basis)) for site in coded_sites]

    def targets(self, runner: Runner, items: Sequence[Aligned], wanted: Wanted) -> list["Target"]:
        """Run both texts of each item, and keep the `wanted` activations."""
        donors = self.intervention.values.source_passes(runner, items, other_side(self.into), wanted)
        passes = runner.passes([item.tree(side) for item in items for side in SIDES], wanted)
        return [
            self.target(runner, item, passes[2 * index], passes[2 * index + 1], donors[index] if donors else None)
            for index, item in enumerate(items)
        ]

    def target(self, runner: Runner, item: Aligned, clean: Pass, corrupt: Pass, donor: Pass | None = None) -> "Target":
        logits = runner.logits(clean, read_nodes(item, "clean")) if self.metric == "kl" else None
        metrics = {} if item.open_ended else {side: build_metric(item, side, self.metric, logits) for side in SIDES}
        return Target(self, runner.network, item, {"clean": clean, "corrupt": corrupt}, metrics, donor)


@dataclass(frozen=True, eq=False)
class Target:
    """One item, run and ready to be patched. `passes` and `metrics` are by side.

    There is a `donor` if the values come from a third pass, such as another model's or another item's.
    """

    patching: Patching
    network: Network
    item: Aligned
    passes: dict[str, Pass]
    metrics: dict[str, Metric]
    donor: Pass | None

    @property
    def into(self) -> str:
        return self.patching.into

    @property
    def base(self) -> Pass:
        """The pass that is edited."""
        return self.passes[self.into]

    @property
    def source(self) -> Pass:
        """The pass that the values come from."""
        return self.donor or self.passes[other_side(self.into)]

    @property
    def device(self) -> torch.device:
        return self.base.final.device

    def baselines(self) -> list[Cells]:
        """Make the unedited cell of the clean text, and that of the corrupt text."""
        return [Cells(self.passes[side], self.metrics[side]) for side in SIDES]

    def cells(self, edits: Sequence[Edit], count: int = 1) -> Cells:
        return Cells(self.base, self.metrics[self.into], edits, count)

    def patched(self, sites: Sequence[Site], at: At) -> Cells:
        """Make the one cell in which all these sites are patched."""
        return self.cells(self.edits(sites, at))

    def whole_edit(self, site: Site, at: At, swept: bool = False) -> Edit:
        """Edit every unit of the site, in one cell. With a basis, this edits features, which `edits` must decode."""
        site = self.patching.placed(site, at)
        return self.patching.intervention.edit(self, site, at if site.at is None else site.at, swept)

    def edits(self, sites: Sequence[Site], at: At, only: int | None = None) -> list[Edit]:
        """Make the edits of these sites for one cell, at all their positions or `only` at that one."""
        # The features of one basis at the same tokens change together, so that the site is encoded only once.
        groups: dict[Site, list[Site]] = {}
        for site in sites:
            key = self.patching.placed(replace(site, unit=None), at) if site.basis else site
            groups.setdefault(key, []).append(site)
        edits = []
        for group in groups.values():
            whole_edits = [self.whole_edit(site, at).only_node(only) for site in group]
            if group[0].basis:
                edits.append(_edit_in_basis(group, whole_edits))
            else:
                edits.append(whole_edits[0].only_unit(group[0].unit))
        return edits


def _edit_in_basis(features: Sequence[Site], whole_edits: Sequence[Edit]) -> Edit:
    """Join the edits of some features of one basis into one edit of the site's activations."""
    steps, columns = [], []
    for site, edit in zip(features, whole_edits, strict=True):
        steps.append((site.unit, edit.operation))
        columns.append(edit.values if site.unit is None else edit.values[:, site.unit, None])
    return replace(whole_edits[0], values=torch.cat(columns, dim=1), operation=InBasis(features[0].basis, steps))


def at_each_scale(targets: Sequence[Target], measure: Callable[[Sequence[Target]], pd.DataFrame]) -> pd.DataFrame:
    """Give the table that `measure` makes. With several scales it has the rows of each, and the column `scale`."""
    by_scale = targets[0].patching.by_scale
    if not by_scale:
        return measure(targets)
    tables = []
    for scale, patching in by_scale.items():
        table = measure([replace(target, patching=patching) for target in targets])
        table.insert(0, "scale", scale)
        tables.append(table)
    return pd.concat(tables, ignore_index=True).sort_values("index", kind="stable", ignore_index=True)


def measure_effects(runner: Runner, targets: Sequence[Target], cells: Iterable[Sequence[Cells]]) -> pd.DataFrame:
    """Measure each target's cells. The table has a row for each, with the target's `index`, metrics and effect."""
    cells = list(cells)
    metrics = runner.measure([group for groups in cells for group in groups] + _baselines(targets))
    counts = [sum(group.count for group in groups) for groups in cells]
    patched, baselines = np.split(metrics, [sum(counts)])
    return _effect_table(runner, targets, counts, patched, baselines)


def joint_effects(
    runner: Runner, targets: Sequence[Target], sites: Sequence[Site], cell: Callable[[Target, Sequence[Site]], Cells]
) -> pd.DataFrame:
    """Measure each target's one `cell` of these sites. `error_effect` is that of what their autoencoders leave out."""
    table = measure_effects(runner, targets, ([cell(target, sites)] for target in targets))
    if error_sites := targets[0].patching.left_out(sites):
        error_cells = ([cell(target, error_sites)] for target in targets)
        table["error_effect"] = measure_effects(runner, targets, error_cells)["effect"]
    return table


def estimate_effects(runner: Runner, targets: Sequence[Target], changes: Sequence[np.ndarray]) -> pd.DataFrame:
    """Make the table of effects from each target's expected changes to the metric of the patched run."""
    baselines = runner.measure(_baselines(targets))
    clean, corrupt = baselines.reshape(-1, 2).T
    starts = clean if targets[0].into == "clean" else corrupt
    patched = np.concatenate([start + change.astype(float) for start, change in zip(starts, changes, strict=True)])
    return _effect_table(runner, targets, [len(change) for change in changes], patched, baselines)


def _baselines(targets: Sequence[Target]) -> list[Cells]:
    return [cell for target in targets for cell in target.baselines()]


def _effect_table(
    runner: Runner, targets: Sequence[Target], counts: list[int], patched: np.ndarray, baselines: np.ndarray
) -> pd.DataFrame:
    """`patched` has `counts[i]` metrics of target i. `baselines` has each target's clean and corrupt metric."""
    index = np.repeat(np.arange(len(targets)), counts)
    clean, corrupt = baselines.reshape(-1, 2)[index].T
    into_clean = targets[0].into == "clean"
    table = pd.DataFrame({"index": index, "metric_clean": clean, "metric_corrupt": corrupt, "metric_patched": patched})
    table["effect"] = clean - patched if into_clean else patched - corrupt
    if runner.network.is_coarse:
        jittered = runner.measure([_jittered(runner, target) for target in targets]).reshape(-1, JITTERS)
        table["noise_floor"] = np.abs(jittered[index] - (clean if into_clean else corrupt)[:, None]).max(1)
    return table


def _jittered(runner: Runner, target: Target) -> Cells:
    """Make cells that move the embeddings in their last digit, so that only rounding changes the metric."""
    start = min(target.item.prefix, target.metrics[target.into].reads[0])
    embeddings = target.base["resid_pre", 0][start:]
    factors = torch.stack([runner.network.jitter(seed) for seed in range(JITTERS)]).to(embeddings.device)
    changes = (factors[:, None] * embeddings).flatten(0, 1)
    rows = np.arange(len(changes))
    cells, nodes = np.divmod(rows, len(embeddings))
    return target.cells([Edit("resid_pre", 0, changes, cells, start + nodes, rows, operation=ADD)], JITTERS)
