"""Vectors read from a text at every depth."""

from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from interp.backend.sites import Site
from interp.engine.cells import Activations, read_site
from interp.engine.route import locations_in
from interp.engine.runner import Runner
from interp.engine.trees import Tree

# A text's tokens, and the positions whose vectors are averaged.
TokenSpan = tuple[tuple[int, ...], tuple[int, ...]]


@torch.no_grad()
def read_vectors(runner: Runner, places: Sequence[TokenSpan]) -> Float[np.ndarray, "place readout d_model"]:
    """Read `embed`, each layer's `resid_post`, `final` and `last4`, from one pass per distinct text."""
    wanted: dict[tuple[int, ...], set[int]] = {}
    for ids, positions in places:
        wanted.setdefault(ids, set()).update(positions)
    nodes = {ids: sorted(positions) for ids, positions in wanted.items()}
    route, stream = runner.route, locations_in(runner.network, ["resid_post"])
    cached = {ids: run for ids in nodes if (run := runner.cache.get(Tree.line(ids), stream))}
    found = {ids: _streams(run.activations)[:, nodes[ids]] for ids, run in cached.items()}
    rest = [ids for ids in nodes if ids not in cached]
    trees = [runner.line_to(ids, nodes[ids][-1]) for ids in rest]
    excerpts = route.excerpts(trees, [nodes[ids] for ids in rest], [("resid_pre", 0), "resid_post", ("final", 0)])
    found |= zip(rest, map(_streams, excerpts), strict=True)
    means = torch.stack([found[ids][:, [nodes[ids].index(p) for p in positions]].mean(1) for ids, positions in places])
    runner.require_finite(means)
    # As transformers' hidden states do, the last four have `final` in place of the last block's output.
    last4 = torch.cat([means[:, :-2], means[:, -1:]], dim=1)[:, -4:].mean(1, keepdim=True)
    return torch.cat([means, last4], dim=1).cpu().numpy()


def _streams(activations: Activations) -> Float[Tensor, "depth node d_model"]:
    return torch.stack(
        [
            activations["resid_pre"][0],
            *(x for _, x in sorted(activations["resid_post"].items())),
            activations["final"][0],
        ]
    ).float()


@torch.no_grad()
def read_features(
    runner: Runner, places: Sequence[TokenSpan], sites: Sequence[Site]
) -> Float[np.ndarray, "place site feature"]:
    """The mean of each place's tokens' features. A basis with fewer than the largest is padded with zeros."""
    trees = [runner.line_to(ids, positions[-1]) for ids, positions in places]
    excerpts = runner.route.excerpts(trees, [own for _, own in places], {(site.name, site.layer) for site in sites})
    found = np.zeros((len(places), len(sites), max(site.basis.size for site in sites)), np.float32)
    for index, site in enumerate(sites):
        runner.require_finite(features := torch.stack([read_site(own, site).mean(0) for own in excerpts]))
        found[:, index, : site.basis.size] = features.cpu().numpy()
    return found
