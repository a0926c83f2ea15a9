"""Summaries and trajectories, against episodes that are stepped one at a time."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import popjax
from popjax import Summary
from popjax.policies import Linear
from popjax.utils.summary_specs import describe_summaries, parse_summaries
from popjax_envs import CartPole

REDUCERS = {"final": lambda x: x[-1], "sum": sum, "mean": np.mean, "min": min, "max": max}
WEIGHTS = np.random.default_rng(0).standard_normal((3, 10), np.float32)
PARAMS = CartPole().default_params.replace(max_steps_in_episode=30)
COMMON_SUMMARIES = {name: f"{name}:observation[2]" for name in REDUCERS} | {
    "velocities": Summary(lambda step: abs(step.observation[1:4]), "max"),
    "pushes": "sum:action",
    "rewards": "sum:reward",
}
SUMMARIES = COMMON_SUMMARIES | {"x": "final:state.x"}


def evaluate(summaries=SUMMARIES, **keywords):
    return popjax.evaluate(CartPole(), Linear(), WEIGHTS, 2, params=PARAMS, summaries=summaries, **keywords)


def check_summaries(scores, trajectories):
    summaries, trajectories = jax.device_get((scores.summaries, trajectories))
    assert len(np.unique(scores.steps)) > 1
    for index, step_count in np.ndenumerate(scores.steps):
        observations = trajectories.observations[index][1 : step_count + 1]
        expected = {name: reduce(observations[:, 2]) for name, reduce in REDUCERS.items()}
        expected |= {"velocities": abs(observations[:, 1:4]).max(axis=0), "x": observations[-1, 0]}
        expected |= {"pushes": trajectories.actions[index].sum(), "rewards": step_count}
        for name, values in summaries.items():
            np.testing.assert_allclose(values[index], expected[name], atol=1e-4, err_msg=name)


@pytest.fixture(scope="module")
def recording():
    return jax.device_get(evaluate(trajectories=True))


def test_trajectories_follow_gymnasium_dynamics(recording):
    scores, trajectories = recording
    assert trajectories.observations.shape == (3, 2, 31, 4)
    np.testing.assert_array_equal(trajectories.rewards.sum(axis=-1), scores.returns)
    np.testing.assert_array_equal(trajectories.states.theta, trajectories.observations[..., 2])
    env = gymnasium.make("CartPole-v1").unwrapped
    for index, step_count in np.ndenumerate(scores.steps):
        env.reset()
        observations = trajectories.observations[index]
        env.state = observations[0].astype(float)
        expected = [env.step(int(action))[0] for action in trajectories.actions[index][:step_count]]
        np.testing.assert_allclose(observations[1 : step_count + 1], expected, atol=1e-3)
        assert (observations[step_count:] == observations[step_count]).all()
    check_summaries(scores, trajectories)


@pytest.mark.parametrize("backend", ["cpu-kernel", "xla", "gpu-kernel"])
def test_summaries_match_trajectories(recording, backend):
    scores = evaluate(backend=backend, device="cpu")
    assert scores.summaries.keys() == SUMMARIES.keys()
    check_summaries(scores, recording[1])


def test_host_summaries_match_trajectories():
    simulator = popjax.Simulator("CartPole-v1", {"max_episode_steps": 30})
    scores, trajectories = popjax.evaluate(
        simulator, Linear(), WEIGHTS, 2, summaries=COMMON_SUMMARIES, trajectories=True
    )
    assert trajectories.observations.shape == (3, 2, 31, 4)
    check_summaries(scores, trajectories)
    with pytest.raises(ValueError, match="observation and info only"):
        popjax.evaluate(simulator, Linear(), WEIGHTS, summaries="final:state.x")


@pytest.mark.slow
def test_summaries_keep_batch_axes_first():
    summaries = jax.vmap(lambda seed: evaluate(seed=seed))(jnp.arange(5)).summaries
    assert summaries["velocities"].shape == (5, 3, 2, 3)
    np.testing.assert_allclose(summaries["velocities"][0], evaluate().summaries["velocities"], atol=1e-4)


@pytest.mark.slow
def test_changed_closure_is_traced_again():
    scale = [1.0]
    summaries = Summary(lambda step: scale[0] * step.reward, "sum")
    first, scale[0] = evaluate(summaries).summaries["value"], 2.0
    np.testing.assert_array_equal(evaluate(summaries).summaries["value"], 2 * first)


@pytest.mark.parametrize(
    ("summaries", "message"),
    [
        ("final:state.thetta", "did you mean 'theta'"),
        ("final:observation[4]", "has 4 elements"),
        ("final:info.height", "has no field 'height'"),
        ("final:state", "has the fields"),
        ("median:reward", "unknown reduction 'median'"),
        ("observation[0]", "REDUCTION:PATH"),
        ("final:obs[0]", "unknown start of a path"),
        ("a=sum:reward, a=max:reward", "used twice"),
        ("sum:reward in 1..0", "low < high"),
        (3, "expected a function"),
    ],
)
def test_rejects_invalid_summaries(summaries, message):
    with pytest.raises(ValueError, match=f"summaries: .*{message}"):
        evaluate(summaries)


def test_rejects_trajectories_beyond_memory():
    with pytest.raises(MemoryError, match="fewer members or episodes"):
        popjax.evaluate(CartPole(), Linear(), WEIGHTS, 10**7, trajectories=True)


def test_canonical_text_round_trips():
    text = describe_summaries(["MAX: state.legs[0].angle", "x = final:observation[-2:] in -1 .. 1e-3"])
    assert text == "max_state_legs_0_angle=max:state.legs[0].angle, x=final:observation[-2:] in -1.0..0.001"
    assert describe_summaries(parse_summaries(text)) == text
    assert describe_summaries(COMMON_SUMMARIES) == "custom"
