import dataclasses
import math
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.classic_control import PendulumEnv
from gymnasium.envs.registration import find_highest_version

from safepg_gym.envs.reward_ranges import stock_reward_range

pytestmark = pytest.mark.filterwarnings("ignore:.*out of date")

FAMILIES = tuple(f"gymnasium.envs.{name}." for name in ("classic_control", "toy_text", "box2d", "mujoco"))
STOCK_IDS = [spec.id for spec in gym.registry.values() if str(spec.entry_point).startswith(FAMILIES)]
TAXI, CLIFF = (f"{name}-v{find_highest_version(None, name)}" for name in ("Taxi", "CliffWalking"))
VARIANTS = [
    ("CartPole-v1", {"sutton_barto_reward": True}),
    ("FrozenLake-v1", {"reward_schedule": (10, -5, -1)}),
    (TAXI, {"is_rainy": True}),
    ("Blackjack-v1", {"natural": True, "sab": False}),
    ("LunarLander-v3", {"enable_wind": True}),
    ("HalfCheetah-v5", {"forward_reward_weight": -30, "ctrl_cost_weight": 100}),
    ("Hopper-v4", {"healthy_reward": 50, "terminate_when_unhealthy": False}),
    ("Ant-v4", {"use_contact_forces": True, "contact_cost_weight": 10}),
    ("Ant-v5", {"contact_force_range": (-100, 100)}),
    ("Humanoid-v5", {"contact_cost_weight": 1, "contact_cost_range": (30, 200)}),
    ("HumanoidStandup-v5", {"ctrl_cost_weight": 500}),
    ("InvertedDoublePendulum-v5", {"healthy_reward": -40}),
    ("Pusher-v5", {"reward_near_weight": 50}),
    ("Reacher-v5", {"reward_dist_weight": 100}),
]


@pytest.fixture(autouse=True)
def _keep_mujocos_log_out_of_the_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make(env_id, keywords):
    if gym.__version__.startswith("1.1.") and keywords.keys() & {"reward_schedule", "is_rainy"}:
        pytest.skip("Gymnasium 1.1 lacks this keyword")
    try:
        return gym.make(env_id, **keywords)
    except (ImportError, gym.error.DependencyNotInstalled) as error:  # Pusher-v4 needs MuJoCo 2
        pytest.skip(str(error))


def range_of(env):
    return stock_reward_range(env.spec, lambda name: getattr(env.unwrapped, name))


def rough_rewards(env, steps):
    """Rewards under random actions and corners of the action box, each held for a while."""
    rng, space, rewards = np.random.default_rng(0), env.action_space, []
    space.seed(0)
    env.reset(seed=0)
    while len(rewards) < steps:
        action = space.sample()
        if isinstance(space, gym.spaces.Box) and rng.random() < 0.7:
            action = np.where(rng.random(space.shape) < 0.5, space.low, space.high)
        for _ in range(rng.choice([1, 4, 20])):
            _, reward, terminated, truncated, _ = env.step(action)
            rewards.append(float(reward))
            if terminated or truncated:
                env.reset()
    return np.array(rewards)


@pytest.mark.parametrize(("env_id", "keywords"), [(env_id, {}) for env_id in STOCK_IDS] + VARIANTS, ids=str)
def test_rewards_stay_in_range(env_id, keywords):
    env = make(env_id, keywords)
    low, high = range_of(env)
    rewards = rough_rewards(env, 15 if "CarRacing" in env_id else 250)
    rounding = 1e-6 * (high - low)
    assert low - rounding <= rewards.min() <= rewards.max() <= high + rounding


@pytest.mark.parametrize("env_id", ["Pusher", "Reacher", "HumanoidStandup"])
def test_constants_of_version_4_are_the_defaults_of_version_5(env_id):
    pytest.importorskip("mujoco")
    assert stock_reward_range(gym.spec(f"{env_id}-v4"), None) == range_of(gym.make(f"{env_id}-v5"))


@pytest.mark.parametrize(
    ("env_id", "keywords"),
    [(TAXI, {}), (CLIFF, {}), *VARIANTS[:2], VARIANTS[3]],
    ids=str,
)
def test_small_ranges_are_attained(env_id, keywords):
    env = make(env_id, keywords)
    rewards = rough_rewards(env, 5000)
    low, high = range_of(env)
    assert rewards.min() == low
    assert rewards.max() == high or env_id in (TAXI, "FrozenLake-v1")  # too hard to win by chance


@pytest.mark.parametrize("max_speed", [8, 20])
def test_pendulum_is_tight_and_follows_edits(max_speed):
    env = gym.make("Pendulum-v1")
    env.reset(seed=0)
    env.unwrapped.max_speed = max_speed
    env.unwrapped.state = np.array([math.pi, max_speed])
    assert range_of(env) == pytest.approx((env.step(env.action_space.high)[1], 0))


def test_an_edited_weight_counts():
    pytest.importorskip("mujoco")
    env = gym.make("Swimmer-v5")
    stock_low, _ = range_of(env)
    env.unwrapped._ctrl_cost_weight = 100
    assert range_of(env)[0] <= rough_rewards(env, 100).min() < stock_low


@pytest.mark.parametrize(
    "changes",
    [
        {"entry_point": "my_envs:PendulumEnv"},
        {"entry_point": "my.gymnasium.envs.classic_control.pendulum:PendulumEnv"},
        {"entry_point": type("PendulumEnv", (PendulumEnv,), {})},
        {"entry_point": None},
        {"kwargs": {"reward_scale": 2}},
        {"kwargs": {"wrappers": [abs]}},
        {"kwargs": {"vectorization_mode": "vector_entry_point"}, "vector_entry_point": "my_envs:Pendulums"},
    ],
)
def test_a_stock_id_alone_is_not_trusted(changes):
    spec = dataclasses.replace(gym.spec("Pendulum-v1"), **changes)
    assert stock_reward_range(spec, PendulumEnv().__getattribute__) is None


@pytest.mark.parametrize(
    "keywords", [{"frame_skip": 1}, {"reset_noise_scale": 0.5}, {"contact_cost_range": (0, math.inf)}]
)
def test_settings_with_no_known_range(keywords):
    pytest.importorskip("mujoco")
    assert range_of(gym.make("Humanoid-v5", **keywords)) is None


def test_a_missing_attribute_gives_no_range():
    assert stock_reward_range(gym.spec("Pendulum-v1"), object().__getattribute__) is None


def test_a_stock_class_under_another_id():
    env = gym.make(gym.envs.registration.EnvSpec("Mine-v0", PendulumEnv))
    assert range_of(env) == range_of(gym.make("Pendulum-v1")) is not None


def test_native_vector_cartpole():
    assert range_of(gym.make_vec("CartPole-v1", 2, sutton_barto_reward=True)) == (-1, 0)


def test_nothing_heavy_is_imported():
    script = (
        "import sys, safepg_gym.envs.reward_ranges, gymnasium; gymnasium.spec('LQG1D-v0');"
        "print({'mujoco', 'Box2D', 'torch', 'numba'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"
