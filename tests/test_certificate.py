"""The gain sample X: its mean is J(candidate) - J(current), and it never goes below its floor."""

import itertools

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, special, stats

from safepg_gym import SafeAdaptivePG
from safepg_gym.certify.samples import Schedule, excess, gain_samples
from safepg_gym.core.distributions import ratios, scale_hedge
from safepg_gym.core.episodes import Episodes, flatten
from safepg_gym.meta.protocol import Parameters, Problem
from safepg_gym.rollouts.compiled import simulate

FALSE_ALARM = 1e-5  # of each comparison with a sampled mean

VALUE_FUNCTIONS = {
    "zero": lambda steps: np.zeros(len(steps.times)),
    "fair": lambda steps: -3 - 2 * steps.features[:, 0] ** 2,
    "wild": lambda steps: 1e3 * np.sin(1e3 * steps.features[:, 0] + steps.times),
    "broken": lambda steps: np.array([np.nan, np.inf, -np.inf])[steps.times % 3],
}


def samples_of(problem, current, candidate, steps, value, floor_in_spans):
    schedule = Schedule(problem)
    moved = ratios(current, candidate, steps.features, steps.choices)
    floor = floor_in_spans * schedule.span
    with np.errstate(invalid="ignore"):  # an infinite value meets a discount of 0
        payments = schedule.payments(steps, value(steps))
    return gain_samples(moved, payments, steps.lengths, floor), floor


def gaussian(gain, intercept, std):
    return Parameters(np.array([[gain, intercept]]), np.array([std]))


@pytest.fixture(scope="module")
def lqg():
    env, rng, current = gym.make("LQG1D-v0"), np.random.default_rng(0), gaussian(-0.1, 0.05, 0.9)
    randomness = rng.random((1, 100_000)), rng.standard_normal((20, 1, 100_000))
    head = SafeAdaptivePG(env).policy.head
    return env.unwrapped, current, flatten(simulate(env.unwrapped.plant, head, current, *randomness))


@pytest.mark.parametrize("value", VALUE_FUNCTIONS)
@pytest.mark.parametrize(
    "candidate",
    [
        gaussian(-0.2, 0.05, 0.9),
        gaussian(-0.1, 0.2, 0.9),
        gaussian(-0.1, 0.05, 0.78),
        gaussian(-0.05, 0.1, 0.98),
    ],
    ids=["gain", "intercept", "smaller std", "all, and worse"],
)
@pytest.mark.parametrize(
    ("return_range", "floor_in_spans"), [(None, 1.1), (None, 4.0), ((-35.1, -0.01), 1.5)]
)
def test_mean_and_floor_on_lqg(lqg, candidate, value, return_range, floor_in_spans):
    env, current, steps = lqg
    problem = Problem(0.9, 20, 0.05, None if return_range else (-4.0, 0.0), return_range)
    samples, floor = samples_of(problem, current, candidate, steps, VALUE_FUNCTIONS[value], floor_in_spans)
    truth = env.true_return(*candidate) - env.true_return(*current)
    margin = stats.norm.isf(FALSE_ALARM / 2) * stats.sem(samples)
    assert margin < 0.7 * abs(truth)  # so that a mean of zero would fail
    assert samples.mean() == pytest.approx(truth, abs=margin)
    assert samples.min() >= -floor


def every_episode(rng, horizon, actions):
    """Each history of actions has features, a reward and perhaps an end of its own: nothing is Markov."""

    def grow(past):
        features = rng.normal(size=2)
        for action in range(actions):
            episode = [
                *past,
                (features, np.eye(actions)[action], rng.choice([-2.0, 1.0, rng.uniform(-2, 1)])),
            ]
            yield from [episode] if len(episode) == horizon or rng.random() < 0.3 else grow(episode)

    episodes = list(grow([]))
    lengths = np.array([len(episode) for episode in episodes])
    columns = map(np.array, zip(*itertools.chain(*episodes), strict=True))
    return Episodes(*columns, np.concatenate([np.arange(length) for length in lengths]), lengths)


@given(
    seed=st.integers(0, 10**6),
    gamma=st.sampled_from([0.0, 0.5, 0.95, 1.0]),
    step=st.sampled_from([0.0, 1e-9, 0.3, 2.0]),
    floor_in_spans=st.sampled_from([1.0, 1.1, 3.0]),
    value=st.sampled_from(list(VALUE_FUNCTIONS)),
    pays_at_end=st.booleans(),
)
def test_mean_is_exact_for_a_softmax_over_every_episode(
    seed, gamma, step, floor_in_spans, value, pays_at_end
):
    rng = np.random.default_rng(seed)
    steps, theta = every_episode(rng, horizon=4, actions=3), rng.normal(size=(3, 2))
    current, candidate = Parameters(theta, None), Parameters(theta + step * rng.normal(size=(3, 2)), None)

    def chances(policy):
        each_step = np.sum(special.softmax(steps.features @ policy.theta.T, axis=1) * steps.choices, axis=1)
        return np.multiply.reduceat(each_step, steps.starts)

    returns = steps.episode_sums(gamma**steps.times * steps.rewards)
    ranges = (None, (returns.min(), returns.max() + 1e-3)) if pays_at_end else ((-2.0, 1.0), None)
    problem = Problem(gamma, 4, 0.05, *ranges)
    samples, floor = samples_of(problem, current, candidate, steps, VALUE_FUNCTIONS[value], floor_in_spans)
    assert chances(current).sum() == pytest.approx(1)
    assert chances(current) @ samples == pytest.approx(
        (chances(candidate) - chances(current)) @ returns, abs=1e-9
    )
    assert samples.min() >= -floor


@pytest.mark.parametrize("shift", [0.0, 1e-6, 0.3, -1.5])
@pytest.mark.parametrize("scale", [0.5, 1.0, 1.15])
@pytest.mark.parametrize("value", [-3.0, 0.0])
def test_mean_is_exact_for_a_gaussian_whose_action_may_end_the_episode(shift, scale, value):
    """Two steps, by quadrature. A first action above 0.5 ends the episode with the lowest reward."""
    nodes = np.arange(-9, 9, 0.02) + 0.01
    first, second = (each.ravel() for each in np.meshgrid(nodes, nodes, indexing="ij"))
    is_taken = np.column_stack([np.ones(len(first), bool), first <= 0.5])
    rewards = np.column_stack([np.where(first > 0.5, -2, np.cos(first)), np.sin(first + second)])
    times = np.tile([0, 1], (len(first), 1))[is_taken]
    choices = np.column_stack([first, second])[is_taken][:, None]
    steps = Episodes(np.ones((len(times), 2)), choices, rewards[is_taken], times, is_taken.sum(axis=1))
    samples, floor = samples_of(
        Problem(1.0, 2, 0.05, (-2.0, 1.0), None),
        gaussian(0, 0, 1.0),
        gaussian(0, shift, scale),
        steps,
        lambda steps: np.full(len(steps.times), value),
        1.2,
    )
    old, new = (
        0.02**2 * policy.pdf(first) * policy.pdf(second)
        for policy in (stats.norm(), stats.norm(shift, scale))
    )
    assert old @ samples == pytest.approx((new - old) @ np.sum(rewards * is_taken, axis=1), abs=2e-4)
    assert samples.min() >= -floor


@given(
    seed=st.integers(0, 10**6),
    step=st.sampled_from([0.0, 1e-300, 1e-8, 1.0, 50.0, 1e8]),
    scale=st.sampled_from([1e-3, 0.7, 1.0, 1.5, 30.0]),
    floor_in_spans=st.sampled_from([1.0, 1.03, 8.0]),
    value=st.sampled_from(list(VALUE_FUNCTIONS)),
)
def test_extreme_steps_give_finite_samples_above_the_floor(seed, step, scale, floor_in_spans, value):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(1, 301, 20)
    times = np.concatenate([np.arange(length) for length in lengths])
    steps = Episodes(
        *rng.normal(size=(2, len(times), 2)), rng.choice([-1.0, 3.0], len(times)), times, lengths
    )
    current = Parameters(np.zeros((2, 2)), np.ones(2))
    candidate = Parameters(step * rng.normal(size=(2, 2)), np.array([scale, 1.0]))
    problem = Problem(0.999, 300, 0.05, (-1.0, 3.0), None)
    samples, floor = samples_of(problem, current, candidate, steps, VALUE_FUNCTIONS[value], floor_in_spans)
    assert np.isfinite(samples).all()
    assert samples.min() >= -floor


@given(shift=st.floats(0.01, 4), cap=st.floats(1, 1e3))
def test_excess_matches_integration_and_its_bound(shift, cap):
    start = shift / 2 + np.log(cap) / shift
    truth, _ = integrate.quad(
        lambda z: stats.norm.pdf(z - shift) - cap * stats.norm.pdf(z), start, start + 15
    )
    assert excess(shift, cap) == pytest.approx(truth, abs=1e-8)
    assert excess(shift, cap) <= shift / np.sqrt(2 * np.pi)


@given(scale=st.floats(0.2, 5))
def test_the_hedge_for_std_has_mean_zero_and_keeps_its_ceiling(scale):
    nodes = np.linspace(-10, 10, 200_001)
    hedge, ceiling = scale_hedge(scale, nodes)
    assert integrate.simpson(hedge * stats.norm.pdf(nodes), x=nodes) == pytest.approx(0, abs=1e-6)
    assert hedge.max() == pytest.approx(ceiling, abs=1e-12)
