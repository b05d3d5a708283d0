"""One side of a pair as the model reads it: tokens, spans and answers."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from interp.backend.tokenizer import Encoded, Range, Tokenizer
from interp.errors import InputError
from interp.stimuli.pairs import Pair, locate

Ids = tuple[int, ...]


@dataclass(frozen=True)
class Text:
    """`ids` stop before any answer. `split` names the answers that had to be tokenised apart."""

    encoded: Encoded
    spans: Mapping[str, tuple[int, ...]]
    answers: tuple[Ids, ...] = ()
    foils: tuple[Ids, ...] = ()
    split: tuple[str, ...] = ()

    @property
    def ids(self) -> Ids:
        return self.encoded.ids


def render(tokenizer: Tokenizer, pair: Pair, side: str, *, open_ended: bool = False) -> Text:
    """An `open_ended` text is one to go on from: it stops where the answer or the next turn's text starts."""
    if open_ended:
        pair = replace(pair, followup="", answers=(), foils=())
    typed: str = getattr(pair, side)
    ranges: dict[str, list[Range]] = {}
    if pair.kind == "dialogue":
        turns = [*pair.context, capitalise(typed), *filter(None, [pair.followup])]
        encoded, found = _dialogue(tokenizer, turns, replied=bool(pair.followup), prompt=open_ended)
        count = len(pair.context)
        if [encoded.string[start:end] for start, end in found[count:]] != turns[count:]:
            raise InputError("the chat template rewrites the utterance or the follow-up. Use chat=False.")
        ranges = {"context": found[:count], "utterance": [found[count]], "followup": found[count + 1 :]}
        shift = found[count][0] - (len(typed) - len(typed.lstrip()))
    else:
        encoded = tokenizer.encode(typed.rstrip() if (pair.answers or open_ended) and pair.join == " " else typed)
        shift = 0
    for name, parts in pair.spans.items():
        part = parts[side == "corrupt"]
        place = locate(typed, part) if part else (0, 0)
        if place is None:
            raise InputError(f'the span "{name}" is "{part}", which is not in the {side} text.')
        ranges[name] = [(place[0] + shift, place[1] + shift)]
    spans = {"full": tuple(range(1, len(encoded.ids)))}
    spans |= {name: encoded.covering(*places) for name, places in ranges.items()}

    split: list[str] = []

    def continuations(options: Sequence[str]) -> tuple[Ids, ...]:
        return tuple(dict.fromkeys(_continuation(tokenizer, encoded, pair.join + o, split) for o in options))

    return Text(encoded, spans, continuations(pair.answers), continuations(pair.foils), tuple(split))


def render_request(tokenizer: Tokenizer, request: str, opening: str = "") -> Encoded:
    """An instruction to the model, followed by the `opening` of its reply."""
    if not tokenizer.chat:
        return tokenizer.encode(f"{request}\n\n{opening}")
    string, _ = tokenizer.render_chat([request], user_last=True, prompt=True)
    return tokenizer.encode(string + opening, templated=True)


def capitalise(utterance: str) -> str:
    # Only one-to-one changes, so that character ranges hold: "ß" would become "SS".
    return re.sub(r"\w", lambda m: m[0].upper() if len(m[0].upper()) == 1 else m[0], utterance.strip(), count=1)


def _dialogue(tokenizer: Tokenizer, turns: list[str], replied: bool, prompt: bool) -> tuple[Encoded, list[Range]]:
    if tokenizer.chat:
        string, ranges = tokenizer.render_chat(turns, user_last=not replied, prompt=prompt)
        return tokenizer.encode(string, templated=True), ranges
    string, ranges = "", []
    for index, turn in enumerate(turns):
        string += "\n" * bool(index) + f"Speaker {index % 2 + 1}: {turn}"
        ranges.append((len(string) - len(turn), len(string)))
    if prompt:
        # Ending at the colon leaves the space to the reply's first token, as in a whole dialogue.
        string += f"\nSpeaker {len(turns) % 2 + 1}:"
    return tokenizer.encode(string), ranges


def _continuation(tokenizer: Tokenizer, prompt: Encoded, answer: str, split: list[str]) -> Ids:
    ids = tokenizer.encode(prompt.string + answer).ids
    if ids[: len(prompt.ids)] == prompt.ids and len(ids) > len(prompt.ids):
        return ids[len(prompt.ids) :]
    apart = tokenizer.inside_word(answer)
    if apart is None:
        raise InputError(f'one token holds both the end of the prompt and the start of "{answer}". Move the cut.')
    split.append(answer)
    return apart
