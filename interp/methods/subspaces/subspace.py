"""The job of `subspace`: fit a basis without each fold, and measure interchanges in it on that fold.

An interchange patches a site from the clean run into the corrupt run, but only along the rows of an orthonormal basis:

    patched = corrupt + (clean - corrupt) @ basis.T @ basis

The control task is the same pair with unrelated tokens as its answer and foil. A subspace that can be trained to
bring those about as well shows the power of the training, and not what the model represents.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import islice
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from interp.arguments import listed
from interp.backend.sites import Site, as_at
from interp.backend.tokenizer import Tokenizer
from interp.edits.alignment import Aligned
from interp.edits.patching import Patching, Target, activations_to_keep, measure_effects
from interp.engine.batching import a_few_at_a_time
from interp.engine.cells import ADD, Cells, Edit, Metric
from interp.engine.runner import Runner
from interp.engine.selection import sites_in_layers
from interp.errors import InputError, require_count, warn
from interp.jobs.job import Job, Stage, Stages
from interp.methods.inputs import column_of, pairs_of, runner_and_items, warn_of_twins, with_columns
from interp.methods.marking import mark_edit
from interp.methods.patching.grid_job import patching_chunks
from interp.methods.subspaces.fittings import FITTINGS, Fitting
from interp.methods.subspaces.options import FitSubspace
from interp.methods.subspaces.results import basis_name
from interp.results.base import Result
from interp.results.files import ARRAYS, Tables, in_memory, packed
from interp.seeds import stream
from interp.stats.statistics import stable_folds
from interp.stimuli.pairs import Pair

Directions = Float[Tensor, "rank width"]
CLEAN_INTO_CORRUPT = Patching("sufficiency")
# The subspace, the whole site, a random subspace and the control task.
CELLS_PER_SITE = 4
# Training goes in rounds of whole epochs, of at least `ROUND_STEPS` steps. A loss has settled once a round lowers it by
# less than `SETTLED_SHARE` of its whole fall so far.
ROUND_STEPS, SETTLED_SHARE, MOST_TRAINING_STEPS = 10, 0.02, 400
# A dry run times a few steps of training, and supposes that a loss takes the usual number of them to settle.
TRIAL_STEPS, USUAL_STEPS = 2, 40


@dataclass(frozen=True)
class Interchanges:
    """Interchanges of one `rank` at each of the `sites` by itself. Every site has its own positions."""

    sites: Sequence[Site]
    rank: int
    seed: int

    def targets(self, runner: Runner, items: Sequence[Aligned]) -> list[Target]:
        return CLEAN_INTO_CORRUPT.targets(runner, items, activations_to_keep(self.sites))

    def control_task(self, runner: Runner, target: Target) -> Target:
        """Give the same pair, with each scored token replaced by an unrelated one, which is always the same."""
        unrelated = _shuffled_vocabulary(runner.tokenizer, self.seed)
        metrics = {
            side: replace(metric, tokens=[unrelated[token % len(unrelated)] for token in metric.tokens])
            for side, metric in target.metrics.items()
        }
        return replace(target, metrics=metrics)

    def random_basis(self, width: int, *stream_name: object) -> Directions:
        rows = stream(self.seed, "subspace", *stream_name).normal(size=(self.rank, width))
        return _orthonormal(torch.from_numpy(rows).float())

    def held_out_effects(
        self, runner: Runner, items: Sequence[Aligned], bases: Mapping[str, np.ndarray], fold_of: Mapping[str, int]
    ) -> Tables:
        """Measure each item with the bases that were fitted without its fold, or with no fold those fitted on all."""
        targets = self.targets(runner, items)
        controls = [self.control_task(runner, target) for target in targets]
        folds = [fold_of.get(item.pair.group) for item in items]
        cells, control_cells = [], []
        for target, control, fold in zip(targets, controls, folds, strict=True):
            edits, control_edits = [], []
            for site in self.sites:
                whole = _whole_patch(target, site)
                random = self.random_basis(whole.values.shape[1:].numel(), target.item.pair.group, str(site))
                edits += [_within(whole, torch.tensor(bases[basis_name(site, fold)])), whole, _within(whole, random)]
                # No control is fitted on all the items, so an item with no fold gets that of the first fold.
                control_edits.append(_within(whole, torch.tensor(bases[basis_name(site, fold or 0, control=True)])))
            cells.append([_cell_for_each(target, edits)])
            control_cells.append([_cell_for_each(control, control_edits)])
        effects = measure_effects(runner, targets, cells)
        table = effects[::3].reset_index(drop=True)
        table["whole_effect"] = effects["effect"].to_numpy()[1::3]
        table["random_effect"] = effects["effect"].to_numpy()[2::3]
        table["control_effect"] = measure_effects(runner, controls, control_cells)["effect"]
        has_foil = np.array([bool(item.pair.foils) for item in items])[table["index"]]
        table["flipped"] = (table["metric_patched"] > 0).astype(float).where(has_foil)
        rows = [(site.name, site.layer, str(site.at), fold) for fold in folds for site in self.sites]
        labels = pd.DataFrame(rows, columns=["site", "layer", "at", "fold"]).astype({"fold": "Int64"})
        return {"table": with_columns(pd.concat([labels, table], axis=1), pairs_of(items))}


@cache
def _shuffled_vocabulary(tokenizer: Tokenizer, seed: int) -> list[int]:
    return stream(seed, "control").permutation(tokenizer.ordinary_ids).tolist()


def _orthonormal(rows: Directions) -> Directions:
    """Make the rows orthonormal, in order, without turning any of them round."""
    q, r = torch.linalg.qr(rows.T)
    return (q * torch.where(r.diagonal() < 0, -1, 1)).T


def _whole_patch(target: Target, site: Site) -> Edit:
    """Make the edit that adds the clean activations minus the corrupt ones."""
    edit = target.whole_edit(site, "last")
    return replace(edit, values=edit.values.float() - edit.current(target.base).float(), operation=ADD)


def _within(whole: Edit, basis: Directions) -> Edit:
    basis = basis.to(whole.values.device)
    return replace(whole, values=(whole.values.flatten(1) @ basis.T @ basis).view_as(whole.values))


def _cell_for_each(target: Target, edits: Sequence[Edit]) -> Cells:
    return target.cells([edit.moved(edit.cells + cell, edit.nodes) for cell, edit in enumerate(edits)], len(edits))


class _BasisKey(NamedTuple):
    site: Site
    is_control: bool


@dataclass(frozen=True)
class Fitter:
    """Fits the bases of some interchanges. The last three fields matter only to a fitting that is trained."""

    interchanges: Interchanges
    items: Sequence[Aligned]
    fold_of: Mapping[str, int]
    fitting: Fitting
    # The ids of the pairs whose clean side is of the second class.
    reversed_ids: frozenset[str]
    epochs: int | None
    batch_size: int
    learning_rate: float

    def __call__(self, runner: Runner, folds: Sequence[int | None]) -> Tables:
        """Fit the bases and their controls without the chunk's one fold. With None, fit the bases on all items."""
        (fold,) = folds
        # The few items of a dry run may all be in the fold.
        items = [item for item in self.items if self.fold_of[item.pair.group] != fold] or self.items
        bases = {}
        for site, classes in self._class_activations(runner, items).items():
            # These directions never depend on the answers, so the control task has the same.
            bases[_BasisKey(site, False)] = basis = self._from_activations(site, classes, fold)
            if fold is not None:
                bases[_BasisKey(site, True)] = basis
        if self.fitting.is_trained:
            bases = self._train(runner, items, bases, fold)
        arrays = {basis_name(key.site, fold, key.is_control): basis.numpy() for key, basis in bases.items()}
        return self.unpatched_metrics(runner, folds) | {ARRAYS: packed(arrays)}

    def unpatched_metrics(self, runner: Runner, folds: Sequence[int | None]) -> Tables:
        """Saved bases are checked by these few numbers, as training them again would take as long as the job."""
        cells = [cell for target in self.interchanges.targets(runner, self.items[:2]) for cell in target.baselines()]
        return {"baselines": pd.DataFrame({"metric": runner.measure(cells)})}

    def _class_activations(self, runner: Runner, items: Sequence[Aligned]) -> dict[Site, Float[Tensor, "2 row width"]]:
        by_site: dict[Site, list[Tensor]] = {site: [] for site in self.interchanges.sites}
        for batch in a_few_at_a_time(items):
            for target in self.interchanges.targets(runner, batch):
                for site, activations in by_site.items():
                    edit = target.whole_edit(site, "last")
                    sides = torch.stack([edit.values, edit.current(target.base)]).flatten(2).float().cpu()
                    activations.append(sides.flip(0) if target.item.id in self.reversed_ids else sides)
        return {site: torch.cat(activations, dim=1) for site, activations in by_site.items()}

    def _from_activations(self, site: Site, classes: Float[Tensor, "2 row width"], fold: int | None) -> Directions:
        """Where the activations give fewer directions than the rank, random ones make up the rest."""
        random = self.interchanges.random_basis(classes.shape[2], str(fold), str(site))
        if torch.equal(classes[0], classes[1]):
            return _orthonormal(random)
        directions = self.fitting.find_directions(classes)
        return _orthonormal(torch.cat([directions[directions.any(1)], random])[: self.interchanges.rank])

    @torch.enable_grad()
    def _train(
        self, runner: Runner, items: Sequence[Aligned], starts: Mapping[_BasisKey, Directions], fold: int | None
    ) -> dict[_BasisKey, Directions]:
        """Train all the bases side by side, each for the given epochs or else until its own loss settles."""
        weights = {key: start.clone().requires_grad_() for key, start in starts.items()}
        optimiser = torch.optim.Adam(weights.values(), self.learning_rate)
        batches = self._endless_batches(items, fold)
        steps_per_epoch = math.ceil(len(items) / self.batch_size)
        steps_per_round = steps_per_epoch * (self.epochs or math.ceil(ROUND_STEPS / steps_per_epoch))
        rounds = 1 if self.epochs else max(MOST_TRAINING_STEPS // steps_per_round, 3)
        unsettled = dict(weights)
        # For each basis, its very first loss and then the mean loss of each round.
        histories: dict[_BasisKey, list[float]] = {}
        for _ in range(rounds):
            losses = []
            for batch in islice(batches, steps_per_round):
                optimiser.zero_grad()
                losses.append(self._backpropagate(runner, batch, unsettled))
                optimiser.step()
            for key, first, mean in zip(list(unsettled), losses[0], np.mean(losses, axis=0), strict=True):
                history = histories.setdefault(key, [first])
                if len(history) > 1 and history[-1] - mean <= SETTLED_SHARE * abs(history[0] - mean):
                    del unsettled[key]
                history.append(mean)
            if not unsettled:
                break
        return {key: _orthonormal(weight.detach()) for key, weight in weights.items()}

    def _endless_batches(self, items: Sequence[Aligned], fold: int | None) -> Iterator[list[Aligned]]:
        random = stream(self.interchanges.seed, "batches", str(fold))
        while True:
            for batch in np.array_split(random.permutation(len(items)), math.ceil(len(items) / self.batch_size)):
                yield [items[index] for index in batch]

    def _backpropagate(
        self, runner: Runner, batch: Sequence[Aligned], weights: Mapping[_BasisKey, Tensor]
    ) -> Float[np.ndarray, " basis"]:
        """Give the weights their gradients, and return each one's mean loss."""
        bases = {key: _orthonormal(weight).to(runner.network.device) for key, weight in weights.items()}
        numbers = {key: number for number, key in enumerate(bases)}
        groups, basis_of_cell, additions = [], [], []
        for target in self.interchanges.targets(runner, batch):
            patches = {site: _whole_patch(target, site) for site in {key.site for key in bases}}
            for is_control, task in ((False, target), (True, self.interchanges.control_task(runner, target))):
                keys = [key for key in bases if key.is_control == is_control]
                edits = [_within(patches[key.site], bases[key]) for key in keys]
                # The engine goes backwards once for each of its batches, which would free the graph that leads to the
                # weights. So it gets detached copies of the additions, whose gradients are passed on afterwards.
                detached = [replace(edit, values=edit.values.detach().requires_grad_()) for edit in edits]
                if keys:
                    groups.append(replace(_cell_for_each(task, detached), metric=_loss(task)))
                basis_of_cell += [numbers[key] for key in keys]
                additions += [edit.values for edit in edits]
        losses = runner.backpropagate(groups, [[edit.values for edit in group.edits] for group in groups])
        leaves = [edit.values for group in groups for edit in group.edits]
        reached = [addition for addition, leaf in zip(additions, leaves, strict=True) if leaf.grad is not None]
        if reached:
            torch.autograd.backward(reached, [leaf.grad / len(batch) for leaf in leaves if leaf.grad is not None])
        return np.bincount(basis_of_cell, losses) / len(batch)


def _loss(target: Target) -> Metric:
    """The cross-entropy of the clean side's answer in the patched run, against its foil if it has one."""
    metric = target.metrics["corrupt"]
    if target.item.pair.foils:
        return replace(metric, combine=lambda picked: torch.nn.functional.softplus(-metric.combine(picked)))
    return replace(metric, combine=lambda picked: -metric.combine(picked))


class SubspaceJob(Job):
    other_tables = (ARRAYS,)

    def __init__(self, options: FitSubspace) -> None:
        runner, self.items = runner_and_items(options.model, options.pairs)
        pairs = pairs_of(self.items)
        super().__init__(runner, pairs)
        self.options = options
        fitting = FITTINGS[options.method]
        ats = dict.fromkeys(map(as_at, listed("at", options.at)))
        sites = sites_in_layers(runner, options.sites, options.layers)
        self.sites = [replace(site, at=at) for at in ats for site in sites]
        narrowest = min(math.prod(runner.network.shape(site)) for site in sites)
        require_count("rank", options.rank, most=1 if fitting.separates_classes else narrowest)
        if "each" in ats or any(site.is_pattern for site in sites):
            raise InputError('A subspace needs a site of fixed size, and places such as at=["subject:last", "last"].')
        if not 0 < options.learning_rate <= 1:
            raise InputError(f"learning_rate must be above 0 and at most 1, not {options.learning_rate}.")
        self.interchanges = Interchanges(self.sites, options.rank, options.seed)
        CLEAN_INTO_CORRUPT.check(runner, self.items, self.sites, "last")
        self.fold_of = stable_folds((pair.group for pair in pairs), options.folds, options.seed)
        warn_of_twins(self.items, self.fold_of)
        reversed_ids = _ids_of_second_class(pairs, options.label, fitting)
        training = options.epochs, options.batch_size, options.learning_rate
        self.fitter = Fitter(self.interchanges, self.items, self.fold_of, fitting, reversed_ids, *training)
        self.cells = CELLS_PER_SITE * len(self.sites) * len(self.items)
        self.arguments = {"sites": self.sites}
        self.marked_item = mark_edit(runner, self.items[0], CLEAN_INTO_CORRUPT, self.sites, "last")

    def stages(self) -> Stages:
        options = self.options
        steps_per_epoch = math.ceil(len(self.items) / options.batch_size)
        steps = options.epochs * steps_per_epoch if options.epochs else max(USUAL_STEPS, 2 * steps_per_epoch)
        yield Stage(
            "fit",
            self.fitter,
            # Each chunk is a fold to leave out. With None, the bases are fitted on all the items.
            [[fold] for fold in (*range(options.folds), None)],
            check=self.fitter.unpatched_metrics,
            trial=replace(self.fitter, epochs=1, items=self.items[: TRIAL_STEPS * options.batch_size]),
            trial_share=min(TRIAL_STEPS / (options.folds * steps), 1) if self.fitter.fitting.is_trained else 1,
        )
        self.arrays = bases = in_memory(self.arrays or {})
        return (yield self._held_out_stage(bases))

    def _held_out_stage(self, bases: Mapping[str, np.ndarray]) -> Stage:
        task = partial(self.interchanges.held_out_effects, bases=bases, fold_of=self.fold_of)
        return Stage("table", task, patching_chunks(self.items, lambda item: CELLS_PER_SITE * len(self.sites)))

    def stages_to_recheck(self, finished: Result) -> list[Stage]:
        return [self._held_out_stage(in_memory(finished.arrays))]


def _ids_of_second_class(pairs: Sequence[Pair], label: str | None, fitting: Fitting) -> frozenset[str]:
    """Give the pairs whose clean side is of the second class. Without a label, there are none."""
    if label is None:
        contrasts = {frozenset((pair.answers, pair.foils)) for pair in pairs if pair.foils}
        if fitting.separates_classes and len(contrasts) == 1 and len({pair.answers for pair in pairs}) == 2:
            warn(
                "Answer and foil change places among the pairs, so their differences cancel. "
                'Give label=, such as "answer".'
            )
        return frozenset()
    values = column_of(pairs, label)
    classes = sorted(set(values))
    if len(classes) > 2:
        raise InputError(
            f'The column "{label}" has {len(classes)} values. It must say which of two classes the clean side is.'
        )
    return frozenset(pair.id for pair, value in zip(pairs, values, strict=True) if value != classes[0])
