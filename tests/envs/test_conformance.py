"""The contract of every registered environment adapter, including those from entry points."""

import functools

import jax
import pytest

from popjax.config.resolution import resolve_settings
from popjax.envs.registry import ENVS
from popjax.envs.resolution import describe_env, find_adapter, make_task
from popjax.policies import Linear
from popjax.policies.factory import make_env_actor
from popjax.rollout.sampling import sample_evaluation_episodes
from popjax_envs.base import BatchedEnv
from popjax_envs.lane_ops import LaneOps

MAX_STEPS = 7
SMALL_MARIO = {"level_seeds": [1], "difficulty": 0}
CHEAP_IDS = {
    "brax:": "fast",
    "playground:": "PendulumSwingup",
    "jumanji:": "Knapsack-v1",
    "pgx:": "2048",
    "craftax:": "Craftax-Classic-Symbolic-v1",
}

pytestmark = pytest.mark.parametrize("entry", list(ENVS), ids=ENVS.names)


def get_example_name(entry):
    """Returns the entry's name, or for a library an environment that is quick to trace."""
    if not entry.prefix:
        return entry.name
    env_ids = find_adapter(entry.name).list_ids()
    default_id = "CartPole-v1" if "CartPole-v1" in env_ids else env_ids[0]
    return entry.prefix + CHEAP_IDS.get(entry.prefix, default_id)


@functools.cache
def make_example_task(entry):
    options = {name: value for name, value in SMALL_MARIO.items() if name in entry.options.model_fields}
    return make_task(resolve_settings({"env": get_example_name(entry), "max_steps": MAX_STEPS, **options}))


def test_entry_has_summary(entry):
    assert entry.summary


def test_name_is_accepted_in_any_letter_case(entry):
    name = get_example_name(entry)
    assert describe_env(name.upper()) == {"env": name}


def test_unknown_id_is_refused(entry):
    with pytest.raises(ValueError, match="no-such-env"):
        describe_env(f"{entry.prefix}no-such-env")


def test_unrelated_object_is_not_accepted(entry):
    assert not find_adapter(entry.name).accepts(object())


def test_max_steps_limits_episodes(entry):
    env, params = make_example_task(entry).get_training_env(0)
    assert env.get_step_limit(params) == MAX_STEPS


def test_validation_and_test_episodes_differ(entry):
    task = make_example_task(entry)
    validation_set, test_set = task.get_validation_set(), task.get_test_set(3)
    assert test_set.episode_count == 3 <= test_set.padded_count
    assert validation_set.seed != test_set.seed or validation_set.resolved_env is not test_set.resolved_env


def test_step_keeps_state_types(entry):
    env, params = make_example_task(entry).get_training_env(0)
    actor = make_env_actor(Linear(), env)
    assert (actor.input_size, actor.output_size) == env.space_spec[:2]
    if not isinstance(env, BatchedEnv):
        return

    def run_step(params, weights):
        episodes = sample_evaluation_episodes(env, jax.random.key(0), params, 1)
        start, action_seed = jax.tree.map(lambda values: values[0], episodes)
        state = env.init_state(start, params)
        observation = env.observe(LaneOps(), state, params)
        output = actor.act(actor.unpack_weights(weights), actor.init_actor_state(action_seed), observation)
        return state, env.step(LaneOps(), state, output.action, params)

    weights = jax.ShapeDtypeStruct((actor.weight_count,), "float32")
    state, transition = jax.eval_shape(run_step, params, weights)
    assert describe_types(transition.state) == describe_types(state)
    assert describe_types((transition.reward, transition.terminated)) == [((), "float32"), ((), "bool")]
    assert set(transition.info) >= set(env.info_names)


def describe_types(tree):
    return [(leaf.shape, str(leaf.dtype)) for leaf in jax.tree.leaves(tree)]
