"""The interface that maps a member's weights and an observation to an action."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Int32, PRNGKeyArray, PyTree, UInt32

from popjax.policies.actions import ActionKind, Bounds, Choices, LaneFlags, LaneUInt
from popjax.policies.layers import Affine, Shape, affine
from popjax.types import HostWeights, IntScalar, NamedArrays, Observations, Population, WeightMatrix, Weights
from popjax.utils.flat_arrays import count_elements, unflatten_arrays

HostArrays = Mapping[str, np.ndarray]
"""One member's named arrays in host memory."""
Decision = tuple[IntScalar, Bool[Array, ""]]
"""The index of an action, and whether the values that decided it are finite."""


class ActorState(NamedTuple):
    """The state that an actor carries between the steps of an episode."""

    carry: PyTree
    """The hidden state of a recurrent network."""
    rng_state: tuple[LaneUInt, ...]
    """The episode's seed and step count if actions are sampled, and otherwise empty."""


class ActorOutput(NamedTuple):
    """The result of `Actor.act`."""

    action: Array
    is_finite: LaneFlags
    """Whether the outputs from which the action was selected are finite."""
    actor_state: ActorState


class Actor(ABC):
    """A policy that is bound to an observation space and an action space.

    An actor is hashable, and equal actors share compiled code. It holds no weights. A member's flat float32
    vector is called its weights, even if it encodes a program graph.

    Attributes:
        output_size: The number of outputs from which an action is selected.
        action_kind: How the outputs map to an action.
        bounds: The bounds of the continuous outputs.
        normalize: Whether the weights end with the mean and standard deviation of the observations.
    """

    output_size: int
    action_kind: ActionKind
    bounds: Bounds
    normalize: bool

    @property
    @abstractmethod
    def input_shape(self) -> Shape:
        """The shape of an observation."""

    @property
    @abstractmethod
    def weight_shapes(self) -> dict[str, Shape]:
        """The shape of each named array, in the order of the flat vector."""

    @property
    def supports_lane_axis(self) -> bool:
        """Whether `act` accepts a trailing lane axis. If not, it must run under `vmap`."""
        return False

    @property
    def input_size(self) -> int:
        """The number of elements in an observation."""
        return math.prod(self.input_shape)

    @property
    def weight_count(self) -> int:
        """The length of the flat vector."""
        return count_elements(self.weight_shapes)

    @property
    def trainable_weight_count(self) -> int:
        """`weight_count` without the observation statistics."""
        return self.weight_count - (2 * self.input_size if self.normalize else 0)

    @property
    def weights_per_member(self) -> int:
        """The number of values in the result of `stack_members` that belong to one member alone."""
        return self.weight_count

    @property
    def search_space(self) -> Any:
        """The argument of `Strategy.fit`, which for a network is `trainable_weight_count`."""
        return self.trainable_weight_count

    @property
    def init_scale(self) -> float | None:
        """The default standard deviation of the initial weights, or None to use `init_module_weights`."""
        return None

    @abstractmethod
    def init_module_weights(self, key: PRNGKeyArray) -> Weights:
        """Returns `trainable_weight_count` weights from the policy's initializers."""

    def unpack_weights(self, weights: Weights | HostWeights) -> dict[str, Any]:
        """Splits a flat vector into named arrays, which are NumPy arrays if `weights` is one."""
        return unflatten_arrays(weights, self.weight_shapes)

    def stack_members(self, weights: WeightMatrix) -> Population:
        """Converts flat vectors to the representation that a rollout reads its members from."""
        return weights

    def init_actor_state(self, seed: UInt32[Array, ""]) -> ActorState:
        """Returns the state at the start of the episode with this `seed`."""
        return ActorState(carry=(), rng_state=())

    @abstractmethod
    def act(
        self, arrays: NamedArrays, state: ActorState, observation: Observations, affine: Affine = affine
    ) -> ActorOutput:
        """Computes one step's action.

        Args:
            arrays: The result of `unpack_weights`, with the same lane axes as `observation`.
            state: The state after the previous step, with the same lane axes.
            observation: A flat observation. It may have a lane axis only if `supports_lane_axis`.
            affine: The back end's implementation of a dense layer.

        Returns:
            The action, whether it is valid, and the next state.
        """

    def serialize_weights(self, weights: HostWeights) -> dict[str, np.ndarray]:
        """Returns the arrays that a policy file stores."""
        return self.unpack_weights(weights)

    def can_deserialize(self, arrays: HostArrays) -> bool:
        """Returns whether `arrays` is a valid argument for `deserialize_weights`."""
        return {name: array.shape for name, array in arrays.items()} == self.weight_shapes

    def deserialize_weights(self, arrays: HostArrays) -> HostWeights:
        """Returns the flat vector for the arrays of a policy file."""
        return np.concatenate([arrays[name].ravel() for name in self.weight_shapes], dtype=np.float32)

    def describe(self, weights: HostWeights) -> str:
        """Returns the size of a member as text, such as "72 weights"."""
        return f"{self.trainable_weight_count} weights"


class InterpretedActor(Actor):
    """An actor whose members share one pool, and that decides in scalar loops, which only a CPU runs well.

    The pool is the result of `stack_members`. A member is identified by its root, an index into the pool.
    """

    @property
    def weights_per_member(self) -> int:
        """One, as a member owns only its root."""
        return 1

    @abstractmethod
    def get_roots(self, pool: Population) -> Int32[Array, " members"]:
        """Returns the root of each member in `pool`."""

    @abstractmethod
    def compute_choice(self, pool: Population, root: IntScalar, observation: Observations) -> Decision:
        """Returns the decision of the member at `root` for one observation."""

    @abstractmethod
    def decode_choice(self, choice: Choices, is_finite: LaneFlags, state: ActorState) -> ActorOutput:
        """Converts the results of `compute_choice`, for any number of lanes, to the result of `act`."""
