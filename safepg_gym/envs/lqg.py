"""The LQG task as a Gymnasium env and as a vector env."""

import math
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from numpy.typing import ArrayLike

from safepg_gym import checks
from safepg_gym.envs import truth
from safepg_gym.envs.arrays import checked_numbers, checked_vector, refusal
from safepg_gym.envs.dynamics import Plant, advance
from safepg_gym.envs.plants import cost_range, make_plant
from safepg_gym.envs.rendering import draw_frame


class _Setting:
    """An attribute that reads the live plant's own arrays, so that edits in place cost ``step`` nothing."""

    def __init__(self, *fields: str) -> None:
        self.fields = fields

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, env: "_LQGBase | None", owner: type | None = None) -> Any:
        if env is None:
            return self
        arrays = tuple(getattr(env._plant, field) for field in self.fields)
        return arrays if len(arrays) > 1 else arrays[0]

    def __set__(self, env: "_LQGBase", value: Any) -> None:
        edited = make_plant(**env._settings() | {self.name: value})
        fields = self.fields
        if self.name == "start_bounds":
            env._starts_anywhere = value is None
        elif self.name == "state_bounds" and env._starts_anywhere:
            fields += ("start_low", "start_high")
        env._plant = env._plant._replace(**{field: getattr(edited, field) for field in fields})
        if self.name in ("state_bounds", "action_bounds"):
            env._make_spaces()


class _LQGBase:
    """What the env and the vector env share: editable settings, and a batch of states to advance."""

    A, B, Q, R = _Setting("A"), _Setting("B"), _Setting("Q"), _Setting("R")
    set_point, noise_std = _Setting("set_point"), _Setting("noise_std")
    state_bounds = _Setting("state_low", "state_high")
    action_bounds = _Setting("action_low", "action_high")
    start_bounds = _Setting("start_low", "start_high")

    np_random: np.random.Generator
    _spec: EnvSpec | None = None

    def _set_up(
        self, count: int, horizon: int | None, gamma: float, render_mode: str | None, settings: dict[str, Any]
    ) -> None:
        if render_mode not in (None, "rgb_array"):
            remedy = "gym.make adds 'human' and 'rgb_array_list' to a single env."
            raise refusal("render_mode", "must be None or 'rgb_array'", render_mode, remedy)
        self.horizon, self.gamma, self.render_mode = horizon, gamma, render_mode
        self._plant, self._last_checked = make_plant(**settings), make_plant(**settings)
        self._starts_anywhere = settings.get("start_bounds") is None
        n, m = self._plant.B.shape
        self._states, self._next_states, self._noise = (np.zeros((n, count)) for _ in range(3))
        self._actions, self._rewards = np.zeros((m, count)), np.zeros(count)
        self._make_spaces()

    def _settings(self) -> dict[str, Any]:
        names = [name for name, member in vars(_LQGBase).items() if isinstance(member, _Setting)]
        settings = {name: getattr(self, name) for name in names}
        return settings | {"start_bounds": None} if self._starts_anywhere else settings

    def _make_spaces(self) -> None:
        self.observation_space: gym.Space = gym.spaces.Box(*np.array(self.state_bounds, dtype=np.float32))
        self.action_space: gym.Space = gym.spaces.Box(*np.array(self.action_bounds, dtype=np.float32))

    @property
    def plant(self) -> Plant:
        """The arrays that ``step`` uses, checked again if any was edited."""
        if not all(map(np.array_equal, self._plant, self._last_checked)):
            self._last_checked = make_plant(**self._settings() | {"start_bounds": self.start_bounds})
        return self._plant

    @property
    def reward_range(self) -> tuple[float, float]:
        """``(low, high)`` of one step's reward; tight if Q and R are diagonal."""
        plant = self.plant
        state = cost_range(plant.Q, plant.state_low - plant.set_point, plant.state_high - plant.set_point)
        action = cost_range(plant.R, plant.action_low, plant.action_high)
        return 0.0 - state[1] - action[1], 0.0 - state[0] - action[0]

    @property
    def gamma(self) -> float:
        """The task's discount. ``step`` does not apply it."""
        return self._gamma

    @gamma.setter
    def gamma(self, value: float) -> None:
        self._gamma = checks.discount("gamma", value)

    @property
    def horizon(self) -> int | None:
        """The step at which this object truncates by itself, or None if it leaves that to a wrapper."""
        return self._horizon

    @horizon.setter
    def horizon(self, value: int | None) -> None:
        value = None if value is None else checks.count("horizon", value)
        self._check_reachable(value)
        self._horizon = value

    @property
    def spec(self) -> EnvSpec | None:
        return self._spec

    @spec.setter
    def spec(self, value: EnvSpec | None) -> None:
        # gym.make sets this just after the constructor: the first moment at which the id is known.
        self._spec = value
        self._check_reachable(value.kwargs.get("horizon") if value else None)

    def true_return(
        self, theta: ArrayLike, std: ArrayLike = 1.0, gamma: float | None = None, horizon: int | None = None
    ) -> float:
        """The expected discounted return of ``a ~ N(centre of the action box + theta @ φ(s), std²)``.

        ``theta`` is (m, n), or (m, n + 1) with the intercept last. ``horizon`` defaults to the env's own,
        else to the limit registered for its id. An env cannot see its wrappers: if it was made with
        ``max_episode_steps=k``, pass ``horizon=k``. Raises ``ValueError`` where clipping hides the answer.
        """
        return truth.true_return(self.plant, theta, std, *self._objective(gamma, horizon))

    def true_gradient(
        self, theta: ArrayLike, std: ArrayLike = 1.0, gamma: float | None = None, horizon: int | None = None
    ) -> np.ndarray:
        """The gradient of :meth:`true_return`, shaped as ``theta``."""
        return truth.true_gradient(self.plant, theta, std, *self._objective(gamma, horizon))

    def _objective(self, gamma: float | None, horizon: int | None) -> tuple[float, int | None]:
        if horizon is None:
            horizon = self.horizon or self._registered_limit()
        return self.gamma if gamma is None else gamma, horizon

    def _registered_limit(self) -> int | None:
        registered = gym.registry.get(self._spec.id) if self._spec else None
        return registered.max_episode_steps if registered else None

    def _check_reachable(self, horizon: int | None) -> None:
        limit = self._registered_limit()
        if horizon and limit and horizon > limit:
            problem = f"cannot exceed this id's time limit of {limit}"
            raise refusal("horizon", problem, horizon, f"Make it with max_episode_steps={horizon} instead.")

    def _draw_starts(self, count: int) -> np.ndarray:
        low, high = self._plant.start_low, self._plant.start_high
        return (low + (high - low) * self.np_random.random((count, len(low)))).T

    def _advance(self) -> None:
        """Step every column under ``self._actions``, which the caller has filled."""
        if np.count_nonzero(self._plant.noise_std):
            self.np_random.standard_normal(out=self._noise)
        advance(self._plant, self._states, self._actions, self._noise, self._next_states, self._rewards)
        self._states, self._next_states = self._next_states, self._states

    def _frame(self, column: int) -> np.ndarray:
        return draw_frame(self._plant, self._states[:, column], self._actions[:, column])


def _checked_actions(actions: Any, shape: tuple[int, ...]) -> np.ndarray:
    array = checked_numbers("action", actions, allow_infinite=True)
    # A lone action needs no axis of its own.
    if array.shape != shape and (*array.shape, 1) != shape:
        problem = f"must have shape {shape}, not {array.shape}"
        raise refusal("action", problem, actions, "Shape it as action_space.sample() is.")
    return array.reshape(shape)


class LQGEnv(_LQGBase, gym.Env):
    """A linear plant with quadratic costs, Gaussian process noise and box limits.

    With ``n`` states and ``m`` actions, one step is::

        u      = clip(action, action_bounds)
        reward = -(s - set_point)ᵀ Q (s - set_point) - uᵀ R u
        s'     = clip(A s + B u + noise_std * N(0, I), state_bounds)

    The observation is ``s``. Both spaces are float32 boxes; ``state`` keeps ``s`` in float64. An episode
    starts uniformly within ``start_bounds``, never terminates, and is truncated after ``horizon`` steps.

    ``LQG-v0`` is by default a damped spring pushed by one force, for 50 steps. ``LQG1D-v0`` is the task of
    Papini, Pirotta and Restelli (2017): A = B = 1, Q = R = 0.5, all bounds 2, γ = 0.9, and a ``TimeLimit``
    of 20 steps, which ``max_episode_steps`` changes.

    Each setting is also an attribute, to assign or to edit in place. The numbers of states and actions are
    fixed.

    >>> env = gym.make("safepg_gym:LQG-v0", A=0.9, B=1, Q=1, R=0.25, horizon=30)
    >>> env.unwrapped.reward_range
    (-4.25, 0.0)
    >>> env.unwrapped.Q[0, 0] = 2
    >>> env.unwrapped.reward_range
    (-8.25, 0.0)

    :param A: (n, n). For any of the four matrices, a scalar means that multiple of the identity.
    :param B: (n, m), or a vector for one action.
    :param Q: (n, n) or its diagonal, positive semidefinite. It weighs the state. Default 1.
    :param R: (m, m) or its diagonal, positive semidefinite. It weighs the action. Default 0.1.
    :param set_point: The state that costs nothing: a number or (n,). Default 0.
    :param noise_std: Standard deviation of the process noise: a number or (n,). Default 0.
    :param state_bounds: ``b`` for [-b, b], or ``(low, high)`` of numbers or vectors. May be infinite.
        Default 2.
    :param action_bounds: Likewise, but finite. Default 1.
    :param start_bounds: Likewise, finite and within the state bounds. Default: the state bounds; an
        unbounded state starts in [-1, 1], shifted if need be to respect its one bound.
    :param horizon: Episodes in an episode, or None to leave truncation to a wrapper.
    :param gamma: The discount that learners and ``true_return`` take as their default.
    :param render_mode: ``"rgb_array"`` draws a gauge for each state and action.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(
        self,
        *,
        horizon: int | None = None,
        gamma: float = 0.95,
        render_mode: str | None = None,
        **settings: Any,
    ) -> None:
        self._set_up(1, horizon, gamma, render_mode, settings)
        self._steps = 0

    @property
    def state(self) -> np.ndarray:
        """The current state in float64. Assign to it to place the plant."""
        return self._states[:, 0].copy()

    @state.setter
    def state(self, value: ArrayLike) -> None:
        self._states[:, 0] = checked_vector("state", value, len(self._states))

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._states[:], self._actions[:], self._steps = self._draw_starts(1), 0.0, 0
        return self._states[:, 0].astype(np.float32), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        shape = (len(self._actions),)
        # The full check costs more than the step, so the usual action skips it.
        is_usual = type(action) is np.ndarray and action.shape == shape and action.dtype.kind == "f"
        if not is_usual or math.isnan(sum(action.tolist())):
            action = _checked_actions(action, shape)
        self._actions[:, 0] = action
        self._advance()
        self._steps += 1
        truncated = self._horizon is not None and self._steps >= self._horizon
        return self._states[:, 0].astype(np.float32), self._rewards.item(), False, truncated, {}

    def render(self) -> Any:
        return self._frame(0) if self.render_mode else None


class LQGVectorEnv(_LQGBase, VectorEnv):
    """``num_envs`` copies of :class:`LQGEnv`, with the same settings, stepped in one call.

    It truncates by itself, and ``horizon`` becomes the smaller of ``horizon`` and ``max_episode_steps``.
    The step after that ignores its actions and returns new starts with no reward (next-step auto-reset).
    """

    metadata = LQGEnv.metadata | {"autoreset_mode": AutoresetMode.NEXT_STEP}

    def __init__(
        self,
        num_envs: int = 1,
        max_episode_steps: int | None = None,
        *,
        horizon: int | None = None,
        gamma: float = 0.95,
        render_mode: str | None = None,
        **settings: Any,
    ) -> None:
        self.num_envs = checks.count("num_envs", num_envs)
        self._set_up(self.num_envs, horizon, gamma, render_mode, settings)
        if max_episode_steps not in (None, -1):  # -1 is Gymnasium's "no limit"
            limit = checks.count("max_episode_steps", max_episode_steps)
            self.horizon = min(limit, self.horizon or limit)
        self._steps, self._ended = np.zeros(self.num_envs, np.int64), np.zeros(self.num_envs, bool)
        self._was_reset = False

    def _make_spaces(self) -> None:
        super()._make_spaces()
        self.single_observation_space, self.single_action_space = self.observation_space, self.action_space
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)

    def _check_reachable(self, horizon: int | None) -> None:
        # Only what make_vec was asked for can clash: no wrapper cuts an edited horizon short.
        asked = self._spec.kwargs if self._spec else {}
        if (asked.get("horizon") or 0) > asked.get("max_episode_steps", -1) > 0:
            super()._check_reachable(asked["horizon"])

    def _restart(self, chosen: np.ndarray) -> None:
        self._states[:, chosen] = self._draw_starts(int(chosen.sum()))
        self._actions[:, chosen], self._rewards[chosen] = 0.0, 0.0
        self._steps[chosen], self._ended[chosen] = 0, False

    def _observations(self) -> np.ndarray:
        return self._states.T.astype(np.float32, order="C")

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._restart(np.asarray((options or {}).get("reset_mask", np.ones(self.num_envs)), dtype=bool))
        self._was_reset = True
        return self._observations(), {}

    def step(self, actions: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        if not self._was_reset:
            raise gym.error.ResetNeeded("Call reset() before step().")
        self._actions[:] = _checked_actions(actions, self._actions.shape[::-1]).T
        self._advance()
        self._steps += 1
        if self._ended.any():
            self._restart(self._ended.copy())
        self._ended = self._steps >= (self._horizon or math.inf)
        return self._observations(), self._rewards.copy(), np.zeros_like(self._ended), self._ended.copy(), {}

    def render(self) -> Any:
        return tuple(map(self._frame, range(self.num_envs))) if self.render_mode else None
