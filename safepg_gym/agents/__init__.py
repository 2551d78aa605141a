"""The Stable-Baselines3 shell of ``SafeAdaptivePG``, and its files."""
