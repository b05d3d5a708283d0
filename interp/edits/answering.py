"""A pair as an encoder-decoder reads it. The encoder reads `clean` or `corrupt`, and the decoder the answers and foils.

The decoder's "prompt" is only the token that it starts with. So a position is one of the input at an encoder's site,
and one of the answer at any other:

    input     The  capital  of  Italy  </s>        answer    <pad>  New  York
    position   0      1      2    3     4                      0     1
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

from interp.backend.rendering import Text, render
from interp.backend.sites import ENCODER, in_encoder
from interp.backend.tokenizer import Encoded, Tokenizer
from interp.edits.alignment import IN_ANSWERS, Aligned
from interp.edits.options import At
from interp.edits.sentences import EACH_SENTENCE, ONE_SENTENCE
from interp.edits.whole_texts import WholeTexts, whole_texts
from interp.engine.runner import Runner
from interp.errors import InputError
from interp.stimuli.items import Ids
from interp.stimuli.pairs import SIDES, Pair


@dataclass(frozen=True, eq=False)
class Answering(Aligned):
    """Its `texts` are the decoder's, and `source` has the encoder's."""

    source: WholeTexts = field(kw_only=True)

    def at_site(self, site: str) -> Aligned:
        return self.source if in_encoder(site) else self

    def keys_at_site(self, site: str) -> Aligned:
        return self if site == "pattern" else self.source

    @property
    def typed(self) -> Aligned:
        return self.source

    @property
    def shared(self) -> int:
        return 0

    @property
    def size(self) -> int:
        return super().size + self.source.size

    @property
    def is_bare(self) -> bool:
        return not self.pair.answers

    @cached_property
    def spans(self) -> dict[str, dict[str, Sequence[int]]]:
        return {side: dict(text.spans) for side, text in self.texts.items()}

    def with_clean_twice(self, prefix: int, suffix: int) -> Self:
        source = self.source.with_clean_twice(prefix, suffix)
        return replace(super().with_clean_twice(self.prefix, 0), source=source)

    def scored(self, side: str) -> Sequence[int]:
        raise InputError(
            "an encoder-decoder is measured by what its decoder gives, and there is no answer. "
            'Add a column "answer", or for a patch use metric="kl".'
        )

    def _prompt(self, side: str) -> range:
        """Give the tokens that the decoder starts with, also where an answer has been appended to be read."""
        return range(self.prefix)

    def selects_answers(self, at: At) -> bool:
        return at in ("each", *IN_ANSWERS) or (isinstance(at, int) and at >= 0)

    def positions(self, at: At, side: str) -> Sequence[int]:
        """Unlike in a decoder alone, "each" and a number go on into the answers and foils."""
        branches = self.branches[side]
        nodes = range(branches.prompt_length + len(branches.nodes))
        if at == "each":
            return nodes
        if isinstance(at, int) and at >= 0:
            if selected := [node for node in nodes if branches.position(node) == at]:
                return selected
            count = max(map(branches.position, nodes)) + 1
            raise InputError(f"position {at} is outside the decoder's {count} tokens. {_FOR_THE_INPUT}")
        name = str(at).partition(":")[0]
        is_of_input = name in self.source.spans[side] or name == EACH_SENTENCE or ONE_SENTENCE.fullmatch(name)
        if is_of_input and name not in self.spans[side]:
            raise InputError(f'"{at}" lies in the input, and this site is the decoder\'s. {_FOR_THE_INPUT}')
        return super().positions(at, side)

    def _find_partners(self, at: At, into: str) -> dict[int, int]:
        # The decoder has the same tokens on both sides.
        return {node: node for node in self.positions(at, into)}

    def place(self, side: str, position: int) -> tuple[str, str]:
        first = self.branches[side].prompt_length
        if position < first:
            return "start", "last" if position == first - 1 else "first"
        return "answer", "first" if position == first else "middle"

    def anchors(self, side: str) -> dict[int, list[str]]:
        anchors = {self.last(side): ["last"]}
        if self.branches[side].nodes:
            anchors.setdefault(self.branches[side].prompt_length, []).append("answer:first")
        return anchors

    def labels(self, tokenizer: Tokenizer, side: str) -> list[str]:
        """A position has the first answer's token, or if that is too short, the next option's."""
        tokens: dict[int, int] = {}
        for node, token in enumerate(self.tree(side).tokens):
            tokens.setdefault(self.branches[side].position(node), token)
        return list(map(tokenizer.label, tokens.values()))


_FOR_THE_INPUT = (
    f'For the input\'s tokens, use a site such as "{ENCODER}resid_post", or give them as keys= to "cross_pattern".'
)


def answering(runner: Runner, pair: Pair, open_ended: bool) -> Answering:
    if pair.context or pair.system_message or pair.followup or any(pair.prefills):
        raise InputError(
            "an encoder-decoder reads one text and answers it, so it takes no earlier turns, system message, prefill "
            'or follow-up. Put all that it is to read into "clean", and what it is to say into "answer".'
        )
    alone = replace(pair, kind="sentence", prefills=(), answers=(), foils=(), answer_ids=(), foil_ids=())
    inputs = {side: render(runner.tokenizer, alone, side) for side in (SIDES[:1] if pair.single else SIDES)}
    source = whole_texts(runner, pair, {side: inputs.get(side, inputs["clean"]) for side in SIDES})
    options = {} if open_ended else {"answer": pair.answer_ids or pair.answers, "foil": pair.foil_ids or pair.foils}
    texts = {side: _decoder_text(runner.tokenizer, source.texts[side].ids, options) for side in SIDES}
    return Answering(pair, texts, len(texts["clean"].ids), 0, open_ended, source=source)


def _decoder_text(tokenizer: Tokenizer, source: Ids, options: Mapping[str, Iterable[str | Ids]]) -> Text:
    start = replace(tokenizer.encode_answer(""), source=source)

    def encode(option: str | Ids) -> Encoded:
        if not isinstance(option, str):
            return tokenizer.from_ids(option, after=start)
        whole = replace(tokenizer.encode_answer(option), source=source)
        if whole.ids == start.ids:
            raise InputError(f"the model has no token for the answer or foil {option!r}.")
        return whole

    wholes = {role: list(map(encode, texts)) for role, texts in options.items() if texts}
    changes = []
    if any(tokenizer.lost_characters(whole) for texts in wholes.values() for whole in texts):
        changes.append("the tokenizer has no token for some of the characters, so the model does not see them.")
    answers, foils = (
        tuple(dict.fromkeys(whole.ids[len(start.ids) :] for whole in wholes.get(role, ())))
        for role in ("answer", "foil")
    )
    return Text(start, {}, answers, foils, {role: texts[0] for role, texts in wholes.items()}, changes, words={})
