"""The keywords of ``SafeAdaptivePG``, checked in one place for the constructor, ``load`` and setters."""

import inspect
import warnings
from dataclasses import dataclass, field, fields
from typing import Any

from stable_baselines3 import A2C, PPO, SAC, TD3

from safepg_gym import checks
from safepg_gym.agents.policies import POLICY_KEYWORDS
from safepg_gym.meta import registry
from safepg_gym.meta.protocol import MetaOptimizer

MAX_HORIZON = 1_000_000
UPDATES = ("coordinate", "natural", "gradient")

_TRPO_KEYWORDS = (
    *("cg_max_steps", "cg_damping", "line_search_shrinking_factor", "line_search_max_iter"),
    *("n_critic_updates", "sub_sampling_factor"),
)
_FOREIGN_POLICY_KEYWORDS = (
    *("ortho_init", "optimizer_class", "optimizer_kwargs", "share_features_extractor", "normalize_images"),
    *("full_std", "use_expln", "squash_output", "clip_mean", "n_critics"),
)


@dataclass
class Settings:
    """What the user chose. None leaves a value to the env or the policy."""

    delta: float = 0.05
    meta_optimizer: str | type[MetaOptimizer] = "betting"
    meta_optimizer_kwargs: dict[str, Any] = field(default_factory=dict)
    update: str | None = None
    gamma: float | None = None
    horizon: int | None = None
    reward_range: Any = None
    return_range: tuple[float, float] | None = None
    n_jobs: int | None = None

    def __post_init__(self) -> None:
        self.delta = checks.probability("delta", self.delta)
        registry.lookup(self.meta_optimizer)
        self.meta_optimizer_kwargs = checks.mapping("meta_optimizer_kwargs", self.meta_optimizer_kwargs)
        if self.update is not None:
            checks.choice("update", self.update, UPDATES)
        if self.gamma is not None:
            self.gamma = checks.discount("gamma", self.gamma)
        if self.horizon is not None:
            self.horizon = checks.count("horizon", self.horizon, most=MAX_HORIZON)
        if isinstance(self.reward_range, str):
            checks.choice("reward_range (not a pair of numbers):", self.reward_range, ["observed"])
        elif self.reward_range is not None:
            self.reward_range = checks.interval("reward_range", self.reward_range)
        if self.return_range is not None:
            self.return_range = checks.interval("return_range", self.return_range)
            if self.observes_range or self.return_range[0] == self.return_range[1]:
                raise ValueError(
                    'return_range needs low below high, and no reward_range="observed" beside it.'
                )
        if self.n_jobs is not None:
            self.n_jobs = checks.count("n_jobs", self.n_jobs, least=-1024, most=100_000)
            if not self.n_jobs:
                raise ValueError("n_jobs cannot be 0. Give a number of workers, or -1 for one a core.")

    @property
    def default_bias(self) -> bool:
        """The paper's policies have no intercept."""
        return registry.lookup(self.meta_optimizer) not in registry.PAPER_METHODS.values()

    @property
    def observes_range(self) -> bool:
        return isinstance(self.reward_range, str)

    @property
    def ranges(self) -> tuple[Any, Any] | None:
        """The ranges of a reward and of a return, if the user gave either."""
        if self.observes_range:
            return (-1e-9, 1e-9), None  # the first rewards widen it
        return (self.reward_range, self.return_range) if self.reward_range or self.return_range else None


SETTINGS = tuple(each.name for each in fields(Settings))
_KEYWORDS = (*SETTINGS, "policy_kwargs", "stats_window_size", "tensorboard_log", "verbose", "seed", "device")


_HOMES = dict.fromkeys(POLICY_KEYWORDS, "policy_kwargs") | {
    name: "meta_optimizer_kwargs"
    for kind in registry.META_OPTIMIZERS.values()
    for name in list(inspect.signature(kind).parameters)[1:]
}


def drop_foreign(keywords: dict[str, Any], policy_kwargs: dict[str, Any]) -> None:
    """Remove, with one warning, what was written for SB3's algorithms; refuse any other stranger."""
    theirs = {name for kind in (PPO, A2C, SAC, TD3) for name in inspect.signature(kind).parameters}
    foreign = [name for name in keywords if name in {*theirs, *_TRPO_KEYWORDS} and name not in _KEYWORDS]
    for name in keywords.keys() - {*foreign, *_KEYWORDS}:
        if home := _HOMES.get(name):
            raise ValueError(f"{name} is not a keyword of SafeAdaptivePG. Pass {home}={{{name!r}: ...}}.")
    checks.keywords("SafeAdaptivePG", (name for name in keywords if name not in foreign), _KEYWORDS)
    in_policy = [name for name in policy_kwargs if name in _FOREIGN_POLICY_KEYWORDS]
    for names, source in ((foreign, keywords), (in_policy, policy_kwargs)):
        for name in names:
            del source[name]
    if foreign or in_policy:
        warnings.warn(
            f"SafeAdaptivePG ignores {', '.join(foreign + in_policy)}: its meta-optimizer chooses the step "
            "size and the batch size. See meta_optimizer_kwargs.",
            stacklevel=3,
        )
