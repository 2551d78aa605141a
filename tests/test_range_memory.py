"""A range must hold for the env's own rewards, and a run never forgets what refuted one."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers import ClipReward, NormalizeReward
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnvWrapper, VecFrameStack, VecNormalize
from toy_envs import BATCHES, Tagged, bandit, recording, reloaded, seen, tagged

from safepg_gym import SafeAdaptivePG, freeze_normalizer


def trap():
    return bandit(loss=-100.0, chance=0.2)


def refuted(**keywords):
    model = SafeAdaptivePG(trap(), seed=0, **keywords)
    with pytest.raises(ValueError, match="-100 lies outside"):
        model.learn(total_episodes=1_000)
    assert not model.history
    return model


def with_env(model):
    model.set_env(trap())
    return model


@pytest.mark.parametrize("keywords", [{}, {"return_range": (0, 1)}, {"assume_independent": True}])
@pytest.mark.parametrize(
    "again",
    [
        lambda model: model,
        lambda model: reloaded(model, trap()),
        lambda model: reloaded(model, bandit(loss=-100.0, chance=0.01, length=2)),
        with_env,
    ],
    ids=["learn", "load", "another env", "set_env"],
)
def test_a_refuted_range_is_refused_from_then_on(again, keywords):
    model = again(refuted(**keywords))
    with pytest.raises(ValueError, match="-100 was seen earlier in this run"):
        model.learn(total_episodes=1_000)
    assert not model.history


@pytest.mark.parametrize("name", ["reward_range", "return_range"])
def test_only_a_range_that_holds_what_was_seen_is_taken(name):
    model = refuted()
    with pytest.raises(ValueError, match="-100 was seen earlier"):
        setattr(model, name, (-99, 1))
    setattr(model, name, (-100, 1))
    assert model.learn(total_episodes=2_000).history[0].theta[0].sum() > model.theta[1].sum()
    assert model.guarantee.proved
    assert "(0, 1)" not in str(model.guarantee)


def test_a_range_cannot_be_narrowed_past_what_was_seen_unless_the_env_is_another():
    model = SafeAdaptivePG(gym.make("LQG1D-v0"), seed=0).learn(total_episodes=400)
    with pytest.raises(ValueError, match="was seen earlier"):
        model.reward_range = (-1, 0)
    model.set_env(gym.make("LQG1D-v0", Q=0.1, R=0.1))
    assert model.learn(total_episodes=50).reward_range == pytest.approx((-0.8, 0))
    assert model.guarantee.proved


def test_a_narrower_range_can_come_with_another_env():
    model = SafeAdaptivePG(gym.make("LQG1D-v0"), seed=0).learn(total_episodes=50)
    assert (
        reloaded(model, gym.make("LQG1D-v0", Q=0.1, R=0.1), reward_range=(-1, 0)).learn(100).num_episodes == 5
    )


def test_a_reward_counts_although_its_episode_is_dropped_at_an_update():
    class Late(Tagged):
        def step(self, action):
            observation, reward, *rest = super().step(action)
            return observation, -100.0 if self.length == 30 else reward, *rest

    env = DummyVecEnv([partial(tagged, lengths, Late) for lengths in ((1,) * 50 + (30,), (30,))])
    model = recording(env, batch=1, step=0.1)
    with pytest.raises(ValueError, match="-100 lies outside"):
        model.learn(total_episodes=2)
    assert not model.history


def test_updates_lose_their_proof_when_their_range_turns_out_false():
    env = bandit()
    model = SafeAdaptivePG(env, seed=0).learn(total_episodes=200)
    assert str(model.guarantee).startswith("Proved")
    env.unwrapped.loss, env.unwrapped.chance = -5.0, 1.0
    with pytest.raises(ValueError, match="outside reward_range"):
        model.learn(total_episodes=50)
    model.reward_range = (-5, 1)
    assert not reloaded(model).guarantee.proved
    assert "Proved" not in str(model.guarantee)
    assert "reward_range that was then exceeded" in str(model.guarantee)


@pytest.mark.parametrize("outer", [lambda env: env, lambda env: VecFrameStack(env, 2), VecNormalize])
@pytest.mark.parametrize("kind", ["dummy", "subproc"])
def test_the_envs_own_rewards_are_certified_under_vecnormalize(kind, outer, closed):
    env = outer(VecNormalize(closed(BATCHES[kind](lambda: bandit(loss=-20_000.0, chance=0.5), 2))))
    model = recording(freeze_normalizer(env, 0), reward_range=(-20_000, 1)).learn(total_episodes=40)
    assert {episode.rewards.item() for episode in seen(model)} == {-20_000, 0, 1}


def test_a_rare_huge_loss_is_not_clipped_away():
    def make():
        env = bandit(loss=-20_000.0, chance=0.0002)
        env.unwrapped.reward_range = (-20_000, 1)
        return env

    model = SafeAdaptivePG(freeze_normalizer(VecNormalize(make_vec_env(make, 4)), 200, seed=0), seed=0)
    assert model.reward_range == (-20_000, 1)
    assert not model.learn(total_episodes=3_000).history


class Doubling(VecEnvWrapper):
    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        observations, rewards, *rest = self.venv.step_wait()
        return observations, 2 * rewards, *rest


@pytest.mark.parametrize(
    "make",
    [
        lambda: ClipReward(NormalizeReward(bandit()), -10, 10),
        lambda: Doubling(VecNormalize(make_vec_env(bandit))),
    ],
)
def test_normalised_rewards_that_are_changed_further_are_refused(make):
    with pytest.raises(ValueError, match="own rewards could not be certified"):
        SafeAdaptivePG(freeze_normalizer(make(), 0), reward_range=(-10, 10))


@pytest.mark.parametrize(
    ("make", "keywords", "assumed"),
    [
        (lambda: "HalfCheetah-v5", {}, "which takes a limit on the robot's speed"),
        (lambda: "LunarLander-v3", {}, "change in the shaping reward"),
        (lambda: "LunarLander-v3", {"reward_range": (-200, 400)}, "change in the shaping reward"),
        (bandit, {}, "every reward, seen or not, lies in (0, 1), as the env declares"),
        (lambda: "FrozenLake-v1", {"return_range": (0, 1)}, "return, seen or not, lies in (0, 1), as you"),
        (lambda: "Pendulum-v1", {"reward_range": (-10, 0)}, "as you stated"),
        (lambda: ClipReward(bandit(), 0, 1), {"reward_range": (0, 1)}, "those that ClipReward gives"),
        (bandit, {"assume_independent": True}, "episodes are independent"),
        (lambda: "Pendulum-v1", {"reward_range": (-20, 0)}, None),
        (lambda: "FrozenLake-v1", {}, None),
        (lambda: "Reacher-v5", {}, None),
        (lambda: gym.make_vec("CartPole-v1", 4), {}, None),
        (lambda: "LQG1D-v0", {}, None),
    ],
)
def test_the_guarantee_names_what_it_takes_on_trust(make, keywords, assumed):
    model = SafeAdaptivePG(make(), **keywords)
    for text in map(str, (model.guarantee, reloaded(model).guarantee)):
        assert assumed in text.partition("Assumed, not checked:")[2] if assumed else "Assumed" not in text


def test_the_guarantee_says_first_that_there_is_no_update_and_then_names_its_baseline():
    model = SafeAdaptivePG.from_controller(lambda state: -0.1 * state, "LQG1D-v0", std=0.8, seed=0)
    baseline = "your controller plus noise of sigma = 0.8"
    assert str(model.guarantee).startswith(f"No update yet: the policy is still {baseline}.")
    assert "Proved" not in str(model.guarantee)
    text = str(reloaded(model.learn(total_episodes=600)).guarantee)
    assert text.startswith("Proved: ")
    assert text.endswith(f"The baseline is {baseline}.")


def test_weights_that_were_set_by_hand_become_the_baseline():
    model = SafeAdaptivePG("LQG1D-v0", seed=0).learn(total_episodes=200)
    assert model.history
    model.policy.assign(model.policy.view()._replace(theta=np.array([[0.2, 0.0]])))
    for each in (model, reloaded(model), model.learn(total_episodes=1)):
        assert str(each.guarantee).startswith("No update yet: the policy is still the weights that were set")
    assert "The baseline is the weights that were set" in str(model.learn(total_episodes=400).guarantee)
