"""Turn what users type into checked values. Every error names the argument, the value and a remedy."""

import difflib
import math
from collections.abc import Callable, Collection, Iterable
from typing import Any

_SEVERAL = "Several things are missing or wrong:"


def number(name: str, value: Any) -> float:
    """A finite float. Text counts, since YAML reads ``1e-2`` as a string."""
    try:
        result = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError):
        result = math.nan
    if not math.isfinite(result):
        raise ValueError(f"{name} must be a finite number, got {value!r}. Write it like 0.05 or 1e-2.")
    return result


def count(name: str, value: Any, least: int = 1, most: int = 10**15) -> int:
    """A whole number within limits; ``1e6`` is one."""
    result = number(name, value)
    if not (result.is_integer() and least <= result <= most):
        raise ValueError(
            f"{name} must be a whole number from {least:,} to {most:,}, got {value!r}. Stay in that range."
        )
    return int(result)


def probability(name: str, value: Any) -> float:
    chance = number(name, value)
    if not 0 < chance < 1:
        raise ValueError(
            f"{name} must lie strictly between 0 and 1, got {chance:g}. "
            "It is the chance of failure: 0.05 asks for 95% confidence."
        )
    return chance


def discount(name: str, value: Any) -> float:
    gamma = number(name, value)
    if not 0 <= gamma <= 1:
        raise ValueError(
            f"{name} must lie between 0 and 1, got {value!r}. Pass a discount such as gamma=0.99."
        )
    return gamma


def flag(name: str, value: Any) -> bool:
    if value not in (True, False):
        raise ValueError(f"{name} must be True or False, got {value!r}.")
    return bool(value)


def interval(name: str, value: Any) -> tuple[float, float]:
    if isinstance(value, str) or not hasattr(value, "__len__") or len(value) != 2:
        raise ValueError(f"{name} must be a pair (low, high), got {value!r}.")
    low, high = (number(f"Each end of {name}", end) for end in value)
    if low > high or low == high == 0:
        raise ValueError(f"{name} must be (low, high) with low below high, got {value!r}.")
    return low, high


def choice(name: str, value: Any, known: Collection[str]) -> str:
    if not isinstance(value, str) or value not in known:
        close = difflib.get_close_matches(str(value), known, n=1)
        hint = f"Did you mean {close[0]!r}?" if close else f"Choose from: {', '.join(known) or 'none'}."
        raise ValueError(f"Unknown {name} {value!r}. {hint}")
    return value


def keywords(owner: str, given: Iterable[str], known: Collection[str]) -> None:
    for name in given:
        choice(f"{owner} keyword", name, known)


def mapping(name: str, value: Any) -> dict[str, Any]:
    """A copy of a dict of options; None is an empty one."""
    if not isinstance(value, dict | None):
        raise ValueError(f"{name} must be a dict of options, got {value!r}.")
    return dict(value or {})


def together(*attempts: Callable[[], Any]) -> list[Any]:
    """The result of each; or one error that lists all that is wrong, so that one round of edits mends it."""
    results, errors = [], []
    for attempt in attempts:
        try:
            results.append(attempt())
        except ValueError as error:
            errors.append(error)
    if len(errors) == 1:
        raise errors[0]
    if errors:
        items = (str(error).removeprefix(f"{_SEVERAL}\n- ") for error in errors)
        raise ValueError("\n- ".join([_SEVERAL, *items]))
    return results
