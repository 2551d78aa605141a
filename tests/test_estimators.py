"""REINFORCE and G(PO)MDP: unbiased through every collector, and accurate when streamed."""

import math
from functools import reduce

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from paper_tasks import COLLECTORS, WIDE_PLANT, Stopping
from scipy import stats

from safepg_gym import SafeAdaptivePG
from safepg_gym.core.distributions import Categorical, Gaussian
from safepg_gym.meta import estimators
from safepg_gym.meta.estimators import HIGHEST, LOWEST, MEAN, SQUARES
from safepg_gym.meta.protocol import Chunk, Parameters

FALSE_ALARM = 1e-4
both_estimators = pytest.mark.parametrize("estimator", ["gpomdp", "reinforce"])


def estimates(env, estimator, batches, batch_size, n_jobs=None, **policy):
    """One estimate for each batch, read off steps too small to move the gradient."""
    step_size = 1e-11
    options = {"step_size": step_size, "batch_size": batch_size, "estimator": estimator}
    model = SafeAdaptivePG(
        env,
        meta_optimizer="fixed",
        meta_optimizer_kwargs=options,
        update="gradient",
        policy_kwargs=policy,
        n_jobs=n_jobs,
        seed=0,
    )
    model.learn(total_episodes=batches * batch_size)
    return np.diff([record.theta for record in model.history], axis=0) / step_size


def assert_unbiased(samples, truth, resolution):
    """The test must be sharp enough to see an error of ``resolution`` times the largest component."""
    tolerance = stats.t.isf(FALSE_ALARM / (2 * truth.size), len(samples) - 1) * stats.sem(samples)
    assert np.all(abs(samples.mean(axis=0) - truth) <= tolerance)
    assert tolerance.max() <= resolution * abs(truth).max()


@both_estimators
@pytest.mark.parametrize("theta", [0.0, -1.0])
def test_unbiased_on_the_clipped_task(estimator, theta):
    # At 0, scoring the clipped action would be off by 2.5%.
    env = gym.make("LQG1D-v0")
    samples = estimates(env, estimator, 200, 10_000, theta=[[theta]], bias=False)
    assert_unbiased(samples, env.unwrapped.true_gradient([[theta]]), 0.02 if theta == 0 else 0.06)


@both_estimators
def test_unbiased_on_batches_of_two(estimator):
    # A baseline fitted on the batch that it serves would lose about half of the gradient here.
    env = gym.make("LQG1D-v0", max_episode_steps=3)
    samples = estimates(env, estimator, 8_000, 2, theta=[[0.0]], bias=False)
    assert_unbiased(samples, env.unwrapped.true_gradient([[0.0]], horizon=3), 0.2)


@pytest.mark.parametrize(
    ("collector", "estimator"), [("compiled", "reinforce"), *((name, "gpomdp") for name in COLLECTORS)]
)
def test_unbiased_with_several_features_and_actions(collector, estimator):
    theta, std = [[0.1, 0.2, 0.3], [-0.2, 0.1, -0.1]], [0.8, 1.1]
    env, n_jobs = COLLECTORS[collector](WIDE_PLANT)
    batch_size, resolution = (20_000, 0.03) if collector == "compiled" else (200, 0.25)
    samples = estimates(env, estimator, 80, batch_size, n_jobs, theta=theta, std=std)
    truth = gym.make("LQG-v0", **WIDE_PLANT).unwrapped.true_gradient(theta, std)
    assert_unbiased(samples, truth, resolution)


@both_estimators
@pytest.mark.parametrize("discrete", [False, True], ids=["gaussian", "softmax"])
def test_unbiased_when_episodes_end_early(estimator, discrete):
    # Small batches, so that many chunks are shorter than the horizon.
    theta = np.array([[0.2, -0.3], [-0.1, 0.4]] if discrete else [[-0.3, 0.4]])
    env = Stopping(discrete)
    samples = estimates(env, estimator, 2_000, 4, theta=theta)
    assert_unbiased(samples, env.exact_gradient(theta), 0.2)


@both_estimators
def test_the_baseline_lowers_the_variance(estimator):
    def first_two(seed):
        options = {"step_size": 1e-11, "batch_size": 200, "estimator": estimator}
        model = SafeAdaptivePG(
            "LinearPolicy",
            env,
            meta_optimizer="fixed",
            meta_optimizer_kwargs=options,
            update="gradient",
            seed=seed,
        )
        return np.diff([0, *(record.theta[0, 1] for record in model.learn(total_episodes=400).history)])

    env, runs = gym.make("LQG1D-v0"), 60
    without, with_baseline = np.var([first_two(seed) for seed in range(runs)], axis=0)
    assert without / with_baseline > stats.f.isf(FALSE_ALARM, runs - 1, runs - 1)


def streamed(chunk, cuts, *arguments):
    parts = zip(*(np.split(array, cuts, axis=-1) for array in chunk[:4]), strict=True)
    chunks = (Chunk(*map(np.ascontiguousarray, part)) for part in parts)
    family = Categorical() if arguments[0].std is None else Gaussian()
    return reduce(estimators.merge, (estimators.gradient_sums(family, *arguments, each) for each in chunks))


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.integers(0, 1_000), st.sets(st.integers(1, 29), max_size=5), st.integers(1, 4), st.booleans())
def test_streamed_sums_match_the_textbook_formula(seed, cuts, steps, stepwise):
    rng, episodes, std = np.random.default_rng(seed), 30, np.array([0.5, 2.0])
    features, choices = rng.normal(size=(steps, 3, episodes)), rng.normal(size=(steps, 2, episodes))
    rewards, discounts = rng.normal(size=(steps, episodes)), 0.8 ** np.arange(steps)
    baseline = rng.normal(size=(steps, 2, 3))
    scores = np.einsum("tfn,ton,o->tofn", features, choices, 1 / std).cumsum(axis=0)
    if stepwise:
        samples = np.einsum("tofn,tn,t->ofn", scores, rewards, discounts)
    else:
        baseline[:-1] = 0
        samples = scores[-1] * (discounts @ rewards)
    samples -= np.einsum("tofn,tof->ofn", scores, baseline)

    chunk = Chunk(features, choices, rewards, np.full(episodes, steps))
    sums = streamed(chunk, sorted(cuts), Parameters(np.zeros((2, 3)), std), discounts, baseline, stepwise)
    assert sums.episodes == episodes
    expected = {
        MEAN: np.mean,
        SQUARES: lambda *a, **k: episodes * np.var(*a, **k),
        LOWEST: np.min,
        HIGHEST: np.max,
    }
    for moment, statistic in expected.items():
        np.testing.assert_allclose(sums.moments[moment], statistic(samples, axis=-1), atol=1e-10)


def test_sums_stay_accurate_over_half_a_million_episodes():
    # A mean of 1e8 beside a spread of 1: a raw sum of squares would keep no digit of the variance.
    episodes = 500_000
    samples = 1e8 + np.random.default_rng(0).normal(size=episodes)
    ones = np.ones((1, 1, episodes))
    chunk = Chunk(ones, ones, samples[None], np.ones(episodes, int))
    policy = Parameters(np.zeros((1, 1)), np.ones(1))
    sums = streamed(chunk, range(1_000, episodes, 1_000), policy, np.ones(1), np.zeros((1, 1, 1)), True)
    mean = math.fsum(samples) / episodes
    assert sums.moments[MEAN].item() == pytest.approx(mean, rel=1e-14)
    assert sums.moments[SQUARES].item() == pytest.approx(math.fsum((samples - mean) ** 2), rel=1e-7)
