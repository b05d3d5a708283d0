"""How time and memory grow with the job. Each line is one run in a fresh process, with the model loaded and warm."""

import argparse
from functools import partial
from itertools import islice, permutations
from tempfile import TemporaryDirectory

import numpy as np

import interp
from benchmarks import inputs
from benchmarks.harness import Contender, Work

SMALL = "distilbert/distilgpt2"


def _names(count: int) -> list[dict[str, str]]:
    """Distinct pairs that share next to nothing, so that more of them bring no savings."""
    names = sorted({pair.answer for pair in interp.datasets.ioi()})
    triples = list(islice(permutations(names, 3), 2000))[:: 2000 // count]
    text = "{0} met {1} and {2}. Then {0} and {3} waved to"
    return [
        {"clean": text.format(a, b, c, b), "corrupt": text.format(a, b, c, c), "answer": c, "foil": b}
        for a, b, c in triples
    ]


def many(probe: str, count: int) -> Work:
    model, rows = interp.load(SMALL), _names(count)
    run = interp.score if probe == "score" else partial(interp.sweep, sites="resid_post", at="last")
    return lambda little: np.array(len(run(model, rows[:2] if little else rows, progress=False).table))


def _long_pair(little: bool) -> dict[str, str]:
    rest = " ran" * (2 if little else 998)
    return {"clean": f"Anna{rest}", "corrupt": f"John{rest}", "answer": "her", "foil": "his"}


def long_text() -> Work:
    model = interp.load(inputs.GPT2)
    return lambda little: np.array(
        len(interp.sweep(model, [_long_pair(little)], "resid_post", at="last", progress=False).table)
    )


def long_patterns() -> Work:
    model = interp.load(inputs.GPT2)
    options = {"at": "all", "method": "attribution", "progress": False}
    return lambda little: np.array(len(interp.sweep(model, [_long_pair(little)], "pattern", **options).table))


def pool() -> Work:
    """500 responses to 20 items, with the outputs of all layers ranked."""
    model, items = interp.load("HuggingFaceTB/SmolLM2-135M", chat=False), interp.datasets.particles()
    rows = [
        pair.record() | {"id": f"{pair.id}/{n}", "followup": other.followup}
        for pair in items[::9]
        for n, other in enumerate(items[:25])
    ]
    options = {"at": "utterance:last", "sites": "resid_post", "k": 1, "controls": 1, "progress": False}
    return lambda little: np.array(0 if little else len(interp.localize(model, rows, **options).table))


def units(site: str, method: str) -> Work:
    model, pairs = interp.load(inputs.GPT2), interp.datasets.ioi()

    def work(little: bool) -> np.ndarray:
        model.clear_cache()
        summary = interp.sweep(
            model, pairs[:2] if little else pairs, site, at="all", method=method, progress=False
        ).summary()
        return np.array(len(summary.sort_values("effect")))

    return work


def collect(count: int) -> Work:
    model, texts = interp.load(inputs.GPT2), inputs.texts(count)

    def work(little: bool) -> np.ndarray:
        with TemporaryDirectory() as folder:
            found = interp.collect(model, texts[:8] if little else texts, out=folder, progress=False)
            return np.array(len(found["resid_post", 6]))

    return work


def features() -> Work:
    """The autoencoder has random weights, which cost the same as trained ones."""
    from sae_lens import TopKSAE, TopKSAEConfig

    model, pairs = interp.load(inputs.GPT2), interp.datasets.ioi()
    options = {
        "basis": {6: TopKSAE(TopKSAEConfig(d_in=768, d_sae=16_384, k=64))},
        "method": "attribution",
        "verify": 50,
    }

    def work(little: bool) -> np.ndarray:
        found = interp.sweep(model, pairs[:2] if little else pairs, "resid_post", at="all", **options, progress=False)
        return np.array(len(found.verification()))

    return work


JOBS = {
    "features": features,
    **{f"collect-{count}": partial(collect, count) for count in (2000, 20_000)},
    **{f"{probe}-{count}": partial(many, probe, count) for probe in ("score", "sweep") for count in (200, 2000)},
    "1000-tokens": long_text,
    "1000-tokens-patterns": long_patterns,
    "pool-500": pool,
    "heads-exact": partial(units, "head", "exact"),
    "neurons-attribution": partial(units, "neuron", "attribution"),
}


def main() -> None:
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--job", action="append", choices=list(JOBS), help="by default all; repeats")
    print("| job | rows | seconds | peak GB |\n" + "| --- " * 4 + "|")
    for name in flags.parse_args().job or JOBS:
        contender = Contender(JOBS[name])
        contender.run(little=True)
        run = contender.run()
        contender.close()
        print(f"| {name} | {run.values} | {run.seconds:.2f} | {run.peak_gb:.2f} |", flush=True)


if __name__ == "__main__":
    main()
