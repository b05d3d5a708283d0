"""The ways of asking a model how alike two senses are, and what counts as an answer."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from interp.stimuli.pairs import STRAIGHT_QUOTES
from interp.stimuli.words import WordPair

REASON_THEN_NUMBER = """\
Judge how alike the senses of one word are in two sentences. Copy both sentences, give a short reason, then \
give a number from 1 (wholly different senses) to 100 (the same sense), and stop. Use exactly these four lines:
Sentence1: <the first sentence>
Sentence2: <the second sentence>
Motivation: <one short sentence>
Rating score: <a number from 1 to 100>

The word is "{word}".
Sentence1: {first}
Sentence2: {second}"""

NUMBER_ONLY = """\
Judge how alike the senses of one word are in two sentences, from 1 (wholly different senses) to 7 (the same sense).

The word is "{word}".
Sentence1: {first}
Sentence2: {second}"""

REPLY_OPENING = "Sentence1:"
NUMBER_OPENING = "Rating score:"
FIELD = re.compile(r"\{(\w+)\}")
RATING_LINE = re.compile(r"rating score\W*?:[ \t*\n]*(.*)", re.IGNORECASE)
# A number by itself, out of 100 if of anything; not the start of a range or of a longer number.
NUMBER = re.compile(
    r"(\d+(?:\.\d+)?)(?:\s*(?:/|out of)\s*100\b)?(?![.,]?\d|\w|\s*(?:[-–—/]|(?:to|or|out of|of)\b)\s*\d)"
)


@dataclass(frozen=True)
class WayOfRating:
    prompt: str
    # The reply is begun for the model with these words.
    opening: str
    highest: int
    # With no beams, the model writes nothing, and its probabilities for the numbers are read.
    beams: int | None
    # How the reply was written, for `describe()`.
    in_words: str

    def request(self, pair: WordPair) -> str:
        return fill(self.prompt, word=pair.word, first=pair.first.strip(), second=pair.second.strip())


WAYS_OF_RATING = {
    "beams": WayOfRating(REASON_THEN_NUMBER, REPLY_OPENING, 100, 2, "sampled with two beams"),
    "sampling": WayOfRating(REASON_THEN_NUMBER, REPLY_OPENING, 100, 1, "sampled"),
    "expectation": WayOfRating(NUMBER_ONLY, NUMBER_OPENING, 7, None, ""),
}


def fill(template: str, **fields: str) -> str:
    """Put the fields into the template. Other braces, in the template and in the values, stay as they are."""
    return FIELD.sub(lambda match: fields.get(match[1], match[0]), template)


def unknown_fields(template: str, known: Collection[str]) -> list[str]:
    return [match[0] for match in FIELD.finditer(template) if match[1] not in known]


def copy_starts(reply: str, pair: WordPair) -> tuple[int, int] | None:
    """Find where the reply's copy of each sentence starts, if both stand whole after their labels."""
    first, second = [
        re.search(
            rf"(?i:sentence ?{number})\**:[ *\"]*?({re.escape(sentence.strip().translate(STRAIGHT_QUOTES))})[ *\"]*$",
            reply.translate(STRAIGHT_QUOTES),
            re.MULTILINE,
        )
        for number, sentence in ((1, pair.first), (2, pair.second))
    ]
    return (first.start(1), second.start(1)) if first and second else None


def parse(reply: str, pair: WordPair, cut_off: bool) -> tuple[float | None, str]:
    """Give the rating and "ok", or None and what is lacking. A reply that was `cut_off` may have lost digits."""
    if copy_starts(reply, pair) is None:
        return None, "no copy"
    line = RATING_LINE.search(reply)
    number = NUMBER.match(line[1]) if line else None
    if not line or not number or not 1 <= float(number[1]) <= 100 or (cut_off and line.end() == len(reply)):
        return None, "no number"
    return float(number[1]), "ok"
