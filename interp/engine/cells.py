"""What a probe asks of the engine: a cached pass, edits to it, and a number to read."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import torch
from jaxtyping import Float
from torch import Tensor

from interp.engine.trees import Tree

Activations = dict[str, dict[int, Tensor]]
TapLists = defaultdict[tuple[str, int], list[Callable[[Tensor], Tensor]]]


@dataclass(frozen=True, eq=False, slots=True)
class Edit:
    """Replace an activation at some nodes with `values`, or `add` them to it.

    `values` has a row per node, without the unit axis if a `unit` is given. For `pattern`, which
    always has a unit, its last axis stands for the positions `keys`.
    """

    site: str
    layer: int
    unit: int | None
    nodes: Sequence[int]
    values: Float[Tensor, "node ..."]
    add: bool = False
    keys: Sequence[int] = ()

    def repeated(self, nodes: Sequence[int]) -> "Edit":
        """This edit's last row of values, at each of `nodes`."""
        return replace(self, nodes=nodes, values=self.values[[-1] * len(nodes)])


@dataclass(eq=False)
class Pass:
    """The activations of one tree, by site and layer, made with `edits` in place."""

    tree: Tree
    activations: Activations
    edits: Sequence[Edit] = ()

    def __getitem__(self, place: tuple[str, int]) -> Float[Tensor, "node ..."]:
        return self.activations[place[0]][place[1]]

    @property
    def final(self) -> Float[Tensor, "node d_model"]:
        return self["final", 0]

    @property
    def nbytes(self) -> int:
        storages = (x.untyped_storage() for layers in self.activations.values() for x in layers.values())
        return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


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

    def of_logits(self, logits: Float[Tensor, "read vocab"]) -> Float[Tensor, ""]:
        if self.needs != "vocabulary":
            logits = logits.double().log_softmax(-1) if logits.is_cpu else logits.log_softmax(-1)
            logits = logits[list(self.rows), list(self.tokens)]
        return self.combine(logits[None])[0].float()


@dataclass(frozen=True, eq=False, slots=True)
class Cell:
    base: Pass
    metric: Metric
    edits: Sequence[Edit] = ()


def write(activation: Tensor, index: tuple[Tensor, ...], values: Tensor, add: bool) -> Tensor:
    index = tuple(part.to(activation.device) for part in index)
    return activation.index_put(index, values.to(activation), accumulate=add)


def path_taps(edits: Iterable[Edit], path: Sequence[int]) -> TapLists:
    """Taps that make `edits` in a pass over the nodes `path` alone."""
    rows = {node: row for row, node in enumerate(path)}
    taps: TapLists = defaultdict(list)
    for edit in edits:
        taken = [entry for entry, node in enumerate(edit.nodes) if node in rows]
        index = [torch.tensor([rows[edit.nodes[entry]] for entry in taken], dtype=torch.long)]
        values = edit.values[taken]
        if edit.site == "pattern":
            entry, key = torch.nonzero(torch.tensor(edit.keys) <= index[0][:, None], as_tuple=True)
            index, values = (
                [index[0][entry], torch.tensor(edit.unit), torch.tensor(edit.keys)[key]],
                values[entry, key],
            )
        elif edit.unit is not None:
            index.append(torch.tensor(edit.unit))
        taps[edit.site, edit.layer].append(partial(write, index=tuple(index), values=values, add=edit.add))
    return taps
