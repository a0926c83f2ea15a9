"""A strategy as a third party would write it."""

import jax
import jax.numpy as jnp

from popjax.strategies.base import Strategy


class EliteMean(Strategy):
    """Moves the mean toward the better half of the population."""

    step_fraction: float = 1.0

    def init(self, key, mean):
        return jnp.asarray(mean, jnp.float32)

    def ask(self, key, state):
        return state + self.sigma * jax.random.normal(key, (self.population, len(state))), state

    def tell(self, key, members, fitness, state):
        order = jnp.argsort(-jnp.where(jnp.isfinite(fitness), fitness, -jnp.inf))
        return state + self.step_fraction * (members[order[: self.population // 2]].mean(axis=0) - state)

    def centre(self, state):
        return state
