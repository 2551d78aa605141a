"""The JSON file of a tuner or a comparison."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from safepg_gym.files import replacing
from safepg_gym.trials.limits import Limit
from safepg_gym.trials.terms import Terms

FORMAT = 1
MAX_BYTES = 2**30


def write(path: str | Path, kind: str, fields: dict[str, Any]) -> None:
    """One field to a line, so that the head of the file can be read by eye."""
    content = {"kind": kind, "format": FORMAT, **json.loads(json.dumps(fields, default=lambda a: a.tolist()))}
    content["checksum"] = _checksum(content)
    lines = (f"  {json.dumps(name)}: {json.dumps(value)}" for name, value in content.items())
    with replacing(Path(path)) as draft:
        draft.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


def read(path: str | Path, kind: str) -> dict[str, Any]:
    if Path(path).stat().st_size > MAX_BYTES:
        raise ValueError(f"{path} is larger than {MAX_BYTES:,} bytes, so it is not a {kind}'s file.")
    try:
        content = json.loads(Path(path).read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(
            f"{path} is damaged, or is not JSON ({error}). Load a file that save wrote."
        ) from None
    if not isinstance(content, dict) or content.get("kind") != kind:
        raise ValueError(f"{path} is not a {kind}'s file. Load one that {kind}.save wrote.")
    if content.get("format") != FORMAT:
        raise ValueError(f"{path} has format {content.get('format')!r}, not {FORMAT}. Upgrade safepg_gym.")
    if content.pop("checksum", None) != _checksum(content):
        raise ValueError(
            f"{path} was edited or damaged since it was saved, so its certificates do not hold. Load an "
            "intact copy, or start a new run."
        )
    return content


def terms_fields(terms: Terms) -> dict[str, Any]:
    limits = [
        {
            "name": each.name,
            "is_key": isinstance(each.cost, str),
            "at_most": each.at_most,
            "worst": each.worst,
        }
        for each in terms.limits
    ]
    return vars(terms) | {"limits": limits}


def restored_terms(fields: dict[str, Any], limits: Sequence[Limit] | None, has_env: bool) -> Terms:
    """A file cannot hold a limit's function, so an env needs those limits to be given again."""
    saved = tuple(Limit(each["name"], each["at_most"], each["worst"]) for each in fields["limits"])
    needs_functions = has_env and not all(each["is_key"] for each in fields["limits"])
    if (limits is not None or needs_functions) and list(map(str, limits or ())) != list(map(str, saved)):
        raise ValueError(f"Pass limits=[...] as this run had them: {'; '.join(map(str, saved)) or 'none'}.")
    values: dict[str, Any] = {
        name: tuple(each) if isinstance(each, list) else each for name, each in fields.items()
    }
    return replace(Terms(**values), limits=tuple(limits or saved))


def _checksum(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]
