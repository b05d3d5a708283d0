"""A masked language model, such as BERT, run through transformers alone."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_MASKED_LM_MAPPING

from interp.backend.anatomy import Layer
from interp.backend.linear import features, speed_up
from interp.backend.modules import copied
from interp.backend.network import Network
from interp.backend.weights import Weights
from interp.errors import InputError

MASKINGS = ("word", "token")
Place = tuple[str, int]
# For the batch of this thread: what is done at a place, to its activation `[text, token, width]`.
_TAPS: ContextVar[Mapping[Place, Callable[[Tensor], Tensor]]] = ContextVar("encoder's taps")


def is_masked(config: Any) -> bool:
    if type(config) not in MODEL_FOR_MASKED_LM_MAPPING or getattr(config, "is_encoder_decoder", False):
        return False
    is_decoder = getattr(config, "is_decoder", False) or getattr(config, "causal", False)
    return not (is_decoder and type(config) in MODEL_FOR_CAUSAL_LM_MAPPING)


class Encoder(Network):
    """Every token sees all others, so nothing is replayed or patched. A text's `closing` tokens are added here."""

    is_causal = False

    def __init__(self, model: Any, tokenizer: Any, name: str, masking: str) -> None:
        if not type(model).__name__.endswith("ForMaskedLM"):
            raise InputError(f"A {type(model).__name__} has no language-model head. Load it with AutoModelForMaskedLM.")
        if getattr(tokenizer, "mask_token_id", None) is None or not tokenizer.is_fast:
            raise InputError(f"{name} is a masked model, so it needs a fast tokenizer that has a mask token.")
        self.model, self._tokenizer, self.name, self.masking = model, tokenizer, name, masking
        self.bridge, self._mirror, self.standing, self.parallel = None, None, (), False
        self.config, self.n_layers, self.d_model = (
            model.config,
            model.config.num_hidden_layers,
            model.config.hidden_size,
        )
        around = tokenizer(tokenizer.mask_token)["input_ids"]
        self.mask: int = tokenizer.mask_token_id
        self.opening, self.closing = (
            tuple(around[: around.index(self.mask)]),
            tuple(around[around.index(self.mask) + 1 :]),
        )
        if len(self.opening) != 1:
            raise InputError(f"The tokenizer of {name} does not start a text with one token, as BERT's does.")
        # RoBERTa's positions start after its padding token's.
        table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
        unused = 0 if getattr(table, "padding_idx", None) is None else table.padding_idx + 1  # type: ignore[union-attr]
        longest = min(tokenizer.model_max_length, getattr(self.config, "max_position_embeddings", 512) - unused)
        self.context = longest - len(self.closing)
        self.modules, self._values, self.jitter_seed = [], [], None
        self.weights = Weights()
        self.look()

    def closing_of(self, ids: Sequence[int]) -> tuple[int, ...]:
        """The tokens to add to ids that start as a text does, and lack its closing tokens."""
        is_open = tuple(ids[:1]) == self.opening and tuple(ids[len(ids) - len(self.closing) :]) != self.closing
        return self.closing if is_open else ()

    @property
    def tokenizer(self) -> Any:
        return self._tokenizer

    @property
    def embedding(self) -> nn.Module:
        return self.model.get_input_embeddings()

    @property
    def device(self) -> torch.device:
        weight = next(self.embedding.parameters())
        return torch.device("cpu") if weight.is_meta else weight.device

    @property
    def d_vocab(self) -> int:
        return self.config.vocab_size

    def plain_logits(self, ids: Int[Tensor, "text token"]) -> Float[Tensor, "text token vocab"]:
        return self.model(ids.to(self.device)).logits

    def _survey(self, found: list[nn.Module]) -> None:
        self.modules = self.own_modules = found
        self._survey_weights()
        lists = (own for own in self.model.base_model.modules() if isinstance(own, nn.ModuleList))
        blocks: Sequence[Any] = next((list(own) for own in lists if len(own) == self.n_layers), [None] * self.n_layers)
        # By place: the module, and whether the place is its input.
        self.places: dict[Place, tuple[nn.Module, bool]] = {}
        self.layers = [
            Layer(block, {}, {}, self._sites(index, block), [], [], None, None) for index, block in enumerate(blocks)
        ]

    def _sites(self, index: int, block: Any) -> dict[str, tuple[int, ...]]:
        """A block's last three projections are taken for attention's output and the MLP, if their sizes say so."""
        if block is None:
            return {}
        width, heads = self.d_model, self.config.num_attention_heads
        sites = {"resid_pre": (block, True, (width,)), "resid_post": (block, False, (width,))}
        last = [module for module in block.modules() if isinstance(module, nn.Linear)][-3:]
        sizes = [features(module) for module in last]
        if len(last) == 3 and sizes[0] == (width, width) and sizes[1][0] == sizes[2][1] == width != sizes[2][0]:
            sites |= {"attn_out": (last[0], False, (width,)), "mlp_out": (last[2], False, (width,))}
            sites |= {"head": (last[0], True, (heads, width // heads)), "neuron": (last[2], True, sizes[2][:1])}  # type: ignore[dict-item]
        self.places |= {(name, index): own[:2] for name, own in sites.items()}
        return {name: own[2] for name, own in sites.items()}

    def why_not(self, site: str, index: int) -> str:
        return " that can be read, as it is a masked model"


class Passes:
    """Batches of texts of one length. A `fast` one runs a copy of the modules, on the fastest kernels."""

    def __init__(self, encoder: Encoder, fast: bool) -> None:
        self.encoder = encoder
        self._copies = {} if fast else {module: module for module in encoder.modules}
        self._model = copied(encoder.model, self._copies)
        for module in self._copies.values() if fast else ():
            speed_up(module)

    @contextmanager
    def tapping(self, places: Sequence[Place]) -> Iterator[None]:
        """Around all batches that read these places, or ("logits", 0)."""
        encoder = self.encoder
        known = encoder.places | {("logits", 0): (encoder.model.get_output_embeddings(), True)}
        with encoder.evaluating(), ExitStack() as stack:
            for place in {*places, ("resid_pre", 0)} & set(known):
                if (module := self._copies.get(known[place][0])) is not None:
                    register = module.register_forward_pre_hook if known[place][1] else module.register_forward_hook
                    stack.enter_context(register(partial(_hook, place), with_kwargs=True))
            yield

    def _run(self, module: Any, tokens: Int[np.ndarray, "text token"], taps: dict[Place, Any]) -> Tensor:
        first = taps.get(("resid_pre", 0), lambda x: x)
        token = _TAPS.set(taps | {("resid_pre", 0): lambda x: first(self.encoder.jittering(x))})
        try:
            ids = torch.as_tensor(tokens, device=self.encoder.device)
            return module(input_ids=ids, attention_mask=torch.ones_like(ids))[0]
        finally:
            _TAPS.reset(token)

    def logits(self, tokens: Int[np.ndarray, "text token"], reads: Sequence[int]) -> Float[Tensor, "text vocab"]:
        """Give the logits at one position of each text.

        Only that is unembedded, unless a user's hook may be waiting for all.
        """
        taps = {} if self.encoder.is_hooked else {("logits", 0): lambda x: x[range(len(x)), list(reads)][:, None]}
        logits = self._run(self._model, tokens, taps)
        return (
            (logits[:, 0] if logits.shape[1] == 1 else logits[range(len(logits)), list(reads)])
            .float()
            .to(self.encoder.device)
        )

    def activations(self, tokens: Int[np.ndarray, "text token"], places: Sequence[Place]) -> dict[Place, Tensor]:
        """Each is `[text, token, ...]`. ("final", 0) is the encoder's output."""
        found: dict[Place, Tensor] = {}

        def keep(place: Place, x: Tensor) -> Tensor:
            if x.shape[:2] != tokens.shape:
                raise InputError(f"This model's {place[0]} is not one vector a token, so it cannot be read.")
            found[place] = (
                x.to(self.encoder.device).unflatten(2, self.encoder.layers[place[1]].shapes[place[0]]).clone()
            )
            return x

        final = self._run(self._model.base_model, tokens, {place: partial(keep, place) for place in places})
        return found | {("final", 0): final.to(self.encoder.device)}


def _hook(place: Place, module: nn.Module, arguments: tuple[Any, ...], named: dict[str, Any], *out: Any) -> Any:
    if (tap := _TAPS.get({}).get(place)) is None:
        return None
    if out:
        tap(out[0][0] if isinstance(out[0], tuple) else out[0])
        return None
    if arguments:
        return (tap(arguments[0]), *arguments[1:]), named
    return arguments, named | {"hidden_states": tap(named["hidden_states"])}
