"""How a word gets its vector: the text that the model reads, and where in it the word is read."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from interp.backend.rendering import render_request
from interp.backend.tokenizer import Encoded
from interp.engine.readouts import TokenSpan
from interp.engine.runner import Runner
from interp.errors import InputError, require_choice
from interp.methods.senses.rating_prompt import copy_starts, fill, unknown_fields
from interp.stimuli.items import Range
from interp.stimuli.words import BLEND, WordPair

# The word is read where it last stands in the text, or, after a cue for its meaning, at the last token.
IN_PLACE = {"plain": "{s}", "echo": "{s} {s}", "recall": "{s} In this sentence, the word {word}"}
# Model-written examples: (sentence, word, what kind of thing it is there, a word that could stand for it).
EXAMPLES = (
    ("The church voted to change its rules.", "church", "organisation", "institution"),
    ("The letter was torn and stained.", "letter", "object", "sheet"),
    ("The salmon swam up the river.", "salmon", "animal", "fish"),
    ("The lecture went on for hours.", "lecture", "event", "talk"),
    ("The church has a tall stone tower.", "church", "place", "chapel"),
    ("The letter was rude and confusing.", "letter", "information", "message"),
    ("She seasoned the salmon with dill.", "salmon", "food", "fillet"),
)
BLANK = "X"
CUES = {
    "anaphor": "{s} That {word}",
    "define": 'In the sentence "{s}", the word "{word}" means in one word: "',
    "kind": '{s} In this sentence, "{word}" refers to a kind of',
    "category": "".join(f'{s} Here "{word}" is a kind of: {kind}\n' for s, word, kind, _ in EXAMPLES)
    + '{s} Here "{word}" is a kind of:',
    "substitute": "".join(f'{s} Here "{word}" means: {other}\n' for s, word, _, other in EXAMPLES)
    + '{s} Here "{word}" means:',
    "blank": "".join(f'{s.replace(word, BLANK)} Here "{BLANK}" is a kind of: {kind}\n' for s, word, kind, _ in EXAMPLES)
    + f'{{blanked}} Here "{BLANK}" is a kind of:',
}
READINGS = ("plain", "echo", "joint", "recall", *CUES, "generated", BLEND)


@dataclass(frozen=True, eq=False)
class Reading:
    """One pair under one reading. `places` is None where the model's reply has no faithful copy."""

    pair: WordPair
    name: str
    places: tuple[TokenSpan, TokenSpan] | None


def require_reading(name: str) -> None:
    if "{s}" not in name and "{blanked}" not in name:
        require_choice("reading", name, READINGS)
    if unknown := unknown_fields(name, ("s", "word", "blanked")):
        raise InputError(f"The reading has {unknown[0]}, which is none of {{s}}, {{word}} and {{blanked}}.")


def read(runner: Runner, pair: WordPair, name: str, exchange: tuple[str, str] | None = None) -> Reading:
    """`exchange` is the rating prompt and the model's reply, for the reading "generated"."""
    sides = [_stripped(pair.first, pair.first_span), _stripped(pair.second, pair.second_span)]
    (first, _), (second, _) = sides
    texts: list[tuple[Encoded, Range | None]] = []
    if name == "joint":
        once = f"Sentence 1: {first}\nSentence 2: {second}\n"
        starts = [len(once) + len("Sentence 1: "), 2 * len(once) - len(second) - 1]
        texts = _in_copies(runner.tokenizer.encode(once * 2), starts, sides)
    elif name == "generated":
        prompt, reply = exchange or ("", "")
        if (copies := copy_starts(reply, pair)) is None:
            return Reading(pair, name, None)
        whole = render_request(runner.tokenizer, prompt, reply)
        texts = _in_copies(whole, [len(whole.string) - len(reply) + start for start in copies], sides)
    else:
        for sentence, (start, end) in sides:
            word = sentence[start:end]
            string = fill(
                IN_PLACE.get(name) or CUES.get(name, name),
                s=sentence,
                word=word,
                blanked=sentence[:start] + BLANK + sentence[end:],
            )
            shift = len(string) - (end if name == "recall" else len(sentence))
            texts.append((runner.tokenizer.encode(string), (shift + start, shift + end) if name in IN_PLACE else None))
    places = []
    for text, characters in texts:
        runner.require_fits(len(text.ids), pair.where)
        positions = (len(text.ids) - 1,) if characters is None else text.covering(characters)
        if not positions:
            raise InputError(f'{pair.where}: no token covers the word "{pair.word}".')
        places.append((text.ids, positions))
    return Reading(pair, name, (places[0], places[1]))


def narrowed(reading: Reading, multi_token: str) -> Reading:
    """With only the "first" or the "last" of a word's tokens, if it is one of those that is asked for."""
    if reading.places is None or multi_token not in ("first", "last"):
        return reading
    first, second = ((ids, at[:1] if multi_token == "first" else at[-1:]) for ids, at in reading.places)
    return replace(reading, places=(first, second))


def is_one_token(runner: Runner, pair: WordPair) -> bool:
    """Say whether the word is one token as it stands in both sentences, after a space."""
    sides = ((pair.first, pair.first_span), (pair.second, pair.second_span))
    return all(
        len(runner.tokenizer.encode(". " + text).covering((start + 2, end + 2))) == 1 for text, (start, end) in sides
    )


def _stripped(sentence: str, span: Range) -> tuple[str, Range]:
    lead = len(sentence) - len(sentence.lstrip())
    return sentence.strip(), (span[0] - lead, span[1] - lead)


def _in_copies(
    text: Encoded, starts: Sequence[int], sides: list[tuple[str, Range]]
) -> list[tuple[Encoded, Range | None]]:
    return [(text, (at + start, at + end)) for at, (_, (start, end)) in zip(starts, sides, strict=True)]
