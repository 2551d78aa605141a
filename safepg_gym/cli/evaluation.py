"""``safepg evaluate``: measure a policy on new episodes, and say which return the guarantee is about."""

from contextlib import closing
from pathlib import Path

import numpy as np
from scipy import stats

from safepg_gym.agents.algorithm import SafeAdaptivePG
from safepg_gym.cli.console import say
from safepg_gym.cli.folder import RunFolder
from safepg_gym.cli.recipe import Recipe
from safepg_gym.progress import ProgressBar
from safepg_gym.seeding import borrowed_globals, seed_globals

_COLUMNS = "{:<15}{:<14}{:>22}  {}"


def open_model(path: Path, env_id: str | None) -> SafeAdaptivePG:
    if path.is_file() and env_id:
        return SafeAdaptivePG.load(path, Recipe(env_id, {}).make_env())
    if path.is_file() or env_id:
        raise ValueError(
            "Give either a run folder, which knows its env, or a model file together with --env."
        )
    folder = RunFolder.open(path)
    return folder.load(Recipe(*folder.settings()).make_env(copies=1), n_jobs=None)


def report(model: SafeAdaptivePG, episodes: int, seed: int) -> None:
    assert model.env is not None
    with closing(model.env):
        measured = {
            "stochastic": sample_returns(model, episodes, seed, deterministic=False),
            "deterministic": sample_returns(model, episodes, seed, deterministic=True),
        }
    say(f"The policy after {len(model.history):,} updates, on {episodes:,} episodes each way.")
    say(_COLUMNS.format("Policy", "Return", "Mean, 95% interval", "Guarantee"))
    for policy, returns in measured.items():
        for kind, values in zip(("discounted", "undiscounted"), returns.T, strict=True):
            margin = stats.t.ppf(0.975, episodes - 1) * stats.sem(values)
            is_covered = (policy, kind) == ("stochastic", "discounted") and model.guarantee.scope
            note = "about this return" if is_covered else "none"
            say(_COLUMNS.format(policy, kind, f"{values.mean():.5g} +/- {margin:.3g}", note))
    say(str(model.guarantee))


def sample_returns(model: SafeAdaptivePG, episodes: int, seed: int, deterministic: bool) -> np.ndarray:
    """(episodes, 2): each episode's discounted and undiscounted return, over the model's horizon."""
    env, gamma, horizon = model.get_env(), model.gamma, model.horizon
    assert env is not None
    seeds, global_seed = np.random.SeedSequence(seed).spawn(2)
    env_seed, action_seed = seeds.generate_state(2).tolist()
    env.seed(env_seed)
    model.policy.seed_actions(action_seed)
    returns = np.zeros((episodes, 2))
    title = "Deterministic policy" if deterministic else "Stochastic policy"
    with borrowed_globals(), ProgressBar(title, episodes) as bar:
        seed_globals(global_seed)
        for episode, totals in enumerate(returns):
            observations, state = env.reset(), None
            for step in range(horizon):
                masks = env.env_method("action_masks") if model.policy.has_masks else None
                actions, state = model.predict(observations, state, None, deterministic, masks)
                observations, rewards, dones, _ = env.step(actions)
                totals += (gamma**step * rewards.item(), rewards.item())
                if dones.item():
                    break
            if bar.is_due:
                bar.show(episode + 1, f"{episode + 1:,} episodes")
    return returns
