"""What the results of `steer` and `generate` share: the *shift*, which is the vector that steering adds at a site."""

import numpy as np

from interp.errors import InputError
from interp.results.arrays import BySite
from interp.results.base import Result
from interp.results.text import counted


class WithShift(Result):
    def _describe_inputs(self) -> list[str]:
        sentences = super()._describe_inputs()
        if source := self.provenance.shown.get("shift_from"):
            pairs = counted(source["pairs"], "other pair")
            sentences.append(f'The difference to steer by came from {pairs}, starting with "{source["first"]}".')
        return sentences

    @property
    def shift(self) -> dict[str, np.ndarray]:
        """Give the vectors that were added, by site, before any scale and sign."""
        if not self.arrays:
            raise InputError('This result holds no shift. It is kept by steer and generate, with "shift" or Add.')
        return BySite({site: vector.copy() for site, vector in self.arrays.items()})
