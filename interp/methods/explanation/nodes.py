"""What can be a node of an explanation, the estimate of each one's effect, and the choice among them.

A *node* is one embedding, head, MLP, neuron, feature or autoencoder's error at one position. To *change* it is to give
it its value in the corrupt run, or zero if there is no corrupt text. Its *estimate* is its clean value minus that one,
times the metric's gradient.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import product
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from interp.arguments import listed
from interp.backend.bases import Coder, LeftOut
from interp.backend.network import Network
from interp.backend.sites import WITH_UNITS, Site
from interp.backend.taps import Location
from interp.edits.alignment import Aligned
from interp.edits.patching import Target
from interp.engine.cells import Activations, Pass, read_site, rows_and_inputs
from interp.engine.runner import Runner
from interp.engine.selection import as_sites, kind_trained_on, sites_in_layers
from interp.errors import InputError

# The order in which a block computes the sites that can have nodes. A node reads those of all earlier steps.
STEPS = {"embed": -1, "resid_pre": 0, "head": 1, "attn_out": 1, "resid_mid": 2, "neuron": 3, "mlp_out": 3}
STEPS |= {"resid_post": 4}
ATTENTION = ("head", "attn_out")
IN_THE_MLP = ("neuron", "mlp_out")
WITH_FEATURES = ("mlp_out", "neuron", "resid_pre", "resid_mid", "resid_post")
# Embeddings take at most this share of the nodes. Later heads take at least as much, and so do features or neurons.
SHARE = 1 / 5
# The metric's gradient at every token, by site and layer.
Gradients = Mapping[Location, Float[Tensor, "token ..."]]


def step_of(network: Network, site: str, layer: int) -> tuple[int, int]:
    """Give a value that sorts sites as the model computes them. Neither of two equal ones reads the other."""
    return layer, STEPS["head" if network.parallel and site in IN_THE_MLP else site]


def sites_of_nodes(runner: Runner, units: str, basis: Any) -> list[Site]:
    """List the sites whose units can be nodes. An autoencoder's error is a site with a basis of its own.

    They are checked against the model, together with the queries, keys and values that edges lead into.
    """
    network = runner.network
    if units == "neuron" and not network.layers_with("neuron"):
        raise InputError(
            'This model\'s MLPs have no neurons to read, as in a mixture of experts. Use units="component".'
        )
    inputs = [site for site in "qkv" if network.layers_with(site)]
    runner.routing.try_together(["embed", "head", "neuron" if units == "neuron" else "mlp_out", *inputs])
    for site in inputs:
        runner.routing.require(Site(site, network.layers_with(site)[0]))
    coded = _coded_sites(runner, basis)
    plain = [Site("embed", 0)]
    for layer, block in enumerate(network.layers):
        plain.append(Site("head" if "head" in block.shapes else "attn_out", layer))
        if "mlp_out" in block.shapes and not any(site.layer == layer and site.name in IN_THE_MLP for site in coded):
            plain.append(Site("neuron" if units == "neuron" and "neuron" in block.shapes else "mlp_out", layer))
    errors = [replace(site, basis=LeftOut(site.basis)) for site in coded if isinstance(site.basis, Coder)]
    return [*as_sites(runner, plain), *coded, *errors]


def _coded_sites(runner: Runner, basis: Any) -> list[Site]:
    if basis is None:
        return []
    entries = basis if isinstance(basis, list | tuple) and basis else [basis]
    if all(isinstance(entry, Site) for entry in entries):
        sites = as_sites(runner, listed("basis", entries))
    else:
        sites = sites_in_layers(runner, kind_trained_on(runner, basis) or "mlp_out", None, basis)
    for site in sites:
        if site.basis is None or site.unit is not None or site.at is not None:
            raise InputError(f"{site} in basis= must have a basis, and neither a unit nor positions.")
        if site.name not in WITH_FEATURES:
            raise InputError(
                f"Features of {site.name} cannot be nodes. A basis may be at {', '.join(WITH_FEATURES)}. "
                "To rank the features of another site, use sweep with basis=."
            )
    if len({site.layer for site in sites}) < len(sites):
        raise InputError("basis= has two bases in one layer. Give one for each layer.")
    return sites


def count_units(network: Network, site: Site) -> int | None:
    """Count a site's heads, neurons or features. A site that is one node as a whole has None."""
    if isinstance(site.basis, LeftOut) or (site.basis is None and site.name not in WITH_UNITS):
        return None
    return network.shape(site)[0]


def last_position(item: Aligned) -> int:
    """Give the last position that can have a node. An answer's own tokens have none, as a foil has others there."""
    text = item.texts["clean"]
    if item.sees_later_tokens:
        return len(text.ids) - 1
    return item.last("clean") if text.answers else item.scored("clean")[-1] - 1


def partners_of(item: Aligned) -> dict[int, int]:
    """Map each position that can have a node to its partner in the corrupt text, if it has one."""
    partners = item.all_partners("clean") | item.partners("each", "clean")
    return {position: partner for position, partner in partners.items() if position <= last_position(item)}


class Units:
    """The units of one site at every token of the clean run. A site without units counts as one unit."""

    def __init__(self, target: Target, site: Site, gradients: Gradients) -> None:
        self.site, self._target = site, target
        self._count = count_units(target.network, site)
        self.step = step_of(target.network, site.name, site.layer)
        self.clean = self.read(target.base.activations)
        self.gradient = self._at_units(gradients[site.name, site.layer])

    @property
    def kind(self) -> str:
        """The name of the site, or "feature" or "error"."""
        if self.site.basis is None:
            return self.site.name
        return "error" if isinstance(self.site.basis, LeftOut) else "feature"

    def read(self, activations: Activations, rows: Sequence[int] | slice = slice(None)) -> Float[Tensor, "row unit d"]:
        values = read_site(activations, self.site, rows).float()
        return values.reshape(len(values), self._count or 1, -1)

    @torch.enable_grad()
    def _at_units(self, gradient: Float[Tensor, "token ..."]) -> Float[Tensor, "token unit d"]:
        """Carry the gradient at the site's activations back to its features."""
        if self.site.basis is not None:
            rows, inputs = rows_and_inputs(self._target.base.activations, self.site, slice(None))
            features = self.clean.flatten(1).clone().requires_grad_()
            shift = self.site.basis.shift(rows.float(), inputs, self.clean.flatten(1), features)
            if not shift.requires_grad:
                raise InputError("The basis's decode has no gradient, so its features cannot be ranked. Use sweep.")
            (gradient,) = torch.autograd.grad(shift, features, gradient)
        return gradient.reshape(self.clean.shape)

    @cached_property
    def changes(self) -> Float[Tensor, "token unit d"]:
        """How far each unit moves when it is changed. That is zero at a token that can have no node."""
        item, changes = self._target.item, torch.zeros_like(self.clean)
        if item.pair.single:
            changes[: last_position(item) + 1] = -self.clean[: last_position(item) + 1]
        elif partners := {at: partner for at, partner in partners_of(item).items() if at >= item.shared}:
            corrupt = self.read(self._target.source.activations, list(partners.values()))
            changes[list(partners)] = corrupt - self.clean[list(partners)]
        return changes

    @cached_property
    def estimates(self) -> Float[np.ndarray, "token unit"]:
        # Adding zero turns -0.0 into 0.0.
        return -torch.linalg.vecdot(self.changes, self.gradient).cpu().numpy().astype(float) + 0.0

    @cached_property
    def can_change(self) -> Bool[np.ndarray, "token unit"]:
        return self.changes.any(-1).cpu().numpy()

    def node(self, position: int, index: int) -> "Node":
        return Node(self, int(position), None if self._count is None else int(index))

    def shift(self, position: int, index: int, change: Float[Tensor, " d"]) -> Float[Tensor, "1 ..."]:
        """Give what is added to the site's activation at a position when one of its units moves by `change`."""
        rows, inputs = rows_and_inputs(self._target.base.activations, self.site, [position])
        old = self.clean[position : position + 1]
        moved = torch.zeros_like(old)
        moved[0, index] = change
        if self.site.basis is None:
            return moved.view(rows.shape)
        return self.site.basis.shift(rows.float(), inputs, old.flatten(1), (old + moved).flatten(1))

    def activation_with(self, base: Pass, position: int, index: int) -> Float[Tensor, "1 ..."]:
        """Give the site's activation at a position, with one of its units changed."""
        old = base[self.site.name, self.site.layer][position : position + 1]
        return (old + self.shift(position, index, self.changes[position, index])).to(old)


@dataclass(frozen=True)
class Node:
    units: Units
    position: int
    unit: int | None

    @property
    def index(self) -> int:
        """Its place among its `units`."""
        return self.unit or 0

    @property
    def site(self) -> Site:
        """What `patch` takes to change it."""
        return replace(self.units.site, unit=self.unit, at=self.position)

    @cached_property
    def name(self) -> str:
        return f"error.{self.units.site.layer}@{self.position}" if self.units.kind == "error" else str(self.site)

    @property
    def estimate(self) -> float:
        return self.units.estimates[self.position, self.index]


def strongest_nodes(all_units: Sequence[Units], count: int, positions: range, reads: range) -> list[Node]:
    """Choose the nodes with the largest estimates, of either sign, at these positions.

    Embeddings get at most a share of the places, and the strongest always has one. Another share is kept for the heads
    of the later layers, at the positions `reads`, whose logits are scored. These bring what the model has
    worked out at other tokens, and without them the graph would seldom lead from those tokens to the logits.

    One feature or neuron is small beside a whole head, so a share is kept for those too, and a place for an error.
    """

    def of_kind(*kinds: str) -> list[Units]:
        return [units for units in all_units if units.kind in kinds]

    embeddings = _largest(of_kind("embed"), count, positions)
    others = _largest([units for units in all_units if units.kind != "embed"], count, positions)
    heads, share = of_kind(*ATTENTION), max(int(count * SHARE), 1)
    kept = [
        *_largest(heads[len(heads) // 2 :], share, reads),
        *embeddings[:1],
        *_largest(of_kind("feature") or of_kind("neuron"), share, positions),
        *_largest(of_kind("error"), 1, positions),
    ]
    strongest = _by_size(embeddings[: max(share, count - len(others))] + others)
    return _by_size(list(dict.fromkeys([*(kept if count > len(kept) else ()), *strongest]))[:count])


def _largest(all_units: Sequence[Units], count: int, positions: Sequence[int]) -> list[Node]:
    """List the nodes with the largest estimates. None has an estimate of zero."""
    nodes = []
    for units in all_units if positions else ():
        sizes = np.abs(units.estimates[list(positions)])
        largest = np.argpartition(-sizes.ravel(), min(count, sizes.size - 1))[:count]
        places = (divmod(flat, sizes.shape[1]) for flat in sorted(largest) if sizes.flat[flat])
        nodes += [units.node(positions[row], index) for row, index in places]
    return _by_size(nodes)[:count]


def _by_size(nodes: Sequence[Node]) -> list[Node]:
    return sorted(nodes, key=lambda node: -abs(node.estimate))


def random_like(
    all_units: Sequence[Units], shown: Sequence[Node], positions: range, random: np.random.Generator
) -> list[Node]:
    """Draw, for each shown node, one of its kind at its position that is not shown and that a change would move.

    Where none is left at that position, the nearest position that has one is taken, and after that another kind.
    """
    kinds = dict.fromkeys(node.units.kind for node in shown)
    taken = set(shown)

    @cache
    def shuffled(kind: str, position: int) -> Iterator[Node]:
        of_kind = [units for units in all_units if units.kind == kind]
        starts = np.cumsum([0, *(units.clean.shape[1] for units in of_kind)])
        for flat in random.permutation(np.flatnonzero(np.hstack([units.can_change[position] for units in of_kind]))):
            number = np.searchsorted(starts, flat, side="right") - 1
            if (node := of_kind[number].node(position, flat - starts[number])) not in taken:
                yield node

    drawn = []
    for node in shown:
        places = product([node.units.kind, *kinds], sorted(positions, key=lambda at: abs(at - node.position)))
        candidates = (next(shuffled(kind, position), None) for kind, position in places)
        if other := next(filter(None, candidates), None):
            drawn.append(other)
    return drawn
