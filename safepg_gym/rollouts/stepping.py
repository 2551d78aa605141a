"""Collectors that step envs from this process."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from safepg_gym.facts.drivers import Driver, VectorEnvDriver
from safepg_gym.meta.protocol import Parameters, Problem
from safepg_gym.policies.head import Head
from safepg_gym.rollouts.collector import Collector, Meter, Reducer, Tally
from safepg_gym.rollouts.stream import EpisodeStream, Hooks
from safepg_gym.seeding import seed_globals

# About this many steps make a seeded chunk: enough to hide its overhead, few enough to share out.
SEEDED_CHUNK_STEPS = 600


def restart(stream: EpisodeStream, parameters: Parameters, seed: np.random.SeedSequence) -> None:
    seed_globals(seed)
    stream.restart(parameters, seed)


class SeededChunkCollector(Collector):
    """Splits requests into chunks with a seed each, so that it makes no difference who runs them."""

    _episodes = _timesteps = 0

    def _split(self, episodes: int) -> list[tuple[int, np.random.SeedSequence]]:
        episodes = self.meter.affordable(episodes, self.horizon)
        length = (self._timesteps + min(self.horizon, 50)) / (self._episodes + 1)
        chunks = max(episodes * length / SEEDED_CHUNK_STEPS, episodes / self.chunk_size)
        chunks = min(2 * math.ceil(chunks / 2), episodes)
        return [((episodes + index) // chunks, seed) for index, seed in enumerate(self.seed.spawn(chunks))]

    def _measured(self, results: Iterator[tuple[Tally, Any]]) -> Iterator[tuple[Tally, Any]]:
        for tally, summary in results:
            self._episodes += len(tally.lengths)
            self._timesteps += tally.timesteps
            yield tally, summary


class SingleEnvCollector(SeededChunkCollector):
    def __init__(
        self,
        head: Head,
        problem: Problem,
        meter: Meter,
        seed: np.random.SeedSequence,
        driver: Driver,
        hooks: Hooks,
    ) -> None:
        super().__init__(head, problem, meter, seed)
        self.driver, self._stream = driver, EpisodeStream(driver, head, self.horizon, meter, hooks)

    def collect(self, parameters: Parameters, episodes: int, reduce: Reducer) -> Iterator[tuple[Tally, Any]]:
        def run() -> Iterator[tuple[Tally, Any]]:
            for size, seed in self._split(episodes):
                restart(self._stream, parameters, seed)
                if chunk := self._stream.take(size):
                    yield reduce(chunk)

        return self._measured(run())


class ManyEnvCollector(Collector):
    """Envs run on from one request to the next, and start anew only when the policy changes."""

    def __init__(
        self,
        head: Head,
        problem: Problem,
        meter: Meter,
        seed: np.random.SeedSequence,
        driver: Driver,
        hooks: Hooks,
    ) -> None:
        super().__init__(head, problem, meter, seed)
        self.driver, self._stream = driver, EpisodeStream(driver, head, self.horizon, meter, hooks)
        self._parameters: Parameters | None = None
        self.chunk_size = self._chunk_size(driver.num_envs)

    def collect(self, parameters: Parameters, episodes: int, reduce: Reducer) -> Iterator[tuple[Tally, Any]]:
        if parameters is not self._parameters:
            self._parameters = parameters
            restart(self._stream, parameters, self.seed.spawn(1)[0])
        while episodes and (chunk := self._stream.take(min(episodes, self.chunk_size))):
            episodes -= len(chunk.lengths)
            yield reduce(chunk)

    def queued_rewards(self) -> np.ndarray:
        return self._stream.queued_rewards()

    def drop_episodes(self) -> None:
        self._parameters = None
        self._stream.clear()

    @property
    def has_episodes_under_way(self) -> bool:
        return not self._stream.is_empty


class VectorisedCollector(ManyEnvCollector):
    """Steps a vector env that was made for this one call."""

    runs_a_copy = True

    def __init__(
        self,
        head: Head,
        problem: Problem,
        meter: Meter,
        seed: np.random.SeedSequence,
        env: VectorEnv,
        hooks: Hooks,
    ) -> None:
        super().__init__(head, problem, meter, seed, VectorEnvDriver(env), hooks)
        self._env = env

    def close(self) -> None:
        self._env.close()
