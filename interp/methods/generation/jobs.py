"""The jobs of `steer`, `generate` and `sample`: steering a model, and having it write.

A *shift* is the mean, over some pairs, of the clean activation minus the corrupt one. Steering with it adds it.
"""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import product
from statistics import fmean
from typing import NamedTuple

import pandas as pd
from torch import Tensor

from interp.backend.arrays import Vectors
from interp.backend.rendering import render
from interp.backend.sites import Site, as_at
from interp.edits.alignment import Aligned, naming, other_side, require_both_sides, tokenise
from interp.edits.coders import basis_facts, describe_features, encoded_texts
from interp.edits.interventions import Intervention, as_intervention
from interp.edits.options import Add, At
from interp.edits.patching import Patching, Target, activations_to_keep, at_each_scale, distinct_ats, joint_effects
from interp.edits.values import Constant, OtherRun
from interp.engine.batching import a_few_at_a_time, in_parts
from interp.engine.cells import ADD, Cells, Edit, read_site
from interp.engine.decoding.decoders import TextEdits
from interp.engine.decoding.generate import Decoding, Draw, continue_draws, sharing_a_prompt
from interp.engine.runner import Runner
from interp.engine.selection import as_sites
from interp.errors import InputError, require_count, warn
from interp.jobs.job import Job, Stage, Stages, chunked
from interp.loading import source_values
from interp.methods.generation.options import MOST_DRAWS, Generate, Sample, Steer
from interp.methods.inputs import as_pairs, pairs_of, runner_and_items, text_as_pair, with_columns
from interp.methods.marking import mark_edit, mark_read
from interp.methods.options import PairSource
from interp.methods.patching.sweep import patching_chunks
from interp.model import runner_of
from interp.results.base import Result
from interp.results.files import ARRAYS, Tables
from interp.results.meta import digest
from interp.seeds import stream
from interp.stimuli.formats import names_a_file
from interp.stimuli.pairs import SIDES, Pair

SPEAKER_LABEL = re.compile(r"^\s*(speaker\s*\d+\s*:\s*)+", re.IGNORECASE)
# Room in the context for what a template puts after a turn.
CLOSING_TOKENS = 8


class Steering(NamedTuple):
    """A patching of the prompt's tokens `at`. With `every_step`, it goes on at every token after them."""

    sites: Sequence[Site]
    at: At
    patching: Patching
    every_step: bool

    def edits(self, target: Target, sites: Sequence[Site]) -> tuple[list[Edit], list[Edit]]:
        """Give the edits of the prompt, and those whose last entry is to be repeated at each later token."""
        edits = target.edits(sites, self.at)
        repeating = [edit for edit in edits if len(edit.nodes)] if self.every_step else []
        return edits, repeating


class SteeringJob(Job):
    """What `steer` and `generate` share. A shift comes from the pairs `sources`, and `items` are steered."""

    def __init__(self, runner: Runner, sources: list[Aligned], items: list[Aligned], options: Steer | Generate) -> None:
        super().__init__(runner, pairs_of(items))
        self.sources, self.items, self.scale = sources, items, options.scale
        sites = [] if options.sites is None else as_sites(runner, options.sites, options.basis)
        at = as_at(options.at)
        metric = options.metric if isinstance(options, Steer) else None
        # For a shift, this is the patch whose changes are averaged. Until that is done, the steering adds zeros.
        self.shift_from = None
        if isinstance(options.replace_with, str) and options.replace_with == "shift":
            from_pair = as_intervention("pair", source_values(runner, options.source))
            self.shift_from = Patching(options.direction, from_pair, metric, options.seed)
            intervention = Intervention("shift", ADD, Constant())
        else:
            intervention = as_intervention(options.replace_with, source_values(runner, options.source), options.seed)
            if options.scale != 1:
                remedy = "Give it to Add" if isinstance(options.replace_with, Add) else "Leave it out"
                raise InputError(f'scale multiplies a shift, and "{intervention.name}" has none. {remedy}.')
        patching = Patching(options.direction, intervention, metric, options.seed)
        self.steering = Steering(sites, at, patching, every_step=options.steps == "every")
        self._check()

        self.cells = len(items) * (len(patching.by_scale) or 1)
        self.arguments = {"sites": sites, "at": at} | (self.shift_from or patching).arguments
        self.arguments["pairs"] = digest(repr([item.pair.record() for item in sources]))
        self.facts = basis_facts(runner, encoded_texts(items), sites)
        if sites:
            self.marked_item = mark_edit(runner, items[0], patching, sites, at, onwards=self.steering.every_step)
        else:
            self.marked_item = mark_read(runner, items[0], {patching.into: ()})
        if self.shift_from:
            self.arguments["replace_with"] = "shift"
            if sites and items is not sources:
                self.marked_item["shift_from"] = {"pairs": len(sources), "first": sources[0].id}

    def _check(self) -> None:
        sites, at, patching, every_step = self.steering
        intervention = patching.intervention
        for pattern in (site for site in sites if site.name == "pattern"):
            hides_keys = intervention.name == "zero" and pattern.keys is not None
            if self.shift_from or (every_step and not hides_keys):
                raise InputError(
                    'A pattern has no fixed size, so it has no shift, and only "zero" on some keys can go on at every '
                    'step. Use "head", "q" or "k".'
                )
        if len(set(map(str, sites))) < len(sites):
            raise InputError("A site is steered in one basis. Join the bases, or steer with each by itself.")
        if "each" in distinct_ats(sites, at):
            raise InputError('Steering edits its positions together, so it has no at="each". Use "all".')
        if self.items is not self.sources and not isinstance(intervention.values, Constant):
            raise InputError(
                f'"{intervention.name}" takes its values from the steered pairs, so it has no on=. Use "shift".'
            )
        if sites:
            if self.shift_from:
                self.shift_from.check(self.runner, self.sources, sites, at)
            patching.check(self.runner, self.items, sites, at)

    def prepare_steering(self) -> Steering:
        """Work out the shift, or whatever else the edit needs from all the pairs. Added vectors go into the result."""
        sites, at, patching, _ = self.steering
        placed = {str(site): patching.placed(site, at) for site in sites}
        if placed and self.shift_from:
            shifts = _shifts(self.runner, self.shift_from, self.sources, list(dict.fromkeys(placed.values())))
            scale = self.scale if patching.into == "corrupt" else -self.scale
            patching = replace(patching, intervention=Intervention("shift", ADD, Constant(shifts, float(scale))))
        elif placed:
            patching = patching.prepared(self.runner, self.sources, sites, at)
        values = patching.intervention.values
        self.arrays = {}
        if patching.intervention.operation == ADD and isinstance(values, Constant) and values.vectors:
            self.arrays = {name: values.vectors.for_site(site).numpy() for name, site in placed.items()}
        return self.steering._replace(patching=patching)


def _shifts(runner: Runner, shift_from: Patching, sources: Sequence[Aligned], sites: Sequence[Site]) -> Vectors:
    make_targets = partial(shift_from.targets, runner, wanted=activations_to_keep(sites))
    shifts: dict[Site, Tensor] = {}
    for batch in a_few_at_a_time(sources):
        for targets in in_parts(make_targets, runner, batch):
            for target, site in product(targets, sites):
                shifts[site] = shifts.get(site, 0) + _clean_minus_corrupt(target, site) / len(sources)
    return Vectors(shifts)


def _clean_minus_corrupt(target: Target, site: Site) -> Tensor:
    """Give one pair's difference, averaged over the site's tokens. A `Source` stands for the unedited side."""
    other_run, item = target.patching.intervention.values, target.item
    assert isinstance(other_run, OtherRun) and site.at is not None
    # For a shift, "all" stops at "last", as it does in `collect`.
    at = "each" if site.at == "all" else site.at
    if target.into == "clean" and other_run.at is None:
        # The tokens are selected in the corrupt text, so that both directions have the same shift.
        partners = item.partners(at, "corrupt")
        base_nodes, source_nodes = list(partners.values()), list(partners)
    else:
        partners = other_run.partners(item, at, target.into)
        base_nodes, source_nodes = list(partners), list(partners.values())
    if not partners:
        raise InputError(f'{item.where}: "{at}" selects no token to take a shift from. Use "last".')
    source = read_site(target.source.activations, other_run.source_site(site), source_nodes).float().mean(0).cpu()
    base = read_site(target.base.activations, site, base_nodes).float().mean(0).cpu()
    difference = source - base if target.into == "corrupt" else base - source
    return difference if site.unit is None else difference[site.unit]


class SteerJob(SteeringJob):
    other_tables = (ARRAYS, "features")

    def __init__(self, options: Steer) -> None:
        runner, sources = runner_and_items(options.model, options.pairs)
        items = sources if options.on is None else tokenise(runner, as_pairs(options.on))
        if options.on is not None and not any(map(_is_sentence_pair, items)):
            # These sentences only give the shift. Nothing in them is scored, so they are read to their end.
            sources = [replace(item, open_ended=True) if _is_sentence_pair(item) else item for item in sources]
        super().__init__(runner, sources, items, options)

    def stages(self) -> Stages:
        task = partial(_measure, steering=self.prepare_steering())
        tables = yield Stage("table", task, patching_chunks(self.items, lambda item: 1))
        return tables | describe_features(self.runner, encoded_texts(self.items), self.steering.sites)


def _is_sentence_pair(item: Aligned) -> bool:
    return item.pair.kind == "sentence" and not item.pair.single


def _measure(runner: Runner, items: Sequence[Aligned], steering: Steering) -> Tables:
    def steered_cell(target: Target, sites: Sequence[Site]) -> Cells:
        edits, repeating = steering.edits(target, sites)
        # The lone space that "last" may stand on is a scored token too.
        first_scored = min(target.item.last(target.into) + 1, len(target.item.texts[target.into].ids))
        scored = range(first_scored, len(target.base.tree))
        repeats = [edit.repeated([node for node in scored if node not in edit.nodes]) for edit in repeating]
        return target.cells(edits + repeats)

    effects = partial(joint_effects, runner, sites=steering.sites, cell=steered_cell)
    targets = steering.patching.targets(runner, items, activations_to_keep(steering.sites))
    return {"table": with_columns(at_each_scale(targets, effects), pairs_of(items))}


class GenerateJob(SteeringJob):
    other_tables = (ARRAYS,)

    def __init__(self, options: Generate) -> None:
        runner = runner_of(options.model)
        sources = tokenise(runner, as_pairs(options.pairs), open_ended=True)
        items = sources if options.on is None else tokenise(runner, _as_prompts(options.on), open_ended=True)
        is_shift = isinstance(options.replace_with, str) and options.replace_with == "shift"
        has_edit = not is_shift or options.scale != 1 or options.source is not None or options.basis is not None
        if has_edit and options.sites is None:
            raise InputError('There is an edit, but no site to make it at. Name one, such as "resid_post.6".')
        super().__init__(runner, sources, items, options)
        self.decoding = Decoding(options.max_tokens, options.temperature, options.top_p)
        self.prompts = {item.id: item.texts[self.steering.patching.into].ids for item in items}
        for item in items:
            runner.require_fits(len(self.prompts[item.id]) + options.max_tokens, f"{item.where}, with the new tokens")

    def stages(self) -> Stages:
        repeated = sharing_a_prompt(self.prompts)
        task = partial(_continue, steering=self.prepare_steering(), decoding=self.decoding, repeated=repeated)
        return (yield Stage("table", task, chunked(self.items, (lambda item: 1, 4 if self.steering.sites else 32))))


def _as_prompts(on: PairSource) -> Sequence[Pair]:
    """A string is a text, unless it is the name of a file of items."""
    is_text = isinstance(on, str) and not names_a_file(on, may_be_a_prompt=True)
    texts = [on] if is_text else on
    if isinstance(texts, list | tuple) and texts and all(isinstance(text, str) for text in texts):
        return [text_as_pair(text, str(number), f"text {number}") for number, text in enumerate(texts, 1)]
    return as_pairs(on)


def _continue(
    runner: Runner, items: Sequence[Aligned], steering: Steering, decoding: Decoding, repeated: frozenset[str]
) -> Tables:
    """Continue each item's prompt. The items whose ids are in `repeated` share their prompt with another."""
    ends, side = runner.tokenizer.end_markers, steering.patching.into

    def new_draw(item: Aligned) -> Draw:
        prompt = item.texts[side].ids
        seed_parts = [prompt, item.id] if item.id in repeated else [prompt]
        return Draw(prompt, stream(steering.patching.seed, *seed_parts))

    def write(batch: Sequence[Aligned], edits: Sequence[Edit] = (), repeating: Sequence[Edit] = ()) -> list[str]:
        text_edits = TextEdits(edits, tuple(repeating))
        draws = [replace(new_draw(item), edits=text_edits) for item in batch]
        continue_draws(runner, draws, decoding, lambda tokens: tokens[-1] in ends)
        return [runner.tokenizer.decode_after([token for token in draw.tokens if token not in ends]) for draw in draws]

    def with_steered(targets: Sequence[Target]) -> pd.DataFrame:
        texts = [write([target.item], *steering.edits(target, steering.sites))[0] for target in targets]
        return table.assign(steered=texts)

    table = pd.DataFrame({"index": range(len(items)), "prompt": [item.texts[side].encoded.string for item in items]})
    if steering.sites:
        # These are written one at a time, as the steered ones are, so that rounding cannot make the two differ.
        table["unsteered"] = [write([item])[0] for item in items]
        targets = steering.patching.targets(runner, items, activations_to_keep(steering.sites))
        table = at_each_scale(targets, with_steered)
    else:
        table["unsteered"] = table["steered"] = write(items)
    table["changed"] = (table["steered"] != table["unsteered"]).astype(float)
    return {"table": with_columns(table, pairs_of(items))}


class SampleJob(Job):
    def __init__(self, options: Sample) -> None:
        runner, self.pairs = runner_of(options.model), as_pairs(options.pairs)
        super().__init__(runner, self.pairs)
        require_both_sides(self.pairs, "rescoring the responses")
        max_draws = options.max_draws
        if max_draws is None:
            max_draws = options.n * (10 if runner.tokenizer.chat else 4)
        require_count("max_draws", max_draws, least=options.n, most=MOST_DRAWS)
        decoding = Decoding(options.max_tokens, options.temperature, options.top_p, options.top_k)
        for pair in self.pairs:
            if pair.kind != "dialogue":
                raise InputError(
                    f"{pair.where}: next turns are sampled from dialogues. Add a context column, which may be empty."
                )
        items = tokenise(runner, self.pairs, open_ended=True)
        for item in items:
            length = max(len(text.ids) for text in item.texts.values()) + options.max_tokens + CLOSING_TOKENS
            runner.require_fits(length, f"{item.where}, with room for a response")
        repeated = {side: sharing_a_prompt({item.id: item.texts[side].ids for item in items}) for side in SIDES}
        self.sampler = _Sampler(options.n, max_draws, options.seed, decoding, repeated)

        self.cells = 2 * options.n * len(self.pairs)
        self.arguments = {"max_draws": max_draws}
        self.marked_item = mark_read(runner, items[0], dict.fromkeys(SIDES, ()))

    def stages(self) -> Stages:
        chunks = chunked(self.pairs, (lambda pair: 2 * self.sampler.n, 200))
        return (yield Stage("table", self.sampler, chunks, check=replace(self.sampler, n=min(self.sampler.n, 2))))

    def warn_about(self, result: Result) -> None:
        counts = Counter(zip(result.table["id"], result.table["side"], strict=True))
        short = [(pair.id, side) for pair in self.pairs for side in SIDES if counts[pair.id, side] < self.sampler.n]
        if short:
            name, side = short[0]
            warn(
                f"Fewer than {self.sampler.n} distinct turns came in {self.sampler.max_draws} draws for {len(short)} "
                f"of {2 * len(self.pairs)} prompts, such as the {side} side of {name}, with {counts[name, side]}."
            )


@dataclass
class _Prompt:
    """One side of one pair, and the distinct turns drawn from it so far, by their text without case and spaces."""

    index: int
    pair: Pair
    side: str
    ids: tuple[int, ...]
    n_drawn: int = 0
    # Each turn has the number of its draw, its text and the draw.
    turns: dict[str, tuple[int, str, Draw]] = field(default_factory=dict)


@dataclass(frozen=True)
class _Sampler:
    """The task of drawing and scoring turns. `repeated` has, for each side, the pairs whose prompt another has too."""

    n: int
    max_draws: int
    seed: int
    decoding: Decoding
    repeated: Mapping[str, frozenset[str]]

    def __call__(self, runner: Runner, pairs: Sequence[Pair]) -> Tables:
        prompts = [
            _Prompt(index, pair, side, render(runner.tokenizer, pair, side, open_ended=True).ids)
            for index, pair in enumerate(pairs)
            for side in SIDES
        ]
        self._draw_turns(runner, prompts)
        return {"table": with_columns(_score_turns(runner, prompts), pairs)}

    def _draw_turns(self, runner: Runner, prompts: list[_Prompt]) -> None:
        """Draw in rounds until each prompt has `n` distinct turns. A draw's number seeds it, whatever its round."""
        tokenizer = runner.tokenizer
        ends_turn = cache(lambda token: token in tokenizer.end_markers or "\n" in tokenizer.label(token))
        while batch := [(prompt, number) for prompt in prompts for number in self._next_numbers(prompt)]:
            draws = [self._new_draw(prompt, number) for prompt, number in batch]
            continue_draws(runner, draws, self.decoding, lambda tokens: ends_turn(tokens[-1]))
            for (prompt, number), draw in zip(batch, draws, strict=True):
                prompt.n_drawn += 1
                text = tokenizer.decode_after([token for token in draw.tokens if token not in tokenizer.end_markers])
                text = SPEAKER_LABEL.sub("", text.partition("\n")[0]).strip()
                if text and len(prompt.turns) < self.n:
                    prompt.turns.setdefault("".join(text.casefold().split()), (number, text, draw))

    def _next_numbers(self, prompt: _Prompt) -> range:
        # A round takes as long as its longest turn, so few rounds are best. Allow for as many repeats as so far.
        needed = math.ceil((self.n - len(prompt.turns)) * (prompt.n_drawn + 1) / (len(prompt.turns) + 1))
        return range(prompt.n_drawn, min(prompt.n_drawn + needed, self.max_draws))

    def _new_draw(self, prompt: _Prompt, number: int) -> Draw:
        seed_parts: list[object] = [prompt.side, prompt.ids, number]
        if prompt.pair.id in self.repeated[prompt.side]:
            seed_parts.append(prompt.pair.id)
        return Draw(prompt.ids, stream(self.seed, *seed_parts))


def _score_turns(runner: Runner, prompts: list[_Prompt]) -> pd.DataFrame:
    """Tokenise each turn again as the follow-up of both sides, and give its mean log-probability after each."""
    rows, unscored = [], []
    for prompt in prompts:
        for number, text, draw in prompt.turns.values():
            row = {"index": prompt.index, "side": prompt.side, "draw": number, "response": text}
            for column, side in (("logp_own", prompt.side), ("logp_other", other_side(prompt.side))):
                with naming(f"{prompt.pair.where}, response {text!r}"):
                    dialogue = render(runner.tokenizer, replace(prompt.pair, followup=text), side)
                span = dialogue.spans["followup"]
                ids, start = dialogue.ids[: span[-1] + 1], span[0]
                runner.require_fits(len(ids), f"{prompt.pair.where}, with a response")
                if ids[:start] == draw.prompt and ids[start:] == tuple(draw.tokens[: len(span)]):
                    # These very tokens were drawn after this very prompt, and scored then.
                    row[column] = fmean(draw.logprobs[: len(span)])
                else:
                    unscored.append((row, column, ids, start))
            rows.append(row)
    scores = runner.logprobs([ids for _, _, ids, _ in unscored], [start for *_, start in unscored])
    for (row, column, _, _), logprobs in zip(unscored, scores, strict=True):
        row[column] = fmean(logprobs)
    types = {"index": int, "side": "str", "draw": int, "response": "str", "logp_own": float, "logp_other": float}
    table = pd.DataFrame(rows, columns=list(types)).astype(types)
    return table.assign(advantage=table["logp_own"] - table["logp_other"])
