"""Go on from a half-trained PPO model in two ways, from_model and PPO itself, and judge every update."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from gymnasium.envs.classic_control.pendulum import DEFAULT_X, DEFAULT_Y, PendulumEnv
from gymnasium.vector.utils import batch_space
from joblib import Parallel, delayed
from joblib import hash as digest
from judge import (
    Change,
    Judge,
    changes,
    option_parser,
    print_table,
    return_cells,
    spread,
    update_cells,
)
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

from safepg_gym import SafeAdaptivePG

CACHE = Path(__file__).parent.parent / "results" / "warm_start"
PPO_ENVS, SAFE_ENVS = 16, 32
FURTHER_PPO_UPDATES = 20


class Pendulums(gym.vector.VectorEnv):
    """Gymnasium's own Pendulum, holding a column of state for each env: its ``step`` broadcasts."""

    max_episode_steps = gym.spec("Pendulum-v1").max_episode_steps
    reward_range = (-16.28, 0.0)  # π² + 0.1 · 8² + 0.001 · 2², rounded up

    def __init__(self, num_envs: int) -> None:
        self.num_envs, self.pendulum = num_envs, PendulumEnv()
        self.metadata = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}
        self.single_observation_space = self.pendulum.observation_space
        self.single_action_space = self.pendulum.action_space
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.steps = 0
        self.pendulum.state = self.np_random.uniform(-1, 1, (2, self.num_envs)) * [[DEFAULT_X], [DEFAULT_Y]]
        return self.pendulum._get_obs().T, {}

    def step(self, actions: np.ndarray) -> tuple[Any, ...]:
        observations, rewards, *_ = self.pendulum.step(actions.T)
        self.steps += 1
        is_over = self.steps == self.max_episode_steps
        observations = self.reset()[0] if is_over else observations.T
        return observations, rewards, np.zeros(self.num_envs, bool), np.full(self.num_envs, is_over), {}


class Task(NamedTuple):
    make_envs: Callable[[int], gym.vector.VectorEnv]
    ppo: dict[str, Any]
    ppo_updates: int  # that take PPO about halfway from its first return to its best
    budget: int  # steps, for from_model


TASKS = {
    "Pendulum-v1": Task(
        Pendulums,
        ppo={"gamma": 0.95, "n_steps": 128, "batch_size": 256, "learning_rate": 2e-3, "gae_lambda": 0.9},
        ppo_updates=18,
        budget=2_000_000,
    ),
    "CartPole-v1": Task(
        partial(gym.make_vec, "CartPole-v1"),
        ppo={"gamma": 0.99, "n_steps": 32, "batch_size": 256, "learning_rate": 1e-3, "gae_lambda": 0.8},
        ppo_updates=8,
        budget=200_000,
    ),
}


class Run(NamedTuple):
    steps: int
    episodes: int
    updates: list[Change]
    overall: Change

    @classmethod
    def judged(cls, steps: int, episodes: int, returns: list[np.ndarray]) -> "Run":
        return cls(steps, episodes, changes(returns), Change.between(returns[0], returns[-1]))


def half_trained(env_id: str, seed: int) -> PPO:
    """Always read from its file, so that a run is the same whether or not the file was there."""
    task = TASKS[env_id]
    path = CACHE / f"{env_id}-{seed}-{digest((task.ppo, task.ppo_updates, PPO_ENVS))}.zip"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        model = PPO("MlpPolicy", make_vec_env(env_id, PPO_ENVS), seed=seed, device="cpu", **task.ppo)
        model.learn(task.ppo_updates * model.n_steps * PPO_ENVS).save(path)
    # Another seed, or further training would replay the first episodes' starts.
    return PPO.load(path, make_vec_env(env_id, PPO_ENVS), device="cpu", seed=seed + 10_000)


def go_on_safely(ppo: PPO, task: Task, seed: int, judge: Judge) -> Run:
    model, twin = (
        SafeAdaptivePG.from_model(ppo, task.make_envs(SAFE_ENVS), gamma=ppo.gamma, seed=seed)
        for _ in range(2)
    )
    model.learn(task.budget)
    return Run.judged(model.num_timesteps, model.num_episodes, judge.replay(twin, model.history))


def go_on_with_ppo(ppo: PPO, judge: Judge) -> Run:
    steps_before, returns = ppo.num_timesteps, [judge.returns(ppo.policy)]
    for _ in range(FURTHER_PPO_UPDATES):
        ppo.learn(ppo.n_steps * PPO_ENVS, reset_num_timesteps=False)
        returns.append(judge.returns(ppo.policy))
    episodes = sum(map(len, ppo.env.env_method("get_episode_lengths")))
    return Run.judged(ppo.num_timesteps - steps_before, episodes, returns)


def compare(env_id: str, seed: int, sample: int) -> tuple[Run, Run]:
    torch.set_num_threads(1)  # the fastest for networks this small
    task, ppo = TASKS[env_id], half_trained(env_id, seed)
    judge = Judge(task.make_envs(sample), ppo.gamma)
    return go_on_safely(ppo, task, seed, judge), go_on_with_ppo(ppo, judge)


def summary(runs: Sequence[Run]) -> dict[str, str]:
    return {
        "Steps": spread((run.steps for run in runs), ",.0f"),
        "Episodes": spread((run.episodes for run in runs), ",.0f"),
        **update_cells([run.updates for run in runs]),
        **return_cells("Return", [run.overall for run in runs], ".1f"),
    }


def main() -> None:
    options = option_parser(__doc__, sample=1_000).parse_args()
    columns = {}
    for env_id in TASKS:
        pairs = Parallel(options.jobs)(
            delayed(compare)(env_id, seed, options.sample) for seed in range(options.seeds)
        )
        for method, runs in zip(("`from_model`", "PPO"), zip(*pairs, strict=True), strict=True):
            columns[f"{env_id}, {method}"] = summary(runs)
    print_table(columns)


if __name__ == "__main__":
    main()
