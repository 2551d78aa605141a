"""RL Zoo, with SafeAdaptivePG as its algorithm "safepg".

    python scripts/zoo.py train --env CartPole-v1
    python scripts/zoo.py enjoy --env CartPole-v1 --no-render

Every other option is the Zoo's own: see `train --help` and `enjoy --help`.
"""

import sys
from pathlib import Path

import rl_zoo3
from rl_zoo3.enjoy import enjoy
from rl_zoo3.train import train

from safepg_gym import SafeAdaptivePG

PRESETS = Path(__file__).resolve().parents[1] / "agents" / "safepg.yml"
# They go before the user's options, which therefore win.
DEFAULTS = {
    "train": ["--algo", "safepg", "--conf-file", str(PRESETS)],
    "enjoy": ["--algo", "safepg", "--folder", "logs"],
}


def main() -> None:
    command = sys.argv[1] if sys.argv[1:] else None
    if command not in DEFAULTS:
        print(__doc__)
        sys.exit(0 if command in ("-h", "--help") else 2)
    rl_zoo3.ALGOS["safepg"] = SafeAdaptivePG
    sys.argv[1:2] = DEFAULTS[command]
    {"train": train, "enjoy": enjoy}[command]()


if __name__ == "__main__":
    main()
