"""The range of one step's reward in Gymnasium's own envs, derived from their source in version 1.4.

Actions are taken to lie in the action box. Where the source sets no hard limit, a generous one is
assumed, and the guarantee says so.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from gymnasium.envs.registration import EnvSpec

Range = tuple[float, float]
Term = tuple[float, float, float]  # weight, low, high
Attribute = Callable[[str], Any]


class _Entry(NamedTuple):
    derive: Callable[[Attribute], Range]
    keywords: str = ""  # those that the derivation accounts for, or that cannot move the range
    assumed: str = ""  # what the source does not enforce


def stock_reward_range(spec: EnvSpec, attribute: Attribute) -> Range | None:
    """``(low, high)`` for a stock env before any wrapper, or None if the table cannot vouch for one.

    ``attribute(name)`` reads the live env, so that edits made after its construction count.
    """
    entry = _TABLE.get(_source(spec.entry_point))
    if entry is None or not set(spec.kwargs) <= {*_HARMLESS.split(), *entry.keywords.split()}:
        return None
    is_native_vector = spec.kwargs.get("vectorization_mode") == "vector_entry_point"
    if is_native_vector and _source(spec.vector_entry_point) != "classic_control.cartpole:CartPoleVectorEnv":
        return None
    if spec.kwargs.get("reset_noise_scale", 0) > 0.1:  # a wilder start could break the assumed speeds
        return None
    try:
        low, high = entry.derive(attribute)
    except AttributeError:  # not the source that the entry was derived from
        return None
    return (float(low) + 0.0, float(high) + 0.0) if math.isfinite(high - low) else None


def stock_assumption(spec: EnvSpec) -> str:
    """What the range of an env in the table takes on trust; empty if its source proves it."""
    return _TABLE[_source(spec.entry_point)].assumed


class Total(NamedTuple):
    """The range of the undiscounted return over one horizon."""

    bounds: Range
    horizon: int
    is_assumed: bool = True


def stock_total(spec: EnvSpec) -> Total | None:
    """For an env that was made with the default rewards and dynamics, and has not been edited."""
    is_default = set(spec.kwargs) <= {*_HARMLESS.split(), "continuous", "hardcore"}
    return _TOTALS.get(spec.name) if is_default and _source(spec.entry_point) in _TABLE else None


def _source(entry_point: Any) -> str:
    if isinstance(entry_point, type):
        entry_point = f"{entry_point.__module__}:{entry_point.__qualname__}"
    prefix, _, source = str(entry_point).partition("gymnasium.envs.")
    return "" if prefix else source


def _total(*terms: Term) -> Range:
    """The range of a weighted sum."""
    ends = [sorted((weight * low, weight * high)) for weight, low, high in terms]
    return sum(low for low, _ in ends), sum(high for _, high in ends)


def _cartpole(attribute: Attribute) -> Range:
    # 1 a step and 0 once fallen; or, after Sutton and Barto, 0 a step and -1 for the fall.
    return (-1, 0) if attribute("_sutton_barto_reward") else (0, 1)


def _continuous_mountain_car(attribute: Attribute) -> Range:
    # 100 at the goal, less 0.1 action². The box stays [-1, 1] if the limits are edited inwards.
    return -0.1 * max(1, -attribute("min_action"), attribute("max_action")) ** 2, 100


def _pendulum(attribute: Attribute) -> Range:
    # -(angle² + 0.1 speed² + 0.001 torque²). The first speed is up to 1, whatever max_speed is.
    speed = max(attribute("max_speed"), 1)
    return -(math.pi**2 + 0.1 * speed**2 + 0.001 * attribute("max_torque") ** 2), 0


def _tabular(attribute: Attribute) -> Range:
    # step draws from P[state][action], a list of (probability, next state, reward, terminated).
    rewards = [row[2] for actions in attribute("P").values() for rows in actions.values() for row in rows]
    return min(rewards), max(rewards)


def _blackjack(attribute: Attribute) -> Range:
    # Lose, draw or win. A natural pays 1.5, except under Sutton and Barto's rules.
    return -1, 1.5 if attribute("natural") and not attribute("sab") else 1


# For each runner: assumed limits on its speed backwards and forwards in m/s, and the largest sum of
# squared actions.
_RUNNERS = {
    "ant": (8, 14, 8),
    "half_cheetah": (10, 25, 6),
    "hopper": (7, 8, 3),
    "humanoid": (5, 10, 17 * 0.4**2),
    "swimmer": (6, 6, 2),
    "walker2d": (12, 12, 6),
}


def _runner(robot: str, version: int) -> _Entry:
    """Weighted speed, plus a bonus while healthy, less the costs of control and of contact."""
    backwards, forwards, effort = _RUNNERS[robot]
    can_tumble = robot in ("hopper", "walker2d")  # which is faster than running, if a fall ends nothing

    def derive(attribute: Attribute) -> Range:
        # A negative weight trains the robot to run the other way, which swaps the limits too.
        weight = 1 if (robot, version) == ("ant", 4) else abs(attribute("_forward_reward_weight"))
        if can_tumble and not attribute("_terminate_when_unhealthy"):
            weight *= 2
        terms: list[Term] = [(weight, -backwards, forwards), (-attribute("_ctrl_cost_weight"), 0, effort)]
        if robot not in ("half_cheetah", "swimmer"):
            is_always_paid = version == 4 and attribute("_terminate_when_unhealthy")
            terms.append((attribute("_healthy_reward"), 1 if is_always_paid else 0, 1))
        if robot == "ant" and (version == 5 or attribute("_use_contact_forces")):
            force = max(map(abs, attribute("_contact_force_range")))  # 6 clipped forces on each of 14 bodies
            terms.append((-attribute("_contact_cost_weight"), 0, 6 * 14 * force**2))
        if (robot, version) == ("humanoid", 5):
            terms.append(_clipped_cost(attribute("_contact_cost_weight"), *attribute("_contact_cost_range")))
        return _total(*terms)

    keywords = """forward_reward_weight ctrl_cost_weight healthy_reward terminate_when_unhealthy
        use_contact_forces contact_cost_weight contact_force_range contact_cost_range"""
    return _Entry(derive, keywords if can_tumble else f"{keywords} healthy_z_range", _SPEED)


def _clipped_cost(weight: float, low: float, high: float) -> Term:
    """The term ``-clip(weight * squares, low, high)``, for a sum of squares with no limit."""
    ends = (0, math.copysign(math.inf, weight) if weight else 0)
    return -1, min(max(ends[0], low), high), min(max(ends[1], low), high)


def _standup(control_weight: float, impact: Term) -> Range:
    # 1 + the torso's height (assumed up to 2 m; it stands at 1.3) over the 0.003 s time step, less two costs.
    return _total((1, 1, 1), (1 / 0.003, 0, 2), (-control_weight, 0, 17 * 0.4**2), impact)


def _standup_v5(attribute: Attribute) -> Range:
    impact = _clipped_cost(attribute("_impact_cost_weight"), *attribute("_impact_cost_range"))
    return _standup(attribute("_ctrl_cost_weight"), impact)


def _double_pendulum(bonus: Term) -> Range:
    # The bonus, less 0.01 x² + (y - 2)² for the tip, and a speed penalty assumed under 6. |x| < 2.4 and
    # y ≤ 1.2; the episode ends at y ≤ 1, so y is assumed to stay above 0.
    return _total(bonus, (-0.01, 0, 2.4**2), (-1, 0.8**2, 2**2), (-1, 0, 6))


def _reacher(distance_weight: float, control_weight: float) -> Range:
    # The arm is 0.21 long and the target within 0.2 of its base. Two actions in [-1, 1].
    return _total((-distance_weight, 0, 0.41), (-control_weight, 0, 2))


def _pusher(near_weight: float, distance_weight: float, control_weight: float) -> Range:
    # The arm is 0.82 long: the object is assumed within 2.5 of its tip and 2 of the goal. Seven actions
    # in [-2, 2].
    return _total((-near_weight, 0, 2.5), (-distance_weight, 0, 2), (-control_weight, 0, 7 * 2**2))


def _weighted(derive: Callable[..., Range], keywords: str, assumed: str = "") -> _Entry:
    """An entry whose env keeps each of these keywords in a private attribute."""
    names = [f"_{name}" for name in keywords.split()]
    return _Entry(lambda attribute: derive(*map(attribute, names)), keywords, assumed)


# Drawing, the layout of observations, and what make_vec records in the spec.
_HARMLESS = """render_mode width height camera_id camera_name default_camera_config max_geom visual_options
    exclude_current_positions_from_observation include_cfrc_ext_in_observation include_cinert_in_observation
    include_cvel_in_observation include_qfrc_actuator_in_observation reset_noise_scale
    num_envs vectorization_mode vector_kwargs max_episode_steps"""

_SPEED = "a limit on the robot's speed"
_SHAPING = "a limit on one step's change in the shaping reward"
_TORSO = "a torso that stays below 2 m"
_TIP = "a tip that stays above the rail, and a limit on its speed"
_OBJECT = "an object that stays near the arm and the goal"

_TABLE = {
    "classic_control.cartpole:CartPoleEnv": _Entry(_cartpole, "sutton_barto_reward"),
    # -1 a step, and nothing more once the goal is reached.
    "classic_control.mountain_car:MountainCarEnv": _Entry(lambda _: (-1, 0), "goal_velocity"),
    "classic_control.acrobot:AcrobotEnv": _Entry(lambda _: (-1, 0)),
    "classic_control.continuous_mountain_car:Continuous_MountainCarEnv": _Entry(
        _continuous_mountain_car, "goal_velocity"
    ),
    "classic_control.pendulum:PendulumEnv": _Entry(_pendulum, "g"),
    "toy_text.blackjack:BlackjackEnv": _Entry(_blackjack, "natural sab"),
    "toy_text.cliffwalking:CliffWalkingEnv": _Entry(_tabular, "is_slippery"),
    "toy_text.frozen_lake:FrozenLakeEnv": _Entry(
        _tabular, "desc map_name is_slippery success_rate reward_schedule"
    ),
    "toy_text.taxi:TaxiEnv": _Entry(
        _tabular, "is_rainy rainy_probability fickle_passenger fickle_probability"
    ),
    # ±100 at the end, and before it the change in a potential that charges 100 a unit of speed. Legs that
    # stop a fall earn that at once, about 200 from the starting height; assumed under 350.
    "box2d.lunar_lander:LunarLander": _Entry(
        lambda _: (-100, 350), "continuous gravity enable_wind wind_power turbulence_power", _SHAPING
    ),
    # -100 for a fall. Otherwise 0.087 a unit of speed and 0.1 a unit of spin, assumed under 3 together.
    "box2d.bipedal_walker:BipedalWalker": _Entry(lambda _: (-100, 3), "hardcore", _SHAPING),
    # -100 off the field. A new tile pays 1000 / tiles; assumed 200 tiles or more, and at most 4 a step.
    "box2d.car_racing:CarRacing": _Entry(
        lambda _: (-100, 20),
        "continuous domain_randomize lap_complete_percent verbose",
        "a track of 200 tiles or more, and at most 4 new ones a step",
    ),
    **{
        f"mujoco.{robot}_v{version}:{name}Env": _runner(robot, version)
        for robot, name in zip(
            _RUNNERS, ("Ant", "HalfCheetah", "Hopper", "Humanoid", "Swimmer", "Walker2d"), strict=True
        )
        for version in (4, 5)
    },
    "mujoco.humanoidstandup_v4:HumanoidStandupEnv": _Entry(lambda _: _standup(0.1, (-1, 0, 10)), "", _TORSO),
    "mujoco.humanoidstandup_v5:HumanoidStandupEnv": _Entry(
        _standup_v5, "ctrl_cost_weight impact_cost_weight impact_cost_range", _TORSO
    ),
    # 1 a step; version 5 withholds it from the fall.
    "mujoco.inverted_pendulum_v4:InvertedPendulumEnv": _Entry(lambda _: (0, 1)),
    "mujoco.inverted_pendulum_v5:InvertedPendulumEnv": _Entry(lambda _: (0, 1)),
    "mujoco.inverted_double_pendulum_v4:InvertedDoublePendulumEnv": _Entry(
        lambda _: _double_pendulum((10, 1, 1)), "", _TIP
    ),
    "mujoco.inverted_double_pendulum_v5:InvertedDoublePendulumEnv": _weighted(
        lambda bonus: _double_pendulum((bonus, 0, 1)), "healthy_reward", _TIP
    ),
    "mujoco.pusher_v4:PusherEnv": _Entry(lambda _: _pusher(0.5, 1, 0.1), "", _OBJECT),
    "mujoco.pusher_v5:PusherEnv": _weighted(
        _pusher, "reward_near_weight reward_dist_weight reward_control_weight", _OBJECT
    ),
    "mujoco.reacher_v4:ReacherEnv": _Entry(lambda _: _reacher(1, 1)),
    "mujoco.reacher_v5:ReacherEnv": _weighted(_reacher, "reward_dist_weight reward_control_weight"),
}

# Far tighter than the horizon times a step's range. The assumed ones leave room past what good
# policies earn, and past the worst of random and extreme ones.
_TOTALS = {
    # Hanging still costs 200π², and tests/test_return_ranges.py proves that no torques cost over 2,000.
    "Pendulum": Total((-2_000, 0), 200, is_assumed=False),
    # The shaping telescopes. A lander that flies off or spins pays 100 a unit of distance and of angle.
    "LunarLander": Total((-10_000, 400), 1_000),
    "LunarLanderContinuous": Total((-10_000, 400), 1_000),
    "BipedalWalker": Total((-350, 400), 1_600),
    "BipedalWalkerHardcore": Total((-400, 400), 2_000),
    "CarRacing": Total((-200, 1_000), 1_000),
    "Ant": Total((-5_000, 12_000), 1_000),
    "HalfCheetah": Total((-4_000, 20_000), 1_000),
    "Hopper": Total((-1_000, 6_000), 1_000),
    "Walker2d": Total((-2_000, 10_000), 1_000),
    "Humanoid": Total((-1_000, 15_000), 1_000),
    "Swimmer": Total((-500, 500), 1_000),
    "HumanoidStandup": Total((0, 500_000), 1_000),
    # Only the last step, in which it falls, can lose anything.
    "InvertedDoublePendulum": Total((-11, 9_360), 1_000),
}
