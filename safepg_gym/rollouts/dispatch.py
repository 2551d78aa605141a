"""Choose the fastest driver and collector that bypass nothing the user did to the env."""

import warnings
from typing import Any

import gymnasium as gym
import joblib
import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from safepg_gym.envs.lqg import LQGEnv
from safepg_gym.facts import workers
from safepg_gym.facts.drivers import (
    CopiesDriver,
    Driver,
    DriverWrapper,
    OneEnvDriver,
    Seeds,
    Step,
    VecEnvDriver,
)
from safepg_gym.facts.view import EnvView
from safepg_gym.facts.wrappers import allow_reset, is_from_gym_make, is_patched, layers, strict_monitors
from safepg_gym.facts.wrapping import SingleEnv, VectorEnvAdapter
from safepg_gym.meta.protocol import MetaOptimizer
from safepg_gym.policies.head import BoxHead, Head
from safepg_gym.rollouts.collector import Collector, Meter
from safepg_gym.rollouts.compiled import CompiledCollector
from safepg_gym.rollouts.parallel import ParallelCollector
from safepg_gym.rollouts.stepping import ManyEnvCollector, SingleEnvCollector, VectorisedCollector
from safepg_gym.rollouts.stream import Hooks
from safepg_gym.seeding import seed_globals

# Copies of an env made through its vector entry point. More are faster, but waste episodes at each update.
_VECTOR_ENVS = 8


class _EarlyResets(DriverWrapper):
    def __init__(self, driver: Driver, view: EnvView) -> None:
        super().__init__(driver)
        self._view = view

    def reset(self, seed: Seeds) -> Any:
        self._view.each(allow_reset)
        return self._driver.reset(seed)


class Continuing(DriverWrapper):
    """For one env that resets by itself: it plays the episode that has begun, rather than skip it."""

    def __init__(self, driver: Driver, view: EnvView) -> None:
        super().__init__(driver)
        self.view = view
        self._begun: tuple[Any, list[Any]] | None = None  # the first observation, and the env's position then

    def reset(self, seed: Seeds) -> Any:
        begun, self._begun = self._begun, None
        return begun[0] if begun and begun[1] == self.view.position() else self._driver.reset(seed)

    def step(self, actions: np.ndarray) -> Step:
        observations, _, dones, _ = result = self._driver.step(actions)
        self._begun = (observations, self.view.position()) if dones[0] else None
        return result


def make_driver(view: EnvView, hooks: Hooks, skips_nothing: bool, earlier: Continuing | None) -> Driver:
    """With ``skips_nothing``, a single env is never reset without its episode being played."""
    env, adapter = view.env, view.vec_env
    # A callback expects the next episode's first observation with `done`, as a VecEnv gives it.
    if _is_bare(view) and (skips_nothing or not hooks.on_step):
        return OneEnvDriver(view.local[0])
    if isinstance(env, VectorEnvAdapter):
        driver: Driver = env.driver
    elif _is_plain(view) and isinstance(env.observation_space, gym.spaces.Box) and not hooks.on_step:
        driver = CopiesDriver(env)
    else:
        normalizers = [each for each in view.outer if isinstance(each, VecNormalize) and each.norm_reward]
        is_late = isinstance(adapter, VectorEnvAdapter) and adapter.driver.resets_next_step
        driver = VecEnvDriver(env, normalizers[-1] if normalizers else None, is_late)
    if any(view.each(_is_strict)):
        driver = _EarlyResets(driver, view)
    if skips_nothing and driver.num_envs == 1 and not driver.resets_next_step:
        return earlier if earlier and earlier.view.env is env else Continuing(driver, view)
    return driver


def make_collector(
    view: EnvView,
    driver: Driver,
    head: Head,
    meta: MetaOptimizer,
    meter: Meter,
    seed: np.random.SeedSequence,
    n_jobs: int | None,
    hooks: Hooks,
) -> Collector:
    common, given = (meta.problem, meter, seed), _as_made(view)
    if hooks.on_step:
        if n_jobs not in (None, 1):
            warnings.warn(
                "A callback sees every step, so n_jobs is not used. See learn(on_update=...).", stacklevel=5
            )
    elif given and type(given.unwrapped) is LQGEnv and isinstance(head, BoxHead) and head.is_linear:
        with joblib.parallel_config("threading"):
            threads = joblib.effective_n_jobs(n_jobs or -1)
        return CompiledCollector(head, *common, given.unwrapped.plant, threads, meta.precision)
    elif n_jobs is not None and (n_jobs != 1 or _is_shippable(view)):
        return ParallelCollector(head, *common, shippable_env(view), n_jobs)
    elif given and (vector_env := _vectorised(view)):
        return VectorisedCollector(head, *common, vector_env, hooks)
    if view.has_workers:
        # Forked workers inherit one state of the global generators, so envs that use them repeat each other.
        seeds = np.random.SeedSequence(seed.generate_state(4)).spawn(driver.num_envs)
        workers.run(view.base, seed_globals, [(each,) for each in seeds])
    return (SingleEnvCollector if driver.num_envs == 1 else ManyEnvCollector)(head, *common, driver, hooks)


def _as_made(view: EnvView) -> gym.Env | None:
    """The env that the user gave, if ``gym.make`` alone has wrapped it and no method was replaced."""
    env = view.env
    if not isinstance(env, SingleEnv):
        return None
    stack = layers(env.envs[0])  # our Monitor, then what was given
    is_plain = all(is_from_gym_make(type(each)) for each in layers(env.given)[:-1])
    return env.given if is_plain and env.given in stack[:2] and not is_patched(env, *stack) else None


def _vectorised(view: EnvView) -> gym.vector.VectorEnv | None:
    """The native vector env of a stock id, unless the env that was made from it has been edited."""
    env, facts = view.env, view.facts[0]
    if not (isinstance(env, SingleEnv) and env.made_from and facts.env_id and facts.is_unedited):
        return None
    spec = gym.spec(facts.env_id)
    is_as_registered = facts.time_limit == (spec.max_episode_steps or spec.kwargs.get("horizon"))
    return gym.make_vec(env.made_from, _VECTOR_ENVS) if spec.vector_entry_point and is_as_registered else None


def _is_strict(env: Any) -> bool:
    return isinstance(env, gym.Env) and bool(strict_monitors(env))


def _is_plain(view: EnvView) -> bool:
    return type(view.env) in (SingleEnv, DummyVecEnv) and not is_patched(view.env)


def _is_bare(view: EnvView) -> bool:
    return view.env.num_envs == 1 and _is_plain(view)


def _is_shippable(view: EnvView) -> bool:
    if not _is_bare(view):
        return False
    return not any(isinstance(each, Monitor) and each.results_writer for each in layers(view.local[0]))


def shippable_env(view: EnvView) -> gym.Env:
    """The env that workers get copies of."""
    if not _is_shippable(view):
        raise ValueError(
            "n_jobs sends copies of one env to workers, which would bypass this vector env, its wrappers or "
            "its Monitor file. Pass a single env with Gymnasium wrappers, or leave n_jobs out."
        )
    env = view.local[0]
    # Without it, workers need not import PyTorch.
    return env.env if type(env) is Monitor else env
