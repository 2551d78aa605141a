"""Train stock learners once, and keep the weights that an evaluation callback would have met."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.env_util import make_vec_env


class Learner(NamedTuple):
    algorithm: type[BaseAlgorithm]
    env_id: str
    n_envs: int
    steps: int
    eval_freq: int  # in steps of the whole batch, as EvalCallback counts
    keywords: dict[str, Any]

    def make(self, seed: int) -> BaseAlgorithm:
        env = make_vec_env(self.env_id, self.n_envs)
        return self.algorithm("MlpPolicy", env, seed=seed, device="cpu", **self.keywords)


_PENDULUM = {"n_steps": 1024, "gamma": 0.9, "learning_rate": 1e-3, "use_sde": True, "sde_sample_freq": 4}
_LANDER = {"n_steps": 1024, "gae_lambda": 0.98, "gamma": 0.999, "n_epochs": 4, "ent_coef": 0.01}
# RL Zoo's settings and budgets; InvertedDoublePendulum has PPO's defaults.
LEARNERS = {
    "PPO, Pendulum": Learner(PPO, "Pendulum-v1", 4, 100_000, 2_500, _PENDULUM),
    "PPO, LunarLander": Learner(PPO, "LunarLander-v3", 16, 1_000_000, 3_125, _LANDER),
    "PPO, InvertedDoublePendulum": Learner(PPO, "InvertedDoublePendulum-v5", 1, 200_000, 10_000, {}),
    "SAC, Pendulum": Learner(SAC, "Pendulum-v1", 1, 20_000, 2_000, {"learning_rate": 1e-3}),
}


def snapshots(name: str, seed: int, folder: Path) -> list[tuple[int, dict[str, torch.Tensor]]]:
    """The timesteps and weights at the start, at each evaluation and at the end. ``folder`` keeps them."""
    file = folder / f"{name.replace(', ', '_')}_{seed}.pt"
    if not file.exists():
        learner = LEARNERS[name]
        model, kept = learner.make(seed), []

        def keep() -> None:
            weights = {key: value.clone() for key, value in model.policy.state_dict().items()}
            kept.append((model.num_timesteps, weights))

        def on_step(*_: Any) -> bool:
            if model.num_timesteps % (learner.eval_freq * learner.n_envs) == 0:
                keep()
            return True

        keep()
        model.learn(learner.steps, on_step)
        keep()
        folder.mkdir(parents=True, exist_ok=True)
        torch.save(kept, file)
    return torch.load(file)
