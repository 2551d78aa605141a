# The best setting of Papini, Pirotta and Restelli (2017), in RL Zoo's format: 30 million episodes of 20 steps.

LQG1D-v0:
  policy: LinearPolicy
  n_timesteps: 600000000
  meta_optimizer: bernstein
  meta_optimizer_kwargs:
    estimator: gpomdp
    empirical_range: true
  delta: 0.95
