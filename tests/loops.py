"""The slow, obvious way: hooks on plain transformers, one whole pass at a time. Nothing here uses interp."""

from contextlib import ExitStack
from unittest import mock

import torch

from tests import tiny


def _first(owner, *names):
    return next(getattr(owner, name) for name in names if hasattr(owner, name))


def blocks(network):
    return _first(network.base_model, "h", "layers")


def parts(network, layer):
    """A block's attention, its output projection, its MLP's last projection, and what adds to the stream."""
    block = blocks(network)[layer]
    attention = _first(block, "attn", "attention", "self_attn", "linear_attn")
    post_norms = hasattr(block, "post_feedforward_layernorm")
    return {
        "attention": attention,
        "head": _first(attention, "c_proj", "dense", "o_proj", "out_proj"),
        "neuron": _first(block.mlp, "c_proj", "dense_4h_to_h", "down_proj"),
        "attn_out": block.post_attention_layernorm if post_norms else attention,
        "mlp_out": block.post_feedforward_layernorm if post_norms else block.mlp,
    }


def _on_output(module, change):
    def hook(module, inputs, output):
        return (change(output[0][0])[None], *output[1:]) if isinstance(output, tuple) else change(output[0])[None]

    return module.register_forward_hook(hook)


def _on_input(module, change):
    return module.register_forward_pre_hook(lambda module, inputs: (change(inputs[0][0])[None], *inputs[1:]))


def _on_projection(attention, site, change):
    """`change` gets [token, head, 8], wherever the family keeps that in its projection's output."""
    which = "qkv".index(site)
    if hasattr(attention, "c_attn"):
        module, shape, index = attention.c_attn, (3, 4, 8), (slice(None), which)
    elif hasattr(attention, "query_key_value"):
        module, shape, index = attention.query_key_value, (4, 3, 8), (slice(None), slice(None), which)
    else:
        module = getattr(attention, f"{site}_proj")
        shape, index = (4 if site == "q" else 2, -1), (..., slice(8))

    def within(output):
        split = output.unflatten(1, shape).clone()
        split[index] = change(split[index].clone())
        return split.flatten(1)

    return _on_output(module, within)


def logits(family, ids, changes=None):
    """`changes[site, layer]` maps an activation, [token, (unit,) ...], to its replacement."""
    network, _ = tiny.original(family)
    changes, streams, layer_now = changes or {}, {}, []

    def dropout(x, *args, **kwargs):
        # Eager attention's only dropout on four axes is that of its pattern.
        change = changes.get(("pattern", layer_now[-1])) if x.ndim == 4 else None
        return change(x[0].transpose(0, 1)).transpose(0, 1)[None] if change else x

    with ExitStack() as stack:
        stack.enter_context(mock.patch("torch.nn.functional.dropout", dropout))
        for layer, block in enumerate(blocks(network)):
            own = parts(network, layer)

            def change(site, layer=layer):
                return changes.get((site, layer), lambda x: x)

            def enter(x, layer=layer, change=change):
                layer_now.append(layer)
                streams[layer] = change("resid_pre")(x)
                return streams[layer]

            def add(x, layer=layer, change=change):
                x = change("attn_out")(x)
                return (
                    change("resid_mid")(streams[layer] + x) - streams[layer] if ("resid_mid", layer) in changes else x
                )

            def heads(x, change=change):
                return change("head")(x.unflatten(1, (4, 8))).flatten(1)

            hooks = [_on_input(block, enter), _on_output(own["attn_out"], add), _on_input(own["head"], heads)]
            hooks += [_on_input(own["neuron"], change("neuron")), _on_output(own["mlp_out"], change("mlp_out"))]
            hooks += [_on_output(block, change("resid_post"))]
            hooks += [
                _on_projection(own["attention"], site, change(site)) for site in "qkv" if (site, layer) in changes
            ]
            for hook in hooks:
                stack.enter_context(hook)
        return network(torch.tensor([ids]), use_cache=False).logits[0]


def activation(family, ids, site, layer, changes=None):
    seen = []
    logits(family, ids, (changes or {}) | {(site, layer): lambda x: seen.append(x.clone()) or x})
    return seen[0]


def encode(family, text):
    _, tokenizer = tiny.original(family)
    return [tokenizer.bos_token_id] * (tokenizer.bos_token is not None) + tokenizer.encode(
        text, add_special_tokens=False
    )


def logprob(family, prompt, ids, changes=None):
    """Of the tokens `ids` after the tokens `prompt`, summed."""
    rows = logits(family, prompt + ids, changes)[len(prompt) - 1 : -1].double().log_softmax(-1)
    return rows[range(len(ids)), ids].sum()


def difference(family, pair, side, changes=None):
    """log p(answer) - log p(foil)."""
    text = getattr(pair, side)
    prompt = encode(family, text)
    answer, foil = (encode(family, f"{text} {word}")[len(prompt) :] for word in (pair.answer, pair.foil))
    return logprob(family, prompt, answer, changes) - logprob(family, prompt, foil, changes)


def partners(target, source):
    """From positions in `target` to those in `source`: the common start from the left, the rest from the right."""
    start = 0
    while start < min(len(target), len(source)) and target[start] == source[start]:
        start += 1
    rest = zip(reversed(range(start, len(target))), reversed(range(start, len(source))), strict=False)
    return {position: position for position in range(start)} | dict(rest)


def putting(values, places, unit=None, keys=None):
    """A change that copies `values[source]` to each target in `places`; for a pattern, only at `keys`."""

    def change(x):
        x = x.clone()
        for target, source in places.items():
            if keys is not None:
                for key in (key for key in keys if key <= target):
                    x[target, unit, key] = values[source, unit, keys[key]]
            elif unit is None:
                x[target] = values[source]
            else:
                x[target, unit] = values[source, unit]
        return x

    return change
