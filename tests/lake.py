"""FrozenLake's exact returns, from its table of moves."""

import gymnasium as gym
import numpy as np
from scipy.special import softmax

ENV = gym.make("FrozenLake-v1")
STATES, ACTIONS, HORIZON, GAMMA = 16, 4, 100, 0.99
MOVES, PAID = np.zeros((STATES, ACTIONS, STATES)), np.zeros((STATES, ACTIONS))
for state, action in np.ndindex(PAID.shape):
    for chance, after, reward, is_over in ENV.unwrapped.P[state][action]:
        MOVES[state, action, after] += chance * (not is_over)
        PAID[state, action] += chance * reward


def true_return(logits):
    """``logits`` is (states, actions)."""
    policy, values = softmax(logits, axis=1), np.zeros(STATES)
    for _ in range(HORIZON):
        values = np.sum(policy * (PAID + GAMMA * MOVES @ values), axis=1)
    return values[0]
