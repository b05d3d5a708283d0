"""A minimal pair, and a sequence of them."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import pandas as pd

from interp.arguments import checked
from interp.errors import InputError
from interp.stimuli import notation
from interp.stimuli.items import Items
from interp.stimuli.joins import doubtful_space, with_every_join

Kind = Literal["prompt", "dialogue", "sentence"]
SIDES = ("clean", "corrupt")
BUILT_IN_SPANS = ("full", "answer", "foil", "context", "utterance", "followup", "prefix", "suffix", "edit")
POSITIONS = ("each", "all", "last")
END_OF_TURN = "__eou__"
STRAIGHT_QUOTES = str.maketrans("‘’“”\u00a0", "''\"\" ")


@dataclass(frozen=True)
class Pair:
    """Two texts that differ in one respect, or a `single` text on both sides, and what is read after them.

    Where token ids are given, the text that they replace is their list, written out.
    """

    id: str
    clean: str
    corrupt: str
    group: str
    kind: Kind
    answers: tuple[str, ...] = ()
    foils: tuple[str, ...] = ()
    join: str = " "
    context: tuple[str, ...] = ()
    followup: str = ""
    spans: Mapping[str, tuple[str, str]] = field(default_factory=dict, hash=False)
    extra: Mapping[str, str] = field(default_factory=dict, hash=False)
    where: str = field(default="", compare=False, repr=False)
    # Of the context's turns, where they do not simply alternate.
    roles: tuple[str, ...] = ()
    # Whether the id is only a row's number, which does not say what item this is.
    numbered: bool = field(default=False, compare=False, repr=False)
    single: bool = False
    clean_ids: tuple[int, ...] = ()
    corrupt_ids: tuple[int, ...] = ()
    answer_ids: tuple[tuple[int, ...], ...] = ()
    foil_ids: tuple[tuple[int, ...], ...] = ()
    # For spans that go by position: the character at which each starts, on each side.
    span_starts: Mapping[str, tuple[int, int]] = field(default_factory=dict, hash=False)
    # From each header that was read, as the user spelt it, to its role, as in {"sentence_good": "clean"}.
    read_as: Mapping[str, str] = field(default_factory=dict, compare=False, repr=False)
    # The headers that were not read. It is None for a pair that did not come from a table.
    unused: tuple[str, ...] | None = field(default=None, compare=False, repr=False)
    # The names that `columns=` mapped or left out.
    stated: frozenset[str] = field(default=frozenset(), compare=False, repr=False)
    # The code of the texts' language, such as "en", where a data set or `mine` knows it.
    language: str | None = field(default=None, compare=False, repr=False)

    @property
    def system_message(self) -> str:
        return self.extra.get("system_message", "") if self.kind == "dialogue" else ""

    @property
    def answer(self) -> str | None:
        return self.answers[0] if self.answers else None

    @property
    def foil(self) -> str | None:
        return self.foils[0] if self.foils else None

    def record(self) -> dict[str, Any]:
        """The pair as a row of a pair file."""
        row: dict[str, Any] = {"id": self.id, "group": self.group}
        if self.kind == "dialogue":
            messages = [{"role": role, "content": text} for role, text in zip(self.roles, self.context, strict=False)]
            row["context"] = messages or list(self.context)
        sides = SIDES[:1] if self.single else SIDES
        for side in sides:
            ids = getattr(self, f"{side}_ids")
            row |= {f"{side}_ids": list(ids)} if ids else {side: getattr(self, side)}
        if self.followup:
            row["followup"] = self.followup
        for name, texts in (("answer", self.answers), ("foil", self.foils)):
            if options := getattr(self, f"{name}_ids"):
                row[f"{name}_ids"] = [list(own) if max(map(len, options)) > 1 else own[0] for own in options]
            elif texts:
                is_bare = len(texts) == 1 and not _reads_as_list(texts[0]) and (self.join != " " or texts[0].strip())
                row[name] = texts[0] if is_bare else list(texts)
        # The usual join is written out too where reading would otherwise ask what is meant.
        if self.join != " " or doubtful_space((self.clean, self.corrupt), self.answers + self.foils) or mark_in(self):
            row["join"] = self.join
        for name, parts in self.spans.items():
            row |= {f"{name}.{side}": part for side, part in zip(sides, parts, strict=False)}
            row |= {f"{name}.{side}_at": at for side, at in zip(sides, self.span_starts.get(name, ()), strict=False)}
        return row | {name: text for name, text in self.extra.items() if name not in row}


class Pairs(Items[Pair]):
    """Minimal pairs. Index by position, slice or mask; `filter` by column; join with `+`."""

    @checked()
    def __init__(self, items: Iterable[Pair] = ()) -> None:
        super().__init__(items)

    def to_frame(self) -> pd.DataFrame:
        """A row an item, in the columns of the file format."""
        return pd.DataFrame(with_every_join([pair.record() for pair in self]))

    def _file_records(self) -> list[dict[str, Any]]:
        def shape(pair: Pair) -> tuple[object, ...]:
            return pair.kind, set(pair.record()) - {"join", *pair.extra}

        if other := next((pair for pair in self if shape(pair) != shape(self[0])), None):
            raise InputError(
                f'The pairs "{self[0].id}" and "{other.id}" need different columns. Save them in separate files.'
            )
        records = with_every_join(super()._file_records())
        for pair, record in zip(self, records, strict=True):
            # Running text is easier to edit in a spreadsheet than a JSON array.
            plain = not pair.roles and not any(END_OF_TURN in turn or _reads_as_list(turn) for turn in pair.context)
            if pair.kind == "dialogue" and plain:
                record["context"] = f" {END_OF_TURN} ".join(pair.context)
        return records


def mark_in(pair: Pair) -> str | None:
    """Find a linguist's mark in a pair: a sign of how acceptable a version is, or slashes between regions."""
    if pair.kind == "dialogue" or pair.clean_ids:
        return None
    return sign_between_versions(pair) or _mark_on_both_sides(pair)


def sign_between_versions(pair: Pair) -> str | None:
    """Find a sign that tells the sides apart, or the foil from the answer. That of a comment is in all of them."""
    sides = (pair.clean, pair.corrupt)
    if pair.kind == "prompt":
        endings = (*pair.answers[:1], *pair.foils[:1])
        found = [notation.sign_in(f"{side} {ending}") for side in sides for ending in endings]
        signs = [sign if sign and notation.is_star(sign) else None for sign in found]
    else:
        signs = [notation.sign_in(side, spaced=True) for side in sides]
    return next(filter(None, signs)) if len(set(signs)) > 1 else None


def _mark_on_both_sides(pair: Pair) -> str | None:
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


def turns_before(pair: Pair) -> list[tuple[str, str]]:
    """List each role and text before the utterance, from the system message on."""
    turns = zip(pair.roles or alternating_roles(len(pair.context)), pair.context, strict=True)
    return [*[("system", pair.system_message)] * bool(pair.system_message), *turns]


def alternating_roles(count: int) -> tuple[str, ...]:
    """The utterance is the user's, and the turns before it alternate backwards."""
    return tuple("assistant" if (count - index) % 2 else "user" for index in range(count))


def trimmed(answer: str) -> str:
    """An answer without its outer spaces, unless it is nothing else. Line breaks stay."""
    return answer if answer.isspace() else re.sub(r"\A[^\S\n]+|[^\S\n]+\Z", "", answer)


def _reads_as_list(text: str) -> bool:
    return text.lstrip().startswith("[")


def occurrences(text: str, part: str) -> list[tuple[int, int]]:
    """Where `part` stands in `text`: as whole words if it ever does, otherwise anywhere."""
    if not part:
        return []
    text, pattern = text.translate(STRAIGHT_QUOTES), re.escape(part.translate(STRAIGHT_QUOTES))
    anywhere = [found.span(1) for found in re.finditer(f"(?=({pattern}))", text)]
    return [span for span in anywhere if not any(_inside_word(text, edge) for edge in span)] or anywhere


def _inside_word(text: str, edge: int) -> bool:
    return 0 < edge < len(text) and text[edge - 1 : edge + 1].isalnum()


def locate(text: str, part: str) -> tuple[int, int] | None:
    """The character range of a named span: its first place in the text, whole words preferred."""
    return next(iter(occurrences(text, part)), None)
