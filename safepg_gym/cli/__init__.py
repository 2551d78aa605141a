"""The ``safepg`` command."""

import os
import re
import sys
import traceback
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gymnasium
import typer

from safepg_gym.cli.commands import app
from safepg_gym.cli.console import complain

# These carry a message that was written for the user.
_EXPLAINED = (ValueError, OSError, ImportError, gymnasium.error.Error)
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")  # Gymnasium colours its warnings, even when piped


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. An error is one line, unless SAFEPG_TRACEBACK is set."""
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            return app(arguments or ["--help"], prog_name="safepg", standalone_mode=False) or 0
    except typer.TyperException as error:
        complain("Error", f"{error.format_message()} See --help.")
        return 2
    except Exception as error:
        if os.environ.get("SAFEPG_TRACEBACK"):
            raise
        complain("Error", _describe(error))
        return 1


def _describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}."
    if isinstance(error, _EXPLAINED):
        return str(error)
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return (
        f"{type(error).__name__} in {Path(frame.filename).name}, line {frame.lineno}: {error}. "
        "Set SAFEPG_TRACEBACK=1 for the traceback."
    )


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    complain("Warning", _COLOUR.sub("", str(message)).removeprefix("WARN: "))
