"""The ``safepg`` command, as a user runs it."""

import csv
import re
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from scipy import stats

from safepg_gym import SafeAdaptivePG
from safepg_gym.cli import main
from safepg_gym.cli.folder import RunFolder

PAPER = "LQG1D-v0 --method bernstein --delta 0.95 --set meta_optimizer_kwargs.empirical_range=true --seed 0"
FALSE_ALARM = 1e-4

OWN_ENV = """
import gymnasium as gym
import numpy as np

class Tank(gym.Env):
    observation_space = action_space = gym.spaces.Box(-1.0, 1.0)
    reward_range = (-4.0, 0.0)

    def __init__(self, breaks_at=None):
        self.steps, self.breaks_at = 0, breaks_at

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        if self.steps == self.breaks_at:
            raise RuntimeError("the pump\\nbroke")
        return np.zeros(1, np.float32), -float(action[0] - 0.8) ** 2, False, False, {}

gym.register("Tank-v0", Tank, max_episode_steps=1)
"""

MASKED_ENV = """
import gymnasium as gym
import numpy as np

class Masked(gym.Env):
    observation_space, action_space = gym.spaces.Box(-1.0, 1.0), gym.spaces.Discrete(3)
    reward_range = (0.0, 2.0)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.forbidden = self.np_random.integers(3)
        return np.zeros(1, np.float32), {}

    def action_masks(self):
        return np.arange(3) != self.forbidden

    def step(self, action):
        assert action != self.forbidden
        self.forbidden = self.np_random.integers(3)
        return np.zeros(1, np.float32), float(action), False, False, {}

gym.register("Masked-v0", Masked, max_episode_steps=3)
"""


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())


@pytest.fixture
def safepg(capsys):
    """Run a command in this process. With ``fails``, check that it gives one line with that text in it."""

    def run(command, *more, fails=None):
        status = main([*command.split(), *more])
        out, err = capsys.readouterr()
        if fails is None:
            assert status == 0, err
        else:
            assert status != 0
            (line,) = [line for line in err.splitlines() if not line.startswith("Learning")]
            assert line.startswith("Error: ")
            assert fails in line
        return out

    return run


def run_process(command, setup=""):
    code = f"import sys\n{setup}\nfrom safepg_gym.cli import main\nsys.exit(main())"
    return subprocess.run(
        [sys.executable, "-P", "-c", code, *command.split()], capture_output=True, text=True
    )


def saved(folder="run"):
    return SafeAdaptivePG.load(Path(folder, "model.zip"))


def recovered():
    return RunFolder.open(Path("run")).load(gym.make("LQG1D-v0"))


def contents(folder="run"):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.name != ".lock"}


def assert_same_records(first, second):
    np.testing.assert_equal(list(map(tuple, first)), list(map(tuple, second)))


def test_help_imports_nothing_heavy():
    block = "sys.modules.update(dict.fromkeys(['torch', 'numba', 'matplotlib', 'scipy']))"
    result = run_process("--help", block)
    assert result.returncode == 0, result.stderr
    assert all(name in result.stdout for name in ("train", "evaluate", "plot", "reproduce", "audit"))


def test_train_is_the_python_run_and_the_folder_holds_all_of_it(safepg):
    out = safepg("train LQG1D-v0 --seed 3 --episodes 3e3 --delta 1e-1 --std 0.9")
    model = SafeAdaptivePG(gym.make("LQG1D-v0"), seed=3, delta=0.1, policy_kwargs={"std": 0.9})
    model.learn(total_episodes=3_000)
    folder = RunFolder.open(Path("runs/LQG1D-v0_1"))
    assert model.history
    assert_same_records(saved(folder.path).history, model.history)
    assert_same_records(folder.history().history, model.history)
    assert folder.history().abandoned == model.abandoned
    assert str(model.guarantee) in out
    assert not re.search("[\x1b\r]", out)
    with folder.history_file.open(newline="") as file:
        last = [row for row in csv.DictReader(file) if row["outcome"] == "accepted"][-1]
    assert float(last["theta_0_0"]) == model.theta[0, 0]


def test_the_recorded_settings_repeat_a_run_that_had_no_seed(safepg):
    safepg("train LQG1D-v0 --method fixed --episodes 300 --out", "first run")
    safepg("train LQG1D-v0 --out again --preset", "first run/settings.yml")
    assert len(saved("again").history) == 3
    assert contents("again")["history.csv"] == contents("first run")["history.csv"]


def test_a_folder_is_never_overwritten_unasked(safepg):
    for _ in range(2):
        safepg("train LQG1D-v0 --episodes 10")
    assert sorted(path.name for path in Path("runs").iterdir()) == ["LQG1D-v0_1", "LQG1D-v0_2"]
    safepg(f"train {PAPER} --episodes 3000 --out run")
    Path("run/notes.txt").write_text("mine")
    before = contents()
    safepg("train LQG1D-v0 --out run", fails="--overwrite")
    safepg("train LQG1D-v0 --out run --overwrite --delta 2", fails="delta")
    safepg("train LQG1D-v0 --out run --overwrite --method fixed", fails="--steps")
    assert contents() == before
    safepg("train LQG1D-v0 --out run --overwrite --episodes 1")
    assert (saved().num_episodes, contents()["notes.txt"]) == (1, b"mine")


def test_two_processes_cannot_train_in_one_folder(safepg):
    safepg("train LQG1D-v0 --episodes 1 --out run")
    with RunFolder(Path("run")).locked():
        safepg("train --resume run --episodes 5", fails="Another process")
        safepg("train LQG1D-v0 --out run --overwrite", fails="Another process")
    assert saved().num_episodes == 1


def test_resume_adds_to_the_run(safepg):
    safepg(f"train {PAPER} --episodes 5000 --out run")
    before = saved().history
    safepg("train --resume run", fails="spent its budget")
    safepg("train LQG-v0 --resume run", fails="not LQG-v0")
    safepg("train --resume run --steps 10 --std 0.3", fails="cannot change its policy_kwargs")
    safepg("train --resume run --steps 10 --method hoeffding", fails="cannot change its meta_optimizer")
    safepg("train --resume run --steps 1e5 --delta 0.9")
    model, folder = saved(), RunFolder(Path("run"))
    assert (model.num_episodes, model.delta, model.guarantee.delta) == (10_000, 0.9, 0.95)
    assert len(model.history) > len(before)
    assert_same_records(model.history[: len(before)], before)
    assert_same_records(folder.history().history, model.history)
    assert folder.settings()[1]["n_timesteps"] == 200_000


def interrupt_at_update(number, signal_name):
    return f"""
import os, signal
from safepg_gym.cli import training
signal.signal(signal.SIGINT, signal.default_int_handler)
training._show = lambda number, record: number == {number} and os.kill(os.getpid(), signal.{signal_name})
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize(("signal_name", "status"), [("SIGINT", 130), ("SIGKILL", -9)])
def test_a_signal_loses_no_update_and_resume_finishes_the_budget(safepg, signal_name, status):
    result = run_process(f"train {PAPER} --episodes 1e5 --out run", interrupt_at_update(40, signal_name))
    assert result.returncode == status, result.stderr
    safepg(f"train {PAPER} --episodes 1e5 --out whole")
    expected = saved("whole").history[:40]
    if status == -signal.SIGKILL:
        with Path("run/run.journal").open("a") as file:
            file.write('0badf00d ["accepted", 99999, {"epi')  # a line cut short
    else:
        assert "40 updates kept. To go on: safepg train --resume run" in result.stdout
    assert_same_records(recovered().history, expected)
    np.testing.assert_array_equal(recovered().theta, expected[-1].theta)
    assert "after 40 updates" in safepg("evaluate run --episodes 2")

    safepg("train --resume run")
    assert saved().num_episodes == 100_000
    assert_same_records(saved().history[:40], expected)
    assert_same_records(RunFolder(Path("run")).history().history, saved().history)


def test_saving_costs_a_fixed_share_of_a_run_however_long(safepg, monkeypatch):
    # On this clock an update takes one tick, and so does saving one record.
    clock, save = SimpleNamespace(updates=0, saving=0), SafeAdaptivePG.save

    def costly_save(model, path):
        clock.saving += len(model.history)
        save(model, path)

    monkeypatch.setattr(SafeAdaptivePG, "save", costly_save)
    monkeypatch.setattr("safepg_gym.cli.training._show", lambda number, _: setattr(clock, "updates", number))
    monkeypatch.setattr("safepg_gym.cli.folder.monotonic", lambda: clock.updates + clock.saving)
    safepg(f"train {PAPER} --episodes 5e5 --out run")
    assert clock.updates > 1_000
    assert clock.updates < clock.saving < 2.1 * clock.updates


def test_an_env_in_the_current_directory_trains_without_matplotlib():
    Path("my_tank.py").write_text(OWN_ENV)
    block = "sys.modules['matplotlib'] = None"
    result = run_process("train my_tank:Tank-v0 --episodes 2000 --seed 0 --out run", block)
    assert result.returncode == 0, result.stderr
    assert saved().theta[0, -1] > 0.2
    for command in ("plot run", "reproduce --quick"):
        result = run_process(command, block)
        assert result.returncode == 1
        assert result.stderr == "Error: Pictures need matplotlib: pip install 'safepg_gym[plot]'.\n"


def test_an_error_in_the_env_is_one_line_and_keeps_the_updates(safepg):
    Path("breaking_tank.py").write_text(OWN_ENV)
    command = (
        "train breaking_tank:Tank-v0 --method fixed --steps 999 --set env_kwargs.breaks_at=250 --out run"
    )
    safepg(command, fails="RuntimeError in breaking_tank.py, line 19: the pump broke")
    assert len(saved().history) == 2


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("train", "Name an env"),
        ("trian", "trian"),
        ("train LQG1D-v0 --detla 0.1", "--delta"),
        ("train LQG1D-v0 --delta x", "--delta"),
        ("train LQG1D-v0 --steps 1.5", "--steps must be a whole number"),
        ("train LQG1D-v0 --method bernstien", "Did you mean 'bernstein'"),
        ("train LQG1D-v0 --set delta", "KEY=VALUE"),
        ("train LQG1D-v0 --preset missing.yml", "missing.yml: No such file"),
        ("train Nothing-v0", "module:Id"),
        ("train nothing:Here-v0", "No module named 'nothing'"),
        ("train --resume nowhere", "not a run folder"),
        ("train --resume nowhere --out there", "Leave out"),
        ("evaluate nowhere", "not a run folder"),
        ("evaluate nowhere --episodes 1", "--episodes"),
        ("plot nowhere", "not a run folder"),
        ("reproduce --only poster", "Unknown study"),
        ("audit --method t-tset", "Did you mean 't-test'"),
    ],
)
def test_an_error_is_one_line_and_leaves_nothing_behind(safepg, command, cause):
    safepg(command, fails=cause)
    assert not list(Path().iterdir())


@pytest.mark.skipif(sys.platform == "win32", reason="Windows forbids such a name")
def test_a_name_reaches_the_console_as_text(safepg):
    assert "in [red]a\\x1b[2J[/]" in safepg("train LQG1D-v0 --episodes 1 --out", "[red]a\x1b[2J[/]")


def test_evaluate_measures_each_return_and_says_which_is_guaranteed(safepg):
    safepg("train LQG1D-v0 --steps 0 --set policy_kwargs.theta=[[-0.3,0.1]] --horizon 6 --out run")
    out = safepg("evaluate run --episodes 1500")
    lines = re.findall(r"^(\w+) +(\w+) +(\S+) \+/- (\S+) +(.*)$", out, re.MULTILINE)
    assert len(lines) == 4
    env = gym.make("LQG1D-v0").unwrapped
    for policy, kind, mean, margin, note in lines:
        std, gamma = float(policy == "stochastic"), 0.9 if kind == "discounted" else 1
        tolerance = float(margin) / stats.norm.isf(0.025) * stats.norm.isf(FALSE_ALARM / 8)
        assert float(mean) == pytest.approx(env.true_return([[-0.3, 0.1]], std, gamma, 6), abs=tolerance)
        assert (note != "none") == ((policy, kind) == ("stochastic", "discounted"))


def test_evaluate_repeats_with_its_seed_and_opens_a_bare_model(safepg):
    safepg("train LQG1D-v0 --method fixed --episodes 100 --envs 2 --out run")
    before = contents()
    first = safepg("evaluate run --episodes 5")
    assert first == safepg("evaluate run/model.zip --env LQG1D-v0 --episodes 5")
    assert first != safepg("evaluate run --episodes 5 --seed 1")
    assert "about this return" not in first
    assert contents() == before
    safepg("evaluate run/model.zip", fails="--env")


def test_evaluate_honours_action_masks(safepg):
    Path("masked.py").write_text(MASKED_ENV)
    safepg("train masked:Masked-v0 --episodes 200 --seed 0 --out run")
    assert "about this return" in safepg("evaluate run --episodes 50")


@pytest.mark.parametrize("how", ["--assume-independent", "--set assume_independent=true", "--preset rig.yml"])
def test_an_env_that_cannot_repeat_itself_needs_assume_independent(safepg, how):
    Path("rig.py").write_text(OWN_ENV.replace("Tank-v0", "Rig-v0").replace("0.8)", "1 / self.steps)"))
    Path("rig.yml").write_text("Rig-v0:\n  assume_independent: true\n")
    safepg("train rig:Rig-v0 --episodes 300 --seed 0", fails="assume_independent")
    safepg(f"train rig:Rig-v0 --episodes 300 --seed 0 --out run {how}")
    assert "Assumed, not checked" in safepg("train --resume run --episodes 10")
    assert saved().assume_independent


def test_plot_draws_runs_and_keeps_an_earlier_picture(safepg):
    safepg(f"train {PAPER} --episodes 3000 --out", "_a $\\b$")
    safepg("train CartPole-v1 --method fixed --episodes 200 --out cart")
    safepg("plot cart --out runs.svg", "_a $\\b$")
    assert "_a $\\b$" in Path("runs.svg").read_text()
    safepg("plot cart --out runs.svg", fails="--overwrite")
    safepg("plot cart --out runs.xyz", fails="xyz")
    Path("cart/history.csv").write_text("outcome,episodes\naccepted,many\n")
    safepg("plot cart")


@pytest.mark.parametrize("exceeds", [False, True])
def test_audit_passes_its_flags_on_and_fails_when_delta_is_exceeded(monkeypatch, capsys, exceeds):
    calls = []

    def run_audit(**keywords):
        calls.append(keywords)
        return [SimpleNamespace(exceeds_delta=False), SimpleNamespace(exceeds_delta=exceeds)]

    audit = SimpleNamespace(
        run_audit=run_audit, format_findings=lambda findings: f"{len(findings)}\nfindings"
    )
    monkeypatch.setitem(sys.modules, "safepg_gym.audit", audit)
    flags = "--runs 7 --delta 0.1 --delta 0.2 --method t-test --jobs 1 --seed 4"
    assert main(["audit"]) == main(["audit", *flags.split()]) == int(exceeds)
    assert calls == [
        {"runs": 1000, "deltas": (0.05, 0.5), "method": "betting", "n_jobs": -1, "seed": 0},
        {"runs": 7, "deltas": (0.1, 0.2), "method": "t-test", "n_jobs": 1, "seed": 4},
    ]
    assert capsys.readouterr().out == "2\nfindings\n" * 2
