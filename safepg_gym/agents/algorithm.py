"""``SafeAdaptivePG``: the Stable-Baselines3 face of the learning loop."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import numpy as np
from gymnasium.spaces import Box
from stable_baselines3.common import utils
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from safepg_gym import checks
from safepg_gym.agents import storage
from safepg_gym.agents.callbacks import CallbackBridge
from safepg_gym.agents.reporter import Reporter, record_logs
from safepg_gym.certify.guarantee import Guarantee
from safepg_gym.certify.ledger import Event, Ledger
from safepg_gym.facts.view import EnvView
from safepg_gym.facts.wrapping import as_vec_env, five_values
from safepg_gym.loop.learner import Learner, Record
from safepg_gym.loop.problem import task_of, usable_env
from safepg_gym.loop.run import Run
from safepg_gym.loop.settings import SETTINGS, Settings, drop_foreign
from safepg_gym.meta.protocol import MetaOptimizer, Status
from safepg_gym.policies import extractors, images, warm_start
from safepg_gym.policies.modules import POLICIES, POLICY_KEYWORDS, LinearPolicy, MlpPolicy, policy_class

# Independent streams of the model's seed.
_POLICY_STREAM, _EPISODE_STREAM = 1, 2
# A file without these attributes would not open, or would replay its episodes.
_ESSENTIAL = {"policy_class", "policy_kwargs", "_policy_defaults", "observation_space", "action_space"}
_ESSENTIAL |= {"_entropy", "_calls"}


class _Setting:
    """A model attribute that reads the value in force. Assigning it is checked and applied as in ``load``."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, model: Any, owner: type | None = None) -> Any:
        if model is None:
            return self
        return getattr(model._learner.meta.problem, self._name, getattr(model._run.settings, self._name))

    def __set__(self, model: Any, value: Any) -> None:
        model._configure(model.env, {self._name: value})


class SafeAdaptivePG(BaseAlgorithm):
    """Policy gradient that applies an update only once it is certified not to lower the return.

    After Papini, Pirotta and Restelli, "Adaptive Batch Size for Safe Policy Gradients" (2017).

    :param policy: ``"LinearPolicy"``, ``"MlpPolicy"``, or any other policy of PPO's; or, alone, the env.
    :param env: A Gymnasium env, vector env or id, or an SB3 ``VecEnv``.
    :param delta: The failure probability: of the whole run for ``"betting"``, else of each update.
    :param meta_optimizer: ``"betting"``, ``"chebyshev"``, ``"hoeffding"``, ``"bernstein"``, ``"exact"``,
        ``"fixed"``, or a subclass of ``MetaOptimizer``.
    :param meta_optimizer_kwargs: Its options, such as ``tolerance`` and ``max_batch_size``.
    :param update: ``"coordinate"``, ``"natural"`` or ``"gradient"``. By default natural steps under
        ``"betting"`` if there are more than four weights, and otherwise coordinate ascent.
    :param gamma: The discount. By default the env's ``gamma`` attribute, else 0.99.
    :param horizon: The most steps in an episode. By default the env's time limit.
    :param reward_range: ``(low, high)`` of one reward, or ``"observed"``. By default the env's.
    :param return_range: ``(low, high)`` of the discounted return, likewise; either range is enough.
    :param policy_kwargs: ``std``, ``learn_std``, ``bias``, ``theta``, ``features``, ``net_arch`` and others.
    :param n_jobs: Workers, as in joblib; threads for the compiled simulator.
    :param assume_independent: Skip the replays that check for independent episodes, as a real plant must.
    :param device: Where PyTorch finds a network's steps. The policy itself runs on the CPU.
    """

    policy_aliases = POLICIES
    policy: LinearPolicy
    _has_forewarned = False
    delta = _Setting()
    meta_optimizer = _Setting()
    meta_optimizer_kwargs = _Setting()
    update = _Setting()
    gamma = _Setting()
    horizon = _Setting()
    reward_range = _Setting()
    return_range = _Setting()
    n_jobs = _Setting()
    assume_independent = _Setting()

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
        return_range: tuple[float, float] | str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        assume_independent: bool = False,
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
        options = checks.mapping("meta_optimizer_kwargs", meta_optimizer_kwargs)
        ranges = reward_range, return_range
        settings = Settings(
            delta, meta_optimizer, options, update, gamma, horizon, *ranges, n_jobs, assume_independent
        )
        network = None
        if _init_setup_model:
            env = usable_env(env, settings)
            network = extractors.sb3_class(policy, env.observation_space, policy_kwargs)
        drop_foreign(foreign, {} if network else policy_kwargs)
        super().__init__(
            MlpPolicy if network else policy_class(policy), None, 0.0, policy_kwargs, device="cpu"
        )
        self._training_device = utils.get_device(device)
        self._set_logging(stats_window_size, tensorboard_log, verbose)
        self.num_episodes = self._iteration = 0
        self.stop_reason: str | None = None
        self._calls = 0  # of `learn`, over the whole run: each draws on a stream of its own
        self.set_random_seed(seed)
        if _init_setup_model:
            self.observation_space, self.action_space = spaces = env.observation_space, env.action_space
            if network:
                self._network_kwargs = policy_kwargs
                self.policy_kwargs = extractors.as_features(
                    network, *spaces, policy_kwargs, self._policy_seed()
                )
            is_started = "controller" in policy_kwargs or issubclass(self.policy_class, MlpPolicy)
            self._policy_defaults = settings.policy_defaults(is_started and isinstance(spaces[1], Box))
            view = EnvView(env)
            _, task = checks.together(self._setup_model, lambda: task_of(view, settings))
            self._run = Run(self.policy, settings, task, view)
            self._configure(env, {}, view)

    @classmethod
    def from_model(cls, model: BaseAlgorithm, env: Any, **kwargs: Any) -> Self:
        """Start as exactly a trained PPO, A2C or TRPO policy, and go on training it."""
        env = as_vec_env(env)
        if kwargs.get("meta_optimizer", "betting") == "betting":
            kwargs.setdefault("update", "natural")
        if EnvView(env).facts[0].gamma is None:
            kwargs.setdefault("gamma", vars(model).get("gamma"))
        return cls._starting_from(warm_start.from_actor(model, env), "MlpPolicy", env, kwargs)

    @classmethod
    def from_controller(
        cls,
        controller: Any,
        env: Any,
        std: Any = None,
        policy: Any = "LinearPolicy",
        *,
        epsilon: float | None = None,
        **kwargs: Any,
    ) -> Self:
        """Learn a correction to ``controller``, a function of one observation or an SB3 model.

        The policy's mean is ``controller(s) + theta @ φ(s)``, and ``std`` is the exploration noise on it.
        With discrete actions it starts as the controller, but for a random action with chance ``epsilon``.
        Each episode gets a fresh copy of the controller as it is now, so it may have a memory.
        """
        env = as_vec_env(env)
        return cls._starting_from(
            warm_start.from_controller(controller, env, std, epsilon), policy, env, kwargs
        )

    @classmethod
    def _starting_from(
        cls, start: warm_start.Start, policy: Any, env: VecEnv, kwargs: dict[str, Any]
    ) -> Self:
        given = checks.mapping("policy_kwargs", kwargs.pop("policy_kwargs", None))
        model = cls(policy, env, policy_kwargs=start.options | given, **kwargs)
        if start.hidden:
            for mine, theirs in zip(model.policy.hidden, start.hidden, strict=True):
                mine.copy_(theirs)
        model._run.begin_as(model.policy, start.name)
        return model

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
        return [event.episodes for event in self.ledger.of("abandoned")]

    @property
    def ledger(self) -> Ledger:
        """Every event of the run, from which ``history``, ``abandoned`` and ``guarantee`` are derived."""
        return self._learner.ledger

    @property
    def status(self) -> Status:
        """How far the next update has come."""
        return self._learner.meta.status()

    @property
    def needs_budget(self) -> bool:
        """Whether ``learn`` must be given one, as it might otherwise never end."""
        return not self._learner.meta.stops_by_itself

    @property
    def guarantee(self) -> Guarantee:
        """What is promised of this run; print it."""
        return self._run.guarantee(self.policy)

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
        log_interval = log_interval and checks.count("log_interval", log_interval)
        view = EnvView(self.env)
        self._run.configure(self.policy, view, {})
        self._start_call(self._run.allow(total_timesteps, total_episodes), reset_num_timesteps, tb_log_name)
        bridge = CallbackBridge(self._init_callback(callback), view, tb_log_name) if callback else None
        reporter = Reporter(self, self._learner, bridge, log_interval, progress_bar, on_update)
        with self._run.learning(), reporter.reporting(), five_values():
            seed = self._stream(_EPISODE_STREAM)
            reporter.on_finished(self._run.learn(self.policy, view, seed, reporter, reporter.hooks))
        return self

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[np.ndarray, Any]:
        """As in SB3. ``state`` carries a controller's memory, and ``action_masks`` is MaskablePPO's."""
        return self.policy.predict(observation, state, episode_start, deterministic, action_masks)

    def catch_up(self, events: Sequence[Event]) -> None:
        """Take on the events that a killed process recorded after it saved this model, and drop its test."""
        self._learner.catch_up(self.policy, events)
        self.num_episodes, self.num_timesteps = self._learner.meter.episodes, self._learner.meter.timesteps
        self._calls += 1  # the killed call may have drawn on the next random stream

    def dump_logs(self) -> None:
        record_logs(self, self._learner)
        self.logger.dump(step=self.num_timesteps)

    def set_env(self, env: Any, force_reset: bool = True) -> None:
        """Go on in an env with the same spaces, and abandon the running test.

        With ``force_reset=False`` the test goes on, unless the env is seen to be another task.
        """
        self._configure(as_vec_env(env), {})
        if force_reset:
            self._learner.meta.abandon("the env was replaced")

    def set_random_seed(self, seed: int | None = None) -> None:
        """Seed this model's private generators. Episodes already collected never recur, whatever the seed."""
        self.seed = None if seed is None else checks.count("seed", seed, 0, 2**64)
        self._entropy: Any = np.random.SeedSequence(self.seed).entropy
        if hasattr(self, "policy"):
            self.policy.seed_actions(self._policy_seed())

    def save(
        self, path: storage.File, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None
    ) -> None:
        """Write the model, its history and its evidence, atomically."""
        left_out = {*self._excluded_save_params(), *(exclude or ())} - set(include or ())
        data = {name: value for name, value in vars(self).items() if name not in left_out - _ESSENTIAL}
        policy = getattr(self.policy, "_orig_mod", self.policy)  # SB3 2.6 does not see past torch.compile
        storage.write(path, data, self._run.state(), {"policy": policy.state_dict()})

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
        data, run, weights = storage.read(path, replacements, print_system_info)
        drop_foreign(kwargs, {} if "_network_kwargs" in data else policy_kwargs)
        storage.require_as_saved(policy_kwargs, data.get("_network_kwargs", data["policy_kwargs"]))
        model = cls(data["policy_class"], device=device, _init_setup_model=False)
        vars(model).update(data)
        model._setup_model()
        model._run = Run.from_state(model.policy, run)
        model.policy.load_state_dict(weights["policy"])
        model._set_logging(
            kwargs.get("stats_window_size", model._stats_window_size),
            kwargs.get("tensorboard_log", model.tensorboard_log),
            kwargs.get("verbose", model.verbose),
        )
        if kwargs.get("seed") is not None:
            model.set_random_seed(kwargs["seed"])
        changes = {name: value for name, value in (replacements | kwargs).items() if name in SETTINGS}
        model._configure(model.env if env is None else as_vec_env(env), changes)
        return model

    @property
    def _learner(self) -> Learner:
        return self._run.learner

    def _setup_model(self) -> None:
        checks.keywords("policy_kwargs", self.policy_kwargs, POLICY_KEYWORDS)
        options: dict[str, Any] = self._policy_defaults | self.policy_kwargs
        kind = policy_class(self.policy_class)
        self.policy = kind(self.observation_space, self.action_space, self._policy_seed(), **options)
        self.policy.training_device = self._training_device

    def _stream(self, purpose: int) -> np.random.SeedSequence:
        return np.random.SeedSequence(self._entropy, spawn_key=(purpose, self._calls))

    def _policy_seed(self) -> int:
        return int(self._stream(_POLICY_STREAM).generate_state(1)[0])

    def _set_logging(self, stats_window_size: int, tensorboard_log: str | None, verbose: int) -> None:
        self._stats_window_size = checks.count("stats_window_size", stats_window_size)
        self.tensorboard_log, self.verbose = tensorboard_log, checks.count("verbose", int(verbose), 0)

    def _configure(self, env: VecEnv | None, changes: dict[str, Any], view: EnvView | None = None) -> None:
        if env is None:
            self._run.configure(self.policy, None, changes)
        else:
            env = images.env_in_layout(self.observation_space, env)
            utils.check_for_correct_spaces(env, self.observation_space, self.action_space)
            self._run.configure(self.policy, view or EnvView(env), changes)
            self.env, self.n_envs, self._vec_normalize_env = env, env.num_envs, unwrap_vec_normalize(env)

    def _start_call(self, steps: Any, reset_num_timesteps: bool, tb_log_name: str) -> None:
        """SB3's ``_setup_learn``, less its unseeded reset of the env."""
        self._calls += 1
        self.start_time = time.time_ns()
        if reset_num_timesteps:
            self.ep_info_buffer = self.ep_success_buffer = None
            self.num_timesteps = self.num_episodes = self._iteration = 0
        self.ep_info_buffer = deque(self.ep_info_buffer or (), self._stats_window_size)
        self.ep_success_buffer = deque(self.ep_success_buffer or (), self._stats_window_size)
        self._num_timesteps_at_start = self.num_timesteps
        self._total_timesteps = self.num_timesteps + steps  # infinite with no budget
        # Each new logger makes a temporary folder, so a silent one is kept from call to call.
        was_silent = hasattr(self, "_logger") and not self.logger.output_formats
        stays_silent = was_silent and not self.verbose and self.tensorboard_log is None
        if not (self._custom_logger or stays_silent):
            self._logger = utils.configure_logger(
                self.verbose, self.tensorboard_log, tb_log_name, reset_num_timesteps
            )

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_run", "_training_device"]
