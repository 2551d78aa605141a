"""Look at the random generators behind an env, for faults that a few replays are unlikely to show."""

import inspect
import os
import random
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

import gymnasium as gym
import numpy as np

from safepg_gym.facts.describe import digest
from safepg_gym.facts.spaces import observed_numbers
from safepg_gym.facts.wrappers import layers, only_watches
from safepg_gym.seeding import global_state, seed_globals

# A start that is drawn at random looks scheduled with probability at most 2 / 4**12.
_TRIES = 12
_KINDS = (np.random.Generator, np.random.RandomState, random.Random)
_GLOBALS = (("np.random", np.random), ("random", random))


def seed_all(env: gym.Env | None, seed: int) -> None:
    """Seed what ``reset`` does not: the global generators, and those of the env's spaces."""
    seed_globals(int(seed))
    for index, space in enumerate(_spaces([env] if env else [])):
        space.seed(seed + 2**32 * (index + 1))


def seed_copy(env: gym.Env, seeds: dict[tuple[int, int], int]) -> None:
    seed_all(env, seeds[os.getpid(), id(env.unwrapped)])


def global_states(envs: Sequence[gym.Env]) -> str:
    """Changes when anything that ``seed_all`` seeds is drawn from."""
    generators = (np.random, random, *(each.np_random for each in _leaves(_spaces(envs[:1]))))
    return digest([global_state()[2], *map(_state, generators)])


def states(env: gym.Env) -> dict[str, str]:
    """The state of each generator that the env, its parts or its module hold, by name."""
    return {name: _state(generator) for name, generator in _held(env)}


def shared(before: list[dict[str, str]], after: list[dict[str, str]]) -> str | None:
    """Given each copy's ``states`` after an episode from a seed of its own, and after a replay."""
    for name, state in after[0].items():
        earlier = [each.get(name) for each in before]
        if earlier[0] not in (None, state) and earlier.count(earlier[0]) > 1:
            return f"The envs draw the same numbers from {name!r}, whatever their seeds."
    return None


def unseeded_fault(env: gym.Env, seed: int) -> str | None:
    """Most resets have no seed. What is wrong, if anything, with those that follow a seeded one."""
    inner = next(each for each in layers(env) if not only_watches(type(each)))
    seeded, unseeded = [], []
    for each in range(seed, seed + _TRIES):
        seed_all(env, each + 2**31)
        seeded.append(_start(inner, each))
        unseeded.append(_start(inner, None))
    for name in seeded[0]:
        first, second = ({each.get(name) for each in starts} for starts in (seeded, unseeded))
        if name.startswith("generator") and len(first) == _TRIES and len(first | second) < 2 * _TRIES:
            return f"A reset with no seed sets the env's {name} back to a state that it has been in."
        if not name.startswith("generator") and len(first) == len(second) == 1 and first != second:
            return f"The env's episodes follow a schedule, which each seed restarts: see its {name}."
    return None


def _start(env: gym.Env, seed: int | None) -> dict[str, Any]:
    """The first observation, the env's numeric attributes and its generators, part by part."""
    observed = observed_numbers(env.reset(seed=seed)[0]).tolist()
    parts: dict[str, Any] = {f"observation[{i}]": f"{each:.5g}" for i, each in enumerate(observed)}
    for layer in layers(env):
        parts |= {f"attribute {name}": v for name, v in vars(layer).items() if type(v) in (int, float)}
    # A draw tells a generator's state, and moves it on as an episode would.
    return parts | {f"generator {name!r}": each.random() for name, each in (*_held(env), *_GLOBALS)}


def _spaces(envs: Sequence[gym.Env]) -> list[gym.Space]:
    cores = [env.unwrapped for env in envs]
    return [space for core in cores for space in (core.observation_space, core.action_space)]


def _leaves(spaces: Sequence[gym.Space]) -> Iterator[gym.Space]:
    for space in spaces:
        parts = getattr(space, "spaces", None)
        yield from (
            [space] if parts is None else _leaves(list(parts.values() if isinstance(parts, dict) else parts))
        )


def _held(env: gym.Env) -> list[tuple[str, Any]]:
    owners = [*layers(env), type(env.unwrapped), inspect.getmodule(type(env.unwrapped)) or env]
    return [found for owner in owners for found in _within(owner, depth=2)]


def _within(owner: Any, depth: int) -> Iterator[tuple[str, Any]]:
    for name, value in list(vars(owner).items()):
        if type(value) in _KINDS:
            yield name, value
        elif (
            depth > 1
            and hasattr(value, "__dict__")
            and not (callable(value) or isinstance(value, gym.Space | ModuleType))
        ):
            yield from ((f"{name}.{key}", each) for key, each in _within(value, depth - 1))


def _state(generator: Any) -> str:
    if isinstance(generator, np.random.Generator):
        return digest(generator.bit_generator.state)
    # Python's state is 625 integers, which `digest` would take one by one.
    return (
        str(hash(generator.getstate()[1]))
        if hasattr(generator, "getstate")
        else digest(generator.get_state())
    )
