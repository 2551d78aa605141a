"""Clocks, memory and the limits of speed, for the benchmarks."""

import re
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import joblib
from joblib.externals.loky import ProcessPoolExecutor

from safepg_gym.rollouts.noise import draw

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


def normals_per_second(cores: int = CORES) -> float:
    """How fast the cores together draw the compiled simulator's noise, and do nothing else."""
    blocks, size = 3_000, 2**17

    def run(core: int) -> None:
        for block in range(blocks):
            draw((core * blocks + block) * size, 0, 1, 1, size)

    with ThreadPoolExecutor(cores) as pool:
        return cores * blocks * size / seconds(lambda: list(pool.map(run, range(cores))), repeats=3)


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(title: str, *cells: str) -> None:
    """Begin a Markdown table."""
    print(f"\n{title}\n")
    row(*cells)
    print("|---" * len(cells) + "|")
