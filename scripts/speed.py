"""Speed and peak memory through each interface, beside its limit and beside SB3's algorithms.

    make bench-tools && python scripts/speed.py [section ...]

Rates are of whole ``learn`` calls from scratch, planning included. Each is measured in a process of its own.
"""

import argparse
import itertools
import subprocess
import sys
import tempfile
import time
from functools import partial

import gymnasium as gym
import numpy as np
from measuring import in_new_process, normals_per_second, peak_megabytes, seconds
from sb3_contrib import ARS
from speed_envs import cart, lqg
from stable_baselines3 import A2C, PPO
from stable_baselines3.common.env_util import make_vec_env

from safepg_gym import SafeAdaptivePG
from safepg_gym.rollouts.stepping import SEEDED_CHUNK_STEPS

LEARNERS = {
    "betting": {},
    "betting, MLP": {"policy": "MlpPolicy"},
    "Bernstein": {"meta_optimizer": "bernstein"},
    "fixed": {"meta_optimizer": "fixed", "meta_optimizer_kwargs": {"step_size": 1e-4}},
}
PEERS = {
    "PPO": partial(PPO, "MlpPolicy"),
    "A2C": partial(A2C, "MlpPolicy"),
    "ARS": partial(ARS, "LinearPolicy"),
}


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(title: str, *cells: str) -> None:
    print(f"\n{title}\n")
    row(*cells)
    print("|---" * len(cells) + "|")


def learning_rate(make_env, steps: float, options: dict) -> tuple[float, float]:
    """Steps a second, and peak megabytes."""
    options = {"policy": "LinearPolicy", "seed": 0} | options
    SafeAdaptivePG(env=make_env(), **options).learn(min(steps // 20, 10**6))  # loads the kernels
    model = SafeAdaptivePG(env=make_env(), **options)
    elapsed = seconds(partial(model.learn, steps))
    return model.num_timesteps / elapsed, peak_megabytes()


def beside_limit(make_env, steps: float, learner: str, limit: float, unit: float) -> str:
    rate, peak = in_new_process(learning_rate, make_env, steps, LEARNERS[learner])
    return f"{rate / unit:,.{int(rate < 100 * unit)}f} ({rate / limit:.2g}; {peak:.0f} MB)"


def peer_rate(name: str, env) -> float:
    if name == "ARS" and env.num_envs > 1:
        return np.nan  # it takes one env
    model = PEERS[name](env, seed=0, **({"n_steps": 2_048 // env.num_envs} if name == "PPO" else {}))
    elapsed = seconds(partial(model.learn, 4_096))
    return model.num_timesteps / elapsed


def peer_rates(make_env, unit: float) -> list[str]:
    return [f"{float(f'{peer_rate(name, make_env()) / unit:.2g}'):g}".replace("nan", "") for name in PEERS]


def bare_rate(env, actions: np.ndarray) -> float:
    def run() -> None:
        for _ in range(calls):
            env.step(actions)

    env.reset()
    calls = max(30_000 // env.num_envs, 2_000 if isinstance(env, gym.vector.VectorEnv) else 1)
    return calls * env.num_envs / seconds(run, repeats=3)


def compiled() -> None:
    learners, normals = ("betting", "Bernstein", "fixed"), normals_per_second()
    title = "Compiled LQG: millions of steps a second (share of the limit; peak memory)"
    header(title, "States", "Horizon", "Steps", "Noise alone", *learners, *PEERS)
    for states, horizon in ((1, 20), (1, 1_000), (8, 20), (8, 1_000), (64, 20), (64, 1_000)):
        make_env = partial(lqg, states, horizon)
        limit, steps = normals / make_env().action_space.shape[0], 2e8 if states < 64 else 3e6
        ours = [beside_limit(make_env, steps, name, limit, 1e6) for name in learners]
        row(
            states,
            horizon,
            f"{steps:.0e}",
            f"{limit / 1e6:,.0f}",
            *ours,
            *peer_rates(partial(make_vec_env, make_env), 1e6),
        )


def stepped() -> None:
    title = "A cheap Python env in DummyVecEnv with Monitor: thousands of steps a second"
    header(title, "Envs", "States", "Horizon", "Bare", *LEARNERS, *PEERS)
    for envs, states, horizon in ((1, 2, 20), (16, 2, 20), (256, 2, 20), (1, 64, 1_000), (16, 64, 1_000)):
        make_env = partial(make_vec_env, partial(cart, horizon, states=states), envs)
        limit = bare_rate(make_env(), np.zeros((envs, 1), np.float32))
        ours = [beside_limit(make_env, 400_000, name, limit, 1e3) for name in LEARNERS]
        row(envs, states, horizon, f"{limit / 1e3:.0f}", *ours, *peer_rates(make_env, 1e3))


def vectorised() -> None:
    learners = ("betting", "betting, MLP", "fixed")
    header("Gymnasium's vector CartPole: thousands of steps a second", "Envs", "Bare", *learners)
    for envs in (8, 64, 256):
        make_env = partial(gym.make_vec, "CartPole-v1", envs)
        limit = bare_rate(make_env(), np.arange(envs) % 2)
        ours = [beside_limit(make_env, 10**6 * envs**0.5 // 3, name, limit, 1e3) for name in learners]
        row(envs, f"{limit / 1e3:,.0f}", *ours)


def workers() -> None:
    header("Workers", "A step costs", "n_jobs", "Steps a second", "Speed-up", "Same weights")
    for step_seconds, steps in ((2e-4, 100_000), (0.0, 1_000_000)):
        runs = []
        for n_jobs in (None, 1, 2):
            make = partial(SafeAdaptivePG, gamma=0.9, seed=0, n_jobs=n_jobs)
            make(cart(20)).learn(20_000)  # starts the workers
            model = make(cart(20, step_seconds=step_seconds))
            runs.append((steps / seconds(partial(model.learn, steps)), model.theta))
            (first_rate, first_theta), rate = runs[0], runs[-1][0]
            same = np.array_equal(model.theta, first_theta)
            row(f"{step_seconds * 1e3:g} ms", n_jobs, f"{rate:,.0f}", f"{rate / first_rate:.2f}", same)


def chunks() -> None:
    """What a chunk costs the learner's process, which no number of workers can share."""
    header("One chunk, 0.2 ms a step", "Policy", "Episodes", "Worker ms", "Learner ms")
    for policy in ("LinearPolicy", "MlpPolicy"):
        SafeAdaptivePG(policy, cart(20), n_jobs=2).learn(20_000)
        model = SafeAdaptivePG(policy, cart(20, step_seconds=2e-4), gamma=0.9, seed=0, n_jobs=2)
        start = time.process_time()
        elapsed = seconds(partial(model.learn, 100_000))
        share = SEEDED_CHUNK_STEPS / model.num_timesteps
        learner = (time.process_time() - start) * share
        row(policy, SEEDED_CHUNK_STEPS // 20, f"{2e3 * elapsed * share:.0f}", f"{1e3 * learner:.1f}")


def growth() -> None:
    header("Ten times the size, compiled", "Problem", "Steps", "Seconds", "Peak MB")
    for name, make_env, steps in (
        ("4 states, horizon 50", partial(lqg, 4, 50), 10**7),
        ("horizon 500", partial(lqg, 4, 500), 10**8),
        ("40 states", partial(lqg, 40, 50), 10**7),
        ("budget", partial(lqg, 4, 50), 10**8),
        ("LQG1D, long at the optimum", partial(gym.make, "safepg_gym:LQG1D-v0"), 10**8),
        ("budget", partial(gym.make, "safepg_gym:LQG1D-v0"), 10**9),
    ):
        rate, peak = in_new_process(learning_rate, make_env, steps, {})
        row(name, f"{steps:.0e}", f"{steps / rate:.1f}", f"{peak:.0f}")


def calls() -> None:
    kinds = {"SafeAdaptivePG": partial(SafeAdaptivePG, "MlpPolicy"), **PEERS}
    header("Calls on CartPole, in milliseconds", "", "predict", "predict 256", "save", "load", "start-up")
    for (name, make), folder in zip(kinds.items(), itertools.repeat(tempfile.TemporaryDirectory())):
        model = make("CartPole-v1", seed=0).learn(50_000 if name == "SafeAdaptivePG" else 2_048)
        kind, path, batch = type(model), f"{folder.name}/model", np.zeros((256, 4), np.float32)
        program = f"from {kind.__module__} import {name}; {name}('MlpPolicy', 'CartPole-v1')"
        times = [
            seconds(partial(model.predict, batch[0]), repeats=500),
            seconds(partial(model.predict, batch), repeats=500),
            seconds(partial(model.save, path), repeats=5),
            seconds(partial(kind.load, path), repeats=5),
            seconds(partial(subprocess.run, [sys.executable, "-c", program], check=True), repeats=2),
        ]
        row(name, *(f"{each * 1e3:,.{3 * (each < 1e-3)}f}" for each in times))
    asking = [sys.executable, "-c", "from safepg_gym.cli import main; main()", "--help"]
    print(f"\nsafepg --help: {seconds(partial(subprocess.run, asking, capture_output=True), 3):.2f} s")


def main() -> None:
    sections = {
        each.__name__: each for each in (compiled, stepped, vectorised, workers, chunks, growth, calls)
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(sections)}; all by default")
    for name in parser.parse_args().sections or sections:
        sections[name]()


if __name__ == "__main__":
    main()
