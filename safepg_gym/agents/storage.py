"""Model files: SB3's zip layout, with a format version, written atomically."""

import io
import json
import pickle
import warnings
import zipfile
import zlib
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
from stable_baselines3.common.save_util import load_from_zip_file, open_path, save_to_zip_file

from safepg_gym.agents import migration
from safepg_gym.files import replacing
from safepg_gym.policies.actors import FrozenActor
from safepg_gym.policies.features import Normalizer
from safepg_gym.policies.modules import POLICIES

FORMAT_VERSION = 2
_VERSION_KEY = "safepg_format"
_RUN_MEMBER = "run.pkl"
_ACTOR_KEY = "sb3_policy"

File = str | Path | io.BufferedIOBase


def write(path: File, data: dict[str, Any], run: dict[str, Any], weights: dict[str, Any]) -> None:
    """``data`` is the model's attributes, as SB3 saves them. ``run`` holds named plain values and arrays."""
    contents, kind = io.BytesIO(), data["policy_class"]
    options = {name: _plain(value) for name, value in data["policy_kwargs"].items()}
    data = data | {
        "policy_class": kind.__name__ if kind in POLICIES.values() else kind,
        "policy_kwargs": options,
    }
    save_to_zip_file(contents, {_VERSION_KEY: FORMAT_VERSION, **data}, weights)
    with zipfile.ZipFile(contents, "a") as archive:
        archive.writestr(_RUN_MEMBER, cloudpickle.dumps(run))
    if isinstance(path, str | Path):
        with replacing(Path(path) if Path(path).suffix else Path(f"{path}.zip")) as draft:
            draft.write_bytes(contents.getbuffer())
    else:
        path.write(contents.getbuffer())


def read(path: File, replacements: dict[str, Any], print_system_info: bool) -> tuple[Any, Any, Any]:
    """The data, the run and the weights. Saved entries named in ``replacements`` are not unpickled."""
    if isinstance(path, str | Path):
        name = f"{path}.zip" if not Path(path).is_file() and Path(f"{path}.zip").is_file() else path
        contents = io.BytesIO(Path(name).read_bytes())
    else:
        contents = io.BytesIO(open_path(path, "r").read())
    is_old = _checked_version(path, contents) == 1
    archive = zipfile.ZipFile(contents)
    try:
        if is_old:
            replacements = migration.own_objects(archive.read("data"), replacements) | replacements
        with warnings.catch_warnings():
            # SB3 would only warn, and go on without the entry.
            warnings.filterwarnings("error", "Could not deserialize")
            data, weights, _ = load_from_zip_file(contents, True, replacements, "cpu", 0, print_system_info)
        run = (migration.unpickle if is_old else pickle.loads)(archive.read(_RUN_MEMBER))
    except (UserWarning, AttributeError, ImportError, pickle.UnpicklingError) as error:
        raise ValueError(
            f"{path} holds an object that cannot be restored here ({error}). Make its module importable, "
            "or pass custom_objects={'policy_kwargs': ...}."
        ) from error
    assert data is not None
    del data[_VERSION_KEY]
    data["policy_class"] = POLICIES.get(data["policy_class"], data["policy_class"])
    data["policy_kwargs"] = {name: _restored(value) for name, value in data["policy_kwargs"].items()}
    return data, migration.upgrade(data, run, weights) if is_old else run, weights


def _plain(option: Any) -> Any:
    """Files name none of our classes, so that those stay free to change."""
    if not isinstance(option, FrozenActor):
        return option
    return {
        _ACTOR_KEY: option.policy,
        "scaling": {key: each._asdict() for key, each in option.scaling.items()},
    }


def _restored(option: Any) -> Any:
    if not (isinstance(option, dict) and _ACTOR_KEY in option):
        return option
    return FrozenActor(
        option[_ACTOR_KEY], {key: Normalizer(**each) for key, each in option["scaling"].items()}
    )


def _checked_version(path: File, contents: io.BytesIO) -> int:
    """Refuse a damaged, foreign or newer file before anything in it is unpickled."""
    try:
        with zipfile.ZipFile(contents) as archive:
            if broken := archive.testzip():
                raise zipfile.BadZipFile(f"{broken} fails its checksum")
            version = json.loads(archive.read("data")).get(_VERSION_KEY)
            if version in range(FORMAT_VERSION + 1) and not {"policy.pth", _RUN_MEMBER} <= set(
                archive.namelist()
            ):
                raise zipfile.BadZipFile("a part is missing")
    # A flipped bit in a header can also read as encryption, a strange compression or a bad offset.
    except (zipfile.BadZipFile, zlib.error, KeyError, ValueError, EOFError, RuntimeError, OSError) as error:
        raise ValueError(
            f"{path} is damaged or is not a model file ({error}). Load another checkpoint."
        ) from error
    if not isinstance(version, int):
        raise ValueError(
            f"{path} was not saved by SafeAdaptivePG. Load it with its own class, then use from_model."
        )
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, newer than this release's {FORMAT_VERSION}. "
            "Upgrade safepg_gym."
        )
    return version


def require_as_saved(policy_kwargs: dict[str, Any], saved: dict[str, Any]) -> None:
    changed = [
        name
        for name, value in policy_kwargs.items()
        if name not in saved or not np.array_equal(value, saved[name])
    ]
    if changed:
        raise ValueError(f"policy_kwargs ({', '.join(changed)}) differ from the saved ones. Leave them out.")
