"""The keywords of ``SafeAdaptivePG``, checked in one place for the constructor, ``load`` and setters."""

import inspect
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any

from stable_baselines3 import A2C, PPO, SAC, TD3

from safepg_gym import checks
from safepg_gym.facts.task import MAX_HORIZON, UNOBSERVED
from safepg_gym.meta import registry
from safepg_gym.meta.betting import Betting
from safepg_gym.meta.protocol import MetaOptimizer
from safepg_gym.policies.modules import POLICY_KEYWORDS

UPDATES = ("coordinate", "natural", "gradient")

_FOREIGN_KEYWORDS = (
    *(name for kind in (PPO, A2C, SAC, TD3) for name in inspect.signature(kind).parameters),
    # TRPO's
    *("cg_max_steps", "cg_damping", "line_search_shrinking_factor", "line_search_max_iter"),
    *("n_critic_updates", "sub_sampling_factor"),
)
_FOREIGN_POLICY_KEYWORDS = (
    *("ortho_init", "optimizer_class", "optimizer_kwargs", "share_features_extractor", "normalize_images"),
    *("full_std", "use_expln", "squash_output", "clip_mean", "n_critics"),
    *("use_beta", "squash_mean_actions", "features_extractor_kwargs"),
)


def _range(name: str, value: Any) -> Any:
    if isinstance(value, str):
        return checks.choice(f"{name} (not a pair of numbers):", value, ["observed"])
    return checks.interval(name, value)


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "delta": checks.probability,
    "meta_optimizer_kwargs": checks.mapping,
    "update": partial(checks.choice, known=UPDATES),
    "gamma": checks.discount,
    "horizon": partial(checks.count, most=MAX_HORIZON),
    "reward_range": _range,
    "return_range": _range,
    "n_jobs": partial(checks.count, least=-1024, most=100_000),
    "assume_independent": checks.flag,
}
_REQUIRED = ("delta", "meta_optimizer_kwargs", "assume_independent")


@dataclass(frozen=True)
class Settings:
    """What the user chose. None leaves a value to the env or the policy."""

    delta: float = 0.05
    meta_optimizer: str | type[MetaOptimizer] = "betting"
    meta_optimizer_kwargs: dict[str, Any] = field(default_factory=dict)
    update: str | None = None
    gamma: float | None = None
    horizon: int | None = None
    reward_range: Any = None
    return_range: Any = None
    n_jobs: int | None = None
    assume_independent: bool = False

    def __post_init__(self) -> None:
        for name, check in _CHECKS.items():
            if getattr(self, name) is not None or name in _REQUIRED:
                object.__setattr__(self, name, check(name, getattr(self, name)))
        registry.lookup(self.meta_optimizer)
        if self.return_range and self.return_range[0] == self.return_range[1]:
            raise ValueError(f"return_range needs low below high, got {self.return_range}.")
        if self.n_jobs == 0:
            raise ValueError("n_jobs cannot be 0. Give a number of workers, or -1 for one a core.")
        if self.assume_independent and self.n_jobs is not None:
            raise ValueError(
                "n_jobs runs copies of the env, and each would restart its state, so assume_independent=True "
                "cannot hold. Leave one of them out."
            )

    @property
    def is_betting(self) -> bool:
        return issubclass(registry.lookup(self.meta_optimizer), Betting)

    def policy_defaults(self, learns_std: bool) -> dict[str, bool]:
        """The paper's policies have no intercept, and only ``"betting"`` moves more than the last layer."""
        bias = registry.lookup(self.meta_optimizer) not in registry.PAPER_METHODS.values()
        return {"bias": bias, "learn_network": self.is_betting, "learn_std": self.is_betting and learns_std}

    @property
    def observes_range(self) -> bool:
        return "observed" in (self.reward_range, self.return_range)

    @property
    def ranges(self) -> tuple[Any, Any] | None:
        """The ranges of a reward and of a return, if the user gave either."""
        if self.observes_range and not self.is_betting:
            return UNOBSERVED, None
        given = tuple(None if each == "observed" else each for each in (self.reward_range, self.return_range))
        return (given[0], given[1]) if any(given) else None


SETTINGS = tuple(each.name for each in fields(Settings))
_KEYWORDS = (*SETTINGS, "policy_kwargs", "stats_window_size", "tensorboard_log", "verbose", "seed", "device")


_HOMES = dict.fromkeys(POLICY_KEYWORDS, "policy_kwargs") | {
    name: "meta_optimizer_kwargs"
    for kind in registry.META_OPTIMIZERS.values()
    for name in list(inspect.signature(kind).parameters)[1:]
}


def drop_foreign(keywords: dict[str, Any], policy_kwargs: dict[str, Any]) -> None:
    """Remove, with one warning, what was written for SB3's algorithms; refuse any other stranger."""
    foreign = [name for name in keywords if name in _FOREIGN_KEYWORDS and name not in _KEYWORDS]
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
