"""Writes that survive a kill, and that name their file when they fail."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a draft to write, which takes the place of ``path`` once it is whole and on disk."""
    target = path.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name}.{os.getpid()}.draft")
    try:
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise _naming(path, error) from None
    finally:
        with suppress(OSError):
            draft.unlink()


def open_in_place(path: Path) -> BinaryIO:
    """Unbuffered, so that a kill loses nothing that was written."""
    return path.open("r+b" if path.exists() else "wb", buffering=0)


def write_at(file: BinaryIO, offset: int, data: bytes, sync: bool = False) -> None:
    """With ``sync``, end the file there and wait for the disk."""
    try:
        file.seek(offset)
        while data:
            data = data[file.write(data) :]
        if sync:
            file.truncate()
            os.fsync(file.fileno())
    except OSError as error:
        raise _naming(file.name, error) from None


def _naming(path: Path | str, error: OSError) -> OSError:
    """A full disk's error names no file, and others name the draft."""
    return OSError(error.errno, error.strerror, str(path)) if error.errno else error
