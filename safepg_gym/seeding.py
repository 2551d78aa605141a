"""Fresh randomness for envs that do not take all of theirs from ``reset(seed=...)``."""

import hashlib
import io
import pickle
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import cloudpickle
import numpy as np
from gymnasium.utils import EzPickle


def seed_globals(seed: np.random.SeedSequence | int) -> None:
    """Trials call this for each episode, so it hashes a number, which is faster than a ``SeedSequence``."""
    source = str(seed).encode() if isinstance(seed, int) else seed.generate_state(4).tobytes()
    number = int.from_bytes(hashlib.sha256(source).digest(), "little")
    np.random.seed(number % 2**32)  # noqa: NPY002
    random.seed(number >> 96)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed((number >> 32) % 2**64)


def global_state() -> tuple[Any, Any, Any]:
    torch = sys.modules.get("torch")
    return np.random.get_state(), random.getstate(), torch and torch.get_rng_state().numpy()  # noqa: NPY002


@contextmanager
def borrowed_globals() -> Iterator[None]:
    """Put the global generators back as they were, however they are seeded meanwhile."""
    numpy_state, python_state, torch_state = global_state()
    try:
        yield
    finally:
        np.random.set_state(numpy_state)  # noqa: NPY002
        random.setstate(python_state)
        if torch_state is not None:
            sys.modules["torch"].set_rng_state(sys.modules["torch"].from_numpy(torch_state))


def pack(env: Any) -> bytes:
    """Pickle an env without its random generators: copies that kept them would repeat each other."""
    numbers: dict[int, int] = {}

    class Packer(cloudpickle.Pickler):
        def persistent_id(self, item: Any) -> tuple[type, int] | None:
            if type(item) in (np.random.Generator, np.random.RandomState, random.Random):
                return type(item), numbers.setdefault(id(item), len(numbers))
            return None

        def reducer_override(self, item: Any) -> Any:
            if not isinstance(item, EzPickle):
                return super().reducer_override(item)
            # Left alone, such an env is rebuilt from its constructor's arguments and loses the user's edits.
            edits = {name: value for name, value in vars(item).items() if _is_picklable(value)}
            recipe = item.__getstate__() if len(edits) < len(vars(item)) else None
            return _rebuild, (type(item), recipe), edits, None, None, _overlay

    file = io.BytesIO()
    Packer(file).dump(env)
    return file.getvalue()


def _is_picklable(value: Any) -> bool:
    try:
        cloudpickle.dumps(value)
    except (pickle.PicklingError, TypeError, ValueError):
        return False
    return True


def _rebuild(kind: type[EzPickle], recipe: dict[str, Any] | None) -> EzPickle:
    env = kind.__new__(kind)
    if recipe is not None:
        env.__setstate__(recipe)
    return env


def _overlay(env: EzPickle, edits: dict[str, Any]) -> None:
    vars(env).update(edits)


class _Unpacker(pickle.Unpickler):
    def __init__(self, packed: bytes, seed: np.random.SeedSequence) -> None:
        super().__init__(io.BytesIO(packed))
        self._seed = seed
        self._generators: dict[int, Any] = {}

    def persistent_load(self, key: tuple[type, int]) -> Any:
        kind, number = key
        if number not in self._generators:
            bits = np.random.PCG64(self._seed.spawn(1)[0])
            self._generators[number] = kind(int(bits.random_raw()) if kind is random.Random else bits)
        return self._generators[number]


def unpack(packed: bytes, seed: np.random.SeedSequence) -> Any:
    """A copy of a packed env, with every generator in it seeded anew."""
    return _Unpacker(packed, seed).load()


def refers_to_env(function: Any) -> bool:
    """Whether a function or an object holds an env, whose state may then be among its inputs."""
    found = []

    class Finder(cloudpickle.Pickler):
        def persistent_id(self, item: Any) -> int | None:
            if any(kind.__name__ in ("Env", "VecEnv", "VectorEnv") for kind in type(item).__mro__):
                found.append(item)
            # A trained model holds the env of its training, but does not read it.
            return 0 if found or type(item).__module__.startswith(("stable_baselines3", "sb3_")) else None

    with suppress(pickle.PicklingError, TypeError, ValueError):
        Finder(io.BytesIO()).dump(function)
    return bool(found)
