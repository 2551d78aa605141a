"""What carries from one ``learn`` call, and one file, to the next: the settings, the task and the learner."""

import math
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np

from safepg_gym import checks
from safepg_gym.certify.guarantee import Guarantee
from safepg_gym.certify.ranges import Ranges
from safepg_gym.facts import batch
from safepg_gym.facts.describe import digest
from safepg_gym.facts.normalization import freeze, needs_warming, read_scaling, require_frozen, running
from safepg_gym.facts.task import UNOBSERVED, Task
from safepg_gym.facts.view import EnvView
from safepg_gym.loop.learner import OUTDATED, Checkup, Learner, Observer
from safepg_gym.loop.problem import pose_problem, task_of, task_without_env
from safepg_gym.loop.settings import Settings
from safepg_gym.meta import registry
from safepg_gym.policies.modules import LinearPolicy
from safepg_gym.rollouts.collector import Collector
from safepg_gym.rollouts.dispatch import Continuing, make_collector, make_driver, shippable_env
from safepg_gym.rollouts.replay import Replayer
from safepg_gym.rollouts.stream import Hooks
from safepg_gym.seeding import borrowed_globals, pack


class Run:
    def __init__(self, policy: LinearPolicy, settings: Settings, task: Task, view: EnvView | None) -> None:
        self.settings, self.task, self.baseline = settings, task, policy.describe()
        problem = pose_problem(settings, policy, task, view)
        self.learner = Learner(
            settings.meta_optimizer, settings.meta_optimizer_kwargs, problem, policy.view()
        )
        self.learner.assumptions = task.assumptions + policy.assumptions
        self._continuing: Continuing | None = None
        self._env: object = None
        self._is_learning = False

    def configure(self, policy: LinearPolicy, view: EnvView | None, changes: dict[str, Any]) -> None:
        """Adopt an env and changed settings. If either is refused, nothing changes."""
        if self._is_learning:
            raise ValueError(
                "The env and the settings cannot change, nor another learn begin, while learn is running. "
                "Do it between learn() calls: the evidence carries over."
            )
        self._configure(policy, view, changes)

    def _configure(self, policy: LinearPolicy, view: EnvView | None, changes: dict[str, Any]) -> None:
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
        # With an env that may be another task, `learn` makes this check once it knows.
        is_same_env = view is None or view.env is self._env
        if is_same_env and settings.ranges != self.settings.ranges and not settings.observes_range:
            self.learner.ledger.require_unrefuted(Ranges.of(problem))
        if view:
            policy.require_inputs(read_scaling(view), view.facts[0].has_masks)
        self.learner.configure(settings.meta_optimizer_kwargs, problem)
        self.settings, self.task, self.learner.assumptions = (
            settings,
            task,
            task.assumptions + policy.assumptions,
        )
        if view:
            self._env = view.env
            if not (policy.ignores_inputs and needs_warming(view)):
                _freeze(view)
            self._adopt(policy, view)

    def begin_as(self, policy: LinearPolicy, name: str) -> None:
        """Name the baseline, which is the policy with the frozen network that it has now."""
        self.baseline, self.learner.watch.identity["hidden"] = policy.describe(name), _hidden(policy)
        self.learner.start_from(policy.view())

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
        with borrowed_globals():
            while (reason := self._learn_on(policy, view, seed, observer, hooks)) == OUTDATED:
                view, seed = EnvView(view.env), seed.spawn(1)[0]
                self._configure(policy, view, {})
            policy.note_probes()
        return reason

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
        problem = self.learner.meta.problem
        return (
            self.task._replace(reward_range=problem.reward_range)
            if self.settings.ranges == (UNOBSERVED, None)
            else self.task
        )

    def _adopt(self, policy: LinearPolicy, view: EnvView) -> bool:
        """Whether the env or the policy's fixed part is seen, with no replay, to differ. If so, forget."""
        scaling = read_scaling(view)
        has_new_masks = policy.adopt_inputs(scaling, view.facts[0].has_masks)
        own = {"hidden": _hidden(policy), "scaling": "warming" if running(view) else digest(scaling)}
        differences = self.learner.watch.differences(batch.identity(view) | own)
        if differences or has_new_masks:
            self.learner.on_change(
                "weights set" if "hidden" in differences or has_new_masks else "env changed"
            )
        return bool(differences) or has_new_masks

    def _learn_on(
        self,
        policy: LinearPolicy,
        view: EnvView,
        seed: np.random.SeedSequence,
        observer: Observer,
        hooks: Hooks,
    ) -> str | None:
        learner = self.learner
        driver = make_driver(view, hooks, self.settings.assume_independent, self._continuing)
        self._continuing = driver if isinstance(driver, Continuing) else None
        make = partial(make_collector, view, driver, policy.head, learner.meta, learner.meter, hooks=hooks)
        if running(view) and not self._warm_up(policy, view, make(seed.spawn(1)[0], None), observer):
            return None
        with closing(make(seed, self.settings.n_jobs)) as collector:
            checkup = self._checkup(
                policy, view, collector, observer.has_on_update, hooks.on_step is not None
            )
            return learner.run(policy, collector, observer, self._replayer(view, collector, hooks), checkup)

    def _checkup(
        self,
        policy: LinearPolicy,
        view: EnvView,
        collector: Collector,
        has_on_update: bool,
        has_callback: bool,
    ) -> Checkup:
        def before_update() -> bool:
            policy.note_probes()
            if not has_callback:  # nothing else can edit the env during a test
                return False
            require_frozen(now := EnvView(view.env))
            policy.require_inputs(read_scaling(now), now.facts[0].has_masks)
            return self._adopt(policy, now)

        # The paper's methods update too often to be worth the look: they see an edit at the next call.
        if not (has_on_update and collector.runs_a_copy and self.learner.meta.guarantee().scope == "run"):
            return Checkup(before_update, bool)
        packed = pack(shippable_env(view))
        return Checkup(before_update, lambda: pack(shippable_env(view)) != packed)

    def _warm_up(self, policy: LinearPolicy, view: EnvView, collector: Collector, observer: Observer) -> bool:
        """Give a normaliser its statistics while the policy still ignores them. False if the budget ends."""
        with closing(collector):
            while needs_warming(view):
                if collector.is_done:
                    return False
                self.learner.play(policy, collector, view.env.num_envs, observer)
        _freeze(view)
        del self.learner.watch.identity["scaling"]  # no evidence has been gathered under any other
        self._adopt(policy, view)
        return True

    def _replayer(self, view: EnvView, collector: Collector, hooks: Hooks) -> Replayer | None:
        is_needless = view.is_stock or not self.learner.meta.guarantee().scope
        if is_needless or self.settings.assume_independent or collector.driver is None:
            return None
        meter, task = self.learner.meter, self.task
        replayer = Replayer(view, collector.driver, collector.head, task, collector.seed.spawn(1)[0], hooks)
        last = min(
            meter.episode_limit, meter.episodes + (meter.timestep_limit - meter.timesteps) / task.horizon
        )
        way, refusals = (
            f"{type(collector).__name__} of {replayer.lanes}",
            self.learner.ledger.of("env refused"),
        )
        self.learner.watch.begin_call(view.base, way, replayer.lanes, last, len(refusals))
        return replayer


def _freeze(view: EnvView) -> None:
    if found := running(view):
        freeze(view)
        warnings.warn(
            f"{found[0][0]} is now frozen, since statistics that move would change the policy without a "
            "certificate. To choose how it is warmed up, call safepg_gym.freeze_normalizer first.",
            stacklevel=2,
        )


def _hidden(policy: LinearPolicy) -> str:
    """A frozen network's digest. One that is trained is among the parameters."""
    return digest([] if policy.learn_network else sum(policy.head.features.layers, ()))
