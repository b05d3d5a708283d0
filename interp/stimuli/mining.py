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

from interp.arguments import Idle, checked
from interp.errors import InputError, require_choice, require_count, warn
from interp.stimuli.corpus import Conversation, Corpus, read_corpus
from interp.stimuli.edits import WORD, delete, find_word, substitute
from interp.stimuli.formats import FilePath, is_text_file
from interp.stimuli.pair_files import read_pairs
from interp.stimuli.pairs import Pair, Pairs
from interp.stimuli.tables import ENCODING_IDLE, Source
from interp.stimuli.writing import writable_path

Control = Literal["other_word", "shuffle"]
Repeated = Literal["skip", "first", "last"]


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
    encoding: str = "utf-8",
    out: FilePath | None = None,
) -> MinedPairs:
    """A pair for each utterance that holds `word` and has a follow-up: as said, and without the word.

    A word such as "just=only" is replaced by the other, in place of being deleted.
    An utterance that matches a phrase or regular expression of `exclude` is left out. `repeated` says what to
    do where the word stands more than once. With `control`, the corrupt side is that of `controls` instead.
    """
    words, patterns = _words(word), _patterns(exclude)
    require_choice("rule for a repeated word", repeated, ("skip", "first", "last"))
    require_count("context", context, least=0)
    if control is not None:
        require_choice("control", control, ("other_word", "shuffle"))
        require_count("seed", seed, least=0)
    if out is not None:
        _require_other_file(corpus, writable_path(out))
    conversations = read_corpus(corpus, encoding)

    kept: dict[tuple[object, ...], Pair] = {}
    left_out: Counter[str] = Counter()
    candidates = []
    for target in words:
        for conversation in conversations:
            for found in _candidates(conversation, target, patterns, repeated, context):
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
        pairs = MinedPairs(controlled, {**left_out, **controlled.left_out})
    if out is not None:
        pairs.save(out)
    return pairs


@checked()
def controls(pairs: Pairs | Source, kind: Control, *, seed: int = 0) -> MinedPairs:
    """Give the same items with a control as the corrupt side: another word deleted, or the words shuffled.

    The draw depends only on `seed` and the item. Named spans are dropped, since the corrupt text is new.
    """
    require_choice("control", kind, ("other_word", "shuffle"))
    require_count("seed", seed, least=0)
    pairs = read_pairs(pairs)
    if prompt := next((pair for pair in pairs if pair.kind == "prompt"), None):
        raise InputError(f"{prompt.where}: controls are for dialogue and sentence pairs, and this is a prompt.")
    if ids := next((pair for pair in pairs if pair.clean_ids or pair.corrupt_ids), None):
        raise InputError(f"{ids.where}: controls change words, and this item has only token ids.")
    corrupted = _without_other_word if kind == "other_word" else _shuffled
    made = [
        replace(pair, corrupt=text, single=False, spans={}, span_starts={}, extra={**pair.extra, "control": kind})
        for pair in pairs
        if (text := corrupted(pair, random.Random(f"{seed}:{pair.id}")))
    ]
    if not made:
        raise InputError(f'None of the {len(pairs)} clean texts has enough words for the control "{kind}".')
    return MinedPairs(made, {"no other word": len(pairs) - len(made)} if len(made) < len(pairs) else {})


def _candidates(
    conversation: Conversation, word: str, exclude: Mapping[str, re.Pattern[str]], repeated: str, context: int
) -> Iterator[Pair | str]:
    """For each turn that holds the word: its pair, or the reason why it has none."""
    turns, (word, _, other) = conversation.turns, word.partition("=")
    for turn, utterance in enumerate(turns):
        if not (places := find_word(utterance, word)):
            continue
        straight = utterance.replace("’", "'")
        place = places[-1 if repeated == "last" else 0]
        corrupt = substitute(utterance, place, other) if other else delete(utterance, place)
        id = f"{'_'.join(f'{word} {other}'.split())}_{conversation.id}_{turn + 1}"
        if turn + 1 == len(turns):
            yield "no follow-up"
        elif matched := [text for text, pattern in exclude.items() if pattern.search(straight)]:
            yield f'excluded by "{matched[0]}"'
        elif len(places) > 1 and repeated == "skip":
            yield "word repeated"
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
            )


def _merged_groups(conversations: Sequence[str], pairs: Iterable[Pair]) -> dict[str, str]:
    """Conversations that share an utterance and its follow-up, word for word, go under the first one's id."""
    linked, sources = DisjointSet(conversations), dict[object, str]()
    for pair in pairs:
        exchange = tuple(tuple(WORD.findall(text.casefold().replace("’", "'"))) for text in (pair.clean, pair.followup))
        linked.merge(sources.setdefault(exchange, pair.group), pair.group)
    firsts: dict[str, str] = {}
    return {name: firsts.setdefault(linked[name], name) for name in conversations}


def _without_other_word(pair: Pair, draw: random.Random) -> str | None:
    clean, corrupt = (Counter(WORD.findall(text.casefold())) for text in (pair.clean, pair.corrupt))
    edited = clean - corrupt
    others = [found.span() for found in WORD.finditer(pair.clean) if found.group().casefold() not in edited]
    draw.shuffle(others)
    texts = (delete(pair.clean, span) for span in others)
    return next((text for text in texts if WORD.search(text) and text != pair.corrupt), None)


def _shuffled(pair: Pair, draw: random.Random) -> str | None:
    words = pair.clean.split()
    if len(set(words)) < 2:
        return None
    while (order := draw.sample(words, len(words))) == words:
        pass
    return " ".join(order)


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
