"""OpenAI's evolution strategy (Salimans et al., 2017), with members regenerated from seeds."""

from collections.abc import Mapping
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float32, Int32, PRNGKeyArray

from popjax.policies.layers import Shape
from popjax.policies.low_rank import LowRankLayout, LowRankMembers
from popjax.strategies import base, noise, optimizers
from popjax.strategies.fitness import compute_centered_ranks, is_fitness_constant, standardize_fitness
from popjax.types import Fitness, FloatScalar, IntScalar, Weights
from popjax.utils.names import resolve_name

SHAPING_FUNCTIONS = {"ranks": compute_centered_ranks, "standardised": standardize_fitness}
MIN_DECAY_SCALE = 0.1
"""The floor of the cumulative decay, so that a long run keeps learning."""


class AntitheticSeeds(NamedTuple):
    """A population whose members 2i and 2i + 1 are `mean` plus and minus `sigma` times seed i's noise."""

    mean: Weights
    sigma: FloatScalar
    seeds: noise.Seeds

    def generate_noise(self, index: IntScalar, size: int) -> tuple[FloatScalar, Float32[Array, " size"]]:
        """Returns the signed step size of member `index`, and its pair's noise."""
        sigma = jnp.where(index % 2 == 0, self.sigma, -self.sigma)
        return sigma, noise.generate_noise(self.seeds[index // 2], size)


class OpenESState(NamedTuple):
    """The state of `OpenES`. `decay_scale` multiplies sigma and the optimizer's updates."""

    mean: Weights
    optimizer_state: optax.OptState
    decay_scale: FloatScalar


class OpenES(base.Strategy):
    """Estimates the gradient from antithetic noise, and follows it with an Optax optimizer.

    Attributes:
        learning_rate: The learning rate of an optimizer that is given by name.
        optimizer: The name of an Optax optimizer, or an optimizer object.
        shaping: The fitness shaping: "ranks" or "standardised".
        decay: Multiplies sigma and the learning rate in each generation, down to a tenth in total.
        weight_decay: The multiple of the mean that is added to the gradient of the loss.
        rank: The rank of each weight matrix's perturbation (Sarkar et al., 2025). With None or "full", every
            weight has independent noise.
        low_rank_layout: The result of `bind_weight_shapes`, which a `Trainer` calls. Until then the weights
            are a plain vector, which has no matrix for `rank` to apply to.
    """

    learning_rate: float = 0.03
    optimizer: optimizers.Optimizer = base.static_field("adam")
    shaping: str = base.static_field("ranks")
    decay: float = 1.0
    weight_decay: float = 0.0
    rank: int | str | None = base.static_field(None)
    low_rank_layout: LowRankLayout | None = base.static_field(None, is_derived=True)

    def check(self, weights: int) -> None:
        """Also requires an even population and a supported optimizer."""
        super().check(weights)
        base.check_even_population(self.population, "open-es samples antithetic pairs")
        optimizers.check_optimizer(self.optimizer, self.learning_rate, weights)

    def bind_weight_shapes(self, weight_shapes: Mapping[str, Shape]) -> Self:
        """Returns a copy that applies `rank` to the two-dimensional arrays among `weight_shapes`."""
        if self.rank is None or isinstance(self.rank, str):
            return self.replace(low_rank_layout=None)
        return self.replace(low_rank_layout=LowRankLayout(tuple(weight_shapes.items()), int(self.rank)))

    def bytes_needed(self, weight_count: int) -> int:
        """Counts the old and new state, the gradient and a chunk of noise. A member adds only its seed."""
        state_size = base.count_state_elements(self, weight_count)
        chunk_size = max(weight_count, self._get_noise_size(weight_count), noise.CHUNK_SIZE)
        return 4 * (3 * state_size + 4 * chunk_size + 8 * self.population)

    def init(self, key: PRNGKeyArray, mean: Weights) -> OpenESState:
        """Initializes the optimizer at `mean`."""
        mean = jnp.asarray(mean, jnp.float32)
        optimizer_state = optimizers.make_optimizer(self.optimizer, self.learning_rate).init(mean)
        return base.strip_weak_types(OpenESState(mean, optimizer_state, jnp.float32(1)))

    def ask(self, key: PRNGKeyArray, state: OpenESState) -> tuple[AntitheticSeeds, OpenESState]:
        """Samples one seed for each pair of members."""
        sigma = self.sigma * state.decay_scale
        return AntitheticSeeds(state.mean, sigma, noise.sample_seeds(key, self.population // 2)), state

    def member(self, members: AntitheticSeeds, index: IntScalar) -> Weights:
        """Regenerates the member from its pair's seed."""
        sigma, values = members.generate_noise(index, self._get_noise_size(len(members.mean)))
        if self.low_rank_layout is None:
            return members.mean + sigma * values
        return self.low_rank_layout.perturb_weights(members.mean, sigma, values)

    def gather_factors(self, members: AntitheticSeeds, indices: Int32[Array, " selected"]) -> LowRankMembers:
        """Regenerates the noise of the members at `indices`."""
        size = self._get_noise_size(len(members.mean))
        return LowRankMembers(members.mean, *jax.vmap(lambda i: members.generate_noise(i, size))(indices))

    def tell(self, key: Array, members: AntitheticSeeds, fitness: Fitness, state: OpenESState) -> OpenESState:
        """Takes one optimizer step, unless all members tie.

        On a tie, momentum and weight decay would move a converged mean off its fitness plateau.
        """
        mean, optimizer_state, decay_scale = state
        utilities = SHAPING_FUNCTIONS[resolve_name("shaping", self.shaping, SHAPING_FUNCTIONS)](fitness)
        factors = (utilities[0::2] - utilities[1::2]) / (self.population * members.sigma)
        size, layout = self._get_noise_size(len(mean)), self.low_rank_layout
        sum_chunk = layout.sum_perturbations if layout else None
        gradient = self.weight_decay * mean - noise.sum_weighted_noise(
            members.seeds, factors, size, sum_chunk
        )
        optimizer = optimizers.make_optimizer(self.optimizer, self.learning_rate)
        update, next_optimizer_state = optimizer.update(gradient, optimizer_state, mean)
        is_tied = is_fitness_constant(fitness)
        updated = mean + decay_scale * update, next_optimizer_state
        mean, optimizer_state = optax.tree.where(is_tied, (mean, optimizer_state), updated)
        return OpenESState(mean, optimizer_state, jnp.maximum(decay_scale * self.decay, MIN_DECAY_SCALE))

    def centre(self, state: OpenESState) -> Weights:
        """Returns the distribution's mean."""
        return state.mean

    def _get_noise_size(self, weight_count: int) -> int:
        return weight_count if self.low_rank_layout is None else self.low_rank_layout.noise_size
