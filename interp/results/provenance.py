"""The entries of a result's `meta` that many probes share, as typed attributes."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self


@dataclass(frozen=True)
class Provenance:
    """How a result was made. An entry that `meta` lacks has the default below."""

    probe: str
    arguments: dict[str, Any]
    # Whether the job has done all its items, and how many it was given.
    complete: bool = True
    items: int = 0
    # The kinds of pair among the items, such as "prompt".
    kinds: list[str] = field(default_factory=list)
    # The input's headers: those that were "read", each with its role, and those that were "unused".
    columns: dict[str, Any] = field(default_factory=dict)
    # The first item as the model saw it, and whatever else only the description needs.
    shown: dict[str, Any] = field(default_factory=dict)

    model: str = ""
    revision: str | None = None
    dtype: str | None = None
    # A fingerprint of the weights.
    weights: str | None = None
    bos: bool | None = None
    bos_token: str | None = None
    chat: bool = False
    # How a masked model hides a token: "word" or "token". A causal model has None.
    masking: str | None = None
    # The edits of an edited model, which are made in every run.
    edits: list[dict[str, Any]] = field(default_factory=list)
    # By site: a digest of the basis that its features are in, and the share of the variance that this explains.
    bases: dict[str, Any] = field(default_factory=dict)
    variance_explained: dict[str, float] = field(default_factory=dict)
    # Digests of what may change without changing the numbers, such as the user's functions.
    setting: dict[str, Any] = field(default_factory=dict)

    # The results that this one was worked out from, by name.
    sources: dict[str, "Provenance"] = field(default_factory=dict)

    @classmethod
    def from_meta(cls, meta: Mapping[str, Any]) -> Self:
        entries = {entry.name: meta[entry.name] for entry in fields(cls) if meta.get(entry.name) is not None}
        entries["sources"] = {name: cls.from_meta(source) for name, source in meta.get("sources", {}).items()}
        return cls(**entries)
