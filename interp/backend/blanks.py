"""A text with a blank for a masked model to fill, as in "The keys [MASK] rusty." or "The keys ___ rusty."."""

import re
from dataclasses import dataclass, replace

from interp.backend.tokenizer import Encoded, Tokenizer
from interp.errors import InputError
from interp.stimuli.items import Ids, Range
from interp.stimuli.joins import BLANK_MARKS

# After a blank in a decoder's prompt, this shows that the prompt goes on to ask for the word: "… rusty. Answer:".
CUE = re.compile(r"[:\n]|[.?!]\W*\s\S")
# Other ways to write a gap. These also occur as text, so they count only in a sentence that is finished.
LOOK_ALIKE = re.compile(r"(?<![\w.])(?:_{1,2}|\[(?i:blank|gap)\]|<(?i:blank|gap)>|MASK|\{\}|(?<= )(?:…|\.{3}))(?!\w)")
FINISHED = re.compile(r"(?<!\.\.)[.?!。]\s*\Z|\.{4}\Z")


@dataclass(frozen=True)
class Filling:
    """The `tokens` of an answer or a foil, and the text with as many masks in its blank, from the position `start`."""

    tokens: Ids
    masked: Encoded
    start: int

    def steps(self) -> list[tuple[Ids, int]]:
        """List each token's position, with the text in which the blank is filled up to it and masked after it."""
        ids = self.masked.ids
        return [
            (ids[: self.start] + self.tokens[: count + 1] + ids[self.start + count + 1 :], self.start + count)
            for count in range(len(self.tokens))
        ]


def blanks_in(tokenizer: Tokenizer, text: str) -> list[Range]:
    """Find the characters of each blank. Only a masked model has blanks, and another model's mask counts too."""
    if tokenizer.mask is None:
        return []
    return [
        found.span() for found in re.finditer(f"{BLANK_MARKS}|{re.escape(tokenizer.mask_token)}", text, re.IGNORECASE)
    ]


def refuse_blank_for_decoder(prompt: str) -> None:
    """A decoder would score the answer after the end of a sentence whose blank it was probably meant to fill."""
    found = list(re.finditer(rf"(?<!\w)({BLANK_MARKS})(?!\w)", prompt))
    if found and not CUE.search(prompt, found[-1].end()):
        raise InputError(
            f'the prompt has the blank "{found[-1][0]}", but this model is a decoder, which scores the answer after '
            "the prompt's end. If the answer is to fill the blank, cut the prompt just before it, or use a masked "
            'model such as BERT. If the model is to read the blank as text, end the prompt with a cue like "Answer:".'
        )


def refuse_look_alike(prompt: str, is_masked: bool) -> None:
    """The answer would be scored after the full stop of a sentence whose gap it was probably meant to fill."""
    found = list(LOOK_ALIKE.finditer(prompt))
    if not found or not FINISHED.search(prompt) or CUE.search(prompt, found[-1].end()):
        return
    if found[-1][0] in ("…", "...") and not is_masked:
        # A decoder's prompt may well be a sentence with a pause in it.
        return
    to_fill = "write it as ___" if is_masked else "cut the prompt just before it"
    to_follow = 'end the prompt with " ___"' if is_masked else 'end the prompt with a cue like "Answer:"'
    raise InputError(
        f'"{found[-1][0]}" in the prompt looks like a blank, but the answer would be scored after the prompt\'s end. '
        f"If the answer is to fill it, {to_fill}. If it is text, {to_follow}."
    )


def with_masks(tokenizer: Tokenizer, text: str) -> Encoded:
    """Tokenise a text with one mask for each of its blanks. The offsets are those of the text as it was typed."""
    masked, reached = "", 0
    # Where each blank ends, in the masked text and in the typed one.
    ends = [(0, 0)]
    for start, end in blanks_in(tokenizer, text):
        masked, reached = masked + text[reached:start] + tokenizer.mask_token, end
        ends.append((len(masked), end))
    found = tokenizer.encode(masked + text[reached:])

    def as_typed(character: int) -> int:
        return character + next(typed - end for end, typed in reversed(ends) if end <= character)

    return replace(found, string=text, offsets=tuple((as_typed(start), as_typed(end)) for start, end in found.offsets))


def fill(tokenizer: Tokenizer, masked: Encoded, option: str | Ids, changes: list[str], *, is_ids: bool) -> Filling:
    """Put an answer or a foil into the blank of a text that has one mask. `is_ids` says that the text came as ids."""
    if (count := masked.ids.count(tokenizer.mask)) != 1:
        raise InputError(
            f"the text has {count} blanks, and an answer fills one. Keep one: it takes as many masks as the answer "
            "has tokens."
        )
    if not isinstance(option, str):
        return _widened(tokenizer, masked, tokenizer.from_ids(option).ids)
    if is_ids:
        # Ids do not show whether a space comes before the blank, so the option is taken for a whole word.
        return _widened(tokenizer, masked, _known(tokenizer, option, tokenizer.encode(f" {option}").ids[1:]))
    if filling := _tokenised_whole(tokenizer, masked, option):
        _known(tokenizer, option, filling.tokens)
        return filling
    if (apart := tokenizer.continued_apart(Encoded("", (), ()), option)) is None:
        raise InputError(
            f'one token holds both "{option}" and some of the text beside the blank. Widen the blank to the whole word.'
        )
    changes.append("a token would hold both an answer and the text beside the blank, so the answer is tokenised apart.")
    return _widened(tokenizer, masked, apart.ids)


def _known(tokenizer: Tokenizer, option: str, tokens: Ids) -> Ids:
    if not tokens or tokenizer.mask in tokens or tokenizer.unknown in tokens:
        raise InputError(f'the model has no ordinary tokens for "{option}", so it cannot fill the blank with it.')
    return tokens


def _tokenised_whole(tokenizer: Tokenizer, masked: Encoded, option: str) -> Filling | None:
    """Tokenise the text with the option in its blank. None if a token would lie partly outside the blank."""
    text, mask = masked.string, masked.ids[masked.ids.index(tokenizer.mask)]
    start, end = blanks_in(tokenizer, text)[0]
    whole = tokenizer.encode(text[:start] + option + text[end:])
    # The space before the blank belongs to the option's first token.
    first, last = start - text[:start].endswith(" "), start + len(option)
    inside = [position for position, (left, right) in enumerate(whole.offsets) if right > first and left < last]
    if not inside or whole.offsets[inside[0]][0] < first or whole.offsets[inside[-1]][1] > last:
        return None
    before, after, shift = inside[0], inside[-1] + 1, end - last
    ids = (*whole.ids[:before], *[mask] * (after - before), *whole.ids[after:])
    offsets = (
        *whole.offsets[:before],
        *[(start, end)] * (after - before),
        *((left + shift, right + shift) for left, right in whole.offsets[after:]),
    )
    return Filling(whole.ids[before:after], replace(whole, string=text, ids=ids, offsets=offsets), before)


def _widened(tokenizer: Tokenizer, masked: Encoded, tokens: Ids) -> Filling:
    """Repeat the text's one mask for each of the tokens."""
    at = masked.ids.index(tokenizer.mask)
    ids, offsets, words = (
        (*entries[:at], *entries[at : at + 1] * len(tokens), *entries[at + 1 :])
        for entries in (masked.ids, masked.offsets, masked.words)
    )
    return Filling(tokens, Encoded(masked.string, ids, offsets, masked.start, words), at)
