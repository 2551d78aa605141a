"""The result of a comparison, as fields and in words."""

from dataclasses import dataclass, field
from typing import Literal

from safepg_gym.certify.guarantee import OBSERVED_RANGE
from safepg_gym.trials.referee import Trial
from safepg_gym.trials.terms import Terms

Decision = Literal["better", "worse", "undecided"]


@dataclass(frozen=True)
class Verdict:
    outcome: Decision
    gain: float  # the mean over pairs of new less old. Stopping early makes it run high, unlike the interval.
    interval: tuple[float, float]  # holds the true gain with probability 1 − δ
    episodes: int  # all that were run, checks included
    pairs: int
    terms: Terms = field(repr=False)
    trial: Trial | None = field(repr=False, compare=False)
    note: str = field(default="", repr=False)  # why it is undecided

    def __bool__(self) -> bool:
        """So that ``if compare(...)`` ships only a better policy."""
        return self.outcome == "better"

    def __str__(self) -> str:
        terms, (low, high) = self.terms, self.interval
        scale = f" (gamma={terms.gamma:g}, at most {terms.horizon} steps)" * bool(terms.horizon)
        subject, margin = f"the new policy's expected return{scale}", f"{terms.tolerance:g}"
        if self.outcome == "better":
            claim = f"at most {margin} below" if terms.tolerance else "above"
            word = "Not worse" if terms.tolerance else "Better"
            lines = [f"{word}: {subject} is {claim} the old one's."]
            lines += [f"Limit met: {limit}." for limit in terms.limits]
        elif self.outcome == "worse":
            lines = [f"Worse: {subject} is {f'over {margin} ' * bool(terms.tolerance)}below the old one's."]
        else:
            is_held_up = terms.limits and low > -terms.tolerance
            what = (
                "the return is certified, but not every limit"
                if is_held_up
                else "neither policy is certified to be the better"
            )
            lines = [f"Undecided: {what}. {self.note}".strip()]
        lines.append(
            f"Gain: {low:.4g} to {high:.4g} with {100 * (1 - terms.delta):g}% confidence; the mean of "
            f"{self.pairs:,} pairs was {self.gain:.4g}. {self.episodes:,} episodes were run in all."
        )
        if self.outcome != "undecided":
            status = "Approximate" if terms.is_observed else "Proved"
            condition = " under the assumptions below" * bool(terms.assumptions)
            lines.append(f"{status}{condition}: the chance of a false verdict is at most {terms.delta:g}.")
        if assumptions := terms.assumptions + (OBSERVED_RANGE,) * terms.is_observed:
            lines.append(f"Assumed, not checked: {'; '.join(assumptions)}.")
        return "\n".join(lines)
