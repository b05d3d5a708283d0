"""One site's edit in one run, before it is dealt out to cells."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from torch import Tensor

from interp.engine.cells import Change, Edit, Pass, written


class Swap(NamedTuple):
    """An edit of every unit of one site, at some nodes of the patched run. Its fields are those of `Edit`."""

    site: str
    layer: int
    nodes: list[int]
    values: Float[Tensor, "node ..."]
    keys: Sequence[int] | None = ()
    add: bool = False
    change: Change | None = None

    def edit(self, unit: int | None = None) -> Edit:
        return Edit.of(self.site, self.layer, self.nodes, self.values, unit, self.add, self.keys, self.change)

    def in_cells(self, positions: Sequence[int] | None, units: int | None) -> Edit:
        """With a cell for each of the `positions`, if there are any, and each of so many `units`."""
        rows, unit = np.divmod(np.arange(len(self.nodes) * (units or 1)), units or 1)
        nodes = np.array(self.nodes, dtype=int)[rows]
        cells = unit + (0 if positions is None else np.searchsorted(np.array(positions), nodes) * (units or 1))
        chosen = unit if units else None
        return Edit(self.site, self.layer, self.values, cells, nodes, rows, chosen, self.add, self.keys, self.change)

    def at(self, position: int) -> "Swap":
        row = self.nodes.index(position) if position in self.nodes else len(self.nodes)
        return self._replace(nodes=self.nodes[row : row + 1], values=self.values[row : row + 1])

    def current(self, base: Pass) -> Float[Tensor, "node ..."]:
        """What these values replace."""
        current = base[self.site, self.layer][self.nodes]
        return current[..., list(self.keys)] if self.site == "pattern" and self.keys is not None else current

    def applied(self, current: Tensor, positions: Sequence[int] | None, units: int | None) -> Tensor:
        """What its cells make of the rows `current`, one for each node."""
        edit = self.in_cells(positions, units)
        return written(current, [edit.moved(edit.cells, edit.rows)] if self.nodes else [], {})

    def settled(self, base: Pass, positions: Sequence[int] | None, units: int | None) -> "Swap":
        """As plain new values: those that its cells give where nothing else is edited."""
        if not self.add and self.change is None:
            return self
        current = base[self.site, self.layer][self.nodes].float()
        new = self.applied(current, positions, units)
        keys = range(current.shape[-1]) if self.keys is None else self.keys
        return Swap(self.site, self.layer, self.nodes, new[..., list(keys)] if self.site == "pattern" else new, keys)
