"""The paper's formulas, against brute force and values worked out separately."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from safepg_gym.meta import bounds
from safepg_gym.meta.bounds import Radius

seeded = settings(derandomize=True, deadline=None, max_examples=60)
sizes = st.floats(1e-3, 1e3)


def test_constants_of_the_papers_task():
    task = {"reward_span": 4, "feature_bound": 2, "action_width": 4, "std": 1, "gamma": 0.9}
    unit = (4 * 2) ** 2
    assert bounds.penalty(**task) == pytest.approx(1600 * (4 / math.sqrt(2 * math.pi) + 4.5))
    assert bounds.sample_range(**task) == pytest.approx(2 * 4 * 4 * 4 / 0.1)
    assert unit * bounds.reinforce_variance(0.9, 20) == pytest.approx(98768.3, abs=0.1)
    assert unit * bounds.gpomdp_variance(0.9, 20) == pytest.approx(21408.4, abs=0.1)
    assert unit * bounds.gpomdp_proved_variance(0.9, 20) == pytest.approx(30905.9, abs=0.1)


@seeded
@given(st.floats(0, 0.99), st.integers(1, 200))
def test_gpomdp_variance_is_the_papers_closed_form_and_below_the_proved_one(gamma, horizon):
    last = gamma**horizon
    bracket = (1 - last**2) / (1 - gamma**2) + horizon * last**2 - 2 * last * (1 - last) / (1 - gamma)
    variance = bounds.gpomdp_variance(gamma, horizon)
    assert variance == pytest.approx(bracket / (1 - gamma) ** 2)
    assert variance <= bounds.gpomdp_proved_variance(gamma, horizon) * (1 + 1e-12)


def test_gpomdp_variance_survives_a_gamma_next_to_one():
    assert bounds.gpomdp_variance(1 - 1e-9, 20) == pytest.approx(sum(k**2 for k in range(1, 21)))


@pytest.mark.parametrize("width", [0.01, 0.1, 1.0])
def test_penalty_covers_the_curvature_of_a_narrow_action_box(width):
    # One step that pays 1 for a positive action has J = Φ(θ), however narrow the box.
    theta, change = np.meshgrid(np.linspace(-3, 3, 61), np.linspace(-2, 2, 81))
    gain = stats.norm.cdf(theta + change) - stats.norm.cdf(theta)
    penalty = bounds.penalty(1, 1, width, 1, 0)
    assert np.all(gain >= stats.norm.pdf(theta) * change - penalty * change**2 - 1e-15)


@seeded
@given(sizes, st.floats(0, 0.95), sizes)
def test_coordinate_step_maximises_the_papers_lower_bound(slope, share, penalty):
    radius = share * slope
    steps = np.geomspace(1e-5, 2, 100_000) / penalty
    gains = steps * (slope - radius) ** 2 - penalty * (steps * (slope + radius)) ** 2
    assert bounds.coordinate_step(slope, radius, penalty) == pytest.approx(
        (steps[gains.argmax()], gains.max()), rel=1e-3, abs=0
    )


@seeded
@given(st.lists(st.tuples(st.floats(-10, 10), st.floats(0, 5)), min_size=1, max_size=5), sizes)
def test_scalar_step_maximises_its_bound_and_keeps_its_promise(components, penalty):
    gradient, radii = np.round(components, 2).T
    size, direction, promised = bounds.scalar_step(gradient, radii, penalty)
    least, most = np.maximum(abs(gradient) - radii, 0), abs(gradient) + radii
    steps = np.append(0, np.geomspace(1e-9, 2, 100_000)) / penalty
    gains = steps * (least @ least) - penalty * (steps * most.sum()) ** 2
    assert (size, promised) == pytest.approx((steps[gains.argmax()], gains.max()), rel=1e-3, abs=0)
    change, worst_gradient = size * direction, gradient - np.sign(direction) * radii
    assert worst_gradient @ change - penalty * abs(change).sum() ** 2 >= promised * (1 - 1e-9)


@seeded
@given(st.floats(0, 1e3), st.floats(1, 10), sizes)
def test_no_step_once_the_radius_reaches_the_slope(slope, excess, penalty):
    assert bounds.coordinate_step(slope, excess * slope, penalty) == (0, 0)
    size, _, gain = bounds.scalar_step(np.array([slope, -slope]), np.full(2, excess * slope), penalty)
    assert (size, gain) == (0, 0)


@seeded
@given(st.floats(0.1, 10), st.floats(1, 100), st.just(0.0) | st.floats(1e-3, 1e4))
def test_batch_size_maximises_gain_per_episode(slope, root, linear):
    episodes = np.geomspace(1e-2, 1e9, 200_000)
    radius = root / np.sqrt(episodes) + linear / episodes
    per_episode = np.maximum(slope - radius, 0) ** 4 / (slope + radius) ** 2 / episodes
    best = bounds.best_batch_size(slope, Radius(root, linear))
    assert best == pytest.approx(episodes[per_episode.argmax()], rel=1e-3)


def test_best_batch_gives_the_papers_constant_step():
    radius = Radius(150.0)
    step_size, _ = bounds.coordinate_step(3.0, radius.at(bounds.best_batch_size(3.0, radius)), 7.0)
    assert step_size == pytest.approx((13 - 3 * math.sqrt(17)) / (4 * 7))


@pytest.mark.parametrize("slope", [0.0, 1e-200])
@pytest.mark.parametrize("radius", [Radius(1.0), Radius(1.0, 1.0)])
def test_a_vanishing_slope_needs_an_endless_batch(slope, radius):
    assert bounds.best_batch_size(slope, radius) == math.inf


@pytest.mark.parametrize("chance", [0.02, 0.5])
@pytest.mark.parametrize("bound", ["chebyshev", "hoeffding", "bernstein"])
def test_radii_miss_at_most_delta(bound, chance):
    episodes, delta = 400, 0.1

    def radius(mean):
        variance = mean * (1 - mean) * episodes / (episodes - 1)
        known = {"chebyshev": [chance * (1 - chance)], "hoeffding": [1], "bernstein": [variance, 1]}[bound]
        return getattr(bounds, bound)(*known, delta).at(episodes)

    misses = [k for k in range(episodes + 1) if abs(k / episodes - chance) > radius(k / episodes)]
    assert 0 < stats.binom.pmf(misses, episodes, chance).sum() <= delta
