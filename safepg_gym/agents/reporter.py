"""Tells the outside what the loop does: counters, SB3's logger, callbacks and the progress bar."""

import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from safepg_gym.agents import forecast
from safepg_gym.agents.callbacks import CallbackBridge, StoppedByCallback
from safepg_gym.loop.learner import Learner, Record
from safepg_gym.meta.betting import Betting
from safepg_gym.progress import ProgressBar
from safepg_gym.rollouts.collector import Tally
from safepg_gym.rollouts.stream import Hooks, Shown, copied

_EPISODES_TO_JUDGE, _STEPS_TO_JUDGE = 40, 5_000  # before both, a forecast is too rough to warn of
_LOGGED_FIELDS = (
    "batch_size",
    "step_size",
    "estimated_gain",
    "guaranteed_gain",
    "error_radius",
    "mean_return",
)


class Reporter:
    """Lives for one ``learn`` call."""

    def __init__(
        self,
        model: Any,
        learner: Learner,
        bridge: CallbackBridge | None,
        log_interval: int | None,
        progress_bar: bool,
        on_update: Callable[[Record], None] | None,
    ) -> None:
        self._model, self._learner, self._bridge, self._on_update = model, learner, bridge, on_update
        self._log_interval = log_interval if model.logger.output_formats else None
        self._episodes_before = learner.meter.episodes - model.num_episodes
        self._timesteps_before = learner.meter.timesteps - model.num_timesteps
        self.has_on_update = on_update is not None
        self.window = model._stats_window_size
        self._tallies: deque[Tally] = deque(maxlen=self.window)
        # Episode statistics come from Monitor, as in SB3, while it sees each episode end.
        self._trusts_monitor = model._run.settings.horizon is None
        self._has_monitor = False
        self._progress = _Progress(learner) if progress_bar else None
        self._updates_before, self._start = len(learner.history), replace(learner.meter)
        self._cause = "it was interrupted"
        self._waiting: deque[tuple[int, int, Shown]] = deque()  # steps not yet shown, with their counts
        self.hooks = Hooks(None, self._on_end)
        if bridge:
            self.hooks = Hooks(self.on_step, self._on_end, self._on_idle, bridge.is_custom)

    @contextmanager
    def reporting(self) -> Iterator[None]:
        """However the call ends, the model's counters and ``stop_reason`` are left true."""
        try:
            with ExitStack() as stack:
                if self._bridge:
                    self._bridge.start()
                if self._progress:
                    stack.enter_context(self._progress.bar)
                    stack.callback(self._progress.show)
                yield
                self._on_idle()
        except StoppedByCallback:
            self._cause = "a callback asked for it"
        finally:
            self._publish()
            self._model._last_obs = None
            updates = len(self._learner.history) - self._updates_before
            self._model.stop_reason = (
                f"Stopped after {updates:,} update{'s' * (updates > 1)}: {self._cause}."
                if updates
                else f"Stopped with no update: {self._cause}. {self._outlook()}"
            )
        if self._bridge:
            self._bridge.callback.on_training_end()

    def on_finished(self, exhausted: str | None) -> None:
        self._cause = exhausted or "the budget is spent"

    def on_request(self) -> None:
        if self._bridge:
            self._bridge.call("on_rollout_start")

    def on_chunk(self, tally: Tally) -> None:
        self._tallies.append(tally)
        if self._bridge:
            self._publish()
        if self._progress and self._progress.bar.is_due:
            self._progress.show()

    def on_gathered(self) -> None:
        if self._bridge:
            self._bridge.call("on_rollout_end")

    def on_decided(self, record: Record | None) -> None:
        self._model._iteration += 1
        if not (record or self._learner.history or self._model._has_forewarned):
            self._forewarn()
        if record and self._on_update:
            self._publish()
            self._on_update(record)
        if self._log_interval and self._model._iteration % self._log_interval == 0:
            self._publish()
            self._model.dump_logs()
        if self._progress and self._progress.bar.is_due:
            self._progress.show()

    def _outlook(self) -> str:
        meta = self._learner.meta
        return forecast.outlook(meta.status(), meta.problem, isinstance(meta, Betting))

    def _forewarn(self) -> None:
        """Say once, and early, if this call's budget looks too small for the run's first update."""
        meter, start, meta = self._learner.meter, self._start, self._learner.meta
        spent, steps = meter.episodes - start.episodes, meter.timesteps - start.timesteps
        if not isinstance(meta, Betting) or (spent < _EPISODES_TO_JUDGE and steps < _STEPS_TO_JUDGE):
            return
        by_steps = (meter.timestep_limit - meter.timesteps) * spent / steps
        left, needed = (
            min(meter.episode_limit - meter.episodes, by_steps),
            forecast.episodes_left(meta.status()),
        )
        # With no gain in sight there is no forecast, so wait until a third of the budget is gone.
        if left >= 1 and (forecast.ERROR[0] * needed > left if needed < np.inf else left < 2 * spent):
            self._model._has_forewarned = True
            warnings.warn(
                f"The {left:,.0f} episodes that are left look too few for an update. {self._outlook()}",
                stacklevel=2,
            )

    def _publish(self) -> None:
        """Bring the model's public counters and episode statistics up to date."""
        self._count()
        buffer = self._model.ep_info_buffer
        for tally in () if self._has_monitor else self._tallies:
            recent = (values[-buffer.maxlen :].tolist() for values in (tally.returns, tally.lengths))
            buffer.extend({"r": total, "l": length} for total, length in zip(*recent, strict=True))
        self._tallies.clear()

    def _count(self) -> None:
        model, meter = self._model, self._learner.meter
        model.num_episodes = meter.episodes - self._episodes_before
        model.num_timesteps = meter.timesteps - self._timesteps_before
        model._n_updates = len(self._learner.history)

    def on_step(self, step: Shown) -> bool:
        """An evaluation on the training env waits for the episodes under way, and later steps behind it."""
        assert self._bridge
        self._count()
        if self._waiting or self._bridge.needs_env_next:
            self._waiting.append((self._model.num_episodes, self._model.num_timesteps, copied(step)))
        else:
            self._bridge.on_step(step, is_idle=False)
        return bool(self._waiting)

    def _on_idle(self) -> None:
        while self._bridge and self._waiting:
            self._model.num_episodes, self._model.num_timesteps, step = self._waiting.popleft()
            self._bridge.on_step(step, is_idle=True)

    def _on_end(self, infos: Any, dones: np.ndarray) -> None:
        if isinstance(infos, dict):  # a Gymnasium vector env's
            last = infos.get("final_info", infos)
            if "is_success" in last:
                self._model.ep_success_buffer.extend(last["is_success"][dones & last["_is_success"]])
            return
        ended = [infos[lane] for lane in dones.nonzero()[0]]
        self._trusts_monitor &= all("episode" in info for info in ended)
        self._has_monitor = self._trusts_monitor
        if self._has_monitor:
            self._model.ep_info_buffer.extend(info["episode"] for info in ended)
        self._model.ep_success_buffer.extend(
            info["is_success"] for info in ended if info.get("is_success") is not None
        )


class _Progress:
    """Counts steps if they are the budget, else episodes."""

    def __init__(self, learner: Learner) -> None:
        self._learner, meter = learner, learner.meter
        self._counts_steps = meter.timestep_limit < np.inf
        self._start = self._position()
        limit = meter.timestep_limit if self._counts_steps else meter.episode_limit
        self.bar = ProgressBar("Learning", limit - self._start)

    def show(self) -> None:
        learner = self._learner
        counts = f"{learner.meter.episodes:,} episodes, {len(learner.history):,} updates"
        self.bar.show(
            self._position() - self._start, f"{counts}, evidence {learner.meta.status().evidence:.0%}"
        )

    def _position(self) -> int:
        meter = self._learner.meter
        return meter.timesteps if self._counts_steps else meter.episodes


def record_logs(model: Any, learner: Learner) -> None:
    record = model.logger.record
    seconds = max((time.time_ns() - model.start_time) / 1e9, 1e-9)
    record("time/fps", int((model.num_timesteps - model._num_timesteps_at_start) / seconds))
    record("time/iterations", model._iteration, exclude="tensorboard")
    record("time/time_elapsed", int(seconds), exclude="tensorboard")
    record("time/total_timesteps", model.num_timesteps, exclude="tensorboard")
    record("time/episodes", model.num_episodes)
    if model.ep_info_buffer:
        record("rollout/ep_rew_mean", float(np.mean([info["r"] for info in model.ep_info_buffer])))
        record("rollout/ep_len_mean", float(np.mean([info["l"] for info in model.ep_info_buffer])))
    if model.ep_success_buffer:
        record("rollout/success_rate", float(np.mean(model.ep_success_buffer)))
    figures = {
        "n_updates": len(learner.history),
        "abandoned": learner.meta.abandoned,
        **learner.meta.status()._asdict(),
    }
    if learner.history:
        last = learner.history[-1]
        figures |= {name: getattr(last, name) for name in _LOGGED_FIELDS}
        figures["std"] = None if last.std is None else float(last.std.mean())
    for name, value in figures.items():
        if value is not None and np.isfinite(value):
            record(f"train/{name}", value)
