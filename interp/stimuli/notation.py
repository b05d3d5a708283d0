"""Guess how a stimulus was meant from how it is typed: where spaces go, and which marks are only for people.

A *region mark* divides a sentence, as in "The key / to the / cabinet". A *sign* says how acceptable it is, as in
"*The key are rusty". A *placeholder* such as ∅ stands for an empty region. All of these also occur in ordinary text,
so the functions here weigh the evidence. With `in_conditions`, the texts are the conditions of an experiment, where
less evidence is needed. A *join* is what goes between a prompt and its answer, or between two pieces. "The capital is"
and "Paris" clearly take a space, but "17" and "42" could be "1742" or "17 42".
"""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from interp.errors import InputError
from interp.stimuli.items import Record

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
# What may stand for an empty region, as ∅ or the NA that R writes.
PLACEHOLDER = re.compile(r"[∅Øø]|_+|-+|NA|N/A|n/a|NULL|<?[Nn]one>|\((?:none|empty)\)")
# The most words in an experiment's sentence and in one of its regions. Longer texts may hold any mark by chance.
LONGEST_SENTENCE, LONGEST_REGION = 60, 10
# Two texts that have this share of the shorter one's words in common are versions of one sentence.
SHARED_WORDS = 0.6

_SENTENCE_END = re.compile(r"[.!?…。！？][\"'”’»)」]*$")
_CLOSES = re.compile(r"[.,;:!?…)\]”。、，！？]+[\"'’]*(?:\s|$)|(?:’|['’](?:s|ll|re|ve|d|m)|n['’]t)$")
_OPENS = re.compile(r"(?:[(\[“¿¡]|(?<!\S)(?:[cdjlmnst]|qu)['’])$", re.IGNORECASE)
# The ways to write a blank. An answer that fills one is not joined to the prompt's end.
BLANK_MARKS = r"_{3,}|\[MASK\]|<mask>"
_BLANK = re.compile(BLANK_MARKS, re.IGNORECASE)
# Scripts that put no spaces between words: Thai, Lao and Tibetan; Myanmar; Khmer; Tai scripts and Balinese; Chinese
# and Japanese with their punctuation, up to Yi; Javanese; more Chinese; full-width forms; and rare Chinese.
UNSPACED = re.compile(
    "[\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff\u1950-\u1b7f\u2e80-\u312f\u3190-\ua4cf\ua980-\ua9ff\uf900-\ufaff"
    "\uff00-\uff9f\U00020000-\U0003ffff]"
)
_CLINGS_TO_WHAT_FOLLOWS = re.compile(r"(?:[(\[“‘„¿¡]|(?<![^\s(])[$£]|[^\W\d]-)\Z")
_CLINGS_TO_WHAT_PRECEDES = re.compile(r"[.,;:!?)\]”]+|['’](?:s|t|d|m|re|ve|ll)|n['’]t")
_THREE_NUMBERS = re.compile(r"\d (\d+) (\d+)\Z")
# A straight quote that starts a word opens, and one that ends a word closes.
_OPENING_APOSTROPHE = re.compile(r"(?<![^\s(\[=:,])['‘]")
# Such as "l'" and "s'", but not "the dogs'" or "goin'".
_ELISION = re.compile(r"(?:[^\W\d_](?<!s)(?<!in)|\bs)['’]\Z", re.IGNORECASE)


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
        in_two_versions = any(divider_of_sentence(texts[other]) for other in _versions_beside(texts, index))
        if len(marked) > len(texts) / 2 or in_two_versions or (in_conditions and len(marks[index]) > 1):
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
    # A region of one word has a slash on each side, as in "The keys/are/rusty". An address has a dot within it.
    cut_twice = [word for word in slashed if word.count("/") > 1 and not re.search(r"\.\w|^[/~]", word)]
    if len(slashed) > 1 or (cut_twice and cut_twice[0] != text.strip()):
        marks += ["/"] * len(_SLASH_BETWEEN_WORDS.findall(text))
    is_dense = len(text.split()) <= LONGEST_REGION * (len(marks) + 1)
    return marks if is_dense and "\n" not in text.strip() else []


def judgement(texts: Sequence[str], in_conditions: bool) -> MarkInText | None:
    """Find a sign of how acceptable a sentence is, such as the star of "*The key are rusty".

    In conditions, any sign counts. Other texts may have headings, bullets and hashtags, so there it takes a starred
    sentence, or a version without the sign beside it.
    """
    signs = [sign_in(text, spaced=in_conditions) for text in texts]
    has_footnotes = any(signs) and any(map(_STAR_AFTER_A_WORD.search, texts))
    for index, sign in enumerate(signs):
        if not sign:
            continue
        is_starred = is_star(sign) and texts[index].rstrip().endswith((".", "!", "?")) and not has_footnotes
        if in_conditions or is_starred or any(not signs[other] for other in _versions_beside(texts, index)):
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


def doubtful_space(prompts: Sequence[str], answers: Sequence[str]) -> tuple[str, str] | None:
    """Find a prompt and an answer that would usually be written with no space between them."""
    for prompt in dict.fromkeys(prompts):
        for answer in answers:
            if _may_be_unspaced(prompt, answer) and not _BLANK.search(prompt):
                return prompt, answer
    return None


def require_clear_space(where: str, prompts: Sequence[str], answers: Sequence[str]) -> None:
    """Refuse to put a space where none may be meant, as between "17" and "42"."""
    if doubtful := doubtful_space(prompts, answers):
        prompt, answer = doubtful
        end = prompt if len(prompt) <= 24 else f"…{prompt[-24:]}"
        raise InputError(
            f'{where}: the prompt and what follows it could be "{end}{answer[:24]}" or "{end} {answer[:24]}". '
            'Pass join="" for the first or join=" " for the second, or give each row its own in a column "join".'
        )


def with_every_join(records: Sequence[Record]) -> list[dict[str, Any]]:
    """If one row has a join, give each its own. In a table, an empty cell would mean that there is no space."""
    if any("join" in record for record in records):
        return [{**record, "join": record.get("join", " ")} for record in records]
    return [dict(record) for record in records]


def _may_be_unspaced(prompt: str, answer: str) -> bool:
    # Whoever types a space on either side means it.
    if not prompt[-1:].strip() or not answer[:1].strip():
        return False
    if answer[0].isdecimal():
        if prompt[-1].isdecimal():
            # "1 2 3" shows that spaces divide its numbers, but the last of "1741 1742 17" may be unfinished.
            series = _THREE_NUMBERS.search(prompt)
            return not series or len(series[2]) < len(series[1])
        # A number follows a currency sign directly, as in "$5", unless one came before the sign, as in "5 €".
        if unicodedata.category(prompt[-1]) == "Sc" and not prompt[:-1].rstrip()[-1:].isdecimal():
            return True
        # "It is 10:" may go on with "30", but "1, 2, 3," has shown that a space follows its commas.
        if re.fullmatch(r"\d[.,:/–-]", prompt[-2:]):
            return not re.search(rf"\d{re.escape(prompt[-1])} ", prompt)
    if UNSPACED.match(prompt[-1]) and (UNSPACED.match(answer) or " " not in prompt):
        return True
    if _is_beside_a_straight_quote(prompt, answer):
        return True
    return bool(_CLINGS_TO_WHAT_FOLLOWS.search(prompt[-2:]) or _CLINGS_TO_WHAT_PRECEDES.fullmatch(answer))


def _is_beside_a_straight_quote(prompt: str, answer: str) -> bool:
    """Whether the prompt ends in an opening quote or an elision, or the answer closes the prompt's quote."""
    if prompt.count('"') % 2 and (answer == '"' or re.search(r'(?<![\w.!?])"\Z', prompt[-2:])):
        return True
    if prompt[-1] not in "'’":
        return False
    opened = [match.start() for match in _OPENING_APOSTROPHE.finditer(prompt)]
    if opened[-1:] == [len(prompt) - 1]:
        return True
    # After an opening quote, the apostrophe may be the closing one.
    return not opened and bool(_ELISION.search(prompt[-3:]))
