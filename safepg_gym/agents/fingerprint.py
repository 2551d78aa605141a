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
from types import ModuleType
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from stable_baselines3.common.vec_env import VecNormalize

from safepg_gym.agents.env_view import EnvView, layers, only_watches
from safepg_gym.agents.normalization import observation_scaling
from safepg_gym.rollouts.features import sample_observations
from safepg_gym.rollouts.head import Head

_LONGEST_SEQUENCE = 1_000
_LARGEST_ARRAY = 2**20
_PROBES = 16
_NOT_SETTINGS = frozenset(
    {"render_mode", "metadata", "num_envs", "vectorization_mode"}
    | {"_np_random_seed", "_ezpickle_kwargs", "_saved_kwargs"}
)
_NOT_PARTS = (gym.Env, gym.vector.VectorEnv, gym.Space, EnvSpec, ModuleType)


class EnvWatch:
    def __init__(self) -> None:
        self.last: dict[str, str] = {}
        self.varying: set[str] = set()

    def has_changed(self, view: EnvView, head: Head) -> bool:
        """Whether the env, or the fixed part of the policy, differs from when last seen."""
        before, self.last = self.last, fingerprint(view) | _fixed_part(head)
        return bool(differences(before, self.last) - self.varying)

    @contextmanager
    def during_learning(self, view: EnvView) -> Iterator[None]:
        try:
            yield
        finally:
            self.varying |= differences(self.last, _digests(_attributes(view)))


def fingerprint(view: EnvView) -> dict[str, str]:
    spec = view.specs[0]
    wrappers = [name for name, kind in view.wrappers if not only_watches(kind)]
    wrappers += [type(each).__name__ for each in view.outer if not only_watches(type(each))]
    facts: dict[str, Any] = {"made": [spec and spec.id, made_with(spec) if spec else {}, wrappers]}
    for wrapper in view.outer:
        if isinstance(wrapper, VecNormalize):
            rewards = [wrapper.ret_rms.var, wrapper.clip_reward] if wrapper.norm_reward else []
            facts["normalizer"] = [observation_scaling(wrapper), rewards]
    if view.plant is not None:
        facts["plant"] = [view.plant, view.attribute(0, "horizon")]
    return _digests(facts | _attributes(view))


def made_with(spec: EnvSpec) -> dict[str, Any]:
    return {key: value for key, value in sorted(spec.kwargs.items()) if key not in _NOT_SETTINGS}


def _attributes(view: EnvView) -> dict[str, Any]:
    """Those of the first env and of its wrappers, where they can be seen."""
    if view.has_workers:
        return {}
    *wrappers, env = layers(view.local[0]) if view.local else [view.base]
    owners = [each for each in wrappers if not only_watches(type(each))]
    found: dict[str, Any] = {}
    if view.plant is None:
        owners.append(env)
        found["class"] = type(env).__name__
    for owner in owners:
        kind: type = type(owner)
        inherited = {
            name: None if callable(value) else value
            for base in reversed(kind.__mro__)
            for name, value in vars(base).items()
            if not name.startswith("__")
        }
        skipped = _assigned_while_running(kind) | _NOT_SETTINGS
        for name, value in (inherited | vars(owner)).items():
            if name not in skipped:
                found |= _parts(f"{kind.__name__}.{name}", value, depth=2)
    return found


def _parts(name: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
    """The value, then its attributes one by one: a simulator object holds both settings and state."""
    yield name, value
    if depth and hasattr(value, "__dict__") and not isinstance(value, (type, *_NOT_PARTS)):
        for key, part in vars(value).items():
            yield from _parts(f"{name}.{key}", part, depth - 1)


def _fixed_part(head: Head) -> dict[str, str]:
    """The frozen network, and what the user's features and controller make of a few observations."""
    features = head.features
    facts: dict[str, Any] = {"hidden": [array for layer in features.layers for array in layer]}
    with np.errstate(all="ignore"):
        if features.custom is not None:
            facts["features"] = np.asarray(
                features.custom(sample_observations(features.space, _PROBES)), np.float32
            )
        if head.controller is not None:
            facts["controller"] = head.offsets(sample_observations(features.space, _PROBES), _PROBES).astype(
                np.float32
            )
    return _digests(facts)


def _digests(facts: dict[str, Any]) -> dict[str, str]:
    return {name: digest(value) for name, value in facts.items()}


def differences(before: dict[str, str], after: dict[str, str]) -> set[str]:
    return {name for name in before.keys() & after.keys() if before[name] != after[name]}


def digest(value: Any) -> str:
    return hashlib.sha256(_plain(value, depth=5).encode()).hexdigest()[:16]


def _plain(value: Any, depth: int) -> str:
    if isinstance(value, np.ndarray) and value.size <= _LARGEST_ARRAY and not value.dtype.hasobject:
        return hashlib.sha256(value.tobytes()).hexdigest()
    if isinstance(value, dict | list | tuple) and depth and len(value) <= _LONGEST_SEQUENCE:
        return str(
            [_plain(item, depth - 1) for item in (value.items() if isinstance(value, dict) else value)]
        )
    if isinstance(value, set | frozenset) and depth and len(value) <= _LONGEST_SEQUENCE:
        return str(sorted(_plain(item, depth - 1) for item in value))
    if inspect.isfunction(value) and depth:
        code, captured = value.__code__, inspect.getclosurevars(value).nonlocals
        return _plain([code.co_code.hex(), code.co_names, code.co_consts, captured], depth - 1)
    return str(value) if isinstance(value, int | float | str | bytes | np.generic) else ""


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
