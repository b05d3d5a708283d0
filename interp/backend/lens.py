"""TransformerLens's logit lens."""

import torch
from jaxtyping import Float
from torch import Tensor
from transformer_lens.tools.analysis.logit_lens import logit_readout

from interp.backend.network import Network


def lens(network: Network, residuals: Float[Tensor, "*place d_model"], token: int | None) -> tuple[Tensor, ...]:
    """The top token, its probability, and then `token`'s and its rank."""
    norm = getattr(network.bridge, "ln_final", network.bridge.unembed)
    # The bridge's norms do not send for their input, as the model's own modules do.
    if (weight := next(norm.parameters(), None)) is not None and not weight.is_meta:
        residuals = residuals.to(weight.device)
    with network.evaluating():
        parts = [
            _top_and_own(logit_readout(network.bridge, some, return_type="probs", chunk_size=len(some)).values, token)
            for some in residuals.flatten(0, -2).split(128)
        ]
    return tuple(map(torch.cat, zip(*parts, strict=True)))


def _top_and_own(probabilities: Float[Tensor, "place vocab"], token: int | None) -> tuple[Tensor, ...]:
    highest, top = probabilities.max(-1)
    if token is None:
        return top, highest
    own = probabilities[:, token].clone()
    return top, highest, own, (probabilities > own[:, None]).sum(-1) + 1
