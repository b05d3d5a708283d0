"""The ways in which users name an edit, its positions and its metric. Importing this loads no torch."""

from abc import ABC
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from jaxtyping import Float

from interp.arguments import checked, listed
from interp.errors import require_count
from interp.stimuli.pairs import Pair

if TYPE_CHECKING:
    from torch import Tensor

    from interp.backend.arrays import Vectors
else:

    class Tensor(ABC):  # noqa: B024
        """Stands for `torch.Tensor`, so that an argument can be checked against it without importing torch."""

        @classmethod
        def __subclasshook__(cls, other: type) -> bool:
            return any((base.__module__, base.__name__) == ("torch", "Tensor") for base in other.__mro__)


MOST_SCALES = 1000


class Add:
    """Add a vector to the activation. Pass it as `replace_with`.

    Args:
        vector: an array of the site's shape, a dict of them by site, or a .npy or .safetensors file.
        scale: how many times it is added. A list of scales measures each in turn.
    Example:
        >>> interp.load("openai-community/gpt2").edited("resid_post.6", interp.Add([0.1] * 768, scale=2))
    """

    _name = "add"

    @checked()
    def __init__(self, vector: Any, scale: float | Iterable[float] = 1.0) -> None:
        from interp.backend.arrays import Vectors

        self._vectors = Vectors(vector)
        self.scale: float | list[float]
        if isinstance(scale, Iterable):
            self.scale = [float(number) for number in listed("scale", scale)]
            require_count("the number of scales", len(self.scale), most=MOST_SCALES)
        else:
            self.scale = float(scale)

    def __repr__(self) -> str:
        return f"Add({self._vectors}, scale={self.scale})"


class Remove:
    """Project some directions out of the activation. Pass it as `replace_with`.

    Args:
        vector: one direction, `[width]`, or several, `[rank, width]`, given as for `Add`.
    Example:
        >>> interp.load("openai-community/gpt2").edited("resid_post.6", interp.Remove([1.0] + [0.0] * 767))
    """

    _name = "remove"

    @checked()
    def __init__(self, vector: Any) -> None:
        from interp.backend.arrays import Vectors

        self._vectors = Vectors(vector)

    def __repr__(self) -> str:
        return f"Remove({self._vectors})"


# The tokens to edit or to read, such as "last", "subject:first" or a position.
At = str | int
Direction = Literal["sufficiency", "necessity"]

NamedEdit = Literal["pair", "zero", "mean", "resample"]
# Each of these has a `_name`, which is its key in `EDIT_KINDS`.
EditObject = Add | Remove
# It gets the activation and the source's, and returns the new activation.
EditFunction = Callable[[Float[Tensor, "token ..."], Float[Tensor, "token ..."]], Float[Tensor, "token ..."]]
# An array, a number, a list or a dict of them is put in the activation's place.
UsersEdit = EditObject | np.ndarray | Tensor | float | list | Mapping[Any, Any] | EditFunction
# Every form of `replace_with`.
Replacing = NamedEdit | UsersEdit

NamedMetric = Literal["logp", "prob", "prob_diff", "kl"]
MetricFunction = Callable[[Float[Tensor, "read vocab"], Pair], Float[Tensor, ""]]
MetricChoice = NamedMetric | MetricFunction | None
# `patch` and `sweep` can also read every token of a text, or a word's vector.
PatchMetric = Literal[NamedMetric, "kl_all", "cosine"] | MetricFunction | None


def edit_name(replace_with: object) -> str:
    """Give the name that a user's `replace_with` has in `EDIT_KINDS`."""
    if isinstance(replace_with, str):
        return replace_with
    if isinstance(replace_with, EditObject):
        return replace_with._name
    return "function" if callable(replace_with) else "set"


def vectors_of(edit: Add | Remove) -> "Vectors":
    """These are no public attribute, so that users see only what they gave."""
    return edit._vectors
