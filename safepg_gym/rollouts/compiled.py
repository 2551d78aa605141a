"""The compiled, threaded collector, for the built-in envs under a linear policy."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
from numba import njit

from safepg_gym.envs.dynamics import Plant, advance
from safepg_gym.meta.protocol import Chunk, Parameters, Problem
from safepg_gym.rollouts.collector import Collector, Meter, Reducer, Tally
from safepg_gym.rollouts.head import Head, sample_gaussian

# Noise is drawn in blocks of about this many numbers, each from its own seed.
_BLOCK_NUMBERS = 2**19
# Below this many chunks, handing work to a thread costs more than it saves.
_THREADED_CHUNKS = 8


class CompiledCollector(Collector):
    """Noise is most of the cost and does not depend on the policy, so threads draw it ahead of need."""

    keeps_feature_bound = True

    def __init__(
        self,
        head: Head,
        problem: Problem,
        meter: Meter,
        seed: np.random.SeedSequence,
        plant: Plant,
        threads: int,
    ) -> None:
        super().__init__(head, problem, meter, seed)
        self._plant, self._threads = plant, threads
        self._pool = ThreadPoolExecutor(threads)
        self._noise_rows = head.n_outputs + (len(plant.A) if plant.noise_std.any() else 0)
        # Narrower chunks would leave the vector units idle.
        self.chunk_size = max(self.chunk_size, min(32, 2**22 // (self.horizon * head.features.size)))
        full = max(_BLOCK_NUMBERS // (self.horizon * self._noise_rows), self.chunk_size)
        # Blocks start small, so that a short run draws little.
        sizes = (min(64 << min(block, 20), full) for block in itertools.count())
        self._blocks = self._in_order(self._draw, ((size, *seed.spawn(1)) for size in sizes))
        self._starts = self._noise = np.empty((0, 0))

    def collect(self, parameters: Parameters, episodes: int, reduce: Reducer) -> Iterator[tuple[Tally, Any]]:
        def run(starts: np.ndarray, noise: np.ndarray) -> tuple[Tally, Any]:
            return reduce(simulate(self._plant, self.head, parameters, starts, noise))

        episodes = self.meter.affordable(episodes, self.horizon)
        threaded = self._threads > 1 and episodes >= _THREADED_CHUNKS * self.chunk_size
        return self._counted(
            (self._in_order if threaded else itertools.starmap)(run, self._randomness(episodes))
        )

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        # The generator refers back to this collector; closing it frees its blocks now.
        self._blocks = iter(())

    def _randomness(self, episodes: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        while episodes:
            if not len(self._starts):
                self._starts, self._noise = next(self._blocks)
            size = min(episodes, self.chunk_size, len(self._starts))
            # The numbers are i.i.d., so a slice may be read in whichever shape suits the kernel.
            yield self._starts[:size].reshape(-1, size), self._noise[:size].reshape(self.horizon, -1, size)
            self._starts, self._noise = self._starts[size:], self._noise[size:]
            episodes -= size

    def _draw(self, episodes: int, seed: np.random.SeedSequence) -> tuple[np.ndarray, np.ndarray]:
        rng = np.random.Generator(np.random.SFC64(seed))
        noise = np.empty((episodes, self.horizon * self._noise_rows))
        fill_normal(rng, noise.ravel())
        return rng.random((episodes, len(self._plant.A))), noise

    def _in_order(self, function: Callable[..., Any], arguments: Iterable[tuple[Any, ...]]) -> Iterator[Any]:
        """``starmap`` on the pool, a few calls ahead; on one thread, in place."""
        if self._threads == 1:
            yield from itertools.starmap(function, arguments)
            return
        pending: deque[Future[Any]] = deque()
        for each in arguments:
            pending.append(self._pool.submit(function, *each))
            if len(pending) > self._threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def simulate(
    plant: Plant, head: Head, parameters: Parameters, starts: np.ndarray, noise: np.ndarray
) -> Chunk:
    """Episodes for given randomness.

    ``starts`` is uniform on [0, 1), (states, episodes). ``noise`` is standard normal, (steps, rows, episodes):
    a row for each action, then one for each state if the plant has process noise.
    """
    steps, _, episodes = noise.shape
    features, rewards = np.empty((steps, head.features.size, episodes)), np.empty((steps, episodes))
    _simulate(plant, *parameters, head.centre, starts, noise, features, rewards)
    choices = np.ascontiguousarray(noise[:, : head.n_outputs])
    return Chunk(features, choices, rewards, np.full(episodes, steps))


@njit(cache=True, nogil=True)
def fill_normal(rng: np.random.Generator, out: np.ndarray) -> None:
    for i in range(len(out)):
        out[i] = rng.standard_normal()


@njit(cache=True, nogil=True)
def _simulate(
    plant: Plant,
    theta: np.ndarray,
    std: np.ndarray,
    centre: np.ndarray,
    starts: np.ndarray,
    noise: np.ndarray,
    features: np.ndarray,
    rewards: np.ndarray,
) -> None:
    n_states, episodes = starts.shape
    states, next_states, actions = (
        np.empty(starts.shape),
        np.empty(starts.shape),
        np.empty((len(theta), episodes)),
    )
    for i in range(n_states):
        low, width = plant.start_low[i], plant.start_high[i] - plant.start_low[i]
        for n in range(episodes):
            states[i, n] = low + width * starts[i, n]
    for t in range(len(noise)):
        for i in range(n_states):
            for n in range(episodes):
                features[t, i, n] = np.float32(states[i, n])  # as the env observes it
        for i in range(n_states, features.shape[1]):
            for n in range(episodes):
                features[t, i, n] = 1.0
        sample_gaussian(theta, std, features[t], centre, noise[t], actions)
        advance(plant, states, actions, noise[t, len(theta) :], next_states, rewards[t])
        states, next_states = next_states, states
