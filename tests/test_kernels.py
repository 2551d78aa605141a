"""Compiled kernels can be interrupted, need no writable folder, and are never stale."""

import importlib
import os
import pkgutil
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from typing import get_origin

import gymnasium as gym
import numpy as np
import pytest
from numba import types
from numba.core import event
from numba.extending import is_jitted

import safepg_gym
from safepg_gym import SafeAdaptivePG
from safepg_gym.cli import main
from safepg_gym.kernels import kernel

PACKAGE = Path(safepg_gym.__file__).parent
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and permissions")


@contextmanager
def ctrl_c_after(seconds):
    previous, hook = signal.signal(signal.SIGALRM, signal.default_int_handler), sys.unraisablehook
    # Python ignores one that lands in a finalizer, so press again.
    sys.unraisablehook = lambda _: signal.setitimer(signal.ITIMER_REAL, 0.002, 2)
    try:
        signal.setitimer(signal.ITIMER_REAL, seconds, 2)
        yield
    finally:
        sys.unraisablehook = hook
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


def assert_interruptible(action, tries=25):
    def repeat_until_interrupted(seconds):
        with ctrl_c_after(seconds):
            for _ in range(100_000):
                action()

    action()
    for seconds in np.linspace(0.002, 0.02, tries):
        with pytest.raises(KeyboardInterrupt):
            repeat_until_interrupted(seconds)


@kernel()
def two_arrays(size: int) -> tuple[np.ndarray, np.ndarray]:
    return np.sin(np.arange(size)), np.ones(2)


@posix_only
def test_ctrl_c_in_a_kernel_that_returns_arrays_is_a_keyboard_interrupt():
    assert_interruptible(lambda: two_arrays(50_000))


@posix_only
@pytest.mark.parametrize(
    ("method", "n_jobs"), [("bernstein", 1), ("bernstein", 2), ("betting", 1), ("betting", 2)]
)
def test_ctrl_c_in_learn_leaves_a_model_that_saves(tmp_path, method, n_jobs):
    options = {"meta_optimizer": method, "n_jobs": n_jobs, "seed": 0}
    model = SafeAdaptivePG(gym.make("LQG1D-v0"), **options)
    assert_interruptible(lambda: model.learn(total_episodes=100_000 if method == "bernstein" else 3_000))
    model.save(tmp_path / "model.zip")
    loaded = SafeAdaptivePG.load(tmp_path / "model.zip")
    np.testing.assert_array_equal(loaded.theta, model.history[-1].theta if model.history else 0)


def test_ctrl_c_while_a_kernel_compiles_is_not_swallowed():
    class Finalizer:
        def __del__(self):
            signal.raise_signal(signal.SIGINT)

    class Listener(event.Listener):
        def on_start(self, _):
            Finalizer()

        def on_end(self, _):
            pass

    double = kernel()(eval("lambda x: 2 * x"))  # it has no file, so it is never cached
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with event.install_listener("numba:compile", Listener()), pytest.raises(KeyboardInterrupt):
            double(1)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert double(2) == 4


@posix_only
def test_ctrl_c_in_predict_and_true_return():
    env = gym.make("LQG1D-v0")
    model, observations = SafeAdaptivePG(env, seed=0), np.zeros((20_000, 1), np.float32)
    assert_interruptible(lambda: model.predict(observations))
    assert_interruptible(lambda: env.unwrapped.true_return([[-0.3, 0.1]], 1.0))


def test_every_kernel_that_returns_a_tuple_is_annotated_so():
    SafeAdaptivePG(gym.make("LQG1D-v0"), seed=0).learn(total_episodes=500)
    names = [each.name for each in pkgutil.walk_packages([str(PACKAGE)], "safepg_gym.")]
    modules = [importlib.import_module(name) for name in names if "__main__" not in name]
    kernels = [each for module in modules for each in vars(module).values() if is_jitted(each)]
    with_tuples = [
        each
        for each in kernels
        if any(isinstance(found.return_type, types.BaseTuple) for found in each.nopython_signatures)
    ]
    assert with_tuples
    assert all(get_origin(each.py_func.__annotations__["return"]) is tuple for each in with_tuples)


@posix_only
@pytest.mark.parametrize(
    "command",
    [
        "train LQG1D-v0 --method bernstein --episodes 1e9 --out long --overwrite",
        "evaluate run --episodes 1e6",
        "plot run run/../run --overwrite",
        "reproduce --overwrite",
        "audit --jobs 1",
    ],
)
def test_ctrl_c_ends_each_command_with_130(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    assert main(["train", "LQG1D-v0", "--method", "bernstein", "--episodes", "1e4", "--out", "run"]) == 0
    for module in ("audit", "plots", "reproduce", "cli.evaluation"):
        importlib.import_module(f"safepg_gym.{module}")
    for seconds in (0.01, 0.02, 0.03) if command.startswith("plot") else (0.03, 0.06, 0.1):
        with ctrl_c_after(seconds):
            assert main(command.split()) == 130


@pytest.fixture
def install(tmp_path):
    """A small package around the real ``kernels.py``, whose one kernel draws on three other files."""
    package = tmp_path / "safepg_gym"
    (package / "envs").mkdir(parents=True)
    shutil.copy(PACKAGE / "kernels.py", package)
    sources = {
        "__init__": "",
        "constants": "SCALE = 2",
        "unrelated": "OTHER = 2",
        "records": "import collections\nPair = collections.namedtuple('Pair', 'left right')",
        "envs/dynamics": "from safepg_gym import constants\nfrom safepg_gym.kernels import kernel\n"
        "@kernel()\ndef advance(x):\n    return constants.SCALE * x + 1",
        "outer": "from safepg_gym.envs.dynamics import advance\nfrom safepg_gym.kernels import kernel\n"
        "from safepg_gym.records import (\n    Pair,\n)\n"
        "@kernel()\ndef simulate(pair):\n    return advance(pair.left)",
    }
    for name, source in sources.items():
        (package / f"{name}.py").write_text(source)
    return package


def simulate(package, **variables):
    """The kernel's result in a new process, and whether it came from the cache."""
    code = "from safepg_gym.outer import *\nprint(simulate(Pair(10, 20)), len(simulate.stats.cache_hits))"
    env = {name: value for name, value in os.environ.items() if not name.startswith(("NUMBA", "XDG"))}
    out = subprocess.check_output([sys.executable, "-B", "-c", code], cwd=package.parent, env=env | variables)
    return tuple(map(int, out.split()))


def test_no_edit_leaves_a_stale_kernel(install):
    assert simulate(install) == (21, False)
    for name, old, new, expected in [
        ("unrelated", "2", "3", (21, True)),
        ("envs/dynamics", "+ 1", "+ 2", (22, False)),
        ("constants", "2", "3", (32, False)),
        ("records", "left right", "right left", (62, False)),
    ]:
        path = install / f"{name}.py"
        path.write_text(path.read_text().replace(old, new))
        assert simulate(install) == expected


def test_kernels_run_where_no_cache_can_be_written(install):
    # Permissions do not bind root. A file in the place of each cache folder stops any user.
    for blocked in (install / "__pycache__", install / "envs/__pycache__", home := install.parent / "home"):
        blocked.touch()
    assert simulate(install, HOME=str(home), LOCALAPPDATA=str(home)) == (21, False)
    assert not list(install.parent.rglob("*.nbi"))


def test_the_package_imports_its_own_modules_in_the_form_that_the_cache_follows():
    lines = [line for path in PACKAGE.rglob("*.py") for line in path.read_text("utf-8").splitlines()]
    assert not [line for line in lines if line.startswith(("import safepg_gym", "from ."))]
