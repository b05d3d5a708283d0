"""Measuring cells against their pair's baselines, for every probe that patches."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import pandas as pd
import torch

from interp.backend.sites import Site
from interp.edits.patching import Target
from interp.engine.cells import ADD, Cells, Edit
from interp.engine.runner import Runner

JITTERS = 4


def measure_effects(runner: Runner, targets: Sequence[Target], cells: Iterable[Sequence[Cells]]) -> pd.DataFrame:
    """A row per cell, in order, with its target's `index`, the three metrics and the effect."""
    cells = list(cells)
    values = runner.measure([group for own in cells for group in own] + _baselines(targets))
    counts = [sum(group.count for group in own) for own in cells]
    return _effect_table(runner, targets, counts, *np.split(values, [sum(counts)]))


def joint_effects(
    runner: Runner, targets: Sequence[Target], sites: Sequence[Site], cell: Callable[[Target, Sequence[Site]], Cells]
) -> pd.DataFrame:
    """A row for each target's `cell` of these sites, with the effect of the same on what autoencoders leave out."""
    table = measure_effects(runner, targets, ([cell(target, sites)] for target in targets))
    if errors := targets[0].patching.left_out(sites):
        table["error_effect"] = measure_effects(runner, targets, ([cell(own, errors)] for own in targets))["effect"]
    return table


def estimate_effects(runner: Runner, targets: Sequence[Target], changes: Sequence[np.ndarray]) -> pd.DataFrame:
    """Make the table of effects from each target's expected changes to the metric of the patched run."""
    baselines = runner.measure(_baselines(targets))
    clean, corrupt = baselines.reshape(-1, 2).T
    starts = clean if targets[0].patching.into == "clean" else corrupt
    patched = np.concatenate([start + change.astype(float) for start, change in zip(starts, changes, strict=True)])
    return _effect_table(runner, targets, [len(own) for own in changes], patched, baselines)


def _baselines(targets: Sequence[Target]) -> list[Cells]:
    return [cell for target in targets for cell in target.baselines()]


def _effect_table(
    runner: Runner, targets: Sequence[Target], counts: list[int], patched: np.ndarray, baselines: np.ndarray
) -> pd.DataFrame:
    """`patched` holds each target's `counts` cells, and `baselines` each one's clean and corrupt."""
    index = np.repeat(np.arange(len(targets)), counts)
    clean, corrupt = baselines.reshape(-1, 2)[index].T
    into_clean = targets[0].patching.into == "clean"
    table = pd.DataFrame({"index": index, "metric_clean": clean, "metric_corrupt": corrupt, "metric_patched": patched})
    table["effect"] = clean - patched if into_clean else patched - corrupt
    if runner.network.is_coarse:
        jittered = runner.measure([_jittered(runner, target) for target in targets]).reshape(-1, JITTERS)
        table["noise_floor"] = np.abs(jittered[index] - (clean if into_clean else corrupt)[:, None]).max(1)
    return table


def _jittered(runner: Runner, target: Target) -> Cells:
    """Patches of the embeddings' last digit. Every later rounding then falls anew, as it does after any patch."""
    start = min(target.item.prefix, target.metrics[target.patching.into].reads[0])
    embeddings = target.base["resid_pre", 0][start:]
    steps = torch.stack([runner.network.jitter(seed) for seed in range(JITTERS)]).to(embeddings.device)
    rows = np.arange(JITTERS * len(embeddings))
    cells, nodes = np.divmod(rows, len(embeddings))
    edit = Edit("resid_pre", 0, (steps[:, None] * embeddings).flatten(0, 1), cells, start + nodes, rows, operation=ADD)
    return target.cells([edit], JITTERS)
