"""Play whole episodes of one Gymnasium env from given seeds, and check them by replay."""

import copy
import inspect
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from os import PathLike
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from safepg_gym import seeding
from safepg_gym.facts.describe import Facts, describe
from safepg_gym.facts.wrappers import allow_reset, layers, strict_monitors
from safepg_gym.policies.controllers import Template, is_sb3_style
from safepg_gym.rollouts import generators, traces
from safepg_gym.trials.referee import Outcome
from safepg_gym.trials.terms import Terms

_SHORT_ACTION = 32  # up to this many numbers, Python compares them faster than NumPy does


class Actor(NamedTuple):
    """A policy, ready to be played."""

    fresh: Callable[[], Callable[..., Any]]  # a new controller for each episode
    takes_masks: bool = False
    deterministic: bool | None = None  # None for a plain function

    @classmethod
    def of(cls, policy: Any, deterministic: bool = True, env: Any = None) -> "Actor":
        """A model that trains under ``VecNormalize`` gets its scaling, unless ``env`` has one."""
        if isinstance(policy, Actor):
            return policy
        normalizer = policy.get_vec_normalize_env() if hasattr(policy, "get_vec_normalize_env") else None
        if hasattr(policy, "predict") and is_sb3_style(policy):
            takes_masks = "action_masks" in inspect.signature(policy.predict).parameters
            actor = cls(Template(policy).fresh, takes_masks, deterministic)
            is_raw = normalizer and not getattr(env, "normalizer", None)
            return actor.scaled(normalizer.normalize_obs) if normalizer and is_raw else actor
        if not callable(policy):
            hint = " Open a model file first, as with PPO.load." * isinstance(policy, str | PathLike)
            raise ValueError(
                f"A policy must be a function of an observation, or have predict, got {policy!r}.{hint}"
            )
        return cls(Template(policy).fresh)

    def scaled(self, scale: Callable[[Any], Any]) -> "Actor":
        def fresh() -> Callable[..., Any]:
            act = self.fresh()
            return lambda observation, **keywords: act(scale(observation), **keywords)

        return self._replace(fresh=fresh)


class Recording(NamedTuple):
    seed: int
    observations: list[Any]
    keywords: list[dict[str, Any]]
    actions: list[Any]
    outcomes: list[np.ndarray]


class Player:
    def __init__(self, env: gym.Env, terms: Terms) -> None:
        self.env, self.terms, facts = env, terms, facts_of(env)[0]
        self.needs_replay = not (facts.is_stock or terms.assume_independent)
        self._has_masks, self._is_strict = facts.has_masks, bool(strict_monitors(env))
        self._checked = action_check(env.action_space)
        if running := [each for each in layers(env) if getattr(each, "update_running_mean", False)]:
            raise ValueError(
                f"{type(running[0]).__name__} is still updating its statistics, so episodes would depend on "
                "each other. Freeze it first: env = safepg_gym.freeze_normalizer(env)."
            )

    def play(self, actor: Actor, seed: int, recording: Recording | None = None) -> Outcome:
        env, terms, checked = self.env, self.terms, self._checked
        seed_all(env, seed, actor.deterministic is False)
        if self._is_strict:
            allow_reset(env)
        act, keywords = actor.fresh(), dict[str, Any]()
        if actor.deterministic is not None:
            keywords["deterministic"] = actor.deterministic
        masks = env.get_wrapper_attr("action_masks") if self._has_masks and actor.takes_masks else None
        observation, rewards, costs = env.reset(seed=seed)[0], list[Any](), [0.0] * len(terms.limits)
        if recording:
            recording.outcomes.append(traces.outcome(observation))
        for _ in range(terms.horizon):
            if masks:
                keywords = keywords | {"action_masks": np.array(masks())}
            if recording:
                recording.observations.append(copy.deepcopy(observation))
                recording.keywords.append(keywords)
            try:
                action = act(observation, **keywords) if keywords else act(observation)
            except Exception as error:
                raise ValueError(f"The controller raised {error!r} at step {len(rewards) + 1}.") from error
            action = checked(action)
            if recording:
                recording.actions.append(copy.deepcopy(action))
            observation, reward, terminated, truncated, info = env.step(action)
            rewards.append(reward)
            if costs:
                costs = [cost + limit.of_step(info) for cost, limit in zip(costs, terms.limits, strict=True)]
            if recording:
                recording.outcomes.append(traces.outcome(observation, reward, terminated or truncated))
            if terminated or truncated:
                break
        return summary(terms, rewards, costs, info)

    def record(self, actor: Actor, seed: int) -> tuple[Outcome, Recording]:
        """Play an episode, and check that a new controller then answers its observations alike."""
        recording, checked = Recording(seed, [], [], [], []), self._checked
        outcome = self.play(actor, seed, recording)
        if actor.deterministic is False:
            return outcome, recording
        seed_all(self.env, seed, False)
        act = actor.fresh()
        for observation, keywords, action in zip(*recording[1:4], strict=True):
            if not traces.is_same(
                traces.outcome(checked(act(observation, **keywords))), traces.outcome(action)
            ):
                raise ValueError(
                    "The controller gave other actions for the same observations a second time, so episodes "
                    "might depend on each other. Keep its memory in a picklable object of its own, and draw "
                    "any noise from np.random or env.action_space. Or pass assume_independent=True."
                )
        return outcome, recording

    def difference(self, recording: Recording) -> str | None:
        """Replay an episode, and say where the env departs from it."""
        again = traces.replay(self.env, recording.seed, recording.actions, recording.outcomes)
        return traces.difference(recording.outcomes, again.outcomes)

    def require_repeatable(self, recording: Recording) -> None:
        require_repeatable(self.difference(recording), generators.unseeded_fault(self.env, recording.seed))


def require_repeatable(difference: str | None, fault: str | None) -> None:
    if difference:
        fault = f"An episode did not repeat itself from the same seed and actions: {difference}."
    if fault:
        raise ValueError(
            f"{fault} So episodes may not be independent, and the guarantee needs that. {traces.REMEDY}"
        )


def summary(terms: Terms, rewards: Sequence[Any], costs: Sequence[float], info: dict[str, Any]) -> Outcome:
    """``info`` is the last step's."""
    steps = np.array(rewards, float).ravel()
    value = total = float(np.add.reduce(steps))
    if not math.isfinite(total):
        raise ValueError(f"The env gave a reward of {total}. Mend it, or bound the parameters that cause it.")
    if terms.gamma < 1:
        value = float(steps @ terms.gamma ** np.arange(len(steps)))
    capped = tuple(min(float(cost), limit.cap) for cost, limit in zip(costs, terms.limits, strict=True))
    extremes = steps.item(steps.argmin()), steps.item(steps.argmax())
    return Outcome(value, capped, extremes, len(steps), total, info.get("is_success"))


def action_check(space: gym.Space) -> Callable[[Any], Any]:
    """A function that keeps NaN from the plant, and clips to a box as SB3's ``predict`` does."""

    def finite(action: Any) -> Any:
        if action is None or not (isinstance(action, int) or np.isfinite(traces.outcome(action)).all()):
            raise ValueError(f"The controller returned {action!r}. An action must hold finite numbers.")
        return action

    if not isinstance(space, gym.spaces.Box):
        return finite
    shape, dtype, low, high = space.shape, space.dtype, space.low, space.high

    def clipped(action: Any) -> np.ndarray:
        if np.size(finite(action)) != low.size:
            raise ValueError(f"The controller returned {action!r}, but an action has the shape {shape}.")
        return np.reshape(action, shape).clip(low, high).astype(dtype)

    if len(shape) != 1 or low.size > _SHORT_ACTION or low.dtype.kind != "f" or not space.is_bounded():
        return clipped
    bounds = list(enumerate(zip(low.tolist(), high.tolist(), strict=True)))

    def quickly_clipped(action: Any) -> np.ndarray:
        array = np.asarray(action, dtype)
        if array.shape != shape:
            return clipped(action)
        for index, (least, most) in bounds:
            if not least <= (value := array.item(index)) <= most:
                if not math.isfinite(value):
                    return clipped(action)
                array = array.copy()
                array[index] = least if value < least else most
        return array

    return quickly_clipped


def seed_all(env: gym.Env | None, seed: int, with_torch: bool) -> None:
    generators.seed_all(env, seed)
    if with_torch and (torch := sys.modules.get("torch")):
        torch.manual_seed(seed)


@contextmanager
def borrowed_generators() -> Iterator[None]:
    """Put the global generators back afterwards; PyTorch's too, if it is in use."""
    with seeding.borrowed_globals():
        if torch := sys.modules.get("torch"):
            with torch.random.fork_rng(range(torch.cuda.device_count() * torch.cuda.is_initialized())):
                yield
        else:
            yield


def play_packed(packed: bytes, seeds: Sequence[int]) -> list[Outcome]:
    """What a worker runs: a packed player and its actors, one for each seed."""
    player, actors = seeding.unpack(packed, np.random.SeedSequence(seeds))
    return [player.play(actor, seed) for actor, seed in zip(actors, seeds, strict=True)]


def as_env(env: Any) -> gym.Env:
    """An env id, an env, or an SB3 ``VecEnv`` of one env."""
    if isinstance(env, str):
        return gym.make(env)
    if isinstance(env, gym.Env):
        return env
    if getattr(env, "num_envs", 0) == 1 and hasattr(env, "step_wait"):
        from safepg_gym.trials.batches import OnlyEnv  # imports PyTorch

        return OnlyEnv(env)
    raise ValueError(
        f"env must be a Gymnasium env, its id, or a VecEnv of one env, got {env!r}. To play several episodes "
        "at once, pass one env and n_jobs."
    )


def facts_of(env: Any) -> list[Facts]:
    """Of what ``as_env`` returned."""
    return env.facts if type(env).__module__ == "safepg_gym.trials.batches" else [describe(env)]
