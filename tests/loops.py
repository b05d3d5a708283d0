"""The slow, obvious way: hooks on plain transformers, one whole pass at a time. Nothing here uses interp."""

import math
from contextlib import ExitStack
from unittest import mock

import torch

from tests import tiny

ATTENTIONS = ("attn", "attention", "self_attn", "self_attention", "linear_attn", "conv", "mamba")


def _first(owner, *names):
    return next((getattr(owner, name) for name in names if getattr(owner, name, None) is not None), None)


def blocks(network):
    return _first(_first(network.base_model, "decoder", "model") or network.base_model, "h", "layers", "blocks")


def parts(network, layer):
    """A block's attention, its output projection, its MLP's last projection, and what adds to the stream."""
    block, family = blocks(network)[layer], network.config.model_type
    attention, mlp = (
        _first(block, *ATTENTIONS),
        _first(block, "mlp", "feed_forward", "block_sparse_moe", "ffn") or block,
    )
    inner = _first(attention, "attention") or attention
    head = _first(inner, "c_proj", "dense", "o_proj", "out_proj")
    neuron = _first(mlp, "c_proj", "dense_4h_to_h", "down_proj", "fc2", "fc_out", "w2")
    if hasattr(block, "post_feedforward_layernorm"):
        added = block.post_attention_layernorm, block.post_feedforward_layernorm
    else:
        # In these the modules add the stream themselves, or there is no module for the MLP.
        added = head if family == "bloom" else attention, neuron if family in ("bloom", "mpt", "opt") else mlp
    added = (block.post_self_attn_layernorm, block.post_mlp_layernorm) if family == "glm4" else added
    mixture = {"router": _first(mlp, "gate", "router"), "expert": _first(mlp, "experts")}
    return {"attention": inner, "head": head, "neuron": neuron, "attn_out": added[0], "mlp_out": added[1], **mixture}


def _rows(change, x):
    return change(x.reshape(-1, x.shape[-1])).reshape(x.shape)


def _on_output(module, change):
    def hook(module, inputs, output):
        return (_rows(change, output[0]), *output[1:]) if isinstance(output, tuple) else _rows(change, output)

    return module.register_forward_hook(hook)


def _on_input(module, change):
    return module.register_forward_pre_hook(lambda module, inputs: (_rows(change, inputs[0]), *inputs[1:]))


def _on_projection(attention, site, change):
    """`change` gets [token, head, 8], wherever the family keeps that in its projection's output."""
    which, joint = "qkv".index(site), _first(attention, "c_attn", "qkv_proj", "Wqkv", "query_key_value")

    def within(output):
        output = output.clone()
        if joint is None:
            own = output.unflatten(1, (4, -1))[..., :8] if site == "q" else output.unflatten(1, (-1, 8))
        elif joint is getattr(attention, "query_key_value", None) and output.shape[1] == 96:
            own = output.unflatten(1, (4, 3, 8))[:, :, which]
        else:
            shared = (output.shape[1] - 32) // 2
            own = output.narrow(1, (0, 32, 32 + shared)[which], shared if which else 32).unflatten(1, (-1, 8))
        own.copy_(change(own.clone()))
        return output

    return _on_output(joint or getattr(attention, f"{site}_proj"), within)


def _on_router(router, change):
    """A router's only multiply gives its logits."""
    forward, linear = router.forward, torch.nn.functional.linear

    def changed(*arguments):
        with mock.patch("torch.nn.functional.linear", lambda *own: _rows(change, linear(*own))):
            return forward(*arguments)

    return mock.patch.object(router, "forward", changed)


def _on_experts(experts, change):
    """An expert's output is that of them all with the others' weights at zero."""
    forward = experts.forward

    def changed(x, chosen, weights):
        return change(torch.stack([forward(x, chosen, weights * (chosen == one)) for one in range(4)], dim=1)).sum(1)

    return mock.patch.object(experts, "forward", changed)


def logits(family, ids, changes=None):
    """`changes[site, layer]` maps an activation, [token, (unit,) ...], to its replacement."""
    network, _ = tiny.original(family)
    changes, streams, layer_now = changes or {}, {}, []
    factor = getattr(network.config, "residual_multiplier", 1)

    def dropout(x, *args, **kwargs):
        # Eager attention's only dropout on four axes is that of its pattern.
        change = changes.get(("pattern", layer_now[-1])) if x.ndim == 4 else None
        return change(x[0].transpose(0, 1)).transpose(0, 1)[None] if change else x

    with ExitStack() as stack:
        stack.enter_context(mock.patch("torch.nn.functional.dropout", dropout))
        if family == "falcon":
            # It has no dropout there.
            stack.enter_context(mock.patch("torch.nn.functional.softmax", lambda x, dim, **_: dropout(x.softmax(dim))))
        for layer, block in enumerate(blocks(network)):
            own = parts(network, layer)

            def change(site, layer=layer):
                return changes.get((site, layer), lambda x: x)

            def enter(x, layer=layer, change=change):
                layer_now.append(layer)
                streams[layer] = change("resid_pre")(x)
                return streams[layer]

            def add(x, layer=layer, change=change):
                x = change("attn_out")(x * factor)
                mid = ("resid_mid", layer) in changes
                return (change("resid_mid")(streams[layer] + x) - streams[layer] if mid else x) / factor

            hooks = {
                "head": lambda own, change: _on_input(
                    own["head"], lambda x: change(x.unflatten(1, (4, -1))).flatten(1)
                ),
                "neuron": lambda own, change: _on_input(own["neuron"], change),
                "mlp_out": lambda own, change: _on_output(own["mlp_out"], lambda x: change(x * factor) / factor),
                "router": lambda own, change: _on_router(own["router"], change),
                "expert": lambda own, change: _on_experts(own["expert"], change),
            }
            made = [hook(own, change(site)) for site, hook in hooks.items() if (site, layer) in changes]
            made += [_on_input(block, enter), _on_output(own["attn_out"], add), _on_output(block, change("resid_post"))]
            made += [_on_projection(own["attention"], site, change(site)) for site in "qkv" if (site, layer) in changes]
            for hook in made:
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


@torch.no_grad()
def word_surprisals(network, tokenizer, words, window, stride, corrected):
    """For each word its surprisal and the entropy before it, in bits, with a whole pass for each window."""
    found = tokenizer(" ".join(words), add_special_tokens=False, return_offsets_mapping=True)
    ids, owners = found["input_ids"], [" ".join(words)[:end].count(" ") for _, end in found["offset_mapping"]]
    anchor = tokenizer("a", add_special_tokens=False)["input_ids"]
    spaced = torch.tensor([tokenizer.decode([*anchor, own])[1:2].isspace() for own in range(len(tokenizer))])
    ends = spaced.index_fill(0, torch.tensor(tokenizer.eos_token_id), True)
    rows = []
    for start in range(0, len(ids), stride):
        held = ids[start : start + window - 1]
        logits = network(torch.tensor([[tokenizer.bos_token_id, *held]])).logits[0]
        for position in range(len(rows), start + len(held) + (start + len(held) == len(ids))):
            logprobs = logits[position - start].double().log_softmax(-1)
            masses = (logprobs[own].logsumexp(0) for own in (ends, ~spaced))
            rows.append([logprobs[[*ids, 0][position]], -(logprobs.exp() * logprobs).sum(), *masses])
        if len(rows) > len(ids):
            break
    values = []
    for word in range(len(words)):
        first, after = owners.index(word), owners.index(word) + owners.count(word)
        logp = sum(row[0] for row in rows[first:after])
        if corrected:
            logp += rows[after][2] - rows[first][2 if spaced[ids[first]] else 3]
        values.append([-logp, rows[first][1]])
    return torch.tensor(values).numpy() / math.log(2)
