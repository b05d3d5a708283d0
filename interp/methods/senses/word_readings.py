"""The readings of a word: each says what text the model is given, and where in it the word's vector is taken.

A decoder has not yet seen what follows a word, so most readings repeat the word or ask about it after its sentence:

    plain    The [bank] was shut.
    echo     The bank was shut. The [bank] was shut.
    kind     The bank was shut. In this sentence, "bank" refers to a kind [of]
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from interp.errors import InputError, require_choice
from interp.methods.senses.ways_of_rating import copy_starts, fill, unknown_fields
from interp.results.text import one_line
from interp.stimuli.items import Range
from interp.stimuli.words import WordPair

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
# A cue asks for the word's meaning, and is read at its last token.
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
# The blend has no vectors. It is the mean of the cosines under these readings.
BLEND, BLENDED = "blend", ("echo", "recall", *CUES)


class WordInText(NamedTuple):
    """A text and the word's characters in it. With no `span`, the text's last token is read."""

    text: str
    span: Range | None


@dataclass(frozen=True)
class Reading:
    # Takes a pair and the model's reply about it. Gives the two words, or none if they cannot be found.
    locate: Callable[[WordPair, str], list[WordInText]]
    in_words: str
    # Whether the texts are the reply, which the model reads after the prompt that it answered.
    is_of_reply: bool = False


def _sentences(pair: WordPair) -> list[tuple[str, int, int]]:
    """Give each sentence without the spaces around it, and where the word starts and ends in that."""
    sentences = []
    for sentence, (start, end) in ((pair.first, pair.first_span), (pair.second, pair.second_span)):
        spaces = len(sentence) - len(sentence.lstrip())
        sentences.append((sentence.strip(), start - spaces, end - spaces))
    return sentences


def _in_copies(text: str, offsets: Sequence[int], pair: WordPair) -> list[WordInText]:
    """Locate the words in a text that has a copy of each sentence at its offset."""
    copies = zip(offsets, _sentences(pair), strict=True)
    return [WordInText(text, (offset + start, offset + end)) for offset, (_, start, end) in copies]


def _in_sentence(lead: str, pair: WordPair, reply: str) -> list[WordInText]:
    """Locate the word in its sentence, which comes after the template `lead`."""
    words = []
    for sentence, start, end in _sentences(pair):
        before = fill(lead, s=sentence)
        words.append(WordInText(before + sentence, (len(before) + start, len(before) + end)))
    return words


def _joint(pair: WordPair, reply: str) -> list[WordInText]:
    first, second = pair.first.strip(), pair.second.strip()
    text = f"Sentence 1: {first}\nSentence 2: {second}\n" * 2
    return _in_copies(text, [len(text) // 2 + len("Sentence 1: "), len(text) - len(f"{second}\n")], pair)


def _recall(pair: WordPair, reply: str) -> list[WordInText]:
    words = []
    for sentence, start, end in _sentences(pair):
        text = f"{sentence} In this sentence, the word {sentence[start:end]}"
        words.append(WordInText(text, (len(text) - (end - start), len(text))))
    return words


def _generated(pair: WordPair, reply: str) -> list[WordInText]:
    offsets = copy_starts(reply, pair)
    return _in_copies(reply, offsets, pair) if offsets else []


def _cued(template: str, pair: WordPair, reply: str) -> list[WordInText]:
    words = []
    for sentence, start, end in _sentences(pair):
        blanked = sentence[:start] + BLANK + sentence[end:]
        words.append(WordInText(fill(template, s=sentence, word=sentence[start:end], blanked=blanked), None))
    return words


def _cue(name: str, template: str) -> Reading:
    return Reading(partial(_cued, template), f'at the last token of the cue "{one_line(name[:40])}"')


READINGS = {
    "plain": Reading(partial(_in_sentence, ""), "at the word"),
    "echo": Reading(partial(_in_sentence, "{s} "), "at the word in a second copy of its sentence"),
    "joint": Reading(_joint, "at the word in a second copy of both sentences"),
    "recall": Reading(_recall, "at the word as it is repeated after its sentence"),
    **{name: _cue(name, template) for name, template in CUES.items()},
    "generated": Reading(_generated, "at the word in the model's own copy of the sentences", is_of_reply=True),
}


def reading_named(name: str) -> Reading:
    """Give one of our readings, or make a cue of the user's template."""
    if "{s}" not in name and "{blanked}" not in name:
        require_choice("reading", name, [*READINGS, BLEND])
    if unknown := unknown_fields(name, ("s", "word", "blanked")):
        raise InputError(f"The reading has {unknown[0]}, which is none of {{s}}, {{word}} and {{blanked}}.")
    return READINGS.get(name) or _cue(name, name)


def single_readings(names: Sequence[str]) -> list[str]:
    """List the readings that need vectors, with the blend's parts in its place."""
    return list(dict.fromkeys(part for name in names for part in (BLENDED if name == BLEND else [name])))
