"""The benchmarks' items, and their tokens for the peers, made without interp's rendering."""

from dataclasses import dataclass
from typing import Any

import torch

import interp

GPT2 = "openai-community/gpt2"
CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
TURNS = 50


def prompts() -> interp.Pairs:
    return interp.datasets.ioi()[:8]


def dialogues() -> interp.Pairs:
    return interp.datasets.particles()[::45]


def blimp() -> list[interp.Pairs]:
    return [
        interp.datasets.blimp(name) for name in ("anaphor_gender_agreement", "regular_plural_subject_verb_agreement_1")
    ]


def prompt_tokens(tokenizer: Any) -> list[torch.Tensor]:
    """The clean texts, the corrupt texts, the answers and the foils."""
    pairs = prompts()
    texts = [[tokenizer.bos_token + getattr(pair, side) for pair in pairs] for side in ("clean", "corrupt")]
    texts += [[" " + getattr(pair, word) for pair in pairs] for word in ("answer", "foil")]
    return [torch.tensor(tokenizer(own, add_special_tokens=False)["input_ids"]) for own in texts]


@dataclass(frozen=True)
class Dialogue:
    """`prompt` ends where the reply's text starts. `last` is the utterance's last position."""

    prompt: list[int]
    reply: list[int]
    last: int


def dialogue_tokens(tokenizer: Any, pair: Any, side: str) -> Dialogue:
    utterance = getattr(pair, side)
    turns = [*pair.context, utterance[0].upper() + utterance[1:]]
    messages = [
        {"role": "user" if (len(turns) - i) % 2 else "assistant", "content": turn} for i, turn in enumerate(turns)
    ]
    text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    prompt, reply = tokenizer([text, pair.followup], add_special_tokens=False)["input_ids"]
    return Dialogue(prompt, reply, max(i for i, token in enumerate(prompt) if token == tokenizer.eos_token_id) - 1)


def mean_logprob(logits: torch.Tensor, reply: list[int]) -> torch.Tensor:
    """`logits` are those that predict the reply, [..., token, vocab]."""
    return logits.log_softmax(-1)[..., range(len(reply)), reply].mean(-1)
