"""Reading facts off envs: their discount, time limit, ranges, wrappers and normalisers."""
