"""The main job: learn LQG1D until no further gain can be certified, and show each update's true return."""

import time

import gymnasium as gym
from scipy.optimize import minimize_scalar

from safepg_gym import SafeAdaptivePG


def timed_run(env: gym.Env) -> tuple[SafeAdaptivePG, float]:
    start = time.perf_counter()
    return SafeAdaptivePG(env, seed=0).learn(), time.perf_counter() - start


def main() -> None:
    env = gym.make("LQG1D-v0")
    print("Learning LQG1D-v0. The first run on a machine also compiles the kernels.", flush=True)
    _, first_seconds = timed_run(env)
    model, seconds = timed_run(env)

    true_return = env.unwrapped.true_return
    start = true_return([[0.0]])
    best = -minimize_scalar(lambda gain: -true_return([[gain]]), bounds=(-1, 0)).fun
    print(f"\n{'update':>6}{'episodes':>10}{'batch':>8}{'step':>8}{'true return':>13}{'gap closed':>12}")
    print(f"{0:>6}{0:>10}{start:>29.4f}{0:>12.1%}")
    for number, record in enumerate(model.history, 1):
        value = true_return(record.theta)
        spent = f"{number:>6}{record.episodes:>10,}{record.batch_size:>8,}{record.step_size:>8.3f}"
        print(f"{spent}{value:>13.4f}{(value - start) / (best - start):>12.1%}")
    print(f"\n{model.stop_reason}")
    searched = model.num_episodes - model.history[-1].episodes
    print(f"It looked for another gain for {searched:,} episodes after the last update.")
    print(f"{model.num_episodes:,} episodes in {seconds:.2f} s ({first_seconds:.1f} s the first time).")
    print(model.guarantee)


if __name__ == "__main__":
    main()
