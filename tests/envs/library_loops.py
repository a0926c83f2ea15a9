"""Compares popjax's episodes with a plain loop over a library's own functions."""

import jax
import numpy as np

import popjax
from popjax.config.resolution import resolve_settings
from popjax.envs.resolution import make_task
from popjax.evaluation.policy import Policy, make_wrapped_network
from popjax.policies.factory import make_env_actor


def make_random_policy(name, directory, module=None, **settings):
    """Returns a policy with random weights as its file gives it, and its task."""
    settings = resolve_settings({"env": name, "policy": "custom" if module else "linear", **settings})
    task, network = make_task(settings), make_wrapped_network(settings, module)
    actor = make_env_actor(network, task.env)
    weights = np.random.default_rng(0).standard_normal(actor.weight_count)
    Policy(settings, network, actor, weights, task.codec).save(path := directory / "policy.safetensors")
    return popjax.load(path, module), task


def score_first_episode(policy, task):
    """Returns the return and the length of the first test episode."""
    scores = popjax.evaluate(
        task.get_training_env(0), policy.network, policy.weights[None], episodes=1, seed=0
    )
    return scores.returns.item(), scores.steps.item()


def iterate_keys(task):
    """Yields the keys of the first test episode: that of its reset, and then that of each step."""
    yield (key := task.get_replay_episode(1).seeds.start)
    for time in range(10_000):
        yield jax.random.fold_in(key, ~np.int32(time))


def draw_first_state(task):
    """Returns the renderer's image of the first test episode's initial state."""
    env, params = task.get_training_env(0)
    state = jax.device_get(jax.jit(env.init_state)(next(iterate_keys(task)), params).inner)
    (image,) = task.adapter.make_renderer(env).draw_states(env.snapshot.value, iter([state]), params)
    return image
