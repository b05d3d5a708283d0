"""The autoencoders and transcoders of EleutherAI's sparsify, which list each token's top features."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Float, Int
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from interp.arguments import takes
from interp.backend.coder_configs import Hook, Training
from interp.errors import InputError, first_line

CONFIG, WEIGHTS = "cfg.json", "sae.safetensors"
# The options that are followed, or that only training and the shapes of the weights depend on.
KNOWN = (
    *("k", "activation", "transcode", "skip_connection"),
    *("d_in", "expansion_factor", "num_latents", "normalize_decoder", "multi_topk"),
)
TopFeatures = tuple[Float[Tensor, "row k"], Int[Tensor, "row k"]]


def lists_its_top_features(coder: Any) -> bool:
    """Say whether it decodes values and their indices, as sparsify's coders do."""
    return hasattr(coder, "W_dec") and not takes(coder.decode, None) and takes(coder.decode, None, None)


def with_every_feature(coder: Any, top: TopFeatures) -> Float[Tensor, "row feature"]:
    values, indices = top[:2]
    return values.new_zeros(len(values), len(coder.W_dec)).scatter(1, indices, values)


def decoded(coder: Any, features: Float[Tensor, "row feature"]) -> Float[Tensor, "row width"]:
    """Decode any number of active features. An edit may leave a token more than the `k` that the coder lists."""
    return features @ coder.W_dec + coder.b_dec


def training_of(coder: Any) -> Training:
    """Say what the coder was trained on. Only its folder's name tells, and a transcoder is by default an MLP's."""
    if coder.W_dec is None:
        raise InputError("The autoencoder was loaded without its decoder. Load it with decoder=True.")
    hook = getattr(coder, "trained_on", None)
    if not getattr(getattr(coder, "cfg", coder), "transcode", False):
        return Training(reads=hook)
    writes = hook or Hook("an MLP", None, "mlp")
    return Training(is_transcoder=True, reads=writes._replace(part=f"{writes.part}.input"), writes=writes)


class SavedCoder(nn.Module):
    """A coder from one of sparsify's folders. It needs only the two files, and not the package."""

    def __init__(self, config: Mapping[str, Any], weights: Mapping[str, Tensor], trained_on: Hook | None) -> None:
        super().__init__()
        self.k, self.transcode, self.trained_on = int(config["k"]), bool(config.get("transcode")), trained_on
        self.by_group = config.get("activation") == "groupmax"
        self.W_enc, self.b_enc, self.W_dec, self.b_dec = (
            nn.Parameter(weights[name], requires_grad=False)
            for name in ("encoder.weight", "encoder.bias", "W_dec", "b_dec")
        )
        self.W_skip = nn.Parameter(weights["W_skip"], requires_grad=False) if config.get("skip_connection") else None

    def encode(self, x: Float[Tensor, "row width"]) -> TopFeatures:
        scores = nn.functional.linear(x if self.transcode else x - self.b_dec, self.W_enc, self.b_enc).relu()
        if not self.by_group:
            return scores.topk(self.k)
        groups = scores.unflatten(1, (self.k, -1))
        values, indices = groups.max(2)
        return values, indices + groups.shape[2] * torch.arange(self.k, device=x.device)

    def decode(self, values: Float[Tensor, "row k"], indices: Int[Tensor, "row k"]) -> Float[Tensor, "row width"]:
        return decoded(self, with_every_feature(self, (values, indices)))


def read_folder(folder: Path) -> SavedCoder:
    """Load a folder, which sparsify names for the module that it was trained on, such as "layers.10.mlp"."""
    hook = None
    with suppress(InputError):
        hook = Hook.parse(folder.absolute().name)
    try:
        config = json.loads((folder / CONFIG).read_text(encoding="utf-8"))
        _require_known(config)
        return SavedCoder(config, load_file(folder / WEIGHTS), hook)
    except KeyError as error:
        raise InputError(f"Cannot read sparsify's autoencoder in {folder}: it has no {error}.") from None
    except (OSError, ValueError, TypeError, AttributeError, SafetensorError) as error:
        raise InputError(f"Cannot read sparsify's autoencoder in {folder}: {first_line(error)}") from None


def _require_known(config: Mapping[str, Any]) -> None:
    # Many published folders have "signed": false, which changes nothing.
    unknown = [name for name, value in config.items() if name not in KNOWN and (name, value) != ("signed", False)]
    if config.get("activation", "topk") not in ("topk", "groupmax"):
        unknown.append("activation")
    if unknown:
        raise InputError(
            f"its option {unknown[0]}={config[unknown[0]]!r} is not known. Load it with its own library, and pass that."
        )
    if config.get("skip_connection") and "transcode" not in config:
        raise InputError(
            f'it has a skip connection, and {CONFIG} does not say whether it is a transcoder ("transcode").'
        )
