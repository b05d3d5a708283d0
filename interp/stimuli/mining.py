"""Make dialogue pairs by deleting or replacing a word in the utterances of a corpus, and controls for them."""

import random
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Literal

from scipy.cluster.hierarchy import DisjointSet

from interp.arguments import Idle, checked, only_with
from interp.errors import InputError, require_choice, require_count, warn
from interp.stimuli.corpus import Conversation, Corpus, read_corpus
from interp.stimuli.datasets import is_dailydialog
from interp.stimuli.formats import FilePath, existing_file, is_text_file
from interp.stimuli.pair_files import read_pairs
from interp.stimuli.pairs import Pair, Pairs
from interp.stimuli.tables import ENCODING_IDLE, TableLike
from interp.stimuli.word_edits import WORD, delete, find_word, substitute
from interp.stimuli.writing import writable_path

Control = Literal["other_word", "shuffle"]
Repeated = Literal["skip", "first", "last"]

_NEEDS_LANGUAGE = 'a/an would change in English, and no language was given, such as language="en"'


class MinedPairs(Pairs):
    """Pairs with `left_out`: how many candidates were passed over, by reason. A slice does not keep it."""

    def __init__(self, items: Iterable[Pair] = (), left_out: Mapping[str, int] | None = None) -> None:
        super().__init__(items)
        self.left_out = dict(left_out or {})


@checked(
    seed=Idle(lambda call: call["control"] is None, "only a control is drawn"),
    encoding=Idle(lambda call: not is_text_file(call["corpus"]), ENCODING_IDLE.reason),
)
def mine(
    corpus: Corpus,
    word: str | Iterable[str],
    *,
    exclude: str | Iterable[str] = (),
    repeated: Repeated = "skip",
    context: int = 3,
    control: Control | None = None,
    seed: int = 0,
    language: str | None = None,
    encoding: str = "utf-8",
    out: FilePath | None = None,
) -> MinedPairs:
    """A pair for each utterance that holds `word` and has a follow-up: as said, and without the word.

    A word such as "just=only" is replaced by the other, in place of being deleted.
    An utterance that matches a phrase or regular expression of `exclude` is left out. `repeated` says what to
    do where the word stands more than once. With `control`, the corrupt side is that of `controls` instead.

    With `language="en"`, which `datasets.dailydialog()` implies, "a" or "an" before the gap is made to fit the next
    word. With the code of another language it stays. With none, a pair where that matters is left out and counted.
    """
    words, patterns = _words(word), _patterns(exclude)
    require_choice("rule for a repeated word", repeated, ("skip", "first", "last"))
    require_count("context", context, least=0)
    if control is not None:
        require_choice("control", control, ("other_word", "shuffle"))
        require_count("seed", seed, least=0)
    language = _language_code(language)
    if out is not None:
        _require_other_file(corpus, writable_path(out))
    conversations = read_corpus(corpus, encoding)
    if language is None and isinstance(corpus, str | PathLike) and is_dailydialog(existing_file(corpus)):
        language = "en"

    kept: dict[tuple[object, ...], Pair] = {}
    left_out: Counter[str] = Counter()
    candidates = []
    for target in words:
        for conversation in conversations:
            for found in _candidates(conversation, target, patterns, repeated, context, language):
                if isinstance(found, str):
                    left_out[found] += 1
                    continue
                candidates.append(found)
                if kept.setdefault((target, found.context, found.clean, found.followup), found) is not found:
                    left_out["same as an earlier pair"] += 1
    if not kept:
        raise InputError(
            f"Found no usable utterance with {_quoted(words)} in {len(conversations):,} conversations. "
            + (f"Left out: {_counted(left_out)}." if left_out else "Only whole words match.")
        )
    if absent := [target for target in words if all(key[0] != target for key in kept)]:
        warn(f"Found no usable utterance with {_quoted(absent)}.")
    groups = _merged_groups([conversation.id for conversation in conversations], candidates)
    blank = {"word": ""} | ({"substitute": ""} if any("=" in target for target in words) else {})
    pairs = MinedPairs(
        (replace(pair, group=groups[pair.group], extra=blank | dict(pair.extra)) for pair in kept.values()), left_out
    )
    if control is not None:
        controlled = controls(pairs, control, seed=seed)
        pairs = MinedPairs(controlled, left_out + Counter(controlled.left_out))
    if out is not None:
        pairs.save(out)
    return pairs


@checked(language=only_with("kind", "other_word"))
def controls(pairs: Pairs | TableLike, kind: Control, *, seed: int = 0, language: str | None = None) -> MinedPairs:
    """Give the same items with a control as the corrupt side: another word deleted, or the words shuffled.

    The draw depends only on `seed` and the item. Named spans are dropped, since the corrupt text is new.
    `language` is as in `mine`. Pairs from `mine` or from a named data set know theirs, until they are saved.
    """
    require_choice("control", kind, ("other_word", "shuffle"))
    require_count("seed", seed, least=0)
    language, pairs = _language_code(language), read_pairs(pairs)
    if prompt := next((pair for pair in pairs if pair.kind == "prompt"), None):
        raise InputError(f"{prompt.where}: controls are for dialogue and sentence pairs, and this is a prompt.")
    if ids := next((pair for pair in pairs if pair.clean_ids or pair.corrupt_ids), None):
        raise InputError(f"{ids.where}: controls change words, and this item has only token ids.")
    made = []
    left_out: Counter[str] = Counter()
    for pair in pairs:
        draw = random.Random(f"{seed}:{pair.id}")
        text = None
        if kind == "shuffle":
            text = _shuffled(pair, draw)
        elif place := _other_word(pair, draw, language or pair.language):
            text = _edited(pair.clean, place, "", language or pair.language)
            if text is None:
                left_out[_NEEDS_LANGUAGE] += 1
                continue
        if text is None:
            left_out["no other word"] += 1
        else:
            made.append(_with_control(pair, text, kind))
    if not made:
        raise InputError(
            f'None of the {len(pairs)} clean texts gives the control "{kind}". Left out: {_counted(left_out)}.'
        )
    return MinedPairs(made, left_out)


def _with_control(pair: Pair, corrupt: str, kind: Control) -> Pair:
    """The columns of the old corrupt text and of the named spans are no longer read."""
    kept = {header: role for header, role in pair.read_as.items() if role != "corrupt" and "." not in role}
    dropped = tuple(header for header in pair.read_as if header not in kept)
    return replace(
        pair,
        corrupt=corrupt,
        single=False,
        spans={},
        span_starts={},
        extra={**pair.extra, "control": kind},
        read_as=kept,
        unused=(*(pair.unused or ()), *dropped),
    )


def _edited(text: str, place: tuple[int, int], other: str, language: str | None) -> str | None:
    """The text with the word at `place` replaced by `other`, or deleted. None if it depends on an unknown language."""
    if other:
        in_english, in_another = (substitute(text, place, other, english) for english in (True, False))
    else:
        in_english, in_another = (delete(text, place, english) for english in (True, False))
    if language is None and in_english != in_another:
        return None
    return in_english if language == "en" else in_another


def _candidates(
    conversation: Conversation,
    word: str,
    exclude: Mapping[str, re.Pattern[str]],
    repeated: str,
    context: int,
    language: str | None,
) -> Iterator[Pair | str]:
    """For each turn that holds the word: its pair, or the reason why it has none."""
    turns, (word, _, other) = conversation.turns, word.partition("=")
    for turn, utterance in enumerate(turns):
        if not (places := find_word(utterance, word)):
            continue
        straight = utterance.replace("’", "'")
        place = places[-1 if repeated == "last" else 0]
        corrupt = _edited(utterance, place, other, language)
        id = f"{'_'.join(f'{word} {other}'.split())}_{conversation.id}_{turn + 1}"
        if turn + 1 == len(turns):
            yield "no follow-up"
        elif matched := [text for text, pattern in exclude.items() if pattern.search(straight)]:
            yield f'excluded by "{matched[0]}"'
        elif len(places) > 1 and repeated == "skip":
            yield "word repeated"
        elif corrupt is None:
            yield _NEEDS_LANGUAGE
        elif not WORD.search(corrupt):
            yield "nothing left without the word"
        else:
            yield Pair(
                id=id,
                clean=utterance,
                corrupt=corrupt,
                group=conversation.id,
                kind="dialogue",
                context=turns[max(turn - context, 0) : turn],
                followup=turns[turn + 1],
                extra={"word": word} | ({"substitute": other} if other else {}),
                where=f"{conversation.where}, turn {turn + 1} (id {id})",
                language=language,
            )


def _merged_groups(conversations: Sequence[str], pairs: Iterable[Pair]) -> dict[str, str]:
    """Conversations that share an utterance and its follow-up, word for word, go under the first one's id."""
    linked, sources = DisjointSet(conversations), dict[object, str]()
    for pair in pairs:
        exchange = tuple(tuple(WORD.findall(text.casefold().replace("’", "'"))) for text in (pair.clean, pair.followup))
        linked.merge(sources.setdefault(exchange, pair.group), pair.group)
    firsts: dict[str, str] = {}
    return {name: firsts.setdefault(linked[name], name) for name in conversations}


def _other_word(pair: Pair, draw: random.Random, language: str | None) -> tuple[int, int] | None:
    """Draw the place of a word that is not part of the pair's own edit."""
    clean, corrupt = (Counter(WORD.findall(text.casefold())) for text in (pair.clean, pair.corrupt))
    edited = clean - corrupt
    others = [found.span() for found in WORD.finditer(pair.clean) if found.group().casefold() not in edited]
    draw.shuffle(others)
    for place in others:
        text = delete(pair.clean, place, english=language in ("en", None))
        if WORD.search(text) and text != pair.corrupt:
            return place
    return None


def _shuffled(pair: Pair, draw: random.Random) -> str | None:
    words = pair.clean.split()
    if len(set(words)) < 2:
        return None
    while (order := draw.sample(words, len(words))) == words:
        pass
    return " ".join(order)


def _language_code(language: str | None) -> str | None:
    """The language of a code such as "en-GB". A name is refused, as a misspelt "English" would count as another."""
    if language is None:
        return None
    if not (found := re.fullmatch(r"([a-z]{2,3})([-_][a-z0-9]+)*", language.strip().lower())):
        raise InputError(
            f'language="{language}" is not the code of a language. Write "en" for English, "de" for German, and so on.'
        )
    return "en" if found[1] == "eng" else found[1]


def _words(word: str | Iterable[str]) -> list[str]:
    given = [word] if isinstance(word, str) else list(word)
    sides = [[" ".join(side.split()) for side in text.split("=")] for text in given]
    if not given or not all(
        len({*map(str.lower, own)}) == len(own) < 3 and all(map(WORD.search, own)) for own in sides
    ):
        raise InputError(
            f'Give a word to delete, such as "just", one to replace, as in "just=only", or a list; not {word!r}.'
        )
    return list(dict.fromkeys("=".join([first.lower(), *other]) for first, *other in sides))


def _patterns(exclude: str | Iterable[str]) -> dict[str, re.Pattern[str]]:
    patterns = {}
    for text in filter(None, [exclude] if isinstance(exclude, str) else exclude):
        body = text.replace("’", "'")
        try:
            # Neither end of a match may fall inside a word, so that "even if" spares "seven ifs".
            patterns[text] = re.compile(rf"(?!(?<=\w)\w)(?:{body})(?!(?<=\w)\w)", re.IGNORECASE)
        except re.error as error:
            raise InputError(
                f'exclude="{text}" is not a valid pattern ({error.msg}). Put \\ before any of ()[]?*+.'
            ) from None
    return patterns


def _require_other_file(corpus: Corpus, out: Path) -> None:
    if isinstance(corpus, str | PathLike) and Path(corpus).expanduser().resolve() == out.resolve():
        raise InputError(f"out={out} would overwrite the corpus. Name another file.")


def _quoted(words: Sequence[str]) -> str:
    return " or ".join(f'"{word}"' for word in words)


def _counted(reasons: Mapping[str, int]) -> str:
    return ", ".join(f"{reason} ({count})" for reason, count in reasons.items())
