"""Keeps the fields of a physical model consistent when `env_options` or `randomize` sets some of them."""

import operator

import brax
import jax.numpy as jnp
import numpy as np
from mujoco import mjx

from popjax.envs.params import derive_params

DUPLICATED_FIELDS = (
    ("gravity", "opt.gravity", np.s_[...]),
    ("viscosity", "opt.viscosity", np.s_[...]),
    ("density", "opt.density", np.s_[...]),
    ("link.inertia.mass", "body_mass", np.s_[1:]),
    ("link.inertia.transform.pos", "body_ipos", np.s_[1:]),
    ("dof.armature", "dof_armature", np.s_[...]),
    ("dof.damping", "dof_damping", np.s_[...]),
    ("actuator.gear", "actuator_gear", np.s_[:, 0]),
    ("actuator.gain", "actuator_gainprm", np.s_[:, 0]),
    ("actuator.ctrl_range", "actuator_ctrlrange", np.s_[...]),
)
"""A field that Brax's own pipelines read, the field that MJX reads, and the part of it that is the same."""


@derive_params.register
def _derive_model(model: mjx.Model, changed: frozenset[str]) -> mjx.Model:
    if "body_mass" in changed:
        is_in_subtree = np.eye(model.nbody, dtype=np.float32)
        for body in range(model.nbody - 1, 0, -1):  # A body comes after its parent.
            is_in_subtree[model.body_parentid[body]] += is_in_subtree[body]
        model = model.replace(body_subtreemass=(is_in_subtree * model.body_mass).sum(axis=1))
    if changed & {"opt.viscosity", "opt.density", "opt.wind"}:
        model = model.tree_replace({"opt._impl.has_fluid_params": True})
    return model


@derive_params.register
def _derive_system(system: brax.System, changed: frozenset[str]) -> brax.System:
    for brax_name, mjx_name, index in DUPLICATED_FIELDS:
        brax_value, mjx_value = map(jnp.asarray, operator.attrgetter(brax_name, mjx_name)(system))
        if brax_name in changed:
            system = system.tree_replace({mjx_name: mjx_value.at[index].set(brax_value)})
            changed |= {mjx_name}
        elif mjx_name in changed:
            system = system.tree_replace({brax_name: mjx_value[index]})
    if changed & {"opt.viscosity", "opt.density"}:
        system = system.replace(enable_fluid=True)
    return _derive_model(system, changed)
