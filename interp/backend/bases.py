"""Features in place of a site's own coordinates: the rows of an array, or whatever encodes and decodes."""

import hashlib
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Hashable
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from interp.arguments import require_type
from interp.backend.arrays import as_tensor, read_arrays
from interp.errors import InputError, first_line
from interp.stimuli.formats import FilePath

Features = Float[Tensor, "row feature"]
Rows = Float[Tensor, "row ..."]


class Basis(ABC):
    """`inputs` are the activations of the site that it `reads`, where that is not its own."""

    reads: str | None = None
    # How many features it has. It is known once it has been fitted to a site.
    size: int

    @staticmethod
    def of(given: Any) -> "Basis":
        if isinstance(given, str | PathLike):
            given = read_basis(given)
        if isinstance(given, Basis):
            return given
        return Coder(given) if hasattr(given, "encode") and hasattr(given, "decode") else Subspace(given)

    @abstractmethod
    def fit(self, site: str, shape: tuple[int, ...]) -> None:
        """Refuse a site of this shape, unless it has features there."""

    @abstractmethod
    def encode(self, own: Rows, inputs: Rows | None) -> Features: ...

    @abstractmethod
    def shift(self, own: Rows, inputs: Rows | None, old: Features, new: Features) -> Rows:
        """decode(new) − decode(old), in the shape of `own`."""

    @property
    @abstractmethod
    def digest(self) -> str: ...

    @property
    def _key(self) -> Hashable:
        return self.digest

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Basis) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        return f"<basis {self.digest}>"


class Subspace(Basis):
    """A feature is the weight of one row, in the sum of rows that is nearest to the activation."""

    def __init__(self, rows: Any) -> None:
        self.rows = torch.atleast_2d(as_tensor(rows))
        self.size = len(self.rows)

    def fit(self, site: str, shape: tuple[int, ...]) -> None:
        if self.rows.shape[1:] != (width := math.prod(shape),):
            raise InputError(f"{site} takes a basis of shape [rank, {width}], not {list(self.rows.shape)}.")
        if not self.rows.isfinite().all() or not self.rows.any():
            raise InputError(
                f"{site} takes a basis of finite numbers, of shape [rank, {width}], that are not all zero."
            )

    @cached_property
    def _dual(self) -> Float[Tensor, "width feature"]:
        return torch.linalg.pinv(self.rows.double(), rtol=1e-6).float()

    def encode(self, own: Rows, inputs: Rows | None) -> Features:
        return own.flatten(1).float() @ self._dual.to(own.device)

    def shift(self, own: Rows, inputs: Rows | None, old: Features, new: Features) -> Rows:
        return ((new - old) @ self.rows.to(own.device)).view(own.shape)

    @cached_property
    def digest(self) -> str:
        return _digest([self.rows])


class Coder(Basis):
    """An autoencoder or a transcoder. Those of SAELens are used as their configs say."""

    def __init__(self, coder: Any) -> None:
        self.coder = coder
        config = getattr(coder, "cfg", None)
        self.reads = "mlp_in" if hasattr(config, "d_out") else None
        metadata = getattr(config, "metadata", None)
        self.hook: str | None = getattr(metadata, "hook_name", None)
        self.has_bos: bool | None = getattr(metadata, "prepend_bos", None)
        # TransformerLens's processing centres all that is written to the stream.
        self._centres = bool(
            (getattr(metadata, "model_from_pretrained_kwargs", None) or {}).get("center_writing_weights")
        )
        # One that scales each activation keeps the scale from an encoding for one decoding.
        self._remembers = getattr(config, "normalize_activations", None) in ("constant_norm_rescale", "layer_norm")

    @property
    def layer(self) -> int | None:
        """Give the layer that it was trained on, if it says."""
        return int(found[1]) if (found := re.match(r"blocks\.(\d+)\.", self.hook or "")) else None

    @torch.no_grad()
    def fit(self, site: str, shape: tuple[int, ...]) -> None:
        if self.reads and not site.startswith("mlp_out"):
            raise InputError(f"A transcoder reads an MLP's input and writes its output. Use mlp_out, not {site}.")
        self._centres &= site.startswith(("resid", "attn_out", "mlp_out")) and not self.reads
        self.width = math.prod(shape)
        rows = torch.linspace(-1, 1, 2 * math.prod(shape), device="cpu").view(2, *shape)
        try:
            features = self.encode(rows, rows)
            self.size = features.shape[1]
            fits = features.ndim == 2 and self.rebuilt(rows, rows).shape == rows.shape
        except (RuntimeError, ValueError, IndexError) as error:
            raise InputError(
                f"{site} has the width {math.prod(shape)}, which the basis does not take: {first_line(error)}"
            ) from None
        if not fits:
            raise InputError(f"At {site} the basis must encode [row, {math.prod(shape)}] as [row, feature].")

    def _as_it_takes(self, x: Tensor) -> Tensor:
        weights = self.coder.parameters() if isinstance(self.coder, nn.Module) else vars(self.coder).values()
        like = next((own for own in weights if isinstance(own, Tensor) and own.is_floating_point()), None)
        return x.float() if like is None else x.to(like.device, like.dtype)

    def encode(self, own: Rows, inputs: Rows | None) -> Features:
        x = inputs if self.reads and inputs is not None else own
        x = x if getattr(self.coder, "hook_z_reshaping_mode", False) else x.flatten(1)
        x = x - x.mean(-1, keepdim=True) if self._centres else x
        with torch.set_grad_enabled(x.requires_grad):
            return self.coder.encode(self._as_it_takes(x)).float().to(own.device)

    def _decode(self, own: Rows, inputs: Rows | None, features: Features) -> Rows:
        if self._remembers:
            self.encode(own, inputs)
        with torch.set_grad_enabled(features.requires_grad):
            return self.coder.decode(self._as_it_takes(features)).float().to(own.device).reshape(own.shape)

    def shift(self, own: Rows, inputs: Rows | None, old: Features, new: Features) -> Rows:
        return self._decode(own, inputs, new) - self._decode(own, inputs, old)

    def rebuilt(self, own: Rows, inputs: Rows | None) -> Rows:
        """What it makes of the activation."""
        made = self._decode(own, inputs, self.encode(own, inputs))
        if (skip := getattr(self.coder, "W_skip", None)) is not None and inputs is not None:
            made = made + (inputs.to(skip) @ skip.detach().T).to(made)
        return made + own.float().mean(-1, keepdim=True) if self._centres else made

    @property
    def _key(self) -> Hashable:
        return id(self.coder)

    @cached_property
    def digest(self) -> str:
        held = self.coder.state_dict() if isinstance(self.coder, nn.Module) else vars(self.coder)
        return f"{type(self.coder).__name__}:{_digest([own for own in held.values() if isinstance(own, Tensor)])}"


class LeftOut(Basis):
    """What a coder does not rebuild, as features of its own."""

    def __init__(self, coder: Coder) -> None:
        self.coder, self.reads, self.size = coder, coder.reads, coder.width

    def fit(self, site: str, shape: tuple[int, ...]) -> None:
        self.coder.fit(site, shape)

    def encode(self, own: Rows, inputs: Rows | None) -> Features:
        return (own.float() - self.coder.rebuilt(own, inputs)).flatten(1)

    def shift(self, own: Rows, inputs: Rows | None, old: Features, new: Features) -> Rows:
        return (new - old).view(own.shape)

    @property
    def digest(self) -> str:
        return f"left out by {self.coder.digest}"

    @property
    def _key(self) -> Hashable:
        return "left out", self.coder._key


def _digest(tensors: list[Tensor]) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(tensor.detach().float().cpu().contiguous().numpy().data)
    return digest.hexdigest()[:16]


def read_basis(name: str | PathLike[str]) -> Any:
    """A .npy or .safetensors file; or, through SAELens, a folder or RELEASE:ID."""
    require_type("basis", name, FilePath)
    is_folder = (path := Path(name).expanduser()).is_dir()
    if path.suffix.lower() in (".npy", ".safetensors") or not (is_folder or ":" in str(name)):
        return read_arrays(path)
    try:
        from sae_lens import SAE
    except ImportError:
        raise InputError('Loading an autoencoder needs SAELens: pip install "interp[sae]".') from None
    try:
        return SAE.load_from_disk(path) if is_folder else SAE.from_pretrained(*str(name).split(":", 1))
    except Exception as error:  # Its loaders fail in many ways, in code that is not ours.
        raise InputError(f"SAELens cannot load {name}: {first_line(error)}") from None
