"""What a configuration promises, as fields and as a sentence."""

from dataclasses import dataclass, replace
from typing import Literal

OBSERVED_RANGE = "the reward range was taken from the data, which may have missed rare rewards"


@dataclass(frozen=True)
class Guarantee:
    gamma: float
    horizon: int
    scope: Literal["run", "update"] | None = None  # what delta covers; None promises nothing
    delta: float = 1.0
    proved: bool = False
    tolerance: float = 0.0
    caveats: tuple[str, ...] = ()

    def after(self, earlier: "Guarantee") -> "Guarantee":
        """What holds for a run that began under ``earlier`` and went on under this."""
        notes = list(earlier.caveats)
        if (earlier.gamma, earlier.horizon) != (self.gamma, self.horizon):
            notes.append(
                f"earlier updates were judged with gamma={earlier.gamma:g} and {earlier.horizon} steps"
            )
        if earlier.delta > self.delta:
            notes.append(f"new updates are held to delta={self.delta:.4g}")
        return replace(
            self,
            scope=earlier.scope and self.scope,
            delta=max(self.delta, earlier.delta),
            proved=self.proved and earlier.proved,
            tolerance=max(self.tolerance, earlier.tolerance),
            caveats=tuple(dict.fromkeys([*self.caveats, *notes])),
        )

    def __str__(self) -> str:
        target = (
            "the stochastic policy's expected discounted return "
            f"(gamma={self.gamma:g}, at most {self.horizon} steps)"
        )
        caveats = "".join(f"; {caveat}" for caveat in self.caveats)
        if self.scope is None:
            return f"No guarantee: any update may lower {target}{caveats}."
        odds = "with certainty" if self.delta == 0 else f"with probability at least 1 - {self.delta:.4g}"
        claim = (
            "no update of the whole run lowers"
            if self.scope == "run"
            else "any one batch leads to no update that lowers"
        )
        margin = f" by more than {self.tolerance:g}" if self.tolerance else ""
        return f"{'Proved' if self.proved else 'Approximate'}: {odds}, {claim} {target}{margin}{caveats}."
