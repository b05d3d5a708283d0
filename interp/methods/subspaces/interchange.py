"""Interchanges in a few directions of a site: fitting them, and measuring them beside their controls."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from interp.backend.sites import Site
from interp.backend.tokenizer import Tokenizer
from interp.edits.alignment import Aligned
from interp.edits.effects import measure_effects
from interp.edits.patching import Patching, Target, wanted_for
from interp.engine.batching import a_few_at_a_time
from interp.engine.cells import Cells, Edit, Metric
from interp.engine.runner import Runner
from interp.seeds import stream

METHODS = ("das", "mean", "probe", "pca")
Directions = Float[Tensor, "rank width"]
# The loss is looked at after so many steps, in whole epochs. It has settled once it falls by less than this share of
# its fall so far.
ROUND, SETTLED, MOST_STEPS = 10, 0.02, 400


@dataclass(frozen=True)
class Interchanges:
    """Clean into corrupt at each of `sites`, which have their positions, one site at a time."""

    sites: Sequence[Site]
    patching: Patching
    rank: int
    seed: int

    def targets(self, runner: Runner, items: Sequence[Aligned]) -> list[Target]:
        return self.patching.targets(runner, items, wanted_for(self.sites))

    def differences(self, target: Target, site: Site) -> tuple[list[int], Float[Tensor, "node width"]]:
        """The nodes that are patched, and clean minus corrupt there."""
        swap = target.swap(site, "last")
        return swap.nodes, (swap.values.float() - swap.current(target.base).float()).flatten(1)

    def of_control(self, runner: Runner, target: Target) -> Target:
        """The same pair, with each token that is scored replaced by an unrelated one, always the same."""
        unrelated = _unrelated(runner.tokenizer, self.seed)
        metrics = {
            side: replace(own, tokens=[unrelated[token % len(unrelated)] for token in own.tokens])
            for side, own in target.metrics.items()
        }
        return replace(target, metrics=metrics)

    def random(self, width: int, *name: object) -> Directions:
        rows = stream(self.seed, "subspace", *name).normal(size=(self.rank, width))
        return _orthonormal(torch.from_numpy(rows).float())

    def measured(
        self, runner: Runner, items: Sequence[Aligned], bases: Sequence[Mapping[Site, Sequence[Directions]]]
    ) -> pd.DataFrame:
        """`bases` has, for each item and site, the basis that was fitted and that of the control task."""
        targets = self.targets(runner, items)
        cells, controls = [], []
        for target, own in zip(targets, bases, strict=True):
            control, tried, controlled = self.of_control(runner, target), [], []
            for site in self.sites:
                nodes, change = self.differences(target, site)
                random = self.random(change.shape[1], target.item.pair.group, str(site))
                fitted, for_control, chance = (
                    _within(change, basis.to(change.device)) for basis in (*own[site], random)
                )
                tried.append(_adding(target, [(site, nodes, part) for part in (fitted, change, chance)]))
                controlled.append(_adding(control, [(site, nodes, for_control)]))
            cells.append(tried)
            controls.append((control, controlled))
        found = measure_effects(runner, targets, cells)
        table = found[::3].reset_index(drop=True)
        table["whole_effect"], table["random_effect"] = (found["effect"][start::3].to_numpy() for start in (1, 2))
        table["control_effect"] = measure_effects(runner, *zip(*controls, strict=True))["effect"]
        has_foil = np.array([bool(item.pair.foils) for item in items])[table["index"]]
        table["flipped"] = (table["metric_patched"] > 0).astype(float).where(has_foil)
        labels = pd.DataFrame(
            [(site.name, site.layer, str(site.at)) for site in self.sites] * len(items), columns=["site", "layer", "at"]
        )
        return pd.concat([labels, table], axis=1)


@cache
def _unrelated(tokenizer: Tokenizer, seed: int) -> list[int]:
    return stream(seed, "control").permutation(tokenizer.ordinary_ids).tolist()


def _orthonormal(rows: Directions) -> Directions:
    q, r = torch.linalg.qr(rows.T)
    return (q * torch.where(r.diagonal() < 0, -1, 1)).T


def _within(change: Float[Tensor, "node width"], basis: Directions) -> Float[Tensor, "node width"]:
    return change @ basis.T @ basis


def _adding(target: Target, additions: Sequence[tuple[Site, list[int], Tensor]], metric: Metric | None = None) -> Cells:
    """A cell for each addition. Those of one site and layer are one edit."""
    places: dict[tuple[str, int], list[int]] = {}
    for cell, (site, _, _) in enumerate(additions):
        places.setdefault((site.name, site.layer), []).append(cell)
    edits = []
    for place, cells in places.items():
        nodes, values = (own for own in zip(*(additions[cell][1:] for cell in cells), strict=True))
        rows = torch.cat(values).view(-1, *target.base[place].shape[1:])
        owners, where = np.repeat(cells, list(map(len, nodes))), np.concatenate(nodes).astype(int)
        edits.append(Edit(*place, rows, owners, where, np.arange(len(rows)), add=True))
    return Cells(target.base, metric or target.metrics["corrupt"], edits, len(additions))


@dataclass(frozen=True)
class Fitting:
    """`flipped` are the ids of the pairs whose clean side is of the second class."""

    interchanges: Interchanges
    method: str
    flipped: frozenset[str]
    epochs: int | None
    batch_size: int
    learning_rate: float

    def bases(
        self, runner: Runner, items: Sequence[Aligned], name: str, controlled: bool
    ) -> dict[Site, list[Directions]]:
        """For each site the basis, and if it is `controlled` that of the control task."""
        found = {site: self._from_activations(site, sides, name) for site, sides in self._sides(runner, items).items()}
        if self.method != "das":
            # These never see the answers, so the control task gives the same basis.
            return {site: [basis] * (1 + controlled) for site, basis in found.items()}
        return self._trained(runner, items, found, name, controlled)

    def _sides(self, runner: Runner, items: Sequence[Aligned]) -> dict[Site, Float[Tensor, "2 row width"]]:
        """The activations of the first class and of the second."""
        rows: dict[Site, list[Tensor]] = {site: [] for site in self.interchanges.sites}
        for target in (own for some in a_few_at_a_time(items) for own in self.interchanges.targets(runner, some)):
            for site, own in rows.items():
                swap = target.swap(site, "last")
                both = torch.stack([swap.values, swap.current(target.base)]).flatten(2).float().cpu()
                own.append(both.flip(0) if target.item.id in self.flipped else both)
        return {site: torch.cat(own, dim=1) for site, own in rows.items()}

    def _from_activations(self, site: Site, sides: Float[Tensor, "2 row width"], name: str) -> Directions:
        """Where the activations give fewer directions than the rank, random ones make up the rest."""
        changes = sides[0] - sides[1]
        if not changes.any():
            found = changes[:0]
        elif self.method == "mean":
            found = changes.mean(0, keepdim=True)
        elif self.method == "probe":
            from sklearn.linear_model import LogisticRegression

            # Centred and scaled as a whole, so that the weights keep the site's own geometry.
            x = sides.flatten(0, 1).double()
            x = (x - x.mean(0)) / (x - x.mean(0)).square().mean().sqrt()
            found = torch.from_numpy(
                LogisticRegression(max_iter=2000).fit(x.numpy(), np.repeat([1, 0], len(changes))).coef_
            ).float()
        else:
            _, sizes, directions = torch.linalg.svd(changes, full_matrices=False)
            found = directions[sizes > 1e-5 * sizes[0]]
            found = found * torch.where(found @ changes.sum(0) < 0, -1, 1)[:, None]
        spare = self.interchanges.random(changes.shape[1], name, str(site))
        return _orthonormal(torch.cat([found[found.any(1)], spare])[: self.interchanges.rank])

    def _batches(self, items: Sequence[Aligned], name: str) -> Iterator[list[Aligned]]:
        random = stream(self.interchanges.seed, "batches", name)
        while True:
            for batch in np.array_split(random.permutation(len(items)), -(-len(items) // self.batch_size)):
                yield [items[index] for index in batch]

    @torch.enable_grad()
    def _trained(
        self, runner: Runner, items: Sequence[Aligned], starts: Mapping[Site, Directions], name: str, controlled: bool
    ) -> dict[Site, list[Directions]]:
        """Every site and task descends side by side, from the differences' top components, until its loss settles."""
        tasks = range(1 + controlled)
        weights = {(site, task): start.clone().requires_grad_() for site, start in starts.items() for task in tasks}
        optimiser, batches = torch.optim.Adam(weights.values(), self.learning_rate), self._batches(items, name)
        epoch = -(-len(items) // self.batch_size)
        steps = epoch * (self.epochs or -(-ROUND // epoch))
        going, losses = dict(weights), {key: list[float]() for key in weights}
        for _ in range(1 if self.epochs else max(MOST_STEPS // steps, 3)):
            seen = []
            for batch in islice(batches, steps):
                optimiser.zero_grad()
                seen.append(self._step(runner, batch, going))
                optimiser.step()
            for key, (first, *_), mean in zip(list(going), np.transpose(seen), np.mean(seen, axis=0), strict=True):
                earlier = losses[key] = losses[key] or [first]
                if len(earlier) > 1 and earlier[-1] - mean <= SETTLED * abs(earlier[0] - mean):
                    del going[key]
                earlier.append(mean)
            if not going:
                break
        return {site: [_orthonormal(weights[site, task].detach()) for task in tasks] for site in starts}

    def _step(self, runner: Runner, batch: Sequence[Aligned], weights: Mapping[tuple[Site, int], Tensor]) -> np.ndarray:
        """Give the weights their gradients, and return each one's mean loss."""
        bases = {key: _orthonormal(own).to(runner.network.device) for key, own in weights.items()}
        groups, leaves, made, owners = [], [], [], []
        for target in self.interchanges.targets(runner, batch):
            changes = {site: self.interchanges.differences(target, site) for site in {site for site, _ in bases}}
            for task, own in enumerate((target, self.interchanges.of_control(runner, target))):
                if keys := [(number, key) for number, key in enumerate(bases) if key[1] == task]:
                    additions = [
                        (site, changes[site][0], _within(changes[site][1], bases[site, task])) for _, (site, _) in keys
                    ]
                    group = _adding(own, additions, _loss(own))
                    # The model's backward passes go a batch at a time, as far as these.
                    cut = [replace(edit, values=edit.values.detach().requires_grad_()) for edit in group.edits]
                    groups.append(replace(group, edits=cut))
                    leaves.append([edit.values for edit in cut])
                    made += [edit.values for edit in group.edits]
                    owners += [number for number, _ in keys]
        losses = runner.backpropagate(groups, leaves)
        ends = [
            (value, leaf.grad / len(batch))
            for value, leaf in zip(made, (leaf for own in leaves for leaf in own), strict=True)
            if leaf.grad is not None
        ]
        if ends:
            torch.autograd.backward([value for value, _ in ends], [gradient for _, gradient in ends])
        return np.bincount(owners, losses) / len(batch)


def _loss(target: Target) -> Metric:
    """The cross-entropy of the clean side's answer in the patched run, against its foil if it has one."""
    metric = target.metrics["corrupt"]
    if target.item.pair.foils:
        return replace(metric, combine=lambda picked: torch.nn.functional.softplus(-metric.combine(picked)))
    return replace(metric, combine=lambda picked: -metric.combine(picked))
