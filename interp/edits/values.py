"""Where an edit's values come from: a constant, another run, the items' mean, or one other item.

For the last two, the tokens of texts that differ in length are matched by *slot*. A text's first token is slot 0. Its
other selected tokens count 1, 2, ... from the end of the selection, and an answer's or a foil's -1, -2, ... from its
start:

    token   <bos>  The  code  is  4   2
    slot      0     3    2    1  -1  -2
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, compress
from typing import TYPE_CHECKING, ClassVar, Self

import torch
from jaxtyping import Float
from torch import Tensor

from interp.backend.arrays import Vectors, is_edited_by_unit
from interp.backend.network import Network
from interp.backend.sites import Site, in_encoder, kind_of
from interp.edits.alignment import Aligned, naming, require_both_sides, warn_about
from interp.edits.options import At
from interp.engine.batching import a_few_at_a_time, in_parts
from interp.engine.cells import Edit, Operation, Pass, Wanted, read_site
from interp.engine.route import locations_in
from interp.engine.runner import Runner
from interp.errors import InputError
from interp.seeds import stream

if TYPE_CHECKING:
    from interp.edits.patching import Target


class EditValues(ABC):
    """`check` and `prepared` are called once, `source_passes` for each batch of items, and `edit` for each item."""

    @property
    def arguments(self) -> dict[str, object]:
        """What a saved result records of them."""
        return {}

    def positions(self, item: Aligned, at: At, into: str) -> list[int]:
        """List the nodes that `at` selects in the edited text, which is that of the side `into`."""
        return list(item.partners(at, into))

    @abstractmethod
    def check(self, runner: Runner, items: Sequence[Aligned], sites: Sequence[Site], swept: bool) -> None:
        """Refuse before any work what could not be done. Each site has its `at`."""

    def prepared(self, runner: Runner, items: Sequence[Aligned], sites: Sequence[Site], wanted: Wanted) -> Self:
        """Give a copy that holds whatever it must first compute from all the items."""
        return self

    def source_passes(self, runner: Runner, items: Sequence[Aligned], side: str, wanted: Wanted) -> list[Pass] | None:
        """Give for each item the pass that its values come from, or None if that is its own pass of this `side`."""
        return None

    @abstractmethod
    def edit(self, target: "Target", site: Site, at: At, swept: bool) -> Edit:
        """Make the edit that sets every unit or feature of the site to these values, at the tokens `at`."""


class Constant(EditValues):
    """The user's vector for each site, times a `scale` if it has one. Without `vectors`, the values are zeros.

    They are the same for every token and item, so a token needs no partner in the other text.
    """

    def __init__(self, vectors: Vectors | None = None, scale: float | list[float] | None = None) -> None:
        self.vectors, self.scale = vectors, scale
        self._by_site: dict[tuple[Site, bool], Tensor] = {}

    @property
    def arguments(self) -> dict[str, object]:
        recorded = {"vector": self.vectors.digest if self.vectors else None, "times": self.scale}
        return {name: value for name, value in recorded.items() if value is not None}

    def for_site(self, network: Network, site: Site, swept: bool) -> Tensor:
        """Give one token's values, with every unit."""
        whole = network.shape(site)
        if self.vectors is None:
            return torch.zeros(()).expand(whole)
        if isinstance(self.scale, list):
            raise InputError("Several scales are for patch, steer, sweep and generate. Give Add one scale here.")
        if (site, swept) not in self._by_site:
            shapes = [whole[1:], whole] if is_edited_by_unit(site, swept) else [whole]
            expected = " or ".join(str(list(shape)) if shape else "[] (one number)" for shape in shapes)
            if () in shapes:
                shapes.append((1,))
            vector = self.vectors.checked_for_site(site, lambda shape: shape in shapes, expected).expand(whole)
            self._by_site[site, swept] = vector if self.scale is None else vector * self.scale
        return self._by_site[site, swept]

    def positions(self, item: Aligned, at: At, into: str) -> list[int]:
        return list(item.positions(at, into))

    def check(self, runner: Runner, items: Sequence[Aligned], sites: Sequence[Site], swept: bool) -> None:
        for site in sites:
            self.for_site(runner.network, site, swept)

    def edit(self, target: "Target", site: Site, at: At, swept: bool) -> Edit:
        network, nodes = target.network, self.positions(target.item.at_site(site.name), at, target.into)
        values = self.for_site(network, site, swept).to(target.device)
        values = values.expand(len(nodes), *values.shape)
        if not site.is_pattern:
            return Edit.in_one_cell(site.name, site.layer, nodes, values)
        attended = target.item.keys_at_site(site.name)
        branches = attended.branches[target.into]
        # A pattern takes no vector, so these are zeros.
        if site.keys is None:
            keys = branches.keys_seen_by(nodes)
            values = values[..., None].expand(-1, -1, len(keys))
            return Edit.in_one_cell(site.name, site.layer, nodes, values, keys=keys)
        # Zeroing only some keys hides them, so that the weights on the other keys still sum to 1.
        hidden = branches.keys(self.positions(attended, site.keys, target.into))
        sees_nothing = values.new_tensor(branches.sees_only(nodes, hidden))
        values = sees_nothing[:, None, None].expand(*values.shape, 1)
        operation = HideKeys(hidden, network.has_sinks, torch.finfo(network.dtype).tiny)
        return Edit.in_one_cell(site.name, site.layer, nodes, values, operation, keys=None)


@dataclass(frozen=True)
class HideKeys(Operation):
    """Give a pattern the weights that it would have if these keys were masked before the softmax.

    Its value for a query is 1 if that query then sees no key at all, and otherwise 0.
    """

    keys: Sequence[int]
    has_sinks: bool
    # The least positive number in the model's precision.
    least_weight: float

    def __call__(self, activation: Float[Tensor, "... key"], values: Tensor) -> Tensor:
        weights = activation.float()
        kept = weights.clone()
        kept[..., [key for key in self.keys if key < kept.shape[-1]]] = 0
        total = kept.sum(-1, keepdim=True)
        if self.has_sinks:
            total = total + (1 - weights.sum(-1, keepdim=True)).clamp(min=0)
        # If the other weights were all rounded to zero, their ratios are lost. The NaN has that refused later.
        is_lost = total < self.least_weight
        return torch.where(is_lost, torch.where(values > 0, 0, torch.nan), kept / total.masked_fill(is_lost, 1))


@dataclass(frozen=True)
class OtherRun(EditValues):
    """The activations of the pair's other text, or of a single text itself.

    The first three fields are those of the user's `Source`. Its model comes as a function, so that a worker can load
    it at first use. The values are put in place as they are, unless they are `for_function`.
    """

    model: Callable[[], Runner] | None = None
    layer: int | None = None
    at: At | None = None
    for_function: bool = False

    @property
    def is_mirrored(self) -> bool:
        """Whether the values come from the same layer and tokens of the same model."""
        return self.model is None and self.layer is None and self.at is None

    @property
    def spares_prefix(self) -> bool:
        """Whether the tokens that both texts start with are left out, because their values would not change."""
        return self.is_mirrored and not self.for_function

    def lacks_source(self, item: Aligned) -> bool:
        """Whether a function has no values for this item, because it is a single text and no `Source` was given."""
        return self.for_function and self.is_mirrored and item.pair.single

    @property
    def arguments(self) -> dict[str, object]:
        if self.is_mirrored:
            return {}
        source: dict[str, object] = {"layer": self.layer, "at": self.at}
        if self.model is None:
            return {"source": source}
        runner = self.model()
        identity = runner.identity()
        source |= {key: identity[key] for key in ("model", "weights", "dtype", "edits")}
        # The identity only samples the weights, and says nothing of hooks.
        return {"source_checksum": runner.checksum(), "source_hooks": runner.network.is_hooked, "source": source}

    def source_site(self, site: Site) -> Site:
        """Give the site whose values go to this one."""
        return site if self.layer is None else replace(site, layer=self.layer)

    def partners(self, item: Aligned, at: At, into: str) -> dict[int, int]:
        """Map each edited node to the node that its values come from."""
        return item.partners(at, into) if self.at is None else item.partners_at(at, into, self.at)

    def positions(self, item: Aligned, at: At, into: str) -> list[int]:
        return list(self.partners(item, at, into))

    def check(self, runner: Runner, items: Sequence[Aligned], sites: Sequence[Site], swept: bool) -> None:
        if self.spares_prefix:
            remedy = '. Single texts take a source, or an edit such as replace_with="zero"'
            require_both_sides((item.pair for item in items), "a patch from the other side", remedy)
        if self.at is not None and any(site.is_pattern for site in sites):
            raise InputError("A pattern's weights belong to its own query, so its source can have no at=.")
        if self.at is None and not self.for_function:
            for name, at in dict.fromkeys((site.name, site.at) for site in sites if site.at is not None):
                unlike = [item for item in items if item.at_site(name).pairs_unlike_tokens(at)]
                warn_about(unlike, f'"{at}" pairs two different tokens, so the patch also swaps the token.')
        if self.model:
            _require_same_tokens(self.model(), runner, items)
        source_runner = self.model() if self.model else runner
        for site in sites:
            with naming("In the source"):
                source_runner.routing.require(self.source_site(site))
            source_shape = list(source_runner.network.shape(self.source_site(site)))
            shape = list(runner.network.shape(site))
            if source_shape != shape:
                raise InputError(f"{site} takes values of shape {shape}, but the source has {source_shape}.")

    def source_passes(self, runner: Runner, items: Sequence[Aligned], side: str, wanted: Wanted) -> list[Pass] | None:
        if self.model is None and self.layer is None:
            return None
        trees, locations = [item.tree(side) for item in items], locations_in(runner.network, wanted)
        if self.layer is not None:
            locations = {(name, self.layer) for name, _ in locations}
        if self.model is None:
            return runner.passes(trees, locations)
        source_runner = self.model()
        if self.layer is None:
            locations = {(name, layer) for name, layer in locations if layer in source_runner.network.layers_with(name)}
        with source_runner.working():
            return source_runner.passes(trees, locations)

    def edit(self, target: "Target", site: Site, at: At, swept: bool) -> Edit:
        item = target.item.at_site(site.name)
        partners = self.partners(item, at, target.into)
        if self.spares_prefix:
            partners = {node: partner for node, partner in partners.items() if node != partner or node >= item.shared}
        values = read_site(target.source.activations, self.source_site(site), list(partners.values())).to(target.device)
        if self.lacks_source(item):
            values = values + torch.nan
        if site.is_pattern:
            keys = target.item.keys_at_site(site.name).key_partners(partners, site.keys, target.into)
            values = values[..., list(keys.values())]
            return Edit.in_one_cell(site.name, site.layer, list(partners), values, keys=list(keys))
        nodes, is_first = list(partners), kind_of(site.name) in ("embed", "resid_pre") and site.layer == 0
        if self.spares_prefix and is_first and site.basis is None:
            # Nothing comes before the embeddings, so patching one with an equal one changes nothing.
            differs = (values != target.base[site.name, 0][nodes]).any(-1)
            nodes, values = list(compress(nodes, differs.tolist())), values[differs]
        return Edit.in_one_cell(site.name, site.layer, nodes, values)


def _require_same_tokens(source: Runner, patched: Runner, items: Sequence[Aligned]) -> None:
    if source.network.kind != patched.network.kind:
        raise InputError(
            f"The source model must read the texts in the same way, but it is of the kind {source.network.kind}, and "
            f"the model that is patched of the kind {patched.network.kind}."
        )
    used_ids: set[int] = set()
    for item in items:
        n_closing = len(item.typed.texts["clean"].ids) - item.typed.end("clean")
        for text in (*item.typed.texts.values(), *item.texts.values()):
            source.require_fits(text.longest - n_closing, f"{item.where}, in the source model")
            used_ids.update(text.ids, *text.answers, *text.foils)
    ids = sorted(used_ids)
    entries = zip(ids, patched.tokenizer.vocabulary_entries(ids), source.tokenizer.vocabulary_entries(ids), strict=True)
    for token, in_patched, in_source in entries:
        if in_patched != in_source:
            raise InputError(
                f"The source model must read the same tokens, but the id {token} is {in_source!r} to it and "
                f"{in_patched!r} to the model that is patched."
            )


def slots_of(item: Aligned, at: At) -> dict[int, int]:
    """Give the slot of each node that `at` selects in the corrupt text. A token's copies all have its slot."""
    if item.first_copy is not item:
        of_positions, copies = slots_of(item.first_copy, at), item.branches["corrupt"]
        nodes = item.partners(at, "clean").values() if isinstance(at, int) else item.positions(at, "corrupt")
        # The last mask of a shorter blank is not at the position of the first copy's.
        return {node: of_positions.get(copies.position(node), 1) for node in nodes}
    nodes = list(item.partners(at, "clean").values()) if isinstance(at, int) else item.positions(at, "corrupt")
    branches, slots = item.branches["corrupt"], {}
    in_answers = [node for node in nodes if item.selects_answers(at) and branches.holds(node)]
    in_text = nodes[: len(nodes) - len(in_answers)]
    for index, node in enumerate(in_text):
        slots[node] = 0 if node == 0 else len(in_text) - index
    for node in in_answers:
        slots[node] = branches.prompt_length - 1 - branches.position(node)
    return slots


class FromOtherItems(EditValues):
    """Values from the corrupt texts of other items, which are matched by slot."""

    name: ClassVar[str]

    def check(self, runner: Runner, items: Sequence[Aligned], sites: Sequence[Site], swept: bool) -> None:
        patterns = [site for site in sites if site.is_pattern]
        attended = [item.keys_at_site(site.name) for site in patterns[:1] for item in items]
        if any(item.sees_later_tokens and len(item.tree(side).paths) > 1 for item in attended for side in item.texts):
            raise InputError(f"Patterns of a blank of several tokens have no {self.name}. Use pair or zero.")
        differ_in_length = any(
            len({len(text.ids) for item in items for text in item.keys_at_site(name).texts.values()}) > 1
            for name in {site.name for site in patterns}
        )
        # A lone space after only some of the prompts puts their last tokens at different positions.
        has_lone_space = {side in item.lone_spaces for item in items for side in item.texts}
        counts_from_last = any(site.at in ("last", "each") or str(site.at).startswith("-") for site in patterns)
        if differ_in_length or (counts_from_last and len(has_lone_space) > 1):
            raise InputError(f"Patterns of texts of different lengths have no {self.name}. Use pair or zero.")

    @abstractmethod
    def _by_slot(self, target: "Target", site: Site, at: At, slots: Iterable[int]) -> tuple[Tensor, dict[int, int]]:
        """Give rows of values, and the row of each of these slots that has one."""

    def edit(self, target: "Target", site: Site, at: At, swept: bool) -> Edit:
        item = target.item.at_site(site.name)
        slot_of = slots_of(item, at)
        all_values, row_of_slot = self._by_slot(target, site, at, slot_of.values())
        partners = item.partners(at, target.into)
        nodes = [node for node, partner in partners.items() if slot_of[partner] in row_of_slot]
        values = all_values[[row_of_slot[slot_of[partners[node]]] for node in nodes]].to(target.device)
        if not site.is_pattern:
            return Edit.in_one_cell(site.name, site.layer, nodes, values)
        attended = target.item.keys_at_site(site.name)
        branches = attended.branches[target.into]
        keys: Sequence[int] = branches.keys_seen_by(nodes)
        if site.keys is not None:
            keys = branches.keys(attended.positions(site.keys, target.into))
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
        whole_sites = dict.fromkeys(replace(site, unit=None, keys=None) for site in sites)
        n_keys = max(item.texts["corrupt"].longest for item in items)
        sums: dict[Site, Tensor] = {}
        # Sites that have the same tokens of the same text.
        alike: dict[tuple[bool, At | None], list[Site]] = {}
        for site in whole_sites:
            alike.setdefault((in_encoder(site.name), site.at), []).append(site)

        def slots_at(item: Aligned, site: Site) -> dict[int, int]:
            assert site.at is not None
            return slots_of(item.at_site(site.name).first_copy, site.at)

        # By the first of each such set of sites.
        item_counts: dict[Site, Float[Tensor, " slot"]] = {}
        for first, *_ in alike.values():
            used_slots = {0, *(slot for item in items for slot in slots_at(item, first).values())}
            item_counts[first] = torch.zeros(max(used_slots) - min(used_slots) + 1)

        def run(batch: Sequence[Aligned]) -> Iterable[tuple[Aligned, Pass]]:
            return zip(batch, runner.passes([item.tree("corrupt") for item in batch], wanted), strict=True)

        parts = (part for batch in a_few_at_a_time(items) for part in in_parts(run, runner, batch))
        for item, corrupt in chain.from_iterable(parts):
            for same_tokens in alike.values():
                slot_of, counts = slots_at(item, same_tokens[0]), item_counts[same_tokens[0]]
                slots = torch.tensor(list(slot_of.values()), dtype=torch.long) % len(counts)
                # An item counts once in a slot, even if its answer and its foil each have a token there.
                shares = 1 / slots.bincount()[slots]
                counts[slots] += 1
                for site in same_tokens:
                    values = read_site(corrupt.activations, site, list(slot_of)).float().cpu()
                    if site.is_pattern:
                        values = _pad_keys(values, n_keys)
                    if site not in sums:
                        sums[site] = values.new_zeros(len(counts), *values.shape[1:])
                    sums[site].index_add_(0, slots, (values.movedim(0, -1) * shares).movedim(-1, 0))
        for same_tokens in alike.values():
            for site in same_tokens:
                sums[site].movedim(0, -1).div_(item_counts[same_tokens[0]].clamp(min=1))
        return replace(self, means=sums)

    def _by_slot(self, target: "Target", site: Site, at: At, slots: Iterable[int]) -> tuple[Tensor, dict[int, int]]:
        return self.means[replace(site, unit=None, keys=None)], {slot: slot for slot in slots}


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
        donor = self.donors[target.item.id].at_site(site.name).first_copy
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
