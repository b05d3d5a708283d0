"""A text with a blank for a masked model to fill, as in "The keys [MASK] rusty." or "The keys ___ rusty."."""

import re
from dataclasses import dataclass, replace

from interp.backend.tokenizer import Encoded, Tokenizer
from interp.errors import InputError
from interp.stimuli.items import Ids, Range
from interp.stimuli.notation import BLANK_MARKS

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


def blanks_in(tokenizer: Tokenizer, text: str) -> list[Range]:
    """Find the characters of each blank. Only a masked model has blanks, and another model's mask counts too."""
    if tokenizer.mask is None:
        return []
    pattern = f"{BLANK_MARKS}|{re.escape(tokenizer.mask_token)}"
    return [match.span() for match in re.finditer(pattern, text, re.IGNORECASE)]


def refuse_blank_for_decoder(prompt: str) -> None:
    """Refuse a blank that the answer was probably meant to fill. A decoder would score it after the prompt's end."""
    gaps = list(re.finditer(rf"(?<!\w)({BLANK_MARKS})(?!\w)", prompt))
    if gaps and not _CUE.search(prompt, gaps[-1].end()):
        raise InputError(
            f'the prompt has the blank "{gaps[-1][0]}", but this model is a decoder, which scores the answer after '
            "the prompt's end. If the answer is to fill the blank, cut the prompt just before it, or use a masked "
            'model such as BERT. If the model is to read the blank as text, end the prompt with a cue like "Answer:".'
        )


def refuse_look_alike(prompt: str, is_masked: bool) -> None:
    """Refuse a gap such as "_" or "[blank]" in a finished sentence. The answer would be scored after its full stop."""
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


def with_masks(tokenizer: Tokenizer, text: str) -> Encoded:
    """Tokenise a text with one mask for each of its blanks. The offsets are those of the text as it was typed."""
    masked, reached = "", 0
    # Where each blank ends, in the masked text and in the typed one.
    ends = [(0, 0)]
    for start, end in blanks_in(tokenizer, text):
        masked += text[reached:start] + tokenizer.mask_token
        reached = end
        ends.append((len(masked), end))
    encoded = tokenizer.encode(masked + text[reached:])

    def as_typed(character: int) -> int:
        return character + next(typed - end for end, typed in reversed(ends) if end <= character)

    offsets = tuple((as_typed(start), as_typed(end)) for start, end in encoded.offsets)
    return replace(encoded, string=text, offsets=offsets)


def fill(tokenizer: Tokenizer, masked: Encoded, answer: str | Ids, changes: list[str], *, is_ids: bool) -> Filling:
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
        tokens = tokenizer.encode(f" {answer}").ids[1:]
        _require_ordinary(tokenizer, answer, tokens)
        return _repeat_mask(tokenizer, masked, tokens)
    if filling := _fill_in_context(tokenizer, masked, answer):
        _require_ordinary(tokenizer, answer, filling.tokens)
        return filling
    if (apart := tokenizer.continued_apart(Encoded("", (), ()), answer)) is None:
        raise InputError(
            f'one token holds both "{answer}" and some of the text beside the blank. Widen the blank to the whole word.'
        )
    changes.append("a token would hold both an answer and the text beside the blank, so the answer is tokenised apart.")
    return _repeat_mask(tokenizer, masked, apart.ids)


def _require_ordinary(tokenizer: Tokenizer, answer: str, tokens: Ids) -> None:
    if not tokens or tokenizer.mask in tokens or tokenizer.unknown in tokens:
        raise InputError(f'the model has no ordinary tokens for "{answer}", so it cannot fill the blank with it.')


def _fill_in_context(tokenizer: Tokenizer, masked: Encoded, answer: str) -> Filling | None:
    """Tokenise the text with the answer in its blank. None if a token would lie partly outside the blank."""
    text = masked.string
    mask = masked.ids[masked.ids.index(tokenizer.mask)]
    start, end = blanks_in(tokenizer, text)[0]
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
    offsets = (
        *whole.offsets[:before],
        *[(start, end)] * (after - before),
        *((left + shift, right + shift) for left, right in whole.offsets[after:]),
    )
    return Filling(whole.ids[before:after], replace(whole, string=text, ids=ids, offsets=offsets), before)


def _repeat_mask(tokenizer: Tokenizer, masked: Encoded, tokens: Ids) -> Filling:
    """Repeat the text's one mask for each of the tokens."""
    at = masked.ids.index(tokenizer.mask)
    ids, offsets, words = (
        (*entries[:at], *entries[at : at + 1] * len(tokens), *entries[at + 1 :])
        for entries in (masked.ids, masked.offsets, masked.words)
    )
    return Filling(tokens, Encoded(masked.string, ids, offsets, masked.start, words), at)
