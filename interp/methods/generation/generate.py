"""What do these sites do to what the model writes?"""

from collections.abc import Sequence
from functools import partial

import pandas as pd

from interp.edits.alignment import Aligned, tokenise
from interp.edits.patching import Target, activations_to_keep, at_each_scale
from interp.engine.cells import Edit
from interp.engine.decoding.draws import Decoding, Draw, sharing_a_prompt
from interp.engine.decoding.generate import continue_draws
from interp.engine.runner import Runner
from interp.errors import InputError
from interp.jobs.job import Stage, Stages, chunked
from interp.methods.generation.options import Generate
from interp.methods.generation.steer import SteeringJob
from interp.methods.generation.steering import Steering
from interp.methods.inputs import as_pairs, pairs_of, text_as_pair, with_columns
from interp.methods.options import PairSource
from interp.model import runner_of
from interp.results.files import ARRAYS, Tables
from interp.seeds import stream
from interp.stimuli.formats import names_a_file
from interp.stimuli.pairs import Pair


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
        super().__init__(runner, sources, items, options, metric=None)
        self.decoding = Decoding(options.max_tokens, options.temperature, options.top_p)
        self.prompts = {item.id: item.texts[self.steering.patching.into].ids for item in items}
        for item in items:
            runner.require_fits(len(self.prompts[item.id]) + options.max_tokens, f"{item.where}, with the new tokens")

    def stages(self) -> Stages:
        repeated = sharing_a_prompt(self.prompts)
        task = partial(_continue, steering=self.prepare_steering(), decoding=self.decoding, repeated=repeated)
        return (yield Stage("table", task, chunked(self.items, (lambda item: 1, 4 if self.sites else 32))))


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
        draws = list(map(new_draw, batch))
        continue_draws(runner, draws, decoding, lambda tokens: tokens[-1] in ends, edits, repeating)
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
