"""From saved word vectors to cosines, under any reading and correction."""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from interp.methods.senses import geometry
from interp.methods.senses.word_readings import BLEND, BLENDED
from interp.results.files import Tables

# Stretches of layers that the blend can average, as shares of the depth. Its table has "upper".
BANDS = {"upper": (0.25, 1.0), "middle": (0.25, 0.75), "late": (0.5, 1.0)}


class WordVectors:
    """The table "vectors" has each distinct vector once. "links" names two of its rows for each pair and reading.

    If layers are `coded`, the vectors are the features of a basis, and those layers are the only read-outs.
    """

    def __init__(
        self, tables: Tables, ids: Sequence[str], layers: int, d_model: int, coded: Sequence[int] = ()
    ) -> None:
        self.links = tables["links"].assign(index=pd.Index(ids).get_indexer(tables["links"]["id"]))
        self.packed = tables["vectors"]["vector"].to_numpy()
        self.readouts = geometry.readouts(layers)
        if coded:
            self.readouts = self.readouts.take([1 + layer for layer in coded]).reset_index(drop=True)
        self.n_pairs, self.n_layers, self.d_model, self.are_features = len(ids), layers, d_model, bool(coded)

    def cosines(
        self, reading: str, correction: str, fitting: Bool[np.ndarray, " pair"] | None = None
    ) -> Float[np.ndarray, "readout pair"]:
        """The correction is fitted on both vectors of the pairs `fitting`, or by default of all pairs."""
        if reading == BLEND:
            return np.mean([self.cosines(name, correction, fitting) for name in BLENDED], axis=0)
        cosines = np.full((len(self.readouts), self.n_pairs), np.nan)
        links = self.links[self.links["reading"] == reading]
        rows, sides = np.unique(links[["first", "second"]].to_numpy(int), return_inverse=True)
        fitted, counts = np.unique(sides if fitting is None else sides[fitting[links["index"]]], return_counts=True)
        if len(fitted):
            vectors = geometry.from_bytes(self.packed[rows].tolist(), self.d_model)
            for readout, raw in enumerate(vectors.transpose(1, 0, 2)):
                corrected = geometry.corrected(raw, correction, raw[fitted], counts)
                # Equal vectors must tie at 1. Their rounding errors differ by word, and would correlate.
                cosines[readout, links["index"]] = geometry.cosines(corrected, sides).round(9)
        return cosines

    def band_means(self, cosines: Float[np.ndarray, "readout pair"]) -> Float[np.ndarray, "band pair"]:
        ends = ((int(start * self.n_layers), math.ceil(stop * self.n_layers)) for start, stop in BANDS.values())
        return np.stack([cosines[1 + start : 1 + stop].mean(0) for start, stop in ends])

    def table(self, reading: str, correction: str) -> pd.DataFrame:
        """Give a row for each read-out and pair."""
        cosines, names = self.cosines(reading, correction), self.readouts
        if reading == BLEND:
            cosines = np.concatenate([cosines, self.band_means(cosines)[:1]])
            names = pd.concat([names, names[:1].assign(readout="upper")], ignore_index=True)
        readout, index = np.indices(cosines.shape).reshape(2, -1)
        rows = pd.DataFrame({"index": index, "reading": reading, "correction": correction})
        rows = rows.join(names.take(readout).reset_index(drop=True)).assign(cosine=cosines.ravel())
        return rows.assign(overlap=self._overlaps(reading).ravel()) if self.are_features else rows

    def _overlaps(self, reading: str) -> Float[np.ndarray, "readout pair"]:
        """Give the weight of the features that the two vectors share, as a part of the weight that either has."""
        overlaps = np.full((len(self.readouts), self.n_pairs), np.nan)
        links = self.links[self.links["reading"] == reading]
        for index, *rows in links[["index", "first", "second"]].to_numpy(int):
            both = np.abs(geometry.from_bytes(self.packed[rows].tolist(), self.d_model))
            either = both.max(0).sum(-1)
            overlaps[:, index] = both.min(0).sum(-1) / np.where(either > 0, either, np.nan)
        return overlaps
