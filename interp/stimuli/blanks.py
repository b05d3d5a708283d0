"""From two sentences that differ in a word to one text with a blank, which a masked model can fill."""

import re
from dataclasses import replace

from interp.errors import InputError
from interp.stimuli.items import common_ends
from interp.stimuli.notation import BLANK_MARKS, UNSPACED
from interp.stimuli.pairs import Pair, locate
from interp.stimuli.word_edits import WORD

BLANK = "___"


def with_blank(pair: Pair) -> Pair:
    """Blank out the words that differ. The clean ones become the answer, and the corrupt ones the foil."""
    where = pair.where or f"The pair {pair.id}"
    if pair.kind != "sentence" or pair.single or pair.clean_ids:
        raise InputError(f"{where}: a blank is made from two sentences in words, with no answer and no dialogue.")
    texts = pair.clean, pair.corrupt
    if re.search(rf"(?<!\w)({BLANK_MARKS})(?!\w)", " ".join(texts)):
        raise InputError(f"{where}: it has a blank already. Give it an answer instead.")
    before, after = _shared_ends(*texts)
    answer, foil = (text[before : len(text) - after] for text in texts)
    if not answer.strip() or not foil.strip():
        problem = "the two sentences are the same" if answer == foil else "one sentence only has more than the other"
        raise InputError(f"{where}: {problem}, so there are no two words to choose between. Leave the pair out.")
    text = pair.clean[:before] + BLANK + pair.clean[before + len(answer) :]
    if not WORD.search(text.replace(BLANK, " ")):
        raise InputError(f"{where}: the sentences neither start nor end alike, so no word is left around a blank.")

    # The spans that the blank leaves whole are kept.
    spans, starts = {}, {}
    for name, (part, _) in pair.spans.items():
        start = pair.span_starts[name][0] if name in pair.span_starts else (locate(pair.clean, part) or (before,))[0]
        if start >= before + len(answer):
            start += len(BLANK) - len(answer)
        elif start + len(part) > before or not part:
            continue
        spans[name], starts[name] = (part, part), (start, start)
    single = replace(pair, clean=text, corrupt=text, single=True, spans=spans, span_starts=starts)
    return replace(single, kind="prompt", answers=(answer,), foils=(foil,))


def _shared_ends(first: str, second: str) -> tuple[int, int]:
    """Count the characters that both texts start with and end with, without cutting through a word of either."""
    # In a script without spaces, such as Chinese, any character may be a word.
    words = [(text, word) for text in (first, second) for word in WORD.finditer(text) if not UNSPACED.search(word[0])]
    before, _ = common_ends(first, second)
    before = min([before, *(word.start() for _, word in words if word.start() < before < word.end())])
    after, _ = common_ends(first[before:][::-1], second[before:][::-1])
    cut = [len(text) - word.end() for text, word in words if word.start() < len(text) - after < word.end()]
    return before, min([after, *cut])
