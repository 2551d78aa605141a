"""A learner's model as it was at one moment: a copy that acts, and the files that would restore it."""

import copy
import io
import pickle
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import cloudpickle

from safepg_gym.files import replacing
from safepg_gym.trials.referee import Outcome, Pair

_SCALING = ("obs_rms", "norm_obs", "clip_obs", "epsilon")


class Snapshot:
    def __init__(self, model: Any) -> None:
        self.timesteps: int = model.num_timesteps
        self.screening: list[Outcome] = []  # on the run's screening seeds, in their order
        # The optimizer and gSDE's noise rule out deepcopy. Loading the file would reseed the learner.
        self.model = copy.copy(model)
        self.model.policy = pickle.loads(cloudpickle.dumps(model.policy))
        model.save(file := io.BytesIO())
        self._files, self.statistics = {".zip": file.getvalue()}, None
        if normalizer := model.get_vec_normalize_env():
            self._files["_vecnormalize.pkl"] = pickle.dumps(normalizer)
            found = vars(normalizer)
            self.statistics = {name: copy.deepcopy(found[name]) for name in _SCALING if name in found}

    def pairs_with(self, incumbent: "Snapshot") -> list[Pair]:
        return [(old.row, new.row) for old, new in zip(incumbent.screening, self.screening, strict=False)]

    def write(self, folder: str | Path, stem: str) -> None:
        """Both files are whole before either replaces an old one."""
        with ExitStack() as stack:
            for ending, content in self._files.items():
                stack.enter_context(replacing(Path(folder, stem + ending))).write_bytes(content)
        if not self.statistics:
            Path(folder, f"{stem}_vecnormalize.pkl").unlink(missing_ok=True)
