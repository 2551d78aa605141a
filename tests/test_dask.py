"""The same code on a Dask cluster, which may lose a worker."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import joblib
import numpy as np
import pytest
from distributed import Client, LocalCluster
from gymnasium.wrappers import TimeLimit
from worker_envs import Failing, Hanging

from safepg_gym import SafeAdaptivePG

PATIENCE = 120  # seconds, so that a fault fails the test and does not hang it


@pytest.fixture(scope="module")
def workers(tmp_path_factory):
    """Two worker processes by their ids, with joblib's client connected to their scheduler."""
    with ExitStack() as stack:
        folder = tmp_path_factory.mktemp("dask")
        # Even with no dashboard there is a status server, which needs an address.
        scheduler = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
        cluster = stack.enter_context(LocalCluster(n_workers=0, host="127.0.0.1", scheduler_kwargs=scheduler))
        command = [sys.executable, "-m", "dask", "worker", cluster.scheduler_address, "--host", "127.0.0.1"]
        command += ["--nthreads", "1", "--no-nanny", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        command += ["--local-directory", str(folder)]
        processes = {}
        for _ in range(2):
            environment = os.environ | {"PYTHONPATH": str(Path(__file__).parent)}
            process = stack.enter_context(subprocess.Popen(command, env=environment))
            stack.callback(process.kill)
            processes[process.pid] = process
        stack.enter_context(Client(cluster)).wait_for_workers(2, timeout=PATIENCE)
        yield processes


def learner(env, n_jobs):
    options = {"batch_size": 300, "step_size": 0.001}
    return SafeAdaptivePG(
        TimeLimit(env, 20), meta_optimizer="fixed", meta_optimizer_kwargs=options, n_jobs=n_jobs, seed=0
    )


def test_an_env_that_raises_on_the_cluster_gives_its_own_error(workers, tmp_path):
    model = learner(Failing(tmp_path / "broken", "raise"), n_jobs=-1)
    with joblib.parallel_config("dask"):
        theta = model.learn(total_episodes=300).theta
        (tmp_path / "broken").touch()
        with pytest.raises(ZeroDivisionError, match="the pump has stalled"):
            model.learn(total_episodes=300)
    assert len(model.history) == 1
    assert np.array_equal(model.theta, theta)


def test_losing_a_worker_in_mid_batch_changes_nothing(workers, tmp_path):
    trap, over = tmp_path / "trap", threading.Event()

    def end_the_worker_that_hangs():
        while not over.wait(0.02):
            for sprung in tmp_path.glob("trap.*"):
                process = workers[int(sprung.suffix[1:])]
                process.kill()
                return process.wait(PATIENCE)
        return None

    def set_trap(record):
        if record.episodes == 300:
            trap.touch()

    undisturbed = learner(Hanging(trap), n_jobs=None).learn(total_episodes=900)
    with ThreadPoolExecutor(1) as watcher, joblib.parallel_config("dask"):
        ended = watcher.submit(end_the_worker_that_hangs)
        try:
            model = learner(Hanging(trap), n_jobs=-1).learn(total_episodes=900, on_update=set_trap)
        finally:
            over.set()
    assert ended.result() is not None
    assert sum(process.poll() is None for process in workers.values()) == 1
    assert (len(model.history), model.num_episodes) == (3, 900)
    assert np.array_equal(model.theta, undisturbed.theta)
