"""Reading a saved result back."""

from collections.abc import Mapping
from importlib import import_module
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd

from interp.arguments import checked
from interp.errors import InputError
from interp.results import arrays, files, folders, upgrade
from interp.results.base import Result

# In bytes. Larger arrays are read only where they are used, so only their file's length is checked.
LARGEST_CHECKED_ARRAYS = 1 << 28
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
    folder = Path(folder).expanduser()
    meta = files.read_meta(folder)
    kind = kind_of_saved(meta)
    digests, names = meta.pop("files", {}), meta.pop("tables", None)
    if not names:
        items = files.read_table(_checked_path(folder, "items.parquet", digests))
        paths = [path for path in files.parts_in(folder) if path.name.startswith("table-")]
        parts = files.joined(files.read_parts(paths), items["id"])
        tables = {"table": pd.DataFrame({"id": []})} | parts | {"items": items}
        return kind(*upgrade.upgraded(tables, meta), files.arrays_in(paths))
    tables = {name: files.read_table(_checked_path(folder, f"{Path(name).name}.parquet", digests)) for name in names}
    if not digests:
        upgrade.require_all_rows(folder, tables, meta)
    vectors = arrays.Saved(_checked_path(folder, files.ARRAYS_FILE, digests)) if files.ARRAYS_FILE in digests else None
    return kind(*upgrade.upgraded(tables, meta), vectors)


def _checked_path(folder: Path, name: str, digests: Mapping[str, str]) -> Path:
    """Find one of the result's files, and refuse it if it has changed since it was saved."""
    path = folders.path_of(folder, name)
    is_large_array = name == files.ARRAYS_FILE and path.is_file() and path.stat().st_size > LARGEST_CHECKED_ARRAYS
    if name in digests and not is_large_array:
        files.require_unchanged(path, digests[name], files.RESTORE)
    return path
