"""Mechanistic interpretability on minimal pairs.

The names in `__init__.pyi`, and nothing else in the package, are the public API. Each is imported on first use, so that
reading files and saved results never loads torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
