"""Where a text's sentences start, and which tokens each one has.

A sentence ends at a line break, and at a stop, a question mark or an exclamation mark that a space follows. The
exceptions are made for English: titles ("Dr. Lee"), other abbreviations and initials, and a list's numbers ("1. Add").
"""

import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence

from interp.backend.tokenizer import Encoded

# As an `at` or `keys`, this makes a cell of each sentence. One of them is the span "sentence1", "sentence2" and so on.
EACH_SENTENCE = "sentences"
ONE_SENTENCE = re.compile(r"sentence([1-9]\d{0,8})")

# No sentence ends in one of these.
_NEVER_LAST = re.compile(r"Dr|Mrs?|Ms|Prof|Rev|Gen|Sen|Gov|Capt|Mt|[Ee]\.g|[Ii]\.e|[Cc]f|vs|viz|approx")
# Nor in one of these, if a number follows.
_BEFORE_A_NUMBER = re.compile(r"Nos?|[Ff]igs?|[Ee]qs?|[Vv]ol|[Cc]h|[Ss]ec|pp|ca|Jan|Feb|Aug|Sept?|Oct|Nov|Dec")
# After an initial or one of these, a sentence ends only if a common first word follows: "is B. So", not "B. Jones".
_SOMETIMES_LAST = re.compile(r"[A-Z]|(?:[A-Za-z]{1,2}\.)+[A-Za-z]|etc|al|St|Jr|Sr|Inc|Ltd|Co|Corp")
_FIRST_WORD = re.compile(
    r"(?:An?|The|This|That|These|There|It|I|We|You|He|She|They|So|Then|Thus|Hence|Therefore|But|And|Now|Next|First"
    r"|Finally|However|Since|Because|If|When|What|Which|Who|Why|How|In|On|For|Let|Wait|Hmm|Yes|No|Answer)\b(?!\.\s)"
)
_LIST_NUMBER = re.compile(r"[\s*#>-]*(?:Step )?(?:\d{1,3}|[A-Za-z])")
_LINE = re.compile(r"\S[^\n\r\v\f\x85\u2028\u2029]*")
_CLOSING = r"""["'’”»)\]*_」』）]*+"""
# Chinese and Japanese put no space after their marks.
_POSSIBLE_END = re.compile(rf"(?<![.!?…])([.!?…؟।]++){_CLOSING}\s++(?=\S)|[。！？]++{_CLOSING}\s*+(?=\S)")
_LAST_WORD = re.compile(r"[\w.]*\Z")
# No abbreviation, and no list's number, has more characters than this.
_LONGEST_WORD = 16


def sentence_starts(text: str) -> Iterator[int]:
    """Yield the index of each sentence's first character, which is never a space."""
    for line in _LINE.finditer(text):
        start = line.start()
        yield start
        for end in _POSSIBLE_END.finditer(text, line.start(), line.end()):
            before = text[max(start, end.start() - _LONGEST_WORD) : end.start()]
            is_list_number = len(before) < _LONGEST_WORD and end[1] == "." and _LIST_NUMBER.fullmatch(before)
            if not is_list_number and _ends_sentence(before, end[1], text[end.end() : end.end() + _LONGEST_WORD]):
                start = end.end()
                yield start


def _ends_sentence(before: str, marks: str | None, after: str) -> bool:
    if marks != ".":
        # As in '"Why?" she asked' and 'well... maybe'.
        return marks is None or not after[0].islower()
    word = _LAST_WORD.findall(before)[0]
    if _NEVER_LAST.fullmatch(word) or (_BEFORE_A_NUMBER.fullmatch(word) and after[0].isdigit()):
        return False
    return not _SOMETIMES_LAST.fullmatch(word) or bool(_FIRST_WORD.match(after))


def split_into_sentences(text: Encoded, positions: Sequence[int]) -> list[list[int]]:
    """Group these consecutive tokens by sentence. A token goes with its first character that is no space.

    A token that is only whitespace goes with the sentence before it. A BOS is in no sentence.
    """
    positions = [position for position in positions if text.offsets[position][1] > text.start]
    if not positions:
        return []
    first, last = text.offsets[positions[0]][0], text.offsets[positions[-1]][1]
    starts = [first + start for start in sentence_starts(text.string[first:last])]
    sentences: dict[int, list[int]] = {}
    for position in positions if starts else ():
        start, end = text.offsets[position]
        visible = text.string[start:end].lstrip()
        number = max(bisect_right(starts, end - len(visible) if visible else start), 1)
        sentences.setdefault(number, []).append(position)
    return list(sentences.values())
