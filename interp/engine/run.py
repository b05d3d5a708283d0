"""The forward pass of one text, as users read it."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from interp.backend.sites import SITES, Site
from interp.backend.unembedding import Unembedding
from interp.backend.weights import are_unchanged
from interp.engine.cells import Pass
from interp.engine.runner import Runner
from interp.engine.trees import Tree
from interp.errors import ArgumentError, InputError, warn
from interp.stimuli.records import as_ids

CHANGED = "The model's weights or hooks have changed since this run was made. Run the text again."


class Run:
    """`run["resid_post", 6]` or `run["head.3.1"]` is a site's activation, and `run["blocks.6.ln1.hook_out"]` a hook's.

    Both are copies with no batch axis. A site's first axis is the token and its second the unit, but for
    `pattern`, which is `[head, query, key]` as in TransformerLens.

    Example:
        >>> interp.load("openai-community/gpt2").run("Dan went home")["resid_post", 6].shape
        torch.Size([4, 768])
    """

    def __init__(self, runner: Runner, text: str | Iterable[int]) -> None:
        self._runner = runner
        tokenizer = runner.tokenizer
        self._encoded = tokenizer.encode(text) if isinstance(text, str) else tokenizer.from_ids(as_ids(text))
        self.text = self._encoded.string
        self.ids = list(self._encoded.ids)
        if not self.ids:
            raise InputError("The text is empty.")
        runner.require_fits(len(self.ids), "The text")
        self._tree = Tree.line(self.ids)
        self._pass = runner.passes([self._tree], runner.usual_sites())[0]
        self._version, self._digests = runner.version, runner.network.weights.digests
        self._unembedding = runner.route.unembedding
        # On whole passes the logits are made at once, as a later pass might meet other hooks or weights.
        is_replayed = isinstance(self._unembedding, Unembedding)
        self._outputs = self._pass.final if is_replayed else runner.logits(self._pass, range(len(self.ids)))
        runner.cache.latest.clear()

    @property
    def tokens(self) -> list[str]:
        """The text of each token, including any BOS."""
        return self._runner.tokenizer.labels(self._encoded)

    @cached_property
    @torch.no_grad()
    def logprobs(self) -> Float[Tensor, " token"]:
        """Each token's log-probability. The first token has none, and is NaN."""
        self._require_the_same_unembedding()
        rows, tokens = torch.tensor([range(len(self.ids) - 1), self.ids[1:]], dtype=torch.long).to(self._outputs.device)
        logprobs = self._unembedding.pick_logprobs(self._outputs, rows, tokens)
        return torch.tensor([torch.nan, *logprobs.tolist()])

    @property
    @torch.no_grad()
    def logits(self) -> Float[Tensor, "token vocab"]:
        """The logits of the next token at each position, `[token, vocab]`."""
        self._require_the_same_unembedding()
        return self._unembedding.logits(self._outputs.clone())

    @torch.inference_mode(False)
    @torch.no_grad()
    def __getitem__(self, key: tuple[str, int] | Site | str) -> Tensor:
        if isinstance(key, str):
            kind, dot, _ = key.partition(".")
            # Some hook points start as a site does, such as "embed.hook_out".
            is_site = kind in SITES and (dot or kind == "embed") and key not in self._runner.network.points
            return self[Site.parse(key)] if is_site else self._at_hook(key)
        if not isinstance(key, Site) and not (isinstance(key, tuple) and len(key) in (2, 3)):
            raise ArgumentError(f'Give a site and its layer, as in run["resid_post", 0], not {key!r:.60}.')
        site = key if isinstance(key, Site) else Site(*key)
        for name in ("at", "keys"):
            if getattr(site, name) is not None:
                warn(f"{name}= does nothing here: a run gives every token.")
        if site.basis is not None:
            raise InputError("A run gives a site's own activations. For features, use collect.")
        is_new = (site.name, site.layer) not in self._pass
        if is_new:
            self._require_the_same_model()
        self._runner.routing.require(site)
        if is_new:
            more = self._runner.passes([self._tree], [site.name])[0]
            self._runner.cache.latest.clear()
            self._pass = Pass(self._tree, self._pass.activations | {site.name: more.activations[site.name]})
        activation = self._pass[site.name, site.layer].clone()
        if site.unit is not None:
            return activation[:, site.unit]
        return activation.transpose(0, 1) if site.name == "pattern" else activation

    def _at_hook(self, name: str) -> Tensor:
        if name not in self._runner.network.points:
            hint = f'Give its layer too, as in run["{name}", 0].' if name in SITES else "See model.bridge.hook_dict."
            raise InputError(f'There is no hook "{name}". {hint}')
        self._require_the_same_model()
        seen: list[Tensor] = []

        def keep(activation: Tensor) -> Tensor:
            seen.append(activation.clone())
            return activation

        self._runner.network.forward_pass()(np.array([self.ids]), {(name, 0): [keep]}, np.arange(len(self.ids)))
        return seen[0]

    def _require_the_same_model(self) -> None:
        """An activation that is computed later must come from the same model as those that were computed at first."""
        runner = self._runner
        runner.notice_changes()
        runner.require_fits(len(self.ids), "The text")
        if runner.version == self._version:
            return
        final = runner.passes([self._tree])[0].final
        tolerance = min(1000 * runner.network.last_digit, 0.05) * final.abs().max().item()
        if not torch.allclose(final, self._pass.final, rtol=0, atol=tolerance):
            raise InputError(CHANGED)

    def _require_the_same_unembedding(self) -> None:
        """On replay, logits are made when they are asked for, with the weights that the model has then."""
        if isinstance(self._unembedding, Unembedding):
            linear = self._unembedding.linear
            if not are_unchanged([x for x in (linear.weight, linear.bias) if x is not None], self._digests):
                raise InputError(CHANGED)

    def __repr__(self) -> str:
        return f"Run({self.tokens})"
