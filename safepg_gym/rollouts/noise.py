"""Random numbers for the compiled simulator, several times faster than NumPy's.

NumPy draws one number at a time, which would take twice as long as all the rest of a run. These loops have no
branch and no library call, so they vectorise. The bits are SplitMix64's, a pure function of their position in
one long sequence, so any thread can draw any stretch of it.
"""

import math

import numpy as np

from safepg_gym.kernels import kernel

# Taylor coefficients in x², highest first and enough for float32: of atanh(x)/x, sin(x)/x and cos(x).
_ATANH = tuple(np.float32(1 / (2 * k + 1)) for k in reversed(range(5)))
_SINE = tuple(np.float32((-1) ** k / math.factorial(2 * k + 1)) for k in reversed(range(7)))
_COSINE = tuple(np.float32((-1) ** k / math.factorial(2 * k)) for k in reversed(range(7)))
_HALF, _ONE, _TWO = np.float32(0.5), np.float32(1), np.float32(2)
_ROOT_HALF_PATTERN = np.float32(math.sqrt(0.5)).view(np.int32)


@kernel()
def draw(position: int, states: int, steps: int, rows: int, episodes: int) -> tuple[np.ndarray, np.ndarray]:
    """Uniform starts, (states, episodes), and standard normal float32 noise, (steps, rows, episodes).

    It uses no more positions, from the given one on, than it returns numbers.
    """
    starts, size = np.empty(states * episodes), steps * rows * episodes
    for i in range(len(starts)):
        starts[i] = np.int64(bits_at(position + i) >> np.uint64(11)) * 2.0**-53
    pairs = np.empty((2, (size + 1) // 2), np.float32)
    for i in range(pairs.shape[1]):
        # The radius gets 40 bits, which reach 7.5 standard deviations, and the angle 24.
        bits = bits_at(position + len(starts) + i)
        pairs[0, i] = (np.float32(np.int64(bits >> np.uint64(24))) + _HALF) * np.float32(2.0**-40)
        pairs[1, i] = (np.float32((np.int64(bits) << 40) >> 40) + _HALF) * np.float32(math.pi / 2**24)
    box_muller(pairs)
    return starts.reshape(states, episodes), pairs.ravel()[:size].reshape(steps, rows, episodes)


@kernel()
def bits_at(position: int) -> np.uint64:
    bits = np.uint64(position) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return bits ^ bits >> np.uint64(31)


@kernel(error_model="numpy")
def box_muller(pairs: np.ndarray) -> None:
    """Turn each column, a uniform in (0, 1] above half an angle in ±π/2, into two normals."""
    for i in range(pairs.shape[1]):
        radius, half = np.sqrt(-_TWO * _log(pairs[0, i])), pairs[1, i]
        sine, cosine = half * _polynomial(_SINE, half * half), _polynomial(_COSINE, half * half)
        pairs[0, i], pairs[1, i] = radius * (cosine - sine) * (cosine + sine), radius * _TWO * sine * cosine


@kernel(error_model="numpy", forceinline=True)
def _log(value: np.float32) -> np.float32:
    # Split off a power of 2, leaving a factor within √2 of 1, where the series is short.
    pattern = np.float32(value).view(np.int32)
    power = np.int32(np.int32(pattern - _ROOT_HALF_PATTERN) >> 23)
    factor = np.int32(pattern - (power << 23)).view(np.float32)
    x = (factor - _ONE) / (factor + _ONE)
    return _TWO * x * _polynomial(_ATANH, x * x) + np.float32(power) * np.float32(math.log(2))


@kernel(fastmath={"contract"})
def _polynomial(coefficients: tuple[np.float32, ...], x: np.float32) -> np.float32:
    total = coefficients[0]
    for coefficient in coefficients[1:]:
        total = total * x + coefficient
    return total
