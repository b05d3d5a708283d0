"""The model that users hold."""

from collections.abc import Iterable, Mapping
from os import PathLike
from typing import Any

import torch

from interp.arguments import Idle, checked
from interp.backend.checkpoint import Checkpoint
from interp.backend.encoder import MASKINGS
from interp.backend.loading import adopt, boot, is_bridge, is_in_memory
from interp.backend.tokenizer import Tokenizer
from interp.engine.edits import Replacing
from interp.engine.run import Run
from interp.engine.runner import Runner
from interp.engine.selection import Sites, sites_or_kinds
from interp.engine.standing import standing
from interp.errors import InputError, require_choice, require_count, warn

CPU_CACHE_BYTES = 256 << 20
FOR_MASKED = "score, surprisal, collect, linear_probe, similarity and anisotropy"


class Model:
    """A language model with its cached runs. Get one from `interp.load`."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner

    @property
    def bridge(self) -> Any:
        """The TransformerBridge. It has none of the edits of `edited`, and a masked model has none.

        You may edit its weights in any way. To notice that, every later call reads them once.
        """
        network = self._runner.network
        if network.bridge is not None:
            network.hand_out()
        return network.bridge

    @property
    def name(self) -> str:
        return self._runner.network.name

    @property
    def n_layers(self) -> int:
        return self._runner.network.n_layers

    @checked()
    @torch.inference_mode(False)
    def run(self, text: str | Iterable[int]) -> Run:
        """The cached forward pass of a plain text, or of token ids as they are."""
        return Run(runner_of(self), text)

    @checked()
    @torch.inference_mode(False)
    def edited(self, sites: Sites, replace_with: Replacing, layers: int | Iterable[int] | None = None) -> "Model":
        """A model that shares these weights, and makes an edit at every token. This one stays as it is.

        Args:
            sites: such as "head.9.9", or kinds of site, such as "resid_post", in each of `layers`.
            replace_with: `Add`, `Remove`, an array, "zero", or a function that treats each token by itself.
        """
        runner = runner_of(self)
        edits = [standing(runner.network, site, replace_with) for site in sites_or_kinds(runner, sites, layers)]
        return Model(runner.with_standing(edits))

    def clear_cache(self) -> None:
        """Free the memory that the cached runs take. No result depends on this."""
        self._runner.clear()

    def __repr__(self) -> str:
        network = self._runner.network
        edits = f", edited at {len(network.standing)} sites" if network.standing else ""
        return f"Model({self.name!r}, {self.n_layers} layers, {network.dtype}, {network.device}{edits})"


def runner_of(model: Model, masked: bool = False, beside: Runner | None = None) -> Runner:
    """The way in for probes. Those that can read a `masked` model say so.

    A call's second model is got `beside` its first, so that weights that they share are read only once.
    """
    if not isinstance(model, Model):
        raise InputError(f"Expected a model from interp.load(...), not a {type(model).__name__}.")
    if model._runner.network.is_masked and not masked:
        raise InputError(f"{model.name} is a masked model, and this needs a decoder. It works with {FOR_MASKED}.")
    is_read = beside is not None and beside.network.weights is model._runner.network.weights
    model._runner.notice_changes(read_weights=not is_read)
    return model._runner


@checked(
    trust_remote_code=Idle(lambda call: is_bridge(call["source"]), "the model is loaded already"),
)
@torch.inference_mode(False)
def load(
    source: str | PathLike[str] | Any,
    *,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    revision: str | None = None,
    chat: bool | None = None,
    bos: bool | str | None = None,
    engine: str = "auto",
    device_map: str | Mapping[str, Any] | int | torch.device | None = None,
    cache_bytes: int | None = None,
    trust_remote_code: bool = False,
    tokenizer: Any = None,
    masking: str | None = None,
) -> Model:
    """Load a hub id or a folder, of a model or of a PEFT adapter.

    A name is taken for a folder if there is one. A checkpoint that lacks weights, or whose weights do not fit its
    config, is refused. A TransformerBridge, or a model of transformers or PEFT that is in memory, is used as it is and
    left as it is.

    Args:
        device: by default the first there is of CUDA, MPS and the CPU.
        dtype: by default float32, or on a GPU that cannot hold that, the precision that the checkpoint was saved in.
        revision: a branch, tag or commit of a model on the hub. By default, the main branch.
        chat: whether dialogues use the chat template. By default, if there is one.
        bos: whether plain text starts with a BOS, or the token to start it with. By default, the tokenizer's.
        engine: "replay", "plain" for whole passes, or "auto" for replay wherever it is exact.
        device_map: spreads the model over devices, as in transformers.
        cache_bytes: the budget for cached runs. By default 256 MiB, or a tenth of a GPU's memory.
        trust_remote_code: whether code that is saved with the model may run.
        tokenizer: one of transformers, in place of the one that is saved with the model.
        masking: what a masked model has hidden while a token is scored: the rest of its "word" too, as by default, or
            only that "token".
    """
    require_choice("masking", "word" if masking is None else masking, MASKINGS)
    require_choice("engine", engine, ("auto", "replay", "plain"))
    if cache_bytes is not None:
        require_count("cache_bytes", cache_bytes, least=0)
    loading: dict[str, Any] = {"device": device, "dtype": dtype, "revision": revision, "device_map": device_map}
    if tokenizer is not None and (is_bridge(source) or not getattr(tokenizer, "is_fast", False)):
        raise InputError("tokenizer= takes a fast tokenizer of transformers, for a model that is not yet in a bridge.")
    recipe = None
    if isinstance(source, str | PathLike):
        checkpoint = Checkpoint.named(source, revision, trust_remote_code)
        network, loading["revision"] = boot(checkpoint, device, dtype, device_map, tokenizer, masking or "word")
        recipe = loading | {"source": checkpoint.location, "chat": chat, "bos": bos, "engine": engine}
        recipe |= {"cache_bytes": cache_bytes, "trust_remote_code": trust_remote_code, "tokenizer": tokenizer}
        recipe["masking"] = masking
    elif not is_bridge(source) and not is_in_memory(source):
        raise InputError(
            f"Expected a hub id, a folder, a transformers model or a TransformerBridge, not a {type(source).__name__}."
        )
    elif given := [name for name, value in loading.items() if value is not None]:
        raise InputError(f"A model in memory is used as it is. Set {given[0]} when you make it.")
    else:
        network = adopt(source, tokenizer, trust_remote_code, masking or "word")
        network.hand_out()
    if network.is_masked and engine == "replay":
        raise InputError('A masked model cannot be replayed, as every token sees all others. Use engine="auto".')
    if masking and not network.is_masked:
        warn("masking= does nothing here: the model is a decoder.")
    if cache_bytes is None:
        on_gpu = network.device.type == "cuda"
        cache_bytes = torch.cuda.mem_get_info(network.device)[1] // 10 if on_gpu else CPU_CACHE_BYTES
    return Model(Runner(network, Tokenizer(network, chat, bos), engine, cache_bytes, recipe))
