"""What a policy's weights were certified for: the env's scaling and masks, and the user's functions."""

from typing import Any

import torch

from safepg_gym.facts.normalization import Scaling
from safepg_gym.facts.spaces import map_arrays
from safepg_gym.policies import probes
from safepg_gym.policies.head import Head


class KnowsItsInputs:
    """Each attribute is None while it is not known. They travel in the metadata of the state dict."""

    head: Head
    ignores_inputs: bool
    scaling: Scaling | None = None
    has_masks: bool | None = None
    probes: dict[str, Any] | None = None
    _n_probed = 0

    @property
    def assumptions(self) -> tuple[str, ...]:
        unprobed = "your controller, which refers to an env, is unchanged and reads no other episode's state"
        return (unprobed,) * self.head.reads_env

    def describe_inputs(self) -> str:
        names = " and ".join(dict.fromkeys(each["name"] for each in self.scaling or ()))
        return f", on observations that pass through {names}" * bool(names)

    def require_inputs(self, scaling: Scaling, has_masks: bool) -> None:
        """Refuse an env, a controller or features that would give the weights other inputs."""
        probes.require_same_functions(self.head, self.probes or {})
        if self.scaling is not None and not self.ignores_inputs:
            probes.require_same_scaling(self.scaling, scaling)
        if self.has_masks and not has_masks:
            raise ValueError("These weights are for an env with action_masks, and this has none. Add them.")

    def adopt_inputs(self, scaling: Scaling, has_masks: bool) -> bool:
        """Whether the policy has become another: one that keeps to masks that it did not have."""
        has_masks = has_masks and self.head.action_widths is None
        is_other = has_masks and self.has_masks is False
        self.scaling, self.has_masks, self.head.has_masks = scaling, has_masks, has_masks
        return is_other

    def note_probes(self) -> None:
        """Probe the user's functions, again if real observations have come since the last time."""
        if self.probes is None or len(self.head.first_observations) > self._n_probed:
            if self.probes:
                probes.require_same_functions(self.head, self.probes)
            found = probes.probe(self.head)
            probes.require_repeatable(self.head, found)
            self.probes, self._n_probed = found, len(self.head.first_observations)

    def _inputs_state(self) -> dict[str, Any]:
        tensors = map_arrays(torch.tensor, self.probes or {})  # SB3 loads no arrays
        return {"scaling": self.scaling, "has_masks": self.has_masks, "probes": tensors}

    def _load_inputs(self, state: dict[str, Any]) -> None:
        """Refuse weights that are for other inputs; otherwise learn from them what was not known."""
        state = map_arrays(to_numpy, state)
        if "probes" in state:
            probes.require_same_functions(self.head, state["probes"])
        if self.scaling is not None and state.get("scaling") is not None:
            probes.require_same_scaling(state["scaling"], self.scaling)
        if len({self.has_masks, state.get("has_masks")} - {None}) > 1:
            raise ValueError("Only one of these weights and this model's env uses action_masks. Match them.")
        self.probes = state.get("probes", self.probes)
        self.scaling = state.get("scaling") if self.scaling is None else self.scaling
        self.has_masks = state.get("has_masks") if self.has_masks is None else self.has_masks
        self.head.has_masks = bool(self.has_masks)


def to_numpy(values: Any) -> Any:
    return values.cpu().numpy() if isinstance(values, torch.Tensor) else values
