"""Imports run one way."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parent.parent / "safepg_gym"
LAYERS = [
    {"blas", "checks", "files", "progress"},
    {"meta", "envs"},
    {"rollouts"},
    {"agents"},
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


@pytest.mark.parametrize(
    ("part", "banned"), [("meta", {*HEAVY, "gymnasium"}), ("rollouts", HEAVY), ("envs", HEAVY)]
)
def test_the_lower_layers_know_nothing_of_sb3(part, banned):
    assert not banned & {path[0] for path in imported_by(part)}
