import copy
import doctest
import pickle

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from stable_baselines3.common.env_checker import check_env as check_sb3_env

from safepg_gym.envs import lqg
from safepg_gym.envs.lqg import LQGEnv, LQGVectorEnv

FALSE_ALARM = 1e-4
IDS = ["LQG1D-v0", "LQG-v0"]
quick = settings(max_examples=25, deadline=None, derandomize=True, database=None)


def random_task(rng, n, m, diagonal=False):
    Q, R = (root.T @ root for root in (rng.normal(size=(n, n)), rng.normal(size=(m, m))))
    state_low, action_low = rng.normal(size=n), rng.normal(size=m)
    return {
        "A": rng.normal(size=(n, n)),
        "B": rng.normal(size=(n, m)),
        "Q": np.diag(Q) if diagonal else Q,
        "R": np.diag(R) if diagonal else R,
        "set_point": rng.normal(size=n),
        "state_bounds": (state_low, state_low + rng.uniform(0.5, 3, n)),
        "action_bounds": (action_low, action_low + rng.uniform(0.5, 3, m)),
    }


def reward_at(env, state, action):
    env.state = state
    return env.step(action)[1]


def episode_length(env):
    env.reset(seed=0)
    return next(step for step in range(1, 500) if np.all(env.step(env.action_space.sample())[3]))


@pytest.mark.filterwarnings("ignore:.*symmetric and normalized")
@pytest.mark.parametrize("env_id", IDS)
def test_both_checkers_pass(env_id):
    check_env(gym.make(env_id, render_mode="rgb_array").unwrapped)
    check_sb3_env(gym.make(env_id, render_mode="rgb_array"), skip_render_check=False)


def test_the_manual_runs():
    assert doctest.testmod(lqg) == (0, 4)


def test_the_papers_task_by_hand():
    env = gym.make("LQG1D-v0").unwrapped
    env.state = 1.0
    assert env.step([-0.5])[:3] == ([0.5], -0.625, False)
    assert env.step([7.0])[:3] == ([2.0], -2.125, False)  # both clips
    assert (env.reward_range, env.gamma, env.horizon) == ((-4, 0), 0.9, None)


@quick
@given(st.integers(0, 2**32), st.integers(1, 7), st.integers(1, 6))
def test_a_step_follows_the_formulas_and_stays_in_range(seed, n, m):
    rng = np.random.default_rng(seed)
    task = random_task(rng, n, m)
    env = LQGEnv(**task)
    env.reset(seed=seed)
    for action in 2 * rng.normal(size=(10, m)):
        state, kept = env.state, action.copy()
        push, error = np.clip(action, *task["action_bounds"]), state - task["set_point"]
        observation, reward, *_ = env.step(action)
        assert reward == pytest.approx(-error @ task["Q"] @ error - push @ task["R"] @ push)
        assert env.state == pytest.approx(
            np.clip(task["A"] @ state + task["B"] @ push, *task["state_bounds"])
        )
        assert observation in env.observation_space
        assert env.reward_range[0] - 1e-9 <= reward <= env.reward_range[1] + 1e-9
        assert np.array_equal(action, kept)


@quick
@given(st.integers(0, 2**32))
def test_the_range_is_attained_for_diagonal_costs(seed):
    env = LQGEnv(**random_task(np.random.default_rng(seed), 2, 1, diagonal=True))
    (low, high), limits = env.state_bounds, env.action_bounds
    worst = min(
        reward_at(env, (x, y), u) for x in (low[0], high[0]) for y in (low[1], high[1]) for u in limits
    )
    assert env.reward_range == pytest.approx((worst, reward_at(env, env.set_point.clip(low, high), [0.0])))


def test_unbounded_states():
    env = LQGEnv(state_bounds=([-np.inf, 5], np.inf))
    assert env.reward_range == (-np.inf, -25)
    assert env.reset(seed=0)[0] in env.observation_space
    assert LQGEnv(state_bounds=(-1, [1, np.inf]), Q=[1, 0], R=1).reward_range == (-2, 0)


def test_starts_are_uniform_and_noise_is_gaussian():
    envs = LQGVectorEnv(
        4000, A=0, B=[0, 0], noise_std=[0.5, 0], state_bounds=9, start_bounds=([1, 0], [3, 0])
    )
    starts, states = envs.reset(seed=0)[0], envs.step(np.zeros((4000, 1)))[0]
    assert stats.kstest(starts[:, 0], stats.uniform(1, 2).cdf).pvalue > FALSE_ALARM
    assert stats.kstest(states[:, 0], stats.norm(0, 0.5).cdf).pvalue > FALSE_ALARM
    assert not starts[:, 1].any()
    assert not states[:, 1].any()


@pytest.mark.parametrize("make", [gym.make, gym.make_vec])
@pytest.mark.parametrize(
    ("env_id", "keywords", "length"),
    [
        ("LQG1D-v0", {}, 20),
        ("LQG1D-v0", {"max_episode_steps": 50}, 50),
        ("LQG1D-v0", {"horizon": 7}, 7),
        ("LQG-v0", {}, 50),
        ("LQG-v0", {"horizon": 120}, 120),
        ("LQG-v0", {"max_episode_steps": 7}, 7),
        ("LQG-v0", {"horizon": None, "max_episode_steps": 120}, 120),
    ],
)
def test_episode_length(make, env_id, keywords, length):
    env = make(env_id, **keywords)
    assert episode_length(env) == episode_length(env) == length


@pytest.mark.parametrize("make", [gym.make, gym.make_vec])
def test_a_horizon_that_the_time_limit_would_cut_is_refused(make):
    with pytest.raises(ValueError, match="max_episode_steps=50"):
        make("LQG1D-v0", horizon=50)


def test_editing_the_horizon():
    env, envs = gym.make("LQG1D-v0"), gym.make_vec("LQG1D-v0")
    with pytest.raises(ValueError, match="max_episode_steps=50"):
        env.unwrapped.horizon = 50
    envs.horizon = 50  # no wrapper stands in its way
    assert episode_length(envs) == 50


def test_the_vector_env_matches_gymnasiums_own_vectoriser():
    task = random_task(np.random.default_rng(0), 3, 2) | {"horizon": 4}
    task["start_bounds"] = (task["state_bounds"][0],) * 2  # the two draw their starts differently
    native, synced = (gym.make_vec("LQG-v0", 5, mode, **task) for mode in (None, "sync"))
    assert type(native) is LQGVectorEnv
    assert (native.observation_space, native.action_space) == (synced.observation_space, synced.action_space)
    np.testing.assert_array_equal(native.reset(seed=0)[0], synced.reset(seed=0)[0])
    for step, actions in enumerate(np.random.default_rng(1).normal(size=(14, 5, 2))):
        for ours, theirs in zip(native.step(actions)[:4], synced.step(actions)[:4], strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-6, strict=True)
        if step == 6:
            for envs in (native, synced):
                envs.reset(options={"reset_mask": np.arange(5) < 2})


@pytest.mark.parametrize(
    "clone", [lambda env: env, copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))]
)
def test_edits_take_effect_everywhere(clone):
    env = clone(gym.make("LQG1D-v0")).unwrapped
    weights = env.Q
    env.A = 0.5
    weights[0, 0] = 2
    env.action_bounds = 1
    env.state = 1.0
    assert env.step([-3.0])[:2] == ([-0.5], -2.5)
    assert (env.plant.A, env.plant.Q, env.reward_range, env.action_space.high) == (0.5, 2, (-8.5, 0), 1)
    env.state_bounds = 0.25
    assert (env.plant.start_high, env.observation_space.high) == (0.25, 0.25)


def test_the_callers_arrays_are_copied():
    A = np.eye(2)
    env = LQGEnv(A=A)
    env.A[0, 0] = 3
    assert A[0, 0] == 1


def test_bad_edits_are_refused():
    env = LQGEnv()
    with pytest.raises(ValueError, match="shape"):
        env.A = np.eye(3)
    assert env.plant.A.shape == (2, 2)
    env.Q[0, 0] = -1
    with pytest.raises(ValueError, match="Q must be positive semidefinite"):
        _ = env.reward_range


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("A", np.ones((2, 3))),
        ("A", [[1, 2], [3]]),
        ("A", np.nan),
        ("A", "eye"),
        ("A", np.eye(1025)),
        ("B", np.ones((3, 1))),
        ("B", [1j, 0]),
        ("Q", [[1, 2], [2, 1]]),
        ("R", -1),
        ("R", np.eye(2)),
        ("set_point", [1, 2, 3]),
        ("noise_std", -0.1),
        ("state_bounds", 0),
        ("state_bounds", (1, -1)),
        ("state_bounds", (np.nan, 1)),
        ("state_bounds", [1, 2, 3]),
        ("action_bounds", np.inf),
        ("action_bounds", 1e300),
        ("action_bounds", None),
        ("start_bounds", 3),
        ("gamma", 1.5),
        ("gamma", np.nan),
        ("horizon", 0),
        ("horizon", 2.5),
        ("render_mode", "ansi"),
    ],
)
def test_bad_settings_are_refused_by_name(name, value):
    with pytest.raises(ValueError, match=rf"^{name} .*, got .*\. \w"):
        LQGEnv(**{name: value})


def test_a_misspelt_setting_is_refused():
    with pytest.raises(TypeError, match="setpoint"):
        gym.make("LQG-v0", setpoint=1)


@pytest.mark.parametrize("action", [np.array([np.nan]), [np.nan], np.zeros(2), np.zeros((3, 1)), None, "up"])
@pytest.mark.parametrize("make", [LQGEnv, LQGVectorEnv])
def test_a_bad_action_is_refused_and_changes_nothing(make, action):
    env, twin = make(), make()
    env.reset(seed=0)
    twin.reset(seed=0)
    with pytest.raises(ValueError, match=r"^action "):
        env.step(action)
    good = np.ones(env.action_space.shape)
    np.testing.assert_array_equal(env.step(good)[0], twin.step(good)[0])


@pytest.mark.parametrize("state_bounds", [2, np.inf])
def test_the_picture_follows_the_state(state_bounds):
    env = LQGEnv(A=1, B=1, state_bounds=state_bounds, render_mode="rgb_array")
    positions = []
    for env.state in (-1, 0, 1):
        frame = env.render().astype(int)
        positions.append(np.nonzero(frame[..., 2] > frame[..., 0])[1].mean())  # the blue pixels
    assert positions[0] < positions[1] < positions[2]
    assert len(LQGVectorEnv(3, render_mode="rgb_array").render()) == 3
