"""What the results of patching features share."""

import pandas as pd

from interp.results.base import Result


class WithFeatures(Result):
    @property
    def features(self) -> pd.DataFrame:
        """List the largest or chosen features, their `strongest` tokens in the items, and what each `promotes`."""
        return self._extra_table("features", "Give a basis, and for a patch the features' numbers as units.")
