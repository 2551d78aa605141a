"""Count the pairs that compare needs, beside a bettor who knows the best stake and a published test."""

import argparse
import math
from collections.abc import Callable

import numpy as np

from safepg_gym import Comparison

DELTA = 0.05
Draw = Callable[[np.random.Generator, int], np.ndarray]  # (pairs, old or new) returns in [0, 1]


def successes(old: float, new: float) -> Draw:
    return lambda rng, count: (rng.random((count, 2)) < [old, new]).astype(float)


def scores(gain: float, noise: float, crash: float = 0.0) -> Draw:
    """Returns that share most of their luck. With chance ``crash`` the new policy earns nothing."""

    def draw(rng: np.random.Generator, count: int) -> np.ndarray:
        returns = rng.uniform(0.5, 0.7, (count, 1)) + rng.normal([0, gain], noise, (count, 2))
        returns[:, 1] *= rng.random(count) >= crash
        return returns.clip(0, 1)

    return draw


RATES = [(0.1, 0.6), (0.5, 0.8), (0.5, 0.7), (0.8, 0.95), (0.6, 0.7)]
CASES = {f"Success rates {old} and {new}": successes(old, new) for old, new in RATES} | {
    "Gain 0.2, noise 0.02": scores(0.2, 0.02),
    "Gain 0.02, noise 0.02": scores(0.02, 0.02),
    "Gain 0.05, noise 0.2": scores(0.05, 0.2),
    "Gain 0.1, but 5% crash": scores(0.1, 0.02, crash=0.05),
}


def our_pairs(returns: np.ndarray, seed: int) -> float:
    trial = Comparison((0, 1), delta=DELTA, seed=seed)
    while trial.num_episodes < returns.size and (ticket := trial.ask()):
        trial.tell(ticket, returns[trial.num_episodes // 2, int(ticket.policy == "new")])
    return trial.num_episodes / 2 if trial.ask() is None and trial.verdict else math.inf


def best_stake(draw: Draw) -> float:
    gains, stakes = np.diff(draw(np.random.default_rng(0), 200_000)), np.linspace(0.005, 0.9999, 200)
    return max(stakes, key=lambda stake: np.log1p(stake * gains).mean())


def oracle_pairs(returns: np.ndarray, stake: float) -> float:
    """At δ/2, the level that compare gives each direction."""
    has_won = np.log1p(stake * np.diff(returns)).cumsum() >= math.log(2 / DELTA)
    return has_won.argmax() + 1 if has_won.any() else math.inf


def published_pairs(returns: np.ndarray, test: object) -> float:
    from sequentialized_barnard_tests import Decision

    test.reset()
    for count, (old, new) in enumerate(returns[: test.n_max].astype(int).tolist(), 1):
        if (decision := test.step(old, new).decision) != Decision.FailToDecide:
            return count if decision == Decision.AcceptAlternative else math.inf
    return math.inf


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--first-seed", type=int, default=1_000, help="seeds below 1,000 are for tuning")
    parser.add_argument("--published", action="store_true", help="needs sequentialized-barnard-tests")
    options = parser.parse_args()
    tests = []
    if options.published:
        from sequentialized_barnard_tests import Hypothesis, MirroredLaiTest, MirroredStepTest

        # Their level holds for each direction. STEP ships with a policy for 0.05 only.
        tests = [
            MirroredLaiTest(Hypothesis.P0LessThanP1, 500, DELTA / 2),
            MirroredStepTest(Hypothesis.P0LessThanP1, 500, DELTA),
        ]
    print("| Median pairs | compare | Best stake | Ratio | Lai | STEP |\n|---|---|---|---|---|---|")
    seeds = range(options.first_seed, options.first_seed + options.runs)
    for name, draw in CASES.items():
        runs, stake = [draw(np.random.default_rng(seed), 3_000) for seed in seeds], best_stake(draw)
        ours = np.median([our_pairs(returns, seed) for returns, seed in zip(runs, seeds, strict=True)])
        best = np.median([oracle_pairs(returns, stake) for returns in runs])
        theirs = [
            np.median([published_pairs(each, test) for each in runs]) for test in tests if "rates" in name
        ]
        cells = [f"{each:g}" for each in theirs] or ["", ""]
        print(f"| {name} | {ours:g} | {best:g} | {ours / best:.2f} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
