"""Train briefly with each entry of RL Zoo's ppo.yml, as it stands, through the launcher.

    python scripts/zoo_entries.py [--steps 2000] [ENV_ID ...]

It prints a row for each entry, and exits with 1 if any failed. An env that cannot be made here is skipped.
"""

import argparse
import contextlib
import io
import resource
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import gymnasium as gym
import rl_zoo3
import yaml
import zoo

from safepg_gym import SafeAdaptivePG

PPO_ENTRIES = Path(rl_zoo3.__file__).parent / "hyperparams" / "ppo.yml"


def train(env_id: str, steps: int, folder: Path) -> SafeAdaptivePG:
    options = ["--env", env_id, "--conf-file", PPO_ENTRIES, "-n", steps, "-f", folder]
    zoo.launch("train", [*map(str, options), "--seed", "0", "--eval-freq", "-1"])
    return SafeAdaptivePG.load(folder / "safepg" / f"{env_id}_1" / f"{env_id}.zip")


def outcome(env_id: str, steps: int) -> str:
    try:
        gym.make(env_id).close()
    except (ImportError, gym.error.Error) as error:
        return f"skipped: {type(error).__name__}"
    try:
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
            model = train(env_id, steps, Path(folder))
    except gym.error.DependencyNotInstalled as error:  # a wrapper's
        return f"skipped: {error}"
    except Exception:
        return f"FAILED\n{traceback.format_exc()}"
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return (
        f"{model.num_timesteps:,} steps, {model.num_episodes:,} episodes, peak memory so far {peak:,.0f} MiB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("envs", nargs="*", metavar="ENV_ID", help="by default, every entry")
    parser.add_argument("--steps", type=int, default=2_000)
    arguments, has_failed = parser.parse_args(), False
    warnings.simplefilter("ignore")
    entries = [name for name in yaml.safe_load(PPO_ENTRIES.read_text()) if name not in ("default", "atari")]
    for env_id in arguments.envs or entries:
        print(f"{env_id:<40}", result := outcome(env_id, arguments.steps), flush=True)
        has_failed |= result.startswith("FAILED")
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
