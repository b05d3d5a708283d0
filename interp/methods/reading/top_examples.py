"""The job of `top_examples`. Each chunk of texts gives its own best examples, which are merged into the best so far.

Besides its table, the job keeps two more:

    contexts   a row for each example, with its `tokens` as JSON and its `activations` around its token as bytes
    peaks      a row for each text, with two numbers by which a saved folder is checked
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from os import PathLike
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int

from interp.arguments import listed
from interp.backend.arrays import read_arrays
from interp.backend.bases import Subspace
from interp.backend.sites import WITH_UNITS, Site, as_at
from interp.backend.tokenizer import Encoded
from interp.edits.coders import MOST_TEXTS, basis_facts, places_read
from interp.edits.options import At
from interp.engine.cells import read_site
from interp.engine.runner import Runner
from interp.engine.selection import as_sites, bases_in, kind_trained_on, sites_or_kinds
from interp.errors import InputError, warn
from interp.jobs.job import Job, Stage, Stages, chunked
from interp.methods.inputs import as_items, with_columns
from interp.methods.marking import mark_read
from interp.methods.reading.jobs import require_one_basis_each
from interp.methods.reading.options import TopExamples
from interp.methods.reading.promoted import promoted_tokens
from interp.methods.reading.results import Directions
from interp.methods.reading.texts import OfPair, report_left_out, selected_positions, tokenise_side
from interp.methods.reading.top_examples_result import UNIT, as_text
from interp.model import runner_of
from interp.results.base import Result
from interp.results.files import Tables
from interp.results.text import and_list

CHUNK_TOKENS, CHUNK_NUMBERS = 4096, 1 << 25
# So many texts are tokenised at once, and then packed.
TEXTS_AT_ONCE = 500
# The limit on the tokens of all examples together.
MOST_KEPT_TOKENS = 100_000_000


@dataclass(frozen=True, slots=True)
class PackedText(OfPair):
    """A tokenised text in little memory, since a whole corpus is held at once.

    Attributes:
        number: its place among the job's texts.
        tokens: each token's id, its first character, and the character after its last.
        start: 1 if it starts with a BOS, and else 0.
        positions: those that may be an example.
        source: as in `Encoded`.
    """

    number: int
    string: str
    tokens: Int[np.ndarray, "token 3"]
    start: int
    positions: Sequence[int]
    source: tuple[int, ...]

    @property
    def ids(self) -> list[int]:
        return self.tokens[:, 0].tolist()

    def unpacked(self) -> Encoded:
        return Encoded(self.string, tuple(self.ids), tuple(map(tuple, self.tokens[:, 1:].tolist())), source=self.source)


class Units(NamedTuple):
    """The units or features of one site whose examples are sought."""

    site: Site
    numbers: list[int]


class TopExamplesJob(Job):
    other_tables = ("contexts", "peaks", "promotes")

    def __init__(self, options: TopExamples) -> None:
        runner, at = runner_of(options.model), as_at(options.at)
        self.sites = _sites_of(runner, options)
        self.units = _units_by_site(runner, self.sites)
        super().__init__(runner, as_items(options.texts))
        self.texts = list(self._packed_texts(at, options.side))
        self.k = options.k
        self.context = min(options.context, max(len(text.tokens) for text in self.texts))
        self.cells = sum(len(units.numbers) for units in self.units) * min(self.k, len(self.texts))
        if self.cells * (2 * self.context + 1) > MOST_KEPT_TOKENS:
            raise InputError(
                f"{self.cells:,} examples with their contexts are more than the limit of {MOST_KEPT_TOKENS:,} tokens. "
                "Use fewer units, or a lower k= or context=."
            )
        self.arguments = {"sites": self.sites, "at": at}
        sample = self.texts[:: len(self.texts) // MOST_TEXTS + 1]
        self.facts = basis_facts(runner, [text.unpacked() for text in sample], self.sites)
        # The result cannot tell an array of directions from an autoencoder by its digest.
        directions = {str(site): site.basis.size for site, _ in self.units if isinstance(site.basis, Subspace)}
        self.marked_item = {**(self.marked_item or {}), "directions": directions}
        self._label = cache(runner.tokenizer.label)

    def _packed_texts(self, at: At, side: str) -> Iterator[PackedText]:
        tokenizer, pairs = self.runner.tokenizer, list[Any](self.inputs)
        # A chat template or a list of ids may bring the tokenizer's BOS where we would put none, or another.
        bos_tokens = {tokenizer.bos_token, self.runner.network.tokenizer.bos_token if tokenizer.defines_bos else None}
        number, left_out, kinds = 0, [], [site.name for site in self.sites]
        for first in range(0, len(pairs), TEXTS_AT_ONCE):
            for item in tokenise_side(self.runner, pairs[first : first + TEXTS_AT_ONCE], at, side, kinds):
                text, positions = item.texts[side].encoded, selected_positions(item, at, side)
                has_bos = not text.source and tokenizer.vocabulary_entries(text.ids[:1])[0] in bos_tokens - {None}
                start = 1 if has_bos else 0
                if start and 0 in positions[:1]:
                    positions = positions[1:]
                if not positions:
                    left_out.append(item.pair)
                    continue
                if number == 0:
                    self.marked_item = mark_read(self.runner, item, {side: positions})
                tokens = np.column_stack([text.ids, text.offsets]).astype(np.int32)
                yield PackedText(item.pair, number, text.string, tokens, start, positions, text.source)
                number += 1
        report_left_out(left_out, len(pairs), "no token but the BOS is selected", "Choose others with at=.")

    def stages(self) -> Stages:
        width = sum(np.prod(self.runner.network.shape(units.site)) for units in self.units)
        most_tokens = min(CHUNK_TOKENS, int(CHUNK_NUMBERS // width))
        chunks = chunked(self.texts, (lambda text: len(text.tokens), most_tokens))
        search = partial(_search, sought=self.units, k=self.k, context=self.context)
        peaks = partial(_only_peaks, sought=self.units, k=self.k, context=self.context)
        tables = yield Stage("table", search, chunks, check=peaks, trial=peaks, merge=self._merge)
        return tables | {"promotes": self._promotes(tables["contexts"])}

    def _merge(self, best: Tables, chunk: Tables) -> Tables:
        """Keep each unit's `k` best examples. Of equal ones, that of the earlier text goes first."""
        examples, peaks = chunk["candidates"].assign(token=None, text=None, tokens=None), chunk["peaks"]
        if best:
            peaks = pd.concat([best["peaks"], peaks], ignore_index=True)
        if best and len(best["table"]):
            kept = best["contexts"].join(best["table"][["token", "text"]])[examples.columns]
            examples = pd.concat([kept, examples], ignore_index=True)
        order = ["site_number", "unit", "activation", "text_number"]
        examples = examples.sort_values(order, ascending=[True, True, False, True])
        examples["rank"] = examples.groupby(["site_number", "unit"]).cumcount() + 1
        examples = self._with_words(examples[examples["rank"] <= self.k].reset_index(drop=True))

        sites = pd.DataFrame([(units.site.name, units.site.layer) for units in self.units], columns=["site", "layer"])
        examples = examples.join(sites, on="site_number")
        numbers, index = np.unique(examples["text_number"], return_inverse=True)
        table = examples[[*UNIT, "rank", "position", "token", "activation", "text"]].assign(index=index)
        table = with_columns(table, [self.texts[number].pair for number in numbers])
        table.insert(len(UNIT) + 1, "id", table.pop("id"))
        return {"table": table, "contexts": examples.drop(columns=["token", "text"]), "peaks": peaks}

    def _with_words(self, examples: pd.DataFrame) -> pd.DataFrame:
        """Fill in `token`, `text` and `tokens` for the examples that are new."""
        labels_of = cache(self._labels)

        # Many units have their example at the same token.
        @cache
        def words_at(number: int, position: int) -> tuple[str, str, str]:
            labels = labels_of(number)
            around = labels[max(position - self.context, self.texts[number].start) : position + self.context + 1]
            return labels[position], as_text(around), json.dumps(around, ensure_ascii=False)

        new, names = examples[examples["tokens"].isna()], ["token", "text", "tokens"]
        words = pd.DataFrame(map(words_at, new["text_number"], new["position"]), new.index, names, dtype="str")
        return examples.assign(**{name: examples[name].astype("str").fillna(words[name]) for name in names})

    def _labels(self, number: int) -> list[str]:
        text = self.texts[number]
        labels = list(map(self._label, text.ids))
        has_split_character = any("\ufffd" in label for label in labels)
        return self.runner.tokenizer.labels(text.unpacked()) if has_split_character else labels

    def _promotes(self, examples: pd.DataFrame) -> pd.DataFrame:
        rows = []
        for site_number, (site, _) in enumerate(self.units):
            active = examples["unit"][examples["site_number"] == site_number].unique().tolist()
            promoted = promoted_tokens(self.runner, site, active, self.texts[0].ids)
            rows += [(site.name, site.layer, unit, tokens) for unit, tokens in zip(active, promoted, strict=True)]
        return pd.DataFrame(rows, columns=[*UNIT, "promotes"])

    def warn_about(self, result: Result) -> None:
        active = set(result.table[UNIT].drop_duplicates().itertuples(index=False, name=None))
        names = [(site.name, site.layer, unit) for site, numbers in self.units for unit in numbers]
        if silent := [".".join(map(str, name)) for name in names if name not in active]:
            warn(
                f"There is no example of {and_list(silent, 3)}: in every text, the highest activation is exactly zero."
            )


def _sites_of(runner: Runner, options: TopExamples) -> list[Site]:
    is_file = isinstance(options.basis, str | PathLike) and str(options.basis).lower().endswith(".safetensors")
    by_site = read_arrays(options.basis) if is_file else options.basis
    if isinstance(by_site, Mapping) and any(isinstance(key, str) for key in by_site):
        return _sites_of_directions(runner, options, by_site)
    bases = bases_in(options.basis) or None
    names = kind_trained_on(runner, bases) if options.sites is None else options.sites
    if names is None:
        raise InputError('sites= is missing. Name a unit such as "neuron.1.2015", or the site that a basis is for.')
    return sites_or_kinds(runner, names, options.layers, bases)


def _sites_of_directions(runner: Runner, options: TopExamples, directions: Mapping[str, Any]) -> list[Site]:
    """Give each site the basis that stands under its name."""
    sites = []
    for site in sites_or_kinds(
        runner, list(map(str, directions)) if options.sites is None else options.sites, options.layers
    ):
        if site.unit is not None:
            whole = replace(site, unit=None)
            raise InputError(f"A direction is searched in a whole site, and {site} is one unit. Give one of {whole}.")
        if str(site) not in directions:
            raise InputError(f"There is no direction of {site}, only of {and_list(list(directions))}.")
        basis = directions[str(site)]
        # There, an array [head, d_head] is one direction.
        sites.append(replace(site, basis=basis.ravel() if isinstance(directions, Directions) else basis))
    return as_sites(runner, sites)


def _units_by_site(runner: Runner, sites: Sequence[Site]) -> list[Units]:
    require_one_basis_each(sites)
    numbers: dict[Site, list[int]] = {}
    for site in sites:
        if site.is_pattern:
            raise InputError(f"{site} has no one value at a token. Use head_scores to see where heads attend.")
        if site.at is not None:
            raise InputError(f"All sites are searched at the same tokens, so {site} can have none of its own. Use at=.")
        if site.basis is None and site.name not in WITH_UNITS:
            raise InputError(f"{site} has no units. Give a direction or an autoencoder as basis=, or name a neuron.")
        units = range(runner.network.shape(site)[0]) if site.unit is None else [site.unit]
        numbers.setdefault(replace(site, unit=None), []).extend(units)
    return [Units(site, sorted(listed("sites", units))) for site, units in numbers.items()]


@torch.no_grad()
def _search(runner: Runner, texts: Sequence[PackedText], sought: Sequence[Units], k: int, context: int) -> Tables:
    """Give the chunk's `k` best examples of each unit, and each text's peaks."""
    lengths = [min(text.positions[-1] + context + 1, len(text.tokens)) for text in texts]
    trees = [runner.line_to(text.ids, length - 1, text.source) for text, length in zip(texts, lengths, strict=True)]
    excerpts = runner.route.excerpts(trees, list(map(range, lengths)), places_read([units.site for units in sought]))
    candidates, all_peaks = [], []
    for site_number, (site, numbers) in enumerate(sought):
        joined = {
            name: {layer: torch.cat([excerpt[name][layer] for excerpt in excerpts])}
            for name, layer in places_read([site])
        }
        values = read_site(joined, site)
        values = (values if len(numbers) == values.shape[1] else values[:, numbers]).float()
        if values.ndim > 2:
            values = values.norm(dim=-1)
        runner.require_finite(values)
        examples, peaks = _best_examples(values.cpu().numpy(), texts, np.array(lengths), k, context)
        candidates.append(examples.assign(site_number=site_number, unit=np.take(numbers, examples["unit"])))
        all_peaks.append(peaks)
    peaks = np.hstack(all_peaks)
    by_text = {"id": [text.id for text in texts], "highest": peaks.max(1).astype(float), "mean": peaks.mean(1, float)}
    return {"candidates": pd.concat(candidates, ignore_index=True), "peaks": pd.DataFrame(by_text)}


def _only_peaks(runner: Runner, texts: Sequence[PackedText], sought: Sequence[Units], k: int, context: int) -> Tables:
    return {"peaks": _search(runner, texts, sought, k, context)["peaks"]}


def _best_examples(
    values: Float[np.ndarray, "token unit"],
    texts: Sequence[PackedText],
    lengths: Int[np.ndarray, " text"],
    k: int,
    context: int,
) -> tuple[pd.DataFrame, Float[np.ndarray, "text unit"]]:
    """Give each unit's best examples, and its highest value in each text. The texts lie end to end in `values`."""
    firsts = np.cumsum(lengths) - lengths
    strongest = np.empty((len(texts), values.shape[1]), dtype=int)
    for text, first, by_unit in zip(texts, firsts, strongest, strict=True):
        positions = np.array(text.positions)
        by_unit[:] = positions[values[first + positions].argmax(0)]
    peaks = np.take_along_axis(values, firsts[:, None] + strongest, axis=0)

    best_texts = np.argsort(-peaks, axis=0, kind="stable")[:k]
    # A feature that is exactly zero is switched off, and a text in which it stays so is no example of it.
    places, unit = np.nonzero(np.take_along_axis(peaks, best_texts, axis=0))
    index = best_texts[places, unit]
    position = strongest[index, unit]
    around = position[:, None] + np.arange(-context, context + 1)
    starts = np.array([text.start for text in texts])
    is_in_text = (around >= starts[index, None]) & (around < lengths[index, None])
    activations = values[firsts[index, None] + np.where(is_in_text, around, 0), unit[:, None]]
    activations[~is_in_text] = np.nan
    examples = {
        "unit": unit,
        "text_number": np.take([text.number for text in texts], index),
        "position": position,
        "activation": peaks[index, unit].astype(float),
        "activations": pd.Series([row.tobytes() for row in activations.astype("<f4")], dtype=object),
    }
    return pd.DataFrame(examples), peaks
