"""Texts in pieces: the regions of a design's conditions, or the words of running text."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import pandas as pd

from interp.arguments import checked
from interp.errors import InputError, warn
from interp.stimuli import notation
from interp.stimuli.items import Items
from interp.stimuli.pairs import BUILT_IN_SPANS, POSITIONS, Pair, Pairs

# No-break spaces join the words on both sides of them.
_WORD = re.compile(r"(\s*)(\S(?:\S|[\u00a0\u2007\u202f]+(?=\S))*)")


@dataclass(frozen=True)
class Piece:
    """One row of the input, which is its `row`-th. `join` goes before it, unless it is empty or the first.

    `region` is unique in its text: a name that comes again after others gets a number, as in "the (2)".
    """

    text: str
    join: str
    region: str
    region_number: int
    row: int
    cells: Mapping[str, str] = field(hash=False)


@dataclass(frozen=True)
class Passage:
    """One item in one condition. `predictions` are its suite's formulas."""

    suite: str
    item: str
    condition: str
    group: str
    pieces: tuple[Piece, ...]
    predictions: tuple[str, ...] = ()
    where: str = field(default="", compare=False, repr=False)
    numbered: bool = field(default=False, compare=False, repr=False)
    # From each header of the input to the role that it was read as, and the headers that had none.
    read_as: Mapping[str, str] = field(default_factory=dict, compare=False, repr=False)
    unused: tuple[str, ...] = field(default=(), compare=False, repr=False)

    @property
    def id(self) -> str:
        return "/".join(filter(None, (self.suite, self.item, self.condition)))

    @cached_property
    def extra(self) -> Mapping[str, str]:
        """The columns that are the same in all its rows."""
        first, *rest = (piece.cells for piece in self.pieces)
        own = ("id", "group", "text", "region", "join")
        return {n: cell for n, cell in first.items() if n not in own and all(row.get(n) == cell for row in rest)}

    @cached_property
    def _joined(self) -> tuple[str, list[tuple[int, int]]]:
        parts, ranges, end = [], [], 0
        for piece in self.pieces:
            parts += [join := piece.join if piece.text and end else "", piece.text]
            ranges.append((end + len(join), end := end + len(join) + len(piece.text)))
        return "".join(parts), ranges

    @property
    def text(self) -> str:
        return self._joined[0]

    @property
    def ranges(self) -> list[tuple[int, int]]:
        """Each piece's characters in `text`."""
        return self._joined[1]

    @cached_property
    def regions(self) -> dict[str, tuple[int, int]]:
        """Each region's characters in `text`, in order."""
        found: dict[str, tuple[int, int]] = {}
        for piece, (start, end) in zip(self.pieces, self.ranges, strict=True):
            first, last = found.get(piece.region, (start, start))
            found[piece.region] = (first if last > first else start), end
        return {name: places for name, places in found.items() if name}

    def record(self) -> dict[str, Any]:
        pieces = [[own.region, own.region_number, own.row, own.join, dict(own.cells)] for own in self.pieces]
        named = {"id": self.id, "group": self.group, "text": self.text}
        return {**self.extra, **named, "pieces": pieces, "predictions": list(self.predictions)}


class Regions(Items[Passage]):
    """Texts in pieces. Index by position, slice or mask; `filter` by column; join with `+`. A text stays whole."""

    def __add__(self, other: Items[Passage]) -> Self:
        if not isinstance(other, Regions):
            return NotImplemented
        if shared := sorted({text.id for text in self} & {text.id for text in other}):
            raise InputError(f'Both sets have the item "{shared[0]}". Give each file a column "suite".')
        rows = 1 + max((piece.row for text in self for piece in text.pieces), default=0)
        later = (replace(t, pieces=tuple(replace(own, row=own.row + rows) for own in t.pieces)) for t in other)
        return type(self)([*self, *later])

    def to_frame(self) -> pd.DataFrame:
        """A row a piece, in the input's order."""
        return pd.DataFrame(self._file_records())

    def _file_records(self) -> list[dict[str, Any]]:
        pieces = sorted((piece for text in self for piece in text.pieces), key=lambda piece: piece.row)
        if self._need_joins():
            return [dict(piece.cells) | {"join": piece.join} for piece in pieces]
        return [dict(piece.cells) for piece in pieces]

    def _need_joins(self) -> bool:
        """Whether a file of these texts needs a column `join` to be read back as the same texts."""
        for text in self:
            if [piece.join for piece in text.pieces][1:] != notation.natural_joins([p.text for p in text.pieces])[1:]:
                return True
            if any("join" in piece.cells or notation.is_placeholder(piece.text) for piece in text.pieces):
                return True
        strings = [text.text for text in self]
        if any(map(notation.has_joined_words, strings)) or left_blank(self):
            return True
        return bool(
            notation.region_mark(strings, in_conditions=True) or notation.judgement(strings, in_conditions=True)
        )

    @checked()
    def to_pairs(self, clean: str, corrupt: str, measure: str | int) -> Pairs:
        """For each item, two conditions up to the region `measure`, which is the answer. Earlier regions are spans.

        Where the two conditions differ in that region in every item, the corrupt one's is the foil.
        """
        if clean == corrupt:
            raise InputError(f'clean and corrupt are both "{clean}". Name two conditions.')
        couples = in_conditions(self, [clean, corrupt])
        names = [[region_named(region_numbers(text), measure, text.where) for text in both] for both in couples]
        words = [
            [_words(text, name) for text, name in zip(*own, strict=True)] for own in zip(couples, names, strict=True)
        ]
        differing = [both[0] for both, (first, second) in zip(couples, words, strict=True) if first != second]
        if 0 < len(differing) < len(couples):
            warn(
                f"{differing[0].where}: in {len(differing)} of {len(couples)} items the two conditions have other "
                "words in that region. The clean condition's are the answer on both sides."
            )
        several = len({text.suite for text in self}) > 1
        has_foil = len(differing) == len(couples)
        return Pairs(_pair(both, own, has_foil, several) for both, own in zip(couples, names, strict=True))


def as_single_texts(passages: Regions) -> Pairs:
    """Make an item of each text alone, with its regions as spans."""
    return Pairs(
        Pair(
            id=passage.id,
            clean=passage.text,
            corrupt=passage.text,
            group=passage.group,
            kind="sentence",
            **_spans([passage, passage], [passage.regions, passage.regions]),
            extra=passage.extra,
            where=passage.where,
            single=True,
            read_as=passage.read_as,
            unused=passage.unused,
        )
        for passage in passages
    )


def split_at_spaces(texts: Iterable[str]) -> Regions:
    passages, rows = [], 0
    for number, text in enumerate(texts, 1):
        if not (words := _WORD.findall(text.strip())):
            raise InputError(f"Text {number} is empty.")
        pieces = tuple(
            Piece(word, space, "", 0, row, {"item": str(number), "text": word})
            for row, (space, word) in enumerate(words, rows)
        )
        passages.append(Passage("", str(number), "", str(number), pieces, where=f"Text {number}", numbered=True))
        rows += len(pieces)
    return Regions(passages)


def region_numbers(text: Passage) -> dict[str, int]:
    return {piece.region: piece.region_number for piece in text.pieces if piece.region}


def region_named(numbers: Mapping[str, int], wanted: str | int, where: str) -> str:
    """Of regions with their numbers, the one that has this name, or else this name in any case, or this number."""
    text = str(wanted).strip()
    for matches in (
        [name for name in numbers if name == text and isinstance(wanted, str)],
        [name for name in numbers if name.casefold() == text.casefold() and isinstance(wanted, str)],
        [name for name, number in numbers.items() if str(number) == text],
    ):
        if len(matches) == 1:
            return matches[0]
    raise InputError(f'{where}: there is no region "{wanted}". The regions are: {", ".join(numbers) or "none"}.')


def by_item(texts: Iterable[Passage]) -> dict[tuple[str, str], dict[str, Passage]]:
    found: dict[tuple[str, str], dict[str, Passage]] = {}
    for text in texts:
        found.setdefault((text.suite, text.item), {})[text.condition] = text
    return found


def left_blank(texts: Iterable[Passage]) -> tuple[Passage, str] | None:
    """Find a text and a region that may be blank because it is the same as in the item's first row.

    Such a text lacks the start or the end of that row, and repeats none of its regions.
    """
    for conditions in by_item(texts).values():
        first, *others = conditions.values()
        above = {name: words for name, words in _texts_of_regions(first).items() if words}
        for text in others if len(above) > 1 else ():
            here = _texts_of_regions(text)
            names = list(above)
            blank = [name for name in (names[0], names[-1]) if here.get(name) == ""]
            if blank and not set(above.values()) & set(here.values()):
                return text, blank[0]
    return None


def _texts_of_regions(text: Passage) -> dict[str, str]:
    # A region gains a capital or a full stop when the one beside it is empty.
    typed = {name: text.text[start:end].casefold() for name, (start, end) in text.regions.items()}
    return {name: words.rstrip(".,!?") or words for name, words in typed.items()}


def require_conditions(texts: Sequence[Passage], conditions: Sequence[str]) -> None:
    known = list(dict.fromkeys(text.condition for text in texts))
    if unknown := [name for name in conditions if name not in known]:
        raise InputError(f'There is no condition "{unknown[0]}". The conditions are: {", ".join(known) or "none"}.')


def in_conditions(texts: Sequence[Passage], conditions: Sequence[str]) -> list[list[Passage]]:
    """Each item's texts in these conditions. An item that lacks one is named and left out."""
    require_conditions(texts, conditions)
    items = by_item(texts)
    if lacking := ["/".join(filter(None, key)) for key, own in items.items() if not set(conditions) <= set(own)]:
        problem = f"Of the conditions {', '.join(conditions)}, one is missing from the items {', '.join(lacking[:20])}"
        if len(lacking) == len(items):
            raise InputError(f"{problem}, which are all.")
        warn(f"{problem}{', …' * (len(lacking) > 20)}, so {len(lacking)} of {len(items)} items are left out.")
    return [[own[name] for name in conditions] for own in items.values() if set(conditions) <= set(own)]


def _words(text: Passage, region: str) -> str:
    start, end = text.regions[region]
    if start == end:
        raise InputError(f'{text.where}: the region "{region}" is empty, so nothing can be measured there.')
    if not start:
        raise InputError(f'{text.where}: nothing comes before the region "{region}", so there is no prompt.')
    return text.text[start:end]


def _pair(texts: Sequence[Passage], measured: Sequence[str], has_foil: bool, with_suite: bool) -> Pair:
    first, second = texts
    earlier = [
        dict(list(t.regions.items())[: list(t.regions).index(name)]) for t, name in zip(texts, measured, strict=True)
    ]
    joins = [
        next(own.join for own in text.pieces if own.region == name and own.text)
        for text, name in zip(texts, measured, strict=True)
    ]
    clean, corrupt = (
        text.text[: text.regions[name][0] - len(join)] for text, name, join in zip(texts, measured, joins, strict=True)
    )
    if joins[0] != joins[1]:
        raise InputError(
            f'{first.where}: the region "{measured[0]}" is joined in another way in "{second.condition}". '
            "If it starts with punctuation in one of them, move that to the end of the region before it."
        )
    return Pair(
        f"{first.suite}/{first.item}" if with_suite else first.item,
        clean,
        corrupt,
        first.group,
        "prompt",
        answers=(_words(first, measured[0]),),
        foils=(_words(second, measured[1]),) * has_foil,
        join=joins[0],
        **_spans(texts, earlier),
        extra={name: cell for name, cell in first.extra.items() if second.extra.get(name) == cell},
        where=first.where,
        read_as=first.read_as,
        unused=first.unused,
    )


def _spans(texts: Sequence[Passage], regions: Sequence[Mapping[str, tuple[int, int]]]) -> dict[str, Any]:
    """A pair's `spans` and `span_starts`. A region that one side lacks is empty there."""
    spans: dict[str, tuple[str, ...]] = {}
    starts: dict[str, tuple[int, ...]] = {}
    for region in dict.fromkeys(name for own in regions for name in own):
        name = region.replace(":", " ")
        while name in (*BUILT_IN_SPANS, *POSITIONS, *spans) or name.isdigit():
            name = f"region_{name}"
        places = [own.get(region, (0, 0)) for own in regions]
        spans[name] = tuple(text.text[start:end] for text, (start, end) in zip(texts, places, strict=True))
        starts[name] = tuple(start if end > start else 0 for start, end in places)
    return {"spans": spans, "span_starts": starts}
