"""What popjax knows of Gymnasium's MuJoCo tasks. It does not import MuJoCo, which is an extra."""

import contextlib
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import gymnasium

DEFAULTS = {
    "strategy": "ars",
    "policy": "linear",
    "episodes": 1,
    "generations": 10_000,
    "seconds": 800,
    "validation_episodes": 8,
}
ARS_DEFAULTS = {"population": 32, "init_scale": 0}


def infer_mujoco_settings(env: gymnasium.Env, has_reward_wrapper: bool) -> dict[str, Any]:
    """Returns the default settings of a MuJoCo task, or `{}` for any other environment.

    A walker earns a bonus for each step that it stays upright, which makes standing still a local optimum.
    Training subtracts that bonus, unless a wrapper may have rescaled it.
    """
    task = env.unwrapped
    if not any(cls.__name__ == "MujocoEnv" for cls in type(task).__mro__):
        return {}
    defaults = DEFAULTS | {"with": {"ars": ARS_DEFAULTS}}
    if getattr(task, "_terminate_when_unhealthy", False) and not has_reward_wrapper:
        defaults["alive_bonus"] = getattr(task, "_healthy_reward", 0)
    return defaults


@contextlib.contextmanager
def redirect_mujoco_warnings() -> Iterator[None]:
    """Turns MuJoCo's warnings into Python's, if it has been imported.

    MuJoCo would print them for every instance, and append them to a file in the working directory.
    """
    if (mujoco := sys.modules.get("mujoco")) is None:
        yield
        return
    messages: list[str] = []
    previous_handler = mujoco.get_mju_user_warning()
    mujoco.set_mju_user_warning(messages.append)
    try:
        yield
    finally:
        mujoco.set_mju_user_warning(previous_handler)
    for message in messages:
        warnings.warn(message, DeprecationWarning if "deprecated" in message else UserWarning, stacklevel=1)
