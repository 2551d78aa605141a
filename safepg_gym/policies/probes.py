"""Weights are certified for certain inputs. These checks notice when they would meet others."""

from typing import Any

import numpy as np
from gymnasium import spaces

from safepg_gym.facts.normalization import Scaling
from safepg_gym.facts.spaces import map_arrays, sample_observations, select
from safepg_gym.policies.actors import FrozenActor
from safepg_gym.policies.features import custom_features
from safepg_gym.policies.head import Head

_SAMPLES, _REPEATS = 8, 2
# A clipped output hides a controller's gains and memory, so probe near the middle of a box too.
_SHRINKAGES = (1.0, 0.1, 0.01)
_RELATIVE, _ABSOLUTE = 1e-4, 1e-6  # float32 networks round differently from one machine to the next
_NETWORK_ABSOLUTE = 1e-4  # a unit that sums an image's pixels rounds differently in a batch than alone
_NAMES = {"features": "feature function", "controller": "controller"}


def probe(head: Head) -> dict[str, Any]:
    """A few observations, and what the user's feature function and controller make of them."""
    if head.features.custom is None and head.controller is None:
        return {}
    space = head.features.space
    batches = [sample_observations(space, _SAMPLES)]
    if isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating):
        middle = np.median(sample_observations(space, 101), axis=0)
        middle = np.where(space.low == -space.high, 0, middle).astype(space.dtype)
        batches = [middle + share * (batches[0] - middle) for share in _SHRINKAGES[::-1]]
    observations = map_arrays(lambda *parts: np.concatenate(parts), *head.first_observations, *batches)
    return {"observations": observations, **_responses(head, observations)}


def require_repeatable(head: Head, probes: dict[str, Any]) -> None:
    """The policy must be the same function in every episode, whatever came before it or runs beside it."""
    if not probes:
        return
    observations = probes["observations"]
    rows = [select(observations, slice(i, i + 1)) for i in range(_count(observations))]
    first = [_responses(head, row) for row in rows]
    # Shuffled, so that each follows others that may have left something behind.
    order = np.random.default_rng(0).permutation(np.arange(_REPEATS * len(rows)) % len(rows))
    again = [_responses(head, rows[index]) for index in order]
    for name in probes.keys() & _NAMES:
        alone, repeated = (np.concatenate([each[name] for each in way]) for way in (first, again))
        is_same = _is_close(alone[order], repeated)
        if name == "features" and not (is_same and _is_close(alone, probes[name], _slack(head, name))):
            raise ValueError(
                "features gave two results for one observation, so episodes would depend on each other. "
                "Make each row a function of its own observation alone."
            )
        if not is_same:
            raise ValueError(
                "The controller gave two first actions for one observation, so episodes would depend on each "
                "other. Keep its memory in a picklable object, not in a class or a module, and leave the "
                "noise to std."
            )


def require_same_functions(head: Head, probes: dict[str, Any]) -> None:
    found = _responses(head, probes["observations"]) if probes else probe(head)
    for name, words in _NAMES.items():
        if (name in found) != (name in probes) or (
            name in found and not _is_close(found[name], probes[name], _slack(head, name))
        ):
            raise ValueError(
                f"The {words} is not the one that these weights were certified with: it gives other results "
                f"on the same observations. Restore the {words}, or start a new model with the new one."
            )


def require_same_scaling(certified: Scaling, found: Scaling) -> None:
    def names(scaling: Scaling) -> str:
        return " and ".join(dict.fromkeys(each["name"] for each in scaling)) or "no wrapper"

    if names(certified) != names(found):
        raise ValueError(
            f"These weights are for observations that pass through {names(certified)}, but here they pass "
            f"through {names(found)}. Wrap the env as it was in training; saved statistics come back with "
            "VecNormalize.load(path, venv) and training = False."
        )
    if not is_same_scaling(certified, found):
        raise ValueError(
            f"{names(found)} has other statistics, or another function, than these weights were certified "
            "on. Use those of the training, and keep them frozen."
        )


def is_same_scaling(first: Scaling, second: Scaling) -> bool:
    def is_same(a: dict[str, Any], b: dict[str, Any]) -> bool:
        if "mean" not in a or "mean" not in b:
            results = [np.array(each["results"]) for each in (a, b) if each.get("results")]
            return a["name"] == b["name"] and (len(results) < 2 or _is_close(results[0], results[1]))
        if a["key"] != b["key"] or np.shape(a["mean"]) != np.shape(b["mean"]) or a["clip"] != b["clip"]:
            return False
        return np.allclose(np.subtract([a["mean"], a["std"]], [b["mean"], b["std"]]) / a["std"], 0, atol=1e-6)

    return len(first) == len(second) and all(map(is_same, first, second))


@np.errstate(all="ignore")
def _responses(head: Head, observations: Any) -> dict[str, np.ndarray]:
    """The controller meets the observations in turn, as in one episode."""
    count, found, memory = _count(observations), {}, [None]
    if head.features.custom is not None:
        found["features"] = custom_features(head.features.custom, select(observations, ...), count)
    if head.controller is not None and not head.reads_env:
        steps = [head.offsets(select(observations, slice(i, i + 1)), memory) for i in range(count)]
        found["controller"] = np.hstack(steps).T
    return found


def _count(observations: Any) -> int:
    while isinstance(observations, dict | tuple):
        observations = next(iter(observations.values() if isinstance(observations, dict) else observations))
    return len(observations)


def _slack(head: Head, name: str) -> float:
    is_network = name == "features" and isinstance(head.features.custom, FrozenActor)
    return _NETWORK_ABSOLUTE if is_network else _ABSOLUTE


def _is_close(first: np.ndarray, second: np.ndarray, absolute: float = _ABSOLUTE) -> bool:
    if first.shape != second.shape:
        return False
    size = np.abs(second[np.isfinite(second)]).max(initial=0)
    return np.allclose(first, second, _RELATIVE, absolute * size, equal_nan=True)
