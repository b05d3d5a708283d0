"""A pair as tokens: its spans, which tokens are partners, and what `at` selects.

A token's *partner* is the token of the other text that it is patched from. A text's answers and foils are run as
branches after its prompt, and each token of that tree is a *node*. In the prompt and the first answer, a node is the
token's position. An answer's final token predicts nothing that is scored, so it is not run and has no node:

    prompt   The  capital  is      answer   New  York  City      foil   San  Diego
    node      0      1     2                 3    4                      5

That is how a decoder reads a pair. `whole_texts.py` and `answering.py` have the subclasses for models with an encoder.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from typing import ClassVar, Self

import numpy as np
from jaxtyping import Int

from interp.backend.rendering import Text
from interp.backend.tokenizer import Tokenizer
from interp.edits.options import At
from interp.edits.sentences import EACH_SENTENCE, ONE_SENTENCE, split_into_sentences
from interp.engine.trees import Tree
from interp.errors import InputError, warn
from interp.stimuli.items import Ids, common_ends
from interp.stimuli.pairs import SIDES, Pair

# The tokens that are scored together, such as one answer's. Each comes as (the node that predicts it, the token).
Chain = list[tuple[int, int]]
# The forms of `at` that select tokens in every answer and foil.
IN_ANSWERS = ("all", "answer", "answer:first")

# The spans that hold what is said in a dialogue or a chat, before any scored token.
TURN_SPANS = ("context", "utterance", "prefill")


def other_side(side: str) -> str:
    return "corrupt" if side == "clean" else "clean"


def align(first: Sequence[int], second: Sequence[int]) -> list[tuple[int, int]]:
    """Pair up the indices of two texts: their common start from the left, and everything else from the right."""
    prefix, _ = common_ends(first, second)
    rest = min(len(first), len(second)) - prefix
    return [(i, i) for i in range(prefix)] + [(len(first) - i, len(second) - i) for i in range(rest, 0, -1)]


@contextmanager
def naming(where: str) -> Iterator[None]:
    """Put `where` before the message of an `InputError` that is raised in the block."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{where}: {error}") from None


class Branches:
    """The nodes of one text's answers and foils. Those that start with the same tokens share these nodes."""

    def __init__(self, text: Text) -> None:
        self.prompt_length = len(text.ids)
        # A node is known by the tokens that lead to it from the end of the prompt.
        self.node_after: dict[Ids, int] = {(): self.prompt_length - 1}
        self._positions: dict[int, int] = {}
        for tokens in text.answers + text.foils:
            for length in range(1, len(tokens)):
                node = self.node_after.setdefault(tokens[:length], self.prompt_length + len(self._positions))
                self._positions[node] = self.prompt_length + length - 1
        self.nodes = list(self._positions)

    def along(self, tokens: Ids) -> list[int]:
        """List the nodes of one answer or foil."""
        return [self.node_after[tokens[:length]] for length in range(1, len(tokens))]

    def holds(self, node: int) -> bool:
        """Whether the node comes after the prompt."""
        return node >= self.prompt_length

    def position(self, node: int) -> int:
        """Give any node's position in the text that it belongs to. An answer and a foil have the same positions."""
        return self._positions.get(node, node)

    def key(self, node: int) -> int:
        """Give the node's place on a pattern's last axis. A decoder's attention names its keys by position."""
        return self.position(node)

    def keys(self, nodes: Iterable[int]) -> list[int]:
        return sorted({self.key(node) for node in nodes})

    def keys_seen_by(self, nodes: Iterable[int]) -> range:
        """Give the positions of the whole prompt, and of the answers as far as these nodes reach."""
        return range(max([self.prompt_length - 1, *map(self.position, nodes)]) + 1)

    def sees_only(self, nodes: Sequence[int], keys: Sequence[int]) -> list[bool]:
        """Say of each node whether it can attend to no other keys than these."""
        first_other = min(set(range(len(keys) + 1)) - set(keys))
        return [self.position(node) < first_other for node in nodes]

    def calls(self, nodes: Sequence[int]) -> Int[np.ndarray, " node"]:
        """Give the `Edit.calls` of a user's function. It sees the prompt's tokens together. It sees an answer's one at
        a time, so that nothing reaches back from an answer into the prompt, or across into a foil.
        """
        return np.array([-1 if self.holds(node) else 0 for node in nodes], dtype=int)


@dataclass(frozen=True, eq=False)
class Aligned:
    """A pair with both of its texts tokenised.

    `prefix` and `suffix` count the tokens that both texts start and end with. If it is `open_ended`, nothing is
    scored, so "last" is the end of the text. `lone_spaces` has the sides whose answers and foils all start with a
    token that is only a space, as " 7" does in many tokenizers. If the metric is of a span's vector, `measured_span`
    names that, and "last" is its last token.
    """

    pair: Pair
    texts: dict[str, Text]
    prefix: int
    suffix: int
    open_ended: bool = False
    lone_spaces: frozenset[str] = frozenset()
    bos_token: str | None = None
    measured_span: str = ""
    _partners_by_at: dict[tuple[At, str], dict[int, int]] = field(default_factory=dict, init=False, repr=False)
    sees_later_tokens: ClassVar[bool] = False

    @property
    def id(self) -> str:
        return self.pair.id

    @property
    def where(self) -> str:
        return self.pair.where or f"The pair {self.pair.id}"

    def at_site(self, site: str) -> "Aligned":
        """Give the texts whose tokens a kind of site has. In an encoder-decoder, those are not the same for all."""
        return self

    def keys_at_site(self, site: str) -> "Aligned":
        """Give the texts whose tokens a kind of pattern attends to."""
        return self

    @property
    def typed(self) -> "Aligned":
        """The item whose texts are `clean` and `corrupt`. In an encoder-decoder, that is the encoder's."""
        return self

    @property
    def first_copy(self) -> "Aligned":
        """The item without the further copies that a masked model needs of a text."""
        return self

    @property
    def shared(self) -> int:
        """How many first tokens have the same activations on both sides."""
        return self.prefix

    def end(self, side: str) -> int:
        """Count a text's tokens before any that close it, such as [SEP]."""
        return len(self.texts[side].ids)

    def with_clean_twice(self, prefix: int, suffix: int) -> Self:
        """Give a pair that has the clean text on both sides, but counts as differing between these ends."""
        lone_spaces = frozenset(SIDES if "clean" in self.lone_spaces else ())
        pair, texts = replace(self.pair, single=False), dict.fromkeys(SIDES, self.texts["clean"])
        return replace(self, pair=pair, texts=texts, prefix=prefix, suffix=suffix, lone_spaces=lone_spaces)

    def labels(self, tokenizer: Tokenizer, side: str) -> list[str]:
        """List the tokens by position. A lone space that starts the answer counts as the last of them."""
        tokens = tokenizer.labels(self.texts[side].encoded)
        return [*tokens, " "] if side in self.lone_spaces else tokens

    @property
    def size(self) -> int:
        """The number of tokens on both sides, with all answers and foils."""
        return sum(len(text.ids) + sum(map(len, text.answers + text.foils)) for text in self.texts.values())

    @cached_property
    def spans(self) -> dict[str, dict[str, Sequence[int]]]:
        """The spans' positions, by side and then by name. The answer and the foil are not among them."""
        spans = {}
        for side, text in self.texts.items():
            end = self.end(side)
            spans[side] = dict[str, Sequence[int]](text.spans)
            spans[side].setdefault("prefix", range(self.prefix))
            spans[side].setdefault("edit", range(self.prefix, end - self.suffix))
            spans[side].setdefault("suffix", range(end - self.suffix, end))
        return spans

    @cached_property
    def branches(self) -> Mapping[str, Branches]:
        return {side: Branches(text) for side, text in self.texts.items()}

    @cached_property
    def sentences(self) -> dict[str, list[list[int]]]:
        """By side, the positions of each sentence before the scored tokens. A chat template's tokens are in none."""
        sentences: dict[str, list[list[int]]] = {}
        for side, text in self.texts.items():
            prompt, sentences[side] = self._prompt(side), []
            if self.bos_token and text.encoded.string.startswith(self.bos_token, *text.encoded.offsets[0]):
                # A text that was given as token ids has its BOS written out.
                prompt = prompt[1:]
            has_turns = "utterance" in text.spans and "utterance" not in self.pair.spans
            for span in [text.spans.get(name, ()) for name in TURN_SPANS] if has_turns else [prompt]:
                # The template's tokens lie between the context's turns, so a turn is a run of consecutive positions.
                for _, turn in groupby(enumerate(span), lambda entry: entry[1] - entry[0]):
                    positions = [position for _, position in turn if position in prompt]
                    sentences[side] += split_into_sentences(text.encoded, positions)
        return sentences

    def tree(self, side: str) -> Tree:
        """Give the tokens that the model runs for one side: the text, and a branch for each answer and foil."""
        prompt, node_after = Tree.line(self.texts[side].ids), self.branches[side].node_after
        tokens = [path[-1] for path in node_after if path]
        parents = [node_after[path[:-1]] for path in node_after if path]
        return Tree((*prompt.tokens, *tokens), (*prompt.parents, *parents), self.texts[side].encoded.source)

    def chains(self, side: str) -> list[Chain]:
        """Give a chain for each answer, and then for each foil."""
        text, node_after = self.texts[side], self.branches[side].node_after
        return [
            [(node_after[tokens[:index]], token) for index, token in enumerate(tokens)]
            for tokens in text.answers + text.foils
        ]

    def blank(self, side: str) -> Sequence[int]:
        """Give the positions of the masks that a masked model fills in, if the text has any."""
        return () if "blank" in self.pair.spans else self.spans[side].get("blank", ())

    def place(self, side: str, position: int) -> tuple[str, str]:
        """Name the most specific span that holds a token, and say if the token is its first, middle or last."""
        if self.branches[side].holds(position):
            return "answer", "first"
        spans = self.spans[side]
        name = next(name for name in (*self.pair.spans, *spans) if name != "full" and position in spans[name])
        if position == spans[name][-1]:
            return name, "last"
        return name, "first" if position == spans[name][0] else "middle"

    def anchors(self, side: str) -> dict[int, list[str]]:
        """List by position the *anchors*: each `at` that selects that one token, and names a like one in any item."""
        spans = self.spans[side]
        named = (*self.pair.spans, *(name for name in ("utterance", "prefill", "edit") if name in spans))
        ats = ["last", *(f"{name}:{end}" for name in named for end in ("last", "first")), "suffix:first"]
        if self.sees_later_tokens:
            ats.append("closing:last")
        if "context" in spans:
            ats += ["context:last", "context:first"]
        anchors: dict[int, list[str]] = {}
        for at in ats:
            with suppress(InputError):
                anchors.setdefault(self.positions(at, side)[0], []).append(at)
        return anchors

    def scored(self, side: str) -> Sequence[int]:
        """Give the positions whose tokens the metric scores, in a pair that has no answer."""
        if self.pair.awaits_reply:
            raise InputError('a chat alone has no token to score. Add an answer column, or use metric="kl".')
        if self.pair.kind == "dialogue":
            if not self.pair.followup:
                raise InputError("there is no follow-up to measure a patch on. Add a followup column.")
            return self.spans[side]["followup"]
        if self.pair.single:
            raise InputError('a text alone has no token to score. Add an answer column, or use metric="kl".')
        suffix = self.spans[side]["suffix"]
        if not suffix or suffix[0] == 0:
            raise InputError(
                "no token follows the edit, so a patch has nothing to be measured on. "
                "Cut both texts before the words to predict, and give those in an answer column."
            )
        return suffix

    @property
    def is_bare(self) -> bool:
        """Whether it is a single text, or a chat, with no answer or follow-up."""
        return self.pair.awaits_reply or (self.pair.single and self.pair.kind == "sentence")

    def last(self, side: str) -> int:
        """Give the position of the token that predicts the first scored token."""
        if self.measured_span:
            return self.spans[side][self.measured_span][-1]
        if blank := self.blank(side):
            return blank[0]
        return self._prompt(side)[-1] + (1 if side in self.lone_spaces else 0)

    def later_nodes(self, side: str) -> Sequence[int]:
        """List the scored tokens after "last", at which steering goes on. A lone space is a scored token too."""
        return range(min(self.last(side) + 1, len(self.texts[side].ids)), len(self.tree(side)))

    def selects_answers(self, at: At) -> bool:
        """Whether `at` selects tokens in every answer and foil."""
        return at in IN_ANSWERS

    def _prompt(self, side: str) -> range:
        """Give the positions before the tokens that are scored."""
        is_one_text = self.pair.kind == "sentence" and self.pair.clean == self.pair.corrupt and not self.suffix
        if self.pair.kind == "prompt" or self.open_ended or self.pair.awaits_reply or is_one_text or self.blank(side):
            return range(len(self.texts[side].ids))
        return range(self.scored(side)[0])

    def positions(self, at: At, side: str) -> Sequence[int]:
        """List the nodes that `at` selects in one text, taken alone.

        In the module's example, "last" is [2], "each" and "prompt" are [0, 1, 2], "answer" is [3, 4, 5],
        "answer:first" is [3, 5], and "all" is all six. A lone space takes the place of "last", so "each" has it too.
        """
        if isinstance(at, int):
            count = len(self.texts[side].ids) + (1 if side in self.lone_spaces else 0)
            if not -count <= at < count:
                raise InputError(f"position {at} is outside the {side} text's {count} tokens.")
            return [at % count]
        if at == "last":
            return [self.last(side)]
        if self.blank(side) and at in ("each", "all"):
            return self._prompt(side)
        if at == "each":
            return range(self.last(side) + 1)
        if at == "all":
            return range(len(self._prompt(side)) + len(self.branches[side].nodes))
        name, colon, end = at.partition(":")
        spans = self.spans[side]
        if name not in spans and (name == EACH_SENTENCE or ONE_SENTENCE.fullmatch(name)):
            spans = spans | {name: self._sentence(name, side)}
        if name in ("answer", "foil") and name not in spans and self.pair.kind == "prompt":
            return self._in_answers(at, side)
        if (name not in spans and name != "prompt") or (colon and end not in ("first", "last")):
            answer = "answer, " if self.pair.kind == "prompt" else ""
            in_spans = f", SPAN, SPAN:first or SPAN:last, with one of the spans {', '.join(spans)}" if spans else ""
            raise InputError(
                f'unknown position "{at}". Use each, all, prompt, {answer}last, a number, sentence1{in_spans}.'
            )
        span = spans[name] if name in spans else self._prompt(side)
        if not span:
            remedy = {
                "edit": 'For the token after a deletion, use "suffix:first".',
                "suffix": 'The texts do not end alike after their last difference. Use "last", or name a span.',
            }.get(name, "Use another.")
            raise InputError(f'the span "{name}" is empty in the {side} text. {remedy}')
        if end == "first":
            return span[:1]
        return span[-1:] if end == "last" else span

    def _sentence(self, name: str, side: str) -> list[int]:
        if name == EACH_SENTENCE:
            raise InputError(f'only sweep makes a cell of each of the "{name}". Name one, such as "sentence2".')
        number, count = int(name.removeprefix("sentence")), len(self.sentences[side])
        if number > count:
            raise InputError(f'there is no "{name}", as the {side} text has {count} in all.')
        return self.sentences[side][number - 1]

    def _in_answers(self, at: str, side: str) -> list[int]:
        branches = self.branches[side]
        if self.open_ended:
            raise InputError(
                f'this call runs the prompt alone, so "{at}" selects no token. Use "last". '
                'To edit the tokens that a model writes, use steps="every".'
            )
        if at == "answer":
            return branches.nodes
        if at == "answer:first":
            return [node for node in branches.nodes if branches.position(node) == len(self.texts[side].ids)]
        if at == "answer:last":
            raise InputError(
                'nothing is scored after the answer\'s last token, so an edit there has no effect. Use "answer" '
                'for the tokens before it, or "last" for the token that predicts the answer.'
            )
        raise InputError(
            f'"{at}" cannot be edited. Use "answer" or "answer:first", which edit the answer and the foil alike.'
        )

    def tokens_among(self, nodes: Iterable[int], side: str) -> dict[str, list[int]]:
        """Say which tokens of the "text", the first "answer" and the first "foil" are among these nodes.

        Each of the three is counted from its first token.
        """
        text, chosen = self.texts[side], set(nodes)
        indices = {"text": sorted(node for node in chosen if node < len(text.ids))}
        for name, options in (("answer", text.answers), ("foil", text.foils)):
            path = self.branches[side].along(options[0]) if options else []
            indices[name] = [index for index, node in enumerate(path) if node in chosen]
        return indices

    def all_partners(self, into: str) -> dict[int, int]:
        """Map positions in the text `into` to their partners in the other. The answers are left out."""
        return dict(align(self.texts[into].ids, self.texts[other_side(into)].ids))

    def _answer_partners(self, into: str) -> dict[int, int]:
        """Map the nodes of each answer and foil on the side `into` to those of the same one on the other side."""
        text, source = self.texts[into], self.texts[other_side(into)]
        branches, source_branches = self.branches[into], self.branches[other_side(into)]
        options = [*zip(text.answers, source.answers, strict=False), *zip(text.foils, source.foils, strict=False)]
        partners: dict[int, int] = {}
        for tokens, source_tokens in options:
            nodes, source_nodes = branches.along(tokens), source_branches.along(source_tokens)
            for index, source_index in align(tokens, source_tokens):
                if index < len(nodes) and source_index < len(source_nodes):
                    partners.setdefault(nodes[index], source_nodes[source_index])
        return dict(sorted(partners.items()))

    def partners(self, at: At, into: str) -> dict[int, int]:
        """Map the nodes that `at` selects in the text `into` to their partners."""
        if (at, into) not in self._partners_by_at:
            self._partners_by_at[at, into] = self._find_partners(at, into)
        return self._partners_by_at[at, into]

    def _find_partners(self, at: At, into: str) -> dict[int, int]:
        """A span is aligned with the same span of the other text. Any other `at` follows the texts' own alignment."""
        nodes = self.positions(at, into)
        is_whole_text = at in ("each", *IN_ANSWERS) or (at == "prompt" and at not in self.pair.spans)
        if not is_whole_text and not isinstance(at, int):
            return self.partners_at(at, into, at)
        partners = self.all_partners(into) | self._answer_partners(into)
        if isinstance(at, int):
            if nodes[0] not in partners:
                raise InputError(f"position {at} of the {into} text has no partner in the other text.")
            return {nodes[0]: partners[nodes[0]]}
        source_nodes = self.positions(at, other_side(into))
        return {node: partner for node, partner in partners.items() if node in nodes and partner in source_nodes}

    def partners_at(self, at: At, into: str, source_at: At) -> dict[int, int]:
        """Map the nodes that `at` selects in the text `into` to those that `source_at` selects in the other.

        One source token goes to every node. Several are paired up with the nodes by `align`.
        """
        source_side = other_side(into)
        nodes, source_nodes = self.positions(at, into), self.positions(source_at, source_side)
        is_one_token = isinstance(source_at, int) or source_at == "last" or ":" in source_at
        if is_one_token and source_at not in IN_ANSWERS:
            return dict.fromkeys(nodes, source_nodes[0])
        if source_at in ("answer", "answer:first") and at not in IN_ANSWERS:
            raise InputError(f'the source "{source_at}" gives values only to the answer. Patch at="answer".')
        if at in ("answer", "answer:first") and source_at not in IN_ANSWERS:
            raise InputError(
                f'the answer has no partners in "{source_at}". Give the source one token, such as "{source_at}:last".'
            )
        in_answers = {}
        if at in ("each", *IN_ANSWERS):
            # The prompt's tokens are aligned with the prompt's, and the answers' with the answers'.
            for node, partner in self._answer_partners(into).items():
                if node in nodes and partner in source_nodes:
                    in_answers[node] = partner
            nodes = [node for node in nodes if not self.branches[into].holds(node)]
            source_nodes = [node for node in source_nodes if not self.branches[source_side].holds(node)]
        elif source_at == "all":
            source_nodes = self.positions("each", source_side)
        aligned = align(self._tokens(nodes, into), self._tokens(source_nodes, source_side))
        return {nodes[index]: source_nodes[source_index] for index, source_index in aligned} | in_answers

    def _tokens(self, positions: Iterable[int], side: str) -> list[int]:
        text = self.texts[side]
        ids = text.ids + text.answers[0] if text.answers else text.ids
        return [ids[position] for position in positions]

    def key_partners(self, queries: Iterable[int], keys: At | None, into: str) -> dict[int, int]:
        """Map the positions of the `keys`, or of all that these queries see, to their partners' positions."""
        branches, source_branches = self.branches[into], self.branches[other_side(into)]
        if keys is None:
            seen = branches.keys_seen_by(queries)
            partners = self.all_partners(into) | self._answer_partners(into)
            partners = {node: partner for node, partner in partners.items() if branches.key(node) in seen}
        else:
            partners = self.partners(keys, into)
        positions = {(branches.key(node), source_branches.key(partner)) for node, partner in partners.items()}
        if len(dict(positions)) < len(positions):
            raise InputError(
                f"{self.where}: the answers are cut into other tokens on the two sides, so their attention weights "
                'have no partners. Use at="prompt".'
            )
        return dict(sorted(positions))

    def pairs_unlike_tokens(self, at: At) -> bool:
        """Whether `SPAN:last` pairs two different tokens, in a span that was not meant to differ."""
        name, _, end = str(at).partition(":")
        if end != "last" or name in ("edit", "prompt") or name in self.pair.spans:
            return False
        return len({self.texts[side].ids[self.positions(at, side)[0]] for side in SIDES}) == 2


def warn_about(items: Sequence[Aligned], problem: str) -> None:
    if items:
        more = f" (and {len(items) - 1} more)" if len(items) > 1 else ""
        warn(f"{items[0].pair.where}{more}: {problem}")


def require_both_sides(pairs: Iterable[Pair], purpose: str, remedy: str = "") -> None:
    if single := next((pair for pair in pairs if pair.single), None):
        raise InputError(
            f"{single.where}: there is no corrupt text, which {purpose} needs. "
            f'Add a column "corrupt", or map yours with columns={remedy}.'
        )
