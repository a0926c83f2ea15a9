"""The base class of the adapters."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import TYPE_CHECKING, Any, ClassVar

from popjax.envs.params import replace_params, set_params
from popjax.envs.registry import EnvEntry
from popjax.envs.task import RunSettings, Task
from popjax.registry import CUSTOM
from popjax.rollout.spec import ResolvedEnv
from popjax.types import EnvLike, EnvParams, LibraryEnv
from popjax.utils.fingerprints import ObjectFingerprint, compute_checksum
from popjax.utils.names import resolve_name
from popjax_envs.base import Env, get_declared_step_limit
from popjax_envs.codec import LATEST_ENCODING

if TYPE_CHECKING:
    from popjax.envs.rendering import Renderer

MAX_FULL_COVARIANCE_INPUT_SIZE = 200
"""With more inputs, the default network has too many weights for a full covariance matrix to be fast."""


class EnvAdapter(ABC):
    """Makes, describes, fingerprints and renders the environments of one library.

    A subclass implements `accepts`, `make` and `wrap`. The other methods have general defaults.

    Args:
        entry: The registry entry that names this adapter.

    Attributes:
        episode_count_multiple: Evaluations are padded to a multiple of this many episodes, so that they share
            one compiled program. It is also the default number of validation episodes.
        can_crash: Whether a step can fail with an exception. A run then logs and keeps each generation before
            it starts the next.
    """

    episode_count_multiple: ClassVar[int] = 256
    can_crash: ClassVar[bool] = False

    def __init__(self, entry: EnvEntry) -> None:
        self.entry = entry

    @abstractmethod
    def accepts(self, env: object) -> bool:
        """Returns whether `env` is an environment object of this library."""

    @abstractmethod
    def make(self, env_id: str, options: dict[str, Any]) -> EnvLike:
        """Returns the library's environment object, or a pair of it and its params.

        Args:
            env_id: The name after the entry's prefix.
            options: The `env_options` that `list_constructor_options` selects.

        Raises:
            ValueError: If the library cannot make this environment with these options.
        """

    @abstractmethod
    def wrap(self, env: LibraryEnv, params: EnvParams, encoding: int) -> ResolvedEnv:
        """Converts an object that `accepts` is true for into a `BatchedEnv` or a `HostEnv`, with its params.

        Args:
            env: The library's object. Later changes to it must not affect the result.
            params: Its params, or None for its default ones.
            encoding: The version of the codec that maps its spaces to a network's inputs and outputs.
        """

    def list_constructor_options(self, env_id: str) -> Collection[str] | None:
        """Returns the names of the `env_options` that `make` takes. All others set fields of the params.

        With None, `make` takes every option. That is the default if the entry declares `env_options`.
        """
        return None if "env_options" in self.entry.options.model_fields else ()

    def list_ids(self) -> list[str]:
        """Returns the names that `make` accepts, or an empty list if they cannot be enumerated."""
        return []

    def get_canonical_id(self, env_id: str) -> str:
        """Returns `env_id` as the library spells it, or raises ValueError if the library does not have it."""
        if not (names := [self.entry.prefix + known_id for known_id in self.list_ids()]):
            return env_id
        return resolve_name("env", self.entry.prefix + env_id, names).removeprefix(self.entry.prefix)

    def describe(self, env: LibraryEnv, params: EnvParams) -> dict[str, Any]:
        """Returns the settings that make an equal environment, apart from `max_steps`, or else `{}`.

        The arguments are those of `wrap`.
        """
        return {}

    def infer_settings(self, name: str, env: EnvLike, options: dict[str, Any] | None) -> dict[str, Any]:
        """Returns defaults that follow from the environment's spaces. `presets.toml` overrides them.

        Only flat observations are normalized. Pixels already share one scale, and normalization would amplify
        those that are rarely nonzero.
        """
        space_spec = self.resolve(name, env, options, LATEST_ENCODING).env.space_spec
        defaults: dict[str, Any] = {"normalize": len(space_spec.shape) == 1}
        if space_spec.input_size > MAX_FULL_COVARIANCE_INPUT_SIZE:
            defaults["strategy"] = "sep-cma-es"
        return defaults

    def resolve(self, name: str, env: EnvLike, options: dict[str, Any] | None, encoding: int) -> ResolvedEnv:
        """Wraps the object `env`, or if that is None, the environment `name`, and applies `options`."""
        options, env_id = dict(options or {}), name.removeprefix(self.entry.prefix)
        keywords = self.list_constructor_options(env_id) if options and env is None else ()
        if env is None:
            taken = [key for key in options if keywords is None or key.partition(".")[0] in keywords]
            env = self.make(env_id, {key: options.pop(key) for key in taken})
        env_object, params = split_params(env)
        resolved_env = self.wrap(env_object, params, encoding)
        if not options:
            return resolved_env
        # The spaces may depend on the params, so the object is wrapped again.
        return self.wrap(env_object, set_params(resolved_env.params, options, keywords or ()), encoding)

    def make_task(self, settings: RunSettings, env: EnvLike, input_shape: tuple[int, ...] | None) -> Task:
        """Returns the environment with its training, validation and test episodes.

        Args:
            settings: The settings of the run.
            env: The user's object, or None if `settings.env` names the environment.
            input_shape: The input shape of a trained policy that the environment should match, or None.
        """
        return Task(self, self.resolve(settings.env, env, settings.env_options, settings.encoding), settings)

    def limit_steps(self, resolved_env: ResolvedEnv, max_steps: int | None) -> ResolvedEnv:
        """Applies the `max_steps` setting. None keeps the environment's own limit."""
        env, params = resolved_env
        if max_steps is None or get_declared_step_limit(params) is None:
            return resolved_env
        return ResolvedEnv(env, replace_params(params, max_steps_in_episode=max_steps))

    def compute_fingerprint(self, env: EnvLike) -> ObjectFingerprint:
        """Returns the values by which a resume recognizes the user's object `env`."""
        return ObjectFingerprint(compute_checksum(self.resolve(CUSTOM, env, None, LATEST_ENCODING).params))

    def make_renderer(self, env: Env) -> "Renderer":
        """Returns the renderer of replays, or raises ValueError if `env` cannot be rendered."""
        raise ValueError(f"env has no drawing: the adapter of {self.entry.name} has no renderer for replays")


def split_params(env: EnvLike) -> tuple[LibraryEnv, EnvParams]:
    """Returns the object and the params of a pair, such as `gymnax.make` returns, or else `(env, None)`."""
    return env if isinstance(env, tuple) and len(env) == 2 else (env, None)
