"""An environment with Brax's interface as a `BatchedEnv`, without the wrappers that a rollout replaces."""

import math
from collections.abc import Iterator, Mapping
from typing import ClassVar, NamedTuple, Self

from brax.envs.wrappers import training
from jaxtyping import Array, Float32

from popjax.envs.brax import feet
from popjax.envs.vmapped import KeyData, LibraryBatchedEnv, LibraryStep
from popjax.types import EnvParams, EnvState, LibraryEnv, RawObservation
from popjax.utils.object_graph import ObjectGraph
from popjax.utils.object_snapshot import ObjectSnapshot
from popjax_envs.base import MAX_EPISODE_STEPS
from popjax_envs.codec.specs import ArraySpec, Spec
from popjax_envs.validation import validate_int

UNLIMITED_EPISODE_LENGTH = 2**31 - 1
PRIVILEGED_PREFIX = "privileged"
"""An observation with such a key is for a critic. It has values that a real robot cannot measure."""


class EpisodeOptions(NamedTuple):
    """The arguments of Brax's `EpisodeWrapper`, with the defaults of `brax.envs.create`."""

    episode_length: int = 1000
    action_repeat: int = 1


class BraxBatchedEnv(LibraryBatchedEnv):
    """Its params are the physical model, or `{}` if the environment has none.

    Attributes:
        model_attribute: The attribute of the unwrapped environment that holds the model.
        redundant_wrapper_types: The wrappers that are left out, as they batch, reset or record episodes.
        randomizing_wrapper_types: The wrappers that hold a batch of models, which cannot run one episode.
    """

    has_costly_step: ClassVar[bool] = True
    model_attribute: ClassVar[str] = "sys"
    redundant_wrapper_types: ClassVar[tuple[type, ...]] = (
        training.VmapWrapper,
        training.AutoResetWrapper,
        training.EvalWrapper,
    )
    randomizing_wrapper_types: ClassVar[tuple[type, ...]] = (training.DomainRandomizationVmapWrapper,)

    @property
    def default_descriptor(self) -> str | None:  # type: ignore[override]
        """For a walking robot, the fraction of the time that each foot touches the floor."""
        is_walker = isinstance(self.snapshot.value.unwrapped, feet.WALKER_TYPES)
        return "foot_contact=mean:info.foot_contacts in 0..1" if is_walker else None

    def get_alive_bonus(self) -> float:
        """Returns the constant reward of each step before a fall, or 0 if a wrapper may have changed it."""
        env, library_types = self.snapshot.value, (*self.redundant_wrapper_types, training.EpisodeWrapper)
        has_user_wrapper = any(type(wrapper) not in library_types for wrapper in _iterate_wrappers(env))
        if has_user_wrapper or not getattr(env.unwrapped, "_terminate_when_unhealthy", False):
            return 0
        return getattr(env.unwrapped, "_healthy_reward", 0) * self.get_episode_options(env).action_repeat

    @classmethod
    def from_wrapped(cls, env: LibraryEnv, params: EnvParams) -> Self:
        """Like `from_library`, with the step limit that `get_episode_options` implies.

        Raises:
            ValueError: If `env` randomizes a batch of models, or an episode option is not a positive integer.
        """
        for wrapper in _iterate_wrappers(env):
            if isinstance(wrapper, cls.randomizing_wrapper_types):
                raise ValueError(
                    f"env has a {type(wrapper).__name__}, which cannot run a single episode; "
                    "leave out its randomization_fn, and use the setting `randomize`"
                )
        options = cls.get_episode_options(env)
        for name, value in options._asdict().items():
            validate_int(name, value, 1, MAX_EPISODE_STEPS)
        return cls.from_library(env, params, math.ceil(options.episode_length / options.action_repeat))

    @classmethod
    def get_episode_options(cls, env: LibraryEnv) -> EpisodeOptions:
        """Returns the options of the outermost `EpisodeWrapper`, or else the default ones."""
        for wrapper in _iterate_wrappers(env):
            if isinstance(wrapper, training.EpisodeWrapper):
                return EpisodeOptions(wrapper.episode_length, wrapper.action_repeat)
        return cls.get_default_episode_options(env.unwrapped)

    @staticmethod
    def get_default_episode_options(unwrapped_env: LibraryEnv) -> EpisodeOptions:
        """Returns the options of an environment that has no `EpisodeWrapper`."""
        return EpisodeOptions()

    @classmethod
    def call_reset(cls, env: LibraryEnv, key: KeyData, params: EnvParams) -> tuple[RawObservation, EnvState]:
        state = cls._prepare_env(env, params).reset(key)
        return _remove_privileged(state.obs), state

    @classmethod
    def call_step(
        cls,
        env: LibraryEnv,
        key: KeyData,
        state: EnvState,
        action: Float32[Array, " actions"],
        params: EnvParams,
    ) -> LibraryStep:
        state = cls._prepare_env(env, params).step(state, action)
        info = dict(state.metrics)
        if isinstance(env.unwrapped, feet.WALKER_TYPES):
            info["foot_contacts"] = feet.find_foot_contacts(params, state.pipeline_state)
        return LibraryStep(_remove_privileged(state.obs), state, state.reward, state.done, info=info)

    @staticmethod
    def read_action_spec(env: LibraryEnv, params: EnvParams) -> Spec:
        """An environment whose actuators have another range scales its actions from [-1, 1] itself."""
        size = int(env.action_size)
        return ArraySpec((size,), low=(-1.0,) * size, high=(1.0,) * size)

    @classmethod
    def _prepare_env(cls, env: LibraryEnv, params: EnvParams) -> LibraryEnv:
        """Returns a copy of `env` that runs one episode with the model `params`.

        The copy is deep because environments store their own bound methods, which must see the new model.
        """
        env = ObjectSnapshot((env,), ObjectGraph(env)).value
        action_repeat, inner_env = cls.get_episode_options(env).action_repeat, env.unwrapped
        wrappers = [x for x in _iterate_wrappers(env) if type(x) not in cls.redundant_wrapper_types]
        if hasattr(inner_env, cls.model_attribute):
            setattr(inner_env, cls.model_attribute, params)
        # `max_steps` replaces an `EpisodeWrapper`, unless a user's wrapper around it can read its `info`.
        if wrappers and type(wrappers[0]) is training.EpisodeWrapper:
            del wrappers[0]
        elif any(isinstance(wrapper, training.EpisodeWrapper) for wrapper in wrappers):
            action_repeat = 1
        for wrapper in reversed(wrappers):
            wrapper.env, inner_env = inner_env, wrapper
        if action_repeat == 1:
            return inner_env
        return training.EpisodeWrapper(inner_env, UNLIMITED_EPISODE_LENGTH, action_repeat)


def _iterate_wrappers(env: LibraryEnv) -> Iterator[LibraryEnv]:
    """Yields the wrappers of `env`, from the outermost to the innermost."""
    while env is not env.unwrapped:
        yield env
        env = env.env


def _remove_privileged(observation: RawObservation) -> RawObservation:
    if not isinstance(observation, Mapping):
        return observation
    return {key: value for key, value in observation.items() if not str(key).startswith(PRIVILEGED_PREFIX)}
