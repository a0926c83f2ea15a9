"""QDax's MAP-Elites on a gymnax environment, continued from an archive of popjax's."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from qdax.core.emitters.mutation_operators import isoline_variation
from qdax.core.emitters.standard_emitters import MixingEmitter
from qdax.core.map_elites import MAPElites
from qdax.core.neuroevolution.mdp_utils import generate_unroll

import popjax
from bench.workloads import SEED
from popjax.strategies.quality_diversity.archive import ArchiveState

Describe = Callable[[Array, Array], Array]
"""Maps an episode's observations and the mask of its steps to its descriptor."""


def make_qdax_map_elites(
    env: Any,
    learner: popjax.QualityDiversity,
    archive: ArchiveState,
    describe: Describe,
    generation_count: int,
) -> Callable[[], Array]:
    """Returns a function that runs `generation_count` generations and gives their mean episode lengths.

    It has the network, the operator, the sizes and the grid of `learner`. As in QDax's own tasks, an episode
    is unrolled to the step limit, and the steps after its end are masked.
    """
    strategy: Any = learner.strategy
    params, layout = env.default_params, strategy.layout

    def play_step(carry: tuple, arrays: dict[str, Array], key: Array) -> tuple:
        x, state = carry
        hidden_kernel, hidden_bias, kernel, bias = (arrays[name] for name in learner.actor.weight_shapes)
        action = jnp.argmax(jnp.tanh(x @ hidden_kernel + hidden_bias) @ kernel + bias)
        observation, state, reward, is_done, _ = env.step_env(key, state, action, params)
        return (observation, state), arrays, key, (observation, reward, is_done)

    def run_episode(weights: Array, key: Array) -> tuple[Array, Array, Array]:
        arguments = env.reset_env(key, params), learner.actor.unpack_weights(weights), key
        _, (observations, rewards, is_done) = generate_unroll(
            *arguments, params.max_steps_in_episode, play_step
        )
        is_live = jnp.cumsum(is_done) == is_done
        return rewards.sum(where=is_live), describe(observations, is_live), is_live.sum()

    def score_members(members: Array, key: Array) -> tuple[Array, Array, Array]:
        results = jax.vmap(jax.vmap(run_episode, (None, 0)), (0, None))(
            members, jax.random.split(key, learner.episodes)
        )
        return jax.tree.map(lambda values: values.mean(axis=1), results)

    variation = functools.partial(isoline_variation, iso_sigma=strategy.sigma, line_sigma=strategy.line_sigma)
    algorithm = MAPElites(None, MixingEmitter(None, variation, 1.0, strategy.population), lambda _: {})
    lower, upper = np.array(layout.bounds, np.float32).T
    fractions = (np.indices(layout.grid_shape).reshape(len(lower), -1).T + 0.5) / layout.grid_shape
    centroids, key = jnp.asarray(lower + fractions * (upper - lower), jnp.float32), jax.random.key(SEED)
    repertoire, _, _ = algorithm.init_ask_tell(archive.weights, archive.fitness, centroids, centroids, key)

    def run_generation(repertoire: Any, key: Array) -> tuple[Any, Array]:
        ask_key, score_key = jax.random.split(key)
        members, _ = algorithm.ask(repertoire, None, ask_key)
        fitness, descriptors, step_counts = score_members(members, score_key)
        return algorithm.tell(members, fitness, descriptors, repertoire, None)[0], step_counts.mean()

    run = jax.jit(
        lambda repertoire: lax.scan(run_generation, repertoire, jax.random.split(key, generation_count))
    )
    return lambda: jax.block_until_ready(run(repertoire))[1]
