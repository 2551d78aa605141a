"""The paper's best run through ``learn``, beside hand-tuned JAX and beside noise generation alone.

    make bench-tools && python scripts/speed_jax.py

JAX does the same rollouts and estimator at fixed weights, with no learning, at its best settings.
"""

import itertools
from functools import partial

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from measuring import CORES, in_new_process, normals_per_second, peak_megabytes, seconds

from safepg_gym import SafeAdaptivePG

HORIZON, GAMMA, EPISODES, ROUNDS = 20, 0.9, 30_000_000, 7


def learn(episodes: int, **options) -> SafeAdaptivePG:
    options = {"empirical_range": True} | options
    model = SafeAdaptivePG(
        gym.make("LQG1D-v0"), meta_optimizer="bernstein", meta_optimizer_kwargs=options, delta=0.95, seed=0
    )
    return model.learn(total_episodes=episodes)


def peak_at(batch_size: int) -> float:
    learn(2_000_000, batch_size=batch_size)
    return peak_megabytes()


@partial(jax.jit, static_argnames=("episodes", "unroll"))
def jax_batch(key, theta, baseline, episodes: int, unroll: int):
    """G(PO)MDP's mean, variance and range over one batch, and the next baseline."""
    key, start_key, noise_key = jax.random.split(key, 3)

    def step(carry, inputs):
        (state, score, sample), (noise, discount, offset) = carry, inputs
        action = jnp.clip(theta * state + noise, -2, 2)
        payment, score = -0.5 * discount * (state**2 + action**2), score + state * noise
        carry = jnp.clip(state + action, -2, 2), score, sample + score * (payment - offset)
        return carry, jnp.dot(score**2, payment) / jnp.dot(score, score)

    starts, zeros = jax.random.uniform(start_key, (episodes,), minval=-2, maxval=2), jnp.zeros(episodes)
    inputs = jax.random.normal(noise_key, (HORIZON, episodes)), GAMMA ** jnp.arange(HORIZON), baseline
    (_, _, samples), baseline = jax.lax.scan(step, (starts, zeros, zeros), inputs, unroll=unroll)
    return key, baseline, (samples.mean(), samples.var(), jnp.ptp(samples))


def jax_rate(generator: str, episodes: int, unroll: int) -> float:
    batches = 2_000_000 // episodes + 1

    def run() -> None:
        key, baseline = jax.random.key(0, impl=generator), jnp.zeros(HORIZON)
        for _ in range(batches):
            key, baseline, figures = jax_batch(key, -0.3, baseline, episodes, unroll)
        jax.block_until_ready(figures)

    return batches * episodes * HORIZON / seconds(run, repeats=2)


def main() -> None:
    learn(100_000)  # compiles
    settings = itertools.product(
        ("threefry2x32", "rbg"), [2**power for power in range(11, 18)], (1, 2, HORIZON)
    )
    best = max(settings, key=lambda each: jax_rate(*each))
    # The two take turns, so that a busy spell on the machine slows both.
    rounds = [
        (EPISODES * HORIZON / seconds(partial(learn, EPISODES)), jax_rate(*best)) for _ in range(ROUNDS)
    ]
    ours, theirs = np.median(rounds, axis=0)
    ratios = np.divide(*np.transpose(rounds))
    print(f"On {CORES} cores, in millions of steps a second; medians of {ROUNDS} rounds")
    print(f"  learn: {ours / 1e6:.0f}")
    print(f"  JAX: {theirs / 1e6:.0f}, with (generator, batch, unroll) = {best}")
    print(f"  learn / JAX: {np.median(ratios):.2f}, from {ratios.min():.2f} to {ratios.max():.2f}")
    fastest = max(rate for _, rate in rounds)
    print(f"  learn / JAX's best round ({fastest / 1e6:.0f}): {ours / fastest:.2f}")
    rng, block = np.random.Generator(np.random.SFC64(0)), np.empty(2**17)
    for name, limit in {
        "its own noise, on one core": normals_per_second(1),
        "its own noise, on all cores": normals_per_second(),
        "NumPy's noise, on one core": len(block) / seconds(partial(rng.standard_normal, out=block), 100),
    }.items():
        print(f"  learn / {name} ({limit / 1e6:.0f}): {ours / limit:.2f}")
    for batch_size in (5_000, 500_000):
        print(f"Peak memory at {batch_size:,} episodes a batch: {in_new_process(peak_at, batch_size):.0f} MB")


if __name__ == "__main__":
    main()
