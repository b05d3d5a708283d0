"""The slow, obvious way for models with an encoder: hooks on plain transformers. Nothing here uses interp."""

from contextlib import ExitStack, contextmanager
from copy import deepcopy
from functools import cache
from unittest import mock

import torch

from tests import tiny_encoders
from tests.loops import on_input, on_output, partners

# Each family's blocks, and the modules within a block. "out" is attention's last projection, and "down" the MLP's.
_BERT = {"blocks": "encoder.layer", "attention": "attention.self", "out": "attention.output.dense"}
_BERT |= {"q": "attention.self.query", "k": "attention.self.key", "v": "attention.self.value"}
_BERT |= {"resid_mid": "attention.output.LayerNorm", "down": "output.dense"}
_DISTILBERT = {"blocks": "transformer.layer", "attention": "attention", "out": "attention.out_lin"}
_DISTILBERT |= {name: f"attention.{name}_lin" for name in "qkv"} | {"resid_mid": "sa_layer_norm", "down": "ffn.lin2"}
_MODERNBERT = {"blocks": "layers", "attention": "attn", "out": "attn.Wo", "qkv": "attn.Wqkv", "down": "mlp.Wo"}
_T5 = {"blocks": "block", "attention": "layer.0.SelfAttention", "out": "layer.0.SelfAttention.o"}
_T5 |= {name: f"layer.0.SelfAttention.{name}" for name in "qkv"} | {"resid_mid": "layer.0"}
_T5 |= {"cross": "layer.1.EncDecAttention", "cross_out": "layer.1.EncDecAttention.o"}
_BART = {"blocks": "layers", "attention": "self_attn", "out": "self_attn.out_proj", "down": "fc2"}
_BART |= {name: f"self_attn.{name}_proj" for name in "qkv"} | {"resid_mid": "self_attn_layer_norm"}
_BART |= {"cross": "encoder_attn", "cross_out": "encoder_attn.out_proj"}
PARTS = dict.fromkeys(("bert", "roberta", "xlm-roberta"), _BERT) | dict.fromkeys(("bart", "marian"), _BART)
PARTS |= {"distilbert": _DISTILBERT, "modernbert": _MODERNBERT, "t5": _T5}


def _during(module, context):
    """Enter a context, which the function `context` makes, whenever the module runs."""
    forward = module.forward

    def within(*arguments, **named):
        with context():
            return forward(*arguments, **named)

    return mock.patch.object(module, "forward", within)


def _on_pattern(attention, change):
    def dropout(x, *arguments, **named):
        # Eager attention's only dropout on four axes is that of its pattern.
        return change(x[0].transpose(0, 1)).transpose(0, 1)[None] if x.ndim == 4 else x

    return _during(attention, lambda: mock.patch.object(torch.nn.functional, "dropout", dropout))


@contextmanager
def _on_sum(block, out, change):
    """Change the stream after attention, where no module gives it."""
    streams = []
    with (
        on_input(block, lambda x: streams.append(x) or x),
        on_output(out, lambda x: change(streams[-1] + x) - streams[-1]),
    ):
        yield


class Loops:
    """A change maps an activation, [token, (unit,) ...], to its replacement. `changes` goes by (site, layer)."""

    def __init__(self, network, tokenizer):
        self.network, self.tokenizer = network, tokenizer
        self.parts, self.has_decoder = PARTS[network.config.model_type], network.config.is_encoder_decoder
        self.start = []
        if self.has_decoder:
            settings = network.generation_config
            self.start = [settings.decoder_start_token_id, settings.forced_bos_token_id]
            self.start = [token for token in self.start if token is not None]

    def _hook(self, site, layer, change):
        stack = self.network.base_model
        if self.has_decoder:
            stack = self.network.get_encoder() if site.startswith("encoder.") else self.network.get_decoder()
        site, block = site.removeprefix("encoder."), stack.get_submodule(self.parts["blocks"])[layer]

        def part(name):
            return block.get_submodule(self.parts[name])

        def by_head(x):
            return change(x.unflatten(1, (self.network.config.num_attention_heads, -1))).flatten(1)

        def in_a_third(x):
            return torch.cat(
                [by_head(y) if name == site else y for name, y in zip("qkv", x.chunk(3, 1), strict=True)], 1
            )

        down = part("down") if "down" in self.parts else block.layer[-1].DenseReluDense.wo
        hooks = {
            "embed": lambda: _during(stack, lambda: on_output(stack.get_input_embeddings(), change)),
            "resid_pre": lambda: on_input(block, change),
            "pattern": lambda: _on_pattern(part("attention"), change),
            "head": lambda: on_input(part("out"), by_head),
            "attn_out": lambda: on_output(part("out"), change),
            "cross_pattern": lambda: _on_pattern(part("cross"), change),
            "cross_head": lambda: on_input(part("cross_out"), by_head),
            "cross_out": lambda: on_output(part("cross_out"), change),
            "neuron": lambda: on_input(down, change),
            "mlp_out": lambda: on_output(down, change),
            "resid_post": lambda: on_output(block, change),
        }
        if site == "resid_mid":
            return on_output(part(site), change) if site in self.parts else _on_sum(block, part("out"), change)
        if site in ("q", "k", "v"):
            return on_output(part(site), by_head) if site in self.parts else on_output(part("qkv"), in_a_third)
        return hooks[site]()

    def logits(self, ids, answered=None, changes=None):
        """`ids` are the encoder's tokens, and `answered` the decoder's after its start."""
        inputs = {"input_ids": torch.tensor([ids])}
        if self.has_decoder:
            inputs |= {"decoder_input_ids": torch.tensor([self.start + answered]), "use_cache": False}
        with ExitStack() as stack:
            for (site, layer), change in (changes or {}).items():
                stack.enter_context(self._hook(site, layer, change))
            return self.network(**inputs).logits[0]

    def activation(self, ids, answered, site, layer):
        seen = []
        self.logits(ids, answered, {(site, layer): lambda x: seen.append(x.clone()) or x})
        return seen[0]

    def steps(self, text, option):
        """List the passes that score an answer or a foil. Each has its two inputs, and each position's token."""
        if self.has_decoder:
            tokens = self.tokenizer.encode(option, add_special_tokens=False)
            return [(self.tokenizer.encode(text), tokens[:-1], dict(enumerate(tokens, len(self.start) - 1)))]
        before, after = text.split("___")
        start, whole = len(self.tokenizer.encode(before.rstrip())) - 1, self.tokenizer.encode(before + option + after)
        stop = len(whole) - len(self.tokenizer.encode(after)) + 1
        masks = [self.tokenizer.mask_token_id] * (stop - start)
        return [(whole[:at] + masks[at - start :] + whole[stop:], None, {at: whole[at]}) for at in range(start, stop)]

    def difference(self, pair, side, changes_of=lambda target, source: {}):
        """log p(answer) - log p(foil). `changes_of` gets the inputs of a pass, and of the other side's matching one."""
        texts, total = (getattr(pair, side), pair.corrupt if side == "clean" else pair.clean), 0
        for option, sign in ((pair.answer, 1), (pair.foil, -1)):
            for (*target, tokens), (*source, _) in zip(*(self.steps(text, option) for text in texts), strict=True):
                logprobs = self.logits(*target, changes_of(target, source)).double().log_softmax(-1)
                total += sign * sum(logprobs[position, token] for position, token in tokens.items())
        return total

    def places(self, site, target, source):
        """Map all tokens of a site to their partners. The decoder has the same on both sides."""
        if self.has_decoder and not site.startswith("encoder."):
            return {position: position for position in range(len(self.start + target[1]))}
        return partners(target[0], source[0])

    def patched(self, pair, into, sites, where=lambda position, ids: True):
        """The metric, with each (name, layer, unit) patched from the other side at the positions that `where` keeps."""

        def changes_of(target, source):
            changes = {}
            for site, layer, unit in sites:
                places = {at: partner for at, partner in self.places(site, target, source).items() if where(at, target)}
                keys = self.places("encoder." if site == "cross_pattern" else site, target, source)
                values = self.activation(*source, site, layer)
                changes[site, layer] = _putting(values, places, unit, keys if site.endswith("pattern") else None)
            return changes

        return self.difference(pair, into, changes_of)

    def metrics(self, pair, into, sites, **options):
        found = (
            self.difference(pair, "clean"),
            self.difference(pair, "corrupt"),
            self.patched(pair, into, sites, **options),
        )
        return [value.item() for value in found]


def _putting(values, places, unit, keys):
    def change(x):
        x, units = x.clone(), slice(None) if unit is None else unit
        for target, source in places.items():
            if keys is None:
                x[target, units] = values[source, units]
            else:
                x[target, units, list(keys)] = values[source, units, list(keys.values())]
        return x

    return change


@cache
def loops(family):
    network, tokenizer = tiny_encoders.original(family)
    network = type(network)._from_config(deepcopy(network.config), attn_implementation="eager").eval()
    network.load_state_dict(tiny_encoders.original(family)[0].state_dict())
    network.generation_config = getattr(tiny_encoders.original(family)[0], "generation_config", None)
    return Loops(network.requires_grad_(False), tokenizer)
