"""From the flags of an edit and its source to the values that the probes take."""

from typing import Any

import interp
from interp.errors import InputError

FROM_FILES = ("add", "remove", "set")


def with_edit(given: dict[str, Any], loading: dict[str, Any]) -> dict[str, Any]:
    """`loading` holds the flags of the model, which a source's model shares."""
    if len(named := [name for name in (*FROM_FILES, "replace_with") if name in given]) > 1:
        raise InputError(f"Give one edit, not both --{named[0]} and --{named[1].replace('_', '-')}.")
    scales = given.pop("scale", [])
    if "add" in given:
        given["replace_with"] = interp.Add(given.pop("add"), scales if len(scales) > 1 else [*scales, 1.0][0])
    elif len(scales) > 1:
        raise InputError("Several --scale are for --add.")
    elif scales:
        given["scale"] = scales[0]
    if "remove" in given:
        given["replace_with"] = interp.Remove(given.pop("remove"))
    if "set" in given:
        from interp.backend.arrays import read_arrays

        given["replace_with"] = read_arrays(given.pop("set"))
    if source := {name: given.pop(f"source_{name}") for name in ("model", "layer", "at") if f"source_{name}" in given}:
        if "model" in source:
            shared = {name: loading[name] for name in ("device", "dtype", "engine", "device_map") if name in loading}
            source["model"] = interp.load(source["model"], **shared)
        given["source"] = interp.Source(**source)
    return given
