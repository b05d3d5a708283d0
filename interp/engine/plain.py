"""The plain path: a whole pass through TransformerLens for every text and every cell."""

from collections.abc import Collection, Iterator, Sequence
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from interp.backend.network import Network
from interp.engine.cells import Activations, Cell, Edit, Pass, path_taps
from interp.engine.decoders import PlainDecoder
from interp.engine.trees import Tree


class Plain:
    name = "plain"

    def __init__(self, network: Network) -> None:
        self.network = network
        self.rows = self.lanes = 1

    def passes(self, trees: Sequence[Tree], sites: Collection[str]) -> list[Pass]:
        return [self.edited_pass(tree, sites, ()) for tree in trees]

    def excerpts(self, trees: Sequence[Tree], nodes: Sequence[Sequence[int]]) -> list[Activations]:
        """The stream at a few nodes of each tree."""
        runs = (self.edited_pass(tree, ["resid_pre", "resid_post"], ()) for tree in trees)
        return [
            {site: {layer: x[list(own)] for layer, x in layers.items()} for site, layers in run.activations.items()}
            for run, own in zip(runs, nodes, strict=True)
        ]

    def edited_pass(self, tree: Tree, sites: Collection[str], edits: Sequence[Edit]) -> Pass:
        places = [(site, layer) for site in sites for layer in self.network.layers_with(site)] + [("final", 0)]
        kept: Activations = {site: {} for site, _ in places}

        def record(activation: Tensor, site: str, layer: int, path: list[int]) -> Tensor:
            # A pattern's last axis is the key's position, so a shorter path fills only its start.
            width = max(tree.positions) + 1 if site == "pattern" else activation.shape[-1]
            if layer not in kept[site]:
                shape = (len(tree), *activation.shape[1:-1], width)
                kept[site][layer] = activation.new_zeros(shape, device=self.network.device)
            kept[site][layer][path, ..., : activation.shape[-1]] = activation.to(self.network.device)
            return activation

        for path in tree.paths:
            taps = path_taps(edits, path)
            for site, layer in places:
                taps[site, layer].append(partial(record, site=site, layer=layer, path=path))
            self.network.logits([tree.tokens[node] for node in path], taps)
        return Pass(tree, kept, edits)

    def _logits(self, base: Pass, reads: Sequence[int], edits: Sequence[Edit] = ()) -> Float[Tensor, "read vocab"]:
        found: dict[int, Tensor] = {}
        for path in base.tree.paths:
            tokens = [base.tree.tokens[node] for node in path]
            found |= zip(path, self.network.logits(tokens, path_taps([*base.edits, *edits], path)), strict=True)
        return torch.stack([found[node] for node in reads])

    def logprobs(self, texts: Sequence[Sequence[int]], starts: Sequence[int]) -> list[Float[Tensor, " token"]]:
        """For each text, the log-probability of every token from its start on."""
        return [
            self.network.logits(text, {})[start - 1 : -1].log_softmax(-1)[range(len(text) - start), text[start:]]
            for text, start in zip(map(list, texts), starts, strict=True)
        ]

    def pick_logprobs(
        self, passes: Sequence[Pass], picks: Sequence[Sequence[tuple[int, int]]]
    ) -> list[Float[Tensor, " pick"]]:
        found = []
        for base, wanted in zip(passes, picks, strict=True):
            logprobs = self._logits(base, range(len(base.tree))).log_softmax(-1)
            found.append(logprobs[[node for node, _ in wanted], [token for _, token in wanted]])
        return found

    def measure(self, cells: Sequence[Cell]) -> Iterator[tuple[list[int], Float[Tensor, " cell"]]]:
        for index, cell in enumerate(cells):
            yield [index], cell.metric.of_logits(self._logits(cell.base, cell.metric.reads, cell.edits))[None]

    def decoder(
        self,
        prompts: Sequence[Sequence[int]],
        owners: Sequence[int],
        most_steps: int,
        edits: Sequence[Edit] = (),
        step_edits: Sequence[Edit] = (),
    ) -> PlainDecoder:
        return PlainDecoder(self.network, [prompts[owner] for owner in owners], edits, step_edits)
