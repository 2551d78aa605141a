"""Draw the pictures of docs/trials.md and docs/controller.md."""

from pathlib import Path

from envs import heater, reservoir
from safepg_gym import Limit, SafeTuner, compare
from safepg_gym.plots import plot_tuning, plot_verdict, save_figure

IMAGES = Path(__file__).parent.parent / "docs" / "images"

if __name__ == "__main__":
    verdict = compare(heater.pid, heater.make_pid(kp=1.2, ki=0.08, kd=2.5), heater.make_env(), seed=0)
    save_figure(plot_verdict(verdict), IMAGES / "verdict.png")
    keywords = {"scale": reservoir.SCALE, "limits": [Limit("flooded", at_most=0.1)]}
    tuner = SafeTuner(reservoir.make_rule, reservoir.START, reservoir.make_env(), seed=2, **keywords)
    save_figure(plot_tuning(tuner.learn(1_000)), IMAGES / "tuning.png")
