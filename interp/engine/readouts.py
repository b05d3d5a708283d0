"""Vectors read from a text at every depth."""

from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from interp.engine.cells import Activations
from interp.engine.route import places_in
from interp.engine.runner import Runner
from interp.engine.trees import Tree

# A text's tokens, and the positions whose vectors are averaged.
Place = tuple[tuple[int, ...], tuple[int, ...]]


@torch.no_grad()
def read_vectors(runner: Runner, places: Sequence[Place]) -> Float[np.ndarray, "place readout d_model"]:
    """At `embed`, each layer's `resid_post`, `final` and `last4`, from one pass per distinct text."""
    wanted: dict[tuple[int, ...], set[int]] = {}
    for ids, positions in places:
        wanted.setdefault(ids, set()).update(positions)
    nodes = {ids: sorted(positions) for ids, positions in wanted.items()}
    route, stream = runner.route, places_in(runner.network, ["resid_post"])
    cached = {ids: run for ids in nodes if (run := runner.cache.get(Tree.line(ids), stream))}
    found = {ids: _streams(run.activations)[:, nodes[ids]] for ids, run in cached.items()}
    rest = [ids for ids in nodes if ids not in cached]
    # Tokens after the last one read cannot change it.
    trees = [Tree.line(ids[: nodes[ids][-1] + 1]) for ids in rest]
    excerpts = route.excerpts(trees, [nodes[ids] for ids in rest], [("resid_pre", 0), "resid_post", ("final", 0)])
    found |= zip(rest, map(_streams, excerpts), strict=True)
    read = torch.stack([found[ids][:, [nodes[ids].index(p) for p in positions]].mean(1) for ids, positions in places])
    runner.require_finite(read)
    # As transformers' hidden states do, the last four have `final` in place of the last block's output.
    last4 = torch.cat([read[:, :-2], read[:, -1:]], dim=1)[:, -4:].mean(1, keepdim=True)
    return torch.cat([read, last4], dim=1).cpu().numpy()


def _streams(activations: Activations) -> Float[Tensor, "depth node d_model"]:
    return torch.stack(
        [
            activations["resid_pre"][0],
            *(x for _, x in sorted(activations["resid_post"].items())),
            activations["final"][0],
        ]
    ).float()
