"""Reading a run: what each layer would predict, where heads look, and who writes the answer."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Unpack

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from interp.backend.blocks import through_frozen_norm
from interp.backend.sites import Site
from interp.backend.stack import Stack
from interp.engine.alignment import SIDES, Aligned, tokenise
from interp.engine.cells import Pass
from interp.engine.metrics import tree_and_chains
from interp.engine.model import Model, runner_of
from interp.engine.patching import Patching
from interp.engine.runner import Runner
from interp.errors import InputError, require_choice
from interp.jobs.job import JobOptions, run_job
from interp.probes.effects import patching_chunks
from interp.probes.grid import Grid
from interp.probes.inputs import PairSource, as_sites, listed, places, prepare, records, with_columns
from interp.results.files import Tables
from interp.results.reading import AttentionResult, LensResult
from interp.results.sweep import SweepResult
from interp.stimuli.pairs import Pair


def _one_text(runner: Runner, text: str | Pair, side: str, answer: str | None = None) -> Aligned:
    require_choice("side", side, SIDES)
    if isinstance(text, str) and text.strip():
        text = Pair("1", text, text, "1", "sentence", where="The text")
    if not isinstance(text, Pair):
        raise InputError("Give a text that is not empty, or one pair, such as pairs[0].")
    if answer is not None:
        if text.kind == "dialogue":
            raise InputError("A dialogue has a follow-up, and takes no answer.")
        text = replace(text, kind="prompt", answers=(answer.strip() if text.join == " " else answer,))
    return tokenise(runner, [text])[0]


def logit_lens(
    model: Model,
    text: str | Pair,
    *,
    answer: str | None = None,
    side: str = "clean",
    **job: Unpack[JobOptions],
) -> LensResult:
    """What each layer's output predicts at each token, when it is read through the final norm.

    With an `answer`, or a pair that has one, also the probability and the rank of its first token.
    """
    runner = runner_of(model)
    item = _one_text(runner, text, side, answer)
    cells = runner.network.n_layers * len(item.texts[side].ids)
    task = partial(_lens, side=side)
    return run_job(
        LensResult,
        "logit_lens",
        runner,
        records([item]),
        {"side": side},
        cells,
        lambda job: job.map("table", task, [[item]]),
        job,
    )


def _lens(runner: Runner, items: Sequence[Aligned], side: str) -> Tables:
    text = items[0].texts[side]
    run = runner.passes([tree_and_chains(items[0], side)[0]], ["resid_post"])[0]
    residuals = torch.stack([run["resid_post", layer][: len(text.ids)] for layer in range(runner.network.n_layers)])
    top, *values = (
        part.flatten().tolist() for part in runner.network.lens(residuals, text.answers[0][0] if text.answers else None)
    )
    layer, position = np.indices(residuals.shape[:2]).reshape(2, -1)
    table = pd.DataFrame(
        {
            "index": 0,
            "layer": layer,
            "position": position,
            "token": runner.tokenizer.labels(text.encoded) * len(residuals),
        }
    )
    table["prediction"] = list(map(runner.tokenizer.label, top))
    table = table.assign(**dict(zip(("probability", "answer_probability", "answer_rank"), values, strict=False)))
    return {"table": with_columns(table, [items[0].pair])}


def attention(
    model: Model,
    text: str | Pair,
    layer: int,
    heads: int | Iterable[int] | None = None,
    *,
    side: str = "clean",
    **job: Unpack[JobOptions],
) -> AttentionResult:
    """The attention patterns of a layer's heads: by default, of all."""
    runner = runner_of(model)
    item = _one_text(runner, text, side)
    units: list[int] = listed("heads", range(runner.network.n_heads) if heads is None else heads)
    as_sites(runner.network, [Site("pattern", layer, unit) for unit in units])
    cells = len(units) * len(item.texts[side].ids) ** 2 // 2
    task = partial(_patterns, layer=layer, heads=units, side=side)
    arguments = {"layer": layer, "heads": units, "side": side}
    return run_job(
        AttentionResult,
        "attention",
        runner,
        records([item]),
        arguments,
        cells,
        lambda job: job.map("table", task, [[item]]),
        job,
    )


def _patterns(runner: Runner, items: Sequence[Aligned], layer: int, heads: list[int], side: str) -> Tables:
    labels = np.array(runner.tokenizer.labels(items[0].texts[side].encoded), dtype=object)
    pattern = (
        runner.passes([tree_and_chains(items[0], side)[0]], ["pattern"])[0]["pattern", layer].float().cpu().numpy()
    )
    query, key = np.tile(np.tril_indices(len(labels)), len(heads))
    unit = np.repeat(heads, len(query) // len(heads))
    columns = {
        "layer": layer,
        "unit": unit,
        "query": query,
        "key": key,
        "query_token": labels[query],
        "key_token": labels[key],
    }
    table = pd.DataFrame({"index": 0, **columns, "weight": pattern[query, unit, key].astype(float)})
    return {"table": with_columns(table, [items[0].pair])}


def logit_attribution(model: Model, pairs: PairSource, **job: Unpack[JobOptions]) -> SweepResult:
    """What each head and MLP adds directly to the answer's logit, less the foil's, at the last token.

    Norms are held at their scale in each run. `effect` is the clean run's part minus the corrupt run's.
    """
    runner, items = prepare(model, pairs)
    runner.stack("Direct logit attribution")
    for item in items:
        if any(
            len(t.answers) != 1 or len(t.foils) > 1 or len(sum(t.answers + t.foils, ())) > 1 + len(t.foils)
            for t in item.texts.values()
        ):
            raise InputError(
                f"{item.pair.where}: direct attribution needs one answer of one token, and at most one such foil."
            )
    grid = Grid(places(runner.network, ["head", "mlp_out"], None), "last", Patching("sufficiency"))
    task, chunks = partial(_attribute, grid=grid), patching_chunks(items, lambda item: 1)
    cells = sum(grid.size(runner.network, item) for item in items)
    return run_job(
        SweepResult,
        "logit_attribution",
        runner,
        records(items),
        {},
        cells,
        lambda job: job.map("table", task, chunks),
        job,
    )


@torch.no_grad()
def _attribute(runner: Runner, items: Sequence[Aligned], grid: Grid) -> Tables:
    stack = runner.stack("Direct logit attribution")
    frames = []
    for index, target in enumerate(grid.patching.targets(runner, items, {"head", "mlp_out", "resid_post"})):
        frame: dict[str, object] = {"index": index}
        for side in SIDES:
            text, run, last = target.item.texts[side], target.passes[side], target.item.last(side)
            rows = stack.unembed.linear.weight[[tokens[0] for tokens in text.answers + text.foils]].float()
            direction = rows[0] - rows[1:].sum(0)
            frame[f"metric_{side}"] = (run.final[last].float() @ direction).item()
            frame[f"logit_{side}"] = (_parts_of_final(stack, run, last) @ direction).tolist()
        frames.append(pd.DataFrame(frame))
    table = pd.concat([grid.labels(runner, items), pd.concat(frames, ignore_index=True)], axis=1)
    table["effect"] = table["logit_clean"] - table["logit_corrupt"]
    return {"table": with_columns(table, [item.pair for item in items])}


def _parts_of_final(stack: Stack, run: Pass, node: int) -> Float[Tensor, "part d_model"]:
    """Every head's and then every MLP's part of the final norm's output."""
    parts = []
    for block in stack.blocks:
        z = run["head", block.layer][node : node + 1]
        parts.append(through_frozen_norm(block.ln1_post, block.o(z.flatten(1))[0], block.by_head(z)[0]))
    parts += [run["mlp_out", block.layer][node : node + 1].float() for block in stack.blocks]
    return through_frozen_norm(stack.final_norm, run["resid_post", len(stack.blocks) - 1][node], torch.cat(parts))
