"""Put a meta-optimizer's forecast into words: how many more episodes an update needs, and what would help."""

import math

from safepg_gym.meta.protocol import Problem, Status

# The episodes that an update really took, over those forecast for it, lay in this range in at least
# 8 cases of 10 on each task of `python scripts/forecasts.py`.
ERROR = (0.35, 2.6)


def episodes_left(status: Status) -> float:
    """Infinite if no gain is in sight."""
    needed = math.inf if status.episodes_needed is None else status.episodes_needed
    return max(needed * (1 - status.evidence), 1.0) if needed < math.inf else needed


def outlook(status: Status, problem: Problem, is_planned: bool) -> str:
    """``is_planned`` says that the forecast is a planner's guess, and not the size of a batch."""
    left = episodes_left(status)
    if left == math.inf:
        text = "No gain has shown so far, so the episodes that one needs cannot be estimated yet."
    else:
        spread = f" (most likely {ERROR[0] * left:,.0f} to {ERROR[1] * left:,.0f})" * is_planned
        kept = f"; the evidence so far ({status.evidence:.0%}) is kept" if status.evidence else ""
        text = f"One needs about {left:,.0f} more episodes{spread}{kept}."
    return f"{text} What would help: {'; '.join(_remedies(problem))}." if is_planned else text


def _remedies(problem: Problem) -> list[str]:
    remedies = ['update="natural"'] * (problem.update != "natural" and problem.n_inputs > 1)
    if not problem.range_is_observed:
        remedies += ["a tighter return_range", 'return_range="observed", for an approximate guarantee']
    return [
        *remedies,
        *["a smaller gamma or horizon"] * (problem.horizon > 1),
        "a tolerance, in meta_optimizer_kwargs",
    ]
