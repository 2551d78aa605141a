"""Show CertifiedEvalCallback and EvalCallback the snapshots of stock learners, and judge what each keeps."""

import argparse
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from judge import Change
from learners import LEARNERS, snapshots
from stable_baselines3.common.env_util import make_vec_env

from safepg_gym import CertifiedEvalCallback

JUDGE_SEED = 2**31 + 10**6  # past every seed that the callback draws
REPLAYS, EVAL_EPISODES = 1_000, 5


def returns(model: Any, weights: dict, envs: list[gym.Env], seed: int) -> np.ndarray:
    """One deterministic episode in each env."""
    model.policy.load_state_dict(weights)
    observations = np.array([env.reset(seed=seed + i)[0] for i, env in enumerate(envs)])
    totals, live = np.zeros(len(envs)), np.ones(len(envs), bool)
    while live.any():
        actions = model.predict(observations[live], deterministic=True)[0]
        for i, action in zip(np.flatnonzero(live), actions, strict=True):
            observations[i], reward, terminated, truncated, _ = envs[i].step(action)
            totals[i], live[i] = totals[i] + reward, not (terminated or truncated)
    return totals


def gate(name: str, model: Any, kept: list[tuple[int, dict]], seed: int) -> CertifiedEvalCallback:
    """The calls that ``learn`` would make, with stored weights in place of training."""
    learner = LEARNERS[name]
    callback = CertifiedEvalCallback(
        make_vec_env(learner.env_id), eval_freq=learner.eval_freq, verbose=0, seed=seed
    )
    model.policy.load_state_dict(kept[0][1])
    model._setup_learn(learner.steps, callback)
    callback.on_training_start({"total_timesteps": learner.steps}, {})
    for index, (model.num_timesteps, weights) in enumerate(kept[1:], 1):
        model.policy.load_state_dict(weights)
        if index < len(kept) - 1:
            callback.n_calls = index * learner.eval_freq - 1
            callback.on_step()
    model.num_timesteps += 1  # tells the last model from a snapshot of the same step
    callback.on_training_end()
    return callback


def share_that_got_worse(table: np.ndarray) -> float:
    """Of replays of EvalCallback's rule on draws from (snapshots, episodes), those with a bad swap."""
    is_bad = np.array(
        [[Change.between(old, new).is_bad if old is not new else False for new in table] for old in table]
    )
    draws = np.random.default_rng(0).integers(table.shape[1], size=(REPLAYS, len(table), EVAL_EPISODES))
    means = table[np.arange(len(table))[:, None], draws].mean(axis=2)
    bests = [np.flatnonzero(each == np.maximum.accumulate(each)) for each in means]
    return float(np.mean([is_bad[best[:-1], best[1:]].any() for best in bests]))


def row(name: str, seed: int, folder: Path, sample: int) -> str:
    learner, kept = LEARNERS[name], snapshots(name, seed, folder)
    model, envs = learner.make(seed), [gym.make(learner.env_id) for _ in range(2 * sample)]

    def measured(index: int, count: int, first_seed: int) -> np.ndarray:
        file = folder / f"{name.replace(', ', '_')}_{seed}_{index}_{count}.npy"
        if not file.exists():
            np.save(file, returns(model, kept[index][1], envs[:count], first_seed))
        return np.load(file)

    callback, last = gate(name, model, kept, seed), len(kept) - 1
    steps = [timesteps for timesteps, _ in kept[:-1]]
    released = [steps.index(each.timesteps) if each.timesteps in steps else last for each in callback.history]
    table = np.array([measured(index, sample, JUDGE_SEED) for index in range(1, last)])
    # Other episodes than those that found the best snapshot.
    start, end, best, *ours = (
        measured(index, 2 * sample, JUDGE_SEED + sample).mean()
        for index in (0, last, 1 + table.mean(axis=1).argmax(), 0, *released)
    )
    cells = [
        *(f"{value:,.0f}" for value in (start, end, best, ours[-1])),
        *(f"{(ours[-1] - start) / (value - start):.1%}" for value in (end, max(best, end))),
        f"{callback.num_steps / learner.steps:.1%}",
        len(released),
        int(np.sum(np.diff(ours) < 0)),
        f"{share_that_got_worse(table):.0%}",
    ]
    return f"| {name} | {seed} | {' | '.join(map(str, cells))} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("learners", nargs="*", default=list(LEARNERS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[1_000, 1_001, 1_002])
    parser.add_argument("--sample", type=int, default=40, help="episodes that measure each snapshot")
    parser.add_argument("--folder", type=Path, default=Path("results/snapshots"), help="kept between runs")
    options = parser.parse_args()
    torch.set_num_threads(1)
    print(
        "| Learner | Seed | Start | Last model | Best snapshot | Released | Kept of last | Kept of best "
        f"| More steps | Releases | Worse releases | EvalCallback got worse |\n{'|---' * 12}|"
    )
    for name in options.learners:
        for seed in options.seeds:
            print(row(name, seed, options.folder, options.sample), flush=True)


if __name__ == "__main__":
    main()
