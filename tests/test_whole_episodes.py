"""The meta-optimizer gets whole episodes of the current policy, chosen without regard to their outcome."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import TimeLimit
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack
from toy_envs import BATCHES, IN_PROCESS, Tagged, recorder, recording, same_episodes, seen, tagged

FALSE_ALARM = 1e-5


def assert_whole(episode, length):
    assert episode.features[:, 0].tolist() == [episode.tag] * length
    assert episode.features[:, 1].tolist() == list(range(length))
    assert episode.rewards.tolist() == list(range(1, length + 1))


@pytest.mark.parametrize(("kind", "n_envs"), [("dummy", 1), ("dummy", 3), ("dummy", 16), ("next_step", 16)])
@pytest.mark.parametrize("step", [None, 0.001], ids=["running on", "updating"])
def test_short_episodes_are_not_favoured(kind, n_envs, step):
    model = recording(BATCHES[kind](partial(tagged, (1, 30)), n_envs), step=step)
    while len(recorder(model).batches) < 25:
        model.learn(3_000)
    batches = [episodes for _, episodes in recorder(model).batches[:25]]
    assert {len(episodes) for episodes in batches} == {10}
    long = sum(len(episode.rewards) == 30 for episodes in batches for episode in episodes)
    assert stats.binomtest(long, 250).pvalue > FALSE_ALARM


@pytest.mark.parametrize("kind", IN_PROCESS)
def test_each_batch_comes_from_one_policy_and_scores_the_unclipped_action(kind):
    env = BATCHES[kind](partial(tagged, (1, 7)), 4)
    model = recording(env, step=0.1, policy_kwargs={"std": 0.5}).learn(600)
    actions = {tag: np.ravel(sent) for lane in env.envs for tag, sent in lane.unwrapped.actions.items()}
    assert len(recorder(model).batches) > 5
    sampled = []
    for theta, episodes in recorder(model).batches:
        for episode in episodes:
            sampled += list(unclipped := (episode.features @ theta.T + 0.5 * episode.choices).ravel())
            assert actions[episode.tag] == pytest.approx(unclipped.clip(-1, 1), abs=1e-6)
    assert max(sampled) > 1


@pytest.mark.parametrize("kind", BATCHES)
@pytest.mark.parametrize("n_envs", [1, 2])
def test_reset_steps_are_no_part_of_an_episode(kind, n_envs, closed):
    model = recording(closed(BATCHES[kind](tagged, n_envs)), step=0.1, gamma=0.5).learn(total_episodes=20)
    assert len(seen(model)) == 20
    for episode in seen(model):
        assert_whole(episode, 3)
    assert [record.mean_return for record in model.history] == [2.75, 2.75]
    assert (model.num_episodes, model.num_timesteps) == (20, 60)


@settings(max_examples=60)
@given(
    kind=st.sampled_from(IN_PROCESS),
    n_envs=st.integers(1, 5),
    lengths=st.lists(st.integers(1, 90), min_size=1, max_size=3),
    horizon=st.none() | st.integers(1, 40),
    batch=st.integers(1, 12),
    budgets=st.lists(st.integers(0, 300), min_size=1, max_size=3),
)
def test_episodes_are_whole_and_used_once_and_every_step_is_counted(
    kind, n_envs, lengths, horizon, batch, budgets
):
    env = BATCHES[kind](partial(tagged, lengths), n_envs)
    model = recording(env, batch, horizon=horizon)
    for budget in budgets:
        before = model.num_timesteps
        model.learn(budget, reset_num_timesteps=False)
        assert budget <= model.num_timesteps - before < budget + n_envs * model.horizon
    assert model.num_timesteps == sum(each.unwrapped.steps for each in env.envs)
    assert model.num_episodes == sum(len(each.unwrapped.actions) for each in env.envs)
    assert len({episode.tag for episode in seen(model)}) == len(seen(model))
    for episode in seen(model):
        assert_whole(episode, min(lengths[int(episode.tag * len(lengths))], model.horizon))
    assert model.abandoned == []


@pytest.mark.parametrize("kind", IN_PROCESS)
def test_episodes_arrive_in_the_order_in_which_they_began(kind):
    begun = []

    class Announcing(Tagged):
        def step(self, action):
            if self.t == 0:
                begun.append(self.tag)
            return super().step(action)

    model = recording(BATCHES[kind](partial(tagged, (1, 2, 30), Announcing), 5), batch=7).learn(2_000)
    assert len(seen(model)) > 100
    assert [episode.tag for episode in seen(model)] == begun[: len(seen(model))]


def test_using_the_env_between_calls_splices_nothing():
    env = BATCHES["dummy"](partial(tagged, (20,)), 2)
    model = recording(env).learn(40)
    for _ in range(7):
        env.step(np.zeros((2, 1)))
    model.learn(40, reset_num_timesteps=False)
    assert len(seen(model)) == 4
    for episode in seen(model):
        assert_whole(episode, 20)


class Scribbling(Tagged):
    """Reuses its observation array, and overwrites the action that it is given."""

    def __init__(self, lengths):
        super().__init__(lengths)
        self.buffer = np.zeros(2)

    def reset(self, **keywords):
        self.buffer[:], info = super().reset(**keywords)
        return self.buffer, info

    def step(self, action):
        self.buffer[:], *rest = super().step(action)
        action[:] = 99
        return self.buffer, *rest


@pytest.mark.parametrize("mode", AutoresetMode)
def test_reused_buffers_do_not_rewrite_an_episode(mode):
    def run(kind):
        env = SyncVectorEnv([partial(tagged, (2, 5), kind)] * 3, copy=False, autoreset_mode=mode)
        return seen(recording(env).learn(100))

    assert same_episodes(run(Scribbling), run(Tagged))


def test_stacked_frames_start_afresh_in_each_episode():
    model = recording(VecFrameStack(BATCHES["dummy"](tagged, 2), 2), step=0.1).learn(90)
    assert len(seen(model)) == 30
    for episode in seen(model):
        tag = episode.features[0, 2]
        assert episode.features.tolist() == [[0, 0, tag, 0, 1], [tag, 0, tag, 1, 1], [tag, 1, tag, 2, 1]]


@pytest.mark.parametrize(
    ("make", "horizon", "expected_horizon", "length"),
    [
        pytest.param(lambda: TimeLimit(Tagged((20,)), 50), None, 50, 20, id="terminated first"),
        pytest.param(lambda: TimeLimit(Tagged((20,)), 8), None, 8, 8, id="truncated first"),
        pytest.param(lambda: TimeLimit(Monitor(Tagged((20,))), 8), None, 8, 8, id="limit outside Monitor"),
        pytest.param(lambda: Tagged((10**9,)), 6, 6, 6, id="no limit but the horizon"),
        pytest.param(lambda: tagged((20,)), 100, 20, 20, id="horizon beyond the limit"),
    ],
)
@pytest.mark.parametrize("n_envs", [1, 3])
def test_an_episode_ends_at_whichever_limit_comes_first(make, horizon, expected_horizon, length, n_envs):
    model = recording(DummyVecEnv([make] * n_envs), horizon=horizon).learn(total_episodes=6)
    assert model.horizon == expected_horizon
    assert len(seen(model)) == 6
    for episode in seen(model):
        assert_whole(episode, length)
    assert [info["l"] for info in model.ep_info_buffer] == [length] * 6


def test_a_reward_rounded_past_its_bound_is_accepted_and_summed_in_float64():
    bound = -(np.pi**2 + 6.404)
    assert np.float32(bound).item() < bound
    env = gym.wrappers.TransformReward(tagged((1000,)), lambda _: bound)
    model = recording(env, batch=1, step=0.1, gamma=1, reward_range=(bound, 0)).learn(total_episodes=1)
    assert model.history[0].mean_return == pytest.approx(1000 * np.float32(bound).item(), rel=1e-12)
