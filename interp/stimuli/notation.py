"""What linguists write in a stimulus without meaning it to be read.

A *region mark* divides a sentence, as in "The key / to the / cabinet". A *sign* says how acceptable it is, as in
"*The key are rusty". A *placeholder* such as ∅ stands for an empty region. All of these also occur in ordinary text,
so the functions here weigh the evidence. With `in_conditions`, the texts are the conditions of an experiment, where
less evidence is needed.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

# A slash or caret with a space beside it, unless it is in a sum or an address, or any bar but those of <|endoftext|>.
_REGION_MARK = re.compile(r"(?<![\d\s:/])(?:\s+[/^]+\s*(?![\d\s])|[/^]+\s+(?![\d\s]))|(?<![<|])\|+(?![>|])")
_SLASH_BETWEEN_WORDS = re.compile(r"[^\W\d_][,.;!?]?/[^\W\d_]")
# Such as *, ??, ?*, # and (*), which may follow an example's number, as in "(1b)" or "b.".
_AT_THE_START = re.compile(r"(?:\(?\w{1,4}[.)]\s+){0,2}(\([*?#%]{1,2}\)|[*?#%∗]{1,3})( ?)[(\[\"'“‘]?[^\W\d_]")
# Within a sentence, # starts a hashtag.
_BEFORE_A_WORD = re.compile(r"(?<![^\s(])(\([*?]{1,2}\)|[*?∗]{1,3})\(?[^\W\d_]")
# A star after a word calls a footnote, or ends an emphasis.
_STAR_AFTER_A_WORD = re.compile(r"\w[.,;:!?]?\*(?!\w)")
_CODE = re.compile(r"[={}\\`]|\w\((?!\*?e?s\))|;\s*\Z|#include")
# A capital, and then only words and the marks between them. In "a / b" and "and / or", the slash is part of the text.
_DIVIDED_SENTENCE = re.compile(r"[^\W\d_][\w\s,'’/|^-]*[.!?]?[\s/|^]*")
_MEANT_SLASH = re.compile(r"\b[^\W\d] [/|^] [^\W\d]\b|\band / or\b")
# Programs for self-paced reading show words that underscores join as one region.
_JOINED_WORDS = re.compile(r"^[A-Z][a-z]*_[a-z]|(?:\b|_)the_[a-z]")
_EMPHASIS = re.compile(r"\*[^\s*][^*]*(?<![\s(*])\*(?!\w)")
_PLACEHOLDER = re.compile(r"[∅Øø]|_+|-+|NA|N/A|n/a|NULL|<?[Nn]one>|\((?:none|empty)\)")
# The most words in an experiment's sentence and in one of its regions. Longer texts may hold any mark by chance.
LONGEST_SENTENCE, LONGEST_REGION = 60, 10
# Two texts that have this share of the shorter one's words in common are versions of one sentence.
SHARED_WORDS = 0.6

_SENTENCE_END = re.compile(r"[.!?…。！？][\"'”’»)」]*$")
_CLOSES = re.compile(r"[.,;:!?…)\]”。、，！？]+[\"'’]*(?:\s|$)|(?:’|['’](?:s|ll|re|ve|d|m)|n['’]t)$")
_OPENS = re.compile(r"(?:[(\[“¿¡]|(?<!\S)(?:[cdjlmnst]|qu)['’])$", re.IGNORECASE)


@dataclass(frozen=True)
class MarkInText:
    """A mark, and the index of the first text that has it."""

    index: int
    text: str


def natural_joins(pieces: Sequence[str]) -> list[str]:
    """Give what goes before each piece: a space, but none before a full stop or after an opening bracket."""
    joins, previous, quotes = [], "", 0
    for piece in pieces:
        # A straight quote opens after an even number of them, and closes after an odd number.
        closes = _CLOSES.match(piece) or (piece == '"' and quotes % 2)
        opened = _OPENS.search(previous) or (previous.split()[-1:] == ['"'] and quotes % 2)
        joins.append("" if piece and previous and (closes or opened) else " ")
        previous = piece or previous
        quotes += piece.count('"')
    return joins


def region_mark(texts: Sequence[str], in_conditions: bool) -> MarkInText | None:
    """Find the mark that divides texts into regions, as in "The key / to the / cabinet".

    A line here and there may have slashes of its own. They are marks if most texts have them, or two versions of
    a sentence do, or a text of a design has several.
    """
    marks = [_region_marks(text) for text in texts]
    marked = [index for index in range(len(texts)) if marks[index]]
    for index in marked:
        if (
            len(marked) > len(texts) / 2
            or any(divider_of_sentence(texts[other]) for other in _versions_beside(texts, index))
            or (in_conditions and len(marks[index]) > 1)
        ):
            return MarkInText(index, marks[index][0])
    return None


def divider_of_sentence(text: str) -> str | None:
    """Find a region mark in a plain sentence or its start. Code, sums and lists of examples have none."""
    text = text.strip()
    marks = _region_marks(text)
    if not marks or not text[0].isupper() or not _DIVIDED_SENTENCE.fullmatch(text):
        return None
    regions = [region.split() for region in text.split(f" {marks[0]}")]
    # In "France | Paris | Italy |", no region has several words. In "Go to /home", the slash starts a word.
    is_divided = f" {marks[0]} " in f"{text} " and any(len(words) > 1 for words in regions)
    return marks[0] if is_divided else None


def _region_marks(text: str) -> list[str]:
    if not re.search("[/|^]", text) or _CODE.search(text):
        return []
    marks = [mark.strip() for mark in _REGION_MARK.findall(_MEANT_SLASH.sub("", text))]
    # One "and/or" is a word. Slashes with no spaces are marks if there are several, as in "The key/to the/door".
    slashed = [word for word in text.split() if _SLASH_BETWEEN_WORDS.search(word) and "//" not in word]
    if len(slashed) > 1 or (len(slashed) == 1 and _is_cut_twice(slashed[0], text)):
        marks += ["/"] * len(_SLASH_BETWEEN_WORDS.findall(text))
    is_dense = len(text.split()) <= LONGEST_REGION * (len(marks) + 1)
    return marks if is_dense and "\n" not in text.strip() else []


def _is_cut_twice(word: str, text: str) -> bool:
    """A region of one word has a slash on each side, as in "The keys/are/rusty". An address has a dot within it."""
    return word.count("/") > 1 and not re.search(r"\.\w|^[/~]", word) and word != text.strip()


def judgement(texts: Sequence[str], in_conditions: bool) -> MarkInText | None:
    """Find a sign of how acceptable a sentence is, such as the star of "*The key are rusty".

    In conditions, any sign counts. Other texts may have headings, bullets and hashtags, so there it takes a starred
    sentence, or a version without the sign beside it.
    """
    signs = [sign_in(text, spaced=in_conditions) for text in texts]
    has_footnotes = any(signs) and any(map(_STAR_AFTER_A_WORD.search, texts))
    for index, sign in enumerate(signs):
        if sign and (
            in_conditions
            or (is_star(sign) and texts[index].rstrip().endswith((".", "!", "?")) and not has_footnotes)
            or any(not signs[other] for other in _versions_beside(texts, index))
        ):
            return MarkInText(index, sign)
    return None


def sign_in(text: str, spaced: bool = False) -> str | None:
    """Find what may be a sign of acceptability. With `spaced`, a space may follow it, as it does a bullet."""
    text = text.strip()
    if not re.search("[*?#%∗]", text) or "\n" in text or len(text.split()) > LONGEST_SENTENCE:
        return None
    if _EMPHASIS.search(text) or _CODE.search(text):
        return None
    leading = _AT_THE_START.match(text)
    match = leading if leading and (spaced or not leading[2]) else _BEFORE_A_WORD.search(text)
    return match[1] if match else None


def is_star(sign: str) -> bool:
    """Whether a sign is made of stars and question marks. The others, # and %, have many other uses."""
    return not set(sign) & set("#%")


def has_joined_words(text: str) -> bool:
    """Whether underscores stand for the spaces within regions, as in "The_key to_the_cabinet"."""
    return bool(_JOINED_WORDS.search(text)) and not _CODE.search(text)


def is_sentence(text: str) -> bool:
    """Whether a text has several words, and starts or ends as a sentence does."""
    words = text.split()
    if _SENTENCE_END.search(text):
        return len(words) > 1 or text[-1] in "。！？」"
    return len(words) > 2 and text[0].isupper()


def are_alike(first: str, second: str) -> bool:
    """Whether two texts may be versions of one sentence."""
    first_words, second_words = (set(re.findall(r"\w+", text.casefold())) for text in (first, second))
    return len(first_words & second_words) >= SHARED_WORDS * max(min(len(first_words), len(second_words)), 1)


def _versions_beside(texts: Sequence[str], index: int) -> list[int]:
    beside = [other for other in (index - 1, index + 1) if 0 <= other < len(texts)]
    return [other for other in beside if are_alike(texts[index], texts[other])]


def is_placeholder(piece: str) -> bool:
    """Whether a piece may stand for an empty one, as ∅ or the NA that R writes."""
    return bool(_PLACEHOLDER.fullmatch(piece))
