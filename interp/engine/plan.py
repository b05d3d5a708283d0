"""Which part of its pass each cell must run again: the tokens from its first edit to its last read, and the layers
from its first edit on. This is worked out for all cells at once.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from jaxtyping import Float, Int
from torch import Tensor

from interp.backend.network import Network
from interp.backend.sites import in_encoder
from interp.engine.cells import Cells, Edit

# The points in a block at which a cell can join the batch. It is spared the block's steps before that point.
N_JOIN_POINTS = 6
BEFORE_BLOCK, AT_HEADS, AFTER_ATTENTION, AT_NEURONS, AFTER_MLP, AFTER_BLOCK = range(N_JOIN_POINTS)
# Where a cell joins, by the site of its first edit. With any other site it joins before the block.
JOIN_POINT = {"head": AT_HEADS, "neuron": AT_NEURONS, "mlp_out": AFTER_MLP, "resid_post": AFTER_BLOCK}
# The embeddings come just before the first point of layer 0.
AT_EMBEDDINGS = JOIN_POINT["embed"] = -1
JOIN_POINT |= dict.fromkeys(("attn_out", "resid_mid", "router", "expert"), AFTER_ATTENTION)
# What a cell that joins there takes from its pass, besides the residual stream.
RESTORED = {
    AT_HEADS: ["head"],
    AFTER_ATTENTION: ["attn_out"],
    AT_NEURONS: ["attn_out", "neuron"],
    AFTER_MLP: ["attn_out", "mlp_out"],
}
NEVER = np.iinfo(int).max

CellNumbers = Int[np.ndarray, " cell"]
# Some cells, and their metrics.
Measured = tuple[CellNumbers, Float[Tensor, " cell"]]


def stays_at_its_token(site: str, layer: int, network: Network) -> bool:
    """Whether no attention is left to carry an edit here to other tokens."""
    is_carried = in_encoder(site) or site in ("embed", "resid_pre", "attn_in", "k", "v")
    return not is_carried and layer == network.last_layer()


def ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Join many ranges. The starts [5, 20] with the counts [3, 2] give [5, 6, 7, 20, 21]."""
    return np.arange(counts.sum()) + np.repeat(starts - np.cumsum(counts) + counts, counts)


class Plan:
    """The cells of all `groups`, numbered end to end.

    Cell i is one of group `group[i]`, and runs the nodes from `start[i]` to before `stop[i]`. `joins[i]` is the layer
    at which it joins times N_JOIN_POINTS, plus its join point. If no edit can reach its metric, that is NEVER.
    A model with an encoder spares no tokens, and its routes work out for themselves where a cell joins.
    """

    def __init__(self, groups: Sequence[Cells], network: Network) -> None:
        self.groups = groups
        counts = [group.count for group in groups]
        self.group = np.repeat(np.arange(len(groups)), counts)
        self.start = np.repeat([group.metric.reads[0] for group in groups], counts)
        self.stop = np.repeat([group.metric.reads[-1] + 1 for group in groups], counts)
        self.joins = np.full(len(self.group), NEVER)
        self._edits: list[Edit] = []
        for group, first_cell in zip(groups, np.cumsum([0, *counts]), strict=False):
            for edit in group.edits:
                reaching = _entries_that_reach(edit, group.metric.reads, network)
                if len(reaching.cells):
                    self._add(reaching.moved(reaching.cells + first_cell, reaching.nodes), _join_point(edit, group))

        # The entries of all edits are numbered end to end, and sorted by cell, so that `edits_of` needs no search.
        cell_of_entry = np.concatenate([np.zeros(0, int), *(edit.cells for edit in self._edits)])
        self._entries_by_cell = np.argsort(cell_of_entry, kind="stable")
        self._first_entry_of_edit = np.cumsum([0, *(len(edit.cells) for edit in self._edits)])
        self._entry_counts = np.bincount(cell_of_entry, minlength=len(self.group))
        self._first_entry_of_cell = np.cumsum(self._entry_counts) - self._entry_counts

    def _add(self, edit: Edit, join_point: int) -> None:
        self._edits.append(edit)
        np.minimum.at(self.start, edit.cells, edit.nodes)
        if edit.is_joint:
            np.maximum.at(self.stop, edit.cells, edit.nodes + 1)
        self.joins[edit.cells] = np.minimum(self.joins[edit.cells], edit.layer * N_JOIN_POINTS + join_point)

    def group_of(self, cell: int) -> Cells:
        return self.groups[self.group[cell]]

    @property
    def calls_users_code(self) -> bool:
        """Whether a metric or an edit may be the user's own function, which stays on the user's thread."""
        return any(group.metric.needs == "vocabulary" for group in self.groups) or any(
            edit.operation.is_users_code for edit in self._edits
        )

    def edits_of(self, cells: CellNumbers) -> list[Edit]:
        """Return these cells' edits, in order. In them, each cell is numbered by its place in `cells`."""
        counts = self._entry_counts[cells]
        entries = self._entries_by_cell[ranges(self._first_entry_of_cell[cells], counts)]
        order = np.argsort(entries, kind="stable")
        entries, cell_of_entry = entries[order], np.repeat(np.arange(len(cells)), counts)[order]
        cuts = np.searchsorted(entries, self._first_entry_of_edit)
        edits = []
        for number in np.flatnonzero(np.diff(cuts)):
            stretch = slice(cuts[number], cuts[number + 1])
            edit = self._edits[number].take(entries[stretch] - self._first_entry_of_edit[number])
            edits.append(edit.moved(cell_of_entry[stretch], edit.nodes))
        return edits

    def edits_by_cell(self, cells: Sequence[int]) -> list[list[Edit]]:
        """Give each of these cells its own edits, for a route that runs every cell as a text by itself."""
        by_cell: list[list[Edit]] = [[] for _ in cells]
        for edit in self.edits_of(np.array(cells, dtype=int)):
            order = np.argsort(edit.cells, kind="stable")
            for entries in np.split(order, np.flatnonzero(np.diff(edit.cells[order])) + 1):
                by_cell[edit.cells[entries[0]]].append(edit.take(entries))
        return by_cell

    def stretches(self, cells: CellNumbers) -> list[tuple[Cells, slice]]:
        """Cut `cells` wherever the group changes, and return each stretch with its group."""
        groups = self.group[cells]
        cuts = [0, *(np.flatnonzero(np.diff(groups)) + 1), len(cells)]
        return [(self.groups[groups[start]], slice(start, stop)) for start, stop in pairwise(cuts) if stop > start]

    def unchanged(self) -> list[CellNumbers]:
        """Return the cells that no edit reaches, in sets that have the same pass and metric, and so the same value."""
        cells = np.flatnonzero(self.joins == NEVER)
        sets = defaultdict(list)
        for group, stretch in self.stretches(cells):
            sets[group.base, group.metric].append(cells[stretch])
        return list(map(np.concatenate, sets.values()))


def _entries_that_reach(edit: Edit, reads: Sequence[int], network: Network) -> Edit:
    """Drop the entries that cannot change any read."""
    if stays_at_its_token(edit.site, edit.layer, network):
        kept = np.isin(edit.nodes, reads)
    elif network.kind == "masked" or in_encoder(edit.site):
        return edit
    else:
        kept = edit.nodes <= reads[-1]
    if edit.is_joint:
        kept = np.isin(edit.cells, edit.cells[kept])
    return edit if kept.all() else edit.take(kept)


def _join_point(edit: Edit, group: Cells) -> int:
    point = JOIN_POINT.get(edit.site, BEFORE_BLOCK)
    can_restore = all((site, edit.layer) in group.base for site in RESTORED.get(point, ()))
    return point if can_restore else BEFORE_BLOCK
