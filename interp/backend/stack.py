"""A network as replay runs it: the embedding, the blocks and the unembedding."""

from functools import partial

import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.backend.blocks import Attention, Block, Rotation, norm_of
from interp.backend.lanes import stop_if_abandoned
from interp.backend.linear import Linear
from interp.backend.network import Network
from interp.backend.sites import Taps
from interp.backend.unembedding import Unembedding

FAMILIES = ("gpt2", "gpt_neox", "llama", "mistral", "gemma", "gemma2", "olmo2", "qwen2", "qwen3")


class Stack:
    """Raises NotImplementedError, with the reason, for a network that replay does not cover."""

    def __init__(self, network: Network) -> None:
        bridge, config = network.bridge, network.config
        if config.model_type not in FAMILIES:
            raise NotImplementedError(f"replay does not cover the {config.model_type} family")
        if (getattr(config, "rope_parameters", None) or {}).get("rope_type") in ("dynamic", "longrope"):
            raise NotImplementedError("its rotary positions depend on the text's length")
        if bridge.compatibility_mode:
            raise NotImplementedError("the bridge is in compatibility mode")
        if len({weight.device for weight in bridge.original_model.parameters()}) > 1:
            raise NotImplementedError("it is spread over several devices")
        if network.has_foreign_hooks():
            raise NotImplementedError("the bridge has hooks of its own, which replay would skip")
        self.blocks = [Block(network, layer) for layer in range(network.n_layers)]
        self.final_norm = norm_of(bridge, "ln_final")
        self.unembed = Unembedding(Linear.of(bridge.unembed), getattr(config, "final_logit_softcapping", None))
        self._tokens = bridge.embed.original_component
        self._positions = bridge.pos_embed.original_component if "pos_embed" in bridge._modules else None
        self._rotary = None
        if "rotary_emb" in bridge._modules:
            self._rotary = partial(bridge.rotary_emb.original_component, self.unembed.linear.weight)

    def embed(self, tokens: Int[Tensor, " row"], positions: Int[Tensor, " row"]) -> Float[Tensor, "row d_model"]:
        x = self._tokens(tokens)
        return (x if self._positions is None else x + self._positions(positions)).detach()

    def rotation(self, positions: Int[Tensor, " row"]) -> Rotation:
        if self._rotary is None:
            return None
        cos, sin = (part[0, :, None] for part in self._rotary(positions[None]))
        first, second = sin.chunk(2, dim=-1)
        # With the sign folded in here, rotating is one roll and one multiply-add.
        return cos, torch.cat([-first, second], dim=-1)

    def forward(
        self,
        x: Float[Tensor, "row d_model"],
        positions: Int[Tensor, " row"],
        attend: Attention,
        taps: Taps,
        first_layer: int = 0,
    ) -> Float[Tensor, "read d_model"]:
        rotation = self.rotation(positions)
        for block in self.blocks[first_layer:]:
            stop_if_abandoned()
            x = block.step(x, rotation, attend, taps)
        return self.final_norm(x)
