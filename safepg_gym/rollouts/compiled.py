"""The compiled, threaded collector, for the built-in envs under a linear policy."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from itertools import starmap
from typing import Any

import numpy as np

from safepg_gym import blas
from safepg_gym.envs.dynamics import Plant, advance
from safepg_gym.kernels import kernel
from safepg_gym.meta.protocol import Chunk, Parameters, Problem
from safepg_gym.policies.head import BoxHead, sample_gaussian
from safepg_gym.rollouts.collector import Collector, Meter, Reducer, Tally
from safepg_gym.rollouts.noise import draw

# Below this many features in a request, handing work to threads costs more than it saves.
_THREADED_NUMBERS = 2**19


class CompiledCollector(Collector):
    """Each chunk has its own stretch of the random sequence, so it makes no difference who runs it."""

    keeps_feature_bound = runs_a_copy = True
    head: BoxHead

    def __init__(
        self,
        head: BoxHead,
        problem: Problem,
        meter: Meter,
        seed: np.random.SeedSequence,
        plant: Plant,
        threads: int,
        precision: type[np.floating],
    ) -> None:
        super().__init__(head, problem, meter, seed)
        self._plant, self._threads = Plant(*(part.astype(precision) for part in plant)), threads
        self._exit = ExitStack()
        self._exit.enter_context(blas.one_thread())
        self._pool = ThreadPoolExecutor(threads)
        self._exit.callback(self._pool.shutdown, cancel_futures=True)
        states = len(plant.A)
        rows = head.n_outputs + (states if plant.noise_std.any() else 0)
        self._shape, self._numbers = (states, self.horizon, rows), states + self.horizon * rows
        self._position = int(seed.generate_state(1, np.uint64)[0]) >> 2  # leaves room to count on in an int64

    def collect(self, parameters: Parameters, episodes: int, reduce: Reducer) -> Iterator[tuple[Tally, Any]]:
        def run(position: int, size: int) -> tuple[Tally, Any]:
            return reduce(simulate(self._plant, self.head, parameters, *draw(position, *self._shape, size)))

        episodes = self.meter.affordable(episodes, self.horizon)
        is_large = episodes * self.horizon * self.head.features.size >= _THREADED_NUMBERS
        is_threaded = self._threads > 1 and episodes > self.chunk_size and is_large
        return self._counted((self._on_threads if is_threaded else starmap)(run, self._chunks(episodes)))

    def close(self) -> None:
        self._exit.close()

    def _chunks(self, episodes: int) -> Iterator[tuple[int, int]]:
        for first in range(0, episodes, self.chunk_size):
            position, size = self._position, min(self.chunk_size, episodes - first)
            self._position += size * self._numbers
            yield position, size

    def _on_threads(self, run: Callable[[int, int], Any], chunks: Iterator[tuple[int, int]]) -> Iterator[Any]:
        """In order, and only a few chunks ahead, so that memory stays flat."""
        pending: deque[Future[Any]] = deque()
        for chunk in chunks:
            pending.append(self._pool.submit(run, *chunk))
            if len(pending) > self._threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def simulate(
    plant: Plant, head: BoxHead, parameters: Parameters, starts: np.ndarray, noise: np.ndarray
) -> Chunk:
    """Episodes for given randomness, in the precision of ``plant``.

    ``starts`` is uniform on [0, 1), (states, episodes). ``noise`` is standard normal, (steps, rows,
    episodes): a row for each action, then one for each state if the plant has process noise.
    """
    theta, std = parameters.theta, parameters.units
    choices = noise[:, : len(theta)].astype(plant.A.dtype, order="C", copy=False)
    features, rewards, lengths = _simulate(plant, theta, std, head.centre, starts, choices, noise)
    return Chunk(features, choices, rewards, lengths)


@kernel()
def _simulate(
    plant: Plant,
    theta: np.ndarray,
    std: np.ndarray,
    centre: np.ndarray,
    starts: np.ndarray,
    choices: np.ndarray,
    noise: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    (n_states, episodes), (n_actions, n_features), steps = starts.shape, theta.shape, len(noise)
    real = choices.dtype
    weights, scales, offsets = theta.astype(real), std.astype(real), centre.astype(real)
    features, rewards = np.empty((steps, n_features, episodes), real), np.empty((steps, episodes), real)
    states, next_states = np.empty(starts.shape, real), np.empty(starts.shape, real)
    actions = np.empty((n_actions, episodes), real)
    for i in range(n_states):
        low, width = plant.start_low[i], plant.start_high[i] - plant.start_low[i]
        for n in range(episodes):
            states[i, n] = low + width * starts[i, n]
    for t in range(steps):
        for i in range(n_states):
            for n in range(episodes):
                features[t, i, n] = np.float32(states[i, n])  # as the env observes it
        for i in range(n_states, n_features):
            for n in range(episodes):
                features[t, i, n] = 1.0
        sample_gaussian(weights, scales, features[t], offsets, choices[t], actions)
        advance(plant, states, actions, noise[t, n_actions:], next_states, rewards[t])
        states, next_states = next_states, states
    return features, rewards, np.full(episodes, steps)
