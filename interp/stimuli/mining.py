"""Read a corpus of conversations, and make dialogue pairs and their controls by deleting or replacing a word."""

import random
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby, product
from os import PathLike
from pathlib import Path
from typing import Any, Literal

from scipy.cluster.hierarchy import DisjointSet

from interp.arguments import Idle, checked, only_with
from interp.errors import InputError, require_count, warn
from interp.stimuli import formats
from interp.stimuli.datasets import is_dailydialog
from interp.stimuli.formats import FilePath, column_key, existing_file, is_text_file, json_values, looks_like_json
from interp.stimuli.items import Range, writable_path
from interp.stimuli.pair_files import read_pairs
from interp.stimuli.pairs import END_OF_TURN, Pair, Pairs
from interp.stimuli.tables import ENCODING_IDLE, TableLike
from interp.stimuli.word_edits import WORD, delete, find_word, substitute

Corpus = FilePath | Iterable[Any]

_NOT_SPEAKERS = ("system", "developer", "tool", "function")
_DETOKENISE = [
    (re.compile(pattern, re.IGNORECASE), replacement)
    for pattern, replacement in (
        (r"\s+", " "),
        (r"(?<=\w) ['’‘] ?(s|t|m|d|re|ve|ll|clock|am)\b", lambda match: f"'{match[1].lower()}"),
        (r"(?<=\w) (n['’]t)\b", r"\1"),
        (r"(?<=s) ’(?= )", "'"),
        (r'" ([^"]*?) "', r'"\1"'),
        (r" ([,;:!?%)\]”]|\.(?!\d))", r"\1"),
        (r"([(\[“$£€¥]) ", r"\1"),
        (r"(?-i:(?<=[a-z]{2})([.!?])(?=[A-Z](?:[a-z' ])))", r"\1 "),
    )
]
_Patterns = dict[str, re.Pattern[str]]
Control = Literal["other_word", "shuffle"]
Repeated = Literal["skip", "first", "last"]

_NEEDS_LANGUAGE = 'a/an would change in English, and no language was given, such as language="en"'


@dataclass(frozen=True)
class Conversation:
    id: str
    turns: tuple[str, ...]
    where: str


def read_corpus(corpus: Corpus, encoding: str = "utf-8") -> list[Conversation]:
    """Read DailyDialog's text format, JSON Lines of chat messages, or a list. Ids are by default numbers from 1."""
    entries: Iterable[tuple[str, Any]]
    if isinstance(corpus, str | PathLike):
        path = formats.existing_file(corpus)
        text = formats.read_text(path, encoding)
        entries = _json_entries(path.name, text) if looks_like_json(path, text) else _text_entries(path.name, text)
    else:
        entries = ((f"the corpus, conversation {number}", entry) for number, entry in enumerate(corpus, 1))
    by_id: dict[str, Conversation] = {}
    for number, (where, entry) in enumerate(entries, 1):
        fields = _fields(entry) if isinstance(entry, Mapping) else {"messages": entry}
        id = str(number if fields.get("id") in (None, "") else fields["id"]).strip()
        if id in by_id:
            raise InputError(f'{where}: duplicate id "{id}", first at {by_id[id].where}. Give each its own.')
        by_id[id] = Conversation(id, _turns(where, fields.get("messages")), where)
    if not by_id:
        raise InputError("The corpus has no conversations.")
    return list(by_id.values())


def detokenise(turn: str) -> str:
    """Undo DailyDialog's spacing: `I don ’ t know .` becomes `I don't know.`"""
    for pattern, replacement in _DETOKENISE:
        turn = pattern.sub(replacement, turn)
    return turn.strip()


def _text_entries(name: str, text: str) -> Iterator[tuple[str, list[str]]]:
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    unmarked = [number for number, line in lines if END_OF_TURN not in line]
    if len(unmarked) == len(lines):
        raise InputError(
            f"{name} holds no conversations. Give one a line, with {END_OF_TURN} between its turns, "
            'or JSON Lines with "messages" of "role" and "content".'
        )
    if unmarked:
        warn(f"{name}: passed over {len(unmarked)} line(s) with no {END_OF_TURN}, first line {unmarked[0]}.")
    for number, line in lines:
        if END_OF_TURN in line:
            yield f"{name}, line {number}", [detokenise(turn) for turn in line.split(END_OF_TURN)]


def _json_entries(name: str, text: str) -> Iterator[tuple[str, Any]]:
    for line, value in json_values(name, text):
        if isinstance(value, list) and not any(_is_message(item) for item in value):
            yield from ((f"{name}, conversation {number}", item) for number, item in enumerate(value, 1))
        else:
            yield f"{name}, line {line}", value


def _fields(record: Mapping[Any, Any]) -> dict[str, Any]:
    return {column_key(str(name)): value for name, value in record.items()}


def _is_message(item: Any) -> bool:
    return isinstance(item, str) or (isinstance(item, Mapping) and "role" in _fields(item))


def _turns(where: str, messages: Any) -> tuple[str, ...]:
    """Give the speakers' turns. Messages of one speaker in a row are merged, and bare texts are a turn each."""
    if not isinstance(messages, list | tuple) or not all(map(_is_message, messages)):
        raise InputError(f'{where}: expected "messages", a list in which each has a "role" and a "content".')
    spoken = []
    for number, message in enumerate(messages):
        fields = {"role": number, "content": message} if isinstance(message, str) else _fields(message)
        role = str(fields["role"]).strip().casefold()
        if role not in _NOT_SPEAKERS and (text := _content(f"{where}, message {number + 1}", fields)):
            spoken.append((role, text))
    turns = tuple(" ".join(text for _, text in run) for _, run in groupby(spoken, key=lambda message: message[0]))
    for number, turn in enumerate(turns, 1):
        formats.require_text(f"{where}: turn {number}", turn)
    return turns


def _content(where: str, fields: Mapping[str, Any]) -> str:
    if "content" not in fields and "toolcalls" not in fields:
        raise InputError(f'{where}: there is no "content". Put the text under that name.')
    content = fields.get("content") or ""
    parts = content if isinstance(content, list) else [content]
    texts = [part.get("text") if isinstance(part, Mapping) else part for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise InputError(f'{where}: the "content" is not text. Remove it, or describe it in words.')
    return " ".join(map(str, texts)).strip()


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
    """Make a dialogue pair of each utterance that holds `word` and has a follow-up: as said, and without the word.

    Args:
        corpus: a file in DailyDialog's format or of chat messages as JSON Lines, or a list of conversations.
        word: one word or several. With "just=only", the first is replaced by the second and not deleted.
        exclude: phrases or regular expressions. An utterance that matches one is left out.
        repeated: what to do with an utterance that has the word more than once.
        context: how many earlier turns a pair keeps.
        control, seed: with a control, the corrupt side is that of `controls`, drawn with this seed.
        language: with "en", which `datasets.dailydialog()` implies, "a" or "an" before the gap is made to fit the next
            word. With another code it stays. With none, a pair where that matters is left out and counted.
        encoding: that of the file.
        out: a file to save the pairs in.
    Returns: The `Pairs`. Their `left_out` counts the utterances that were passed over, by reason.
    Example:
        >>> interp.mine([["Can you come?", "I only have an hour.", "Then hurry."]], "only")[0].corrupt
        'I have an hour.'
    """
    words, patterns = _words(word), _patterns(exclude)
    require_count("context", context, least=0)
    if control is not None:
        require_count("seed", seed, least=0)
    language = _language_code(language)
    if out is not None:
        target_file = writable_path(out)
        if isinstance(corpus, str | PathLike) and Path(corpus).expanduser().resolve() == target_file.resolve():
            raise InputError(f"out={target_file} would overwrite the corpus. Name another file.")
    conversations = read_corpus(corpus, encoding)
    if language is None and isinstance(corpus, str | PathLike) and is_dailydialog(existing_file(corpus)):
        language = "en"

    kept: dict[tuple[object, ...], Pair] = {}
    left_out: Counter[str] = Counter()
    candidates = []
    for target, conversation in product(words, conversations):
        for pair in _candidates(conversation, target, patterns, repeated, context, language):
            if isinstance(pair, str):
                left_out[pair] += 1
                continue
            candidates.append(pair)
            if kept.setdefault((target, pair.context, pair.clean, pair.followup), pair) is not pair:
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
    grouped = [replace(pair, group=groups[pair.group], extra=blank | dict(pair.extra)) for pair in kept.values()]
    pairs = MinedPairs(grouped, left_out)
    if control is not None:
        controlled = controls(pairs, control, seed=seed)
        pairs = MinedPairs(controlled, left_out + Counter(controlled.left_out))
    if out is not None:
        pairs.save(out)
    return pairs


@checked(language=only_with("kind", "other_word"))
def controls(pairs: Pairs | TableLike, kind: Control, *, seed: int = 0, language: str | None = None) -> MinedPairs:
    """Give the same items with a control as the corrupt side. Named spans are dropped, since that text is new.

    Args:
        pairs: dialogue or sentence pairs.
        kind: "other_word" deletes another word, and "shuffle" shuffles the words.
        seed: the draw depends only on this and the item.
        language: as in `mine`. Pairs from `mine` or from a named data set know theirs, until they are saved.
    Returns: The new `Pairs`.
    Example:
        >>> interp.controls(interp.datasets.dialogues(), "other_word")
    """
    require_count("seed", seed, least=0)
    language = _language_code(language)
    pairs = read_pairs(pairs)
    if prompt := next((pair for pair in pairs if pair.kind == "prompt"), None):
        raise InputError(f"{prompt.where}: controls are for dialogue and sentence pairs, and this is a prompt.")
    if ids := next((pair for pair in pairs if pair.clean_ids or pair.corrupt_ids), None):
        raise InputError(f"{ids.where}: controls change words, and this item has only token ids.")
    controlled = []
    left_out: Counter[str] = Counter()
    for pair in pairs:
        rng = random.Random(f"{seed}:{pair.id}")
        text, reason = None, "no other word"
        if kind == "shuffle":
            text = _shuffled(pair, rng)
        elif place := _other_word(pair, rng, language or pair.language):
            text, reason = _edited(pair.clean, place, "", language or pair.language), _NEEDS_LANGUAGE
        if text is None:
            left_out[reason] += 1
            continue
        # The columns of the corrupt text and of the named spans count as unused from here on.
        read_as = {column: role for column, role in pair.read_as.items() if role != "corrupt" and "." not in role}
        unused = (*(pair.unused or ()), *(column for column in pair.read_as if column not in read_as))
        control = replace(pair, corrupt=text, single=False, spans={}, span_starts={}, prefills=pair.prefills[:1] * 2)
        controlled.append(replace(control, extra={**pair.extra, "control": kind}, read_as=read_as, unused=unused))
    if not controlled:
        raise InputError(
            f'None of the {len(pairs)} clean texts gives the control "{kind}". Left out: {_counted(left_out)}.'
        )
    return MinedPairs(controlled, left_out)


def _edited(text: str, place: Range, other: str, language: str | None) -> str | None:
    """Replace the word at `place` by `other`, or delete it. Give None if the outcome depends on an unknown language."""
    edit = partial(substitute, other=other) if other else delete
    in_english, in_another = edit(text, place, english=True), edit(text, place, english=False)
    if language is None and in_english != in_another:
        return None
    return in_english if language == "en" else in_another


def _candidates(
    conversation: Conversation, target: str, patterns: _Patterns, repeated: str, context: int, language: str | None
) -> Iterator[Pair | str]:
    """For each turn that holds the word of a `target` such as "just=only", give a pair or the reason for none."""
    turns = conversation.turns
    word, _, other = target.partition("=")
    for turn, utterance in enumerate(turns):
        if not (places := find_word(utterance, word)):
            continue
        straight = utterance.replace("’", "'")
        place = places[-1 if repeated == "last" else 0]
        corrupt = _edited(utterance, place, other, language)
        id = "_".join([*word.split(), *other.split(), conversation.id, str(turn + 1)])
        if turn + 1 == len(turns):
            yield "no follow-up"
        elif matched := [text for text, pattern in patterns.items() if pattern.search(straight)]:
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
    """Give each conversation's group. Those that share an utterance and its follow-up take the first one's id."""
    linked = DisjointSet(conversations)
    first_seen_in: dict[object, str] = {}
    for pair in pairs:
        exchange = tuple(tuple(WORD.findall(text.casefold().replace("’", "'"))) for text in (pair.clean, pair.followup))
        linked.merge(first_seen_in.setdefault(exchange, pair.group), pair.group)
    firsts: dict[str, str] = {}
    return {name: firsts.setdefault(linked[name], name) for name in conversations}


def _other_word(pair: Pair, rng: random.Random, language: str | None) -> Range | None:
    """Draw the place of a word that is not part of the pair's own edit."""
    clean, corrupt = (Counter(WORD.findall(text.casefold())) for text in (pair.clean, pair.corrupt))
    edited = clean - corrupt
    others = [match.span() for match in WORD.finditer(pair.clean) if match[0].casefold() not in edited]
    rng.shuffle(others)
    for place in others:
        text = delete(pair.clean, place, english=language in ("en", None))
        if WORD.search(text) and text != pair.corrupt:
            return place
    return None


def _shuffled(pair: Pair, rng: random.Random) -> str | None:
    words = pair.clean.split()
    if len(set(words)) < 2:
        return None
    order = words
    while order == words:
        order = rng.sample(words, len(words))
    return " ".join(order)


def _language_code(language: str | None) -> str | None:
    """Reduce a code such as "en-GB" to "en". A name is refused, since a misspelt "English" would go unnoticed."""
    if language is None:
        return None
    if not (code := re.fullmatch(r"([a-z]{2,3})([-_][a-z0-9]+)*", language.strip().lower())):
        raise InputError(
            f'language="{language}" is not the code of a language. Write "en" for English, "de" for German, and so on.'
        )
    return "en" if code[1] == "eng" else code[1]


def _words(word: str | Iterable[str]) -> list[str]:
    """Check the words to mine, and write each as "just" or "just=only"."""
    mistake = f'Give a word to delete, such as "just", one to replace, as in "just=only", or a list; not {word!r}.'
    words = []
    for entry in [word] if isinstance(word, str) else word:
        sides = [" ".join(side.split()) for side in entry.split("=")]
        are_distinct = len(set(map(str.lower, sides))) == len(sides)
        if len(sides) > 2 or not are_distinct or not all(map(WORD.search, sides)):
            raise InputError(mistake)
        words.append("=".join([sides[0].lower(), *sides[1:]]))
    if not words:
        raise InputError(mistake)
    return list(dict.fromkeys(words))


def _patterns(exclude: str | Iterable[str]) -> _Patterns:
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


def _quoted(words: Sequence[str]) -> str:
    return " or ".join(f'"{word}"' for word in words)


def _counted(reasons: Mapping[str, int]) -> str:
    return ", ".join(f"{reason} ({count})" for reason, count in reasons.items())
