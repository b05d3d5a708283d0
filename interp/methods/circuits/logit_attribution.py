"""Which heads and MLPs write the answer?"""

from collections.abc import Sequence
from functools import partial
from typing import Unpack

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from interp.arguments import checked
from interp.backend.sites import Site
from interp.backend.wiring import Wiring, at_held_scale
from interp.edits.alignment import Aligned, require_both_sides
from interp.edits.patching import Patching
from interp.engine.cells import Pass
from interp.engine.runner import Runner
from interp.engine.selection import sites_in_layers
from interp.errors import InputError
from interp.jobs.old import JobOptions, run_job
from interp.methods.circuits.logit_attribution_result import AttributionResult
from interp.methods.inputs import PairSource, pairs_of, prepare, with_columns
from interp.methods.marking import mark_item
from interp.methods.patching.grid import Grid
from interp.methods.patching.grid_stage import patching_chunks
from interp.model import Model
from interp.results.files import Tables
from interp.stimuli.items import Ids
from interp.stimuli.pairs import SIDES

PURPOSE = "Direct logit attribution"


@checked()
def logit_attribution(model: Model, pairs: PairSource, **job: Unpack[JobOptions]) -> AttributionResult:
    """What each head and MLP adds directly to the answer's logit, less the foil's, at the last token.

    Norms are held at their scale in each run. `effect` is the clean run's part minus the corrupt run's.
    """
    runner, items = prepare(model, pairs)
    require_both_sides(pairs_of(items), "a direct effect")
    runner.routing.wiring(PURPOSE)
    for item in items:
        for side, text in item.texts.items():
            if len(text.answers) != 1 or len(text.foils) > 1 or any(len(ids) > 1 for ids in _predicted(item, side)):
                raise InputError(
                    f"{item.pair.where}: direct attribution needs one answer of one token, and at most one such foil."
                )
    network = runner.network
    # A layer without heads, such as a recurrent mixer, counts as a whole.
    headless = sorted(set(range(network.n_layers)) - set(network.layers_with("head")))
    parts = [
        *(sites_in_layers(runner, "head", None) if len(headless) < network.n_layers else []),
        *(sites_in_layers(runner, "attn_out", headless) if headless else []),
    ]
    grid = Grid([*parts, *sites_in_layers(runner, "mlp_out", None)], "last", Patching("sufficiency"))
    task, chunks = partial(_attribute, grid=grid), patching_chunks(items, lambda item: 1)
    cells = sum(grid.size(runner.network, item) for item in items)
    shown = mark_item(runner, items[0], {side: {"read": [items[0].last(side)]} for side in SIDES})
    return run_job(
        AttributionResult,
        "logit_attribution",
        runner,
        pairs_of(items),
        {},
        cells,
        lambda job: job.map("table", task, chunks),
        job,
        shown=shown,
    )


def _predicted(item: Aligned, side: str) -> list[Ids]:
    """Give the tokens of the answer, and of any foil, that follow "last". A lone space that starts both is left out."""
    text, start = item.texts[side], 1 if side in item.lone_spaces else 0
    return [tokens[start:] for tokens in text.answers + text.foils]


@torch.no_grad()
def _attribute(runner: Runner, items: Sequence[Aligned], grid: Grid) -> Tables:
    wiring = runner.routing.wiring(PURPOSE)
    frames = []
    for index, target in enumerate(grid.patching.targets(runner, items, {*grid.kinds, "resid_post"})):
        frame: dict[str, object] = {"index": index}
        for side in SIDES:
            run, last = target.passes[side], target.item.last(side)
            tokens = [ids[0] for ids in _predicted(target.item, side)]
            rows = wiring.unembedding[tokens].float().to(run.final.device)
            direction = rows[0] - rows[1:].sum(0)
            frame[f"metric_{side}"] = (run.final[last].float() @ direction).item()
            frame[f"logit_{side}"] = (_parts_of_final(wiring, grid.sites, run, last) @ direction).tolist()
        frames.append(pd.DataFrame(frame))
    table = pd.concat([grid.labels(runner, items), pd.concat(frames, ignore_index=True)], axis=1)
    table["effect"] = table["logit_clean"] - table["logit_corrupt"]
    return {"table": with_columns(table, [item.pair for item in items])}


def _parts_of_final(wiring: Wiring, sites: Sequence[Site], run: Pass, node: int) -> Float[Tensor, "part d_model"]:
    """Each head's or other site's part of the final norm's output."""
    parts = []
    for site in sites:
        output = run[site.name, site.layer][node : node + 1]
        parts.append((wiring.layers[site.layer].by_head(output)[0] if site.name == "head" else output).float())
    return at_held_scale(wiring.final_norm, run["resid_post", len(wiring.layers) - 1][node], torch.cat(parts))
