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

    def get(self, tree: Tree, sites: Collection[str] = ()) -> Pass | None:
        if tree not in self._entries or not self._entries[tree][0].activations.keys() >= set(sites):
            return None
        self._entries.move_to_end(tree)
        return self._entries[tree][0]

    def put(self, new: Pass) -> None:
        if new.tree in self._entries:
            old, size = self._entries.pop(new.tree)
            self.nbytes -= size
            new.activations = old.activations | new.activations
        if (size := new.nbytes) <= self.budget:
            self._entries[new.tree] = new, size
            self.nbytes += size
        while self.nbytes > self.budget:
            self.nbytes -= self._entries.popitem(last=False)[1][1]

    def clear(self) -> None:
        self._entries.clear()
        self.nbytes = 0
