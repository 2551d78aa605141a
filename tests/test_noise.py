"""The compiled simulator's random numbers, on which its guarantee rests."""

import numpy as np
import pytest
from scipy import stats

from safepg_gym.rollouts.noise import bits_at, box_muller, draw

FALSE_ALARM = 1e-5  # of each comparison


@pytest.fixture(scope="module")
def drawn():
    starts, noise = draw(2**61 + 12_345, 2, 20, 1, 500_000)
    return starts, noise[:, 0].astype(float)


def test_the_bits_are_those_of_splitmix64():
    assert [bits_at(position) for position in (1, 2, 3)] == [
        0xE220A8397B1DCDAF,
        0x6E789E6AA1B965F4,
        0x06C45D188009454F,
    ]


def test_the_transform_is_exact_to_float32_over_its_whole_range():
    rng = np.random.default_rng(0)
    uniforms = np.concatenate([[2.0**-41, 1.0], rng.random(10**5), 2 ** rng.uniform(-41, 0, 10**5)])
    pairs = np.array([uniforms, np.linspace(-np.pi / 2, np.pi / 2, len(uniforms))], np.float32)
    radii, angles = np.sqrt(-2 * np.log(pairs[0].astype(float))), 2 * pairs[1].astype(float)
    box_muller(pairs)
    assert np.all(np.abs(pairs - radii * [np.cos(angles), np.sin(angles)]) <= 5e-7 * radii)


def test_the_noise_is_normal_into_the_tails_and_the_starts_are_uniform(drawn):
    starts, noise = drawn
    edges = np.concatenate([[-np.inf], np.linspace(-4.5, 4.5, 181), [np.inf]])
    expected = noise.size * np.diff(stats.norm.cdf(edges))
    assert stats.chisquare(np.histogram(noise, edges)[0], expected).pvalue > FALSE_ALARM
    assert stats.kstest(starts.ravel(), "uniform").pvalue > FALSE_ALARM


@pytest.mark.parametrize("power", [1, 2])
def test_nothing_is_correlated_within_an_episode_or_with_the_next(drawn, power):
    numbers = np.vstack(drawn) ** power
    correlations = np.corrcoef(np.vstack([numbers[:, 0::2], numbers[:, 1::2]]))
    correlations = correlations[np.triu_indices_from(correlations, 1)]
    limit = stats.norm.isf(FALSE_ALARM / 2 / len(correlations)) / np.sqrt(numbers.shape[1] / 2)
    assert np.abs(correlations).max() < limit


def test_consecutive_stretches_share_no_number():
    first, second = (np.concatenate([part.ravel() for part in draw(at, 1, 3, 1, 5)]) for at in (0, 20))
    assert len({*first, *second}) == 40
