"""Which route does this model take, and can each of its sites be trusted?"""

import warnings
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import pandas as pd

from interp.arguments import checked
from interp.backend.sites import SITES
from interp.errors import InputError, InterpWarning, printable
from interp.model import FOR_MASKED, Model, runner_of
from interp.results.text import compact, number

if TYPE_CHECKING:
    from interp.engine.runner import Runner


class _Row(NamedTuple):
    site: str
    layers: str
    units: int | None
    distance: float | None
    status: str


@dataclass(frozen=True, repr=False)
class Check:
    """`engine` is "replay", "plain" or "masked". `table` has a row for each site."""

    model: str
    engine: str
    reason: str
    circuits: str
    table: pd.DataFrame

    def __repr__(self) -> str:
        table = compact(self.table).to_string(index=False, justify="left")
        key = "distance: the most that an edit there moves a logit of the trial text away from that of whole passes."
        return printable(f"{self.model}\n{self.reason}\n{self.circuits}\n\n{table}\n\n{key}")


@checked()
def check(model: Model) -> Check:
    """Try the model on a short text: its route and why, its sites, and their distance from whole passes."""
    runner = runner_of(model, masked=True)
    if not runner.network.is_causal:
        table = _table([_masked_row(runner, site) for site in SITES])
        reason = f"It is a masked model, which works with {FOR_MASKED}."
        return Check(repr(model), "masked", reason, "Patching, paths and circuits need a decoder.", table)
    routing = runner.routing
    replayed = not isinstance(routing.replay, str)
    if replayed:
        reason = f"It takes replay, whose trial logits are within {number(routing.distance or 0)} of whole passes'."
    else:
        reason = f"It takes whole passes, which are slower, because {routing.replay}."
    try:
        with warnings.catch_warnings(action="ignore", category=InterpWarning):
            routing.wiring("Path patching or finding a circuit")
        circuits = "Its heads and MLPs add up in the stream, so paths, circuits and direct attribution are available."
    except InputError as error:
        circuits = str(error)
    table = _table([_row(runner, site, replayed) for site in SITES])
    return Check(repr(model), "replay" if replayed else "plain", reason, circuits, table)


def _table(rows: list[_Row]) -> pd.DataFrame:
    return pd.DataFrame(rows).astype({"units": "Int64", "distance": float})


def _masked_row(runner: "Runner", site: str) -> _Row:
    if not runner.network.layers_with(site):
        return _Row(site, "none", None, None, "absent")
    return _Row(site, "all", runner.network.units(site, 0), None, "can be read")


def _row(runner: "Runner", site: str, replayed: bool) -> _Row:
    network = runner.network
    layers = network.layers_with(site)
    if not layers and site == "resid_mid" and network.parallel:
        return _Row(site, "none", None, None, "absent, as attention and the MLP are parallel")
    if not layers:
        return _Row(site, "none", None, None, f"absent{network.why_absent(site, network.n_layers - 1)}")
    # For each route, the verdict has the reason why the site cannot be used on it, or None.
    verdict = runner.routing.verdict(site)
    if verdict.plain is None:
        status = f"on whole passes only: {verdict.replay}" if replayed and verdict.replay else "ok"
    else:
        status = f"refused: {verdict.plain}" if verdict.replay else f"on replay only: {verdict.plain}"
    listing = "all" if len(layers) == network.n_layers else ", ".join(map(str, layers))
    return _Row(site, listing, network.units(site, layers[-1]), verdict.distance, status)
