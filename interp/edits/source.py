"""Where a patch's values come from, if not from the same place in the same model."""

from dataclasses import dataclass

from interp.arguments import require_type
from interp.backend.sites import as_at
from interp.edits.options import At
from interp.errors import InputError, require_count
from interp.model import Model


@dataclass(frozen=True)
class Source:
    """Take a patch's values from another `model`, another `layer`, or other positions `at`.

    They still come from the other side of the pair, or from a single text itself. The model reads the very same tokens.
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
