"""Which route a call takes, and why; and which sites can be trusted on it."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from interp.backend.network import Network
from interp.backend.sites import Site
from interp.backend.tokenizer import Tokenizer
from interp.backend.wiring import TRACED, Wiring
from interp.engine.batching import out_of_memory
from interp.engine.replay import Replay
from interp.engine.route import Route
from interp.engine.selfcheck import Trial, Verdict
from interp.engine.whole import Whole
from interp.errors import InputError, first_line, warn

HOOKED = "the model has hooks of its own, which may count on whole texts"
# An edit of these changes what a head or an MLP sends, and not how that arrives.
SENDERS_OWN = ("head", "neuron", "router", "expert", "mlp_out")


class Routing:
    def __init__(self, network: Network, tokenizer: Tokenizer, engine: str) -> None:
        self.network, self.tokenizer, self.engine = network, tokenizer, engine
        self._warned: set[str] = set()
        self.new_call(rebuilt=True, changed=True)

    def new_call(self, rebuilt: bool, changed: bool) -> None:
        if rebuilt:
            # What a site is depends on how the model is built, and not on its weights.
            self._verdicts: dict[tuple[str, bool], Verdict] = {}
        if changed:
            self.whole = Whole(self.network)
            self._trial: Trial | None = None
            self._replay: Replay | str | None = None
            self._wiring: Wiring | None = None
            self.distance: float | None = None
        self.whole.new_call()
        # Why this call alone cannot be replayed, and the sites that it could have only on replay.
        self._this_call: str | None = None
        self._replayed_sites: list[str] = []

    @contextmanager
    def _trying(self) -> Iterator[Trial]:
        with torch.inference_mode(False), torch.no_grad(), self.network.unhooked():
            self._trial = self._trial or Trial(self.network, self.tokenizer, Whole(self.network))
            with warnings.catch_warnings():
                # TransformerLens warns of a hook that has no effect, which is what a trial is there to find.
                warnings.filterwarnings("ignore", "A hook on ", module="transformer_lens")
                yield self._trial

    @property
    def replay(self) -> Replay | str:
        """Give the replay, or say why the model cannot be replayed."""
        if self.engine == "plain" or self.network.is_hooked:
            return 'it was loaded with engine="plain"' if self.engine == "plain" else HOOKED
        if self._replay is None:
            with self._trying() as trial:
                self._replay = self._checked_replay(trial)
        return self._replay

    def _checked_replay(self, trial: Trial) -> Replay | str:
        try:
            self.distance = trial.of_replay(replay := Replay(self.network))
        except NotImplementedError as reason:
            return str(reason)
        except Exception as error:  # A family that no one has tried may fail in any way, in code that is not ours.
            if out_of_memory(error):
                raise
            return f"its layers do not run on flat rows ({type(error).__name__}: {first_line(error)[:100]})"
        return replay

    @property
    def route(self) -> Route:
        replay = self._this_call or self.replay
        if not isinstance(replay, str):
            return replay
        if self.engine == "replay":
            raise InputError(f'This model cannot be replayed: {replay}. Use engine="auto".')
        if self.engine != "plain" and replay not in self._warned:
            self._warned.add(replay)
            warn(f"Using whole passes, which are slower, because {replay}.")
        return self.whole

    def note_length(self, tokens: int) -> None:
        if not isinstance(replay := self.replay, str) and tokens > replay.stack.longest:
            self._this_call = f"beyond {replay.stack.longest:,} tokens its positions depend on the text's length"

    def verdict(self, site: str) -> Verdict:
        replay = None if isinstance(self.replay, str) else self.replay
        if (key := (site, replay is None)) not in self._verdicts:
            with self._trying() as trial:
                self._verdicts[key] = trial.of_site(site, replay)
        return self._verdicts[key]

    def require(self, site: Site) -> None:
        """The site must be there, and pass its trial. If it does so only on whole passes, this call takes those."""
        self.network.require(site)
        verdict = self.verdict(site.name)
        if verdict.replay is None and self._this_call is None:
            self._replayed_sites += [site.name] * (verdict.plain is not None)
            return
        for name in (site.name, *self._replayed_sites):
            if problem := self.verdict(name).plain:
                raise InputError(f'The site "{name}" cannot be used on this model\'s whole passes: {problem}.')
        if not isinstance(self.replay, str):
            self._this_call = self._this_call or f'the site "{site.name}" fails on replay: {verdict.replay}'

    def wiring(self, purpose: str) -> Wiring:
        """How the heads and MLPs add up into the stream, for methods that take that apart."""
        try:
            if self.network.is_hooked or self.network.bridge.compatibility_mode:
                raise NotImplementedError(
                    "it has hooks of its own" if self.network.is_hooked else "the bridge is in compatibility mode"
                )
            if edited := [own.site for own in self.network.standing if own.site.name not in SENDERS_OWN]:
                raise NotImplementedError(f"with {edited[0].name} edited, its heads and MLPs no longer add up")
            if self._wiring is None:
                route = self.route
                with self._trying() as trial:
                    self._wiring = Wiring(self.network, trial.run(route, TRACED).activations)
        except NotImplementedError as reason:
            raise InputError(f"{purpose} is not available for this model: {reason}.") from None
        return self._wiring
