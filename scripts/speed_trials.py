"""The sections of speed.py on ``compare`` and ``SafeTuner``. Like them, it needs no PyTorch."""

import sys
import warnings
from functools import partial

import gymnasium as gym
import numpy as np
from measuring import header, in_new_process, peak_megabytes, row, seconds
from speed_envs import cart

from safepg_gym import SafeTuner, compare


def controller(gain, spare=0.0):
    """Proportional control. ``spare`` only gives the search more to do."""
    return lambda observation: np.array([-gain * observation[0]], np.float32)


def comparing(env, episodes: int, **options) -> int:
    """Two equal policies, so that it runs to the end."""
    return compare(controller(0.5), controller(0.5), env, episodes, seed=0, **options).episodes


def tuning(env, episodes: int, parameters: int = 2, **options) -> int:
    start = {"gain": 0.2, "spare": np.ones(parameters - 1)}
    return SafeTuner(controller, start, env, seed=0, **options).learn(episodes).num_episodes


def bare(env, episodes: int) -> int:
    act = controller(0.5)
    for seed in range(episodes):
        (observation, _), is_over = env.reset(seed=seed), False
        while not is_over:
            observation, _, terminated, truncated, _ = env.step(act(observation))
            is_over = terminated or truncated
    return episodes


def episode_seconds(job, env, episodes: int, repeats: int = 1, **options) -> float:
    job(env, 12, **options)  # loads modules, and starts workers
    played = []
    return seconds(lambda: played.append(job(env, episodes, **options)), repeats) / played[0]


def shares(make_env, episodes: int) -> list[str]:
    alone, *ours = (episode_seconds(job, make_env(), episodes, 3) for job in (bare, comparing, tuning))
    cells = [f"{alone * 1e3:.2f}", *(f"{alone / each:.2f}" for each in ours), f"{peak_megabytes():.0f}"]
    return [*cells, "Yes" if "torch" in sys.modules else "No"]


def trials() -> None:
    columns = "Env", "Bare, ms an episode", "`compare`", "`SafeTuner`", "Peak MB", "PyTorch loaded"
    header("Shares of the env and controller alone", *columns)
    for name, make_env, episodes in (
        ("Cart, horizon 20", partial(cart, 20), 2_000),
        ("Cart, horizon 200", partial(cart, 200), 1_000),
        ("Cart, horizon 2,000", partial(cart, 2_000), 200),
        ("Pendulum", partial(gym.make, "Pendulum-v1"), 300),
        ("MountainCarContinuous", partial(gym.make, "MountainCarContinuous-v0"), 100),
    ):
        row(name, *in_new_process(shares, make_env, episodes))


def trial_workers() -> None:
    header("Two workers' speed-up", "An episode's cost, ms", "`compare`", "`SafeTuner`")
    for cost, episodes in ((0.002, 1_000), (0.04, 200)):
        env = cart(200, step_seconds=cost / 200)
        times = [
            [episode_seconds(job, env, episodes, n_jobs=n) for n in (1, 2)] for job in (comparing, tuning)
        ]
        row(f"{cost * 1e3:g}", *(f"{one / two:.2f}" for one, two in times))


def cost_of(job, horizon: int, episodes: int, options: dict) -> tuple[str, str]:
    warnings.simplefilter("ignore")
    return (
        f"{episodes * episode_seconds(job, cart(horizon), episodes, **options):.1f}",
        f"{peak_megabytes():.0f}",
    )


def trial_growth() -> None:
    header("Trials at ten times the size", "Problem", "Episodes", "Seconds", "Peak MB")
    for name, job, horizon, episodes, options in (
        ("`compare`: horizon 20", comparing, 20, 5_000, {}),
        ("Horizon 200", comparing, 200, 5_000, {}),
        ("Ten times the budget", comparing, 20, 50_000, {}),
        ("`SafeTuner`: 20 parameters, horizon 20", tuning, 20, 5_000, {"parameters": 20}),
        ("200 parameters", tuning, 20, 5_000, {"parameters": 200}),
        ("Ten times the budget", tuning, 20, 50_000, {"parameters": 20}),
    ):
        row(name, f"{episodes:,}", *in_new_process(cost_of, job, horizon, episodes, options))
