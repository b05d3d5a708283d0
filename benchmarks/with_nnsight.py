"""The patching workloads as a careful nnsight user writes them: whole passes, cells batched, logits only where read."""

import numpy as np
import torch
from nnsight import NNsight
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks import inputs
from benchmarks.harness import Work


def _loaded(name: str) -> tuple[NNsight, torch.Tensor, AutoTokenizer]:
    torch.set_grad_enabled(False)
    network = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return NNsight(network.base_model), network.lm_head.weight, AutoTokenizer.from_pretrained(name)


def sweep(heads: bool) -> Work:
    model, unembedding, tokenizer = _loaded(inputs.GPT2)
    clean, corrupt, answer, foil = inputs.prompt_tokens(tokenizer)
    direction = unembedding[answer[:, 0]] - unembedding[foil[:, 0]]
    modules = [block.attn.c_proj if heads else block for block in model.h]
    cells = 12 if heads else clean.shape[1]
    # Which entries of [position, d_model] each cell takes from the clean run.
    taken = torch.eye(cells, dtype=torch.bool)
    taken = taken.repeat_interleave(64, dim=1)[:, None, None] if heads else taken[:, None, :, None]

    def work(little: bool) -> np.ndarray:
        donors, values = [], []
        with model.trace(clean, use_cache=False):
            for module in modules:
                donors.append(module.input)
        for module, donor in zip(modules[:1] if little else modules, donors, strict=False):
            # Half a layer's cells at a time keeps the batch near a thousand tokens.
            for some in taken.chunk(2):
                with model.trace(corrupt.repeat(len(some), 1), use_cache=False):
                    module.input = torch.where(some, donor, module.input.unflatten(0, (len(some), -1))).flatten(0, 1)
                    final = model.ln_f.output[:, -1].save()
                values.append((final.unflatten(0, (len(some), -1)) * direction).sum(-1).mean(1))
        return torch.cat(values).numpy()

    return work


def dialogue() -> Work:
    model, unembedding, tokenizer = _loaded(inputs.CHAT)
    pairs = [
        [inputs.dialogue_tokens(tokenizer, pair, side) for side in ("clean", "corrupt")] for pair in inputs.dialogues()
    ]
    layers = list(model.layers)

    def work(little: bool) -> np.ndarray:
        values = []
        for clean, corrupt in pairs[:1] if little else pairs:
            donors = []
            with model.trace(torch.tensor([clean.prompt[: clean.last + 1]]), use_cache=False):
                for layer in layers:
                    donors.append(layer.output[0, -1])
            for first in range(0, 10 if little else len(layers), 10):
                with model.trace(torch.tensor([corrupt.prompt + corrupt.reply[:-1]] * 10), use_cache=False):
                    for row in range(10):
                        layers[first + row].output[row, corrupt.last] = donors[first + row]
                    final = model.norm.output[:, len(corrupt.prompt) - 1 :].save()
                values.append(inputs.mean_logprob(final @ unembedding.T, corrupt.reply))
        return torch.cat(values).numpy().reshape(1 if little else len(pairs), -1).mean(0)

    return work
