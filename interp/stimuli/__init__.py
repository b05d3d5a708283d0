"""The items that a model is given, and their files. Nothing here needs torch.

A file is read in three steps. `formats` and `records` give its rows under its own column names, `tables` finds the
role of each column, and a reader such as `pair_files` or `region_files` makes items of the rows.
"""

import lazy_loader

# `interp.datasets` is this package's module of that name.
__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, submodules=["datasets"])
