"""Which feet of Brax's walking robots touch the floor, the usual descriptor in quality-diversity."""

import brax
import brax.math
import jax
import jax.numpy as jnp
import numpy as np
from brax.envs import ant, half_cheetah, hopper, humanoid, walker2d
from jaxtyping import Array, Bool

WALKER_TYPES = ant.Ant, half_cheetah.Halfcheetah, hopper.Hopper, humanoid.Humanoid, walker2d.Walker2d
MAX_CONTACT_HEIGHT = 0.01
"""In meters above the floor, which is at a height of 0."""


def find_foot_contacts(system: brax.System, state: brax.State) -> Bool[Array, " feet"]:
    """Uses the geometry of the feet, which are spheres or capsules, as no pipeline keeps its contacts."""
    model = system.mj_model
    geoms = np.array([index for index in range(model.ngeom) if "foot" in model.geom(index).name])
    links = state.x.take(model.geom_bodyid[geoms] - 1)
    feet = jax.vmap(brax.Transform.do)(links, brax.Transform(system.geom_pos[geoms], system.geom_quat[geoms]))
    axes = jax.vmap(brax.math.rotate, (None, 0))(jnp.array([0.0, 0.0, 1.0]), feet.rot)
    radii, half_lengths = system.geom_size[geoms, 0], system.geom_size[geoms, 1]
    return feet.pos[:, 2] - half_lengths * abs(axes[:, 2]) - radii < MAX_CONTACT_HEIGHT
