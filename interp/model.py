"""The model that users hold, and `Source`, with which a patch takes its values from another model.

The options of every method mention `Model`, and the command line reads those without loading torch. So whatever
needs torch is imported where it is used.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from interp.arguments import checked, require_type
from interp.backend.sites import Site, as_at
from interp.edits.options import At, UsersEdit, edit_name
from interp.errors import InputError, require_count, warn
from interp.stimuli.pairs import Pair
from interp.stimuli.sources import as_items
from interp.stimuli.tables import TableLike

if TYPE_CHECKING:
    from interp.engine.run import Run
    from interp.engine.runner import Runner


class Model:
    """A language model with its cached runs. Get one from `interp.load`.

    Example:
        >>> interp.load("openai-community/gpt2").run("Dan went home").tokens
        ['<|endoftext|>', 'Dan', ' went', ' home']
    """

    def __init__(self, runner: "Runner") -> None:
        self._runner = runner

    @property
    def bridge(self) -> Any:
        """The TransformerBridge. It has none of the edits of `edited`, and a model with an encoder has none.

        You may edit its weights in any way. To notice that, every later call reads them once.
        """
        network = self._runner.network
        if network.bridge is not None:
            network.hand_out()
        return network.bridge

    @property
    def tokenizer(self) -> Any:
        """The model's tokenizer of transformers. To see a text's tokens as a probe does, use `run(text).tokens`."""
        return self._runner.network.tokenizer

    @property
    def name(self) -> str:
        """The hub id or the folder that it was loaded from."""
        return self._runner.network.name

    @property
    def n_layers(self) -> int:
        """How many layers it has. For an encoder-decoder, this counts those of the deeper half."""
        return self._runner.network.n_layers

    @checked()
    def run(self, text: str | Iterable[int], answer: str | None = None) -> "Run":
        """Run a plain `text`, or token ids as they are, and give the `Run` that holds its activations and logits.

        An encoder-decoder's encoder reads the text, and its decoder reads any `answer` after its start token.
        """
        import torch

        from interp.engine.run import Run

        with torch.inference_mode(False):
            return Run(runner_of(self), text, answer)

    @checked()
    def edited(
        self,
        sites: Site | str | Iterable[Site | str],
        replace_with: str | UsersEdit,
        layers: int | Iterable[int] | None = None,
        *,
        texts: Pair | TableLike | None = None,
    ) -> "Model":
        """Give a model that shares these weights, and makes an edit at every token. This one stays as it is.

        Args:
            sites: such as "head.9.9", or kinds of site, such as "resid_post", in each of `layers`.
            replace_with: `Add`, `Remove`, an array, "zero", "mean", or a function that treats each token by itself.
            layers: the layers of the kinds of site. By default, all that have them.
            texts: for "mean", the texts or items over whose tokens it is taken. Each one's first token is left out.
        """
        import torch

        from interp.edits.interventions import standing_edits
        from interp.engine.selection import sites_or_kinds

        is_mean = edit_name(replace_with) == "mean"
        if is_mean and texts is None:
            raise InputError('A mean needs the texts that it is taken over, as in edited(sites, "mean", texts=[...]).')
        if texts is not None and not is_mean:
            warn('texts= does nothing here: it is for replace_with="mean".')
        items = as_items(texts) if is_mean and texts is not None else ()
        with torch.inference_mode(False):
            runner = runner_of(self)
            edits = standing_edits(runner, sites_or_kinds(runner, sites, layers), replace_with, items)
            return Model(runner.with_standing(edits))

    def clear_cache(self) -> None:
        """Free the memory that the cached runs take. No result depends on this."""
        self._runner.cache.clear()

    def __repr__(self) -> str:
        network = self._runner.network
        edits = f", edited at {len(network.standing)} sites" if network.standing else ""
        return f"Model({self.name!r}, {self.n_layers} layers, {network.dtype}, {network.device}{edits})"


@dataclass(frozen=True)
class Source:
    """Where a patch takes its values from: still the other side of the pair, or a single text itself, but elsewhere.

    Args:
        model: another model, which reads the very same tokens.
        layer, at: another layer, and other positions.
    Example:
        >>> model, pairs = interp.load("openai-community/gpt2"), interp.datasets.ioi()[:2]
        >>> interp.patch(model, pairs, "resid_post.9", at="last", source=interp.Source(layer=10))
    """

    model: Model | None = None
    layer: int | None = None
    at: At | None = None

    def __post_init__(self) -> None:
        require_type("model", self.model, Model | None)
        require_type("at", self.at, At | None)
        if self.layer is not None:
            require_count("layer", self.layer, least=0)
            object.__setattr__(self, "layer", int(self.layer))
        if self.at is not None:
            object.__setattr__(self, "at", as_at(self.at))
        if self.at == "each":
            raise InputError('A source has no at="each". Leave it out, and each token takes its partner\'s values.')


def runner_of(model: Model, beside: "Runner | None" = None) -> "Runner":
    """Give the model's runner, after it has looked for changes to the weights. Every method starts with this.

    For a call's second model, `beside` is the first one's runner, so that the weights which they share are read once.
    """
    if not isinstance(model, Model):
        raise InputError(f"Expected a model from interp.load(...), not a {type(model).__name__}.")
    runner = model._runner
    if runner is beside:
        return runner
    shares_weights = beside is not None and beside.network.weights is runner.network.weights
    runner.notice_changes(read_weights=not shares_weights)
    return runner
