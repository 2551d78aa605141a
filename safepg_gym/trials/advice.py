"""What to tell someone whose run certified nothing."""

import math
from collections.abc import Callable

from safepg_gym.trials.referee import Referee


def more_episodes(referee: Referee, needs: Callable[[float], list[float]], otherwise: str) -> str:
    """``needs(errors)`` gives each claim's pairs, with means raised by so many standard errors."""
    hopeful, (low, high), likely = max(needs(1)), referee.bounds, needs(0)
    if (slowest := max(likely)) == math.inf:
        what = "No gain" if likely[0] == math.inf else f"No way to meet {_limit(referee, likely)}"
        least = f", or at least {2 * hopeful:,.0f} more episodes" * (hopeful < math.inf)
        return f"{what} is in sight, so certifying may take for ever{least}. {otherwise}"
    worst = max(needs(-1))
    most = f"{2 * worst:,.0f}" if worst < math.inf else "no end"
    remedy = (
        f"The count is in proportion to the span of returns ({high - low:g}) over the gain, so a tighter "
        "return_range or a tolerance would cut it."
        if likely[0] == slowest
        else f"That is for {_limit(referee, likely)}; a larger at_most or a smaller worst would cut it."
    )
    count = f"about {2 * slowest:,.0f} more episodes ({2 * hopeful:,.0f} to {most})"
    return f"Certifying should take {count}. {remedy}"


def _limit(referee: Referee, needs: list[float]) -> str:
    return f"the limit {referee.terms.limits[needs.index(max(needs)) - 1].name!r}"
