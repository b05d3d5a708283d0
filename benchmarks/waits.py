"""What a user waits for besides the probe: saving and held-out statistics; and how well a dry run foresees it."""

import argparse
import time
import warnings
from collections.abc import Callable
from functools import partial
from itertools import combinations
from random import Random
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import interp
from benchmarks import inputs


def word_pairs() -> list[dict[str, object]]:
    """672 pairs in the shape of RAW-C: 112 words, each in four sentences. The ratings are random numbers."""
    random, sentences = Random(0), iter(inputs.texts(448))
    words = sorted({word for text in inputs.texts(500) for word in text.split() if word.isalpha() and word.islower()})
    rows = []
    for word in [word for word in words if len(word) > 3][:112]:
        others = ([other for other in next(sentences).split() if word not in other.lower()] for _ in range(4))
        texts = [" ".join([words[0], word, *words[1:5]]) for words in others]
        rows += [{"word": word, "first": a, "second": b, "human": random.random()} for a, b in combinations(texts, 2)]
    return rows


# job: (the probe, a function that gives its items, and its options)
JOBS = {
    "score": (interp.score, lambda: inputs.blimp()[1][:400], {}),
    "heads": (interp.sweep, interp.datasets.ioi, {"sites": "head", "at": "last"}),
    "neurons": (interp.sweep, interp.datasets.ioi, {"sites": "neuron", "at": "all", "method": "attribution"}),
    "localize": (interp.localize, interp.datasets.ioi, {}),
    "collect": (interp.collect, partial(inputs.texts, 300), {}),
    "sample": (interp.sample, interp.datasets.dialogues, {"n": 4, "max_tokens": 8}),
    "blend": (interp.similarity, lambda: interp.read_word_pairs(word_pairs()), {"reading": "blend"}),
}


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    done = work()
    return time.perf_counter() - start, done


def measure(model: "interp.Model", job: str) -> list[float]:
    """The dry run's estimate, the job with `out=`, saving alone, and `held_out()` where there is one."""
    probe, items, options = JOBS[job]
    with TemporaryDirectory() as folder:
        call = {"out": f"{folder}/job", "progress": False, **options}
        expected = interp.estimate(probe, model, some := items(), **call).seconds
        model.clear_cache()
        whole, _ = timed(lambda: probe(model, some, **call))
        # Opened anew, it has no summary or figure yet.
        result = interp.open_result(call["out"])
        saving, _ = timed(lambda: result.save(f"{folder}/copy"))
        return [expected, whole, saving, *([timed(result.held_out)[0]] if job == "blend" else [])]


def main() -> None:
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--job", action="append", choices=list(JOBS), help="by default all; repeats")
    flags.add_argument("--repeats", type=int, default=3)
    given, model = flags.parse_args(), interp.load(inputs.GPT2, device="cpu")
    warnings.simplefilter("ignore")
    print("| job | dry run's estimate (s) | with out= (s) | saving alone (s) | held_out (s) |\n" + "| --- " * 5 + "|")
    for job in given.job or JOBS:
        runs = [measure(model, job) for _ in range(given.repeats)]
        print(f"| {job} | {' | '.join(f'{median(times):.3g}' for times in zip(*runs, strict=True))} |", flush=True)


if __name__ == "__main__":
    main()
