import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, stats

from safepg_gym.envs import truth
from safepg_gym.envs.lqg import LQGEnv, LQGVectorEnv
from safepg_gym.envs.plants import make_plant

FALSE_ALARM = 1e-5  # of each comparison with rollouts
quick = settings(max_examples=15, deadline=None, derandomize=True, database=None)

SKEWED = {
    "A": 1.1,
    "B": -0.7,
    "Q": 2,
    "R": 0.3,
    "set_point": 0.5,
    "state_bounds": (-1, 3),
    "action_bounds": (-0.5, 1.5),
    "start_bounds": (0, 2),
}
WIDE = {
    "A": [[0.9, 0.3, 0], [-0.2, 0.8, 0.1], [0, 0.1, 1]],
    "B": [[1, 0], [0.5, -1], [0, 0.3]],
    "Q": [[2, 1, 0], [0, 1, 0], [0, 0, 0.5]],
    "R": [[0.5, 0.2], [0.2, 0.3]],
    "set_point": [1, 0, -1],
    "noise_std": [0.1, 0, 0.3],
    "state_bounds": np.inf,
    "action_bounds": (-99, 100),
    "start_bounds": (-1, [1, 2, 3]),
}
WIDE_THETA = np.array([[-0.4, -0.1, 0, 0.2], [0.1, 0.3, -0.5, -0.6]])


@pytest.fixture(scope="module")
def paper():
    return gym.make("LQG1D-v0").unwrapped


def differences(function, theta, step=1e-4):
    nudges = step * np.eye(theta.size).reshape(-1, *theta.shape)
    return np.reshape([function(theta + d) - function(theta - d) for d in nudges], theta.shape) / (2 * step)


# An independent grid solution, good to 1e-4 in the return and 1e-3 in the gradient.
@pytest.mark.parametrize(
    ("theta", "value", "slope"),
    [
        (0, -12.1444, -9.790),
        (-0.1, -11.2777, -7.569),
        (-0.3, -10.1538, -3.869),
        (-0.5, -9.6517, -1.326),
        (-0.6503, -9.5572, 0),
        (-1, -9.9343, 1.961),
    ],
)
def test_the_papers_task(paper, theta, value, slope):
    assert paper.true_return([[theta]]) == pytest.approx(value, abs=1e-4)
    assert paper.true_gradient([[theta]]) == pytest.approx(np.array([[slope]]), abs=1e-3)


@pytest.mark.parametrize(
    ("task", "theta", "std"),
    [
        (SKEWED, [[0.8, -0.6]], 0.5),
        (SKEWED, [[-0.3, 0.1]], 2),
        (SKEWED | {"noise_std": 0.4}, [[1.5, -1]], 0),
        (SKEWED | {"noise_std": 0.05, "start_bounds": (1, 1)}, [[2.5, 0]], 0.1),
        (SKEWED | {"A": 1.4, "start_bounds": None}, [[0.6, 0.4]], 1),  # too unstable to recover from 2.6 on
        (SKEWED | {"B": 0, "noise_std": 3}, [[1, 0]], 1),
        (SKEWED | {"state_bounds": 1e6}, [[0.8, -0.6]], 0.5),
        (WIDE, WIDE_THETA, [0.5, 0.2]),
    ],
)
def test_the_return_is_the_mean_of_rollouts(task, theta, std):
    count, rng = 100_000, np.random.default_rng(1)
    envs = LQGVectorEnv(count, horizon=12, gamma=0.9, **task)
    states, returns = envs.reset(seed=0)[0], 0
    for step in range(12):
        means = np.mean(envs.action_bounds, axis=0) + np.c_[states, np.ones(count)] @ np.transpose(theta)
        states, rewards, *_ = envs.step(rng.normal(means, std))
        returns += 0.9**step * rewards
    tolerance = stats.norm.isf(FALSE_ALARM / 2) * stats.sem(returns)
    assert envs.true_return(theta, std) == pytest.approx(returns.mean(), abs=tolerance)


@pytest.mark.parametrize("theta", [1, 0.1, 0, -0.6, -1.7, -2.2, -3])
def test_a_policy_with_little_or_no_noise(paper, theta):
    states, total = np.linspace(-2, 2, 200_001)[:-1] + 1e-5, 0  # the midpoint rule over all starts
    for step in range(20):
        actions = np.clip(theta * states + 0.1, -2, 2)
        total -= 0.9**step * np.mean(states**2 + actions**2) / 2
        states = np.clip(states + actions, -2, 2)
    assert paper.true_return([theta, 0.1], std=0) == pytest.approx(total, abs=1e-5)
    assert paper.true_return([theta, 0.1], std=1e-7) == pytest.approx(total, abs=1e-4)


@quick
@given(st.floats(-1.5, -0.2), st.floats(-1, 1), st.floats(0, 2), st.sampled_from([0, 0.3]))
def test_the_two_methods_agree_where_nothing_is_clipped(gain, intercept, std, noise_std):
    plant = make_plant(1, 1, 1, 0.5, 0.5, noise_std, state_bounds=60, action_bounds=90, start_bounds=(-1, 2))
    arguments = (plant, [[gain, intercept]], std, 0.9, 10)
    assert truth.true_return(*arguments) == pytest.approx(truth.unclipped_return(*arguments), rel=1e-6)
    assert truth.true_gradient(*arguments) == pytest.approx(truth.unclipped_gradient(*arguments), abs=1e-3)


@quick
@given(st.floats(-1.5, 0.5), st.floats(0.3, 2), st.sampled_from([1e-3, 1e3]))
def test_units_do_not_matter(paper, gain, std, unit):
    scaled = make_plant(1, 1, 0.5 / unit**2, 0.5 / unit**2, state_bounds=2 * unit, action_bounds=2 * unit)
    arguments = (scaled, gain, std * unit, 0.9, 20)
    assert truth.true_return(*arguments) == pytest.approx(paper.true_return(gain, std), abs=1e-4)
    assert truth.true_gradient(*arguments) == pytest.approx(paper.true_gradient(gain, std), abs=1e-3)


@pytest.mark.parametrize("horizon", [1, 9, None])
@pytest.mark.parametrize("theta", [WIDE_THETA, WIDE_THETA[:, :3]])
def test_the_closed_form_gradient(theta, horizon):
    plant, rest = make_plant(**WIDE), ([0.5, 0.2], 0.9, horizon)
    expected = differences(lambda theta: truth.unclipped_return(plant, theta, *rest), theta, 1e-6)
    np.testing.assert_allclose(
        truth.unclipped_gradient(plant, theta, *rest), expected, atol=1e-5, strict=True
    )


def test_the_clipped_gradient_with_an_intercept():
    env, theta = LQGEnv(**SKEWED, noise_std=0.2, horizon=12), np.array([[0.8, -0.6]])
    expected = differences(lambda theta: env.true_return(theta, 0.5), theta, 1e-3)
    np.testing.assert_allclose(env.true_gradient(theta, 0.5), expected, atol=1e-3, strict=True)


@pytest.mark.parametrize("theta", [0, -0.3, -1.2])
def test_the_curve_that_the_paper_plots(paper, theta):
    cost_to_go = 0.5 * (1 + theta**2) / (1 - 0.9 * (1 + theta) ** 2)
    by_hand = -4 / 3 * cost_to_go - (0.5 + 0.9 * cost_to_go) / (1 - 0.9)
    assert truth.unclipped_return(paper.plant, theta, 1, 0.9, None) == pytest.approx(by_hand)


def test_no_horizon_is_the_limit_of_long_ones(paper):
    wide = (make_plant(**WIDE), WIDE_THETA, 1, 0.9)
    assert truth.unclipped_return(*wide, None) == pytest.approx(truth.unclipped_return(*wide, 400))
    assert truth.true_return(paper.plant, 0, 1, 0.9, None) == pytest.approx(paper.true_return(0, horizon=400))


def test_the_optimal_gain(paper):
    peak = optimize.minimize_scalar(
        lambda theta: -truth.unclipped_return(paper.plant, theta, 1, 0.9, None), bounds=(-1, 0)
    )
    assert truth.optimal_gain(paper.plant, 0.9).item() == pytest.approx(peak.x, abs=1e-4)
    plant = make_plant(**WIDE | {"set_point": 0, "action_bounds": 1})
    assert truth.unclipped_gradient(plant, truth.optimal_gain(plant, 0.9), 1, 0.9, None) == pytest.approx(
        0, abs=1e-8
    )
    with pytest.raises(ValueError, match="unstable mode"):
        truth.optimal_gain(make_plant(A=2, B=0), 0.9)


def test_defaults_come_from_the_env(paper):
    short = gym.make("LQG1D-v0", horizon=5, gamma=0.5).unwrapped
    assert short.true_return(0) == paper.true_return(0, gamma=0.5, horizon=5) != paper.true_return(0)
    longer = gym.make_vec("LQG1D-v0", max_episode_steps=50)
    assert longer.true_return(0) == paper.true_return(0, horizon=50)


def test_with_no_noise_bounds_that_are_never_reached_do_not_matter():
    env = LQGEnv(A=0.5, B=np.eye(2), horizon=3, gamma=1)
    assert env.true_return(np.zeros((2, 2)), std=0) == pytest.approx(-2 * 4 / 3 * (1 + 1 / 4 + 1 / 16))


@pytest.mark.parametrize(
    "changes", [{"action_bounds": 6}, {"state_bounds": 8}, {"action_bounds": (-1e3, 1e3), "A": 3}], ids=str
)
def test_clipping_that_may_matter_is_never_ignored(changes):
    env = LQGEnv(**WIDE | changes, horizon=12)
    for method in (env.true_return, env.true_gradient):
        with pytest.raises(ValueError, match="may reach the state or action bounds"):
            method(WIDE_THETA)


@pytest.mark.parametrize(
    ("name", "value"),
    [("theta", [1, 2, 3]), ("theta", np.nan), ("std", -1), ("std", [1, 1]), ("gamma", 2), ("horizon", 0)],
)
def test_bad_arguments_are_refused_by_name(paper, name, value):
    with pytest.raises(ValueError, match=f"^{name} "):
        paper.true_return(**{"theta": 0, name: value})


def test_endless_sums_that_diverge_are_refused(paper):
    with pytest.raises(ValueError, match="diverges"):
        truth.unclipped_return(paper.plant, 0.5, 1, 0.9, None)
    with pytest.raises(ValueError, match="Give a horizon"):
        truth.true_return(paper.plant, 0, 1, 1, None)
