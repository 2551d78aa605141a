"""The return of the clipped scalar LQG task, by dynamic programming on a mesh.

Values are polynomials on cells that end where the value function has kinks. Every expectation is over a
clipped Gaussian, so one quadrature serves the action's cost, the action's effect and the process noise.
"""

import math
from bisect import bisect
from collections.abc import Callable, Iterator
from heapq import heappop, heappush
from types import SimpleNamespace

import numpy as np

from safepg_gym.envs.dynamics import Plant
from safepg_gym.kernels import kernel

_ORDER = 6  # nodes in a cell, both ends included
_NODES = -np.cos(np.linspace(0, np.pi, _ORDER))
_TO_POWERS = np.linalg.inv(np.vander(_NODES, increasing=True))
_CELL_AVERAGE = np.array([0 if power % 2 else 1 / (power + 1) for power in range(_ORDER)]) @ _TO_POWERS
_GAUSS_POINTS, _GAUSS_WEIGHTS = np.polynomial.legendre.leggauss(8)
_TAIL = 7.0  # standard deviations; the 1e-12 beyond them is put at the edge
_MAX_KINKS = 2048
_MAX_WEIGHTS = 2e7  # in one expectation: 160 MB
_MAX_CELLS = 2**15


@kernel()
def _moments(
    edges: np.ndarray, means: np.ndarray, std: float, lows: np.ndarray, highs: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For each ``clip(N(mean, std²), low, high)``: its first cell, and its moments in that and later cells.

    Moments are of the position within a cell, from -1 to 1. What falls off the mesh goes to its ends.
    """
    ends, cells, band = np.empty((len(means), 2)), np.empty((len(means), 2), np.int64), 1
    for row in range(len(means)):
        for side in range(2):
            end = min(max(means[row] + (2 * side - 1) * _TAIL * std, lows[row]), highs[row])
            ends[row, side] = min(max(end, edges[0]), edges[-1])
            cells[row, side] = min(np.searchsorted(edges, ends[row, side], "right"), len(edges) - 1) - 1
        band = max(band, cells[row, 1] - cells[row, 0] + 1)
    if len(means) * band * _ORDER > _MAX_WEIGHTS:
        raise MemoryError
    moments = np.zeros((len(means), band, _ORDER))

    def add(row: int, cell: int, point: float, mass: float) -> None:
        position = 2 * (point - edges[cell]) / (edges[cell + 1] - edges[cell]) - 1
        for power in range(_ORDER):
            moments[row, cell - cells[row, 0], power] += mass
            mass *= position

    for row in range(len(means)):
        mean, low, high = means[row], ends[row, 0], ends[row, 1]
        if high - low <= 1e-9 * (edges[cells[row, 0] + 1] - edges[cells[row, 0]]):
            add(row, cells[row, 0], low, 1.0)
            continue
        add(row, cells[row, 0], low, math.erfc((mean - low) / std / math.sqrt(2)) / 2)
        add(row, cells[row, 1], high, math.erfc((high - mean) / std / math.sqrt(2)) / 2)
        for cell in range(cells[row, 0], cells[row, 1] + 1):
            left, right = (max(low, edges[cell]) - mean) / std, (min(high, edges[cell + 1]) - mean) / std
            pieces = int((right - left) / 2) + 1  # eight points integrate two deviations to 1e-10
            half = (right - left) / pieces / 2
            for piece in range(pieces):
                for k in range(len(_GAUSS_POINTS)):
                    z = left + half * (2 * piece + 1 + _GAUSS_POINTS[k])
                    density = math.exp(-z * z / 2) / math.sqrt(2 * math.pi)
                    add(row, cell, mean + std * z, half * _GAUSS_WEIGHTS[k] * density)
    return cells[:, 0], moments


def _expectation(
    edges: np.ndarray, means: np.ndarray, std: float, lows: np.ndarray, highs: np.ndarray
) -> Callable[[np.ndarray], np.ndarray]:
    """The linear map from a function's values at the mesh's nodes to its means under clipped Gaussians."""
    first, moments = _moments(edges, means, std, lows, highs)
    weights = (moments.reshape(-1, _ORDER) @ _TO_POWERS).reshape(len(means), -1)
    if moments.shape[1] == len(edges) - 1 and not first.any():
        return weights.dot
    columns = first[:, None] * _ORDER + np.arange(weights.shape[1])
    return lambda values: np.vecdot(weights, values.take(columns, mode="clip"))


def _points(edges: np.ndarray, positions: np.ndarray) -> np.ndarray:
    return (edges[:-1, None] + (edges[1:] - edges[:-1])[:, None] * ((positions + 1) / 2)).ravel()


def _kinks(task: SimpleNamespace, gain: float, offset: float, std: float, steps: int) -> list[float]:
    """Where to end cells: at the states that lead to a clip, and around them if noise blurs the way there."""
    a, b, low, high = task.A, task.B, task.state_low, task.state_high
    limits = ((task.action_low, -1), (task.action_high, 1))
    sharp = (task.start_high - task.start_low or high - low) / 16  # halving cells soon resolves a wider blur
    edges = [low, high]
    # Work grows as cells² times the share of them that one step's noise covers.
    covered = min(2 * _TAIL * math.hypot(b * std, task.noise_std) / (high - low), 1)
    most = min(48 / math.sqrt(covered + 1e-300), _MAX_KINKS)

    def mark(kink: float, blur: float) -> bool:
        count = len(edges)
        for point in (kink + blur * distance for distance in (0, -2, 2, -5, 5, -15, 15)):
            index = bisect(edges, point)
            if low < point < high and min(point - edges[index - 1], edges[index] - point) > blur:
                edges.insert(index, point)
        return len(edges) > count

    # The next state is slope * state + shift + noise, with the action at either limit or free.
    branches = [(a, b * limit, 0.0) for limit, _ in limits] + [(a + b * gain, b * offset, b * std)]
    # A heap of (-strength, steps before the clip, place, blur), so that the strongest kink is marked first.
    kinks = [(-1.0, 0, low, 0.0), (-1.0, 0, high, 0.0)]
    if std < sharp * abs(gain):
        for limit, _ in limits:
            heappush(kinks, (-1.0, 1, (limit - offset) / gain, std / abs(gain)))
    while kinks and len(edges) < most:
        priority, depth, target, target_blur = heappop(kinks)
        if (depth and not mark(target, target_blur)) or depth == steps:
            continue
        for branch, (slope, shift, spread) in enumerate(branches):
            blur = math.hypot(target_blur, spread, task.noise_std)
            if blur < sharp * abs(slope):
                place, scale = (target - shift) / slope, math.sqrt(2) * std + 1e-300
                under, over = (
                    math.erfc(sign * (limit - gain * place - offset) / scale) / 2 for limit, sign in limits
                )
                strength = -priority * abs(slope) * (under, over, 1 - under - over)[branch]
                if strength > 1e-5:
                    heappush(kinks, (-strength, depth + 1, place, blur / abs(slope)))
    return edges


def _coarsest_mesh(task: SimpleNamespace, kinks: list[float], scale: float) -> np.ndarray:
    """Cells that end at the kinks and double in width away from the starts, where episodes go less often."""
    low, high = task.state_low, task.state_high
    edges = [*kinks, task.start_low, task.start_high, (task.start_low + task.start_high) / 2]
    distance = max(task.start_high - task.start_low, scale) or (high - low) / 16
    while distance < high - low:
        edges += [task.start_low - distance, task.start_high + distance]
        distance *= 2
    return np.array(sorted({edge for edge in edges if low <= edge <= high}))


def _solve(
    task: SimpleNamespace, edges: np.ndarray, gain: float, offset: float, std: float, gamma: float, steps: int
) -> float:
    states = _points(edges, _NODES)
    means, ones = gain * states + offset, np.ones(len(states))
    box = np.array([task.action_low, task.action_high])
    squares = _expectation(box, means, std, box[0] * ones, box[1] * ones)(_points(box, _NODES) ** 2)
    rewards = -task.Q * (states - task.set_point) ** 2 - task.R * squares

    landing_edges, add_noise = edges, None
    if task.noise_std:  # the state is clipped after the noise, so the action may land outside the bounds
        margins = task.noise_std * _TAIL * np.linspace(-1, 1, min(len(edges), 32) + 4)
        landing_edges = np.unique(np.concatenate([edges, edges[0] + margins, edges[-1] + margins]))
        landings = _points(landing_edges, _NODES)
        unbounded = np.full(len(landings), np.inf)
        add_noise = _expectation(edges, landings, task.noise_std, -unbounded, unbounded)
    drift, (least, most) = task.A * states, sorted(task.B * box)
    act = _expectation(landing_edges, drift + task.B * means, abs(task.B) * std, drift + least, drift + most)

    values = rewards
    for _ in range(steps - 1):
        values = rewards + gamma * act(add_noise(values) if add_noise else values)

    if task.start_low == task.start_high:
        return float(values[np.argmin(np.abs(states - task.start_low))])
    inside = edges.clip(task.start_low, task.start_high)
    cell_means = values.reshape(-1, _ORDER) @ _CELL_AVERAGE
    return float((inside[1:] - inside[:-1]) @ cell_means / (task.start_high - task.start_low))


def refined_returns(
    plant: Plant, policies: list[list[float]], std: float, gamma: float, steps: int
) -> Iterator[list[float]]:
    """The return of each ``[gain, offset]``, on ever finer meshes until they grow too large.

    The policies share each mesh, so that most of its error cancels in their differences.
    """
    task = SimpleNamespace(**{name: array.item() for name, array in plant._asdict().items()})
    kinks = [kink for gain, offset in policies for kink in _kinks(task, gain, offset, std, steps)]
    edges = _coarsest_mesh(task, kinks, math.hypot(task.B * std, task.noise_std))
    while len(edges) <= _MAX_CELLS:
        try:
            yield [_solve(task, edges, gain, offset, std, gamma, steps) for gain, offset in policies]
        except MemoryError:
            return
        edges = np.unique(np.concatenate([edges, (edges[1:] + edges[:-1]) / 2]))
