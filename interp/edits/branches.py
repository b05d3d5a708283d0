"""The tokens of a prompt's answers and foils, which the model reads as branches after the prompt.

A token is named by its node in the tree of `metrics.tree_and_chains`. In the prompt and in the first answer, a node is
the token's position. The last token of an answer predicts nothing that is scored, so it is not run and has no node.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from interp.backend.rendering import Text
from interp.backend.tokenizer import Tokenizer
from interp.stimuli.items import Ids


@dataclass(frozen=True, eq=False)
class Branches:
    text: Text

    @cached_property
    def _node_of(self) -> dict[Ids, int]:
        """Give each start of an answer or a foil its node. Those that start alike share their nodes."""
        nodes: dict[Ids, int] = {}
        for tokens in self.text.answers + self.text.foils:
            for length in range(1, len(tokens)):
                nodes.setdefault(tokens[:length], len(self.text.ids) + len(nodes))
        return nodes

    @cached_property
    def _position_of(self) -> dict[int, int]:
        return {node: len(self.text.ids) + len(start) - 1 for start, node in self._node_of.items()}

    @property
    def nodes(self) -> list[int]:
        """The nodes of all the answers and foils, in rising order."""
        return list(self._node_of.values())

    def along(self, tokens: Ids) -> list[int]:
        """List the nodes of one answer or foil."""
        return [self._node_of[tokens[:length]] for length in range(1, len(tokens))]

    def holds(self, node: int) -> bool:
        """Whether the node comes after the prompt."""
        return node >= len(self.text.ids)

    def position(self, node: int) -> int:
        """Give any node's position in the text that it belongs to. An answer and a foil have the same positions."""
        return self._position_of.get(node, node)

    def positions(self, nodes: Iterable[int]) -> list[int]:
        """List the distinct positions of these nodes. Attention names its keys by position."""
        return sorted({self.position(node) for node in nodes})

    def keys_seen_by(self, nodes: Iterable[int]) -> range:
        """The positions of the whole prompt, and of the answers as far as these nodes reach."""
        return range(max([len(self.text.ids) - 1, *map(self.position, nodes)]) + 1)


def starts_with_lone_space(tokenizer: Tokenizer, text: Text) -> bool:
    """Whether every answer and foil starts with a token that is only a space, as " 7" does in many tokenizers."""
    options = text.answers + text.foils
    if not options or any(len(tokens) < 2 or tokens[0] != options[0][0] for tokens in options):
        return False
    return tokenizer.label(options[0][0]) == " "
