"""What a result says of its autoencoders: how well they fit these items, and what their features respond to."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from interp.backend.bases import Coder
from interp.backend.lens import promoted
from interp.backend.sites import HOOKS, Site
from interp.backend.tokenizer import Encoded
from interp.engine.cells import Activations
from interp.engine.features import read, sides_of
from interp.engine.runner import Runner
from interp.engine.trees import Tree
from interp.errors import warn
from interp.interventions.alignment import Aligned

# Of more texts than this, so many are read, evenly spaced.
MOST_TEXTS = 256
POOR = 0.7
SHOWN, CONTEXT = 5, 4


def texts_of(items: Sequence[Aligned]) -> list[Encoded]:
    return [text.encoded for item in items for text in item.texts.values()]


def places_read(sites: Sequence[Site]) -> set[tuple[str, int]]:
    return {(name, site.layer) for site in sites for name in (site.name, site.basis and site.basis.reads) if name}


def _each_text(
    runner: Runner, texts: Sequence[Encoded], sites: Sequence[Site]
) -> Iterator[tuple[Encoded, Activations]]:
    """With its activations after the first token, whose size is unlike all others'."""
    distinct = [text for text in {text.ids: text for text in texts}.values() if len(text.ids) > 1]
    chosen = distinct[:: len(distinct) // MOST_TEXTS + 1]
    for some in (chosen[start : start + 32] for start in range(0, len(chosen), 32)):
        trees, nodes = [Tree.line(text.ids) for text in some], [range(1, len(text.ids)) for text in some]
        yield from zip(some, runner.route.excerpts(trees, nodes, places_read(sites)), strict=True)


@torch.no_grad()
def facts_of(runner: Runner, texts: Sequence[Encoded], sites: Sequence[Site]) -> dict[str, Any]:
    """What a result records of its bases. It warns of an autoencoder that does not suit them."""
    whole = list(dict.fromkeys(replace(site, unit=None, at=None) for site in sites if site.basis))
    facts: dict[str, Any] = {"bases": {str(site): site.basis.digest for site in whole} or None}
    if not (coded := [site for site in whole if isinstance(site.basis, Coder)]):
        return facts
    # For each site: the count of tokens, their sum, their sum of squares, and that of the errors.
    totals: dict[Site, list[Any]] = {site: [0, 0, 0, 0] for site in coded}
    for _, activations in _each_text(runner, texts, coded):
        for site in coded:
            own, inputs = sides_of(activations, site, slice(None))
            x, error = (y.flatten(1).cpu().double() for y in (own, own - site.basis.rebuilt(own, inputs)))
            parts = (len(x), x.sum(0), x.square().sum(), error.square().sum())
            totals[site] = [total + part for total, part in zip(totals[site], parts, strict=True)]
    explained = {
        str(site): round(float(1 - errors / (squares - total.square().sum() / count)), 4)
        for site, (count, total, squares, errors) in totals.items()
        if count > 1
    }
    for site in coded:
        _warn_of_misfit(runner, site, explained.get(str(site), 1))
    return facts | {"variance_explained": explained}


def _warn_of_misfit(runner: Runner, site: Site, explained: float) -> None:
    coder = site.basis
    same = {"resid_pre": ("resid_post", -1), "resid_post": ("resid_pre", 1)}.get(site.name, (site.name, 0))
    names = {f"blocks.{site.layer + step}.{HOOKS.get(name, f'hook_{name}')}" for name, step in ((site.name, 0), same)}
    if coder.layer is not None and (coder.layer != site.layer if coder.reads else coder.hook not in names):
        warn(f"The basis was trained on {coder.hook}, and is used at {site}.")
    if coder.has_bos is not None and coder.has_bos != bool(runner.tokenizer.bos):
        warn(
            f"The basis was trained {'with' if coder.has_bos else 'without'} a BOS. Load the model with "
            f"bos={coder.has_bos}."
        )
    if not explained >= POOR:
        warn(
            f"At {site} the autoencoder explains only {explained:.0%} of the variance on these items, so its features "
            "miss much. Was it trained on this model and site, and on texts like these?"
        )


@torch.no_grad()
def described(runner: Runner, texts: Sequence[Encoded], sites: Sequence[Site]) -> dict[str, pd.DataFrame]:
    """The table "features": for each site that is one, its strongest tokens in the texts, and what it promotes."""
    if not (features := list(dict.fromkeys(replace(s, at=None) for s in sites if s.basis and s.unit is not None))):
        return {}
    seen: dict[Site, dict[str, float]] = {site: {} for site in features}
    directions: dict[Site, torch.Tensor] = {}
    for text, activations in _each_text(runner, texts, features):
        labels = runner.tokenizer.labels(text)
        values = {whole: read(activations, whole).cpu().numpy() for whole in {replace(s, unit=None) for s in features}}
        for site in features:
            own = values[replace(site, unit=None)][:, site.unit]
            if own[at := int(np.abs(own).argmax())]:
                seen[site][f"{''.join(labels[max(at + 1 - CONTEXT, 1) : at + 1])}«{labels[at + 1]}»".strip()] = float(
                    own[at]
                )
            if site not in directions:
                directions[site] = _direction(site, activations)
    rows = [
        (
            site.name,
            site.layer,
            site.unit,
            sorted(seen[site], key=lambda token: -abs(seen[site][token]))[:SHOWN],
            _words(runner, site, directions.get(site)),
        )
        for site in features
    ]
    table = pd.DataFrame(rows, columns=["site", "layer", "unit", "strongest", "promotes"])
    return {"features": table}


def _direction(site: Site, activations: Activations) -> torch.Tensor:
    own, inputs = sides_of(activations, site, [0])
    new = (old := site.basis.encode(own, inputs)).clone()
    new[0, site.unit] += 1
    return site.basis.shift(own.float(), inputs, old, new)


def _words(runner: Runner, site: Site, direction: torch.Tensor | None) -> list[str]:
    """Only what is written to the stream can be read through the unembedding."""
    if direction is None or not site.name.startswith(("resid", "attn_out", "mlp_out")) or not direction.any():
        return []
    (tokens,) = promoted(runner.network, direction * (100 / direction.norm()), SHOWN)
    return list(map(runner.tokenizer.label, tokens))
