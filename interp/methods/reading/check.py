"""What to look at before running anything: `check` tries a model, and `tokens` shows how it will read the pairs."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from html import escape
from itertools import chain, zip_longest
from typing import TYPE_CHECKING

import pandas as pd

from interp.arguments import checked
from interp.backend.sites import SITES
from interp.errors import InputError, InterpWarning, printable
from interp.methods.inputs import as_pairs
from interp.methods.options import PairSource
from interp.model import FOR_MASKED, Model, runner_of
from interp.results.text import compact, number
from interp.stimuli.pairs import SIDES

if TYPE_CHECKING:
    from interp.edits.alignment import Aligned
    from interp.engine.runner import Runner

MOST_SHOWN = 10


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
    """Try the model on a short text: its route and why, its sites, and their distance from whole passes.

    Args:
        model: a model from `load`.
    Returns: A report to print. It has the `engine`, its `reason`, whether `circuits` work, and a `table` of the sites.
    Example:
        >>> interp.check(interp.load("openai-community/gpt2")).engine
        'replay'
    """
    runner = runner_of(model, masked=True)
    if not runner.network.is_causal:
        reason = f"It is a masked model, which works with {FOR_MASKED}."
        circuits = "Patching, paths and circuits need a decoder."
        return Check(repr(model), "masked", reason, circuits, _site_table(runner, "masked"))
    routing = runner.routing
    engine = "plain" if isinstance(routing.replay, str) else "replay"
    if engine == "replay":
        reason = f"It takes replay, whose trial logits are within {number(routing.distance or 0)} of whole passes'."
    else:
        reason = f"It takes whole passes, which are slower, because {routing.replay}."
    try:
        with warnings.catch_warnings(action="ignore", category=InterpWarning):
            routing.wiring("Path patching or finding a circuit")
        circuits = "Its heads and MLPs add up in the stream, so paths, circuits and direct attribution are available."
    except InputError as error:
        circuits = str(error)
    return Check(repr(model), engine, reason, circuits, _site_table(runner, engine))


def _site_table(runner: "Runner", engine: str) -> pd.DataFrame:
    rows = [(site, *_site_row(runner, site, engine)) for site in SITES]
    table = pd.DataFrame(rows, columns=["site", "layers", "units", "distance", "status"])
    return table.astype({"units": "Int64", "distance": float})


def _site_row(runner: "Runner", site: str, engine: str) -> tuple[str, int | None, float | None, str]:
    network = runner.network
    layers = network.layers_with(site)
    if engine == "masked":
        return ("all", network.units(site, 0), None, "can be read") if layers else ("none", None, None, "absent")
    if not layers and site == "resid_mid" and network.parallel:
        return "none", None, None, "absent, as attention and the MLP are parallel"
    if not layers:
        return "none", None, None, f"absent{network.why_absent(site, network.n_layers - 1)}"
    # For each route, the verdict has the reason why the site cannot be used on it, or None.
    verdict = runner.routing.verdict(site)
    if verdict.plain is None:
        status = f"on whole passes only: {verdict.replay}" if engine == "replay" and verdict.replay else "ok"
    else:
        status = f"refused: {verdict.plain}" if verdict.replay else f"on replay only: {verdict.plain}"
    listing = "all" if len(layers) == network.n_layers else ", ".join(map(str, layers))
    return listing, network.units(site, layers[-1]), verdict.distance, status


@dataclass(frozen=True, repr=False)
class Tokens:
    """`table` has a row for each two aligned tokens. A token without a partner has a row whose other side is null."""

    table: pd.DataFrame

    def _first_pairs(self) -> tuple[list[tuple[str, pd.DataFrame]], str]:
        """Give the first pairs' rows by id, ready to print, and a line that counts the pairs left out."""
        pairs = self.table.groupby("id", sort=False)
        shown = []
        for name, rows in list(pairs)[:MOST_SHOWN]:
            quoted = {f"token_{side}": rows[f"token_{side}"].map(repr, na_action="ignore") for side in SIDES}
            shown.append((name, rows.drop(columns="id").assign(**quoted).astype(object).fillna("")))
        return shown, f"… and {len(pairs) - MOST_SHOWN:,} more pairs" if len(pairs) > MOST_SHOWN else ""

    def __repr__(self) -> str:
        shown, more = self._first_pairs()
        tables = [f"{name}\n{rows.to_string(index=False)}" for name, rows in shown]
        return printable("\n\n".join([*tables, more]).strip())

    def _repr_html_(self) -> str:
        shown, more = self._first_pairs()
        tables = "".join(f"<p><b>{escape(name)}</b></p>{rows.T.to_html(header=False)}" for name, rows in shown)
        return f'<div class="tex2jax_ignore mathjax_ignore" style="overflow-x:auto">{tables}{more}</div>'


@checked()
def tokens(model: Model, pairs: PairSource) -> Tokens:
    """Show each pair's tokens side by side, as patching aligns them, with the spans that they lie in.

    A dialogue without a follow-up is shown up to where the reply would start, as `collect` and `generate` read it.

    Args:
        model: a model from `load`.
        pairs: what `read_pairs` takes or gives.
    Returns: A listing to print. Its `table` has each token's position and text on both sides, and its `spans`.
    Example:
        >>> print(interp.tokens(interp.load("openai-community/gpt2"), interp.datasets.ioi()[:1]))
    """
    # This imports torch, which the command line must not load for its help.
    from interp.edits.alignment import tokenise

    runner = runner_of(model, masked=True)
    items = tokenise(runner, as_pairs(pairs), scored=False)
    columns = ["id", "position_clean", "token_clean", "position_corrupt", "token_corrupt", "spans"]
    rows = [(item.pair.id, *row) for item in items for row in _token_rows(runner, item)]
    return Tokens(pd.DataFrame(rows, columns=columns).astype({"position_clean": "Int64", "position_corrupt": "Int64"}))


def _token_rows(runner: "Runner", item: "Aligned") -> Iterator[tuple[object, ...]]:
    labels = {side: runner.tokenizer.labels(text.encoded) for side, text in item.texts.items()}
    partners = item.all_partners("clean")
    from_clean = [(position, partners.get(position)) for position in range(len(item.texts["clean"].ids))]
    unpartnered = set(range(len(item.texts["corrupt"].ids))) - set(partners.values())
    only_corrupt = [(None, position) for position in sorted(unpartnered)]
    for positions in chain(from_clean[: item.prefix], only_corrupt, from_clean[item.prefix :]):
        row: list[object] = []
        spans: dict[str, None] = {}
        for side, position in zip(SIDES, positions, strict=True):
            row += [position, None if position is None else labels[side][position]]
            spans |= {name: None for name, span in item.spans[side].items() if name != "full" and position in span}
        yield *row, ", ".join(spans)
    # The tokens of the answer and the foil come after the text, and have no position in it.
    for name in item.texts["clean"].continued:
        sides = (runner.tokenizer.labels(text.continued[name])[len(text.ids) :] for text in item.texts.values())
        for clean, corrupt in zip_longest(*sides):
            yield None, clean, None, corrupt, name
