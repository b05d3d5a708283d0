"""Delete or replace a word in a text, and leave no other trace that a model could notice.

Only in `english` text is "a" or "an" made to fit the word after it. In other languages these are other words.
"""

import re

from interp.stimuli.items import Range

LETTER = r"[\w\u0300-\u036f\u0900-\u0963]"  # `\w` alone lacks combining accents and Devanagari's vowel signs.
WORD = re.compile(rf"{LETTER}+(?:(?:['’\-]|(?<=\d)[.,:](?=\d)){LETTER}+)*")

_BRACKETS = {"(": ")", "[": "]", '"': '"', "“": "”", "‘": "’", "'": "'", "*": "*", "„": "“", "«": "»", "»": "«"}
_OPENERS = "\"“‘'([*„«"
_SENTENCE_START = re.compile(r"(?:\A|[.!?…\n][\"”’')\]]*)\s*[\"“‘'(\[*¿¡„«]*\s*\Z")
_VOWEL_SOUND = re.compile(
    r"hour|honest|hono|heir|8|1[18](?!\d)|x-|(?!eu|ewe|one\b|once\b|uni(?![mnd])|unanim|u[bcfklrstv][aeiou])[aeiou]"
)


def find_word(text: str, word: str) -> list[Range]:
    """Find where a word or phrase stands alone, in any case: *just* is not in *adjust* or *just-in-time*."""
    body = r"\s+".join(re.sub("['’]", "['’]", re.escape(part)) for part in word.split())
    pattern = rf"(?<!{LETTER})(?<!\w['’\-]){body}(?!{LETTER}|['’\-]\w)"
    return [match.span() for match in re.finditer(pattern, text, re.IGNORECASE)]


def delete(text: str, span: Range, english: bool = True) -> str:
    """Delete the span, and repair the spacing, punctuation, a/an and capitals around the gap."""
    before, word, after = text[: span[0]], text[slice(*span)], text[span[1] :]
    # Brackets or quotes around the word alone go with it.
    while before and after and _BRACKETS.get(before[-1]) == after[0]:
        before, after = before[:-1], after[1:]
    starts_sentence = bool(_SENTENCE_START.search(before))
    starts_quote = bool(re.search(rf"(?:^|\s)[{re.escape(_OPENERS)}]+$", before))
    if starts_sentence or starts_quote:
        # The word's own comma goes with it, as does the full stop of a sentence that was nothing else.
        after = re.sub(r"^\s*(?:[,;:—–]|-+(?= )|[.!?…]+(?!\d))?\s*", "", after)
        if word[0].isupper():
            after = _capitalised(after)
        return (before + after).strip()
    if before.rstrip().endswith(",") and after.lstrip().startswith(","):
        # Commas around an aside both go, unless the first also sets off an opening word, as in "Well, ...".
        if not re.search(r"(?:^|[.!?]\s)\W*\w+\s*,\s*$", before):
            after = after.lstrip()[1:]
        before = before.rstrip()[:-1]
    elif re.match(r"\s*(?:[.!?…;:)\]”](?!\d)|$)", after):
        before = re.sub(r"\s*[,;:—–]\s*$", "", before)
    if not after or re.match(r"\s|[,.!?…;:)\]”\"'’—–]", after):
        before = before.rstrip(" \t\u00a0")
    if english:
        before = _with_article(before, after)
    return (before + after).strip()


def substitute(text: str, span: Range, other: str, english: bool = True) -> str:
    """Put `other` in place of the span, in the span's letter case, and repair a/an."""
    before, word = text[: span[0]], text[slice(*span)]
    if word.isupper() and len(word) > 1:
        other = other.upper()
    elif word[0].isupper() and (word != "I" or _SENTENCE_START.search(before)):
        other = _capitalised(other)
    after = before[len(before.rstrip()) :] + other + text[span[1] :]
    before = before.rstrip()
    if english:
        before = _with_article(before, after)
    return before + after


def _capitalised(text: str) -> str:
    first = WORD.search(text)
    if first is None or not first.group().islower():
        return text
    return text[: first.start()] + text[first.start()].upper() + text[first.start() + 1 :]


def _with_article(before: str, after: str) -> str:
    """If `before` ends in "a" or "an", make that fit the first word of `after`."""
    article = re.search(r"(?<![\w'’\-])(an?)$", before, re.IGNORECASE)
    following = re.match(rf"\s+[\"“‘'(]*({WORD.pattern})", after)
    if article is None or following is None:
        return before
    head = before[: article.start()]
    if article[1] == "A" and not _SENTENCE_START.search(head):  # The letter, as in "plan A".
        return before
    word = following[1]
    spelled_out = word.isupper() and word.isalpha() and len(word) <= 3
    vowel = word[0] in "AEFHILMNORSX" if spelled_out else _VOWEL_SOUND.match(word.lower())
    return head + article[1][0] + ("n" if vowel else "")
