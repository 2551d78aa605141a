"""``SafeAdaptivePG``: the Stable-Baselines3 face of the learning loop."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any, Self

import numpy as np
from stable_baselines3.common import utils
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from safepg_gym import checks
from safepg_gym.agents import storage, warm_start
from safepg_gym.agents.callbacks import CallbackBridge, StoppedByCallback
from safepg_gym.agents.dispatch import make_collector, shippable_env
from safepg_gym.agents.env_view import EnvView
from safepg_gym.agents.fingerprint import EnvWatch
from safepg_gym.agents.learner import Learner, Record
from safepg_gym.agents.policies import POLICIES, POLICY_KEYWORDS, LinearPolicy, policy_class
from safepg_gym.agents.problem import pose_problem
from safepg_gym.agents.reporter import Reporter, record_logs, stop_reason
from safepg_gym.agents.settings import SETTINGS, Settings, drop_foreign
from safepg_gym.agents.wrapping import as_vec_env
from safepg_gym.meta import registry
from safepg_gym.meta.guarantee import Guarantee
from safepg_gym.meta.protocol import MetaOptimizer, Problem
from safepg_gym.rollouts.seeding import borrowed_globals

_SB3_KEYWORDS = ("policy_kwargs", "stats_window_size", "tensorboard_log", "verbose", "seed", "device")


class _Setting:
    """Reads the value in force. Assigning one is checked and applied as in ``load``."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, model: "SafeAdaptivePG", owner: type | None = None) -> Any:
        if model is None:
            return self
        return getattr(model._learner.meta.problem, self._name, getattr(model._settings, self._name))

    def __set__(self, model: "SafeAdaptivePG", value: Any) -> None:
        model._configure(model.env, {self._name: value})


class SafeAdaptivePG(BaseAlgorithm):
    """Policy gradient that applies an update only once it is certified not to lower the return.

    After Papini, Pirotta and Restelli, "Adaptive Batch Size for Safe Policy Gradients" (2017).

    :param policy: ``"LinearPolicy"``, ``"MlpPolicy"`` or ``"MultiInputPolicy"``. An env given here, alone, is the env.
    :param env: A Gymnasium env, vector env or id, or an SB3 ``VecEnv``.
    :param delta: The failure probability: of the whole run for ``"betting"``, else of each update.
    :param meta_optimizer: ``"betting"``, ``"chebyshev"``, ``"hoeffding"``, ``"bernstein"``, ``"exact"``,
        ``"fixed"``, or a subclass of ``MetaOptimizer``.
    :param meta_optimizer_kwargs: Its options, such as ``tolerance`` and ``max_batch_size``.
    :param update: ``"coordinate"``, ``"natural"`` or ``"gradient"``. By default coordinate ascent, but natural
        for hidden units under ``"betting"``.
    :param gamma: The discount. By default the env's ``gamma`` attribute, else 0.99.
    :param horizon: The most steps in an episode. By default the env's time limit.
    :param reward_range: ``(low, high)`` of one reward, or ``"observed"``. By default the env's.
    :param return_range: ``(low, high)`` of the discounted return; either range is enough.
    :param policy_kwargs: ``std``, ``learn_std``, ``bias``, ``theta``, ``features``, ``net_arch`` and others.
    :param n_jobs: Workers, as in joblib; threads for the compiled simulator.
    :param device: Accepted for SB3's sake. The policy runs on the CPU.
    """

    policy_aliases = POLICIES
    policy: LinearPolicy
    delta, meta_optimizer, meta_optimizer_kwargs, update = _Setting(), _Setting(), _Setting(), _Setting()
    gamma, horizon, reward_range, return_range, n_jobs = (
        _Setting(),
        _Setting(),
        _Setting(),
        _Setting(),
        _Setting(),
    )

    def __init__(
        self,
        policy: Any = "LinearPolicy",
        env: Any = None,
        *,
        delta: float = 0.05,
        meta_optimizer: str | type[MetaOptimizer] = "betting",
        meta_optimizer_kwargs: dict[str, Any] | None = None,
        update: str | None = None,
        gamma: float | None = None,
        horizon: int | None = None,
        reward_range: tuple[float, float] | str | None = None,
        return_range: tuple[float, float] | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: Any = "auto",
        _init_setup_model: bool = True,
        **foreign: Any,
    ) -> None:
        if env is None and not isinstance(policy, type) and not str(policy).endswith("Policy"):
            policy, env = "LinearPolicy", policy
        policy_kwargs = checks.mapping("policy_kwargs", policy_kwargs)
        drop_foreign(foreign, SETTINGS + _SB3_KEYWORDS, policy_kwargs)
        self._settings = Settings(
            delta,
            meta_optimizer,
            meta_optimizer_kwargs,
            update,
            gamma,
            horizon,
            reward_range,
            return_range,
            n_jobs,  # type: ignore[arg-type]
        )
        window, verbose = (
            checks.count("stats_window_size", stats_window_size),
            checks.count("verbose", int(verbose), 0),
        )
        super().__init__(
            policy_class(policy), None, 0.0, policy_kwargs, window, tensorboard_log, verbose, "cpu"
        )
        self.num_episodes = self._iteration = 0
        self.stop_reason: str | None = None
        self._calls = 0  # of `learn`, over the whole run: each draws on a stream of its own
        self._watch = EnvWatch()
        self.set_random_seed(seed)
        if _init_setup_model:
            if env is None:
                raise ValueError(
                    'SafeAdaptivePG needs an env, as in SafeAdaptivePG("MlpPolicy", "CartPole-v1").'
                )
            env = as_vec_env(env)
            self.observation_space, self.action_space = env.observation_space, env.action_space
            self._setup_model()
            self.set_env(env)

    @classmethod
    def from_model(cls, model: BaseAlgorithm, env: Any, **kwargs: Any) -> Self:
        """Start as exactly a trained PPO, A2C or TRPO policy, and go on training its last layer."""
        env = as_vec_env(env)
        options, hidden = warm_start.actor_options(model, env)
        if kwargs.get("meta_optimizer", "betting") == "betting":
            kwargs.setdefault("update", "natural")
        options |= checks.mapping("policy_kwargs", kwargs.pop("policy_kwargs", None))
        improver = cls("MlpPolicy", env, policy_kwargs=options, **kwargs)
        for mine, theirs in zip(improver.policy.hidden, hidden, strict=True):
            mine.copy_(theirs)
        return improver

    @classmethod
    def from_controller(
        cls, controller: Any, env: Any, std: Any, policy: Any = "LinearPolicy", **kwargs: Any
    ) -> Self:
        """Learn a correction to ``controller``, a function of one observation or an SB3 model.

        The policy's mean is ``controller(s) + theta @ φ(s)``, and ``std`` is the exploration noise added to it.
        """
        env = as_vec_env(env)
        options = checks.mapping("policy_kwargs", kwargs.pop("policy_kwargs", None))
        options |= {
            "controller": warm_start.as_controller(controller, env),
            "std": math.nan if std is None else std,
        }
        improver = cls(policy, env, policy_kwargs=options, **kwargs)
        warm_start.require_memoryless(improver.policy.head)
        return improver

    @property
    def theta(self) -> np.ndarray:
        """A copy of the weights, (outputs, features), the intercept last."""
        return self.policy.view().theta.copy()

    @property
    def std(self) -> np.ndarray | None:
        """A copy of the exploration noise's standard deviations; None for discrete actions."""
        std = self.policy.view().std
        return None if std is None else std.copy()

    @property
    def history(self) -> list[Record]:
        """One record for each applied update."""
        return self._learner.history

    @property
    def abandoned(self) -> list[int]:
        """The run's episode count at each abandoned test."""
        return self._learner.abandoned

    @property
    def guarantee(self) -> Guarantee:
        """What is promised of this run; print it."""
        return self._learner.guarantee()

    def learn(
        self,
        total_timesteps: int | None = None,
        callback: MaybeCallback = None,
        log_interval: int | None = 1,
        tb_log_name: str = "SafeAdaptivePG",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
        *,
        total_episodes: int | None = None,
        on_update: Callable[[Record], None] | None = None,
    ) -> Self:
        """Learn for so many steps or episodes, and finish those under way. Evidence carries across calls.

        With no budget, stop when no further gain can be certified. ``on_update`` gets each update's record;
        unlike ``callback`` it does not see steps, so it keeps the fast collectors.
        """
        if self.env is None:
            raise ValueError("There is no env to learn from. Pass env=... to load, or call set_env.")
        steps = math.inf if total_timesteps is None else checks.count("total_timesteps", total_timesteps, 0)
        episodes = math.inf if total_episodes is None else checks.count("total_episodes", total_episodes, 0)
        view, learner, head = self._configure(self.env, {}), self._learner, self.policy.head
        assert view is not None
        if min(steps, episodes) == math.inf and not learner.meta.stops_by_itself:
            raise ValueError(
                "With these settings learning might never end. Pass total_timesteps or total_episodes."
            )
        learner.meter.allow(episodes, steps)
        self._start_call(min(steps, episodes * self.horizon), reset_num_timesteps, tb_log_name)
        bridge = CallbackBridge(self._init_callback(callback), view) if callback else None
        reporter = Reporter(self, learner, bridge, log_interval, on_update)
        seed = np.random.SeedSequence(self._entropy, spawn_key=(2, self._calls))
        updates_before = len(self.history)
        if bridge:
            context = {
                "self": self,
                "env": self.env,
                "total_timesteps": self._total_timesteps,
                "tb_log_name": tb_log_name,
            }
            bridge.callback.on_training_start(context, globals())
        reason = "it was interrupted"
        try:
            with ExitStack() as stack:
                stack.enter_context(borrowed_globals())
                stack.enter_context(self._watch.during_learning(view))
                if bridge:
                    stack.enter_context(bridge.guarding())
                if progress_bar:
                    stack.enter_context(reporter.progress_bar())
                    stack.callback(reporter.show_progress)
                collector = make_collector(
                    view, head, learner.meta.problem, learner.meter, seed, self.n_jobs, reporter.hooks
                )
                reason = (
                    learner.run(self.policy, stack.enter_context(closing(collector)), reporter)
                    or "the budget is spent"
                )
        except StoppedByCallback:
            reason = "a callback asked for it"
        finally:
            reporter.publish()
            self.stop_reason = stop_reason(reason, len(self.history) - updates_before, learner.meta.status())
        if bridge:
            bridge.callback.on_training_end()
        return self

    def dump_logs(self) -> None:
        record_logs(self, self._learner, self._iteration, self.num_episodes)
        self.logger.dump(step=self.num_timesteps)

    def set_env(self, env: Any, force_reset: bool = True) -> None:
        """Go on in another env with the same spaces. A running test survives only if it is the same task."""
        env = as_vec_env(env)
        utils.check_for_correct_spaces(env, self.observation_space, self.action_space)
        self._configure(env, {})

    def set_random_seed(self, seed: int | None = None) -> None:
        """Seed this model's private generators. Episodes already collected never recur, whatever the seed."""
        self.seed = None if seed is None else checks.count("seed", seed, 0, 2**64)
        self._entropy: Any = np.random.SeedSequence(self.seed).entropy

    def save(
        self, path: storage.File, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None
    ) -> None:
        """Write the model, its history and its evidence, atomically."""
        left_out = {*self._excluded_save_params(), *(exclude or ())} - set(include or ())
        data = {name: value for name, value in vars(self).items() if name not in left_out - _ESSENTIAL}
        problem = vars(self._learner.meta.problem) | {"true_gradient": None}
        run = {
            "settings": vars(self._settings),
            "problem": problem,
            "learner": self._learner.state(),
            "watch": vars(self._watch),
        }
        storage.write(path, data, run, self.get_parameters())

    @classmethod
    def load(
        cls,
        path: storage.File,
        env: Any = None,
        device: Any = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        **kwargs: Any,
    ) -> Self:
        """Open a saved model. Keywords change settings from here on, and are checked as in the constructor.

        Like every SB3 file it holds pickles: load only files that you trust.
        """
        replacements = checks.mapping("custom_objects", custom_objects)
        policy_kwargs = checks.mapping("policy_kwargs", kwargs.pop("policy_kwargs", None))
        drop_foreign(kwargs, SETTINGS + _SB3_KEYWORDS, policy_kwargs)
        data, run, weights = storage.read(path, replacements, print_system_info)
        if changed := [
            name
            for name, value in policy_kwargs.items()
            if not np.array_equal(value, data["policy_kwargs"].get(name))
        ]:
            raise ValueError(
                f"policy_kwargs ({', '.join(changed)}) differ from the saved ones. Leave them out."
            )
        model = cls(data["policy_class"], _init_setup_model=False)
        vars(model).update(data)
        vars(model._watch).update(run["watch"])
        model._settings = settings = Settings(**run["settings"])
        model._setup_model()
        model.set_parameters(weights)
        model._learner = Learner(
            settings.meta_optimizer, settings.meta_optimizer_kwargs, Problem(**run["problem"])
        )
        model._learner.restore(run["learner"])
        if kwargs.get("seed") is not None:
            model.set_random_seed(kwargs["seed"])
        model.verbose = kwargs.get("verbose", model.verbose)
        model.tensorboard_log = kwargs.get("tensorboard_log", model.tensorboard_log)
        model._stats_window_size = checks.count(
            "stats_window_size", kwargs.get("stats_window_size", model._stats_window_size)
        )
        env = getattr(model, "env", None) if env is None else as_vec_env(env)
        if env is not None:
            utils.check_for_correct_spaces(env, model.observation_space, model.action_space)
        model._configure(
            env, {name: value for name, value in (replacements | kwargs).items() if name in SETTINGS}
        )
        return model

    def _setup_model(self) -> None:
        checks.keywords("policy_kwargs", self.policy_kwargs, POLICY_KEYWORDS)
        is_papers = registry.lookup(self._settings.meta_optimizer) in registry.PAPER_METHODS.values()
        seed = np.random.SeedSequence(self._entropy, spawn_key=(1, self._calls))
        options = {"bias": not is_papers} | self.policy_kwargs
        self.policy = self.policy_class(
            self.observation_space, self.action_space, int(seed.generate_state(1)[0]), **options
        )  # type: ignore[assignment]

    def _configure(self, env: VecEnv | None, changes: dict[str, Any]) -> EnvView | None:
        """Adopt an env and changed settings; if either is refused, nothing changes."""
        settings = replace(self._settings, **changes)
        if registry.lookup(settings.meta_optimizer) is not registry.lookup(self._settings.meta_optimizer):
            raise ValueError(
                "A run cannot change its meta_optimizer, since their guarantees do not add up. "
                "Start a new model with policy_kwargs={'theta': model.theta}."
            )
        view = env and EnvView(env)
        if view and settings.n_jobs not in (None, 1):
            shippable_env(view)
        learner: Learner | None = getattr(self, "_learner", None)
        problem = pose_problem(settings, self.policy, view, learner and learner.meta.problem)
        if learner is None:
            self._learner = Learner(settings.meta_optimizer, settings.meta_optimizer_kwargs, problem)
        else:
            learner.configure(settings.meta_optimizer_kwargs, problem)
        self._settings = settings
        if env and view:
            if self._watch.has_changed(view, [each.numpy() for each in self.policy.hidden]):
                self._learner.forget()
            self.env, self.n_envs, self._vec_normalize_env = env, env.num_envs, unwrap_vec_normalize(env)
        return view

    def _start_call(self, steps: float, reset_num_timesteps: bool, tb_log_name: str) -> None:
        """SB3's ``_setup_learn``, less its unseeded reset of the env."""
        self._calls += 1
        self.start_time = time.time_ns()
        if reset_num_timesteps or self.ep_info_buffer is None:
            self.ep_info_buffer = deque(maxlen=self._stats_window_size)
            self.ep_success_buffer = deque(maxlen=self._stats_window_size)
            self.num_timesteps = self.num_episodes = self._iteration = 0
        self._num_timesteps_at_start = self.num_timesteps
        self._total_timesteps = self.num_timesteps + steps  # type: ignore[assignment]
        if not self._custom_logger:
            self._logger = utils.configure_logger(
                self.verbose, self.tensorboard_log, tb_log_name, reset_num_timesteps
            )

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_learner", "_settings", "_watch"]


# A file without these would not open, or would replay its episodes.
_ESSENTIAL = {"policy_class", "policy_kwargs", "observation_space", "action_space", "_entropy", "_calls"}
