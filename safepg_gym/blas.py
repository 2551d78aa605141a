"""Keep BLAS to one thread.

Our products are small, so its threads mostly spin and fight ours. And a sum must not depend on their number.
"""

from contextlib import AbstractContextManager
from functools import cache

import numpy as np
import scipy.linalg  # noqa: F401  # loads the BLAS that Numba calls, so that the controller finds it
from threadpoolctl import ThreadpoolController

_THREADED_SIZE = 2**18  # the multiplications from which OpenBLAS shares a product out


def product(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Of two matrices, between an env's steps. A limit on all of a rollout would bind the env too."""
    if left.size * right.shape[1] < _THREADED_SIZE:
        return left.dot(right)
    with one_thread():
        return left.dot(right)


def one_thread() -> AbstractContextManager[object]:
    return _controller().limit(limits=1)


@cache
def _controller() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")
