"""The script that a user of evosax and gymnax would write to solve CartPole.

Usage: evosax_script.py MEMBER_COUNT EPISODE_COUNT HIDDEN_SIZE SIGMA SEED
"""

import math
import sys
from typing import Any

import jax
import jax.numpy as jnp
from evosax.algorithms import CMA_ES
from evosax.problems import MLP, GymnaxProblem

SOLVED_SCORE, TEST_EPISODE_COUNT, MAX_GENERATIONS = 500, 100, 1000


def solve_cartpole(member_count: int, episode_count: int, hidden_size: int, sigma: float, seed: int) -> None:
    """Trains until a generation's best member reaches `SOLVED_SCORE` on all test episodes."""
    policy = MLP((hidden_size, 2), output_fn=lambda outputs, key: jnp.argmax(outputs))
    problem = GymnaxProblem("CartPole-v1", policy, num_rollouts=episode_count, use_normalize_obs=False)
    key = jax.random.key(seed)
    solution, problem_state = problem.sample(key), problem.init(key)
    algorithm = CMA_ES(member_count, solution)
    params = algorithm.default_params.replace(std_init=sigma)

    @jax.jit
    def step(key: jax.Array, state: Any, problem_state: Any) -> tuple[Any, jax.Array]:
        ask_key, eval_key, tell_key = jax.random.split(jax.random.fold_in(key, state.generation_counter), 3)
        population, state = algorithm.ask(ask_key, state, params)
        fitness = problem.eval(eval_key, population, problem_state)[0]
        state, _ = algorithm.tell(tell_key, population, -fitness, state, params)
        best_member = jax.tree.map(lambda leaf: leaf[fitness.argmax()][None], population)
        test_keys = jax.random.split(key, math.ceil(TEST_EPISODE_COUNT / episode_count))
        return state, jax.vmap(lambda key: problem.eval(key, best_member, problem_state)[0])(test_keys).min()

    # Without weak types in the initial state, `step` compiles only once.
    state = jax.tree.map(lambda leaf: leaf.astype(leaf.dtype), algorithm.init(key, solution, params))
    for _ in range(MAX_GENERATIONS):
        state, score = step(key, state, problem_state)
        if float(score) > SOLVED_SCORE - 0.5 / episode_count:
            return
    sys.exit(f"CartPole was not solved in {MAX_GENERATIONS} generations")


if __name__ == "__main__":
    member_count, episode_count, hidden_size, sigma, seed = sys.argv[1:]
    solve_cartpole(int(member_count), int(episode_count), int(hidden_size), float(sigma), int(seed))
