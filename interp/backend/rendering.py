"""One side of a pair as the model reads it: tokens, spans and answers."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain

from interp.backend import blanks
from interp.backend.tokenizer import Encoded, Tokenizer, Turn
from interp.errors import InputError
from interp.stimuli.items import Ids, Range
from interp.stimuli.pairs import SIDES, Pair, locate, turns_before


@dataclass(frozen=True)
class Text:
    """One side of a pair, tokenised.

    Attributes:
        encoded: the text up to any answer.
        spans: the positions of each span's tokens.
        answers, foils: the tokens of each.
        continued: under "answer" and "foil", the whole text with the first of each after it.
        changes: a sentence for each way in which the model does not read the text just as it was typed.
        words: `Encoded.words`, by the ids of the text, alone or with an answer or foil.
        has_blank: whether the text holds a masked model's mask. The span "blank" then has the masks.
        fillings: if the answers and foils fill a blank, how each does so, by its tokens.
    """

    encoded: Encoded
    spans: Mapping[str, tuple[int, ...]]
    answers: tuple[Ids, ...]
    foils: tuple[Ids, ...]
    continued: Mapping[str, Encoded]
    changes: Sequence[str]
    words: Mapping[Ids, Sequence[int]]
    has_blank: bool = False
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
    """Tokenise one side of a pair. An `open_ended` text is one to generate from, so it has no answer or follow-up."""
    typed, typed_ids = (pair.clean, pair.clean_ids) if side == "clean" else (pair.corrupt, pair.corrupt_ids)
    is_ids = bool(typed_ids)
    changes: list[str] = []
    ranges: dict[str, list[Range]] = {}
    # Where the typed text starts in the encoded string.
    shift = 0
    if pair.kind == "dialogue":
        encoded, ranges = _dialogue(tokenizer, pair, typed, open_ended, changes)
        utterance_start, _ = ranges["utterance"][0]
        shift = utterance_start - (len(typed) - len(typed.lstrip()))
    elif is_ids:
        encoded = tokenizer.from_ids(typed_ids)
        typed = encoded.string
    elif blanks.blanks_in(tokenizer, typed):
        encoded = blanks.with_masks(tokenizer, typed)
    else:
        encoded = _prompt(tokenizer, pair, typed, open_ended)
        if encoded.string != typed and not pair.answers:
            changes.append("the closing space is left to the next token, as a word's token starts with its space.")
    if not encoded.ids:
        raise InputError(f"the {side} text has no token.")

    # An ending is an answer or a foil, as a text or as ids.
    endings_by_role = {} if open_ended else _endings(pair)
    fillings: dict[Ids, blanks.Filling] = {}
    if endings_by_role and tokenizer.mask in encoded.ids:
        with_one_mask = encoded
        for role, endings in endings_by_role.items():
            filled = [blanks.fill(tokenizer, with_one_mask, ending, changes, is_ids=is_ids) for ending in endings]
            fillings |= {filling.tokens: filling for filling in filled}
            # In tables of tokens, what fills the blank is listed after the text, like any other answer.
            endings_by_role[role] = [filling.tokens for filling in filled]
            if role == "answer":
                encoded = filled[0].masked

    def followed_by(ending: str | Ids) -> Encoded:
        if not isinstance(ending, str):
            return tokenizer.from_ids(ending, after=encoded)
        rest = _joined(pair, typed, ending)[len(encoded.string) :]
        return _continued(tokenizer, encoded, rest, changes, is_ids=is_ids)

    wholes = {role: list(map(followed_by, endings)) for role, endings in endings_by_role.items()}
    every_text = [encoded, *chain.from_iterable(wholes.values())]
    if any(map(tokenizer.lost_characters, every_text)):
        changes.append("the tokenizer has no token for some of the characters, so the model does not see them.")

    def tokens_of(role: str) -> tuple[Ids, ...]:
        return tuple(dict.fromkeys(whole.ids[len(encoded.ids) :] for whole in wholes.get(role, ())))

    ranges |= {name: [(start + shift, end + shift)] for name, (start, end) in _named_spans(pair, side, typed).items()}
    spans = {"full": tuple(range(1, len(encoded.ids)))}
    spans |= {name: encoded.covering(*characters) for name, characters in ranges.items()}
    has_blank = tokenizer.mask in encoded.ids
    if has_blank:
        spans["blank"] = tuple(position for position, token in enumerate(encoded.ids) if token == tokenizer.mask)
    return Text(
        encoded,
        spans,
        answers=tokens_of("answer"),
        foils=tokens_of("foil"),
        continued={role: texts[0] for role, texts in wholes.items()},
        changes=changes,
        words={text.ids: text.words for text in every_text},
        has_blank=has_blank,
        fillings=fillings,
    )


def _endings(pair: Pair) -> dict[str, Sequence[str | Ids]]:
    """Give the pair's answers and foils, as token ids where it has those."""
    by_role = {"answer": pair.answer_ids or pair.answers, "foil": pair.foil_ids or pair.foils}
    return {role: endings for role, endings in by_role.items() if endings}


def _named_spans(pair: Pair, side: str, typed: str) -> dict[str, Range]:
    """Find the characters of each span that the user named."""
    ranges = {}
    for name, parts in pair.spans.items():
        part = parts[SIDES.index(side)]
        start = pair.span_starts[name][SIDES.index(side)] if name in pair.span_starts else None
        if start is not None and typed.startswith(part, start):
            ranges[name] = start, start + len(part)
        elif not part:
            ranges[name] = 0, 0
        elif located := locate(typed, part):
            ranges[name] = located
        else:
            raise InputError(f'the span "{name}" is "{part}", which is not in the {side} text.')
    return ranges


def render_request(tokenizer: Tokenizer, request: str, opening: str = "") -> Encoded:
    """Tokenise an instruction to the model, followed by the `opening` of its reply."""
    if not tokenizer.chat:
        return tokenizer.encode(f"{request}\n\n{opening}")
    string, _ = tokenizer.template.up_to_reply([("user", request)])
    return tokenizer.encode(string + opening, templated=True)


def _capitalise(utterance: str) -> str:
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
    word_follows = any(not text[:1].isspace() for text in pair.answers + pair.foils) if pair.answers else open_ended
    # A closing space goes with the word that follows, whose token starts with it.
    alone = tokenizer.encode(typed.removesuffix(" ") if word_follows and pair.join == " " else typed)
    if open_ended:
        return alone
    for ending in pair.answers if pair.foil_ids else pair.answers + pair.foils:
        whole = tokenizer.encode(_joined(pair, typed, ending))
        if whole.ids[: len(alone.ids)] == alone.ids:
            return alone
        if head := _head(tokenizer, whole, alone):
            return head
    return alone


def _head(tokenizer: Tokenizer, whole: Encoded, prompt: Encoded) -> Encoded | None:
    """Give the first tokens of `whole`, which spell the prompt, or None if one token holds its end and more."""
    count = sum(end <= len(prompt.string) for _, end in whole.offsets)
    if tokenizer.decode(whole.ids[:count]) != tokenizer.decode(prompt.ids):
        return None
    return Encoded(prompt.string, whole.ids[:count], whole.offsets[:count], whole.start, whole.words[:count])


def _joined(pair: Pair, typed: str, answer: str) -> str:
    """No space is added beside a space or a line break that is there already."""
    has_space = pair.join == " " and (typed[-1:].isspace() or answer[:1].isspace())
    return typed + answer if has_space else typed + pair.join + answer


def _continued(tokenizer: Tokenizer, prompt: Encoded, answer: str, changes: list[str], is_ids: bool) -> Encoded:
    """Tokenise the prompt with the answer after it, in such a way that the prompt keeps its tokens."""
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
    turns = turns_before(pair)
    count = len(turns)
    turns.append(("user", _capitalise(utterance)))
    if pair.followup and not open_ended:
        turns.append(("assistant", pair.followup))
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
    """Write a line for each turn, for a model without a chat template. Whoever speaks first is Speaker 1."""
    speakers = dict.fromkeys([*(role for role, _ in turns if role != "system"), "assistant"])
    names = {"system": "System"} | {role: f"Speaker {number}" for number, role in enumerate(speakers, 1)}
    string, ranges = "", []
    for role, text in turns:
        string += f"{names[role]}: "
        ranges.append((len(string), len(string) + len(text)))
        string += f"{text}\n"
    return f"{string}{names['assistant']}: " if open_ended else string.removesuffix("\n"), ranges
