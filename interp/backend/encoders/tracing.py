"""Where the sites of an encoder or its decoder lie, found by watching a short text go through the model.

No family is named. A block is read off the order in which it calls its projections (Q, K, V, O, up and down) and its
attention:

    Q K V attention O     [Q K V attention O]     up down
    self-attention        cross-attention         the MLP

The values that pass between them then show where the norms are, and whether the residual stream is a plain sum.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from interp.backend.anatomy import Port, Shapes
from interp.backend.encoders.attention import can_be_watched, use_our_attention, watching
from interp.backend.linear import features
from interp.backend.modules import copied


class _Call(NamedTuple):
    """One call of a module. For attention, `input` is its queries and `output` its values."""

    module: nn.Module
    input: Tensor
    output: Tensor
    is_attention: bool = False

    @property
    def is_projection(self) -> bool:
        return not self.is_attention and features(self.module) is not None


@dataclass
class Block:
    """What is known of one block. Its sites are named without "encoder.".

    Attributes:
        ports: where each site is tapped. A pattern has none, and nor has a `resid_mid` that no module gives.
        patterns: by attention module, the site of its pattern.
        norms: if the stream is a plain sum, the norm through which each of "attn_in", "cross_in" and "mlp_in" reads it.
        after_attention: the projections that follow its last attention, and so treat each token alone.
        returns_tuple: whether it returns more than the residual stream.
    """

    module: nn.Module
    ports: dict[str, Port]
    shapes: Shapes
    returns_tuple: bool
    patterns: dict[nn.Module, str] = field(default_factory=dict)
    norms: dict[str, nn.Module] = field(default_factory=dict)
    after_attention: Sequence[nn.Module] = ()


@torch.inference_mode(False)
@torch.no_grad()
def trace(model: nn.Module, blocks: Sequence[nn.Module], run: Callable[[Any], object]) -> tuple[list[Block], list[Any]]:
    """Describe the blocks. `run` is given a copy of the model, and must run a short text through it.

    Also give, for each block, the first module outside the blocks that read its output, or None.
    """
    copies: dict[nn.Module, nn.Module] = {}
    configs: dict[int, Any] = {}
    copy = copied(model, copies, configs)
    originals = {twin: module for module, twin in copies.items()}
    calls: list[_Call] = []
    # By block: the number of its first call, its input, and what it returned.
    seen: dict[nn.Module, tuple[int, Tensor]] = {}
    ended: dict[nn.Module, tuple[int, Any]] = {}

    def note_call(module: nn.Module, arguments: tuple[Any, ...], out: Any) -> None:
        if arguments and isinstance(arguments[0], Tensor) and isinstance(out, Tensor):
            calls.append(_Call(originals[module], arguments[0], out))

    def note_attention(module: nn.Module, query: Tensor, key: Tensor, value: Tensor) -> None:
        calls.append(_Call(originals[module], query, value, is_attention=True))

    def note_start(module: nn.Module, arguments: tuple[Any, ...], named: dict[str, Any]) -> None:
        seen[originals[module]] = len(calls), arguments[0] if arguments else named["hidden_states"]

    def note_end(module: nn.Module, arguments: tuple[Any, ...], out: Any) -> None:
        ended[originals[module]] = len(calls), out

    for module in dict.fromkeys(_smallest_parts(copy)):
        module.register_forward_hook(note_call)
    for block in blocks:
        copies[block].register_forward_pre_hook(note_start, with_kwargs=True)
        copies[block].register_forward_hook(note_end)
    if can_be_watched(model):
        use_our_attention(configs.values())
    with watching(note_attention, may_fuse=False):
        run(copy)

    described, readers = [], []
    for block in blocks:
        (start, incoming), (stop, out) = seen[block], ended[block]
        outgoing = out if isinstance(out, Tensor) else out[0]
        described.append(_describe(block, calls[start:stop], incoming, outgoing, not isinstance(out, Tensor)))
        readers.append(_norm_of(outgoing, calls[stop:]))
    return described, readers


def _smallest_parts(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the modules that have no others in them. A projection counts as one, even with an adapter inside."""
    if features(module) or not module._modules:
        yield module
        return
    for child in module.children():
        yield from _smallest_parts(child)


def _agree(found: Tensor, expected: Tensor) -> bool:
    if found.shape != expected.shape:
        return False
    share = 1e-4 if found.dtype == expected.dtype == torch.float32 else 0.02
    return bool((found.float() - expected.float().to(found.device)).norm() <= share * expected.float().norm())


def _norm_of(stream: Tensor, calls: Sequence[_Call]) -> nn.Module | None:
    """Find the first module that is given this stream and is no projection. Dropout, which does nothing, is skipped."""
    for call in calls:
        is_norm = not call.is_attention and not call.is_projection and call.output is not call.input
        if is_norm and _agree(call.input, stream):
            return call.module
    return None


def _describe(block: nn.Module, calls: Sequence[_Call], incoming: Tensor, outgoing: Tensor, is_tuple: bool) -> Block:
    width = incoming.shape[-1]
    ports = {"resid_pre": Port(block, "in"), "resid_post": Port(block, "out")}
    found = Block(block, ports, dict.fromkeys(ports, (width,)), is_tuple)
    steps = [call for call in calls if call.is_attention or call.is_projection]
    attentions = [number for number, step in enumerate(steps) if step.is_attention]
    # Where attention cannot be watched, its output is taken to be the projection before the MLP's two.
    outputs = [number + 1 for number in attentions] or [len(steps) - 3]
    if outputs[0] < 0 or len(outputs) > 2 or len(steps) < outputs[-1] + 3:
        return found
    # By site, the calls whose outputs are added to the residual stream.
    added = dict(zip(("attn_out", "cross_out"), (steps[number] for number in outputs), strict=False))
    added["mlp_out"] = steps[-1]
    if any(call.output.shape != incoming.shape for call in added.values()):
        return found
    after_attention = incoming + added["attn_out"].output.to(incoming.device)
    next_norm = _norm_of(after_attention, calls)
    if next_norm is None:
        # Something more happens to attention's output before it joins the stream.
        return found

    inner_sites = [*["head", "cross_head"][: len(outputs)], "neuron"]
    for (site, call), inner in zip(added.items(), inner_sites, strict=True):
        ports |= {inner: Port(call.module, "in"), site: Port(call.module, "out")}
        found.shapes |= {inner: (call.input.shape[-1],), site: (width,)}
    found.shapes["resid_mid"] = (width,)
    found.after_attention = [step.module for step in steps[outputs[-1] :]]
    for number, (pattern, head) in zip(
        attentions, (("pattern", "head"), ("cross_pattern", "cross_head")), strict=False
    ):
        attention = steps[number]
        n_heads = attention.input.shape[1]
        found.patterns[attention.module] = pattern
        found.shapes |= {pattern: (n_heads,), head: (n_heads, attention.output.shape[-1])}
    if attentions:
        _add_queries_keys_and_values(found, steps[: attentions[0]], steps[attentions[0]])
    if _agree(incoming + sum(call.output.to(incoming.device) for call in added.values()), outgoing):
        _add_readers_of_sum(found, calls, steps, incoming, added, outputs)
    else:
        ports["resid_mid"] = Port(next_norm, "out")
    return found


def _add_queries_keys_and_values(found: Block, projections: Sequence[_Call], attention: _Call) -> None:
    """They are three projections, or the thirds of one. Any rotation by position comes after them, as in a decoder."""
    n_heads, d_head = attention.input.shape[1], attention.input.shape[-1]
    values = attention.output.transpose(1, 2).flatten(2)
    if len(projections) == 1:
        thirds = torch.arange(projections[0].output.shape[-1], device="cpu").tensor_split(3)
        ports = [Port(projections[0].module, "out", columns=columns) for columns in thirds]
        outputs = list(projections[0].output.tensor_split(3, dim=-1))
    else:
        ports, outputs = [Port(call.module, "out") for call in projections], [call.output for call in projections]
    queries = attention.input.transpose(1, 2).flatten(2)
    if len(ports) != 3 or not _agree(outputs[2], values) or _agree(outputs[1], queries):
        return
    for site, port, output in zip("qkv", ports, outputs, strict=True):
        found.ports[site] = port
        found.shapes[site] = (n_heads if site == "q" else output.shape[-1] // d_head, d_head)


def _add_readers_of_sum(
    found: Block,
    calls: Sequence[_Call],
    steps: Sequence[_Call],
    stream: Tensor,
    added: Mapping[str, _Call],
    outputs: Sequence[int],
) -> None:
    """Find the norm through which each sublayer reads the stream. Its output is the site "attn_in", "cross_in" or
    "mlp_in". ModernBERT's first attention has a module there that does nothing, which serves as well.
    """
    firsts = [steps[0], *(steps[number + 1] for number in outputs)]
    for (site, call), first in zip(added.items(), firsts, strict=True):
        gives_input = partial(_gives, stream, first.input)
        if norm := next((call.module for call in filter(gives_input, calls)), None):
            name = site.replace("_out", "_in")
            found.norms[name], found.ports[name] = norm, Port(norm, "out")
            found.shapes[name] = found.shapes["resid_pre"]
        stream = stream + call.output.to(stream.device)


def _gives(stream: Tensor, read: Tensor, call: _Call) -> bool:
    return call.output is read and not call.is_attention and _agree(call.input, stream)
