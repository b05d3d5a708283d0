"""The patching workloads, done with TransformerLens's own functions and hooks."""

from functools import partial

import numpy as np
import torch
from transformer_lens import patching
from transformer_lens.model_bridge import TransformerBridge

from benchmarks import inputs
from benchmarks.harness import Work


def _bridge(name: str) -> TransformerBridge:
    torch.set_grad_enabled(False)
    return TransformerBridge.boot_transformers(inputs.folder_of(name), device="cpu")


def sweep(function: str, name: str = inputs.GPT2) -> Work:
    bridge = _bridge(name)
    clean, corrupt, answer, foil = inputs.prompt_tokens(bridge.tokenizer)

    def metric(logits: torch.Tensor) -> torch.Tensor:
        return (logits[:, -1].gather(1, answer) - logits[:, -1].gather(1, foil)).mean()

    def work(little: bool) -> np.ndarray:
        _, cache = bridge.run_with_cache(clean)
        return np.zeros(0) if little else getattr(patching, function)(bridge, corrupt, cache, metric).flatten().numpy()

    return work


def dialogue(batched: bool) -> Work:
    bridge = _bridge(inputs.CHAT)
    pairs = [
        [inputs.dialogue_tokens(bridge.tokenizer, pair, side) for side in ("clean", "corrupt")]
        for pair in inputs.dialogues()
    ]
    names = [f"blocks.{layer}.hook_resid_post" for layer in range(bridge.cfg.n_layers)]

    def padded(texts: tuple[inputs.Dialogue, ...]) -> torch.Tensor:
        # Padding on the right cannot reach the tokens before it.
        return torch.nn.utils.rnn.pad_sequence(
            [torch.tensor(text.prompt + text.reply) for text in texts], batch_first=True
        )

    def sweep_batch(batch: list[list[inputs.Dialogue]], names: list[str]) -> list[list[float]]:
        clean, corrupt = zip(*batch, strict=True)
        rows = range(len(batch))
        _, cache = bridge.run_with_cache(padded(clean), names_filter=names)

        def put(stream: torch.Tensor, hook: object, name: str) -> torch.Tensor:
            stream[rows, [text.last for text in corrupt]] = cache[name][rows, [text.last for text in clean]]
            return stream

        values = []
        for name in names:
            logits = bridge.run_with_hooks(padded(corrupt), fwd_hooks=[(name, partial(put, name=name))])
            reads = (own[len(text.prompt) - 1 :][: len(text.reply)] for own, text in zip(logits, corrupt, strict=True))
            values.append(
                [inputs.mean_logprob(own, text.reply).item() for own, text in zip(reads, corrupt, strict=True)]
            )
        return values

    def work(little: bool) -> np.ndarray:
        batches = [pairs] if batched else [[pair] for pair in pairs]
        return np.hstack([sweep_batch(batch, names[:1] if little else names) for batch in batches]).mean(1)

    return work
