"""``safepg compare``: from what was typed to an env, policies and limits."""

import inspect
import json
import os
import pickle
import pkgutil
import sys
import zipfile
from pathlib import Path
from typing import Any

import gymnasium as gym

from safepg_gym import checks
from safepg_gym.trials.limits import Limit
from safepg_gym.trials.playing import Actor, as_env


def parse_limit(text: str) -> Limit:
    key, _, numbers = text.rpartition("=")
    if not key or numbers.count(",") > 1:
        raise ValueError(f"--limit must look like overheated=0.02 or cost=25,100, got {text!r}.")
    return Limit(key, *(checks.number(f"Each number of --limit {key}", each) for each in numbers.split(",")))


def make_env(env_id: str | None, *sources: str) -> gym.Env:
    if os.getcwd() not in sys.path and any(":" in each for each in (env_id or "", *sources)):
        sys.path.append(os.getcwd())  # last, so that a stray file cannot shadow an installed module
    if env_id:
        return gym.make(env_id)
    folders = [Path(each) for each in sources if Path(each).is_dir()]
    if not folders:
        raise ValueError("Name the env, as in --env CartPole-v1. Only a run folder knows its own.")
    return as_env(_folder_env(folders[0]))


def open_policy(source: str, env: gym.Env, deterministic: bool) -> Actor:
    path = Path(source if Path(source).exists() else f"{source}.zip")
    if path.is_dir():
        from safepg_gym.cli.folder import RunFolder

        policy: Any = RunFolder.open(path).load(_folder_env(path), n_jobs=None)
    elif path.is_file():
        policy = _load_model(path)
    elif ":" in source:
        try:
            policy = pkgutil.resolve_name(source)
        except (ImportError, AttributeError, ValueError) as error:
            raise ValueError(f"Cannot import {source!r} ({error}). Write module:function.") from error
    else:
        raise FileNotFoundError(f"{source} is neither a run folder, a model file nor module:function.")
    if getattr(policy, "action_space", env.action_space) != env.action_space:
        raise ValueError(f"{source} acts in {policy.action_space}, but the env takes {env.action_space}.")
    actor = Actor.of(policy, deterministic, env)
    if path.is_file() and (statistics := _statistics_file(path)).is_file():
        return actor.scaled(pickle.loads(statistics.read_bytes()).normalize_obs)
    return actor


def _folder_env(path: Path) -> Any:
    from safepg_gym.cli.folder import RunFolder
    from safepg_gym.cli.recipe import Recipe

    return Recipe(*RunFolder.open(path).settings()).make_env(copies=1)


def _load_model(path: Path) -> Any:
    """A file does not name its algorithm, but it does name its policy, which is all that acts."""
    from stable_baselines3.common.save_util import load_from_zip_file

    from safepg_gym.agents.algorithm import SafeAdaptivePG

    if not zipfile.is_zipfile(path):
        raise ValueError(f"{path} is not a model file, or is damaged. Give one that save wrote.")
    with zipfile.ZipFile(path) as archive:
        stored = (
            json.loads(archive.read("data")).get("policy_class") if "data" in archive.namelist() else None
        )
    # SB3 pickles the class. Ours is named, or in format 1 pickled from this package.
    if not isinstance(stored, dict) or stored.get("__module__", "").startswith("safepg_gym"):
        return SafeAdaptivePG.load(path)
    data: Any
    data, weights, _ = load_from_zip_file(path, device="cpu")
    # SB3 keeps this observation only under VecNormalize.
    if data.get("_last_original_obs") is not None and not _statistics_file(path).exists():
        raise ValueError(
            f"{path} was trained under VecNormalize. Put its statistics in {_statistics_file(path)}."
        )
    kind = data["policy_class"]
    takes = inspect.signature(kind).parameters
    usual = {"lr_schedule": lambda _: 0.0, "use_sde": data.get("use_sde", False)}
    keywords = {name: value for name, value in usual.items() if name in takes} | data["policy_kwargs"]
    policy = kind(data["observation_space"], data["action_space"], **keywords)
    policy.load_state_dict(weights["policy"])
    return policy


def _statistics_file(path: Path) -> Path:
    """Where CertifiedEvalCallback writes a model's ``VecNormalize``."""
    return path.with_name(f"{path.stem}_vecnormalize.pkl")
