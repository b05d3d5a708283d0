"""A digest of a user's function, or other object, together with everything that it refers to.

Two equal digests let a saved folder be trusted after a short check. Digests that differ, or that cannot be made,
only mean that every stored number is measured again. So a digest may differ too often, but never too seldom.
The pickle is hashed while it is written, and is never kept or loaded.
"""

import dis
import functools
import re
import sys
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import cloudpickle
import torch
import xxhash

from interp.engine.runner import Runner

# Code from these packages counts by its name. All other code counts by what it says and what it refers to.
LIBRARIES = sys.stdlib_module_names | {
    *("interp", "torch", "einops", "jaxtyping", "safetensors", "numpy", "scipy", "sklearn", "pandas", "pyarrow"),
    *("transformers", "tokenizers", "transformer_lens", "sae_lens", "sparsify", "cloudpickle"),
}
# Code that uses one of these names may get values from a file or the environment, which no digest follows.
READS_OUTSIDE = re.compile(
    r"connect|environ|getenv|argv|exec|eval|globals|modules|import_module|(safe_)?(read|load|open)\w*"
    r"|\w*from_?(file|txt|pretrained)|memmap|listdir|iterdir|glob|exists"
)
# What cloudpickle calls a class by. It is drawn at random in each process.
CLASS_ID = re.compile(r"[0-9a-f]{32}")


class _OutOfReach(Exception):
    """The code depends on something that a pickle does not hold."""


def digests_of_functions(values: object, runner: Runner) -> dict[str, str | None]:
    """Digest each function in these nested lists and dicts, under a name such as "metric" or "source.edits.0"."""
    return {name: digest_of(function, runner) for name, function in _functions_in(values, "")}


def _functions_in(values: object, path: str) -> Iterator[tuple[str, object]]:
    if isinstance(values, Mapping | list):
        for key, value in values.items() if isinstance(values, Mapping) else enumerate(values):
            yield from _functions_in(value, f"{path}.{key}" if path else str(key))
    elif callable(values):
        yield path, values


def digest_of(code: object, runner: Runner) -> str | None:
    """Give the digest, or None if there can be none. `runner` is the job's own model, which is checked apart."""
    hashed = xxhash.xxh3_64()
    registered = cloudpickle.list_registry_pickle_by_value()
    try:
        _Pickler(SimpleNamespace(write=hashed.update), runner).dump(code)
    except Exception:  # A user's objects can refuse to be pickled with any error.
        return None
    finally:
        for name in cloudpickle.list_registry_pickle_by_value() - registered:
            cloudpickle.unregister_pickle_by_value(sys.modules[name])
    return hashed.hexdigest()


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: object, runner: Runner) -> None:
        super().__init__(file)
        self._runner = runner

    def reducer_override(self, value: Any) -> Any:
        """A pickle would hold only the name of what can be imported, so the user's modules are pickled whole."""
        if isinstance(value, ModuleType | FunctionType | type):
            name = value.__name__ if isinstance(value, ModuleType) else value.__module__
            if name in sys.modules and _is_users(name):
                cloudpickle.register_pickle_by_value(sys.modules[name])
        reduced = super().reducer_override(value)
        if isinstance(value, type) and isinstance(reduced, tuple):
            make, parts, *rest = reduced
            lasting = tuple(part for part in parts if not (isinstance(part, str) and CLASS_ID.fullmatch(part)))
            return make, lasting, *rest
        return reduced

    def persistent_id(self, value: Any) -> object:
        """Give a stand-in for a value whose pickle says too little, or differs from one process to the next."""
        if type(value) in (set, frozenset):
            return sorted(value, key=repr)
        if isinstance(value, torch.Tensor):
            content = value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
            return str(value.dtype), tuple(value.shape), xxhash.xxh3_64_hexdigest(content.data)
        if isinstance(value, CodeType):
            _require_self_contained(value)
            return value.co_code, value.co_consts, value.co_names, value.co_varnames, value.co_exceptiontable
        if isinstance(value, functools._lru_cache_wrapper):
            return [value.__wrapped__]
        if isinstance(value, Runner):
            return "the job's model" if value is self._runner else _other_model(value)
        return None


def _is_users(module: str) -> bool:
    return module.partition(".")[0] not in LIBRARIES


def _require_self_contained(code: CodeType) -> None:
    imported = (step.argval for step in dis.get_instructions(code) if step.opname == "IMPORT_NAME")
    if any(map(_is_users, imported)) or any(map(READS_OUTSIDE.fullmatch, code.co_names)):
        raise _OutOfReach


def _other_model(runner: Runner) -> object:
    runner.notice_changes()
    if runner.network.is_hooked:
        raise _OutOfReach
    return runner.checksum(), [(edit.site, edit.arguments) for edit in runner.network.standing]
