"""Vectors read from a text at every depth."""

from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Float

from interp.engine.runner import Runner
from interp.engine.trees import Tree

# A text's tokens, and the positions whose vectors are averaged.
Place = tuple[tuple[int, ...], tuple[int, ...]]


def read_vectors(runner: Runner, places: Sequence[Place]) -> Float[np.ndarray, "place readout d_model"]:
    """At `embed`, each layer's `resid_post`, `final` and `last4`, from one pass per distinct text."""
    ends: dict[tuple[int, ...], int] = {}
    for ids, positions in places:
        ends[ids] = max(ends.get(ids, 0), positions[-1] + 1)
    # Tokens after the last one read cannot change it.
    trees = [Tree.line(ids[:end]) for ids, end in ends.items()]
    runs = dict(zip(ends, runner.passes(trees, ["resid_pre", "resid_post"]), strict=True))
    vectors = []
    for ids, positions in places:
        run = runs[ids]
        streams = [
            run["resid_pre", 0],
            *(run["resid_post", layer] for layer in range(runner.network.n_layers)),
            run.final,
        ]
        read = torch.stack([stream[positions[0] : positions[-1] + 1] for stream in streams]).float().mean(1)
        # As transformers' hidden states do, the last four have `final` in place of the last block's output.
        vectors.append(torch.cat([read, torch.cat([read[:-2], read[-1:]])[-4:].mean(0, keepdim=True)]))
    return torch.stack(vectors).cpu().numpy()
