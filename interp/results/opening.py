"""Reading a saved result back."""

from collections.abc import Mapping
from importlib import import_module
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd

from interp.arguments import checked
from interp.errors import InputError
from interp.results import arrays, files
from interp.results.base import Result
from interp.results.upgrade import upgraded

KINDS = {
    "score": "score.ScoreResult",
    "sweep": "sweep.SweepResult",
    "trace": "sweep.TraceResult",
    "path_patch": "sweep.PathResult",
    "logit_attribution": "sweep.AttributionResult",
    "patch": "patch.PatchResult",
    "steer": "patch.PatchResult",
    "sample": "sample.SampleResult",
    "generate": "generate.GenerateResult",
    "localize": "localize.LocalizeResult",
    "transfer": "transfer.TransferResult",
    "similarity": "similarity.SimilarityResult",
    "rate": "rate.RateResult",
    "anisotropy": "anisotropy.AnisotropyResult",
    "circuit": "circuit.CircuitResult",
    "check_circuit": "check_circuit.CheckResult",
    "logit_lens": "logit_lens.LensResult",
    "attention": "attention.AttentionResult",
    "collect": "collect.CollectResult",
    "run_probe": "own.OwnResult",
    "subspace": "subspace.SubspaceResult",
    "linear_probe": "linear_probe.ProbeResult",
    "surprisal": "surprisal.SurprisalResult",
    "combine": "combine.CombinedResult",
    "compare": "compare.CompareResult",
    "agreement": "agreement.AgreementResult",
}


def kind_of_saved(meta: Mapping[str, Any]) -> type[Result]:
    probe = "subspace" if "subspaces" in meta["arguments"] else meta["probe"]
    if probe not in KINDS:
        raise InputError(f'This result is of the probe "{probe}", which this interp does not have. Upgrade interp.')
    module, name = KINDS[probe].split(".")
    return getattr(import_module(f"interp.results.{module}"), name)


@checked()
def open_result(folder: str | PathLike[str]) -> Result:
    """Read a result that a probe saved, without a model. An unfinished one opens with `partial` set."""
    folder = Path(folder)
    meta = files.read_meta(folder)
    kind = kind_of_saved(meta)
    has_arrays = files.ARRAYS_FILE in (meta.pop("files", None) or ())
    if names := meta.pop("tables", None):
        tables = {name: files.read_table(folder / f"{Path(name).name}.parquet") for name in names}
        return kind(*upgraded(tables, meta), arrays.Saved(folder / files.ARRAYS_FILE) if has_arrays else None)
    items = files.read_table(folder / "items.parquet")
    paths = [path for path in files.parts_in(folder) if path.name.startswith("table-")]
    parts = files.joined(files.read_parts(paths), items["id"])
    tables = {"table": pd.DataFrame({"id": []})} | parts | {"items": items}
    return kind(*upgraded(tables, meta), files.arrays_in(paths))
