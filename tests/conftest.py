from contextlib import ExitStack, closing

import pytest
from hypothesis import settings

# The same examples on every run, and no deadline: a first call may compile a kernel.
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def closed():
    """``closed(env)`` returns the env, and closes it when the test ends."""
    with ExitStack() as stack:
        yield lambda env: stack.enter_context(closing(env))
