"""The values of `method=` in `subspace`: the ways to find a site's directions.

Each way gets the activations of two classes, which are the clean and the corrupt side unless a label says otherwise.
Options and results read this file, so what needs torch is imported only when it is used.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from jaxtyping import Float
    from torch import Tensor

    Classes = Float[Tensor, "2 row width"]
    Directions = Float[Tensor, "rank width"]

FittingName = Literal["das", "mean", "probe", "pca"]


@dataclass(frozen=True)
class Fitting:
    # How a result's description names it.
    words: str
    find_directions: Callable[[Classes], Directions]
    # Whether it finds the one direction that leads from one class to the other, so that it matters which is which.
    separates_classes: bool = False
    # Whether the directions are only a start, from which they are trained on the model's answers.
    is_trained: bool = False


def _mean_difference(classes: Classes) -> Directions:
    return (classes[0] - classes[1]).mean(0, keepdim=True)


def _regression_weights(classes: Classes) -> Directions:
    from interp.methods.subspaces.linear_probe import default_classifier

    labels = [1] * len(classes[0]) + [0] * len(classes[1])
    return classes.new_tensor(default_classifier().fit(classes.flatten(0, 1).double().numpy(), labels)[-1].coef_)


def _principal_components(classes: Classes) -> Directions:
    import torch

    differences = classes[0] - classes[1]
    _, sizes, directions = torch.linalg.svd(differences, full_matrices=False)
    directions = directions[sizes > 1e-5 * sizes[0]]
    # A component's sign is arbitrary, so each is turned to point towards the first class.
    return directions * torch.where(directions @ differences.sum(0) < 0, -1, 1)[:, None]


FITTINGS = {
    "das": Fitting("distributed alignment search", _principal_components, is_trained=True),
    "mean": Fitting("the difference of means", _mean_difference, separates_classes=True),
    "probe": Fitting("logistic regression", _regression_weights, separates_classes=True),
    "pca": Fitting("the principal components of the differences", _principal_components),
}
