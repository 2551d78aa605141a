"""Prepare the worker processes of a ``SubprocVecEnv`` or an ``AsyncVectorEnv``."""

import pickle
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AsyncVectorEnv

from safepg_gym.rollouts.seeding import seed_globals

_MAILBOX = "_safepg_mailbox"


def require_in_step(env: Any) -> None:
    """An unread answer would be taken for the next one. ``AsyncVectorEnv`` checks this by itself."""
    if not isinstance(env, AsyncVectorEnv) and (env.waiting or any(pipe.poll() for pipe in env.remotes)):
        raise ValueError(
            "This SubprocVecEnv was closed or interrupted in mid-step. Make a new one and call set_env."
        )


def seed_workers(env: Any, seed: np.random.SeedSequence) -> None:
    """Forked workers inherit one state of NumPy's global generator, so envs that use it repeat each other."""
    seeds = np.random.SeedSequence(seed.generate_state(4)).spawn(env.num_envs)
    _run(env, [_Call(seed_globals, (each,)) for each in seeds])


def let_specs_travel(env: Any) -> None:
    """A spec holds its wrappers' arguments, and a worker that is asked for one with a lambda would die."""
    _run(env, [_Call(_send_specs_by_cloudpickle, ())] * env.num_envs)


def _send_specs_by_cloudpickle() -> None:
    ForkingPickler.register(EnvSpec, lambda spec: (pickle.loads, (cloudpickle.dumps(spec),)))


class _Call(NamedTuple):
    """Runs in the process that unpickles it."""

    function: Callable[..., None]
    arguments: tuple[Any, ...]

    def __reduce__(self) -> Any:
        return self.function, self.arguments


def _run(env: Any, calls: list[_Call]) -> None:
    # Neither class can run a function in a worker, but both can send it a value.
    if isinstance(env, AsyncVectorEnv):
        env.set_attr(_MAILBOX, calls)
    else:
        for index, call in enumerate(calls):
            env.set_attr(_MAILBOX, call, index)
