"""Batches of observations, whatever their space."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

# Stock envs write "unbounded" as the largest float32.
_UNBOUNDED = 1e30


def leaves(space: spaces.Space, observations: Any = None) -> Iterator[tuple[spaces.Space, Any]]:
    """The simple spaces within ``space``, each with its part of ``observations``."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
        for key, part in parts:
            yield from leaves(part, None if observations is None else observations[key])
    elif isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        yield space, observations
    else:
        raise ValueError(
            f"The observation space {space} is not supported. Wrap the env so that it observes a Box, "
            "Discrete, MultiDiscrete or MultiBinary, or a Dict or Tuple of those."
        )


def require_supported(space: spaces.Space) -> None:
    list(leaves(space))


def flat_bounds(space: spaces.Space) -> tuple[np.ndarray, np.ndarray]:
    boxes = [spaces.flatten_space(leaf) for leaf, _ in leaves(space)]
    low, high = (np.concatenate([getattr(box, end) for box in boxes], dtype=float) for end in ("low", "high"))
    return np.where(low < -_UNBOUNDED, -np.inf, low), np.where(high > _UNBOUNDED, np.inf, high)


def flatten(space: spaces.Space, observations: Any) -> np.ndarray:
    """One row for each observation of a batch; discrete parts are one-hot."""
    parts = []
    for leaf, values in leaves(space, observations):
        rows = np.asarray(values).reshape(len(values), -1)
        if isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete):
            sizes, starts = discrete_parts(leaf)
            parts += [rows[:, [i]] == starts[i] + np.arange(size) for i, size in enumerate(sizes)]
        else:
            parts.append(rows)
    return np.concatenate(parts, axis=1, dtype=float)


def map_arrays(function: Callable[..., Any], *observations: Any) -> Any:
    """Apply ``function`` to the matching arrays of observations that are nested alike."""
    first = observations[0]
    if isinstance(first, dict):
        return {key: map_arrays(function, *(each[key] for each in observations)) for key in first}
    if isinstance(first, tuple):
        return tuple(map_arrays(function, *parts) for parts in zip(*observations, strict=True))
    return function(*observations)


def select(observations: Any, index: Any) -> Any:
    """Index every array in an observation: a number picks one of a batch, None makes a batch of one."""
    if isinstance(observations, dict | tuple):
        return map_arrays(lambda part: select(part, index), observations)
    return np.asarray(observations)[index].copy()


def sample_observations(space: spaces.Space, count: int) -> Any:
    """A fixed batch on which to try the user's functions."""
    batch = batch_space(copy.deepcopy(space), count)
    batch.seed(0)
    return batch.sample()


def discrete_parts(space: Any) -> tuple[np.ndarray, np.ndarray]:
    """For each number in a Discrete, MultiDiscrete or MultiBinary: how many values it has, and the first."""
    if isinstance(space, spaces.MultiBinary):
        return np.full(np.prod(space.shape), 2), np.zeros(np.prod(space.shape), np.int64)
    sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return np.ravel(sizes).astype(np.int64), np.ravel(space.start).astype(np.int64)


def observed_numbers(value: Any) -> np.ndarray:
    """The numbers in an observation of any space; a long one is summed in 64 parts."""
    if isinstance(value, dict):
        value = [value[key] for key in sorted(value)]
    if isinstance(value, tuple | list):
        value = np.concatenate([np.zeros(0), *map(observed_numbers, value)])
    elif value is None or isinstance(value, str):
        value = list((value or "").encode())
    return shortened(np.ravel(value).astype(float))


def shortened(numbers: np.ndarray) -> np.ndarray:
    count = numbers.shape[-1]
    return numbers if count <= 64 else np.add.reduceat(numbers, np.arange(64) * count // 64, axis=-1)
