"""Cosines between vectors, and the corrections for a space whose vectors all point one way."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from scipy.linalg import eigh

CORRECTIONS = ("none", "centre", "standardise", "remove_top")
TOP_COMPONENTS = 3
TOP_DIMENSIONS = 3

Vectors = Float[np.ndarray, "vector d_model"]


def readouts(count: int) -> pd.DataFrame:
    """The names of the `count` read-outs that the engine gives, in its order."""
    layers = range(count - 3)
    names = ["embed", *["resid_post"] * len(layers), "final", "last4"]
    return pd.DataFrame({"readout": names, "layer": pd.array([None, *layers, None, None], dtype="Int64")})


def to_cells(vectors: Float[np.ndarray, "vector readout d_model"]) -> list[bytes]:
    return [vector.astype("<f4").tobytes() for vector in vectors]


def from_cells(cells: Sequence[bytes], d_model: int) -> Float[np.ndarray, "vector readout d_model"]:
    return np.frombuffer(b"".join(cells), "<f4").reshape(len(cells), -1, d_model)


def corrected(
    vectors: Vectors, correction: str, fitted_on: Vectors, counts: Int[np.ndarray, " vector"] | None = None
) -> Vectors:
    """`counts` says how often each vector of `fitted_on` is in the sample, which is quicker than repeating it."""
    if correction == "none":
        return vectors
    counts = np.ones(len(fitted_on), int) if counts is None else counts
    # In float64 the mean of equal vectors is exactly that vector, so that they become zeros.
    mean = (counts @ fitted_on.astype(float) / counts.sum()).astype(vectors.dtype)
    if correction == "centre":
        return vectors - mean
    vectors, sample = vectors - mean, (fitted_on - mean) * np.sqrt(counts / counts.sum(), dtype=vectors.dtype)[:, None]
    if correction == "standardise":
        spread = np.linalg.norm(sample, axis=0)
        return vectors / np.where(spread > 0, spread, 1)
    if (count := min(TOP_COMPONENTS, min(sample.shape) - 2)) > 0:
        # The smaller of the two Gram matrices has the same leading components.
        wide = len(sample) < sample.shape[1]
        gram = sample @ sample.T if wide else sample.T @ sample
        top = eigh(gram, subset_by_index=(len(gram) - count, len(gram) - 1))[1].T
        top = np.nan_to_num(unit(top @ sample) if wide else top)
        return vectors - vectors @ top.T @ top
    return vectors


def cosines(vectors: Vectors, sides: Int[np.ndarray, "pair 2"]) -> Float[np.ndarray, " pair"]:
    """Give the cosine of the two rows that each pair names. A vector of zeros has no direction, and gives NaN."""
    vectors = vectors.astype(float)
    norms = np.sqrt(np.einsum("vd,vd->v", vectors, vectors))[sides].prod(1)
    return np.einsum("pd,pd->p", vectors[sides[:, 0]], vectors[sides[:, 1]]) / np.where(norms > 0, norms, np.nan)


def unit(vectors: Vectors) -> Vectors:
    norms = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return vectors / np.where(norms > 0, norms, np.nan)


def cosine_parts(first: Vectors, second: Vectors) -> Vectors:
    """Each dimension's part of each pair's cosine. A vector of zeros has no direction, and gives NaN."""
    return unit(first) * unit(second)


def anisotropy_of(vectors: Float[np.ndarray, "pair 2 d_model"], correction: str) -> pd.DataFrame:
    """Each pair's `cosine`, and the part of it in the dimensions that add most to the mean cosine."""
    flat = vectors.reshape(-1, vectors.shape[-1])
    flat = corrected(flat, correction, flat)
    parts = cosine_parts(flat[::2], flat[1::2]).astype(float)
    top = np.argsort(-np.nansum(parts, 0))[:TOP_DIMENSIONS]
    return pd.DataFrame({"cosine": parts.sum(1), "cosine_in_top": parts[:, top].sum(1)})
