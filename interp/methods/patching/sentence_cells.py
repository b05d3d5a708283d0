"""A sweep's cells for each sentence, as `at="sentences"` and `keys="sentences"` ask for.

Each sentence is a span, such as "sentence2". So a grid has each of its sites once for every sentence of an item, with
that span as the site's own `at` or `keys`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from interp.backend.sites import Site
from interp.edits.alignment import Aligned, warn_about
from interp.edits.patching import Patching
from interp.edits.values import Constant, FromOtherItems
from interp.errors import InputError
from interp.results.text import counted


@dataclass(frozen=True)
class SentenceCells:
    """Whether there is a cell for each sentence that is edited, `at`, and for each that is attended to, `keys`."""

    at: bool = False
    keys: bool = False
    # Whether a sentence also attends to later ones, as in an encoder.
    both_ways: bool = False

    def __bool__(self) -> bool:
        return self.at or self.keys

    @property
    def columns(self) -> dict[str, str]:
        """By the field of a `Site` that names a sentence, the table's column that has its number."""
        return {field: name for field, name in (("at", "sentence"), ("keys", "key_sentence")) if getattr(self, field)}

    def count(self, site: Site, sentences: int) -> int:
        """How many sites `of_site` gives."""
        if self.keys and site.is_pattern and self.at:
            return sentences**2 if self.both_ways else sentences * (sentences + 1) // 2
        if self.keys and site.is_pattern:
            return sentences
        return sentences if self.at else 1

    def of_site(self, site: Site, sentences: int) -> list[Site]:
        """Give the site once for each of so many sentences."""
        sites = []
        for query in range(1, sentences + 1) if self.at else [None]:
            last_key = sentences if query is None or self.both_ways else query
            for key in range(1, last_key + 1) if self.keys and site.is_pattern else [None]:
                sites.append(self.of_row(site, {"sentence": query, "key_sentence": key}))
        return sites

    def of_row(self, site: Site, row: Mapping[str, Any]) -> Site:
        """Give the site the sentences that a row of the table names."""
        spans = {field: f"sentence{row[name]}" for field, name in self.columns.items() if pd.notna(row[name])}
        return replace(site, at=spans.get("at", site.at), keys=spans.get("keys", site.keys))

    def labels(self, item: Aligned, side: str, sites: Sequence[Site]) -> pd.DataFrame:
        """Give a row for each of these sites, with the number and the text of its sentences."""
        text = item.texts[side].encoded
        texts = [
            text.string[text.offsets[tokens[0]][0] : text.offsets[tokens[-1]][1]].strip()
            for tokens in item.sentences[side]
        ]
        columns = {}
        for field, name in self.columns.items():
            spans = [getattr(site, field) for site in sites]
            numbers = [None if span is None else int(span.removeprefix("sentence")) for span in spans]
            columns[name] = pd.array(numbers, dtype="Int64")
            columns[f"{name}_text"] = pd.array([number and texts[number - 1] for number in numbers], dtype="str")
        return pd.DataFrame(columns)


def require_matching_sentences(patching: Patching, items: Sequence[Aligned]) -> None:
    """Refuse items in which a sentence would have no other to take its values from."""
    values, in_first = patching.intervention.values, len(items[0].sentences["clean"])
    for item in items:
        clean, corrupt = (len(item.sentences[side]) for side in ("clean", "corrupt"))
        if not item.sentences[patching.into]:
            raise InputError(f"{item.where}: the {patching.into} text has no sentence before its scored tokens.")
        if clean != corrupt and not isinstance(values, Constant):
            raise InputError(
                f"{item.where}: the clean text has {counted(clean, 'sentence')} and the corrupt text {corrupt}, so "
                'they cannot be paired up. Give both as many, or use replace_with="zero".'
            )
        if isinstance(values, FromOtherItems) and clean != in_first:
            raise InputError(
                f"{item.where}: it has {counted(clean, 'sentence')} and the first item {in_first}, "
                f'but a {values.name} goes sentence by sentence. Give all as many, or use replace_with="zero".'
            )


def warn_of_shifted_prefills(items: Sequence[Aligned], side: str) -> None:
    """Sentences are averaged by number, so one item's reasoning could be mixed with another's question."""

    def before_prefill(item: Aligned) -> int:
        return sum(sentence[0] < item.spans[side]["prefill"][0] for sentence in item.sentences[side])

    prefilled = [item for item in items if item.spans[side].get("prefill")]
    if shifted := [item for item in prefilled if before_prefill(item) != before_prefill(prefilled[0])]:
        warn_about(
            shifted,
            f"the prefill starts at sentence {before_prefill(shifted[0]) + 1}, and that of item {prefilled[0].id} at "
            f"sentence {before_prefill(prefilled[0]) + 1}. The summary averages the sentences of one number, so it "
            "mixes unlike ones. Read the table item by item, or give all items as many sentences before the prefill.",
        )
