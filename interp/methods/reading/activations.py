"""Reading items' activations with nothing edited, for `collect` and `linear_probe`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from interp.backend.sites import Site
from interp.edits.alignment import Aligned, naming, require_both_sides
from interp.edits.coders import places_read
from interp.edits.options import At
from interp.edits.read_items import tokenise_to_read
from interp.engine.cells import read_site
from interp.engine.runner import Runner
from interp.errors import InputError, require_choice
from interp.jobs.job import chunked
from interp.methods.inputs import pairs_of, with_columns
from interp.results import files
from interp.results.files import ARRAYS, Tables
from interp.stimuli.pairs import SIDES, Pair

CHUNK_TOKENS, CHUNK_NUMBERS = 3072, 1 << 23


@dataclass(frozen=True)
class ActivationReader:
    """Reads a row at each site for each token that `at` selects, or if `pooled` one row for their mean."""

    sites: Sequence[Site]
    at: At
    side: str = "clean"
    pooled: bool = False

    def __post_init__(self) -> None:
        require_choice("side", self.side, SIDES)
        for site in self.sites:
            if site.name == "pattern":
                raise InputError(f"{site} has no fixed size, so it gives no vectors. Read it with attention.")
            if site.at is not None:
                raise InputError(f"All sites share one table of tokens, so {site} can have none of its own. Use at=.")

    def tokenise(self, runner: Runner, pairs: Sequence[Pair]) -> list[Aligned]:
        """Tokenise the pairs, and check that each has the tokens to be read."""
        if self.side == "corrupt":
            require_both_sides(pairs, 'side="corrupt"')
        items = tokenise_to_read(runner, pairs, self.at)
        for item in items:
            with naming(item.where):
                self.positions(item)
        return items

    def positions(self, item: Aligned) -> Sequence[int]:
        """List the tokens that are read. An answer is not part of the text, so "all" stops at "last"."""
        return item.positions("each" if self.at == "all" else self.at, self.side)

    def count_rows(self, item: Aligned) -> int:
        return 1 if self.pooled else len(self.positions(item))

    def chunks(self, runner: Runner, items: Sequence[Aligned]) -> list[list[Aligned]]:
        width = 0
        for site in self.sites:
            shape = runner.network.shape(site)
            width += math.prod(shape if site.unit is None else shape[1:])
        return chunked(
            items,
            (lambda item: len(item.texts[self.side].ids), CHUNK_TOKENS),
            (lambda item: self.count_rows(item) * width, CHUNK_NUMBERS),
        )

    def tables(self, runner: Runner, items: Sequence[Aligned]) -> Tables:
        """Give the rows' labels, their vectors, and each item's mean norm and mean value at each site.

        The two means let a saved folder be checked without reading its vectors.
        """
        vectors = {site: rows.cpu().numpy() for site, rows in self._vectors(runner, items).items()}
        table = self._labels(runner, items)
        item_of_row, row_counts = table["index"].to_numpy(), np.bincount(table["index"])
        frames = []
        for site, rows in vectors.items():
            flat = rows.reshape(len(rows), -1)
            frame = pd.DataFrame({"index": range(len(items)), "site": site.name, "layer": site.layer})
            frame["unit"] = pd.array([site.unit] * len(items), dtype="Int64")
            frame["norm"] = np.bincount(item_of_row, np.linalg.norm(flat, axis=1)) / row_counts
            frame["mean"] = np.bincount(item_of_row, flat.mean(1)) / row_counts
            frames.append(frame)
        norms = pd.concat(frames, ignore_index=True).sort_values("index", kind="stable", ignore_index=True)
        return {
            "table": with_columns(table, pairs_of(items)),
            "norms": with_columns(norms, pairs_of(items), extra=False),
            ARRAYS: files.packed({str(site): rows for site, rows in vectors.items()}),
        }

    @torch.no_grad()
    def _vectors(self, runner: Runner, items: Sequence[Aligned]) -> dict[Site, Float[Tensor, "row ..."]]:
        positions = [self.positions(item) for item in items]
        trees = [runner.line_to(item.texts[self.side].ids, at[-1]) for item, at in zip(items, positions, strict=True)]
        excerpts = runner.route.excerpts(trees, positions, places_read(self.sites))
        vectors = {}
        for site in self.sites:
            activations = {
                name: {layer: torch.cat([excerpt[name][layer] for excerpt in excerpts])}
                for name, layer in places_read([site])
            }
            rows = read_site(activations, site).float()
            if self.pooled:
                rows = torch.stack([item_rows.mean(0) for item_rows in rows.split([len(at) for at in positions])])
            vectors[site] = rows if site.unit is None else rows[:, site.unit]
        runner.require_finite(*vectors.values())
        return vectors

    def _labels(self, runner: Runner, items: Sequence[Aligned]) -> pd.DataFrame:
        """Give each row's item `index`, position and token. A mean has all its tokens, and no position."""
        rows: list[tuple[int, int | None, str]] = []
        for index, item in enumerate(items):
            positions = self.positions(item)
            labels = runner.tokenizer.labels(item.texts[self.side].encoded, positions)
            if self.pooled:
                rows.append((index, None, "".join(labels)))
            else:
                rows += [(index, position, label) for position, label in zip(positions, labels, strict=True)]
        return pd.DataFrame(rows, columns=["index", "position", "token"]).astype({"position": "Int64", "token": "str"})
