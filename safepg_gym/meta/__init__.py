"""Meta-optimizers and their maths: arrays in, records out. No envs, SB3 or I/O."""
