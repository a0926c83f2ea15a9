"""Rollouts through the GPU kernel, on the host and on any GPU, against the CPU back ends."""

import dataclasses
import functools

import flax.linen as nn
import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import popjax
import popjax_envs
from bench.kernels import ARCHITECTURES, assemble_ptx, generate_episode_ptx
from popjax.backends.gpu_kernel import cuda
from popjax.backends.gpu_kernel.episode import get_episode_kernel
from popjax.backends.selection import plan_rollout
from popjax.envs.resolution import resolve_env
from popjax.policies import GRU, MLP, SRN, Linear, Normalized, Sampled
from popjax.policies.factory import make_env_actor
from popjax.rollout.population_reader import PopulationReader
from popjax.rollout.sampling import sample_evaluation_episodes
from popjax.rollout.spec import MOMENTS_KEY, RolloutSpec
from popjax.strategies import CMAES, DeepGA, MuPlusLambda, OpenES, SepCMAES
from tests.backends.kernels import DEVICES, count_kernel_calls
from tests.runs import assert_same_run

pytestmark = pytest.mark.optimized

CARTPOLE = popjax_envs.CartPole(max_steps=120)
HOST = {"backend": "gpu-kernel", "device": "cpu"}
GYMNAX_IDS = [name for name in gymnax.registered_envs if name not in ("MNISTBandit-bsuite", "Pong-misc")]
QUICK_GYMNAX_IDS = "Pendulum-v1", "Breakout-MinAtar"
NETWORKS = {
    "linear": Linear(),
    "mlp": MLP(),
    "wide": MLP((40, 24)),
    "sampled gru": Sampled(GRU((4,))),
    "linen": nn.Sequential([nn.Dense(6), nn.LayerNorm(), nn.gelu, nn.Dense(2), nn.softmax]),
    "nnx": nnx.Linear(4, 2, rngs=nnx.Rngs(0)),
}
SLOW_NETWORKS = "linear", "nnx"


def make_weights(env, network, member_count):
    weight_count = make_env_actor(network, resolve_env(env).env).weight_count
    return np.random.default_rng(0).standard_normal((member_count, weight_count), np.float32)


def compute_agreement(env, network, device):
    """Returns the fraction of scores that match the CPU's. Different rounding can change a trajectory."""
    weights = make_weights(env, network, 9)
    actual = popjax.evaluate(env, network, weights, 7, backend="gpu-kernel", device=device)
    actual, expected = jax.device_get((actual, popjax.evaluate(env, network, weights, 7, device="cpu")))
    return np.mean(
        (actual.steps == expected.steps) & np.isclose(actual.returns, expected.returns, 1e-3, 1e-3)
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] if name in SLOW_NETWORKS else []) for name in NETWORKS],
)
def test_network_scores_match_cpu(name, device):
    assert compute_agreement(CARTPOLE, NETWORKS[name], device) == 1


@pytest.mark.parametrize("device", DEVICES)
def test_lander_scores_match_cpu(device):
    assert compute_agreement(popjax_envs.LunarLander(), MLP(), device) > 0.95


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[] if name in QUICK_GYMNAX_IDS else [pytest.mark.slow]) for name in GYMNAX_IDS],
)
def test_gymnax_scores_match_cpu(name, device):
    assert compute_agreement(gymnax.make(name)[0], MLP(), device) > 0.9


@pytest.mark.parametrize(("is_shared", "group_size"), [(True, None), (False, 4)])
def test_devices_groups_and_skipped_episodes_do_not_change_scores(is_shared, group_size):
    env, params = resolve_env(CARTPOLE)
    spec = RolloutSpec(
        env, make_env_actor(Normalized(Sampled(SRN((3,)))), env), stall_timeout_steps=30, tracks_moments=True
    )
    episodes = sample_evaluation_episodes(env, jax.random.key(0), params, 5 if is_shared else 5 * 11)
    weights = abs(make_weights(CARTPOLE, Normalized(SRN((3,))), 11))

    def run_backend(backend, episode_limit, **changes):
        rollout = plan_rollout(spec, params, 11, 5, "cpu", backend)
        rollout = dataclasses.replace(rollout, **changes)
        scores = popjax.jit(functools.partial(rollout, reader=PopulationReader(shared_episodes=is_shared)))(
            params, weights, episodes, episode_limit=episode_limit
        )
        return jax.tree.map(lambda x: np.asarray(x)[..., :3], scores)

    actual, expected = run_backend("gpu-kernel", 3, group_size=group_size), run_backend("cpu-kernel", 5)
    np.testing.assert_array_equal(actual.returns, expected.returns)
    np.testing.assert_allclose(actual.info[MOMENTS_KEY], expected.info[MOMENTS_KEY], rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("device", DEVICES)
def test_non_finite_weight_fails_only_its_member(device):
    weights = make_weights(CARTPOLE, MLP(), 9)
    weights[2, -1] = np.nan
    returns = popjax.evaluate(CARTPOLE, MLP(), weights, 7, backend="gpu-kernel", device=device).returns
    np.testing.assert_array_equal(np.isnan(returns).mean(axis=1), np.arange(9) == 2)


@pytest.mark.parametrize(
    "strategy_class",
    [OpenES, DeepGA, *(pytest.param(cls, marks=pytest.mark.slow) for cls in (SepCMAES, MuPlusLambda))],
)
def test_strategy_fitness_matches_cpu(strategy_class):
    trainers = [
        popjax.Trainer(CARTPOLE, strategy=strategy_class(16), episodes=2, **options) for options in (HOST, {})
    ]
    actual, expected = (popjax.jit(t.step)(t.init(jax.random.key(0)))[1].fitness for t in trainers)
    np.testing.assert_array_equal(actual, expected)


def test_training_run_matches_cpu_kernel_and_reports_backend(tmp_path):
    settings = {"generations": 4, "population": 16, "episodes": 2, "validate_every": 2, "progress": False}
    run = popjax.train("cartpole", out=tmp_path / "kernel", **settings, **HOST)
    reference = popjax.train("cartpole", out=tmp_path / "cpu", device="cpu", **settings)
    assert_same_run(run.folder, reference.folder)
    assert run.result == reference.result
    assert (run.backend, reference.backend.name) == (("gpu-kernel", "cpu", "requested"), "cpu-kernel")


def test_vmapped_runs_share_one_launch_and_equal_single_runs():
    def run_generation(key, sigma, length):
        trainer = popjax.Trainer(CARTPOLE, strategy=CMAES(16, sigma), episodes=2, **HOST)
        return trainer.step(trainer.init(key), trainer.params.replace(length=length))[1].fitness

    arguments = jax.random.split(jax.random.key(0), 3), jnp.array([0.1, 1, 3]), jnp.array([0.5, 0.1, 2])
    batched, single = popjax.jit(jax.vmap(run_generation)), popjax.jit(run_generation)
    np.testing.assert_array_equal(batched(*arguments), [single(*row) for row in zip(*arguments, strict=True)])
    text = batched.trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
    assert count_kernel_calls(text) == 1
    # These are the returns of all three runs, on one or two devices.
    assert "tensor<96xf32>" in text or "tensor<48xf32>" in text


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_ptxas_compiles_the_small_kernels_without_spills(architecture):
    for env in CARTPOLE, popjax_envs.LunarLander():
        assert assemble_ptx(generate_episode_ptx(env, MLP()), architecture)[1:] == (0, 0)
    assert (
        assemble_ptx(generate_episode_ptx(gymnax.make("Pendulum-v1")[0], MLP()), architecture).spilled_bytes
        == 0
    )


def test_ptx_is_cached_on_disk_and_corrupt_entry_is_replaced(tmp_path, monkeypatch):
    env, params = resolve_env(CARTPOLE)
    kernel = get_episode_kernel(RolloutSpec(env, make_env_actor(MLP(), env)), params)
    get_ptx = cuda.get_ptx.__wrapped__
    monkeypatch.setattr(cuda, "_get_cache_directory", lambda: tmp_path)
    ptx = get_ptx(kernel, 80)
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(entry.read_bytes()[:100])
    assert get_ptx(kernel, 80) == ptx
    monkeypatch.setattr(cuda, "generate_ptx", None)
    assert get_ptx(kernel, 80) == ptx
