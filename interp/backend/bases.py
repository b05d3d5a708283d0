"""A *basis* describes a site's activations by features, which can be read and edited in place of its units.

It is a set of directions (`Subspace`), or an autoencoder or transcoder (`Coder`). An edit of features adds
`decode(new) − decode(old)` to the activation, so whatever the basis does not capture stays as it was.
"""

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
from interp.errors import InputError, first_line, how_to_install
from interp.stimuli.formats import FilePath

Features = Float[Tensor, "row feature"]
Rows = Float[Tensor, "row ..."]
# An autoencoder is tried on so many random rows, with as many others around them.
TRIAL_ROWS = 8


class Basis(ABC):
    """In the methods, `rows` are the site's activations, and `inputs` are those of the site that it `reads`."""

    # The site that a transcoder encodes, which is not the one that it decodes to.
    reads: str | None = None
    # The number of features, which is known after `fit`.
    size: int
    # Two bases are the same if their keys are.
    key: Hashable

    @abstractmethod
    def fit(self, site: str, shape: tuple[int, ...]) -> None:
        """Refuse the site unless the basis takes activations of this shape."""

    @abstractmethod
    def encode(self, rows: Rows, inputs: Rows | None) -> Features: ...

    @abstractmethod
    def shift(self, rows: Rows, inputs: Rows | None, old: Features, new: Features) -> Rows:
        """Give `decode(new) − decode(old)`, in the shape of `rows`."""

    @property
    @abstractmethod
    def digest(self) -> str: ...

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Basis) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __repr__(self) -> str:
        return f"<basis {self.digest}>"


class Subspace(Basis):
    """A feature is the weight of one direction, in the sum of directions that is nearest to the activation."""

    def __init__(self, directions: Any) -> None:
        self.directions = torch.atleast_2d(as_tensor(directions))
        self.size, self.key = len(self.directions), self.digest

    def fit(self, site: str, shape: tuple[int, ...]) -> None:
        width = math.prod(shape)
        if self.directions.shape[1:] != (width,):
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
        self.key = name or id(coder)
        self._lists_top = sparsify.lists_its_top_features(coder)
        self.training = sparsify.training_of(coder) if self._lists_top else training_of(coder)
        # The layer that it was trained on, if its config says.
        self.layer = self.training.reads.layer if self.training.reads else None
        self.preparation = Preparation()
        self._fitted: tuple[int, ...] | None = None

    def prepared(self, preparation: Preparation, device: torch.device) -> "Coder":
        """Make the copy for one site. Weights that were loaded here move to the model's device, and a user's stay."""
        copy = Coder(self.coder if self.name is None else self.coder.to(device), self.name)
        copy.preparation, copy.reads = preparation, preparation.reads
        return copy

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
        # A row's features must not depend on the rest of its batch, so try zeros and then large rows around it.
        before, tried, after = rows.split([TRIAL_ROWS // 2, TRIAL_ROWS, TRIAL_ROWS // 2])
        tried = torch.stack([row * 2.0**power for power, row in enumerate(tried)])
        batches = [torch.cat([before * factor, tried, after * factor]) for factor in (0, 1000)]
        among_zeros, among_large = (self.encode(batch, batch)[len(before) : -len(after)] for batch in batches)
        if not torch.allclose(among_zeros, among_large, rtol=1e-3, atol=1e-4, equal_nan=True):
            raise InputError(ROWS_DEPEND)
        self.size, self._fitted = features.shape[1], shape

    def _like_weights(self, x: Tensor) -> Tensor:
        """Move a tensor to the device and the precision of the autoencoder's weights."""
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
            features = self.coder.encode(self._like_weights(x))
            if self._lists_top:
                features = sparsify.with_every_feature(self.coder, features)
            if not isinstance(features, Tensor):
                raise TypeError(f"its encode gives a {type(features).__name__}, and not one tensor")
            return features.to_dense().float().to(rows.device)

    def _decode(self, rows: Rows, inputs: Rows | None, features: Features) -> Float[Tensor, "row width"]:
        if self.training.scales_each_row:
            # SAELens's decoder undoes the scaling of the rows that were encoded last.
            self.encode(rows, inputs)
        with torch.set_grad_enabled(features.requires_grad):
            features = self._like_weights(features)
            decoded = sparsify.decoded(self.coder, features) if self._lists_top else self.coder.decode(features)
            return decoded.float().to(rows.device).reshape(rows.flatten(1).shape)

    def shift(self, rows: Rows, inputs: Rows | None, old: Features, new: Features) -> Rows:
        change = self._decode(rows, inputs, new) - self._decode(rows, inputs, old)
        return self.preparation.in_the_sites_scale(change, rows.flatten(1)).view(rows.shape)

    def rebuilt(self, rows: Rows, inputs: Rows | None) -> Rows:
        """Give the autoencoder's reconstruction of the site's activations, with their preparation undone."""
        flat, prepared = rows.flatten(1).float(), self._input(rows, inputs)
        rebuilt = self._decode(rows, inputs, self.encode(rows, inputs))
        skip = getattr(self.coder, "W_skip", None)
        if skip is not None:
            rebuilt = rebuilt + (prepared.to(skip) @ skip.detach().T).to(rebuilt)
        if not self.reads:
            rebuilt = flat + self.preparation.in_the_sites_scale(rebuilt - prepared, flat)
        elif self.preparation.centres_output:
            rebuilt = rebuilt + flat.mean(-1, keepdim=True)
        return rebuilt.view(rows.shape)

    @cached_property
    def digest(self) -> str:
        state = self.coder.state_dict() if isinstance(self.coder, nn.Module) else vars(self.coder)
        weights = [weight for weight in state.values() if isinstance(weight, Tensor)]
        return f"{type(self.coder).__name__}:{_digest(weights)}{self.preparation.digest_suffix}"


class LeftOut(Basis):
    """An autoencoder's error: its features are the coordinates of the activation minus its reconstruction."""

    def __init__(self, coder: Coder) -> None:
        self.coder, self.reads, self.size = coder, coder.reads, coder.width
        self.key = "left out", coder.key

    def fit(self, site: str, shape: tuple[int, ...]) -> None:
        self.coder.fit(site, shape)

    def encode(self, rows: Rows, inputs: Rows | None) -> Features:
        return (rows.float() - self.coder.rebuilt(rows, inputs)).flatten(1)

    def shift(self, rows: Rows, inputs: Rows | None, old: Features, new: Features) -> Rows:
        return (new - old).view(rows.shape)

    @property
    def digest(self) -> str:
        return f"left out by {self.coder.digest}"


def _digest(tensors: list[Tensor]) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(tensor.detach().float().cpu().contiguous().numpy().data)
    return digest.hexdigest()[:16]


def as_basis(basis: object) -> Basis:
    """Make a basis of an array or its file, an autoencoder or its folder, or SAELens's RELEASE:ID."""
    if isinstance(basis, Basis):
        return basis
    if not isinstance(basis, str | PathLike):
        return Coder(basis) if hasattr(basis, "encode") and hasattr(basis, "decode") else Subspace(basis)
    require_type("basis", basis, FilePath)
    path = Path(basis).expanduser()
    if not path.is_dir():
        is_release = ":" in str(basis) and path.suffix.lower() not in (".npy", ".safetensors")
        return Coder(_load_with_saelens(basis), str(basis)) if is_release else Subspace(read_arrays(path))
    inner = sorted(path.glob(f"*/{sparsify.CONFIG}"))
    if inner and not (path / sparsify.CONFIG).exists():
        raise InputError(f"{basis} holds a folder for each autoencoder. Give one of them, such as {inner[0].parent}.")
    coder = sparsify.read_folder(path) if (path / sparsify.WEIGHTS).exists() else _load_with_saelens(path)
    return Coder(coder, str(path.resolve()))


def _load_with_saelens(name: str | PathLike[str]) -> Any:
    try:
        from sae_lens import SAE
    except ImportError:
        raise InputError(f"Loading an autoencoder needs SAELens. {how_to_install('sae')}") from None
    try:
        with warnings.catch_warnings():
            # SAELens advises loading the model with processed weights. `Preparation` works out their activations.
            warnings.filterwarnings("ignore", r"\s*This SAE has non-empty model_from_pretrained_kwargs")
            if Path(name).is_dir():
                return SAE.load_from_disk(name)
            return SAE.from_pretrained(*str(name).split(":", 1))
    except Exception as error:  # Its loaders fail in many ways, in code that is not ours.
        raise InputError(f"SAELens cannot load {name}: {first_line(error)}") from None
