# Presets with the observed window, in RL Zoo's format. They learn far faster than a proved range allows, and their
# guarantee is approximate. Where a horizon is set, it is about 3 / (1 - gamma): later steps hardly count.

default: &usual
  policy: MlpPolicy
  n_timesteps: 1000000
  return_range: observed

CartPole-v1: {<<: *usual, n_timesteps: 100000}
Pendulum-v1: {<<: *usual, n_timesteps: 300000, gamma: 0.95, horizon: 100}
Acrobot-v1: {<<: *usual, gamma: 1}

LunarLander-v3: {<<: *usual, n_timesteps: 3000000, gamma: 0.995, horizon: 400}
BipedalWalker-v3: &runner {<<: *usual, gamma: 0.98, horizon: 150}

InvertedPendulum-v5: {<<: *usual, n_timesteps: 100000}
InvertedDoublePendulum-v5: {<<: *usual, n_timesteps: 300000, horizon: 300}
Reacher-v5: {<<: *usual, n_timesteps: 200000, gamma: 0.95}
Pusher-v5: *usual
HalfCheetah-v5: *runner
Ant-v5: *runner
Swimmer-v5: {<<: *usual, horizon: 300}
Hopper-v5: &faller {<<: *usual, n_timesteps: 2000000, gamma: 1, horizon: 500}
Walker2d-v5: *faller
