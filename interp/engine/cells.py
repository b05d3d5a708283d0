"""What the engine is asked to compute: a cached pass, edits to it, and a number to read from the logits.

A *cell* is one edited run and its one number. A sweep has thousands of cells, so `Cells` and `Edit` describe many at
once, in arrays. A *node* is one token of a `Tree`.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, NamedTuple, Self

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.backend.network import Network
from interp.backend.sites import Site, is_pattern
from interp.backend.taps import Tap
from interp.engine.trees import Tree

# By the site's name, and then by layer.
Activations = dict[str, dict[int, Tensor]]
TapLists = defaultdict[tuple[str, int], list[Tap]]
# The activations that a pass must keep: a site in every layer that has it, or a (site, layer).
Wanted = Collection[str | tuple[str, int]]
Entries = Int[np.ndarray, " entry"]
# In a sweep of each token, the number of each node's cell. Several nodes may stand for one token.
Places = Int[np.ndarray, " node"] | None


class Scored(NamedTuple):
    """A text whose tokens from `start` up to `stop` are scored. One past its end stands for whatever would come next.

    For a masked model, `words` numbers the word that each token is of. For an encoder-decoder, the text is the
    decoder's, and `source` is what the encoder reads.
    """

    ids: Sequence[int]
    start: int
    stop: int
    words: Sequence[int] = ()
    source: Sequence[int] = ()

    @property
    def tokens(self) -> list[int]:
        return [*self.ids, 0][self.start : self.stop]


class Operation(ABC):
    """Makes a new activation from the one that arrives and an edit's values.

    The engine writes `SET` and `ADD` without calling them, which is faster. `edits.interventions` has the others.
    """

    # What a saved result records of it.
    arguments: Mapping[str, object] = {}
    # Whether it may call a user's code, which must stay on the user's thread.
    is_users_code = False
    # Another site of the same layer that it needs. That site's activations are appended to the values.
    input_site: str | None = None

    @abstractmethod
    def __call__(
        self, activation: Float[Tensor, "token ..."], values: Float[Tensor, "token ..."]
    ) -> Float[Tensor, "token ..."]:
        """Return a new tensor. The activation is in the model's precision, and the caller casts the result to that."""

    def for_site(self, network: Network, site: Site, swept: bool) -> "Operation":
        """Give the operation as it is at this site, or refuse the site. If `swept`, each unit is edited by itself."""
        return self


@dataclass(frozen=True)
class SetValues(Operation):
    def __call__(self, activation: Tensor, values: Tensor) -> Tensor:
        return values.to(activation, copy=True)


@dataclass(frozen=True)
class AddValues(Operation):
    def __call__(self, activation: Tensor, values: Tensor) -> Tensor:
        return activation + values.to(activation)


SET, ADD = SetValues(), AddValues()


@dataclass(frozen=True, eq=False, slots=True)
class Edit:
    """An operation on one site's activations, at any number of nodes in any number of cells.

    The arrays have one *entry* for each activation that is edited. Entry i edits node `nodes[i]` of cell `cells[i]`
    with `values[rows[i]]`. If there are `units`, it edits only unit `units[i]`. This patches two heads at node 5, each
    in a cell of its own:

        Edit("head", 9, values, cells=[0, 1], nodes=[5, 5], rows=[0, 0], units=[0, 1])

    For a pattern, the last axis of the values stands for the positions `keys`. If those are None, the operation gets
    the weights on every key.

    The operation gets all entries in one call, unless `calls` are given, as they are for a user's function. `calls`
    has a number for each row. Within a cell, the rows that have the same number go into one call, and a row with -1
    gets a call of its own. So [0, 0, -1, -1] passes a prompt's two tokens together, and then each answer token alone.
    """

    site: str
    layer: int
    values: Float[Tensor, "row ..."]
    cells: Entries
    nodes: Entries
    rows: Entries
    units: Entries | None = None
    operation: Operation = SET
    keys: Sequence[int] | None = ()
    calls: Int[np.ndarray, " row"] | None = None

    @classmethod
    def in_one_cell(
        cls,
        site: str,
        layer: int,
        nodes: Sequence[int],
        values: Float[Tensor, "node ..."],
        operation: Operation = SET,
        keys: Sequence[int] | None = (),
    ) -> Self:
        """Edit every unit of the site at these nodes, in cell 0."""
        rows = np.arange(len(nodes))
        return cls(site, layer, values, np.zeros_like(rows), np.array(nodes, dtype=int), rows, None, operation, keys)

    @property
    def is_joint(self) -> bool:
        """Whether a token's new activation may depend on the cell's other tokens, so that none can be left out."""
        return self.calls is not None and bool((self.calls >= 0).any())

    def _with_entries(self, cells: Entries, nodes: Entries, rows: Entries, units: Entries | None) -> "Edit":
        # This runs for every edit of every batch, where `dataclasses.replace` is too slow.
        return Edit(
            self.site, self.layer, self.values, cells, nodes, rows, units, self.operation, self.keys, self.calls
        )

    def take(self, entries: np.ndarray) -> "Edit":
        """Keep these entries, which are given by their indices or by a mask."""
        units = None if self.units is None else self.units[entries]
        return self._with_entries(self.cells[entries], self.nodes[entries], self.rows[entries], units)

    def moved(self, cells: Entries, nodes: Entries) -> "Edit":
        """Put the same entries in other cells or at other nodes."""
        return self._with_entries(cells, nodes, self.rows, self.units)

    def repeated(self, nodes: Sequence[int]) -> "Edit":
        """Repeat the last entry at each of these nodes. A user's function gets each of them by itself."""
        last_entry = self.take(np.full(len(nodes), -1))
        calls = None if self.calls is None else np.full_like(self.calls, -1)
        return replace(last_entry, nodes=np.array(nodes, dtype=int), calls=calls)

    # The methods below are for an edit that has the form of `in_one_cell`.

    def only_unit(self, unit: int | None) -> "Edit":
        """Edit this unit alone. None stands for every unit."""
        return self if unit is None else replace(self, units=np.full_like(self.rows, unit))

    def only_nodes(self, nodes: Sequence[int] | None) -> "Edit":
        """Edit only those of its nodes that are among these. None stands for every node."""
        if nodes is None:
            return self
        kept = self.take(np.isin(self.nodes, nodes))
        calls = None if self.calls is None else self.calls[kept.rows]
        return replace(kept, values=self.values[kept.rows.tolist()], rows=np.arange(len(kept.rows)), calls=calls)

    def split(self, places: Places, n_units: int | None) -> "Edit":
        """Give each of the `places`, and within it each unit, a cell of its own. None keeps them together."""
        cells_per_place = n_units or 1
        rows, units = np.divmod(np.arange(len(self.nodes) * cells_per_place), cells_per_place)
        nodes = self.nodes[rows]
        cells = units if places is None else units + places[nodes] * cells_per_place
        return self._with_entries(cells, nodes, rows, units if n_units else None)

    def current(self, base: "Pass") -> Float[Tensor, "node ..."]:
        """Give the activations of the pass that this edit acts on."""
        current = base[self.site, self.layer][self.nodes.tolist()]
        return current[..., list(self.keys)] if is_pattern(self.site) and self.keys is not None else current

    def applied_to(
        self, current: Float[Tensor, "node ..."], places: Places, n_units: int | None
    ) -> Float[Tensor, "node ..."]:
        """Give the new activation of each node and unit, as its own cell of `split` makes it."""
        if not len(self.nodes):
            return current.clone()
        if self.operation in (SET, ADD) and not is_pattern(self.site):
            return self.operation(current, self.values)
        split = self.split(places, n_units)
        return apply_edits(current, [split.moved(split.cells, split.rows)], {})

    def settled(self, base: "Pass", places: Places, n_units: int | None) -> "Edit":
        """Give the `SET` edit that has the same outcome in this pass, as long as nothing else is edited."""
        if self.operation == SET:
            return self
        current = base[self.site, self.layer][self.nodes.tolist()].float()
        new = self.applied_to(current, places, n_units)
        keys = range(current.shape[-1]) if self.keys is None else self.keys
        if is_pattern(self.site):
            new = new[..., list(keys)]
        return replace(self, values=new, operation=SET, keys=keys, calls=None)


@dataclass(eq=False)
class Pass:
    """The activations of one tree, by site and layer, made with `edits` in place."""

    tree: Tree
    activations: Activations
    edits: Sequence[Edit] = ()

    def __getitem__(self, location: tuple[str, int]) -> Float[Tensor, "node ..."]:
        site, layer = location
        return self.activations[site][layer]

    def __contains__(self, location: tuple[str, int]) -> bool:
        site, layer = location
        return layer in self.activations.get(site, ())

    @property
    def final(self) -> Float[Tensor, "node d_model"]:
        return self["final", 0]

    @property
    def nbytes(self) -> int:
        # One layer's output is the next one's input, and that tensor counts once.
        distinct = {id(tensor): tensor for layers in self.activations.values() for tensor in layers.values()}
        return sum(tensor.nbytes for tensor in distinct.values())


@dataclass(frozen=True, eq=False)
class Metric:
    """A number that is computed from the logits at the nodes `reads`, which are in rising order.

    If it `needs` the "vocabulary", `combine` gets all the logits at every read. Otherwise it gets one logit or
    log-probability for each of the `tokens`, where that of `tokens[i]` is taken at the node `reads[rows[i]]`.

    If it needs "vectors", it gets the last layer's vectors at the reads, after any final norm, in place of logits.

    The metric of several texts that were joined (`shared_prompts.py`) gives a number for each text.
    """

    reads: Sequence[int]
    needs: Literal["logits", "logprobs", "vocabulary", "vectors"]
    combine: Callable[[Float[Tensor, "cell ..."]], Float[Tensor, "cell ..."]]
    rows: Sequence[int] = ()
    tokens: Sequence[int] = ()

    def of_logits(self, logits: Float[Tensor, "cell read vocab"]) -> Float[Tensor, " cell"]:
        if self.needs == "logprobs":
            logits = logits.double().log_softmax(-1) if logits.is_cpu else logits.log_softmax(-1)
        if self.needs in ("logits", "logprobs"):
            logits = logits[:, list(self.rows), list(self.tokens)]
        return self.combine(logits).float()


@dataclass(frozen=True, eq=False, slots=True)
class Cells:
    """`count` cells that edit the same pass and have the same metric. The edits are made in their order."""

    base: Pass
    metric: Metric
    edits: Sequence[Edit] = ()
    count: int = 1

    def only(self, chosen: Int[np.ndarray, " cell"]) -> Self:
        """Keep these cells, and number them from 0."""
        numbers = np.full(self.count, -1)
        numbers[chosen] = np.arange(len(chosen))
        edits = (edit.take(numbers[edit.cells] >= 0) for edit in self.edits)
        return replace(self, edits=[edit.moved(numbers[edit.cells], edit.nodes) for edit in edits], count=len(chosen))


def rows_and_inputs(activations: Activations, site: Site, rows: Sequence[int] | slice) -> tuple[Tensor, Tensor | None]:
    """Give these rows of a site's activations and, if its basis is a transcoder, of the site that it encodes."""
    index = rows if isinstance(rows, slice) else list(rows)
    site_rows = activations[site.name][site.layer][index]
    if site.basis is None or site.basis.reads is None:
        return site_rows, None
    return site_rows, activations[site.basis.reads][site.layer][index]


def read_site(
    activations: Activations, site: Site, rows: Sequence[int] | slice = slice(None)
) -> Float[Tensor, "row ..."]:
    """Give a site's activations with every unit or, if it has a basis, all its features."""
    site_rows, inputs = rows_and_inputs(activations, site, rows)
    if site.basis is None:
        return site_rows
    return site.basis.encode(site_rows, inputs) if len(site_rows) else site_rows.new_zeros(0, site.basis.size).float()


def edit_taps(edits: Iterable[Edit]) -> TapLists:
    """Make the taps that apply these edits while a batch runs. The edits' `nodes` must be rows of that batch."""
    by_location: dict[tuple[str, int], list[Edit]] = defaultdict(list)
    for edit in edits:
        if len(edit.nodes):
            by_location[edit.site, edit.layer].append(edit)
    taps: TapLists = defaultdict(list)
    for (site, layer), site_edits in by_location.items():
        inputs: dict[str, Tensor] = {}
        taps[site, layer].append(partial(apply_edits, edits=site_edits, inputs=inputs))
        for input_site in {edit.operation.input_site for edit in site_edits}:
            if input_site is not None:
                taps[input_site, layer].append(partial(_keep_input, inputs, input_site))
    return taps


def _keep_input(inputs: dict[str, Tensor], site: str, activation: Tensor) -> Tensor:
    inputs[site] = activation
    return activation


def apply_edits(activation: Tensor, edits: Sequence[Edit], inputs: Mapping[str, Tensor]) -> Tensor:
    """Give an edited copy of the activation, whose rows the edits' `nodes` must be."""
    activation = activation.clone()
    for edit in edits:
        rows = [edit.rows] if edit.units is None else [edit.rows, edit.units]
        values = edit.values[torch.as_tensor(np.array(rows), device=edit.values.device).unbind()]
        index, missing_keys = _index_of_entries(edit, activation)
        if edit.operation not in (SET, ADD):
            values = values.to(activation.device)
            if input_site := edit.operation.input_site:
                values = torch.cat([values.float(), inputs[input_site].to(activation.device)[index[0]].float()], dim=1)
            values = _operate(edit, torch.nn.functional.pad(activation[index], (0, missing_keys)), values)
        if missing_keys:
            values = values[..., :-missing_keys]
        activation.index_put_(index, values.to(activation), accumulate=edit.operation == ADD)
    return activation


def _index_of_entries(edit: Edit, activation: Tensor) -> tuple[tuple[Tensor, ...], int]:
    """Give the index of the edited values, and how many of a pattern's last keys lie beyond this batch's texts."""
    axes = [edit.nodes] if edit.units is None else [edit.nodes, edit.units]
    missing_keys = 0
    if is_pattern(edit.site) and edit.keys is not None:
        keys = np.array([key for key in edit.keys if key < activation.shape[-1]], dtype=int)
        missing_keys = len(edit.keys) - len(keys)
        if edit.units is None:
            axes = [edit.nodes[:, None, None], np.arange(activation.shape[1])[:, None], keys]
        else:
            axes = [edit.nodes[:, None], edit.units[:, None], keys]
    return tuple(torch.as_tensor(axis, device=activation.device) for axis in axes), missing_keys


def _operate(edit: Edit, activation: Float[Tensor, "entry ..."], values: Float[Tensor, "entry ..."]) -> Tensor:
    """Call the edit's operation on its entries, which are grouped as `Edit.calls` says."""
    if edit.calls is None:
        return edit.operation(activation, values)
    # A joint entry is in the group of its cell and its call. Every other entry gets a negative number of its own.
    numbers = edit.calls[edit.rows]
    groups = np.where(numbers >= 0, edit.cells * (numbers.max() + 1) + numbers, -1 - np.arange(len(edit.cells)))
    order = np.argsort(groups, kind="stable")
    calls = np.split(order, np.flatnonzero(np.diff(groups[order])) + 1)
    new = torch.cat([edit.operation(activation[entries.tolist()], values[entries.tolist()]) for entries in calls])
    return new[np.argsort(order).tolist()]
