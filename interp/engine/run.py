"""The forward pass of one text, as users read it."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from interp.backend.sites import ENCODER_DECODER_SITES, Site, kind_of, name_and_numbers
from interp.backend.unembedding import NoUnembedding, Unembedding
from interp.backend.weights import are_unchanged
from interp.engine.cells import Pass, Scored
from interp.engine.replay import Replay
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

    def __init__(self, runner: Runner, text: str | Iterable[int], answer: str | None = None) -> None:
        self._runner = runner
        tokenizer, network = runner.tokenizer, runner.network
        encoded = tokenizer.encode(text) if isinstance(text, str) else tokenizer.from_ids(as_ids(text))
        if not encoded.ids:
            raise InputError("The text is empty.")
        runner.require_fits(len(encoded.ids), "The text")
        self.text, self._length = encoded.string, len(encoded.ids)
        closing = network.closing_of(encoded.ids)
        self._encoded = replace(tokenizer.from_ids(closing, after=encoded), words=encoded.words) if closing else encoded
        self.ids = list(self._encoded.ids)
        self._tree = Tree.line(self.ids)
        self._answer = None
        if network.kind == "encoder-decoder":
            self._answer = tokenizer.encode_answer(answer or "")
            runner.require_fits(len(self._answer.ids), "The answer")
            self._tree = Tree.line(self._answer.ids, self.ids)
        elif answer is not None:
            raise InputError("answer= is for an encoder-decoder. This model reads one text, so put the answer into it.")
        self._pass = runner.passes([self._tree], runner.usual_sites())[0]
        self._version, self._digests = runner.version, runner.network.weights.digests
        # Except on a decoder's replay, the logits are made at once, as a later pass might meet other hooks or weights.
        self._unembedding: Unembedding | NoUnembedding = NoUnembedding()
        if isinstance(runner.route, Replay):
            self._unembedding, self._outputs = runner.route.unembedding, self._pass.final
        else:
            self._outputs = runner.logits(self._pass, range(len(self._tree)))
        runner.cache.latest.clear()

    @property
    def tokens(self) -> list[str]:
        """The text of each token, including any BOS, and any token that closes an encoder's text."""
        return self._runner.tokenizer.labels(self._encoded)

    @property
    def answer_tokens(self) -> list[str]:
        """The tokens of an encoder-decoder's decoder, which its sites, `logits` and `logprobs` go by."""
        return [] if self._answer is None else self._runner.tokenizer.labels(self._answer)

    @cached_property
    @torch.no_grad()
    def logprobs(self) -> Float[Tensor, " token"]:
        """Each token's log-probability. The first token has none, and is NaN. A masked model's are those of `score`."""
        if self._runner.network.kind == "masked":
            self._require_the_same_model()
            (values,) = self._runner.logprobs([Scored(self.ids[: self._length], 1, self._length, self._encoded.words)])
            return torch.tensor([torch.nan, *values, *[torch.nan] * (len(self.ids) - self._length)])
        self._require_the_same_unembedding()
        ids = self._tree.tokens
        rows, tokens = torch.tensor([range(len(ids) - 1), ids[1:]], dtype=torch.long).to(self._outputs.device)
        logprobs = self._unembedding.pick_logprobs(self._outputs, rows, tokens)
        return torch.tensor([torch.nan, *logprobs.tolist()])

    @property
    @torch.no_grad()
    def logits(self) -> Float[Tensor, "token vocab"]:
        """The logits at each position, `[token, vocab]`: of the next token, or in a masked model of that token."""
        self._require_the_same_unembedding()
        return self._unembedding.logits(self._outputs.clone())

    @torch.inference_mode(False)
    @torch.no_grad()
    def __getitem__(self, key: tuple[str, int] | Site | str) -> Tensor:
        if isinstance(key, str):
            kind, numbers = name_and_numbers(key)
            # Some hook points start as a site does, such as "embed.hook_out".
            is_site = kind in ENCODER_DECODER_SITES and (numbers or kind_of(kind) == "embed")
            is_site = is_site and key not in self._runner.network.points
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
        return activation.transpose(0, 1) if site.is_pattern else activation

    def _at_hook(self, name: str) -> Tensor:
        if name not in self._runner.network.points:
            hint = "See model.bridge.hook_dict." if self._runner.network.bridge else "interp.check lists the sites."
            if name in ENCODER_DECODER_SITES:
                hint = f'Give its layer too, as in run["{name}", 0].'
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
        runner.require_fits(self._length, "The text")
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
