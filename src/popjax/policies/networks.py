"""The base class of registered networks, and the built-in networks."""

from typing import ClassVar

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float32, PRNGKeyArray

from popjax.policies.actions import Outputs
from popjax.policies.layers import Affine, Features, affine, sigmoid, tanh
from popjax.policies.registry import ConvOptions, LayerOptions
from popjax.utils.model_validation import validate_attributes

Carry = Float32[Array, "units *lanes"]
Image = Float32[Array, "height width *channels"]

DQN_WINDOWS = (8, 4), (4, 2), (3, 1)
"""The kernel size and stride of each convolution (Mnih et al., 2015)."""
MIN_DQN_IMAGE_SIZE = 36
MAX_LEADING_CHANNELS = 4


def is_channels_first(shape: tuple[int, ...]) -> bool:
    """Returns whether `shape` is a few frames or channels, followed by a larger height and width."""
    return len(shape) == 3 and shape[0] <= MAX_LEADING_CHANNELS < min(shape[1:])


class Dense(nn.Module):
    """Like `flax.linen.Dense`, but its input and its parameters may have trailing lane axes."""

    features: int
    use_bias: bool

    @nn.compact
    def __call__(self, x: Features, affine: Affine) -> Features:
        """Returns `affine(kernel, bias, x)`."""
        if self.is_initializing():
            self.param("kernel", nn.initializers.lecun_normal(), (len(x), self.features))
            if self.use_bias:
                self.param("bias", nn.initializers.zeros, (self.features,))
        # `param` checks the shape, and would reject parameters that have a lane axis.
        return affine(self.get_variable("params", "kernel"), self.get_variable("params", "bias"), x)


class Network(nn.Module, kw_only=True):
    """A Linen module whose output size comes from the environment. Subclass it to register a network.

    Like any module that is used as a policy, it maps one observation to its outputs, or, if it defines
    `initialize_carry`, `(carry, observation)` to `(carry, outputs)`.

    Attributes:
        outputs: The number of outputs to return. popjax sets it on a copy of the module.
    """

    outputs: int = 0


class BuiltinNetwork(Network):
    """A network that ends in dense layers, has only `params` variables, and never returns -inf.

    Attributes:
        hidden: The size of each hidden layer.
        bias: Whether the layers have a bias.
    """

    hidden: tuple[int, ...] = (10,)
    bias: bool = True

    options_model: ClassVar[type[LayerOptions]] = LayerOptions

    def __post_init__(self) -> None:
        validate_attributes(self.options_model, self)
        super().__post_init__()


class DenseNetwork(BuiltinNetwork):
    """A network that takes a flat observation with trailing lane axes, and the back end's `affine`."""

    @nn.nowrap
    def _apply_layers(self, start_index: int, x: Features, affine: Affine) -> Outputs:
        for index, size in enumerate((*self.hidden, self.outputs)[start_index:], start_index):
            x = Dense(size, self.bias, name=f"layer_{index}")(tanh(x) if index > start_index else x, affine)
        return x


class MLP(DenseNetwork):
    """Layers of tanh units, then a linear layer."""

    @nn.compact
    def __call__(self, x: Features, affine: Affine = affine) -> Outputs:
        """Returns the outputs for the observation `x`."""
        return self._apply_layers(0, x, affine)


def Linear(bias: bool = True) -> MLP:
    """Returns an MLP without hidden layers: one matrix from the observation to the outputs."""
    return MLP(hidden=(), bias=bias)


class RecurrentNetwork(DenseNetwork):
    """An MLP whose first hidden layer also receives its previous activations."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.hidden:
            raise ValueError("hidden must have at least one size for a recurrent network, got ()")

    @nn.nowrap
    def initialize_carry(self, key: PRNGKeyArray, input_shape: tuple[int, ...]) -> Carry:
        """Returns the activations at the start of an episode, which are zeros."""
        return jnp.zeros(self.hidden[0], jnp.float32)

    @nn.nowrap
    def _project(self, gate_count: int, carry: Carry, x: Features, affine: Affine) -> tuple[Array, Array]:
        """Returns the contributions of `x` and of `carry` to the first hidden layer's preactivations."""
        size = gate_count * self.hidden[0]
        input_term = Dense(size, self.bias, name="layer_0")(x, affine)
        return input_term, Dense(size, use_bias=False, name="recurrent")(carry, affine)


class SRN(RecurrentNetwork):
    """Elman's simple recurrent network. With `bias=False` it is the Mario benchmark's recurrent agent."""

    @nn.compact
    def __call__(self, carry: Carry, x: Features, affine: Affine = affine) -> tuple[Carry, Outputs]:
        """Returns the next carry and the outputs for the observation `x`."""
        carry = tanh(jnp.add(*self._project(1, carry, x, affine)))
        return carry, self._apply_layers(1, carry, affine)


class GRU(RecurrentNetwork):
    """A gated recurrent unit (Cho et al., 2014). Its columns are reset gates, update gates, then units."""

    @nn.compact
    def __call__(self, carry: Carry, x: Features, affine: Affine = affine) -> tuple[Carry, Outputs]:
        """Returns the next carry and the outputs for the observation `x`."""
        x_terms, carry_terms = (term.reshape(3, *carry.shape) for term in self._project(3, carry, x, affine))
        reset, update = sigmoid(x_terms[0] + carry_terms[0]), sigmoid(x_terms[1] + carry_terms[1])
        carry = update * carry + (1 - update) * tanh(x_terms[2] + reset * carry_terms[2])
        return carry, self._apply_layers(1, carry, affine)


class PerAction(BuiltinNetwork):
    """One MLP that scores each action, such as an item to pack, from that action's own inputs.

    What it learns about one action therefore holds for all. Each action also has its own bias.
    """

    @nn.compact
    def __call__(self, observation: tuple[Float32[Array, "outputs features"], Features]) -> Outputs:
        """Returns the outputs for a row of inputs for each action, and the inputs that all actions share."""
        x, shared_inputs = observation
        for index, size in enumerate(self.hidden):
            x = nn.Dense(size, self.bias, name=f"layer_{index}")(x)
            if index == 0 and shared_inputs.size:
                x += nn.Dense(size, use_bias=False, name="shared")(shared_inputs)
            x = tanh(x)
        x = nn.Dense(1, use_bias=False, name=f"layer_{len(self.hidden)}")(x)[:, 0]
        return x + self.param("bias", nn.initializers.zeros, (self.outputs,)) if self.bias else x


class Conv(BuiltinNetwork):
    """The DQN network: convolutions, then dense layers, with ReLU between them.

    An image under 36 pixels a side is too small for DQN's strides, and gets 3 x 3 kernels with a stride of 1.

    Attributes:
        channels: The number of output channels of each convolution.
        channels_first: Whether the channel axis of an image comes first. popjax sets it, like `outputs`.
    """

    hidden: tuple[int, ...] = (512,)
    channels: tuple[int, ...] = (32, 64, 64)
    channels_first: bool = False

    options_model: ClassVar[type[LayerOptions]] = ConvOptions

    @nn.compact
    def __call__(self, observation: Image | tuple[Image, Features]) -> Float32[Array, " outputs"]:
        """Returns the outputs for an image or a stack of images, which may be paired with other inputs."""
        image, *other_inputs = observation if isinstance(observation, tuple) else (observation,)
        if self.channels_first:
            image = jnp.moveaxis(image, 0, -1)
        if image.ndim == 4:  # The frames of a stack become channels.
            image = jnp.concatenate(list(image), axis=-1)
        if image.ndim not in (2, 3):
            raise ValueError("conv needs images, of shape [height, width] or [height, width, channels]")
        x, is_large = jnp.atleast_3d(image), min(image.shape[:2]) >= MIN_DQN_IMAGE_SIZE
        for index, features in enumerate(self.channels):
            size, stride = DQN_WINDOWS[min(index, 2) if is_large else 2]
            padding = "VALID" if min(x.shape[:2]) >= size else "SAME"
            layer = nn.Conv(features, (size, size), stride, padding, use_bias=self.bias, name=f"conv_{index}")
            x = nn.relu(layer(x))
        x = jnp.concatenate([x.ravel(), *other_inputs]) if other_inputs else x.ravel()
        for index, features in enumerate((*self.hidden, self.outputs)):
            x = nn.Dense(features, self.bias, name=f"layer_{index}")(nn.relu(x) if index else x)
        return x
