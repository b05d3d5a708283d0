"""Sampling and word similarity, done with transformers alone."""

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import interp
from benchmarks import inputs
from benchmarks.harness import Work


def _loaded(name: str) -> tuple[AutoModelForCausalLM, AutoTokenizer]:
    torch.set_grad_enabled(False)
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), AutoTokenizer.from_pretrained(name)


def sample() -> Work:
    model, tokenizer = _loaded(inputs.CHAT)
    pairs = [
        [inputs.dialogue_tokens(tokenizer, pair, side) for side in ("clean", "corrupt")] for pair in inputs.dialogues()
    ]
    pieces = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
    ends = [token for token, piece in enumerate(pieces) if "\n" in piece] + tokenizer.all_special_ids
    settings = {"do_sample": True, "top_p": 0.9, "top_k": 0, "max_new_tokens": 64, "eos_token_id": ends}

    def distinct(prompt: list[int], count: int) -> list[list[int]]:
        turns: dict[str, str] = {}
        while len(turns) < count:
            ids = torch.tensor([prompt])
            drawn = model.generate(
                ids, attention_mask=torch.ones_like(ids), num_return_sequences=count - len(turns), **settings
            )
            for text in tokenizer.batch_decode(drawn[:, len(prompt) :], skip_special_tokens=True):
                if turn := text.partition("\n")[0].strip():
                    turns.setdefault("".join(turn.casefold().split()), turn)
        return tokenizer(list(turns.values()), add_special_tokens=False)["input_ids"]

    def rescore(prompt: list[int], replies: list[list[int]]) -> list[float]:
        """In batches of like length, with logits only for the replies."""
        replies, scores = sorted(replies, key=len), []
        for first in range(0, len(replies), 10):
            batch = replies[first : first + 10]
            ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(prompt + reply) for reply in batch], batch_first=True)
            logits = model(ids[:, :-1], logits_to_keep=len(batch[-1]), use_cache=False).logits
            scores += [
                inputs.mean_logprob(rows[: len(reply)], reply).item() for rows, reply in zip(logits, batch, strict=True)
            ]
        return scores

    deltas = [np.subtract(*(rescore(side.prompt, [side.reply])[0] for side in sides)) for sides in pairs]

    def work(little: bool) -> np.ndarray:
        torch.manual_seed(0)
        for sides in pairs[:1] if little else pairs:
            for source in sides:
                replies = distinct(source.prompt, 2 if little else inputs.TURNS)
                for side in sides:
                    rescore(side.prompt, replies)
        return np.array(deltas)

    return work


def similarity() -> Work:
    model, tokenizer = _loaded(inputs.GPT2)
    pairs = interp.datasets.polysemy()

    def vectors(sentence: str, span: tuple[int, int]) -> torch.Tensor:
        start, end = (len(sentence) + 1 + edge for edge in span)
        found = tokenizer(f"{sentence} {sentence}", return_offsets_mapping=True)
        positions = [1 + i for i, (a, b) in enumerate(found["offset_mapping"]) if a < end and b > start]
        ids = torch.tensor([[tokenizer.bos_token_id, *found["input_ids"]]])
        return torch.cat(model.base_model(ids, output_hidden_states=True, use_cache=False).hidden_states[1:])[
            :, positions
        ].mean(1)

    def work(little: bool) -> np.ndarray:
        some = pairs[:2] if little else pairs
        return torch.cat(
            [
                torch.cosine_similarity(
                    vectors(p.first.strip(), p.first_span), vectors(p.second.strip(), p.second_span)
                )
                for p in some
            ]
        ).numpy()

    return work
