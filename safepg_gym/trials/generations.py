"""Which ticket belongs to which member of the search, and what the screening pairs have shown."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from safepg_gym.propose.search import CANDIDATE, INCUMBENT, MEMBERS, Search
from safepg_gym.trials.referee import Pair, Row

_FEWEST_PAIRS = 4  # of screening, before a forecast is made
# A seed is hard if the members' returns spread so many times as far as in the median of so many rounds.
_HARD, _SPREADS = 3.0, 20
_HARD_SEEDS, _REPEATS = 3, 8  # how many are kept, and how often each is played again


@dataclass
class Generations:
    """A file holds the tables of past generations, from which the search is built again."""

    search: Search
    tables: list[list[Row | None]] = field(default_factory=list)
    slots: dict[str, int] = field(default_factory=dict)  # the tickets that this generation waits for
    rows: list[Row | None] = field(default_factory=list)  # its results, round by round
    issued: int = 0
    seeds: list[int] = field(default_factory=list)  # of its rounds
    spreads: list[float] = field(default_factory=list)  # of the members' returns, in recent rounds
    hard_seeds: list[list[int]] = field(default_factory=list)  # each with how often it is still to be played
    screening: list[Pair] = field(default_factory=list)  # against the incumbent

    @property
    def width(self) -> int:
        return MEMBERS + len(self.search.members)

    @property
    def wanted(self) -> int:
        """The tickets that are still to be issued. Any beyond them repeat the round, and go unused."""
        return self.search.rounds * self.width - self.issued

    @property
    def next_point(self) -> np.ndarray | None:
        """None for the incumbent, which begins each round."""
        column = self.issued % self.width
        if column == INCUMBENT:
            return None
        return self.search.candidate if column == CANDIDATE else self.search.members[column - MEMBERS]

    @property
    def recent(self) -> list[Pair]:
        """The later part of the screening, whose candidates were most like today's."""
        count = len(self.screening)
        return self.screening[-max(_FEWEST_PAIRS, count * 2 // 5) :] if count >= _FEWEST_PAIRS else []

    def begin_round(self, fresh_seed: int) -> None:
        """Every other generation may open with a hard seed. It is no fair sample, so only members run."""
        if self.hard_seeds and not self.issued and self.search.generation % 2:
            seed, repeats = self.hard_seeds.pop(0)
            self.hard_seeds += [[seed, repeats - 1]] * (repeats > 1)
            self.seeds, self.rows, self.issued = [seed], [None] * MEMBERS, MEMBERS
        else:
            self.seeds.append(fresh_seed)

    def start_over(self) -> None:
        """Forget what this generation has played so far."""
        self.slots, self.rows, self.seeds, self.issued = {}, [], [], 0

    def issue(self, name: str) -> None:
        if self.wanted > 0:
            self.slots[name] = self.issued
            self.rows.append(None)
        self.issued += 1

    def tell(self, name: str, row: Row | None, numbers: int) -> None:
        """A row has so many ``numbers``, and is None if its episode was lost."""
        if name not in self.slots:
            return
        self.rows[self.slots.pop(name)] = row
        if not self.slots and self.wanted <= 0:
            rows, self.rows, self.issued = self.rows, [], 0
            pairs = zip(rows[INCUMBENT :: self.width], rows[CANDIDATE :: self.width], strict=True)
            self.screening += [(old, new) for old, new in pairs if old and new]
            self._note_hard_seeds(rows)
            self._advance(rows, numbers)

    @property
    def fields(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "search"}

    @classmethod
    def restored(cls, search: Search, fields: dict[str, Any], numbers: int) -> "Generations":
        self = cls(search, **fields)
        self.tables = []
        for rows in fields["tables"]:
            self._advance(rows, numbers)
        return self

    def _note_hard_seeds(self, rows: list[Row | None]) -> None:
        """CMA-ES sees only ranks, so a rare disaster would count as little as a small loss."""
        seeds, self.seeds = self.seeds, []
        for start, seed in zip(range(0, len(rows), self.width), seeds, strict=False):
            returns = [row[0] for row in rows[start + MEMBERS : start + self.width] if row]
            if (incumbent := rows[start + INCUMBENT]) and returns:
                self.spreads = [*self.spreads[-_SPREADS:], spread := float(np.std(returns))]
                # Where the incumbent fails too, playing again would only add to the losses.
                is_avoidable = incumbent[0] > (min(returns) + max(returns)) / 2
                if is_avoidable and spread > _HARD * np.median(self.spreads):
                    self.hard_seeds = [[seed, _REPEATS], *self.hard_seeds][:_HARD_SEEDS]

    def _advance(self, rows: list[Row | None], numbers: int) -> None:
        table = np.array([row or [np.nan] * numbers for row in rows])
        self.search.tell(table.reshape(-1, self.width, numbers))
        self.tables.append(rows)
