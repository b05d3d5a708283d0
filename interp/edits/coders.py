"""What a result says of its autoencoders: how well they fit these items, and what their features respond to."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from interp.backend.bases import Coder
from interp.backend.lens import promoted
from interp.backend.sites import Site
from interp.backend.tokenizer import Encoded
from interp.edits.alignment import Aligned
from interp.engine.cells import Activations, read_site, rows_and_inputs
from interp.engine.runner import Runner
from interp.engine.trees import Tree
from interp.errors import warn

# Of more texts than this, so many are read, evenly spaced.
MOST_TEXTS = 256
POOR = 0.7
SHOWN, CONTEXT = 5, 4


def encoded_texts(items: Sequence[Aligned]) -> list[Encoded]:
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
def basis_facts(runner: Runner, texts: Sequence[Encoded], sites: Sequence[Site]) -> dict[str, Any]:
    """Give what a result records of its bases, and warn of an autoencoder that does not suit the texts."""
    names = _names_of_bases(sites)
    facts: dict[str, Any] = {"bases": {name: site.basis.digest for site, name in names.items()} or None}
    if not (coded := [site for site in names if isinstance(site.basis, Coder)]):
        return facts
    # For each site: the count of tokens, their sum, their sum of squares, and that of the errors.
    totals: dict[Site, list[Any]] = {site: [0, 0, 0, 0] for site in coded}
    for _, activations in _each_text(runner, texts, coded):
        for site in coded:
            rows, inputs = rows_and_inputs(activations, site, slice(None))
            x, error = (y.flatten(1).cpu().double() for y in (rows, rows - site.basis.rebuilt(rows, inputs)))
            parts = (len(x), x.sum(0), x.square().sum(), error.square().sum())
            totals[site] = [total + part for total, part in zip(totals[site], parts, strict=True)]
    explained = {
        names[site]: round(float(1 - errors / (squares - total.square().sum() / count)), 4)
        for site, (count, total, squares, errors) in totals.items()
        if count > 1
    }
    for site in coded:
        _warn_of_misfit(runner, site, explained.get(names[site], 1))
    return facts | {"variance_explained": explained}


def _names_of_bases(sites: Sequence[Site]) -> dict[Site, str]:
    """Name each basis by its site. A second one on that site is named like "resid_post.6 (2)"."""
    names: dict[Site, str] = {}
    counts: Counter[str] = Counter()
    for site in sites:
        if site.basis and (whole := replace(site, unit=None, at=None)) not in names:
            counts[name := str(whole)] += 1
            names[whole] = name if counts[name] == 1 else f"{name} ({counts[name]})"
    return names


def _is_where_it_was_trained(site: Site) -> bool:
    trained = site.basis.preparation.trained_at, site.basis.layer
    # A layer's output is the next one's input.
    twins = {"resid_pre": ("resid_post", site.layer - 1), "resid_post": ("resid_pre", site.layer + 1)}
    return None in trained or trained in ((site.name, site.layer), twins.get(site.name))


def _warn_of_misfit(runner: Runner, site: Site, explained: float) -> None:
    if not _is_where_it_was_trained(site):
        warn(f"The basis was trained on {site.basis.hook}, and is used at {site}.")
    wanted = site.basis.training.has_bos
    # Configs say that a BOS was put first even for models that have none.
    can_follow = runner.network.is_causal and (not wanted or runner.tokenizer.defines_bos)
    if wanted is not None and can_follow and wanted != bool(runner.tokenizer.bos):
        warn(f"The basis was trained {'with' if wanted else 'without'} a BOS. Load the model with bos={wanted}.")
    if not explained >= POOR:
        warn(
            f"At {site} the autoencoder explains only {explained:.0%} of the variance on these items, so its features "
            "miss much. Was it trained on this model and site, and on texts like these?"
        )


@torch.no_grad()
def describe_features(runner: Runner, texts: Sequence[Encoded], sites: Sequence[Site]) -> dict[str, pd.DataFrame]:
    """The table "features": for each site that is one, its strongest tokens in the texts, and what it promotes."""
    if not (features := list(dict.fromkeys(replace(s, at=None) for s in sites if s.basis and s.unit is not None))):
        return {}
    seen: dict[Site, dict[str, float]] = {site: {} for site in features}
    directions: dict[Site, torch.Tensor] = {}
    for text, activations in _each_text(runner, texts, features):
        labels = runner.tokenizer.labels(text)
        values = {
            whole: read_site(activations, whole).cpu().numpy() for whole in {replace(s, unit=None) for s in features}
        }
        for site in features:
            by_token = values[replace(site, unit=None)][:, site.unit]
            if by_token[at := int(np.abs(by_token).argmax())]:
                context = "".join(labels[max(at + 1 - CONTEXT, 1) : at + 1])
                seen[site][f"{context}«{labels[at + 1]}»".strip()] = float(by_token[at])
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
    rows, inputs = rows_and_inputs(activations, site, [0])
    new = (old := site.basis.encode(rows, inputs)).clone()
    new[0, site.unit] += 1
    return site.basis.shift(rows.float(), inputs, old, new)


def _words(runner: Runner, site: Site, direction: torch.Tensor | None) -> list[str]:
    """Only what is written to the stream can be read through the unembedding."""
    if direction is None or not site.name.startswith(("resid", "attn_out", "mlp_out")) or not direction.any():
        return []
    (tokens,) = promoted(runner.network, direction * (100 / direction.norm()), SHOWN)
    return list(map(runner.tokenizer.label, tokens))
