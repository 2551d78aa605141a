"""Reinforcement learning that certifies every policy update. Importing this registers the envs."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

import gymnasium

if TYPE_CHECKING:
    from safepg_gym.agents.algorithm import SafeAdaptivePG
    from safepg_gym.agents.normalization import freeze_normalizer
    from safepg_gym.meta.protocol import MetaOptimizer

__all__ = ["MetaOptimizer", "SafeAdaptivePG", "freeze_normalizer"]

# Imported on first use: PyTorch and Numba take seconds to load.
_HOMES = {
    "MetaOptimizer": "meta.protocol",
    "SafeAdaptivePG": "agents.algorithm",
    "freeze_normalizer": "agents.normalization",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
