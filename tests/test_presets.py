"""Presets as people type them."""

from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from safepg_gym.cli import presets
from safepg_gym.cli.recipe import Recipe

CLEAN = "LQG1D-v0:\n  delta: 0.01\n  n_timesteps: 2000\n  policy_kwargs:\n    std: 0.5\n"
OPTIONS = {"delta": 0.01, "n_timesteps": 2000, "policy_kwargs": {"std": 0.5}}


@pytest.fixture
def read(tmp_path):
    def read(content, env_id="LQG1D-v0"):
        path = tmp_path / "my presets é.yml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return presets.read(path, env_id)

    return read


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace("0.01", "1e-2").replace("2000", "2e3").replace("0.5", ".5"),
        CLEAN.replace("2000", "!!float 2e3"),
        CLEAN.replace("2000", "2_000"),
        CLEAN.replace("2000", "02000"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("LQG1D-v0", "default"),
        CLEAN.replace("\n    std: 0.5", ' "dict(std=5e-1)"'),
        CLEAN.replace("\n    std: 0.5", " \"{'std': 0.5}\""),
        CLEAN.replace("LQG1D-v0:", "base: &base").replace("0.01", "0.3")
        + "LQG1D-v0:\n  <<: *base\n  delta: 0.01",
    ],
)
def test_every_spelling_gives_the_same_options(read, content):
    assert read(content) == OPTIONS


def test_an_id_with_a_module_finds_its_entry(read):
    assert read(CLEAN, "safepg_gym:LQG1D-v0") == OPTIONS


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CLEAN + "  delta: 0.5\n", "line 6: 'delta' is given twice"),
        (CLEAN + CLEAN, "line 6: 'LQG1D-v0' is given twice"),
        (CLEAN.replace("  delta", "\tdelta"), "line 2"),
        (CLEAN.replace("  n_timesteps: 2000\n", "") + "n_timesteps: 2000", "'n_timesteps' has no options"),
        (CLEAN.replace("LQG1D", "LQG"), "no entry for LQG1D-v0, only for LQG-v0"),
        (CLEAN.replace("delta: ", "delta:\xa0"), "no-break spaces"),
        ("", "holds no preset"),
        ("# é\n".encode("cp1252") + CLEAN.encode(), "UTF-8"),
        (CLEAN.replace("delta", "detla"), "'detla'. Did you mean 'delta'"),
        (CLEAN.replace("n_timesteps", "n_timestep"), "Did you mean 'n_timesteps'"),
        (CLEAN.replace("std", "sdt"), "'sdt'. Did you mean 'std'"),
        (CLEAN.replace("0.01", "0,01"), "delta must be a finite number, got '0,01'"),
        (CLEAN.replace("\n    std: 0.5", " dict(std=1, std=2)"), "policy_kwargs"),
        (CLEAN + "  normalize: true\n", "does not apply normalize"),
        (CLEAN + "  env_wrapper: builtins.print\n", "not a Gymnasium wrapper"),
        (CLEAN + "  env_wrapper: gymnasium.wrappers.Missing\n", "Cannot import"),
    ],
)
def test_a_mistake_is_named(read, content, cause):
    with pytest.raises(ValueError, match=cause):
        Recipe("LQG1D-v0", read(content)).make_model()


@pytest.mark.parametrize(
    "value", ["\"dict(std=open(r'{}', 'w'))\"", "!!python/object/apply:builtins.open ['{}', w]"]
)
def test_nothing_in_a_preset_is_run(read, tmp_path, value):
    witness = tmp_path / "witness"
    with pytest.raises(ValueError, match=r"plain values|constructor for the tag"):
        read(f"LQG1D-v0:\n  policy_kwargs: {value.format(witness.as_posix())}")
    assert not witness.exists()


def test_the_zoos_keys_shape_the_env_and_the_policy(read):
    content = """
    CartPole-v1:
      policy: MlpPolicy
      policy_kwargs: "dict(net_arch=dict(pi=[5], vf=[9]), activation_fn=nn.ReLU)"
      n_envs: 3
      frame_stack: 2
      normalize: false
      env_wrapper:
        - gymnasium.wrappers.TimeLimit:
            max_episode_steps: 30
    """
    model = Recipe("CartPole-v1", read(content, "CartPole-v1")).make_model()
    assert (model.n_envs, model.horizon, model.theta.shape) == (3, 30, (2, 2 * 4 + 5 + 1))
    assert model.policy_kwargs["activation_fn"] is nn.ReLU


@pytest.mark.parametrize("path", sorted(Path(__file__).parents[1].glob("agents/*.yml")), ids=lambda p: p.name)
def test_the_shipped_presets_are_read(path):
    for env_id in presets.entries(path):
        assert Recipe(env_id, presets.read(path, env_id)).budget["n_timesteps"] > 0


def test_later_options_override_keywords_singly_and_the_budget_whole():
    later = presets.from_assignment("policy_kwargs.bias=false") | {"n_episodes": 5}
    assert presets.merged(OPTIONS, later) == {
        "delta": 0.01,
        "n_episodes": 5,
        "policy_kwargs": {"std": 0.5, "bias": False},
    }


@settings(derandomize=True, deadline=None)
@given(st.floats(allow_nan=False, allow_infinity=False), st.sampled_from(["{!r}", "{:.17e}", "{:.17G}"]))
def test_a_number_is_read_however_it_is_written(value, form):
    options = presets.from_assignment(f"env_kwargs.A={form.format(value)}")
    assert options == {"env_kwargs": {"A": value}}
    assert presets.from_assignment(f"env_kwargs={yaml.safe_dump(options['env_kwargs'])}") == options
