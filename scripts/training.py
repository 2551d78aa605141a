"""Train SafeAdaptivePG or a peer, and keep the weights after every update, to be judged later."""

import time
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import torch
import yaml
from sb3_contrib import TRPO
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback

from safepg_gym import SafeAdaptivePG

PRESETS = yaml.safe_load((Path(__file__).parent.parent / "agents" / "observed.yml").read_text())
ALGORITHMS = {each.__name__: each for each in (SafeAdaptivePG, PPO, TRPO)}

Weights = dict[str, torch.Tensor]


class Snapshot(NamedTuple):
    steps: int
    seconds: float  # of CPU, in training
    weights: Weights


class Snapshots(BaseCallback):
    """Keeps the first weights, and those after each update."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.start = model, time.process_time()
        self.kept: list[Snapshot] = []
        self.keep()

    def keep(self, *_: Any) -> None:
        weights = self.model.policy.state_dict()
        if not self.kept or not all(map(torch.equal, weights.values(), self.kept[-1].weights.values())):
            copies = {name: values.clone() for name, values in weights.items()}
            self.kept.append(Snapshot(self.model.num_timesteps, time.process_time() - self.start, copies))

    _on_rollout_start = _on_training_end = keep

    def _on_step(self) -> bool:
        return True


def build(name: str, env_id: str, seed: int) -> Any:
    """Ours has the task's preset, and the peers have their defaults."""
    keywords = {key: value for key, value in PRESETS[env_id].items() if key not in ("policy", "n_timesteps")}
    keywords = keywords if name == "SafeAdaptivePG" else {}
    return ALGORITHMS[name]("MlpPolicy", gym.make(env_id), seed=seed, device="cpu", **keywords)


def train(name: str, env_id: str, seed: int, steps: int, folder: Path) -> tuple[list[Snapshot], float]:
    """The snapshots and the CPU seconds of a run. One that ``folder`` holds already is not run again."""
    torch.set_num_threads(1)
    if not (path := folder / f"{env_id}-{name}-{seed}-{steps}.pt").exists():
        if name == "SafeAdaptivePG":
            build(name, env_id, 0).learn(20_000)  # compiles the kernels, which a machine does once
        snapshots = Snapshots(model := build(name, env_id, seed))
        model.learn(
            steps, **{"on_update": snapshots.keep} if name == "SafeAdaptivePG" else {"callback": snapshots}
        )
        torch.save((list(map(tuple, snapshots.kept)), time.process_time() - snapshots.start), path)
    kept, seconds = torch.load(path)
    return [Snapshot(*each) for each in kept], seconds
