"""What the audit found, and whether sampling error can explain it."""

from typing import NamedTuple

from scipy.stats import binomtest

# A method that used all of delta would be flagged in at most 1 finding of 2,000.
CONFIDENCE = 0.999


class Finding(NamedTuple):
    scenario: str
    delta: float
    runs: int
    bad_runs: int  # those in which some update lowered the true return
    updates: int  # over all runs
    is_promised: bool = True  # false where the scenario breaks an assumption on purpose

    @property
    def interval(self) -> tuple[float, float]:
        """Clopper and Pearson's, for the share of bad runs."""
        low, high = binomtest(self.bad_runs, self.runs).proportion_ci(CONFIDENCE)
        return low, high

    @property
    def exceeds_delta(self) -> bool:
        return self.is_promised and self.interval[0] > self.delta


def format_findings(findings: list[Finding]) -> str:
    width = max(len(finding.scenario) for finding in findings)
    lines = [f"{'scenario':<{width}}  updates  bad runs  {CONFIDENCE:.1%} interval  delta"]
    for each in findings:
        low, high = each.interval
        lines.append(
            f"{each.scenario:<{width}}  {each.updates:>7,}  {each.bad_runs / each.runs:>8.1%}"
            f"  {low:>5.1%} - {high:>6.1%}  {each.delta:>5g}{'  EXCEEDED' * each.exceeds_delta}"
            + "  not promised"
            * (not each.is_promised)
        )
    flagged = sum(finding.exceeds_delta for finding in findings)
    lines.append(
        f"{flagged} of {len(findings)} exceed delta beyond sampling error ({findings[0].runs:,} runs each)."
    )
    return "\n".join(lines)
