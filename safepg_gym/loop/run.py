"""What carries from one ``learn`` call, and one file, to the next: the settings, the task and the learner."""

import math
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any, Self

import numpy as np

from safepg_gym import checks
from safepg_gym.certify.guarantee import Guarantee
from safepg_gym.certify.ranges import Ranges
from safepg_gym.facts import batch
from safepg_gym.facts.describe import digest
from safepg_gym.facts.normalization import read_scaling, require_frozen
from safepg_gym.facts.task import Task
from safepg_gym.facts.view import EnvView
from safepg_gym.loop.learner import Learner, Observer
from safepg_gym.loop.problem import pose_problem, task_of, task_without_env
from safepg_gym.loop.settings import Settings
from safepg_gym.meta import registry
from safepg_gym.policies.modules import LinearPolicy
from safepg_gym.rollouts.collector import Collector
from safepg_gym.rollouts.dispatch import Continuing, make_collector, make_driver, shippable_env
from safepg_gym.rollouts.parallel import ParallelCollector
from safepg_gym.rollouts.replay import Replayer
from safepg_gym.rollouts.stream import Hooks
from safepg_gym.seeding import borrowed_globals


class Run:
    def __init__(self, policy: LinearPolicy, settings: Settings, task: Task, view: EnvView | None) -> None:
        self.settings, self.task, self.baseline = settings, task, policy.describe()
        problem = pose_problem(settings, policy, task, view)
        self.learner = Learner(
            settings.meta_optimizer, settings.meta_optimizer_kwargs, problem, policy.view()
        )
        self.learner.assumptions = task.assumptions
        self._continuing: Continuing | None = None
        self._is_learning = False

    def configure(self, policy: LinearPolicy, view: EnvView | None, changes: dict[str, Any]) -> None:
        """Adopt an env and changed settings. If either is refused, nothing changes."""
        if self._is_learning:
            raise ValueError(
                "The env and the settings cannot change, nor another learn begin, while learn is running. "
                "Do it between learn() calls: the evidence carries over."
            )
        settings = replace(self.settings, **changes) if changes else self.settings
        if registry.lookup(settings.meta_optimizer) is not registry.lookup(self.settings.meta_optimizer):
            raise ValueError(
                "A run cannot change its meta_optimizer, since their guarantees do not add up. "
                "Start a new model with policy_kwargs={'theta': model.theta} and another seed."
            )
        if view and settings.n_jobs not in (None, 1):
            shippable_env(view)
        task = task_of(view, settings) if view else task_without_env(self._task_in_force, settings)
        problem = pose_problem(settings, policy, task, view)
        if settings.ranges != self.settings.ranges and not settings.observes_range:
            self.learner.ledger.require_unrefuted(Ranges.of(problem))
        if view:
            policy.require_inputs(read_scaling(view), view.facts[0].has_masks)
        self.learner.configure(settings.meta_optimizer_kwargs, problem)
        self.settings, self.task, self.learner.assumptions = settings, task, task.assumptions
        if view:
            self._adopt(policy, view)

    def begin_as(self, policy: LinearPolicy, name: str) -> None:
        """Name the baseline, which is the policy with the frozen network that it has now."""
        self.baseline, self.learner.watch.identity["hidden"] = policy.describe(name), _hidden(policy)

    def guarantee(self, policy: LinearPolicy) -> Guarantee:
        return self.learner.guarantee(policy, self.baseline + policy.describe_inputs())

    def allow(self, total_timesteps: int | None, total_episodes: int | None) -> float:
        """Set the next call's budget, and return it in steps."""
        steps = math.inf if total_timesteps is None else checks.count("total_timesteps", total_timesteps, 0)
        episodes = math.inf if total_episodes is None else checks.count("total_episodes", total_episodes, 0)
        if min(steps, episodes) == math.inf and not self.learner.meta.stops_by_itself:
            raise ValueError(
                "With these settings learning might never end. Pass total_timesteps or total_episodes."
            )
        self.learner.meter.allow(episodes, steps)
        return min(steps, episodes * self.task.horizon)

    def learn(
        self,
        policy: LinearPolicy,
        view: EnvView,
        seed: np.random.SeedSequence,
        observer: Observer,
        hooks: Hooks,
    ) -> str | None:
        """Why the meta-optimizer stopped; None if the budget did."""
        learner, n_jobs = self.learner, self.settings.n_jobs
        driver = make_driver(view, hooks, self.settings.assume_independent, self._continuing)
        self._continuing = driver if isinstance(driver, Continuing) else None
        collector = make_collector(
            view, driver, policy.head, learner.meta, learner.meter, seed, n_jobs, hooks
        )

        def has_changed() -> bool:  # only a callback can change the env during a test within one call
            if hooks.on_step is None:
                return False
            require_frozen(now := EnvView(view.env))
            policy.require_inputs(read_scaling(now), now.facts[0].has_masks)
            return self._adopt(policy, now)

        try:
            with borrowed_globals(), closing(collector):
                replayer = self._replayer(view, collector, hooks)
                return learner.run(policy, collector, observer, replayer, has_changed)
        finally:
            policy.note_probes()

    @contextmanager
    def learning(self) -> Iterator[None]:
        self._is_learning = True
        try:
            yield
        finally:
            self._is_learning = False

    def state(self) -> dict[str, Any]:
        return {
            "settings": vars(self.settings) | {"meta_optimizer": registry.name(self.settings.meta_optimizer)},
            "task": self._task_in_force._asdict(),
            "baseline": self.baseline,
            "learner": self.learner.state(),
        }

    @classmethod
    def from_state(cls, policy: LinearPolicy, state: dict[str, Any]) -> Self:
        run = cls(policy, Settings(**state["settings"]), Task(**state["task"]), None)
        run.baseline = state["baseline"] or run.baseline
        run.learner.restore(state["learner"])
        return run

    @property
    def _task_in_force(self) -> Task:
        """An observed range grows as the run goes on."""
        return self.task._replace(reward_range=self.learner.meta.problem.reward_range)

    def _adopt(self, policy: LinearPolicy, view: EnvView) -> bool:
        """Whether the env or the policy's fixed part is seen, with no replay, to differ. If so, forget."""
        scaling = read_scaling(view)
        has_new_masks = policy.adopt_inputs(scaling, view.facts[0].has_masks)
        own = {"hidden": _hidden(policy), "scaling": digest(scaling)}
        differences = self.learner.watch.differences(batch.identity(view) | own)
        if differences or has_new_masks:
            self.learner.on_change(
                "weights set" if "hidden" in differences or has_new_masks else "env changed"
            )
        return bool(differences) or has_new_masks

    def _replayer(self, view: EnvView, collector: Collector, hooks: Hooks) -> Replayer | None:
        is_needless = view.is_stock or not self.learner.meta.guarantee().scope
        if is_needless or self.settings.assume_independent or collector.driver is None:
            return None
        meter, task = self.learner.meter, self.task
        replayer = Replayer(view, collector.driver, collector.head, task, collector.seed.spawn(1)[0], hooks)
        last = min(
            meter.episode_limit, meter.episodes + (meter.timestep_limit - meter.timesteps) / task.horizon
        )
        self.learner.watch.begin_call(
            (view.base, isinstance(collector, ParallelCollector)), replayer.lanes, last
        )
        return replayer


def _hidden(policy: LinearPolicy) -> str:
    return digest([array for layer in policy.head.features.layers for array in layer])
