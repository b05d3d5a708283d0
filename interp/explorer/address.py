"""A tab's state, which `explorer.js` writes into its address. It stands after the "#", so no server's log sees it."""

import json
from collections.abc import Sequence
from typing import Any
from urllib.parse import unquote

from interp.explorer import form
from interp.explorer.calls import AS_CLICKED
from interp.explorer.views import CARDS
from interp.stimuli.pairs import Pair

State = dict[str, Any]
# The pairs that were loaded in the page, a hash of the pairs in use, where each site was clicked, and the pairs seen.
TAB_STORES = ("loaded", "file", "origins", "seen")
STORES = (*TAB_STORES, *(f"{card}-{part}" for card in CARDS for part in ("request", "pick")))
# By its name in the address, the component and the property that hold each part.
PARTS = {
    **{name: (name, "value") for name in (*form.FIELDS, *form.CHOICES, "kind", "picked", "positions", "sites")},
    "collected": ("sites", "options"),
    **{name: (name, "data") for name in STORES},
}


def first_state(pairs: Sequence[Pair]) -> State:
    state: State = dict.fromkeys(PARTS) | dict.fromkeys(form.FIELDS, "")
    state |= {name: values[0] for name, values in form.CHOICES.items()}
    state |= {"kind": "prompt", "positions": AS_CLICKED, "sites": [], "collected": [], "origins": {}, "seen": []}
    state["file"] = form.file_hash(pairs)
    if pairs:
        state |= {"picked": 0, "kind": pairs[0].kind, **form.field_texts(pairs[0])}
        state["tokens-request"] = form.request("tokens", state, pairs[0])
        state["seen"] = [form.sighting(pairs[0].kind, state)]
    return state


def state_in(fragment: str | None, pairs: Sequence[Pair]) -> tuple[State, bool]:
    """Give the state to start from, and whether the address could be read."""
    state = first_state(pairs)
    try:
        saved = json.loads(unquote(fragment[1:])) if fragment and len(fragment) > 1 else {}
        restored: State = {name: saved.get(name, default) for name, default in state.items()}
        types = {name: type(default) for name, default in first_state([]).items() if default is not None}
        if any(not isinstance(restored[name], kind) for name, kind in types.items()):
            return state, False
        # Without the texts of the pairs that were shown, the test on the rest could not leave them out.
        if not all({"clean", "corrupt"} <= sighting.keys() for sighting in restored["seen"]):
            return state, False
        pairs_in_use = form.pairs_in(restored["loaded"], pairs)
        # The explorer may have been started with another file since, in which that number is another pair.
        is_same_file = saved.get("file", state["file"]) == form.file_hash(pairs_in_use)
        if restored["picked"] not in range(len(pairs_in_use)) or not is_same_file:
            restored["picked"] = None
        restored["file"] = form.file_hash(pairs_in_use)
    except (ValueError, AttributeError, TypeError, RecursionError):
        return state, False
    return restored, True
