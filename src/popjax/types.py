"""The domain types that several packages share."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
from jaxtyping import Array, Bool, Float32, Int32, PyTree

IntScalar: TypeAlias = Int32[Array, ""]
FloatScalar: TypeAlias = Float32[Array, ""]
BoolScalar: TypeAlias = Bool[Array, ""]
LaneMask: TypeAlias = Bool[Array, " lanes"]
"""A flag for each lane of a batch."""
Observations: TypeAlias = Float32[Array, "inputs *lanes"]
"""One flat observation, or one for each lane."""

Weights: TypeAlias = Float32[Array, " weights"]
"""One member's flat weight vector."""
HostWeights: TypeAlias = Float32[np.ndarray, " weights"]
"""A flat weight vector in host memory."""
WeightMatrix: TypeAlias = Float32[Array, "members weights"]
"""A flat weight vector for each member."""
NamedArrays: TypeAlias = Mapping[str, Array]
"""One member's weights by layer name."""
Fitness: TypeAlias = Float32[Array, " members"]
"""Higher is better. NaN marks a member that failed."""

Population: TypeAlias = PyTree
"""What `Strategy.ask` returns: a `WeightMatrix`, or a smaller description that members are built from."""
StrategyState: TypeAlias = PyTree
"""A strategy's state. Its shapes and dtypes never change."""
LearnerState: TypeAlias = PyTree
"""A learner's state, whose `generation` attribute counts the finished generations."""
EnvParams: TypeAlias = PyTree
"""An environment's parameters, such as its physical constants or its levels."""
EnvState: TypeAlias = PyTree
"""An environment's state in one episode, or in each lane."""

Device: TypeAlias = Any
"""A `jax.Device`, which JAX does not expose to type checkers."""
LibraryEnv: TypeAlias = Any
"""An environment object of the library that an adapter serves."""
RawObservation: TypeAlias = PyTree
"""An observation as its environment returns it, before it is encoded."""
FlaxModule: TypeAlias = Any
"""A Linen or an NNX module. NNX is only imported if the user has imported it."""

EnvLike: TypeAlias = object
"""An environment as a user passes it: an object of a supported library, or a pair of one and its params."""
PolicyLike: TypeAlias = object
"""A policy as a user passes it: a Flax module or a `TangledGraph`, optionally wrapped."""
StrategyLike: TypeAlias = object
"""A strategy as a user passes it: a `Strategy` or an instance of an evosax algorithm."""
