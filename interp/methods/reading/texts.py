"""The tokens that `top_examples`, `divergence` and `head_scores` read. For them, "all" includes a dialogue's reply."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from interp.edits.alignment import Aligned, naming, require_both_sides
from interp.edits.options import At
from interp.edits.read_items import tokenise_to_read
from interp.engine.runner import Runner
from interp.errors import InputError, warn
from interp.stimuli.pairs import Pair


@dataclass(frozen=True, slots=True)
class OfPair:
    """What a job keeps of one item. Chunks and messages name it by its `id` and `where`."""

    pair: Pair

    @property
    def id(self) -> str:
        return self.pair.id

    @property
    def where(self) -> str:
        return self.pair.where


def tokenise_side(
    runner: Runner, pairs: Sequence[Pair], at: At, side: str, sites: Iterable[str] = (), closed: bool = False
) -> list[Aligned]:
    if side == "corrupt":
        require_both_sides(pairs, 'side="corrupt"')
    return tokenise_to_read(runner, pairs, at, sites, closed=closed, with_answer=True)


def selected_positions(item: Aligned, at: At, side: str) -> Sequence[int]:
    if at in ("all", "each"):
        return range(len(item.texts[side].ids))
    with naming(item.where):
        return item.positions(at, side)


def report_left_out(left_out: Sequence[Pair], n_items: int, reason: str, remedy: str) -> None:
    """Warn of the items that can have no rows for this `reason`. If that is all of them, refuse the call."""
    if len(left_out) == n_items:
        raise InputError(f"In every item, {reason}. {remedy}")
    if left_out:
        more = f" (and {len(left_out) - 1:,} more)" if len(left_out) > 1 else ""
        warn(f"{left_out[0].where}{more}: {reason}, so the item is left out.")
