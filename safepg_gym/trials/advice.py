"""What to tell someone whose run certified nothing."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from safepg_gym.trials.referee import Pair, Referee


def more_episodes(referee: Referee, screening: Sequence[Pair] | None, without_gain: str) -> str:
    """For a new trial, judged by ``screening``; with None, for the rest of the running one."""
    needs = referee.remaining if screening is None else partial(referee.forecast, screening)
    pairs = referee.trial.pairs if screening is None and referee.trial else screening or []
    hopeful, likely, worst = max(needs(1)), needs(0), max(needs(-1))
    slowest, (low, high) = max(likely), referee.bounds
    if number := likely.index(slowest):
        cause = _held_up_by(referee, number, pairs)
    elif slowest == math.inf:
        cause = f"No gain is in sight. {without_gain}"
    else:
        cause = f"A tolerance would cut that; so would a true return_range narrower than {high - low:g}."
    if slowest == math.inf:
        least = f", and at least {2 * hopeful:,.0f} more episodes" * (hopeful < math.inf)
        return f"Certifying may take for ever{least}. {cause}"
    most = f"{2 * worst:,.0f}" if worst < math.inf else "no end"
    spread = f" ({2 * hopeful:,.0f} to {most})" * (hopeful < worst)
    return f"Certifying should take about {2 * slowest:,.0f} more episodes{spread}. {cause}"


def _held_up_by(referee: Referee, number: int, pairs: Sequence[Pair]) -> str:
    limit, (old, new) = referee.terms.limits[number - 1], np.mean(pairs, axis=0)[:, number]
    form = ".1%" if limit.worst is None else ".3g"
    found = (
        f"the new policy has {new:{form}} so far, the old {old:{form}}, and {limit.at_most:{form}} is allowed"
    )
    remedy = "A larger at_most would help."
    if limit.at_most == old == 0:
        remedy = "No number of episodes can show that something never happens, so give at_most=0.01, say."
    return f"The limit {limit.name!r} holds it up: {found}. {remedy}"
