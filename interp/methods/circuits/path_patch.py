"""Which senders matter through their direct path to these receivers?

With every head and MLP in between frozen, a sender's patch reaches a receiver only as a change of the residual stream.
So no layer in between is run: the receiver's input is computed from the stream plus that change.
"""

from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from interp.arguments import listed
from interp.backend.network import Network
from interp.backend.sites import Site, as_at
from interp.backend.wiring import Wires
from interp.edits.interventions import as_intervention
from interp.edits.patching import Patching, Target
from interp.engine.cells import ADD, Cells, Edit, Pass, Wanted
from interp.engine.runner import Runner
from interp.engine.selection import as_sites, sites_in_layers
from interp.errors import InputError, require_choice
from interp.methods.circuits.options import PathPatch
from interp.methods.inputs import runner_and_items
from interp.methods.patching.grid import Grid
from interp.methods.patching.sweep import GridJob

PURPOSE = "Path patching"


class PathPatchJob(GridJob):
    def __init__(self, options: PathPatch) -> None:
        runner, items = runner_and_items(options.model, options.pairs)
        # This refuses a model whose heads and MLPs do not simply add to the stream.
        runner.routing.wiring(PURPOSE)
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
        intervention = as_intervention(runner, options.replace_with, options.source, options.seed)
        patching = Patching(options.direction, intervention, options.metric, options.seed)
        senders = []
        for kind in listed("senders", options.senders):
            # If no earlier layer has this kind of site, asking for them all gets the error that says so.
            layers = [layer for layer in runner.network.layers_with(kind) if layer in earlier] or earlier
            senders += sites_in_layers(runner, kind, layers)
        super().__init__(runner, items, PathGrid(senders, as_at(options.at), patching, receivers=tuple(receivers)))
        self.receivers = [str(receiver) for receiver in receivers] or ["logits"]

        self.arguments = self.grid.arguments | {"receivers": self.receivers}


@dataclass(frozen=True)
class PathGrid(Grid):
    """A sweep whose sites are the senders. With no `receivers`, the paths go to the logits."""

    receivers: tuple[Site, ...] = ()

    def wanted(self, network: Network) -> Wanted:
        return {*self.kinds, "resid_pre"}

    @torch.no_grad()
    def cells(self, runner: Runner, target: Target) -> list[Cells]:
        layers, cells = runner.routing.wiring(PURPOSE).layers, []
        for sender, width in zip(self.sites, self.widths(runner.network), strict=True):
            patch = self.new_values(target, sender)
            changes = _stream_changes(layers[sender.layer], patch, target.base)
            # The patch, split into cells, has an entry for each row of `changes`.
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
