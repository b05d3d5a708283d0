"""Measuring cells against their pair's baselines, for every probe that patches."""

from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd
import torch

from interp.engine.cells import Cell, Edit
from interp.engine.runner import Runner
from interp.interventions.patching import Target


def measure_effects(runner: Runner, targets: Sequence[Target], cells: Iterable[Sequence[Cell]]) -> pd.DataFrame:
    """A row per cell, in order, with its target's `index`, the three metrics and the effect."""
    cells = list(cells)
    patched = runner.measure([cell for own in cells for cell in own] + _baselines(targets))
    return _effect_table(runner, targets, [len(own) for own in cells], patched)


def estimate_effects(runner: Runner, targets: Sequence[Target], changes: Sequence[np.ndarray]) -> pd.DataFrame:
    """The same, from each target's expected changes to the metric of the patched run."""
    baselines = runner.measure(_baselines(targets))
    starts = baselines[targets[0].patching.into == "corrupt" :: 2]
    patched = [start + change.astype(float) for start, change in zip(starts, changes, strict=True)]
    return _effect_table(runner, targets, [len(own) for own in changes], np.concatenate([*patched, baselines]))


def _baselines(targets: Sequence[Target]) -> list[Cell]:
    return [cell for target in targets for cell in target.baselines()]


def _effect_table(
    runner: Runner, targets: Sequence[Target], counts: list[int], values: Sequence[float] | np.ndarray
) -> pd.DataFrame:
    """`values` are the metrics of each target's `counts` cells, and then each one's clean and corrupt."""
    index = np.repeat(np.arange(len(targets)), counts)
    patched, baselines = np.split(np.asarray(values, dtype=float), [len(index)])
    clean, corrupt = baselines.reshape(-1, 2)[index].T
    into_clean = targets[0].patching.into == "clean"
    table = pd.DataFrame({"index": index, "metric_clean": clean, "metric_corrupt": corrupt, "metric_patched": patched})
    table["effect"] = clean - patched if into_clean else patched - corrupt
    if runner.network.dtype != torch.float32:
        drift = np.array(runner.measure([_self_patch(target) for target in targets]))
        table["noise_floor"] = np.abs(drift[index] - (clean if into_clean else corrupt))
    return table


def _self_patch(target: Target) -> Cell:
    """A patch that changes nothing, yet has every layer run again: what it moves is rounding."""
    node = min(target.item.prefix, target.metrics[target.patching.into].reads[0])
    nothing = torch.zeros_like(target.base.final[:1])
    return target.cell([Edit("resid_pre", 0, None, [node], nothing, add=True)])
