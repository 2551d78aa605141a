"""A run folder: where its files are, who may write them, and the order of writes that survives a kill."""

import io
import itertools
import re
import secrets
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from time import monotonic
from typing import Any, Self

import yaml
from filelock import FileLock, Timeout

from safepg_gym.agents.algorithm import SafeAdaptivePG
from safepg_gym.certify.ledger import Event
from safepg_gym.cli import history, migration, presets
from safepg_gym.cli.journal import Journal
from safepg_gym.cli.recipe import Recipe
from safepg_gym.files import open_in_place, replacing, write_at

# Between two saves of the model, learning gets this many times as long as the last save took.
_LEARNING_PER_SAVING = 20


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.journal = path, Journal(path)
        self.settings_file = path / "settings.yml"
        self.model_file = path / "model.zip"
        self.history_file = path / "history.csv"
        self.was_killed = False  # known once it is loaded

    @classmethod
    def open(cls, path: Path) -> Self:
        folder = cls(path)
        if not folder.settings_file.is_file():
            raise FileNotFoundError(
                f"{path} is not a run folder: it has no settings.yml. Give one that `safepg train` made."
            )
        return folder

    @classmethod
    def create(cls, path: Path, overwrite: bool) -> Self:
        path.mkdir(parents=True, exist_ok=True)
        if not overwrite and any(path.iterdir()):
            raise FileExistsError(
                f"{path} is not empty. Choose another --out, or pass --resume or --overwrite."
            )
        return cls(path)

    @classmethod
    def create_numbered(cls, env_id: str) -> Self:
        name = re.sub(r"[^\w-]", "_", env_id.rpartition(":")[2])
        paths = (Path("runs", f"{name}_{number}") for number in itertools.count(1))
        return cls.create(next(path for path in paths if not path.exists()), overwrite=False)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system releases the lock however the process ends."""
        try:
            lock = FileLock(self.path / ".lock").acquire(timeout=0)
        except Timeout as error:
            raise OSError(
                f"Another process is training in {self.path}. Stop it, or let it finish."
            ) from error
        with lock:
            yield

    def clear(self) -> None:
        """Remove an earlier run, and nothing else that the folder holds."""
        for file in (self.settings_file, self.model_file, self.history_file, *self.journal.paths):
            file.unlink(missing_ok=True)

    def settings(self) -> tuple[str, presets.Options]:
        env_id = next(iter(presets.entries(self.settings_file)))
        return env_id, presets.read(self.settings_file, env_id)

    def history(self) -> SafeAdaptivePG:
        """The run's model, with no env and with every event that was stored."""
        model = SafeAdaptivePG.load(self.model_file)
        token, head = vars(model).get("journal_token"), self.journal.paths[1]
        if token or (head.exists() and head.stat().st_size):
            unsaved = self.journal.read(token, model.ledger.events)
            self.was_killed = self.journal.head["is_open"] or bool(unsaved)
        else:
            remaining = Recipe(*self.settings()).remaining(model)
            unsaved, self.was_killed = migration.unsaved_events(self.history_file, model, remaining)
        if self.was_killed:
            model.catch_up(unsaved)
        return model

    def load(self, env: Any, **settings: Any) -> SafeAdaptivePG:
        """A new env or setting can add events of its own, so it is applied after the stored ones."""
        self.history().save(contents := io.BytesIO())
        return SafeAdaptivePG.load(io.BytesIO(contents.getvalue()), env, **settings)

    @contextmanager
    def recording(self, recipe: Recipe, model: SafeAdaptivePG) -> Iterator[Callable[[], None]]:
        """Store each event as it happens, and save at the end. Yields a function that saves if one is due."""
        events, header, next_save = model.ledger.events, history.header(model.theta, model.std), monotonic()
        # The paper's methods make thousands of updates a second, and cannot wait for the disk.
        sync = model.guarantee.scope == "run"

        def save(is_open: bool) -> None:
            # At every moment the head names the model file that is on disk, and afterwards no older one.
            token = vars(model)["journal_token"] = secrets.token_hex(8)
            self.journal.write(files, events, True, tokens=(*self.journal.head["tokens"], token))
            model.save(self.model_file)
            self.journal.write(files, events, True, tokens=(token,), is_open=is_open)
            with replacing(self.history_file) as draft:
                draft.write_bytes(history.text([header, *history.rows(events, len(header))]))

        def store(event: Event) -> None:
            if event.kind != "refuted":  # it goes in one write with the extremes, which follow at once
                self.journal.write(files, events, sync)
            write_at(report, report.tell(), history.text(history.rows([event], len(header))))

        def save_if_due() -> None:
            nonlocal next_save
            if (began := monotonic()) >= next_save:
                model.save(self.model_file)
                next_save = (ended := monotonic()) + _LEARNING_PER_SAVING * (ended - began)

        with ExitStack() as stack:
            files = [stack.enter_context(open_in_place(path)) for path in self.journal.paths]
            save(is_open=True)
            with replacing(self.settings_file) as draft:
                draft.write_text(yaml.safe_dump({recipe.env_id: recipe.options}, sort_keys=False), "utf-8")
            stack.callback(save, is_open=False)
            report = stack.enter_context(self.history_file.open("ab", buffering=0))
            model.ledger.listeners.append(store)
            yield save_if_due
