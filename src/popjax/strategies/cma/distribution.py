"""The search distribution of CMA-ES and its update (Hansen, 2016), with a full or a diagonal covariance."""

from functools import partial

import jax
import jax.numpy as jnp
from evosax.algorithms.distribution_based import base
from evosax.algorithms.distribution_based.cma_es import CMA_ES, Params
from evosax.core.fitness_shaping import identity_fitness_shaping_fn
from flax import struct
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from popjax.strategies.fitness import assign_rank_weights
from popjax.types import Fitness

Vector = Float[Array, " weights"]
Matrix = Float[Array, "weights weights"]
Covariance = Matrix | Vector
Rows = Float[Array, "rows weights"]
CholeskyCarry = tuple[Float[Array, ""], Matrix, Float[Array, " weights*weights"]]
"""The next jitter, the regularized covariance and its flattened factor."""

MAX_DRIFT = 0.1
"""The factor is recomputed once the learning rates since the last time, summed, reach this over sqrt(n)."""
MIN_VARIANCE = 1e-20
"""Relative to the mean variance. It is far below any useful variance, and far above underflow."""

matmul = partial(jnp.matmul, precision=jax.lax.Precision.HIGHEST)
"""At the default precision, a GPU rounds the operands to a 10-bit mantissa."""


@struct.dataclass
class DistributionState(base.State):
    """The search distribution. `std`, `p_std` and `p_c` are evosax's step size and evolution paths.

    Attributes:
        factor: The square root of `covariance` from the last factorization.
        noise: The standard normal samples of the last `ask`.
        steps: `noise` transformed by `factor`.
    """

    std: Float[Array, ""]
    p_std: Vector
    p_c: Vector
    covariance: Covariance
    factor: Covariance
    noise: Rows
    steps: Rows


class ActiveCMAES(CMA_ES):
    """Active CMA-ES that handles ties and failures. A subclass represents the covariance.

    It minimizes, and a non-finite cost ranks last. `tell` reads the samples that `ask` stored in the state,
    so it needs that state and that population, unchanged and in the same order. The covariance is normalized
    to a mean variance of 1, so `state.std` is the root mean square step per weight.
    """

    def __init__(self, population_size: int, solution: PyTree) -> None:
        super().__init__(population_size, solution, identity_fitness_shaping_fn, metrics_fn=lambda *_: {})
        self.max_num_dims_sq = float(self.num_dims)  # Inside jit, an array would leak a tracer to the cache.
        leaves, structure = jax.tree.flatten(solution)
        self._signature = (population_size, structure, *((jnp.shape(x), jnp.result_type(x)) for x in leaves))

    def __hash__(self) -> int:
        """The methods are jitted with a static `self`, so equal instances share their compilations."""
        return hash(self._signature)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self._signature == other._signature

    @property
    @partial(jax.jit, static_argnames="self")
    def default_params(self) -> Params:
        """The defaults as float arrays. `std_min` is positive, as a step size of 0 could never grow."""
        params = self._default_params.replace(std_min=jnp.finfo(jnp.result_type(float)).tiny)
        return jax.tree.map(lambda leaf: jnp.asarray(leaf, float), params)

    @partial(jax.jit, static_argnames="self")
    def init(self, key: PRNGKeyArray, mean: PyTree, params: Params) -> DistributionState:
        """Returns an isotropic distribution around `mean`."""
        samples = jnp.zeros((self.population_size, self.num_dims))
        return DistributionState(
            mean=jnp.asarray(self._ravel_solution(mean), float),
            std=jnp.asarray(params.std_init, float),
            p_std=jnp.zeros(self.num_dims),
            p_c=jnp.zeros(self.num_dims),
            covariance=self._make_identity(),
            factor=self._make_identity(),
            noise=samples,
            steps=samples,
            best_solution=jnp.asarray(self._ravel_solution(mean), float),
            best_fitness=jnp.asarray(jnp.inf, float),
            generation_counter=jnp.zeros((), jnp.int32),
        )

    def _ask(self, key: Array, state: DistributionState, params: Params) -> tuple[Rows, DistributionState]:
        noise = jax.random.normal(key, state.noise.shape)
        steps = self._transform_noise(noise, state.factor)
        return state.mean + state.std * steps, state.replace(noise=noise, steps=steps)

    @partial(jax.jit, static_argnames="self")
    def tell(
        self, key: PRNGKeyArray, population: PyTree, costs: Fitness, state: DistributionState, params: Params
    ) -> tuple[DistributionState, dict[str, Array]]:
        """Returns the updated distribution and empty metrics."""
        return super().tell(key, population, jnp.where(jnp.isfinite(costs), costs, jnp.inf), state, params)

    def _tell(
        self, key: PRNGKeyArray, population: Rows, costs: Fitness, state: DistributionState, params: Params
    ) -> DistributionState:
        """Updates the distribution.

        If all members tie, the mean takes a random walk. The step size and the covariance stay constant, as
        they would fit only noise. The covariance changes by about its learning rate in each update, so its
        factor is recomputed only at an interval that `MAX_DRIFT` determines.
        """
        rank_weights = assign_rank_weights(params.weights, costs)
        parent_weights = jnp.maximum(rank_weights, 0)
        mean_step = matmul(parent_weights, state.steps)
        p_std = self.update_p_std(state.p_std, matmul(parent_weights, state.noise), params)
        path_length = jnp.linalg.norm(p_std)
        h_std = self.h_std(path_length, state.generation_counter, params)
        p_c = self.update_p_c(state.p_c, h_std, mean_step, params)

        is_informative = costs.min() < costs.max()
        std = jnp.where(is_informative, self.update_std(state.std, path_length, params), state.std)
        c_1, c_mu = is_informative * params.c_1, is_informative * params.c_mu

        # Steps with negative weights get a fixed Mahalanobis length. This keeps the matrix positive definite.
        squared_norms = jnp.maximum(jnp.square(state.noise).sum(axis=1), MIN_VARIANCE)
        step_weights = jnp.where(rank_weights < 0, rank_weights * self.num_dims / squared_norms, rank_weights)
        directions, rates = jnp.vstack([state.steps, p_c]), jnp.append(c_mu * step_weights, c_1)
        decay = 1 - c_1 * (1 - self.delta_h_std(h_std, params)) - c_mu * params.weights.sum()
        covariance = self._add_outer_products(decay * state.covariance, directions, rates)

        mean = state.mean + params.c_mean * state.std * mean_step
        state = state.replace(mean=mean, std=std, p_std=p_std, p_c=p_c, covariance=covariance)
        interval = jnp.maximum(1, MAX_DRIFT / (self.num_dims**0.5 * (params.c_1 + params.c_mu)))
        interval = interval.astype(jnp.int32)
        is_factor_stale = (state.generation_counter + 1) % interval == 0
        return jax.lax.cond(is_factor_stale, lambda: self._update_factor(state, params), lambda: state)

    def _update_factor(self, state: DistributionState, params: Params) -> DistributionState:
        """Factorizes the covariance, after moving its scale into the step size, which is bounded."""
        variances = jnp.diagonal(state.covariance) if state.covariance.ndim == 2 else state.covariance
        mean_variance = jnp.abs(variances).mean()
        covariance, factor = self._factorize(state.covariance / mean_variance)
        std = jnp.clip(state.std * jnp.sqrt(mean_variance), params.std_min, params.std_max)
        p_c = state.p_c / jnp.sqrt(mean_variance)
        return state.replace(std=std, p_c=p_c, covariance=covariance, factor=factor)

    def _make_identity(self) -> Covariance:
        """Returns the identity covariance, which is also its own factor."""
        raise NotImplementedError

    def _transform_noise(self, noise: Rows, factor: Covariance) -> Rows:
        """Maps standard normal samples to samples with the covariance whose square root is `factor`."""
        raise NotImplementedError

    def _add_outer_products(self, covariance: Covariance, directions: Rows, rates: Array) -> Covariance:
        """Adds the outer product of each row of `directions`, multiplied by its entry in `rates`."""
        raise NotImplementedError

    def _factorize(self, covariance: Covariance) -> tuple[Covariance, Covariance]:
        """Returns the covariance, regularized if necessary, and its factor."""
        raise NotImplementedError


class CholeskyCMAES(ActiveCMAES):
    """Samples through a Cholesky factor (Krause, Arbonès and Igel, 2016), which is cheap to recompute."""

    def _make_identity(self) -> Matrix:
        return jnp.eye(self.num_dims)

    def _transform_noise(self, noise: Rows, factor: Matrix) -> Rows:
        return matmul(noise, factor)

    def _add_outer_products(self, covariance: Matrix, directions: Rows, rates: Array) -> Matrix:
        return covariance + matmul(directions.T * rates, directions)

    def _factorize(self, covariance: Matrix) -> tuple[Matrix, Matrix]:
        """Adds increasing relative jitter to the diagonal until it succeeds. The factor is upper."""
        diagonal = jnp.diag_indices_from(covariance)
        variances = jnp.maximum(jnp.abs(covariance[diagonal]), MIN_VARIANCE)

        def needs_retry(carry: CholeskyCarry) -> Bool[Array, ""]:
            jitter, _, factor = carry
            return jnp.isnan(factor[-1]) & jnp.isfinite(jitter)

        def try_cholesky(carry: CholeskyCarry) -> CholeskyCarry:
            jitter, regularized, _ = carry
            regularized = regularized.at[diagonal].set(variances * (1 + jitter))
            # The transposes match LAPACK's column-major layout. Unless the factor is flattened, XLA keeps it
            # column-major too, and transposes it in every generation.
            factor = jax.lax.linalg.cholesky(regularized.T, symmetrize_input=False).T.ravel()
            return jnp.maximum(4 * jitter, jnp.finfo(factor.dtype).eps), regularized, factor

        initial_carry = jnp.zeros(()), covariance, jnp.full(covariance.size, jnp.nan)
        _, covariance, factor = jax.lax.while_loop(needs_retry, try_cholesky, initial_carry)
        return covariance, factor.reshape(covariance.shape)


class DiagonalCMAES(ActiveCMAES):
    """Separable CMA-ES (Ros and Hansen, 2008), which has one variance for each weight."""

    @property
    def _default_params(self) -> Params:
        """Has pycma's learning rates, which can be far higher for n covariance entries than for n squared."""
        params = super()._default_params
        n, mu_eff = float(self.num_dims), params.mu_eff
        c_1 = 1 / (n + 2 * n**0.5 + mu_eff / n)
        c_mu = jnp.minimum(1 - c_1, (mu_eff + 1 / mu_eff - 1.75) / (n + 4 * n**0.5 + mu_eff / 2))
        c_c = (1 + (1 + mu_eff) / n) / (n**0.5 + (1 + 2 * mu_eff) / n)
        return params.replace(c_1=c_1, c_mu=c_mu, c_c=c_c)

    def _make_identity(self) -> Vector:
        return jnp.ones(self.num_dims)

    def _transform_noise(self, noise: Rows, factor: Vector) -> Rows:
        return noise * factor[None]

    def _add_outer_products(self, covariance: Vector, directions: Rows, rates: Array) -> Vector:
        """Has a lower bound, as the negative `rates` are large enough to make a variance negative."""
        return jnp.maximum(covariance + matmul(rates, jnp.square(directions)), covariance / 4)

    def _factorize(self, covariance: Vector) -> tuple[Vector, Vector]:
        covariance = jnp.maximum(covariance, MIN_VARIANCE)
        return covariance, jnp.sqrt(covariance)
