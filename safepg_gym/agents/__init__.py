"""The Stable-Baselines3 shell: the algorithm, its policies and its files."""
