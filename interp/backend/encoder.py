"""A masked language model, such as BERT, and its forward pass with taps. It is run through transformers alone."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_MASKED_LM_MAPPING

from interp.backend.anatomy import Layer, Port
from interp.backend.linear import features, speed_up
from interp.backend.modules import all_of, copied
from interp.backend.network import ForwardPass, Network
from interp.backend.sites import Site
from interp.backend.taps import FINAL, Location, Tap, Taps, apply_taps, chained
from interp.backend.weights import Weights
from interp.errors import InputError

MASKINGS = ("word", "token")
_UNEMBEDDED: Location = ("unembedded", 0)
# What the hooks do to each activation, `[text, token, width]`, in the batch that this thread is running.
_ACTIONS: ContextVar[Mapping[Location, Tap]] = ContextVar("encoder's actions")


def is_masked(config: Any) -> bool:
    if type(config) not in MODEL_FOR_MASKED_LM_MAPPING or getattr(config, "is_encoder_decoder", False):
        return False
    is_decoder = getattr(config, "is_decoder", False) or getattr(config, "causal", False)
    return not (is_decoder and type(config) in MODEL_FOR_CAUSAL_LM_MAPPING)


class Encoder(Network):
    """A text stands between the tokens `opening` and `closing`, which for BERT are [CLS] and [SEP]."""

    is_causal = False

    def __init__(self, model: Any, tokenizer: Any, name: str, masking: str) -> None:
        if not type(model).__name__.endswith("ForMaskedLM"):
            raise InputError(f"A {type(model).__name__} has no language-model head. Load it with AutoModelForMaskedLM.")
        if getattr(tokenizer, "mask_token_id", None) is None or not tokenizer.is_fast:
            raise InputError(f"{name} is a masked model, so it needs a fast tokenizer that has a mask token.")
        config = model.config
        self.tokenizer, self.masking, self.d_vocab = tokenizer, masking, config.vocab_size
        self.mask: int = tokenizer.mask_token_id
        framed = tuple(tokenizer(tokenizer.mask_token)["input_ids"])
        self.opening, self.closing = framed[: framed.index(self.mask)], framed[framed.index(self.mask) + 1 :]
        if len(self.opening) != 1:
            raise InputError(f"The tokenizer of {name} does not start a text with one token, as BERT's does.")
        context = min(tokenizer.model_max_length, _count_positions(model)) - len(self.closing)
        super().__init__(model, name, config.num_hidden_layers, config.hidden_size, context, Weights())

    def closing_of(self, ids: Sequence[int]) -> tuple[int, ...]:
        is_open = tuple(ids[:1]) == self.opening and tuple(ids[len(ids) - len(self.closing) :]) != self.closing
        return self.closing if is_open else ()

    def forward_pass(self, fast: bool = False) -> ForwardPass:
        return _EncoderPass(self, fast and not (self.is_hooked or self.is_quantised or self.is_offloaded))

    @property
    def embedding(self) -> nn.Module:
        return self.model.get_input_embeddings()

    def why_absent(self, site: str, layer: int) -> str:
        return " that can be read, as it is a masked model"

    def _current_modules(self) -> list[nn.Module]:
        return list(self.model.modules())

    def _find_sites(self) -> None:
        self.model_modules = self.modules
        for module in self.model.base_model.modules():
            if isinstance(module, nn.ModuleList) and len(module) == self.n_layers:
                self.layers = [self._layer_of(block) for block in module]
                if isinstance(self.embedding, nn.Embedding):
                    self.layers[0].ports["embed"] = Port(self.embedding, "out")
                    self.layers[0].shapes["embed"] = (self.embedding.embedding_dim,)
                return
        self.layers = [Layer(None, {}, {})] * self.n_layers

    def _layer_of(self, block: nn.Module) -> Layer:
        """A block's last three projections are taken for attention's output and the MLP's two, if their sizes fit."""
        width, heads = self.d_model, self.config.num_attention_heads
        ports = {"resid_pre": Port(block, "in"), "resid_post": Port(block, "out")}
        shapes: dict[str, tuple[int, ...]] = {}
        projections = [module for module in block.modules() if isinstance(module, nn.Linear)]
        if len(projections) >= 3:
            out, up, down = projections[-3:]
            if features(out) == (width, width) and up.in_features == down.out_features == width != down.in_features:
                ports |= {"head": Port(out, "in"), "attn_out": Port(out, "out")}
                ports |= {"neuron": Port(down, "in"), "mlp_out": Port(down, "out")}
                shapes = {"head": (heads, width // heads), "neuron": (down.in_features,)}
        return Layer(block, ports, {site: shapes.get(site, (width,)) for site in ports})


def _count_positions(model: Any) -> int:
    count = getattr(model.config, "max_position_embeddings", 512)
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    # RoBERTa's positions start after its padding token's.
    padding = getattr(table, "padding_idx", None)
    return count if padding is None else count - padding - 1


class _EncoderPass:
    """A `fast` pass runs a copy of the modules, on the fastest kernels.

    The copy keeps its hooks, so threads can share it. The model itself is hooked only while a batch runs.
    """

    def __init__(self, encoder: Encoder, fast: bool) -> None:
        self.encoder, self.is_thread_safe = encoder, fast
        model, layers = encoder.model, enumerate(encoder.layers)
        self._ports = {(site, index): port for index, layer in layers for site, port in layer.ports.items()}
        self._ports |= {FINAL: Port(model.base_model, "out"), _UNEMBEDDED: Port(model.get_output_embeddings(), "in")}
        self._copies = {} if fast else {module: module for module in encoder.modules}
        self._model = copied(model, self._copies)
        if fast:
            for module in self._copies.values():
                speed_up(module)
            self._add_hooks(self._ports)

    def _add_hooks(self, locations: Iterable[Location]) -> list[RemovableHandle]:
        handles = []
        for location in locations:
            port = self._ports.get(location)
            if port is None or port.component not in self._copies:
                continue
            module = self._copies[port.component]
            if port.side == "in":
                handles.append(module.register_forward_pre_hook(partial(_at_input, location), with_kwargs=True))
            else:
                handles.append(module.register_forward_hook(partial(_at_output, location)))
        return handles

    def __call__(
        self, tokens: Int[np.ndarray, "text token"], taps: Taps, reads: Int[np.ndarray, " read"]
    ) -> Float[Tensor, "read vocab"]:
        encoder = self.encoder
        for location in sorted(taps.keys() - self._ports.keys()):
            encoder.require(Site(*location))
        if encoder.jitter_seed is not None:
            taps = chained({("resid_pre", 0): [encoder.with_jitter]}, taps)

        def tap_rows(site: str, layer: int, x: Float[Tensor, "text token width"]) -> Tensor:
            if x.shape[:2] != tokens.shape:
                raise InputError(f"This model's {site} is not one vector a token, so it cannot be read.")
            rows = x.flatten(0, 1).unflatten(1, encoder.layers[layer].shapes.get(site, (-1,)))
            tapped = apply_taps(taps, site, layer, rows)
            return x if tapped is rows else tapped.reshape(x.shape)

        actions: dict[Location, Tap] = {location: partial(tap_rows, *location) for location in taps}
        # Only what is read is unembedded, unless a user's hook may be waiting for all of it.
        if not encoder.is_hooked:
            actions[_UNEMBEDDED] = lambda x: x.flatten(0, 1)[reads.tolist()][None]
        ids = torch.as_tensor(tokens, device=encoder.device)
        with ExitStack() as stack:
            stack.callback(_ACTIONS.reset, _ACTIONS.set(actions))
            if not self.is_thread_safe:
                stack.enter_context(encoder.evaluating())
                stack.enter_context(all_of(self._add_hooks(actions)))
            model = self._model if len(reads) else self._model.base_model
            logits = model(input_ids=ids, attention_mask=torch.ones_like(ids))[0].flatten(0, 1)
        if not len(reads):
            return torch.zeros(0, encoder.d_vocab, device=encoder.device)
        if len(logits) != len(reads):
            logits = logits[reads.tolist()]
        return logits.float().to(encoder.device)


def _at_input(location: Location, module: nn.Module, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
    action = _ACTIONS.get({}).get(location)
    if action is None:
        return None
    if arguments:
        return (action(arguments[0]), *arguments[1:]), named
    return arguments, named | {"hidden_states": action(named["hidden_states"])}


def _at_output(location: Location, module: nn.Module, arguments: tuple[Any, ...], out: Any) -> Any:
    action = _ACTIONS.get({}).get(location)
    if action is None:
        return None
    if isinstance(out, Tensor):
        return action(out)
    changed = action(out[0])
    return None if changed is out[0] else (changed, *out[1:])
