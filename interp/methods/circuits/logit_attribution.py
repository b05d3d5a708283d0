"""Which heads and MLPs write the answer?"""

from collections.abc import Sequence
from functools import partial

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from interp.backend.sites import Site
from interp.backend.wiring import Wiring, at_held_scale
from interp.edits.alignment import Aligned, require_both_sides
from interp.edits.patching import Patching
from interp.engine.cells import Pass
from interp.engine.runner import Runner
from interp.engine.selection import sites_in_layers
from interp.errors import InputError
from interp.jobs.job import Job, Stage, Stages
from interp.methods.circuits.options import LogitAttribution
from interp.methods.inputs import pairs_of, runner_and_items, with_columns
from interp.methods.marking import mark_item
from interp.methods.patching.grid import Grid
from interp.methods.patching.sweep import patching_chunks
from interp.results.files import Tables
from interp.stimuli.items import Ids
from interp.stimuli.pairs import SIDES

PURPOSE = "Direct logit attribution"


class LogitAttributionJob(Job):
    def __init__(self, options: LogitAttribution) -> None:
        runner, self.items = runner_and_items(options.model, options.pairs)
        super().__init__(runner, pairs_of(self.items))
        require_both_sides(pairs_of(self.items), "a direct effect")
        # This refuses a model whose heads and MLPs do not simply add to the stream.
        runner.routing.wiring(PURPOSE)
        for item in self.items:
            for side, text in item.texts.items():
                if len(text.answers) != 1 or len(text.foils) > 1 or any(len(ids) > 1 for ids in _predicted(item, side)):
                    raise InputError(
                        f"{item.where}: direct attribution needs one answer of one token, and at most one such foil."
                    )
        with_heads = runner.network.layers_with("head")
        sites = sites_in_layers(runner, "head", None) if with_heads else []
        # A layer without heads, such as a recurrent mixer, counts as a whole.
        if headless := [layer for layer in range(runner.network.n_layers) if layer not in with_heads]:
            sites += sites_in_layers(runner, "attn_out", headless)
        # Nothing is patched. The grid only labels the rows, as it does those of a sweep.
        self.grid = Grid(sites + sites_in_layers(runner, "mlp_out", None), "last", Patching("sufficiency"))

        self.cells = sum(self.grid.size(runner.network, item) for item in self.items)
        item = self.items[0]
        self.marked_item = mark_item(runner, item, {side: {"read": [item.last(side)]} for side in SIDES})

    def stages(self) -> Stages:
        return (yield Stage("table", partial(_attribute, grid=self.grid), patching_chunks(self.items, lambda item: 1)))


def _predicted(item: Aligned, side: str) -> list[Ids]:
    """Give the tokens of the answer, and of any foil, that follow "last". A lone space that starts both is left out."""
    text = item.texts[side]
    start = 1 if side in item.lone_spaces else 0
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
            answer, *foil = wiring.unembedding[tokens].float().to(run.final.device)
            direction = answer - foil[0] if foil else answer
            frame[f"metric_{side}"] = (run.final[last].float() @ direction).item()
            frame[f"logit_{side}"] = (_parts_of_final(wiring, grid.sites, run, last) @ direction).tolist()
        frames.append(pd.DataFrame(frame))
    table = pd.concat([grid.labels(runner, items), pd.concat(frames, ignore_index=True)], axis=1)
    table["effect"] = table["logit_clean"] - table["logit_corrupt"]
    return {"table": with_columns(table, pairs_of(items))}


def _parts_of_final(wiring: Wiring, sites: Sequence[Site], run: Pass, node: int) -> Float[Tensor, "part d_model"]:
    """Give each head's or MLP's part of the final norm's output at one token."""
    parts = []
    for site in sites:
        output = run[site.name, site.layer][node : node + 1]
        if site.name == "head":
            output = wiring.layers[site.layer].by_head(output)[0]
        parts.append(output.float())
    return at_held_scale(wiring.final_norm, run["resid_post", len(wiring.layers) - 1][node], torch.cat(parts))
