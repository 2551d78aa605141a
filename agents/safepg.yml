# Presets with proved ranges, in RL Zoo's format.

LQG1D-v0:
  policy: LinearPolicy
  n_timesteps: 200000

LQG-v0:
  policy: LinearPolicy
  n_timesteps: 1000000

CartPole-v1:
  policy: MlpPolicy
  n_timesteps: 400000
  n_envs: 8

Acrobot-v1:
  policy: MlpPolicy
  n_timesteps: 2000000
  n_envs: 8
  gamma: 1  # the goal is first reached too late for a discounted return to show it

Pendulum-v1:
  policy: MlpPolicy
  n_timesteps: 6000000
  n_envs: 8
  gamma: 0.97  # a shorter view narrows the range of returns, and so the tests
