"""Improve the controllers of the examples in envs/, and check every update on an independent sample."""

from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium as gym
from joblib import Parallel, delayed
from judge import (
    Change,
    Copies,
    Judge,
    changes,
    option_parser,
    print_table,
    return_cells,
    spread,
    update_cells,
)

from envs import heater, reservoir
from safepg_gym import SafeAdaptivePG

RECOMMENDED = {"update": "natural"}


class Example(NamedTuple):
    make_env: Callable[[], gym.Env]
    controller: Callable
    std: float

    def start(self, seed: int, keywords: dict[str, Any]) -> SafeAdaptivePG:
        return SafeAdaptivePG.from_controller(
            self.controller, self.make_env(), self.std, seed=seed, **keywords
        )


EXAMPLES = {
    "Reservoir": Example(reservoir.make_env, reservoir.rule_of_thumb, reservoir.STD),
    "Heater": Example(heater.make_env, heater.pid, heater.STD),
}


class Run(NamedTuple):
    episodes: int
    first_update: int | None  # the episodes before it
    updates: list[Change]
    noisy: Change
    noise_free: Change
    std: float


def improve_and_judge(example: Example, seed: int, keywords: dict[str, Any], budget: int, sample: int) -> Run:
    model = example.start(seed, keywords).learn(total_episodes=budget)
    judge, twin = Judge(Copies(example.make_env, sample), model.gamma), example.start(seed, keywords)
    noise_free = [judge.returns(each.policy, noisy=False) for each in (twin, model)]
    returns = judge.replay(twin, model.history)
    return Run(
        model.num_episodes,
        model.history[0].episodes if model.history else None,
        changes(returns),
        Change.between(returns[0], returns[-1]),
        Change.between(*noise_free),
        float(model.std[0]),
    )


def summary(runs: list[Run]) -> dict[str, str]:
    waits = [run.first_update for run in runs if run.first_update]
    stalled = f"; never in {len(runs) - len(waits)}" if len(waits) < len(runs) else ""
    return {
        "Episodes": spread((run.episodes for run in runs), ",.0f"),
        "Episodes to the first update": spread(waits, ",.0f") + stalled,
        **update_cells([run.updates for run in runs]),
        **return_cells("Return", [run.noisy for run in runs]),
        **return_cells("Noise-free return", [run.noise_free for run in runs]),
        "Final σ": spread(run.std for run in runs),
    }


def main() -> None:
    parser = option_parser(__doc__, sample=2_000)
    parser.add_argument("--episodes", type=int, default=10_000, help="of each run (default %(default)s)")
    parser.add_argument("--defaults", action="store_true", help="coordinate steps, as up to four weights get")
    parser.add_argument("--noise", type=float, default=1.0, help="a factor on each example's σ")
    parser.add_argument("--tolerance", type=float, default=0.0, help="the loss allowed to an update")
    options = parser.parse_args()
    keywords = {"meta_optimizer_kwargs": {"tolerance": options.tolerance}}
    keywords |= {} if options.defaults else RECOMMENDED
    columns = {}
    for name, example in EXAMPLES.items():
        example = example._replace(std=options.noise * example.std)
        runs = Parallel(options.jobs)(
            delayed(improve_and_judge)(example, seed, keywords, options.episodes, options.sample)
            for seed in range(options.seeds)
        )
        columns[name] = summary(runs)
    print_table(columns)


if __name__ == "__main__":
    main()
