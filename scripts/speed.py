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
import warnings
from functools import partial

import gymnasium as gym
import numpy as np
import torch
from measuring import header, in_new_process, normals_per_second, peak_megabytes, row, seconds
from sb3_contrib import ARS
from speed_envs import ACTIONS, cart, lqg
from speed_trials import trial_growth, trial_workers, trials
from stable_baselines3 import A2C, PPO
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env

from safepg_gym import CertifiedEvalCallback, SafeAdaptivePG
from safepg_gym.rollouts.stepping import SEEDED_CHUNK_STEPS

MLP = {"policy": "MlpPolicy"}
METHODS = {
    "betting": {},
    "Bernstein": {"meta_optimizer": "bernstein"},
    "fixed": {"meta_optimizer": "fixed", "meta_optimizer_kwargs": {"step_size": 1e-4}},
}
PEERS = {
    "PPO": partial(PPO, "MlpPolicy"),
    "A2C": partial(A2C, "MlpPolicy"),
    "ARS": partial(ARS, "LinearPolicy"),
}


def learning_rate(make_env, steps: float, options: dict) -> tuple[float, float]:
    """Steps a second, and peak megabytes."""
    warnings.filterwarnings("ignore", ".*too few for an update")
    options = {"policy": "LinearPolicy", "seed": 0} | options
    SafeAdaptivePG(env=make_env(), **options).learn(min(steps // 4, 10**5))  # loads the kernels
    model = SafeAdaptivePG(env=make_env(), **options)
    elapsed = seconds(partial(model.learn, steps))
    return model.num_timesteps / elapsed, peak_megabytes()


def peer_rate(make_env) -> float:
    """That of the fastest of PPO, A2C and ARS, among those that take this env."""
    rates = []
    for name, make in PEERS.items():
        env = make_env()
        if name != "ARS" or env.num_envs == 1:
            model = make(env, seed=0, **({"n_steps": 2_048 // env.num_envs} if name == "PPO" else {}))
            elapsed = seconds(partial(model.learn, max(2_048, 50 * env.num_envs * (name == "A2C"))))
            rates.append(model.num_timesteps / elapsed)
    return max(rates)


def bare_rate(env) -> float:
    def run() -> None:
        for _ in range(calls):
            env.step(actions)

    is_vector = isinstance(env, gym.vector.VectorEnv)
    space = env.single_action_space if is_vector else env.action_space
    space.seed(0)
    actions = np.array([space.sample() for _ in range(env.num_envs)])
    env.reset()
    calls = max(30_000 // env.num_envs, 2_000 if is_vector else 1)
    return calls * env.num_envs / seconds(run, repeats=3)


def compiled() -> None:
    normals, columns = (
        normals_per_second(),
        ("States", "Horizon", "Noise alone", *METHODS, "Fastest peer", "Peak MB"),
    )
    header("Compiled LQG: millions of steps a second", *columns)
    for states, horizon in ((1, 20), (8, 20), (8, 1_000), (64, 20)):
        make_env, steps = partial(lqg, states, horizon), 3e7 if states < 64 else 2e6
        rates, peaks = np.transpose(
            [in_new_process(learning_rate, make_env, steps, each) for each in METHODS.values()]
        )
        limit, peer = normals / make_env().action_space.shape[0], peer_rate(partial(make_vec_env, make_env))
        ours = (f"{rate / 1e6:,.{int(rate < 1e7)}f}" for rate in rates)
        row(states, horizon, f"{limit / 1e6:,.0f}", *ours, f"{peer / 1e6:.2f}", f"{peaks.max():.0f}")


def stepped() -> None:
    def carts(envs: int, horizon: int = 20, **options):
        return partial(make_vec_env, partial(cart, horizon, **options), envs), 400_000

    cases = {
        "Cart, 1 env": carts(1),
        "Cart, 16 envs": carts(16),
        "Cart, 256 envs": carts(256),
        "Cart, 1 env, 64 states, horizon 1,000": carts(1, 1_000, states=64),
        "Cart, 16 envs, 64 states, horizon 1,000": carts(16, 1_000, states=64),
        **{f"Cart, 16 envs, {name}": carts(16, actions=name) for name in list(ACTIONS)[1:]},
        "Acrobot, 8 envs": (partial(make_vec_env, "Acrobot-v1", 8), 200_000),
        **{
            f"Vector CartPole, {envs} envs": (
                partial(gym.make_vec, "CartPole-v1", envs),
                10**6 * envs**0.5 // 3,
            )
            for envs in (8, 256)
        },
    }
    columns = "Env", "Bare, thousands of steps a second", "`LinearPolicy`", "`MlpPolicy`", "Fastest peer"
    header("Shares of bare stepping", *columns, "`LinearPolicy`: MB", "`MlpPolicy`: MB")
    for name, (make_env, steps) in cases.items():
        rates, peaks = np.transpose(
            [in_new_process(learning_rate, make_env, steps, each) for each in ({}, MLP)]
        )
        limit, has_peer = bare_rate(make_env()), name.endswith(("env", "envs")) and "Vector" not in name
        peer = f"{peer_rate(make_env) / limit:.2f}" if has_peer else ""
        shares = (f"{rate / limit:.2f}" for rate in rates)
        row(name, f"{limit / 1e3:,.0f}", *shares, peer, *(f"{peak:,.0f}" for peak in peaks))


def evaluation_rates(env_id: str, envs: int, width: int) -> tuple[float, float, float]:
    """The steps a second of both callbacks, over the time that each holds up one run; and peak MB."""

    warnings.filterwarnings("ignore", "Nothing was certified")

    def timed(method):
        def call():
            start, result = time.perf_counter(), method()
            spent[method.__self__] += time.perf_counter() - start
            return result

        return call

    with tempfile.TemporaryDirectory() as folder:
        options = {"n_eval_episodes": max(envs, 5), "eval_freq": 1_000, "verbose": 0}
        options |= {"log_path": folder, "best_model_save_path": folder}
        theirs = EvalCallback(make_vec_env(env_id, envs), **options)
        ours = CertifiedEvalCallback(make_vec_env(env_id, envs), share=2 * envs, **options)
        spent = {theirs: 0.0, ours: 0.0}
        for each in spent:
            each._on_step, each._on_training_end = timed(each._on_step), timed(each._on_training_end)
        PPO("MlpPolicy", env_id, policy_kwargs={"net_arch": [width] * 2}, seed=0).learn(6_144, list(spent))
    return np.sum(theirs.evaluations_length) / spent[theirs], ours.num_steps / spent[ours], peak_megabytes()


def callback() -> None:
    columns = "Env", "Envs", "Network width", "`EvalCallback`", "`CertifiedEvalCallback`", "Peak MB"
    header("Evaluation steps a second, under PPO", *columns)
    for case in (("CartPole-v1", 1, 64), ("Pendulum-v1", 16, 512)):
        row(*case, *(f"{each:,.0f}" for each in in_new_process(evaluation_rates, *case)))


def workers() -> None:
    columns = "Policy", "A step's cost, ms", "Two workers' speed-up", "Learner's ms a chunk", "Same weights"
    header("Workers", *columns)
    for policy, cost, steps in (
        ("LinearPolicy", 0, 400_000),
        ("LinearPolicy", 2e-4, 40_000),
        ("MlpPolicy", 2e-4, 40_000),
    ):
        times, weights = [], []
        for n_jobs in (1, 2):
            make = partial(SafeAdaptivePG, policy, gamma=0.9, seed=0, n_jobs=n_jobs)
            make(cart(20)).learn(30_000)  # starts the workers
            model, start = make(cart(20, step_seconds=cost)), time.process_time()
            times.append(seconds(partial(model.learn, steps)))
            weights.append(model.theta)
        learner = (time.process_time() - start) * SEEDED_CHUNK_STEPS / steps
        row(
            policy,
            f"{cost * 1e3:g}",
            f"{times[0] / times[1]:.2f}",
            f"{1e3 * learner:.1f}",
            np.array_equal(*weights),
        )


def growth() -> None:
    def network(width: int) -> dict:
        return MLP | {"policy_kwargs": {"net_arch": [width, width]}, "return_range": "observed"}

    small, carts = partial(lqg, 4, 50), partial(make_vec_env, partial(cart, 20), 16)
    header("SafeAdaptivePG at ten times the size", "Problem", "Steps", "Seconds", "Peak MB")
    for name, make_env, steps, options in (
        ("Compiled: 4 states, horizon 50", small, 5 * 10**6, {}),
        ("Horizon 500", partial(lqg, 4, 500), 5 * 10**7, {}),
        ("40 states, 10 actions", partial(lqg, 40, 50), 5 * 10**6, {}),
        ("Ten times the budget", small, 5 * 10**7, {}),
        ("Trained network: 32 wide, horizon 20", carts, 10**5, network(32)),
        ("320 wide", carts, 10**5, network(320)),
        ("Horizon 200", partial(make_vec_env, partial(cart, 200), 16), 10**6, network(32)),
        ("Ten times the budget", carts, 10**6, network(32)),
    ):
        rate, peak = in_new_process(learning_rate, make_env, steps, options)
        row(name, f"{steps:,}", f"{steps / rate:.1f}", f"{peak:,.0f}")


def calls() -> None:
    kinds = {"SafeAdaptivePG": partial(SafeAdaptivePG, "MlpPolicy"), **PEERS}
    header("Calls on CartPole, in milliseconds", "", "predict", "predict 256", "save", "load", "start-up")
    for (name, make), folder in zip(kinds.items(), itertools.repeat(tempfile.TemporaryDirectory())):
        model = make("CartPole-v1", seed=0).learn(20_000 if name == "SafeAdaptivePG" else 2_048)
        kind, path, batch = type(model), f"{folder.name}/model", np.zeros((256, 4), np.float32)
        program = f"from {kind.__module__} import {name}; {name}('MlpPolicy', 'CartPole-v1')"
        times = [
            seconds(partial(model.predict, batch[0]), repeats=500),
            seconds(partial(model.predict, batch), repeats=500),
            seconds(partial(model.save, path), repeats=5),
            seconds(partial(kind.load, path), repeats=5),
            seconds(partial(subprocess.run, [sys.executable, "-c", program], check=True), repeats=1),
        ]
        row(name, *(f"{each * 1e3:,.{3 * (each < 1e-3)}f}" for each in times))
    asking = [sys.executable, "-c", "from safepg_gym.cli import main; main()", "--help"]
    print(f"\nsafepg --help: {seconds(partial(subprocess.run, asking, capture_output=True), 3):.2f} s")


def main() -> None:
    sections = {
        each.__name__: each
        for each in (compiled, stepped, workers, growth, calls, callback, trials, trial_workers, trial_growth)
    }
    torch.set_num_threads(1)  # the fastest for the peers' small networks
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(sections)}; all by default")
    for name in parser.parse_args().sections or sections:
        sections[name]()


if __name__ == "__main__":
    main()
