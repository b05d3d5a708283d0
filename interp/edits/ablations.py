"""Values that come from the other items' corrupt texts: their mean, or those of one item that is drawn at random.

Texts differ in length, so their tokens are matched by *slot*. A text's first token is slot 0. Its other selected tokens
count 1, 2, ... from the end of the selection, and the tokens of an answer or a foil count -1, -2, ... from its start:

    token   <bos>  The  code  is  4   2
    slot      0     3    2    1  -1  -2
"""

from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import TYPE_CHECKING, ClassVar, Self

import torch
from jaxtyping import Float
from torch import Tensor

from interp.backend.sites import Site
from interp.edits.alignment import IN_ANSWERS, Aligned
from interp.edits.options import At
from interp.edits.values import EditValues
from interp.engine.batching import a_few_at_a_time, in_parts
from interp.engine.cells import Edit, Pass, Wanted, read_site
from interp.engine.runner import Runner
from interp.errors import InputError
from interp.seeds import stream

if TYPE_CHECKING:
    from interp.edits.patching import Target


def slots_of(item: Aligned, at: At) -> dict[int, int]:
    """Give the slot of each node that `at` selects in the corrupt text."""
    nodes = list(item.partners(at, "clean").values()) if isinstance(at, int) else item.positions(at, "corrupt")
    branches, slots = item.branches["corrupt"], {}
    in_answers = [node for node in nodes if at in IN_ANSWERS and branches.holds(node)]
    in_text = nodes[: len(nodes) - len(in_answers)]
    for index, node in enumerate(in_text):
        slots[node] = 0 if node == 0 else len(in_text) - index
    for node in in_answers:
        slots[node] = branches.prompt_length - 1 - branches.position(node)
    return slots


class FromOtherItems(EditValues):
    name: ClassVar[str]

    def check(self, runner: Runner, items: Sequence[Aligned], sites: Sequence[Site], swept: bool) -> None:
        patterns = [site for site in sites if site.name == "pattern"]
        lengths = {len(text.ids) for item in items for text in item.texts.values()}
        # A lone space after only some of the prompts puts their last tokens at different positions.
        has_lone_space = {side in item.lone_spaces for item in items for side in item.texts}
        counts_from_last = any(site.at in ("last", "each") or str(site.at).startswith("-") for site in patterns)
        if (patterns and len(lengths) > 1) or (counts_from_last and len(has_lone_space) > 1):
            raise InputError(f"Patterns of texts of different lengths have no {self.name}. Use pair or zero.")

    @abstractmethod
    def _by_slot(self, target: "Target", site: Site, at: At, slots: Iterable[int]) -> tuple[Tensor, dict[int, int]]:
        """Give rows of values, and the row of each of these slots that has one."""

    def edit(self, target: "Target", site: Site, at: At, swept: bool) -> Edit:
        item, slot_of = target.item, slots_of(target.item, at)
        all_values, row_of_slot = self._by_slot(target, site, at, slot_of.values())
        partners = item.partners(at, target.into)
        nodes = [node for node, partner in partners.items() if slot_of[partner] in row_of_slot]
        values = all_values[[row_of_slot[slot_of[partners[node]]] for node in nodes]].to(target.device)
        if site.name != "pattern":
            return Edit.in_one_cell(site.name, site.layer, nodes, values)
        branches = item.branches[target.into]
        keys: Sequence[int] = branches.keys_seen_by(nodes)
        if site.keys is not None:
            keys = branches.positions(item.positions(site.keys, target.into))
        values = _pad_keys(values, max(keys, default=0) + 1)
        return Edit.in_one_cell(site.name, site.layer, nodes, values[..., list(keys)], keys=keys)


def _pad_keys(pattern: Float[Tensor, "... key"], count: int) -> Float[Tensor, "... key"]:
    """Append keys of no weight to a pattern, until it has at least `count`."""
    return torch.nn.functional.pad(pattern, (0, max(count - pattern.shape[-1], 0)))


@dataclass(frozen=True)
class Mean(FromOtherItems):
    name = "mean"
    # A site's means have a row for each slot. Those of the negative slots come last, so a slot is its row's index.
    means: Mapping[Site, Float[Tensor, "slot ..."]] = field(default_factory=dict, repr=False)

    def prepared(self, runner: Runner, items: Sequence[Aligned], sites: Sequence[Site], wanted: Wanted) -> Self:
        whole_sites = list(dict.fromkeys(replace(site, unit=None, keys=None) for site in sites))
        return replace(self, means=_mean_by_slot(runner, items, whole_sites, wanted))

    def _by_slot(self, target: "Target", site: Site, at: At, slots: Iterable[int]) -> tuple[Tensor, dict[int, int]]:
        return self.means[replace(site, unit=None, keys=None)], {slot: slot for slot in slots}


def _mean_by_slot(
    runner: Runner, items: Sequence[Aligned], sites: Sequence[Site], wanted: Wanted
) -> dict[Site, Tensor]:
    ats = {site.at for site in sites if site.at is not None}
    item_counts: dict[At | None, Float[Tensor, " slot"]] = {}
    for at in ats:
        used_slots = {0, *(slot for item in items for slot in slots_of(item, at).values())}
        item_counts[at] = torch.zeros(max(used_slots) - min(used_slots) + 1)
    n_keys = max(item.texts["corrupt"].longest for item in items)
    sums: dict[Site, Tensor] = {}

    def run(batch: Sequence[Aligned]) -> list[tuple[Aligned, Pass]]:
        passes = runner.passes([item.tree("corrupt") for item in batch], wanted)
        return list(zip(batch, passes, strict=True))

    def add_to_sums(item: Aligned, corrupt: Pass, at: At) -> None:
        slot_of = slots_of(item, at)
        slots = torch.tensor(list(slot_of.values()), dtype=torch.long) % len(item_counts[at])
        # An item counts once in a slot, even if its answer and its foil each have a token there.
        shares = 1 / slots.bincount()[slots]
        item_counts[at][slots] += 1
        for site in (site for site in sites if site.at == at):
            values = read_site(corrupt.activations, site, list(slot_of)).float().cpu()
            if site.name == "pattern":
                values = _pad_keys(values, n_keys)
            if site not in sums:
                sums[site] = values.new_zeros(len(item_counts[at]), *values.shape[1:])
            sums[site].index_add_(0, slots, (values.movedim(0, -1) * shares).movedim(-1, 0))

    for batch in a_few_at_a_time(items):
        for items_and_passes in in_parts(run, runner, batch):
            for (item, corrupt), at in product(items_and_passes, ats):
                add_to_sums(item, corrupt, at)
    return {
        site: (total.movedim(0, -1) / item_counts[site.at].clamp(min=1)).movedim(-1, 0) for site, total in sums.items()
    }


@dataclass(frozen=True)
class Resample(FromOtherItems):
    """Each item takes its values from a *donor*, which is an item of another group."""

    name = "resample"
    seed: int
    donors: Mapping[str, Aligned] = field(default_factory=dict, repr=False)

    def check(self, runner: Runner, items: Sequence[Aligned], sites: Sequence[Site], swept: bool) -> None:
        if len({item.pair.group for item in items}) < 2:
            raise InputError("Resampling takes another group's text, so it needs at least two groups.")
        super().check(runner, items, sites, swept)

    def prepared(self, runner: Runner, items: Sequence[Aligned], sites: Sequence[Site], wanted: Wanted) -> Self:
        return replace(self, donors=draw_donors(items, self.seed))

    def source_passes(self, runner: Runner, items: Sequence[Aligned], side: str, wanted: Wanted) -> list[Pass] | None:
        return runner.passes([self.donors[item.id].tree("corrupt") for item in items], wanted)

    def _by_slot(self, target: "Target", site: Site, at: At, slots: Iterable[int]) -> tuple[Tensor, dict[int, int]]:
        donor = self.donors[target.item.id]
        node_of_slot = {slot: node for node, slot in slots_of(donor, at).items() if slot >= 0}
        # An answer's or a foil's tokens take those of the donor's first answer. If that is too short, they take the
        # token that predicts its end, so that none of them is left unedited.
        if answer_slots := [slot for slot in slots if slot < 0]:
            answers = donor.texts["corrupt"].answers
            answer_nodes = donor.branches["corrupt"].along(answers[0]) if answers else []
            path = [donor.positions("prompt", "corrupt")[-1], *answer_nodes]
            node_of_slot |= {slot: path[min(-slot, len(path) - 1)] for slot in answer_slots}
        return read_site(target.source.activations, site), node_of_slot


def draw_donors(items: Sequence[Aligned], seed: int) -> dict[str, Aligned]:
    """Draw a donor for each item's id: first one of the other groups, and then one of that group's items."""
    by_group: dict[str, list[Aligned]] = {}
    for item in sorted(items, key=lambda item: (item.pair.group, item.pair.id)):
        by_group.setdefault(item.pair.group, []).append(item)
    groups = list(by_group.values())
    donors = {}
    for index, group in enumerate(groups):
        for item in group:
            random = stream(seed, "resample", item.pair.id)
            other_group = groups[(index + random.integers(1, len(groups))) % len(groups)]
            donors[item.pair.id] = other_group[random.integers(len(other_group))]
    return donors
