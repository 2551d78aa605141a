"""RL Zoo, with SafeAdaptivePG as its algorithm "safepg".

    python scripts/zoo.py train --env CartPole-v1
    python scripts/zoo.py enjoy --env CartPole-v1 --no-render

Every other option is the Zoo's own: see `train --help` and `enjoy --help`.
"""

import sys
from pathlib import Path

import rl_zoo3
from rl_zoo3.enjoy import enjoy
from rl_zoo3.hyperparams_opt import HYPERPARAMS_CONVERTER, HYPERPARAMS_SAMPLER
from rl_zoo3.train import train

from safepg_gym import SafeAdaptivePG

PRESETS = Path(__file__).resolve().parents[1] / "agents" / "safepg.yml"
# They go before the user's options, which therefore win.
DEFAULTS = {
    "train": ["--algo", "safepg", "--conf-file", str(PRESETS)],
    "enjoy": ["--algo", "safepg", "--folder", "logs"],
}


def sample(trial, n_actions: int, n_envs: int, additional_args: dict) -> dict:
    """The search space of -optimize: the objective and the policy's size. The planner sets the rest."""
    trial.suggest_categorical("gamma", [0.9, 0.95, 0.97, 0.98, 0.99, 0.995, 0.999])
    trial.suggest_categorical("horizon", [None, 50, 100, 200, 500])  # None is the env's own
    trial.suggest_categorical("width", [16, 64, 256])
    trial.suggest_int("depth", 1, 2)
    if trial.study.user_attrs.get("policy", "LinearPolicy") == "LinearPolicy":  # the entry's; it has no size
        trial.suggest_categorical("policy", ["MlpPolicy"])
    return convert(trial.params)


def convert(sampled: dict) -> dict:
    keywords = {name: sampled[name] for name in ("policy", "gamma", "horizon") if name in sampled}
    return keywords | {"policy_kwargs": {"net_arch": [sampled["width"]] * sampled["depth"]}}


def launch(command: str, options: list[str]) -> None:
    rl_zoo3.ALGOS["safepg"] = SafeAdaptivePG
    HYPERPARAMS_SAMPLER["safepg"], HYPERPARAMS_CONVERTER["safepg"] = sample, convert
    sys.argv = [sys.argv[0], *DEFAULTS[command], *options]  # the Zoo reads its options nowhere else
    {"train": train, "enjoy": enjoy}[command]()


def main() -> None:
    command = sys.argv[1] if sys.argv[1:] else None
    if command not in DEFAULTS:
        print(__doc__)
        sys.exit(0 if command in ("-h", "--help") else 2)
    launch(command, sys.argv[2:])


if __name__ == "__main__":
    main()
