"""Meta-optimizers by name."""

import inspect
from typing import Any

from safepg_gym import checks
from safepg_gym.meta.batches import Fixed
from safepg_gym.meta.betting import Betting
from safepg_gym.meta.paper import Bernstein, Chebyshev, Exact, Hoeffding
from safepg_gym.meta.protocol import MetaOptimizer, Problem

PAPER_METHODS: dict[str, type[MetaOptimizer]] = {
    "chebyshev": Chebyshev,
    "hoeffding": Hoeffding,
    "bernstein": Bernstein,
    "exact": Exact,
}
META_OPTIMIZERS: dict[str, type[MetaOptimizer]] = {"betting": Betting, **PAPER_METHODS, "fixed": Fixed}


def lookup(meta_optimizer: str | type[MetaOptimizer]) -> type[MetaOptimizer]:
    if isinstance(meta_optimizer, type) and issubclass(meta_optimizer, MetaOptimizer):
        return meta_optimizer
    return META_OPTIMIZERS[checks.choice("meta_optimizer", meta_optimizer, META_OPTIMIZERS)]


def name(meta_optimizer: str | type[MetaOptimizer]) -> str | type[MetaOptimizer]:
    """Its name if it has one, so that files need not name our classes."""
    return next((name for name, kind in META_OPTIMIZERS.items() if kind is meta_optimizer), meta_optimizer)


def build(
    meta_optimizer: str | type[MetaOptimizer], problem: Problem, options: dict[str, Any]
) -> MetaOptimizer:
    kind = lookup(meta_optimizer)
    known = list(inspect.signature(kind).parameters.values())[1:]
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in known):
        checks.keywords(f"{kind.__name__} meta-optimizer", options, [parameter.name for parameter in known])
    return kind(problem, **options)
