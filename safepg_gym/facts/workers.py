"""Run a function on each env of a ``SubprocVecEnv`` or an ``AsyncVectorEnv``, inside its worker."""

import pickle
from collections.abc import Callable
from typing import Any

import cloudpickle
import gymnasium as gym
from gymnasium.vector import AsyncVectorEnv

_MAILBOX, _VISIT = "_safepg_mailbox", "_safepg_visit"


def require_in_step(env: Any) -> None:
    """An unread answer would be taken for the next one. ``AsyncVectorEnv`` checks this by itself."""
    is_async = isinstance(env, AsyncVectorEnv)
    if env.closed or (not is_async and (env.waiting or any(pipe.poll() for pipe in env.remotes))):
        raise ValueError(
            f"This {type(env).__name__} was closed or interrupted in mid-step. "
            "Make a new one and call set_env."
        )


def visit(env: Any, function: Callable[..., Any], *arguments: Any) -> list[Any]:
    """``function(copy, *arguments)`` for each copy. ``prepare`` must have been called."""
    call = env.call if isinstance(env, AsyncVectorEnv) else env.env_method
    answers = [pickle.loads(each) for each in call(_VISIT, cloudpickle.dumps((function, arguments)))]
    for _, error in answers:
        if error:
            raise error
    return [result for result, _ in answers]


def prepare(env: Any) -> None:
    """Workers call only the env's own methods, so give every env in them one that calls anything."""
    run(env, _add_visit, [()] * env.num_envs)


def run(env: Any, function: Callable[..., None], arguments: list[tuple[Any, ...]]) -> None:
    """Call ``function`` in each worker, with that worker's own arguments."""
    calls = [_Call(function, each) for each in arguments]
    if isinstance(env, AsyncVectorEnv):
        env.set_attr(_MAILBOX, calls)
    else:
        for index, call in enumerate(calls):
            env.set_attr(_MAILBOX, call, index)


class _Call:
    """Runs in the process that unpickles it."""

    def __init__(self, function: Callable[..., None], arguments: tuple[Any, ...]) -> None:
        self._call = function, arguments

    def __reduce__(self) -> Any:
        return self._call


def _add_visit() -> None:
    setattr(gym.Env, _VISIT, _visit)


def _visit(env: gym.Env, packed: bytes) -> bytes:
    try:
        function, arguments = pickle.loads(packed)
        return cloudpickle.dumps((function(env, *arguments), None))
    except Exception as error:  # it would end the worker
        return cloudpickle.dumps((None, error))
