"""The model as a graph: the embedding, heads and MLPs send to each later query, key, value, MLP and the logits."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from einops import einsum
from jaxtyping import Bool, Float
from torch import Tensor

from interp.backend.attention import TreeAttention
from interp.engine.cells import Pass
from interp.engine.runner import Runner
from interp.errors import InputError
from interp.interventions.patching import Target

SITES = ("resid_pre", "head", "mlp_out")
BATCH_BYTES = 96 << 20
# Given the stream and which receivers read it next, makes their inputs.
Inputs = Callable[[Float[Tensor, "batch node d_model"], slice], Float[Tensor, "batch node receiver d_model"]]
# Told what the next senders wrote.
Outputs = Callable[[Float[Tensor, "batch node sender d_model"]], None]


class Graph:
    """Receiver r has an edge from each of the first `sees[r]` senders."""

    def __init__(self, runner: Runner) -> None:
        self.network = network = runner.network
        self.stack = runner.stack("Finding a circuit")
        if self.stack.blocks[0].has_post_norms:
            raise InputError(
                "Finding a circuit is not available for this model: a norm follows its attention, so the "
                "heads' outputs do not add up in the stream. Use sweep or path_patch."
            )
        self.senders = ["embed"]
        receivers: list[tuple[str, int]] = []
        for layer in range(network.n_layers):
            before = len(self.senders)
            receivers += [(f"{n}.{layer}.{unit}", before) for n in "qkv" for unit in range(network.units(n) or 0)]
            self.senders += [f"head.{layer}.{head}" for head in range(network.n_heads)]
            receivers.append((f"mlp.{layer}", before if network.parallel else len(self.senders)))
            self.senders.append(f"mlp.{layer}")
        self.receivers, self.sees = zip(*receivers, ("logits", len(self.senders)), strict=True)
        self.edges: Bool[np.ndarray, "sender receiver"] = np.arange(len(self.senders))[:, None] < self.sees

    def _written(self, run: Pass) -> Float[Tensor, "node sender d_model"]:
        parts = [run["resid_pre", 0][:, None]]
        for block in self.stack.blocks:
            parts += [block.by_head(run["head", block.layer]), run["mlp_out", block.layer][:, None]]
        return torch.cat(parts, dim=1)

    def _corrupt_on_clean(
        self, target: Target
    ) -> tuple[Float[Tensor, "node sender d_model"], Float[Tensor, "node 1 1"]]:
        """What the senders wrote in the corrupt run, at the clean run's nodes; and 1 where a node has a partner."""
        partners = target.item.partners("all", "clean")
        # After the last prompt token, both runs read the same scored tokens.
        ends = {side: metric.reads for side, metric in target.metrics.items()}
        if len(ends["clean"]) == len(ends["corrupt"]):
            partners |= dict(zip(ends["clean"], ends["corrupt"], strict=True))
        written = self._written(target.passes["corrupt"])
        aligned = written.new_zeros(len(target.base.tree), *written.shape[1:])
        aligned[list(partners)] = written[list(partners.values())]
        partnered = written.new_zeros(len(aligned), 1, 1)
        partnered[list(partners)] = 1
        return aligned, partnered

    def _run(
        self, target: Target, x: Float[Tensor, "batch node d_model"], inputs: Inputs, outputs: Outputs
    ) -> Float[Tensor, " batch"]:
        tree, network, batch = target.base.tree, self.network, len(x)
        parents = np.array(tree.parents)
        copies = np.where(parents < 0, -1, parents + len(tree) * np.arange(batch)[:, None])
        attend = TreeAttention(copies.ravel(), (), network.device)
        rotation = self.stack.rotation(torch.tensor(tree.positions * batch, device=network.device))
        widths = [network.n_heads, network.n_kv_heads, network.n_kv_heads]
        outputs(x[:, :, None])
        for block in self.stack.blocks:
            first = block.layer * (sum(widths) + 1)
            own = inputs(x, slice(first, mlp := first + sum(widths))).flatten(0, 1).split(widths, dim=1)
            q, k, v = (block.project_each(name, part) for name, part in zip("qkv", own, strict=True))
            heads = block.by_head(attend(block, *block.position(q, k, rotation), v, {})).unflatten(0, (batch, -1))
            outputs(heads)
            mid = x + heads.sum(2) + (0 if block.o.bias is None else block.o.bias)
            mlp_out = block.mlp_out(block.neurons(inputs(x if block.parallel else mid, slice(mlp, mlp + 1))))
            outputs(mlp_out)
            x = mid + mlp_out[:, :, 0]
        metric = target.metrics["clean"]
        final = self.stack.final_norm(inputs(x, slice(len(self.sees) - 1, None))[:, list(metric.reads), 0])
        if metric.needs != "logits":
            return torch.stack([metric.of_logits(logits) for logits in self.stack.unembed.logits(final)])
        rows, tokens = (torch.tensor(part, device=network.device) for part in (metric.rows, metric.tokens))
        return metric.combine(torch.stack([self.stack.unembed.pick_logits(own, rows, tokens) for own in final]))

    def _batches(self, target: Target, things: Tensor) -> Iterator[Tensor]:
        each = len(target.base.tree) * len(self.senders) * self.network.d_model * 4
        yield from things.split(max(BATCH_BYTES // each, 1))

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
        nudges = []

        def inputs(stream: Tensor, receivers: slice) -> Tensor:
            shape = (stream.shape[1], len(self.sees[receivers]), stream.shape[2])
            nudges.append(stream.new_zeros(shape, requires_grad=True))
            return stream[:, :, None] + nudges[-1]

        return torch.cat(torch.autograd.grad(self._run(target, x, inputs, lambda _: None).sum(), nudges), dim=1)

    @torch.no_grad()
    def measure(self, target: Target, circuits: Bool[np.ndarray, "circuit sender receiver"]) -> list[float]:
        """The clean run's metric when every edge outside a circuit carries the corrupt run's value."""
        corrupt, partnered = self._corrupt_on_clean(target)
        masks = self._batches(target, torch.as_tensor(circuits))
        return [v for kept in masks for v in self._measure(target, (~kept).to(corrupt), corrupt, partnered).tolist()]

    def _measure(
        self, target: Target, cut: Float[Tensor, "batch sender receiver"], corrupt: Tensor, partnered: Tensor
    ) -> Tensor:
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

        return self._run(target, target.base["resid_pre", 0].expand(len(cut), -1, -1), inputs, outputs)
