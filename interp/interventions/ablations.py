"""What ablations take from the other pairs: a donor each, or their mean."""

from collections.abc import Sequence
from itertools import product

import torch
from torch import Tensor

from interp.backend.sites import Site
from interp.engine.batching import a_few_at_a_time
from interp.engine.cells import Pass, Wanted
from interp.engine.features import read
from interp.engine.retries import in_parts
from interp.engine.runner import Runner
from interp.interventions.alignment import Aligned, At
from interp.interventions.metrics import tree_and_chains
from interp.seeds import stream


def slots_of(item: Aligned, at: At) -> dict[int, int]:
    """Match positions across corrupt texts: the first token is slot 0, and others count from the end."""
    positions = item.positions(item.all_partners("clean")[at] if isinstance(at, int) else at, "corrupt")
    from_the_end = range(len(positions), 0, -1)
    return {position: 0 if position == 0 else slot for position, slot in zip(positions, from_the_end, strict=True)}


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
    """Give each site's mean over the items, with all of its units and a row for each slot."""
    sums: dict[Site, Tensor] = {}
    ats = {at: [site for site in sites if site.at == at] for at in {site.at for site in sites} if at is not None}
    counts: dict[At | None, Tensor] = {
        at: torch.zeros(1 + max(max(slots_of(item, at).values()) for item in items)) for at in ats
    }

    def run(some: Sequence[Aligned]) -> list[tuple[Aligned, Pass]]:
        return list(
            zip(some, runner.passes([tree_and_chains(item, "corrupt")[0] for item in some], wanted), strict=True)
        )

    for passes in (part for some in a_few_at_a_time(items) for part in in_parts(run, runner, some)):
        for (item, corrupt), at in product(passes, ats):
            positions, slots = map(list, zip(*slots_of(item, at).items(), strict=True))
            counts[at][slots] += 1
            for site in ats[at]:
                values = read(corrupt.activations, site, positions).float().cpu()
                if site.name == "pattern":
                    values = values[..., : len(item.texts["corrupt"].ids)]
                if site not in sums:
                    sums[site] = values.new_zeros(len(counts[at]), *values.shape[1:])
                sums[site][slots] += values
    return {site: (total.movedim(0, -1) / counts[site.at].clamp(min=1)).movedim(-1, 0) for site, total in sums.items()}
