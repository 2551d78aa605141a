"""Fresh randomness for envs that do not take all of theirs from ``reset(seed=...)``."""

import io
import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import cloudpickle
import numpy as np
from gymnasium.utils import EzPickle


def seed_globals(seed: np.random.SeedSequence) -> None:
    words = seed.generate_state(8)
    np.random.seed(words[:4])  # noqa: NPY002
    random.seed(words[4:].tobytes())


@contextmanager
def borrowed_globals() -> Iterator[None]:
    """Put the global generators back as they were, however they are seeded meanwhile."""
    numpy_state, python_state = np.random.get_state(), random.getstate()  # noqa: NPY002
    try:
        yield
    finally:
        np.random.set_state(numpy_state)  # noqa: NPY002
        random.setstate(python_state)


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
