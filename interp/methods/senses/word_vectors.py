"""From saved word vectors to cosines, and from those to a cross-validated agreement with people.

A *setting* is a read-out with a correction. In each fold, the best setting is chosen on the other folds' words.
"""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from interp.errors import InputError
from interp.methods.senses import geometry
from interp.methods.senses.geometry import CORRECTIONS
from interp.methods.senses.word_readings import BLEND, BLENDED, single_readings
from interp.results.files import Tables
from interp.stats.statistics import Statistic, accuracy, auc, even_folds, spearman, with_interval

FOLDS = 5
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


def cross_validate(vectors: WordVectors, pairs: pd.DataFrame, readings: Sequence[str], seed: int) -> pd.DataFrame:
    """Give a row for each reading, with its held-out statistic and the settings that were chosen."""
    column = next((name for name in ("human", "same") if pairs[name].notna().any()), None)
    if column is None:
        raise InputError("A held-out figure needs people's judgements: a human or a same column.")
    name, statistic = ("spearman", spearman) if column == "human" else ("auc", auc)
    judgements, groups = pairs[column].to_numpy(), pairs["group"]
    judged = ~np.isnan(judgements)
    folds = groups.map(even_folds(groups[judged], FOLDS, seed)).to_numpy()
    tests: dict[str, list[pd.DataFrame]] = {}
    for fold in range(FOLDS):
        for reading, (settings, cosines) in _candidates(vectors, readings, folds != fold).items():
            usable = judged & ~np.isnan(cosines).all(0)
            train, test = usable & (folds != fold), usable & (folds == fold)
            # A setting under which some pair has no cosine is not chosen.
            complete = np.flatnonzero(~np.isnan(cosines[:, usable]).any(1))
            if train.sum() < 3 or not test.any() or not len(complete):
                continue
            on_train = statistic(cosines[complete][:, train], judgements[train])
            best = complete[np.nan_to_num(on_train, nan=-1).argmax()]
            tested = pd.DataFrame({"cosine": cosines[best], "judgement": judgements, "group": groups.to_numpy()})[test]
            if column == "same":
                tested["called_same"] = tested["cosine"] > _threshold(cosines[best, train], judgements[train])
            tests.setdefault(reading, []).append(tested.assign(fold=fold, setting=settings[best]))
    rows = []
    for reading, frames in tests.items():
        tested = pd.concat(frames, ignore_index=True)
        row = {"reading": reading, "n": len(tested)} | _mean_over_folds(name, statistic, tested, "cosine")
        if column == "same":
            row |= _mean_over_folds("accuracy", accuracy, tested, "called_same")
        chosen = Counter(tested.drop_duplicates("fold")["setting"]).most_common()
        rows.append(row | {"chosen": "; ".join(f"{setting} ({count}×)" for setting, count in chosen)})
    return pd.DataFrame(rows)


def _candidates(
    vectors: WordVectors, readings: Sequence[str], fitting: Bool[np.ndarray, " pair"]
) -> dict[str, tuple[list[str], Float[np.ndarray, "setting pair"]]]:
    """Give each reading's settings by name, with their cosines. Under "any", the reading is part of the setting."""
    readouts = [name if pd.isna(layer) else f"layer {layer}" for name, layer in vectors.readouts.to_numpy()]
    settings = [f"{readout}, {correction}" for correction in CORRECTIONS for readout in readouts]
    cosines = {
        name: [vectors.cosines(name, correction, fitting) for correction in CORRECTIONS]
        for name in single_readings(readings)
    }
    candidates = {name: (settings, np.concatenate(by_correction)) for name, by_correction in cosines.items()}
    rivals = [name for name in cosines if name != "generated"]
    if len(rivals) > 1:
        labels = [f"{name}, {setting}" for name in rivals for setting in settings]
        candidates["any"] = labels, np.concatenate([candidates[name][1] for name in rivals])
    if BLEND in readings:
        by_correction = np.mean([cosines[name] for name in BLENDED], axis=0)
        labels = [f"{band}, {correction}" for correction in CORRECTIONS for band in BANDS]
        candidates[BLEND] = labels, np.concatenate([vectors.band_means(blended) for blended in by_correction])
    return candidates


def _threshold(cosines: Float[np.ndarray, " pair"], same: Float[np.ndarray, " pair"]) -> float:
    """Find the cut that labels the most pairs rightly."""
    order = np.argsort(cosines)
    # Raising the cut past a pair gains one if its senses differ, and loses one if they are the same.
    gains = np.cumsum(np.append(0, 1 - 2 * same[order]))
    edges = np.concatenate([[-np.inf], cosines[order], [np.inf]])
    # No cut can fall between equal values.
    best = np.where(edges[:-1] < edges[1:], gains, -np.inf).argmax()
    return float(edges[best] + edges[best + 1]) / 2


def _mean_over_folds(name: str, statistic: Statistic, tested: pd.DataFrame, column: str) -> dict[str, float]:
    values, judgements, folds = (tested[key].to_numpy() for key in (column, "judgement", "fold"))
    estimate, low, high = with_interval(statistic, values, judgements, tested["group"], folds).tolist()
    return {name: estimate, f"{name}_low": low, f"{name}_high": high}
