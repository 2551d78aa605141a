"""A run's history as CSV: a row for each accepted update and each abandoned test, with exact numbers."""

import csv
import heapq
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from safepg_gym.loop.learner import Record

_COUNTS = ("episodes", "timesteps", "batch_size", "coordinate")
_SCALARS = tuple(name for name in Record._fields if name not in ("theta", "std"))


class History(NamedTuple):
    """The attributes of the same names of a model."""

    history: list[Record]
    abandoned: list[int]


def header(theta: np.ndarray, std: np.ndarray | None) -> list[str]:
    weights = [f"theta_{output}_{feature}" for output, feature in np.ndindex(theta.shape)]
    return ["outcome", *_SCALARS, *weights, *(f"std_{i}" for i in range(0 if std is None else len(std)))]


def rows(updates: Sequence[Record], abandoned: Sequence[int], width: int) -> Iterator[list[Any]]:
    """In the order of their episode counts."""
    accepted: Iterator[list[Any]] = (
        [
            "accepted",
            *(getattr(record, name) for name in _SCALARS),
            *record.theta.ravel().tolist(),
            *(() if record.std is None else record.std.tolist()),
        ]
        for record in updates
    )
    dropped: Iterator[list[Any]] = (["abandoned", episodes, *[None] * (width - 2)] for episodes in abandoned)
    return heapq.merge(accepted, dropped, key=lambda row: row[1])


def read(path: Path) -> History:
    # A kill can leave the last row unfinished, with no line end.
    whole_lines = path.read_text(encoding="utf-8-sig").split("\n")[:-1]
    result = History([], [])
    reader = csv.DictReader(whole_lines)
    try:
        for row in reader:
            if row["outcome"] == "abandoned":
                result.abandoned.append(int(row["episodes"]))
            else:
                result.history.append(_record(row))
    except (KeyError, ValueError, TypeError, AttributeError) as error:
        raise ValueError(
            f"{path}, line {reader.line_num}, is not as safepg wrote it ({error!r}). Restore the file."
        ) from error
    return result


def _record(row: dict[str, str]) -> Record:
    scalars: dict[str, Any] = {
        name: (int if name in _COUNTS else float)(row[name]) if row[name] else None for name in _SCALARS
    }
    theta, std = (
        np.array([float(value) for name, value in row.items() if name.startswith(prefix)])
        for prefix in ("theta_", "std_")
    )
    n_features = sum(name.startswith("theta_0_") for name in row)
    return Record(theta=theta.reshape(-1, n_features), std=std if len(std) else None, **scalars)
