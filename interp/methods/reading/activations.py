"""Activations that are read from items, with nothing edited."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from interp.backend.sites import Site
from interp.edits.alignment import Aligned, naming, require_both_sides
from interp.edits.coders import places_read
from interp.edits.options import At
from interp.edits.read_items import tokenise_to_read
from interp.engine.features import read
from interp.engine.runner import Runner
from interp.errors import InputError, require_choice
from interp.stimuli.pairs import SIDES, Pair


@dataclass(frozen=True)
class Reading:
    """A row for each token that `at` selects, or if `pooled` for their mean."""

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

    def items(self, runner: Runner, pairs: Sequence[Pair]) -> list[Aligned]:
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

    def rows(self, item: Aligned) -> int:
        return 1 if self.pooled else len(self.positions(item))

    def shape(self, runner: Runner, site: Site) -> tuple[int, ...]:
        return runner.network.shape(site)[site.unit is not None :]

    @torch.no_grad()
    def vectors(self, runner: Runner, items: Sequence[Aligned]) -> dict[Site, Float[Tensor, "row ..."]]:
        nodes = list(map(self.positions, items))
        trees = [
            runner.line_to(item.texts[self.side].ids, item_nodes[-1])
            for item, item_nodes in zip(items, nodes, strict=True)
        ]
        excerpts = runner.route.excerpts(trees, nodes, places_read(self.sites))
        found = {}
        for site in self.sites:
            names = {name for name, _ in places_read([site])}
            joined = {
                name: {site.layer: torch.cat([excerpt[name][site.layer] for excerpt in excerpts])} for name in names
            }
            parts = read(joined, site).split(list(map(len, nodes)))
            rows = (
                torch.stack([part.float().mean(0) for part in parts]) if self.pooled else torch.cat(list(parts)).float()
            )
            found[site] = rows if site.unit is None else rows[:, site.unit]
        runner.require_finite(*found.values())
        return found

    def labels(self, runner: Runner, items: Sequence[Aligned]) -> pd.DataFrame:
        """Each row's item `index`, its position and its token. A mean has all its tokens, and no position."""
        rows: list[tuple[int, int | None, str]] = []
        for index, item in enumerate(items):
            positions = self.positions(item)
            labels = runner.tokenizer.labels(item.texts[self.side].encoded, positions)
            if self.pooled:
                rows.append((index, None, "".join(labels)))
            else:
                rows += [(index, *both) for both in zip(positions, labels, strict=True)]
        return pd.DataFrame(rows, columns=["index", "position", "token"]).astype({"position": "Int64", "token": "str"})
