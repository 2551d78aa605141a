"""The gain sample X: its mean is J(candidate) - J(current), and it is never below -B."""

import itertools

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, special, stats

from safepg_gym import SafeAdaptivePG
from safepg_gym.certify.gate import GAIN
from safepg_gym.certify.ranges import Ranges
from safepg_gym.certify.samples import excess, gain_samples, reweighted
from safepg_gym.core.distributions import Categorical, Gaussian, Move, Parameters, Product, scale_hedge
from safepg_gym.core.episodes import Chunk, Episodes, flatten
from safepg_gym.core.network import Network
from safepg_gym.core.problem import Problem
from safepg_gym.meta.betting import summarize
from safepg_gym.propose.protocol import Proposal
from safepg_gym.rollouts.compiled import simulate

FALSE_ALARM = 1e-5  # of each comparison with a sampled mean

VALUE_FUNCTIONS = {
    "zero": lambda steps: np.zeros(len(steps.times)),
    "fair": lambda steps: -3 - 2 * steps.features[:, 0] ** 2,
    "wild": lambda steps: 1e3 * np.sin(1e3 * steps.features[:, 0] + steps.times),
    "broken": lambda steps: np.array([np.nan, np.inf, -np.inf])[steps.times % 3],
}


def samples_of(ranges, current, candidate, steps, value, bound_in_spans, distribution=None):
    """The samples. On the way, the slack may not be negative beyond rounding, before the kernel clamps it."""
    distribution = distribution or (Categorical() if current.std is None else Gaussian())
    bound = bound_in_spans * ranges.span
    ratios = distribution.ratios(distribution.move(current, candidate, steps), steps.choices)
    intervals = ranges.intervals(steps, value(steps))
    with np.errstate(invalid="ignore"):  # an infinite value meets a discount of 0
        forecasts = intervals.earned + ranges.discounts[steps.times] * value(steps)
        samples = reweighted(ranges, steps, ratios, bound, value(steps)).samples[GAIN][:, 0]
    same, lowest_slack = gain_samples(ratios, intervals, forecasts, steps.lengths, bound)
    assert np.array_equal(same, samples)
    assert lowest_slack >= -1e-9 * bound
    return samples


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
    ("return_range", "bound_in_spans"), [(None, 1.1), (None, 4.0), ((-35.1, -0.01), 1.5)]
)
def test_mean_and_floor_on_lqg(lqg, candidate, value, return_range, bound_in_spans):
    env, current, steps = lqg
    ranges = Ranges(0.9, 20, None if return_range else (-4.0, 0.0), return_range)
    samples = samples_of(ranges, current, candidate, steps, VALUE_FUNCTIONS[value], bound_in_spans)
    truth = env.true_return(*candidate[:2]) - env.true_return(*current[:2])
    margin = stats.norm.isf(FALSE_ALARM / 2) * stats.sem(samples)
    assert margin < 0.7 * abs(truth)  # so that a mean of zero would fail
    assert samples.mean() == pytest.approx(truth, abs=margin)


def every_episode(rng, horizon, actions, is_masked):
    """Each history of actions has features, a reward and perhaps an end of its own: nothing is Markov."""

    def grow(past):
        features, forbidden = (
            rng.normal(size=2),
            is_masked & (rng.permutation(actions) < rng.integers(actions)),
        )
        for action in np.flatnonzero(~forbidden):
            episode = [
                *past,
                (features, np.eye(actions)[action], rng.choice([-2.0, 1.0, rng.uniform(-2, 1)]), forbidden),
            ]
            yield from [episode] if len(episode) == horizon or rng.random() < 0.3 else grow(episode)

    episodes = list(grow([]))
    lengths = np.array([len(episode) for episode in episodes])
    *columns, forbidden = map(np.array, zip(*itertools.chain(*episodes), strict=True))
    times = np.concatenate([np.arange(length) for length in lengths])
    return Episodes(
        *columns,
        times,
        lengths,
        np.where(forbidden, -np.inf, 0.7 * columns[0][:, :1] * np.arange(actions)) if is_masked else None,
    )


@given(
    seed=st.integers(0, 10**6),
    gamma=st.sampled_from([0.0, 0.5, 0.95, 1.0]),
    step=st.sampled_from([0.0, 1e-9, 0.3, 2.0]),
    bound_in_spans=st.sampled_from([1.0, 1.1, 3.0]),
    value=st.sampled_from(list(VALUE_FUNCTIONS)),
    known=st.sampled_from(["rewards", "returns", "both"]),
    is_masked=st.booleans(),
)
def test_mean_is_exact_for_a_softmax_over_every_episode(
    seed, gamma, step, bound_in_spans, value, known, is_masked
):
    rng = np.random.default_rng(seed)
    steps, theta = every_episode(rng, 4, 3, is_masked), rng.normal(size=(3, 2))
    current, candidate = Parameters(theta, None), Parameters(theta + step * rng.normal(size=(3, 2)), None)

    def chances(policy):
        odds = np.exp(steps.features @ policy.theta.T) * (np.exp(steps.offsets) if is_masked else 1)
        each_step = np.sum(odds * steps.choices, axis=1) / odds.sum(axis=1)
        return np.multiply.reduceat(each_step, steps.starts)

    returns = steps.episode_sums(gamma**steps.times * steps.rewards)
    of_returns = None if known == "rewards" else (returns.min(), returns.max() + 1e-3)
    ranges = Ranges(gamma, 4, None if known == "returns" else (-2.0, 1.0), of_returns)
    samples = samples_of(ranges, current, candidate, steps, VALUE_FUNCTIONS[value], bound_in_spans)
    assert chances(current).sum() == pytest.approx(1)
    assert chances(current) @ samples == pytest.approx(
        (chances(candidate) - chances(current)) @ returns, abs=1e-9
    )


@given(
    seed=st.integers(0, 10**6),
    sizes=st.sampled_from([(2, 2), (3, 2), (2, 1, 2)]),
    step=st.sampled_from([0.0, 0.3, 2.0]),
    bound_in_spans=st.sampled_from([1.0, 1.1, 3.0]),
    value=st.sampled_from(list(VALUE_FUNCTIONS)),
)
def test_mean_is_exact_for_a_product_of_softmaxes_over_every_episode(
    seed, sizes, step, bound_in_spans, value
):
    rng, outputs = np.random.default_rng(seed), sum(sizes)
    # A row for each joint action, which is one-hot in each part. Their product is a softmax over these rows.
    joint = np.array([np.concatenate(parts) for parts in itertools.product(*map(np.eye, sizes))])
    flat = every_episode(rng, 3, len(joint), is_masked=False)
    offsets = np.where(np.arange(outputs) == 1, flat.features[:, :1], 0.0)
    steps = flat._replace(choices=flat.choices @ joint, offsets=offsets)
    current = Parameters(rng.normal(size=(outputs, 2)), None)
    candidate = current.moved(step * rng.normal(size=(outputs, 2)), 0.0)

    def chances(policy):
        each_step = special.softmax((steps.features @ policy.theta.T + offsets) @ joint.T, axis=1)
        return np.multiply.reduceat(np.sum(each_step * flat.choices, axis=1), steps.starts)

    ranges, returns = Ranges(0.9, 3, (-2.0, 1.0), None), steps.episode_sums(0.9**steps.times * steps.rewards)
    samples = samples_of(
        ranges, current, candidate, steps, VALUE_FUNCTIONS[value], bound_in_spans, Product(sizes)
    )
    truth = (chances(candidate) - chances(current)) @ returns
    assert chances(current) @ samples == pytest.approx(truth, abs=1e-9)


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
    samples = samples_of(
        Ranges(1.0, 2, (-2.0, 1.0), None),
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


@given(
    seed=st.integers(0, 10**6),
    step=st.sampled_from([0.0, 1e-300, 1e-8, 1.0, 50.0, 1e8]),
    scale=st.sampled_from([1e-3, 0.7, 1.0, 1.5, 30.0]),
    bound_in_spans=st.sampled_from([1.0, 1.03, 8.0]),
    value=st.sampled_from(list(VALUE_FUNCTIONS)),
)
def test_extreme_steps_give_finite_samples_and_keep_the_slack(seed, step, scale, bound_in_spans, value):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(1, 301, 20)
    times = np.concatenate([np.arange(length) for length in lengths])
    steps = Episodes(
        *rng.normal(size=(2, len(times), 2)), rng.choice([-1.0, 3.0], len(times)), times, lengths
    )
    current = Parameters(np.zeros((2, 2)), np.ones(2))
    candidate = Parameters(step * rng.normal(size=(2, 2)), np.array([scale, 1.0]))
    ranges = Ranges(0.999, 300, (-1.0, 3.0), None)
    samples = samples_of(ranges, current, candidate, steps, VALUE_FUNCTIONS[value], bound_in_spans)
    assert np.isfinite(samples).all()


@pytest.mark.parametrize("scales", [(1, 1), (0.8, 1), (1, 1.2), (1.15, 1.25), (0.6, 0.7), (0.7, 1.2)])
@pytest.mark.parametrize("shifts", [(0, 0), (0.1, -0.9)])
@pytest.mark.parametrize("bound_in_spans", [1.0, 1.1, 2.0])
def test_mean_is_exact_for_two_gaussian_actions_of_unequal_std(scales, shifts, bound_in_spans):
    """One step, by quadrature over the actions themselves. The rewards differ far into the tails."""
    means, std = np.array([0.2, -0.4]), np.array([0.3, 2.0])
    current, candidate = Parameters(means[:, None], std), Parameters((means + shifts)[:, None], std * scales)
    nodes = np.arange(-9, 9, 0.04) + 0.02
    choices = np.stack(np.meshgrid(nodes, nodes), axis=-1).reshape(-1, 2)
    actions, count = means + std * choices, len(choices)
    rewards = np.tanh(9 * actions[:, 0] ** 2 - 1 + actions[:, 1]) - np.exp(-(choices**2).sum(axis=1) / 2)
    steps = Episodes(np.ones((count, 1)), choices, rewards, np.zeros(count, int), np.ones(count, int))
    ranges = Ranges(1.0, 1, (-2.0, 1.0), None)
    samples = samples_of(ranges, current, candidate, steps, lambda _: np.ones(count), bound_in_spans)
    old, new = (
        0.04**2 * std.prod() * stats.norm(each.theta.ravel(), each.std).pdf(actions).prod(axis=1)
        for each in (current, candidate)
    )
    assert old @ samples == pytest.approx((new - old) @ rewards, abs=2e-4)


@given(seed=st.integers(0, 10**6), actions=st.integers(1, 4))
def test_gaussian_ratios_are_those_of_the_densities_and_the_ceiling_is_reached(seed, actions):
    rng = np.random.default_rng(seed)
    current = Parameters(rng.normal(size=(actions, 2)), rng.uniform(0.1, 3, actions))
    candidate = current.moved(0.1 * rng.normal(size=(actions, 2)), rng.normal(0, 0.3, actions))
    # The last row has, for each action, the noise at which its hedge is largest.
    choices = np.vstack([rng.normal(size=(20, actions)), 3.0 * (candidate.std > current.std)])
    steps = Episodes(rng.normal(size=(21, 2)), choices, np.zeros(21), np.arange(21), np.array([21]))
    ratios = Gaussian().ratios(Gaussian().move(current, candidate, steps), choices)
    drawn = steps.features @ current.theta.T + current.std * choices
    old, new, shifted = (
        stats.norm(steps.features @ theta.T, std).pdf(drawn).prod(axis=1)
        for theta, std in (current[:2], candidate[:2], (candidate.theta, current.std))
    )
    assert ratios.ratio == pytest.approx(new / old)
    assert ratios.shift_ratio == pytest.approx(shifted / old)
    assert ratios.ceiling == pytest.approx(ratios.bounded.max())


def test_a_softmax_ceiling_is_the_largest_ratio_among_the_allowed_actions():
    with np.errstate(divide="ignore"):
        outputs = np.log([[0.25, 0.75, 0.0]] * 2)
    ratios = Categorical().ratios(Move(outputs, np.log([[3.0, 1.0, 50.0]] * 2), np.zeros(3)), np.eye(3)[:2])
    assert ratios.ratio == pytest.approx([2, 2 / 3])
    assert ratios.ceiling == pytest.approx([1, 1])


@given(seed=st.integers(0, 10**6), gamma=st.sampled_from([0.0, 0.6, 1.0]), slack=st.floats(0, 3))
def test_intervals_are_nested_and_close_on_the_return(seed, gamma, slack):
    steps = every_episode(np.random.default_rng(seed), 4, 2, False)
    returns = steps.episode_sums(gamma**steps.times * steps.rewards)
    ranges = Ranges(gamma, 4, (-2.0, 1.0), (returns.min() - slack, returns.max() + slack))
    lows, highs, _, closing = ranges.intervals(steps)
    goes_on = steps.times[1:] > 0
    assert (np.diff(lows)[goes_on] >= 0).all()
    assert (np.diff(highs)[goes_on] <= 0).all()
    assert (highs - lows).max() <= ranges.span <= 3 * np.sum(gamma ** np.arange(4)) + 1e-12
    assert closing == pytest.approx(returns)


def nested_by_hand(ranges, rewards, values):
    """The windowed return, straight from its definition."""
    low, high, earned = -np.inf, np.inf, 0.0
    for t, (reward, value) in enumerate(zip(rewards, values, strict=True)):
        ends = earned + ranges.gamma**t * (value + np.array([-ranges.window[0], ranges.window[1]]))
        if ranges.rewards:
            ends = ends.clip(*earned + np.multiply(ranges.rewards, ranges.discounts[t:].sum()))
        low, high = ends.clip(low, high)
        earned += ranges.gamma**t * reward
    return np.clip(earned, low, high)


@given(
    seed=st.integers(0, 10**6),
    gamma=st.sampled_from([0.5, 1.0]),
    window=st.tuples(st.floats(0.01, 5), st.floats(0.01, 5)),
    rewards=st.sampled_from([None, (-2.0, 1.0)]),
    bound_in_spans=st.sampled_from([1.0, 1.5]),
    value=st.sampled_from(["zero", "fair", "wild"]),
)
def test_mean_is_exact_for_the_return_within_a_window(seed, gamma, window, rewards, bound_in_spans, value):
    rng, function = np.random.default_rng(seed), VALUE_FUNCTIONS[value]
    steps, ranges = every_episode(rng, 4, 3, False), Ranges(gamma, 4, rewards, None, window)
    current = Parameters(rng.normal(size=(3, 2)), None)
    candidate = current.moved(rng.normal(size=(3, 2)), 0.0)
    parts = (np.split(each, steps.starts[1:]) for each in (steps.rewards, function(steps)))
    windowed = [nested_by_hand(ranges, *each) for each in zip(*parts, strict=True)]
    old, new = (chances_of(steps, steps.features @ each.theta.T) for each in (current, candidate))
    samples = samples_of(ranges, current, candidate, steps, function, bound_in_spans)
    assert old @ samples == pytest.approx((new - old) @ windowed, abs=1e-8)


def chances_of(steps, logits):
    return np.multiply.reduceat(np.sum(special.softmax(logits, axis=1) * steps.choices, axis=1), steps.starts)


@given(
    seed=st.integers(0, 10**6),
    step=st.sampled_from([0.0, 0.1, 1.0]),
    bound_in_spans=st.sampled_from([1.0, 2.0]),
)
def test_mean_is_exact_when_every_layer_of_a_network_moves(seed, step, bound_in_spans):
    rng, shapes = np.random.default_rng(seed), [(4, 2), (4, 1), (3, 4), (3, 1)]
    steps, ranges = every_episode(rng, 3, 3, False), Ranges(0.9, 3, (-2.0, 1.0), None)
    current = Parameters(rng.normal(size=(3, 6)), None, tuple(map(rng.standard_normal, shapes)))
    hidden = tuple(each + step * rng.normal(size=each.shape) for each in current.hidden)
    candidate = Parameters(current.theta + step * rng.normal(size=(3, 6)), None, hidden)

    def features(policy):
        a, b, c, d = policy.hidden
        return np.c_[
            steps.features, np.tanh(c @ np.tanh(a @ steps.features.T + b) + d).T, np.ones(len(steps.times))
        ]

    old, new = (chances_of(steps, features(each) @ each.theta.T) for each in (current, candidate))
    problem = Problem(0.9, 3, 0.05, (-2, 1), None, network=Network(2, np.tanh), distribution=Categorical())
    proposal = Proposal(candidate, value=VALUE_FUNCTIONS["fair"], loss_bound=bound_in_spans * ranges.span)
    padded = np.zeros((3, 10, len(steps.lengths)))
    columns = np.repeat(np.arange(len(steps.lengths)), steps.lengths)
    padded[steps.times, :, columns] = np.c_[features(current), steps.choices, steps.rewards]
    chunk = Chunk(padded[:, :6], padded[:, 6:9], padded[:, 9], steps.lengths)
    samples = summarize(problem, ranges, current, proposal, chunk).evidence.samples[GAIN][:, 0]
    returns = steps.episode_sums(0.9**steps.times * steps.rewards)
    assert old @ samples == pytest.approx((new - old) @ returns, abs=1e-9)


def test_a_bound_below_the_span_is_refused():
    steps, policy = every_episode(np.random.default_rng(0), 2, 2, False), Parameters(np.zeros((2, 2)), None)
    with pytest.raises(ValueError, match="at least the span"):
        samples_of(Ranges(1.0, 2, (-2.0, 1.0), None), policy, policy, steps, VALUE_FUNCTIONS["zero"], 0.99)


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
