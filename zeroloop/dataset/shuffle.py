"""A shuffle that gives the same order on every machine and with every version of NumPy."""

import hashlib
from functools import lru_cache

import numpy as np


@lru_cache(maxsize=2)  # every step of an epoch asks for the same permutation
def seeded_permutation(count: int, key: str) -> np.ndarray:
    """A read-only permutation of range(count) that depends only on `key`.

    A resumed run must see the same rows, so this order must never change. NumPy's random generators may change between
    releases, so the random numbers come from the SHAKE-128 hash instead.
    """
    random_bytes = hashlib.shake_128(key.encode()).digest(8 * count)
    random_numbers = np.frombuffer(random_bytes, "<u8")  # [count]
    permutation = np.argsort(random_numbers, kind="stable")
    permutation.flags.writeable = False  # the cache hands the same array to every caller
    return permutation
