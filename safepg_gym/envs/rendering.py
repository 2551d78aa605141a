"""Draws an LQG plant with NumPy alone: a gauge for each state, then one for each action."""

import numpy as np

from safepg_gym.envs.dynamics import Plant

_WIDTH, _MARGIN, _ROW_HEIGHT = 480, 32, 48  # multiples of 16, which video encoders want
_MAX_GAUGES = 8  # of each kind
_PAPER, _TRACK, _TARGET = (255, 255, 255), (215, 215, 215), (40, 40, 40)
_STATE, _ACTION = (0, 114, 178), (230, 130, 0)


def _gauge(value: float, target: float, low: float, high: float, colour: tuple[int, int, int]) -> np.ndarray:
    """A track from ``low`` to ``high``, a tick at ``target``, and a bar from there to a disc at ``value``."""
    fractions = np.nan_to_num((np.clip([value, target], low, high) - low) / (high - low))
    value_x, target_x = _MARGIN + fractions * (_WIDTH - 2 * _MARGIN)
    y, x = np.ogrid[-_ROW_HEIGHT // 2 : _ROW_HEIGHT // 2, :_WIDTH]
    row = np.full((_ROW_HEIGHT, _WIDTH, 3), _PAPER, dtype=np.uint8)
    row[(abs(y) <= 2) & (x >= _MARGIN) & (x <= _WIDTH - _MARGIN)] = _TRACK
    row[(abs(y) <= 2) & ((x - value_x) * (x - target_x) <= 0)] = colour
    row[(abs(y) <= 15) & (abs(x - target_x) <= 1)] = _TARGET
    row[y**2 + (x - value_x) ** 2 <= 110] = colour
    return row


def draw_frame(plant: Plant, state: np.ndarray, action: np.ndarray) -> np.ndarray:
    """An RGB image of the first few states (blue, against the set point) and actions (orange, against 0)."""
    # An unbounded state gets a fixed scale, wide enough for its starts and its set point.
    reach = 2 * np.abs([plant.start_low, plant.start_high, plant.set_point]).max(axis=0) + 1
    low = np.where(np.isfinite(plant.state_low), plant.state_low, -reach)
    high = np.where(np.isfinite(plant.state_high), plant.state_high, reach)
    rows = [
        _gauge(state[i], plant.set_point[i], low[i], high[i], _STATE)
        for i in range(min(len(state), _MAX_GAUGES))
    ] + [
        _gauge(action[i], 0.0, plant.action_low[i], plant.action_high[i], _ACTION)
        for i in range(min(len(action), _MAX_GAUGES))
    ]
    return np.concatenate(rows)
