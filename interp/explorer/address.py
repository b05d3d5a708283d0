"""The state of a tab, which `explorer.js` writes into its address. After the "#", no server's log sees it."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

from interp.explorer import form
from interp.explorer.views import CARDS
from interp.explorer.views.site_set import AS_CLICKED
from interp.stimuli.pairs import SIDES, Pair

TabState = dict[str, Any]
# The model in words, the pairs that were loaded in the page, a hash of the pairs in use, the index of the one that was
# picked, where each site was clicked, and the pairs that were seen.
TAB_STORES = ("model", "loaded", "file", "picked", "origins", "seen")
STORES = (*TAB_STORES, *(f"{card}-{part}" for card in CARDS for part in ("request", "pick")))
# By its name in the address, the component and the property that hold each part.
PARTS = {
    **{name: (name, "value") for name in form.CONTROLS},
    "collected": ("sites", "options"),
    **{name: (name, "data") for name in STORES},
}
UNREADABLE = "The work in this address could not be read, perhaps as its end was cut off. The page starts anew."
OTHER_FILE = (
    "This address was made with another file of pairs. Its views are made again from the texts in the form, and the "
    "menu lists the pairs of today's file."
)


@dataclass(frozen=True)
class Start:
    """What a new tab starts from: the `model` in words, the explorer's `pairs`, and the index of the one to show."""

    model: str
    pairs: Sequence[Pair]
    first: int = 0
    # Without a graph, the page opens on the heatmap of this kind of site.
    has_graph: bool = True
    site: str = "resid_pre"

    def state(self) -> TabState:
        pair = self.pairs[self.first]
        pane, card = ("graph", "explain") if self.has_graph else ("heatmap", "sweep")
        state: TabState = dict.fromkeys(PARTS) | {name: next(iter(values)) for name, values in form.CHOICES.items()}
        state |= {"pane": pane, "site": self.site, "positions": AS_CLICKED, "sites": [], "collected": [], "origins": {}}
        state |= {"model": self.model, "file": form.file_hash(self.pairs), "picked": self.first}
        state |= {"kind": form.kind_of(pair), **form.field_texts(pair)}
        state[f"{card}-request"] = form.request(card, state, pair)
        if not self.has_graph:
            state["components-request"] = form.inner_request("components", None, state["sweep-request"])
        return state | {"seen": [form.sighting(state["kind"], state)]}

    def state_in(self, fragment: str | None) -> tuple[TabState, list[str]]:
        """Give the state that an address holds, and what the user should know of how it was read."""
        if not fragment or len(fragment) < 2:
            passed_over = f"the first {self.first} pairs have" if self.first > 1 else "the first pair has"
            opening = f"The page opens on {self.pairs[self.first].id}, since {passed_over} no gap to explain."
            return self.state(), [opening] if self.first else []
        try:
            return self._restored(json.loads(unquote(fragment[1:])))
        except (ValueError, AttributeError, TypeError, RecursionError):
            return self.state(), [UNREADABLE]

    def _restored(self, saved: TabState) -> tuple[TabState, list[str]]:
        defaults = self.state() | dict.fromkeys([*(f"{card}-request" for card in CARDS), "picked"])
        state: TabState = {name: saved.get(name, default) for name, default in defaults.items()}
        if any(not isinstance(state[name], type(default)) for name, default in defaults.items() if default is not None):
            raise TypeError
        # Without the texts of the pairs that were shown, the test on the rest could not leave them out.
        if not all(set(SIDES) <= seen_pair.keys() for seen_pair in state["seen"]):
            raise ValueError
        notices = []
        if state["model"] != self.model:
            notices.append(
                f"This address was made with {state['model']}. Its views are made again with {self.model}, in which "
                "the sites that you collected may do something else."
            )
        pairs = form.pairs_in(state["loaded"], self.pairs)
        is_same_file = state["file"] == form.file_hash(pairs)
        if not is_same_file:
            notices.append(OTHER_FILE)
        # In another file, that number is another pair.
        if state["picked"] not in range(len(pairs)) or not is_same_file:
            state["picked"] = None
        return state | {"model": self.model, "file": form.file_hash(pairs)}, notices
