"""Applies `env_options` and `randomize` to a user's environment object."""

from collections.abc import Mapping
from typing import Any

from popjax.envs.params import set_params
from popjax.envs.randomization import Randomize, randomize_env
from popjax.envs.resolution import resolve_env
from popjax.rollout.spec import ResolvedEnv
from popjax.types import EnvLike, EnvParams
from popjax.utils.setting_types import parse_env_options


def resolve_varied_env(
    env: EnvLike,
    params: EnvParams,
    encoding: int,
    env_options: Mapping[str, Any] | str | None = None,
    randomize: Randomize = None,
) -> ResolvedEnv:
    """Like `resolve_env`, but sets the fields in `env_options`, and then draws those of `randomize`."""
    resolved_env = resolve_env(env, params, encoding)
    if options := env_options if isinstance(env_options, Mapping) else parse_env_options(env_options):
        # The spaces may depend on the params, so the object is wrapped again.
        resolved_env = resolve_env(env, set_params(resolved_env.params, options), encoding)
    return randomize_env(resolved_env, randomize)
