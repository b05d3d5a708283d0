"""Features in place of a site's own coordinates: the rows of an array, or whatever encodes and decodes."""

import hashlib
import math
import warnings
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
from interp.backend import sparsify
from interp.backend.arrays import as_tensor, read_arrays
from interp.backend.coder_configs import ROWS_DEPEND, Preparation, training_of
from interp.errors import InputError, first_line
from interp.stimuli.formats import FilePath

Features = Float[Tensor, "row feature"]
Rows = Float[Tensor, "row ..."]
TRIAL_ROWS = 8


class Basis(ABC):
    """`rows` are a site's activations. `inputs` are those of the site that it `reads`, where that is another."""

    reads: str | None = None
    # How many features it has. It is known once it has been fitted to a site.
    size: int

    @staticmethod
    def of(given: Any) -> "Basis":
        if isinstance(given, str | PathLike):
            return read_basis(given)
        if isinstance(given, Basis):
            return given
        return Coder(given) if hasattr(given, "encode") and hasattr(given, "decode") else Subspace(given)

    @abstractmethod
    def fit(self, site: str, shape: tuple[int, ...]) -> None:
        """Refuse a site of this shape, unless it has features there."""

    @abstractmethod
    def encode(self, rows: Rows, inputs: Rows | None) -> Features: ...

    @abstractmethod
    def shift(self, rows: Rows, inputs: Rows | None, old: Features, new: Features) -> Rows:
        """decode(new) − decode(old), in the shape of `rows`."""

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
    """A feature is the weight of one direction, in the sum of directions that is nearest to the activation."""

    def __init__(self, directions: Any) -> None:
        self.directions = torch.atleast_2d(as_tensor(directions))
        self.size = len(self.directions)

    def fit(self, site: str, shape: tuple[int, ...]) -> None:
        if self.directions.shape[1:] != (width := math.prod(shape),):
            raise InputError(f"{site} takes a basis of shape [rank, {width}], not {list(self.directions.shape)}.")
        if not self.directions.isfinite().all() or not self.directions.any():
            raise InputError(
                f"{site} takes a basis of finite numbers, of shape [rank, {width}], that are not all zero."
            )

    @cached_property
    def _dual(self) -> Float[Tensor, "width feature"]:
        return torch.linalg.pinv(self.directions.double(), rtol=1e-6).float()

    def encode(self, rows: Rows, inputs: Rows | None) -> Features:
        return rows.flatten(1).float() @ self._dual.to(rows.device)

    def shift(self, rows: Rows, inputs: Rows | None, old: Features, new: Features) -> Rows:
        return ((new - old) @ self.directions.to(rows.device)).view(rows.shape)

    @cached_property
    def digest(self) -> str:
        return _digest([self.directions])


class Coder(Basis):
    """An autoencoder or a transcoder. Those of SAELens and of sparsify are used as their configs say.

    What a config means depends on the model, so `prepared` makes a copy for each site. `name` is the folder or the
    release that it was loaded from.
    """

    def __init__(self, coder: Any, name: str | None = None) -> None:
        self.coder, self.name = coder, name
        self._lists_top = sparsify.lists_its_top_features(coder)
        self.training = sparsify.training_of(coder) if self._lists_top else training_of(coder)
        self.preparation = Preparation()
        self._fitted: tuple[int, ...] | None = None

    def prepared(self, preparation: Preparation, device: torch.device) -> "Coder":
        """Make the copy for one site. Weights that were loaded here move to the model's device, and a user's stay."""
        copy = Coder(self.coder if self.name is None else self.coder.to(device), self.name)
        copy.preparation, copy.reads = preparation, preparation.reads
        return copy

    @property
    def hook(self) -> str | None:
        """Give the name of the place that it was trained on, if it says."""
        return self.training.reads.name if self.training.reads else None

    @property
    def layer(self) -> int | None:
        """Give the layer that it was trained on, if it says."""
        return self.training.reads.layer if self.training.reads else None

    @torch.no_grad()
    def fit(self, site: str, shape: tuple[int, ...]) -> None:
        if self._fitted == shape:
            return
        self.width = math.prod(shape)
        rows = torch.randn(2 * TRIAL_ROWS, *shape, generator=torch.Generator().manual_seed(0), device="cpu")
        try:
            features = self.encode(rows, rows)
            fits = features.ndim == 2 and len(features) == len(rows) and self.rebuilt(rows, rows).shape == rows.shape
        except (RuntimeError, ValueError, IndexError, TypeError) as error:
            raise InputError(
                f"{site} has the width {self.width}, which the basis does not take: {first_line(error)}"
            ) from None
        if not fits:
            raise InputError(f"At {site} the basis must encode [row, {self.width}] as [row, feature].")
        self._require_independent_rows(rows)
        self.size, self._fitted = features.shape[1], shape

    def _require_independent_rows(self, rows: Rows) -> None:
        """Encode the same rows between others that are zero, and then between others that are large."""
        before, tried, after = rows.split([TRIAL_ROWS // 2, TRIAL_ROWS, TRIAL_ROWS // 2])
        tried = torch.stack([row * 2.0**power for power, row in enumerate(tried)])
        found = []
        for factor in (0, 1000):
            batch = torch.cat([before * factor, tried, after * factor])
            found.append(self.encode(batch, batch)[len(before) : -len(after)])
        if not torch.allclose(found[0], found[1], rtol=1e-3, atol=1e-4, equal_nan=True):
            raise InputError(ROWS_DEPEND)

    def _as_it_takes(self, x: Tensor) -> Tensor:
        weights = self.coder.parameters() if isinstance(self.coder, nn.Module) else vars(self.coder).values()
        like = next((weight for weight in weights if isinstance(weight, Tensor) and weight.is_floating_point()), None)
        return x.float() if like is None else x.to(like.device, like.dtype)

    def _input(self, rows: Rows, inputs: Rows | None) -> Float[Tensor, "row width"]:
        return self.preparation.prepared((inputs if self.reads and inputs is not None else rows).flatten(1))

    def encode(self, rows: Rows, inputs: Rows | None) -> Features:
        x = self._input(rows, inputs)
        if getattr(self.coder, "hook_z_reshaping_mode", False):
            x = x.view(rows.shape)
        with torch.set_grad_enabled(x.requires_grad):
            features = self.coder.encode(self._as_it_takes(x))
            if self._lists_top:
                features = sparsify.with_every_feature(self.coder, features)
            if not isinstance(features, Tensor):
                raise TypeError(f"its encode gives a {type(features).__name__}, and not one tensor")
            return features.to_dense().float().to(rows.device)

    def _decode(self, rows: Rows, inputs: Rows | None, features: Features) -> Float[Tensor, "row width"]:
        if self.training.scales_each_row:
            self.encode(rows, inputs)
        with torch.set_grad_enabled(features.requires_grad):
            features = self._as_it_takes(features)
            decoded = sparsify.decoded(self.coder, features) if self._lists_top else self.coder.decode(features)
            return decoded.float().to(rows.device).reshape(rows.flatten(1).shape)

    def shift(self, rows: Rows, inputs: Rows | None, old: Features, new: Features) -> Rows:
        change = self._decode(rows, inputs, new) - self._decode(rows, inputs, old)
        return self.preparation.in_the_sites_scale(change, rows.flatten(1)).view(rows.shape)

    def rebuilt(self, rows: Rows, inputs: Rows | None) -> Rows:
        """Give what it makes of the site's activations, with whatever was taken out of them for it put back."""
        flat, given = rows.flatten(1).float(), self._input(rows, inputs)
        made = self._decode(rows, inputs, self.encode(rows, inputs))
        if (skip := getattr(self.coder, "W_skip", None)) is not None:
            made = made + (given.to(skip) @ skip.detach().T).to(made)
        if not self.reads:
            made = flat + self.preparation.in_the_sites_scale(made - given, flat)
        elif self.preparation.centres_output:
            made = made + flat.mean(-1, keepdim=True)
        return made.view(rows.shape)

    @property
    def _key(self) -> Hashable:
        return self.name or id(self.coder)

    @cached_property
    def digest(self) -> str:
        held = self.coder.state_dict() if isinstance(self.coder, nn.Module) else vars(self.coder)
        weights = [weight for weight in held.values() if isinstance(weight, Tensor)]
        return f"{type(self.coder).__name__}:{_digest(weights)}{self.preparation.digest_suffix}"


class LeftOut(Basis):
    """What a coder does not rebuild, as features of its own."""

    def __init__(self, coder: Coder) -> None:
        self.coder, self.reads, self.size = coder, coder.reads, coder.width

    def fit(self, site: str, shape: tuple[int, ...]) -> None:
        self.coder.fit(site, shape)

    def encode(self, rows: Rows, inputs: Rows | None) -> Features:
        return (rows.float() - self.coder.rebuilt(rows, inputs)).flatten(1)

    def shift(self, rows: Rows, inputs: Rows | None, old: Features, new: Features) -> Rows:
        return (new - old).view(rows.shape)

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


def read_basis(name: str | PathLike[str]) -> Basis:
    """Read a .npy or .safetensors file, a folder of sparsify or of SAELens, or SAELens's RELEASE:ID."""
    require_type("basis", name, FilePath)
    is_folder = (path := Path(name).expanduser()).is_dir()
    if not is_folder and (path.suffix.lower() in (".npy", ".safetensors") or ":" not in str(name)):
        return Subspace(read_arrays(path))
    if not is_folder:
        return Coder(_of_saelens(name), str(name))
    if not (path / sparsify.CONFIG).exists() and (inner := sorted(path.glob(f"*/{sparsify.CONFIG}"))):
        raise InputError(f"{name} holds a folder for each autoencoder. Give one of them, such as {inner[0].parent}.")
    coder = sparsify.read_folder(path) if (path / sparsify.WEIGHTS).exists() else _of_saelens(path)
    return Coder(coder, str(path.resolve()))


def _of_saelens(name: str | PathLike[str]) -> Any:
    try:
        from sae_lens import SAE
    except ImportError:
        raise InputError('Loading an autoencoder needs SAELens: pip install "interp[sae]".') from None
    try:
        with warnings.catch_warnings():
            # SAELens advises loading the model with processed weights. Their activations are worked out here.
            warnings.filterwarnings("ignore", r"\s*This SAE has non-empty model_from_pretrained_kwargs")
            if Path(name).is_dir():
                return SAE.load_from_disk(name)
            return SAE.from_pretrained(*str(name).split(":", 1))
    except Exception as error:  # Its loaders fail in many ways, in code that is not ours.
        raise InputError(f"SAELens cannot load {name}: {first_line(error)}") from None
