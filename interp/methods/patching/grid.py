"""The cells of a sweep, and their effects on a chunk of pairs, exact or estimated."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import count
from math import gcd
from typing import Self

import numpy as np
import pandas as pd
import torch

from interp.backend.network import Network
from interp.backend.sites import Site
from interp.edits.alignment import Aligned
from interp.edits.effects import estimate_effects, measure_effects
from interp.edits.options import At
from interp.edits.patching import Patching, Target, at_each_dose, wanted_for
from interp.edits.swap import Swap
from interp.engine.cells import Cells, Wanted
from interp.engine.plan import ranges
from interp.engine.runner import Runner
from interp.errors import InputError, require_choice, require_count
from interp.methods.inputs import with_columns
from interp.methods.patching.anchor_cells import AnchorCell, anchor_cells
from interp.methods.patching.gradients import estimated_changes

METHODS = ("exact", "attribution", "integrated")
TOKEN_COLUMNS = ["token", "span", "part", "anchors"]
CHECKED_CELLS = 6
MOST_STEPS = MOST_WINDOW = 10_000


@dataclass(frozen=True)
class Grid:
    """A cell for each of `places`, each position if `at` is "each", and each unit, in that order."""

    places: list[Site]
    at: At
    patching: Patching
    method: str = "exact"
    steps: int = 5
    window: int = 1
    # Of a pair's cells, only this one of so many equal stretches is measured, and in it only every so-manyth.
    stretch: tuple[int, int] = (0, 1)
    stride: int = 1
    # Whether the last cell is measured whatever the stride, so that a check of stored rows sees where they end.
    keeps_last: bool = False
    # By item id, the cells that anchors need beside the usual one of each token.
    anchor_cells: Mapping[str, Sequence[AnchorCell]] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        require_choice("method", self.method, METHODS)
        require_count("steps", self.steps, most=MOST_STEPS)
        require_count("window", self.window, most=MOST_WINDOW)
        if self.method == "attribution" and self.patching.metric == "kl" and self.patching.into == "clean":
            raise InputError(
                "In the clean run the divergence from it is at its minimum, so its gradient is zero and attribution "
                'estimates nothing. Use method="integrated" or "exact".'
            )
        if self.window > 1 and self.method != "exact":
            raise InputError('Windows of layers are measured exactly. Use method="exact".')

    @property
    def kinds(self) -> set[str]:
        return {place.name for place in self.places}

    @property
    def arguments(self) -> dict[str, object]:
        return {
            "sites": list(dict.fromkeys(place.name for place in self.places)),
            "layers": sorted({place.layer for place in self.places}),
            **{name: getattr(self, name) for name in ("at", "method", "steps", "window")},
            **self.patching.arguments,
        }

    @cached_property
    def placed(self) -> list[Site]:
        """The places with the call's positions and keys."""
        return [self.patching.placed(place, self.at) for place in self.places]

    def wanted(self, network: Network) -> Wanted:
        return wanted_for(self.sites(network))

    def sites(self, network: Network) -> list[Site]:
        """Every site that some cell edits."""
        near = (replace(place, layer=layer) for place in self.places for layer in self._window(network, place))
        return self.places if self.window == 1 else list(dict.fromkeys(near))

    def cell(self, target: Target, name: str, layer: int, position: int | None, unit: int | None) -> Cells:
        """Make the one cell that has these labels."""
        swap = target.swap(Site(name, layer), self.at, swept=True)
        return target.cells([(swap if position is None else swap.at(position)).edit(unit)])

    def _window(self, network: Network, place: Site) -> list[int]:
        near = range(place.layer - self.window // 2, place.layer + (self.window + 1) // 2)
        units = network.units(place.name, place.layer)
        return [
            layer
            for layer in network.layers_with(place.name)
            if layer in near and network.units(place.name, layer) == units
        ]

    def widths(self, network: Network) -> list[int]:
        """How many cells each place has at one position."""
        return [network.units(place.name, place.layer) or 1 for place in self.places]

    def size(self, network: Network, item: Aligned) -> int:
        return len(self.positions(item)) * sum(self.widths(network))

    def check(self, runner: Runner, items: Sequence[Aligned]) -> None:
        self.patching.check(runner, items, self.sites(runner.network), self.at, swept=True)

    def prepared(self, runner: Runner, items: Sequence[Aligned]) -> Self:
        further = anchor_cells(self.patching, items) if self.at == "each" else {}
        anchors = sorted({cell.anchors[0] for cells in further.values() for cell in cells})
        sites = self.sites(runner.network)
        at_anchors = [replace(site, at=anchor) for anchor in anchors for site in sites]
        patching = self.patching.prepared(runner, items, sites + at_anchors, self.at)
        return replace(self, patching=patching, anchor_cells=further)

    def at_anchor(self, anchor: str) -> Self:
        """Give the sweep of the same places at one anchor."""
        return replace(self, at=anchor, stretch=(0, 1), anchor_cells={})

    def thinned(self, network: Network, item: Aligned) -> Self:
        """A few of the same cells, for pairs like this one."""
        some = replace(self, places=self.places[:: len(self.places) // 2 or 1], keeps_last=True)
        return some.with_stride(some.size(network, item) // some.stretch[1] // CHECKED_CELLS)

    def with_stride(self, least: int) -> Self:
        # Sharing no factor with the usual numbers of units and positions, a stride meets them all.
        stride = next(stride for stride in count(least or 1) if gcd(stride, 30) == 1)
        return replace(self, stride=stride) if self.method == "exact" else self

    def __call__(self, runner: Runner, items: Sequence[Aligned]) -> dict[str, pd.DataFrame]:
        targets = self.patching.targets(runner, items, self.wanted(runner.network))
        table = at_each_dose(targets, partial(self.effects, runner))
        if self.anchor_cells:
            table = self._with_anchor_cells(runner, targets, table)
        return {"table": with_columns(table, [item.pair for item in items])}

    def _with_anchor_cells(self, runner: Runner, targets: Sequence[Target], usual: pd.DataFrame) -> pd.DataFrame:
        """Add the anchors' own cells, after the usual ones of their item and place."""
        paired_by = pd.array(["position"] * len(usual), dtype="str")
        usual.insert(usual.columns.get_loc("anchors") + 1, "paired_by", paired_by)
        if self.stretch[0] < self.stretch[1] - 1:
            # They belong to the last stretch.
            return usual
        by_anchor: dict[str, dict[int, AnchorCell]] = {}
        for index, target in enumerate(targets):
            for cell in self.anchor_cells.get(target.item.id, ()):
                by_anchor.setdefault(cell.anchors[0], {})[index] = cell
        frames = [usual]
        for anchor, cells in sorted(by_anchor.items()):
            table = self.at_anchor(anchor).effects(runner, [targets[index] for index in cells])
            labels = pd.DataFrame(
                [(index, *self._labels_of(runner, targets[index].item, cell)) for index, cell in cells.items()],
                columns=["index", "position", *TOKEN_COLUMNS, "paired_by"],
            )
            labels = labels.take(table["index"]).set_axis(table.index)
            frames.append(table.assign(**labels)[usual.columns].astype(usual.dtypes))
        table = pd.concat(frames, ignore_index=True)
        order = {(place.name, place.layer): number for number, place in enumerate(self.places)}
        places = [order[place] for place in zip(table["site"], table["layer"], strict=True)]
        return table.take(np.lexsort([places, table["index"]])).reset_index(drop=True)

    def _labels_of(self, runner: Runner, item: Aligned, cell: AnchorCell) -> tuple[object, ...]:
        side = self.patching.into
        token, anchors = _token_labels(runner, item, side)[cell.position], json.dumps(cell.anchors, ensure_ascii=False)
        return cell.position, token, *item.place(side, cell.position), anchors, cell.anchors[0]

    def effects(self, runner: Runner, targets: Sequence[Target]) -> pd.DataFrame:
        labels = self.labels(runner, [target.item for target in targets])
        if self.method != "exact":
            values = estimate_effects(runner, targets, self._changes(runner, targets)).assign(estimate=self.method)
            return pd.concat([labels, values], axis=1)
        cells = [self.cells(runner, target) for target in targets]
        if (self.stretch[1], self.stride) != (1, 1):
            kept = [self._kept(sum(group.count for group in groups)) for groups in cells]
            labels = labels[np.concatenate(kept)].reset_index(drop=True)
            for groups, mask in zip(cells, kept, strict=True):
                masks = np.split(mask, np.cumsum([group.count for group in groups])[:-1])
                groups[:] = [group.only(np.flatnonzero(chosen)) for group, chosen in zip(groups, masks, strict=True)]
        return pd.concat([labels, measure_effects(runner, targets, cells)], axis=1)

    def _kept(self, size: int) -> np.ndarray:
        (number, stretches), kept = self.stretch, np.zeros(size, dtype=bool)
        stretch = kept[size * number // stretches : size * (number + 1) // stretches]
        stretch[:: self.stride] = True
        if self.keeps_last:
            stretch[-1:] = True
        return kept

    def positions(self, item: Aligned) -> Sequence[int | None]:
        return self.patching.positions(item, "each") if self.at == "each" else [None]

    def labels(self, runner: Runner, items: Sequence[Aligned]) -> pd.DataFrame:
        """The columns that say which cell each row is."""
        units = np.array([runner.network.units(place.name, place.layer) or 0 for place in self.places])
        widths, blocks = units.clip(min=1), []
        for item in items:
            # -1 stands for null.
            numbers = np.array([-1 if position is None else position for position in self.positions(item)], dtype=int)
            counts = len(numbers) * widths
            place = np.repeat(np.arange(len(units)), counts)
            row, unit = np.divmod(ranges(np.zeros_like(counts), counts), widths[place])
            blocks.append([place, numbers[row], np.where(units[place], unit, -1)])
        place, position, unit = np.concatenate(blocks, axis=1)
        labels = pd.DataFrame(
            {
                "site": pd.array([p.name for p in self.places], dtype="str").take(place),
                "layer": np.array([p.layer for p in self.places])[place],
                "position": pd.arrays.IntegerArray(position, position < 0),
                "unit": pd.arrays.IntegerArray(unit, unit < 0),
            }
        )
        return self.with_tokens(runner, items, labels, [self.size(runner.network, item) for item in items])

    def with_tokens(
        self, runner: Runner, items: Sequence[Aligned], labels: pd.DataFrame, counts: list[int]
    ) -> pd.DataFrame:
        """Add what stands at each row's position. The items have so many rows each."""
        if self.at == "each":
            side = self.patching.into
            tokens: list[tuple[str, ...]] = []
            firsts = []
            for item in items:
                firsts.append(len(tokens))
                anchors = item.anchors(side)
                apart = {anchor for cell in self.anchor_cells.get(item.id, ()) for anchor in cell.anchors}
                for position, label in enumerate(_token_labels(runner, item, side)):
                    staying = [anchor for anchor in anchors.get(position, []) if anchor not in apart]
                    tokens.append((label, *item.place(side, position), json.dumps(staying, ensure_ascii=False)))
            rows = np.repeat(firsts, counts) + labels["position"].to_numpy(int)
            labels[TOKEN_COLUMNS] = pd.DataFrame(tokens, dtype="str").take(rows).reset_index(drop=True)
        return labels

    def cells(self, runner: Runner, target: Target) -> list[Cells]:
        """Make the cells of each place."""
        count, positions, found = len(self.positions(target.item)), self.swept(target.item), []
        for place in self.placed:
            units = runner.network.units(place.name, place.layer)
            sites = [place] if self.window == 1 else [Site(place.name, n) for n in self._window(runner.network, place)]
            edits = [target.swap(site, self.at, swept=True).in_cells(positions, units) for site in sites]
            found.append(target.cells(edits, count * (units or 1)))
        return found

    def swept(self, item: Aligned) -> list[int] | None:
        """The positions that each have cells of their own, if any do."""
        return self.patching.positions(item, "each") if self.at == "each" else None

    def settled(self, target: Target, place: Site) -> Swap:
        """The plain new values that the cells of a place give."""
        units = target.network.units(place.name, place.layer)
        return target.swap(place, self.at, swept=True).settled(target.base, self.swept(target.item), units)

    def _changes(self, runner: Runner, targets: Sequence[Target]) -> list[np.ndarray]:
        swaps = [[self.settled(target, place) for place in self.placed] for target in targets]
        estimates = estimated_changes(runner, targets, swaps, self.steps if self.method == "integrated" else None)
        changes = []
        for target, item_swaps, parts in zip(targets, swaps, estimates, strict=True):
            if self.at == "each":
                rows = {position: row for row, position in enumerate(self.positions(target.item))}
                parts = [
                    part.new_zeros(len(rows), part.shape[1]).index_put_(
                        (torch.tensor([rows[node] for node in swap.nodes], dtype=torch.long, device=part.device),), part
                    )
                    for swap, part in zip(item_swaps, parts, strict=True)
                ]
            changes.append(torch.cat([p.flatten() if self.at == "each" else p.sum(0) for p in parts]).cpu().numpy())
        return changes


def _token_labels(runner: Runner, item: Aligned, side: str) -> list[str]:
    """List the text's tokens, and the lone space after them if that is the last one."""
    labels = list(runner.tokenizer.labels(item.texts[side].encoded))
    return [*labels, " "] if side in item.lone_spaces else labels
