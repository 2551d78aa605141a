"""Checks on the array arguments of the LQG envs and their true returns."""

import reprlib
from typing import Any

import numpy as np


def refusal(name: str, problem: str, value: Any, remedy: str) -> ValueError:
    shown = reprlib.repr(value.tolist() if isinstance(value, np.ndarray | np.generic) else value)
    return ValueError(f"{name} {problem}, got {shown}. {remedy}")


def checked_numbers(name: str, value: Any, allow_infinite: bool = False) -> np.ndarray:
    try:
        array = np.asarray(value)
    except ValueError:  # ragged
        array = np.asarray(None)
    if array.dtype.kind not in "biuf" or array.size == 0:
        raise refusal(name, "must hold real numbers", value, "Give a number, or rows of equal length.")
    if np.isnan(array).any() or not (allow_infinite or np.isfinite(array).all()):
        problem = "must not hold NaN" if allow_infinite else "must be finite"
        raise refusal(name, problem, value, "Replace each such entry with a real number.")
    return np.array(array, dtype=np.float64, order="C")


def checked_vector(name: str, value: Any, size: int, allow_infinite: bool = False) -> np.ndarray:
    array = checked_numbers(name, value, allow_infinite)
    if array.shape not in ((), (size,)):
        raise refusal(name, f"must have shape ({size},)", value, "Give one number, or one a dimension.")
    return np.full(size, array)
