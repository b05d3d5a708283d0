"""What to look at before running anything: `check` tries a model, and `tokens` shows how it will read the pairs."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from html import escape
from itertools import chain, zip_longest
from typing import TYPE_CHECKING

import pandas as pd

from interp.arguments import checked
from interp.backend.sites import ENCODER, ENCODER_DECODER_SITES, SITES, in_encoder
from interp.errors import InputError, InterpWarning, printable
from interp.methods.inputs import as_pairs
from interp.methods.options import PairSource
from interp.model import Model, runner_of
from interp.results.text import and_list, compact, number
from interp.stimuli.pairs import SIDES

if TYPE_CHECKING:
    from interp.edits.alignment import Aligned
    from interp.engine.runner import Runner

MOST_SHOWN = 10
OFFERS = {
    "masked": (
        "It is a masked model, so a patch is measured at a blank. It writes no text, so it has no generate, sample or "
        "rate."
    ),
    "encoder-decoder": (
        "It is an encoder-decoder: its encoder reads clean and corrupt, and its decoder the answer and the foil. It "
        "takes no dialogues, so it has no sample or rate."
    ),
}


@dataclass(frozen=True, repr=False)
class Check:
    """`engine` is "replay" or "plain" for a decoder, and else "masked" or "encoder-decoder".

    `table` has a row for each site.
    """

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
    runner = runner_of(model)
    routing = runner.routing
    engine = "plain" if isinstance(routing.replay, str) else "replay"
    if engine == "replay":
        reason = f"It takes replay, whose trial logits are within {number(routing.distance or 0)} of whole passes'."
    else:
        reason = f"It takes whole passes, which are slower, because {routing.replay}."
    with warnings.catch_warnings(action="ignore", category=InterpWarning):
        circuits = _circuits_in_words(runner)
    table = _site_table(runner, engine)
    if runner.network.is_causal:
        return Check(repr(model), engine, reason, circuits, table)
    return Check(repr(model), runner.network.kind, f"{OFFERS[runner.network.kind]} {reason}", circuits, table)


def _circuits_in_words(runner: "Runner") -> str:
    try:
        wiring = runner.routing.wiring("Path patching or finding a circuit")
    except InputError as error:
        return str(error)
    offered, lacking = ["paths"], []
    if runner.network.kind == "encoder-decoder":
        lacking.append(" It has two streams, so there is no circuit or explain.")
    else:
        offered.append("circuits")
    try:
        wiring.unembedding  # noqa: B018
        offered.append("direct attribution")
    except InputError:
        lacking.append(" Its head has a further layer, so there is no direct attribution.")
    return f"Its heads and MLPs add up in the stream, so {and_list(offered)} are available.{''.join(lacking)}"


def _site_table(runner: "Runner", engine: str) -> pd.DataFrame:
    sites = ENCODER_DECODER_SITES if runner.network.kind == "encoder-decoder" else SITES
    rows = [(site, *_site_row(runner, site, engine)) for site in sites]
    table = pd.DataFrame(rows, columns=["site", "layers", "units", "distance", "status"])
    return table.astype({"units": "Int64", "distance": float})


def _site_row(runner: "Runner", site: str, engine: str) -> tuple[str, int | None, float | None, str]:
    network = runner.network
    layers = network.layers_with(site)
    last_layer = network.last_layer(ENCODER if in_encoder(site) else "")
    if not layers and site == "resid_mid" and network.parallel:
        return "none", None, None, "absent, as attention and the MLP are parallel"
    if not layers:
        return "none", None, None, f"absent{network.why_absent(site, last_layer)}"
    # For each route, the verdict has the reason why the site cannot be used on it, or None.
    verdict = runner.routing.verdict(site)
    if verdict.plain is None:
        status = f"on whole passes only: {verdict.replay}" if engine == "replay" and verdict.replay else "ok"
    else:
        status = f"refused: {verdict.plain}" if verdict.replay else f"on replay only: {verdict.plain}"
    listing = "all" if len(layers) == last_layer + 1 else ", ".join(map(str, layers))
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
    from interp.edits.tokenising import tokenise

    runner = runner_of(model)
    items = tokenise(runner, as_pairs(pairs), scored=False)
    columns = ["id", "position_clean", "token_clean", "position_corrupt", "token_corrupt", "spans"]
    rows = [(item.pair.id, *row) for item in items for row in _token_rows(runner, item)]
    return Tokens(pd.DataFrame(rows, columns=columns).astype({"position_clean": "Int64", "position_corrupt": "Int64"}))


def _token_rows(runner: "Runner", answered: "Aligned") -> Iterator[tuple[object, ...]]:
    item = answered.typed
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
    for name in answered.texts["clean"].continued:
        sides = (runner.tokenizer.labels(text.continued[name])[len(text.ids) :] for text in answered.texts.values())
        for clean, corrupt in zip_longest(*sides):
            yield None, clean, None, corrupt, name
