"""Measuring cells against their pair's baselines, for every method that patches.

An *effect* is how far an edit moves the metric: from the corrupt run's value up to the patched one, or from the clean
run's down to it.
"""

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
