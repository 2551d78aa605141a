"""Results go to standard output and complaints to standard error, as plain text."""

import sys


def say(line: str = "") -> None:
    print(_inert(line), flush=True)


def complain(kind: str, message: str) -> None:
    print(f"{kind}: {_inert(' '.join(line.strip() for line in message.splitlines()))}", file=sys.stderr)


def _inert(text: str) -> str:
    """Spell out control characters, so that a name cannot steer the terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
