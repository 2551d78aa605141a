"""A run folder: where its files are, and who may write them."""

import itertools
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

import yaml
from filelock import FileLock, Timeout

from safepg_gym.cli import history, presets
from safepg_gym.files import replacing


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.settings_file = path / "settings.yml"
        self.model_file = path / "model.zip"
        self.history_file = path / "history.csv"
        # It exists while the history may be ahead of the model: during training, and after a kill.
        self.unfinished_marker = path / ".unfinished"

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
        for file in (self.settings_file, self.model_file, self.history_file, self.unfinished_marker):
            file.unlink(missing_ok=True)

    def settings(self) -> tuple[str, presets.Options]:
        env_id = next(iter(presets.entries(self.settings_file)))
        return env_id, presets.read(self.settings_file, env_id)

    def write_settings(self, env_id: str, options: presets.Options) -> None:
        with replacing(self.settings_file) as draft:
            draft.write_text(yaml.safe_dump({env_id: options}, sort_keys=False), encoding="utf-8")

    def history(self) -> history.History:
        return history.read(self.history_file)
