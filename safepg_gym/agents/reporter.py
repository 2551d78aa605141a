"""Tells the outside what the loop does: counters, SB3's logger, callbacks and the progress bar."""

import time
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm

from safepg_gym.agents.callbacks import CallbackBridge
from safepg_gym.agents.learner import Learner, Record
from safepg_gym.meta.protocol import Status
from safepg_gym.progress import ProgressBar
from safepg_gym.rollouts.collector import Tally
from safepg_gym.rollouts.stream import Hooks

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
        on_update: Callable[[Record], None] | None,
    ) -> None:
        self._model, self._learner, self._bridge, self._on_update = model, learner, bridge, on_update
        self._log_interval = log_interval if model.logger.output_formats else None
        self._episodes_before = learner.meter.episodes - model.num_episodes
        self._timesteps_before = learner.meter.timesteps - model.num_timesteps
        self._tallies: deque[Tally] = deque(maxlen=model._stats_window_size)
        self._has_monitor = False
        self._bar: ProgressBar | None = None
        self.hooks = Hooks(bridge and self._on_step, self._on_end)

    def progress_bar(self) -> ProgressBar:
        meter = self._learner.meter
        self._counted = "timesteps" if meter.timestep_limit < np.inf else "episodes"
        self._counted_from = getattr(meter, self._counted)
        limit = meter.timestep_limit if self._counted == "timesteps" else meter.episode_limit
        self._bar = ProgressBar("Learning", limit - self._counted_from)
        return self._bar

    def on_request(self) -> None:
        if self._bridge:
            self._bridge.call("on_rollout_start")

    def on_chunk(self, tally: Tally) -> None:
        self._tallies.append(tally)
        if self._bar and self._bar.is_due:
            self.show_progress()

    def on_gathered(self) -> None:
        if self._bridge:
            self.publish()
            self._bridge.call("on_rollout_end")

    def on_decided(self, record: Record | None) -> None:
        self._model._iteration += 1
        if record and self._on_update:
            self.publish()
            self._on_update(record)
        if self._log_interval and self._model._iteration % self._log_interval == 0:
            self.publish()
            self._model.dump_logs()
        if self._bar and self._bar.is_due:
            self.show_progress()

    def publish(self) -> None:
        """Bring the model's public counters and episode statistics up to date."""
        self._count()
        buffer = self._model.ep_info_buffer
        for tally in () if self._has_monitor else self._tallies:
            recent = zip(
                tally.returns[-buffer.maxlen :].tolist(),
                tally.lengths[-buffer.maxlen :].tolist(),
                strict=True,
            )
            buffer.extend({"r": total, "l": length} for total, length in recent)
        self._tallies.clear()

    def show_progress(self) -> None:
        if self._bar:
            learner = self._learner
            text = f"{learner.meter.episodes:,} episodes, {len(learner.history):,} updates, evidence {learner.meta.status().evidence:.0%}"
            self._bar.show(getattr(learner.meter, self._counted) - self._counted_from, text)

    def _count(self) -> None:
        model, meter = self._model, self._learner.meter
        model.num_episodes = meter.episodes - self._episodes_before
        model.num_timesteps = meter.timesteps - self._timesteps_before
        model._n_updates = len(self._learner.history)

    def _on_step(self, *step: Any) -> None:
        self._count()
        if self._bridge:
            self._bridge.on_step(*step)

    def _on_end(self, infos: Any, dones: np.ndarray) -> None:
        if not isinstance(infos, dict):
            ended = [infos[lane] for lane in dones.nonzero()[0]]
            self._has_monitor = "episode" in ended[0]
            self._model._update_info_buffer(ended, [True] * len(ended))


def stop_reason(cause: str, updates: int, status: Status) -> str:
    if updates:
        return f"Stopped after {updates:,} update{'s' * (updates > 1)}: {cause}."
    needed = status.episodes_needed
    outlook = "No estimate yet of the episodes that one needs: no gain has shown so far."
    if needed is not None and needed < np.inf:
        outlook = (
            f"One needs about {needed:,.0f} episodes; the evidence so far ({status.evidence:.0%}) is kept."
        )
    return f"Stopped with no update: {cause}. {outlook}"


def record_logs(model: BaseAlgorithm, learner: Learner, iteration: int, episodes: int) -> None:
    record = model.logger.record
    seconds = max((time.time_ns() - model.start_time) / 1e9, 1e-9)
    record("time/fps", int((model.num_timesteps - model._num_timesteps_at_start) / seconds))
    record("time/iterations", iteration, exclude="tensorboard")
    record("time/time_elapsed", int(seconds), exclude="tensorboard")
    record("time/total_timesteps", model.num_timesteps, exclude="tensorboard")
    record("time/episodes", episodes)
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
