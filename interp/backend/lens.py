"""TransformerLens's logit lens."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from jaxtyping import Float
from torch import Tensor
from transformer_lens.tools.analysis.logit_lens import logit_readout

from interp.backend.network import Network
from interp.errors import InputError


@contextmanager
def _reading(network: Network) -> Iterator[None]:
    norm = getattr(network.bridge, "ln_final", network.bridge.unembed)
    if norm.original_component is None:
        raise InputError("The logit lens reads through a model's last norm, and this model has none.")
    with network.evaluating(), ExitStack() as stack:
        # The lens takes the norm and the unembedding to be on one device.
        if (weight := next(norm.parameters(), None)) is not None and not weight.is_meta:
            stack.enter_context(norm.register_forward_pre_hook(lambda _, inputs: inputs[0].to(weight.device)))
            stack.enter_context(norm.register_forward_hook(lambda _, __, out: out.to(network.bridge.W_U.device)))
        yield


def lens(network: Network, residuals: Float[Tensor, "*place d_model"], token: int | None) -> tuple[Tensor, ...]:
    """The top token, its probability, and then `token`'s and its rank."""
    with _reading(network):
        parts = [_top_and_own(_read(network, some, "probs"), token) for some in residuals.flatten(0, -2).split(128)]
    return tuple(map(torch.cat, zip(*parts, strict=True)))


def _read(network: Network, residuals: Float[Tensor, "place d_model"], kind: str) -> Float[Tensor, "place vocab"]:
    try:
        return logit_readout(network.bridge, residuals, return_type=kind, chunk_size=len(residuals)).values
    except ValueError as error:
        raise InputError(f"The logit lens is not available for this model: {error}") from error


def _top_and_own(probabilities: Float[Tensor, "place vocab"], token: int | None) -> tuple[Tensor, ...]:
    highest, top = probabilities.max(-1)
    if token is None:
        return top, highest
    own = probabilities[:, token].clone()
    return top, highest, own, (probabilities > own[:, None]).sum(-1) + 1


@torch.no_grad()
def promoted(network: Network, directions: Float[Tensor, "place d_model"], count: int) -> list[list[int]]:
    """The tokens that each direction of the stream raises most. Against its opposite, every bias cancels."""
    with _reading(network):
        logits = [_read(network, (sign * directions).to(network.device, network.dtype), "logits") for sign in (1, -1)]
    return (logits[0] - logits[1]).topk(count).indices.tolist()
