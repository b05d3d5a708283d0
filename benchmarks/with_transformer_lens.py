"""The patching workloads, done with TransformerLens's own functions and hooks."""

from collections import Counter
from functools import partial
from itertools import product

import numpy as np
import torch
from transformer_lens import patching
from transformer_lens.model_bridge import TransformerBridge
from transformer_lens.tools.analysis.attribution_patching import EdgeAttributionConfig, attribution_patch
from transformer_lens.tools.analysis.interchange import fit_das

import interp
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


def _encoder_tokens(bridge: TransformerBridge, pairs: interp.Pairs) -> list[torch.Tensor]:
    """The clean texts, the corrupt texts, the answers and the foils. Each answer and foil must be one token."""
    tokenizer, mask = bridge.tokenizer, bridge.tokenizer.mask_token or ""
    texts = [[getattr(pair, side).replace("___", mask) for pair in pairs] for side in ("clean", "corrupt")]
    words = [[getattr(pair, word) for pair in pairs] for word in ("answer", "foil")]
    ids = [tokenizer(batch)["input_ids"] for batch in texts]
    return list(map(torch.tensor, ids + [tokenizer(batch, add_special_tokens=False)["input_ids"] for batch in words]))


def bert_resid() -> Work:
    """A pass of all pairs for each layer and position."""
    bridge = _bridge(inputs.BERT)
    clean, corrupt, answer, foil = _encoder_tokens(bridge, inputs.blanks())
    names = [f"blocks.{layer}.hook_in" for layer in range(bridge.cfg.n_layers)]

    def put(stream: torch.Tensor, hook: object, source: torch.Tensor, position: int) -> torch.Tensor:
        stream[:, position] = source[:, position]
        return stream

    def work(little: bool) -> np.ndarray:
        _, cache = bridge.run_with_cache(clean, names_filter=names)
        values = []
        for name, position in list(product(names, range(clean.shape[1])))[: 1 if little else None]:
            hooks = [(name, partial(put, source=cache[name], position=position))]
            logits = bridge.run_with_hooks(corrupt, fwd_hooks=hooks)[corrupt == bridge.tokenizer.mask_token_id]
            values.append((logits.gather(1, answer) - logits.gather(1, foil)).mean().item())
        return np.array(values)

    return work


def cross_heads() -> Work:
    """A pass of all pairs for each head."""
    bridge = _bridge(inputs.FLAN)
    clean, corrupt, answer, foil = _encoder_tokens(bridge, inputs.flan_prompts())
    start = {"decoder_input_ids": torch.full((len(clean), 1), bridge.tokenizer.pad_token_id)}
    names = [f"decoder_blocks.{layer}.cross_attn.o.hook_in" for layer in range(bridge.cfg.n_layers)]

    def put(z: torch.Tensor, hook: object, source: torch.Tensor, head: int) -> torch.Tensor:
        by_head = (len(z), 1, bridge.cfg.n_heads, -1)
        z.view(by_head)[:, :, head] = source.view(by_head)[:, :, head]
        return z

    def work(little: bool) -> np.ndarray:
        _, cache = bridge.run_with_cache(clean, names_filter=names, **start)
        values = []
        for name, head in list(product(names, range(bridge.cfg.n_heads)))[: 1 if little else None]:
            hooks = [(name, partial(put, source=cache[name], head=head))]
            logits = bridge.run_with_hooks(corrupt, fwd_hooks=hooks, **start)[:, 0]
            values.append((logits.gather(1, answer) - logits.gather(1, foil)).mean().item())
        return np.array(values)

    return work


def few_shot() -> Work:
    """A pass for each head, with logits at the last token alone."""
    bridge = _bridge(inputs.GPT2)
    clean, corrupt, answer, foil = inputs.prompt_tokens(bridge.tokenizer, inputs.few_shot())
    names = [f"blocks.{layer}.attn.hook_z" for layer in range(bridge.cfg.n_layers)]

    def put(z: torch.Tensor, hook: object, source: torch.Tensor, head: int) -> torch.Tensor:
        z[:, -1, head] = source[:, -1, head]
        return z

    def work(little: bool) -> np.ndarray:
        _, cache = bridge.run_with_cache(clean, names_filter=names, stop_at_layer=len(names))
        values = []
        for name, head in list(product(names, range(bridge.cfg.n_heads)))[: 1 if little else None]:
            hooks = [(name, partial(put, source=cache[name], head=head))]
            stream = bridge.run_with_hooks(corrupt, fwd_hooks=hooks, stop_at_layer=len(names))
            logits = bridge.unembed(bridge.ln_final(stream[:, -1:]))[:, 0]
            values.append((logits.gather(1, answer) - logits.gather(1, foil)).mean().item())
        return np.array(values)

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
            reads = (
                rows[len(text.prompt) - 1 :][: len(text.reply)] for rows, text in zip(logits, corrupt, strict=True)
            )
            values.append(
                [inputs.mean_logprob(rows, text.reply).item() for rows, text in zip(reads, corrupt, strict=True)]
            )
        return values

    def work(little: bool) -> np.ndarray:
        batches = [pairs] if batched else [[pair] for pair in pairs]
        return np.hstack([sweep_batch(batch, names[:1] if little else names) for batch in batches]).mean(1)

    return work


def collect() -> Work:
    """In batches of 32 texts of about one length, and with no logits."""
    bridge, texts = _bridge(inputs.GPT2), inputs.texts(2000)
    names = [f"blocks.{layer}.hook_resid_post" for layer in range(bridge.cfg.n_layers)]

    def work(little: bool) -> np.ndarray:
        some = [bridge.tokenizer.bos_token + text for text in (texts[:8] if little else texts)]
        ids = bridge.tokenizer(some, add_special_tokens=False)["input_ids"]
        order, found = np.argsort(list(map(len, ids))), np.empty((len(names), len(ids), bridge.cfg.d_model), np.float32)
        for batch in np.split(order, range(32, len(order), 32)):
            tokens = torch.nn.utils.rnn.pad_sequence([torch.tensor(ids[text]) for text in batch], batch_first=True)
            _, cache = bridge.run_with_cache(tokens, names_filter=names, stop_at_layer=len(names))
            lasts = [len(ids[text]) - 1 for text in batch]
            found[:, batch] = torch.stack([cache[name][range(len(batch)), lasts] for name in names]).numpy()
        return found

    return work


def fitted_by_das(
    bridge: TransformerBridge, pairs: interp.Pairs, layer: int, position: int, unrelated: int = 0, **options: int
) -> torch.Tensor:
    """A rank-1 basis for "is" against "are", or for the tokens so many ids further on."""
    clean, corrupt, answer, foil = inputs.prompt_tokens(bridge.tokenizer, pairs)
    verbs, positions = torch.cat([answer[0], foil[0]]), torch.full([len(pairs)], position)

    def task_logits(tokens: torch.Tensor) -> torch.Tensor:
        return bridge(tokens)[:, -1, verbs + unrelated]

    arguments = bridge.eval(), f"blocks.{layer}.hook_resid_post", corrupt, clean, (answer[:, 0] == verbs[1]).long()
    with torch.enable_grad():
        found = fit_das(
            *arguments, task_logits, rank=1, base_positions=positions, source_positions=positions, **options
        )
    return found.subspace.basis.detach().T


def das() -> Work:
    """For each cell, the fits that `subspace` makes: on all pairs, and on each half for the task and its control."""
    bridge, pairs = _bridge(inputs.GPT2), inputs.agreement(32)
    fits = [(pairs, 0), *((half, unrelated) for half in (pairs[::2], pairs[1::2]) for unrelated in (0, 1000))]
    clean, _, answer, foil = inputs.prompt_tokens(bridge.tokenizer, pairs)

    def work(little: bool) -> np.ndarray:
        cells = list(product(range(bridge.cfg.n_layers), inputs.AGREEMENT_PLACES.values(), fits))
        for layer, position, (some, unrelated) in cells[:1] if little else cells:
            fitted_by_das(bridge, some, layer, position, unrelated, **inputs.DAS)
        logits = bridge(clean)[:, -1]
        return (logits.gather(1, answer) - logits.gather(1, foil)).flatten().numpy()

    return work


def edges() -> Work:
    """Its edges have positions, which are summed over here."""
    bridge = _bridge(inputs.GPT2).eval()
    clean, corrupt, answer, foil = inputs.prompt_tokens(bridge.tokenizer)

    @torch.enable_grad()
    def work(little: bool) -> np.ndarray:
        totals: Counter[object] = Counter()
        for n in range(1 if little else len(clean)):
            found = attribution_patch(
                bridge,
                clean[n : n + 1],
                corrupt[n : n + 1],
                lambda logits, n=n: logits[0, -1, answer[n, 0]] - logits[0, -1, foil[n, 0]],
                EdgeAttributionConfig("edge"),
            )
            for ends, score in found.edge_scores.items():
                totals[tuple((end.kind, end.layer, end.head) for end in ends)] += score
        return np.array(len(totals))

    return work
