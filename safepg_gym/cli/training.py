"""``safepg train``: start or resume a run, and tell how it goes."""

import secrets
import shlex
from contextlib import closing
from pathlib import Path

from safepg_gym.agents.algorithm import SafeAdaptivePG
from safepg_gym.cli import presets
from safepg_gym.cli.console import say
from safepg_gym.cli.folder import RunFolder
from safepg_gym.cli.recipe import Recipe, spent
from safepg_gym.loop.learner import Record
from safepg_gym.loop.settings import SETTINGS

_COLUMNS = "{:>7} {:>12} {:>9} {:>10} {:>14} {:>14}"
_ALL_SHOWN = 50  # updates; after them only 60, 70, ... 100, 200, ...


def start(env_id: str, options: presets.Options, out: Path | None, overwrite: bool) -> None:
    if options.get("seed") is None:
        options = options | {"seed": secrets.randbits(32)}
    recipe = Recipe(env_id, options)
    # Whatever can be refused is refused before a folder is touched.
    model = recipe.make_model()
    _require_an_end(model, recipe)
    folder = RunFolder.create(out, overwrite) if out else RunFolder.create_numbered(env_id)
    with folder.locked():
        folder.clear()
        _train(folder, recipe, model)


def resume(path: Path, env_id: str | None, changes: presets.Options) -> None:
    """A budget in ``changes`` counts from here; without one, the run finishes its own."""
    folder = RunFolder.open(path)
    with folder.locked():
        own_id, options = folder.settings()
        if env_id not in (None, own_id):
            raise ValueError(
                f"{path} is a run on {own_id}, not {env_id}. Leave the env out, or start a new run."
            )
        recipe = Recipe(own_id, presets.merged(options, changes))
        for key in changes.keys() - {*SETTINGS, *presets.BUDGETS, "n_envs"}:
            if recipe.options[key] != options.get(key):
                raise ValueError(f"A resumed run cannot change its {key}. Leave it out, or start a new run.")
        settings = {key: value for key, value in recipe.options.items() if key in SETTINGS}
        model = folder.load(recipe.make_env(), **settings)
        totals = {key: spent(model)[key] + limit for key, limit in recipe.budget.items() if key in changes}
        recipe = Recipe(own_id, recipe.options | totals)
        _require_an_end(model, recipe)
        if not totals and 0 in recipe.remaining(model).values() and not folder.was_killed:
            raise ValueError(f"The run in {path} has spent its budget. Give it more --steps or --episodes.")
        _train(folder, recipe, model)


def _train(folder: RunFolder, recipe: Recipe, model: SafeAdaptivePG) -> None:
    def on_update(record: Record) -> None:
        save_if_due()
        _show(len(model.history), record)

    assert model.env is not None
    budget = recipe.remaining(model)
    try:
        with closing(model.env), folder.recording(recipe, model) as save_if_due:
            say(f"Training on {recipe.env_id} with seed {model.seed}, in {folder.path}")
            say(_COLUMNS.format("update", "episodes", "batch", "step", "return before", "estimated gain"))
            model.learn(
                budget.get("n_timesteps"),
                total_episodes=budget.get("n_episodes"),
                reset_num_timesteps=False,
                progress_bar=True,
                on_update=on_update,
            )
    except KeyboardInterrupt:
        command = shlex.join(["safepg", "train", "--resume", str(folder.path)])
        say(f"Interrupted, with {len(model.history):,} updates kept. To go on: {command}")
        raise
    say(str(model.stop_reason))
    say(f"In all: {model.num_episodes:,} episodes, {model.num_timesteps:,} steps.")
    say(str(model.guarantee))


def _show(number: int, record: Record) -> None:
    if number <= _ALL_SHOWN or not str(number)[1:].strip("0"):
        counts = (f"{count:,}" for count in (number, record.episodes, record.batch_size))
        before = "" if record.mean_return is None else f"{record.mean_return:.5g}"
        say(_COLUMNS.format(*counts, f"{record.step_size:.3g}", before, f"{record.estimated_gain:.3g}"))


def _require_an_end(model: SafeAdaptivePG, recipe: Recipe) -> None:
    if model.needs_budget and not recipe.budget:
        raise ValueError("With these settings learning might never end. Pass --steps or --episodes.")
