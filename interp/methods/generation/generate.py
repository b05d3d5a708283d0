"""The job of `generate`: having a model write, as it is and under an edit, and measuring what it wrote."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Any

import pandas as pd
from scipy.cluster.hierarchy import DisjointSet

from interp.edits.alignment import Aligned
from interp.edits.patching import Target, activations_to_keep
from interp.edits.tokenising import tokenise
from interp.edits.values import Constant, OtherRun
from interp.engine.decoding.decoders import TextEdits
from interp.engine.decoding.generate import NO_EDITS, Decoding, Draw, continue_draws, sharing_a_prompt
from interp.engine.runner import Runner
from interp.errors import InputError
from interp.jobs.job import Stage, Stages, chunked
from interp.methods.generation.options import Generate, TextMetric
from interp.methods.generation.steering import Steering, SteeringJob
from interp.methods.inputs import as_pairs, pairs_of, text_as_pair, with_columns
from interp.methods.options import PairSource
from interp.model import runner_of
from interp.results.files import ARRAYS, Tables
from interp.seeds import stream
from interp.stimuli.formats import names_a_file
from interp.stimuli.pairs import Pair

# The limits of a chunk. Steering keeps the prompts' activations, so their tokens are limited too.
MOST_ITEMS, MOST_TEXTS, MOST_STEERED_TOKENS = 32, 256, 8192
# The columns that set a text beside the unsteered one.
AGAINST_UNSTEERED = ["unsteered", "changed", "metric_unsteered", "effect"]


class GenerateJob(SteeringJob):
    other_tables = (ARRAYS,)

    def __init__(self, options: Generate) -> None:
        self.options, self.metric = options, _metric_of(options)
        if options.n > 1 and options.temperature == 0:
            raise InputError(
                f"At temperature=0 all {options.n} texts of an item would be the same. Give a temperature, such as 1."
            )
        runner = runner_of(options.model)
        if runner.network.kind == "masked":
            raise InputError(
                f"{runner.network.name} is a masked model, which writes no text. To see what it puts into a blank "
                "under an edit, use patch with next_tokens=5."
            )
        sources = tokenise(runner, as_pairs(options.pairs), open_ended=True)
        items = sources if options.on is None else tokenise(runner, _as_prompts(options.on), open_ended=True)
        is_shift = isinstance(options.replace_with, str) and options.replace_with == "shift"
        is_scaled = not isinstance(options.scale, Real) or options.scale != 1
        has_edit = not is_shift or is_scaled or options.source is not None or options.basis is not None
        if has_edit and options.sites is None:
            raise InputError('There is an edit, but no site to make it at. Name one, such as "resid_post.6".')
        super().__init__(runner, sources, items, options)
        self.decoding = Decoding(options.max_tokens, options.temperature, options.top_p)
        self.prompts = {item.id: item.typed.texts[self.steering.patching.into].ids for item in items}
        for item in items:
            length = len(item.texts[self.steering.patching.into].ids)
            runner.require_fits(length + options.max_tokens, f"{item.where}, with the new tokens")

        self.cells *= options.n
        self.arguments["metric"] = options.metric
        if options.n > 1:
            self.arguments["n"] = options.n
        if options.look_for is not None:
            self.arguments["look_for"] = options.look_for

    def stages(self) -> Stages:
        n = self.options.n
        writer = _Writer(
            self.prepare_steering(),
            self.decoding,
            n,
            self.metric,
            numbers_draws=n > 1 or self.metric is not None,
            repeated=sharing_a_prompt(self.prompts),
            joined_groups={} if self.decoding.temperature else self._join_groups_of_repeats(),
        )
        return (yield Stage("table", writer, self._chunks(), check=replace(writer, n=min(n, 2))))

    def _join_groups_of_repeats(self) -> dict[str, str]:
        """Greedy decoding writes the same for items with the same prompt, so their groups become one.

        Give the new name of each group that is joined to another.
        """
        # An edit that takes its values from the item's other text may still tell two such items apart.
        takes_other_text = isinstance(self.steering.patching.intervention.values, OtherRun)
        groups = DisjointSet(item.pair.group for item in self.items)
        first_group_of: dict[object, str] = {}
        for item in self.items:
            texts = tuple(text.ids for text in item.typed.texts.values()) if takes_other_text else self.prompts[item.id]
            groups.merge(first_group_of.setdefault(texts, item.pair.group), item.pair.group)
        return {group: groups[group] for group in groups if groups[group] != group}

    def _chunks(self) -> list[list[Aligned]]:
        texts_per_item = self.options.n * (1 + self.n_scales if self.steering.sites else 1)
        limits: list[Any] = [(lambda item: 1, MOST_ITEMS), (lambda item: texts_per_item, MOST_TEXTS)]
        if not self.steering.sites:
            return chunked(self.items, *limits)
        return chunked(self.items, *limits, (lambda item: len(self.prompts[item.id]), MOST_STEERED_TOKENS))


def _as_prompts(on: PairSource) -> Sequence[Pair]:
    """A string is a text, unless it is the name of a file of items."""
    is_text = isinstance(on, str) and not names_a_file(on, may_be_a_prompt=True)
    texts = [on] if is_text else on
    if isinstance(texts, list | tuple) and texts and all(isinstance(text, str) for text in texts):
        return [text_as_pair(text, str(number), f"text {number}") for number, text in enumerate(texts, 1)]
    return as_pairs(on)


def _metric_of(options: Generate) -> TextMetric | None:
    if options.look_for is None:
        return options.metric
    if options.metric is not None:
        raise InputError("look_for= is a metric already. Give it or metric=, and not both.")
    try:
        return partial(_is_found, re.compile(options.look_for))
    except (re.error, OverflowError) as error:
        raise InputError(
            f"look_for={options.look_for!r} is no regular expression: {error}. "
            "Put a backslash before each sign that stands for itself."
        ) from None


def _is_found(expression: re.Pattern[str], text: str, item: Pair) -> bool:
    return expression.search(text) is not None


def _measure(metric: TextMetric, text: str, item: Aligned) -> float:
    returned: Any = metric(text, item.pair)
    # numpy's and torch's numbers, and their arrays of one number, have a shape.
    value = returned.item() if hasattr(returned, "item") and math.prod(returned.shape) == 1 else returned
    if not isinstance(value, Real) or not math.isfinite(value):
        raise InputError(
            f"{item.where}: the metric must return one finite number, or True or False, but for the text "
            f"{text[:60]!r} it gave {returned!r:.60}. Have it return a number for every text, also an empty one."
        )
    return float(value)


@dataclass(frozen=True)
class _Writer:
    """The task of writing and measuring all the texts of some items.

    Attributes:
        numbers_draws: Whether the table has the column `draw`.
        repeated: The ids of the items that share their prompt with another.
        joined_groups: The new name of each group that counts as part of another.
    """

    steering: Steering
    decoding: Decoding
    n: int
    metric: TextMetric | None
    numbers_draws: bool
    repeated: frozenset[str]
    joined_groups: Mapping[str, str]

    def __call__(self, runner: Runner, items: Sequence[Aligned]) -> Tables:
        unsteered, steered_by_scale = self._edits(runner, items)
        # For each row of the table, what its two texts are: an item, its edits and the number of the draw.
        rows, wanted = [], []
        for index, item in enumerate(items):
            prompt = item.typed.texts[self.steering.patching.into].encoded.string
            for scale, steered in steered_by_scale.items():
                for number in range(self.n):
                    rows.append({"index": index, "scale": scale, "draw": number, "prompt": prompt})
                    wanted += [(index, unsteered[index], number), (index, steered[index], number)]
        distinct = list(dict.fromkeys(wanted))
        draws = [self._new_draw(items[index], edits, number) for index, edits, number in distinct]
        text_of = dict(zip(distinct, self._write(runner, draws), strict=True))

        table = pd.DataFrame(rows)
        table["unsteered"], table["steered"] = ([text_of[key] for key in wanted[side::2]] for side in (0, 1))
        table["changed"] = (table["steered"] != table["unsteered"]).astype(float)
        if self.metric is not None:
            # A metric may be slow, so it sees each of an item's different texts once.
            texts = [(key[0], text_of[key]) for key in wanted]
            value_of = {(i, text): _measure(self.metric, text, items[i]) for i, text in dict.fromkeys(texts)}
            values = [value_of[text] for text in texts]
            table["metric_steered"], table["metric_unsteered"] = values[1::2], values[::2]
            table["effect"] = table["metric_steered"] - table["metric_unsteered"]
        if None in steered_by_scale:
            del table["scale"]
        if not self.numbers_draws:
            del table["draw"]
        unwritten = []
        if runner.network.standing and not self.steering.sites:
            # An edited model wrote the only text, so there is no unsteered one.
            unwritten = [name for name in AGAINST_UNSTEERED if name in table]
        pairs = [replace(pair, group=self.joined_groups.get(pair.group, pair.group)) for pair in pairs_of(items)]
        return {"table": with_columns(table, pairs).drop(columns=unwritten)}

    def _edits(
        self, runner: Runner, items: Sequence[Aligned]
    ) -> tuple[list[TextEdits], dict[float | None, list[TextEdits]]]:
        """Give each item's edits without steering, and with it by scale. Without a list of scales, that is None."""
        patching = self.steering.patching
        if not self.steering.sites:
            return [NO_EDITS] * len(items), {None: [NO_EDITS] * len(items)}
        targets = patching.targets(runner, items, activations_to_keep(self.steering.sites))
        steered: dict[float | None, list[TextEdits]] = {}
        for scale, scaled in patching.by_scale.items() or [(None, patching)]:
            steered[scale] = self._steering_edits([replace(target, patching=scaled) for target in targets])
        # In half precision, an unsteered text runs the same tokens again as a steered one, to round more like it.
        unsteered = [
            TextEdits(unedited=edits.unedited, run_from=edits.first_to_run() if runner.network.is_coarse else None)
            for edits in next(iter(steered.values()))
        ]
        return unsteered, {scale: unsteered if scale == 0 else edits for scale, edits in steered.items()}

    def _steering_edits(self, targets: Sequence[Target]) -> list[TextEdits]:
        sites = self.steering.sites
        edits = [self.steering.edits(target, sites) for target in targets]
        # A constant edit is the same at every item's new tokens, unless it names keys. One edit then serves them all.
        is_constant = isinstance(self.steering.patching.intervention.values, Constant)
        is_shared = is_constant and not any(site.is_pattern for site in sites)
        return [
            TextEdits(in_prompt, tuple(edits[0][1] if is_shared else at_new_tokens), target.base)
            for target, (in_prompt, at_new_tokens) in zip(targets, edits, strict=True)
        ]

    def _new_draw(self, item: Aligned, edits: TextEdits, number: int) -> Draw:
        """The seed has no part of the edits, so an item's steered and unsteered texts use the same random numbers."""
        prompt = item.texts[self.steering.patching.into].encoded
        typed = prompt.source or prompt.ids
        seed_parts: list[object] = [typed, item.id] if item.id in self.repeated else [typed]
        if number > 0:
            seed_parts += ["draw", number]
        return Draw(prompt.ids, stream(self.steering.patching.seed, *seed_parts), edits, prompt.source)

    def _write(self, runner: Runner, draws: Sequence[Draw]) -> list[str]:
        ends = runner.tokenizer.end_markers
        continue_draws(runner, draws, self.decoding, lambda tokens: tokens[-1] in ends)
        # An encoder-decoder's answer follows no text, so it starts with no space.
        decode = runner.tokenizer.decode_after if runner.network.is_causal else runner.tokenizer.decode
        return [decode([token for token in draw.tokens if token not in ends]) for draw in draws]
