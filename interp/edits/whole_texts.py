"""A pair as an encoder reads it: every token sees all others, and special tokens such as [SEP] close the text.

A masked model fills a blank from left to right, so it reads a *copy* of the text for each token of an answer or a foil.
Copies that are equal are run once. For the answer "has" and the foil "would have":

    copy 0    [CLS] He [MASK] left [SEP]            predicts "has"      nodes 0 to 4
    copy 1    [CLS] He [MASK] [MASK] left [SEP]     predicts "would"    nodes 5 to 10
    copy 2    [CLS] He would [MASK] left [SEP]      predicts "have"     nodes 11 to 16

Positions are those of the first copy. An edit there is made at the same token of every copy, with the values of the
other side's matching copy.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Int

from interp.backend.rendering import Text
from interp.backend.tokenizer import Encoded
from interp.edits.alignment import Aligned, Branches, Chain, other_side
from interp.edits.options import At
from interp.engine.cells import Scored
from interp.engine.runner import Runner
from interp.engine.trees import Tree
from interp.errors import InputError
from interp.stimuli.items import Ids, common_ends
from interp.stimuli.pairs import SIDES, Pair

# The span of the special tokens after a text.
CLOSING = "closing"
# One token of one option, as in ("foil", 0, 1) for the second token of the first foil.
Step = tuple[str, int, int]


class Copy(NamedTuple):
    """`blank` has the positions of its masks and of the tokens that have been filled in."""

    ids: Ids
    first_node: int
    blank: range


class Copies(Branches):
    """The nodes of one text's copies. A text without answers is its only copy."""

    def __init__(self, ids: Ids, steps: Mapping[Step, tuple[Ids, range]]) -> None:
        self.prompt_length, self.nodes, self.count = len(ids), [], 0
        by_ids: dict[Ids, Copy] = {}
        for copy_ids, blank in steps.values() or [(ids, range(0))]:
            if copy_ids not in by_ids:
                by_ids[copy_ids] = Copy(copy_ids, self.count, blank)
                self.count += len(copy_ids)
        self.all = list(by_ids.values())
        self.by_step = {step: by_ids[copy_ids] for step, (copy_ids, _) in steps.items()}
        self._positions = {
            node: position
            for copy in self.all[1:]
            for position in range(len(ids))
            for node in self.nodes_for(copy, position, "all")
        }

    def nodes_for(self, copy: Copy, position: int, at: At) -> list[int]:
        """List the nodes of a copy that stand for a position which `at` has selected.

        In the module's example, position 3, "left", is node 3 in copy 0 and node 9 in copy 1. Position 2, the first
        copy's only mask, is both masks of copy 1, unless `at` names a single token, as "last" does. A mask has no node
        in a copy whose blank is too short for it.
        """
        blank = self.all[0].blank
        if position >= blank.stop:
            positions: Sequence[int] = [position + len(copy.blank) - len(blank)]
        elif position == blank.stop - 1 and at == "blank:last":
            positions = copy.blank[-1:]
        elif position == blank.stop - 1 and isinstance(at, str) and at not in ("last", "each") and ":" not in at:
            positions = range(position, copy.blank.stop)
        else:
            positions = [position] if position < copy.blank.stop else []
        return [copy.first_node + position for position in positions]

    def along(self, tokens: Ids) -> list[int]:
        return []

    def holds(self, node: int) -> bool:
        return False

    def key(self, node: int) -> int:
        return node

    def keys_seen_by(self, nodes: Iterable[int]) -> range:
        return range(self.count)

    def sees_only(self, nodes: Sequence[int], keys: Sequence[int]) -> list[bool]:
        return [len(keys) == self.count] * len(nodes)

    def calls(self, nodes: Sequence[int]) -> Int[np.ndarray, " node"]:
        return np.searchsorted([copy.first_node for copy in self.all], nodes, side="right")


@dataclass(frozen=True, eq=False)
class WholeTexts(Aligned):
    """Each text ends in `closing` special tokens, which `prefix` and `suffix` do not count."""

    closing: int = 0
    sees_later_tokens = True

    @property
    def shared(self) -> int:
        return 0

    def end(self, side: str) -> int:
        return len(self.texts[side].ids) - self.closing

    @cached_property
    def branches(self) -> Mapping[str, Copies]:
        return {side: Copies(text.ids, {}) for side, text in self.texts.items()}

    def tree(self, side: str) -> Tree:
        return Tree.apart(copy.ids for copy in self.branches[side].all)

    def last(self, side: str) -> int:
        return super().last(side) if self.blank(side) or self.measured_span else self.end(side) - 1

    def place(self, side: str, position: int) -> tuple[str, str]:
        name, part = super().place(side, position)
        blank = self.blank(side)
        if name in ("prefix", "suffix") and blank and blank[-1] < position and blank[-1] in self.spans[side][name]:
            return "after_blank", "middle"
        return name, part

    def _prompt(self, side: str) -> range:
        return range(len(self.texts[side].ids))

    def positions(self, at: At, side: str) -> Sequence[int]:
        if at in ("each", "all"):
            return self._prompt(side)
        if isinstance(at, int) and -self.end(side) <= at < 0:
            return [self.end(side) + at]
        if isinstance(at, int) and at < 0:
            raise InputError(f"position {at} is outside the {side} text's {self.end(side)} tokens.")
        return super().positions(at, side)

    def _in_answers(self, at: str, side: str) -> list[int]:
        if self.blank(side):
            raise InputError(f'the model reads masks in place of the answer, so there is no "{at}". Use "blank".')
        raise InputError(
            f'an encoder reads only the input, so it has no "{at}". For the answer, use a site of the decoder.'
        )

    def later_nodes(self, side: str) -> Sequence[int]:
        return ()


@dataclass(frozen=True, eq=False)
class Cloze(WholeTexts):
    """A pair for a masked model. `copies` goes by side."""

    copies: Mapping[str, Copies] = field(default_factory=dict)

    @cached_property
    def branches(self) -> Mapping[str, Copies]:
        return self.copies

    @cached_property
    def first_copy(self) -> WholeTexts:
        return WholeTexts(**{each.name: getattr(self, each.name) for each in fields(WholeTexts) if each.init})

    @property
    def size(self) -> int:
        return sum(copies.count for copies in self.copies.values())

    @property
    def is_bare(self) -> bool:
        return not self.pair.answers

    def with_clean_twice(self, prefix: int, suffix: int) -> Self:
        return replace(super().with_clean_twice(prefix, suffix), copies=dict.fromkeys(SIDES, self.copies["clean"]))

    def scored(self, side: str) -> Sequence[int]:
        if self.blank(side):
            raise InputError('the blank has nothing to fill it. Add a column "answer", or use metric="kl".')
        raise InputError(
            "on a masked model a patch is measured at a blank, and this text has none. Write ___ for a word and give "
            "that as the answer. For sentences that differ in one word, use pairs.to_blanks() or --to-blanks, with "
            'replace_with="zero".'
        )

    def chains(self, side: str) -> list[Chain]:
        text, chains = self.texts[side], []
        for role, options in (("answer", text.answers), ("foil", text.foils)):
            for number, tokens in enumerate(options):
                copies = [self.copies[side].by_step[role, number, index] for index in range(len(tokens))]
                nodes = [copy.first_node + copy.blank[index] for index, copy in enumerate(copies)]
                chains.append(list(zip(nodes, tokens, strict=True)))
        return chains

    def positions(self, at: At, side: str) -> Sequence[int]:
        copies, positions = self.copies[side], self.first_copy.positions(at, side)
        return [node for copy in copies.all for position in positions for node in copies.nodes_for(copy, position, at)]

    def later_nodes(self, side: str) -> Sequence[int]:
        return [copy.first_node + position for copy in self.copies[side].all for position in copy.blank[1:]]

    def _find_partners(self, at: At, into: str) -> dict[int, int]:
        return self._in_all_copies(self.first_copy.partners(at, into), at, into, at)

    def partners_at(self, at: At, into: str, source_at: At) -> dict[int, int]:
        return self._in_all_copies(self.first_copy.partners_at(at, into, source_at), at, into, source_at)

    def _in_all_copies(self, partners: Mapping[int, int], at: At, into: str, source_at: At) -> dict[int, int]:
        """Repeat the first copy's partners in each copy that the other side has too."""
        copies, sources = self.copies[into], self.copies[other_side(into)]
        matching = {copies.all[0]: sources.all[0]}
        for step, copy in copies.by_step.items():
            if step in sources.by_step:
                matching.setdefault(copy, sources.by_step[step])
        nodes: dict[int, int] = {}
        for copy, source in matching.items():
            for position, partner in partners.items():
                if source_nodes := sources.nodes_for(source, partner, source_at):
                    for index, node in enumerate(copies.nodes_for(copy, position, at)):
                        nodes[node] = source_nodes[min(index, len(source_nodes) - 1)]
        return dict(sorted(nodes.items()))

    def key_partners(self, queries: Iterable[int], keys: At | None, into: str) -> dict[int, int]:
        return self.partners("all" if keys is None else keys, into)


def whole_texts(runner: Runner, pair: Pair, texts: Mapping[str, Text]) -> WholeTexts:
    """Close the texts as an encoder reads them."""
    closed = {side: _closed(runner, text) for side, text in texts.items()}
    counts = {len(closed[side].ids) - len(texts[side].ids) for side in SIDES}
    if len(counts) > 1:
        raise InputError("only one of the two texts ends in the model's closing token. Give it to both, or to neither.")
    ends = common_ends(texts["clean"].ids, texts["corrupt"].ids)
    return WholeTexts(pair, closed, *ends, bos_token=runner.tokenizer.bos_token, closing=counts.pop())


def _closed(runner: Runner, text: Text) -> Text:
    closing, encoded = runner.network.closing_of(text.ids), text.encoded
    # Like a BOS, a closing token covers no character.
    encoded = replace(encoded, ids=encoded.ids + closing, offsets=encoded.offsets + ((0, 0),) * len(closing))
    spans = dict(text.spans)
    if closing:
        spans.setdefault(CLOSING, tuple(range(len(text.ids), len(encoded.ids))))
    options = {role: options[0] for role, options in (("answer", text.answers), ("foil", text.foils)) if options}
    continued = {role: runner.tokenizer.from_ids(tokens, after=encoded) for role, tokens in options.items()}
    return replace(text, encoded=encoded, spans=spans, continued=continued)


def cloze(runner: Runner, pair: Pair, texts: Mapping[str, Text]) -> Cloze:
    """Make the copies that `score` reads too. A prompt that has no blank gets one at its end."""
    if len({text.has_blank for text in texts.values()}) > 1:
        blanked = next(side for side, text in texts.items() if text.has_blank)
        raise InputError(f"only the {blanked} text has a blank. Give both texts one, or neither.")
    steps = {side: _steps(runner, text) for side, text in texts.items()}
    item = whole_texts(runner, pair, {side: _with_blank(text, steps[side]) for side, text in texts.items()})
    copies = {side: Copies(item.texts[side].ids, steps[side]) for side in SIDES}
    for first, *others in (side_copies.all for side_copies in copies.values()):
        if any(_around_blank(copy) != _around_blank(first) for copy in others):
            raise InputError(
                "the text around the blank is cut into other tokens for one answer or foil than for another, so an "
                "edit has no one place in them. Widen the blank to whole words."
            )
    return Cloze(
        pair, item.texts, item.prefix, item.suffix, bos_token=item.bos_token, closing=item.closing, copies=copies
    )


def _around_blank(copy: Copy) -> tuple[int, int]:
    return copy.blank.start, len(copy.ids) - copy.blank.stop


def _steps(runner: Runner, text: Text) -> dict[Step, tuple[Ids, range]]:
    """Give, for each token of each answer and foil, the copy that predicts it and where that has the option."""
    steps = {}
    for role, options in (("answer", text.answers), ("foil", text.foils)):
        for number, tokens in enumerate(options):
            if text.has_blank:
                start = text.fillings[tokens].start
                scored = [Scored(ids, at, at + 1, range(len(ids))) for ids, at in text.fillings[tokens].steps()]
            else:
                start, ids = len(text.ids), text.ids + tokens
                scored = [Scored(ids, start, len(ids), text.words[ids])]
            for index, request in enumerate(request for each in scored for request in runner.predicting(each)):
                steps[role, number, index] = request.tree.tokens, range(start, start + len(tokens))
    return steps


def _with_blank(text: Text, steps: Mapping[Step, tuple[Ids, range]]) -> Text:
    if text.has_blank or not steps:
        return text
    (ids, blank), answered = steps["answer", 0, 0], text.continued["answer"]
    encoded = Encoded(answered.string, ids[: blank.stop], answered.offsets, answered.start)
    return replace(text, encoded=encoded, spans={**text.spans, "blank": tuple(blank)}, has_blank=True)
