"""From saved word vectors to cosines, under any reading and correction."""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from interp.methods.senses import geometry
from interp.stimuli.words import BLEND

BLENDED = ("echo", "recall", "anaphor", "define", "kind", "category", "substitute", "blank")
# Stretches of layers that the blend can average, as shares of the depth. It reports the first.
BANDS = {"upper": (0.25, 1.0), "middle": (0.25, 0.75), "late": (0.5, 1.0)}


def single_readings(readings: Sequence[str]) -> list[str]:
    """The readings that need vectors: the blend stands for its parts."""
    return list(dict.fromkeys(part for name in readings for part in (BLENDED if name == BLEND else [name])))


class WordVectors:
    """`links` names, for each pair and reading, two rows of `vectors`. With `coded` layers, they hold features."""

    def __init__(
        self, tables: dict[str, pd.DataFrame], ids: Sequence[str], layers: int, d_model: int, coded: Sequence[int] = ()
    ) -> None:
        self.links = tables["links"].assign(index=pd.Index(ids).get_indexer(tables["links"]["id"]))
        self.cells = tables["vectors"]["vector"].to_numpy()
        self.readouts = geometry.readouts(layers + 3)
        self.coded = coded
        if coded:
            self.readouts = self.readouts.take([1 + layer for layer in coded]).reset_index(drop=True)
        self.pairs, self.layers, self.d_model = len(ids), layers, d_model

    def cosines(
        self, reading: str, correction: str, fitting: Bool[np.ndarray, " pair"] | None = None
    ) -> Float[np.ndarray, "readout pair"]:
        """The correction is fitted on both vectors of the pairs `fitting`: by default, of all."""
        if reading == BLEND:
            return np.mean([self.cosines(name, correction, fitting) for name in BLENDED], axis=0)
        found = np.full((len(self.readouts), self.pairs), np.nan)
        links = self.links[self.links["reading"] == reading]
        rows, sides = np.unique(links[["first", "second"]].to_numpy(int), return_inverse=True)
        fitted, counts = np.unique(sides if fitting is None else sides[fitting[links["index"]]], return_counts=True)
        if len(fitted):
            vectors = geometry.from_cells(self.cells[rows].tolist(), self.d_model)
            for readout, raw in enumerate(vectors.transpose(1, 0, 2)):
                own = geometry.corrected(raw, correction, raw[fitted], counts)
                # Equal vectors must tie at 1. Their rounding errors differ by word, and would correlate.
                found[readout, links["index"]] = geometry.cosines(own, sides).round(9)
        return found

    def bands(self, cosines: Float[np.ndarray, "readout pair"]) -> Float[np.ndarray, "band pair"]:
        ends = ((int(start * self.layers), math.ceil(stop * self.layers)) for start, stop in BANDS.values())
        return np.stack([cosines[1 + start : 1 + stop].mean(0) for start, stop in ends])

    def table(self, reading: str, correction: str) -> pd.DataFrame:
        cosines, names = self.cosines(reading, correction), self.readouts
        if reading == BLEND:
            cosines = np.concatenate([cosines, self.bands(cosines)[:1]])
            names = pd.concat([names, names[:1].assign(readout=next(iter(BANDS)))], ignore_index=True)
        readout, index = np.indices(cosines.shape).reshape(2, -1)
        rows = pd.DataFrame({"index": index, "reading": reading, "correction": correction})
        return rows.join(names.take(readout).reset_index(drop=True)).assign(
            cosine=cosines.ravel(), **self._overlaps(reading)
        )

    def _overlaps(self, reading: str) -> dict[str, np.ndarray]:
        """Of features, the weight that the two vectors share, as a part of what either has."""
        if not self.coded:
            return {}
        found, links = np.full((len(self.coded), self.pairs), np.nan), self.links[self.links["reading"] == reading]
        for index, *rows in links[["index", "first", "second"]].to_numpy(int):
            both = np.abs(geometry.from_cells(self.cells[rows].tolist(), self.d_model))
            either = both.max(0).sum(-1)
            found[:, index] = both.min(0).sum(-1) / np.where(either > 0, either, np.nan)
        return {"overlap": found.ravel()}
