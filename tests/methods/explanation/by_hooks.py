"""The effects of an explanation's nodes and edges, from their names, with hooks on plain transformers alone."""

import re
from contextlib import nullcontext
from functools import cache
from types import SimpleNamespace

import torch

from tests import loops, tiny


class Coder(torch.nn.Module):
    """A random autoencoder of the tiny models' width, or a transcoder, which says so by having a `d_out`."""

    def __init__(self, is_transcoder=False, width=32):
        super().__init__()
        torch.manual_seed(0)
        self.encoder, self.decoder = torch.nn.Linear(width, 12), torch.nn.Linear(12, width)
        self.requires_grad_(False).decoder.weight.mul_(4)
        self.cfg = SimpleNamespace(d_out=width) if is_transcoder else SimpleNamespace()

    def encode(self, x):
        return self.encoder(x).relu()

    def decode(self, features):
        return self.decoder(features)


def parsed(name):
    site, layer, unit, position = re.fullmatch(r"([a-z_]+)\.(\d+)(?:\.(\d+))?@(\d+)", name).groups()
    return site, int(layer), None if unit is None else int(unit), int(position)


def adding(position, vector):
    def change(x):
        x = x.clone()
        x[position] += vector
        return x

    return change


class ByHooks:
    """`metric` gets a function from token ids to logits. A `coder` is used at the kind of site `coded`."""

    def __init__(self, family, clean, corrupt, metric, coder=None, coded=None):
        self.family, self.clean, self.corrupt, self.metric = family, clean, corrupt, metric
        self.coder, self.coded, self.network = coder, coded, tiny.original(family)[0]
        self.is_parallel = any(
            getattr(self.network.config, name, 0) for name in ("use_parallel_residual", "parallel_attn")
        )
        self.node_change, self.stream_change = cache(self.node_change), cache(self.stream_change)
        self._read_unchanged = cache(self._read)
        self.baseline = self.measure({})

    def logits(self, ids, changes):
        changes, hook = dict(changes), nullcontext()
        if embed := changes.pop(("embed", 0), None):
            hook = self.network.get_input_embeddings().register_forward_hook(lambda _, __, x: embed(x[0])[None])
        with hook:
            return loops.logits(self.family, ids, changes)

    def measure(self, changes):
        return float(self.metric(lambda ids: self.logits(ids, changes)))

    def read(self, ids, site, layer, changes=None):
        return self._read(ids, site, layer, changes) if changes else self._read_unchanged(tuple(ids), site, layer)

    def _read(self, ids, site, layer, changes=None):
        seen, changes = [], changes or {}
        if site == "mlp_in":
            with loops.blocks(self.network)[layer].mlp.register_forward_pre_hook(lambda _, x: seen.append(x[0][0])):
                self.logits(ids, changes)
            return seen[0]
        change = changes.get((site, layer), lambda x: x)
        self.logits(ids, changes | {(site, layer): lambda x: seen.append(change(x)) or seen[0]})
        return seen[0]

    def value(self, ids, name, changes=None):
        """Give a node's or a receiver's value at every token."""
        site, layer, unit, _ = parsed(name)
        if site != "error" and (site != self.coded or unit is None):
            activation = self.read(ids, site, layer, changes)
            return activation if unit is None else activation[:, unit]
        activation = self.read(ids, self.coded, layer, changes)
        is_transcoder = hasattr(self.coder.cfg, "d_out")
        features = self.coder.encode(self.read(ids, "mlp_in", layer, changes) if is_transcoder else activation)
        return activation - self.coder.decode(features) if site == "error" else features[:, unit]

    def moving(self, name, by):
        """Make the change that moves a node's or a receiver's value at its position."""
        site, layer, unit, position = parsed(name)
        if site == "error":
            return {(self.coded, layer): adding(position, by)}
        if site == self.coded and unit is not None:
            return {(site, layer): adding(position, by * self.coder.decoder.weight[:, unit])}
        return {(site, layer): adding(position if unit is None else (position, unit), by)}

    def node_change(self, name):
        position, new = parsed(name)[3], 0
        if self.corrupt:
            new = self.value(self.corrupt, name)[loops.partners(self.clean, self.corrupt)[position]]
        return self.moving(name, new - self.value(self.clean, name)[position])

    def node_effect(self, name):
        return self.baseline - self.measure(self.node_change(name))

    def stream_change(self, sender):
        change = self.node_change(sender)
        ((site, layer),) = change
        written = {"embed": "resid_pre", "head": "attn_out", "neuron": "mlp_out"}.get(site, site)
        moved, clean = (self.read(self.clean, written, layer, changes) for changes in (change, None))
        return (moved - clean)[parsed(sender)[3]]

    def edge_effect(self, sender, receiver):
        """Run with the stream moved just before the receiver, and then again with only the receiver's value moved."""
        position = parsed(sender)[3]
        move = adding(position, self.stream_change(sender))
        if receiver == "logits":
            return self.baseline - self.measure({("resid_post", len(loops.blocks(self.network)) - 1): move})
        receiver = receiver.replace("mlp.", "mlp_out.")
        site, layer, _, at = parsed(receiver)
        assert at == position
        if site == "attn":
            output = self.read(self.clean, "attn_out", layer, {("resid_pre", layer): move})
            by = output - self.read(self.clean, "attn_out", layer)
            return self.baseline - self.measure({("attn_out", layer): adding(slice(len(by)), by)})
        site = self.coded if site == "error" else site
        stream = site
        if not site.startswith("resid"):
            stream = "resid_pre" if site in ("q", "k", "v") or self.is_parallel else "resid_mid"
        by = self.value(self.clean, receiver, {(stream, layer): move}) - self.value(self.clean, receiver)
        return self.baseline - self.measure(self.moving(receiver, by[position]))


def of_prompt(family, pair, **coding):
    """The metric is log p(answer), less log p(foil) if there is one."""
    clean = loops.encode(family, pair["clean"])
    endings = [loops.encode(family, f"{pair['clean']} {pair[role]}") for role in ("answer", "foil") if role in pair]
    endings = endings or [[*clean, int(loops.logits(family, clean)[-1].argmax())]]

    def metric(logits):
        answer, *foil = (logprobs(logits, ids, range(len(clean), len(ids))).sum() for ids in endings)
        return answer - sum(foil)

    # A lone space that starts the answer and the foil predicts their next tokens, so it may have nodes.
    first = endings[0][len(clean)]
    space = [first] if "foil" in pair and tiny.original(family)[1].decode(first) == " " else []
    corrupt = loops.encode(family, pair["corrupt"]) + space if "corrupt" in pair else None
    return ByHooks(family, clean + space, corrupt, metric, **coding)


def logprobs(logits, ids, positions):
    return logits(ids).double().log_softmax(-1)[[at - 1 for at in positions], [ids[at] for at in positions]]
