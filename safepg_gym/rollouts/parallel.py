"""The collector whose workers run whole episodes on copies of the env, through joblib."""

import pickle
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import cloudpickle
import gymnasium as gym
import numpy as np
from joblib import Parallel, delayed

from safepg_gym import seeding
from safepg_gym.facts.drivers import OneEnvDriver, Seeds
from safepg_gym.meta.protocol import Parameters, Problem
from safepg_gym.policies.head import Head
from safepg_gym.rollouts.collector import Meter, Reducer, Tally
from safepg_gym.rollouts.stepping import SeededChunkCollector, restart
from safepg_gym.rollouts.stream import EpisodeStream, Hooks


class _CopyDriver(OneEnvDriver):
    """Each reset goes on in a copy with its generators seeded anew, as in a worker. All else carries over."""

    def reset(self, seed: Seeds) -> Any:
        self.env = seeding.unpack(seeding.pack(self.env), np.random.SeedSequence(seed))
        return super().reset(seed)


class ParallelCollector(SeededChunkCollector):
    """Results are consumed in the order of submission, and a chunk that is retried keeps its seed."""

    runs_a_copy = True

    def __init__(
        self,
        head: Head,
        problem: Problem,
        meter: Meter,
        seed: np.random.SeedSequence,
        env: gym.Env,
        n_jobs: int,
    ) -> None:
        super().__init__(head, problem, meter, seed)
        try:
            self._env = seeding.pack(env)
        except (pickle.PicklingError, TypeError) as error:
            raise ValueError(
                f"n_jobs sends copies of the env to workers, but it cannot be pickled ({error}). "
                "Make it picklable, or use a SubprocVecEnv without n_jobs."
            ) from error
        self.driver, self._exit = _CopyDriver(env), ExitStack()
        self._parallel = self._exit.enter_context(Parallel(n_jobs, return_as="generator", batch_size=1))

    def collect(self, parameters: Parameters, episodes: int, reduce: Reducer) -> Iterator[tuple[Tally, Any]]:
        job = cloudpickle.dumps((self.head, parameters, self.horizon, reduce))
        calls = (delayed(run_chunk)(self._env, job, size, seed.state) for size, seed in self._split(episodes))
        return self._counted(self._measured(self._parallel(calls)))

    def close(self) -> None:
        self._exit.close()


def run_chunk(packed_env: bytes, job: bytes, episodes: int, seed_state: dict[str, Any]) -> tuple[Tally, Any]:
    """A pure function of its arguments, so that it may be run anywhere, and twice."""
    head, parameters, horizon, reduce = pickle.loads(job)
    seed = np.random.SeedSequence(**seed_state)
    env = seeding.unpack(packed_env, np.random.SeedSequence(seed.generate_state(12)[8:]))
    stream = EpisodeStream(OneEnvDriver(env), head, horizon, Meter(), Hooks())
    restart(stream, parameters, seed)
    chunk = stream.take(episodes)
    assert chunk is not None  # there is no budget here
    return reduce(chunk)
