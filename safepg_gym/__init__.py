"""Reinforcement learning that certifies every policy update. Importing this registers the envs."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

import gymnasium

if TYPE_CHECKING:
    from safepg_gym.agents.algorithm import SafeAdaptivePG
    from safepg_gym.facts.normalization import freeze_normalizer
    from safepg_gym.meta.protocol import MetaOptimizer
    from safepg_gym.trials.callback import CertifiedEvalCallback
    from safepg_gym.trials.comparison import Comparison, compare
    from safepg_gym.trials.limits import Limit
    from safepg_gym.trials.tuner import SafeTuner

__all__ = [
    "CertifiedEvalCallback",
    "Comparison",
    "Limit",
    "MetaOptimizer",
    "SafeAdaptivePG",
    "SafeTuner",
    "compare",
    "freeze_normalizer",
]

# Imported on first use: PyTorch and Numba take seconds to load.
_HOMES = {
    "CertifiedEvalCallback": "trials.callback",
    "Comparison": "trials.comparison",
    "compare": "trials.comparison",
    "Limit": "trials.limits",
    "SafeTuner": "trials.tuner",
    "MetaOptimizer": "meta.protocol",
    "SafeAdaptivePG": "agents.algorithm",
    "freeze_normalizer": "facts.normalization",
}

# Entry points are strings, so that nothing heavy loads until an env is made.
_LQG, _LQG_VECTOR = "safepg_gym.envs.lqg:LQGEnv", "safepg_gym.envs.lqg:LQGVectorEnv"
gymnasium.register("LQG-v0", _LQG, vector_entry_point=_LQG_VECTOR, kwargs={"horizon": 50})
gymnasium.register(
    "LQG1D-v0",
    _LQG,
    vector_entry_point=_LQG_VECTOR,
    max_episode_steps=20,
    kwargs={"A": 1.0, "B": 1.0, "Q": 0.5, "R": 0.5, "state_bounds": 2.0, "action_bounds": 2.0, "gamma": 0.9},
)


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version(__name__)
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
