# Presets for the default meta-optimizer, in RL Zoo's format.

LQG1D-v0:
  policy: LinearPolicy
  n_timesteps: 200000

LQG-v0:
  policy: LinearPolicy
  n_timesteps: 1000000
  update: natural

CartPole-v1:
  policy: MlpPolicy
  n_timesteps: 400000
  n_envs: 8

Acrobot-v1:
  policy: MlpPolicy
  n_timesteps: 2000000
  n_envs: 8

Pendulum-v1:
  policy: MlpPolicy
  n_timesteps: 12000000
  n_envs: 8
