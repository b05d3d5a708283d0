"""The forward pass of a masked model or an encoder-decoder, with taps, on texts of one length.

A plain pass hooks the user's own modules while a batch runs. A *fast* pass runs a copy that shares their weights, and
differs in three ways:

1. Only the first `embedded` texts of a batch start from their embeddings. Taps add the others to the residual stream
   at a later block, so a block runs only the texts that have joined.
2. After a masked model's last attention, only the rows that are needed are computed.
3. It gives what the unembedding reads, and not the logits.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers import DynamicCache, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from interp.backend.anatomy import Port
from interp.backend.encoders.attention import can_be_watched, use_our_attention, using_our_attention, watching
from interp.backend.lanes import stop_if_abandoned
from interp.backend.linear import Linear, speed_up
from interp.backend.modules import all_of, copied
from interp.backend.relevance import follow_rules, following_rules
from interp.backend.sites import is_pattern
from interp.backend.taps import FINAL, Location, PassStopped, Tap, Taps, apply_taps, chained, with_stream
from interp.backend.unembedding import Unembedding
from interp.errors import InputError

if TYPE_CHECKING:
    from interp.backend.encoders.network import EncoderNetwork, Tower

Texts = Int[np.ndarray, "text token"]
Rows = Int[np.ndarray, " read"]
Stream = Float[Tensor, "text token d_model"]
Forward = Callable[..., Any]
# What the unembedding reads, and what it gives.
UNEMBEDDED: Location = ("unembedded", 0)
LOGITS: Location = ("logits", 0)


@dataclass
class _State:
    """One tower's part of the batch that this thread is running."""

    tower: "Tower"
    taps: Taps
    n_texts: int
    n_tokens: int
    embedded: int
    # The rows that are read, and those that must come out right. None stands for all.
    reads: Rows | None
    needed: Rows | None
    block_input: Tensor | None = None
    # What the tower's blocks return besides the stream, such as T5's position biases.
    other_outputs: tuple[Any, ...] | None = None
    unembedded: Tensor | None = None
    locations: set[Location] = field(default_factory=set)


_STATE: ContextVar[_State] = ContextVar("state of an encoder's pass")


class EncoderPass:
    def __init__(self, network: "EncoderNetwork", fast: bool) -> None:
        self.network, self.is_fast = network, fast
        self.is_thread_safe = fast and not (network.is_quantised or network.is_offloaded)
        self._may_fuse = network.config._attn_implementation == "sdpa"
        self._copies = {} if fast else {module: module for module in network.modules}
        configs: dict[int, Any] = {}
        self._model = copied(network.model, self._copies, configs)
        self._patterns = {
            self._copies[module]: (tower.prefix + site, layer)
            for tower in network.towers
            for layer, block in enumerate(tower.blocks)
            for module, site in block.patterns.items()
        }
        if fast:
            self._prepare_copy(list(configs.values()))

    def _prepare_copy(self, configs: Sequence[Any]) -> None:
        """The copy keeps its hooks, so that threads can share it."""
        network = self.network
        if can_be_watched(network.model):
            use_our_attention(configs)
        for module in self._copies.values():
            speed_up(module)
            follow_rules(module)
        for tower in network.towers:
            for block in tower.blocks:
                _wrap(self._copies[block.module], partial(_run_joined_texts, block.returns_tuple))
            self._add_hooks(tower, None)
        if network.kind == "masked":
            for module in network.towers[0].blocks[-1].after_attention:
                _wrap(self._copies[module], _run_needed_rows)

    def _add_hooks(self, tower: "Tower", locations: set[Location] | None) -> list[RemovableHandle]:
        """Hook the modules at these locations of the tower, or with None at all of them."""
        ports = {FINAL: Port(tower.module, "out")}
        for layer, block in enumerate(tower.blocks):
            ports |= {(tower.prefix + site, layer): port for site, port in block.ports.items()}
        if tower is self.network.towers[-1] and (head := self.network.model.get_output_embeddings()) is not None:
            ports |= {UNEMBEDDED: Port(head, "in"), LOGITS: Port(head, "out")}
        handles = []
        for location, port in ports.items():
            if locations is None or location in locations:
                module, action = self._copies[port.component], partial(self._act, tower, location, port)
                if port.side == "in":
                    handles.append(module.register_forward_pre_hook(partial(_at_input, action), with_kwargs=True))
                else:
                    handles.append(module.register_forward_hook(partial(_at_output, action)))
        return handles

    def _act(self, tower: "Tower", location: Location, port: Port, x: Float[Tensor, "text token width"]) -> Tensor:
        """Do at one port what this thread's batch asks for. Two towers may share their embedding's module."""
        state = _STATE.get()
        if state.tower is not tower or location not in state.locations:
            return x
        if location == UNEMBEDDED:
            return self._keep_read_rows(state, x)
        site, layer = location
        tap: Tap = partial(apply_taps, state.taps, site, layer)
        if location == LOGITS:
            return tap(x)
        if x.ndim != 3 or x.shape[1] != state.n_tokens:
            raise InputError(f"This model's {site} is not one vector a token, so it cannot be read.")
        kind, middle = site.removeprefix(tower.prefix), (f"{tower.prefix}resid_mid", layer)
        if kind == "resid_pre" and layer == 0 and state.embedded < len(x):
            x = x[: state.embedded]
        if kind == "attn_out" and middle in state.taps and "resid_mid" not in tower.blocks[layer].ports:
            assert state.block_input is not None
            tap = partial(with_stream, tap, partial(apply_taps, state.taps, *middle), state.block_input)

        columns = None if port.columns is None else port.columns.to(x.device)
        rows = (x if columns is None else x.index_select(2, columns)).flatten(0, 1)
        if location != FINAL:
            rows = rows.unflatten(1, tower.blocks[layer].shapes[kind])
        tapped = tap(rows)
        if kind == "resid_pre":
            state.block_input = tapped
        if tapped is rows:
            return x
        tapped = tapped.flatten(1).unflatten(0, (-1, state.n_tokens))
        return tapped if columns is None else x.index_copy(2, columns, tapped)

    def _keep_read_rows(self, state: _State, x: Stream) -> Tensor:
        assert state.reads is not None
        rows = x.flatten(0, 1).index_select(0, torch.as_tensor(state.reads, device=x.device))
        if self.is_fast:
            state.unembedded = rows
            raise PassStopped
        return rows[None]

    @contextmanager
    def _running(
        self,
        tower: "Tower",
        texts: Texts,
        taps: Taps,
        embedded: int | None = None,
        reads: Rows | None = None,
        needed: Rows | None = None,
    ) -> Iterator[_State]:
        network = self.network
        taps = network.after_standing(taps)
        first = f"{tower.prefix}resid_pre", 0
        if network.jitter_seed is not None:
            taps = chained({first: [network.with_jitter]}, taps)
        n_texts, n_tokens = texts.shape
        state = _State(tower, taps, n_texts, n_tokens, n_texts if embedded is None else embedded, reads, needed)
        state.locations = {first, *taps}
        for site, layer in taps:
            if site == f"{tower.prefix}resid_mid":
                state.locations |= {(f"{tower.prefix}{kind}", layer) for kind in ("resid_pre", "attn_out")}
        # Only what is read is unembedded, unless a user's hook may be waiting for all of it.
        if reads is not None and not network.is_hooked:
            state.locations.add(UNEMBEDDED)

        def pattern_tap(module: nn.Module, *_: Tensor) -> Tap | None:
            location = self._patterns.get(module)
            return partial(apply_taps, taps, *location) if location and location in taps else None

        with ExitStack() as stack:
            stack.callback(_STATE.reset, _STATE.set(state))
            stack.enter_context(watching(pattern_tap, self._may_fuse))
            if not self.is_fast:
                stack.enter_context(network.evaluating())
                stack.enter_context(following_rules(network))
                stack.enter_context(all_of(self._add_hooks(tower, state.locations)))
                if any(is_pattern(site) for site, _ in taps):
                    stack.enter_context(using_our_attention(network.modules))
            yield state

    def _ids(self, texts: Texts) -> Int[Tensor, "text token"]:
        return torch.as_tensor(texts, device=self.network.device)

    def __call__(self, tokens: Texts, taps: Taps, reads: Rows) -> Float[Tensor, "read output"]:
        """Run whole texts. An encoder-decoder's are its decoder's text as well as its input."""
        if self.network.kind == "masked":
            return self.fill(tokens, taps, reads)
        return self.decode(tokens, self.encode(tokens, taps), taps, reads)

    def encode(self, texts: Texts, taps: Taps, embedded: int | None = None, needed: Rows | None = None) -> Stream:
        """Run the encoder, without a masked model's head, and give its output."""
        tower, ids = self.network.towers[0], self._ids(texts)
        with self._running(tower, texts, taps, embedded, needed=needed):
            return self._copies[tower.module](input_ids=ids, attention_mask=torch.ones_like(ids))[0]

    def fill(
        self, texts: Texts, taps: Taps, reads: Rows, embedded: int | None = None, needed: Rows | None = None
    ) -> Float[Tensor, "read output"]:
        """Run a masked model with its head, and give the outputs at the rows `reads`."""
        ids, out = self._ids(texts), None
        with self._running(self.network.towers[0], texts, taps, embedded, reads, needed) as state, self._until_read():
            out = self._model(input_ids=ids, attention_mask=torch.ones_like(ids))
        return self._outputs(state, out)

    def decode(
        self,
        texts: Texts,
        encoded: Stream,
        taps: Taps,
        reads: Rows,
        embedded: int | None = None,
        cache: Any = None,
    ) -> Float[Tensor, "read output"]:
        """Run the decoder, where text i attends to `encoded[i]`, and give the outputs at the rows `reads`.

        With transformers' `cache` of keys and values, the texts go on from the tokens in it, and are added to it.
        """
        inputs = {"encoder_outputs": BaseModelOutput(encoded), "past_key_values": cache, "use_cache": cache is not None}
        out = None
        with self._running(self.network.towers[-1], texts, taps, embedded, reads) as state, self._until_read():
            out = self._model(decoder_input_ids=self._ids(texts), **inputs)
        return self._outputs(state, out)

    @contextmanager
    def _until_read(self) -> Iterator[None]:
        """End a fast pass at the unembedding. A pass that a tap has stopped before that stays stopped."""
        try:
            yield
        except PassStopped:
            if _STATE.get().unembedded is None:
                raise

    def _outputs(self, state: _State, out: Any) -> Float[Tensor, "read output"]:
        if state.unembedded is not None:
            return state.unembedded.to(self.network.device)
        if self.is_fast:
            raise NotImplementedError("it does not call its unembedding")
        assert state.reads is not None
        logits = out.logits.flatten(0, 1)
        if len(logits) == state.n_texts * state.n_tokens:
            logits = logits[state.reads.tolist()]
        return logits.float().to(self.network.device)


def empty_cache() -> Any:
    """Make a `cache` for `EncoderPass.decode`."""
    return EncoderDecoderCache(DynamicCache(), DynamicCache())


def unembedding_of(network: "EncoderNetwork") -> Unembedding:
    """Give the last multiply of the model, with any bias that the model adds after it, as BART does."""
    head = network.model.get_output_embeddings()
    if head is None:
        raise NotImplementedError("it has no unembedding of its own")
    linear = Linear.from_module(head, network.dtype, network.device)
    with network.unhooked():
        tokens = np.array([[*network.opening, *network.closing, 0]])
        added = network.forward_pass()(tokens, {LOGITS: [torch.zeros_like]}, np.arange(1))[0]
    if added.any():
        added = added.to(linear.weight)
        linear = Linear(linear.weight, added if linear.bias is None else linear.bias + added)
    return Unembedding(linear)


def _wrap(module: nn.Module, wrapper: Forward) -> None:
    vars(module)["forward"] = partial(wrapper, module.forward)


def _run_joined_texts(returns_tuple: bool, forward: Forward, *arguments: Any, **named: Any) -> Any:
    """Run a block on the texts that have joined. Its other arguments, such as masks, are cut to match."""
    stop_if_abandoned()
    state = _STATE.get()
    stream, *rest = arguments or [named.pop("hidden_states")]
    if len(stream) == state.n_texts:
        return forward(stream, *rest, **named)

    def run(texts: Stream) -> Any:
        def cut(argument: Any) -> Any:
            has_a_row_each = isinstance(argument, Tensor) and argument.ndim > 2 and len(argument) == state.n_texts
            return argument[: len(texts)] if has_a_row_each else argument

        return forward(texts, *map(cut, rest), **{name: cut(value) for name, value in named.items()})

    if len(stream):
        return run(stream)
    if not returns_tuple:
        return stream
    if state.other_outputs is None:
        # Later blocks may need what the first one returns, so that is run on a text of zeros, with no taps.
        before = _STATE.set(_State(state.tower, {}, 1, state.n_tokens, 1, None, None))
        try:
            with watching(lambda *_: None, may_fuse=False):
                state.other_outputs = tuple(run(stream.new_zeros(1, *stream.shape[1:]))[1:])
        finally:
            _STATE.reset(before)
    return (stream, *state.other_outputs)


def _run_needed_rows(forward: Forward, x: Float[Tensor, "text token in"]) -> Float[Tensor, "text token out"]:
    """Run a projection on the needed rows. The others get zeros."""
    needed, rows = _STATE.get().needed, x.flatten(0, -2)
    if needed is None or not len(needed := needed[needed < len(rows)]) or len(needed) == len(rows):
        return forward(x)
    index = torch.as_tensor(needed, device=x.device)
    computed = forward(rows.index_select(0, index))
    padded = computed.new_zeros(len(rows), computed.shape[1]).index_copy_(0, index.to(computed.device), computed)
    return padded.unflatten(0, x.shape[:-1])


def _at_input(action: Tap, module: nn.Module, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
    if arguments:
        return (action(arguments[0]), *arguments[1:]), named
    return arguments, named | {"hidden_states": action(named["hidden_states"])}


def _at_output(action: Tap, module: nn.Module, arguments: tuple[Any, ...], out: Any) -> Any:
    if isinstance(out, Tensor):
        return action(out)
    changed = action(out[0])
    return None if changed is out[0] else (changed, *out[1:])
