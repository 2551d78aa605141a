"""The planner's gradient, value and Fisher estimates, against the closed forms of an unclipped LQG plant."""

import gymnasium as gym
import numpy as np
import pytest
from scipy import stats

from safepg_gym.core.distributions import Parameters
from safepg_gym.core.episodes import Episodes
from safepg_gym.core.problem import Problem
from safepg_gym.envs.truth import unclipped_gradient, unclipped_return
from safepg_gym.propose import value
from safepg_gym.propose.fisher import Fisher
from safepg_gym.propose.gradient import gradient_sums, score
from safepg_gym.propose.pool import Pool
from safepg_gym.propose.tuning import Tuning

FALSE_ALARM = 1e-4  # of each comparison, over all its numbers
REPEATS, EPISODES, HORIZON, GAMMA = 24, 1_000, 12, 0.9
PLANT = gym.make(
    "LQG-v0",
    A=[[0.7, 0.2], [-0.1, 0.6]],
    B=[[0.8, 0.0], [0.3, 0.6]],
    Q=1.0,
    R=0.3,
    set_point=[0.5, -0.3],
    noise_std=0.2,
    start_bounds=(-1, 2),
    state_bounds=100.0,
    action_bounds=100.0,
).unwrapped.plant
POLICY = Parameters(np.array([[-0.3, 0.1, 0.4], [0.1, -0.2, -0.3]]), np.array([0.5, 0.8]))
PROBLEM, TUNING = Problem(GAMMA, HORIZON, 0.05, None, None, n_inputs=2), Tuning()


def run(policy, rng):
    states, steps = rng.uniform(-1, 2, (EPISODES, 2)), []
    for _ in range(HORIZON):
        features, noise = np.column_stack([states, np.ones(EPISODES)]), rng.standard_normal((EPISODES, 2))
        actions = features @ policy.theta.T + policy.std * noise
        costs = np.sum((states - PLANT.set_point) ** 2, axis=1) + 0.3 * np.sum(actions**2, axis=1)
        steps.append((features.astype(np.float32), noise, -costs))
        states = states @ PLANT.A.T + actions @ PLANT.B.T + 0.2 * rng.standard_normal((EPISODES, 2))
    columns = (np.concatenate(np.stack(each, axis=1)) for each in zip(*steps, strict=True))
    return Episodes(*columns, np.tile(np.arange(HORIZON), EPISODES), np.full(EPISODES, HORIZON))


def fitted(policy, seed):
    """The value function of ``POLICY`` and the scored sample, from episodes of ``policy``."""
    pool = Pool(TUNING)
    pool.add(run(policy, np.random.default_rng(seed)), policy)
    sample = pool.sample(PROBLEM, POLICY)
    function = value.fit(PROBLEM, sample, TUNING)
    return function, score(PROBLEM, POLICY, sample, function(sample.episodes), TUNING)


@pytest.fixture(scope="module")
def fits():
    return [fitted(POLICY, seed) for seed in range(REPEATS)]


def assert_unbiased(estimates, truth, precision):
    """A t-test of each number. It must be sharp enough to show an error of ``precision`` times the truth."""
    errors = stats.sem(estimates, axis=0)
    tolerance = stats.t.isf(FALSE_ALARM / 2 / errors.size, REPEATS - 1) * errors + 1e-9
    assert np.all(np.abs(np.mean(estimates, axis=0) - truth) <= tolerance)
    assert tolerance.max() < precision * np.abs(truth).max()


def true_gradient():
    """In the planner's layout: theta in units of std, then log std."""
    nudged = (
        [unclipped_return(PLANT, *POLICY.moved(0.0, way * nudge)[:2], GAMMA, HORIZON) for way in (1, -1)]
        for nudge in 1e-5 * np.eye(2)
    )
    for_theta = POLICY.std[:, None] * unclipped_gradient(PLANT, *POLICY[:2], GAMMA, HORIZON)
    return np.append(for_theta, [(above - below) / 2e-5 for above, below in nudged])


def gradients(fits):
    return [gradient_sums(scored, True, TUNING).estimate() for _, scored in fits]


def test_the_gradient_is_right_for_each_lambda(fits):
    assert_unbiased([each.means for each in gradients(fits)], true_gradient(), precision=0.1)


def test_an_earlier_policy_s_episodes_give_the_current_one_s_gradient():
    """Capped and decayed weights leave a small bias. With no weights it would be far above the tolerance."""
    earlier = POLICY.moved(0.04, 0.05)
    found = gradients([fitted(earlier, seed) for seed in range(REPEATS)])
    assert_unbiased([each.means[0] for each in found], true_gradient(), precision=0.1)


def test_the_gradient_s_standard_errors_match_its_scatter(fits):
    found, last = gradients(fits), len(TUNING.gae_lambdas) - 1
    scatter = np.var([each.means[last] for each in found], axis=0, ddof=1)
    claimed = np.mean([each.variances(last) for each in found], axis=0)
    ratios = stats.f(REPEATS - 1, REPEATS * (TUNING.groups[1] - 1))
    low, high = ratios.interval(1 - FALSE_ALARM / len(scatter))
    assert np.all((low < scatter / claimed) & (scatter / claimed < high))


@pytest.mark.parametrize("time", [1, 5])
def test_the_value_function_is_right_at_usual_states(fits, time):
    states = np.array([[0.5, 0.0], [1.5, 0.5], [0.0, -1.0], [1.0, -1.0]])
    truth = [
        unclipped_return(PLANT._replace(start_low=each, start_high=each), *POLICY[:2], GAMMA, HORIZON - time)
        for each in states
    ]
    probes = Episodes(states.astype(np.float32), None, None, np.full(len(states), time), None)
    assert_unbiased([function(probes) for function, _ in fits], truth, precision=0.03)


def true_fisher():
    """The discounted mean of φφᵀ, from the closed loop's second moments."""
    loop = np.vstack([np.pad(PLANT.A, ((0, 0), (0, 1))) + PLANT.B @ POLICY.theta, [0, 0, 1]])
    noise = np.pad((PLANT.B * POLICY.std**2) @ PLANT.B.T + 0.2**2 * np.eye(2), (0, 1))
    moments = [np.outer([0.5, 0.5, 1], [0.5, 0.5, 1]) + np.diag([0.75, 0.75, 0])]  # of U(-1, 2)
    for _ in range(HORIZON - 1):
        moments.append(loop @ moments[-1] @ loop.T + noise)
    return np.average(moments, axis=0, weights=GAMMA ** np.arange(HORIZON))


def test_the_fisher_information_is_right_when_risk_plays_no_part(fits):
    fishers = [Fisher.of(scored, 0.0, TUNING) for _, scored in fits]
    assert_unbiased([each.diagonal() for each in fishers], np.diag(true_fisher()), precision=0.03)
    bases = [
        (eigenvalues, np.linalg.inv(axes)) for eigenvalues, axes in (f.eigenbasis(TUNING) for f in fishers)
    ]
    matrices = [inverse.T @ np.diag(eigenvalues) @ inverse for eigenvalues, inverse in bases]
    assert_unbiased(matrices, true_fisher(), precision=0.03)
