"""The mean vector of some tokens of a text, at every depth of the model or as the features of a basis."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from interp.backend.sites import Site
from interp.backend.taps import FINAL
from interp.engine.cells import Activations, read_site
from interp.engine.route import locations_in
from interp.engine.runner import Runner
from interp.engine.trees import Tree

# A text's tokens, and the positions whose vectors are averaged.
TokenSpan = tuple[tuple[int, ...], tuple[int, ...]]


@torch.no_grad()
def read_vectors(runner: Runner, spans: Sequence[TokenSpan]) -> Float[np.ndarray, "span readout d_model"]:
    """Read `embed`, each layer's `resid_post`, `final` and `last4`, from one pass for each distinct text."""
    wanted: dict[tuple[int, ...], set[int]] = defaultdict(set)
    for ids, positions in spans:
        wanted[ids].update(positions)
    nodes = {ids: sorted(positions) for ids, positions in wanted.items()}
    route, locations = runner.route, locations_in(runner.network, [("resid_pre", 0), "resid_post", FINAL])
    vectors = {}
    for ids in nodes:
        if run := runner.cache.get(Tree.line(ids), locations):
            vectors[ids] = _by_depth(run.activations)[:, nodes[ids]]
    uncached = [ids for ids in nodes if ids not in vectors]
    trees = [runner.line_to(ids, nodes[ids][-1]) for ids in uncached]
    excerpts = route.excerpts(trees, [nodes[ids] for ids in uncached], locations)
    vectors |= zip(uncached, map(_by_depth, excerpts), strict=True)
    means = torch.stack([vectors[ids][:, list(map(nodes[ids].index, positions))].mean(1) for ids, positions in spans])
    runner.require_finite(means)
    # As in transformers' hidden states, the last four have `final` in place of the last block's output.
    last4 = torch.cat([means[:, :-2], means[:, -1:]], dim=1)[:, -4:].mean(1, keepdim=True)
    return torch.cat([means, last4], dim=1).cpu().numpy()


def _by_depth(activations: Activations) -> Float[Tensor, "depth node d_model"]:
    blocks = [x for _, x in sorted(activations["resid_post"].items())]
    return torch.stack([activations["resid_pre"][0], *blocks, activations["final"][0]]).float()


@torch.no_grad()
def read_features(
    runner: Runner, spans: Sequence[TokenSpan], sites: Sequence[Site]
) -> Float[np.ndarray, "span site feature"]:
    """Average the features of each span's tokens. A basis with fewer features than the largest is padded with zeros."""
    trees = [runner.line_to(ids, positions[-1]) for ids, positions in spans]
    locations = {(site.name, site.layer) for site in sites}
    excerpts = runner.route.excerpts(trees, [positions for _, positions in spans], locations)
    means = np.zeros((len(spans), len(sites), max(site.basis.size for site in sites)), np.float32)
    for index, site in enumerate(sites):
        features = torch.stack([read_site(excerpt, site).mean(0) for excerpt in excerpts])
        runner.require_finite(features)
        means[:, index, : site.basis.size] = features.cpu().numpy()
    return means
