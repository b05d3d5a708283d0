"""From sites and positions to edits: which run is patched, and where the new values come from."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from interp.backend.sites import Site
from interp.engine.cells import Cells, Edit, Metric, Pass, Wanted
from interp.engine.runner import Runner
from interp.errors import InputError, require_choice
from interp.interventions.ablations import draw_donors, mean_activations, slots_of
from interp.interventions.alignment import Aligned, At, naming, other, warn_about
from interp.interventions.metrics import (
    MetricChoice,
    build_metric,
    read_nodes,
    require_measurable,
    require_metric,
    tree_and_chains,
)
from interp.stimuli.pairs import SIDES

DIRECTIONS = ("sufficiency", "necessity")
ABLATIONS = ("zero", "mean", "resample")
REPLACEMENTS = ("pair", *ABLATIONS)


def wanted_for(sites: Iterable[Site]) -> Wanted:
    """Most sites are kept in every layer, for the next sweep. A pattern or every expert's output is too large."""
    return {(site.name, site.layer) if site.name in ("pattern", "expert") else site.name for site in sites}


class Swap(NamedTuple):
    """New values for every unit of one site, at some nodes of the patched run."""

    site: str
    layer: int
    nodes: list[int]
    values: Float[Tensor, "node ..."]
    keys: Sequence[int] = ()

    def edit(self, unit: int | None = None, add: bool = False) -> Edit:
        return Edit.of(self.site, self.layer, self.nodes, self.values, unit, add, self.keys)

    def at(self, position: int) -> "Swap":
        row = self.nodes.index(position) if position in self.nodes else len(self.nodes)
        return self._replace(nodes=self.nodes[row : row + 1], values=self.values[row : row + 1])

    def current(self, base: Pass) -> Float[Tensor, "node ..."]:
        """What these values replace."""
        own = base[self.site, self.layer][self.nodes]
        return own[..., list(self.keys)] if self.site == "pattern" else own


@dataclass(frozen=True)
class Patching:
    direction: str
    replace_with: str = "pair"
    metric: MetricChoice = None
    seed: int = 0
    donors: dict[str, Aligned] = field(default_factory=dict, repr=False)
    means: dict[tuple[str, int, At], Float[Tensor, "slot ..."]] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        require_choice("direction", self.direction, DIRECTIONS)
        require_choice("replace_with", self.replace_with, REPLACEMENTS)
        require_metric(self.metric)

    @property
    def arguments(self) -> dict[str, object]:
        return {name: getattr(self, name) for name in ("direction", "replace_with", "metric", "seed")}

    @property
    def into(self) -> str:
        return "corrupt" if self.direction == "sufficiency" and self.replace_with == "pair" else "clean"

    def positions(self, item: Aligned, at: At) -> list[int]:
        """The positions of the patched run that `at` selects. Zeros need no partner."""
        return list(item.positions(at, "clean") if self.replace_with == "zero" else item.partners(at, self.into))

    def check(self, items: Sequence[Aligned], sites: Collection[str], ats: Collection[At]) -> None:
        for item in items:
            with naming(item.pair.where):
                if not item.open_ended:
                    require_measurable(item, self.metric)
                for at in ats:
                    self.positions(item, at)
        if self.replace_with == "pair":
            for at in ats:
                unlike = [item for item in items if item.pairs_unlike_tokens(at)]
                warn_about(unlike, f'"{at}" pairs two different tokens, so the patch also swaps the token.')
        if self.replace_with == "resample" and len({item.pair.group for item in items}) < 2:
            raise InputError("Resampling takes another group's text, so it needs at least two groups.")
        lengths = {len(text.ids) for item in items for text in item.texts.values()}
        if "pattern" in sites and self.replace_with in ("mean", "resample") and len(lengths) > 1:
            raise InputError(f"Patterns of texts of different lengths have no {self.replace_with}. Use pair or zero.")

    def prepared(self, runner: Runner, items: Sequence[Aligned], sites: Wanted, ats: Collection[At]) -> "Patching":
        """With what the ablations need from the other pairs."""
        if self.replace_with == "resample":
            return replace(self, donors=draw_donors(items, self.seed))
        return replace(self, means=mean_activations(runner, items, sites, ats)) if self.replace_with == "mean" else self

    def targets(self, runner: Runner, items: Sequence[Aligned], sites: Wanted) -> list["Target"]:
        trees = [tree_and_chains(item, side)[0] for item in items for side in SIDES]
        trees += [tree_and_chains(self.donors[item.pair.id], "corrupt")[0] for item in items if self.donors]
        passes = runner.passes(trees, sites)
        donors = iter(passes[2 * len(items) :])
        return [
            self.target(runner, item, passes[2 * index], passes[2 * index + 1], next(donors, None))
            for index, item in enumerate(items)
        ]

    def target(self, runner: Runner, item: Aligned, clean: Pass, corrupt: Pass, donor: Pass | None = None) -> "Target":
        logits = runner.logits(clean, read_nodes(item, "clean")) if self.metric == "kl" else None
        metrics = {side: build_metric(item, side, self.metric, logits) for side in SIDES if not item.open_ended}
        return Target(self, item, {"clean": clean, "corrupt": corrupt}, metrics, donor)


@dataclass(frozen=True, eq=False)
class Target:
    """One pair, run and ready to be patched."""

    patching: Patching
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
        return self.cells([self.swap(s.name, s.layer, at if s.at is None else s.at).edit(s.unit) for s in sites])

    def swap(self, site: str, layer: int, at: At) -> Swap:
        item, into, kind = self.item, self.patching.into, self.patching.replace_with
        every_key = range(len(item.texts[into].ids))
        if kind == "zero":
            nodes = list(item.positions(at, into))
            swap = Swap(site, layer, nodes, torch.empty(0), every_key)
            return swap._replace(values=torch.zeros_like(swap.current(self.base)))
        partners = item.partners(at, into)
        if kind == "pair":
            # Inside the shared prefix both runs are the same, so there is nothing to patch.
            partners = {t: s for t, s in partners.items() if not t == s < item.prefix}
            values = self.passes[other(into)][site, layer][list(partners.values())]
            if (site, layer) == ("resid_pre", 0):
                # Nor is there where the embeddings are equal, as nothing comes before them.
                differs = (values != self.base[site, layer][list(partners)]).any(-1)
                return Swap(site, layer, list(compress(partners, differs.tolist())), values[differs])
            if site != "pattern":
                return Swap(site, layer, list(partners), values)
            keys = item.all_partners(into)
            return Swap(site, layer, list(partners), values[..., list(keys.values())], list(keys))
        slots = slots_of(item, at)
        if self.donor is None:
            source = self.patching.means[site, layer, at].to(self.base.final.device)
            rows = {target: slots[partner] for target, partner in partners.items()}
        else:
            source = self.donor[site, layer]
            places = {slot: p for p, slot in slots_of(self.patching.donors[item.pair.id], at).items()}
            rows = {t: places[slots[partner]] for t, partner in partners.items() if slots[partner] in places}
        values = source[list(rows.values())]
        return Swap(site, layer, list(rows), values[..., : len(every_key)] if site == "pattern" else values, every_key)
