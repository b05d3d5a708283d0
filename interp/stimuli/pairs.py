"""A minimal pair, a sequence of them, and how a pair is written as a row of a file."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from interp.arguments import checked
from interp.errors import InputError
from interp.stimuli import notation
from interp.stimuli.items import Ids, Items, Range
from interp.stimuli.notation import doubtful_space, with_every_join

PairKind = Literal["prompt", "dialogue", "sentence"]
SIDES = ("clean", "corrupt")
BUILT_IN_SPANS = ("full", "answer", "foil", "context", "utterance", "followup", "prefix", "suffix", "edit")
# The names that have a meaning in at= already, so that no span of the user's may take them.
RESERVED_SPANS = (*BUILT_IN_SPANS, "each", "all", "last")
END_OF_TURN = "__eou__"
STRAIGHT_QUOTES = str.maketrans("‘’“”\u00a0", "''\"\" ")


@dataclass(frozen=True)
class Pair:
    """Two texts that differ in one respect, and what is scored after them.

    Attributes:
        id, clean, corrupt: the pair's name, and its two texts.
        kind: "prompt", "dialogue" or "sentence". A chat with an answer is a prompt that has turns.
        group: pairs that are not independent share a group. Intervals and splits go by it.
        answers, foils: for a prompt, the continuations that are right, and those that they are set against.
        join: what goes between a prompt and its answer.
        context, followup: for a dialogue, the turns before the utterance and the turn after it.
        roles: the chat roles of the context's turns, if they do not simply alternate.
        prefills: for a chat, the start of the reply on each side, which may be "". Any other item has none.
        spans: for each named span, its text on the clean side and on the corrupt side.
        span_starts: for a span that is given by position, the character at which it starts on each side.
        extra: the file's other columns, which are carried along into results.
        single: whether this is one text, which stands on both sides.
        clean_ids, corrupt_ids, answer_ids, foil_ids: token ids given in place of a text, which is then like "[5, 6]".
        where: how messages name the pair, as in "pairs.csv, row 12 (id only_491)".
        numbered: whether the id is only a row's number, which does not say what item this is.
        read_as: the role of each column that was read, as in {"sentence_good": "clean"}.
        unused: the columns that were not read, or None if the pair did not come from a table.
        stated: the names that `columns=` mapped or left out.
        language: a code such as "en", where a data set or `mine` knows the texts' language.
    Example:
        >>> interp.datasets.ioi()[0].answer
        'Laura'
    """

    id: str
    clean: str
    corrupt: str
    group: str
    kind: PairKind
    answers: tuple[str, ...] = ()
    foils: tuple[str, ...] = ()
    join: str = " "
    context: tuple[str, ...] = ()
    followup: str = ""
    spans: Mapping[str, tuple[str, str]] = field(default_factory=dict, hash=False)
    extra: Mapping[str, str] = field(default_factory=dict, hash=False)
    where: str = field(default="", compare=False, repr=False)
    roles: tuple[str, ...] = ()
    numbered: bool = field(default=False, compare=False, repr=False)
    single: bool = False
    clean_ids: Ids = ()
    corrupt_ids: Ids = ()
    answer_ids: tuple[Ids, ...] = ()
    foil_ids: tuple[Ids, ...] = ()
    span_starts: Mapping[str, tuple[int, int]] = field(default_factory=dict, hash=False)
    read_as: Mapping[str, str] = field(default_factory=dict, compare=False, repr=False)
    unused: tuple[str, ...] | None = field(default=None, compare=False, repr=False)
    stated: frozenset[str] = field(default=frozenset(), compare=False, repr=False)
    language: str | None = field(default=None, compare=False, repr=False)
    prefills: tuple[str, ...] = ()

    @property
    def has_turns(self) -> bool:
        """Whether the texts are the user's turn in a dialogue, and so go through a chat template."""
        return self.kind == "dialogue" or bool(self.prefills)

    @property
    def awaits_reply(self) -> bool:
        """Whether this is a chat with no answer or follow-up, which ends where the model would go on."""
        return bool(self.prefills) and not self.answers and not self.followup

    @property
    def prefill(self) -> str:
        return self.prefills[0] if self.prefills else ""

    @property
    def system_message(self) -> str:
        return self.extra.get("system_message", "") if self.has_turns else ""

    @property
    def answer(self) -> str | None:
        return self.answers[0] if self.answers else None

    @property
    def foil(self) -> str | None:
        return self.foils[0] if self.foils else None

    def record(self) -> dict[str, Any]:
        """Write the pair as a row of a pair file."""
        row: dict[str, Any] = {"id": self.id, "group": self.group}
        if self.has_turns:
            messages = [{"role": role, "content": text} for role, text in zip(self.roles, self.context, strict=False)]
            row["context"] = messages or list(self.context)
        row |= {"clean_ids": list(self.clean_ids)} if self.clean_ids else {"clean": self.clean}
        if not self.single:
            row |= {"corrupt_ids": list(self.corrupt_ids)} if self.corrupt_ids else {"corrupt": self.corrupt}
        if self.prefills:
            row["prefill"] = self.prefill
            if self.prefills[1] != self.prefill:
                row["corrupt_prefill"] = self.prefills[1]
        if self.followup:
            row["followup"] = self.followup
        for role, texts, ids in (("answer", self.answers, self.answer_ids), ("foil", self.foils, self.foil_ids)):
            if ids:
                are_single_tokens = max(map(len, ids)) <= 1
                row[f"{role}_ids"] = [tokens[0] if are_single_tokens else list(tokens) for tokens in ids]
            elif texts:
                is_only_space = self.join == " " and not texts[0].strip()
                needs_list = len(texts) > 1 or _reads_as_list(texts[0]) or is_only_space
                row[role] = list(texts) if needs_list else texts[0]
        # The usual join is written out too where reading the row would otherwise ask what is meant.
        endings = (*self.answers, *self.foils, self.followup) if self.prefills else self.answers + self.foils
        if self.join != " " or doubtful_space(self.prefills or (self.clean, self.corrupt), endings) or mark_in(self):
            row["join"] = self.join
        sides = ["clean"] if self.single else SIDES
        for name, parts in self.spans.items():
            row |= {f"{name}.{side}": part for side, part in zip(sides, parts, strict=False)}
            row |= {f"{name}.{side}_at": at for side, at in zip(sides, self.span_starts.get(name, ()), strict=False)}
        return row | {name: text for name, text in self.extra.items() if name not in row}


class Pairs(Items[Pair]):
    """A sequence of `items`, each a `Pair`. Index by position, slice or mask; `filter` by column; join with `+`.

    Example:
        >>> len(interp.datasets.dialogues().filter(word="only")[:3])
        3
    """

    @checked()
    def __init__(self, items: Iterable[Pair] = ()) -> None:
        super().__init__(items)

    def __add__(self, other: Items[Pair]) -> Self:
        """Join two sets. If their ids are only the numbers of rows, and clash, the second's are numbered on."""
        if isinstance(other, Pairs) and all(pair.numbered and pair.id.isdecimal() for pair in (*self, *other)):
            by_id = {pair.id: pair for pair in self}
            clashing = [pair for pair in other if pair.id in by_id]
            # Two parts of one set that overlap are still refused, as they would count an item twice.
            if clashing and not any(pair == by_id[pair.id] for pair in clashing):
                other = Pairs(
                    _renumbered(pair, str(number)) for number, pair in enumerate(other, max(map(int, by_id)) + 1)
                )
        return super().__add__(other)

    def to_blanks(self) -> "Pairs":
        """Turn each two sentences into one text with a blank, for a masked model.

        The blank covers the words in which they differ. The clean words are its answer, and the corrupt ones its foil.
        Such a text has no corrupt side, so it is edited by an ablation, such as `replace_with="zero"`.

        Example:
            >>> (item,) = interp.read_pairs([{"clean": "These dogs bark.", "corrupt": "This dogs bark."}]).to_blanks()
            >>> item.clean, item.answer, item.foil
            ('___ dogs bark.', 'These', 'This')
        """
        # That module imports this one.
        from interp.stimuli.blanks import with_blank

        return Pairs(map(with_blank, self))

    def _records(self) -> list[dict[str, Any]]:
        records = with_every_join(super()._records())
        # In a table, an empty cell would mean that the corrupt side has no prefill.
        if any("corrupt_prefill" in record for record in records):
            for pair, record in zip(self, records, strict=True):
                if pair.prefills:
                    record["corrupt_prefill"] = pair.prefills[1]
        return records

    def _records_to_save(self) -> list[dict[str, Any]]:
        def layout(pair: Pair) -> tuple[object, ...]:
            return pair.kind, set(pair.record()) - {"join", "corrupt_prefill", *pair.extra}

        if other := next((pair for pair in self if layout(pair) != layout(self[0])), None):
            raise InputError(
                f'The pairs "{self[0].id}" and "{other.id}" need different columns. Save them in separate files.'
            )
        records = self._records()
        for pair, record in zip(self, records, strict=True):
            # Running text is easier to edit in a spreadsheet than a JSON array.
            plain = not pair.roles and not any(END_OF_TURN in turn or _reads_as_list(turn) for turn in pair.context)
            if pair.has_turns and plain:
                record["context"] = f" {END_OF_TURN} ".join(pair.context)
        return records


def _renumbered(pair: Pair, id: str) -> Pair:
    has_default_group = pair.group == pair.id and "group" not in pair.read_as.values()
    where = pair.where.replace(f"(id {pair.id})", f"(id {id})")
    return replace(pair, id=id, group=id if has_default_group else pair.group, where=where)


def with_prefill(text: str, prefill: str) -> str:
    """Give the text in which a named span is looked for: the user's, and on the next line any prefill."""
    return f"{text}\n{prefill}" if prefill else text


def mark_in(pair: Pair) -> str | None:
    """Find a linguist's mark in a pair: a sign of how acceptable a version is, or slashes between regions."""
    if pair.has_turns or pair.clean_ids:
        return None
    if mark := sign_on_one_version(pair):
        return mark
    # A fact to trace has two equal sides, and its subject may be any name or title.
    if pair.clean == pair.corrupt and pair.answers and not pair.single:
        return None
    sides = (pair.clean, pair.corrupt)
    if sign := notation.judgement([pair.clean], in_conditions=False):
        return sign.text
    dividers = [notation.divider_of_sentence(side) for side in sides]
    if all(dividers):
        return dividers[0]
    if pair.kind == "sentence" and not pair.single:
        divider = notation.region_mark(sides, in_conditions=False)
        if divider and all(side.count(divider.text) > 1 for side in sides):
            return divider.text
    return None


def sign_on_one_version(pair: Pair) -> str | None:
    """Find a sign such as * that only one side has, or only the foil. A sign in all of them is part of the text."""
    sides = (pair.clean, pair.corrupt)
    if pair.kind == "prompt":
        endings = (*pair.answers[:1], *pair.foils[:1])
        signs = [notation.sign_in(f"{side} {ending}") for side in sides for ending in endings]
        signs = [sign if sign and notation.is_star(sign) else None for sign in signs]
    else:
        signs = [notation.sign_in(side, spaced=True) for side in sides]
    return next(filter(None, signs)) if len(set(signs)) > 1 else None


def turns_before(pair: Pair) -> list[tuple[str, str]]:
    """List each role and text before the utterance, from the system message on."""
    turns = zip(pair.roles or alternating_roles(len(pair.context)), pair.context, strict=True)
    return [("system", pair.system_message), *turns] if pair.system_message else list(turns)


def alternating_roles(count: int) -> tuple[str, ...]:
    """Give the roles of the turns before an utterance: the last is the assistant's, and they alternate backwards."""
    return tuple("assistant" if (count - index) % 2 else "user" for index in range(count))


def trimmed(answer: str) -> str:
    """Take off an answer's outer spaces, unless it is nothing else. Line breaks stay."""
    return answer if answer.isspace() else re.sub(r"\A[^\S\n]+|[^\S\n]+\Z", "", answer)


def _reads_as_list(text: str) -> bool:
    return text.lstrip().startswith("[")


def occurrences(text: str, part: str) -> list[Range]:
    """Find where `part` stands in `text`: as whole words if it ever does, and otherwise anywhere."""
    if not part:
        return []
    text, pattern = text.translate(STRAIGHT_QUOTES), re.escape(part.translate(STRAIGHT_QUOTES))
    anywhere = [match.span(1) for match in re.finditer(f"(?=({pattern}))", text)]
    edges = [edge for span in anywhere for edge in span if 0 < edge < len(text)]
    inside_a_word = {edge for edge in edges if text[edge - 1 : edge + 1].isalnum()}
    return [span for span in anywhere if inside_a_word.isdisjoint(span)] or anywhere


def locate(text: str, part: str) -> Range | None:
    """Find the first of the `occurrences`."""
    return next(iter(occurrences(text, part)), None)
