"""Ranges of the discounted return in Gymnasium's own envs, where extreme rewards cannot go on for long."""

from typing import Any, NamedTuple

import numpy as np

Range = tuple[float, float]
_PENDULUM = {"g": 10, "m": 1, "l": 1, "dt": 0.05, "max_speed": 8, "max_torque": 2}


class Rewards(NamedTuple):
    """The first n rewards of an episode, for any n, sum to between n·ongoing + once at each end."""

    ongoing: Range
    once: Range  # as from the step that ends the episode
    # For shaping that telescopes: assumed bounds on the return if gamma is at most 0.99, and if it is not.
    shaped: tuple[Range, Range] | None = None

    def of_return(self, gamma: float, horizon: int) -> Range:
        if self.shaped:
            return self.shaped[gamma > 0.99]
        steps = float(np.sum(gamma ** np.arange(horizon, dtype=float)))
        (low, high), (lowest, highest) = self.ongoing, self.once
        return steps * min(low, 0) + min(lowest, 0), steps * max(high, 0) + max(highest, 0)


def stock_rewards(env: Any, one_step: Range) -> Rewards | None:
    """``env`` is an unwrapped stock env, and ``one_step`` its entry in the table of reward ranges."""
    name = type(env).__name__
    if name in ("FrozenLakeEnv", "TaxiEnv"):
        # P[state][action] is a list of (probability, next state, reward, terminated).
        rows = [row for actions in env.P.values() for rows in actions.values() for row in rows]
        ongoing = [0, *(reward for _, _, reward, is_last in rows if not is_last)]
        return Rewards((float(min(ongoing)), float(max(ongoing))), one_step)
    if name == "PendulumEnv" and all(getattr(env, key) == value for key, value in _PENDULUM.items()):
        return Rewards((-10, 0), (-19, 0))  # tests/test_return_ranges.py proves it for all torques
    if name == "BlackjackEnv":
        return Rewards((0, 0), one_step)
    if name == "Continuous_MountainCarEnv":
        return Rewards((one_step[0], 0), (0, one_step[1]))
    if name == "BipedalWalker":
        return Rewards((-one_step[1], one_step[1]), (one_step[0], 0))
    if name == "LunarLander" and env.gravity == -10 and not env.enable_wind:
        return Rewards(one_step, one_step, ((-2_000, 400), (-10_000, 400)))
    return None
