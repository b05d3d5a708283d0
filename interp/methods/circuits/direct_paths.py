"""The job of `path_patch`, which follows the direct path from a sender, such as a head or a neuron, to what reads it.

With every head and MLP in between frozen, a sender's patch reaches a receiver only as a change of the residual stream.
So no layer in between is run: the receiver's input is computed from the stream plus that change.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from interp.arguments import listed
from interp.backend.network import Network
from interp.backend.sites import ENCODER, Site, as_at, in_encoder, kind_of
from interp.backend.wiring import Wiring
from interp.edits.interventions import as_intervention
from interp.edits.patching import Patching, Target
from interp.engine.cells import ADD, Cells, Edit, Pass, Wanted
from interp.engine.runner import Runner
from interp.engine.selection import as_sites, sites_in_layers
from interp.engine.trees import Tree
from interp.errors import InputError, warn
from interp.loading import source_values
from interp.methods.circuits.options import PathPatch
from interp.methods.inputs import runner_and_items
from interp.methods.patching.grid import Grid
from interp.methods.patching.grid_job import GridJob
from interp.results.text import and_list

PATH_PATCHING = "Path patching"
# An MLP is called "mlp.3", as in a circuit, or by its input or its output.
MLP = re.compile(r"\bmlp(_in)?\.")
# The ends of a stream. An encoder-decoder's encoder ends in what the decoder's cross-attention reads.
LOGITS, DECODER = "logits", "decoder"


class Receiver(NamedTuple):
    """A head's "q", "k" or "v", those of all a layer's heads if there is no `unit`, or an "mlp".

    In an encoder-decoder's encoder, the `kind` starts with "encoder.".
    """

    kind: str
    layer: int
    unit: int | None

    def __str__(self) -> str:
        return ".".join(str(part) for part in self if part is not None)

    def reads(self, wiring: Wiring, sender: Site) -> bool:
        """Whether the sender comes before it."""
        if kind_of(sender.name) == "embed":
            return True
        if sender.layer != self.layer:
            return sender.layer < self.layer
        is_attention = kind_of(sender.name) in ("head", "attn_out", "cross_head", "cross_out")
        return kind_of(self.kind) == "mlp" and is_attention and wiring.layers[self.layer].mlp_reads_attention

    def edit(self, wiring: Wiring, base: Pass, patch: Edit, changes: Float[Tensor, "entry d_model"]) -> Edit:
        """Make the edit in which it reads the stream plus the `changes`, one for each entry of the sender's `patch`."""
        wires, tokens, rows = wiring.layers[self.layer], patch.nodes.tolist(), np.arange(len(changes))
        stream = base[f"{wiring.prefix}resid_pre", self.layer][tokens] + changes
        if kind_of(self.kind) != "mlp":
            units = None if self.unit is None else np.full_like(rows, self.unit)
            values = wires.project(kind_of(self.kind), stream)
            return Edit(self.kind, self.layer, values, patch.cells, patch.nodes, rows, units)
        for site in wiring.added_before_mlp(self.layer):
            stream = stream + base[site, self.layer][tokens]
        assert wires.before_mlp, "the layer has an MLP"
        return Edit(f"{wiring.prefix}mlp_in", self.layer, wires.before_mlp(stream), patch.cells, patch.nodes, rows)


class PathPatchJob(GridJob):
    def __init__(self, options: PathPatch) -> None:
        runner, items = runner_and_items(options.model, options.pairs)
        kinds, names = listed("senders", options.senders), listed("receivers", options.receivers)
        # This refuses a model whose heads and MLPs do not simply add to the stream.
        wiring = runner.routing.wiring(PATH_PATCHING, kinds[0])
        receivers = _as_receivers(runner, names)
        senders = _senders_before(runner, wiring, kinds, options.layers, receivers)
        _require_one_stream(runner, kinds, [receiver.kind for receiver in receivers] or names)
        if f"{wiring.prefix}embed" in kinds:
            _require_embedding_in_stream(runner, wiring.prefix, items[0].tree("clean"))
        intervention = as_intervention(options.replace_with, source_values(runner, options.source), options.seed)
        patching = Patching(options.direction, intervention, options.metric, options.seed)
        super().__init__(runner, items, PathGrid(senders, as_at(options.at), patching, receivers=tuple(receivers)))
        self.arguments["receivers"] = [str(receiver) for receiver in receivers] or names


def _require_one_stream(runner: Runner, senders: Iterable[str], receivers: Sequence[str]) -> None:
    if DECODER in receivers and not runner.network.text_prefix:
        raise InputError(f'Only an encoder-decoder has the receiver "{DECODER}". Use "{LOGITS}".')
    if len({in_encoder(name) or name == DECODER for name in (*senders, *receivers)}) > 1:
        raise InputError(
            "A direct path stays in one stream, and the encoder and the decoder have one each. Follow senders such as "
            f'"encoder.head" to receivers such as "encoder.q.3.1", or to "{DECODER}", the encoder\'s output. '
            f'Follow senders such as "cross_head" to receivers such as "q.3.1" or "{LOGITS}".'
        )


def _as_receivers(runner: Runner, names: Sequence[Site | str]) -> list[Receiver]:
    """Read and check the receivers. For the end of a stream there are none."""
    if end := next((name for name in (LOGITS, DECODER) if name in names), None):
        if len(names) > 1:
            raise InputError(f'"{end}" cannot be one of several receivers. Make a call for it, and one for the others.')
        return []
    receivers = []
    for name in names:
        kind, *numbers = kind_of(str(name)).split(".")
        if kind not in ("q", "k", "v", "mlp", "mlp_in", "mlp_out") or (kind.startswith("mlp") and len(numbers) != 1):
            raise InputError(
                f'"{name}" is no receiver. Give "logits", a query, key or value such as "q.9.9", or a whole MLP such '
                'as "mlp.9".'
            )
        (site,) = as_sites(runner, MLP.sub("mlp_out.", name) if isinstance(name, str) else name)
        if site.at is not None:
            raise InputError(f"A receiver reads the positions of its sender, so {name} can have none of its own.")
        if site.basis is not None:
            raise InputError(f"A receiver reads the whole stream, so {name} can have no basis.")
        receivers.append(Receiver(site.name.removesuffix("_out"), site.layer, site.unit))
    return list(dict.fromkeys(receivers))


def _senders_before(
    runner: Runner,
    wiring: Wiring,
    kinds: Iterable[str],
    layers: int | Iterable[int] | None,
    receivers: Sequence[Receiver],
) -> list[Site]:
    """List the sites of these kinds and layers that some receiver reads."""
    senders, too_late = [], []
    for kind in kinds:
        sites = sites_in_layers(runner, kind, layers)
        read = [site for site in sites if not receivers or any(one.reads(wiring, site) for one in receivers)]
        senders += read
        if layers is not None:
            too_late += [str(site) for site in sites if site not in read]
        elif not read:
            too_late.append(f'any "{kind}"')
    if too_late:
        problem = f"No receiver comes after {and_list(too_late)}"
        if not senders:
            raise InputError(f"{problem}. Choose a later receiver, or other senders= or layers=.")
        warn(f"{problem}, so only the other senders are patched.")
    return senders


@torch.no_grad()
def _require_embedding_in_stream(runner: Runner, prefix: str, tree: Tree) -> None:
    """Refuse a model in which zeroing the embedding does not take just that out of the first layer's input."""
    (run,) = runner.passes([tree], [f"{prefix}embed"])
    embedding, stream = run[f"{prefix}embed", 0], run[f"{prefix}resid_pre", 0]
    zeroing = Edit.in_one_cell(f"{prefix}embed", 0, range(len(embedding)), torch.zeros_like(embedding))
    rest = runner.route.passes([tree], (), [zeroing])[0][f"{prefix}resid_pre", 0]
    if embedding.shape != stream.shape or not _agree(runner.network, rest + embedding, stream):
        raise InputError(
            "This model norms or projects its embeddings before its first layer, so they have no direct paths. "
            'Leave "embed" out of senders=.'
        )


def _agree(network: Network, found: Tensor, expected: Tensor) -> bool:
    expected = expected.float()
    return bool((found - expected).norm() <= (0.05 if network.is_coarse else 1e-4) * expected.norm())


@dataclass(frozen=True)
class PathGrid(Grid):
    """A sweep whose sites are the senders. With no `receivers`, the paths go to the end of their stream."""

    receivers: tuple[Receiver, ...] = ()

    def wanted(self, network: Network) -> Wanted:
        prefix = ENCODER if in_encoder(self.sites[0].name) else ""
        kinds = ["resid_pre"]
        if any(kind_of(receiver.kind) == "mlp" for receiver in self.receivers):
            kinds += ["attn_out", "cross_out"]
        if f"{prefix}neuron" in self.kinds:
            kinds.append("mlp_out")
        return self.kinds | {prefix + kind for kind in kinds if network.layers_with(prefix + kind)}

    @torch.no_grad()
    def cells(self, runner: Runner, target: Target) -> list[Cells]:
        wiring = runner.routing.wiring(PATH_PATCHING, self.sites[0].name)
        widths, base = self.widths(runner.network), target.base
        counts = [len(self.positions(target.item, self.sites[0])) * width for width in widths]
        cells = []
        for sender, width, is_measured in zip(self.sites, widths, self.subset.masks(counts), strict=True):
            whole = self.new_values(target, sender)
            # Each entry of the patch takes a row of the stream, so it keeps only the cells that will be measured.
            patch = whole.split(self.places(target.item, sender), width)
            patch = patch.take(is_measured[patch.cells])
            changes = _stream_changes(wiring, whole, patch, base)
            edits = [
                receiver.edit(wiring, base, patch, changes)
                for receiver in self.receivers
                if receiver.reads(wiring, sender)
            ]
            if not self.receivers:
                end, rows = (f"{wiring.prefix}resid_post", len(wiring.layers) - 1), np.arange(len(changes))
                edits = [Edit(*end, changes, patch.cells, patch.nodes, rows, operation=ADD)]
            cells.append(target.cells(edits, len(is_measured)))
        return cells


def _stream_changes(wiring: Wiring, whole: Edit, patch: Edit, base: Pass) -> Float[Tensor, "entry d_model"]:
    """Give the change of the stream if each entry of the `patch`, alone, took its new value.

    An entry is one unit at one token of the edit `whole`, from which the patch was split.
    """
    old = whole.current(base)
    new = whole.values.to(old)
    tokens, units = (torch.as_tensor(index, device=old.device) for index in (patch.rows, patch.units))
    if patch.site.endswith("head"):
        wires, one_head_new = wiring.heads_of(patch.site, patch.layer), old[tokens]
        one_head_new[torch.arange(len(tokens), device=old.device), units] = new[tokens, units]
        return wires.attn_out(one_head_new) - wires.attn_out(old)[tokens]
    if kind_of(patch.site) != "neuron":
        return (whole.values - old).to(old)[tokens]

    projection, after = wiring.after_neurons(patch.layer)
    projected, written = projection(old), base[f"{wiring.prefix}mlp_out", patch.layer][whole.nodes.tolist()]
    if not _agree(wiring.network, after(projected), written):
        raise InputError(
            f"The neurons of layer {patch.layer} do not add up to what its MLP writes, as happens if its mlp_out is "
            'edited. So their paths cannot be followed. Use senders="mlp_out".'
        )
    directions = projection.weight.T[units.to(projection.weight.device)].to(old)
    one_neuron_new = projected[tokens] + (new - old)[tokens, units, None] * directions
    return after(one_neuron_new) - after(projected)[tokens]
