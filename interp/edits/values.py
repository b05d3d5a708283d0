"""Where an edit's values come from: a constant, or another run. `ablations.py` has the mean and the resample."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import TYPE_CHECKING, ClassVar, Self

import torch
from torch import Tensor

from interp.backend.network import Network
from interp.backend.sites import Site
from interp.edits.alignment import Aligned, naming, require_both_sides, warn_about
from interp.edits.operations import HideKeys
from interp.edits.options import At
from interp.edits.vectors import Vectors, is_edited_by_unit
from interp.engine.cells import Edit, Pass, Wanted, read_site
from interp.engine.route import locations_in
from interp.engine.runner import Runner
from interp.errors import InputError
from interp.loading import Recipe

if TYPE_CHECKING:
    from interp.edits.patching import Target


class EditValues(ABC):
    """`check` and `prepared` are called once, `source_passes` for each batch of items, and `edit` for each item."""

    @property
    def arguments(self) -> dict[str, object]:
        """What a saved result records of them."""
        return {}

    @property
    def spares_prefix(self) -> bool:
        """Whether the tokens that both texts start with are left out, because their values would not change."""
        return False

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
    """Values that are the same for every token and item. So a token needs no partner in the other text."""

    @abstractmethod
    def for_site(self, network: Network, site: Site, swept: bool) -> Tensor:
        """Give one token's values, with every unit."""

    def positions(self, item: Aligned, at: At, into: str) -> list[int]:
        return list(item.positions(at, into))

    def check(self, runner: Runner, items: Sequence[Aligned], sites: Sequence[Site], swept: bool) -> None:
        for site in sites:
            self.for_site(runner.network, site, swept)

    def edit(self, target: "Target", site: Site, at: At, swept: bool) -> Edit:
        nodes = self.positions(target.item, at, target.into)
        values = self.for_site(target.network, site, swept).to(target.device)
        return Edit.in_one_cell(site.name, site.layer, nodes, values.expand(len(nodes), *values.shape))


@dataclass(frozen=True)
class UsersVector(Constant):
    """The user's vector for each site, times a `scale` if it has one."""

    vectors: Vectors
    scale: float | list[float] | None = None
    _by_site: dict[tuple[Site, bool], Tensor] = field(default_factory=dict, init=False, repr=False, compare=False)

    @property
    def arguments(self) -> dict[str, object]:
        if self.scale is None:
            return {"vector": self.vectors.digest}
        return {"vector": self.vectors.digest, "times": self.scale}

    def for_site(self, network: Network, site: Site, swept: bool) -> Tensor:
        if (site, swept) not in self._by_site:
            if isinstance(self.scale, list):
                raise InputError("Several scales are for patch, steer, sweep and generate. Give Add one scale here.")
            whole = network.shape(site)
            shapes = [whole[1:], whole] if is_edited_by_unit(site, swept) else [whole]
            expected = " or ".join(str(list(shape)) if shape else "[] (one number)" for shape in shapes)
            if () in shapes:
                shapes.append((1,))
            vector = self.vectors.checked_for_site(site, lambda shape: shape in shapes, expected).expand(whole)
            self._by_site[site, swept] = vector if self.scale is None else vector * self.scale
        return self._by_site[site, swept]


@dataclass(frozen=True)
class Zeros(Constant):
    """Zeroing only some `keys` of a pattern hides them, so that the weights on the other keys still sum to 1."""

    def for_site(self, network: Network, site: Site, swept: bool) -> Tensor:
        return torch.zeros(()).expand(network.shape(site))

    def edit(self, target: "Target", site: Site, at: At, swept: bool) -> Edit:
        if site.name != "pattern":
            return super().edit(target, site, at, swept)
        network, branches = target.network, target.item.branches[target.into]
        nodes, shape = self.positions(target.item, at, target.into), network.shape(site)
        if site.keys is None:
            keys = branches.keys_seen_by(nodes)
            zeros = torch.zeros((), device=target.device).expand(len(nodes), *shape, len(keys))
            return Edit.in_one_cell(site.name, site.layer, nodes, zeros, keys=keys)
        hidden = branches.positions(self.positions(target.item, site.keys, target.into))
        first_visible = min(set(range(len(hidden) + 1)) - set(hidden))
        sees_nothing = [float(branches.position(node) < first_visible) for node in nodes]
        values = torch.tensor(sees_nothing, device=target.device)[:, None, None].expand(-1, *shape, 1)
        operation = HideKeys(hidden, network.has_sinks, torch.finfo(network.dtype).tiny)
        return Edit.in_one_cell(site.name, site.layer, nodes, values, operation, keys=None)


class SourceModel:
    """The model of a `Source`. It is pickled as its recipe, and a worker loads it at first use."""

    # A worker keeps the last one that it loaded, for the next chunk.
    _loaded: ClassVar[dict[str, Runner]] = {}

    def __init__(self, runner: Runner | Recipe) -> None:
        self._runner = runner

    def __reduce__(self) -> tuple[object, ...]:
        return SourceModel, (Recipe.for_runner(self.runner),)

    @property
    def runner(self) -> Runner:
        if isinstance(self._runner, Runner):
            return self._runner
        key = repr((self._runner.loading, self._runner.identity))
        if key not in self._loaded:
            self._loaded.clear()
            self._loaded[key] = self._runner.load()
        return self._loaded[key]

    def require_same_tokens(self, patched: Runner, items: Sequence[Aligned]) -> None:
        """Each token id of the items must mean the same to this model as to the one that is patched."""
        used_ids: set[int] = set()
        for item in items:
            for text in item.texts.values():
                self.runner.require_fits(text.longest, f"{item.where}, in the source model")
                used_ids.update(text.ids, *text.answers, *text.foils)
        ids = sorted(used_ids)
        entries = zip(
            ids, patched.tokenizer.vocabulary_entries(ids), self.runner.tokenizer.vocabulary_entries(ids), strict=True
        )
        for token, in_patched, in_source in entries:
            if in_patched != in_source:
                raise InputError(
                    f"The source model must read the same tokens, but the id {token} is {in_source!r} to it and "
                    f"{in_patched!r} to the model that is patched."
                )


@dataclass(frozen=True)
class OtherRun(EditValues):
    """The activations of the pair's other text, or of a single text itself.

    `model`, `layer` and `at` are those of the user's `Source`. The values are put in place as they are, unless they
    are `for_function`.
    """

    model: SourceModel | None = None
    layer: int | None = None
    at: At | None = None
    for_function: bool = False

    @property
    def is_mirrored(self) -> bool:
        """Whether the values come from the same layer and tokens of the same model."""
        return self.model is None and self.layer is None and self.at is None

    @property
    def spares_prefix(self) -> bool:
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
        runner = self.model.runner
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
        if self.at is not None and any(site.name == "pattern" for site in sites):
            raise InputError("A pattern's weights belong to its own query, so its source can have no at=.")
        if self.at is None and not self.for_function:
            for at in dict.fromkeys(site.at for site in sites if site.at is not None):
                unlike = [item for item in items if item.pairs_unlike_tokens(at)]
                warn_about(unlike, f'"{at}" pairs two different tokens, so the patch also swaps the token.')
        if self.model:
            self.model.require_same_tokens(runner, items)
        source_runner = self.model.runner if self.model else runner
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
        source_runner = self.model.runner
        if self.layer is None:
            locations = {(name, layer) for name, layer in locations if layer in source_runner.network.layers_with(name)}
        with source_runner.working():
            return source_runner.passes(trees, locations)

    def edit(self, target: "Target", site: Site, at: At, swept: bool) -> Edit:
        item, partners = target.item, self.partners(target.item, at, target.into)
        if self.spares_prefix:
            partners = {node: partner for node, partner in partners.items() if node != partner or node >= item.prefix}
        values = read_site(target.source.activations, self.source_site(site), list(partners.values())).to(target.device)
        if self.lacks_source(item):
            values = values + torch.nan
        if site.name == "pattern":
            keys = item.key_partners(partners, site.keys, target.into)
            values = values[..., list(keys.values())]
            return Edit.in_one_cell(site.name, site.layer, list(partners), values, keys=list(keys))
        nodes = list(partners)
        if self.spares_prefix and (site.name, site.layer, site.basis) == ("resid_pre", 0, None):
            # Nothing comes before the embeddings, so patching one with an equal one changes nothing.
            differs = (values != target.base["resid_pre", 0][nodes]).any(-1)
            nodes, values = list(compress(nodes, differs.tolist())), values[differs]
        return Edit.in_one_cell(site.name, site.layer, nodes, values)
