"""Patching the top k sites together on items that they were not ranked on, beside random sets of k other sites."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Self

import numpy as np
import pandas as pd

from interp.backend.bases import Basis
from interp.backend.network import Network
from interp.backend.sites import Site
from interp.edits.alignment import Aligned
from interp.edits.metrics import read_nodes
from interp.edits.options import At
from interp.edits.patching import Patching, Target, measure_effects
from interp.engine.plan import stays_at_its_token
from interp.engine.runner import Runner
from interp.errors import warn
from interp.methods.inputs import pairs_of, with_columns
from interp.seeds import stream


@dataclass(frozen=True)
class HeldOutPatch:
    """Called on some items, it gives a row for each item, kind of site, k and direction."""

    # For each fold, the sites from best to worst by the items outside that fold: `LocalizeResult.ranking`.
    ranking: pd.DataFrame
    fold_of: Mapping[str, int]
    # Each kind and layer that is ranked, with its basis if the units are features.
    sites: Sequence[Site]
    at: At
    patching: Patching
    ks: Sequence[int]
    directions: Sequence[str]
    # How many random sets each group gets.
    controls: int

    @cached_property
    def _bases(self) -> dict[tuple[str, int], Basis]:
        return {(site.name, site.layer): site.basis for site in self.sites if site.basis}

    @cached_property
    def _ranked(self) -> dict[tuple[int, str], list[tuple[int, int | None]]]:
        """By fold and kind, each site's layer and unit, in the order of the ranking."""
        ranked: dict[tuple[int, str], list[tuple[int, int | None]]] = {}
        for fold, kind, layer, unit in self.ranking[["fold", "site", "layer", "unit"]].itertuples(index=False):
            ranked.setdefault((fold, kind), []).append((int(layer), None if pd.isna(unit) else int(unit)))
        return ranked

    @cached_property
    def _kinds(self) -> list[str]:
        return list(self.ranking["site"].unique())

    def spot_check(self) -> Self:
        """Give a copy that measures only a few of the same rows."""
        return replace(self, ks=self.ks[:1], directions=self.directions[:1])

    def __call__(self, runner: Runner, items: Sequence[Aligned]) -> dict[str, pd.DataFrame]:
        wanted = {*self._kinds, *(basis.reads for basis in self._bases.values() if basis.reads)}
        tables = [
            self._effects(runner, replace(self.patching, direction=direction).targets(runner, items, wanted))
            for direction in self.directions
        ]
        return {"table": with_columns(pd.concat(tables, ignore_index=True), pairs_of(items))}

    def _effects(self, runner: Runner, targets: Sequence[Target]) -> pd.DataFrame:
        patching = targets[0].patching
        rows, cells, set_counts, error_cells = [], [], [], []
        for index, target in enumerate(targets):
            fold, item_cells, item_error_cells = self.fold_of[target.item.pair.group], [], []
            for kind, k in product(self._kinds, self.ks):
                top, *random_sets = self._site_sets(runner.network, target, kind, k)
                item_cells += [target.patched(sites, self.at) for sites in (top, *random_sets)]
                set_counts.append(1 + len(random_sets))
                if errors := patching.left_out(top):
                    item_error_cells.append(target.patched(errors, self.at))
                layers, names = [site.layer for site in top], [str(site) for site in top]
                rows.append((index, kind, len(top), patching.direction, fold, layers, names))
            cells.append(item_cells)
            error_cells.append(item_error_cells)
        measured = measure_effects(runner, targets, cells)
        # Each row of the table has a run of rows in `measured`: that of its top sites, and then the random sets'.
        top_rows = np.cumsum([0, *set_counts[:-1]])
        table = pd.DataFrame(rows, columns=["index", "site", "k", "direction", "fold", "layers", "sites"])
        table = table.join(measured.drop(columns="index").take(top_rows).reset_index(drop=True))
        if sum(map(len, error_cells)) == len(table):
            table["error_effect"] = measure_effects(runner, targets, error_cells)["effect"]
        runs = np.split(measured["effect"].to_numpy(), top_rows[1:])
        return table.assign(random_effect=[effects[1:].mean() if len(effects) > 1 else np.nan for effects in runs])

    def _site_sets(self, network: Network, target: Target, kind: str, k: int) -> list[list[Site]]:
        """Give the top k sites, and then the group's random sets of k others that can reach the metric."""
        item, patching = target.item, target.patching
        ranked = self._ranked[self.fold_of[item.pair.group], kind]
        edits_a_read_token = not set(patching.positions(item, self.at)).isdisjoint(read_nodes(item, patching.into))
        others = sorted(
            (layer, unit)
            for layer, unit in ranked[k:]
            if edits_a_read_token or not stays_at_its_token(kind, layer, network.n_layers)
        )
        sets = [ranked[:k]]
        if len(others) >= k:
            random = stream(patching.seed, "controls", item.pair.group, kind, k)
            for _ in range(self.controls):
                sets.append([others[index] for index in random.choice(len(others), k, replace=False)])
        return [
            [Site(kind, layer, unit, basis=self._bases.get((kind, layer))) for layer, unit in chosen] for chosen in sets
        ]


def warn_of_missing_controls(table: pd.DataFrame, controls: int) -> None:
    missing = table[table["random_effect"].isna()]
    if controls and not missing.empty:
        site, k = missing.iloc[0][["site", "k"]]
        warn(f"Fewer than {k} other {site} sites can reach the metric, so random_effect is null for k = {k}.")
