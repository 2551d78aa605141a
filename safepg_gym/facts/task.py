"""The discount, horizon and ranges of a task: what the user gave, or else what its envs say."""

from collections.abc import Sequence
from typing import NamedTuple

from safepg_gym import checks
from safepg_gym.facts.describe import Facts, Range

MAX_HORIZON = 1_000_000
UNOBSERVED = (-1e-9, 1e-9)  # an observed range, until the first rewards widen it


class Task(NamedTuple):
    gamma: float
    horizon: int
    reward_range: Range | None
    return_range: Range | None
    assumptions: tuple[str, ...] = ()  # what a guarantee on it takes on trust


def read_task(
    facts: Sequence[Facts],
    gamma: float | None = None,
    horizon: int | None = None,
    ranges: tuple[Range | None, Range | None] | None = None,
    usual_gamma: float = 0.99,
    has_window: bool = False,
) -> Task:
    """``facts`` has an entry for each copy. ``ranges`` are of a reward and of a return.

    With an observed window no range is needed, and only those that are given or proved are used.
    """
    if gamma is None:
        gamma = checks.discount("The env's gamma", usual_gamma if facts[0].gamma is None else facts[0].gamma)
    declared = _union([each.reward_range for each in facts]), _union([each.return_range for each in facts])
    trust = next((each.range_assumption for each in facts if each.range_assumption), None)
    if has_window and not ranges and (trust or not any(declared)):
        ranges = None, None
    steps, (rewards, returns) = checks.together(
        lambda: _horizon(facts, horizon), lambda: ranges or _checked(facts, *declared)
    )
    unchecked = {each.unchecked for each in facts if each.unchecked}
    is_implied = not returns and declared[0] and _union([rewards, declared[0]]) == rewards
    assumptions = range_assumptions(rewards, returns, trust if not ranges or is_implied else "as you stated")
    totals = {each.total for each in facts}
    total = totals.pop() if len(totals) == 1 and not ranges else None
    if total and (gamma, steps) == (1, total.horizon):
        returns = total.bounds
        source = "a generous range that the env does not enforce" if total.is_assumed else None
        assumptions += range_assumptions(None, returns, source)
    elif not ranges and (once := facts[0].once) and all(each.once == once for each in facts):
        returns = once.of_return(gamma, steps)
        assumptions += range_assumptions(None, returns, trust)
    return Task(gamma, steps, rewards, returns, (*assumptions, *unchecked))


def range_assumptions(rewards: Range | None, returns: Range | None, source: str | None) -> tuple[str, ...]:
    stated = {"reward": rewards, "discounted return": returns} if source and rewards != UNOBSERVED else {}
    return tuple(
        f"every {what}, seen or not, lies in ({bounds[0]:g}, {bounds[1]:g}), {source}"
        for what, bounds in stated.items()
        if bounds
    )


def _checked(facts: Sequence[Facts], *declared: Range | None) -> list[Range | None]:
    if not any(declared):
        changers = [name for each in facts for name in each.reward_changers]
        cause = f", since the wrapper {changers[0]} may change them" if changers else ""
        raise ValueError(
            f"No finite range is known for this env's rewards{cause}, and the guarantee needs one. Pass "
            'reward_range=(low, high), or return_range likewise; or reward_range="observed" for an '
            "approximate guarantee. (In YAML: reward_range: [low, high]. In the shell: "
            "--reward-range LOW HIGH, or --observed.)"
        )
    return [each and checks.interval("the env's range", each) for each in declared]


def _horizon(facts: Sequence[Facts], given: int | None) -> int:
    own = [each.time_limit or 0 for each in facts]
    limits = [limit for limit in (all(own) and max(own), given) if limit]
    if not limits:
        raise ValueError(
            "The env has no time limit, so an episode might never end. "
            "Pass horizon=N (horizon: N in YAML, or --horizon N), or make the env with max_episode_steps=N."
        )
    return checks.count("The env's time limit (horizon=... shortens it)", min(limits), most=MAX_HORIZON)


def _union(ranges: list[Range | None]) -> Range | None:
    known = [each for each in ranges if each]
    return (min(known)[0], max(high for _, high in known)) if len(known) == len(ranges) else None
