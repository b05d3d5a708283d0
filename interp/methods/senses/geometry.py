"""Cosines between vectors, and the corrections for a space whose vectors all point one way.

A *read-out* is a depth at which a token's vector is taken: the embedding, the residual stream after a layer, the output
of the final norm, or the mean of the last four of those.
"""

from collections.abc import Sequence
from typing import Literal, get_args

import numpy as np
import pandas as pd
import scipy
from jaxtyping import Float, Int

Correction = Literal["none", "centre", "standardise", "remove_top"]
CORRECTIONS: tuple[Correction, ...] = get_args(Correction)
TOP_COMPONENTS = 3
TOP_DIMENSIONS = 3

Vectors = Float[np.ndarray, "vector d_model"]


def readouts(n_layers: int) -> pd.DataFrame:
    """Name the read-outs that the engine gives, in its order."""
    names = ["embed", *["resid_post"] * n_layers, "final", "last4"]
    return pd.DataFrame({"readout": names, "layer": pd.array([None, *range(n_layers), None, None], dtype="Int64")})


def to_bytes(vectors: Float[np.ndarray, "vector readout d_model"]) -> list[bytes]:
    """Pack the vectors so that they can be saved as one column of a table."""
    return [vector.astype("<f4").tobytes() for vector in vectors]


def from_bytes(packed: Sequence[bytes], d_model: int) -> Float[np.ndarray, "vector readout d_model"]:
    return np.frombuffer(b"".join(packed), "<f4").reshape(len(packed), -1, d_model)


def corrected(
    vectors: Vectors, correction: str, fitted_on: Vectors, counts: Int[np.ndarray, " vector"] | None = None
) -> Vectors:
    """Apply a correction whose mean, spread or components are those of the sample `fitted_on`.

    `counts` says how often each of its vectors is in the sample, which is quicker than repeating them.
    """
    if correction == "none":
        return vectors
    counts = np.ones(len(fitted_on), int) if counts is None else counts
    # In float64 the mean of equal vectors is exactly that vector, so that they become zeros.
    mean = (counts @ fitted_on.astype(float) / counts.sum()).astype(vectors.dtype)
    vectors = vectors - mean
    if correction == "centre":
        return vectors
    sample = (fitted_on - mean) * np.sqrt(counts / counts.sum(), dtype=vectors.dtype)[:, None]
    if correction == "standardise":
        spread = np.linalg.norm(sample, axis=0)
        return vectors / np.where(spread > 0, spread, 1)
    count = min(TOP_COMPONENTS, min(sample.shape) - 2)
    if count < 1:
        return vectors
    # The smaller of the two Gram matrices has the same leading components.
    is_wide = len(sample) < sample.shape[1]
    gram = sample @ sample.T if is_wide else sample.T @ sample
    top = scipy.linalg.eigh(gram, subset_by_index=(len(gram) - count, len(gram) - 1))[1].T
    top = np.nan_to_num(normalised(top @ sample) if is_wide else top)
    return vectors - vectors @ top.T @ top


def cosines(vectors: Vectors, sides: Int[np.ndarray, "pair 2"]) -> Float[np.ndarray, " pair"]:
    """Give the cosine of the two rows that each pair names. A vector of zeros has no direction, and gives NaN."""
    vectors = vectors.astype(float)
    norms = np.sqrt(np.einsum("vd,vd->v", vectors, vectors))[sides].prod(1)
    return np.einsum("pd,pd->p", vectors[sides[:, 0]], vectors[sides[:, 1]]) / np.where(norms > 0, norms, np.nan)


def normalised(vectors: Vectors) -> Vectors:
    norms = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return vectors / np.where(norms > 0, norms, np.nan)


def anisotropy_of(vectors: Float[np.ndarray, "pair 2 d_model"], correction: str) -> pd.DataFrame:
    """Give each pair's `cosine`, and the part of it in the dimensions that add most to the mean cosine."""
    flat = vectors.reshape(-1, vectors.shape[-1])
    flat = normalised(corrected(flat, correction, flat))
    parts = (flat[::2] * flat[1::2]).astype(float)
    top = np.argsort(-np.nansum(parts, 0))[:TOP_DIMENSIONS]
    return pd.DataFrame({"cosine": parts.sum(1), "cosine_in_top": parts[:, top].sum(1)})
