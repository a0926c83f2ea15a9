"""The interface of an environment whose dynamics run on the host, outside JAX."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

from popjax.types import EnvParams, LibraryEnv
from popjax_envs.base import Env
from popjax_envs.codec import Codec

EnvFactory = Callable[[bool], LibraryEnv]
"""Makes an instance with Gymnasium's `reset`, `step` and `close`. If passed True, `render` returns images."""


class HostEnv(Env):
    """An environment of which the host back end steps instances in worker processes. An episode is a seed.

    `info_names` holds at most one name, under which a score reports an instance's `emulated_frames`.

    Attributes:
        name: The name for messages.
        factory: Makes instances. It is sent to the workers with cloudpickle.
        cache_key: Identifies `factory`, so that a worker can reuse instances between rollouts.
        codec: Converts observations to policy inputs, and policy outputs to actions.
        default_params: The params to use if the caller passes none.
        metadata: Gymnasium's metadata, such as "render_fps".
        can_render: Whether instances can render images.
        step_timeout_seconds: How long one step or reset may take.
        max_step_limit: A step limit that the instances enforce, and that params therefore cannot raise.
        has_stateless_reset: Whether an instance is known to carry no state through `reset`.
        any_reward_is_progress: Whether every nonzero reward restarts the stall timeout, even a negative one.
    """

    is_traceable = False

    name: str
    factory: EnvFactory
    cache_key: str
    codec: Codec
    default_params: EnvParams
    metadata: Mapping[str, Any]
    can_render: bool
    step_timeout_seconds: float
    max_step_limit: int | None = None
    has_stateless_reset: bool = False
    any_reward_is_progress: bool = False

    @abstractmethod
    def with_encoding(self, encoding: int, input_shape: tuple[int, ...] | None = None) -> "HostEnv":
        """Returns this environment with another codec.

        Args:
            encoding: The version of the codec.
            input_shape: If it is the image shape with the channel axis at the other end, observations are
                transposed to it.
        """
