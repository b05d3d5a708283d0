"""Which senders matter through their direct path to these receivers?"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Unpack

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from interp.arguments import checked, listed
from interp.backend.network import Network
from interp.backend.sites import Site, as_at
from interp.backend.wiring import Wires
from interp.edits.interventions import as_intervention
from interp.edits.options import At, MetricChoice, Replacing
from interp.edits.patching import Patching, Target
from interp.edits.source import Source
from interp.engine.cells import ADD, Cells, Edit, Pass, Wanted
from interp.engine.runner import Runner
from interp.engine.selection import as_sites, sites_in_layers
from interp.errors import InputError, require_choice
from interp.jobs.old import JobOptions, run_job
from interp.methods.circuits.path_patch_result import PathResult
from interp.methods.inputs import PATCHING_IDLE, PairSource, pairs_of, prepare
from interp.methods.marking import mark_edit
from interp.methods.patching.grid import Grid
from interp.methods.patching.grid_stage import run_grid
from interp.model import Model

PURPOSE = "Path patching"


@checked(**PATCHING_IDLE)
def path_patch(
    model: Model,
    pairs: PairSource,
    receivers: Site | str | Iterable[Site | str] = "logits",
    *,
    senders: str | Iterable[str] = "head",
    at: At = "all",
    direction: str = "sufficiency",
    replace_with: Replacing = "pair",
    metric: MetricChoice = None,
    seed: int = 0,
    source: Source | None = None,
    **job: Unpack[JobOptions],
) -> PathResult:
    """Patch one sender at a time, in what the receivers read and nowhere else.

    Every head and MLP between them is frozen; what comes after the receivers is computed anew.

    Args:
        receivers: "logits", or sites of the kinds "q", "k" and "v", such as "q.9.9".
        senders: the kinds to sweep, in every earlier layer: "head", "attn_out" or "mlp_out".
    """
    runner, items = prepare(model, pairs)
    network = runner.network
    runner.routing.wiring(PURPOSE)
    heads = [] if listed("receivers", receivers) == ["logits"] else as_sites(runner, receivers)
    for head in heads:
        require_choice("kind of receiver", head.name, ("q", "k", "v"))
        if head.at is not None:
            raise InputError(f"A receiver reads the positions of its sender, so {head} can have none of its own.")
    for kind in listed("senders", senders):
        require_choice("kind of sender", kind, ("head", "attn_out", "mlp_out"))
    below = max((head.layer for head in heads), default=network.n_layers)
    if below == 0:
        raise InputError("No head or MLP comes before a receiver in layer 0.")
    patching = Patching(direction, as_intervention(runner, replace_with, source, seed), metric, seed)
    earlier = {
        kind: [layer for layer in network.layers_with(kind) if layer < below] for kind in listed("senders", senders)
    }
    chosen = [
        site for kind, layers in earlier.items() for site in sites_in_layers(runner, kind, layers or range(below))
    ]
    grid = Paths(chosen, as_at(at), patching, receivers=tuple(heads))
    grid.check(runner, items)
    arguments = grid.arguments | {"receivers": list(map(str, heads)) or ["logits"]}
    cells = sum(grid.size(network, item) for item in items) * (len(patching.by_scale) or 1)
    shown = mark_edit(runner, items[0], patching, grid.sites, grid.at)
    return run_job(
        PathResult,
        "path_patch",
        runner,
        pairs_of(items),
        arguments,
        cells,
        lambda job: run_grid(job, grid.prepared(runner, items), items),
        job,
        shown=shown,
    )


@dataclass(frozen=True)
class Paths(Grid):
    """No `receivers` stands for the logits."""

    receivers: tuple[Site, ...] = ()

    def wanted(self, network: Network) -> Wanted:
        return {*self.kinds, "resid_pre"}

    @torch.no_grad()
    def cells(self, runner: Runner, target: Target) -> list[Cells]:
        layers, positions, found = runner.routing.wiring(PURPOSE).layers, self.positions(target.item), []
        for place, width in zip(self.sites, self.widths(runner.network), strict=True):
            swap = self.new_values(target, place)
            entries = swap.split(self.swept_positions(target.item), width)
            cells, nodes = entries.cells, entries.nodes
            rows, changes = np.arange(len(nodes)), _stream_changes(layers[place.layer], swap, target.base)
            edits = (
                []
                if self.receivers
                else [Edit("resid_post", len(layers) - 1, changes, cells, nodes, rows, operation=ADD)]
            )
            for site in (site for site in self.receivers if site.layer > place.layer):
                read = layers[site.layer].project(
                    site.name, target.base["resid_pre", site.layer][nodes.tolist()] + changes
                )
                units = None if site.unit is None else np.full_like(rows, site.unit)
                edits.append(Edit(site.name, site.layer, read, cells, nodes, rows, units))
            found.append(target.cells(edits, len(positions) * width))
        return found


def _stream_changes(wires: Wires, swap: Edit, base: Pass) -> Float[Tensor, "node*sender d_model"]:
    """How the stream would change if each of the site's units, alone, took its new value."""
    own = swap.current(base)
    if swap.site != "head":
        return (swap.values - own).to(own)
    alone = torch.eye(own.shape[1], dtype=torch.bool, device=own.device)[:, :, None]
    return (
        wires.attn_out(torch.where(alone, swap.values.to(own)[:, None], own[:, None])) - wires.attn_out(own)[:, None]
    ).flatten(0, 1)
