"""How well cosines follow people on words that no choice has seen."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import pandas as pd
from jaxtyping import Float

from interp.errors import InputError
from interp.methods.senses.geometry import CORRECTIONS
from interp.methods.senses.word_vectors import BANDS, BLEND, BLENDED, WordVectors, single_readings
from interp.stats.folds import even_folds
from interp.stats.statistics import Statistic, accuracy, auc, spearman, with_interval

FOLDS = 5
# One fold's test: the values, the judgements, and the words that they belong to.
Trial = tuple[np.ndarray, np.ndarray, pd.Series]
# The settings' names, and each one's cosines.
Candidates = tuple[list[str], Float[np.ndarray, "setting pair"]]


def held_out(vectors: WordVectors, pairs: pd.DataFrame, readings: Sequence[str], seed: int) -> pd.DataFrame:
    column = next((name for name in ("human", "same") if pairs[name].notna().any()), None)
    if column is None:
        raise InputError("A held-out figure needs people's judgements: a human or a same column.")
    name, statistic = ("spearman", spearman) if column == "human" else ("auc", auc)
    judgements, groups = pairs[column].to_numpy(), pairs["group"]
    judged = ~np.isnan(judgements)
    folds = groups.map(even_folds(groups[judged], FOLDS, seed)).to_numpy()
    trials: dict[str, list[tuple[str, Trial, Trial]]] = {}
    for fold in range(FOLDS):
        for reading, (settings, cosines) in _candidates(vectors, readings, folds != fold).items():
            usable = judged & ~np.isnan(cosines).all(0)
            train, test = usable & (folds != fold), usable & (folds == fold)
            if train.sum() > 2 and test.any():
                # A setting under which some pair has no cosine is not chosen.
                whole = np.flatnonzero(~np.isnan(cosines[:, usable]).any(1))
                if not len(whole):
                    continue
                best = whole[np.nan_to_num(statistic(cosines[whole][:, train], judgements[train]), nan=-1).argmax()]
                values = cosines[best]
                calls = (
                    values[test] > _threshold(values[train], judgements[train]) if column == "same" else values[test]
                )
                both = ((own, judgements[test], groups[test]) for own in (values[test], calls))
                trials.setdefault(reading, []).append((settings[best], next(both), next(both)))
    rows = []
    for reading, own in trials.items():
        chosen, ranked, called = zip(*own, strict=True)
        row = {"reading": reading, "n": sum(len(trial[0]) for trial in ranked)} | _over_folds(name, statistic, ranked)
        if column == "same":
            row |= _over_folds("accuracy", accuracy, called)
        rows.append(
            row
            | {"chosen": "; ".join(f"{setting} ({count}×)" for setting, count in Counter[str](chosen).most_common())}
        )
    return pd.DataFrame(rows)


def _candidates(vectors: WordVectors, readings: Sequence[str], fitting: np.ndarray) -> dict[str, Candidates]:
    """What each row may choose among. The row "any" also chooses the reading."""
    names = [name if pd.isna(layer) else f"layer {layer}" for name, layer in vectors.readouts.to_numpy()]
    singles = single_readings(readings)
    cosines = {name: [vectors.cosines(name, correction, fitting) for correction in CORRECTIONS] for name in singles}
    settings = [f"{name}, {correction}" for correction in CORRECTIONS for name in names]
    found = {name: (settings, np.concatenate(own)) for name, own in cosines.items()}
    if len(rivals := [name for name in singles if name != "generated"]) > 1:
        labels = [f"{name}, {setting}" for name in rivals for setting in settings]
        found["any"] = labels, np.concatenate([found[name][1] for name in rivals])
    if BLEND in readings:
        means = np.mean([cosines[name] for name in BLENDED], axis=0)
        labels = [f"{band}, {correction}" for correction in CORRECTIONS for band in BANDS]
        found[BLEND] = labels, np.concatenate([vectors.bands(own) for own in means])
    return found


def _threshold(values: np.ndarray, labels: np.ndarray) -> float:
    """The cut that labels the most pairs rightly."""
    order = np.argsort(values)
    gains = np.cumsum(np.append(0, 1 - 2 * labels[order]))
    edges = np.concatenate([[-np.inf], values[order], [np.inf]])
    # No cut can fall between equal values.
    best = np.where(edges[:-1] < edges[1:], gains, -np.inf).argmax()
    return float(edges[best] + edges[best + 1]) / 2


def _over_folds(name: str, statistic: Statistic, trials: Sequence[Trial]) -> dict[str, float]:
    """The mean over the folds that have the statistic, with an interval that goes by word."""
    values, judgements, words = map(np.concatenate, zip(*trials, strict=True))
    folds = np.repeat(range(len(trials)), [len(own) for own, _, _ in trials])
    found = with_interval(statistic, values, judgements, pd.Series(words), folds)
    return dict(zip((name, f"{name}_low", f"{name}_high"), found.tolist(), strict=True))
