"""Tiny random models of every family, saved as folders, with tokenizers and templates of their kind.

`model` is shared by all tests and must not be changed, `fresh` loads one that may be, and `original` is the same
model in plain transformers.
"""

import atexit
import json
import shutil
import tempfile
import warnings
from functools import cache
from pathlib import Path

import pytest
import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

import interp
from tests import tiny_families

SHAPE = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "num_attention_heads": 4}
GROUPED = SHAPE | {"num_key_value_heads": 2, "head_dim": 8}
LINEAR = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
CONFIGS = {
    "gpt2": (hf.GPT2Config, {"n_embd": 32, "n_layer": 3, "n_head": 4, "n_inner": 48}),
    "neox": (hf.GPTNeoXConfig, SHAPE),
    "neox_serial": (hf.GPTNeoXConfig, SHAPE | {"use_parallel_residual": False}),
    "llama": (hf.LlamaConfig, GROUPED),
    "mistral": (hf.MistralConfig, GROUPED | {"sliding_window": 5}),
    "gemma": (hf.GemmaConfig, GROUPED),
    "gemma2": (
        hf.Gemma2Config,
        GROUPED
        | {
            "sliding_window": 5,
            "final_logit_softcapping": 2.0,
            "attn_logit_softcapping": 1.0,
            "query_pre_attn_scalar": 6,
        },
    ),
    "olmo2": (hf.Olmo2Config, GROUPED),
    "qwen2": (hf.Qwen2Config, GROUPED),
    "qwen3": (hf.Qwen3Config, GROUPED),
    "qwen3_5": (
        hf.Qwen3_5TextConfig,
        GROUPED | LINEAR | {"layer_types": ["linear_attention", "full_attention", "linear_attention"]},
    ),
}
FAMILIES = tuple(CONFIGS)
# As parameters of a test. The variants of another family's block are left to the slow tests.
VARIANTS = ("neox_serial", "mistral", "gemma", "qwen2", "qwen3")
EVERY_FAMILY = [pytest.param(name, marks=pytest.mark.slow) if name in VARIANTS else name for name in FAMILIES]

_TURNS = "{% for m in messages %}<|turn|>{{ m.role }}\n{{ CONTENT }}<|end|>\n{% endfor %}"
_PROMPT = "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
_PLAIN = "{{ bos_token }}" + _TURNS.replace("CONTENT", "m.content | trim") + _PROMPT
_USER_FIRST = "{% if messages[0].role != 'user' %}{{ raise_exception('A user must speak first') }}{% endif %}" + _PLAIN
# Like Qwen3's: thoughts are cut from earlier turns, and the last gets an empty one when thinking is off.
_THOUGHT = "('<think></think>' if enable_thinking is false else '<think>')"
_THINKING = _TURNS.replace(
    "CONTENT", f"({_THOUGHT} if loop.last and m.role == 'assistant' else '') + m.content.split('</think>')[-1]"
) + _PROMPT.replace("{% endif %}", f"{{{{ {_THOUGHT} }}}}{{% endif %}}")
TEMPLATES = dict.fromkeys(("llama", "olmo2"), _PLAIN) | dict.fromkeys(("mistral", "gemma", "gemma2"), _USER_FIRST)
TEMPLATES |= dict.fromkeys(("qwen3", "qwen3_5"), _THINKING)


@cache
def _trained_tokenizer(is_sentencepiece):
    """Byte-level, or in SentencePiece's manner, which adds its own BOS and space."""
    texts = [f"{p.clean} {p.answer} Answer" for p in interp.datasets.ioi()]
    texts += [f"Speaker 1: {p.clean} {p.followup} user assistant" for p in interp.datasets.dialogues()]
    special = ["<s>", "</s>", "<|turn|>", "<|end|>"]
    if is_sentencepiece:
        core = Tokenizer(models.BPE())
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        core.train_from_iterator(
            texts, trainers.BpeTrainer(vocab_size=260, special_tokens=special, show_progress=False)
        )
        learnt = json.loads(core.to_str())["model"]
        vocabulary = learnt["vocab"] | {f"<0x{byte:02X}>": len(learnt["vocab"]) + byte for byte in range(256)}
        core.model = models.BPE(vocabulary, [tuple(merge) for merge in learnt["merges"]], byte_fallback=True)
        core.decoder = decoders.Sequence(
            [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
        )
        core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    else:
        core = Tokenizer(models.BPE())
        core.pre_tokenizer, core.decoder = (pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel())
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        core.train_from_iterator(
            texts,
            trainers.BpeTrainer(vocab_size=520, special_tokens=special, initial_alphabet=alphabet, show_progress=False),
        )
    return core


@cache
def _tokenizer(family):
    core = _trained_tokenizer(family in ("mistral", "gemma", "gemma2"))
    bos = None if family.startswith("qwen") else "<s>"
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token=bos, eos_token="</s>", pad_token=bos, chat_template=TEMPLATES.get(family)
    )


def config(family, **changes):
    if family not in CONFIGS:
        return tiny_families.config(family, **changes)
    kind, shape = CONFIGS[family]
    return kind(**shape | changes)


def random_network(family="gpt2", seed=0, **changes):
    tokens = {"vocab_size": len(_tokenizer(family)), "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
    torch.manual_seed(seed)
    network = hf.AutoModelForCausalLM.from_config(
        config(family, **tokens | {"max_position_embeddings": 1024} | changes)
    )
    with torch.no_grad():
        # Far from their usual start, so that every weight, bias and gain matters to the output.
        for weight in network.parameters():
            weight += torch.randn_like(weight) * 0.15
    return network.eval()


def temporary_folder():
    """Make a folder that lasts as long as this process."""
    path = Path(tempfile.mkdtemp(prefix="interp-tiny-"))
    atexit.register(shutil.rmtree, path, ignore_errors=True)
    return path


@cache
def folder(family="gpt2", seed=0, **changes):
    network, tokenizer = random_network(family, seed, **changes), _tokenizer(family)
    root = temporary_folder()
    network.save_pretrained(root / family)
    tokenizer.save_pretrained(root / family)
    return root / family


def fresh(family="gpt2", **options):
    """A model that a test may change."""
    loaded = interp.load(folder(family), device="cpu", **options)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", interp.InterpWarning)
        loaded.run("The engine is chosen at the first run.")
    return loaded


@cache
def model(family="gpt2", engine="auto"):
    if engine == "plain":
        return interp.load(model(family).bridge, engine="plain")
    return fresh(family)


@cache
def original(family="gpt2"):
    """The same model and its tokenizer in plain transformers."""
    network = hf.AutoModelForCausalLM.from_pretrained(folder(family), attn_implementation="eager")
    return network.eval().requires_grad_(False), hf.AutoTokenizer.from_pretrained(folder(family))


def offered(model):
    """List the kinds of site that can be used on this model."""
    table = interp.check(model).table
    return table["site"][~table["status"].str.match("absent|refused")].tolist()
