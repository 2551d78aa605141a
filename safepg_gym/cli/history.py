"""A run's tests as CSV, with exact numbers. It is a report, which people are free to edit."""

from collections.abc import Iterable, Iterator

import numpy as np

from safepg_gym.certify.ledger import Event
from safepg_gym.loop.learner import Record

_SCALARS = tuple(name for name in Record._fields if name not in ("theta", "std", "hidden"))


def header(theta: np.ndarray, std: np.ndarray | None) -> list[str]:
    weights = [f"theta_{output}_{feature}" for output, feature in np.ndindex(theta.shape)]
    return ["outcome", *_SCALARS, *weights, *(f"std_{i}" for i in range(0 if std is None else len(std)))]


def rows(events: Iterable[Event], width: int) -> Iterator[list[str]]:
    for kind, episodes, record in events:
        if kind == "accepted":
            std = () if record["std"] is None else record["std"].tolist()
            cells = [kind, *(record[name] for name in _SCALARS), *record["theta"].ravel().tolist(), *std]
            yield ["" if cell is None else str(cell) for cell in cells]
        elif kind == "abandoned":
            yield [kind, str(episodes), *[""] * (width - 2)]


def text(rows: Iterable[list[str]]) -> bytes:
    return "".join(f"{','.join(row)}\r\n" for row in rows).encode()
