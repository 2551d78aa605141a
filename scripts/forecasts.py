"""How far off is the forecast of the episodes that the next update needs?

Each run is stopped every few episodes, and its forecast is set beside the episodes that the update took.
"""

import warnings

import numpy as np
from plants import random_plant

from safepg_gym import SafeAdaptivePG
from safepg_gym.agents.forecast import episodes_left

# For each task: how to make its model from a seed, the episodes between looks, and the looks.
TASKS = {
    "LQG1D": (lambda seed: SafeAdaptivePG("LQG1D-v0", seed=seed), 40, 50),
    "plants": (lambda seed: SafeAdaptivePG(random_plant(seed), seed=seed), 100, 50),
    "FrozenLake": (lambda seed: SafeAdaptivePG("FrozenLake-v1", seed=seed), 200, 30),
}


def ratios(model: SafeAdaptivePG, episodes: int, looks: int) -> list[float]:
    forecasts = []
    for _ in range(looks):
        model.learn(total_episodes=episodes, reset_num_timesteps=False)
        forecasts.append((model.num_episodes, episodes_left(model.status)))
    updates = np.array([record.episodes for record in model.history])
    # The last forecasts of a run have no update to be judged by.
    return [
        (updates[updates > when][0] - when) / left
        for when, left in forecasts
        if left < np.inf and np.any(updates > when)
    ]


def main() -> None:
    warnings.filterwarnings("ignore", ".*too few for an update")
    print("Episodes taken over episodes forecast: 10th percentile, median, 90th")
    for name, (make, episodes, looks) in TASKS.items():
        found = [each for seed in range(1_000, 1_010) for each in ratios(make(seed), episodes, looks)]
        print(f"{name}, {len(found)} forecasts:", *np.percentile(found, [10, 50, 90]).round(2), flush=True)


if __name__ == "__main__":
    main()
