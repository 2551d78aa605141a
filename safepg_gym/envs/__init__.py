"""The built-in LQG tasks, and what is known of other envs."""
