"""What takes an activation's place. Every form of `replace_with` becomes one of these values."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import compress
from typing import NamedTuple, Self, get_args

import torch
from jaxtyping import Float
from torch import Tensor

from interp.backend.network import Network
from interp.backend.sites import Site
from interp.edits.ablations import draw_donors, mean_activations, slots_of, stand_ins, with_keys
from interp.edits.alignment import Aligned, naming, require_both_sides, warn_about
from interp.edits.fixed import FixedEdit, Zero, action_at, as_fixed, called, hiding
from interp.edits.metrics import tree_and_chains
from interp.edits.options import At, EditFunction, NamedEdit, Replacing
from interp.edits.other_model import OtherModel
from interp.edits.source import Source, origin_of
from interp.edits.swap import Swap
from interp.engine.cells import Change, Pass, Wanted
from interp.engine.features import read
from interp.engine.route import locations_in
from interp.engine.runner import Runner
from interp.errors import InputError, require_choice

NAMES = get_args(NamedEdit)


class Runs(NamedTuple):
    """One item, its run `base` that is patched, which is of the side `into`, and the run that gives the values."""

    network: Network
    item: Aligned
    into: str
    base: Pass
    donor: Pass


class Replacement(ABC):
    # Whether it takes something away, and so is made in the clean run.
    ablates = False
    # Whether it leaves alone the tokens that both texts start with.
    spares_prefix = False

    @property
    @abstractmethod
    def arguments(self) -> dict[str, object]:
        """What a saved result records of it."""

    def positions(self, item: Aligned, at: At, into: str) -> list[int]:
        """List the positions of the patched run that `at` selects."""
        return list(item.partners(at, into))

    @abstractmethod
    def check(self, runner: Runner, items: Sequence[Aligned], sites: Sequence[Site], swept: bool) -> None:
        """Refuse before any work what could not be done. Each site has its positions."""

    def prepared(self, runner: Runner, items: Sequence[Aligned], sites: Sequence[Site], wanted: Wanted) -> Self:
        """Give a copy that holds what it needs from the other items."""
        return self

    def donors(self, runner: Runner, items: Sequence[Aligned], side: str, wanted: Wanted) -> list[Pass] | None:
        """For each item the run that gives the values, unless that is its own run of this `side`."""
        return None

    @property
    def takes_any_shape(self) -> bool:
        """Whether it has a meaning for features of any number, such as what an autoencoder leaves out."""
        return self.arguments["replace_with"] in NAMES

    @abstractmethod
    def swap(self, runs: Runs, site: Site, at: At, swept: bool) -> Swap:
        """For a site with a basis, it is an edit of the features."""


@dataclass(frozen=True)
class Fixed(Replacement):
    """The same edit for every item. Its tokens need no partner."""

    edit: FixedEdit

    @property
    def ablates(self) -> bool:  # type: ignore[override]
        return self.edit._ablates

    @property
    def arguments(self) -> dict[str, object]:
        return self.edit._arguments

    def positions(self, item: Aligned, at: At, into: str) -> list[int]:
        return list(item.positions(at, into))

    def check(self, runner: Runner, items: Sequence[Aligned], sites: Sequence[Site], swept: bool) -> None:
        for site in sites:
            if site.name != "pattern" or not isinstance(self.edit, Zero):
                action_at(self.edit, site, runner.network.shape(site), swept)

    def swap(self, runs: Runs, site: Site, at: At, swept: bool) -> Swap:
        nodes, shape = self.positions(runs.item, at, runs.into), runs.network.shape(site)
        device = runs.base.final.device
        if site.name != "pattern":
            values, add, change = action_at(self.edit, site, shape, swept)
            return Swap(site.name, site.layer, nodes, values.to(device).expand(len(nodes), *shape), (), add, change)
        branches = runs.item.branches[runs.into]
        if site.keys is None:
            keys = branches.keys_seen_by(nodes)
            zeros = torch.zeros((), device=device).expand(len(nodes), *shape, len(keys))
            return Swap(site.name, site.layer, nodes, zeros, keys)
        hidden = branches.positions(self.positions(runs.item, site.keys, runs.into))
        first_seen = min(set(range(len(hidden) + 1)) - set(hidden))
        blind = torch.tensor([float(branches.position(node) < first_seen) for node in nodes], device=device)
        blind = blind[:, None, None]
        return Swap(
            site.name, site.layer, nodes, blind.expand(-1, *shape, 1), None, change=hiding(hidden, runs.network)
        )


@dataclass(frozen=True)
class FromRun(Replacement):
    """The values of the other side's run, or what a user's function makes of them. `source` holds no model."""

    source: Source = field(default_factory=Source)
    model: OtherModel | None = None
    function: EditFunction | None = None

    @property
    def is_mirrored(self) -> bool:
        """Whether the values come from the same place in the same model."""
        return self.source.layer is None and self.source.at is None and self.model is None

    @property
    def spares_prefix(self) -> bool:  # type: ignore[override]
        return self.is_mirrored and self.function is None

    @property
    def arguments(self) -> dict[str, object]:
        found: dict[str, object] = {"replace_with": "pair"}
        if self.function:
            found = {"replace_with": "function", "function": self.function}
        if self.is_mirrored:
            return found
        source: dict[str, object] = {"layer": self.source.layer, "at": self.source.at}
        if self.model:
            identity = self.model.runner.identity()
            source |= {key: identity[key] for key in ("model", "weights", "dtype", "edits")}
            # The identity only samples the weights, and says nothing of hooks.
            found["source_checksum"] = self.model.runner.checksum()
            found["source_hooks"] = self.model.runner.network.is_hooked
        return found | {"source": source}

    def partners(self, item: Aligned, at: At, into: str) -> dict[int, int]:
        return item.partners(at, into) if self.source.at is None else item.partners_at(at, into, self.source.at)

    def positions(self, item: Aligned, at: At, into: str) -> list[int]:
        return list(self.partners(item, at, into))

    def check(self, runner: Runner, items: Sequence[Aligned], sites: Sequence[Site], swept: bool) -> None:
        if self.spares_prefix:
            remedy = '. Single texts take a source, or an edit such as replace_with="zero"'
            require_both_sides((item.pair for item in items), "a patch from the other side", remedy)
        if self.source.at is None:
            for at in dict.fromkeys(site.at for site in sites if site.at is not None and not self.function):
                unlike = [item for item in items if item.pairs_unlike_tokens(at)]
                warn_about(unlike, f'"{at}" pairs two different tokens, so the patch also swaps the token.')
        elif any(site.name == "pattern" for site in sites):
            raise InputError("A pattern's weights belong to its own query, so its source can have no at=.")
        if self.model:
            self.model.require_reads(runner, items)
        giver = self.model.runner if self.model else runner
        for site in sites:
            with naming("In the source"):
                giver.routing.require(origin := origin_of(site, self.source))
            if (theirs := giver.network.shape(origin)) != (ours := runner.network.shape(site)):
                raise InputError(f"{site} takes values of shape {list(ours)}, but the source has {list(theirs)}.")

    def donors(self, runner: Runner, items: Sequence[Aligned], side: str, wanted: Wanted) -> list[Pass] | None:
        if self.model is None and self.source.layer is None:
            return None
        places = locations_in(runner.network, wanted)
        if self.source.layer is not None:
            places = {(name, self.source.layer) for name, _ in places}
        elif self.model:
            layers_with = self.model.runner.network.layers_with
            places = {(name, layer) for name, layer in places if layer in layers_with(name)}
        return (self.model or runner).passes([tree_and_chains(item, side)[0] for item in items], places)

    def swap(self, runs: Runs, site: Site, at: At, swept: bool) -> Swap:
        item, partners = runs.item, self.partners(runs.item, at, runs.into)
        if self.spares_prefix:
            # Inside the shared prefix both runs are the same, so there is nothing to patch.
            partners = {t: s for t, s in partners.items() if not t == s < item.prefix}
        values = read(runs.donor.activations, origin_of(site, self.source), list(partners.values()))
        swap = Swap(site.name, site.layer, list(partners), values.to(runs.base.final.device))
        if site.name == "pattern":
            keys = item.key_partners(partners, site.keys, runs.into)
            swap = swap._replace(values=swap.values[..., list(keys.values())], keys=list(keys))
        if self.function:
            is_missing = item.pair.single and self.is_mirrored
            in_prompt = sum(not item.branches[runs.into].holds(node) for node in partners)
            function = partial(_by_function, self.function, site, item.where, is_missing)
            change = Change(function, "cell", alone_from=in_prompt)
            return swap._replace(values=swap.values + torch.nan if is_missing else swap.values, change=change)
        if self.spares_prefix and (site.name, site.layer, site.basis) == ("resid_pre", 0, None):
            # Nor is there where the embeddings are equal, as nothing comes before them.
            differs = (swap.values != swap.current(runs.base)).any(-1)
            return swap._replace(nodes=list(compress(partners, differs.tolist())), values=swap.values[differs])
        return swap


def _by_function(
    function: EditFunction, site: Site, where: str, is_missing: bool, current: Tensor, source: Tensor
) -> Tensor:
    site = replace(site, at=None)
    new = called(function, site, current, source)
    if not new.isfinite().all() and current.isfinite().all():
        cause = ""
        if is_missing:
            cause = " If it uses `source`: a single text has none. Add a corrupt column, or give source=."
        raise InputError(
            f"{where}: at {site} the function must return finite numbers of shape {list(current.shape)}, "
            f"but a value is not finite.{cause}"
        )
    return new


class FromOthers(Replacement):
    """Values from other items' corrupt texts, matched position by position."""

    ablates = True
    name: str

    @property
    def arguments(self) -> dict[str, object]:
        return {"replace_with": self.name}

    def check(self, runner: Runner, items: Sequence[Aligned], sites: Sequence[Site], swept: bool) -> None:
        patterns = [site for site in sites if site.name == "pattern"]
        lengths = {len(text.ids) for item in items for text in item.texts.values()}
        # A lone space after only some of the prompts puts their last tokens at different positions.
        spaces = {side in item.lone_spaces for item in items for side in item.texts}
        counts_from_last = any(site.at in ("last", "each") or str(site.at).startswith("-") for site in patterns)
        if (patterns and len(lengths) > 1) or (counts_from_last and len(spaces) > 1):
            raise InputError(f"Patterns of texts of different lengths have no {self.name}. Use pair or zero.")

    @abstractmethod
    def _by_slot(self, runs: Runs, site: Site, at: At) -> tuple[Tensor, Mapping[int, int]]:
        """Rows of values, and the row of each slot that has one."""

    def swap(self, runs: Runs, site: Site, at: At, swept: bool) -> Swap:
        item, (values, rows) = runs.item, self._by_slot(runs, site, at)
        slots = slots_of(item, at)
        chosen = {t: rows[slots[s]] for t, s in item.partners(at, runs.into).items() if slots[s] in rows}
        values = values[list(chosen.values())].to(runs.base.final.device)
        if site.name != "pattern":
            return Swap(site.name, site.layer, list(chosen), values)
        branches = item.branches[runs.into]
        seen = branches.keys_seen_by(chosen)
        keys = seen if site.keys is None else branches.positions(item.positions(site.keys, runs.into))
        values = with_keys(values, max([*keys, 0]) + 1)
        return Swap(site.name, site.layer, list(chosen), values[..., list(keys)], keys)


def _whole(site: Site) -> Site:
    return replace(site, unit=None, keys=None)


@dataclass(frozen=True)
class Mean(FromOthers):
    name = "mean"
    means: Mapping[Site, Float[Tensor, "slot ..."]] = field(default_factory=dict, repr=False)

    def prepared(self, runner: Runner, items: Sequence[Aligned], sites: Sequence[Site], wanted: Wanted) -> Self:
        return replace(self, means=mean_activations(runner, items, list(dict.fromkeys(map(_whole, sites))), wanted))

    def _by_slot(self, runs: Runs, site: Site, at: At) -> tuple[Tensor, Mapping[int, int]]:
        means = self.means[_whole(site)]
        return means, {slot: slot for slot in slots_of(runs.item, at).values()}


@dataclass(frozen=True)
class Resample(FromOthers):
    name = "resample"
    seed: int
    drawn: Mapping[str, Aligned] = field(default_factory=dict, repr=False)

    def check(self, runner: Runner, items: Sequence[Aligned], sites: Sequence[Site], swept: bool) -> None:
        if len({item.pair.group for item in items}) < 2:
            raise InputError("Resampling takes another group's text, so it needs at least two groups.")
        super().check(runner, items, sites, swept)

    def prepared(self, runner: Runner, items: Sequence[Aligned], sites: Sequence[Site], wanted: Wanted) -> Self:
        return replace(self, drawn=draw_donors(items, self.seed))

    def donors(self, runner: Runner, items: Sequence[Aligned], side: str, wanted: Wanted) -> list[Pass] | None:
        return runner.passes([tree_and_chains(self.drawn[item.id], "corrupt")[0] for item in items], wanted)

    def _by_slot(self, runs: Runs, site: Site, at: At) -> tuple[Tensor, Mapping[int, int]]:
        wanted = slots_of(runs.item, at).values()
        return read(runs.donor.activations, site), stand_ins(self.drawn[runs.item.id], at, wanted)


def replacement_of(runner: Runner, replace_with: Replacing, source: Source | None = None, seed: int = 0) -> Replacement:
    name = replace_with if isinstance(replace_with, str) else None
    if name is not None:
        require_choice("replace_with", name, NAMES)
    source = source or Source()
    if name == "pair" or callable(replace_with):
        function = replace_with if callable(replace_with) else None
        return FromRun(replace(source, model=None), OtherModel.of(source, runner), function)
    if source != Source():
        raise InputError('source= says where the values of "pair" or of a function come from. This edit takes none.')
    if fixed := as_fixed(replace_with):
        return Fixed(fixed)
    return Mean() if name == "mean" else Resample(seed)
