"""Choose the fastest collector that bypasses nothing the user did to the env."""

import warnings

import gymnasium as gym
import joblib
import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv

from safepg_gym.agents.env_view import EnvView, is_from_gym_make, layers
from safepg_gym.agents.fingerprint import differences, fingerprint
from safepg_gym.agents.workers import seed_workers
from safepg_gym.agents.wrapping import SingleEnv, VectorEnvAdapter
from safepg_gym.envs.dynamics import Plant
from safepg_gym.envs.lqg import LQGEnv
from safepg_gym.meta.protocol import MetaOptimizer
from safepg_gym.rollouts.collector import Collector, Meter
from safepg_gym.rollouts.compiled import CompiledCollector
from safepg_gym.rollouts.drivers import Driver, VecEnvDriver
from safepg_gym.rollouts.head import Head
from safepg_gym.rollouts.parallel import ParallelCollector
from safepg_gym.rollouts.stepping import ManyEnvCollector, SingleEnvCollector, VectorisedCollector
from safepg_gym.rollouts.stream import Hooks

# Copies of an env made through its vector entry point. More are faster, but waste episodes at each update.
_VECTOR_ENVS = 8


def make_collector(
    view: EnvView,
    head: Head,
    meta: MetaOptimizer,
    meter: Meter,
    seed: np.random.SeedSequence,
    n_jobs: int | None,
    hooks: Hooks,
) -> Collector:
    common = (head, meta.problem, meter, seed)
    if hooks.on_step:
        if n_jobs not in (None, 1):
            warnings.warn(
                "A callback sees every step, so n_jobs is not used. See learn(on_update=...).", stacklevel=4
            )
    elif head.is_linear and (plant := _untouched_plant(view)):
        with joblib.parallel_config("threading"):
            return CompiledCollector(*common, plant, joblib.effective_n_jobs(n_jobs or -1), meta.precision)
    elif n_jobs is not None and (n_jobs != 1 or _is_shippable(view)):
        return ParallelCollector(*common, shippable_env(view), n_jobs)
    elif vector_env := _vectorised(view):
        return VectorisedCollector(*common, vector_env, hooks)
    if view.has_workers:
        seed_workers(view.base, seed)
    driver: Driver = view.env.driver if isinstance(view.env, VectorEnvAdapter) else VecEnvDriver(view.env)
    return (SingleEnvCollector if driver.num_envs == 1 else ManyEnvCollector)(*common, driver, hooks)


def _as_made(view: EnvView) -> gym.Env | None:
    """The env that the user gave, if ``gym.make`` alone has wrapped it and no method was replaced."""
    env = view.env
    if not isinstance(env, SingleEnv):
        return None
    stack = layers(env.envs[0])  # our Monitor, then what was given
    is_plain = all(is_from_gym_make(type(each)) for each in layers(env.given)[:-1])
    return env.given if is_plain and env.given in stack[:2] and not _is_patched(env, *stack) else None


def _is_patched(*objects: object) -> bool:
    return any(callable(getattr(type(each), name, None)) for each in objects for name in vars(each))


def _untouched_plant(view: EnvView) -> Plant | None:
    env = _as_made(view)
    return env.unwrapped.plant if env is not None and type(env.unwrapped) is LQGEnv else None


def _vectorised(view: EnvView) -> gym.vector.VectorEnv | None:
    env, spec = view.env, view.specs[0]
    if not (isinstance(env, SingleEnv) and env.made_from and spec.vector_entry_point and _as_made(view)):
        return None
    with gym.make(env.made_from) as twin:
        fresh = EnvView(SingleEnv(twin, None))
        limits = [each.values("_max_episode_steps") for each in (view, fresh)]
        is_edited = limits[0] != limits[1] or differences(fingerprint(view), fingerprint(fresh))
    return None if is_edited else gym.make_vec(env.made_from, _VECTOR_ENVS)


def _is_shippable(view: EnvView) -> bool:
    if type(view.env) not in (SingleEnv, DummyVecEnv) or view.env.num_envs > 1 or _is_patched(view.env):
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
