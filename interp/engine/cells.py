"""What is asked of the engine: a cached pass, edits to it, and a number to read. Cells come as arrays."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, NamedTuple, Self

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.backend.taps import Tap
from interp.engine.trees import Tree

Activations = dict[str, dict[int, Tensor]]
TapLists = defaultdict[tuple[str, int], list[Tap]]
# The activations that a pass must keep: a site in every layer that has it, or a (site, layer).
Wanted = Collection[str | tuple[str, int]]
Entries = Int[np.ndarray, " entry"]


class Scored(NamedTuple):
    """A text whose tokens from `start` up to `stop` are scored. One past its end stands for whatever would come next.

    For a masked model, `words` numbers the word that each token is of.
    """

    ids: Sequence[int]
    start: int
    stop: int
    words: Sequence[int] = ()

    @property
    def tokens(self) -> list[int]:
        return [*self.ids, 0][self.start : self.stop]


class Change(NamedTuple):
    """Gives new activations from those that arrive and an edit's values, both `[entry, ...]` and in float32.

    The function gets any entries at once, or else only those of one cell, or of one token. "some" is any, for
    a user's code, which stays on the user's thread. Where it `reads` another site of the layer, those activations
    follow the values.

    Where it takes a cell's entries at once, those whose row of the values is `alone_from` or later still come one at
    a time. They are tokens of answers, which must not reach back into the prompt or across into each other.
    """

    function: Callable[[Tensor, Tensor], Tensor]
    takes: Literal["any", "some", "cell", "token"] = "any"
    reads: str | None = None
    alone_from: int | None = None

    def apply(self, activations: Tensor, values: Tensor, cells: Entries, rows: Entries) -> Tensor:
        arriving, values = activations.float(), values.float()
        if self.takes in ("any", "some"):
            return self.function(arriving, values).to(activations)
        # Entries with the same owner go to the function together.
        owners = cells if self.takes == "cell" else np.arange(len(cells))
        if self.alone_from is not None:
            owners = np.where(rows < self.alone_from, owners, -1 - np.arange(len(cells)))
        order = np.argsort(owners, kind="stable")
        parts = np.split(order, np.flatnonzero(np.diff(owners[order])) + 1)
        new = torch.cat([self.function(arriving[part.tolist()], values[part.tolist()]) for part in parts])
        return new[np.argsort(order).tolist()].to(activations)


@dataclass(frozen=True, eq=False, slots=True)
class Edit:
    """Replace an activation with `values`, `add` them to it, or `change` it by them, in any number of cells.

    Entry i puts row `rows[i]` of the values at node `nodes[i]` of cell `cells[i]`, and of that row only unit
    `units[i]` if there are units. For `pattern`, the values' last axis stands for the positions `keys`. Where
    those are None, the change gets the weights on every key.
    """

    site: str
    layer: int
    values: Float[Tensor, "row ..."]
    cells: Entries
    nodes: Entries
    rows: Entries
    units: Entries | None = None
    add: bool = False
    keys: Sequence[int] | None = ()
    change: Change | None = None

    @classmethod
    def of(
        cls,
        site: str,
        layer: int,
        nodes: Sequence[int],
        values: Tensor,
        unit: int | None = None,
        add: bool = False,
        keys: Sequence[int] | None = (),
        change: Change | None = None,
    ) -> Self:
        """The edit of one cell, with a row of `values` for each node."""
        rows = np.arange(len(nodes))
        units = None if unit is None else np.full_like(rows, unit)
        return cls(site, layer, values, np.zeros_like(rows), np.array(nodes, dtype=int), rows, units, add, keys, change)

    @property
    def is_joint(self) -> bool:
        """Whether a token's new activation may depend on the cell's other tokens, so that none can be left out."""
        return self.change is not None and self.change.takes == "cell"

    def take(self, entries: np.ndarray) -> "Edit":
        units = None if self.units is None else self.units[entries]
        cells, nodes, rows = self.cells[entries], self.nodes[entries], self.rows[entries]
        return Edit(self.site, self.layer, self.values, cells, nodes, rows, units, self.add, self.keys, self.change)

    def moved(self, cells: Entries, nodes: Entries) -> "Edit":
        """Put the same entries in other cells or at other nodes."""
        return Edit(
            self.site, self.layer, self.values, cells, nodes, self.rows, self.units, self.add, self.keys, self.change
        )

    def repeated(self, nodes: Sequence[int]) -> "Edit":
        """The last entry, at each of `nodes`."""
        change = self.change._replace(takes="token") if self.change and self.is_joint else self.change
        return replace(self.take(np.full(len(nodes), -1)), nodes=np.array(nodes, dtype=int), change=change)


@dataclass(eq=False)
class Pass:
    """The activations of one tree, by site and layer, made with `edits` in place."""

    tree: Tree
    activations: Activations
    edits: Sequence[Edit] = ()

    def __getitem__(self, place: tuple[str, int]) -> Float[Tensor, "node ..."]:
        return self.activations[place[0]][place[1]]

    def __contains__(self, place: tuple[str, int]) -> bool:
        return place[1] in self.activations.get(place[0], ())

    @property
    def final(self) -> Float[Tensor, "node d_model"]:
        return self["final", 0]

    @property
    def nbytes(self) -> int:
        distinct = {id(x): x for layers in self.activations.values() for x in layers.values()}
        return sum([x.nbytes for x in distinct.values()])


@dataclass(frozen=True, eq=False)
class Metric:
    """A number read from the logits at the nodes `reads`, which are in rising order.

    `combine` gets, for each cell, the `logprobs` or the raw `logits` of `tokens`, each at its entry of
    `rows` in `reads`; or the whole `vocabulary` at every read.
    """

    reads: Sequence[int]
    needs: Literal["logits", "logprobs", "vocabulary"]
    combine: Callable[[Float[Tensor, "cell ..."]], Float[Tensor, " cell"]]
    rows: Sequence[int] = ()
    tokens: Sequence[int] = ()

    def of_logits(self, logits: Float[Tensor, "cell read vocab"]) -> Float[Tensor, " cell"]:
        if self.needs == "logprobs":
            logits = logits.double().log_softmax(-1) if logits.is_cpu else logits.log_softmax(-1)
        return self.combine(
            logits if self.needs == "vocabulary" else logits[:, list(self.rows), list(self.tokens)]
        ).float()


@dataclass(frozen=True, eq=False)
class Tail:
    """A tree whose nodes from `start` on are run under taps. `past` has what replay keeps of the nodes before."""

    tree: Tree
    start: int
    past: Activations
    metric: Metric

    def __len__(self) -> int:
        return len(self.tree) - self.start


@dataclass(frozen=True, eq=False, slots=True)
class Cells:
    """So many cells on one pass, with one metric. A cell has those entries of the edits that name it, in order."""

    base: Pass
    metric: Metric
    edits: Sequence[Edit] = ()
    count: int = 1

    def only(self, chosen: Int[np.ndarray, " cell"]) -> Self:
        numbers = np.full(self.count, -1)
        numbers[chosen] = np.arange(len(chosen))
        edits = (edit.take(numbers[edit.cells] >= 0) for edit in self.edits)
        return replace(self, edits=[edit.moved(numbers[edit.cells], edit.nodes) for edit in edits], count=len(chosen))


def writing(edits: Iterable[Edit]) -> TapLists:
    """Taps that make edits whose `nodes` are rows of the batch."""
    places: dict[tuple[str, int], list[Edit]] = defaultdict(list)
    for edit in edits:
        if len(edit.nodes):
            places[edit.site, edit.layer].append(edit)
    taps: TapLists = defaultdict(list)
    for (site, layer), site_edits in places.items():
        inputs: dict[str, Tensor] = {}
        taps[site, layer].append(partial(written, edits=site_edits, inputs=inputs))
        for name in {edit.change.reads for edit in site_edits if edit.change and edit.change.reads}:
            taps[name, layer].append(partial(_noted, inputs, name))
    return taps


def _noted(inputs: dict[str, Tensor], site: str, x: Tensor) -> Tensor:
    inputs[site] = x
    return x


def along(path: Sequence[int], edits: Iterable[Edit], copies: int = 1) -> list[Edit]:
    """The edits of one cell, for a batch of `copies` of the nodes `path`."""
    found, rows = [], np.asarray(path)
    for edit in edits:
        kept = edit.take(np.flatnonzero(np.isin(edit.nodes, rows)))
        places = np.searchsorted(rows, kept.nodes) + len(rows) * np.arange(copies)[:, None]
        cells, entries = np.divmod(np.arange(places.size), max(len(kept.nodes), 1))
        found.append(kept.take(entries).moved(cells, places.ravel()))
    return found


def written(x: Tensor, edits: Sequence[Edit], inputs: Mapping[str, Tensor]) -> Tensor:
    """A copy of the activation, with edits whose `nodes` are its rows."""
    x = x.clone()
    for edit in edits:
        units = () if edit.units is None else (edit.units,)
        values = edit.values[torch.as_tensor(np.array([edit.rows, *units]), device=edit.values.device).unbind()]
        places = [edit.nodes, *units]
        absent = 0
        if edit.site == "pattern" and edit.keys is not None:
            # No row of this batch has the later keys.
            keys = np.array([key for key in edit.keys if key < x.shape[-1]], dtype=int)
            heads = [np.arange(x.shape[1])[:, None]] if edit.units is None else []
            ends = (None,) * (1 + len(heads))
            places, absent = [*(indices[:, *ends] for indices in places), *heads, keys], len(edit.keys) - len(keys)
        index = tuple(torch.as_tensor(part, device=x.device) for part in places)
        if edit.change and edit.change.reads:
            read = inputs[edit.change.reads].to(x.device)[index[0]]
            values = torch.cat([values.to(x.device).float(), read.float()], dim=1)
        if edit.change:
            arriving = torch.nn.functional.pad(x[index], (0, absent))
            values = edit.change.apply(arriving, values.to(x.device), edit.cells, edit.rows)
        x.index_put_(index, (values[..., :-absent] if absent else values).to(x), accumulate=edit.add)
    return x
