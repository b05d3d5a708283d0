"""Which senders matter through their direct path to these receivers?"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Unpack

import torch
from jaxtyping import Float
from torch import Tensor

from interp.arguments import checked
from interp.backend.blocks import Block
from interp.backend.sites import Site, as_at
from interp.engine.cells import Cell, Edit, Pass
from interp.engine.model import Model
from interp.engine.runner import Runner
from interp.errors import InputError, require_choice
from interp.interventions.alignment import At
from interp.interventions.grid import Grid
from interp.interventions.inputs import PATCHING_IDLE, PairSource, as_sites, listed, pairs_of, places, prepare
from interp.interventions.metrics import MetricChoice
from interp.interventions.patching import Patching, Swap, Target
from interp.jobs.job import JobOptions, run_job
from interp.jobs.sweeping import run_grid
from interp.results.sweep import SweepResult


@checked(**PATCHING_IDLE)
def path_patch(
    model: Model,
    pairs: PairSource,
    receivers: Site | str | Iterable[Site | str] = "logits",
    *,
    senders: str | Iterable[str] = "head",
    at: At = "all",
    direction: str = "sufficiency",
    replace_with: str = "pair",
    metric: MetricChoice = None,
    seed: int = 0,
    **job: Unpack[JobOptions],
) -> SweepResult:
    """Patch one sender at a time, in what the receivers read and nowhere else.

    Every head and MLP between them is frozen; what comes after the receivers is computed anew.

    Args:
        receivers: "logits", or sites of the kinds "q", "k" and "v", such as "q.9.9".
        senders: the kinds to sweep, in every earlier layer: "head", "attn_out" or "mlp_out".
    """
    runner, items = prepare(model, pairs)
    network = runner.network
    runner.stack("Path patching")
    heads = [] if listed("receivers", receivers) == ["logits"] else as_sites(network, receivers)
    for head in heads:
        require_choice("kind of receiver", head.name, ("q", "k", "v"))
        if head.at is not None:
            raise InputError(f"A receiver reads the positions of its sender, so {head} can have none of its own.")
    for kind in listed("senders", senders):
        require_choice("kind of sender", kind, ("head", "attn_out", "mlp_out"))
    below = max((head.layer for head in heads), default=network.n_layers)
    if below == 0:
        raise InputError("No head or MLP comes before a receiver in layer 0.")
    patching = Patching(direction, replace_with, metric, seed)
    grid = Paths(places(network, senders, range(below)), as_at(at), patching, receivers=tuple(heads))
    patching.check(items, grid.kinds, [grid.at])
    arguments = grid.arguments | {"receivers": list(map(str, heads)) or ["logits"]}
    cells = sum(grid.size(network, item) for item in items)
    return run_job(
        SweepResult,
        "path_patch",
        runner,
        pairs_of(items),
        arguments,
        cells,
        lambda job: run_grid(job, grid.prepared(runner, items), items),
        job,
    )


@dataclass(frozen=True)
class Paths(Grid):
    """No `receivers` stands for the logits."""

    receivers: tuple[Site, ...] = ()

    @torch.no_grad()
    def cells(self, runner: Runner, target: Target) -> list[Cell]:
        blocks = runner.stack("Path patching").blocks
        cells = []
        for place in self.places:
            whole = target.swap(place.name, place.layer, self.at)
            for position in self.positions(target.item):
                swap = whole if position is None else whole.at(position)
                changes = _stream_changes(blocks[place.layer], swap, target.base)
                edits = [
                    self._received(blocks, target.base, swap, changes, site)
                    for site in self.receivers
                    if site.layer > place.layer
                ]
                if not self.receivers:
                    edits = [
                        [Edit("resid_post", len(blocks) - 1, None, swap.nodes, change, add=True) for change in changes]
                    ]
                cells += [target.cell(own) for own in zip(*edits, strict=True)]
        return cells

    @staticmethod
    def _received(blocks: list[Block], base: Pass, swap: Swap, changes: Tensor, receiver: Site) -> list[Edit]:
        block = blocks[receiver.layer]
        read = block.project(receiver.name, block.ln1(base["resid_pre", receiver.layer][swap.nodes] + changes))
        return [Swap(receiver.name, receiver.layer, swap.nodes, values).edits(receiver.unit)[0] for values in read]


def _stream_changes(block: Block, swap: Swap, base: Pass) -> Float[Tensor, "sender node d_model"]:
    """How the stream would change if each of the site's units, alone, took its new value."""
    own = swap.current(base)
    if swap.site != "head":
        return (swap.values - own).to(own)[None]
    alone = torch.eye(own.shape[1], dtype=torch.bool, device=own.device)[:, None, :, None]
    return block.attn_out(torch.where(alone, swap.values.to(own), own)) - block.attn_out(own)
