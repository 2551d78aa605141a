"""Play whole episodes of an SB3 ``VecEnv``, on the env's own rewards."""

import copy
import inspect
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, unwrap_vec_normalize

from safepg_gym.facts import batch
from safepg_gym.facts.describe import Facts
from safepg_gym.facts.drivers import VecEnvDriver
from safepg_gym.facts.normalization import require_frozen
from safepg_gym.facts.spaces import select
from safepg_gym.facts.view import EnvView
from safepg_gym.rollouts import generators, traces
from safepg_gym.trials import playing
from safepg_gym.trials.referee import Outcome
from safepg_gym.trials.terms import Terms


class OutOfSteps(Exception):
    pass


class Script(NamedTuple):
    """A batch's actions, and what each env made of them."""

    seed: int
    actions: list[np.ndarray]
    outcomes: list[list[np.ndarray]]


def batch_facts(env: VecEnv) -> list[Facts]:
    require_frozen(view := EnvView(env))
    unchecked = "; ".join(batch.unchecked(view))
    return [
        each._replace(is_stock=view.is_stock, unchecked=each.unchecked or unchecked)
        for each in batch.checked_facts(view)
    ]


class OnlyEnv(gym.Env):
    """A ``VecEnv`` of one env, as a Gymnasium env."""

    def __init__(self, env: VecEnv) -> None:
        self.facts, self.normalizer = batch_facts(env), unwrap_vec_normalize(env)
        self._driver = VecEnvDriver(env, self.normalizer)
        self.observation_space, self.action_space = env.observation_space, env.action_space

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        return select(self._driver.reset(seed), 0), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        observations, rewards, dones, infos = self._driver.step(np.array([action]))
        return select(observations, 0), float(rewards[0]), bool(dones[0]), False, infos[0]

    def action_masks(self) -> Any:
        return self._driver.masks()[0]


class BatchPlayer:
    """Each call plays the first episode of every env, so none is chosen by how soon it ends."""

    def __init__(
        self, env: VecEnv, facts: list[Facts], terms: Terms, deterministic: bool, render: bool
    ) -> None:
        self.env, self._terms, self._deterministic, self._render = env, terms, deterministic, render
        self._driver, self._has_masks = VecEnvDriver(env, unwrap_vec_normalize(env)), facts[0].has_masks
        self.needs_replay = not (terms.assume_independent or all(each.is_stock for each in facts))
        self.episodes = self.steps = 0
        self.most_steps = math.inf

    def play(self, model: Any, seed: int, script: Script | None = None) -> list[Outcome]:
        """Env i plays from ``seed + i``, and ``script`` is filled in. It may raise ``OutOfSteps``."""
        terms, lanes = self._terms, self.env.num_envs
        playing.seed_all(None, seed, not self._deterministic)
        takes_masks = self._has_masks and "action_masks" in inspect.signature(model.predict).parameters
        observations, state, starts = self._driver.reset(seed), None, np.ones(lanes, bool)
        rewards: list[list[float]] = [[] for _ in range(lanes)]
        costs, last_infos, live = np.zeros((lanes, len(terms.limits))), {}, list(range(lanes))
        self.episodes += lanes
        if script:
            script.outcomes.extend([traces.outcome(select(observations, lane))] for lane in live)
        for _ in range(terms.horizon):
            if self.steps + lanes > self.most_steps:
                raise OutOfSteps
            masks = {"action_masks": np.stack(self._driver.masks())} if takes_masks else {}
            actions, state = model.predict(observations, state, starts, self._deterministic, **masks)
            if not np.isfinite(actions).all():
                raise ValueError(f"The model returned the actions {actions}. Its training has diverged.")
            if script:
                script.actions.append(actions.copy())
            observations, earned, starts, infos = self._driver.step(actions)
            self.steps += lanes
            if self._render:
                self.env.render()
            for lane in live:
                rewards[lane].append(earned[lane])
                last_infos[lane] = infos[lane]
                if terms.limits:
                    costs[lane] += [limit.of_step(infos[lane]) for limit in terms.limits]
                if script:
                    outcome = traces.outcome(select(observations, lane), earned[lane], starts[lane])
                    script.outcomes[lane].append(outcome)
            if not (live := [lane for lane in live if not starts[lane]]):
                break
        return [playing.summary(terms, rewards[i], costs[i], last_infos[i]) for i in range(lanes)]

    def difference(self, script: Script) -> str | None:
        """Replay a batch, and say where an env departs from it."""
        again = Script(script.seed, [], [])
        self.play(_Recorded(script), script.seed, again)
        return next(filter(None, map(traces.difference, script.outcomes, again.outcomes)), None)

    def require_repeatable(self, script: Script) -> None:
        view = EnvView(self.env)
        faults = view.each(generators.unseeded_fault, script.seed) if view.has_copies else []
        playing.require_repeatable(self.difference(script), next(filter(None, faults), None))


class _Recorded:
    """Takes a script's actions, whatever it observes."""

    def __init__(self, script: Script) -> None:
        self._actions = script.actions

    def predict(self, observations: Any, step: int | None, *_: Any) -> tuple[np.ndarray, int]:
        step = step or 0
        return self._actions[min(step, len(self._actions) - 1)].copy(), step + 1


@contextmanager
def frozen(env: VecEnv, statistics: Any = None) -> Iterator[None]:
    """Stop the env's ``VecNormalize`` for a while, and let it scale by ``statistics`` if given."""
    normalizer: VecNormalize | None = unwrap_vec_normalize(env)
    if normalizer is None:
        yield
        return
    changes = {"training": False} | {name: copy.deepcopy(value) for name, value in (statistics or {}).items()}
    before = {name: vars(normalizer).get(name) for name in changes}
    vars(normalizer).update(changes)
    try:
        yield
    finally:
        vars(normalizer).update(before)
