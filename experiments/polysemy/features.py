"""Do a sparse autoencoder's features tell a word's senses apart, and follow people better than the cosine?"""

from pathlib import Path

import interp
from experiments.autoencoder import trained
from experiments.common import publish, single_model, stacked


def run(model: interp.Model, out: Path, steps: int = 1500, every: int = 1) -> None:
    layer = model.n_layers // 2
    basis = {layer: trained(model, layer, out / "autoencoder", steps, every)}
    rows = [
        pair.record() | {"same": int(pair.extra["first_sense"] == pair.extra["second_sense"])}
        for pair in interp.datasets.polysemy()[::every]
    ]
    results = {
        name: interp.similarity(model, rows, correction=["none", "centre"], **options, out=out / name)
        for name, options in (("stream", {}), ("features", {"basis": basis}))
    }
    print(results["features"].finding())
    summaries = {name: result.summary().query(f"layer == {layer}") for name, result in results.items()}
    publish(out, "features", stacked("vectors", summaries), results["features"].figure())


if __name__ == "__main__":
    run(*single_model(__doc__, "polysemy-features"))
