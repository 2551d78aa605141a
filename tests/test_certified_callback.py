"""CertifiedEvalCallback with real learners."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from rigs import Dial, dial
from sb3_contrib import MaskablePPO, RecurrentPPO
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.callbacks import BaseCallback, StopTrainingOnRewardThreshold
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from safepg_gym import CertifiedEvalCallback, Limit, SafeAdaptivePG

pytestmark = pytest.mark.filterwarnings("ignore:Nothing was certified", "ignore:Training and eval env")
START = np.zeros((1, 1), np.float32)


class Steer(BaseCallback):
    """Stands in for learning: at each of these steps, the model's action becomes this."""

    def __init__(self, actions):
        super().__init__()
        self.actions = actions

    def _on_step(self):
        if self.num_timesteps in self.actions:
            self.model.policy.action_net.weight.data.zero_()
            self.model.policy.action_net.bias.data.fill_(self.actions[self.num_timesteps])
        return True


def steered(actions, folder, env=None, eval_env=None, **keywords):
    model = PPO("MlpPolicy", env or dial(), learning_rate=0, n_steps=100, batch_size=100, n_epochs=1, seed=0)
    keywords = {"eval_freq": 100, "share": 1, "verbose": 0, "log_path": folder} | keywords
    callback = CertifiedEvalCallback(eval_env or dial(), best_model_save_path=folder, **keywords)
    return model.learn(500, [Steer(actions), callback]), callback


def best_action(folder):
    return PPO.load(folder / "best_model.zip").predict(START, deterministic=True)[0].item()


def test_it_keeps_the_peak_of_a_learner_that_collapses(tmp_path):
    model, callback = steered({100: 0.4, 200: 0.7, 300: -0.5}, tmp_path)
    assert best_action(tmp_path) == pytest.approx(0.7)
    assert [each.timesteps for each in callback.history] == [200]
    assert callback.history[0].interval[0] < 2.05 < callback.history[0].interval[1]
    assert callback.num_steps == 3 * callback.num_episodes <= 500
    assert str(callback.guarantee).startswith("Proved")
    assert np.load(tmp_path / "evaluations.npz")["results"].shape[1] == 5
    assert model.predict(START, deterministic=True)[0] == -0.5


def test_the_first_model_stays_without_a_certificate(tmp_path):
    with pytest.warns(UserWarning, match="Nothing was certified.*more episodes"):
        _, callback = steered({100: 0.05}, tmp_path)
    assert best_action(tmp_path) == pytest.approx(0, abs=0.02)
    assert str(callback.guarantee).startswith("No update yet")
    assert (tmp_path / "uncertified_model.zip").exists()


def test_a_limit_picks_the_model(tmp_path):
    steered({100: 0.5, 200: 0.8}, tmp_path, limits=[Limit("hot", 0.2)], share=2)
    assert best_action(tmp_path) == pytest.approx(0.5)


def test_a_reward_threshold_stops_training_on_a_release(tmp_path):
    stop = StopTrainingOnRewardThreshold(2.0)
    model, _ = steered({100: 0.1, 200: 0.6}, tmp_path, callback_on_new_best=stop, share=2)
    assert model.num_timesteps == 200
    assert best_action(tmp_path) == pytest.approx(0.6)


def test_the_statistics_match_the_model_and_the_rewards_are_the_envs(tmp_path):
    env, eval_env = (VecNormalize(DummyVecEnv([dial] * n), clip_reward=0.01) for n in (1, 3))
    _, callback = steered({200: 0.7, 300: -0.5}, tmp_path, env, eval_env, share=2)
    saved = VecNormalize.load(tmp_path / "best_model_vecnormalize.pkl", DummyVecEnv([dial]))
    assert saved.obs_rms.count == pytest.approx(201, abs=0.1)
    assert callback.history[0].gain == pytest.approx(2.05, abs=0.1)
    assert eval_env.training
    with pytest.raises(ValueError, match="wrap eval_env in VecNormalize"):
        steered({}, tmp_path, env)


def test_an_env_that_does_not_repeat_is_refused(tmp_path):
    class Unseeded(Dial):
        def reset(self, *, seed=None, options=None):
            return super().reset()

    with pytest.raises(ValueError, match="may not be independent"):
        steered({100: 0.7}, tmp_path, eval_env=dial(Unseeded))


def test_an_assumed_range_that_fails_does_not_end_training():
    callback = CertifiedEvalCallback(env := gym.make("LunarLander-v3"), eval_freq=64, share=50, verbose=0)
    assert "generous range" in str(callback.guarantee)
    step = env.unwrapped.step
    env.unwrapped.step = lambda action: (step(action)[0], -20_000.0, True, False, {})
    with pytest.warns(UserWarning, match="observed range"):
        PPO("MlpPolicy", "LunarLander-v3", n_steps=64, n_epochs=1, seed=0).learn(64, callback)
    assert "Approximate" in str(callback.guarantee)


@pytest.mark.parametrize("deterministic", [True, False])
def test_training_is_not_disturbed(deterministic):
    weights = []
    for callback in (None, CertifiedEvalCallback(dial(), eval_freq=50, share=2, deterministic=deterministic)):
        model = PPO("MlpPolicy", dial(), n_steps=64, n_epochs=1, use_sde=True, seed=0).learn(192, callback)
        weights.append(model.policy.parameters_to_vector())
    assert callback.num_episodes
    assert np.array_equal(*weights)


class Masked(gym.Env):
    observation_space, action_space, reward_range = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(3), (0, 1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.allowed = self.np_random.integers(3)
        return START[0], {}

    def action_masks(self):
        return np.arange(3) == self.allowed

    def step(self, action):
        assert action == self.allowed
        return START[0], 1.0, False, False, {"is_success": True}


def short(env_id):
    return lambda: gym.make(env_id, max_episode_steps=8)


@pytest.mark.parametrize(
    ("algorithm", "policy", "make_env", "keywords"),
    [
        (
            RecurrentPPO,
            "MlpLstmPolicy",
            short("CartPole-v1"),
            {"n_steps": 64, "batch_size": 64, "n_epochs": 1},
        ),
        (MaskablePPO, "MlpPolicy", lambda: dial(Masked), {"n_steps": 64, "n_epochs": 1}),
        (SAC, "MlpPolicy", short("Pendulum-v1"), {"buffer_size": 200, "learning_starts": 120}),
        (DQN, "MlpPolicy", short("CartPole-v1"), {"buffer_size": 200}),
        (SafeAdaptivePG, "LinearPolicy", short("CartPole-v1"), {}),
    ],
)
def test_any_algorithm(algorithm, policy, make_env, keywords, tmp_path):
    torch.set_num_threads(1)
    paths = {"log_path": tmp_path, "best_model_save_path": tmp_path}
    callback = CertifiedEvalCallback(make_vec_env(make_env, 2), eval_freq=64, share=4, **paths)
    algorithm(policy, make_env(), seed=0, **keywords).learn(128, callback)
    assert 0 < callback.num_steps <= 4 * 128
    assert np.isfinite(np.load(tmp_path / "evaluations.npz")["results"]).all()
    assert algorithm.load(tmp_path / "best_model.zip").num_timesteps == 0


def test_an_env_that_changes_is_named_in_the_guarantee(tmp_path):
    class Moving(Dial):
        def reset(self, *, seed=None, options=None):
            self.best = 0.9 if self.has_moved() else 0.8
            return super().reset(seed=seed)

    env = dial(Moving)
    env.unwrapped.has_moved = lambda: False
    model, callback = steered({100: 0.4}, tmp_path, eval_env=env, share=2)
    assert "has changed" not in str(callback.guarantee)
    env.unwrapped.has_moved = lambda: True
    model.learn(500, [Steer({600: 0.9}), callback], reset_num_timesteps=False)
    assert "the env has changed" in str(callback.guarantee)


def test_an_observed_range_keeps_the_other_assumptions():
    env = gym.make("LunarLander-v3")
    callback = CertifiedEvalCallback(env, eval_freq=64, share=50, verbose=0, assume_independent=True)
    step = env.unwrapped.step
    env.unwrapped.step = lambda action: (step(action)[0], -20_000.0, True, False, {})
    with pytest.warns(UserWarning, match="observed range"):
        PPO("MlpPolicy", "LunarLander-v3", n_steps=64, n_epochs=1, seed=0).learn(64, callback)
    assert callback.guarantee.assumptions == ("episodes are independent of each other",)


def test_an_old_snapshot_does_not_speak_for_the_last_model(tmp_path):
    """The steps allow one evaluation, of a model that is no better, and then a short trial."""
    _, callback = steered({500: 0.8}, tmp_path, share=0.22)
    assert np.load(tmp_path / "evaluations.npz")["timesteps"].tolist()[0] < 500
    assert [each.timesteps for each in callback.history] == [500]


def test_the_last_model_is_kept_although_nothing_is_certified(tmp_path):
    with pytest.warns(UserWarning, match="short trial takes about 72 steps, and share=0.02 allowed 10"):
        steered({500: 0.8}, tmp_path, share=0.02)
    assert PPO.load(tmp_path / "last_model.zip").predict(START, deterministic=True)[0] == pytest.approx(0.8)
