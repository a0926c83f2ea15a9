"""The impulse and the fuel cost of each action."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int32, UInt32

from popjax_envs.hashing import GOLDEN_RATIO_32, mix_bits
from popjax_envs.lunar_lander.body import PIXEL_SIZE, Pose, SpatialVector
from popjax_envs.lunar_lander.vectors import Scalar, Vector

Action = Int32[Array, "*lanes"]
IDLE, LEFT, MAIN, RIGHT = range(4)
"""The actions. `LEFT` pushes the top of the lander to the left, which also rotates it counterclockwise."""

MAIN_FUEL_COST, SIDE_FUEL_COST = 0.3, 0.03


def _is_side_engine(action: Action) -> Bool[Array, "*lanes"]:
    return (action == LEFT) | (action == RIGHT)


def get_fuel_cost(action: Action) -> Scalar:
    """Returns the amount that `action` subtracts from the reward."""
    return jnp.where(action == MAIN, MAIN_FUEL_COST, jnp.where(_is_side_engine(action), SIDE_FUEL_COST, 0))


def sample_thrust_noise(seed: UInt32[Array, "*lanes"], time: Int32[Array, "*lanes"]) -> Vector:
    """Returns the thrust noise of step `time`, uniform in (-1, 1) along each axis.

    It is a hash of `seed` and `time`, because `jax.random` takes one key per call, not one for each lane.
    """
    bits = mix_bits(seed + time.astype(jnp.uint32) * GOLDEN_RATIO_32)
    return Vector(*((half.astype(jnp.float32) + 0.5) * 2.0**-15 - 1 for half in (bits >> 16, bits & 0xFFFF)))


def compute_thrust(
    pose: Pose, action: Action, noise: Vector, main_power: float, side_power: float
) -> SpatialVector:
    """Returns the engines' impulse over one step. `noise` perturbs both its magnitude and its direction."""
    is_main = action == MAIN
    thrust = Vector(
        jnp.where(is_main, noise.x, 3 * noise.x + jnp.where(action == LEFT, -12, 12)),
        jnp.where(is_main, 2 * noise.y + 4, noise.y),
    )
    power = jnp.where(is_main, main_power, jnp.where(_is_side_engine(action), side_power, 0))
    # In Gymnasium, the side engines move along an ellipse around the origin as the lander rotates.
    offset = Vector(17 * pose.y_axis.x, 14 * pose.y_axis.y) * jnp.where(is_main, 0, PIXEL_SIZE)
    return pose.to_spatial_impulse(thrust.rotate(pose.rotation) * (power * PIXEL_SIZE), offset)
