"""Clocks, memory and the limits of speed, for the benchmarks."""

import re
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import joblib
import numpy as np
from joblib.externals.loky import ProcessPoolExecutor

from safepg_gym.rollouts.compiled import fill_normal

CORES = joblib.cpu_count()


def seconds(action: Callable[[], object], repeats: int = 1) -> float:
    """The shortest of so many runs."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return min(times)


def peak_megabytes() -> float:
    """Linux only. ``getrusage`` would count the peak of the parent process too."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def in_new_process(function: Callable, *arguments: object):
    """A process has one peak of memory, so each measurement gets its own."""
    with ProcessPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


def normals_per_second() -> float:
    """How fast all cores together draw the compiled simulator's noise, and do nothing else."""
    blocks, size = 1_000, 2**15

    def draw(seed: int) -> None:
        rng, block = np.random.Generator(np.random.SFC64(seed)), np.empty(size)
        for _ in range(blocks):
            fill_normal(rng, block)

    with ThreadPoolExecutor(CORES) as pool:
        return CORES * blocks * size / seconds(lambda: list(pool.map(draw, range(CORES))), repeats=3)
