"""Presents Linen and NNX modules as pure functions of named arrays.

A module maps one observation to its outputs. A module that defines `initialize_carry`, as Flax's recurrent
cells do, is recurrent: it maps `(carry, observation)` to `(carry, outputs)`.
"""

import functools
import math
import sys
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Hashable, Iterable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Array, PRNGKeyArray, PyTree

from popjax.policies.inputs import ArrayView, ImageView, InputView
from popjax.policies.lanewise import depends_on_inputs
from popjax.policies.layers import Affine, Shape
from popjax.policies.networks import BuiltinNetwork, Conv, DenseNetwork, Network, is_channels_first
from popjax.policies.normalization import STATS_ARRAY_NAMES
from popjax.types import FlaxModule, NamedArrays, PolicyLike
from popjax.utils.fingerprints import compute_checksum
from popjax.utils.object_snapshot import ObjectSnapshot, take_snapshot

ParamPath = tuple[Any, ...]


class ModuleAdapter(ABC):
    """A copy of a module, bound to one observation shape. Equal adapters share compiled code.

    Args:
        module: The Linen or NNX module.
        input_shape: The shape of the encoded observation.
        view: Converts that observation to the module's argument. If None, it is the argument.
        encoding: The version of the observation and action encoding.
        snapshot: The snapshot of the module's static parts.
    """

    def __init__(
        self,
        module: FlaxModule,
        input_shape: Shape,
        view: InputView | None,
        encoding: int,
        snapshot: ObjectSnapshot,
    ) -> None:
        self.module, self.input_shape, self.encoding, self._snapshot = module, input_shape, encoding, snapshot
        self.view, self._carry_input_shape = view, view.carry_input_shape if view else input_shape
        self._key: tuple[Hashable, ...] = snapshot, input_shape, view, encoding
        self.is_recurrent = hasattr(module, "initialize_carry")
        self.is_dense_network = isinstance(module, DenseNetwork)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ModuleAdapter) and self._key == other._key

    def apply(self, arrays: NamedArrays, carry: PyTree, x: Array, *affine: Affine) -> tuple[PyTree, Array]:
        """Returns the next carry and the outputs for the observation `x`. A `DenseNetwork` takes `affine`."""
        x = self.make_argument(x)
        # A GPU would otherwise round the operands of a matrix product to ten bits.
        with jax.default_matmul_precision("highest"), self._snapshot.track_side_effects():
            if not self.is_recurrent:
                return carry, self._call_module(arrays, x, *affine)
            if not _has_learned_carry(self):
                return self._call_module(arrays, carry, x, *affine)
            carry, has_started = carry
            carry = jax.tree.map(functools.partial(jnp.where, has_started), carry, self._init_carry(arrays))
            carry, outputs = self._call_module(arrays, carry, x, *affine)
            return (carry, jnp.ones_like(has_started)), outputs

    def make_argument(self, x: Array) -> PyTree:
        """Returns what the module receives for the encoded observation `x`."""
        if self.view is None:
            return x
        return self.view(x.reshape(-1, *x.shape[len(self.input_shape) :]))

    def get_static_parts(self) -> Any:
        """Returns what defines the module apart from its weights."""
        return self._snapshot.value

    def init_arrays(self, key: PRNGKeyArray) -> NamedArrays:
        """Returns the module's initial weights, in the order of a flat vector."""
        with self._snapshot.track_side_effects():
            return self._init_arrays(key)

    def init_carry(self) -> PyTree:
        """Returns the carry at the start of an episode, which is empty if the module is not recurrent.

        A carry that depends on the weights is a placeholder, with a flag that makes `apply` replace it.
        """
        if not self.is_recurrent:
            return ()
        with self._snapshot.track_side_effects():
            carry = self._init_carry(self._get_example_arrays())
            return (carry, jnp.bool_(False)) if _has_learned_carry(self) else carry

    @abstractmethod
    def as_flax(self, arrays: NamedArrays) -> Any:
        """Returns `arrays` in the form that Flax runs: Linen's variables, or a copy of the NNX module."""

    def _init_arrays(self, key: PRNGKeyArray) -> NamedArrays:
        """Returns the weights that the module holds. An adapter whose module holds none overrides this."""
        return self._get_example_arrays()

    @abstractmethod
    def _get_example_arrays(self) -> NamedArrays:
        """Returns weights of the correct shapes, without running an initializer."""

    @abstractmethod
    def _init_carry(self, arrays: NamedArrays) -> PyTree: ...

    @abstractmethod
    def _call_module(self, arrays: NamedArrays, *arguments: Any) -> Any: ...


@functools.lru_cache(maxsize=64)
def _has_learned_carry(adapter: ModuleAdapter) -> bool:
    """Returns whether the initial carry depends on a member's weights. Under encoding 1 it never does."""
    if adapter.encoding == 1 or adapter.is_dense_network:
        return False
    return depends_on_inputs(adapter._init_carry, adapter._get_example_arrays())


def _name_paths(paths: Iterable[ParamPath]) -> dict[str, ParamPath]:
    """Joins each path with dots. Layer names may contain dots too, so a duplicate name gets a suffix."""
    named_paths: dict[str, ParamPath] = {}
    for path in paths:
        name = ".".join(map(str, path))
        while name in named_paths or name in STATS_ARRAY_NAMES:
            name += "_"
        named_paths[name] = path
    return named_paths


class LinenAdapter(ModuleAdapter):
    """Adapts a Linen module. Only `params` evolves, and the other collections keep their initial values."""

    def __init__(self, module: nn.Module, input_shape: Shape, view: InputView | None, encoding: int) -> None:
        snapshot = take_snapshot(module)
        super().__init__(snapshot.value, input_shape, view, encoding, snapshot)

    def as_flax(self, arrays: NamedArrays) -> dict[str, PyTree]:
        paths = {name: path for name, (path, _) in _inspect_params(self).items()}
        params = unflatten_dict({paths[name]: array for name, array in arrays.items()})
        return _init_constant_collections(self) | {"params": params}

    def _init_variables(self, key: PRNGKeyArray) -> dict[str, PyTree]:
        def run_step(module: FlaxModule, x: Array) -> Any:
            return module(self._call_initialize_carry(module), x) if self.is_recurrent else module(x)

        argument = self.make_argument(jnp.zeros(self.input_shape, jnp.float32))
        return dict(self.module.init(key, argument, method=run_step))

    def _init_params(self, key: PRNGKeyArray) -> dict[ParamPath, Array]:
        params = flatten_dict(self._init_variables(key).get("params", {}))
        # Unboxing the whole dict would sort its keys, and lose the order of creation.
        return {path: nn.unbox(param) for path, param in params.items()}

    def _init_arrays(self, key: PRNGKeyArray) -> NamedArrays:
        params = self._init_params(key)
        return {name: params[path] for name, path in _name_paths(params).items()}

    def _get_example_arrays(self) -> dict[str, Any]:
        return {name: np.zeros(shape, np.float32) for name, (_, shape) in _inspect_params(self).items()}

    def _call_initialize_carry(self, module: FlaxModule) -> PyTree:
        return module.initialize_carry(jax.random.key(0), self._carry_input_shape)

    def _init_carry(self, arrays: NamedArrays) -> PyTree:
        variables = self.as_flax(arrays)
        # Given a bound method, Flax would unbind it and pass the module as its `self`.
        return self.module.apply(variables, method=lambda module: self._call_initialize_carry(module))

    def _call_module(self, arrays: NamedArrays, *arguments: Any) -> Any:
        return self.module.apply(self.as_flax(arrays), *arguments)


@functools.lru_cache(maxsize=64)
def _inspect_params(adapter: LinenAdapter) -> dict[str, tuple[ParamPath, Shape]]:
    """Returns the path and the shape of each named array, in the order of creation."""
    # `eval_shape` sorts the keys of a plain dict.
    params = jax.eval_shape(lambda: OrderedDict(adapter._init_params(jax.random.key(0))))
    return {name: (path, params[path].shape) for name, path in _name_paths(params).items()}


@functools.lru_cache(maxsize=64)
def _init_constant_collections(adapter: LinenAdapter) -> dict[str, PyTree]:
    def init_collections() -> dict[str, PyTree]:
        variables = adapter._init_variables(jax.random.key(0))
        return {name: collection for name, collection in variables.items() if name != "params"}

    if isinstance(adapter.module, BuiltinNetwork) or not jax.eval_shape(init_collections):
        return {}
    with jax.ensure_compile_time_eval():
        return jax.jit(init_collections)()


class NNXAdapter(ModuleAdapter):
    """Adapts an NNX module. Only its `Param` state evolves, and the other state keeps its present values."""

    def __init__(self, module: FlaxModule, input_shape: Shape, view: InputView | None, encoding: int) -> None:
        from flax import nnx

        self._nnx, clone = nnx, nnx.clone(module)
        clone.eval()  # In training mode, a batch norm would map a single observation to a constant.
        parts: Any = nnx.split(clone, nnx.Param, ...)
        graph_def, param_state, self._constant_state = parts
        snapshot = take_snapshot(graph_def)
        params = dict(nnx.to_flat_state(param_state))
        # Within a layer the bias comes last, as in every other flat vector.
        paths = sorted(params, key=lambda path: (path[:-1], path[-1] == "bias"))
        self._params = {name: (path, params[path]) for name, path in _name_paths(paths).items()}
        super().__init__(module, input_shape, view, encoding, snapshot)
        state = param_state, self._constant_state  # `snapshot` does not cover these.
        self._key += *map(jnp.shape, jax.tree.leaves(state)), compute_checksum(state)

    def as_flax(self, arrays: NamedArrays) -> Any:
        params = {path: param.replace(arrays[name]) for name, (path, param) in self._params.items()}
        param_state = self._nnx.from_flat_state(params)
        return self._nnx.merge(self._snapshot.value, param_state, self._constant_state, copy=True)

    def _get_example_arrays(self) -> NamedArrays:
        return {name: param[...] for name, (_, param) in self._params.items()}

    def _init_carry(self, arrays: NamedArrays) -> PyTree:
        return self.as_flax(arrays).initialize_carry(self._carry_input_shape, self._nnx.Rngs(0))

    def _call_module(self, arrays: NamedArrays, *arguments: Any) -> Any:
        return self.as_flax(arrays)(*arguments)


def make_adapter(
    module: PolicyLike, input_shape: Shape, output_size: int, encoding: int, view: InputView | None = None
) -> ModuleAdapter:
    """Returns the adapter for `module`, and sets the fields of a `Network` that depend on the environment.

    Raises:
        TypeError: If `module` is not a Flax module.
    """
    if isinstance(module, Conv):
        image_shape = view.shape if isinstance(view, ArrayView | ImageView) else input_shape
        module = module.clone(channels_first=encoding > 1 and is_channels_first(image_shape))
    if isinstance(module, Network):
        module = module.clone(outputs=output_size)
    if isinstance(module, DenseNetwork):
        input_shape = (math.prod(input_shape),)
        view = ArrayView((math.prod(view.shape),)) if isinstance(view, ArrayView) else view
    if isinstance(module, nn.Module):
        return LinenAdapter(module, input_shape, view, encoding)
    # An NNX module can only exist if NNX is imported already, so other runs skip that import.
    if (nnx := sys.modules.get("flax.nnx")) and isinstance(module, nnx.Module):
        return NNXAdapter(module, input_shape, view, encoding)
    raise TypeError(f"policy must be a Flax module, such as popjax.policies.MLP(), not {module!r:.60}")
