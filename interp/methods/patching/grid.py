"""The grid of a sweep: which cells it has, and their effects on some items.

A cell is one patched run. A sweep of "head" at "each" token has a cell for every layer, position and head:

    site  layer  position  unit
    head      0         0     0
    head      0         0     1
"""

import json
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import count
from math import gcd
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float

from interp.backend.network import Network
from interp.backend.sites import WITH_UNITS, Site
from interp.edits.alignment import Aligned
from interp.edits.kinds import DIVERGENCES
from interp.edits.options import At
from interp.edits.patching import (
    Patching,
    Target,
    activations_to_keep,
    at_each_scale,
    estimate_effects,
    measure_effects,
)
from interp.edits.values import FromOtherItems, OtherRun, slots_of
from interp.engine.cells import Cells, Edit, Places, Wanted
from interp.engine.plan import ranges
from interp.engine.runner import Runner
from interp.errors import InputError
from interp.methods.inputs import pairs_of, with_columns
from interp.methods.patching.estimators import ESTIMATORS, Estimator
from interp.methods.patching.gradients import metric_gradients
from interp.methods.patching.grouping import BY_POSITION
from interp.methods.patching.sentence_cells import SentenceCells, require_matching_sentences

TOKEN_COLUMNS = ["token", "span", "part", "anchors"]
# About how many cells of an item are measured again to check a saved folder.
SPOT_CHECKED_CELLS = 6
# The most attention weights that an estimate holds for one item and layer, where each sentence of keys needs them all.
MOST_ESTIMATED_WEIGHTS = 1 << 26


class AnchorCell(NamedTuple):
    """A token, and some of its anchors, which all give it the same values, unlike those of its usual cell."""

    position: int
    anchors: list[str]


class CellSubset(NamedTuple):
    """Which of an item's cells are measured. By default, all are.

    The cells are cut into `sections` equal sections. Of the one numbered `section`, every `stride`-th cell is taken.
    """

    section: int = 0
    sections: int = 1
    stride: int = 1
    # A check of stored rows takes the section's last cell as well, to notice if rows are missing at the end.
    with_last: bool = False

    def masks(self, counts: Sequence[int]) -> list[Bool[np.ndarray, " cell"]]:
        """Give a mask for each site of an item, where site i has `counts[i]` cells."""
        cell_count = sum(counts)
        mask = np.zeros(cell_count, dtype=bool)
        section = mask[cell_count * self.section // self.sections : cell_count * (self.section + 1) // self.sections]
        section[:: self.stride] = True
        if self.with_last:
            section[-1:] = True
        return np.split(mask, np.cumsum(counts)[:-1])


@dataclass(frozen=True)
class Grid:
    """A cell for each of the `sites`, any `sentences`, each position if `at` is "each", and each unit, in that order.

    Calling a grid on some items gives the table of their effects.
    """

    sites: list[Site]
    at: At
    patching: Patching
    estimator: Estimator = ESTIMATORS["exact"]
    # How many neighbouring layers each cell patches together.
    window: int = 1
    sentences: SentenceCells = field(default_factory=SentenceCells)
    subset: CellSubset = field(default_factory=CellSubset)
    # By item id, the further cells that anchors need. `prepared` fills them in.
    anchor_cells: Mapping[str, Sequence[AnchorCell]] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        is_one_gradient = not self.estimator.is_exact and not self.estimator.follows_path
        if is_one_gradient and self.patching.metric in DIVERGENCES and self.patching.into == "clean":
            raise InputError(
                "In the clean run the divergence from it is at its minimum, so its gradient is zero and "
                f'{self.estimator.name} estimates nothing. Use method="integrated" or "exact".'
            )
        if self.window > 1 and not self.estimator.is_exact:
            raise InputError('Windows of layers are measured exactly. Use method="exact".')

    @property
    def kinds(self) -> set[str]:
        return {site.name for site in self.sites}

    @property
    def arguments(self) -> dict[str, object]:
        """What a result records of the grid."""
        return {
            "sites": list(dict.fromkeys(site.name for site in self.sites)),
            "layers": sorted({site.layer for site in self.sites}),
            "at": self.at,
            "method": self.estimator.name,
            "steps": self.estimator.steps,
            "window": self.window,
            **self.patching.arguments,
        }

    def site(self, kind: str, layer: int) -> Site:
        return next(site for site in self.sites if (site.name, site.layer) == (kind, layer))

    def places(self, item: Aligned, site: Site) -> Places:
        """Number the cells that a site's nodes are in, or give None if each cell edits all the tokens of `at`."""
        return self._swept(item.at_site(site.name))[1] if self.at == "each" else None

    def positions(self, item: Aligned, site: Site) -> Sequence[int | None]:
        """The values of the column `position` at a site."""
        return self._swept(item.at_site(site.name))[0] if self.at == "each" else [None]

    @cached_property
    def _swept_by_item(self) -> dict[Aligned, tuple[list[int], Places]]:
        return {}

    def _swept(self, item: Aligned) -> tuple[list[int], Places]:
        if item not in self._swept_by_item:
            nodes = self.patching.positions(item, "each")
            positions = list(map(item.branches[self.patching.into].position, nodes))
            places = np.zeros(max(nodes, default=0) + 1, dtype=int)
            distinct, places[nodes] = np.unique(np.array(positions, dtype=int), return_inverse=True)
            self._swept_by_item[item] = distinct.tolist(), places
        return self._swept_by_item[item]

    def __getstate__(self) -> dict[str, object]:
        """A worker gets a grid with each chunk, and has no use for what is remembered of other items."""
        return {name: value for name, value in vars(self).items() if name != "_swept_by_item"}

    def widths(self, network: Network) -> list[int]:
        """How many cells each site has at one position."""
        return [network.units(site.name, site.layer) or 1 for site in self.sites]

    def size(self, network: Network, item: Aligned) -> int:
        by_site = zip(self.sites, self.widths(network), self.sentence_counts(item), strict=True)
        return sum(len(self.positions(item, site)) * width * count for site, width, count in by_site)

    def sentence_counts(self, item: Aligned) -> list[int]:
        """How many of the `placed_sites` each site makes."""
        return [self.sentences.count(site, self._count_sentences(item)) for site in self.sites]

    def _count_sentences(self, item: Aligned) -> int:
        return len(item.typed.sentences[self.patching.into]) if self.sentences else 0

    def wanted(self, network: Network) -> Wanted:
        """The activations to keep from the unpatched runs."""
        return activations_to_keep(self._edited_sites(network))

    def _edited_sites(self, network: Network) -> list[Site]:
        return list(dict.fromkeys(near for site in self.sites for near in self._window_around(network, site)))

    def _window_around(self, network: Network, site: Site) -> list[Site]:
        if self.window == 1:
            return [site]
        near = range(site.layer - self.window // 2, site.layer + (self.window + 1) // 2)
        units = network.units(site.name, site.layer)
        return [
            replace(site, layer=layer)
            for layer in network.layers_with(site.name)
            if layer in near and network.units(site.name, layer) == units
        ]

    @cached_property
    def _placed_by_count(self) -> dict[int, list[Site]]:
        """The answers of `placed_sites`, which are the same for all items that have as many sentences."""
        return {}

    def placed_sites(self, item: Aligned) -> list[Site]:
        """The sites with the call's positions and keys. In a sweep of sentences, each comes once for every sentence."""
        count = self._count_sentences(item)
        if count not in self._placed_by_count:
            self._placed_by_count[count] = self._placed(self.sites, count)
        return self._placed_by_count[count]

    def _placed(self, sites: Sequence[Site], sentences: int) -> list[Site]:
        return [self.patching.placed(one, self.at) for site in sites for one in self.sentences.of_site(site, sentences)]

    def check(self, runner: Runner, items: Sequence[Aligned]) -> None:
        if self.sentences:
            require_matching_sentences(self.patching, [item.typed for item in items])
        # What holds for the first sentence holds for the others.
        sites = self._placed(self._edited_sites(runner.network), sentences=1)
        self.patching.check(runner, items, sites, self.at, swept=True)
        if self.estimator.uses_relevance:
            runner.require_relevance()
        for item in items if self.sentences.keys and not self.estimator.is_exact else ():
            if max(self.attention_weights(runner.network, item)) > MOST_ESTIMATED_WEIGHTS:
                raise InputError(
                    f"{item.where}: an estimate for each sentence of keys would hold more than the limit of "
                    f'{MOST_ESTIMATED_WEIGHTS:,} attention weights in a layer. Use at="last" or method="exact".'
                )

    def attention_weights(self, network: Network, item: Aligned) -> list[int]:
        """Count roughly how many attention weights each site holds for one run of this item."""
        item = item.typed
        keys = queries = len(item.texts[self.patching.into].ids)
        if self.sentences.keys:
            edited = keys if self.sentences.at else len(self.patching.positions(item, self.at))
            queries = max(queries, edited * self._count_sentences(item))
        by_site = zip(self.sites, self.widths(network), strict=True)
        return [queries * keys * width if site.is_pattern else 0 for site, width in by_site]

    def prepared(self, runner: Runner, items: Sequence[Aligned]) -> Self:
        """Give a copy with what depends on all the items: their mean activations or donors, and the anchor cells."""
        anchor_cells = {}
        if self.at == "each" and _with_anchors(self.sites, items[0]):
            anchor_cells = find_anchor_cells(self.patching, [item.typed.first_copy for item in items])
        anchors = sorted({cell.anchors[0] for cells in anchor_cells.values() for cell in cells})
        sites = self._placed(self._edited_sites(runner.network), self._count_sentences(items[0]))
        sites += [replace(site, at=anchor) for anchor in anchors for site in _with_anchors(sites, items[0])]
        patching = self.patching.prepared(runner, items, sites, self.at)
        return replace(self, patching=patching, anchor_cells=anchor_cells)

    def at_anchor(self, anchor: str) -> Self:
        """Give the sweep of the same sites at one anchor."""
        return replace(self, at=anchor, subset=self.subset._replace(section=0, sections=1), anchor_cells={})

    def spot_check(self, network: Network, item: Aligned) -> Self:
        """Give a grid of a few of the same cells, for items like this one."""
        two_or_three_sites = self.sites[:: max(len(self.sites) // 2, 1)]
        smaller = replace(self, sites=two_or_three_sites, subset=self.subset._replace(with_last=True))
        return smaller.with_stride(smaller.size(network, item) // self.subset.sections // SPOT_CHECKED_CELLS)

    def with_stride(self, least: int) -> Self:
        """Give a grid of at most one in `least` of the cells. Estimates come all at once, so they are not thinned."""
        if not self.estimator.is_exact:
            return self
        # A stride that shares no factor with the usual numbers of units and positions meets them all.
        stride = next(stride for stride in count(max(least, 1)) if gcd(stride, 2 * 3 * 5) == 1)
        return replace(self, subset=self.subset._replace(stride=stride))

    def __call__(self, runner: Runner, items: Sequence[Aligned]) -> dict[str, pd.DataFrame]:
        targets = self.patching.targets(runner, items, self.wanted(runner.network))
        table = at_each_scale(targets, partial(self.effects, runner))
        if self.anchor_cells:
            table = self._with_anchor_cells(runner, targets, table)
        return {"table": with_columns(table, pairs_of(items))}

    def effects(self, runner: Runner, targets: Sequence[Target]) -> pd.DataFrame:
        """Give a row for each cell of each target, with its labels and its effect."""
        labels = self.labels(runner, [target.item for target in targets])
        if not self.estimator.is_exact:
            edits = [[self.new_values(target, site) for site in self.placed_sites(target.item)] for target in targets]
            gradients = metric_gradients(runner, self.estimator, targets, edits)
            changes = list(map(self._metric_changes, targets, edits, gradients))
            effects = estimate_effects(runner, targets, changes).assign(estimate=self.estimator.name)
            return pd.concat([labels, effects], axis=1)
        cells = [self.cells(runner, target) for target in targets]
        if self.subset.sections > 1 or self.subset.stride > 1:
            kept = []
            for index, groups in enumerate(cells):
                masks = self.subset.masks([group.count for group in groups])
                cells[index] = [group.only(np.flatnonzero(mask)) for group, mask in zip(groups, masks, strict=True)]
                kept += masks
            labels = labels[np.concatenate(kept)].reset_index(drop=True)
        return pd.concat([labels, measure_effects(runner, targets, cells)], axis=1)

    def cells(self, runner: Runner, target: Target) -> list[Cells]:
        """Make one target's cells, in a group for each site."""
        groups = []
        for site in self.placed_sites(target.item):
            places, position_count = self.places(target.item, site), len(self.positions(target.item, site))
            units = runner.network.units(site.name, site.layer)
            window = self._window_around(runner.network, site)
            edits = [target.whole_edit(near, self.at, swept=True).split(places, units) for near in window]
            groups.append(target.cells(edits, position_count * (units or 1)))
        return groups

    def single_cell(self, target: Target, site: Site, position: int | None, unit: int | None) -> Cells:
        """Make the one cell that has these labels."""
        edit = target.whole_edit(site, self.at, swept=True)
        return target.cells([edit.only_nodes(target.nodes_at(site, position)).only_unit(unit)])

    def new_values(self, target: Target, site: Site) -> Edit:
        """Give the activations that the cells of a site end up with, also where the edit adds or is a function."""
        places, units = self.places(target.item, site), target.network.units(site.name, site.layer)
        return target.whole_edit(site, self.at, swept=True).settled(target.base, places, units)

    def _metric_changes(
        self, target: Target, edits: Sequence[Edit], gradients: Sequence[torch.Tensor]
    ) -> Float[np.ndarray, " cell"]:
        """Estimate how far each cell moves the metric: the change of its activations times their gradient."""
        changes = []
        for site, edit, gradient in zip(self.placed_sites(target.item), edits, gradients, strict=True):
            products = (edit.values - edit.current(target.base)).float() * gradient
            if edit.site not in WITH_UNITS:
                products = products[:, None]
            by_node_and_unit = products.sum(-1) if products.ndim == 3 else products
            if (places := self.places(target.item, site)) is None:
                changes.append(by_node_and_unit.sum(0))
                continue
            # An edit lacks the positions at which nothing changes.
            by_position = products.new_zeros(len(self.positions(target.item, site)), products.shape[1])
            by_position.index_add_(0, torch.as_tensor(places[edit.nodes], device=products.device), by_node_and_unit)
            changes.append(by_position.flatten())
        return torch.cat(changes).cpu().numpy()

    def labels(self, runner: Runner, items: Sequence[Aligned]) -> pd.DataFrame:
        """Give the columns that say which cell each row is."""
        unit_counts = np.array([runner.network.units(site.name, site.layer) or 0 for site in self.sites])
        widths, blocks, row_counts = unit_counts.clip(min=1), [], []
        for item in items:
            # In these arrays, -1 stands for a null position or unit.
            by_site = [[-1 if at is None else at for at in self.positions(item, site)] for site in self.sites]
            position_counts = np.array(list(map(len, by_site)))
            positions = np.concatenate(by_site).astype(int)
            first_positions = np.cumsum(position_counts) - position_counts
            site_of_placed = np.repeat(np.arange(len(self.sites)), self.sentence_counts(item))
            cell_counts = (position_counts * widths)[site_of_placed]
            site_index = np.repeat(site_of_placed, cell_counts)
            cell_in_site = ranges(np.zeros_like(cell_counts), cell_counts)
            position_index, unit = np.divmod(cell_in_site, widths[site_index])
            position_index += first_positions[site_index]
            blocks.append([site_index, positions[position_index], np.where(unit_counts[site_index], unit, -1)])
            row_counts.append(cell_counts.tolist())
        site_index, position, unit = np.concatenate(blocks, axis=1)
        labels = pd.DataFrame(
            {
                "site": pd.array([site.name for site in self.sites], dtype="str").take(site_index),
                "layer": np.array([site.layer for site in self.sites])[site_index],
                "position": pd.arrays.IntegerArray(position, position < 0),
                "unit": pd.arrays.IntegerArray(unit, unit < 0),
            }
        )
        return self._with_tokens(runner, items, labels, row_counts)

    def _with_tokens(
        self, runner: Runner, items: Sequence[Aligned], labels: pd.DataFrame, row_counts: list[list[int]]
    ) -> pd.DataFrame:
        """Add each row's sentences and `TOKEN_COLUMNS`. Item i has `row_counts[i][j]` rows of its placed site j."""
        if self.sentences:
            by_site = pd.concat(
                self.sentences.labels(item.typed, self.patching.into, self.placed_sites(item)) for item in items
            )
            by_row = by_site.take(np.repeat(np.arange(len(by_site)), np.concatenate(row_counts)))
            labels = labels.join(by_row.reset_index(drop=True))
        if self.at != "each":
            return labels
        tokens: list[tuple[str, ...]] = []
        # The first row of each text in `tokens`, and that of the text of each item's placed sites.
        starts: dict[Aligned, int] = {}
        site_starts = []
        for item in items:
            for site in self.placed_sites(item):
                text = item.at_site(site.name)
                if text not in starts:
                    starts[text] = len(tokens)
                    tokens += self._token_rows(
                        runner, text, self.anchor_cells.get(item.id, ()) if text is item.typed else ()
                    )
                site_starts.append(starts[text])
        rows = np.repeat(site_starts, np.concatenate(row_counts)) + labels["position"].to_numpy(int)
        labels[TOKEN_COLUMNS] = pd.DataFrame(tokens, dtype="str").take(rows).reset_index(drop=True)
        return labels

    def _token_rows(self, runner: Runner, item: Aligned, anchor_cells: Sequence[AnchorCell]) -> list[tuple[str, ...]]:
        anchors, rows = item.anchors(self.patching.into), []
        in_other_cells = {anchor for cell in anchor_cells for anchor in cell.anchors}
        for position, token in enumerate(item.labels(runner.tokenizer, self.patching.into)):
            in_this_cell = [anchor for anchor in anchors.get(position, []) if anchor not in in_other_cells]
            rows.append(self._token_row(item, position, token, in_this_cell))
        return rows

    def _token_row(self, item: Aligned, position: int, token: str, anchors: list[str]) -> tuple[str, ...]:
        span, part = item.place(self.patching.into, position)
        return token, span, part, json.dumps(anchors, ensure_ascii=False)

    def _with_anchor_cells(self, runner: Runner, targets: Sequence[Target], usual: pd.DataFrame) -> pd.DataFrame:
        """Add the rows of the anchor cells, after the `usual` rows of their item and site."""
        paired_by = pd.array([BY_POSITION] * len(usual), dtype="str")
        usual.insert(usual.columns.get_loc("anchors") + 1, "paired_by", paired_by)
        sites = _with_anchors(self.sites, targets[0].item)
        if not sites or self.subset.section < self.subset.sections - 1:
            # The anchor cells are measured once, with the last section.
            return usual
        by_anchor: dict[str, dict[int, AnchorCell]] = {}
        for index, target in enumerate(targets):
            for cell in self.anchor_cells.get(target.item.id, ()):
                by_anchor.setdefault(cell.anchors[0], {})[index] = cell
        tables = [usual]
        for anchor, cells in sorted(by_anchor.items()):
            table = replace(self.at_anchor(anchor), sites=sites).effects(runner, [targets[index] for index in cells])
            rows = []
            for index, (position, anchors) in cells.items():
                item = targets[index].item.typed
                token = item.labels(runner.tokenizer, self.patching.into)[position]
                rows.append((index, position, *self._token_row(item, position, token, anchors), anchor))
            labels = pd.DataFrame(rows, columns=["index", "position", *TOKEN_COLUMNS, "paired_by"])
            labels = labels.take(table["index"]).set_axis(table.index)
            tables.append(table.assign(**labels)[usual.columns].astype(usual.dtypes))
        table = pd.concat(tables, ignore_index=True)
        site_order = {(site.name, site.layer): index for index, site in enumerate(self.sites)}
        site_index = [site_order[key] for key in zip(table["site"], table["layer"], strict=True)]
        return table.take(np.lexsort([site_index, table["index"]])).reset_index(drop=True)


def _with_anchors(sites: Sequence[Site], item: Aligned) -> list[Site]:
    """Give the sites that may need anchor cells. An encoder-decoder's decoder has the same tokens on both sides."""
    return [site for site in sites if item.at_site(site.name) is item.typed]


def find_anchor_cells(patching: Patching, items: Sequence[Aligned]) -> dict[str, list[AnchorCell]]:
    """Give the anchor cells by item id, which make an anchor's column equal to the sweep at that anchor.

    Take "in South Korea" and the corrupt "in Japan", with the span "place". Token by token, "Japan" is patched from
    "Korea", but at="place:first" patches it from "South". So that token has its usual cell, and an anchor cell too.
    """
    if not isinstance(patching.intervention.values, OtherRun | FromOtherItems):
        # A fixed edit is the same, whatever the token is called.
        return {}
    pools = _pools(items, patching.into) if isinstance(patching.intervention.values, FromOtherItems) else None
    cells_by_id = {item.id: _cells_of(patching, item, pools) for item in items}
    return {item_id: cells for item_id, cells in cells_by_id.items() if cells}


def _cells_of(patching: Patching, item: Aligned, pools: Mapping[str, str] | None) -> list[AnchorCell]:
    def partner(at: str, position: int) -> int | None:
        if isinstance(patching.intervention.values, OtherRun):
            return patching.intervention.values.partners(item, at, patching.into).get(position)
        return item.partners(at, patching.into).get(position)

    cells, swept = [], item.positions("each", patching.into)
    for position, anchors in sorted(item.anchors(patching.into).items()):
        if position not in swept:
            continue
        # The values that a token gets depend on its partner and on its pool. Together these are their origin.
        by_origin: dict[Hashable, list[str]] = {}
        for anchor in anchors:
            if pools is not None and anchor not in pools:
                continue
            try:
                origin = (partner(anchor, position), "each" if pools is None else pools[anchor])
            except InputError:
                # The span is empty in the other text, so there is no sweep at this anchor to agree with.
                continue
            if origin != (partner("each", position), "each"):
                by_origin.setdefault(origin, []).append(anchor)
        cells += [AnchorCell(position, names) for names in by_origin.values()]
    return cells


def _pools(items: Sequence[Aligned], into: str) -> dict[str, str]:
    """Name each anchor's pool: the tokens, one from every item, that a mean or a resample there draws on.

    A pool is named "each" if the token-by-token sweep has it too, and otherwise after the first anchor that has it.
    An anchor that some item lacks is left out, as a sweep at it would be refused.
    """
    slots = [slots_of(item, "each") for item in items]
    pools: dict[str, str] = {}
    first_anchor_with: dict[tuple[int, ...], str] = {}
    for anchor in dict.fromkeys(anchor for anchors in items[0].anchors(into).values() for anchor in anchors):
        try:
            nodes = tuple(node for item in items for node in item.partners(anchor, into).values())
        except InputError:
            continue
        anchor_slots = {item_slots.get(node) for item_slots, node in zip(slots, nodes, strict=True)}
        is_one_slot = len(anchor_slots) == 1 and None not in anchor_slots
        pools[anchor] = "each" if is_one_slot else first_anchor_with.setdefault(nodes, anchor)
    return pools
