"""A bridge seen as sites: which ones it has, and whole passes through its hook points."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from transformer_lens.tools.analysis.logit_lens import logit_readout

from interp.backend.sites import HOOKS, WITH_UNITS, Site, Taps, apply_taps
from interp.errors import InputError

INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Network:
    def __init__(self, bridge: Any) -> None:
        self.bridge = bridge
        self.config = bridge.original_model.config.get_text_config()
        self.points = dict(bridge.hook_dict)
        if "blocks.0.hook_resid_pre" not in self.points or not bridge.original_model.can_generate():
            raise InputError(f"{bridge.cfg.model_name} is not a decoder-only language model.")
        self.name: str = bridge.cfg.model_name
        self.n_layers: int = bridge.cfg.n_layers
        self.n_heads: int = bridge.cfg.n_heads
        self.n_kv_heads: int = bridge.cfg.n_key_value_heads or self.n_heads
        self.d_model: int = bridge.cfg.d_model
        self.d_mlp: int = bridge.cfg.d_mlp
        self.context: int = bridge.cfg.n_ctx
        self.parallel = bool(bridge.cfg.parallel_attn_mlp)

    @property
    def device(self) -> torch.device:
        return torch.device(self.bridge.cfg.device)

    @property
    def dtype(self) -> torch.dtype:
        return self.bridge.embed.original_component.weight.dtype

    def units(self, site: str) -> int | None:
        counts = {"k": self.n_kv_heads, "v": self.n_kv_heads, "neuron": self.d_mlp}
        return counts.get(site, self.n_heads) if site in WITH_UNITS else None

    def hook_name(self, site: str, layer: int) -> str | None:
        if site == "final":
            return "unembed.hook_in"
        names = [f"blocks.{layer}.{HOOKS[site]}"]
        if site == "attn_out":
            names.append(f"blocks.{layer}.linear_attn.hook_out")
        return next((name for name in names if name in self.points), None)

    def layers_with(self, site: str) -> list[int]:
        return [layer for layer in range(self.n_layers) if self.hook_name(site, layer)]

    def require(self, site: Site) -> None:
        if site.layer >= self.n_layers:
            raise InputError(f"Layer {site.layer} is out of range: layers go from 0 to {self.n_layers - 1}.")
        if site.name == "resid_mid" and self.parallel:
            raise InputError(
                "This model has no resid_mid: its attention and MLP read the same input in parallel. "
                "Use resid_pre or resid_post."
            )
        if not self.hook_name(site.name, site.layer):
            linear = f"blocks.{site.layer}.linear_attn.hook_out" in self.points
            raise InputError(
                f"Layer {site.layer} has no {site.name}{', as it uses linear attention' if linear else ''}. "
                f"Layers that have it: {self.layers_with(site.name) or 'none'}."
            )
        units = self.units(site.name) or 0
        if site.unit is not None and site.unit >= units:
            raise InputError(f"Unit {site.unit} is out of range: {site.name} has units 0 to {units - 1}.")

    @torch.no_grad()
    def embedding_spread(self) -> float:
        """The standard deviation of the token embeddings, over about 4,000 evenly spaced tokens."""
        size = self.bridge.cfg.d_vocab
        return (
            self.bridge.embed.original_component(torch.arange(0, size, size // 4096 + 1, device=self.device))
            .float()
            .std()
            .item()
        )

    @torch.inference_mode(False)
    @torch.enable_grad()
    def require_gradients(self) -> None:
        """A layer that passes no gradient back would leave part of every estimate out, and raise nothing."""
        layers = [module for module in self.bridge.original_model.modules() if isinstance(module, torch.nn.Linear)]
        if any(layer.weight.is_inference() for layer in layers):
            raise InputError(
                "This model was made under torch.inference_mode(), so it has no gradients. Load it outside."
            )
        for kind, layer in {type(layer): layer for layer in layers if type(layer) is not torch.nn.Linear}.items():
            x = torch.ones(1, 2, layer.in_features, dtype=self.dtype, device=layer.weight.device, requires_grad=True)
            out = layer(x)
            if (
                not out.requires_grad
                or (back := torch.autograd.grad(out.sum(), x, allow_unused=True)[0]) is None
                or not back.any()
            ):
                raise InputError(f'This model\'s {kind.__name__} layers give no gradients here. Use method="exact".')

    def has_foreign_hooks(self) -> bool:
        return any(point.fwd_hooks for point in self.points.values())

    def stamp(self) -> tuple[object, ...]:
        """Changes when a weight is replaced or edited in place, or a hook is added or removed."""
        weights = [
            (weight.data_ptr(), weight.is_inference() or weight._version)
            for weight in self.bridge.original_model.parameters()
        ]
        return *weights, *(id(hook) for point in self.points.values() for hook in point.fwd_hooks)

    def fingerprint(self) -> str:
        """Tells checkpoints apart by a thousand evenly spaced values from each weight."""
        digest = hashlib.sha256()
        for weight in self.bridge.original_model.parameters():
            if not weight.is_meta:
                flat = (weight if weight.is_contiguous() else weight.mT).detach().reshape(-1)
                digest.update(flat[:: len(flat) // 1000 + 1].float().cpu().numpy().tobytes())
        return digest.hexdigest()[:16]

    def checksum(self) -> str:
        """From the exact sums of every weight's bits along each axis, which are the same on any device."""
        digest = hashlib.sha256()
        for weight in self.bridge.original_model.parameters():
            if not weight.is_meta:
                bits = torch.atleast_2d(weight.data.view(INTEGERS[weight.element_size()]))
                for axis in (-1, -2):
                    digest.update(bits.sum(axis, dtype=bits.dtype).cpu().numpy().tobytes())
        return digest.hexdigest()[:16]

    @contextmanager
    def jittered(self, seed: int) -> Iterator[None]:
        """Move each coordinate of the token embeddings up or down by its last digit."""
        embedding = self.bridge.embed.original_component
        signs = torch.randint(2, embedding.weight.shape[1:], generator=torch.Generator().manual_seed(seed)) * 2 - 1
        factors = 1 + signs * torch.finfo(self.dtype).eps
        with embedding.register_forward_hook(lambda module, inputs, x: x * factors.to(x)):
            yield

    def logits(self, tokens: Sequence[int], taps: Taps) -> Float[Tensor, "token vocab"]:
        """One whole pass over one text. A tap's key may also be (a hook's own name, 0)."""
        streams: dict[int, Tensor] = {}
        fired = set()

        def tap(site: str, layer: int, activation: Tensor) -> Tensor:
            fired.add((site, layer))
            return apply_taps(taps, site, layer, activation)

        def hook(activation: Tensor, hook: object, site: str, layer: int) -> Tensor:
            out = self._in_site_layout(site, activation[0], partial(tap, site, layer))
            if site == "resid_pre":
                streams[layer] = out
            if site == "attn_out" and ("resid_mid", layer) in taps:
                # hook_resid_mid only feeds the MLP, so the stream is changed through what attention adds.
                mid = streams[layer] + out
                out = out + (tap("resid_mid", layer, mid) - mid)
            return out[None]

        places = {place for place in taps if place[0] != "resid_mid"}
        places |= {(s, layer) for site, layer in taps if site == "resid_mid" for s in ("resid_pre", "attn_out")}
        hooks = [
            (site if site in self.points else self.hook_name(site, layer), partial(hook, site=site, layer=layer))
            for site, layer in sorted(places)
        ]
        with self._evaluating():
            logits = self.bridge.run_with_hooks(torch.tensor([tokens], device=self.device), fwd_hooks=hooks)
        if silent := set(taps) - fired:
            raise InputError(f"This model never ran the hook at {sorted(silent)[0]}, so it has no effect.")
        return logits[0].float().to(self.device)

    def lens(self, residuals: Float[Tensor, "*place d_model"], token: int | None) -> tuple[Tensor, ...]:
        """TransformerLens's logit lens: the top token, its probability, and then `token`'s and its rank."""
        with self._evaluating():
            parts = [
                _top_and_own(logit_readout(self.bridge, some, return_type="probs", chunk_size=len(some)).values, token)
                for some in residuals.flatten(0, -2).split(128)
            ]
        return tuple(map(torch.cat, zip(*parts, strict=True)))

    def _in_site_layout(self, site: str, activation: Tensor, tap: Callable[[Tensor], Tensor]) -> Tensor:
        if site == "pattern":
            return tap(activation.transpose(0, 1)).transpose(0, 1)
        if site == "q" and activation.shape[1] == 2 * self.n_heads:
            # Gated attention puts each head's gate after its query.
            return torch.stack([tap(activation[:, ::2]), activation[:, 1::2]], dim=2).flatten(1, 2)
        return tap(activation)

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        training = {m for root in (self.bridge, self.bridge.original_model) for m in root.modules() if m.training}
        for module in training:
            module.training = False
        try:
            yield
        finally:
            for module in training:
                module.training = True


def _top_and_own(probabilities: Float[Tensor, "place vocab"], token: int | None) -> tuple[Tensor, ...]:
    highest, top = probabilities.max(-1)
    if token is None:
        return top, highest
    own = probabilities[:, token].clone()
    return top, highest, own, (probabilities > own[:, None]).sum(-1) + 1
