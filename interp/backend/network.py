"""A bridge seen as sites: which ones it has, and whether anything about it has changed."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from transformer_lens.hook_points import HookPoint

from interp.backend import modules
from interp.backend.anatomy import Layer, layer_of
from interp.backend.bases import Coder
from interp.backend.joints import Columns, Joint
from interp.backend.mirror import Mirror
from interp.backend.sites import WITH_UNITS, Site
from interp.backend.taps import Tap, Taps
from interp.backend.weights import Memory, Weights, tensors_of
from interp.errors import InputError


class Standing(NamedTuple):
    """An edit that belongs to a model. `described` is what a saved result records of it."""

    site: Site
    tap: Tap
    described: Mapping[str, object]

    @property
    def is_users_code(self) -> bool:
        return "function" in self.described or isinstance(self.site.basis, Coder)


class Network:
    """`mirror` follows the model in memory that the bridge was made from, if there is one.

    The `standing` edits are made at every token of every pass, before any other.
    """

    is_causal = True

    def __init__(
        self,
        bridge: Any,
        mirror: Mirror | None = None,
        standing: Sequence[Standing] = (),
        weights: Weights | None = None,
    ) -> None:
        self.standing, self.weights = tuple(standing), weights or Weights()
        self.bridge, self.model, self._mirror = bridge, bridge.original_model, mirror
        self.config = self.model.config.get_text_config()
        self.name: str = bridge.cfg.model_name
        if "blocks.0.hook_resid_pre" not in bridge.hook_dict or not self.model.can_generate():
            raise InputError(f"{self.name} is not a decoder-only language model. Load a masked one by its name.")
        self.n_layers = len(bridge.blocks)
        self.d_model: int = bridge.cfg.d_model
        self.context: int = bridge.cfg.n_ctx
        self.parallel = bool(bridge.cfg.parallel_attn_mlp)
        self.modules: list[nn.Module] = []
        self._values: list[object] = []
        self.jitter_seed: int | None = None
        self.look(read_weights=False)

    def with_standing(self, more: Sequence[Standing]) -> "Network":
        """Another view of the same weights."""
        return Network(self.bridge, self._mirror, (*self.standing, *more), self.weights)

    def after_standing(self, taps: Taps) -> Taps:
        found: dict[tuple[str, int], list[Tap]] = {}
        for site, tap, _ in self.standing:
            found.setdefault((site.name, site.layer), []).append(tap)
        return {**taps, **{place: [*own, *taps.get(place, ())] for place, own in found.items()}}

    def hand_out(self) -> None:
        """Note that the user can hold the weights, so that they are read at each look."""
        if self.weights.first_setup is None:
            self.weights.are_held = True
            self._read_weights()
            self.weights.first_setup = self._setup()

    @property
    def is_set_up_as_loaded(self) -> bool:
        """Whether its modules, their settings and the buffers that no checkpoint holds are still the same."""
        return self.weights.first_setup is None or self.weights.first_setup == self._setup()

    def _setup(self) -> list[object]:
        setup: list[object] = [modules.settings_of(self.config)]
        for module in self.own_modules:
            # Quantised layers, and parts of joint projections, keep notes of their own use among their settings.
            keeps_notes = isinstance(module, Columns) or (self.is_quantised and isinstance(module, nn.Linear))
            setup += [type(module), None if keeps_notes else modules.settings_of(module)]
            setup += [self.weights.digests.get(Memory.of(buffer)) for buffer in module.buffers(recurse=False)]
        return setup

    def _read_weights(self) -> None:
        for module in self.own_modules:
            if isinstance(module, Columns):
                module.settle()
        # Compatibility mode gives the bridge's parts other weights than the model's, on purpose.
        is_processed = self.is_causal and self.bridge.compatibility_mode
        self.weights.read(self.own_modules, [] if is_processed else self._copied_joints())

    def _copied_joints(self) -> list[Joint]:
        return [joint for layer in self.layers for joint in layer.joints if joint.has_copies]

    def look(self, read_weights: bool = True) -> tuple[bool, bool]:
        """Whether the modules are others than at the last look, and whether anything that they compute with is.

        Without `read_weights`, the weights are taken to hold what they held when they were last read.
        """
        if self._mirror:
            self._mirror.follow()
        found = list(dict.fromkeys([*(() if not self.is_causal else self.bridge.modules()), *self.model.modules()]))
        if rebuilt := found != self.modules:
            self._survey(found)
        self.is_hooked = modules.has_global_hooks() or any(map(modules.is_altered, found))
        # A hook is handed its module, and with that its weights.
        self.weights.are_held |= self.is_hooked
        if read_weights and self.weights.are_held:
            self._read_weights()
        values: list[object] = [
            self.weights.version,
            self.is_hooked,
            not self.is_causal or self.bridge.compatibility_mode,
            modules.settings_of(self.config),
            *map(modules.settings_of, self.own_modules),
        ]
        values += [_state_of(tensor) for module in self.own_modules for tensor in tensors_of(module)]
        if changed := rebuilt or values != self._values:
            self._columns: dict[Joint, Sequence[Tensor] | None] = {}
        self._values = values
        return rebuilt, changed

    def _survey(self, found: list[nn.Module]) -> None:
        self.modules = found
        self.own_modules = [
            m for m in found if not modules.is_component(m) and not isinstance(m, HookPoint) and m is not self.bridge
        ]
        self.points = dict(self.bridge.hook_dict)
        self.layers: list[Layer] = [layer_of(self.bridge, i, self.points, self.parallel) for i in range(self.n_layers)]
        joints = {joint.module for layer in self.layers for joint in layer.joints}
        # By each of the model's modules, the component that is called in its place.
        self.wrappers = {
            own: m for m in found if modules.is_component(m) and (own := modules.unwrapped(m)) not in joints
        }
        self._survey_weights()

    def _survey_weights(self) -> None:
        self.is_quantised = any(not weight.is_floating_point() for weight in self.model.parameters())
        self.has_sinks = any(isinstance(getattr(module, "sinks", None), Tensor) for module in self.own_modules)
        self.is_offloaded = any(weight.is_meta for weight in self.model.parameters())

    @property
    def tokenizer(self) -> Any:
        """Give transformers' own tokenizer."""
        return self.bridge.tokenizer

    @property
    def d_vocab(self) -> int:
        return self.bridge.cfg.d_vocab

    def plain_logits(self, ids: Int[Tensor, "text token"]) -> Float[Tensor, "text token vocab"]:
        return self.bridge(ids.to(self.device))

    @property
    def embedding(self) -> nn.Module:
        return modules.unwrapped(self.bridge.embed)

    @property
    def device(self) -> torch.device:
        """Where the tokens go in, and where activations are kept."""
        weight = next(self.embedding.parameters())
        return torch.device(self.bridge.cfg.device) if weight.is_meta else weight.device

    @property
    def dtype(self) -> torch.dtype:
        return next(self.embedding.parameters()).dtype

    @property
    def is_coarse(self) -> bool:
        """Whether it rounds so coarsely that effects can be mere rounding."""
        return self.dtype != torch.float32 or self.is_quantised

    @property
    def last_digit(self) -> float:
        """The relative size of one step of its rounding."""
        return torch.finfo(torch.bfloat16 if self.is_quantised else self.dtype).eps

    def units(self, site: str, layer: int) -> int | None:
        return self.layers[layer].shapes.get(site, (0,))[0] if site in WITH_UNITS else None

    def shape(self, site: Site) -> tuple[int, ...]:
        """Give the shape of one token's activation, with every unit or feature.

        A pattern has an axis of keys besides.
        """
        return self.layers[site.layer].shapes[site.name] if site.basis is None else (site.basis.size,)

    def layers_with(self, site: str) -> list[int]:
        return [index for index, layer in enumerate(self.layers) if site in layer.shapes]

    def require(self, site: Site) -> None:
        if site.layer >= self.n_layers:
            raise InputError(f"Layer {site.layer} is out of range: layers go from 0 to {self.n_layers - 1}.")
        if site.name == "resid_mid" and self.parallel:
            raise InputError(
                "This model has no resid_mid: its attention and MLP read the same input in parallel. "
                "Use resid_pre or resid_post."
            )
        if site.name not in self.layers[site.layer].shapes:
            raise InputError(
                f"Layer {site.layer} has no {site.name}{self.why_not(site.name, site.layer)}. "
                f"Layers that have it: {self.layers_with(site.name) or 'none'}."
            )
        if site.basis is not None:
            site.basis.fit(f"{site.name}.{site.layer}", self.layers[site.layer].shapes[site.name])
            if site.basis.reads and site.basis.reads not in self.layers[site.layer].shapes:
                raise InputError(f"The input of layer {site.layer}'s MLP cannot be read, and a transcoder needs it.")
        units = self.shape(site)[0]
        if site.unit is not None and site.unit >= units:
            raise InputError(
                f"Unit {site.unit} is out of range: {site.name if site.basis is None else 'the basis'} has units 0 "
                f"to {units - 1}."
            )

    def why_not(self, site: str, index: int) -> str:
        layer = self.layers[index]
        if site in ("router", "expert"):
            return (
                ", as its experts are not run apart" if layer.router is not None else ", as it is no mixture of experts"
            )
        if site == "neuron":
            return "" if layer.router is None else ', as it is a mixture of experts: use "expert" or "router"'
        if layer.mixers and layer.part("attn") is None:
            return ", as it uses linear attention or another recurrent mixer"
        return ", as no one projection gives it" if site in ("q", "k", "v") else ""

    def columns(self, joint: Joint) -> Sequence[Tensor] | None:
        if joint not in self._columns:
            self._columns[joint] = joint.columns()
        return self._columns[joint]

    def bypassed_joints(self) -> Iterator[tuple[Joint, Sequence[Tensor]]]:
        for joint in (joint for layer in self.layers for joint in layer.joints if joint.is_bypassed):
            if (columns := self.columns(joint)) is None:
                raise InputError(
                    "A joint projection has an adapter or a hook, and the bridge's parts of it have other weights."
                )
            yield joint, columns

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        with ExitStack() as stack:
            for module in self.modules:
                if module.training:
                    stack.enter_context(modules.swapped(vars(module), "training", False))
            yield

    @contextmanager
    def unhooked(self) -> Iterator[None]:
        """For trials on other texts than the user's, whose hooks may not fit those. Standing edits are off too."""
        with ExitStack() as stack:
            for context in list(modules.without_users_hooks(self.modules if self.is_hooked else ())):
                stack.enter_context(context)
            stack.enter_context(modules.swapped(vars(self), "is_hooked", False))
            stack.enter_context(modules.swapped(vars(self), "standing", ()))
            yield

    @torch.no_grad()
    def embedding_spread(self) -> float:
        """The standard deviation of the token embeddings, over about 4,000 evenly spaced tokens."""
        size = self.d_vocab
        with self.unhooked():
            return self.embedding(torch.arange(0, size, size // 4096 + 1, device=self.device)).float().std().item()

    @torch.inference_mode(False)
    @torch.enable_grad()
    def require_gradients(self) -> None:
        """A layer that passes no gradient back would leave part of every estimate out, and raise nothing."""
        layers = [module for module in self.own_modules if isinstance(module, nn.Linear)]
        if any(layer.weight.is_inference() for layer in layers):
            raise InputError(
                "This model was made under torch.inference_mode(), so it has no gradients. Load it outside."
            )
        special = {type(own): own for own in layers if not type(own).__module__.startswith(("torch.", "transformers."))}
        for kind, layer in special.items():
            x = torch.ones(1, 2, layer.in_features, dtype=self.dtype, device=layer.weight.device, requires_grad=True)
            with self.unhooked():
                out = layer(x)
            back = torch.autograd.grad(out.sum(), x, allow_unused=True)[0] if out.requires_grad else None
            if back is None or not back.any():
                raise InputError(f'This model\'s {kind.__name__} layers give no gradients here. Use method="exact".')

    def fingerprint(self) -> str:
        """Tells checkpoints apart by a thousand evenly spaced values from each weight."""
        digest = hashlib.sha256()
        for weight in (parameter.data for parameter in self._comparable_weights()):
            flat = (weight if weight.is_contiguous() else weight.mT).reshape(-1)
            digest.update(flat[:: len(flat) // 1000 + 1].float().cpu().numpy().tobytes())
        return digest.hexdigest()[:16]

    def checksum(self) -> str:
        """Tells checkpoints apart by every bit of every weight."""
        # The bridge's parts of a joint projection say nothing new while they agree with it.
        agreeing = (joint for joint in self._copied_joints() if self.columns(joint) is not None)
        repeats = {id(weight) for joint in agreeing for weight in joint.part_weights()}
        saved_buffers = [
            buffer
            for module in self.own_modules
            for name, buffer in module._buffers.items()
            if buffer is not None and name not in module._non_persistent_buffers_set
        ]
        weights = (weight for weight in self._comparable_weights() if id(weight) not in repeats)
        return self.weights.checksum([*weights, *saved_buffers])

    def _comparable_weights(self) -> Iterator[Tensor]:
        # Weights of 4 bits are repacked at their first use, so that their bytes say nothing.
        return (w for w in self.model.parameters() if not w.is_meta and not hasattr(w, "quant_state"))

    def jitter(self, seed: int) -> Tensor:
        """Draw a step of rounding, up or down, for each coordinate of the stream, as a share of its value."""
        signs = torch.randint(2, [self.d_model], generator=torch.Generator().manual_seed(seed), device="cpu") * 2 - 1
        return signs * self.last_digit

    @contextmanager
    def jittered(self, seed: int) -> Iterator[None]:
        """In this block, both routes move the embeddings by their last digit."""
        with modules.swapped(vars(self), "jitter_seed", seed):
            yield

    def jittering(self, embeddings: Tensor) -> Tensor:
        return (
            embeddings if self.jitter_seed is None else embeddings * (1 + self.jitter(self.jitter_seed)).to(embeddings)
        )


def _state_of(tensor: Tensor) -> tuple[object, ...]:
    """Changes when a weight is replaced, or edited in a way that torch records. One on disk is new at each use."""
    if tensor.is_meta:
        return ()
    return id(tensor), tensor.data_ptr(), tensor.stride(), 0 if tensor.is_inference() else tensor._version
