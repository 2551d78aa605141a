"""Imports run one way."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parent.parent / "safepg_gym"
LAYERS = [
    {"blas", "checks", "files", "kernels", "progress", "seeding"},
    {"core"},
    {"certify", "envs"},
    {"facts", "propose"},
    {"meta", "policies"},
    {"rollouts"},
    {"loop"},
    {"agents", "trials"},
    {"plots"},
    {"audit", "reproduce"},
    {"cli"},
]
HEAVY = {"stable_baselines3", "torch"}


def imported_by(part):
    for path in [*PACKAGE.glob(f"{part}/**/*.py"), *PACKAGE.glob(f"{part}.py")]:
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = node.module.split(".") if isinstance(node, ast.ImportFrom) else []
                yield from (prefix + alias.name.split(".") for alias in node.names)


@pytest.mark.parametrize(
    ("height", "part"), [(i, part) for i, layer in enumerate(LAYERS) for part in sorted(layer)]
)
def test_a_part_imports_only_from_lower_layers(height, part):
    own = {path[1] for path in imported_by(part) if path[0] == "safepg_gym"}
    assert own <= {part}.union(*LAYERS[:height])


@pytest.mark.parametrize("part", ["core", "certify", "propose", "meta"])
def test_the_maths_knows_nothing_of_envs_or_sb3(part):
    barred = {*HEAVY, "gymnasium"} - ({"torch"} if part == "propose" else set())  # which trains networks
    assert not barred & {path[0] for path in imported_by(part)}


@pytest.mark.parametrize(
    "module", ["envs.lqg", "rollouts.parallel", "rollouts.traces", "meta.betting", "facts.task"]
)
def test_what_workers_run_does_not_load_pytorch(module):
    script = f"import sys, safepg_gym.{module}; print(sorted({HEAVY} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


def test_the_code_of_the_proof_can_be_read_in_one_sitting():
    assert sum(len(path.read_text("utf-8").splitlines()) for path in PACKAGE.glob("certify/*.py")) < 600
