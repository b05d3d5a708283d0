"""Random streams that depend on what they are for, and not on the order in which they are asked."""

import hashlib

import numpy as np


def stream(seed: int, *purpose: object) -> np.random.Generator:
    digest = hashlib.sha256("\0".join(map(str, (seed, *purpose))).encode(errors="replace")).digest()
    return np.random.default_rng(int.from_bytes(digest[:16]))
