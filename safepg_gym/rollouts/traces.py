"""What one env did from one seed, in a form that a replay can be compared with."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from safepg_gym.facts.spaces import discrete_parts, observed_numbers, select, shortened
from safepg_gym.facts.wrappers import allow_reset
from safepg_gym.rollouts import generators

REMEDY = (
    "Draw all that varies, such as the day, the scenario or the noise, in reset and step from "
    "self.np_random. If episodes are independent for another reason, as on a real plant, pass "
    "assume_independent=True."
)
_RELATIVE, _ABSOLUTE = 1e-5, 1e-7  # the rounding that a replay may show


class Trace(NamedTuple):
    outcomes: list[np.ndarray]  # of the reset, then of each step
    infos: list[dict[str, Any]]  # of each step


def outcome(observation: Any, reward: Any = 0.0, is_done: Any = False) -> np.ndarray:
    """The reward, the end, and the observation, unless that is an episode's last, which no policy sees."""
    numbers = np.zeros(0) if is_done else observed_numbers(observation)
    return np.concatenate([np.ravel(reward), [is_done], numbers], dtype=float)


def outcomes(observations: Any, rewards: np.ndarray, dones: np.ndarray) -> list[np.ndarray]:
    """``outcome`` for as many envs of a batch as there are ``rewards``."""
    count = len(rewards)
    if not isinstance(observations, np.ndarray) or observations.dtype.hasobject:
        return [outcome(select(observations, lane), rewards[lane], dones[lane]) for lane in range(count)]
    numbers = shortened(observations[:count].reshape(count, -1).astype(float))
    rows = list(np.column_stack([rewards, dones[:count], numbers]))
    for lane in dones[:count].nonzero()[0]:
        rows[lane] = rows[lane][:2]
    return rows


def is_same(first: np.ndarray, second: np.ndarray) -> bool:
    if first.tobytes() == second.tobytes():
        return True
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
    generators.seed_all(env, seed)
    allow_reset(env)
    trace = Trace([outcome(env.reset(seed=seed)[0])], [])
    for step, action in enumerate(actions):
        last = trace.outcomes[-1]
        if last[1] or (step < len(expected) and not is_same(last, expected[step])) or _forbids(env, action):
            break
        observation, reward, terminated, truncated, info = env.step(copy.deepcopy(action))
        trace.outcomes.append(outcome(observation, reward, terminated or truncated))
        trace.infos.append(info)
    return trace


def _forbids(env: gym.Env, action: Any) -> bool:
    if isinstance(env.action_space, gym.spaces.Box) or not env.has_wrapper_attr("action_masks"):
        return False
    sizes, starts = discrete_parts(env.action_space)
    chosen = np.cumsum(sizes) - sizes + np.ravel(action) - starts
    return not np.ravel(env.get_wrapper_attr("action_masks")())[chosen].all()
