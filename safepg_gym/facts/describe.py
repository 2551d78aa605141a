"""All that is read off one env, as plain values. It runs where the env lives, and needs no SB3."""

import hashlib
import math
import os
import pickle
from contextlib import closing, suppress
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from safepg_gym.envs.return_ranges import Rewards, stock_rewards
from safepg_gym.envs.reward_ranges import Total, stock_assumption, stock_reward_range, stock_total
from safepg_gym.facts.wrappers import is_patched, keeps_rewards, layers, only_watches, sums_rewards

Range = tuple[float, float]
_NOT_ARGUMENTS = frozenset({"render_mode", "num_envs", "vectorization_mode"})
# Attributes of stock envs that change as they run, or that say nothing of the task.
_NOT_SETTINGS = frozenset(
    {"data", "mujoco_renderer", "isopen", "metadata", "render_mode", "spec", "_ezpickle_kwargs"}
    | {"observation_space", "action_space", "single_observation_space", "single_action_space"}
    | {"particles", "prev_done", "steps", "low", "high", "reward", "prev_reward", "new_lap", "fickle_step"}
)
_LQG = "safepg_gym.envs.lqg"  # by name, since importing it loads Numba
# These keep one Box2D world, whose solver rounds in an order that depends on earlier episodes.
_INEXACT = ("gymnasium.envs.box2d.bipedal_walker", "gymnasium.envs.box2d.car_racing")
_NOT_REPLAYED = "your changes to {} keep its episodes independent and alike (it never repeats exactly)"
_LONGEST_SEQUENCE, _LARGEST_ARRAY = 1_000, 2**20
_fresh_settings: dict[tuple[type, str], dict[str, bytes]] = {}


class Facts(NamedTuple):
    env_id: str | None
    made: str  # a digest of its id, its arguments and its wrappers
    wrappers: list[str]  # those that do more than watch, from the outside in
    address: tuple[int, int]  # tells one object from another
    plant: str | None  # a digest of the settings of a built-in LQG env
    is_stock: bool  # Gymnasium's own or built in, and so not replayed
    is_unedited: bool  # stock, and with the settings that it was made with
    gamma: Any
    time_limit: int | None
    reward_range: Range | None
    return_range: Range | None
    range_assumption: str | None  # what the ranges take on trust; None if they are proved
    reward_changers: list[str]  # wrappers that may change rewards
    has_masks: bool
    total: Total | None = None  # what the table of stock envs says of the undiscounted return
    once: Rewards | None = None  # what bounds the discounted return of a stock env more tightly
    unchecked: str | None = None  # what is taken on trust, since a replay could not show it


def describe(env: Any) -> Facts:
    """``env`` is an env with its wrappers, or a native vector env."""
    *wrappers, core = stack = layers(env)
    spec, source = getattr(core, "spec", None), type(core).__module__
    is_built_in = source == _LQG
    is_plain = all(only_watches(type(each)) for each in wrappers) and not is_patched(*stack)
    is_unedited = is_plain and (is_built_in or source.startswith("gymnasium.envs.")) and _is_unedited(core)
    is_inexact = not is_unedited and any(kind.__module__ in _INEXACT for kind in type(core).__mro__)
    active = [type(each).__name__ for each in wrappers if not only_watches(type(each))]
    changers = [type(each).__name__ for each in wrappers if not keeps_rewards(type(each))]
    rewards, returns = _declared(stack, "reward_range"), _declared(stack, "return_range")
    is_own = not any({"reward_range", "return_range"} & {*vars(each), *dir(type(each))} for each in wrappers)
    is_proved = is_own and returns is None and (is_built_in or is_unedited)
    assumption = None if is_proved else "as the env declares"
    total = once = None
    skips = [each._skip for each in wrappers if sums_rewards(type(each))]
    # FrozenLake declares a range too, but the table follows edits.
    is_declared = rewards is not None and not (is_own and source.startswith("gymnasium.envs."))
    if not is_declared and spec and len(changers) == len(skips):
        listed = stock_reward_range(spec, lambda name: getattr(core, name))
        rewards = listed or rewards
        if listed and returns is None:
            assumption = f"which takes {trust}" if (trust := stock_assumption(spec)) else None
            total = stock_total(spec) if not skips and (is_unedited or _is_unedited(core)) else None
            once = None if skips else stock_rewards(core, listed)
        if rewards and skips:
            rewards = (
                min(rewards[0], math.prod(skips) * rewards[0]),
                max(rewards[1], math.prod(skips) * rewards[1]),
            )
    return Facts(
        env_id=spec and spec.id,
        made=digest([spec and spec.id, _arguments(spec), active]),
        wrappers=active,
        address=(os.getpid(), id(core)),
        plant=_plant(core),
        is_stock=is_unedited or (is_plain and is_built_in) or is_inexact,
        is_unedited=is_unedited,
        gamma=next((each.gamma for each in stack if _is_discount(each)), None),
        time_limit=_time_limit(stack),
        reward_range=rewards,
        return_range=returns,
        range_assumption=assumption,
        reward_changers=changers,
        unchecked=_NOT_REPLAYED.format(type(core).__name__) if is_inexact else None,
        has_masks=any(callable(getattr(each, "action_masks", None)) for each in stack),
        total=total,
        once=once,
    )


def digest(value: Any) -> str:
    """Of nested plain values and arrays; other objects count for nothing. Model files hold these."""
    return hashlib.sha256(_plain(value).encode()).hexdigest()[:16]


def _plain(value: Any, depth: int = 5) -> str:
    if isinstance(value, np.ndarray) and value.size <= _LARGEST_ARRAY and not value.dtype.hasobject:
        return hashlib.sha256(value.tobytes()).hexdigest()
    if isinstance(value, dict | list | tuple) and depth and len(value) <= _LONGEST_SEQUENCE:
        items = value.items() if isinstance(value, dict) else value
        return str([_plain(item, depth - 1) for item in items])
    return str(value) if isinstance(value, int | float | str | bytes | np.generic) else ""


def _arguments(spec: Any) -> dict[str, Any]:
    given = spec.kwargs if spec else {}
    return {key: value for key, value in sorted(given.items()) if key not in _NOT_ARGUMENTS}


def _plant(core: Any) -> str | None:
    is_lqg = any(kind.__module__ == _LQG for kind in type(core).__mro__)
    return digest([core.plant, core.horizon]) if is_lqg else None


def _is_discount(layer: Any) -> bool:
    # NormalizeReward has a gamma of its own, for its running sums.
    return hasattr(layer, "gamma") and not hasattr(layer, "update_running_mean")


def _time_limit(stack: list[Any]) -> int | None:
    core = stack[-1]
    limits = [getattr(each, "_max_episode_steps", None) for each in stack]  # TimeLimit
    if not isinstance(core, gym.Env):
        limits.append(getattr(core, "max_episode_steps", None))
    if _plant(core):
        limits.append(core.horizon)  # LQG truncates by itself
    if not any(limits):
        limits = [(spec := getattr(stack[0], "spec", None)) and spec.max_episode_steps]
    return min((limit for limit in limits if limit and limit > 0), default=None)


def _declared(stack: list[Any], name: str) -> Range | None:
    """An attribute's range, unless a wrapper outside its owner may change rewards."""
    owner = next(each for each in stack if hasattr(each, name) or not keeps_rewards(type(each)))
    value: Any = getattr(owner, name, None)
    if np.shape(value) != (2,) or not np.isfinite(np.asarray(value, dtype=float)).all():
        return None
    low, high = map(float, value)
    return low, high


def _is_unedited(core: Any) -> bool:
    """Whether a stock env still has the settings of a new one made with the same arguments."""
    if core.spec is None:
        return False
    key = type(core), digest(core.spec.kwargs)
    if key not in _fresh_settings:
        arguments = {name: value for name, value in core.spec.kwargs.items() if name != "vectorization_mode"}
        with closing(type(core)(**arguments)) as twin:
            _fresh_settings[key] = _settings(twin, [name for name, v in vars(twin).items() if v is not None])
    return _settings(core, list(_fresh_settings[key])).items() <= _fresh_settings[key].items()


def _settings(core: Any, names: list[str]) -> dict[str, bytes]:
    if plant := _plant(core):
        return {"plant": plant.encode()}
    found = {}
    drawn = {"init_qpos"} if type(core).__name__ == "PusherEnv" else set()  # its reset writes there
    for name in set(names) - _NOT_SETTINGS - drawn:
        with suppress(TypeError, pickle.PicklingError):  # Box2D's bodies
            found[name] = pickle.dumps(getattr(core, name, None))
    return found
