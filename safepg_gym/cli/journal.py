"""A run's events on disk, each stored as it happens. Saving the model is too slow to follow every update.

The journal only grows: a line for each event, as a checksum and JSON. A kill can leave its last line
unfinished. The head, rewritten after each line, says how far it had come, which tells that from truncation.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO
from zlib import crc32

import numpy as np

from safepg_gym.certify.ledger import Event
from safepg_gym.files import write_at

_FORMAT_VERSION = 2
_HEAD_WIDTH = 200  # fixed, so that one small write replaces it whole
_REMEDY = "Restore the whole folder from one copy, or open its model.zip alone with SafeAdaptivePG.load."


class Journal:
    def __init__(self, folder: Path) -> None:
        self.paths = folder / "run.journal", folder / "run.head"
        # `tokens` name the model files that may go with the journal. It is open from the start of training
        # to the last save. The rest is of its whole lines.
        self.head: dict[str, Any] = {"format": _FORMAT_VERSION, "tokens": (None,), "is_open": False}
        self.head |= {"events": 0, "bytes": 0, "crc": 0}

    def read(self, token: str | None, saved: Sequence[Event]) -> list[Event]:
        """The events after those ``saved`` in the model with this token."""
        path, head_path = self.paths
        for each in self.paths:
            _require(each.exists(), f"{each} is missing")
        # The head is read first, since the journal of a run that is still training only gets ahead of it.
        packed, lines = head_path.read_bytes(), path.read_bytes()
        self.head = head = _decoded(packed, head_path)
        if head["format"] > _FORMAT_VERSION:
            raise ValueError(f"{path} is in a newer format than this release's. Upgrade safepg_gym.")
        is_whole = crc32(lines[: head["bytes"]]) == head["crc"]
        _require(is_whole, f"{path} is damaged, cut short, out of date or from another run")
        lines = lines[: lines.rfind(b"\n") + 1]
        events = [Event(*_decoded(line, path)) for line in lines.splitlines(keepends=True)]
        # A finished run's model may have learnt more in Python, and so be ahead.
        shared = saved if head["is_open"] else saved[: len(events)]
        agrees = [each[:2] for each in shared] == [each[:2] for each in events[: len(shared)]]
        cause = f"{path} and its model.zip are from different runs, or one is out of date"
        _require(token in head["tokens"] and agrees, cause)
        self._advance(lines[head["bytes"] :], tokens=(token,))
        return events[len(saved) :]

    def write(self, files: Sequence[BinaryIO], events: Sequence[Event], sync: bool, **changes: Any) -> None:
        """Store those of the run's ``events`` that are new, and then the head with these changes."""
        lines = b"".join(map(_encoded, events[self.head["events"] :]))
        write_at(files[0], self.head["bytes"], lines, sync)
        self._advance(lines, **changes)
        write_at(files[1], 0, _encoded(self.head, _HEAD_WIDTH), sync)

    def _advance(self, lines: bytes, **changes: Any) -> None:
        # In one step, so that after Ctrl-C or a full disk the same lines are written to the same place.
        events, size = self.head["events"] + lines.count(b"\n"), self.head["bytes"] + len(lines)
        self.head |= {"events": events, "bytes": size, "crc": crc32(lines, self.head["crc"]), **changes}


def _require(condition: bool, cause: str) -> None:
    if not condition:
        raise ValueError(f"{cause}. {_REMEDY}")


def _encoded(value: Any, width: int = 0) -> bytes:
    text = f" {json.dumps(value, default=_plain).ljust(width)}\n".encode()
    return b"%08x%b" % (crc32(text), text)


def _decoded(line: bytes, path: Path) -> Any:
    _require(line[8:] != b"" and line[:8] == b"%08x" % crc32(line[8:]), f"{path} is damaged")
    return json.loads(line[8:], object_hook=_restored)


def _plain(value: Any) -> Any:
    return {"array": value.tolist(), "dtype": value.dtype.str} if value.ndim else value.item()


def _restored(fields: dict[str, Any]) -> Any:
    if fields.keys() == {"array", "dtype"}:
        return np.array(fields["array"], fields["dtype"])
    return {name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()}
