"""The forward pass of one text, as users read it."""

from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor

from interp.backend.sites import SITES, Site
from interp.engine.runner import Runner
from interp.engine.trees import Tree
from interp.errors import ArgumentError, InputError, warn


class Run:
    """`run["resid_post", 6]` is a site's activation and `run["blocks.6.ln1.hook_out"]` any hook's.

    Both are copies with no batch axis. A site's first axis is the token and its second the unit, but for
    `pattern`, which is `[head, query, key]` as in TransformerLens.
    """

    def __init__(self, runner: Runner, text: str) -> None:
        self._runner = runner
        self.text = text
        self._encoded = runner.tokenizer.encode(text)
        self.ids = list(self._encoded.ids)
        if not self.ids:
            raise InputError("The text is empty.")
        runner.require_fits(len(self.ids), "The text")
        self._tree = Tree.line(self.ids)
        self._pass = runner.passes([self._tree], runner.usual_sites())[0]

    @property
    def tokens(self) -> list[str]:
        return self._runner.tokenizer.labels(self._encoded)

    @cached_property
    def logprobs(self) -> Float[Tensor, " token"]:
        """Each token's log-probability. The first token has none, and is NaN."""
        found = self._runner.cached_logprobs([self._pass], [list(enumerate(self.ids[1:]))])[0]
        return torch.tensor([torch.nan, *found])

    @property
    def logits(self) -> Float[Tensor, "token vocab"]:
        return self._runner.logits(self._pass, range(len(self.ids)))

    @torch.inference_mode(False)
    @torch.no_grad()
    def __getitem__(self, key: tuple[str, int] | Site | str) -> Tensor:
        network = self._runner.network
        if isinstance(key, str):
            if key not in network.points:
                hint = f'Give its layer too, as in run["{key}", 0].' if key in SITES else "See model.bridge.hook_dict."
                raise InputError(f'There is no hook "{key}". {hint}')
            seen: list[Tensor] = []

            def keep(activation: Tensor) -> Tensor:
                seen.append(activation.clone())
                return activation

            network.logits(self.ids, {(key, 0): [keep]})
            return seen[0]
        if not isinstance(key, Site) and not (isinstance(key, tuple) and len(key) in (2, 3)):
            raise ArgumentError(f'Give a site and its layer, as in run["resid_post", 0], not {key!r:.60}.')
        site = key if isinstance(key, Site) else Site(*key)
        if site.at is not None:
            warn("at= does nothing here: a run gives every token.")
        network.require(site)
        if site.name not in self._pass.activations:
            self._pass.activations |= self._runner.passes([self._tree], [site.name])[0].activations
        activation = self._pass[site.name, site.layer].clone()
        if site.unit is not None:
            return activation[:, site.unit]
        return activation.transpose(0, 1) if site.name == "pattern" else activation

    def __repr__(self) -> str:
        return f"Run({self.tokens})"
