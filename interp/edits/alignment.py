"""A pair as tokens: its spans, which tokens are partners, and what `at` selects."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property

from interp.backend.rendering import Text, render
from interp.edits.branches import Branches, starts_with_lone_space
from interp.edits.options import At
from interp.engine.runner import Runner
from interp.errors import InputError, warn
from interp.stimuli.pairs import SIDES, Pair

# The forms of `at` that select tokens in every answer and foil.
IN_ANSWERS = ("all", "answer", "answer:first")


def other_side(side: str) -> str:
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
    """A pair with both of its texts tokenised.

    `prefix` and `suffix` count the tokens that both texts start and end with. If it is `open_ended`, nothing is
    scored, so "last" is the end of the text. `lone_spaces` has the sides whose answers and foils all start with a
    token that is only a space.
    """

    pair: Pair
    texts: dict[str, Text]
    prefix: int
    suffix: int
    open_ended: bool = False
    lone_spaces: frozenset[str] = frozenset()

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
            found[side] = {**text.spans, **{name: shared[name] for name in shared if name not in text.spans}}
        return found

    @cached_property
    def branches(self) -> dict[str, Branches]:
        """By side, the tokens of the answers and foils."""
        return {side: Branches(text) for side, text in self.texts.items()}

    def blank(self, side: str) -> Sequence[int]:
        """The positions of the masks that a masked model fills in, if the text has any."""
        return () if "blank" in self.pair.spans else self.spans[side].get("blank", ())

    def place(self, side: str, position: int) -> tuple[str, str]:
        """The most specific span that holds a token, and whether the token is its first, middle or last."""
        if self.branches[side].holds(position):
            return "answer", "first"
        spans = self.spans[side]
        name = next(n for n in (*self.pair.spans, *spans) if n != "full" and position in spans[n])
        return name, {spans[name][0]: "first", spans[name][-1]: "last"}.get(position, "middle")

    def anchors(self, side: str) -> dict[int, list[str]]:
        """List, by position, each `at` that selects that token alone, and so names the same place in any item."""
        spans = self.spans[side]
        named = (*self.pair.spans, *(name for name in ("utterance", "edit") if name in spans))
        ats = ["last", *(f"{name}:{end}" for name in named for end in ("last", "first")), "suffix:first"]
        if "context" in spans:
            ats += ["context:last", "context:first"]
        found: dict[int, list[str]] = {}
        for at in ats:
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
        """The position of the token that predicts the answer, or the first of the tokens that are scored."""
        if blank := self.blank(side):
            return blank[0]
        return self._prompt(side)[-1] + (1 if side in self.lone_spaces else 0)

    def _prompt(self, side: str) -> range:
        """The positions before the tokens that are scored."""
        is_one_text = self.pair.kind == "sentence" and self.pair.clean == self.pair.corrupt and not self.suffix
        if self.pair.kind == "prompt" or self.open_ended or is_one_text or self.blank(side):
            return range(len(self.texts[side].ids))
        return range(self.scored(side)[0])

    def positions(self, at: At, side: str) -> Sequence[int]:
        """List what `at` selects in one text, taken alone. A token of an answer or a foil is given by its node."""
        if isinstance(at, int):
            count = len(self.texts[side].ids) + (1 if side in self.lone_spaces else 0)
            if not -count <= at < count:
                raise InputError(f"position {at} is outside the {side} text's {count} tokens.")
            return [at % count]
        if at == "last":
            return [self.last(side)]
        if self.blank(side) and at in ("each", "all"):
            return self._prompt(side)
        if at == "each":
            return range(self.last(side) + 1)
        if at == "all":
            return range(len(self._prompt(side)) + len(self.branches[side].nodes))
        name, colon, end = at.partition(":")
        spans = self.spans[side]
        if name in ("answer", "foil") and name not in spans and self.pair.kind == "prompt":
            return self._in_answers(at, side)
        if (name not in spans and name != "prompt") or (colon and end not in ("first", "last")):
            answer = "answer, " if self.pair.kind == "prompt" else ""
            raise InputError(
                f'unknown position "{at}". Use each, all, prompt, {answer}last, a number, SPAN, SPAN:first or '
                f"SPAN:last, with one of the spans {', '.join(spans)}."
            )
        span = spans[name] if name in spans else self._prompt(side)
        if not span:
            remedy = 'For the token after a deletion, use "suffix:first".' if name == "edit" else "Use another."
            raise InputError(f'the span "{name}" is empty in the {side} text. {remedy}')
        return {"first": span[:1], "last": span[-1:]}.get(end, span)

    def _in_answers(self, at: str, side: str) -> list[int]:
        branches = self.branches[side]
        if self.open_ended:
            raise InputError(
                f'this call runs the prompt alone, so "{at}" selects no token. Use "last". '
                'To edit the tokens that a model writes, use steps="every".'
            )
        if at == "answer":
            return branches.nodes
        if at == "answer:first":
            return [node for node in branches.nodes if branches.position(node) == len(self.texts[side].ids)]
        if at == "answer:last":
            raise InputError(
                'nothing is scored after the answer\'s last token, so an edit there has no effect. Use "answer" '
                'for the tokens before it, or "last" for the token that predicts the answer.'
            )
        raise InputError(
            f'"{at}" cannot be edited. Use "answer" or "answer:first", which edit the answer and the foil alike.'
        )

    def tokens_among(self, nodes: Iterable[int], side: str) -> dict[str, list[int]]:
        """Say which tokens of the "text", the first "answer" and the first "foil" are among these nodes.

        Each of the three is counted from its first token.
        """
        text, chosen = self.texts[side], set(nodes)
        found = {"text": sorted(node for node in chosen if node < len(text.ids))}
        for name, options in (("answer", text.answers), ("foil", text.foils)):
            path = self.branches[side].along(options[0]) if options else []
            found[name] = [index for index, node in enumerate(path) if node in chosen]
        return found

    @cached_property
    def _partners(self) -> list[tuple[int, int]]:
        return align(self.texts["clean"].ids, self.texts["corrupt"].ids)

    def all_partners(self, into: str) -> dict[int, int]:
        """Map positions in the text `into` to their partners in the other. The answers are left out."""
        return dict(self._partners) if into == "clean" else {b: a for a, b in self._partners}

    def answer_partners(self, into: str) -> dict[int, int]:
        """Map the nodes of each answer and foil on the side `into` to those of the same one on the other side."""
        ours, theirs, found = self.texts[into], self.texts[other_side(into)], {}
        both = [*zip(ours.answers, theirs.answers, strict=False), *zip(ours.foils, theirs.foils, strict=False)]
        for tokens, their_tokens in both:
            targets, sources = self.branches[into].along(tokens), self.branches[other_side(into)].along(their_tokens)
            for target, source in align(tokens, their_tokens):
                if target < len(targets) and source < len(sources) and targets[target] not in found:
                    found[targets[target]] = sources[source]
        return dict(sorted(found.items()))

    def partners(self, at: At, into: str) -> dict[int, int]:
        """Map the nodes that `at` selects in the text `into` to their partners."""
        if (at, into) not in self._selected:
            self._selected[at, into] = self._select(at, into)
        return self._selected[at, into]

    @cached_property
    def _selected(self) -> dict[tuple[At, str], dict[int, int]]:
        return {}

    def _select(self, at: At, into: str) -> dict[int, int]:
        targets = self.positions(at, into)
        by_index = at in ("each", *IN_ANSWERS) or (at == "prompt" and at not in self.pair.spans)
        if not by_index and not isinstance(at, int):
            return self.partners_at(at, into, at)
        everywhere = self.all_partners(into) | self.answer_partners(into)
        if isinstance(at, int):
            if targets[0] not in everywhere:
                raise InputError(f"position {at} of the {into} text has no partner in the other text.")
            return {targets[0]: everywhere[targets[0]]}
        sources = self.positions(at, other_side(into))
        return {target: source for target, source in everywhere.items() if target in targets and source in sources}

    def partners_at(self, at: At, into: str, source_at: At) -> dict[int, int]:
        """Map the tokens that `at` selects to those that `source_at` selects in the other text."""
        targets, sources = self.positions(at, into), self.positions(source_at, other_side(into))
        if source_at not in IN_ANSWERS and (isinstance(source_at, int) or source_at == "last" or ":" in source_at):
            return dict.fromkeys(targets, sources[0])
        if source_at in ("answer", "answer:first") and at not in IN_ANSWERS:
            raise InputError(f'the source "{source_at}" gives values only to the answer. Patch at="answer".')
        if at in ("answer", "answer:first") and source_at not in IN_ANSWERS:
            raise InputError(
                f'the answer has no partners in "{source_at}". Give the source one token, such as "{source_at}:last".'
            )
        in_answers = {}
        if at in ("each", *IN_ANSWERS):
            # The prompt's tokens are aligned with the prompt's, and the answers' with the answers'.
            in_answers = {t: s for t, s in self.answer_partners(into).items() if t in targets and s in sources}
            targets = [node for node in targets if not self.branches[into].holds(node)]
            sources = [node for node in sources if not self.branches[other_side(into)].holds(node)]
        elif source_at == "all":
            sources = self.positions("each", other_side(into))
        ours, theirs = self._tokens(targets, into), self._tokens(sources, other_side(into))
        return {targets[t]: sources[s] for t, s in align(ours, theirs)} | in_answers

    def _tokens(self, positions: Iterable[int], side: str) -> list[int]:
        text = self.texts[side]
        ids = text.ids + text.answers[0] if text.answers else text.ids
        return [ids[position] for position in positions]

    def key_partners(self, queries: Iterable[int], keys: At | None, into: str) -> dict[int, int]:
        """Map the positions of the `keys`, or of all that these queries see, to their partners' positions."""
        ours, theirs = self.branches[into], self.branches[other_side(into)]
        if keys is None:
            seen = ours.keys_seen_by(queries)
            nodes = self.all_partners(into) | self.answer_partners(into)
            nodes = {target: source for target, source in nodes.items() if ours.position(target) in seen}
        else:
            nodes = self.partners(keys, into)
        found = {(ours.position(target), theirs.position(source)) for target, source in nodes.items()}
        if len(dict(found)) < len(found):
            raise InputError(
                f"{self.where}: the answers are cut into other tokens on the two sides, so their attention weights "
                'have no partners. Use at="prompt".'
            )
        return dict(sorted(found))

    def pairs_unlike_tokens(self, at: At) -> bool:
        """Whether `SPAN:last` pairs two different tokens, in a span that was not meant to differ."""
        name, _, end = str(at).partition(":")
        if end != "last" or name in ("edit", "prompt") or name in self.pair.spans:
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
    """Render and check every pair, so that a mistake shows before any long work.

    If nothing is `scored`, a dialogue without a follow-up goes on to where the reply would start.
    """
    items = []
    for pair in pairs:
        is_open = open_ended or (not scored and pair.kind == "dialogue" and not pair.followup)
        with naming(pair.where):
            clean = render(runner.tokenizer, pair, "clean", open_ended=is_open)
            corrupt = clean if pair.single else render(runner.tokenizer, pair, "corrupt", open_ended=is_open)
        texts = {"clean": clean, "corrupt": corrupt}
        for text in texts.values():
            runner.require_fits(text.longest, pair.where)
        # A masked model predicts no token from the one before it, so it has no space to step over.
        sides = SIDES if runner.network.is_causal else ()
        lone_spaces = frozenset(side for side in sides if starts_with_lone_space(runner.tokenizer, texts[side]))
        items.append(Aligned(pair, texts, *common_ends(clean.ids, corrupt.ids), is_open, lone_spaces))
    warn_about(
        [item for item in items if item.prefix == 0 and scored and not open_ended],
        "the texts differ in their first token, which has no score because no BOS comes before it.",
    )
    changed: dict[str, list[Aligned]] = {}
    for item in items:
        for change in dict.fromkeys(change for text in item.texts.values() for change in text.changes):
            changed.setdefault(change, []).append(item)
    for change, affected in changed.items():
        warn_about(affected, change)
    warn_about(
        [i for i in items if i.pair.clean != i.pair.corrupt and i.texts["clean"].ids == i.texts["corrupt"].ids],
        "clean and corrupt are typed differently, but the model reads the same tokens.",
    )
    return items
