"""One side of a pair as the model reads it: tokens, spans and answers."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from interp.backend import blanks
from interp.backend.chat import Turn
from interp.backend.tokenizer import Encoded, Tokenizer
from interp.errors import InputError
from interp.stimuli.items import Ids, Range
from interp.stimuli.pairs import Pair, locate, turns_before


@dataclass(frozen=True)
class Text:
    """`ids` stop before any answer. `continued` is the whole text with its first "answer", and its first "foil".

    `changes` tells each way in which the model does not read the text just as it was typed.
    """

    encoded: Encoded
    spans: Mapping[str, tuple[int, ...]]
    answers: tuple[Ids, ...]
    foils: tuple[Ids, ...]
    continued: Mapping[str, Encoded]
    changes: Sequence[str]
    # By the ids of the text, alone or with an answer or foil: each token's word, if the tokenizer tells them.
    words: Mapping[Ids, Sequence[int]]
    # Whether it holds the mask of a masked model. The span "blank" then has the masks.
    has_blank: bool = False
    # Where the answers and foils fill a blank and do not follow the text: how each does so, by its tokens.
    fillings: Mapping[Ids, blanks.Filling] = field(default_factory=dict)

    @property
    def ids(self) -> Ids:
        return self.encoded.ids

    @property
    def longest(self) -> int:
        """How many tokens it has with its longest answer or foil."""
        if self.fillings:
            return max(len(filling.masked.ids) for filling in self.fillings.values())
        return len(self.ids) + max(map(len, self.answers + self.foils), default=0)


def render(tokenizer: Tokenizer, pair: Pair, side: str, *, open_ended: bool = False) -> Text:
    """An `open_ended` text is one to go on from: it stops where the answer or the next turn's text starts."""
    typed: str = getattr(pair, side)
    given: Ids = getattr(pair, f"{side}_ids")
    changes: list[str] = []
    options = {} if open_ended else _options(pair)
    ranges: dict[str, list[Range]] = {}
    shift = 0
    if pair.kind == "dialogue":
        encoded, ranges = _dialogue(
            tokenizer, replace(pair, followup="") if open_ended else pair, typed, open_ended, changes
        )
        shift = ranges["utterance"][0][0] - (len(typed) - len(typed.lstrip()))
    elif given:
        encoded = tokenizer.from_ids(given)
        typed = encoded.string
    elif blanks.blanks_in(tokenizer, typed):
        encoded = blanks.with_masks(tokenizer, typed)
    else:
        encoded = _prompt(tokenizer, pair, typed, open_ended)
        if encoded.string != typed and not pair.answers:
            changes.append("the closing space is left to the next token, as a word's token starts with its space.")
    if not encoded.ids:
        raise InputError(f"the {side} text has no token.")

    def followed_by(option: str | Ids) -> Encoded:
        if not isinstance(option, str):
            return tokenizer.from_ids(option, encoded)
        return _continued(tokenizer, encoded, _joined(pair, typed, option)[len(encoded.string) :], changes, bool(given))

    fillings: dict[str, list[blanks.Filling]] = {}
    if options and tokenizer.mask in encoded.ids:
        for name, some in options.items():
            fillings[name] = [blanks.fill(tokenizer, encoded, option, changes, is_ids=bool(given)) for option in some]
        encoded = fillings["answer"][0].masked
        # In tables of tokens, what fills the blank is listed after the text, like any other answer.
        options = {name: [filling.tokens for filling in some] for name, some in fillings.items()}
    wholes = {name: list(map(followed_by, some)) for name, some in options.items()}
    every = [encoded, *(whole for some in wholes.values() for whole in some)]
    if any(map(tokenizer.lost_characters, every)):
        changes.append("the tokenizer has no token for some of the characters, so the model does not see them.")
    answers, foils = (
        tuple(dict.fromkeys(whole.ids[len(encoded.ids) :] for whole in wholes.get(name, ())))
        for name in ("answer", "foil")
    )

    ranges |= {name: [(start + shift, end + shift)] for name, (start, end) in _named_spans(pair, side, typed).items()}
    spans = {"full": tuple(range(1, len(encoded.ids)))}
    spans |= {name: encoded.covering(*places) for name, places in ranges.items()}
    if tokenizer.mask in encoded.ids:
        spans["blank"] = tuple(position for position, token in enumerate(encoded.ids) if token == tokenizer.mask)
    return Text(
        encoded,
        spans,
        answers,
        foils,
        {name: some[0] for name, some in wholes.items()},
        changes,
        {text.ids: text.words for text in every},
        tokenizer.mask in encoded.ids,
        {filling.tokens: filling for some in fillings.values() for filling in some},
    )


def _options(pair: Pair) -> dict[str, Sequence[str | Ids]]:
    """The pair's answers and foils, as token ids where it has those."""
    both = {"answer": pair.answer_ids or pair.answers, "foil": pair.foil_ids or pair.foils}
    return {name: some for name, some in both.items() if some}


def _named_spans(pair: Pair, side: str, typed: str) -> dict[str, Range]:
    """Find the characters of each span that the user named."""
    found = {}
    for name, parts in pair.spans.items():
        part = parts[side == "corrupt"]
        place = locate(typed, part) if part else (0, 0)
        if name in pair.span_starts and typed.startswith(part, start := pair.span_starts[name][side == "corrupt"]):
            place = start, start + len(part)
        if place is None:
            raise InputError(f'the span "{name}" is "{part}", which is not in the {side} text.')
        found[name] = place
    return found


def render_request(tokenizer: Tokenizer, request: str, opening: str = "") -> Encoded:
    """An instruction to the model, followed by the `opening` of its reply."""
    if not tokenizer.chat:
        return tokenizer.encode(f"{request}\n\n{opening}")
    string, _ = tokenizer.template.up_to_reply([("user", request)])
    return tokenizer.encode(string + opening, templated=True)


def capitalise(utterance: str) -> str:
    # Only one-to-one changes, so that character ranges hold: "ß" would become "SS".
    return re.sub(r"\w", lambda m: m[0].upper() if len(m[0].upper()) == 1 else m[0], utterance.strip(), count=1)


def _prompt(tokenizer: Tokenizer, pair: Pair, typed: str, open_ended: bool) -> Encoded:
    """Give the text the tokens that it has with its answer after it.

    These can differ from those that it has alone: GPT-2 makes one token of two closing newlines, but two before a word.
    """
    if pair.answers and not open_ended:
        if tokenizer.mask is None:
            blanks.refuse_blank_for_decoder(typed)
        blanks.refuse_look_alike(typed, is_masked=tokenizer.mask is not None)
    if pair.answer_ids:
        return tokenizer.encode(typed)
    goes_on = any(not option[:1].isspace() for option in pair.answers + pair.foils) if pair.answers else open_ended
    # A closing space goes with the word that follows, whose token starts with it.
    alone = tokenizer.encode(typed.removesuffix(" ") if goes_on and pair.join == " " else typed)
    for option in () if open_ended else pair.answers + (() if pair.foil_ids else pair.foils):
        whole = tokenizer.encode(_joined(pair, typed, option))
        if whole.ids[: len(alone.ids)] == alone.ids:
            return alone
        if head := _head(tokenizer, whole, alone):
            return head
    return alone


def _head(tokenizer: Tokenizer, whole: Encoded, prompt: Encoded) -> Encoded | None:
    """The first tokens of `whole`, which spell the prompt. None if one token holds its end and more."""
    count = sum(end <= len(prompt.string) for _, end in whole.offsets)
    if tokenizer.decode(whole.ids[:count]) != tokenizer.decode(prompt.ids):
        return None
    return Encoded(prompt.string, whole.ids[:count], whole.offsets[:count], whole.start, whole.words[:count])


def _joined(pair: Pair, typed: str, answer: str) -> str:
    """No space is added beside a space or a line break that is there already."""
    apart = pair.join == " " and (typed[-1:].isspace() or answer[:1].isspace())
    return typed + ("" if apart else pair.join) + answer


def _continued(tokenizer: Tokenizer, prompt: Encoded, answer: str, changes: list[str], is_ids: bool) -> Encoded:
    if is_ids and (apart := tokenizer.continued_apart(prompt, answer)):
        return apart
    whole = tokenizer.encode(prompt.string + answer)
    if whole.ids[: len(prompt.ids)] == prompt.ids and len(whole.ids) > len(prompt.ids):
        return whole
    if (apart := tokenizer.continued_apart(prompt, answer)) is None:
        raise InputError(f'one token holds both the end of the prompt and the start of "{answer}". Move the cut.')
    if _head(tokenizer, whole, prompt):
        cause = "the prompt's end would get other tokens before one answer or foil than before another"
    else:
        cause = "a token would hold both the end of the prompt and the start of an answer"
    changes.append(f"{cause}, so the prompt keeps its tokens and that answer is tokenised apart.")
    return apart


def _dialogue(
    tokenizer: Tokenizer, pair: Pair, utterance: str, open_ended: bool, changes: list[str]
) -> tuple[Encoded, dict[str, list[Range]]]:
    count = len(before := turns_before(pair))
    turns = [*before, ("user", capitalise(utterance)), *[("assistant", pair.followup)] * bool(pair.followup)]
    if not tokenizer.chat:
        string, ranges = _with_speakers(turns, open_ended)
    elif open_ended:
        string, ranges = tokenizer.template.up_to_reply(turns)
    else:
        string, ranges = tokenizer.template.render(turns)
    kept = [string[start:end] == text for (start, end), (_, text) in zip(ranges, turns, strict=True)]
    if not all(kept[count:]):
        raise InputError("the chat template rewrites the utterance or the follow-up. Use chat=False.")
    if not all(kept):
        changes.append("the chat template rewrites an earlier turn, so the model does not read it as typed.")
    if markers := tokenizer.markers_in("\n".join(text for _, text in turns)):
        changes.append(f"a turn holds {markers[0]}, which the model reads as its special token and not as text.")
    # The space before a reply belongs to its first token, as in a whole dialogue.
    encoded = tokenizer.encode(string.removesuffix(" ") if open_ended else string, templated=tokenizer.chat)
    return encoded, {"context": ranges[:count], "utterance": [ranges[count]], "followup": ranges[count + 1 :]}


def _with_speakers(turns: Sequence[Turn], open_ended: bool) -> tuple[str, list[Range]]:
    """A line a turn, in which whoever speaks first is Speaker 1."""
    speakers = dict.fromkeys([*(role for role, _ in turns if role != "system"), "assistant"])
    names = {"system": "System"} | {role: f"Speaker {number}" for number, role in enumerate(speakers, 1)}
    string, ranges = "", []
    for index, (role, text) in enumerate(turns):
        string += "\n" * bool(index) + f"{names[role]}: {text}"
        ranges.append((len(string) - len(text), len(string)))
    return string + f"\n{names['assistant']}: " * open_ended, ranges
