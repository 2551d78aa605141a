"""Keep a run on disk as it learns, and bring it back after a kill.

Saving the model takes time in proportion to its history, so it cannot follow each of 10,000 updates.
Each update is appended to the CSV instead, which has all that is needed to bring an older model up to date.
"""

import csv
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic
from typing import Any, TextIO

from safepg_gym.agents import migration
from safepg_gym.agents.algorithm import SafeAdaptivePG
from safepg_gym.certify.ledger import Event
from safepg_gym.cli import history
from safepg_gym.cli.folder import RunFolder
from safepg_gym.files import replacing

# Between two saves of the model, learning gets this many times as long as the last save took.
_LEARNING_PER_SAVING = 20


class _Journal:
    def __init__(self, folder: RunFolder, model: SafeAdaptivePG, file: TextIO) -> None:
        self._folder, self._model, self._file = folder, model, file
        self._width = len(history.header(model.theta, model.std))
        self._updates, self._abandoned = len(model.history), len(model.abandoned)
        self._next_save = monotonic()

    def record(self) -> None:
        model = self._model
        updates, abandoned = model.history[self._updates :], model.abandoned[self._abandoned :]
        if updates and (began := monotonic()) >= self._next_save:
            model.save(self._folder.model_file)
            ended = monotonic()
            self._next_save = ended + _LEARNING_PER_SAVING * (ended - began)
        csv.writer(self._file).writerows(history.rows(updates, abandoned, self._width))
        self._file.flush()
        self._updates, self._abandoned = len(model.history), len(model.abandoned)


@contextmanager
def journalling(folder: RunFolder, model: SafeAdaptivePG) -> Iterator[Callable[[], None]]:
    """Yield a function that records what is new in the model's history. However that ends, save it all."""
    folder.unfinished_marker.touch()
    try:
        with folder.history_file.open("a", encoding="utf-8", newline="") as file:
            yield _Journal(folder, model, file).record
    finally:
        save(folder, model)


def save(folder: RunFolder, model: SafeAdaptivePG) -> None:
    model.save(folder.model_file)
    header = history.header(model.theta, model.std)
    with replacing(folder.history_file) as draft, draft.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([header, *history.rows(model.history, model.abandoned, len(header))])
    folder.unfinished_marker.unlink(missing_ok=True)


def load(folder: RunFolder, env: Any, **keywords: Any) -> SafeAdaptivePG:
    """The folder's model, with every update that was accepted."""
    model = SafeAdaptivePG.load(folder.model_file, env, **keywords)
    if folder.unfinished_marker.exists():
        _catch_up(model, folder.history())
    return model


def _catch_up(model: SafeAdaptivePG, journal: history.History) -> None:
    updates = [record._asdict() for record in journal.history[len(model.history) :]]
    news = migration.events(updates, journal.abandoned[len(model.abandoned) :])
    model.catch_up([Event(**event) for event in news])
