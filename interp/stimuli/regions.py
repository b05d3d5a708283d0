"""Texts in pieces: the regions of an experiment's sentences, or the words of running text.

An *item* comes in several *conditions*, and a `Passage` is one item in one condition. It is made of *pieces*, which are
the rows of the input. A *region* is one or more pieces in a row that have the same name:

    item 1, condition "comma":   While the man hunted, | the deer | ran
    regions:                     start                 | noun     | verb
"""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import takewhile
from typing import Any, Self

from interp.arguments import checked
from interp.errors import InputError, warn
from interp.stimuli import notation
from interp.stimuli.items import Items, Range, first_few
from interp.stimuli.pairs import RESERVED_SPANS, Pair, Pairs

_AS_TYPED = 'read the input first with read_regions and join=" ", which takes every text as it is typed.'


@dataclass(frozen=True)
class Piece:
    """A word or region, from the row number `row` of the input. `join` goes before it, unless it is empty or first.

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
    """One item in one condition. `predictions` are its SyntaxGym suite's formulas. The last fields are as in `Pair`."""

    suite: str
    item: str
    condition: str
    group: str
    pieces: tuple[Piece, ...]
    predictions: tuple[str, ...] = ()
    where: str = field(default="", compare=False, repr=False)
    numbered: bool = field(default=False, compare=False, repr=False)
    read_as: Mapping[str, str] = field(default_factory=dict, compare=False, repr=False)
    unused: tuple[str, ...] = field(default=(), compare=False, repr=False)

    @property
    def id(self) -> str:
        return "/".join(filter(None, (self.suite, self.item, self.condition)))

    @cached_property
    def extra(self) -> Mapping[str, str]:
        """The columns that are the same in all its rows."""
        first, *rest = (piece.cells for piece in self.pieces)
        columns = [column for column in first if column not in ("id", "group", "text", "region", "join")]
        return {column: first[column] for column in columns if all(row.get(column) == first[column] for row in rest)}

    @cached_property
    def ranges(self) -> list[Range]:
        """Each piece's characters in `text`."""
        ranges, end = [], 0
        for piece in self.pieces:
            start = end + len(piece.join) if end and piece.text else end
            end = start + len(piece.text)
            ranges.append((start, end))
        return ranges

    @cached_property
    def text(self) -> str:
        filled = [piece for piece in self.pieces if piece.text]
        return "".join(piece.join + piece.text if index else piece.text for index, piece in enumerate(filled))

    @cached_property
    def regions(self) -> dict[str, Range]:
        """Each region's characters in `text`, in order."""
        regions: dict[str, Range] = {}
        for piece, (start, end) in zip(self.pieces, self.ranges, strict=True):
            if piece.region:
                first, last = regions.get(piece.region, (start, start))
                # A region starts with its first piece that is not empty.
                regions[piece.region] = (first if last > first else start), end
        return regions

    def record(self) -> dict[str, Any]:
        pieces = [[each.region, each.region_number, each.row, each.join, dict(each.cells)] for each in self.pieces]
        named = {"id": self.id, "group": self.group, "text": self.text}
        return {**self.extra, **named, "pieces": pieces, "predictions": list(self.predictions)}


class Regions(Items[Passage]):
    """Texts in pieces. Index by position, slice or mask; `filter` by column; join with `+`. A text stays whole."""

    def __add__(self, other: Items[Passage]) -> Self:
        if not isinstance(other, Regions):
            return NotImplemented
        if shared := sorted({passage.id for passage in self} & {passage.id for passage in other}):
            raise InputError(f'Both sets have the item "{shared[0]}". Give each file a column "suite".')
        offset = 1 + max((piece.row for passage in self for piece in passage.pieces), default=0)
        renumbered = [
            replace(passage, pieces=tuple(replace(piece, row=piece.row + offset) for piece in passage.pieces))
            for passage in other
        ]
        return type(self)([*self, *renumbered])

    def _records(self) -> list[dict[str, Any]]:
        pieces = sorted((piece for passage in self for piece in passage.pieces), key=lambda piece: piece.row)
        if self._needs_join_column():
            return [dict(piece.cells) | {"join": piece.join} for piece in pieces]
        return [dict(piece.cells) for piece in pieces]

    def _needs_join_column(self) -> bool:
        """Whether a file without a column `join` would be refused, or be read back as other texts."""
        for passage in self:
            usual_joins = notation.natural_joins([piece.text for piece in passage.pieces])
            if [piece.join for piece in passage.pieces[1:]] != usual_joins[1:]:
                return True
            if any("join" in piece.cells or notation.PLACEHOLDER.fullmatch(piece.text) for piece in passage.pieces):
                return True
        texts = [passage.text for passage in self]
        return bool(
            any(map(notation.has_joined_words, texts))
            or _find_ditto_blank(self)
            or notation.region_mark(texts, in_conditions=True)
            or notation.judgement(texts, in_conditions=True)
        )

    @checked()
    def to_pairs(self, clean: str, corrupt: str, measure: str | int) -> Pairs:
        """Make a prompt pair of two conditions of each item. Earlier regions become spans.

        Args:
            clean, corrupt: the conditions.
            measure: the region that is the answer, by name or number. The prompts end before it. If the conditions
                differ in this region in every item, the corrupt condition's words are the foil.
        """
        if clean == corrupt:
            raise InputError(f'clean and corrupt are both "{clean}". Name two conditions.')
        passages = in_conditions(self, [clean, corrupt])
        items = [(_CutPassage(first, measure), _CutPassage(second, measure)) for first, second in passages]
        differing = [first.passage for first, second in items if first.answer != second.answer]
        if 0 < len(differing) < len(items):
            warn(
                f"{differing[0].where}: in {len(differing)} of {len(items)} items the two conditions have other "
                "words in that region. The clean condition's are the answer on both sides."
            )
        has_foil = len(differing) == len(items)
        has_suites = len({passage.suite for passage in self}) > 1
        return Pairs(_pair(first, second, has_foil, has_suites) for first, second in items)


def as_single_texts(passages: Regions) -> Pairs:
    """Make an item of each text alone, with its regions as spans."""
    items = []
    for passage in passages:
        item = Pair(passage.id, passage.text, passage.text, passage.group, "sentence", extra=passage.extra, single=True)
        items.append(_with_regions(item, [passage, passage], [passage.regions, passage.regions]))
    return Pairs(items)


def region_numbers(passage: Passage) -> dict[str, int]:
    return {piece.region: piece.region_number for piece in passage.pieces if piece.region}


def region_named(numbers: Mapping[str, int], wanted: str | int, where: str) -> str:
    """Find the region that has this name, or else this name in any case, or else this number."""
    text = str(wanted).strip()
    for matches in (
        [name for name in numbers if name == text and isinstance(wanted, str)],
        [name for name in numbers if name.casefold() == text.casefold() and isinstance(wanted, str)],
        [name for name, number in numbers.items() if str(number) == text],
    ):
        if len(matches) == 1:
            return matches[0]
    raise InputError(f'{where}: there is no region "{wanted}". The regions are: {", ".join(numbers) or "none"}.')


def by_item(passages: Iterable[Passage]) -> dict[tuple[str, str], dict[str, Passage]]:
    """Sort passages by their suite and item, and then by their condition."""
    items: dict[tuple[str, str], dict[str, Passage]] = {}
    for passage in passages:
        items.setdefault((passage.suite, passage.item), {})[passage.condition] = passage
    return items


def _find_ditto_blank(passages: Iterable[Passage]) -> tuple[Passage, str] | None:
    """Find a passage and a region that may have been left blank to mean "the same as in the item's first row".

    Such a passage lacks the first or the last region of that row, and repeats none of its regions.
    """
    for conditions in by_item(passages).values():
        first, *others = conditions.values()
        above = {name: words for name, words in _words_by_region(first).items() if words}
        if len(above) < 2:
            continue
        first_region, *_, last_region = above
        for passage in others:
            here = _words_by_region(passage)
            blank = [name for name in (first_region, last_region) if here.get(name) == ""]
            if blank and not set(above.values()) & set(here.values()):
                return passage, blank[0]
    return None


def _words_by_region(passage: Passage) -> dict[str, str]:
    # Case and punctuation do not count, since a region gains a capital or a full stop when its neighbour is empty.
    texts = {name: passage.text[start:end].casefold() for name, (start, end) in passage.regions.items()}
    return {name: text.rstrip(".,!?") or text for name, text in texts.items()}


def require_conditions(passages: Sequence[Passage], conditions: Sequence[str]) -> None:
    known = list(dict.fromkeys(passage.condition for passage in passages))
    if unknown := [name for name in conditions if name not in known]:
        raise InputError(f'There is no condition "{unknown[0]}". The conditions are: {", ".join(known) or "none"}.')


def in_conditions(passages: Sequence[Passage], conditions: Sequence[str]) -> list[list[Passage]]:
    """Give each item's passages in these conditions. An item that lacks one is left out, with a warning."""
    require_conditions(passages, conditions)
    complete, lacking = [], []
    for suite_and_item, by_condition in by_item(passages).items():
        if set(conditions) <= set(by_condition):
            complete.append([by_condition[name] for name in conditions])
        else:
            lacking.append("/".join(filter(None, suite_and_item)))
    if lacking:
        problem = f"Of the conditions {', '.join(conditions)}, one is missing from the items {first_few(lacking, 20)}"
        if not complete:
            raise InputError(f"{problem}, which are all.")
        warn(f"{problem}, so {len(lacking)} of {len(lacking) + len(complete)} items are left out.")
    return complete


class _CutPassage:
    """A passage that is cut before the measured `region`. `text` is the prompt, and `answer` the region's words."""

    def __init__(self, passage: Passage, measure: str | int) -> None:
        region = region_named(region_numbers(passage), measure, passage.where)
        start, end = passage.regions[region]
        if start == end:
            raise InputError(f'{passage.where}: the region "{region}" is empty, so nothing can be measured there.')
        if start == 0:
            raise InputError(f'{passage.where}: nothing comes before the region "{region}", so there is no prompt.')
        self.passage, self.region = passage, region
        self.join = next(piece.join for piece in passage.pieces if piece.region == region and piece.text)
        self.text, self.answer = passage.text[: start - len(self.join)], passage.text[start:end]
        self.earlier_regions = dict(takewhile(lambda entry: entry[0] != region, passage.regions.items()))


def _pair(clean: _CutPassage, corrupt: _CutPassage, has_foil: bool, has_suites: bool) -> Pair:
    first, second = clean.passage, corrupt.passage
    if clean.join != corrupt.join:
        raise InputError(
            f'{first.where}: the region "{clean.region}" is joined in another way in "{second.condition}". '
            "If it starts with punctuation in one of them, move that to the end of the region before it."
        )
    pair = Pair(
        id=f"{first.suite}/{first.item}" if has_suites else first.item,
        clean=clean.text,
        corrupt=corrupt.text,
        group=first.group,
        kind="prompt",
        answers=(clean.answer,),
        foils=(corrupt.answer,) if has_foil else (),
        join=clean.join,
        extra={name: cell for name, cell in first.extra.items() if second.extra.get(name) == cell},
    )
    return _with_regions(pair, [first, second], [clean.earlier_regions, corrupt.earlier_regions])


def _with_regions(pair: Pair, sides: Sequence[Passage], regions_by_side: Sequence[Mapping[str, Range]]) -> Pair:
    """Give a pair these regions as its spans, and its clean side's origin. A region that one side lacks is empty."""
    spans: dict[str, Any] = {}
    starts: dict[str, Any] = {}
    for region in dict.fromkeys(name for regions in regions_by_side for name in regions):
        # The span's name must not have another meaning in at=.
        name = region.replace(":", " ")
        while name in (*RESERVED_SPANS, *spans) or name.isdigit():
            name = f"region_{name}"
        ranges = [regions.get(region, (0, 0)) for regions in regions_by_side]
        spans[name] = tuple(side.text[start:end] for side, (start, end) in zip(sides, ranges, strict=True))
        starts[name] = tuple(start if end > start else 0 for start, end in ranges)
    clean = sides[0]
    return replace(pair, spans=spans, span_starts=starts, where=clean.where, read_as=clean.read_as, unused=clean.unused)


def require_no_notation(passages: Sequence[Passage]) -> None:
    """Refuse marks, signs and placeholders that are meant for people. A model would read them."""
    texts = [passage.text for passage in passages]
    in_conditions = any(passage.condition for passage in passages)
    if mark := notation.region_mark(texts, in_conditions):
        passage = passages[mark.index]
        remedy = "remove it from the cells"
        if len(passage.pieces) == 1 or (passage.numbered and not passage.regions):
            remedy = f'read the input first with read_regions, and pass split="{mark.text}"'
        raise _mark_error(passage, f'"{passage.text[:60]}" has "{mark.text}" in it', f"divides regions, {remedy}")
    if sign := notation.judgement(texts, in_conditions):
        problem = f'"{texts[sign.index][:60]}" has "{sign.text}" before a word'
        raise _mark_error(passages[sign.index], problem, "says how acceptable the sentence is, remove it")
    if blank := _find_ditto_blank(passages):
        passage, region = blank
        raise InputError(
            f'{passage.where}: the region "{region}" is blank, so the model would read only "{passage.text[:60]}". '
            f"If blank means the same as above, fill in every row. If the region is empty, {_AS_TYPED}"
        )
    if not in_conditions:
        return
    for passage in passages:
        if notation.has_joined_words(passage.text):
            meaning = 'joins the words of a region, write spaces, put "/" between regions and pass split="/"'
            raise _mark_error(passage, f'"{passage.text[:60]}" has "_" between words', meaning)
        for piece in passage.pieces:
            if piece.region and notation.PLACEHOLDER.fullmatch(passage.text[slice(*passage.regions[piece.region])]):
                problem = f'the region "{piece.region}" is "{piece.text}"'
                raise _mark_error(passage, problem, "stands for an empty region, leave the cell empty")


def _mark_error(passage: Passage, problem: str, if_that: str) -> InputError:
    ways_out = f"If that {if_that}. If it is part of the text, {_AS_TYPED}"
    return InputError(f"{passage.where}: {problem}, which the model would read. {ways_out}")


def check_design(name: str, passages: Regions) -> None:
    """Check that ids are unique and that an item is in one group, and warn of items that lack a condition."""
    if twice := [id for id, count in Counter(passage.id for passage in passages).items() if count > 1]:
        raise InputError(f'{name}: two texts would both be called "{twice[0]}". Take the "/" out of the names.')
    suites_conditions = list(dict.fromkeys((passage.suite, passage.condition) for passage in passages))
    gaps = []
    for (suite, item), by_condition in by_item(passages).items():
        if len({passage.group for passage in by_condition.values()}) > 1:
            raise InputError(f'{name}: the conditions of item {item} are in several groups. Rename the column "group".')
        conditions = [condition for in_suite, condition in suites_conditions if in_suite == suite]
        if missing := [condition for condition in conditions if condition not in by_condition]:
            gaps.append(f"item {item} has no condition {' or '.join(missing)}")
    if gaps:
        _require_one_spelling(name, "item", [(text.suite, text.item, text.condition) for text in passages])
        _require_one_spelling(name, "condition", [(text.suite, text.condition, text.item) for text in passages])
        if len(gaps) > 5:
            gaps[5:] = [f"and {len(gaps) - 5} more items lack one"]
        warn(f"{name}: {'; '.join(gaps)}.")


def _require_one_spelling(name: str, role: str, labels: Sequence[tuple[str, str, str]]) -> None:
    """Refuse a slip such as "Comma" for "comma", which would split a text in two.

    `labels` has each passage's suite, its label in this `role`, and its other label: an item's condition, or a
    condition's item. Two spellings that occur with just the same other labels are meant to differ.
    """
    occurs_with: dict[tuple[str, str], set[str]] = {}
    for suite, label, other_label in labels:
        occurs_with.setdefault((suite, label), set()).add(other_label)
    spellings: dict[tuple[str, str], str] = {}
    for suite, label in occurs_with:
        first = spellings.setdefault((suite, unicodedata.normalize("NFKC", label).casefold().rstrip(".")), label)
        if occurs_with[suite, first] != occurs_with[suite, label]:
            raise InputError(f'{name} has both the {role} "{first}" and "{label}". Spell it in one way.')
