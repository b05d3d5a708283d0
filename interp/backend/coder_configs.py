"""The activations that a coder was trained on: what its config says of them, and how they are made from a site's.

A *coder* is a sparse autoencoder, or a transcoder, which reads an MLP's input and predicts its output.
"""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from jaxtyping import Float
from torch import Tensor

from interp.errors import InputError

RowVectors = Float[Tensor, "row width"]

# TransformerLens's ways to process a model's weights. They change some activations, and no prediction.
PROCESSING = ("fold_ln", "center_writing_weights", "fold_value_biases", "refactor_factored_attn_matrices")
# These options of loading change no activation inside a block.
HARMLESS = (
    *("center_unembed", "dtype", "torch_dtype", "device", "device_map", "n_devices", "move_to_device", "n_ctx"),
    *("first_n_layers", "revision", "checkpoint_index", "checkpoint_value", "attn_implementation", "token"),
    *("cache_dir", "local_files_only", "low_cpu_mem_usage", "trust_remote_code", "default_padding_side"),
    "default_prepend_bos",
)
# With these scalings, `encode` keeps each row's scale for the next `decode`.
SCALED_BY_ROW = ("constant_norm_rescale", "layer_norm")
ROWS_DEPEND = (
    "The autoencoder gives a token other features beside other tokens, as a batch top-k one does in training, so the "
    "results would depend on the batch. Use the form that it has for inference: in SAELens, save_inference_model "
    "writes a folder that basis= takes. A module with dropout or a batch norm needs .eval()."
)


class Hook(NamedTuple):
    """A place in a model, with the `name` that a config gives it.

    `part` is the place within the block: one of TransformerLens's hook points, or the path of one of the block's
    modules. The path of the block itself is empty.
    """

    name: str
    layer: int | None
    part: str

    @classmethod
    def parse(cls, name: str) -> "Hook":
        if name in ("hook_embed", "embed.hook_out") or name.rpartition(".")[2] in ("embed_tokens", "embed_in", "wte"):
            return cls(name, 0, "hook_embed")
        match = re.fullmatch(r"(?:.*\.)?(?:blocks|layers|layer|h)\.(\d{1,4})(?:\.(.+))?", name)
        if not match:
            raise InputError(
                f'The autoencoder was trained on "{name}", which is not in a block of the model, so no site gives '
                "its input. Use one that was trained on the residual stream, attention or an MLP."
            )
        return cls(name, int(match[1]), match[2] or "")


@dataclass(frozen=True)
class Training:
    """The activations that a coder was trained on, as far as it says.

    It `reads` one hook, and a transcoder `writes` another. `processing` names what TransformerLens had done to the
    model's weights.
    """

    is_transcoder: bool = False
    reads: Hook | None = None
    writes: Hook | None = None
    has_bos: bool | None = None
    processing: frozenset[str] = frozenset()
    scales_each_row: bool = False


def training_of(coder: Any) -> Training:
    """Read the config of one of SAELens's coders. A coder without a config says nothing."""
    config = getattr(coder, "cfg", None)

    def entry(key: str) -> Any:
        return getattr(getattr(config, "metadata", None), key, None)

    if callable(architecture := getattr(config, "architecture", None)) and architecture() == "temporal":
        raise InputError("A temporal autoencoder reads whole texts, and a basis must encode each token by itself.")
    for key in ("hook_head_index", "hook_head_index_out"):
        if entry(key) is not None:
            raise InputError(
                f"The autoencoder was trained on one head ({key}={entry(key)}), and a basis covers all the heads of "
                "a layer. Collect that head's activations, and encode them yourself."
            )
    reads, writes = entry("hook_name"), entry("hook_name_out")
    # Gemma Scope 2's transcoders read the norm's output. Only their name for transformers says so.
    if str(reads).endswith(".hook_mlp_in") and entry("hf_hook_name"):
        reads = entry("hf_hook_name")
    loading = entry("model_from_pretrained_kwargs") or {}
    if unknown := [name for name in loading if name not in (*PROCESSING, *HARMLESS)]:
        raise InputError(
            f'The autoencoder\'s model was loaded with the option "{unknown[0]}", and it is not known what that does '
            "to the activations. If it does nothing, delete it from cfg.metadata.model_from_pretrained_kwargs."
        )
    scaling = getattr(config, "normalize_activations", None)
    if scaling not in (None, "none", *SCALED_BY_ROW):
        raise InputError(
            f'The autoencoder was trained on rescaled activations (normalize_activations="{scaling}"), and does not '
            "hold the scale. Fold the scale into its weights first, as with fold_activation_norm_scaling_factor."
        )
    return Training(
        is_transcoder=hasattr(config, "d_out"),
        reads=Hook.parse(reads) if reads else None,
        writes=Hook.parse(writes) if writes else None,
        has_bos=entry("prepend_bos"),
        processing=frozenset(name for name in PROCESSING if loading.get(name)),
        scales_each_row=scaling in SCALED_BY_ROW,
    )


@dataclass(frozen=True, eq=False)
class Preparation:
    """How one coder's input is made at one site.

    Attributes:
        trained_at: The kind of site that its config names, if it names one.
        reads: For a transcoder, the kind of site that it encodes.
        offset: What is subtracted first.
        centres: Whether each row's mean is subtracted next.
        eps: If given, each row is then divided by its root mean square, as in a norm with this epsilon.
        centres_output: Whether a transcoder predicts the MLP's output less each row's mean.
    """

    trained_at: str | None = None
    reads: str | None = None
    offset: Float[Tensor, " width"] | None = None
    centres: bool = False
    eps: float | None = None
    centres_output: bool = False

    def prepared(self, rows: RowVectors) -> RowVectors:
        rows = self._centred(rows)
        return rows if self.eps is None else rows / self._scale(rows, self.eps)

    def in_the_sites_scale(self, change: RowVectors, rows: RowVectors) -> RowVectors:
        """Turn a change of the prepared rows into the change of the `rows` that gives it, at their present scale."""
        if self.eps is None or self.reads:
            return change
        return change * self._scale(self._centred(rows), self.eps)

    def _centred(self, rows: RowVectors) -> RowVectors:
        rows = rows.float() if self.offset is None else rows.float() - self.offset.to(rows.device)
        return rows - rows.mean(-1, keepdim=True) if self.centres else rows

    @staticmethod
    def _scale(rows: RowVectors, eps: float) -> Float[Tensor, "row 1"]:
        return (rows.square().mean(-1, keepdim=True) + eps).sqrt()

    @property
    def digest_suffix(self) -> str:
        """Words for the steps that change a coder's features or errors, so that its digest tells them apart."""
        steps = {
            f" of {self.reads}": self.reads not in (None, "mlp_in"),
            " without the value bias": self.offset is not None,
            " normalised": self.eps is not None,
            " for a centred output": self.centres_output,
        }
        return "".join(words for words, is_taken in steps.items() if is_taken)
