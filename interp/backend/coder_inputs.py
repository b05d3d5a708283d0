"""The steps from a model's activations to those that an autoencoder was trained on."""

from dataclasses import dataclass

from jaxtyping import Float
from torch import Tensor

Rows = Float[Tensor, "row width"]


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

    def prepared(self, rows: Rows) -> Rows:
        rows = self._moved(rows)
        return rows if self.eps is None else rows / self._scale(rows, self.eps)

    def in_the_sites_scale(self, change: Rows, rows: Rows) -> Rows:
        """Turn a change of the prepared rows into the change of the `rows` that gives it, at their present scale."""
        if self.eps is None or self.reads:
            return change
        return change * self._scale(self._moved(rows), self.eps)

    def _moved(self, rows: Rows) -> Rows:
        rows = rows.float() if self.offset is None else rows.float() - self.offset.to(rows.device)
        return rows - rows.mean(-1, keepdim=True) if self.centres else rows

    @staticmethod
    def _scale(rows: Rows, eps: float) -> Float[Tensor, "row 1"]:
        return (rows.square().mean(-1, keepdim=True) + eps).sqrt()

    @property
    def described(self) -> str:
        """The steps that give a coder of the same weights other features or errors, for its digest."""
        steps = {
            f" of {self.reads}": self.reads not in (None, "mlp_in"),
            " without the value bias": self.offset is not None,
            " normalised": self.eps is not None,
            " for a centred output": self.centres_output,
        }
        return "".join(words for words, is_taken in steps.items() if is_taken)
