"""Open a format 1 run folder. It had no journal, so after a kill only its CSV holds the last updates."""

import csv
from pathlib import Path

import numpy as np

from safepg_gym.agents import migration
from safepg_gym.agents.algorithm import SafeAdaptivePG
from safepg_gym.certify.ledger import Event
from safepg_gym.cli import history
from safepg_gym.core.distributions import Parameters
from safepg_gym.loop.learner import Record

_DISCARDED = "history.discarded.csv"


def unsaved_events(path: Path, model: SafeAdaptivePG, remaining: dict[str, int]) -> tuple[list[Event], bool]:
    """The CSV's events beyond the model's, and whether the run may have been killed."""
    is_marked = path.with_name(".unfinished").exists()  # a kill left it behind, but copies lack it
    if not is_marked and 0 in remaining.values():
        return [], False
    try:
        events = [] if path.with_name(_DISCARDED).exists() else _new_events(path, model)
    except (ValueError, OSError, csv.Error) as error:
        raise ValueError(
            f"{path} may be the only record of this run's last updates, and is not as safepg wrote it "
            f"({error}). Restore it; or, to go on from model.zip without them, rename it to {_DISCARDED}."
        ) from error
    ran_out = not remaining and "interrupted" not in (model.stop_reason or "interrupted")
    return events, is_marked or bool(events) or not ran_out


def _new_events(path: Path, model: SafeAdaptivePG) -> list[Event]:
    header, text = history.header(model.theta, model.std), path.read_text(encoding="utf-8-sig")
    *lines, unfinished = text.split("\n")
    rows = list(csv.reader(filter(None, lines)))
    if rows[:1] != [header] or unfinished.count(",") >= len(header) - 1:
        raise ValueError("its header has changed, or its last line has no line end")
    updates = [row for row in rows[1:] if row[0] != "abandoned"]
    # The model was saved at the first update, so rounding or sorting shows in the rows that it shares.
    if updates[: len(model.history)] != list(history.rows(model.ledger.of("accepted"), len(header))):
        raise ValueError("it lacks updates that model.zip has, or they are rounded or in another order")
    counts = [int(row[1]) for row in rows[1:] if len(row) == len(header)]
    if len(counts) < len(rows) - 1 or counts != sorted(counts):
        raise ValueError("its rows are cut short or out of order")
    records, before = [], Parameters(model.theta, model.std)
    for row in updates[len(model.history) :]:
        records.append(record := _record(row, before))
        if not _follows(record, before, is_betting=model.meta_optimizer == "betting"):
            raise ValueError(f"the weights at {record.episodes} episodes do not match their step size")
        before = Parameters(record.theta, record.std)
    abandoned = [int(row[1]) for row in rows[1:] if row[0] == "abandoned"][len(model.abandoned) :]
    return [Event(**event) for event in migration.events([each._asdict() for each in records], abandoned)]


def _record(row: list[str], like: Parameters) -> Record:
    cells = [int(cell) if cell.isdigit() else float(cell) if cell else None for cell in row[1:]]
    theta, std = np.split(np.array(cells[9:], float), [like.theta.size])
    fields: list = [*cells[:5], theta.reshape(like.theta.shape), std if len(std) else None, *cells[5:9]]
    return Record(*fields)


def _follows(record: Record, before: Parameters, is_betting: bool) -> bool:
    scales = np.log(Parameters(record.theta, record.std).units / before.units)
    length = np.linalg.norm(np.append(record.theta - before.theta, scales))
    size, gain = np.array([record.step_size, record.estimated_gain], float)
    excess = length - (size if is_betting else np.sqrt(abs(size * gain)))
    # The paper's step along the whole gradient shrinks each component, so it may be shorter.
    may_be_shorter = record.coordinate is None and bool(record.error_radius)
    return bool(
        (excess if may_be_shorter else abs(excess)) <= 1e-14 * (length + np.linalg.norm(record.theta))
    )
