"""The model as a graph: the embedding, heads and MLPs send to each later query, key, value, MLP and the logits.

Where a layer has no heads, as a recurrent mixer has none, its whole attention sends as `attn`. Where no one
projection gives its queries, keys and values, or where a gate reads the stream too, that is a receiver `attn`.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interp.backend.sites import Site
from interp.backend.taps import Taps
from interp.edits.alignment import Aligned
from interp.edits.options import At
from interp.engine.cells import Pass, TapLists
from interp.engine.runner import Runner

OTHER = "other"
SITES = ("resid_pre", "head", "attn_out", "mlp_out")
# Given how many senders some receivers read, and which receivers they are: what each gets besides the stream.
Inputs = Callable[[int, slice], Float[Tensor, "row receiver d_model"]]
# Told what the next senders wrote.
Outputs = Callable[[Float[Tensor, "row sender d_model"]], None]


class Graph:
    """Receiver r has an edge from each of the first `sees[r]` senders, at each place, and is an input of `feeds[r]`.

    The `places` are those of `at`, and last that of all other tokens.
    """

    def __init__(self, runner: Runner, at: Sequence[At] = ()) -> None:
        self.at, self.places = at, [*map(str, at), OTHER]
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
        self.feeds = list(map(self._fed_by, self.receivers))
        for site in (*"qkv", *SITES):
            for layer in self.network.layers_with(site)[:1]:
                runner.routing.require(Site(site, layer))

    def _fed_by(self, receiver: str) -> list[int]:
        kind, *numbers = receiver.split(".")
        if kind == "logits":
            return []
        if receiver in self.senders:
            return [self.senders.index(receiver)]
        layer, first = int(numbers[0]), self.senders.index(f"head.{numbers[0]}.0")
        heads = list(range(first, first + (self.network.units("head", layer) or 0)))
        group = len(heads) // (1 if kind == "attn" else self.network.units(kind, layer) or 1)
        return heads if kind == "attn" else heads[int(numbers[1]) * group :][:group]

    @property
    def shape(self) -> dict[str, Any]:
        """What a saved circuit records of the model."""
        network = self.network
        shared = any(layer.shapes.get("k") != layer.shapes.get("q") for layer in network.layers)
        heads, keys = (network.units(site, network.n_layers - 1) for site in ("head", "k"))
        sizes = {"layers": network.n_layers, "heads": heads, "key_heads": keys, "d_model": network.d_model}
        return sizes | {"shared_keys": shared, "parallel": network.parallel}

    def spans_of(self, item: Aligned) -> list[list[int]]:
        """List the clean text's nodes at each place of `at`."""
        return [list(item.positions(at, "clean")) for at in self.at]

    def places_of(self, item: Aligned, nodes: int) -> Int[np.ndarray, " node"]:
        """A token of the clean text is in the narrowest place that holds it."""
        places, spans = np.full(nodes, len(self.at)), self.spans_of(item)
        for number in sorted(range(len(spans)), key=lambda number: (len(spans[number]), number), reverse=True):
            places[spans[number]] = number
        return places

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

    def written(self, run: Pass, nodes: Sequence[int]) -> Float[Tensor, "node sender d_model"]:
        own = list(nodes)
        parts = [run["resid_pre", 0][own, None]]
        for layer, wires in enumerate(self.wiring.layers):
            z = run["head", layer][own] if ("head", layer) in run else None
            parts.append(self._of_attention(layer, z, run["attn_out", layer][own]))
            parts += [run["mlp_out", layer][own, None]] if wires.before_mlp else []
        return torch.cat(parts, dim=1)

    def taps(
        self, inputs: Inputs, outputs: Outputs | None = None, shift: Float[Tensor, "row d_model"] | None = None
    ) -> Taps:
        """Make the taps of one pass, in which every receiver reads a stream of its own.

        The embeddings are moved by `shift`.
        """
        seen: dict[str, Tensor] = {}
        # A layer's queries, keys and values read the same senders, so their inputs are mixed at once.
        mixed: dict[int, Tensor] = {}

        def note(activation: Tensor, site: str, layer: int) -> Tensor:
            seen[site] = activation.to(self.network.device)
            if site == "resid_pre":
                seen.pop("head", None)
                mixed.clear()
            if outputs and site == "attn_out":
                outputs(self._of_attention(layer, seen.get("head"), seen[site]))
            elif outputs and (site == "mlp_out" or (site, layer) == ("resid_pre", 0)):
                outputs(seen[site][:, None])
            return activation

        def feed(activation: Tensor, site: str, layer: int) -> Tensor:
            wires, fed, stream = self.wiring.layers[layer], self._fed[site, layer], seen["resid_pre"]
            if site in "qkv":
                every = slice(self._fed["q", layer].start, self._fed["v", layer].stop)
                if layer not in mixed:
                    mixed[layer] = (stream[:, None] + inputs(self.sees[fed.start], every)).to(stream)
                return wires.project_each(site, mixed[layer][:, fed.start - every.start : fed.stop - every.start]).to(
                    activation
                )
            if site == "mlp_in" and wires.mlp_reads_attention:
                stream = stream + seen["attn_out"]
            norm = wires.before_mlp if site == "mlp_in" and wires.before_mlp else wires.before_attention
            return norm((stream + inputs(self.sees[fed.start], fed)[:, 0]).to(stream)).to(activation)

        def to_logits(stream: Tensor) -> Tensor:
            return stream + inputs(len(self.senders), slice(-1, None))[:, 0].to(stream)

        taps: TapLists = defaultdict(list)
        if shift is not None:
            taps["resid_pre", 0].append(lambda own: own + shift.to(own))
        for site in SITES:
            for layer in self.network.layers_with(site):
                taps[site, layer].append(partial(note, site=site, layer=layer))
        for site, layer in self._fed:
            taps[site, layer].append(partial(feed, site=site, layer=layer))
        taps["resid_post", self.network.n_layers - 1].append(to_logits)
        return taps
