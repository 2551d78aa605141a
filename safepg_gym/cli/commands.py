"""The commands and their flags. Each imports what it needs when it runs, so that ``--help`` is quick."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from safepg_gym import checks
from safepg_gym.cli.console import say

app = typer.Typer(
    help="Reinforcement learning that certifies every policy update.",
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


def _count_option(help: str) -> Any:
    """A whole number that may be typed as 1e6. Its command checks it."""
    return Option(metavar="N", help=help)


Overwrite = Annotated[bool, Option("--overwrite", help="Replace what is already there.")]
Observed = Annotated[
    bool, Option("--observed", help="Take the range from the data: an approximate guarantee.")
]
Seed = Annotated[int, Option(min=0, help="The same seed gives the same result.")]


@app.command()
def train(
    env: Annotated[
        str | None, Argument(help="A Gymnasium id, or module:Id to import the module first.")
    ] = None,
    preset: Annotated[Path | None, Option(help="A YAML file in RL Zoo's format. Flags override it.")] = None,
    out: Annotated[Path | None, Option(help="The run folder. By default a new one under runs/.")] = None,
    resume: Annotated[Path | None, Option(help="Go on with the run in this folder.")] = None,
    overwrite: Overwrite = False,
    steps: Annotated[str | None, _count_option("Stop after so many more steps, such as 2e5.")] = None,
    episodes: Annotated[str | None, _count_option("Stop after so many more episodes.")] = None,
    method: Annotated[
        str | None, Option(help="betting (default), chebyshev, hoeffding, bernstein, exact or fixed.")
    ] = None,
    delta: Annotated[float | None, Option(help="The failure probability; 0.05 by default.")] = None,
    policy: Annotated[
        str | None, Option(help="LinearPolicy (default), MlpPolicy or MultiInputPolicy.")
    ] = None,
    update: Annotated[str | None, Option(help="coordinate, natural or gradient.")] = None,
    std: Annotated[
        float | None, Option(help="Exploration noise; by default 1/4 of the action range.")
    ] = None,
    gamma: Annotated[float | None, Option(help="The discount; by default the env's, else 0.99.")] = None,
    horizon: Annotated[str | None, _count_option("Most steps in an episode; by default the env's.")] = None,
    reward_range: Annotated[
        tuple[float, float] | None, Option(metavar="LOW HIGH", help="Bounds on one reward.")
    ] = None,
    observed: Observed = False,
    envs: Annotated[int | None, Option(help="Copies of the env to step together.")] = None,
    jobs: Annotated[int | None, Option(help="Workers; -1 for one a core.")] = None,
    independent: Annotated[bool, Option("--assume-independent", help="Skip the replay check.")] = False,
    seed: Annotated[int | None, Option(help="By default drawn at random, and recorded.")] = None,
    assignments: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="Any preset key, such as policy_kwargs.learn_std=true."),
    ] = None,
) -> None:
    """Learn a policy, and keep it in a run folder.

    With no budget, learning stops when no further gain can be certified.
    """
    from safepg_gym.cli import presets

    flags = {
        "n_timesteps": None if steps is None else checks.count("--steps", steps, least=0),
        "n_episodes": None if episodes is None else checks.count("--episodes", episodes, least=0),
        "meta_optimizer": method,
        "delta": delta,
        "policy": policy,
        "update": update,
        "policy_kwargs": None if std is None else {"std": std},
        "gamma": gamma,
        "horizon": None if horizon is None else checks.count("--horizon", horizon),
        "reward_range": reward_range and list(reward_range),
        "return_range": "observed" if observed else None,
        "n_envs": envs,
        "n_jobs": jobs,
        "assume_independent": independent or None,
        "seed": seed,
    }
    changes = presets.merged(
        *map(presets.from_assignment, assignments or ()),
        {key: value for key, value in flags.items() if value is not None},
    )
    if resume and (preset or out or overwrite):
        raise ValueError(
            "--resume keeps the run's folder and settings. Leave out --preset, --out, --overwrite."
        )
    if not (env or resume):
        raise ValueError("Name an env, as in `safepg train LQG1D-v0`, or a run folder with --resume.")
    options = presets.merged(presets.read(preset, env), changes) if preset and env else changes

    from safepg_gym.cli import training

    if resume:
        training.resume(resume, env, options)
    elif env:
        training.start(env, options, out, overwrite)


@app.command()
def evaluate(
    run: Annotated[Path, Argument(help="A run folder, or a saved model together with --env.")],
    env: Annotated[str | None, Option(help="The env's id, for a saved model.")] = None,
    episodes: Annotated[str, _count_option("Episodes with noise, and as many without.")] = "100",
    seed: Seed = 0,
) -> None:
    """Measure a policy's return, with and without its noise."""
    count = checks.count("--episodes", episodes, least=2)

    from safepg_gym.cli import evaluation

    evaluation.report(evaluation.open_model(run, env), count, seed)


@app.command()
def compare(
    old: Annotated[str, Argument(help="A run folder, an SB3 model file, or module:function.")],
    new: Annotated[str, Argument(help="Likewise.")],
    env: Annotated[str | None, Option(help="A Gymnasium id or module:Id; by default a run folder's.")] = None,
    episodes: Annotated[str, _count_option("Give up after so many episodes.")] = "2000",
    delta: Annotated[float, Option(help="The chance of a false verdict.")] = 0.05,
    tolerance: Annotated[float, Option(help="A loss of return that may pass.")] = 0.0,
    limit: Annotated[
        list[str] | None, Option(metavar="KEY=AT_MOST[,WORST]", help="Limit a key of info; repeatable.")
    ] = None,
    gamma: Annotated[float | None, Option(help="The discount; by default the env's, else 1.")] = None,
    horizon: Annotated[str | None, _count_option("Most steps in an episode; by default the env's.")] = None,
    reward_range: Annotated[
        tuple[float, float] | None, Option(metavar="LOW HIGH", help="Bounds on one reward.")
    ] = None,
    return_range: Annotated[
        tuple[float, float] | None, Option(metavar="LOW HIGH", help="Bounds on an episode's return.")
    ] = None,
    observed: Observed = False,
    stochastic: Annotated[bool, Option("--stochastic", help="Let models draw their actions.")] = False,
    assume_independent: Annotated[bool, Option("--assume-independent", help="Skip the replays.")] = False,
    jobs: Annotated[int | None, Option(help="Workers; -1 for one a core.")] = None,
    seed: Annotated[int | None, Option(min=0, help="By default drawn at random.")] = None,
    picture: Annotated[Path | None, Option("--plot", help="Draw the gain's interval to this file.")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Run two policies in pairs, and say whether the new one is better.

    Exits with 0 only for "better"; with 3 for "worse", and 4 for "undecided".
    """
    from safepg_gym.cli import comparing
    from safepg_gym.trials import comparison

    if picture:
        from safepg_gym import plots

        if picture.exists() and not overwrite:
            raise FileExistsError(f"{picture} exists. Choose another --plot, or pass --overwrite.")
    if observed and (reward_range or return_range):
        raise ValueError("--observed takes the place of a range. Pass only one of them.")
    limits = [comparing.parse_limit(text) for text in limit or ()]
    count, plant = checks.count("--episodes", episodes), comparing.make_env(env, old, new)
    verdict = comparison.compare(
        comparing.open_policy(old, plant, not stochastic),
        comparing.open_policy(new, plant, not stochastic),
        plant,
        count,
        delta=delta,
        tolerance=tolerance,
        limits=limits,
        gamma=gamma,
        horizon=None if horizon is None else checks.count("--horizon", horizon),
        reward_range=reward_range,
        return_range="observed" if observed else return_range,
        assume_independent=assume_independent,
        n_jobs=jobs,
        seed=seed,
        progress_bar=True,
    )
    for line in str(verdict).splitlines():
        say(line)
    if picture:
        plots.save_figure(plots.plot_verdict(verdict), picture)
    raise typer.Exit({"better": 0, "worse": 3, "undecided": 4}[verdict.outcome])


@app.command()
def plot(
    runs: Annotated[list[Path], Argument(help="Run folders.")],
    out: Annotated[Path, Option(help="The picture: .png, .svg or .pdf.")] = Path("runs.png"),
    separate: Annotated[bool, Option("--separate", help="Give each run its own row of panels.")] = False,
    overwrite: Overwrite = False,
) -> None:
    """Draw return, batch size and step size against episodes."""
    from safepg_gym import plots
    from safepg_gym.cli.folder import RunFolder

    if out.exists() and not overwrite:
        raise FileExistsError(f"{out} exists. Choose another --out, or pass --overwrite.")
    names = [run.resolve().name for run in runs]
    labels = names if len(set(names)) == len(names) else map(str, runs)
    histories = {label: RunFolder.open(run).history() for label, run in zip(labels, runs, strict=True)}
    plots.save_figure(plots.plot_runs(histories, separate=separate), out)
    say(f"Wrote {out}")


@app.command()
def reproduce(
    out: Annotated[Path, Option(help="The folder for CSV, tables and figures.")] = Path("results"),
    seeds: Annotated[int, Option(min=1, help="Repeat everything so many times.")] = 1,
    quick: Annotated[bool, Option("--quick", help="Far fewer episodes, to try it out.")] = False,
    only: Annotated[
        list[str] | None, Option(metavar="STUDY", help="paper, fixed, directions or default; repeatable.")
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Run the 2017 paper's experiments, and three more."""
    from safepg_gym import reproduce as studies

    for line in studies.reproduce(out, seeds, quick, only or (), overwrite).splitlines():
        say(line)
    say()
    say(f"Wrote CSV, tables and figures to {out}")


@app.command()
def audit(
    runs: Annotated[int, Option(min=1, help="Runs for each task and delta.")] = 1000,
    delta: Annotated[list[float] | None, Option(help="Repeatable; 0.05 and 0.5 by default.")] = None,
    method: Annotated[str, Option(help="betting; or t-test or fixed, which should fail.")] = "betting",
    only: Annotated[str | None, Option(help="updates (SafeAdaptivePG) or trials; both by default.")] = None,
    jobs: Annotated[int, Option(help="Workers; -1 for one a core.")] = -1,
    seed: Seed = 0,
) -> None:
    """Check the guarantee on tasks whose true return is known.

    Exits with 1 if the share of runs with a bad update exceeds delta beyond sampling error.
    """
    checks.choice("--method", method, ("betting", "t-test", "fixed"))

    from safepg_gym.audit import format_findings, run_audit

    part: dict[str, Any] = {"only": only} if only else {}
    findings = run_audit(
        runs=runs, deltas=tuple(delta or (0.05, 0.5)), method=method, n_jobs=jobs, seed=seed, **part
    )
    for line in format_findings(findings).splitlines():
        say(line)
    if any(finding.exceeds_delta for finding in findings):
        raise typer.Exit(1)
