"""Runs strategies on analytic objective functions."""

from functools import partial

import cma
import jax
import jax.numpy as jnp
import numpy as np

from tests.compilation import UNOPTIMIZED_OPTIONS

KEY = jax.random.key(0)

# These programs are small, so optimizing them would take far longer than running them unoptimized.
jit_unoptimized = partial(jax.jit, compiler_options=UNOPTIMIZED_OPTIONS)


def compute_sphere(x):
    return (x**2).sum(axis=-1)


def compute_ellipsoid(x):
    return (np.logspace(0, 6, x.shape[-1]) * x**2).sum(axis=-1)


def build_members(strategy, population):
    return jax.vmap(partial(strategy.member, population))(jnp.arange(strategy.population))


def run_generation(strategy, compute_fitness, state, generation):
    """Returns the next state and the weights of the members."""
    key = jax.random.fold_in(KEY, generation)
    population, state = strategy.ask(key, state)
    members = build_members(strategy, population)
    return strategy.tell(key, population, compute_fitness(members), state), members


def count_pycma_evaluations(objective, target, dimension, member_count, seed, **options):
    """Returns the evaluations that pycma needs to reach `target` from a mean of 1 and a sigma of 0.5."""
    options |= {"popsize": member_count, "seed": seed, "verbose": -9}
    reference = cma.CMAEvolutionStrategy(np.ones(dimension), 0.5, options)
    while reference.best.f > target and reference.countiter < 3000:
        population = reference.ask()
        reference.tell(population, list(objective(np.array(population))))
    return reference.countevals if reference.best.f <= target else np.inf
