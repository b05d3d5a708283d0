"""Does a word's surprisal predict how long people take to read it, in Natural Stories (Futrell et al. 2021)?"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats

import interp
from experiments.common import publish


def slopes(table: pd.DataFrame) -> pd.Series:
    """In one story: milliseconds a bit for a word and for the one before, beside both lengths and its place."""
    words = table.assign(zone=table["zone"].astype(int), letters=table["word"].str.len()).sort_values("zone")
    of_word = words[["surprisal", "letters"]]
    predictors = pd.concat([of_word, of_word.shift().add_prefix("previous "), words["zone"]], axis=1).assign(
        constant=1
    )[1:]
    fit = np.linalg.lstsq(predictors.to_numpy(float), words["meanItemRT"][1:].to_numpy(float))[0]
    return pd.Series(fit, predictors.columns)[["surprisal", "previous surprisal"]]


def run(model: interp.Model, file: Path, out: Path) -> pd.DataFrame:
    stories, rows = interp.read_regions(file), []
    for correction in (None, "space"):
        result = interp.surprisal(model, stories, correction=correction, out=out / f"correction-{correction}".lower())
        for name, values in result.table.groupby("item").apply(slopes).items():
            low, high = stats.ttest_1samp(values, 0).confidence_interval()
            slope = {"ms": values.mean(), "ms_low": low, "ms_high": high}
            rows.append({"correction": correction or "none", "a bit of": name, "stories": len(values)} | slope)
    publish(out, "reading-times", table := pd.DataFrame(rows), result.text_figure(1))
    return table


if __name__ == "__main__":
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("file", type=Path, help="the corpus's processed_wordinfo.tsv")
    flags.add_argument("--model", default="openai-community/gpt2")
    flags.add_argument("--out", type=Path, default=Path("runs/reading-times"))
    given = flags.parse_args()
    run(interp.load(given.model), given.file, given.out)
