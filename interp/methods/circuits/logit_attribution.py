"""The job of `logit_attribution`, which splits the answer's logit into a part from each head and MLP."""

import os
import re
from collections.abc import Sequence
from functools import partial

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from interp.backend.sites import Site
from interp.backend.wiring import Wiring, at_held_scale
from interp.edits.alignment import Aligned
from interp.edits.patching import Patching
from interp.edits.tokenising import tokenise
from interp.engine.cells import Pass
from interp.engine.runner import Runner
from interp.engine.selection import sites_in_layers
from interp.errors import InputError
from interp.jobs.job import Job, Stage, Stages
from interp.methods.circuits.options import LogitAttribution
from interp.methods.inputs import as_items, pairs_of, with_columns
from interp.methods.marking import mark_item
from interp.methods.options import PairSource
from interp.methods.patching.grid import Grid
from interp.methods.patching.grid_job import patching_chunks
from interp.model import runner_of
from interp.results.files import Tables
from interp.stimuli.items import Ids
from interp.stimuli.pairs import SIDES, Pairs

ATTRIBUTION = "Direct logit attribution"
# A file's ending, or the command line's name for a data set.
NO_TEXT = re.compile(r"\.[A-Za-z]+\Z|\Adataset:")


class LogitAttributionJob(Job):
    def __init__(self, options: LogitAttribution) -> None:
        runner = runner_of(options.model)
        self.items = tokenise(runner, _read(options.pairs), scored=False)
        super().__init__(runner, pairs_of(self.items))
        # This refuses a model whose heads and MLPs do not simply add to the stream.
        wiring = runner.routing.wiring(ATTRIBUTION)
        # And this refuses one whose logits are no linear function of the stream.
        wiring.unembedding  # noqa: B018
        first = self.items[0]
        for item in self.items:
            if _kind_of(item) != _kind_of(first):
                raise InputError(
                    f"{item.where}: this is {_kind_of(item)}, but the first item is {_kind_of(first)}, so their "
                    "effects would mean different things. Make a call for each kind."
                )
            if not _takes_top_token(item) and not all(_predicts_single_tokens(item, side) for side in SIDES):
                raise InputError(
                    f"{item.where}: direct attribution needs one answer of one token, and at most one such foil."
                )
        with_heads = runner.network.layers_with("head")
        sites = sites_in_layers(runner, "head", None) if with_heads else []
        # A layer without heads, such as a recurrent mixer, counts as a whole.
        if headless := [layer for layer in range(len(wiring.layers)) if layer not in with_heads]:
            sites += sites_in_layers(runner, "attn_out", headless)
        if runner.network.layers_with("cross_head"):
            sites += sites_in_layers(runner, "cross_head", None)
        # Nothing is patched. The grid only labels the rows, as it does those of a sweep.
        self.grid = Grid(sites + sites_in_layers(runner, "mlp_out", None), "last", Patching("sufficiency"))

        self.cells = sum(self.grid.size(runner.network, item) for item in self.items)
        self.marked_item = mark_item(runner, first, {side: {"read": [first.last(side)]} for side in _sides_of(first)})

    def stages(self) -> Stages:
        return (yield Stage("table", partial(_attribute, grid=self.grid), patching_chunks(self.items, lambda item: 1)))


def _read(source: PairSource) -> Pairs:
    """Read the items. A string is one text, unless it names a file or looks like the name of one."""
    # Unlike `Path.is_file`, this does not fail on a text that is too long for a name.
    if not isinstance(source, str) or NO_TEXT.search(source) or os.path.isfile(source):  # noqa: PTH113
        return as_items(source)
    return as_items([source])


def _sides_of(item: Aligned) -> Sequence[str]:
    return ["clean"] if item.pair.single else SIDES


def _takes_top_token(item: Aligned) -> bool:
    """Whether it is one text with nothing to predict, so that the model's top token is taken as its answer."""
    return item.pair.single and not item.texts["clean"].answers and not item.pair.followup


def _kind_of(item: Aligned) -> str:
    if not item.pair.single:
        return "a pair"
    if _takes_top_token(item):
        return "a single text without an answer"
    return f"a single prompt {'with' if item.texts['clean'].foils else 'without'} a foil"


def _predicts_single_tokens(item: Aligned, side: str) -> bool:
    text = item.texts[side]
    return len(text.answers) == 1 and len(text.foils) <= 1 and all(len(ids) == 1 for ids in _predicted(item, side))


def _predicted(item: Aligned, side: str) -> list[Ids]:
    """Give the tokens of the answer, and of any foil, that follow "last". A lone space that starts both is left out."""
    text = item.texts[side]
    start = 1 if side in item.lone_spaces else 0
    return [tokens[start:] for tokens in text.answers + text.foils]


@torch.no_grad()
def _attribute(runner: Runner, items: Sequence[Aligned], grid: Grid) -> Tables:
    wiring = runner.routing.wiring(ATTRIBUTION)
    mean_token = wiring.unembedding.mean(0)
    texts = [(item, side) for item in items for side in _sides_of(item)]
    passes = runner.passes([item.tree(side) for item, side in texts], {*grid.kinds, "resid_post"})
    columns_by_item: dict[Aligned, dict[str, object]] = {item: {"index": index} for index, item in enumerate(items)}
    for (item, side), run in zip(texts, passes, strict=True):
        columns, last = columns_by_item[item], item.last(side)
        tokens = [ids[0] for ids in _predicted(item, side)]
        if _takes_top_token(item):
            tokens = [int(runner.logits(run, [last]).argmax())]
            columns["answer"] = runner.tokenizer.label(tokens[0])
        answer, *foil = wiring.unembedding[tokens].float().to(run.final.device)
        direction = answer - foil[0] if foil else answer
        columns[f"metric_{side}"] = (run.final[last].float() @ direction).item()
        parts = _parts_of_final(wiring, grid.sites, run, last)
        columns[f"logit_{side}"] = (parts @ direction).tolist()
        if item.pair.single:
            # Much of a part can move all logits alike, which changes no prediction. A foil cancels that, or their mean.
            rival = foil[0] if foil else mean_token.to(answer)
            columns["effect"] = (parts @ (answer - rival)).tolist()
    values = pd.concat(map(pd.DataFrame, columns_by_item.values()), ignore_index=True)
    table = pd.concat([grid.labels(runner, items), values], axis=1)
    if "logit_corrupt" in table:
        table["effect"] = table["logit_clean"] - table["logit_corrupt"]
    return {"table": with_columns(table, pairs_of(items))}


def _parts_of_final(wiring: Wiring, sites: Sequence[Site], run: Pass, token: int) -> Float[Tensor, "part d_model"]:
    """Give each head's or MLP's part of the final norm's output at one token."""
    parts = []
    for site in sites:
        output = run[site.name, site.layer][token : token + 1]
        if site.name.endswith("head"):
            output = wiring.heads_of(site.name, site.layer).by_head(output)[0]
        parts.append(output.float())
    return at_held_scale(wiring.final_norm, run["resid_post", len(wiring.layers) - 1][token], torch.cat(parts))
