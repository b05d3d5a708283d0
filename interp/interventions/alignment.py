"""A pair as tokens: its spans, which tokens are partners, and what `at` selects."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property

from interp.backend.rendering import Text, render
from interp.engine.runner import Runner
from interp.errors import InputError, warn
from interp.stimuli.pairs import SIDES, Pair

At = str | int


def other(side: str) -> str:
    return "corrupt" if side == "clean" else "clean"


def common_ends(first: Sequence[int], second: Sequence[int]) -> tuple[int, int]:
    """The length of the longest common start, and then of the longest common end of the rest."""
    shorter = min(len(first), len(second))
    prefix = next((i for i in range(shorter) if first[i] != second[i]), shorter)
    suffix = next((i for i in range(shorter - prefix) if first[-1 - i] != second[-1 - i]), shorter - prefix)
    return prefix, suffix


def align(first: Sequence[int], second: Sequence[int]) -> list[tuple[int, int]]:
    """Partners by index: the common start from the left, and everything else from the right."""
    prefix, _ = common_ends(first, second)
    rest = min(len(first), len(second)) - prefix
    return [(i, i) for i in range(prefix)] + [(len(first) - i, len(second) - i) for i in range(rest, 0, -1)]


@contextmanager
def naming(where: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{where}: {error}") from None


@dataclass(frozen=True, eq=False)
class Aligned:
    """`prefix` and `suffix` count the tokens that both texts start and end with."""

    pair: Pair
    texts: dict[str, Text]
    prefix: int
    suffix: int
    open_ended: bool = False

    @property
    def id(self) -> str:
        return self.pair.id

    @property
    def where(self) -> str:
        return self.pair.where or f"The pair {self.pair.id}"

    @property
    def size(self) -> int:
        return sum(len(text.ids) + sum(map(len, text.answers + text.foils)) for text in self.texts.values())

    @cached_property
    def spans(self) -> dict[str, dict[str, Sequence[int]]]:
        """Give the spans' positions, by side and then by name.

        The answer and the foil, which follow the text, are not among them.
        """
        found = {}
        for side, text in self.texts.items():
            end = len(text.ids)
            shared = {
                "prefix": range(self.prefix),
                "edit": range(self.prefix, end - self.suffix),
                "suffix": range(end - self.suffix, end),
            }
            found[side] = {**text.spans, **shared}
        return found

    def place(self, side: str, position: int) -> tuple[str, str]:
        """The most specific span that holds a token, and whether the token is its first, middle or last."""
        spans = self.spans[side]
        name = next(n for n in (*self.pair.spans, *spans) if n != "full" and position in spans[n])
        return name, {spans[name][0]: "first", spans[name][-1]: "last"}.get(position, "middle")

    def anchors(self, side: str) -> dict[int, list[str]]:
        """List, by position, each `at` that selects that token alone, and so names the same place in any item."""
        spans = self.spans[side]
        named = (*self.pair.spans, *(name for name in ("utterance", "edit") if name in spans))
        ats = ["last", *(f"{name}:{end}" for name in named for end in ("last", "first")), "suffix:first"]
        found: dict[int, list[str]] = {}
        for at in (*ats, *["context:last", "context:first"] * ("context" in spans)):
            with suppress(InputError):
                found.setdefault(self.positions(at, side)[0], []).append(at)
        return found

    def scored(self, side: str) -> Sequence[int]:
        """The positions whose tokens the metric scores, for pairs without an answer."""
        if self.pair.kind == "dialogue":
            if not self.pair.followup:
                raise InputError("there is no follow-up to measure a patch on. Add a followup column.")
            return self.spans[side]["followup"]
        if self.pair.single:
            raise InputError('a text alone has no token to score. Add an answer column, or use metric="kl".')
        suffix = self.spans[side]["suffix"]
        if not suffix or suffix[0] == 0:
            raise InputError(
                "no token follows the edit, so a patch has nothing to be measured on. "
                "Cut both texts before the words to predict, and give those in an answer column."
            )
        return suffix

    @property
    def is_bare(self) -> bool:
        """Whether it is one text with nothing to be read after it."""
        return self.pair.single and self.pair.kind == "sentence"

    def last(self, side: str) -> int:
        is_one_text = self.pair.kind == "sentence" and self.pair.clean == self.pair.corrupt and not self.suffix
        if self.pair.kind == "prompt" or self.open_ended or is_one_text:
            return len(self.texts[side].ids) - 1
        return self.scored(side)[0] - 1

    def positions(self, at: At, side: str) -> Sequence[int]:
        """What `at` selects in one text, taken alone."""
        if isinstance(at, int):
            if not 0 <= at < len(self.texts[side].ids):
                raise InputError(f"position {at} is outside the {side} text's {len(self.texts[side].ids)} tokens.")
            return [at]
        if at in ("each", "all"):
            return range(self.last(side) + 1)
        if at == "last":
            return [self.last(side)]
        name, colon, end = at.partition(":")
        if name in ("answer", "foil") and self.pair.kind == "prompt":
            raise InputError(f'the {name} is what a patch is measured on. Patch at "last", just before it.')
        if name not in self.spans[side] or (colon and end not in ("first", "last")):
            raise InputError(
                f'unknown position "{at}". Use each, all, last, SPAN, SPAN:first or SPAN:last, '
                f"with one of the spans {', '.join(self.spans[side])}."
            )
        span = self.spans[side][name]
        if not span:
            remedy = 'For the token after a deletion, use "suffix:first".' if name == "edit" else "Use another."
            raise InputError(f'the span "{name}" is empty in the {side} text. {remedy}')
        return {"first": span[:1], "last": span[-1:]}.get(end, span)

    @cached_property
    def _partners(self) -> list[tuple[int, int]]:
        return align(self.texts["clean"].ids, self.texts["corrupt"].ids)

    def all_partners(self, into: str) -> dict[int, int]:
        """Map positions in the text `into` to their partners in the other."""
        return dict(self._partners) if into == "clean" else {b: a for a, b in self._partners}

    def partners(self, at: At, into: str) -> dict[int, int]:
        """Map the positions that `at` selects in the text `into` to their partners."""
        if (at, into) not in self._selected:
            self._selected[at, into] = self._select(at, into)
        return self._selected[at, into]

    @cached_property
    def _selected(self) -> dict[tuple[At, str], dict[int, int]]:
        return {}

    def _select(self, at: At, into: str) -> dict[int, int]:
        targets = self.positions(at, into)
        if isinstance(at, int):
            if at not in (everywhere := self.all_partners(into)):
                raise InputError(f"position {at} of the {into} text has no partner in the other text.")
            return {at: everywhere[at]}
        if at in ("each", "all"):
            sources = self.positions(at, other(into))
            return {t: s for t, s in self.all_partners(into).items() if t in targets and s in sources}
        return self.partners_at(at, into, at)

    def partners_at(self, at: At, into: str, source_at: At) -> dict[int, int]:
        """Map the tokens that `at` selects to those that `source_at` selects in the other text."""
        targets, sources = self.positions(at, into), self.positions(source_at, other(into))
        if isinstance(source_at, int) or source_at == "last" or ":" in source_at:
            return dict.fromkeys(targets, sources[0])
        own, donor = self.texts[into].ids, self.texts[other(into)].ids
        return {targets[t]: sources[s] for t, s in align([own[p] for p in targets], [donor[p] for p in sources])}

    def pairs_unlike_tokens(self, at: At) -> bool:
        """Whether `SPAN:last` pairs two different tokens, in a span that was not meant to differ."""
        name, _, end = str(at).partition(":")
        if end != "last" or name == "edit" or name in self.pair.spans:
            return False
        return len({self.texts[side].ids[self.positions(at, side)[0]] for side in SIDES}) == 2


def warn_about(items: Sequence[Aligned], problem: str) -> None:
    if items:
        more = f" (and {len(items) - 1} more)" if len(items) > 1 else ""
        warn(f"{items[0].pair.where}{more}: {problem}")


def require_both_sides(pairs: Iterable[Pair], purpose: str, remedy: str = "") -> None:
    if single := next((pair for pair in pairs if pair.single), None):
        raise InputError(
            f"{single.where}: there is no corrupt text, which {purpose} needs. "
            f'Add a column "corrupt", or map yours with columns={remedy}.'
        )


def tokenise(runner: Runner, pairs: Sequence[Pair], *, open_ended: bool = False, scored: bool = True) -> list[Aligned]:
    """Render and check every pair, so that a mistake shows before any long work."""
    items = []
    for pair in pairs:
        with naming(pair.where):
            clean = render(runner.tokenizer, pair, "clean", open_ended=open_ended)
            corrupt = clean if pair.single else render(runner.tokenizer, pair, "corrupt", open_ended=open_ended)
        texts = {"clean": clean, "corrupt": corrupt}
        for text in texts.values():
            runner.require_fits(text.longest, pair.where)
        items.append(Aligned(pair, texts, *common_ends(texts["clean"].ids, texts["corrupt"].ids), open_ended))
    warn_about(
        [item for item in items if item.prefix == 0 and scored and not open_ended],
        "the texts differ in their first token, which has no score because no BOS comes before it.",
    )
    changed: dict[str, list[Aligned]] = {}
    for item in items:
        for change in dict.fromkeys(change for text in item.texts.values() for change in text.changes):
            changed.setdefault(change, []).append(item)
    for change, own in changed.items():
        warn_about(own, change)
    warn_about(
        [i for i in items if i.pair.clean != i.pair.corrupt and i.texts["clean"].ids == i.texts["corrupt"].ids],
        "clean and corrupt are typed differently, but the model reads the same tokens.",
    )
    return items
