"""Envs whose episodes are not independent are refused, envs that are fine are not, and changes are seen."""

import random
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import SyncVectorEnv
from gymnasium.wrappers import TimeLimit
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecMonitor, VecNormalize
from toy_envs import BATCHES, Bandit, bandit, raising, recording, reloaded, seen, tagged

from safepg_gym import SafeAdaptivePG
from safepg_gym.facts.describe import describe
from safepg_gym.meta.betting import Betting
from safepg_gym.rollouts.replay import Replayer

NOT_INDEPENDENT = r"may not be independent.*self\.np_random.*assume_independent=True"


class OwnGenerator(Bandit):
    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords)
        self.generator = np.random.default_rng(7)

    def draw(self):
        return self.generator.random()


class NumPyGlobal(Bandit):
    def draw(self):
        return np.random.random()  # noqa: NPY002


class PythonGlobal(Bandit):
    def draw(self):
        return random.random()


class Reseeding(NumPyGlobal):
    """Two common habits: each reset with no seed then draws on the system's entropy."""

    def reset(self, *, seed=None, options=None):
        np.random.seed(seed)  # noqa: NPY002
        self.generator = np.random.default_rng(seed)
        self.length = self.generator.integers(1, 6)
        return super().reset(seed=seed)


class Rounding(Bandit):
    """Like a simulator whose sums run in no fixed order."""

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward * (1 - 2e-7 * (self.steps % 3)), *rest


class Days(Bandit):
    """Reads its days in turn, and shows which it is."""

    days = 365

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.day = self.resets % self.days
        return np.float32([self.day / self.days]), {}


class SeededDays(Days):
    def reset(self, *, seed=None, options=None):
        self.resets = 0 if seed is not None else self.resets
        return super().reset(seed=seed)


class TwoScenarios(Bandit):
    """Takes two scenarios in turn, which differ only in their last reward."""

    def __init__(self, length=20):
        super().__init__(length=length)
        self.counts = [0, 0]

    def step(self, action):
        self.counts[self.resets % 2] += self.t == 0
        observation, _, is_over, *rest = super().step(action)
        return observation, float(is_over and action == self.resets % 2), is_over, *rest


class Wearing(Bandit):
    """What the last episode did carries over to this one."""

    wear = 0.0

    def step(self, action):
        self.wear += 0.01
        observation, reward, *rest = super().step(action)
        return observation / (1 + self.wear), reward, *rest


class Sticky(Bandit):
    """Keeps its seed, and starts every episode from it."""

    def reset(self, *, seed=None, options=None):
        self.kept = self.kept if seed is None else seed
        return super().reset(seed=self.kept)


class Counted(Bandit):
    """Its copy with the next seed plays the same episodes, one earlier."""

    def reset(self, *, seed=None, options=None):
        self.kept = self.kept + 1 if seed is None else seed
        return super().reset(seed=self.kept)


class HiddenDays(Bandit):
    def reset(self, *, seed=None, options=None):
        self.day = self.day + 1 if seed is None else 0
        return super().reset(seed=seed)


class Seasons(Bandit):
    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward * (self.resets % 365 < 90), *rest


class Sampling(Bandit):
    def __init__(self, **keywords):
        super().__init__(**keywords)
        self.observation_space = gym.spaces.Box(0, 1, (1,))

    def draw(self):
        return self.observation_space.sample().item()


class Torch(Bandit):
    def draw(self):
        return torch.rand(1).item()


def batch(kind, make, count, closed):
    return make() if kind in ("single", "n_jobs") else closed(BATCHES[kind](make, count))


def model_of(kind, env, **keywords):
    return SafeAdaptivePG(env, seed=0, n_jobs=1 if kind == "n_jobs" else None, **keywords)


@pytest.mark.parametrize("kind", ["single", "n_jobs", *BATCHES])
@pytest.mark.parametrize(
    "env_class", [Bandit, NumPyGlobal, PythonGlobal, Reseeding, Rounding, Sampling, Torch]
)
def test_an_env_that_repeats_itself_is_taken_and_every_replay_is_counted(kind, env_class, closed):
    env = batch(kind, partial(bandit, chance=0.2, length=3, kind=env_class), 2, closed)
    model = model_of(kind, env)
    while not model.history:
        assert model.learn(total_episodes=100, reset_num_timesteps=False).num_episodes < 5_000
    assert not model.ledger.of("env changed")
    assert "independent" not in str(model.guarantee)
    copies = [env] if kind == "single" else getattr(env, "envs", [])
    if copies:
        assert model.num_timesteps == sum(each.unwrapped.steps for each in copies)
        assert model.num_episodes == sum(each.unwrapped.played for each in copies)


@pytest.mark.parametrize("kind", ["dummy", "next_step", "subproc", "async"])
@pytest.mark.parametrize("chance", [0.25, 0.001])
def test_copies_that_draw_the_same_numbers_are_refused(kind, chance, closed):
    make = partial(bandit, safe=0.8, chance=chance, kind=OwnGenerator)
    model = SafeAdaptivePG(batch(kind, make, 32 if kind == "dummy" else 2, closed), seed=0)
    for _ in range(2):
        with pytest.raises(ValueError, match=NOT_INDEPENDENT):
            model.learn(total_episodes=3_000)
    assert not model.history


@pytest.mark.parametrize("kind", ["single", "n_jobs", "dummy", "async"])
@pytest.mark.parametrize(
    ("env_class", "finding"),
    [
        (Days, "at the start, the observations were"),
        (SeededDays, "follow a schedule"),
        (HiddenDays, "follow a schedule.*attribute day"),
        (Sticky, "sets the env's generator '_np_random' back"),
        (Counted, "sets the env's generator '_np_random' back"),
        (TwoScenarios, "at step 20, the rewards were"),
        (Wearing, "at step 1, the observations were"),
    ],
)
def test_an_env_that_carries_something_over_is_refused(kind, env_class, finding, closed):
    model = model_of(kind, batch(kind, partial(bandit, length=20, kind=env_class), 2, closed))
    with pytest.raises(ValueError, match=f"{finding}.*{NOT_INDEPENDENT}"):
        model.learn(total_episodes=500)
    assert 0 < model.num_episodes < 20


@pytest.mark.parametrize(
    "make", [partial(bandit, kind=TwoScenarios, length=600), partial(bandit, kind=Seasons)]
)
@pytest.mark.parametrize("wrap", [lambda make: make(), lambda make: VecMonitor(DummyVecEnv([make]))])
@pytest.mark.parametrize("callback", [None, lambda *_: True], ids=["no callback", "callback"])
def test_a_rota_is_refused_whoever_resets_the_env(make, wrap, callback):
    with pytest.raises(ValueError, match=NOT_INDEPENDENT):
        SafeAdaptivePG(wrap(make), policy_kwargs={"theta": [[0, 0], [0, 3]]}, seed=0).learn(20_000, callback)


def test_copies_that_share_a_simulator_are_refused():
    class Shared(Bandit):
        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            Shared.context = self.np_random.random()
            return np.float32([Shared.context]), {}

        def step(self, action):
            return np.ones(1, np.float32), Shared.context, True, False, {}

    with pytest.raises(ValueError, match=NOT_INDEPENDENT):
        SafeAdaptivePG(BATCHES["dummy"](partial(bandit, kind=Shared), 4), seed=0).learn(1_000)


@pytest.mark.parametrize("kind", ["dummy", "subproc", "async"])
@pytest.mark.parametrize("env_class", [NumPyGlobal, Sampling])
def test_copies_draw_apart_again_after_a_replay(kind, env_class, closed):
    class Remembering(env_class):
        def draw(self):
            self.draws = [*getattr(self, "draws", []), super().draw()]
            return self.draws[-1]

    env = closed(BATCHES[kind](partial(bandit, kind=Remembering), 2))
    model = SafeAdaptivePG(env, seed=0).learn(total_episodes=400)
    assert model.history
    first, second = model.get_env().get_attr("draws")
    assert not set(first[-40:]) & set(second)


def test_a_refusal_withdraws_the_proof_of_earlier_updates():
    model = SafeAdaptivePG(bandit(), seed=0).learn(total_episodes=200)
    assert model.history
    model.set_env(bandit(kind=Days))
    with pytest.raises(ValueError, match=NOT_INDEPENDENT):
        model.learn(200)
    assert "Proved" not in str(reloaded(model).guarantee)


def test_the_check_is_not_made_again_after_each_load(monkeypatch):
    make = partial(BATCHES["dummy"], partial(bandit, safe=0.5, length=5), 4)
    model = SafeAdaptivePG(make(), seed=0).learn(total_episodes=150)
    monkeypatch.setattr(Replayer, "check", raising(AssertionError))
    assert reloaded(model, make()).learn(total_episodes=400).history


def test_callbacks_find_the_usual_infos_on_replayed_steps():
    def reading(names, _):
        ended = [info for info, done in zip(names["infos"], names["dones"], strict=True) if done]
        return all({"terminal_observation", "episode"} <= info.keys() for info in ended)

    for env_class in (Bandit, NumPyGlobal):
        env = VecMonitor(DummyVecEnv([partial(bandit, kind=env_class)] * 4))
        assert SafeAdaptivePG(env, seed=0).learn(600, reading).history


@pytest.mark.parametrize("n_jobs", [None, 1])
def test_an_edit_in_on_update_reaches_the_collectors_that_run_a_copy(n_jobs):
    model = SafeAdaptivePG("CartPole-v1", seed=0, n_jobs=n_jobs)
    model.learn(
        total_episodes=300,
        on_update=lambda _: model.get_env().env_method("set_wrapper_attr", "x_threshold", 0.0),
    )
    assert [info["l"] for info in model.ep_info_buffer][-20:] == [1] * 20
    assert "the env has changed, and each update holds only for" in str(model.guarantee)


def test_a_replay_stops_at_the_first_difference():
    env = bandit(length=20, kind=Wearing)
    with pytest.raises(ValueError, match=NOT_INDEPENDENT):
        SafeAdaptivePG(env).learn(1_000)
    assert env.unwrapped.steps == 21


def test_workers_reseed_a_generator_of_the_envs_own():
    assert SafeAdaptivePG(bandit(chance=0.2, kind=OwnGenerator), n_jobs=1, seed=0).learn(300).history


@pytest.mark.parametrize("vector", [DummyVecEnv, SyncVectorEnv])
@pytest.mark.parametrize("env_class", [Bandit, NumPyGlobal])
@pytest.mark.parametrize("other", [{"length": 5}, {"chance": 1.0}, {"safe": 0.5}])
def test_copies_that_are_different_tasks_are_refused(vector, env_class, other):
    makers = [partial(bandit, kind=env_class, **each) for each in ({}, {}, {}, other)]
    with pytest.raises(ValueError, match=r"Envs 0 and 3 differ.*draw its parameters in reset"):
        SafeAdaptivePG(vector(makers), seed=0).learn(1_000)


def heavier(env):
    env.unwrapped.model.body_mass[1] *= 2


@pytest.mark.parametrize(
    ("env_id", "edit"),
    [("Pendulum-v1", lambda env: setattr(env.unwrapped, "g", 5.0)), ("InvertedPendulum-v5", heavier)],
)
def test_a_stock_copy_that_was_edited_is_replayed_and_refused(env_id, edit):
    env = DummyVecEnv([partial(gym.make, env_id)] * 2)
    edit(env.envs[1])
    with pytest.raises(ValueError, match="Envs 0 and 1 differ"):
        SafeAdaptivePG(env, seed=0).learn(1_000)


@pytest.mark.parametrize(
    "makers",
    [
        [partial(gym.make, "Pendulum-v1", g=g) for g in (5, 10)],
        [partial(gym.make, "LQG1D-v0", A=A) for A in (0.9, 1)],
        [partial(TimeLimit, Bandit(), limit) for limit in (5, 6)],
    ],
)
def test_copies_that_were_not_made_alike_are_refused_at_once(makers):
    with pytest.raises(ValueError, match="copies of one task"):
        SafeAdaptivePG(DummyVecEnv(makers))


def test_other_arguments_may_be_a_port_so_they_are_only_named():
    spec = gym.envs.registration.EnvSpec("Port-v0", lambda port: Bandit(), max_episode_steps=1)
    with pytest.warns(UserWarning, match="different arguments"):
        model = SafeAdaptivePG(DummyVecEnv([partial(gym.make, spec, port=port) for port in (1, 2)]))
    assert "the 2 envs of the batch are copies of one task" in str(model.guarantee)


def test_one_object_cannot_serve_as_two_copies():
    env = gym.make("CartPole-v1")
    with pytest.raises(ValueError, match="stands in the batch twice"):
        SafeAdaptivePG(SyncVectorEnv([lambda: env] * 2))


def test_resets_that_come_a_step_late_are_no_steps_under_sb3s_wrappers():
    adapter = SafeAdaptivePG(gym.make_vec("CartPole-v1", 4)).get_env()
    episodes = seen(recording(VecMonitor(adapter)).learn(total_episodes=60))
    assert len(episodes) >= 57
    assert max(np.abs(episode.features[0, :4]).max() for episode in episodes) <= 0.05
    assert all(episode.rewards.all() for episode in episodes)
    with pytest.raises(ValueError, match="VecFrameStack would carry one episode into the next"):
        SafeAdaptivePG(VecFrameStack(adapter, 2))


SINGLES = {
    "plain": lambda env: env,
    "under a wrapper": lambda env: VecNormalize(DummyVecEnv([lambda: env]), training=False),
    **{kind: lambda env, kind=kind: BATCHES[kind](lambda: env, 1) for kind in ("next_step", "same_step")},
}


@pytest.mark.parametrize("name", SINGLES)
@pytest.mark.parametrize("callback", [None, lambda *_: True], ids=["no callback", "callback"])
@pytest.mark.parametrize(("calls", "episodes"), [(1, 10), (10, 1)])
def test_a_plant_that_is_assumed_independent_plays_every_episode_that_it_begins(
    name, callback, calls, episodes
):
    env = TimeLimit(TwoScenarios(600), 600)
    model = SafeAdaptivePG(SINGLES[name](env), assume_independent=True, seed=0)
    for _ in range(calls):
        model.learn(total_episodes=episodes, callback=callback)
    assert env.unwrapped.counts == [5, 5]
    assert "episodes are independent" in str(reloaded(model).guarantee)


def test_n_jobs_cannot_be_assumed_independent():
    with pytest.raises(ValueError, match="each would restart its state"):
        SafeAdaptivePG(bandit(kind=Days), assume_independent=True, n_jobs=2)


def test_replays_add_under_two_percent(monkeypatch):
    gathered, observe = [], Betting.observe
    monkeypatch.setattr(
        Betting, "observe", lambda meta, each: gathered.append(each.size) or observe(meta, each)
    )
    env = gym.wrappers.TransformReward(gym.make("LQG1D-v0"), float)
    model = SafeAdaptivePG(env, reward_range=(-4, 0), seed=0).learn(total_episodes=2_000)
    assert len(model.history) > 1
    assert model.num_episodes - sum(gathered) == 12 + len(model.history) < 40


def in_mid_test(env, **keywords):
    model = SafeAdaptivePG(env, seed=0, **keywords)
    while not 0.2 < model.status.evidence < 0.7:
        assert model.learn(total_episodes=2, reset_num_timesteps=False).num_episodes < 1_000
    return model


def slow_bandit():
    return bandit(safe=0.5, length=2)


def assert_change_was_seen(model, updates):
    (change,) = model.ledger.of("env changed")
    assert "changed" in model.ledger.of("abandoned")[0].details["reason"]
    # Any later update rests on episodes from after the change alone.
    assert all(record.episodes - record.batch_size >= change.episodes for record in model.history[updates:])
    assert len(model.history) > updates


@pytest.mark.parametrize("kind", ["single", "n_jobs", "dummy", "subproc"])
@pytest.mark.parametrize("calls", [1, 200], ids=["one long call", "short calls"])
def test_a_change_between_calls_abandons_the_test(kind, calls, closed):
    model = in_mid_test(batch(kind, slow_bandit, 2, closed), n_jobs=1 if kind == "n_jobs" else None)
    updates = len(model.history)
    model.get_env().env_method("set_wrapper_attr", "length", 3)
    for _ in range(calls):
        model.learn(total_episodes=600 // calls)
    assert_change_was_seen(model, updates)


def test_a_curriculum_callback_is_allowed_and_abandons_the_test():
    model = in_mid_test(slow_bandit())
    updates = len(model.history)

    def curriculum(names, _):
        if names["self"].num_timesteps == 4:
            names["env"].env_method("set_wrapper_attr", "length", 3)
        return True

    model.learn(8, curriculum)
    assert_change_was_seen(model.learn(1_500, curriculum), updates)


def test_a_change_to_one_copy_is_refused():
    model = in_mid_test(BATCHES["dummy"](slow_bandit, 3))
    updates, model.get_env().envs[2].unwrapped.length = len(model.history), 3
    with pytest.raises(ValueError, match="Envs 0 and 2 differ"):
        model.learn(1_000)
    assert len(model.history) == updates


@pytest.mark.parametrize(
    ("make", "is_changed"),
    [
        (slow_bandit, False),
        (lambda: BATCHES["dummy"](slow_bandit, 3), False),
        (lambda: bandit(safe=0.5, length=3), True),
    ],
)
def test_a_loaded_test_goes_on_only_in_the_same_task(make, is_changed):
    loaded = reloaded(in_mid_test(slow_bandit()), make()).learn(total_episodes=1)
    assert (len(loaded.abandoned), loaded.status.evidence == 0) == (is_changed, is_changed)


@pytest.mark.parametrize("by_callback", [False, True])
def test_an_edit_to_a_stock_env_abandons_the_test(by_callback):
    env = gym.make("CartPole-v1")
    model = in_mid_test(env)
    updates = len(model.history)

    def edit(*_):
        env.unwrapped.gravity = 5.0
        return True

    assert_change_was_seen(model.learn(8_000, edit if by_callback else edit() and None), updates)


STOCK = [
    spec.id
    for spec in gym.registry.values()
    if str(spec.entry_point).startswith("gymnasium.envs.")
    and not spec.namespace
    and not (spec.id.startswith("Pusher-v4") or ("mujoco" in spec.entry_point and spec.version < 4))
]


@pytest.mark.filterwarnings("ignore:.*out of date")
@pytest.mark.parametrize("env_id", STOCK)
def test_a_stock_env_stays_stock_as_it_runs_and_so_needs_no_replay(env_id, closed):
    env = closed(gym.make(env_id))
    env.action_space.seed(0)
    for seed in range(2):
        env.reset(seed=seed)
        for _ in range(5 if "CarRacing" in env_id else 150):
            if any(env.step(env.action_space.sample())[2:4]):
                break
        assert describe(env).is_stock


def test_a_wrapped_env_whose_physics_never_repeats_exactly_is_taken_on_trust():
    env = DummyVecEnv([lambda: gym.wrappers.FlattenObservation(gym.make("BipedalWalker-v3"))] * 2)
    model = SafeAdaptivePG(env, horizon=100, seed=0).learn(total_episodes=14)
    assert "your changes to BipedalWalker keep its episodes independent" in str(model.guarantee)


def test_nothing_is_replayed_where_nothing_is_promised():
    model = SafeAdaptivePG(bandit(kind=Days), meta_optimizer="fixed").learn(total_episodes=100)
    assert len(model.history) == 1


def test_an_env_with_a_time_limit_of_its_own_is_replayed_to_the_horizon_only():
    env = tagged((50,))
    SafeAdaptivePG(env, horizon=5).learn(total_episodes=2)
    assert env.unwrapped.steps == 10
