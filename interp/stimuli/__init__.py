"""Pairs, word pairs and ratings: their files, named data sets and corpus mining. Nothing here needs torch."""

import lazy_loader

# `interp.datasets` is this package's module of that name.
__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, submodules=["datasets"])
