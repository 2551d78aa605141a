"""compare, Comparison, Limit and the command."""

import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from rigs import Dial, dial, lean, left, setting
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from safepg_gym import Comparison, Limit, compare
from safepg_gym.cli import main
from safepg_gym.plots import plot_verdict

LOW, GOOD, HOT = setting(0.1), setting(0.5), setting(0.8)


def test_a_verdict_holds_the_true_gain_and_counts_every_episode():
    env = dial()
    verdict = compare(LOW, GOOD, env, seed=0)
    assert verdict.outcome == "better"
    assert 0 < verdict.interval[0] < 1.2 < verdict.interval[1]
    assert verdict.gain == pytest.approx(1.2)
    # The look for a schedule resets the env 24 times without playing.
    assert verdict.episodes == len(env.unwrapped.seeds) - 24 == 2 * verdict.pairs + 4
    assert all(text in str(verdict) for text in ("Better", "Proved under the assumptions", "(0, 1)"))
    assert plot_verdict(verdict).axes[0].get_title() == "Verdict: better"


def test_the_other_verdicts():
    worse, level = compare(GOOD, LOW, dial(), seed=0), compare(GOOD, setting(0.51), dial(), 101, seed=0)
    assert (worse.outcome, bool(worse), worse.interval[1] < 0) == ("worse", False, True)
    assert (level.outcome, bool(level)) == ("undecided", False)
    assert level.episodes <= 101
    assert "Proved" not in str(level)
    assert "return_range" in str(level)
    forecast = int(str(level).split("about ")[1].split()[0].replace(",", ""))
    assert compare(GOOD, setting(0.51), dial(), seed=0).episodes == pytest.approx(101 + forecast, rel=0.05)


def test_a_tolerance_is_not_called_a_gain():
    verdict = compare(GOOD, setting(0.49), dial(), tolerance=0.5, seed=0)
    assert verdict.outcome == "better"
    assert str(verdict).startswith("Not worse")


def test_better_needs_every_limit():
    hot = [Limit("hot", at_most=0.1)]
    assert compare(LOW, HOT, dial(), 300, limits=hot, seed=0).outcome == "undecided"
    assert "at most 10%" in str(compare(LOW, GOOD, dial(), 300, limits=hot, seed=0))
    fewer = [Limit(lambda info: 1 + info["hot"], at_most=0, worst=6)]
    assert compare(setting(1.0), setting(0.6), dial(), limits=fewer, tolerance=0.5, seed=0)


def test_a_controller_with_memory_starts_each_episode_fresh():
    class Ramp:
        x = 0.3

        def __call__(self, observation):
            self.x += 0.1
            return [self.x]

    assert compare(LOW, Ramp(), dial(), seed=0).gain == pytest.approx(1.2)


def test_memory_that_outlives_an_episode_is_refused():
    class Leaky:
        calls = 0

        def __call__(self, observation):
            Leaky.calls += 1
            return [Leaky.calls / 100]

    with pytest.raises(ValueError, match="other actions"):
        compare(LOW, Leaky(), dial())


def test_a_random_baseline_is_taken():
    env = gym.make("CartPole-v1")
    assert compare(lambda _: env.action_space.sample(), lean, env, seed=0)


class Unseeded(Dial):
    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward * np.random.default_rng().uniform(0.9, 1), *rest


def test_an_env_that_does_not_repeat_needs_trust():
    with pytest.raises(ValueError, match="did not repeat itself"):
        compare(LOW, GOOD, dial(Unseeded))
    env = dial(Unseeded)
    verdict = compare(LOW, GOOD, env, assume_independent=True, seed=0)
    assert "episodes are independent" in str(verdict)
    assert verdict.episodes == 2 * verdict.pairs == len(env.unwrapped.seeds)
    with pytest.raises(ValueError, match="n_jobs"):
        compare(LOW, GOOD, dial(), assume_independent=True, n_jobs=2)


def test_an_env_that_changes_gets_no_verdict():
    class Changing(Dial):
        def reset(self, **keywords):
            self.best = 0.8 if len(self.seeds) < 35 else 0.7
            return super().reset(**keywords)

    verdict = compare(LOW, GOOD, dial(Changing), seed=0)
    assert verdict.outcome == "undecided"
    assert "the env changed" in str(verdict)


def test_rewards_are_the_envs_own_under_vecnormalize():
    env = VecNormalize(DummyVecEnv([dial]), training=False, clip_reward=0.01)
    assert compare(LOW, GOOD, env, seed=0).gain == pytest.approx(1.2)


def test_an_observed_range_is_called_approximate():
    verdict = compare(LOW, GOOD, dial(), reward_range="observed", seed=0)
    assert verdict.outcome == "better"
    assert "Approximate" in str(verdict)
    assert "Proved" not in str(verdict)


@pytest.mark.parametrize(
    ("new", "keywords", "message"),
    [
        (lambda _: 1 / 0, {}, "controller raised ZeroDivisionError"),
        (setting(np.nan), {}, "finite numbers"),
        (lambda _: None, {}, "finite numbers"),
        (lambda _: [0, 1], {}, "shape"),
        ("pid", {}, "must be a function"),
        (GOOD, {"return_range": (0, 1.5)}, "outside return_range"),
        (GOOD, {"limits": [Limit("cold", 0.1)]}, r"needs info\['cold'\].*\['hot'\]"),
        (GOOD, {"limits": [Limit(lambda _: 2.5, 0.1)]}, "worst="),
        (GOOD, {"limits": [Limit(lambda _: -1, 0.1, 5)]}, "from 0 up"),
        (GOOD, {"limits": ["hot"]}, "Limit objects"),
        (GOOD, {"delta": 5}, "delta"),
        (GOOD, {"tolerance": -1}, "tolerance"),
        (GOOD, {"max_episodes": 1e9}, "max_episodes"),
    ],
)
def test_bad_input(new, keywords, message):
    with pytest.raises(ValueError, match=message):
        compare(LOW, new, dial(), **keywords)


def test_a_limit_over_one_needs_worst():
    with pytest.raises(ValueError, match="worst="):
        Limit("cost", at_most=25)


def test_plain_functions_run_without_pytorch_also_in_workers():
    script = """
import sys
sys.path.insert(0, "tests")
from rigs import dial, setting
from safepg_gym import SafeTuner, compare
assert compare(setting(0.1), setting(0.5), dial(), n_jobs=2, seed=0).outcome == "better"
assert SafeTuner(setting, {"x": 0.3}, dial(), n_jobs=2, seed=0).learn(300).history
print("torch" in sys.modules, "stable_baselines3" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False False\n"


def test_pairs_count_in_the_order_of_issue():
    trial = Comparison((0, 1), seed=0)
    first, *later = [trial.ask() for _ in range(60)]
    for ticket in later:
        trial.tell(ticket, float(ticket.policy == "new"))
    assert (trial.verdict.outcome, trial.verdict.pairs) == ("undecided", 0)
    trial.tell(first.id, float(first.policy == "new"))
    assert trial.verdict.outcome == "better"
    assert trial.ask() is None


def test_a_pair_shares_its_seed_and_has_a_random_order():
    trial = Comparison((0, 1), seed=0)
    pairs = [(trial.ask(), trial.ask()) for _ in range(400)]
    assert all(a.seed == b.seed and a.policy != b.policy for a, b in pairs)
    assert len({a.seed for a, _ in pairs}) == 400
    assert abs(sum(a.policy == "new" for a, _ in pairs) - 200) < 39  # 3.9 deviations: one in 10,000


def test_a_lost_ticket_ends_the_comparison():
    trial = Comparison((0, 1), seed=0)
    first, *later = [trial.ask() for _ in range(60)]
    trial.lose(first)
    for ticket in later:
        trial.tell(ticket, float(ticket.policy == "new"))
    assert trial.ask() is None
    assert "an episode was lost" in str(trial.verdict)


def test_a_late_return_out_of_range_withdraws_the_verdict():
    trial = Comparison((0, 1), seed=0)
    *tickets, last = [trial.ask() for _ in range(60)]
    for ticket in tickets:
        trial.tell(ticket, float(ticket.policy == "new"))
    with pytest.raises(ValueError, match="outside"):
        trial.tell(last, -100)
    assert (trial.verdict.outcome, trial.ask()) == ("undecided", None)


@pytest.mark.parametrize("winner", ["old", "new"])
def test_saving_after_every_ticket_changes_nothing(tmp_path, winner):
    verdicts = []
    for saves in (False, True):
        trial = Comparison((0, 1), limits=[Limit("hot", 0.4)], seed=0)
        while ticket := trial.ask():
            if saves:
                trial.save(tmp_path / "trial.json")
                trial = Comparison.load(tmp_path / "trial.json")
            trial.tell(ticket, 0.7 * (ticket.policy == winner), {"hot": False})
        trial.save(tmp_path / "trial.json")
        verdicts += [trial.verdict, Comparison.load(tmp_path / "trial.json").verdict]
    assert verdicts == verdicts[:1] * 4


@pytest.mark.parametrize(
    ("old", "new", "status"), [("left", "lean", 0), ("lean", "left", 3), ("left", "left", 4)]
)
def test_the_command_exits_with_0_only_for_better(old, new, status, tmp_path, capsys):
    flags = ["--env", "CartPole-v1", "--episodes", "60", "--seed", "0", "--plot", str(tmp_path / "gain.png")]
    assert main(["compare", f"rigs:{old}", f"rigs:{new}", *flags]) == status
    assert "Gain: " in capsys.readouterr().out
    assert (tmp_path / "gain.png").stat().st_size


def test_the_command_opens_model_files_and_run_folders(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    DQN("MlpPolicy", "CartPole-v1", buffer_size=1, seed=0).save("dqn")
    SAC("MlpPolicy", "Pendulum-v1", buffer_size=1, use_sde=True).save("sac")
    scaled = PPO("MlpPolicy", VecNormalize(make_vec_env("CartPole-v1")), n_steps=64, seed=0).learn(64)
    scaled.save("ppo")
    assert main(["train", "CartPole-v1", "--episodes", "5", "--out", "run", "--seed", "0"]) == 0
    env = ["--env", "CartPole-v1", "--seed", "0"]
    assert main(["compare", "dqn.zip", "rigs:lean", *env]) == 0
    assert main(["compare", "run", "rigs:lean"]) == main(["compare", "run/model.zip", "rigs:lean", *env]) == 0
    for old, message in [("ppo", "VecNormalize"), ("sac", "acts in"), ("none", "neither"), ("a:b", "import")]:
        assert main(["compare", old, "rigs:lean", *env]) == 1
        assert message in capsys.readouterr().err
    scaled.get_vec_normalize_env().save("ppo_vecnormalize.pkl")
    assert main(["compare", "ppo", "rigs:lean", *env]) == 0
    assert compare(scaled, left, "CartPole-v1", 8).pairs == 3


@pytest.mark.parametrize(
    ("new", "at_most", "message"),
    [(HOT, 0.1, "has 100.0% so far, the old 0.0%, and 10.0% is allowed"), (GOOD, 0, "never happens")],
)
def test_a_limit_that_holds_up_a_verdict_is_named(new, at_most, message):
    text = str(compare(LOW, new, dial(), 100, limits=[Limit("hot", at_most)], seed=0))
    assert "the return is certified, but not every limit" in text
    assert message in text
    assert "tolerance" not in text


@pytest.mark.parametrize(("policy", "remedy"), [(dict, "Pass an instance"), ("model.zip", "PPO.load")])
def test_what_is_not_yet_a_policy_gets_its_remedy(policy, remedy):
    with pytest.raises(ValueError, match=remedy):
        compare(policy, GOOD, dial())


def test_the_command_takes_an_observed_range(capsys):
    assert (
        main(["compare", "rigs:left", "rigs:lean", "--env", "CartPole-v1", "--observed", "--seed", "0"]) == 0
    )
    assert "Approximate" in capsys.readouterr().out
