"""The policies: a linear head on features. PyTorch holds the weights; NumPy runs them."""

import inspect
import itertools
import math
import warnings
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3 import PPO, SAC, TD3
from stable_baselines3.common.distributions import Distribution
from stable_baselines3.common.policies import BasePolicy
from torch import nn

from safepg_gym import checks
from safepg_gym.core.distributions import Parameters
from safepg_gym.core.network import Network
from safepg_gym.facts.spaces import flat_bounds, leaves, map_arrays, select
from safepg_gym.policies import export, keywords
from safepg_gym.policies.features import FeatureMap, Normalizer, relu
from safepg_gym.policies.head import Head, make_head
from safepg_gym.policies.images import in_layout
from safepg_gym.policies.inputs import KnowsItsInputs, to_numpy

MAX_FEATURES = MAX_TRAINED_UNITS = 4_096
# New units must bend within the range of their inputs, and each in another place.
_WEIGHT_SCALE, _OFFSET_SCALE = 2.5, 0.5


class LinearPolicy(KnowsItsInputs, BasePolicy):
    """A Gaussian with mean ``centre of the action box + theta @ φ(s)``, or a softmax of ``theta @ φ(s)``.

    docs/reference.md describes the keywords, which users give as ``policy_kwargs``.
    """

    default_net_arch: tuple[int, ...] = ()
    theta: nn.Parameter
    std: torch.Tensor | None
    _epsilon, learn_network = 1.0, False
    training_device: Any = "cpu"
    _viewed: tuple[Any, Parameters] | None = None

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        seed: int | None = None,
        *,
        std: Any = None,
        log_std_init: float | None = None,
        learn_std: bool = False,
        learn_network: bool = False,
        bias: bool = True,
        theta: Any = None,
        features: Callable[[Any], Any] | None = None,
        feature_bound: float | None = None,
        net_arch: Any = None,
        activation_fn: type[nn.Module] = nn.Tanh,
        normalizer: tuple[Any, Any, Any] | None = None,
        controller: Any = None,
        epsilon: float | None = None,
    ) -> None:
        self._given = {name: value for name, value in locals().items() if name not in ("self", "__class__")}
        super().__init__(observation_space, action_space)
        n_outputs = keywords.count_outputs(action_space)
        self.learn_std, self.has_bias = checks.flag("learn_std", learn_std), checks.flag("bias", bias)
        self.feature_bound = (
            math.inf if feature_bound is None else checks.number("feature_bound", feature_bound)
        )
        if not (isinstance(activation_fn, type) and issubclass(activation_fn, nn.Module)):
            raise ValueError(f"activation_fn must be a class such as torch.nn.Tanh, got {activation_fn!r}.")
        self._activation_fn = activation_fn
        vars(self)["activation"] = activation_fn().requires_grad_(False).eval()  # no part of the state dict
        self.n_inputs = keywords.count_inputs(observation_space, features)
        widths = self._widths(net_arch)
        n_features = self.n_inputs + sum(widths[-1:]) + self.has_bias
        if n_features > MAX_FEATURES:
            raise ValueError(
                f"The policy would have {n_features:,} features, and the limit is {MAX_FEATURES:,}. "
                "Pass policy_kwargs={'features': ...} with a function that gives fewer."
            )
        network_rng = np.random.default_rng(seed).spawn(1)[0]
        self.seed_actions(seed)
        box = flat_bounds(observation_space) if features is None else np.full((2, self.n_inputs), np.inf)
        self.learn_network = checks.flag("learn_network", learn_network) and bool(widths)
        if self.learn_network and sum(widths) > MAX_TRAINED_UNITS:
            raise ValueError(
                f"net_arch has {sum(widths):,} units, and the limit for training is {MAX_TRAINED_UNITS:,}. "
                "Use a smaller network, or pass policy_kwargs={'learn_network': False}."
            )
        self.hidden = nn.ParameterList(map(_frozen, _random_layers(network_rng, box[0], box[1], widths)))
        self.theta = _frozen(keywords.checked_theta(theta, n_outputs, n_features))
        if isinstance(action_space, spaces.Box):
            self.register_buffer(
                "std", torch.from_numpy(keywords.checked_std(action_space, std, log_std_init))
            )
        elif std is not None or learn_std:
            raise ValueError("std and learn_std need Box actions, and these are discrete. Leave them out.")
        else:
            self.std = None
        self.first_std = None if self.std is None else tuple(self.std.tolist())
        self._epsilon = keywords.checked_epsilon(epsilon, controller is not None and self.std is None)
        self.note_probes()

    def describe(self, name: str | None = None) -> str:
        """This policy as the baseline of a guarantee."""
        name = name or ("the starting policy" if self.head.controller is None else "your controller")
        if self.std is None:
            exploring = f" plus random actions with chance {self._epsilon:g}"
            return name + (", with sampled actions" if self.head.controller is None else exploring)
        return f"{name} plus noise of sigma = {', '.join(dict.fromkeys(f'{each:.3g}' for each in self.std))}"

    @property
    def ignores_inputs(self) -> bool:  # type: ignore[override]
        return self.head.controller is None and not self.view().theta[:, : -self.has_bias or None].any()

    def seed_actions(self, seed: int | None) -> None:
        """Seed the noise of ``predict``, which no collector shares."""
        self._rng = np.random.default_rng(seed).spawn(2)[1]

    def reset_noise(self, n_envs: int = 1) -> None:
        """Scripts for gSDE call this to get new noise. Here every action has its own already."""

    def _widths(self, net_arch: Any) -> list[int]:
        if isinstance(net_arch, dict):
            net_arch = net_arch.get("pi", [])
        if not isinstance(net_arch, list | tuple | None):
            raise ValueError(f"net_arch must be a list of layer widths such as [64], got {net_arch!r}.")
        if net_arch and not self.default_net_arch:
            raise ValueError('LinearPolicy has no hidden layers. Use "MlpPolicy" with net_arch.')
        widths = self.default_net_arch if net_arch is None else net_arch
        return [checks.count("Each width in net_arch", width, most=MAX_FEATURES) for width in widths]

    @cached_property
    def head(self) -> Head:  # type: ignore[override]
        """The NumPy form of this policy. It shares the hidden weights' memory."""
        arrays = [each.numpy() for each in self.hidden]
        normalizer, controller = self._given["normalizer"], self._given["controller"]
        features = FeatureMap(
            self.observation_space,
            self.n_inputs,
            self.has_bias,
            self._given["features"],
            normalizer and Normalizer(*(np.reshape(part, (-1, 1)) for part in normalizer)),
            tuple(zip(arrays[::2], arrays[1::2], strict=True)),
            _NUMPY_ACTIVATIONS.get(self._activation_fn)
            or partial(_through_torch, self._activation_fn().double()),
            self.feature_bound,
        )
        head = make_head(features, self.action_space, controller, self._epsilon)
        head.has_masks = bool(self.has_masks)
        return head

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: value for name, value in super().__getstate__().items() if name not in ("head", "_viewed")
        }

    def to(self, *args: Any, **kwargs: Any) -> "LinearPolicy":
        return self  # NumPy shares the weights, so they stay on the CPU in float64

    def view(self) -> Parameters:
        """The weights in NumPy, sharing memory."""
        # The loop calls this thrice an update, and PyTorch's attribute look-up and `numpy` are slow.
        theta, std = self._parameters["theta"], self._buffers.get("std")
        assert theta is not None
        addresses = theta.data_ptr(), None if std is None else std.data_ptr()
        if self._viewed is None or self._viewed[0] != addresses:
            hidden = sum(self.head.features.layers, ()) if self.learn_network else ()
            self._viewed = addresses, Parameters(theta.numpy(), None if std is None else std.numpy(), hidden)
        return self._viewed[1]

    def assign(self, parameters: Parameters) -> None:
        live = self.view()
        live.theta[...] = parameters.theta
        if live.std is not None:
            live.std[...] = parameters.std
        for mine, theirs in zip(live.hidden, parameters.hidden, strict=False):
            mine[...] = theirs

    def network(self) -> Network | None:
        """The hidden layers, if they are trained."""
        form = Network(
            self.n_inputs, self.head.features.activation, self._activation_fn, self.training_device
        )
        return form if self.learn_network else None

    def load_state_dict(self, state_dict: Any, strict: bool = True, assign: bool = False) -> Any:
        # PyTorch would copy the tensors that fit before it complains of the rest.
        mine = self.state_dict()
        if strict and mine.keys() != state_dict.keys():
            raise ValueError(f"The weights hold {list(state_dict)}, but this policy has {list(mine)}.")
        if mine.keys().isdisjoint(state_dict):
            warnings.warn(f"Nothing was loaded: this policy's weights are named {list(mine)}.", stacklevel=2)
        for name in mine.keys() & state_dict.keys():
            values = state_dict[name]
            if values.shape != mine[name].shape:
                raise ValueError(
                    f"{name} must have shape {tuple(mine[name].shape)}, got {tuple(values.shape)}."
                )
            if not values.isfinite().all() or (name == "std" and (values <= 0).any()):
                raise ValueError(f"{name} must be finite, and std positive; the policy is unchanged.")
        self._load_inputs(getattr(state_dict, "_metadata", {}).get("", {}).get("inputs", {}))
        return super().load_state_dict(state_dict, strict)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        state = super().state_dict(*args, **kwargs)
        if hasattr(state, "_metadata") and not kwargs.get("prefix"):
            state._metadata[""]["inputs"] = self._inputs_state()
        return state

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[np.ndarray, Any]:
        """The state holds a controller's memory, and is advanced in place. With None, an episode begins."""
        batch, count, is_batch = self._as_batch(observation)
        head, shape, memory = self.head, (self.head.n_outputs, count), [None] * count
        noise = np.zeros(shape) if deterministic else head.distribution.noise(self._rng, shape)
        if head.controller is not None and state is not None:
            starts = np.broadcast_to(False if episode_start is None else episode_start, count)
            memory = [None if is_start else each for each, is_start in zip(state[0], starts, strict=True)]
        offsets = head.offsets(batch, memory, self._checked(action_masks))
        actions = head.act(self.view(), batch, np.ones((head.features.size, count)), noise, offsets)
        if memory[0] is not None:
            state = (np.fromiter(memory, object, count),)
        return (actions if is_batch else actions.squeeze(axis=0)), state

    def forward(
        self, obs: Any, deterministic: bool = False, action_masks: Any = None
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """``predict``'s actions, values (0: there is no critic) and log densities, traceable for export."""
        outputs = export.outputs(self, obs)
        if self._checked(action_masks) is not None:
            outputs = outputs.masked_fill(~torch.as_tensor(action_masks).bool(), -1e30)
        actions, log_probs = export.act(self.head, outputs, self.std, deterministic)
        return actions, torch.zeros_like(outputs[:, :1]), log_probs

    def get_distribution(self, observation: Any, action_masks: Any = None) -> Distribution:
        """The distribution of the unclipped actions, as SB3's actor-critic policies give it."""
        batch, count, _ = self._as_batch(map_arrays(to_numpy, observation))
        features = np.ones((self.head.features.size, count))
        self.head.features.fill(batch, features)
        offsets = self.head.offsets(batch, [None] * count, self._checked(action_masks))
        return export.distribution(
            self.head, torch.from_numpy((self.view().theta @ features + offsets).T), self.std
        )

    def _checked(self, masks: Any) -> Any:
        if masks is None and self.has_masks:
            raise ValueError(
                "This policy was certified with the env's action masks. Give predict action_masks=..., and "
                "evaluate it with sb3_contrib's MaskableEvalCallback or maskable evaluate_policy."
            )
        return masks

    def _predict(self, observation: Any, deterministic: bool = False) -> torch.Tensor:
        actions, _ = self.predict(map_arrays(to_numpy, observation), deterministic=deterministic)
        return torch.from_numpy(actions)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return dict(self._given)

    def _as_batch(self, observation: Any) -> tuple[Any, int, bool]:
        if isinstance(observation, tuple) and not isinstance(self.observation_space, spaces.Tuple):
            if isinstance(observation[-1], dict):
                raise ValueError(
                    "predict takes an observation, not the (observation, info) pair that reset returns."
                )
            observation = np.array(observation)
        observation, batch_shapes = in_layout(self.observation_space, observation), set()
        for leaf, values in leaves(self.observation_space, observation):
            shape, expected = np.shape(values), leaf.shape or ()
            if expected not in (shape, shape[1:]):
                raise ValueError(
                    f"An observation has shape {shape}. Give one of shape {expected}, or a batch of them."
                )
            batch_shapes.add(shape[: len(shape) - len(expected)])
        batch_shape = max(batch_shapes)
        return select(observation, ... if batch_shape else None), math.prod(batch_shape), bool(batch_shape)


class MlpPolicy(LinearPolicy):
    """Adds the last layer of a network to the features."""

    default_net_arch = (64, 64)


class MultiInputPolicy(MlpPolicy):
    """SB3's name for the policy of ``Dict`` observations, which all of these policies take."""


POLICIES: dict[str, Any] = {kind.__name__: kind for kind in (LinearPolicy, MlpPolicy, MultiInputPolicy)}
POLICY_KEYWORDS = list(inspect.signature(LinearPolicy).parameters)[3:]


def policy_class(policy: Any) -> type[LinearPolicy]:
    """Our class for a name, for one of ours, or for SB3's class of the same name."""
    if isinstance(policy, type) and issubclass(policy, LinearPolicy):
        return policy
    for name, kind in POLICIES.items():
        if any(policy is algorithm.policy_aliases.get(name, kind) for algorithm in (PPO, SAC, TD3)):
            return kind
    return POLICIES[checks.choice("policy", policy, POLICIES)]


_NUMPY_ACTIVATIONS: dict[type, Callable[[np.ndarray], np.ndarray]] = {
    nn.Tanh: np.tanh,
    nn.ReLU: relu,
}


def _through_torch(module: nn.Module, values: np.ndarray) -> np.ndarray:
    return module.eval()(torch.from_numpy(values.T)).detach().numpy().T


def _frozen(values: np.ndarray) -> nn.Parameter:
    return nn.Parameter(torch.from_numpy(np.array(values, dtype=float, order="C")), requires_grad=False)


def _random_layers(
    rng: np.random.Generator, low: np.ndarray, high: np.ndarray, widths: list[int]
) -> list[np.ndarray]:
    """Weights and offsets, layer by layer. The first is scaled so that bounded inputs span [-1, 1]."""
    arrays = []
    for fan_in, width in itertools.pairwise([len(low), *widths]):
        arrays += [
            rng.normal(0, _WEIGHT_SCALE / math.sqrt(fan_in), (width, fan_in)),
            rng.normal(0, _OFFSET_SCALE, (width, 1)),
        ]
    if arrays:
        bounded = np.isfinite(low) & np.isfinite(high) & (low < high)
        low, high = np.where(bounded, low, -1), np.where(bounded, high, 1)
        arrays[0] /= (high - low) / 2
        arrays[1] -= arrays[0] @ ((high + low) / 2)[:, None]
    return arrays
