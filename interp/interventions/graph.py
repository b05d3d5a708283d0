"""The model as a graph: the embedding, heads and MLPs send to each later query, key, value, MLP and the logits.

Where a layer has no heads, as a recurrent mixer has none, its whole attention sends as `attn`. Where no one
projection gives its queries, keys and values, or where a gate reads the stream too, that is a receiver `attn`.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from einops import einsum
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interp.backend.sites import Site, Taps
from interp.engine.cells import Pass, TapLists
from interp.engine.runner import Runner
from interp.interventions.patching import Target

SITES = ("resid_pre", "head", "attn_out", "mlp_out")
BATCH_BYTES = 96 << 20
Nodes = Int[Tensor, " node"]
# Given the stream and which receivers read it next, makes their inputs.
Inputs = Callable[[Float[Tensor, "batch node d_model"], slice], Float[Tensor, "batch node receiver d_model"]]
# Told what the next senders wrote.
Outputs = Callable[[Float[Tensor, "batch node sender d_model"]], None]


class Graph:
    """Receiver r has an edge from each of the first `sees[r]` senders."""

    def __init__(self, runner: Runner) -> None:
        self.runner, self.network = runner, runner.network
        self.wiring = runner.routing.wiring("Finding a circuit")
        self.senders = ["embed"]
        receivers: list[tuple[str, int]] = []
        # By (site, layer): the receivers that a tap there feeds.
        self._fed: dict[tuple[str, int], slice] = {}

        def receive(site: str, layer: int, names: list[str], seen: int) -> None:
            self._fed[site, layer] = slice(len(receivers), len(receivers) + len(names))
            receivers.extend((name, seen) for name in names)

        for layer, wires in enumerate(self.wiring.layers):
            before = len(self.senders)
            if "q" not in wires.projections or "gate" in wires.projections:
                receive("attn_in", layer, [f"attn.{layer}"], before)
            for site in "qkv" if "q" in wires.projections else ():
                receive(
                    site,
                    layer,
                    [f"{site}.{layer}.{unit}" for unit in range(self.network.units(site, layer) or 0)],
                    before,
                )
            self.senders += [f"head.{layer}.{head}" for head in range(self.network.units("head", layer) or 0)] or [
                f"attn.{layer}"
            ]
            if wires.before_mlp:
                receive("mlp_in", layer, [f"mlp.{layer}"], len(self.senders) if wires.mlp_reads_attention else before)
                self.senders.append(f"mlp.{layer}")
        self.receivers, self.sees = zip(*receivers, ("logits", len(self.senders)), strict=True)
        self.edges: Bool[np.ndarray, "sender receiver"] = np.arange(len(self.senders))[:, None] < self.sees
        for site in (*"qkv", *SITES):
            for layer in self.network.layers_with(site)[:1]:
                runner.routing.require(Site(site, layer))

    def _of_attention(
        self, layer: int, z: Tensor | None, added: Float[Tensor, "row d_model"]
    ) -> Float[Tensor, "row sender d_model"]:
        if z is None:
            return added[:, None]
        heads = self.wiring.layers[layer].by_head(z)
        # Behind a norm, even a bias varies with the text. The heads share it, so that they still make up the whole.
        return (
            heads + (added - heads.sum(1))[:, None] / heads.shape[1]
            if self.wiring.layers[layer].is_normed_after
            else heads
        )

    def _written(self, run: Pass) -> Float[Tensor, "node sender d_model"]:
        parts = [run["resid_pre", 0][:, None]]
        for layer, wires in enumerate(self.wiring.layers):
            parts.append(self._of_attention(layer, run.activations.get("head", {}).get(layer), run["attn_out", layer]))
            parts += [run["mlp_out", layer][:, None]] if wires.before_mlp else []
        return torch.cat(parts, dim=1)

    def _corrupt_on_clean(
        self, target: Target
    ) -> tuple[Float[Tensor, "node sender d_model"], Float[Tensor, "node 1 1"]]:
        """What the senders wrote in the corrupt run, at the clean run's nodes; and 1 where a node has a partner."""
        partners = target.item.partners("all", "clean")
        # After the last prompt token, both runs read the same scored tokens.
        ends = {side: metric.reads for side, metric in target.metrics.items()}
        if len(ends["clean"]) == len(ends["corrupt"]):
            partners = partners | dict(zip(ends["clean"], ends["corrupt"], strict=True))
        written = self._written(target.passes["corrupt"])
        aligned = written.new_zeros(len(target.base.tree), *written.shape[1:])
        aligned[list(partners)] = written[list(partners.values())]
        partnered = written.new_zeros(len(aligned), 1, 1)
        partnered[list(partners)] = 1
        return aligned, partnered

    def _run(
        self,
        target: Target,
        x: Float[Tensor, "batch node d_model"],
        rewire: Callable[[Nodes], tuple[Inputs, Outputs | None]],
    ) -> Float[Tensor, " batch"]:
        """The clean text from the embeddings `x`. `rewire` is called for each pass that this takes, with its nodes."""

        def taps(nodes: np.ndarray) -> Taps:
            own = torch.as_tensor(nodes, device=x.device)
            return self._taps(x[:, own], *rewire(own))

        return self.runner.route.measure_copies(target.base.tree, target.metrics["clean"], len(x), taps)

    def _taps(self, x: Float[Tensor, "batch node d_model"], inputs: Inputs, outputs: Outputs | None) -> Taps:
        seen: dict[str, Tensor] = {}

        def note(activation: Tensor, site: str, layer: int) -> Tensor:
            seen[site] = activation.to(x.device)
            if site == "resid_pre":
                seen.pop("head", None)
            if outputs and (site in ("attn_out", "mlp_out") or (site, layer) == ("resid_pre", 0)):
                is_attention = site == "attn_out"
                written = (
                    self._of_attention(layer, seen.get("head"), seen[site]) if is_attention else seen[site][:, None]
                )
                outputs(written.unflatten(0, x.shape[:2]))
            return activation

        def feed(activation: Tensor, site: str, layer: int) -> Tensor:
            wires = self.wiring.layers[layer]
            stream = (
                seen["resid_pre"] + seen["attn_out"]
                if site == "mlp_in" and wires.mlp_reads_attention
                else seen["resid_pre"]
            )
            streams = inputs(stream.view(x.shape), self._fed[site, layer]).flatten(0, 1)
            norm = wires.before_mlp if site == "mlp_in" and wires.before_mlp else wires.before_attention
            return (wires.project_each(site, streams) if site in "qkv" else norm(streams[:, 0])).to(activation)

        def to_logits(stream: Tensor) -> Tensor:
            return (
                inputs(stream.to(x.device).view(x.shape), slice(len(self.sees) - 1, None)).view(stream.shape).to(stream)
            )

        taps: TapLists = defaultdict(list, {("resid_pre", 0): [lambda own: x.reshape(own.shape).to(own)]})
        for site in SITES:
            for layer in self.network.layers_with(site):
                taps[site, layer].append(partial(note, site=site, layer=layer))
        for site, layer in self._fed:
            taps[site, layer].append(partial(feed, site=site, layer=layer))
        taps["resid_post", self.network.n_layers - 1].append(to_logits)
        return taps

    def _batches(self, target: Target, things: Tensor) -> Iterator[Tensor]:
        each = len(target.base.tree) * len(self.senders) * self.network.d_model * 4
        yield from things.split(max(min(BATCH_BYTES // each, self.runner.route.rows // len(target.base.tree)), 1))

    @torch.no_grad()
    def scores(self, target: Target, steps: int) -> Float[Tensor, "sender receiver"]:
        """Each sender's clean-minus-corrupt output times the gradient at each receiver's input.

        The gradient is the mean over `steps` runs whose embeddings lie between the corrupt and the clean.
        """
        corrupt, partnered = self._corrupt_on_clean(target)
        change = (self._written(target.base) - corrupt) * partnered
        total = torch.zeros(self.edges.shape, device=change.device)
        for short in self._batches(target, (torch.arange(steps, device=change.device) + 0.5) / steps):
            x = target.base["resid_pre", 0] - short[:, None, None].to(change) * change[:, 0]
            total += einsum(change.float(), self._gradients(target, x).float(), "n s d, n r d -> s r")
        return total / steps

    @torch.enable_grad()
    def _gradients(
        self, target: Target, x: Float[Tensor, "batch node d_model"]
    ) -> Float[Tensor, "node receiver d_model"]:
        fed = [*self._fed.values(), slice(len(self.sees) - 1, None)]
        nudges = {own.start: x.new_zeros(x.shape[1], len(self.sees[own]), x.shape[2]).requires_grad_() for own in fed}

        def rewire(nodes: Nodes) -> tuple[Inputs, None]:
            return lambda stream, receivers: stream[:, :, None] + nudges[receivers.start][nodes], None

        return torch.cat(torch.autograd.grad(self._run(target, x, rewire).sum(), list(nudges.values())), dim=1)

    @torch.no_grad()
    def measure(self, target: Target, circuits: Bool[np.ndarray, "circuit sender receiver"]) -> list[float]:
        """The clean run's metric when every edge outside a circuit carries the corrupt run's value."""
        corrupt, partnered = self._corrupt_on_clean(target)
        values = []
        for kept in self._batches(target, torch.as_tensor(circuits)):
            rewire = partial(self._cutting, (~kept).to(corrupt), corrupt, partnered)
            values += self._run(target, target.base["resid_pre", 0].expand(len(kept), -1, -1), rewire).tolist()
        return values

    def _cutting(
        self, cut: Float[Tensor, "batch sender receiver"], corrupt: Tensor, partnered: Tensor, nodes: Nodes
    ) -> tuple[Inputs, Outputs]:
        corrupt, partnered = corrupt[nodes], partnered[nodes]
        excess = corrupt.new_empty(len(cut), corrupt.shape[1], len(corrupt), corrupt.shape[2])
        done = 0

        def outputs(written: Tensor) -> None:
            nonlocal done
            senders = slice(done, done + written.shape[2])
            excess[:, senders] = ((written - corrupt[:, senders]) * partnered).transpose(1, 2)
            done = senders.stop

        def inputs(stream: Tensor, receivers: slice) -> Tensor:
            seen = self.sees[receivers.start]
            removed = cut[:, :seen, receivers].mT @ excess[:, :seen].flatten(2)
            return stream[:, :, None] - removed.unflatten(2, stream.shape[1:]).transpose(1, 2)

        return inputs, outputs
