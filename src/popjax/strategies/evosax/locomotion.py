"""The two strategies that are standard for locomotion, configured from evosax's classes.

Optax keeps the learning rate in the optimizer's state, so that it can be traced like any real-valued setting.
"""

import math
from functools import lru_cache

import jax
import jax.numpy as jnp
import optax
from evosax import algorithms
from evosax.algorithms.base import Params, State
from evosax.core.optimizer import clipup

from popjax.strategies.base import check_even_population, static_field
from popjax.strategies.evosax.adapter import EvosaxStrategy

CLIPUP_RADIUS_IN_STEPS = 30
"""The length of a perturbation, in learning rates. Toklu et al. (2020) recommend 20 to 40."""


class ARS(EvosaxStrategy):
    """Augmented Random Search (Mania, Guy and Recht, 2018).

    It follows only the best antithetic directions, and divides the step by the standard deviation of their
    returns, so that the learning rate does not depend on the scale of the rewards.

    Attributes:
        learning_rate: The step size of the update.
        top_fraction: The fraction of the directions that the update uses. At least one is used.
    """

    learning_rate: float = 0.02
    top_fraction: float = static_field(0.5)

    @property
    def algorithm_class(self) -> type:
        """The class of the evosax algorithm."""
        return algorithms.ARS

    def check(self, weights: int) -> None:
        """Also requires an even population."""
        check_even_population(self.population, "ars samples antithetic pairs")
        super().check(weights)

    def _get_algorithm(self, weight_count: int) -> algorithms.ARS:
        return _make_ars(self.population, weight_count, self.top_fraction)

    def _set_step_size(self, algorithm_state: State, is_initial: bool) -> State:
        return _set_learning_rate(algorithm_state, self.learning_rate).replace(std=jnp.float32(self.sigma))


class PGPE(EvosaxStrategy):
    """Parameter-exploring policy gradients (Sehnke et al., 2010) with ClipUp (Toklu et al., 2020).

    It adapts a standard deviation for each weight. The mean moves with momentum along the normalized gradient
    of the centered ranks, by at most twice the learning rate in a generation.

    Attributes:
        learning_rate: The length of the step that is added to the velocity. The default is a thirtieth of the
            length of an initial perturbation, which is `sigma * sqrt(weight_count)`.
        sigma_learning_rate: The learning rate of the standard deviations. 0 keeps them at `sigma`.
    """

    learning_rate: float | None = None
    sigma_learning_rate: float = 0.1

    @property
    def algorithm_class(self) -> type:
        """The class of the evosax algorithm."""
        return algorithms.PGPE

    @property
    def skips_ties(self) -> bool:
        """True, as momentum would move a converged mean off its fitness plateau."""
        return True

    def check(self, weights: int) -> None:
        """Also requires an even population."""
        check_even_population(self.population, "pgpe samples antithetic pairs")
        super().check(weights)

    def _get_algorithm(self, weight_count: int) -> algorithms.PGPE:
        return _make_pgpe(self.population, weight_count)

    def _make_params(self, algorithm: algorithms.PGPE) -> Params:
        return super()._make_params(algorithm).replace(std_lr=self.sigma_learning_rate)

    def _set_step_size(self, algorithm_state: State, is_initial: bool) -> State:
        default_rate = self.sigma * math.sqrt(len(algorithm_state.mean)) / CLIPUP_RADIUS_IN_STEPS
        learning_rate = default_rate if self.learning_rate is None else self.learning_rate
        return _set_learning_rate(algorithm_state, learning_rate)


def _set_learning_rate(state: State, learning_rate: float) -> State:
    return state.replace(opt_state=optax.tree.set(state.opt_state, learning_rate=jnp.float32(learning_rate)))


@lru_cache(maxsize=64)  # evosax compiles once per instance.
@jax.ensure_compile_time_eval()
def _make_ars(population: int, weight_count: int, top_fraction: float) -> algorithms.ARS:
    optimizer = optax.inject_hyperparams(optax.sgd)(learning_rate=1.0)
    algorithm = algorithms.ARS(population, jnp.zeros(weight_count, jnp.float32), optimizer)
    algorithm.elite_ratio = top_fraction
    return algorithm


@lru_cache(maxsize=64)
@jax.ensure_compile_time_eval()
def _make_pgpe(population: int, weight_count: int) -> algorithms.PGPE:
    def make_clipup(learning_rate: float) -> optax.GradientTransformation:
        return clipup(learning_rate, max_velocity=2 * learning_rate)

    optimizer = optax.inject_hyperparams(make_clipup)(learning_rate=1.0)
    return algorithms.PGPE(population, jnp.zeros(weight_count, jnp.float32), optimizer)
