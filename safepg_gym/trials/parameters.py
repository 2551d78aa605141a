"""A controller's named parameters as one flat vector, with a scale and bounds for each number."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from safepg_gym import checks

MAX_PARAMETERS = 1_000
_USUAL_SCALE = 0.3  # of a value's size
_FAR = 1e12  # in scales: where a parameter with no bounds ends


class Space:
    def __init__(self, start: Mapping[str, Any], scale: Any, bounds: Any) -> None:
        if not (isinstance(start, Mapping) and start and all(isinstance(name, str) for name in start)):
            raise ValueError(f'start must be a dict of parameters, such as {{"kp": 0.7}}, got {start!r}.')
        values = {name: _numbers(f"start[{name!r}]", value) for name, value in start.items()}
        if not 0 < (size := sum(value.size for value in values.values())) <= MAX_PARAMETERS:
            raise ValueError(
                f"start holds {size:,} numbers, and the search takes 1 to {MAX_PARAMETERS:,}. For more, "
                "train with an RL algorithm and CertifiedEvalCallback."
            )
        scale, bounds = checks.mapping("scale", scale), checks.mapping("bounds", bounds)
        checks.keywords("scale", scale, values)
        checks.keywords("bounds", bounds, values)
        self._shapes = {name: value.shape for name, value in values.items()}
        parts = [_column(name, value, scale.get(name), bounds.get(name)) for name, value in values.items()]
        self.start, self.scale, self.low, self.high = np.concatenate(parts, axis=1)

    @property
    def scaled_bounds(self) -> np.ndarray:
        """(parameters, 2), measured from the start in scales."""
        return ((np.array([self.low, self.high]) - self.start) / self.scale).T

    def point(self, scaled: np.ndarray) -> list[float]:
        return (self.start + self.scale * scaled).clip(self.low, self.high).tolist()

    def named(self, point: Any) -> dict[str, Any]:
        """New floats and arrays, in the shapes of the start."""
        found, at = {}, 0
        for name, shape in self._shapes.items():
            size = int(np.prod(shape)) if shape else 1
            found[name] = np.array(point[at : at + size]).reshape(shape) if shape else float(point[at])
            at += size
        return found

    @property
    def fields(self) -> dict[str, Any]:
        """The arguments that make this space again."""
        low, high = self.named(self.low), self.named(self.high)
        bounds = {name: (low[name], high[name]) for name in low}
        return {"start": self.named(self.start), "scale": self.named(self.scale), "bounds": bounds}


def _column(name: str, value: np.ndarray, scale: Any, bounds: Any) -> np.ndarray:
    """(4, size): start, scale, low and high."""
    steps = _USUAL_SCALE * np.abs(value) if scale is None else _numbers(f"scale[{name!r}]", scale, value)
    if not (steps > 0).all():
        raise ValueError(
            f"{name!r} needs a scale above 0, which a starting value of 0 cannot give. Pass "
            f"scale={{{name!r}: ...}}: the size of a change that is worth trying."
        )
    ends = [value - _FAR * steps, value + _FAR * steps]
    if bounds is not None and (isinstance(bounds, str) or not hasattr(bounds, "__len__") or len(bounds) != 2):
        raise ValueError(f"bounds[{name!r}] must be a pair (low, high), got {bounds!r}.")
    for side, end in enumerate(() if bounds is None else bounds):
        if end is not None:
            given = _numbers(f"bounds[{name!r}]", end, value, may_be_infinite=True)
            ends[side] = np.where(np.isinf(given) & ((given > 0) == side), ends[side], given)
    low, high = ends
    if not ((low <= value) & (value <= high) & (low < high)).all():
        raise ValueError(
            f"bounds[{name!r}] must have low below high, and hold the start {value}, got {bounds!r}."
        )
    if scale is None:
        steps = np.minimum(steps, _USUAL_SCALE * (high - low))
    return np.array([value, steps, low, high]).reshape(4, -1)


def _numbers(
    name: str, value: Any, like: np.ndarray | None = None, may_be_infinite: bool = False
) -> np.ndarray:
    try:
        found = np.array(value, float)
        found = found if like is None else np.broadcast_to(found, like.shape)
    except (TypeError, ValueError):
        found = np.array(np.nan)
    if np.isnan(found).any() or not (may_be_infinite or np.isfinite(found).all()):
        shape = "" if like is None else f" of shape {like.shape}"
        raise ValueError(f"{name} must be a finite number or an array{shape}, got {value!r}.")
    return found
