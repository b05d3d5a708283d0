"""A tab's work, as its address holds it. `explorer.js` writes that, after the "#", which no server's log sees."""

import json
from collections.abc import Sequence
from typing import Any
from urllib.parse import unquote

from interp.explorer import form
from interp.explorer.sets import AS_CLICKED
from interp.explorer.views import CARDS
from interp.stimuli.pairs import Pair

State = dict[str, Any]
STORES = ("loaded", "origins", "seen", *(f"{card}-{part}" for card in CARDS for part in ("request", "pick")))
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
    if pairs:
        state |= {"picked": 0, "kind": pairs[0].kind, **form.texts_of(pairs[0])}
        state["tokens-request"] = form.request("tokens", state, pairs[0])
        state["seen"] = [form.sighting(pairs[0].record())]
    return state


def state_in(fragment: str | None, pairs: Sequence[Pair]) -> tuple[State, bool]:
    """The state to start from, and whether the address could be read."""
    state = first_state(pairs)
    try:
        given = json.loads(unquote(fragment[1:])) if fragment and len(fragment) > 1 else {}
        found = {name: given.get(name, own) for name, own in state.items()}
        if any(not isinstance(found[name], type(own)) for name, own in first_state([]).items() if own is not None):
            return state, False
        listed = form.pairs_in(found["loaded"], pairs)
        if found["picked"] not in range(len(listed)):
            found["picked"] = None
    except (ValueError, AttributeError, TypeError, RecursionError):
        return state, False
    return found, True
