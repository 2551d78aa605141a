"""The usual benchmarks: SafeAdaptivePG with agents/observed.yml, beside PPO and TRPO at their defaults.

    python scripts/league.py Pendulum-v1 Reacher-v5 --algorithms SafeAdaptivePG PPO

Seeds below 1,000 are for tuning (--first 0). Runs are kept in --out, so a second call goes on from there.
"""

import argparse
import json
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from joblib import Parallel, delayed
from judge import ENV_SEED, Change, Copies, Judge
from league_report import OURS, Run, report
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from training import ALGORITHMS, PRESETS, Snapshot, build, train


class Task(NamedTuple):
    target: float | None
    seeds: int
    peer_steps: int | None = None  # if fewer than ours, to save time
    episodes: int = 10  # that score a checkpoint


TASKS = {
    "Pendulum-v1": Task(-200, 5, episodes=30),
    "Reacher-v5": Task(-5, 5, episodes=30),
    "InvertedDoublePendulum-v5": Task(9_000, 5, episodes=50),  # ten can miss its rare falls
    "HalfCheetah-v5": Task(3_100, 5),
    "Acrobot-v1": Task(-100, 3, 100_000),
    "LunarLander-v3": Task(200, 3, 400_000),
    "Hopper-v5": Task(1_500, 3, 300_000),
    "Pusher-v5": Task(None, 3, 200_000, 30),
    "Swimmer-v5": Task(None, 3, 200_000),
}
CHECKPOINTS = 15  # at which a run is scored, evenly spaced in steps
JUDGED = {OURS: 1_000, "PPO": 10, "TRPO": 0}  # the most updates of a run, evenly spaced


def scores(model: Any, env_id: str, snapshots: list[Snapshot], steps: int) -> list[tuple]:
    """For the policy in use at each checkpoint: its steps, CPU seconds, and returns from fixed starts."""
    env, episodes, rows = make_vec_env(env_id, 10), TASKS[env_id].episodes, []
    reached = np.searchsorted(
        [each.steps for each in snapshots], np.linspace(0, steps, CHECKPOINTS + 1), "right"
    )
    for index in sorted({*(reached[:-1] - 1), len(snapshots) - 1}):
        model.policy.load_state_dict(snapshots[index].weights)
        env.seed(ENV_SEED)
        rows.append(
            (*snapshots[index][:2], evaluate_policy(model, env, episodes, return_episode_rewards=True)[0])
        )
    return rows


def worse_updates(model: Any, env_id: str, snapshots: list[Snapshot], most: int) -> list[bool]:
    """Whether each lowered the sampled policy's discounted return, as its algorithm defines that."""
    make = partial(gym.make, env_id, max_episode_steps=getattr(model, "horizon", None))
    judge = Judge(Copies(make, 30), model.gamma, least_discount=0.01)

    @cache
    def returns(index: int) -> np.ndarray:
        model.policy.load_state_dict(snapshots[index].weights)
        return judge.returns(model.policy)

    chosen = np.linspace(1, len(snapshots) - 1, min(most, len(snapshots) - 1)).round().astype(int)
    return [bool(Change.between(returns(index - 1), returns(index)).is_bad) for index in chosen]


def measure(name: str, env_id: str, seed: int, folder: Path) -> Run:
    steps = (name != OURS and TASKS[env_id].peer_steps) or PRESETS[env_id]["n_timesteps"]
    if not (path := folder / f"{env_id}-{name}-{seed}-{steps}.json").exists():
        (snapshots, seconds), model = train(name, env_id, seed, steps, folder), build(name, env_id, seed)
        judged = worse_updates(model, env_id, snapshots, JUDGED[name])
        path.write_text(
            json.dumps([steps, seconds, scores(model, env_id, snapshots, steps), judged], default=float)
        )
    return Run(*json.loads(path.read_text()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("envs", nargs="*", help=f"any of {', '.join(TASKS)}; all by default")
    parser.add_argument("--algorithms", nargs="+", choices=ALGORITHMS, default=list(ALGORITHMS))
    parser.add_argument("--first", type=int, default=1_000, help="the first seed (default %(default)s)")
    parser.add_argument("--seeds", type=int, help="runs of each algorithm (default 3 or 5, by task)")
    parser.add_argument("--jobs", type=int, default=-1, help="processes (default one a core)")
    parser.add_argument("--out", type=Path, default=Path("results/league"), help="default %(default)s")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    results: dict[str, dict[str, list[Run]]] = {env_id: {} for env_id in options.envs or TASKS}
    for env_id, runs in results.items():
        seeds = range(options.first, options.first + (options.seeds or TASKS[env_id].seeds))
        for name in options.algorithms:
            runs[name] = Parallel(options.jobs)(
                delayed(measure)(name, env_id, seed, options.out) for seed in seeds
            )
    report(results, {env_id: TASKS[env_id].target for env_id in results}, options.out)


if __name__ == "__main__":
    main()
