"""The Jumanji adapter, against the library itself."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import jumanji
import numpy as np
import pytest
from jumanji import wrappers
from jumanji.environments.packing.knapsack.generator import RandomGenerator

import popjax
from popjax.envs.jumanji.adapter import DOWNLOADING_IDS
from popjax.envs.resolution import describe_env, find_adapter, resolve_env
from popjax.envs.vmapped import get_step_types
from popjax.policies import PerAction
from tests.envs import library_loops

KNAPSACK = "jumanji:Knapsack-v1"
SMALL_KNAPSACK = {"num_items": 10, "total_budget": 2.0}


class ValueDensity(nn.Module):
    """Packs the item with the most value for its weight, and leaves the mask to popjax."""

    @nn.compact
    def __call__(self, observation):
        return observation.values / observation.weights + self.param("offset", nn.initializers.zeros, ())


@pytest.mark.parametrize(
    ("env_id", "module"),
    [
        ("Knapsack-v1", ValueDensity()),
        ("Minesweeper-v0", None),
        pytest.param("Connector-v3", None, marks=pytest.mark.slow),
        pytest.param("MultiCVRP-v0", None, marks=pytest.mark.slow),
    ],
)
def test_episode_equals_plain_loop_and_is_legal(tmp_path, env_id, module):
    policy, task = library_loops.make_random_policy(f"jumanji:{env_id}", tmp_path, module)
    env, rewards = jumanji.make(env_id), []
    state, timestep = jax.jit(env.reset)(next(library_loops.iterate_keys(task)))
    step = jax.jit(env.step)
    while not timestep.last():
        action, mask = policy.act(timestep.observation), np.asarray(timestep.observation.action_mask)
        is_joint = env_id == "Minesweeper-v0"
        assert (
            mask[tuple(action)] if is_joint else np.take_along_axis(mask, np.expand_dims(action, -1), -1)
        ).all()
        state, timestep = step(state, action)
        rewards.append(float(np.sum(timestep.reward)))
    assert library_loops.score_first_episode(policy, task) == pytest.approx(
        (sum(rewards), len(rewards)), rel=1e-5
    )


def test_per_action_network_is_equivariant_to_the_order_of_items(tmp_path):
    policy, task = library_loops.make_random_policy(KNAPSACK, tmp_path, policy="per-action", bias=False)
    observation = jax.jit(jumanji.make("Knapsack-v1").reset)(next(library_loops.iterate_keys(task)))[
        1
    ].observation
    assert policy.network == PerAction(bias=False)
    assert policy.act(jax.tree.map(np.flip, observation)) == 49 - policy.act(observation)
    assert task.adapter.infer_settings(KNAPSACK, None, None)["policy"] == "per-action"


def test_object_is_described_by_its_id_and_options():
    env = jumanji.make("Knapsack-v1", generator=RandomGenerator(**SMALL_KNAPSACK))
    settings = describe_env(wrappers.VmapAutoResetWrapper(env))
    assert (settings["env"], settings["env_options"]) == (KNAPSACK, SMALL_KNAPSACK)


def test_batching_wrapper_is_removed_from_inside_another():
    env = wrappers.MultiToSingleWrapper(wrappers.VmapWrapper(jumanji.make("Knapsack-v1")))
    assert resolve_env(env).env.space_spec.output_size == 50
    assert isinstance(env._env, wrappers.VmapWrapper)


def test_unknown_option_lists_the_known_ones():
    with pytest.raises(ValueError, match=r"(?s)item_count.*num_items"):
        find_adapter(KNAPSACK).resolve(KNAPSACK, None, {"item_count": 3}, 2)


def test_renderer_draws_with_the_viewer(tmp_path):
    image = library_loops.draw_first_state(library_loops.make_random_policy(KNAPSACK, tmp_path)[1])
    assert image.shape[:2] == (500, 500)
    assert image.std() > 0


@pytest.mark.slow
@pytest.mark.parametrize("env_id", sorted(jumanji.registered_environments() - {*DOWNLOADING_IDS}))
def test_every_id_steps_and_applies_its_mask(env_id):
    env, params = resolve_env(jumanji.make(env_id))
    transition = jax.eval_shape(env.step_lane, params, *get_step_types(env, params))
    assert (transition.reward.shape, transition.reward.dtype) == ((), jnp.float32)
    assert (env.codec.get_mask_start() is not None) == ("action_mask" in env.codec.observation.keys)


@pytest.mark.slow
def test_run_learns_resumes_and_replays(tmp_path):
    popjax.train(KNAPSACK, env_options=SMALL_KNAPSACK, generations=16, out=tmp_path, progress=False)
    run = popjax.resume(tmp_path, generations=48, progress=False)
    greedy = popjax.evaluate(
        run.policy.make_task().get_training_env(0), ValueDensity(), np.zeros((1, 1)), episodes=100
    )
    assert run.result.mean > 0.95 * greedy.returns.mean()
    run.replay(tmp_path / "replay.gif")
    assert (tmp_path / "replay.gif").stat().st_size
