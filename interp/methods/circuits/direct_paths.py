"""The jobs of `path_patch` and `logit_attribution`, which follow a head's or MLP's direct path to what reads it.

With every head and MLP in between frozen, a sender's patch reaches a receiver only as a change of the residual stream.
So no layer in between is run: the receiver's input is computed from the stream plus that change.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from interp.arguments import listed
from interp.backend.network import Network
from interp.backend.sites import Site, as_at
from interp.backend.wiring import Wires, Wiring, at_held_scale
from interp.edits.alignment import Aligned, require_both_sides
from interp.edits.interventions import as_intervention
from interp.edits.patching import Patching, Target
from interp.engine.cells import ADD, Cells, Edit, Pass, Wanted
from interp.engine.runner import Runner
from interp.engine.selection import as_sites, sites_in_layers
from interp.errors import InputError, require_choice
from interp.jobs.job import Job, Stage, Stages
from interp.loading import source_values
from interp.methods.circuits.options import LogitAttribution, PathPatch
from interp.methods.inputs import pairs_of, runner_and_items, with_columns
from interp.methods.marking import mark_item
from interp.methods.patching.grid import Grid
from interp.methods.patching.sweep import GridJob, patching_chunks
from interp.results.files import Tables
from interp.stimuli.items import Ids
from interp.stimuli.pairs import SIDES

PATH_PATCHING, ATTRIBUTION = "Path patching", "Direct logit attribution"


class PathPatchJob(GridJob):
    def __init__(self, options: PathPatch) -> None:
        runner, items = runner_and_items(options.model, options.pairs)
        # This refuses a model whose heads and MLPs do not simply add to the stream.
        runner.routing.wiring(PATH_PATCHING)
        to_logits = listed("receivers", options.receivers) == ["logits"]
        receivers = [] if to_logits else as_sites(runner, options.receivers)
        for receiver in receivers:
            require_choice("kind of receiver", receiver.name, ("q", "k", "v"))
            if receiver.at is not None:
                raise InputError(
                    f"A receiver reads the positions of its sender, so {receiver} can have none of its own."
                )
        earlier = range(max((receiver.layer for receiver in receivers), default=runner.network.n_layers))
        if not earlier:
            raise InputError("No head or MLP comes before a receiver in layer 0.")
        intervention = as_intervention(options.replace_with, source_values(runner, options.source), options.seed)
        patching = Patching(options.direction, intervention, options.metric, options.seed)
        senders = []
        for kind in listed("senders", options.senders):
            # If no earlier layer has this kind of site, asking for them all gets the error that says so.
            layers = [layer for layer in runner.network.layers_with(kind) if layer in earlier] or earlier
            senders += sites_in_layers(runner, kind, layers)
        super().__init__(runner, items, PathGrid(senders, as_at(options.at), patching, receivers=tuple(receivers)))
        self.arguments["receivers"] = [str(receiver) for receiver in receivers] or ["logits"]


@dataclass(frozen=True)
class PathGrid(Grid):
    """A sweep whose sites are the senders. With no `receivers`, the paths go to the logits."""

    receivers: tuple[Site, ...] = ()

    def wanted(self, network: Network) -> Wanted:
        return {*self.kinds, "resid_pre"}

    @torch.no_grad()
    def cells(self, runner: Runner, target: Target) -> list[Cells]:
        layers, cells = runner.routing.wiring(PATH_PATCHING).layers, []
        for sender, width in zip(self.sites, self.widths(runner.network), strict=True):
            patch = self.new_values(target, sender)
            changes = _stream_changes(layers[sender.layer], patch, target.base)
            # The patch, split into cells, has an entry for each row of `changes`. Its nodes are tokens.
            split = patch.split(self.swept_positions(target.item), width)
            rows = np.arange(len(split.nodes))
            edits = []
            if not self.receivers:
                edits = [Edit("resid_post", len(layers) - 1, changes, split.cells, split.nodes, rows, operation=ADD)]
            for receiver in self.receivers:
                if receiver.layer > sender.layer:
                    stream = target.base["resid_pre", receiver.layer][split.nodes.tolist()] + changes
                    values = layers[receiver.layer].project(receiver.name, stream)
                    units = None if receiver.unit is None else np.full_like(rows, receiver.unit)
                    edits.append(Edit(receiver.name, receiver.layer, values, split.cells, split.nodes, rows, units))
            cells.append(target.cells(edits, len(self.positions(target.item)) * width))
        return cells


def _stream_changes(wires: Wires, patch: Edit, base: Pass) -> Float[Tensor, "token*unit d_model"]:
    """Give the change of the stream if each of the site's units, alone, took its new value."""
    old = patch.current(base)
    if patch.site != "head":
        return (patch.values - old).to(old)
    is_patched_head = torch.eye(old.shape[1], dtype=torch.bool, device=old.device)[:, :, None]
    one_head_new = torch.where(is_patched_head, patch.values.to(old)[:, None], old[:, None])
    return (wires.attn_out(one_head_new) - wires.attn_out(old)[:, None]).flatten(0, 1)


class LogitAttributionJob(Job):
    def __init__(self, options: LogitAttribution) -> None:
        runner, self.items = runner_and_items(options.model, options.pairs)
        super().__init__(runner, pairs_of(self.items))
        require_both_sides(pairs_of(self.items), "a direct effect")
        # This refuses a model whose heads and MLPs do not simply add to the stream.
        runner.routing.wiring(ATTRIBUTION)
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
    wiring = runner.routing.wiring(ATTRIBUTION)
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


def _parts_of_final(wiring: Wiring, sites: Sequence[Site], run: Pass, token: int) -> Float[Tensor, "part d_model"]:
    """Give each head's or MLP's part of the final norm's output at one token."""
    parts = []
    for site in sites:
        output = run[site.name, site.layer][token : token + 1]
        if site.name == "head":
            output = wiring.layers[site.layer].by_head(output)[0]
        parts.append(output.float())
    return at_held_scale(wiring.final_norm, run["resid_post", len(wiring.layers) - 1][token], torch.cat(parts))
