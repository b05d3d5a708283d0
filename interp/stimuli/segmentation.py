"""Find a text's words and sentences, by its language.

Sentences come from sentencex. Chinese words come from jieba and Japanese ones from Janome, whose dictionaries are
optional installs. In any other language, spaces and punctuation set the words off.
"""

import re
import unicodedata
from collections.abc import Callable, Iterator
from functools import cache
from itertools import accumulate, pairwise
from typing import Any, Literal

import sentencex

from interp.errors import InputError, how_to_install
from interp.stimuli.items import Range
from interp.stimuli.notation import UNSPACED

Place = Literal["first", "middle", "last", "alone"]

LETTER = r"[\w\u0300-\u036f\u0900-\u0963\u3099\u309a]"  # `\w` alone lacks combining marks and Devanagari's vowels.
SPACED_LETTER = rf"(?:(?!{UNSPACED.pattern})\w)"
WORD = re.compile(rf"{LETTER}+(?:(?:['’\-]|(?<=\d)[.,:](?=\d)){LETTER}+)*")
LANGUAGE_CODE = re.compile(r"([a-z]{2,3})([-_][a-z0-9]+)*", re.IGNORECASE)

_HAN_AND_FULL_WIDTH = "\u3005-\u3007\u3400-\u9fff\uf900-\ufaff\uff10-\uff5a\U00020000-\U0003ffff"
_KANA = "\u3040-\u30ff\uff66-\uff9f"
# The languages without spaces whose words can be found, and the characters that each one's dictionary has.
UNSPACED_LANGUAGES = {"zh": re.compile(f"[{_HAN_AND_FULL_WIDTH}]"), "ja": re.compile(f"[{_HAN_AND_FULL_WIDTH}{_KANA}]")}
_SHORT_CODES = {"eng": "en", "deu": "de", "ger": "de", "fra": "fr", "zho": "zh", "cmn": "zh", "chi": "zh", "jpn": "ja"}

_QUOTE_OR_BRACKET = re.compile(r"""["„“”‚‘«»‹›()\[\]「」『』（）]|(?<!\w)['’]|['’](?!\w)""")
# What sentencex takes for the end of a German sentence: some abbreviations, and an ordinal that no month follows.
_GERMAN_NON_END = re.compile(
    r"\b(?:inkl|exkl|zzgl|bspw|max|eigtl|vllt|Tel|Abb|Jh"
    r"|(?i:[aiu]m|vom|zu[mr]|beim|ins|d(?:e[mnrs]|ie|as)|(?:[mds]?ein|ihr|unser|jed)(?:e[mnrs]?)?) \d{1,3})\.\s*\Z"
)


def language_code(language: str | None) -> str | None:
    """Reduce a code such as "en-GB" to "en". A name is refused, since a misspelt "English" would go unnoticed."""
    if language is None:
        return None
    if not (code := LANGUAGE_CODE.fullmatch(language.strip().lower())):
        raise InputError(
            f'language="{language}" is not the code of a language. '
            'Write "en" for English, "de" for German, "zh" for Chinese, "ja" for Japanese, and so on.'
        )
    return _SHORT_CODES.get(code[1], code[1])


def can_find_words(text: str, language: str | None) -> bool:
    """False if most of the text is in a script without spaces, for which the language has no dictionary."""
    letters = [character for character in UNSPACED.findall(text) if character.isalpha()]
    if not letters:
        return True
    script = UNSPACED_LANGUAGES.get(language or "")
    known = sum(1 for letter in letters if script and script.match(letter))
    return len(letters) - known <= known + len(re.findall(f"{SPACED_LETTER}+", text))


def word_spans(text: str, language: str | None) -> list[Range]:
    runs = [match.span() for match in WORD.finditer(text)]
    if language not in UNSPACED_LANGUAGES:
        return runs
    ends = _chinese_word_ends(text) if language == "zh" else _japanese_word_ends(text)
    # The dictionaries would also cut foreign words and numbers, such as "café" and "3.5".
    cuts = [end for end in ends if UNSPACED.search(text[end - 1 : end + 1])]
    spans = [span for start, end in runs for span in pairwise([start, *(c for c in cuts if start < c < end), end])]
    return [span for span in spans if WORD.search(text, *span)]


def find_word(text: str, word: str, language: str | None = None) -> list[Range]:
    """Find where a word or phrase stands alone, in any case: *just* is not in *just-in-time*, nor 只 in 只要."""
    body = r"\s+".join(re.sub("['’]", "['’]", re.escape(part)) for part in word.split())
    if language not in UNSPACED_LANGUAGES:
        pattern = rf"(?<!{LETTER})(?<!\w['’\-]){body}(?!{LETTER}|['’\-]\w)"
        return [match.span() for match in re.finditer(pattern, text, re.IGNORECASE)]
    # Matches may overlap, and one that starts inside a word must not hide the next.
    matches = [match.span(1) for match in re.finditer(f"(?=({body}))", text, re.IGNORECASE)]
    if not matches:
        return []
    inside_a_word = {index for start, end in word_spans(text, language) for index in range(start + 1, end)}
    return [span for span in matches if inside_a_word.isdisjoint(span)]


def sentence_starts(text: str, language: str | None) -> list[int]:
    """Give the index at which each sentence or line starts. With no language, the abbreviations are English."""
    text = re.sub("[\u00a0\u2009\u202f]", " ", text)  # Typeset German has these spaces in "z. B." and "3. Mai".
    # sentencex ends no sentence inside a quotation or before a small letter, so it is shown a text with neither.
    plain = _QUOTE_OR_BRACKET.sub(" ", text)
    plain = re.sub(r"(?<=[^\W\d][.!?] )[^\W\d]", lambda letter: letter[0].upper()[0], plain)
    starts = [sentence["start_index"] for sentence in sentencex.get_sentence_boundaries(language or "en", plain)]
    if language == "de":
        starts = [start for start in starts if not _GERMAN_NON_END.search(text, max(start - 24, 0), start)]
    # The speech tag in '"Why?" she asked' belongs to the question's sentence.
    starts = [start for start in starts if not _follows_a_quotation(text, start)]
    return sorted({*starts, *(line_break.end() for line_break in re.finditer("\n", text))})


def place_in_sentence(text: str, span: Range, language: str | None) -> Place:
    """Say whether the span has words of its own sentence before it, after it, both or neither."""
    starts = sentence_starts(text, language)
    start = max((start for start in starts if start <= span[0]), default=0)
    end = min((start for start in starts if start >= span[1]), default=len(text))
    has_words_before, has_words_after = WORD.search(text, start, span[0]), WORD.search(text, span[1], end)
    if has_words_before:
        return "middle" if has_words_after else "last"
    return "first" if has_words_after else "alone"


def is_abbreviated(text: str, span: Range, language: str | None) -> bool:
    """Whether the stop after the span is part of the word, as in "z. B." or "3. Mai". English is not examined."""
    if language in (None, "en") or not re.match(r"\.(?!\.)", text[span[1] :]):
        return False
    return place_in_sentence(text, span, language) in ("first", "middle")


def _follows_a_quotation(text: str, start: int) -> bool:
    following = WORD.search(text, start)
    if following is None or not (following[0].islower() or following[0].startswith(("と", "って"))):
        return False
    return bool(re.search(r"""[.!?。！？]["“”’'«»」』],? ?\Z""", text[: following.start()]))


def _chinese_word_ends(text: str) -> Iterator[int]:
    cut, simplified = _chinese_tools()
    # jieba's dictionary is of simplified characters, and would find 才 in 剛才. Its guesses at unknown words (hmm) are
    # off, since they join a particle to its verb, as in 只卖.
    return accumulate(map(len, cut("".join(map(simplified, text)), hmm=False)))


def _japanese_word_ends(text: str) -> Iterator[int]:
    """Janome gives morphemes. Here a verb or an adjective keeps its endings, as in 食べました and 降っても."""
    end, previous = len(text) - len(text.lstrip()), None
    for morpheme in _japanese_tokenizer().tokenize(unicodedata.normalize("NFC", text.strip())):
        if previous is not None and not _is_ending(morpheme, previous):
            yield end
        is_composed = text.startswith(morpheme.surface, end)
        end += len(morpheme.surface if is_composed else unicodedata.normalize("NFD", morpheme.surface))
        previous = morpheme


def _is_ending(morpheme: Any, previous: Any) -> bool:
    verb, adjective, auxiliary, verb_suffix, conjunctive = "動詞", "形容詞", "助動詞", "動詞,接尾", "助詞,接続助詞"
    if morpheme.surface == "も":
        return previous.surface in ("て", "で") and previous.part_of_speech.startswith(conjunctive)
    if morpheme.part_of_speech.startswith(conjunctive):
        return morpheme.surface in ("て", "で", "ば")
    follows_a_stem = previous.part_of_speech.startswith((verb, adjective, auxiliary))
    return follows_a_stem and morpheme.part_of_speech.startswith((auxiliary, verb_suffix))


@cache
def _chinese_tools() -> tuple[Callable[..., list[str]], Callable[[str], str]]:
    """Give a function that cuts a text into words, and one that gives a character's simplified form."""
    try:
        import opencc
        import rjieba
    except ImportError:
        raise InputError(f"Finding Chinese words needs rjieba and OpenCC. {how_to_install('chinese')}") from None
    converter = opencc.OpenCC("t2s")
    return rjieba.cut, cache(lambda character: converter.convert(character)[:1] or character)


@cache
def _japanese_tokenizer() -> Any:
    try:
        from janome.tokenizer import Tokenizer
    except ImportError:
        raise InputError(f"Finding Japanese words needs Janome. {how_to_install('japanese')}") from None
    return Tokenizer()
