"""Bring a format 1 model file up to date. Nothing else knows of that format."""

import base64
import io
import json
import pickle
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from safepg_gym.certify.guarantee import Guarantee
from safepg_gym.meta import registry
from safepg_gym.meta.batches import BatchMethod
from safepg_gym.meta.betting import Betting
from safepg_gym.meta.protocol import Problem

# Format 1 pickled some of our classes, under the names of their modules then.
_MOVED = {
    "agents.policies": "policies.modules",
    "agents.warm_start": "policies.actors",
    "agents.wrapping": "facts.wrapping",
    "meta.guarantee": "certify.guarantee",
    "meta.steps": "core.episodes",
    "rollouts.drivers": "facts.drivers",
    "rollouts.features": "policies.features",
}
_NOT_REPLAYED = "the episodes behind the updates in the format 1 file were independent"
_NOT_CLIPPED = "VecNormalize clipped none of the rewards behind the updates in the format 1 file"
_NOT_PROBED = "the controller and features are those with which the format 1 file was saved"


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        old = module.removeprefix("safepg_gym.")
        return super().find_class(
            f"safepg_gym.{_MOVED[old]}" if old != module and old in _MOVED else module, name
        )


def unpickle(packed: bytes) -> Any:
    return _Unpickler(io.BytesIO(packed)).load()


def own_objects(data: bytes, skipped: dict[str, Any]) -> dict[str, Any]:
    """The entries of SB3's ``data`` that name a class of ours, which SB3 would look for in vain."""
    entries = {name: each for name, each in json.loads(data).items() if isinstance(each, dict)}
    packed = {name: base64.b64decode(each.get(":serialized:", "")) for name, each in entries.items()}
    return {
        name: unpickle(each) for name, each in packed.items() if b"safepg_gym" in each and name not in skipped
    }


def upgrade(data: dict[str, Any], run: dict[str, Any], weights: dict[str, Any]) -> dict[str, Any]:
    """The run's state in format 2. The weights gain what is known of their inputs."""
    settings, problem, learner = run["settings"], Problem(**run["problem"]), run["learner"]
    data["_policy_defaults"] = {"bias": data.pop("_default_bias")}  # so its network and its std stay frozen
    if data["policy_class"].default_net_arch == (64, 64) and data["policy_kwargs"].get("net_arch") is None:
        data["policy_kwargs"]["net_arch"] = [64]
    seen = run["watch"]["last"]
    was_normalized = "normalizer" in seen
    weights["policy"]._metadata[""]["inputs"] = {
        "scaling": [{"name": "VecNormalize"}] if was_normalized else None
    }
    meta = registry.build(settings["meta_optimizer"], problem, settings["meta_optimizer_kwargs"])
    trust = [_NOT_REPLAYED] + [_NOT_CLIPPED] * was_normalized
    trust += [_NOT_PROBED] * any(
        data["policy_kwargs"].get(name) is not None for name in ("controller", "features")
    )
    comparable = ("plant", "hidden") if was_normalized else ("made", "plant", "hidden")
    state = learner["meta"]
    if is_betting := isinstance(meta, Betting):
        if problem.range_is_observed:  # a window takes its place
            problem = replace(problem, reward_range=None)
        state = _betting(state, settings["meta_optimizer_kwargs"].get("tolerance", 0), was_normalized)
    elif isinstance(meta, BatchMethod):
        state = _batch_method(state)
    theta, std = learner["parameters"] or (weights["policy"].get(name) for name in ("theta", "std"))
    return {
        "settings": settings | {"update": problem.update},  # whose default has changed
        "task": {
            name: getattr(problem, name) for name in ("gamma", "horizon", "reward_range", "return_range")
        },
        "baseline": None,
        "learner": {
            "meta": state,
            **dict(zip(("episodes", "timesteps"), learner["counts"], strict=True)),
            **dict(zip(("return_total", "return_count"), learner["returns"], strict=True)),
            "events": _promise(meta.guarantee(), learner, tuple(trust))
            + events(learner["history"], learner["abandoned"]),
            "watch": {"identity": {name: seen[name] for name in comparable if name in seen}},
            "parameters": {"theta": np.array(theta), "std": None if std is None else np.array(std)},
            # Evidence on normalised rewards is of no use for the env's own, nor is any without a window.
            "is_gathering": learner["is_gathering"]
            or was_normalized
            or (problem.range_is_observed and is_betting),
        },
    }


def events(history: list[dict[str, Any]], abandoned: list[int]) -> list[dict[str, Any]]:
    found = [{"kind": "accepted", "episodes": each["episodes"], "details": each} for each in history]
    found += [
        {"kind": "abandoned", "episodes": each, "details": {"reason": "not recorded"}} for each in abandoned
    ]
    return sorted(found, key=lambda event: event["episodes"])


def _promise(last: Guarantee, learner: dict[str, Any], trust: tuple[str, ...]) -> list[dict[str, Any]]:
    """One promise for all the file's updates: the weakest of those that it was under."""
    promises = [Guarantee(**each) for each in learner["earlier_promises"]] + [last] * learner["is_used"]
    if not promises:
        return []
    held = replace(promises[-1], delta=max(each.delta for each in promises), assumptions=trust)
    for earlier in promises:
        held = held.after(earlier)
    return [{"kind": "promised", "episodes": 0, "details": asdict(held)}]


def _betting(state: dict[str, Any], tolerance: Any, was_normalized: bool) -> dict[str, Any]:
    forecast, since_update, owed, idle = state["counts"]
    planner, test = state["planner"], None
    phase = {"name": "Idle", "fields": {"episodes": idle, "then": owed}}
    if idle <= 0:
        phase = {"name": "Testing" if state["candidate"] else "Planning", "fields": {"episodes": owed}}
    if proposal := state["candidate"]:
        old, proposal["loss_bound"] = state["test"], proposal.pop("floor")
        wealth = {
            "loss_bounds": np.array([proposal["loss_bound"]]),
            "scores": old["scores"][None],
            "log_wealths": np.array([old["log_wealth"]]),
            "totals": np.array([old["total"] - float(tolerance) * old["count"]]),
            "tolerance": float(tolerance),
        }
        test = {"proposal": proposal, "wealth": wealth | {name: old[name] for name in ("peak", "count")}}
    planner["longest_step"], planner["last_step"] = planner.pop("lengths")
    planner["pool"] = [{"episodes": part["steps"], "policy": part["policy"]} for part in planner["pool"]]
    if was_normalized:
        planner |= {"pool": [], "banked": None}
    return {
        "current": state["current"],
        "test": test,
        "proposer": planner,
        "phase": phase,
        "forecast": forecast,
        "since_update": since_update,
    }


def _batch_method(state: dict[str, Any]) -> dict[str, Any]:
    if state["sums"]:
        state["sums"] = dict(zip(("episodes", "moments", "baseline_sums"), state["sums"], strict=True))
    if "baseline_for" in state:
        state["baseline_for"] = dict(zip(("stepwise", "reward_range"), state["baseline_for"], strict=True))
    return state
