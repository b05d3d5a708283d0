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
    "score": "interp.methods.behaviour.score_result:ScoreResult",
    "sweep": "interp.methods.patching.sweep_result:SweepResult",
    "trace": "interp.methods.patching.sweep_result:TraceResult",
    "path_patch": "interp.methods.circuits.path_patch_result:PathResult",
    "logit_attribution": "interp.methods.circuits.logit_attribution_result:AttributionResult",
    "patch": "interp.methods.patching.patch_result:PatchResult",
    "steer": "interp.methods.patching.patch_result:PatchResult",
    "sample": "interp.methods.generation.sample_result:SampleResult",
    "generate": "interp.methods.generation.generate_result:GenerateResult",
    "localize": "interp.methods.patching.localize_result:LocalizeResult",
    "transfer": "interp.methods.patching.localize_result:TransferResult",
    "similarity": "interp.methods.senses.similarity_result:SimilarityResult",
    "rate": "interp.methods.senses.rate_result:RateResult",
    "anisotropy": "interp.methods.senses.anisotropy_result:AnisotropyResult",
    "circuit": "interp.methods.circuits.circuit_result:CircuitResult",
    "check_circuit": "interp.methods.circuits.check_circuit_result:CheckResult",
    "logit_lens": "interp.methods.reading.one_text_result:LensResult",
    "attention": "interp.methods.reading.one_text_result:AttentionResult",
    "collect": "interp.methods.reading.collect_result:CollectResult",
    "run_probe": "interp.methods.behaviour.run_probe_result:RunProbeResult",
    "subspace": "interp.methods.subspaces.subspace_result:SubspaceResult",
    "linear_probe": "interp.methods.subspaces.linear_probe_result:ProbeResult",
    "surprisal": "interp.methods.behaviour.surprisal_result:SurprisalResult",
    "combine": "interp.results.combine:CombinedResult",
    "compare": "interp.results.compare:CompareResult",
    "agreement": "interp.methods.behaviour.agreement_result:AgreementResult",
}


def kind_of_saved(meta: Mapping[str, Any]) -> type[Result]:
    if meta["probe"] == "compare" and (comparison := kind_of_saved(meta["sources"]["first"]).comparison):
        return comparison
    probe = "subspace" if "subspaces" in meta["arguments"] else meta["probe"]
    if probe not in KINDS:
        raise InputError(f'This result is of the probe "{probe}", which this interp does not have. Upgrade interp.')
    module, name = KINDS[probe].split(":")
    return getattr(import_module(module), name)


@checked()
def open_result(folder: str | PathLike[str]) -> Result:
    """Read a result that a probe saved, without a model. An unfinished one opens with `partial` set."""
    folder = Path(folder).expanduser()
    meta = files.read_meta(folder)
    kind = kind_of_saved(meta)
    digests, names = meta.pop("files", {}), meta.pop("tables", None)
    if not names:
        # The job is unfinished, so its rows are still in its parts.
        items = files.read_table(_checked_path(folder, "items.parquet", digests))
        paths = [path for path in files.parts_in(folder) if path.name.startswith("table-")]
        finished_rows = files.joined(files.read_parts(paths), items["id"])
        tables = {"table": pd.DataFrame({"id": []}), **finished_rows, "items": items}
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
