"""What linguists write in a stimulus without meaning it to be read: region marks, judgements and placeholders."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

# A slash or caret with a space beside it, unless it is in a sum or an address, or any bar but those of <|endoftext|>.
_REGION_MARK = re.compile(r"(?<![\d\s:/])(?:\s+[/^]+\s*(?![\d\s])|[/^]+\s+(?![\d\s]))|(?<![<|])\|+(?![>|])")
_SLASH_BETWEEN_WORDS = re.compile(r"[^\W\d_][,.;!?]?/[^\W\d_]")
# Such as *, ??, ?*, # and (*), before a word.
_JUDGEMENT = r"(\([*?#%]{1,2}\)|[*?#%∗]{1,3})"
_AT_THE_START = re.compile(rf"{_JUDGEMENT} ?[(\[\"'“‘]?[^\W\d_]")
_BEFORE_A_WORD = re.compile(rf"(?<![^\s(]){_JUDGEMENT}\(?[^\W\d_]")
_EMPHASIS = re.compile(r"\*[^\s*][^*]*(?<![\s(*])\*(?!\w)")
_PLACEHOLDER = re.compile(r"[∅Øø]|_+|-+|NA|N/A|n/a|NULL|<?[Nn]one>|\((?:none|empty)\)")
# Running text may hold any mark here and there. A design's sentences and regions are no longer than this, in words.
LONGEST_SENTENCE, LONGEST_REGION = 60, 10
# Of texts without conditions, this share must have a mark before it counts as notation.
LEAST_SHARE = 0.1

_CLOSES = re.compile(r"[.,;:!?…)\]”。、，！？]+[\"'’]*(?:\s|$)|(?:’|['’](?:s|ll|re|ve|d|m)|n['’]t)$")
_OPENS = re.compile(r"[(\[“¿¡]$")


@dataclass(frozen=True)
class Mark:
    """A mark, and the index of the first text that has it."""

    index: int
    text: str


def natural_joins(pieces: Sequence[str]) -> list[str]:
    """Give what goes before each piece: a space, but none before a full stop or after an opening bracket."""
    joins, previous, quotes = [], "", 0
    for piece in pieces:
        # A straight quote opens after an even number of them, and closes after an odd number.
        closes = _CLOSES.match(piece) or (piece == '"' and quotes % 2)
        opened = _OPENS.search(previous) or (previous == '"' and quotes % 2)
        joins.append("" if piece and previous and (closes or opened) else " ")
        previous, quotes = piece or previous, quotes + piece.count('"')
    return joins


def region_mark(texts: Sequence[str]) -> Mark | None:
    """Find the mark that divides texts into regions, as in "The key / to the / cabinet"."""
    marks = [_region_marks(text) for text in texts]
    with_any = [index for index, found in enumerate(marks) if found]
    with_several = [index for index in with_any if len(marks[index]) > 1]
    if not with_any or (len(with_any) <= len(texts) / 2 and len(with_several) < LEAST_SHARE * len(texts)):
        return None
    return Mark(with_any[0], marks[with_any[0]][0])


def _region_marks(text: str) -> list[str]:
    marks = [found.strip() for found in _REGION_MARK.findall(text)]
    # One "and/or" is a word. Slashes with no spaces are marks if there are several, as in "The key/to the/door".
    slashed = [word for word in text.split() if _SLASH_BETWEEN_WORDS.search(word) and "//" not in word]
    if len(slashed) > 1 or (len(slashed) == 1 and _is_cut_twice(slashed[0], text)):
        marks += ["/"] * len(_SLASH_BETWEEN_WORDS.findall(text))
    is_dense = len(text.split()) <= LONGEST_REGION * (len(marks) + 1)
    return marks if is_dense and "\n" not in text.strip() else []


def _is_cut_twice(word: str, text: str) -> bool:
    """A region of one word has a slash on each side, as in "The keys/are/rusty". An address has a dot within it."""
    return word.count("/") > 1 and not re.search(r"\.\w|^[/~]", word) and word != text.strip()


def judgement(texts: Sequence[str], in_conditions: bool) -> Mark | None:
    """Find a sign of how acceptable a sentence is, such as the star of "*The key are rusty".

    Args:
        texts: whole texts.
        in_conditions: whether they are versions of one another, so that one sign anywhere in one text is enough.
    """
    marks = []
    for index, text in enumerate(texts):
        text = text.strip()
        if "\n" in text or len(text.split()) > LONGEST_SENTENCE or _EMPHASIS.search(text):
            continue
        found = _AT_THE_START.match(text) or _BEFORE_A_WORD.search(text)
        # Within a sentence, # starts a hashtag.
        if found and (found.start() == 0 or found[1] != "#"):
            marks.append(Mark(index, found[1]))
    return marks[0] if marks and (in_conditions or len(marks) >= LEAST_SHARE * len(texts)) else None


def is_placeholder(piece: str) -> bool:
    """Whether a piece may stand for an empty one, as ∅ or the NA that R writes."""
    return bool(_PLACEHOLDER.fullmatch(piece))
