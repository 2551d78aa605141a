"""What a run promises, as fields and in words."""

from dataclasses import dataclass, replace
from typing import Literal

OBSERVED_RANGE = "the reward range was taken from the data, which may have missed rare rewards"
OBSERVED_WINDOW = (
    "surprises count only up to the size of those seen before, so an unseen disaster is not allowed for"
)


@dataclass(frozen=True)
class Guarantee:
    gamma: float
    horizon: int
    scope: Literal["run", "update"] | None = None  # what delta covers; None promises nothing
    delta: float = 1.0
    proved: bool = False
    tolerance: float = 0.0
    caveats: tuple[str, ...] = ()  # where it falls short
    assumptions: tuple[str, ...] = ()  # what it rests on that could not be checked
    baseline: str = "the starting policy"
    subject: str = "the stochastic policy's expected discounted return"
    updates: int = 0

    def after(self, earlier: "Guarantee") -> "Guarantee":
        """What holds for a run that has an update made under ``earlier``, and went on under this."""
        notes = list(earlier.caveats)
        if (earlier.gamma, earlier.horizon) != (self.gamma, self.horizon):
            notes.append(
                f"earlier updates were judged with gamma={earlier.gamma:g} and {earlier.horizon} steps"
            )
        return replace(
            self,
            scope=earlier.scope and self.scope,
            proved=self.proved and earlier.proved,
            tolerance=max(self.tolerance, earlier.tolerance),
            caveats=tuple(dict.fromkeys([*self.caveats, *notes])),
            assumptions=tuple(dict.fromkeys([*self.assumptions, *earlier.assumptions])),
        )

    def __str__(self) -> str:
        target = self.subject + f" (gamma={self.gamma:g}, at most {self.horizon} steps)" * bool(self.horizon)
        caveats = "".join(f"; {caveat}" for caveat in self.caveats)
        opening = "" if self.updates else f"No update yet: the policy is still {self.baseline}. "
        if self.scope is None:
            return f"{opening}No guarantee: any update may lower {target}{caveats}."
        verdict = "Approximate" if not self.proved else "Proved" if self.updates else "Promised"
        condition = " under the assumptions below" * bool(self.assumptions)
        odds = "with certainty" if self.delta == 0 else f"with probability at least 1 - {self.delta:.4g}"
        claim = (
            "no update of the whole run lowers"
            if self.scope == "run"
            else "any one batch leads to no update that lowers"
        )
        margin = f" by more than {self.tolerance:g}" if self.tolerance else ""
        baseline = f" The baseline is {self.baseline}." * bool(self.updates)
        assumed = f" Assumed, not checked: {'; '.join(self.assumptions)}." * bool(self.assumptions)
        return f"{opening}{verdict}{condition}: {odds}, {claim} {target}{margin}{caveats}.{baseline}{assumed}"
