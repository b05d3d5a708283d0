"""The replay path: only what an edit can change is computed, for many cells at once."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from copy import copy
from functools import partial
from itertools import pairwise
from typing import TypeVar

import numpy as np
import psutil
import torch
from jaxtyping import Float
from torch import Tensor

from interp.backend.attention import StepAttention, TreeAttention
from interp.backend.blocks import Stack
from interp.backend.network import Network
from interp.backend.sites import Taps
from interp.engine import batch
from interp.engine.cells import Activations, Cell, Edit, Metric, Pass, path_taps
from interp.engine.plain import Plain
from interp.engine.trees import Tree, merged

# On a CPU, larger batches fall out of the caches and run no faster.
MOST_CPU_ROWS = 768
MOST_GPU_ROWS = 16_384
MOST_VOCABULARY_ROWS = 256
# What later tokens need of a pass, and what a replay does.
ATTENDED = ("keys", "values")
REPLAYED = ("resid_post", *ATTENDED)

Thing = TypeVar("Thing")


def rows_that_fit(network: Network) -> int:
    """How many tokens a batch may hold, from a quarter of the free memory."""
    on_gpu = network.device.type == "cuda"
    free = torch.cuda.mem_get_info(network.device)[0] if on_gpu else psutil.virtual_memory().available
    logits = network.bridge.cfg.d_vocab if on_gpu else 0
    row = 4 * (3 * network.d_mlp + 16 * network.d_model + 3 * logits)
    return int(np.clip(free // 4 // row, 16, MOST_GPU_ROWS if on_gpu else MOST_CPU_ROWS))


class Replay:
    name = "replay"

    def __init__(self, network: Network) -> None:
        self.network = network
        self.stack = Stack(network)
        self.rows = rows_that_fit(network)

    def unpacked(self) -> "Replay":
        """The same without oneDNN, whose sums round a few times worse. GPT-2's final cosines would show that."""
        other = copy(self)
        other.stack = Stack(self.network, pack=False)
        return other

    def _tensor(self, numbers: Sequence[int]) -> Tensor:
        return torch.tensor(numbers, dtype=torch.long, device=self.network.device)

    def _forward(self, tree: Tree, taps: Taps) -> Float[Tensor, "node d_model"]:
        positions = self._tensor(tree.positions)
        attention = TreeAttention(np.array(tree.parents), (), self.network.device)
        return self.stack.forward(self.stack.embed(self._tensor(tree.tokens), positions), positions, attention, taps)

    def _record(
        self, tree: Tree, members: Sequence[Sequence[int]], sites: Collection[str], edits: Sequence[Edit] = ()
    ) -> list[Activations]:
        """Run `tree`, and keep for each member a copy of its own nodes, so that each can be freed alone."""
        wanted = set(sites) - {"resid_pre", "pattern"}
        if wanted & {"neuron", "mlp_out"}:
            wanted.add("resid_mid")
        kept: list[Activations] = [defaultdict(dict) for _ in members]
        indices = [self._tensor(nodes) for nodes in members]

        def record(activation: Tensor, site: str, layer: int) -> Tensor:
            for own, nodes in zip(kept, indices, strict=True):
                own[site][layer] = activation.index_select(0, nodes)
            return activation

        layers = range(self.network.n_layers)
        taps = path_taps(edits, range(len(tree)))
        for site, layer in [("resid_pre", 0), *((site, layer) for site in wanted for layer in layers)]:
            taps[site, layer].append(partial(record, site=site, layer=layer))
        record(self._forward(tree, taps), "final", 0)
        for own in kept if "resid_post" in wanted else ():
            own["resid_pre"] |= {layer: own["resid_post"][layer - 1] for layer in layers[1:]}
        return [dict(own) for own in kept]

    def passes(self, trees: Sequence[Tree], sites: Collection[str]) -> list[Pass]:
        found = list(map(Pass, trees, self.excerpts(trees, [range(len(tree)) for tree in trees], [*sites, *REPLAYED])))
        for run in found if "pattern" in sites else ():
            # Fused attention never forms the patterns.
            whole = Plain(self.network).edited_pass(run.tree, ["pattern"], ())
            run.activations["pattern"] = whole.activations["pattern"]
        return found

    def excerpts(
        self, trees: Sequence[Tree], nodes: Sequence[Sequence[int]], sites: Collection[str] = ("resid_post",)
    ) -> list[Activations]:
        """Some sites at some nodes of each tree, and nothing more: by default, the stream."""
        found: dict[int, Activations] = {}
        for tree, members in merged(trees, self.rows):
            wanted = [[own[node] for node in nodes[index]] for index, own in members.items()]
            found |= dict(zip(members, self._record(tree, wanted, sites), strict=True))
        return [found[index] for index in range(len(trees))]

    def edited_pass(self, tree: Tree, sites: Collection[str], edits: Sequence[Edit]) -> Pass:
        return Pass(tree, self._record(tree, [range(len(tree))], [*sites, *REPLAYED], edits)[0], edits)

    def logprobs(self, texts: Sequence[Sequence[int]], starts: Sequence[int]) -> list[Float[Tensor, " token"]]:
        """For each text, the log-probability of every token from its start on. Nothing is cached."""
        found: dict[int, Tensor] = {}
        last = self.network.n_layers - 1
        # A text's last token predicts nothing, so it is never run.
        for tree, members in merged([Tree.line(text[:-1] or text) for text in texts], self.rows):
            reads = [nodes[starts[index] - 1 : len(texts[index]) - 1] for index, nodes in members.items()]
            needed, rows = self._tensor([node for nodes in reads for node in nodes]).unique(return_inverse=True)
            narrow = [partial(torch.index_select, dim=0, index=needed)]
            final = self._forward(tree, {("head", last): narrow, ("around_attn", last): narrow})
            tokens = self._tensor([token for index in members for token in texts[index][starts[index] :]])
            logprobs = self.stack.unembed.pick_logprobs(final, rows, tokens)
            found |= dict(zip(members, logprobs.split([len(nodes) for nodes in reads]), strict=True))
        return [found[index] for index in range(len(texts))]

    def pick_logprobs(
        self, passes: Sequence[Pass], picks: Sequence[Sequence[tuple[int, int]]]
    ) -> list[Float[Tensor, " pick"]]:
        found: list[Tensor] = []
        for some in self._batches(list(range(len(passes))), [len(p.tree) for p in passes], self.rows):
            firsts = np.cumsum([0, *(len(passes[index].tree) for index in some)]).tolist()
            rows = [first + node for index, first in zip(some, firsts, strict=False) for node, _ in picks[index]]
            tokens = [token for index in some for _, token in picks[index]]
            final = torch.cat([passes[index].final for index in some])
            logprobs = self.stack.unembed.pick_logprobs(final, self._tensor(rows), self._tensor(tokens))
            found += logprobs.split([len(picks[index]) for index in some])
        return found

    def measure(self, cells: Sequence[Cell]) -> Iterator[tuple[list[int], Float[Tensor, " cell"]]]:
        """The cells' metrics, a batch at a time, each with the indices of its cells."""
        plans, unchanged = [], defaultdict(list)
        for index, cell in enumerate(cells):
            if planned := batch.plan(index, cell, self.network.n_layers):
                plans.append(planned)
            else:
                unchanged[cell.base, cell.metric].append(index)
        for group in self._batches(list(unchanged), [len(metric.reads) for _, metric in unchanged], self.rows):
            final = torch.cat([base.final[list(metric.reads)] for base, metric in group])
            values = self._read(final, [metric for _, metric in group])
            owners = [entry for entry, key in enumerate(group) for _ in unchanged[key]]
            yield [index for key in group for index in unchanged[key]], values[owners]

        plans.sort(key=lambda p: (p.layer, batch.ORDER[p.site]))
        # The backward pass keeps every layer's activations.
        most = max(self.rows // 4, 1) if torch.is_grad_enabled() else self.rows
        for part in self._batches(plans, [len(p.nodes) for p in plans], most):
            yield (
                [p.index for p in part],
                self._read(batch.replay(self.stack, part), [p.cell.metric for p in part]),
            )

    @staticmethod
    def _batches(things: list[Thing], sizes: list[int], most: int) -> Iterator[list[Thing]]:
        """Consecutive runs of `things`, about equal in total size."""
        ends = np.cumsum(sizes)
        if len(things):
            count = -(-ends[-1] // most)
            cuts = np.searchsorted(ends, np.arange(1, count) * ends[-1] / count, side="right")
            for start, stop in pairwise(sorted({0, *cuts.tolist(), len(things)})):
                yield things[start:stop]

    def _read(self, final: Float[Tensor, "read d_model"], metrics: list[Metric]) -> Float[Tensor, " cell"]:
        """`final` holds each cell's reads in turn. All the metrics of a kind share one unembedding."""
        firsts = np.cumsum([0, *(len(metric.reads) for metric in metrics)])
        members = defaultdict(list)
        for index, metric in enumerate(metrics):
            members[metric].append(index)
        values = final.new_zeros(len(metrics), dtype=torch.float32)
        unembed = self.stack.unembed
        for needs, pick in (("logits", unembed.pick_logits), ("logprobs", unembed.pick_logprobs)):
            if group := [metric for metric in members if metric.needs == needs]:
                rows = [(firsts[members[metric], None] + np.array(metric.rows)).ravel() for metric in group]
                tokens = [token for metric in group for token in list(metric.tokens) * len(members[metric])]
                picked = pick(final, self._tensor(np.concatenate(rows).tolist()), self._tensor(tokens))
                for metric, part in zip(group, picked.split([len(r) for r in rows]), strict=True):
                    values[members[metric]] = metric.combine(part.view(len(members[metric]), -1)).float()
        for metric, cells in members.items():
            if metric.needs == "vocabulary":
                for some in self._batches(cells, [len(metric.reads)] * len(cells), MOST_VOCABULARY_ROWS):
                    reads = torch.as_tensor(firsts[some, None] + np.arange(len(metric.reads)))
                    values[some] = metric.combine(unembed.logits(final[reads])).float()
        return values

    def decoder(
        self,
        prompts: Sequence[Sequence[int]],
        owners: Sequence[int],
        most_steps: int,
        edits: Sequence[Edit] = (),
        step_edits: Sequence[Edit] = (),
    ) -> "CachedDecoder":
        trees = [Tree.line(prompt) for prompt in prompts]
        if edits:
            passes = [self.edited_pass(tree, (), edits) for tree in trees]
        else:
            passes = list(map(Pass, trees, self.excerpts(trees, [range(len(tree)) for tree in trees], ATTENDED)))
        return CachedDecoder(self.stack, passes, owners, most_steps, step_edits)


class CachedDecoder:
    """Runs each prompt once and each new token once."""

    def __init__(
        self,
        stack: Stack,
        prompts: list[Pass],
        owners: Sequence[int],
        most_steps: int,
        step_edits: Sequence[Edit],
    ) -> None:
        self._stack = stack
        self._step_edits = step_edits
        self._finals = torch.stack([prompt.final[-1] for prompt in prompts])
        pasts = [(p.activations["keys"], p.activations["values"], len(p.tree)) for p in prompts]
        self._attention = StepAttention(pasts, owners, most_steps)

    def first(self) -> Float[Tensor, "row vocab"]:
        return self._stack.unembed.logits(self._finals)[self._attention.owners]

    def step(self, parents: Sequence[int], tokens: Sequence[int]) -> Float[Tensor, "row vocab"]:
        attention = self._attention
        attention.continue_from(parents)
        positions = attention.lengths[attention.owners] + attention.steps - 1
        x = self._stack.embed(torch.tensor(tokens, device=positions.device), positions)
        rows = range(len(tokens))
        taps = path_taps([edit.repeated(rows) for edit in self._step_edits], rows)
        return self._stack.unembed.logits(self._stack.forward(x, positions, attention, taps))
