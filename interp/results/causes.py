"""What sets two results of one probe apart, so that a comparison names every possible cause."""

import re
from collections.abc import Container, Iterable, Mapping
from dataclasses import replace
from typing import Any

from interp.results.provenance import Provenance
from interp.results.text import and_list, one_line

Entries = Mapping[str, Any]
LONGEST_VALUE = 60
# A vector or a function is recorded by a digest, which tells a reader nothing.
DIGEST = re.compile(r"[0-9a-f]{16}")
# What meta.json records of how a model was loaded, and the words for it.
LOADING = {"dtype": "precision", "chat": "use of a chat template", "bos_token": "BOS token", "masking": "masking"}


def model_name(provenance: Provenance) -> str:
    """Such as "pythia-70m@step1000 (edited)"."""
    revision = f"@{provenance.revision}" if provenance.revision else ""
    return provenance.model + revision + (" (edited)" if provenance.edits else "")


def in_models(first_meta: Entries, second_meta: Entries) -> list[str]:
    """Name each way in which two results' models differ."""
    first, second = Provenance.from_meta(first_meta), Provenance.from_meta(second_meta)
    names = [model_name(replace(provenance, edits=[])) for provenance in (first, second)]
    causes = []
    if names[0] != names[1]:
        causes.append(f"the model ({names[0]} against {names[1]})")
    if first.edits != second.edits:
        sites = [[edit["site"] for edit in provenance.edits] for provenance in (first, second)]
        causes.append(f"the model's edits{_both_values(*sites)}")
    # Two different models are expected to differ in how they were loaded.
    if names[0] == names[1]:
        for key in _differing(first_meta, second_meta, LOADING):
            causes.append(f"the {LOADING[key]}{_both_values(first_meta[key], second_meta[key])}")
    if not causes and first.weights != second.weights:
        return ["the model's weights"]
    return causes


def in_arguments(first: Entries, second: Entries, harmless: Container[str]) -> list[str]:
    """Name each argument that differs between two calls, except the `harmless` ones."""
    names = [name for name in _differing(first, second, first) if name not in harmless]
    return [f"the argument {name}{_both_values(first[name], second[name])}" for name in names]


def _differing(first: Entries, second: Entries, keys: Iterable[str]) -> list[str]:
    # What only one of them records is not known to differ.
    return [key for key in keys if key in first and key in second and first[key] != second[key]]


def _both_values(first: object, second: object) -> str:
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
