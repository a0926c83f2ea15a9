"""The actor of a Flax module, and the wrappers that configure it."""

import contextlib
import functools
import warnings
from collections import OrderedDict
from dataclasses import dataclass
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray, PyTree, UInt32

from popjax.policies import actions, inputs
from popjax.policies.actions import ActionKind, Bounds, LaneFlags, Outputs
from popjax.policies.actor import Actor, ActorOutput, ActorState
from popjax.policies.flax_adapter import ModuleAdapter, make_adapter
from popjax.policies.lanewise import apply_lanewise, supports_lanewise
from popjax.policies.layers import Affine, Shape, affine
from popjax.policies.networks import BuiltinNetwork, Conv, PerAction
from popjax.policies.normalization import STATS_ARRAY_NAMES, normalize
from popjax.types import NamedArrays, Observations, PolicyLike, Weights
from popjax_envs.codec import Codec, structure
from popjax_envs.codec.specs import CompositeSpec

DENSE_INIT_SCALE = 0.3


@dataclass(frozen=True)
class _Wrapper:
    network: PolicyLike


class Normalized(_Wrapper):
    """Standardizes the observations of `network`. Their mean and standard deviation end the flat vector."""


class Sampled(_Wrapper):
    """Samples a choice from the softmax of the outputs of `network`, and each button from its sigmoid."""


class LegacyEncoded(_Wrapper):
    """Marks a policy that was trained with encoding 1, and whose weights are only valid under it."""


def _split_wrappers(policy: PolicyLike) -> tuple[PolicyLike, set[type]]:
    wrappers: set[type] = set()
    while isinstance(policy, _Wrapper):
        wrappers.add(type(policy))
        policy = policy.network
    return policy, wrappers


def unwrap_policy(policy: PolicyLike) -> tuple[PolicyLike, bool, bool]:
    """Returns the policy without its wrappers, whether it is `Normalized`, and whether it is `Sampled`."""
    network, wrappers = _split_wrappers(policy)
    return network, Normalized in wrappers, Sampled in wrappers


def get_encoding(policy: PolicyLike) -> int:
    """Returns the version of the encoding that `policy` needs."""
    _, wrappers = _split_wrappers(policy)
    return 1 if LegacyEncoded in wrappers else 2


@dataclass(frozen=True)
class NetworkActor(Actor):
    """The actor of a Linen or NNX module.

    Attributes:
        sample: Whether it samples its discrete actions.
        mask_start: The index in an observation of the action mask, which has a flag for each output, or None.
    """

    module_adapter: ModuleAdapter
    output_size: int
    action_kind: ActionKind
    bounds: Bounds
    normalize: bool
    sample: bool
    mask_start: int | None = None

    @classmethod
    def from_policy(
        cls,
        policy: PolicyLike,
        shape: Shape,
        output_size: int,
        action_kind: ActionKind,
        bounds: Bounds = (),
        codec: Codec | None = None,
    ) -> Self:
        """Binds a module, which may be wrapped, to observations of `shape` and to an action space.

        `codec` gives the structure of the observations and their action mask, if they have either.

        Raises:
            TypeError: If `policy` is not a Flax module.
            ValueError: If the module has no weights or does not support the spaces.
        """
        module, normalize, sample = unwrap_policy(policy)
        if sample and action_kind == "continuous":
            raise ValueError("sample needs a choice of actions or buttons, and these actions are continuous")
        encoding = get_encoding(policy)
        codec = codec if encoding > 1 else None
        adapter = _bind_module(module, shape, output_size, encoding, codec)
        mask_start = codec.get_mask_start() if codec else None
        actor = cls(adapter, output_size, action_kind, bounds, normalize, sample, mask_start)
        if not actor.trainable_weight_count:
            raise ValueError(f"policy {type(module).__name__} has no weights to evolve")
        return actor

    @property
    def input_shape(self) -> Shape:
        return self.module_adapter.input_shape

    @property
    def can_return_inf(self) -> bool:
        """Whether the outputs of `apply_network` may be -inf, with which a user's module masks a choice."""
        return self.mask_start is None and not isinstance(self.module_adapter.module, BuiltinNetwork)

    @property
    def init_scale(self) -> float | None:
        return DENSE_INIT_SCALE if self.module_adapter.is_dense_network else None

    @property
    def supports_lane_axis(self) -> bool:
        return _inspect_module(self.module_adapter, self.output_size).supports_lane_axis

    @property
    def weight_shapes(self) -> dict[str, Shape]:
        stats_shapes = dict.fromkeys(STATS_ARRAY_NAMES, (self.input_size,)) if self.normalize else {}
        return _inspect_module(self.module_adapter, self.output_size).weight_shapes | stats_shapes

    @staticmethod
    def get_module_arrays(arrays: NamedArrays) -> NamedArrays:
        """Returns `arrays` without the observation statistics."""
        return {name: array for name, array in arrays.items() if name not in STATS_ARRAY_NAMES}

    def init_module_weights(self, key: PRNGKeyArray) -> Weights:
        arrays = self.module_adapter.init_arrays(key)
        return jnp.concatenate([jnp.ravel(array) for array in arrays.values()], dtype=jnp.float32)

    def init_actor_state(self, seed: UInt32[Array, ""]) -> ActorState:
        carry = self.module_adapter.init_carry()
        return ActorState(carry, rng_state=(seed, jnp.zeros_like(seed)) if self.sample else ())

    def act(
        self, arrays: NamedArrays, state: ActorState, observation: Observations, affine: Affine = affine
    ) -> ActorOutput:
        carry, outputs = self.apply_network(arrays, state.carry, observation, affine)
        is_finite = self.are_outputs_valid(outputs)
        if self.sample:
            seed, step = state.rng_state
            outputs = actions.add_sampling_noise(self.action_kind, outputs, seed, step)
            state = state._replace(rng_state=(seed, step + 1))
        return ActorOutput(self.select_action(outputs), is_finite, ActorState(carry, state.rng_state))

    def are_outputs_valid(self, outputs: Outputs) -> LaneFlags:
        """Returns whether the outputs of `apply_network` select an action. If not, the episode has failed."""
        if self.can_return_inf:
            return actions.can_select_action(self.action_kind, outputs)
        return actions.are_all_finite(outputs)

    def normalize_observation(self, arrays: NamedArrays, observation: Observations) -> Observations:
        """Standardizes the inputs if `normalize` is set, but for the integers and booleans of a pytree."""
        if not self.normalize:
            return observation
        normalized = normalize(observation, *(arrays[name] for name in STATS_ARRAY_NAMES))
        if not isinstance(view := self.module_adapter.view, inputs.TreeView):
            return normalized
        is_float = actions.expand_lane_axes(structure.find_float_inputs(view.spec), observation)
        return jnp.where(is_float, normalized, observation)

    def apply_network(
        self, arrays: NamedArrays, carry: PyTree, observation: Observations, affine: Affine
    ) -> tuple[PyTree, Outputs]:
        """Returns the module's next carry and its masked outputs. The arguments are as for `act`."""
        normalized = self.normalize_observation(arrays, observation)
        carry, outputs = self._apply_module(self.get_module_arrays(arrays), carry, normalized, affine)
        if self.mask_start is not None:
            outputs = actions.mask_outputs(outputs, observation[self.mask_start :][: self.output_size])
        return carry, outputs

    def _apply_module(
        self, arrays: NamedArrays, carry: PyTree, observation: Observations, affine: Affine
    ) -> tuple[PyTree, Outputs]:
        if self.module_adapter.is_dense_network:
            return self.module_adapter.apply(arrays, carry, observation, affine)
        if self.supports_lane_axis:
            return apply_lanewise(self._apply_flat, affine, observation.shape[1:], arrays, carry, observation)
        return self._apply_flat(arrays, carry, observation)

    def _apply_flat(self, arrays: NamedArrays, carry: PyTree, x: Observations) -> tuple[PyTree, Outputs]:
        carry, outputs = self.module_adapter.apply(arrays, carry, x.reshape(self.input_shape))
        return carry, jnp.ravel(outputs).astype(jnp.float32)

    def select_action(self, outputs: Outputs) -> Array:
        """Returns the action for the network's `outputs`, without sampling."""
        return actions.select_action(self.action_kind, self.bounds, outputs)


def _bind_module(
    module: PolicyLike, shape: Shape, output_size: int, encoding: int, codec: Codec | None
) -> ModuleAdapter:
    """Gives a user's module the pytree if it runs on that, and otherwise the array."""
    bind = functools.partial(make_adapter, module, shape, output_size, encoding)
    array_view = inputs.make_array_view(codec)
    if isinstance(module, PerAction):
        return bind(inputs.make_rows_view(codec, output_size))
    if isinstance(module, Conv):
        return bind(array_view or inputs.make_image_view(codec))
    if isinstance(module, BuiltinNetwork) or not codec or not isinstance(codec.observation, CompositeSpec):
        return bind(array_view)
    array_adapter, tree_adapter = bind(array_view), bind(inputs.TreeView(codec.observation))
    with contextlib.suppress(ValueError), warnings.catch_warnings(action="ignore"):
        _inspect_module(bind(inputs.StrictTreeView(codec.observation)), output_size)
        return tree_adapter
    errors = []
    for adapter in array_adapter, tree_adapter:
        try:
            _inspect_module(adapter, output_size)
            return adapter
        except ValueError as error:
            errors.append(error)
    raise ValueError("\n".join(dict.fromkeys(map(str, errors)))) from errors[-1]


class _ModuleInfo(NamedTuple):
    weight_shapes: dict[str, Shape]
    supports_lane_axis: bool


@functools.lru_cache(maxsize=64)
def _inspect_module(adapter: ModuleAdapter, output_size: int) -> _ModuleInfo:
    """Traces the module, and raises a ValueError if it fails or does not return `output_size` outputs."""
    subject, input_shape = f"policy {type(adapter.module).__name__}", list(adapter.input_shape)
    try:
        # `eval_shape` sorts the keys of a plain dict.
        params = jax.eval_shape(lambda: OrderedDict(adapter.init_arrays(jax.random.key(0))))
        weight_shapes = {name: param.shape for name, param in params.items()}
        if isinstance(adapter.module, BuiltinNetwork):
            return _ModuleInfo(weight_shapes, adapter.is_dense_network)
        arrays = {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in weight_shapes.items()}
        carry = jax.eval_shape(adapter.init_carry)
        observation = jax.ShapeDtypeStruct(input_shape, jnp.float32)
        traced, (_, outputs) = jax.make_jaxpr(adapter.apply, return_shape=True)(arrays, carry, observation)
    except Exception as error:
        reason = str(error).partition("\n")[0]
        raise ValueError(f"{subject} fails on {_describe_argument(adapter)}: {reason}") from error
    if getattr(outputs, "size", None) != output_size:
        actual = jax.tree.map(lambda array: array.size, outputs)
        raise ValueError(f"{subject} must give an array of {output_size} outputs here, and gives {actual}")
    return _ModuleInfo(weight_shapes, supports_lanewise(traced.jaxpr))


def _describe_argument(adapter: ModuleAdapter) -> str:
    argument = jax.eval_shape(adapter.make_argument, jax.ShapeDtypeStruct(adapter.input_shape, jnp.float32))
    if isinstance(argument, jax.ShapeDtypeStruct):
        return f"an observation of shape {list(argument.shape)}"
    return f"the observation {jax.tree.map(lambda x: f'{x.dtype}{list(x.shape)}', argument)}"
