from contextlib import ExitStack, closing

import gymnasium as gym
import pytest
from gymnasium.wrappers import TimeLimit
from hypothesis import settings

# The same examples on every run, and no deadline: a first call may compile a kernel.
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def own_time_limit(monkeypatch):
    """Importing RL Zoo replaces this class everywhere, and workers could then not unpickle the original."""
    for module in (gym.wrappers, gym.wrappers.common):
        monkeypatch.setattr(module, "TimeLimit", TimeLimit)


@pytest.fixture
def closed():
    """``closed(env)`` returns the env, and closes it when the test ends."""
    with ExitStack() as stack:
        yield lambda env: stack.enter_context(closing(env))
