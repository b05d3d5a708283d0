"""Texts that start alike, stored and run as one tree of tokens.

A *node* is one token of a tree. "The cat is" and "The cat are" make a tree of four nodes:

    tokens    The  cat  is  are
    parents    -1    0   1    1
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Int


@dataclass(frozen=True)
class Tree:
    """A node's parent is the token before it, or -1. Along the first path, a node is its own position.

    In an encoder-decoder, the nodes are the decoder's, and `source` holds the tokens that the encoder reads. The
    encoder's sites have a row for each of those.
    """

    tokens: tuple[int, ...]
    parents: tuple[int, ...]
    source: tuple[int, ...] = ()

    @classmethod
    def line(cls, tokens: Sequence[int], source: Sequence[int] = ()) -> "Tree":
        return cls(tuple(tokens), tuple(range(-1, len(tokens) - 1)), tuple(source))

    @classmethod
    def apart(cls, texts: Iterable[Sequence[int]]) -> "Tree":
        """Lay texts end to end with no node in common, as a model needs in which a token sees those after it."""
        tokens: list[int] = []
        parents: list[int] = []
        for text in texts:
            parents += [-1, *range(len(tokens), len(tokens) + len(text) - 1)]
            tokens += text
        return cls(tuple(tokens), tuple(parents))

    def __len__(self) -> int:
        return len(self.tokens)

    def up_to(self, node: int) -> "Tree":
        """Drop the nodes after this one. A parent comes before its children, so what is left is a tree."""
        return self if node + 1 == len(self) else Tree(self.tokens[: node + 1], self.parents[: node + 1], self.source)

    @cached_property
    def positions(self) -> tuple[int, ...]:
        depths: list[int] = []
        for parent in self.parents:
            depths.append(0 if parent < 0 else depths[parent] + 1)
        return tuple(depths)

    @cached_property
    def as_array(self) -> Int[np.ndarray, "3 node"]:
        """The tokens, the positions and the parents."""
        return np.array([self.tokens, self.positions, self.parents])

    @cached_property
    def paths(self) -> list[list[int]]:
        """The nodes from a root to each leaf."""
        paths = []
        for leaf in sorted(set(range(len(self))) - set(self.parents)):
            path = [leaf]
            while self.parents[path[-1]] >= 0:
                path.append(self.parents[path[-1]])
            paths.append(path[::-1])
        return paths

    def paths_to(self, reads: Sequence[int]) -> Iterator[tuple[list[int], Sequence[int]]]:
        """Yield paths that hold all the `reads` between them, each with the reads that it is the first to hold."""
        if len(self.paths) == 1:
            yield self.paths[0], reads
            return
        unread = set(reads)
        for path in self.paths:
            if on_path := sorted(unread.intersection(path)):
                unread.difference_update(on_path)
                yield path, on_path


def merged(trees: Iterable[Tree]) -> tuple[Tree, list[list[int]]]:
    """Return one tree that holds them all, and where each one's nodes went in it."""
    node_of: dict[tuple[int, int], int] = {}
    members = []
    for tree in trees:
        nodes: list[int] = []
        for token, parent in zip(tree.tokens, tree.parents, strict=True):
            nodes.append(node_of.setdefault((token, -1 if parent < 0 else nodes[parent]), len(node_of)))
        members.append(nodes)
    return Tree(tuple(token for token, _ in node_of), tuple(parent for _, parent in node_of)), members


def count_shared_nodes(trees: Sequence[Tree]) -> list[int]:
    """Count, for each tree, the nodes that the trees before it have too."""
    seen: set[int] = set()
    counts = []
    for nodes in merged(trees)[1]:
        counts.append(len(seen.intersection(nodes)))
        seen.update(nodes)
    return counts
