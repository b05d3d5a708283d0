"""Patching chosen sites on items that they were not chosen on, beside random sites of the same kind."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import pandas as pd

from interp.backend.bases import Basis
from interp.backend.network import Network
from interp.backend.sites import Site
from interp.edits.alignment import Aligned, warn_about
from interp.edits.effects import measure_effects
from interp.edits.metrics import read_nodes
from interp.edits.options import At
from interp.edits.patching import Patching
from interp.engine.plan import stays_at_its_token
from interp.engine.runner import Runner
from interp.errors import warn
from interp.methods.inputs import with_columns
from interp.seeds import stream
from interp.stimuli.items import stimulus_key


@dataclass(frozen=True)
class HeldOut:
    """`ranked[fold, site]` lists a kind's (layer, unit) from best to worst, by the items outside that fold."""

    ranked: Mapping[tuple[int, str], Sequence[tuple[int, int | None]]]
    folds: Mapping[str, int]
    ks: Sequence[int]
    at: At
    patching: Patching
    directions: Sequence[str]
    controls: int
    # By kind and layer, the basis whose features are the units.
    bases: Mapping[tuple[str, int], Basis] = field(default_factory=dict)

    @staticmethod
    def ranks(ranking: pd.DataFrame) -> dict[tuple[int, str], list[tuple[int, int | None]]]:
        return {
            key: [
                (int(layer), None if pd.isna(unit) else int(unit))
                for layer, unit in zip(rows["layer"], rows["unit"], strict=True)
            ]
            for key, rows in ranking.groupby(["fold", "site"], sort=False)
        }

    @property
    def kinds(self) -> list[str]:
        return list(dict.fromkeys(site for _, site in self.ranked))

    @property
    def cells_per_item(self) -> int:
        return len(self.kinds) * len(self.ks) * len(self.directions) * (1 + self.controls)

    def thinned(self) -> Self:
        """A few of the same rows."""
        return replace(self, ks=self.ks[:1], directions=self.directions[:1])

    def _sets(self, network: Network, item: Aligned, patching: Patching, kind: str, k: int) -> list[list[Site]]:
        """The top k, and then the group's own random sets of as many others that can reach the metric."""
        ranked = self.ranked[self.folds[item.pair.group], kind]
        is_read = bool(set(patching.positions(item, self.at)) & set(read_nodes(item, patching.into)))
        others = sorted(
            place for place in ranked[k:] if is_read or not stays_at_its_token(kind, place[0], network.n_layers)
        )
        random = stream(patching.seed, "controls", item.pair.group, kind, k)
        draws = [random.choice(len(others), k, replace=False) for _ in range(self.controls if len(others) >= k else 0)]
        return [
            [Site(kind, layer, unit, basis=self.bases.get((kind, layer))) for layer, unit in chosen]
            for chosen in (ranked[:k], *([others[i] for i in d] for d in draws))
        ]

    def __call__(self, runner: Runner, items: Sequence[Aligned]) -> dict[str, pd.DataFrame]:
        frames = []
        for direction in self.directions:
            patching = replace(self.patching, direction=direction)
            targets = patching.targets(
                runner, items, {*self.kinds, *filter(None, (own.reads for own in self.bases.values()))}
            )
            rows, cells, counts, errors = [], [], list[int](), []
            for index, target in enumerate(targets):
                own = [
                    self._sets(runner.network, target.item, patching, kind, k) for kind in self.kinds for k in self.ks
                ]
                cells.append([target.patched(sites, self.at) for sets in own for sites in sets])
                counts += map(len, own)
                errors.append([target.patched(left, self.at) for top, *_ in own if (left := patching.left_out(top))])
                fold = self.folds[target.item.pair.group]
                rows += [
                    (
                        index,
                        top[0].name,
                        len(top),
                        direction,
                        fold,
                        [site.layer for site in top],
                        [str(site) for site in top],
                    )
                    for top, *_ in own
                ]
            measured = measure_effects(runner, targets, cells)
            firsts = np.cumsum([0, *counts[:-1]])
            frame = pd.DataFrame(rows, columns=["index", "site", "k", "direction", "fold", "layers", "sites"])
            frame = frame.join(measured.drop(columns="index").take(firsts).reset_index(drop=True))
            if sum(map(len, errors)) == len(frame):
                frame["error_effect"] = measure_effects(runner, targets, errors)["effect"]
            effects = np.split(measured["effect"].to_numpy(), firsts[1:])
            frames.append(frame.assign(random_effect=[own[1:].mean() if len(own) > 1 else np.nan for own in effects]))
        return {"table": with_columns(pd.concat(frames, ignore_index=True), [item.pair for item in items])}


def warn_of_missing_controls(table: pd.DataFrame, controls: int) -> None:
    if controls and len(missing := table[table["random_effect"].isna()]):
        site, k = missing.iloc[0][["site", "k"]]
        warn(f"Fewer than {k} other {site} sites can reach the metric, so random_effect is null for k = {k}.")


def warn_of_twins(items: Sequence[Aligned], folds: Mapping[str, int]) -> None:
    firsts: dict[str, int] = {}
    twins = [
        i for i in items if firsts.setdefault(stimulus_key(i.pair.record()), folds[i.pair.group]) != folds[i.pair.group]
    ]
    warn_about(twins, "the same texts are in another fold too, so they are not held out. Give such rows one group.")
