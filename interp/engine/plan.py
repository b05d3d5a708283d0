"""Which part of its pass each cell must run again: from its first edit to its last read, for all cells at once."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from jaxtyping import Int

from interp.engine.cells import Cells, Edit

# Where in a block a cell can join, by the site of its first edit. It is spared the steps before that.
BEFORE, AT_HEADS, AFTER_ATTENTION, AT_NEURONS, AFTER_MLP, AFTER = range(STAGES := 6)
STAGE = {"head": AT_HEADS, "neuron": AT_NEURONS, "mlp_out": AFTER_MLP, "resid_post": AFTER}
STAGE |= dict.fromkeys(("attn_out", "resid_mid", "router", "expert"), AFTER_ATTENTION)
# What a cell that joins there takes from its pass, besides the stream.
RESTORED = {
    AT_HEADS: ["head"],
    AFTER_ATTENTION: ["attn_out"],
    AT_NEURONS: ["attn_out", "neuron"],
    AFTER_MLP: ["attn_out", "mlp_out"],
}
NEVER = np.iinfo(int).max

CellNumbers = Int[np.ndarray, " cell"]


def stays_at_its_token(site: str, layer: int, n_layers: int) -> bool:
    """Whether no attention is left to carry an edit here to later tokens."""
    return layer == n_layers - 1 and site not in ("resid_pre", "k", "v")


def ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Each start and the numbers after it, `counts` in all, end to end."""
    return np.arange(counts.sum()) + np.repeat(starts - np.cumsum(counts) + counts, counts)


class Plan:
    """The cells of all `groups`, numbered end to end.

    A cell runs the nodes from its `start` to before its `stop`, and `joins` at its layer times STAGES plus its
    stage. Where no edit can reach its metric, that is NEVER.
    """

    def __init__(self, groups: Sequence[Cells], n_layers: int) -> None:
        self.groups = groups
        counts = [group.count for group in groups]
        self.group = np.repeat(np.arange(len(groups)), counts)
        self.start = np.repeat([group.metric.reads[0] for group in groups], counts)
        self.stop = np.repeat([group.metric.reads[-1] + 1 for group in groups], counts)
        self.joins = np.full(len(self.group), NEVER)
        self._edits: list[Edit] = []
        for group, first in zip(groups, np.cumsum([0, *counts]), strict=False):
            for edit in group.edits:
                if len((own := _reaching(edit, group, n_layers)).cells):
                    self._edits.append(own := own.moved(own.cells + first, own.nodes))
                    np.minimum.at(self.start, own.cells, own.nodes)
                    if own.is_joint:
                        np.maximum.at(self.stop, own.cells, own.nodes + 1)
                    self.joins[own.cells] = np.minimum(self.joins[own.cells], edit.layer * STAGES + _stage(edit, group))
        # All the edits' entries in the order of their cells, so that any cells' are found without a search.
        sizes = [len(edit.cells) for edit in self._edits]
        cells = np.concatenate([np.zeros(0, int), *(edit.cells for edit in self._edits)])
        self._entries, self._firsts = np.argsort(cells, kind="stable"), np.cumsum([0, *sizes])
        self._counts = np.bincount(cells, minlength=len(self.group))
        self._starts = np.cumsum(self._counts) - self._counts

    @property
    def calls_users_code(self) -> bool:
        """Whether a metric or an edit may be the user's own function, which stays on the user's thread."""
        return any(group.metric.needs == "vocabulary" for group in self.groups) or any(
            edit.operation.is_users_code for edit in self._edits
        )

    def edits_of(self, cells: CellNumbers) -> list[Edit]:
        """Their edits, in order, in which each cell is numbered by its place in `cells`."""
        counts = self._counts[cells]
        entries, owners = self._entries[ranges(self._starts[cells], counts)], np.repeat(np.arange(len(cells)), counts)
        order = np.argsort(entries, kind="stable")
        entries, owners = entries[order], owners[order]
        cuts = np.searchsorted(entries, self._firsts)
        found = []
        for number in np.flatnonzero(np.diff(cuts)):
            own = slice(cuts[number], cuts[number + 1])
            taken = self._edits[number].take(entries[own] - self._firsts[number])
            found.append(taken.moved(owners[own], taken.nodes))
        return found

    def stretches(self, cells: CellNumbers) -> list[tuple[Cells, slice]]:
        """Each stretch of `cells` that are of one group."""
        groups = self.group[cells]
        cuts = [0, *(np.flatnonzero(np.diff(groups)) + 1), len(cells)]
        return [(self.groups[groups[start]], slice(start, stop)) for start, stop in pairwise(cuts) if stop > start]

    def unchanged(self) -> list[CellNumbers]:
        """The cells that no edit reaches, in sets that have the same pass and metric, and so the same value."""
        cells = np.flatnonzero(self.joins == NEVER)
        found: dict[object, list[CellNumbers]] = {}
        for group, own in self.stretches(cells):
            found.setdefault((group.base, group.metric), []).append(cells[own])
        return list(map(np.concatenate, found.values()))


def _reaching(edit: Edit, group: Cells, n_layers: int) -> Edit:
    reads = group.metric.reads
    stays = stays_at_its_token(edit.site, edit.layer, n_layers)
    kept = np.isin(edit.nodes, reads) if stays else edit.nodes <= reads[-1]
    if edit.is_joint:
        kept = np.isin(edit.cells, edit.cells[kept])
    return edit if kept.all() else edit.take(kept)


def _stage(edit: Edit, group: Cells) -> int:
    stage = STAGE.get(edit.site, BEFORE)
    return stage if all((site, edit.layer) in group.base for site in RESTORED.get(stage, ())) else BEFORE
