"""The slow, obvious way: hooks on plain transformers, one whole pass at a time. Nothing here uses interp."""

import math
from contextlib import ExitStack
from unittest import mock

import numpy as np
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


def on_output(module, change):
    def hook(module, inputs, output):
        return (_rows(change, output[0]), *output[1:]) if isinstance(output, tuple) else _rows(change, output)

    return module.register_forward_hook(hook)


def on_input(module, change):
    return module.register_forward_pre_hook(lambda module, inputs: (_rows(change, inputs[0]), *inputs[1:]))


def _on_projection(attention, site, change):
    """`change` gets [token, head, 8], wherever the family keeps that in its projection's output."""
    which, joint = "qkv".index(site), _first(attention, "c_attn", "qkv_proj", "Wqkv", "query_key_value")

    def within(output):
        output = output.clone()
        if joint is None:
            heads = output.unflatten(1, (4, -1))[..., :8] if site == "q" else output.unflatten(1, (-1, 8))
        elif joint is getattr(attention, "query_key_value", None) and output.shape[1] == 96:
            heads = output.unflatten(1, (4, 3, 8))[:, :, which]
        else:
            shared = (output.shape[1] - 32) // 2
            heads = output.narrow(1, (0, 32, 32 + shared)[which], shared if which else 32).unflatten(1, (-1, 8))
        heads.copy_(change(heads.clone()))
        return output

    return on_output(joint or getattr(attention, f"{site}_proj"), within)


def _on_router(router, change):
    """A router's only multiply gives its logits."""
    forward, linear = router.forward, torch.nn.functional.linear

    def changed(*arguments):
        with mock.patch("torch.nn.functional.linear", lambda *operands: _rows(change, linear(*operands))):
            return forward(*arguments)

    return mock.patch.object(router, "forward", changed)


def _on_experts(experts, change):
    """An expert's output is that of them all with the others' weights at zero."""
    forward = experts.forward

    def changed(x, chosen, weights):
        return change(
            torch.stack([forward(x, chosen, weights.where(chosen == one, 0)) for one in range(4)], dim=1)
        ).sum(1)

    return mock.patch.object(experts, "forward", changed)


def _hooks_of_layer(network, layer, changes, current_layer):
    """Make the hooks that apply the changes of one layer, all but that of its attention pattern."""
    block, modules = blocks(network)[layer], parts(network, layer)
    factor, stream = getattr(network.config, "residual_multiplier", 1), []

    def change(site, x):
        return changes[site, layer](x) if (site, layer) in changes else x

    def enter(x):
        current_layer[0] = layer
        stream.append(change("resid_pre", x))
        return stream[-1]

    def add_attention(x):
        x = change("attn_out", x * factor)
        if ("resid_mid", layer) in changes:
            x = change("resid_mid", stream[-1] + x) - stream[-1]
        return x / factor

    def leave(x):
        current_layer[0] = None
        return change("resid_post", x)

    if ("embed", layer) in changes:
        scale = getattr(network.config, "embedding_multiplier", 1)
        yield on_output(network.get_input_embeddings(), lambda x: change("embed", x * scale) / scale)
    if ("head", layer) in changes:
        yield on_input(modules["head"], lambda x: change("head", x.unflatten(1, (4, -1))).flatten(1))
    if ("mlp_out", layer) in changes:
        yield on_output(modules["mlp_out"], lambda x: change("mlp_out", x * factor) / factor)
    for site, attach in {"neuron": on_input, "router": _on_router, "expert": _on_experts}.items():
        if (site, layer) in changes:
            yield attach(modules[site], changes[site, layer])
    for site in "qkv":
        if (site, layer) in changes:
            yield _on_projection(modules["attention"], site, changes[site, layer])
    yield on_input(block, enter)
    yield on_output(modules["attn_out"], add_attention)
    yield on_output(block, leave)


def logits(family, ids, changes=None):
    """`changes[site, layer]` maps an activation, [token, (unit,) ...], to its replacement."""
    network, _ = tiny.original(family)
    changes, current_layer = changes or {}, [None]

    def dropout(x, *args, **kwargs):
        # Eager attention's only dropout on four axes is that of its pattern.
        change = changes.get(("pattern", current_layer[0])) if x.ndim == 4 else None
        return change(x[0].transpose(0, 1)).transpose(0, 1)[None] if change else x

    with ExitStack() as stack:
        if any(site == "pattern" for site, _ in changes):
            stack.enter_context(mock.patch.object(torch.nn.functional, "dropout", dropout))
            if family == "falcon":
                # It has no dropout there.
                stack.enter_context(
                    mock.patch("torch.nn.functional.softmax", lambda x, dim, **_: dropout(x.softmax(dim)))
                )
        for layer in range(len(blocks(network))):
            if any(changed == layer for _, changed in changes):
                for hook in _hooks_of_layer(network, layer, changes, current_layer):
                    stack.enter_context(hook)
        return network(torch.tensor([ids]), use_cache=False).logits[0]


def activation(family, ids, site, layer, changes=None):
    seen = []
    logits(family, ids, (changes or {}) | {(site, layer): lambda x: seen.append(x.clone()) or x})
    return seen[0]


def encode(family, text):
    _, tokenizer = tiny.original(family)
    ids = tokenizer.encode(text, add_special_tokens=False)
    return ids if tokenizer.bos_token is None else [tokenizer.bos_token_id, *ids]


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
@torch.no_grad()
def word_surprisals(network, tokenizer, words, window, stride):
    """Give each word's surprisal and the entropy before it, in bits, with a whole pass for each window.

    The answer has such an array for each `correction` of `surprisal`: None and "space".
    """
    text = " ".join(words)
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    ids, word_of_token = encoded["input_ids"], [text.count(" ", 0, end) for _, end in encoded["offset_mapping"]]
    anchor = tokenizer("a", add_special_tokens=False)["input_ids"]
    after_anchor = tokenizer.batch_decode([[*anchor, token] for token in range(len(tokenizer))])
    has_space = torch.tensor([decoded[1:2].isspace() for decoded in after_anchor])
    ends_a_word = has_space.index_fill(0, torch.tensor(tokenizer.eos_token_id), True)
    # Before each token, and after the last: its log-probability, the entropy, and the log-probabilities of any token
    # that ends a word and of any token without a space.
    token_logp, entropy, any_end, any_unspaced = [], [], [], []
    for start in range(0, len(ids), stride):
        in_window = ids[start : start + window - 1]
        logits = network(torch.tensor([[tokenizer.bos_token_id, *in_window]])).logits[0]
        stop = start + len(in_window)
        for position in range(len(entropy), stop + 1 if stop == len(ids) else stop):
            logprobs = logits[position - start].double().log_softmax(-1)
            probabilities = logprobs.exp()
            token_logp.append(logprobs[[*ids, 0][position]].item())
            entropy.append(-(probabilities @ logprobs).item())
            any_end.append(math.log((probabilities * ends_a_word).sum()))
            any_unspaced.append(math.log((probabilities * ~has_space).sum()))
        if stop == len(ids):
            break
    rows = {None: [], "space": []}
    for word in range(len(words)):
        first = word_of_token.index(word)
        after = first + word_of_token.count(word)
        logp = sum(token_logp[first:after])
        before = any_end[first] if has_space[ids[first]] else any_unspaced[first]
        rows[None].append([-logp, entropy[first]])
        rows["space"].append([-(logp + any_end[after] - before), entropy[first]])
    return {correction: np.array(values) / math.log(2) for correction, values in rows.items()}


def assert_close(found, expected):
    np.testing.assert_allclose(np.asarray(found, float), np.asarray(expected, float), rtol=0, atol=1e-4)
