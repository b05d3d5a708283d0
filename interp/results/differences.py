"""What sets two results of one probe apart, so that a comparison names every possible cause."""

import re
from collections.abc import Mapping
from typing import Any

from interp.results.text import and_list, one_line

Meta = Mapping[str, Any]
LONGEST_VALUE = 60
# A vector or a function is recorded by a digest, which tells a reader nothing.
DIGEST = re.compile(r"[0-9a-f]{16}")
# What meta.json records of how a model was loaded, and the words for it.
LOADING = {"dtype": "precision", "chat": "use of a chat template", "bos_token": "BOS token", "masking": "masking"}
# These arguments only decide how many rows or tables there are, and not what a row measures.
ADDING = {
    "score": ("surprisal",),
    "sample": ("max_draws",),
    "patch": ("next_tokens",),
    "sweep": ("sites", "layers", "verify"),
    "localize": ("sites", "k", "direction", "controls", "interval"),
}


def model_name(meta: Meta) -> str:
    revision = f"@{meta['revision']}" if meta.get("revision") else ""
    return meta["model"] + revision + (" (edited)" if meta.get("edits") else "")


def of_models(first: Meta, second: Meta) -> list[str]:
    """Name each way in which the two models differ."""
    names = [model_name({**meta, "edits": None}) for meta in (first, second)]
    found = [f"the model ({names[0]} against {names[1]})"] if names[0] != names[1] else []
    if first.get("edits") != second.get("edits"):
        sites = [[edit["site"] for edit in meta.get("edits") or ()] for meta in (first, second)]
        found.append(f"the model's edits{_both(*sites)}")
    if names[0] == names[1]:
        # Two models are expected to differ in these as well.
        found += [f"the {LOADING[key]}{_both(first[key], second[key])}" for key in _differing(first, second, LOADING)]
    if not found and first.get("weights") != second.get("weights"):
        return ["the model's weights"]
    return found


def of_arguments(first: Meta, second: Meta) -> list[str]:
    """Name each argument that differs between the two calls, and can change what is compared."""
    ours, theirs = first["arguments"], second["arguments"]
    names = [name for name in ours if name not in ADDING.get(first["probe"], ())]
    return [f"the argument {name}{_both(ours[name], theirs[name])}" for name in _differing(ours, theirs, names)]


def _differing(first: Meta, second: Meta, keys: Mapping[str, str] | list[str]) -> list[str]:
    # What only one of them records is not known to differ.
    return [key for key in keys if key in first and key in second and first[key] != second[key]]


def _both(first: object, second: object) -> str:
    """Such as " (zero against mean)". Values that a reader could not tell apart are left out."""
    words = [_in_words(value) for value in (first, second)]
    if words[0] == words[1] or max(map(len, words)) > LONGEST_VALUE or any(map(DIGEST.search, words)):
        return ""
    return f" ({words[0]} against {words[1]})"


def _in_words(value: object) -> str:
    if value is None or value == []:
        return "none"
    if isinstance(value, Mapping):
        return ", ".join(f"{key} {entry}" for key, entry in value.items() if entry is not None)
    return one_line(and_list(value, 3) if isinstance(value, list) else str(value))
