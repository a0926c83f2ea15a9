"""`randomize`: params that are drawn for each episode."""

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

import popjax
import popjax_envs
from popjax.envs.randomization import randomize_env
from popjax.envs.resolution import resolve_env
from popjax.policies import MLP, Linear
from popjax.policies.factory import make_env_actor
from popjax.rollout.sampling import sample_evaluation_episodes, sample_training_episodes
from popjax.rollout.spec import ResolvedEnv
from popjax.utils.setting_types import parse_ranges
from tests.envs.test_params import PARAMS

CARTPOLE = resolve_env(popjax_envs.CartPole(max_steps=100))
ENVS = {
    "cartpole": (lambda: popjax_envs.CartPole(max_steps=100), {"length": (0.1, 2), "x_threshold": (0.1, 1)}),
    "gymnax": (lambda: gymnax.make("CartPole-v1"), {"masscart": (0.2, 9), "length": (0.1, 2)}),
    "lander": (lambda: popjax_envs.LunarLander(), {"gravity": (-12, -2), "friction": (0, 1)}),
    "mario": (
        lambda: popjax_envs.Mario(difficulty=5, seeds=range(1, 5), max_steps=200),
        {"start_mode": (0, 2)},
    ),
}
QUICK_CASES = ("cartpole", "cpu-kernel"), ("cartpole", "gpu-kernel"), ("gymnax", "xla")


def sample_params(resolved_env, count):
    keys = jax.random.split(jax.random.key(0), count)
    return jax.jit(jax.vmap(resolved_env.env.sample_params, (0, None)))(keys, resolved_env.params)


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        pytest.param(name, backend, marks=() if (name, backend) in QUICK_CASES else pytest.mark.slow)
        for name in ENVS
        for backend in ("cpu-kernel", "gpu-kernel", "xla")
    ],
)
def test_each_episode_equals_a_nominal_one_with_its_draws(name, backend):
    make_env, ranges = ENVS[name]
    nominal = resolve_env(make_env())
    randomized, network, options = (
        randomize_env(nominal, ranges),
        Linear(),
        {"backend": backend, "device": "cpu"},
    )
    shape = 6, make_env_actor(network, nominal.env).weight_count
    weights = np.random.default_rng(0).standard_normal(shape, np.float32)
    actual = popjax.evaluate(randomized, network, weights, 4, **options).returns

    expected = []
    for index in range(4):
        params = randomized.env.sample_params(jax.random.fold_in(jax.random.key(0), index), nominal.params)
        expected.append(popjax.evaluate(nominal, network, weights, 4, params=params, **options).returns)
    np.testing.assert_allclose(actual, np.einsum("eme->me", expected), rtol=1e-3)
    assert name == "mario" or not np.allclose(actual, expected[0])


def test_draws_are_uniform_and_independent():
    ranges = (
        "scale=0.25..1, count=2..4, is_slippery=false..true, arm.mass=[[0, 10], [1, 20]], gravity[2]=-3:-1"
    )
    params = sample_params(randomize_env(ResolvedEnv(CARTPOLE.env, PARAMS), ranges), 2000)
    columns = params.scale, *params.links["arm"].mass.T, params.gravity[2]
    for values, (low, high) in zip(columns, [(0.25, 1), (0, 1), (10, 20), (-3, -1)], strict=True):
        assert scipy.stats.kstest(values, scipy.stats.uniform(low, high - low).cdf).pvalue > 0.001
    assert abs(np.corrcoef(columns) - np.eye(4)).max() < 0.1
    assert (set(params.count.tolist()), set(params.is_slippery.tolist())) == ({2, 3, 4}, {False, True})
    assert np.all(params.links["leg"].mass == 1)


def test_derived_fields_follow_a_jitted_function():
    @jax.jit
    def randomize(key, params):
        return params.replace(masscart=1 + jax.random.exponential(key))

    randomized = randomize_env(resolve_env(gymnax.make("CartPole-v1")), randomize)
    params = sample_params(randomized, 8)
    np.testing.assert_allclose(params.total_mass, params.masscart + 0.1, rtol=1e-6)
    assert len(randomized.env.leaf_indices) == 2


def test_repeats_of_a_fixed_level_get_their_own_draws():
    env, params = randomize_env(
        resolve_env(popjax_envs.Mario(difficulty=0, seeds=[1])), {"start_mode": (0, 2)}
    )
    key = jax.random.key(0)
    for sample in (
        lambda: sample_evaluation_episodes(env, key, params, 32),
        lambda: sample_training_episodes(env, params, key, 32, 0, 1, without_replacement=False),
    ):
        assert set(jax.jit(sample)().start.draws[0].tolist()) == {0, 1, 2}


@pytest.mark.parametrize("text", ["length=0.5..2", "length=.5:2", "length=[0.5, 2]", " length = (0.5,2) "])
def test_range_is_parsed(text):
    assert parse_ranges(f"{text},tau=-1..1") == {"length": [0.5, 2], "tau": [-1, 1]}


@pytest.mark.parametrize(
    ("randomize", "message"),
    [
        ({"lenght": (1, 2)}, "did you mean 'length'"),
        ({"length": 1}, "expected a range"),
        ({"length": (2, 1)}, "low <= high"),
        ({"gravity": (1, np.inf)}, "finite bounds"),
        ({"length": (-1, 1)}, "length must be positive"),
        ({"max_steps_in_episode": (1, 9)}, "set max_steps"),
        ([1, 2], "must map names"),
        (lambda key, params: params, "unchanged"),
        (lambda key, params: {"length": 1.0}, "same structure"),
        (lambda key, params: params.replace(length=jnp.ones(2)), r"length the shape \(2,\), expected \(\)"),
    ],
)
def test_invalid_randomize_is_rejected(randomize, message):
    with pytest.raises(ValueError, match=message):
        popjax.Trainer(CARTPOLE, MLP(), randomize=randomize)


def test_host_environment_is_rejected(tmp_path):
    with pytest.raises(ValueError, match="runs on the host"):
        popjax.train("gymnasium:CartPole-v1", randomize="length=1..2", out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
