"""A masked model or an encoder-decoder as the engine sees it. Both are run through transformers alone.

A *tower* is a run of blocks: a masked model has one, and an encoder-decoder has two. The sites of an encoder-decoder's
encoder have "encoder." before their names, so `layers[3]` holds the sites of both towers' fourth blocks.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
)

from interp.backend.anatomy import Layer, Port
from interp.backend.encoders.passes import EncoderPass
from interp.backend.encoders.tracing import Block, trace
from interp.backend.network import Network, StandingEdit
from interp.backend.sites import ENCODER, in_encoder, kind_of
from interp.backend.weights import Weights
from interp.errors import InputError
from interp.stimuli.items import Ids

MASKINGS = ("word", "token")
# A model with no table of positions, such as T5, is taken to read so many tokens if its tokenizer names no limit.
USUAL_CONTEXT = 512
UNLIMITED = 1 << 30


def is_masked(config: Any) -> bool:
    if type(config) not in MODEL_FOR_MASKED_LM_MAPPING or getattr(config, "is_encoder_decoder", False):
        return False
    is_decoder = getattr(config, "is_decoder", False) or getattr(config, "causal", False)
    return not (is_decoder and type(config) in MODEL_FOR_CAUSAL_LM_MAPPING)


def is_encoder_decoder(config: Any) -> bool:
    return bool(getattr(config, "is_encoder_decoder", False)) and type(config) in MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING


def encoder_network(model: Any, tokenizer: Any, name: str, masking: str) -> "EncoderNetwork":
    if is_masked(model.config):
        return MaskedModel(model, tokenizer, name, masking)
    return EncoderDecoder(model, tokenizer, name)


@dataclass
class Tower:
    """`module` runs the whole tower, and `prefix` goes before the names of its sites.

    `last_norm` is the norm that reads its last block's output, if there is one.
    """

    prefix: str
    module: Any
    block_modules: Sequence[nn.Module]
    blocks: Sequence[Block] = field(default_factory=list)
    last_norm: nn.Module | None = None

    @property
    def embedding(self) -> nn.Module:
        return self.module.get_input_embeddings()


class EncoderNetwork(Network):
    """The encoder reads a text between the tokens `opening` and `closing`, which for BERT are [CLS] and [SEP]."""

    towers: list[Tower]

    def __init__(self, model: Any, tokenizer: Any, name: str, most_tokens: int) -> None:
        self.tokenizer = tokenizer
        self.d_vocab = model.config.get_text_config(decoder=True).vocab_size
        framed, bare = (tokenizer("a", add_special_tokens=special)["input_ids"] for special in (True, False))
        start = next(start for start in range(len(framed)) if framed[start : start + len(bare)] == bare)
        self.opening: Ids = tuple(framed[:start])
        self.closing: Ids = tuple(framed[start + len(bare) :])
        self._trial_text = (*self.opening, *bare * 3, *self.closing)
        n_layers = max(len(tower.block_modules) for tower in self._towers_of(model)) or model.config.num_hidden_layers
        super().__init__(model, name, n_layers, model.config.hidden_size, most_tokens - len(self.closing), Weights())

    def _towers_of(self, model: Any) -> list[Tower]:
        raise NotImplementedError

    def _run_trial(self, model: Any, ids: torch.Tensor) -> None:
        raise NotImplementedError

    def with_standing(self, more: Sequence[StandingEdit]) -> Self:
        edited = object.__new__(type(self))
        vars(edited).update(vars(self), standing=(*self.standing, *more))
        return edited

    def closing_of(self, ids: Sequence[int]) -> Ids:
        is_ours = tuple(ids[: len(self.opening)]) == self.opening
        return self.closing if is_ours and tuple(ids[len(ids) - len(self.closing) :]) != self.closing else ()

    def forward_pass(self, fast: bool = False) -> EncoderPass:
        return EncoderPass(self, fast)

    @property
    def embedding(self) -> nn.Module:
        return self.model.get_input_embeddings()

    def tower_of(self, site: str) -> Tower:
        return self.towers[0] if in_encoder(site) else self.towers[-1]

    def why_absent(self, site: str, layer: int) -> str:
        tower = self.tower_of(site)
        if self.kind == "encoder-decoder" and layer >= len(tower.blocks):
            return f", as the {'encoder' if tower.prefix else 'decoder'} has only {len(tower.blocks)} layers"
        if kind_of(site) in ("router", "expert"):
            return ", as it is no mixture of experts whose experts can be run apart"
        return " that can be found"

    def _current_modules(self) -> list[nn.Module]:
        return list(self.model.modules())

    def _find_sites(self) -> None:
        self.model_modules = self.modules
        self.towers = self._towers_of(self.model)
        ids = torch.tensor([self._trial_text], device=self.device)
        modules = [module for tower in self.towers for module in tower.block_modules]
        blocks, readers = trace(self.model, modules, lambda copy: self._run_trial(copy, ids))
        self.layers = [Layer(None, {}, {}) for _ in range(self.n_layers)]
        for tower in self.towers:
            count = len(tower.block_modules)
            tower.blocks, tower.last_norm = blocks[:count], readers[count - 1] if count else None
            del blocks[:count], readers[:count]
            if count and isinstance(tower.embedding, nn.Embedding):
                tower.blocks[0].ports["embed"] = Port(tower.embedding, "out")
                tower.blocks[0].shapes["embed"] = (tower.embedding.embedding_dim,)
            for layer, block in zip(self.layers, tower.blocks, strict=False):
                self._count_heads(block)
                layer.ports.update({tower.prefix + site: port for site, port in block.ports.items()})
                layer.shapes.update({tower.prefix + site: shape for site, shape in block.shapes.items()})

    def _count_heads(self, block: Block) -> None:
        """Attention that cannot be watched has not shown its heads, so their number is taken from the config."""
        if len(block.shapes.get("head", ())) == 1:
            heads = self.config.num_attention_heads
            block.shapes["head"] = heads, block.shapes["head"][0] // heads


class MaskedModel(EncoderNetwork):
    kind = "masked"

    def __init__(self, model: Any, tokenizer: Any, name: str, masking: str) -> None:
        if not type(model).__name__.endswith("ForMaskedLM"):
            raise InputError(f"A {type(model).__name__} has no language-model head. Load it with AutoModelForMaskedLM.")
        if getattr(tokenizer, "mask_token_id", None) is None or not tokenizer.is_fast:
            raise InputError(f"{name} is a masked model, so it needs a fast tokenizer that has a mask token.")
        self.masking, self.mask = masking, tokenizer.mask_token_id
        super().__init__(model, tokenizer, name, min(tokenizer.model_max_length, _count_positions(model)))
        if len(self.opening) != 1:
            raise InputError(f"The tokenizer of {name} does not start a text with one token, as BERT's does.")

    def _towers_of(self, model: Any) -> list[Tower]:
        lists = (module for module in model.base_model.modules() if isinstance(module, nn.ModuleList))
        blocks = next((list(found) for found in lists if len(found) == model.config.num_hidden_layers), [])
        return [Tower("", model.base_model, blocks)]

    def _run_trial(self, model: Any, ids: torch.Tensor) -> None:
        model.base_model(input_ids=ids, attention_mask=torch.ones_like(ids))


class EncoderDecoder(EncoderNetwork):
    """The decoder's text starts with the tokens `start`: the one that the config names, and any that it forces next."""

    kind = "encoder-decoder"
    text_prefix = ENCODER

    def __init__(self, model: Any, tokenizer: Any, name: str) -> None:
        if not model.can_generate():
            raise InputError(
                f"A {type(model).__name__} has no language-model head. Load it with AutoModelForSeq2SeqLM."
            )
        settings = model.generation_config
        first = getattr(model.config, "decoder_start_token_id", None)
        first = first if settings.decoder_start_token_id is None else settings.decoder_start_token_id
        if not isinstance(first, int):
            raise InputError(f"The config of {name} has no decoder_start_token_id, so its decoder's start is unknown.")
        self.start = (first,) if settings.forced_bos_token_id is None else (first, settings.forced_bos_token_id)
        positions = getattr(model.config, "max_position_embeddings", None)
        stated = tokenizer.model_max_length if tokenizer.model_max_length < UNLIMITED else USUAL_CONTEXT
        super().__init__(model, tokenizer, name, positions or stated)
        if len(self.opening) > 1:
            raise InputError(f"The tokenizer of {name} starts a text with several tokens. One at most is supported.")

    def _towers_of(self, model: Any) -> list[Tower]:
        towers = []
        for prefix, module in ((ENCODER, model.get_encoder()), ("", model.get_decoder())):
            blocks = next((list(found) for found in module.children() if isinstance(found, nn.ModuleList)), [])
            towers.append(Tower(prefix, module, blocks))
        return towers

    def _run_trial(self, model: Any, ids: torch.Tensor) -> None:
        model(input_ids=ids, decoder_input_ids=ids[:, :2], use_cache=False)


def _count_positions(model: Any) -> int:
    count = getattr(model.config, "max_position_embeddings", USUAL_CONTEXT)
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    # RoBERTa's positions start after its padding token's.
    padding = getattr(table, "padding_idx", None)
    return count if padding is None else count - padding - 1
