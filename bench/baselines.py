"""The baselines. Each uses its own library in its fastest form, on the episodes that popjax runs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
from evosax.algorithms import CMA_ES
from evosax.problems import MLP, GymnaxProblem
from jax import Array, lax

from bench.timing import TimedFunction, count_active_steps
from bench.workloads import SEED, CartPoleWorkload, GymnaxWorkload, Layers, MarioWorkload, Workload
from popjax.types import EnvParams, EnvState

GYMNAX = "gymnax baseline"
JAVA = "Java game, derived"
GYMNAX_STEPS_PER_JAVA_FRAME = 165
"""A frame of the Java game (Medium agent, difficulty 5) was measured to cost so many long CartPole steps."""


class _Carry(NamedTuple):
    observation: Array
    state: EnvState
    is_done: Any = False
    episode_return: Any = 0.0


def _make_episode_keys(episode_count: int) -> Array:
    """Returns the keys from which `popjax.evaluate` samples its initial states."""
    return jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(SEED), jnp.arange(episode_count))


def make_gymnax_cartpole(max_steps: int) -> tuple[Any, EnvParams]:
    """Returns gymnax's CartPole and its params."""
    env, params = gymnax.make("CartPole-v1")
    return env, params.replace(max_steps_in_episode=max_steps)


def make_cartpole_baseline(workload: CartPoleWorkload, device: str = "cpu") -> TimedFunction:
    """Returns the gymnax baseline on gymnax's CartPole."""
    env, params = make_gymnax_cartpole(workload.max_steps)
    keys = _make_episode_keys(workload.episode_count)
    return _make_rollout(workload, env, params, env.reset_env, keys, jnp.argmax, device)


def make_gymnax_baseline(workload: GymnaxWorkload) -> TimedFunction:
    """Returns the gymnax baseline on the workload's environment."""
    env, params = workload.env, workload.env.default_params
    keys, select_action = _make_episode_keys(workload.episode_count), make_action_selector(env, params)
    return _make_rollout(workload, env, params, env.reset_env, keys, select_action, "cpu")


def make_action_selector(env: Any, params: EnvParams) -> Callable[[Array], Array]:
    """Returns the function from a network's outputs to an action of a gymnax environment."""
    space = env.action_space(params)
    return jnp.argmax if hasattr(space, "n") else lambda outputs: space.high * jnp.tanh(outputs)


def make_mario_baseline(workload: MarioWorkload, device: str = "cpu") -> TimedFunction:
    """Returns the gymnax baseline on popjax's Mario, because JAX has no other implementation."""
    env = workload.env
    params = jax.tree.map(jnp.asarray, env.default_params)

    def reset(level_index: Array, params: EnvParams) -> tuple[Array, EnvState]:
        state = env.batched_env.init_first_decision_state(level_index, params)
        return env.get_obs(state, params), state

    level_indices = jnp.arange(workload.episode_count)
    return _make_rollout(workload, env, params, reset, level_indices, lambda outputs: outputs > 0, device)


def make_episode_runner(
    env: Any,
    params: EnvParams,
    reset: Callable[[Array, EnvParams], tuple[Array, EnvState]],
    select_action: Callable[[Array], Array],
) -> Callable[[Layers, Array], tuple[Array, Array]]:
    """Returns the function from one member's layers and a seed to the episode's length and return."""

    def run_episode(layers: Layers, seed: Array) -> tuple[Array, Array]:
        def step(carry: _Carry) -> _Carry:
            x = carry.observation.ravel()
            for index, (kernel, bias) in enumerate(layers):
                x = jnp.matmul(jnp.tanh(x) if index else x, kernel, precision="highest")
                x = x if bias is None else x + bias
            # XLA removes the key from a deterministic environment. Mario's seed is a level index, not a key.
            key = jax.random.fold_in(seed, ~carry.state.time) if seed.dtype != jnp.int32 else None
            observation, state, reward, is_done, _ = env.step_env(key, carry.state, select_action(x), params)
            is_done |= state.time >= params.max_steps_in_episode
            return _Carry(observation, state, is_done, carry.episode_return + reward)

        final = lax.while_loop(lambda carry: ~carry.is_done, step, _Carry(*reset(seed, params)))
        return final.state.time, final.episode_return

    return run_episode


def _make_rollout(
    workload: Workload,
    env: Any,
    params: EnvParams,
    reset: Callable[[Array, EnvParams], tuple[Array, EnvState]],
    episode_seeds: Array,
    select_action: Callable[[Array], Array],
    device: str,
) -> TimedFunction:
    """Runs gymnax's `step_env`, which has no auto-reset, in a `while_loop` under `vmap`."""
    run_episode = make_episode_runner(env, params, reset, select_action)
    rollout = jax.jit(jax.vmap(jax.vmap(run_episode, (None, 0)), (0, None)))
    arguments = jax.device_put((workload.layers, episode_seeds), jax.devices(device)[0])
    return lambda: count_active_steps(rollout(*arguments)[0])


def prepare_evosax_problem(problem: Any, workload: Workload) -> Any:
    """Makes `problem` run popjax's episodes for the key of `SEED`, and returns the workload's population."""
    # evosax derives other reset keys than popjax, so each is mapped to popjax's, once per episode.
    rollout_keys = jax.random.split(jax.random.key(SEED), workload.episode_count)
    evosax_keys = jax.vmap(jax.random.split)(rollout_keys)[:, 0]
    popjax_keys, reset = _make_episode_keys(workload.episode_count), problem.env.reset
    problem.env.reset = lambda key, *params: reset(popjax_keys[jnp.argmax(evosax_keys == key)], *params)
    layers = {f"Dense_{i}": {"kernel": w, "bias": b} for i, (w, b) in enumerate(workload.layers)}
    return jax.device_put({"params": layers})


def make_evosax_rollout(workload: CartPoleWorkload) -> TimedFunction:
    """Returns evosax's `GymnaxProblem`, without normalization. XLA removes the history that it returns."""
    problem = GymnaxProblem(
        "CartPole-v1",
        MLP((*workload.hidden_sizes, 2), output_fn=lambda outputs, key: jnp.argmax(outputs)),
        num_rollouts=workload.episode_count,
        use_normalize_obs=False,
        env_params={"max_steps_in_episode": workload.max_steps},
    )
    key = jax.random.key(SEED)
    state = problem.init(key)
    population = prepare_evosax_problem(problem, workload)
    compute_mean_returns = jax.jit(lambda key, population: problem.eval(key, population, state)[0])

    def run_rollout() -> float:
        mean_returns = np.asarray(compute_mean_returns(key, population), float)
        return float(np.rint(mean_returns * workload.episode_count).sum())  # CartPole's reward is 1 per step.

    return run_rollout


def make_evosax_cma(
    member_count: int, mean: np.ndarray, sigma: float, generation_count: int
) -> TimedFunction:
    """Returns evosax's CMA-ES on the sphere function, with all generations in one compiled call."""
    algorithm = CMA_ES(member_count, mean, metrics_fn=lambda *_: {})
    params = algorithm.default_params.replace(std_init=sigma)
    state = algorithm.init(jax.random.key(SEED), mean, params)

    def step(_: Array, state: Any) -> Any:
        key = jax.random.fold_in(jax.random.key(SEED), state.generation_counter)
        population, state = algorithm.ask(key, state, params)
        return algorithm.tell(key, population, jnp.square(population).sum(axis=1), state, params)[0]

    advance = jax.jit(lambda state: lax.fori_loop(0, generation_count, step, state))

    def run_generations() -> float:
        jax.block_until_ready(advance(state))
        return generation_count

    return run_generations


def make_pycma(member_count: int, mean: np.ndarray, sigma: float, generation_count: int) -> TimedFunction:
    """Returns pycma on the sphere function. Its state persists, because it defers the eigendecomposition."""
    import cma

    strategy = cma.CMAEvolutionStrategy(mean, sigma, {"popsize": member_count, "seed": 1, "verbose": -9})

    def run_generations() -> float:
        for _ in range(generation_count):
            population = strategy.ask()
            strategy.tell(population, np.square(population).sum(axis=1).tolist())
        return generation_count

    return run_generations
