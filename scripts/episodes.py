"""Episodes to a target, counting every episode: median and 90th percentile over seeds or plants.

    python scripts/episodes.py lqg1d plants cartpole acrobot pendulum

Seeds and plants below 1,000 are for tuning (--first 0). Reported figures start from 1,000.
"""

import argparse
import contextlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import gymnasium as gym
import numpy as np
import yaml
from joblib import Parallel, delayed
from plants import Judge, random_plant
from stable_baselines3.common.callbacks import CheckpointCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from safepg_gym import SafeAdaptivePG

PRESETS = Path(__file__).parent.parent / "agents" / "safepg.yml"
JUDGED_EPISODES = {"CartPole": 100, "Pendulum": 100, "Acrobot": 30, "LunarLander": 30, "InvertedPendulum": 10}


class Reached(Exception):
    """Ends a run at its last target."""


def race(model: SafeAdaptivePG, score: Callable[[], float], targets: dict[str, float], **budget: int) -> dict:
    """Episodes and steps at the first update that meets each target; infinite if none did."""
    found = {f"{unit} to {name}": np.inf for name in targets for unit in ("episodes", "steps")}
    scores = [score()]

    def check(record) -> None:
        scores.append(score())
        for name in (name for name, target in targets.items() if scores[-1] >= target):
            for unit, spent in (("episodes", record.episodes), ("steps", record.timesteps)):
                found[f"{unit} to {name}"] = min(found[f"{unit} to {name}"], spent)
        if scores[-1] >= max(targets.values()):
            raise Reached

    with contextlib.suppress(Reached):
        model.learn(on_update=check, **budget)
    return found | {
        "updates": len(model.history),
        "updates that lowered the score": int(np.sum(np.diff(scores) < 0)),
        "abandoned tests": len(model.abandoned),
        "last score": scores[-1],
    }


def sampled_return(model: SafeAdaptivePG, env_id: str, episodes: int, deterministic: bool) -> float:
    """The mean undiscounted return on an env of its own, from the same starts each time."""
    env = gym.make_vec(env_id, episodes)
    observations, _ = env.reset(seed=10**6)
    running, total = np.ones(episodes, bool), 0.0
    while running.any():
        actions, _ = model.predict(observations, deterministic=deterministic)
        observations, rewards, terminated, truncated, _ = env.step(actions)
        total += rewards @ running
        running &= ~(terminated | truncated)
    return total / episodes


def lqg1d(seed: int) -> dict:
    env = gym.make("LQG1D-v0")
    truth = env.unwrapped.true_return
    start, best = truth([[0.0]]), max(truth([[gain]]) for gain in np.linspace(-0.66, -0.64, 5))
    model = SafeAdaptivePG(env, seed=seed, n_jobs=1)
    return race(model, lambda: (truth(model.theta) - start) / (best - start), {"90%": 0.9, "99%": 0.99})


def plants(index: int, **options) -> dict:
    env = random_plant(index)
    judge, model = Judge(env), SafeAdaptivePG(env, seed=index, n_jobs=1, **options)
    start, best = judge(model.theta), judge.best()
    targets = {"75%": 0.75, "90%": 0.9}
    return race(model, lambda: (judge(model.theta) - start) / (best - start), targets, total_episodes=300_000)


def lqg1d_std(seed: int) -> dict:
    env = gym.make("LQG1D-v0")
    model = SafeAdaptivePG(env, seed=seed, n_jobs=1, policy_kwargs={"learn_std": True})
    return race(
        model,
        lambda: env.unwrapped.true_return(model.theta, model.std),
        {"-1.5": -1.5},
        total_episodes=40_000,
    )


def stock(env_id: str, target: float, steps: int, seed: int, deterministic: bool = False, **options) -> dict:
    model = SafeAdaptivePG(options.pop("policy", "MlpPolicy"), gym.make(env_id), seed=seed, **options)
    score = partial(sampled_return, model, env_id, JUDGED_EPISODES[gym.spec(env_id).name], deterministic)
    return race(model, score, {f"{target:g}": target}, total_timesteps=steps)


def with_preset(env_id: str, target: float, steps: int, seed: int) -> dict:
    preset = yaml.safe_load(PRESETS.read_text())[env_id]
    options = {name: value for name, value in preset.items() if name not in ("n_timesteps", "n_envs")}
    return stock(env_id, target, steps, seed, **options)


def sb3_script(seed: int) -> dict:
    """CartPole as an SB3 user would train, save, load and score it."""
    model, env = (
        SafeAdaptivePG("MlpPolicy", make_vec_env("CartPole-v1", 8), seed=seed),
        make_vec_env("CartPole-v1"),
    )
    env.seed(10**6)
    with TemporaryDirectory() as folder:
        model.learn(400_000, [EvalCallback(env, verbose=0), CheckpointCallback(10_000, folder)])
        model.save(f"{folder}/model")
        return {"last score": evaluate_policy(SafeAdaptivePG.load(f"{folder}/model"), env, 50)[0]}


def frozen_lake(seed: int, policy: str = "LinearPolicy", **options) -> dict:
    envs = make_vec_env("FrozenLake-v1", 16)
    model, states = SafeAdaptivePG(policy, envs, seed=seed, **options), np.arange(envs.observation_space.n)
    moves, paid = np.zeros((len(states), 4, len(states))), np.zeros((len(states), 4))
    for state, action in np.ndindex(paid.shape):
        for chance, after, reward, is_over in envs.envs[0].unwrapped.P[state][action]:
            moves[state, action, after] += chance * (not is_over)
            paid[state, action] += chance * reward

    def chance_of_goal() -> float:
        policy, values = (
            model.policy.get_distribution(states).distribution.probs.numpy(),
            np.zeros(len(states)),
        )
        for _ in range(model.horizon):
            values = np.sum(policy * (paid + moves @ values), axis=1)
        return values[0]

    return race(model, chance_of_goal, {"5%": 0.05, "30%": 0.3}, total_episodes=2_000_000)


# With reward_range alone, FrozenLake's tests need far more episodes than the usual limit.
PATIENT = {"meta_optimizer_kwargs": {"max_batch_size": 10**6}}
# Each task with its usual number of runs.
TASKS = {
    "lqg1d": (lqg1d, 200),
    "lqg1d-std": (lqg1d_std, 20),
    "plants": (plants, 32),
    "plants-coordinate": (partial(plants, update="coordinate"), 32),
    "cartpole": (partial(stock, "CartPole-v1", 475, 1_000_000, deterministic=True), 10),
    "cartpole-sampled": (partial(stock, "CartPole-v1", 475, 3_000_000), 10),
    "cartpole-script": (sb3_script, 3),
    "pendulum": (partial(with_preset, "Pendulum-v1", -300, 60_000 * 200), 5),
    "acrobot": (partial(with_preset, "Acrobot-v1", -150, 2_000_000), 3),
    "pendulum-plain": (partial(stock, "Pendulum-v1", -300, 60_000 * 200), 5),
    "acrobot-plain": (partial(stock, "Acrobot-v1", -150, 2_000_000), 3),
    "mujoco-plain": (partial(stock, "InvertedPendulum-v5", 950, 1_000_000, deterministic=True), 10),
    "lander-plain": (partial(stock, "LunarLander-v3", 200, 1_000_000), 3),
    "lake": (frozen_lake, 10),
    "lake-rewards": (partial(frozen_lake, reward_range=(0, 1), **PATIENT), 10),
    "lake-mlp": (partial(frozen_lake, policy="MlpPolicy"), 10),
    "lake-mlp-rewards": (partial(frozen_lake, policy="MlpPolicy", reward_range=(0, 1)), 5),
}


def report(name: str, results: list[dict], each: bool = False) -> None:
    print(f"{name}, {len(results)} runs{'median':>30}{'90th pct':>12}{'worst':>12}")
    for key in results[0]:
        values = np.array([result[key] for result in results])
        shares, method = ((0.1, 0), "lower") if key == "last score" else ((0.9, 1), "higher")
        figures = [np.median(values), *np.quantile(values, shares, method=method)]  # some may be infinite
        print(f"  {key:<{len(name) + 25}}" + "".join(f"{figure:>12,.6g}" for figure in figures), flush=True)
        if each:
            print("   ", *(f"{value:.6g}" for value in values))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tasks", nargs="+", choices=TASKS)
    parser.add_argument("--first", type=int, default=1_000, help="the first seed or plant")
    parser.add_argument("--runs", type=int)
    parser.add_argument("--jobs", type=int, default=-1)
    parser.add_argument("--each", action="store_true", help="also print each run's figures")
    arguments = parser.parse_args()
    for name in arguments.tasks:
        task, runs = TASKS[name]
        seeds = range(arguments.first, arguments.first + (arguments.runs or runs))
        report(name, Parallel(arguments.jobs)(map(delayed(task), seeds)), arguments.each)


if __name__ == "__main__":
    main()
