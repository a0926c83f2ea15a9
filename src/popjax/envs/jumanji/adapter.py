"""The adapter of `jumanji:ID`, and of any `jumanji.Environment`."""

import inspect
from collections.abc import Collection, Iterator
from typing import Any

import jumanji
from jumanji import registration

from popjax.envs.jumanji.batched_env import JumanjiBatchedEnv, strip_wrappers
from popjax.envs.jumanji.rendering import JumanjiRenderer
from popjax.envs.library import LibraryAdapter
from popjax.envs.rendering import Renderer
from popjax.policies.inputs import make_rows_view
from popjax.rollout.spec import ResolvedEnv
from popjax.types import EnvLike, EnvParams, LibraryEnv
from popjax_envs.codec import LATEST_ENCODING

DEFAULT_STEP_LIMIT = 10_000
"""For an environment without a `time_limit`."""
DOWNLOADING_IDS = ("Sokoban-v0",)
"""The constructor of each downloads a data set, unless it is given a generator."""
DEFAULTS = {"sigma": 0.1, "generations": 300, "seconds": 300}
MAX_FULL_COVARIANCE_SIZE = 100
"""The most inputs plus outputs for which the default strategy keeps a full covariance matrix."""
MIN_PER_ACTION_OUTPUT_SIZE = 8
"""With fewer actions, an array of that length is more often a coincidence, as the board of 2048 is."""


class JumanjiAdapter(LibraryAdapter):
    """Adapts Jumanji environments and their wrappers. They have no params."""

    episode_count_multiple = 64

    def accepts(self, env: object) -> bool:
        return isinstance(env, jumanji.Environment)

    def list_ids(self) -> list[str]:
        return sorted(jumanji.registered_environments())

    def list_constructor_options(self, env_id: str) -> Collection[str]:
        """Includes the keywords of the instance generator, which sets the size of a problem."""
        env = self.make(env_id, {})
        return [*inspect.signature(type(env)).parameters, *_get_generator_arguments(env)]

    def construct(self, env_id: str, options: dict[str, Any]) -> EnvLike:
        if options:
            default_env = self.make(env_id, {})
            arguments = _get_generator_arguments(default_env)
            if changes := {name: options.pop(name) for name in arguments.keys() & options.keys()}:
                options["generator"] = type(_get_generator(default_env))(**arguments | changes)
        try:
            return jumanji.make(env_id, **options)
        except OSError as error:
            remedy = "connect to the network, or pass an environment object with a generator of your own"
            raise ValueError(
                f"its data set could not be loaded ({type(error).__name__}); {remedy}"
            ) from error

    def wrap(self, env: LibraryEnv, params: EnvParams, encoding: int) -> ResolvedEnv:
        max_steps = None if getattr(env, "time_limit", None) else DEFAULT_STEP_LIMIT
        return ResolvedEnv(JumanjiBatchedEnv.from_library(strip_wrappers(env), {}, max_steps), {})

    def guess_ids(self, env: LibraryEnv, params: EnvParams) -> Iterator[tuple[str, dict[str, Any]]]:
        for env_id, spec in registration._REGISTRY.items():
            is_same_class = spec.entry_point == f"jumanji.environments:{type(env.unwrapped).__name__}"
            if is_same_class and env_id not in DOWNLOADING_IDS:
                actual, defaults = _get_options(env.unwrapped), _get_options(self.make(env_id, {}))
                yield env_id, {name: value for name, value in actual.items() if value != defaults.get(name)}

    def infer_settings(self, name: str, env: EnvLike, options: dict[str, Any] | None) -> dict[str, Any]:
        """Selects `per-action` if the observation describes each action, as it does Knapsack's items."""
        defaults = super().infer_settings(name, env, options) | DEFAULTS
        batched_env = self.resolve(name, env, options, LATEST_ENCODING).env
        input_size, output_size, *_ = batched_env.space_spec
        if input_size + output_size > MAX_FULL_COVARIANCE_SIZE:
            defaults["strategy"] = "sep-cma-es"
        has_rows_beside_mask = len(make_rows_view(batched_env.codec, output_size).ranges) > 1
        if has_rows_beside_mask and output_size >= MIN_PER_ACTION_OUTPUT_SIZE:
            defaults["policy"] = "per-action"
        return defaults

    def make_renderer(self, env: Any) -> Renderer:
        if (cls := type(env.snapshot.value.unwrapped)).render is jumanji.Environment.render:
            raise ValueError(f"env has no drawing: {cls.__name__} does not implement render")
        return JumanjiRenderer()


def _get_generator(env: LibraryEnv) -> Any:
    return getattr(env, "generator", None) or getattr(env, "_generator", None)


def _get_arguments(value: object) -> dict[str, Any]:
    """Returns the constructor's numeric arguments, which Jumanji stores in attributes of their names."""
    names = inspect.signature(type(value)).parameters
    attributes = {name: getattr(value, name, getattr(value, f"_{name}", None)) for name in names}
    return {name: attribute for name, attribute in attributes.items() if isinstance(attribute, int | float)}


def _get_generator_arguments(env: LibraryEnv) -> dict[str, Any]:
    """Returns the arguments that rebuild the instance generator of `env`, or `{}` if they are not known."""
    if (generator := _get_generator(env)) is None:
        return {}
    arguments = _get_arguments(generator)
    return arguments if arguments.keys() == inspect.signature(type(generator)).parameters.keys() else {}


def _get_options(env: LibraryEnv) -> dict[str, Any]:
    return _get_arguments(env) | _get_generator_arguments(env)
