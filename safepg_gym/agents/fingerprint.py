"""Notice when an env is another, or was edited, between ``learn`` calls: old evidence would not hold for it.

It compares what the env was made with and, for an env in this process, its plain attributes. Those that
``step`` or ``reset`` assign, or that have changed during learning, are state and not settings.
"""

import dis
import hashlib
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecNormalize

from safepg_gym.agents.env_view import EnvView, layers, only_watches

_LONGEST_SEQUENCE = 1_000
_LARGEST_ARRAY = 2**20
_NOT_SETTINGS = frozenset(
    {
        "render_mode",
        "metadata",
        "num_envs",
        "vectorization_mode",
        "_np_random_seed",
        "_ezpickle_kwargs",
        "_saved_kwargs",
    }
)


class EnvWatch:
    def __init__(self) -> None:
        self.last: dict[str, str] = {}
        self.varying: set[str] = set()

    def has_changed(self, view: EnvView, hidden_weights: list[np.ndarray]) -> bool:
        """Whether the env, or the network that makes features of it, differs from when last seen."""
        before, self.last = self.last, fingerprint(view) | {"hidden": digest(hidden_weights)}
        return bool(differences(before, self.last) - self.varying)

    @contextmanager
    def during_learning(self, view: EnvView) -> Iterator[None]:
        yield
        after = fingerprint(view)
        self.varying |= differences(self.last, after) - {"plant"}
        self.last |= after


def fingerprint(view: EnvView) -> dict[str, str]:
    spec = view.specs[0]
    made_with = {
        key: value for key, value in (spec.kwargs if spec else {}).items() if key not in _NOT_SETTINGS
    }
    wrappers = [name for name, kind in view.wrappers if not only_watches(kind)]
    wrappers += [type(each).__name__ for each in view.outer if not only_watches(type(each))]
    facts: dict[str, Any] = {"made": [spec and spec.id, made_with, wrappers]}
    for wrapper in view.outer:
        if isinstance(wrapper, VecNormalize):
            statistics = getattr(wrapper, "obs_rms", {})
            parts = statistics.values() if isinstance(statistics, dict) else [statistics]
            facts["normalizer"] = [[each.mean, each.var] for each in [*parts, wrapper.ret_rms]]
    if view.values("true_return") and (plants := view.values("plant")):
        facts["plant"] = [plants[0], view.attribute(0, "horizon")]
    elif view.local or not hasattr(view.base, "processes"):
        owners = layers(view.local[0]) if view.local else [view.base]
        facts["class"] = type(owners[-1]).__name__
        for owner in (each for each in owners if not only_watches(type(each))):
            skipped = _assigned_while_running(type(owner)) | _NOT_SETTINGS
            facts |= {
                f"{type(owner).__name__}.{key}": value
                for key, value in vars(owner).items()
                if key not in skipped
            }
    return {name: digest(value) for name, value in facts.items()}


def differences(before: dict[str, str], after: dict[str, str]) -> set[str]:
    return {name for name in before.keys() & after.keys() if before[name] != after[name]}


def digest(value: Any) -> str:
    return hashlib.sha256(_plain(value, depth=4).encode()).hexdigest()[:16]


def _plain(value: Any, depth: int) -> str:
    if isinstance(value, np.ndarray) and value.size <= _LARGEST_ARRAY and not value.dtype.hasobject:
        return hashlib.sha256(value.tobytes()).hexdigest()
    if isinstance(value, dict | list | tuple) and depth and len(value) <= _LONGEST_SEQUENCE:
        return str(
            [_plain(item, depth - 1) for item in (value.items() if isinstance(value, dict) else value)]
        )
    return str(value) if isinstance(value, int | float | str | np.generic) else ""


@cache
def _assigned_while_running(kind: type) -> frozenset[str]:
    assigned: set[str] = set()
    seen: set[str] = set()
    pending = {"step", "reset", "render"}
    while pending:
        seen.add(name := pending.pop())
        for method in (vars(base).get(name) for base in kind.__mro__):
            if inspect.isfunction(method):
                code = inspect.unwrap(method).__code__
                assigned |= {
                    each.argval for each in dis.get_instructions(code) if each.opname == "STORE_ATTR"
                }
                pending |= set(code.co_names) - seen - {"__init__"}
    return frozenset(assigned)
