"""The usual benchmarks: SafeAdaptivePG with agents/observed.yml, beside PPO and TRPO at their defaults.

    python scripts/league.py Pendulum-v1 Reacher-v5 --algorithms SafeAdaptivePG PPO

Seeds below 1,000 are for tuning (--first 0). Scores are from evaluate_policy, with the usual time limit.
An update is worse if it lowers the sampled policy's discounted return by over three paired standard errors.
"""

import argparse
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import torch
import yaml
from compare_sb3 import Snapshots, Weights
from joblib import Parallel, delayed
from judge import ENV_SEED, Change, Copies, Judge, spread
from sb3_contrib import TRPO
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from safepg_gym import SafeAdaptivePG

PRESETS = yaml.safe_load((Path(__file__).parent.parent / "agents" / "observed.yml").read_text())
ALGORITHMS = {each.__name__: each for each in (SafeAdaptivePG, PPO, TRPO)}


class Run(NamedTuple):
    seconds: float  # of CPU, in training
    score: float  # at the end
    worse: list[bool]  # for each update that was judged


def run(name: str, env_id: str, seed: int, options: argparse.Namespace) -> Run:
    torch.set_num_threads(1)
    preset, snapshots = dict(PRESETS[env_id]), Snapshots(options.judged)
    policy, steps = preset.pop("policy"), preset.pop("n_timesteps")
    keywords = preset if name == "SafeAdaptivePG" else {}
    model = ALGORITHMS[name](policy, gym.make(env_id), seed=seed, device="cpu", **keywords)
    start = time.process_time()
    model.learn(options.steps or steps, snapshots)
    seconds = time.process_time() - start

    env = make_vec_env(env_id, 10, seed=ENV_SEED)
    score = evaluate_policy(model, env, 100 if env.get_attr("spec")[0].max_episode_steps <= 200 else 10)[0]
    make = partial(gym.make, env_id, max_episode_steps=keywords.get("horizon"))
    judge = Judge(Copies(make, options.episodes), model.gamma)

    def returns(weights: Weights) -> np.ndarray:
        model.policy.load_state_dict(weights)
        return judge.returns(model.policy)

    worse = [Change.between(returns(before), returns(after)).is_bad for _, before, after in snapshots.kept]
    return Run(seconds, float(score), worse)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("envs", nargs="+", choices=[name for name in PRESETS if name != "default"])
    parser.add_argument("--algorithms", nargs="+", choices=ALGORITHMS, default=list(ALGORITHMS))
    parser.add_argument("--steps", type=int, help="by default the preset's")
    for flag, default, meaning in [
        ("--first", 1_000, "the first seed"),
        ("--seeds", 5, "runs of each algorithm"),
        ("--judged", 8, "the most updates to judge in a run, evenly spaced"),
        ("--episodes", 50, "to judge a policy"),
        ("--jobs", -1, "processes"),
    ]:
        parser.add_argument(flag, type=int, default=default, help=f"{meaning} (default {default})")
    options = parser.parse_args()
    print("| Task | Algorithm | Score | CPU seconds | Worse updates |\n|---|---|---|---|---|")
    for env_id in options.envs:
        for name in options.algorithms:
            seeds = range(options.first, options.first + options.seeds)
            runs = Parallel(options.jobs)(delayed(run)(name, env_id, seed, options) for seed in seeds)
            seconds, scores, judged = zip(*runs, strict=True)
            worse = f"{sum(map(sum, judged))} of {sum(map(len, judged))}"
            print(
                f"| {env_id} | {name} | {spread(scores, ',.1f')} | {np.median(seconds):.0f} | {worse} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
