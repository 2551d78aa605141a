"""What each of the planner's heuristics saves: episodes with it switched off, over episodes with it on.

    python scripts/ablation.py                        # each on the task where it mattered most
    python scripts/ablation.py caution --task plants  # one of them, on another task

Runs are paired by seed, on the seeds for tuning. The figure is the geometric mean of the ratios at the task's
last target, with a 95% interval.
"""

import argparse
from functools import cache
from unittest import mock

import numpy as np
from episodes import TASKS
from joblib import Parallel, delayed
from scipy import stats

from safepg_gym.propose.protocol import Proposer
from safepg_gym.propose.tuning import Tuning

# For each heuristic: the settings that switch it off, the task, and the number of runs.
ABLATIONS = {
    "state-weights": ({"reweight_states": False}, "lqg1d", 32),
    "risk-metric": ({"fisher_risk_shares": (0.0,)}, "lake", 12),
    "planning-worth": ({"planning_worth": 0.0}, "cartpole", 48),
    "gain-exponent": ({"gain_exponent": 1.0}, "lqg1d", 32),
    "plain-metric": ({"fisher_risk_shares": (0.9,)}, "pendulum", 4),
    "damping": ({"dampings": (0.01,)}, "cartpole", 48),
    "state-shift": ({"state_shift": False}, "lqg1d", 32),
    "noise-baseline": ({"noise_baseline": False}, "lqg1d-std", 10),
    "lambda-choice": ({"gae_lambdas": (0.6,)}, "lake", 12),
    "lasting-noise": ({"lasting_noise": 1.0}, "cartpole", 48),
    "follow-candidate": ({"follow_candidate": False}, "cartpole", 48),
    "loss-bound": ({"loss_bounds": (1.4,)}, "plants", 24),
    "effective-size": ({"effective_size": False}, "cartpole", 48),
    "risky-rehearsal": ({"rehearsal_risk_share": 0.0}, "lqg1d", 32),
    "survival": ({"survival": False}, "cartpole", 48),
    "selection-noise": ({"selection_noise": 0.0}, "lqg1d-std", 10),
    "trust-region": ({"trust_region": (3.0, 3.0)}, "lake", 12),
    "uneven-gain": ({"uneven_gain": False}, "lqg1d-std", 10),
    "rare-prizes": ({"rare_prizes": False}, "lake", 12),
    "significance": ({"significance": 0.0}, "lake", 12),
    "caution": ({"caution": 0.0}, "lake", 12),
    "age-decay": ({"age_decay": 1.0}, "cartpole", 48),
    "overshoot": ({"overshoots": (1.0,)}, "plants-coordinate", 24),
    "confidence": ({"model_error": 1e9}, "lake", 24),
    "early-steps": ({"min_discount": 0.0}, "lqg1d", 32),
}


def episodes(task: str, tuning: Tuning, seed: int) -> float:
    """Infinite if the run missed its last target."""
    with mock.patch.object(Proposer, "tuning", tuning):
        result = TASKS[task][0](seed)
    return [count for name, count in result.items() if name.startswith("episodes")][-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("heuristics", nargs="*", default=ABLATIONS, help=", ".join(ABLATIONS))
    parser.add_argument("--task", choices=TASKS)
    parser.add_argument("--runs", type=int)
    parser.add_argument("--jobs", type=int, default=-1)
    arguments = parser.parse_args()

    @cache
    def counts(task: str, tuning: Tuning, runs: int) -> np.ndarray:
        return np.array(
            Parallel(arguments.jobs)(delayed(episodes)(task, tuning, seed) for seed in range(runs))
        )

    for name in arguments.heuristics:
        settings, task, runs = ABLATIONS[name]
        task, runs = arguments.task or task, arguments.runs or runs
        pairs = np.array([counts(task, Tuning(**settings), runs), counts(task, Tuning(), runs)])
        missed = np.isinf(pairs)
        logs = np.subtract(*np.log(np.minimum(pairs, pairs[~missed].max())))  # a miss counts as the worst run
        ratio, low, high = np.exp([logs.mean(), *stats.ttest_1samp(logs, 0).confidence_interval()])
        print(f"{name:18}{task:16}{runs:4} runs {ratio:6.2f} ({low:.2f} to {high:.2f})", end="")
        print(f"; missed: {missed[0].sum()} off, {missed[1].sum()} on", flush=True)


if __name__ == "__main__":
    main()
