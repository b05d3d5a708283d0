"""A pair's tokens, spans and alignment, before anything is run."""

from collections.abc import Iterator
from dataclasses import dataclass
from html import escape
from itertools import chain, zip_longest
from typing import TYPE_CHECKING

import pandas as pd

from interp.arguments import checked
from interp.errors import printable
from interp.methods.options import PairSource
from interp.model import Model, runner_of
from interp.stimuli.pairs import SIDES

if TYPE_CHECKING:
    from interp.edits.alignment import Aligned
    from interp.engine.runner import Runner

MOST_SHOWN = 10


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
    """
    # These import torch, which the command line must not load for its help.
    from interp.edits.alignment import tokenise
    from interp.methods.inputs import as_pairs

    runner = runner_of(model, masked=True)
    items = tokenise(runner, as_pairs(pairs), scored=False)
    columns = ["id", "position_clean", "token_clean", "position_corrupt", "token_corrupt", "spans"]
    table = pd.DataFrame([(item.pair.id, *row) for item in items for row in _rows(runner, item)], columns=columns)
    return Tokens(table.astype({"position_clean": "Int64", "position_corrupt": "Int64"}))


def _rows(runner: "Runner", item: "Aligned") -> Iterator[tuple[object, ...]]:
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
