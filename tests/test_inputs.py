"""Weights meet only the inputs that they were certified on, and what the user supplies is honoured."""

import importlib
import io
import sys
import threading
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import NormalizeObservation, TimeLimit, TransformObservation
from sb3_contrib import RecurrentPPO
from sb3_contrib.common.maskable.evaluation import evaluate_policy as evaluate_masked
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecNormalize
from toy_envs import BATCHES, Recorder, recording, reloaded, saved, seen, tagged

from safepg_gym import SafeAdaptivePG, freeze_normalizer

RECORDING = {"meta_optimizer": Recorder, "seed": 0}
MOVED = {"policy_kwargs": {"theta": [[-0.3, 0]]}}
lqg = partial(gym.make, "LQG1D-v0")


def normalized(seed=0, env_id="LQG1D-v0", **keywords):
    return freeze_normalizer(VecNormalize(make_vec_env(env_id), **keywords), 100, seed=seed)


def transformed(function):
    return TransformObservation(lqg(), function, None)


WAYS_IN = {
    "load": lambda model, env, _: reloaded(model, env),
    "load, then set_env": lambda model, env, _: reloaded(model).set_env(env),
    "set_env": lambda model, env, _: model.set_env(env),
    "set_parameters": lambda model, env, _: SafeAdaptivePG(env).set_parameters(model.get_parameters()),
    "set_parameters from a file": lambda model, env, path: (
        model.save(path) or SafeAdaptivePG(env).set_parameters(path)
    ),
}


@pytest.mark.parametrize("way", WAYS_IN)
@pytest.mark.parametrize(
    ("trained_on", "given", "message"),
    [
        (normalized, lqg, "pass through VecNormalize, but here they pass through no wrapper"),
        (lqg, normalized, "pass through no wrapper, but here they pass through VecNormalize"),
        (normalized, partial(normalized, seed=1), "VecNormalize has other statistics"),
        (normalized, partial(normalized, clip_obs=1.0), "VecNormalize has other statistics"),
        (lqg, lambda: TransformObservation(lqg(), np.negative, None), "through TransformObservation"),
        (partial(transformed, np.sin), partial(transformed, np.negative), "another function"),
        (partial(transformed, np.sin), partial(transformed, lambda state: np.sin(state)), None),
        (normalized, normalized, None),
        (partial(normalized, norm_obs=False), lqg, None),
    ],
)
def test_every_way_in_checks_the_scaling_of_observations(way, trained_on, given, message, tmp_path):
    enter = partial(WAYS_IN[way], SafeAdaptivePG(trained_on(), **MOVED), given(), tmp_path / "model.zip")
    if message:
        with pytest.raises(ValueError, match=message):
            enter()
    else:
        enter()


def test_statistics_that_change_under_a_model_are_refused():
    env = freeze_normalizer(NormalizeObservation(lqg()), 100, seed=0)
    model = SafeAdaptivePG(env, **MOVED).learn(20)
    freeze_normalizer(setattr(env, "update_running_mean", True) or env, 100, seed=1)
    with pytest.raises(ValueError, match="NormalizeObservation has other statistics"):
        model.learn(20)


def test_a_callback_cannot_thaw_the_normaliser_before_an_update():
    model = SafeAdaptivePG(normalized(), seed=0)
    with pytest.raises(ValueError, match="still updating"):
        model.learn(20_000, lambda names, _: setattr(names["env"], "training", True) or True)
    assert not model.history


def test_a_policy_that_ignores_its_input_takes_any_scaling_but_drops_its_evidence():
    model = recording(lqg()).learn(total_episodes=4)
    model.set_env(normalized(), force_reset=False)
    assert model.abandoned == [4]


def trained(algorithm, env):
    options = {"n_steps": 32, "batch_size": 32} if algorithm is PPO else {"buffer_size": 50}
    return algorithm("MlpPolicy", env, seed=0, policy_kwargs={"net_arch": [4]}, **options).learn(32)


def start_from(source, env):
    if isinstance(source, PPO):
        return SafeAdaptivePG.from_model(source, env)
    return SafeAdaptivePG.from_controller(source, env, std=0.1)


@pytest.mark.parametrize(
    "make",
    [
        lambda: trained(PPO, "LQG1D-v0"),
        lambda: reloaded(trained(PPO, "LQG1D-v0")),
        lambda: reloaded(trained(PPO, "LQG1D-v0"), normalized()),
        lambda: trained(PPO, normalized(norm_obs=False)),
        lambda: trained(SAC, "LQG1D-v0"),
        lambda: reloaded(SafeAdaptivePG("LQG1D-v0")),
    ],
)
def test_a_model_that_was_trained_on_raw_observations_refuses_normalised_ones(make):
    with pytest.raises(ValueError, match="although the model was trained on raw ones"):
        start_from(make(), normalized())


@pytest.mark.filterwarnings("ignore:The model was trained under VecNormalize")
@pytest.mark.parametrize("algorithm", [PPO, SAC])
def test_a_file_that_does_not_say_how_it_was_scaled_is_taken_and_the_baseline_says_so(algorithm):
    source = trained(algorithm, VecNormalize(make_vec_env("LQG1D-v0"), norm_obs=False))
    known, unknown = start_from(source, "LQG1D-v0"), start_from(reloaded(source), "LQG1D-v0")
    states = np.float32([[-1], [0.5]])
    for model in (known, unknown):
        expected = source.predict(states, deterministic=True)[0]
        assert model.predict(states, deterministic=True)[0] == pytest.approx(expected, abs=1e-6)
        assert ("is not known" in reloaded(model).guarantee.baseline) == (model is unknown)
        assert f"your {algorithm.__name__} model" in model.guarantee.baseline


def test_a_foreign_model_needs_its_wrappers_and_a_loaded_one_is_not_taken_for_raw():
    source = trained(PPO, transformed(np.negative))
    with pytest.raises(ValueError, match="pass through TransformObservation"):
        start_from(source, "LQG1D-v0")
    assert "is not known" in start_from(reloaded(source), "LQG1D-v0").guarantee.baseline


def test_a_model_whose_workers_were_closed_is_a_starting_point():
    source = trained(PPO, BATCHES["subproc"](lqg, 1))
    source.env.close()
    assert "your PPO model" in start_from(source, "LQG1D-v0").guarantee.baseline


def test_a_model_keeps_the_gymnasium_normaliser_of_its_training():
    env = freeze_normalizer(NormalizeObservation(lqg()), 100, seed=0)
    source, state = trained(SAC, env), np.float32([1.5])
    expected = source.predict(env.observation(state), deterministic=True)[0]
    assert start_from(source, "LQG1D-v0").predict(state, deterministic=True)[0] == pytest.approx(
        expected, abs=1e-5
    )


@pytest.fixture
def module(tmp_path, monkeypatch):
    """``module(source)`` writes the user's module anew, and imports it."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(source):
        (tmp_path / "plant_room.py").write_text(f"import numpy as np\n{source}")
        sys.modules.pop("plant_room", None)
        importlib.invalidate_caches()
        return importlib.import_module("plant_room")

    yield write
    sys.modules.pop("plant_room", None)


@pytest.mark.parametrize("role", ["controller", "feature function"])
@pytest.mark.parametrize("body", ["{} * s", "np.clip({} * 50 * s, -1, 1)"], ids=["linear", "saturated"])
def test_a_function_that_was_edited_since_the_save_is_refused(role, body, module):
    def make(gain):
        function = module(f"def function(s):\n    return {body.format(gain)}").function
        if role == "controller":
            return SafeAdaptivePG.from_controller(function, "LQG1D-v0", std=0.1)
        return SafeAdaptivePG("LQG1D-v0", policy_kwargs={"features": function})

    model = make(-0.5)
    file, weights = saved(model), model.get_parameters()
    make(-0.5).set_parameters(weights)
    SafeAdaptivePG.load(io.BytesIO(file))
    for gain in (0.5, -0.51):
        other = make(gain)
        for enter in (partial(SafeAdaptivePG.load, io.BytesIO(file)), partial(other.set_parameters, weights)):
            with pytest.raises(ValueError, match=f"The {role} is not the one"):
                enter()


def test_weights_for_a_controller_do_not_fit_a_model_without_one():
    weights = SafeAdaptivePG.from_controller(np.negative, "LQG1D-v0", std=1.0).get_parameters()
    with pytest.raises(ValueError, match="The controller is not the one"):
        SafeAdaptivePG("LQG1D-v0").set_parameters(weights)


def test_an_edit_that_shows_only_on_real_observations_is_refused(module):
    def room():
        return TransformObservation(lqg(), lambda state: state + 20, spaces.Box(-np.inf, np.inf, (1,)))

    source = "def thermostat(s):\n    return -1.0 if s[0] > {} else 1.0"
    model = SafeAdaptivePG.from_controller(module(source.format(20)).thermostat, room(), std=0.1, seed=0)
    file = saved(model.learn(100))
    module(source.format(23))
    with pytest.raises(ValueError, match="The controller is not the one"):
        SafeAdaptivePG.load(io.BytesIO(file))


@pytest.mark.parametrize(
    "features", [lambda batch: batch - batch.mean(axis=0), lambda batch: np.roll(batch, 1)]
)
def test_features_that_mix_the_envs_of_a_batch_are_refused(features):
    with pytest.raises(ValueError, match="its own observation alone"):
        SafeAdaptivePG("LQG1D-v0", policy_kwargs={"features": features})


class Counting:
    """An integrator with a clipped output: 0.1, 0.2 and 0.25 in an episode's three steps."""

    def __init__(self):
        self.total = np.zeros(1)

    def __call__(self, observation):
        self.total += 0.1
        return np.minimum(self.total, 0.25)

    act = __call__


class Predicting:
    def __init__(self):
        self.inner = Counting()

    def predict(self, observations, deterministic):
        return np.array([self.inner(each) for each in observations]), None


class Planning(Counting):
    def predict(self, state, action):
        return state + action


def closure():
    total = 0.0

    def controller(observation):
        nonlocal total
        total += 0.1
        return min(total, 0.25)

    return controller


TOTAL = [0.0]


def with_a_global(observation):
    TOTAL[0] += 0.1
    return min(TOTAL[0], 0.25)


WITH_MEMORY = {
    "object": Counting,
    "method": lambda: Counting().act,
    "predict": Predicting,
    "closure": closure,
    "global": lambda: with_a_global,
    "an MPC": Planning,
}


@pytest.mark.parametrize("name", WITH_MEMORY)
@pytest.mark.parametrize(("kind", "n_envs"), [("dummy", 1), ("dummy", 8), ("next_step", 3)])
def test_each_episode_gets_a_fresh_controller(name, kind, n_envs):
    env = BATCHES[kind](partial(tagged, (1, 2, 3)), n_envs)
    model = SafeAdaptivePG.from_controller(WITH_MEMORY[name](), env, std=1e-9, **RECORDING)
    model = reloaded(model.learn(60), env).learn(60)
    sent = [np.ravel(each) for lane in env.envs for each in lane.unwrapped.actions.values()]
    assert len(sent) > 40
    for actions in sent:
        assert actions == pytest.approx([0.1, 0.2, 0.25][: len(actions)], abs=1e-6)


def test_workers_give_each_episode_a_fresh_controller():
    def run(n_jobs):
        model = SafeAdaptivePG.from_controller(Counting(), lqg(), std=0.1, n_jobs=n_jobs, **RECORDING)
        return [episode.rewards.tolist() for episode in seen(model.learn(total_episodes=10))]

    assert run(None) == run(1)


def test_predict_carries_the_memory_in_its_state():
    controller = Counting()
    model = SafeAdaptivePG.from_controller(controller, tagged(), std=0.1)
    controller(None)  # the model has its own copy
    state, actions = None, []
    for starts in ([True, True], [False, False], [True, False]):
        action, state = model.predict(np.zeros((2, 2)), state, np.array(starts), deterministic=True)
        actions.append(action.ravel())
    assert np.array(actions) == pytest.approx(np.array([[0.1, 0.1], [0.2, 0.2], [0.1, 0.25]]))


def test_a_recurrent_model_is_a_controller_with_memory():
    source = RecurrentPPO("MlpLstmPolicy", "LQG1D-v0", policy_kwargs={"lstm_hidden_size": 4}, seed=0)
    source.policy.action_net.weight.data *= 100
    model = reloaded(SafeAdaptivePG.from_controller(source, "LQG1D-v0", std=0.1))
    ours, theirs = (evaluate_policy(each, make_vec_env("LQG1D-v0", 2, seed=0), 4) for each in (model, source))
    assert ours == pytest.approx(theirs, rel=1e-4)


class Thermostat:
    """With hysteresis, and a memory that no copy can separate."""

    is_on = False

    def __call__(self, observation):
        Thermostat.is_on = observation[0] < -0.5 or (Thermostat.is_on and observation[0] < 0.5)
        return float(Thermostat.is_on)


def test_a_memory_that_cannot_be_copied_is_refused():
    with pytest.raises(ValueError, match="Keep its memory in a picklable object"):
        SafeAdaptivePG.from_controller(Thermostat(), "LQG1D-v0", std=0.1)


def test_copies_of_a_controller_share_its_handles_and_nothing_else(tmp_path):
    env, controller = BATCHES["dummy"](tagged, 3), Counting()
    with (tmp_path / "log").open("w") as controller.log:
        controller.lock = threading.Lock()
        SafeAdaptivePG.from_controller(controller, env, std=1e-9, **RECORDING).learn(18)
    for actions in (each for lane in env.envs for each in lane.unwrapped.actions.values()):
        assert np.ravel(actions) == pytest.approx([0.1, 0.2, 0.25], abs=1e-6)


def test_a_controller_may_read_its_env_and_the_guarantee_says_so():
    env = tagged()
    model = SafeAdaptivePG.from_controller(lambda _: env.unwrapped.tag, env, std=1e-9, **RECORDING)
    for episode in seen(model.learn(6).learn(6)):
        assert np.ravel(env.unwrapped.actions[episode.tag]) == pytest.approx([episode.tag] * 3, abs=1e-6)
    assert any("refers to an env" in each for each in model.guarantee.assumptions)


class Doors(gym.Env):
    """One of three doors is locked, and it cannot be seen which. The first pays 1, the second 0.5."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(3, start=1)
    gamma, reward_range = 1.0, (0, 1)

    def action_masks(self):
        return np.arange(3) != self.locked

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.locked = self.np_random.integers(3)
        return np.ones(1, np.float32), {}

    def step(self, action):
        assert action - 1 != self.locked
        self.locked = self.np_random.integers(3)
        return np.ones(1, np.float32), (3 - action) / 2, False, False, {}


def doors():
    return TimeLimit(Doors(), 2)


@pytest.mark.parametrize("kind", ["single", "n_jobs", "dummy", "next_step", "subproc", "async"])
def test_masks_are_honoured_in_acting_and_every_update_gains(kind, closed):
    env = doors() if kind in ("single", "n_jobs") else closed(BATCHES[kind](doors, 2))
    model = SafeAdaptivePG(env, update="natural", seed=0, n_jobs=1 if kind == "n_jobs" else None)
    odds = np.exp([np.zeros(3), *(each.theta.sum(axis=1) for each in model.learn(1_500).history)])
    allowed = odds[:, None] * (1 - np.eye(3))
    returns = 2 * (allowed @ [1, 0.5, 0] / allowed.sum(axis=2)).mean(axis=1)
    assert (np.diff(returns) > 0).all()
    assert returns[-1] > 1.4  # from 1, and at most 5/3


def test_plain_policy_gradient_follows_the_masked_softmax():
    options = {"step_size": 1.0, "batch_size": 10_000}
    keywords = {"update": "gradient", "horizon": 1, "policy_kwargs": {"bias": False}, "seed": 0}
    model = SafeAdaptivePG(doors(), meta_optimizer="fixed", meta_optimizer_kwargs=options, **keywords)
    # A sample is at most 0.5 in size, so this is over 4.4 standard errors: a false alarm has chance 1e-5.
    assert model.learn(total_episodes=10_000).theta.ravel() == pytest.approx([0.125, 0, -0.125], abs=0.022)


def test_predict_honours_masks_and_insists_on_them():
    model = reloaded(SafeAdaptivePG(doors(), policy_kwargs={"theta": [[9, 0], [1, 0], [0, 0]]}))
    masks = [[False, True, True], [False, False, True]]
    assert model.predict(np.ones((2, 1)), deterministic=True, action_masks=masks)[0].tolist() == [2, 3]
    assert set(model.predict(np.ones((200, 1)), action_masks=masks[0])[0]) == {2, 3}
    assert evaluate_masked(model, Monitor(doors()), 20)[0] > 1
    with pytest.raises(ValueError, match="Give predict action_masks="):
        model.predict(np.ones(1))
    with pytest.raises(ValueError, match="Give 3 true-or-false values"):
        model.predict(np.ones(1), action_masks=[True, False])


def test_weights_for_masks_refuse_an_env_without_them():
    env = doors()
    env.unwrapped.action_masks = None
    with pytest.raises(ValueError, match="for an env with action_masks"):
        reloaded(SafeAdaptivePG(doors()), env)
