"""Keep BLAS to one thread.

Our products are small, so its threads mostly spin and fight ours. And a sum must not depend on their number.
"""

from contextlib import AbstractContextManager
from functools import cache

import scipy.linalg  # noqa: F401  # loads the BLAS that Numba calls, so that the controller finds it
from threadpoolctl import ThreadpoolController


def one_thread() -> AbstractContextManager[object]:
    return _controller().limit(limits=1)


@cache
def _controller() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")
