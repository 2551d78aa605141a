"""What one env did from one seed, in a form that a replay can be compared with."""

import copy
import inspect
import random
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from safepg_gym.facts.describe import digest
from safepg_gym.facts.wrappers import layers, only_watches
from safepg_gym.seeding import seed_globals

REMEDY = (
    "Draw all that varies, such as the day, the scenario or the noise, in reset and step from "
    "self.np_random. If episodes are independent for another reason, as on a real plant, pass "
    "assume_independent=True."
)
_MAX_NUMBERS = 64  # of an observation; a longer one is summed in so many parts
_RELATIVE, _ABSOLUTE = 1e-5, 1e-7  # the rounding that a replay may show
# A start that is drawn at random looks scheduled with probability at most 2 / 4**12.
_SCHEDULE_TRIES = 12


class Trace(NamedTuple):
    outcomes: list[np.ndarray]  # of the reset, then of each step
    infos: list[dict[str, Any]]  # of each step


def outcome(observation: Any, reward: Any = 0.0, is_done: Any = False) -> np.ndarray:
    """The reward, the end, and the observation, unless that is an episode's last, which no policy sees."""
    numbers = np.zeros(0) if is_done else _numbers(observation)
    if len(numbers) > _MAX_NUMBERS:
        numbers = np.add.reduceat(numbers, np.arange(_MAX_NUMBERS) * len(numbers) // _MAX_NUMBERS)
    return np.concatenate([np.ravel(reward), [is_done], numbers], dtype=float)


def is_same(first: np.ndarray, second: np.ndarray) -> bool:
    return first.shape == second.shape and np.allclose(first, second, _RELATIVE, _ABSOLUTE, equal_nan=True)


def difference(first: Sequence[np.ndarray], second: Sequence[np.ndarray]) -> str | None:
    """Where two lists of outcomes first part, in words; None if neither departs from the other."""
    for step, (a, b) in enumerate(zip(first, second, strict=False)):
        if not is_same(a, b):
            where = f"at step {step}" if step else "at the start"
            if a[1] != b[1]:
                return f"{where}, one episode ended and the other did not"
            if not is_same(a[0], b[0]):
                return f"{where}, the rewards were {a[0]:.7g} and {b[0]:.7g}"
            shown = (
                np.array2string(each[2:], precision=5, threshold=8, max_line_width=999) for each in (a, b)
            )
            return f"{where}, the observations were {' and '.join(shown)}"
    return None


def replay(env: gym.Env, seed: int, actions: Sequence[Any], expected: Sequence[np.ndarray] = ()) -> Trace:
    """Take recorded actions from a seed, which also seeds the global generators.

    It stops as soon as the env departs from ``expected`` or forbids the next action, so that a real plant
    never gets an action that was meant for another state.
    """
    seed_globals(np.random.SeedSequence(seed))
    trace = Trace([outcome(env.reset(seed=seed)[0])], [])
    for step, action in enumerate(actions):
        last = trace.outcomes[-1]
        if last[1] or (step < len(expected) and not is_same(last, expected[step])) or _forbids(env, action):
            break
        observation, reward, terminated, truncated, info = env.step(copy.deepcopy(action))
        trace.outcomes.append(outcome(observation, reward, terminated or truncated))
        trace.infos.append(info)
    return trace


def restarts_a_schedule(env: gym.Env, seed: int) -> bool:
    """Whether a seed always leads to one start, and the reset after it always to another.

    Such an env repeats itself in a replay, although its episodes come in a fixed order.
    """
    inner = next(each for each in layers(env) if not only_watches(type(each)))
    starts = []
    for each in range(seed, seed + _SCHEDULE_TRIES):
        seed_globals(np.random.SeedSequence(each))
        starts += [outcome(inner.reset(seed=each)[0]), outcome(inner.reset()[0])]
    if len({each.shape for each in starts}) > 1:
        return False
    pairs = np.reshape(starts, (_SCHEDULE_TRIES, 2, -1))
    is_fixed = (pairs == pairs[0]).all(axis=(0, 1))
    return not is_same(pairs[0, 0, is_fixed], pairs[0, 1, is_fixed])


def generator_states(env: gym.Env) -> dict[str, str]:
    """The state of each random generator that the env, its parts or its module hold, by name."""
    owners = [*layers(env), type(env.unwrapped), inspect.getmodule(type(env.unwrapped)) or env]
    return {name: state for owner in owners for name, state in _generators(owner, depth=2)}


def _forbids(env: gym.Env, action: Any) -> bool:
    space = env.action_space
    if not (isinstance(space, gym.spaces.Discrete) and env.has_wrapper_attr("action_masks")):
        return False
    return not np.ravel(env.get_wrapper_attr("action_masks")())[action - space.start]


def _generators(owner: Any, depth: int) -> Iterator[tuple[str, str]]:
    for name, value in list(vars(owner).items()):
        if isinstance(value, np.random.Generator):
            yield name, digest(value.bit_generator.state)
        elif isinstance(value, np.random.RandomState):
            yield name, digest(value.get_state())
        elif type(value) is random.Random:
            yield name, digest(value.getstate())
        elif depth > 1 and hasattr(value, "__dict__") and not (inspect.ismodule(value) or callable(value)):
            yield from ((f"{name}.{key}", state) for key, state in _generators(value, depth - 1))


def _numbers(value: Any) -> np.ndarray:
    if isinstance(value, dict):
        value = [value[key] for key in sorted(value)]
    if isinstance(value, tuple | list):
        return np.concatenate([np.zeros(0), *map(_numbers, value)])
    return np.ravel(
        list(value.encode()) if isinstance(value, str) else [] if value is None else value
    ).astype(float)
