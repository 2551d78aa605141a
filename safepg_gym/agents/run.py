"""What carries from one ``learn`` call, and one file, to the next: the settings and the learner."""

import math
from contextlib import closing
from dataclasses import replace
from typing import Any, Self

import numpy as np

from safepg_gym import checks
from safepg_gym.agents.dispatch import make_collector, shippable_env
from safepg_gym.agents.env_view import EnvView
from safepg_gym.agents.fingerprint import EnvWatch
from safepg_gym.agents.learner import Learner
from safepg_gym.agents.policies import LinearPolicy
from safepg_gym.agents.problem import pose_problem
from safepg_gym.agents.reporter import Reporter
from safepg_gym.agents.settings import Settings
from safepg_gym.agents.task import read_task, task_without_env
from safepg_gym.meta import registry
from safepg_gym.meta.protocol import Problem
from safepg_gym.rollouts.seeding import borrowed_globals


class Run:
    def __init__(self, settings: Settings, problem: Problem) -> None:
        self.settings = settings
        self.learner = Learner(settings.meta_optimizer, settings.meta_optimizer_kwargs, problem)
        self._watch = EnvWatch()
        self._is_learning = False

    def configure(self, policy: LinearPolicy, view: EnvView | None, changes: dict[str, Any]) -> None:
        """Adopt an env and changed settings. If either is refused, nothing changes."""
        if self._is_learning:
            raise ValueError(
                "The env and the settings cannot change, nor another learn begin, while learn is running. "
                "Do it between learn() calls: the evidence carries over."
            )
        settings = replace(self.settings, **changes)
        if registry.lookup(settings.meta_optimizer) is not registry.lookup(self.settings.meta_optimizer):
            raise ValueError(
                "A run cannot change its meta_optimizer, since their guarantees do not add up. "
                "Start a new model with policy_kwargs={'theta': model.theta} and another seed."
            )
        if view and settings.n_jobs not in (None, 1):
            shippable_env(view)
        task = read_task(view, settings) if view else task_without_env(self.learner.meta.problem, settings)
        self.learner.configure(settings.meta_optimizer_kwargs, pose_problem(settings, policy, task))
        self.settings = settings
        if view and self._watch.has_changed(view, policy.head):
            self.learner.forget()

    def allow(self, total_timesteps: int | None, total_episodes: int | None) -> float:
        """Set the next call's budget, and return it in steps."""
        steps = math.inf if total_timesteps is None else checks.count("total_timesteps", total_timesteps, 0)
        episodes = math.inf if total_episodes is None else checks.count("total_episodes", total_episodes, 0)
        if min(steps, episodes) == math.inf and not self.learner.meta.stops_by_itself:
            raise ValueError(
                "With these settings learning might never end. Pass total_timesteps or total_episodes."
            )
        self.learner.meter.allow(episodes, steps)
        return min(steps, episodes * self.learner.meta.problem.horizon)

    def learn(
        self, policy: LinearPolicy, view: EnvView, seed: np.random.SeedSequence, reporter: Reporter
    ) -> None:
        learner, n_jobs = self.learner, self.settings.n_jobs
        self._is_learning = True
        try:
            with reporter.reporting(), borrowed_globals(), self._watch.during_learning(view):
                collector = make_collector(
                    view, policy.head, learner.meta, learner.meter, seed, n_jobs, reporter.hooks
                )
                with closing(collector):
                    reporter.on_finished(learner.run(policy, collector, reporter))
        finally:
            self._is_learning = False

    def state(self) -> dict[str, Any]:
        return {
            "settings": vars(self.settings),
            "problem": vars(self.learner.meta.problem) | {"true_gradient": None},
            "learner": self.learner.state(),
            "watch": vars(self._watch),
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        run = cls(Settings(**state["settings"]), Problem(**state["problem"]))
        run.learner.restore(state["learner"])
        vars(run._watch).update(state["watch"])
        return run


class Setting:
    """A model attribute that reads the value in force. Assigning it is checked and applied as in ``load``."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, model: Any, owner: type | None = None) -> Any:
        if model is None:
            return self
        run = model._run
        return getattr(run.learner.meta.problem, self._name, getattr(run.settings, self._name))

    def __set__(self, model: Any, value: Any) -> None:
        model._configure(model.env, {self._name: value})
