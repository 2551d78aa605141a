"""What can be seen of a batch of envs without stepping it: whether it is one task, on its own rewards."""

import warnings

import gymnasium as gym
from stable_baselines3.common.vec_env import VecNormalize

from safepg_gym.facts.describe import Facts, digest
from safepg_gym.facts.view import EnvView
from safepg_gym.facts.wrappers import keeps_rewards, only_watches
from safepg_gym.facts.wrapping import VectorEnvAdapter

ONE_TASK = "To vary the task, draw its parameters in reset, from self.np_random."


def checked_facts(view: EnvView) -> list[Facts]:
    """The facts of each copy, as they hold outside the batch's wrappers."""
    _require_one_task(view.facts, view.is_stock)
    _require_own_rewards(view)
    _require_clean_resets(view)
    if not (changers := view.unknown_wrappers):
        return view.facts
    return [
        each._replace(reward_range=None, return_range=None, reward_changers=changers) for each in view.facts
    ]


def identity(view: EnvView) -> dict[str, str | None]:
    """What tells this env from another without a replay."""
    first = view.facts[0]
    outer = [type(each).__name__ for each in view.outer if not only_watches(type(each))]
    return {"made": first.made, "plant": first.plant, "batch": digest([outer, view.is_stock])}


def unchecked(view: EnvView) -> tuple[str, ...]:
    """What no replay of this batch can show."""
    found = []
    if view.env.num_envs > 1 and not (view.is_stock or (view.has_copies and _are_alike(view.facts))):
        found.append(f"the {view.env.num_envs} envs of the batch are copies of one task")
    if changers := view.unknown_wrappers + view.facts[0].reward_changers:
        found.append(f"the rewards that count are those that {changers[0]} gives")
    return tuple(found)


def _are_alike(facts: list[Facts]) -> bool:
    return len({(each.made, each.plant, each.time_limit) for each in facts}) == 1


def _require_one_task(facts: list[Facts], is_stock: bool) -> None:
    if len(ids := {each.env_id for each in facts if each.env_id}) > 1:
        raise ValueError(
            f"The envs are of different tasks ({', '.join(sorted(ids))}). Use copies of one env."
        )
    if len({each.address for each in facts}) < len(facts):
        raise ValueError("One env object stands in the batch twice. Make a new env in each function.")
    if len({each.time_limit for each in facts}) > 1 or (is_stock and not _are_alike(facts)):
        raise ValueError(
            "The envs differ in their arguments, settings or time limits, and the guarantee holds only for "
            f"copies of one task. {ONE_TASK}"
        )
    if not _are_alike(facts):  # an argument may be a port or a rank, so replays decide
        warnings.warn(
            "The envs were made with different arguments, and the guarantee holds only for copies of one "
            f"task. {ONE_TASK}",
            stacklevel=2,
        )


def _require_own_rewards(view: EnvView) -> None:
    """Scaling alone changes no verdict, and the driver reads past ``VecNormalize``. But clipping would."""
    outside: list[str] = []
    for each in view.outer:
        if isinstance(each, VecNormalize) and each.norm_reward and outside:
            raise _reshaped(outside[-1], "VecNormalize", "Pass norm_reward=False")
        outside += [type(each).__name__] * (not keeps_rewards(type(each)))
    names = [*outside, *view.facts[0].reward_changers]
    outside = names[: names.index("NormalizeReward")] if "NormalizeReward" in names else []
    if reshapers := {"ClipReward", "TransformReward"} & set(outside):
        raise _reshaped(min(reshapers), "NormalizeReward", "Remove both")


def _reshaped(wrapper: str, normalizer: str, remedy: str) -> ValueError:
    return ValueError(
        f"{wrapper} changes rewards that {normalizer} has scaled, so the env's own rewards could not be "
        f"certified. {remedy}: the scale of rewards makes no difference here."
    )


def _require_clean_resets(view: EnvView) -> None:
    """SB3's wrappers take the observation that comes with ``done`` for the next episode's first."""
    adapter = view.vec_env
    if isinstance(adapter, VectorEnvAdapter) and adapter.driver.resets_next_step:
        for each in view.outer:
            is_harmless = only_watches(type(each)) or isinstance(
                each, VecNormalize | gym.vector.VectorWrapper
            )
            if not is_harmless:
                raise ValueError(
                    f"{type(each).__name__} would carry one episode into the next, since this Gymnasium "
                    "vector env resets a step late. Build the envs with SB3's make_vec_env instead."
                )
