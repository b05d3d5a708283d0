"""Passes kept under a byte budget, the least recently used going first."""

from collections import OrderedDict
from collections.abc import Collection

from interp.engine.cells import Pass
from interp.engine.trees import Tree


class PassCache:
    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.nbytes = 0
        self._entries: OrderedDict[Tree, tuple[Pass, int]] = OrderedDict()
        self._held: dict[Tree, Pass] = {}

    def get(self, tree: Tree, places: Collection[tuple[str, int]] = ()) -> Pass | None:
        if tree in self._entries:
            self._entries.move_to_end(tree)
        found = self._entries[tree][0] if tree in self._entries else self._held.get(tree)
        return found if found is not None and all(place in found for place in places) else None

    def put(self, new: Pass) -> None:
        if new.tree in self._entries:
            old, size = self._entries.pop(new.tree)
            self.nbytes -= size
            for site, layers in old.activations.items():
                new.activations[site] = layers | new.activations.get(site, {})
        if (size := new.nbytes) <= self.budget:
            self._entries[new.tree] = new, size
            self.nbytes += size
        while self.nbytes > self.budget:
            self.nbytes -= self._entries.popitem(last=False)[1][1]

    def hold(self, passes: list[Pass]) -> list[Pass]:
        """Keep these until `release`, even beyond the budget, since a chunk's next cells need them too."""
        self._held = {own.tree: own for own in passes}
        return passes

    def release(self) -> None:
        self._held = {}

    def clear(self) -> None:
        self._entries.clear()
        self.release()
        self.nbytes = 0
