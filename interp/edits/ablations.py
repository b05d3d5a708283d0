"""What ablations take from the other pairs: a donor each, or their mean."""

from collections.abc import Iterable, Sequence
from itertools import product

import torch
from jaxtyping import Float
from torch import Tensor

from interp.backend.sites import Site
from interp.edits.alignment import IN_ANSWERS, Aligned
from interp.edits.metrics import tree_and_chains
from interp.edits.options import At
from interp.engine.batching import a_few_at_a_time, in_parts
from interp.engine.cells import Pass, Wanted
from interp.engine.features import read
from interp.engine.runner import Runner
from interp.seeds import stream


def slots_of(item: Aligned, at: At) -> dict[int, int]:
    """Give each node that `at` selects in the corrupt text a slot, which matches it with other texts' nodes.

    The text's first token is slot 0, and its others count 1, 2, ... from the end of the selection. The tokens of the
    answers and foils count -1, -2, ... from their start.
    """
    nodes = list(item.partners(at, "clean").values()) if isinstance(at, int) else item.positions(at, "corrupt")
    branches, slots = item.branches["corrupt"], {}
    in_answers = [node for node in nodes if at in IN_ANSWERS and branches.holds(node)]
    in_text = nodes[: len(nodes) - len(in_answers)]
    for index, node in enumerate(in_text):
        slots[node] = 0 if node == 0 else len(in_text) - index
    for node in in_answers:
        slots[node] = len(branches.text.ids) - 1 - branches.position(node)
    return slots


def stand_ins(donor: Aligned, at: At, wanted: Iterable[int]) -> dict[int, int]:
    """Give the donor's node for each of the slots that it can fill.

    The tokens of an answer or a foil take those of the donor's first answer. Where that is too short, they take the
    token that predicts its end, so that none is left unedited.
    """
    nodes = {slot: node for node, slot in slots_of(donor, at).items() if slot >= 0}
    if in_answers := [slot for slot in wanted if slot < 0]:
        text = donor.texts["corrupt"]
        answer = donor.branches["corrupt"].along(text.answers[0]) if text.answers else []
        path = [donor.positions("prompt", "corrupt")[-1], *answer]
        nodes |= {slot: path[min(-slot, len(path) - 1)] for slot in in_answers}
    return nodes


def with_keys(pattern: Float[Tensor, "... key"], count: int) -> Float[Tensor, "... key"]:
    """Add keys of no weight to a pattern, until it has at least so many."""
    return torch.nn.functional.pad(pattern, (0, max(count - pattern.shape[-1], 0)))


def draw_donors(items: Sequence[Aligned], seed: int) -> dict[str, Aligned]:
    groups: dict[str, list[Aligned]] = {}
    for item in sorted(items, key=lambda item: (item.pair.group, item.pair.id)):
        groups.setdefault(item.pair.group, []).append(item)
    members = list(groups.values())
    donors = {}
    for index, group in enumerate(members):
        for item in group:
            random = stream(seed, "resample", item.pair.id)
            chosen = members[(index + random.integers(1, len(members))) % len(members)]
            donors[item.pair.id] = chosen[random.integers(len(chosen))]
    return donors


def mean_activations(
    runner: Runner, items: Sequence[Aligned], sites: Sequence[Site], wanted: Wanted
) -> dict[Site, Tensor]:
    """Give each site's mean over the items, with all of its units and a row for each slot.

    The rows of the negative slots come last, so that any slot is its row's index.
    """
    sums: dict[Site, Tensor] = {}
    ats = {at: [site for site in sites if site.at == at] for at in {site.at for site in sites} if at is not None}
    counts: dict[At | None, Tensor] = {}
    for at in ats:
        used = {0, *(slot for item in items for slot in slots_of(item, at).values())}
        counts[at] = torch.zeros(max(used) - min(used) + 1)
    keys = max(item.texts["corrupt"].longest for item in items)

    def run(some: Sequence[Aligned]) -> list[tuple[Aligned, Pass]]:
        return list(
            zip(some, runner.passes([tree_and_chains(item, "corrupt")[0] for item in some], wanted), strict=True)
        )

    for passes in (part for some in a_few_at_a_time(items) for part in in_parts(run, runner, some)):
        for (item, corrupt), at in product(passes, ats):
            slot_of = slots_of(item, at)
            slots = torch.tensor(list(slot_of.values()), dtype=torch.long) % len(counts[at])
            # An item counts once in a slot, also where its answer and its foil each have a token there.
            shares = 1 / slots.bincount()[slots]
            counts[at][slots] += 1
            for site in ats[at]:
                values = read(corrupt.activations, site, list(slot_of)).float().cpu()
                if site.name == "pattern":
                    values = with_keys(values, keys)
                if site not in sums:
                    sums[site] = values.new_zeros(len(counts[at]), *values.shape[1:])
                sums[site].index_add_(0, slots, (values.movedim(0, -1) * shares).movedim(-1, 0))
    return {site: (total.movedim(0, -1) / counts[site.at].clamp(min=1)).movedim(-1, 0) for site, total in sums.items()}
