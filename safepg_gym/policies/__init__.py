"""From observations to a distribution of actions."""
