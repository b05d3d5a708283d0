"""Cross-validation of word similarity: how well do cosines follow people on words that played no part in any choice?

A *setting* is a read-out with a correction. In each fold the best setting is chosen on the other folds' words.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from interp.errors import InputError
from interp.methods.senses.geometry import CORRECTIONS
from interp.methods.senses.word_readings import BLEND, BLENDED, single_readings
from interp.methods.senses.word_vectors import BANDS, WordVectors
from interp.stats.folds import even_folds
from interp.stats.statistics import Statistic, accuracy, auc, spearman, with_interval

FOLDS = 5


def held_out(vectors: WordVectors, pairs: pd.DataFrame, readings: Sequence[str], seed: int) -> pd.DataFrame:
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
