"""One side of a pair as the model reads it: tokens, spans and answers.

An answer follows its prompt, unless a masked model is given a *blank* to fill, as in "The keys ___ rusty.". In a chat,
the prompt is all the turns in their template, up to the start of the reply and through any prefill.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain

from interp.backend.tokenizer import Encoded, Tokenizer, Turn
from interp.errors import InputError
from interp.stimuli.items import Ids, Range
from interp.stimuli.notation import BLANK_MARKS
from interp.stimuli.pairs import SIDES, Pair, locate, turns_before, with_prefill

# After a blank in a decoder's prompt, this shows that the prompt goes on to ask for the word: "… rusty. Answer:".
_CUE = re.compile(r"[:\n]|[.?!]\W*\s\S")
# Other ways to write a gap. These also occur as text, so they count only in a sentence that is finished.
_LOOK_ALIKE = re.compile(r"(?<![\w.])(?:_{1,2}|\[(?i:blank|gap)\]|<(?i:blank|gap)>|MASK|\{\}|(?<= )(?:…|\.{3}))(?!\w)")
_FINISHED = re.compile(r"(?<!\.\.)[.?!。]\s*\Z|\.{4}\Z")


@dataclass(frozen=True)
class Filling:
    """The `tokens` of an answer or a foil, and the text with as many masks in its blank, from the position `start`."""

    tokens: Ids
    masked: Encoded
    start: int

    def steps(self) -> list[tuple[Ids, int]]:
        """For each token, give the text with the blank filled up to and including it, and the token's position."""
        ids = self.masked.ids
        return [
            (ids[: self.start] + self.tokens[: count + 1] + ids[self.start + count + 1 :], self.start + count)
            for count in range(len(self.tokens))
        ]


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
    fillings: Mapping[Ids, Filling] = field(default_factory=dict)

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
    prefill = pair.prefills[SIDES.index(side)] if pair.prefills else ""
    # The string that an answer is joined to.
    prompt = typed
    if pair.has_turns:
        is_open = open_ended or bool(pair.answers) or pair.awaits_reply
        prompt, ranges = _dialogue(tokenizer, pair, typed, prefill, is_open, changes)
        if is_open and not prefill:
            # A reply starts directly after its header. A space there belongs to the reply's first token.
            pair, prompt = replace(pair, join=" " if prompt.endswith(" ") else ""), prompt.removesuffix(" ")
        encoded = _prompt(tokenizer, pair, prompt, open_ended or pair.awaits_reply)
    elif is_ids:
        encoded = tokenizer.from_ids(typed_ids)
        prompt = typed = encoded.string
    elif _blanks_in(tokenizer, typed):
        encoded = _with_masks(tokenizer, typed)
    else:
        encoded = _prompt(tokenizer, pair, typed, open_ended)
    if encoded.string != prompt and not pair.answers:
        changes.append("the closing space is left to the next token, as a word's token starts with its space.")
    if not encoded.ids:
        raise InputError(f"the {side} text has no token.")

    # An ending is an answer or a foil, as a text or as ids.
    typed_endings = {"answer": pair.answer_ids or pair.answers, "foil": pair.foil_ids or pair.foils}
    endings_by_role: dict[str, Sequence[str | Ids]] = {}
    if not open_ended:
        endings_by_role = {role: endings for role, endings in typed_endings.items() if endings}
    fillings: dict[Ids, Filling] = {}
    if endings_by_role and tokenizer.mask in encoded.ids:
        with_one_mask = encoded
        for role, endings in endings_by_role.items():
            filled = [_fill(tokenizer, with_one_mask, ending, changes, is_ids=is_ids) for ending in endings]
            fillings |= {filling.tokens: filling for filling in filled}
            # In tables of tokens, what fills the blank is listed after the text, like any other answer.
            endings_by_role[role] = [filling.tokens for filling in filled]
            if role == "answer":
                encoded = filled[0].masked

    def followed_by(ending: str | Ids) -> Encoded:
        if not isinstance(ending, str):
            return tokenizer.from_ids(ending, after=encoded)
        rest = _joined(pair, prompt, ending)[len(encoded.string) :]
        return _continued(tokenizer, pair, encoded, rest, changes, is_ids=is_ids)

    wholes = {role: list(map(followed_by, endings)) for role, endings in endings_by_role.items()}
    every_text = [encoded, *chain.from_iterable(wholes.values())]
    if any(map(tokenizer.lost_characters, every_text)):
        changes.append("the tokenizer has no token for some of the characters, so the model does not see them.")
    answers, foils = ([whole.ids[len(encoded.ids) :] for whole in wholes.get(role, ())] for role in ("answer", "foil"))

    named = _named_spans(pair, side, with_prefill(typed, prefill))
    ranges |= {name: [_in_template(characters, typed, ranges)] for name, characters in named.items()}
    spans = {"full": tuple(range(1, len(encoded.ids)))}
    spans |= {name: encoded.covering(*characters) for name, characters in ranges.items()}
    has_blank = tokenizer.mask in encoded.ids
    if has_blank:
        spans["blank"] = tuple(position for position, token in enumerate(encoded.ids) if token == tokenizer.mask)
    return Text(
        encoded,
        spans,
        answers=tuple(dict.fromkeys(answers)),
        foils=tuple(dict.fromkeys(foils)),
        continued={role: texts[0] for role, texts in wholes.items()},
        changes=changes,
        words={text.ids: text.words for text in every_text},
        has_blank=has_blank,
        fillings=fillings,
    )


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


def _in_template(characters: Range, utterance: str, turns: Mapping[str, Sequence[Range]]) -> Range:
    """Move a range in the text of `with_prefill` to where it stands among the `turns`, if there are any."""
    if not turns:
        return characters

    def moved(character: int) -> int:
        if character > len(utterance):
            return turns["prefill"][0][0] + character - len(utterance) - 1
        return turns["utterance"][0][0] + character - (len(utterance) - len(utterance.lstrip()))

    return moved(characters[0]), moved(characters[1])


def render_request(tokenizer: Tokenizer, request: str, opening: str = "") -> Encoded:
    """Tokenise an instruction to the model, followed by the `opening` of its reply."""
    if not tokenizer.chat:
        return tokenizer.encode(f"{request}\n\n{opening}")
    string, _ = tokenizer.template.up_to_reply([("user", request)])
    return tokenizer.encode(string + opening, templated=True)


def _encode(tokenizer: Tokenizer, pair: Pair, string: str) -> Encoded:
    return tokenizer.encode(string, templated=pair.has_turns and tokenizer.chat)


def _prompt(tokenizer: Tokenizer, pair: Pair, typed: str, open_ended: bool) -> Encoded:
    """Give the text the tokens that it has with its answer after it.

    These can differ from those that it has alone: GPT-2 makes one token of two closing newlines, but two before a word.
    """
    if pair.answers and not open_ended and not pair.has_turns:
        _refuse_unfilled_gap(typed, is_masked=tokenizer.mask is not None)
    if pair.answer_ids:
        return _encode(tokenizer, pair, typed)
    word_follows = any(not text[:1].isspace() for text in pair.answers + pair.foils) if pair.answers else open_ended
    # A closing space goes with the word that follows, whose token starts with it.
    alone = _encode(tokenizer, pair, typed.removesuffix(" ") if word_follows and pair.join == " " else typed)
    if open_ended:
        return alone
    for ending in pair.answers if pair.foil_ids else pair.answers + pair.foils:
        whole = _encode(tokenizer, pair, _joined(pair, typed, ending))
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


def _continued(
    tokenizer: Tokenizer, pair: Pair, prompt: Encoded, answer: str, changes: list[str], is_ids: bool
) -> Encoded:
    """Tokenise the prompt with the answer after it, in such a way that the prompt keeps its tokens."""
    if is_ids and (apart := tokenizer.continued_apart(prompt, answer)):
        return apart
    whole = _encode(tokenizer, pair, prompt.string + answer)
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
    tokenizer: Tokenizer, pair: Pair, utterance: str, prefill: str, is_open: bool, changes: list[str]
) -> tuple[str, dict[str, list[Range]]]:
    """Give a dialogue's string and its spans. One that `is_open` stops after the reply's header and its prefill."""
    if pair.kind == "prompt" and tokenizer.mask is not None:
        raise InputError(
            "a masked model writes no reply, so it has none to score an answer in. Give it a blank to fill."
        )
    turns = turns_before(pair)
    count = len(turns)
    turns.append(("user", utterance.strip() if pair.prefills else _capitalised(utterance.strip())))
    # We write such a reply ourselves, since a template may rewrite it, as by dropping its reasoning.
    writes_reply = is_open or any(pair.prefills)
    if pair.followup and not writes_reply:
        turns.append(("assistant", pair.followup))
    if not tokenizer.chat:
        string, ranges = _with_speakers(turns, writes_reply)
    elif writes_reply:
        string, ranges = tokenizer.template.up_to_prefill(turns, prefill)
    else:
        string, ranges = tokenizer.template.render(turns)
    kept = [string[start:end] == text for (start, end), (_, text) in zip(ranges, turns, strict=True)]
    if not all(kept[count:]):
        raise InputError("the chat template rewrites the utterance or the follow-up. Use chat=False.")
    if not all(kept):
        changes.append("the chat template rewrites an earlier turn, so the model does not read it as typed.")
    if markers := tokenizer.markers_in("\n".join([*(text for _, text in turns), prefill])):
        changes.append(f"a turn holds {markers[0]}, which the model reads as its special token and not as text.")
    spans = {"context": ranges[:count], "utterance": [ranges[count]]}
    if pair.prefills:
        spans["prefill"] = [(len(string), len(string) + len(prefill))]
        string += prefill
    if pair.followup and writes_reply and not is_open:
        whole = _joined(pair, string, pair.followup) if prefill else string + pair.followup.lstrip()
        return whole, spans | {"followup": [(len(string), len(whole))]}
    return string, spans if pair.kind == "prompt" else spans | {"followup": ranges[count + 1 :]}


def _capitalised(text: str) -> str:
    """The first letter becomes a capital only if that is one character, so that ranges hold: "ß" would become "SS"."""
    return re.sub(r"\w", lambda match: match[0].upper() if len(match[0].upper()) == 1 else match[0], text, count=1)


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


def _blanks_in(tokenizer: Tokenizer, text: str) -> list[Range]:
    """Find the characters of each blank. Only a masked model has blanks, and another model's mask counts too."""
    if tokenizer.mask is None:
        return []
    pattern = f"{BLANK_MARKS}|{re.escape(tokenizer.mask_token)}"
    return [match.span() for match in re.finditer(pattern, text, re.IGNORECASE)]


def _refuse_unfilled_gap(prompt: str, is_masked: bool) -> None:
    """Refuse a gap that the answer was probably meant to fill, where it would be scored after the prompt's end."""
    gaps = list(re.finditer(rf"(?<!\w)({BLANK_MARKS})(?!\w)", prompt))
    if gaps and not is_masked and not _CUE.search(prompt, gaps[-1].end()):
        raise InputError(
            f'the prompt has the blank "{gaps[-1][0]}", but this model is a decoder, which scores the answer after '
            "the prompt's end. If the answer is to fill the blank, cut the prompt just before it, or use a masked "
            'model such as BERT. If the model is to read the blank as text, end the prompt with a cue like "Answer:".'
        )
    gaps = list(_LOOK_ALIKE.finditer(prompt))
    if not gaps or not _FINISHED.search(prompt) or _CUE.search(prompt, gaps[-1].end()):
        return
    if gaps[-1][0] in ("…", "...") and not is_masked:
        # A decoder's prompt may well be a sentence with a pause in it.
        return
    to_fill = "write it as ___" if is_masked else "cut the prompt just before it"
    to_follow = 'end the prompt with " ___"' if is_masked else 'end the prompt with a cue like "Answer:"'
    raise InputError(
        f'"{gaps[-1][0]}" in the prompt looks like a blank, but the answer would be scored after the prompt\'s end. '
        f"If the answer is to fill it, {to_fill}. If it is text, {to_follow}."
    )


def _with_masks(tokenizer: Tokenizer, text: str) -> Encoded:
    """Tokenise a text with one mask for each of its blanks. The offsets are those of the text as it was typed."""
    masked, reached = "", 0
    # Where each blank ends, in the masked text and in the typed one.
    ends = [(0, 0)]
    for start, end in _blanks_in(tokenizer, text):
        masked += text[reached:start] + tokenizer.mask_token
        reached = end
        ends.append((len(masked), end))
    encoded = tokenizer.encode(masked + text[reached:])

    def as_typed(character: int) -> int:
        return character + next(typed - end for end, typed in reversed(ends) if end <= character)

    offsets = tuple((as_typed(start), as_typed(end)) for start, end in encoded.offsets)
    return replace(encoded, string=text, offsets=offsets)


def _fill(tokenizer: Tokenizer, masked: Encoded, answer: str | Ids, changes: list[str], *, is_ids: bool) -> Filling:
    """Put an answer or a foil into the blank of a text that has one mask. `is_ids` says that the text came as ids."""
    count = masked.ids.count(tokenizer.mask)
    if count != 1:
        raise InputError(
            f"the text has {count} blanks, and an answer fills one. Keep one: it takes as many masks as the answer "
            "has tokens."
        )
    if not isinstance(answer, str):
        return _repeat_mask(tokenizer, masked, tokenizer.from_ids(answer).ids)
    if is_ids:
        # Ids do not show whether a space comes before the blank, so the answer is taken for a whole word.
        filling: Filling | None = _repeat_mask(tokenizer, masked, tokenizer.encode(f" {answer}").ids[1:])
    else:
        filling = _fill_in_context(tokenizer, masked, answer)
    if filling:
        if not filling.tokens or {tokenizer.mask, tokenizer.unknown} & set(filling.tokens):
            raise InputError(f'the model has no ordinary tokens for "{answer}", so it cannot fill the blank with it.')
        return filling
    if (apart := tokenizer.continued_apart(Encoded("", (), ()), answer)) is None:
        raise InputError(
            f'one token holds both "{answer}" and some of the text beside the blank. Widen the blank to the whole word.'
        )
    changes.append("a token would hold both an answer and the text beside the blank, so the answer is tokenised apart.")
    return _repeat_mask(tokenizer, masked, apart.ids)


def _fill_in_context(tokenizer: Tokenizer, masked: Encoded, answer: str) -> Filling | None:
    """Tokenise the text with the answer in its blank. None if a token would lie partly outside the blank."""
    text = masked.string
    mask = masked.ids[masked.ids.index(tokenizer.mask)]
    start, end = _blanks_in(tokenizer, text)[0]
    whole = tokenizer.encode(text[:start] + answer + text[end:])
    # The space before the blank belongs to the answer's first token.
    first = start - 1 if text[:start].endswith(" ") else start
    last = start + len(answer)
    inside = [position for position, (left, right) in enumerate(whole.offsets) if right > first and left < last]
    if not inside or whole.offsets[inside[0]][0] < first or whole.offsets[inside[-1]][1] > last:
        return None
    # The answer's tokens become masks, and the offsets become those of the text with its blank.
    before, after = inside[0], inside[-1] + 1
    shift = end - last
    ids = (*whole.ids[:before], *[mask] * (after - before), *whole.ids[after:])
    later_offsets = [(left + shift, right + shift) for left, right in whole.offsets[after:]]
    offsets = (*whole.offsets[:before], *[(start, end)] * (after - before), *later_offsets)
    return Filling(whole.ids[before:after], replace(whole, string=text, ids=ids, offsets=offsets), before)


def _repeat_mask(tokenizer: Tokenizer, masked: Encoded, tokens: Ids) -> Filling:
    """Repeat the text's one mask for each of the tokens."""
    at = masked.ids.index(tokenizer.mask)
    ids, offsets, words = (
        (*entries[:at], *entries[at : at + 1] * len(tokens), *entries[at + 1 :])
        for entries in (masked.ids, masked.offsets, masked.words)
    )
    return Filling(tokens, Encoded(masked.string, ids, offsets, masked.start, words), at)
