"""The benchmarks' items, and their tokens for the peers, made without interp's rendering."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from random import Random
from statistics import mode
from typing import Any

import torch
from filelock import FileLock

import interp

GPT2 = "openai-community/gpt2"
CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGE_CHAT = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
BERT = "google-bert/bert-base-uncased"
FLAN = "google/flan-t5-small"
TURNS = 50


# Random models of 8 layers and width 512, with GPT-2's tokenizer and each family's usual proportions.
SHAPE = {"num_hidden_layers": 8, "hidden_size": 512, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 64}
RANDOM = {
    "llama": {"intermediate_size": 1792},
    "gemma3_text": {"intermediate_size": 2048},
    "qwen3_moe": {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 384},
    "qwen3_5_text": {
        "intermediate_size": 1792,
        "linear_num_key_heads": 4,
        "linear_num_value_heads": 8,
        "linear_key_head_dim": 64,
        "linear_value_head_dim": 64,
    },
}


def folder_of(name: str) -> str:
    """A hub id stays as it is. A family's random model is made at its first use, under `runs/`."""
    if name not in RANDOM:
        return name
    folder = Path("runs/benchmarks") / name
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            import transformers

            tokenizer = transformers.AutoTokenizer.from_pretrained(GPT2)
            tokens = {"vocab_size": len(tokenizer), "pad_token_id": None}
            tokens |= dict.fromkeys(("bos_token_id", "eos_token_id"), tokenizer.bos_token_id)
            torch.manual_seed(0)
            config = transformers.AutoConfig.for_model(name, **SHAPE, **RANDOM[name], **tokens)
            transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
            tokenizer.save_pretrained(folder)
    return str(folder)


def prompts() -> interp.Pairs:
    return interp.datasets.ioi()[:8]


def few_shot() -> interp.Pairs:
    """Two pairs of about 200 tokens: the same twelve solved examples, and then the prompt."""
    pairs = interp.datasets.ioi()
    shots = "".join(f"{pair.clean} {pair.answer}.\n" for pair in pairs[-12:])
    return interp.read_pairs(
        [
            {"clean": shots + pair.clean, "corrupt": shots + pair.corrupt, "answer": pair.answer, "foil": pair.foil}
            for pair in pairs[:2]
        ]
    )


def blanks() -> interp.Pairs:
    """The pairs of `prompts`, with a blank and a full stop at their ends."""
    return interp.read_pairs(
        [
            {"clean": f"{pair.clean} ___.", "corrupt": f"{pair.corrupt} ___.", "answer": pair.answer, "foil": pair.foil}
            for pair in prompts()
        ]
    )


def flan_prompts() -> interp.Pairs:
    """Eight indirect-object pairs that have one length in Flan-T5's tokens, so that a peer needs no padding."""
    from transformers import AutoTokenizer

    tokenizer, pairs = AutoTokenizer.from_pretrained(FLAN), interp.datasets.ioi()

    def lengths(pair: interp.Pair) -> tuple[int, ...]:
        return tuple(map(len, tokenizer([pair.clean, pair.corrupt, pair.answer, pair.foil])["input_ids"]))

    usual = mode(map(lengths, pairs))
    return pairs.filter(lambda pair: lengths(pair) == usual)[:8]


def dialogues() -> interp.Pairs:
    return interp.datasets.particles()[::45]


def blimp() -> list[interp.Pairs]:
    return [
        interp.datasets.blimp(name) for name in ("anaphor_gender_agreement", "regular_plural_subject_verb_agreement_1")
    ]


def suites() -> list[Sequence[Any]]:
    """SyntaxGym's suites are not among the data sets, so they are read from the folder that holds those."""
    paths = sorted(Path(os.environ.get("INTERP_DATA_DIR", "."), "syntaxgym").glob("*.json"))
    if not paths:
        raise SystemExit("Put SyntaxGym's JSON files in the folder syntaxgym of INTERP_DATA_DIR.")
    return list(map(interp.read_regions, paths))


def masked_pairs() -> interp.Pairs:
    return blimp()[1][::5]


def texts(count: int) -> list[str]:
    """Distinct sentences of 6 to 18 words, drawn from those of the shipped dialogues, so that few start alike."""
    words = sorted({word for pair in interp.datasets.dialogues() for word in f"{pair.clean} {pair.followup}".split()})
    random = Random(0)
    return [" ".join(random.choices(words, k=random.randint(6, 18))) for _ in range(count)]


def prompt_tokens(tokenizer: Any, pairs: interp.Pairs | None = None) -> list[torch.Tensor]:
    """The clean texts, the corrupt texts, the answers and the foils."""
    pairs = pairs or prompts()
    texts = [[tokenizer.bos_token + getattr(pair, side) for pair in pairs] for side in ("clean", "corrupt")]
    texts += [[" " + getattr(pair, word) for pair in pairs] for word in ("answer", "foil")]
    return [torch.tensor(tokenizer(batch, add_special_tokens=False)["input_ids"]) for batch in texts]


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


# Model-written. Each noun's plural adds an s, and both forms are one token of GPT-2.
NOUNS = "author senator pilot farmer teacher doctor dancer lawyer officer student writer singer guard judge nurse chef"
AGREEMENT_PLACES = {"subject:last": 2, "preposition:last": 3, "last": 5}
DAS = {"epochs": 4, "batch_size": 16}


def agreement(count: int) -> interp.Pairs:
    """Such as "The author near the pilots" against "The authors near the pilots", grouped by the subject."""
    random, nouns, rows = Random(0), NOUNS.split(), []
    for index in range(count):
        noun, plural = nouns[index % len(nouns)], (index + index // len(nouns)) % 2
        preposition = random.choice(["near", "behind", "beside", "with"])
        other = random.choice([word for word in nouns if word != noun]) + random.choice(["", "s"])
        row = {"id": index, "group": noun, "answer": ("is", "are")[plural], "foil": ("are", "is")[plural]}
        forms = (f"{noun}s", noun) if plural else (noun, f"{noun}s")
        for side, subject in zip(("clean", "corrupt"), forms, strict=True):
            row[side] = f"The {subject} {preposition} the {other}"
            row |= {f"subject.{side}": subject, f"preposition.{side}": preposition}
        rows.append(row)
    return interp.read_pairs(rows)
