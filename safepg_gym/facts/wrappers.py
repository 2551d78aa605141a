"""What the wrappers of Gymnasium, SB3 and RL Zoo are known to leave alone."""

from typing import Any

import gymnasium as gym

# Wrappers go by the name of the library class that defines their stepping, since RL Zoo swaps in subclasses.
_LIBRARIES = ("gymnasium.", "stable_baselines3.", "sb3_contrib.", "rl_zoo3.")
_GYM_MAKE = {"TimeLimit", "PatchedTimeLimit", "OrderEnforcing", "PassiveEnvChecker"}
_ONLY_WATCH = _GYM_MAKE | {
    *("Wrapper", "Monitor", "RecordEpisodeStatistics", "RecordVideo", "RenderCollection", "HumanRendering"),
    *("VectorWrapper", "VecMonitor", "VecCheckNan", "VecVideoRecorder"),
}
_KEEP_REWARDS = _ONLY_WATCH | {
    *("ObservationWrapper", "FrameStackObservation", "TimeAwareObservation", "TimeFeatureWrapper"),
    *("VectorObservationWrapper", "VecFrameStack", "VecTransposeImage", "VecExtractDictObs"),
    "VecNormalize",  # the driver reads the rewards from before it
}
# These keep actions within the inner env's box; another action wrapper might not, and costs may follow.
_KEEP_ACTIONS_IN_BOX = {"RescaleAction", "DiscretizeAction"}


def _stepper(wrapper: type) -> str:
    for kind in wrapper.__mro__:
        if {"step", "step_wait"} & vars(kind).keys():
            return kind.__name__ if kind.__module__.startswith(_LIBRARIES) else ""
    return ""


def is_from_gym_make(wrapper: type) -> bool:
    return wrapper.__module__.startswith(_LIBRARIES) and wrapper.__name__ in _GYM_MAKE


def only_watches(wrapper: type) -> bool:
    return wrapper.__module__.startswith(_LIBRARIES) and _stepper(wrapper) in _ONLY_WATCH


def keeps_rewards(wrapper: type) -> bool:
    stepper = _stepper(wrapper)
    if stepper == "ActionWrapper":
        return wrapper.__name__ in _KEEP_ACTIONS_IN_BOX
    return stepper in _KEEP_REWARDS


def sums_rewards(wrapper: type) -> bool:
    """RL Zoo's ``FrameSkip`` adds up those of ``_skip`` steps."""
    return _stepper(wrapper) == "FrameSkip"


def layers(env: gym.Env) -> list[Any]:
    """The wrappers from the outside in, then the env itself."""
    return [env, *layers(env.env)] if isinstance(env, gym.Wrapper) else [env]


def is_patched(*objects: object) -> bool:
    """Whether any has had a method replaced."""
    own = ((each, name) for each in objects for name, value in vars(each).items() if callable(value))
    return any(callable(getattr(type(each), name, None)) for each, name in own)


def strict_monitors(env: gym.Env) -> list[Any]:
    return [each for each in layers(env) if vars(each).get("allow_early_resets") is False]


def allow_reset(env: gym.Env) -> None:
    """Tell a ``Monitor(allow_early_resets=False)`` that its episode is over: ours end at the horizon too."""
    for monitor in strict_monitors(env):
        monitor.needs_reset = True
