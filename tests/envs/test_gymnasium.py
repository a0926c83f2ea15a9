"""Compares the host back end with plain Gymnasium loops, on real environments."""

import subprocess
import sys
import time
from pathlib import Path

import gymnasium
import jax
import numpy as np
import psutil
import pytest
from gymnasium import spaces, wrappers
from PIL import Image

import popjax
from popjax.backends.host.backend import record_episode
from popjax.backends.host.worker_pool import keep_worker_pool
from popjax.envs.gymnasium.simulator import STATELESS_RESET_MODULES, SimulatorParams
from popjax.policies import MLP, Conv, NetworkActor
from popjax.policies.factory import make_env_actor
from popjax.rollout.sampling import sample_evaluation_episodes
from popjax.rollout.spec import EpisodeSeeds, RolloutSpec
from popjax.training.context import resolve_arguments
from tests import toy_simulators
from tests.runs import assert_same_run
from tests.toy_simulators import ConfigurableRewardEnv, EchoEnv, GlobalRngEnv

ROOT = Path(__file__).parents[2]
SHORT_EVALUATION = {"progress": False, "validation_episodes": 2, "test_episodes": 3}
FAULTY_ENV_NAME = "gymnasium:tests.toy_simulators:Faulty-v0"


@pytest.fixture(scope="class")
def shared_worker_pool():
    with keep_worker_pool():
        yield


def sample_seeds(simulator, episode_count):
    return sample_evaluation_episodes(simulator, jax.random.key(0), None, episode_count).start.tolist()


def compute_reference_return(env, act, seed, max_steps=10**6):
    observation, total = env.reset(seed=seed)[0], 0.0
    for _ in range(max_steps):
        observation, reward, terminated, truncated, _ = env.step(act(observation))
        total += reward
        if terminated or truncated:
            break
    return total


def make_reference_atari(name):
    return wrappers.FrameStackObservation(wrappers.AtariPreprocessing(gymnasium.make(name, frameskip=1)), 4)


def find_workers(process):
    return [child for child in process.children(recursive=True) if "LokyProcess" in " ".join(child.cmdline())]


@pytest.mark.usefixtures("shared_worker_pool")
class TestWithSharedWorkerPool:
    def test_lunar_lander_returns_match_reference_loop(self):
        weights = np.random.default_rng(0).standard_normal((9, 32), np.float32)
        simulator, env = popjax.Simulator("lunarlander-v3"), gymnasium.make("LunarLander-v3")
        scores = popjax.evaluate(simulator, MLP((), bias=False), weights, episodes=4)
        expected = [
            [
                compute_reference_return(env, lambda x, k=kernel: (x @ k).argmax(), seed)
                for seed in sample_seeds(simulator, 4)
            ]
            for kernel in weights.reshape(9, 8, 4)
        ]
        np.testing.assert_allclose(scores.returns, expected, rtol=1e-6)

    def test_atari_run_counts_emulator_frames_and_reports_unclipped_returns(self, tmp_path):
        run = popjax.train(
            config=ROOT / "configs/frostbite.toml",
            out=tmp_path,
            **SHORT_EVALUATION
            | {"population": 6, "generations": 1, "max_steps": 60, "hidden": 8, "channels": "4,4"},
        )
        assert run.history[["steps", "frames"]].values.tolist() == [[6 * 60, 6 * 60 * 4]]
        policy, simulator = popjax.load(tmp_path), popjax.Simulator("ALE/Frostbite-v5")
        env = make_reference_atari("ALE/Frostbite-v5")
        returns = [compute_reference_return(env, policy, seed, 60) for seed in sample_seeds(simulator, 3)]
        assert run.result.mean == pytest.approx(np.mean(returns))
        assert popjax.replay(run, level=2).score == returns[1]

    def test_linear_policy_accepts_rgb_screen(self, tmp_path):
        settings = {"population": 4, "generations": 1, "max_steps": 120, "init_scale": 1}
        run = popjax.train(
            config=ROOT / "configs/space-invaders.toml", out=tmp_path, **SHORT_EVALUATION | settings
        )
        (kernel,), env = run.policy.arrays.values(), gymnasium.make("ALE/SpaceInvaders-v5")
        screen = env.reset(seed=0)[0]
        assert kernel.shape == (210 * 160 * 3, 6)
        assert run.policy(screen) == (screen.ravel() / 255 @ kernel).argmax()

    def test_car_racing_trains_and_replays(self, tmp_path):
        settings = {"population": 4, "generations": 1, "max_steps": 8, "test_episodes": 1}
        run = popjax.train(
            config=ROOT / "configs/car-racing.toml", out=tmp_path, **SHORT_EVALUATION | settings
        )
        (seed,) = sample_seeds(popjax.Simulator("CarRacing-v3"), 1)
        assert run.result.mean == pytest.approx(
            compute_reference_return(gymnasium.make("CarRacing-v3"), run.policy, seed, 8)
        )
        assert run.replay(tmp_path / "car.gif", level=1).score == pytest.approx(run.result.mean)
        assert Image.open(tmp_path / "car.gif").n_frames > 1

    def test_env_object_with_nested_spaces_trains_and_resumes(self, tmp_path):
        env = wrappers.TimeLimit(EchoEnv(), 12)
        popjax.train(env, out=tmp_path, policy="linear", population=24, generations=5, **SHORT_EVALUATION)
        run = popjax.resume(tmp_path, env=env, generations=20, progress=False)
        assert compute_reference_return(env, popjax.load(tmp_path), seed=5) >= 11
        assert run.history.frames.iloc[0] == 24 * 4 * 12
        with pytest.raises(ValueError, match="not the object"):
            popjax.resume(tmp_path, env=wrappers.TransformReward(env, lambda r: r + 1), generations=26)

    def test_negative_atari_rewards_restart_stall_timeout(self):
        simulator = popjax.Simulator("Skiing", {"obs_type": "ram"})
        assert simulator.name == "ALE/Skiing-v5"
        spec = RolloutSpec(simulator, make_env_actor(MLP((), bias=False), simulator), stall_timeout_steps=5)
        result = record_episode(spec, SimulatorParams(30), np.zeros(128 * 3, np.float32), EpisodeSeeds(0, 0))
        assert result.step_count == 30
        assert result.episode_return < 0

    def test_workers_get_mutated_attributes_and_globals(self, monkeypatch):
        env = ConfigurableRewardEnv()
        env.config["factors"][0], env.agents[0].factor = 2, 7
        monkeypatch.setattr(ConfigurableRewardEnv, "class_factor", 3)
        monkeypatch.setattr(toy_simulators, "REWARD_SCALE", 5)
        assert popjax.evaluate(popjax.Simulator(env), MLP(()), np.zeros((1, 4))).returns == 210

    def test_composite_action_is_in_its_space(self):
        class ActionProbe(EchoEnv):
            action_space = spaces.Dict(
                move=spaces.Tuple((spaces.Discrete(3, start=-1), spaces.Box(0, np.inf, (2,), np.float64))),
                level=spaces.Box(-3, 3, (), np.int8),
            )

            def step(self, action):
                return self.sample_observation(), action in self.action_space, False, False, {}

        simulator = popjax.Simulator(wrappers.TimeLimit(ActionProbe(), 5))
        weights = 10 * np.random.default_rng(0).normal(size=(8, 7 * 6 + 6))
        np.testing.assert_array_equal(popjax.evaluate(simulator, MLP(()), weights).returns, 5)

    def test_env_using_global_rng_resumes_exactly(self, tmp_path):
        env, settings = (
            wrappers.TimeLimit(GlobalRngEnv(), 12),
            SHORT_EVALUATION | {"population": 16, "episodes": 4},
        )
        popjax.train(env, out=tmp_path / "reference", generations=3, **settings)
        popjax.resume(popjax.train(env, out=tmp_path / "resumed", generations=1, **settings), generations=3)
        assert_same_run(tmp_path / "reference", tmp_path / "resumed")


@pytest.mark.parametrize(
    "spec",
    [
        spec
        for spec in gymnasium.registry.values()
        if str(spec.entry_point).startswith(STATELESS_RESET_MODULES)
    ],
    ids=lambda spec: spec.id,
)
def test_reused_instance_matches_new_instance(spec):
    def run_random_episode(env, seed):
        env.action_space.seed(seed)
        return compute_reference_return(
            env, lambda _: env.action_space.sample(), seed, 150
        ), env.np_random.random()

    simulator = popjax.Simulator(spec.id)
    reused_env = simulator.make()
    expected = [run_random_episode(simulator.make(), seed) for seed in range(4)]
    assert [run_random_episode(reused_env, seed) for seed in range(4)] == expected


@pytest.mark.parametrize("wrapper", [wrappers.NormalizeObservation, wrappers.NormalizeReward])
def test_normalizing_wrapper_is_rejected_unless_frozen(wrapper):
    normalized_env = wrapper(gymnasium.make("MountainCar-v0"))
    with pytest.raises(ValueError, match=wrapper.__name__):
        popjax.Simulator(env := wrappers.RecordEpisodeStatistics(normalized_env))
    normalized_env.update_running_mean = False
    assert popjax.Simulator(env).max_step_limit == 200


@pytest.mark.parametrize("name", ["CartPole-v1", "FrozenLake-v1", "LunarLander-v3"])
def test_copy_of_rendered_env_renders_same_image(name, monkeypatch):
    for driver in "SDL_VIDEODRIVER", "SDL_AUDIODRIVER":
        monkeypatch.setenv(driver, "dummy")
    env = gymnasium.make(name, render_mode="rgb_array")
    env.reset(seed=0)
    image, copy = env.render(), popjax.Simulator(env).make()
    copy.reset(seed=0)
    np.testing.assert_array_equal(copy.render(), image)


def test_wrapped_env_gets_defaults_of_unwrapped_env():
    popjax.Simulator("ALE/Pong-v5")  # Registers the Atari games.
    by_name, by_object = (
        resolve_arguments(env, None, {})[0]
        for env in ("gymnasium:ALE/Pong-v5", make_reference_atari("ALE/Pong-v5"))
    )
    assert by_object.model_copy(update={"env": by_name.env}) == by_name

    stacked = wrappers.FrameStackObservation(gymnasium.make("MountainCar-v0"), 4)
    assert resolve_arguments(stacked, None, {})[0].normalize

    stacked = wrappers.FrameStackObservation(gymnasium.make("CarRacing-v3"), 4)
    assert resolve_arguments(stacked, None, {})[0].policy == "conv"
    assert make_env_actor(Conv(), popjax.Simulator(stacked)).weight_shapes["conv_0.kernel"] == (8, 8, 12, 32)


def test_copy_keeps_mutated_attribute():
    env = gymnasium.make("LunarLander-v3")
    env.unwrapped.gravity = -2.0
    assert popjax.Simulator(env).make().unwrapped.gravity == -2


def test_keywords_of_gymnasium_make_are_accepted():
    options = {"max_episode_steps": 7, "render_mode": "rgb_array", "disable_env_checker": True}
    assert popjax.Simulator("CartPole-v1", options).default_params.max_steps_in_episode == 7


def test_conv_gives_equal_outputs_for_channels_first_and_last():
    image, outputs = np.random.default_rng(0).random((3, 8, 6), np.float32), []
    for observation in image, np.moveaxis(image, 0, -1):
        actor = NetworkActor.from_policy(Conv((), channels=(2,)), observation.shape, 2, "choice")
        arrays = actor.unpack_weights(np.sin(np.arange(actor.weight_count, dtype=np.float32)))
        outputs.append(actor.module_adapter.apply(arrays, (), observation)[1])
    np.testing.assert_allclose(*outputs, atol=1e-5)


def test_env_options_merge_and_legacy_atari_ids_get_atari_defaults():
    settings = resolve_arguments(None, ROOT / "configs/space-invaders.toml", {"env_options": "frameskip=2"})[
        0
    ]
    assert settings.env_options == {"obs_type": "rgb", "frameskip": 2}
    assert resolve_arguments("gymnasium:BreakoutNoFrameskip-v4", None, {})[0].patience == 1000


def test_run_resumes_exactly_with_any_worker_count(tmp_path):
    settings = SHORT_EVALUATION | {"population": 10, "episodes": 2, "max_steps": 80, "validate_every": 2}
    with keep_worker_pool(max_workers=1):
        popjax.train("gymnasium:LunarLander-v3", out=tmp_path / "reference", generations=4, **settings)
        popjax.train("gymnasium:LunarLander-v3", out=tmp_path / "resumed", generations=1, **settings)
    popjax.resume(tmp_path / "resumed", generations=4, progress=False)
    assert_same_run(tmp_path / "reference", tmp_path / "resumed")
    assert find_workers(psutil.Process()) == []


@pytest.mark.slow
def test_simulator_fault_stops_run_and_keeps_checkpoint(tmp_path):
    fault_path, out = tmp_path / "fault", tmp_path / "run"
    settings = SHORT_EVALUATION | {
        "population": 6,
        "env_options": {"fault_path": str(fault_path)},
        "hang_seconds": 3,
    }
    with keep_worker_pool(max_workers=1):
        popjax.train(FAULTY_ENV_NAME, out=tmp_path / "reference", generations=5, **settings)
        popjax.train(FAULTY_ENV_NAME, out=out, generations=1, **settings)
    messages = {"raise": r"failed in .* seed \d+: .*injected fault", "crash": "SIGSEGV", "hang": "hung in"}
    for generation, (fault, message) in enumerate(messages.items(), 2):
        with keep_worker_pool(max_workers=1), pytest.raises(OSError, match=message) as exception_info:
            popjax.resume(
                out, generations=5, progress=False, callback=lambda _, f=fault: fault_path.write_text(f)
            )
        fault_path.unlink()
        assert f"generation {generation}. To go on: popjax resume" in exception_info.value.__notes__[0]
        assert (out / "checkpoints" / str(generation)).exists()
        assert find_workers(psutil.Process()) == []
    with keep_worker_pool(max_workers=1):
        popjax.resume(out, progress=False)
    assert_same_run(tmp_path / "reference", out)


def test_workers_exit_when_parent_is_killed(tmp_path):
    command = [sys.executable, "-m", "popjax", "train", "gymnasium:Acrobot-v1", "--out", tmp_path]
    with psutil.Popen(command, stderr=subprocess.DEVNULL) as process:
        while not find_workers(process):
            assert process.poll() is None
            time.sleep(0.1)
        children = process.children(recursive=True)
        process.kill()

    def is_alive(child):
        return child.is_running() and child.status() != psutil.STATUS_ZOMBIE

    assert [child for child in psutil.wait_procs(children, timeout=30)[1] if is_alive(child)] == []


@pytest.mark.parametrize("name", ["ALE/Frostbite-v5", "PongNoFrameskip-v4"])
def test_atari_matches_gymnasium_preprocessing_with_cached_seeds(name):
    env, reference_env, rng = (
        popjax.Simulator(name).make(),
        make_reference_atari(name),
        np.random.default_rng(0),
    )
    for seed in 1, 2, 1:
        actual, expected = env.reset(seed=seed), reference_env.reset(seed=seed)
        for action in rng.integers(env.action_space.n, size=80):
            np.testing.assert_array_equal(actual[0], np.moveaxis(expected[0], 0, -1))
            actual, expected = env.step(action), reference_env.step(action)
            assert actual[1:4] == expected[1:4]


@pytest.mark.parametrize("config", sorted((ROOT / "configs").glob("*.toml")), ids=lambda path: path.stem)
def test_config_file_resolves(config):
    expected_prefix = {"mario-gpu": "mario", "brax-ant-gpu": "brax:"}.get(config.stem, "gymnasium:")
    assert resolve_arguments(None, config, {})[0].env.startswith(expected_prefix)


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        ("gymnasium:LunarLandr-v3", {}, "did you mean 'LunarLander-v3'"),
        ("gymnasium:no_such_module:Thing-v0", {}, "cannot import no_such_module"),
        ("gymnasium:CartPole-v1", {"env_options": "wind=3"}, "cannot make CartPole-v1: .*wind"),
        ("gymnasium:CartPole-v1", {"env_options": "render_mode=human"}, "cannot set render_mode"),
        ("gymnasium:ALE/Pong-v5", {"strategy": "cma-es"}, "deep-ga store none"),
        ("gymnasium:CartPole-v1", {"env_options": {"walls": [{"x": 1}]}}, "list of tables"),
        ("CarRacing-v3", {}, "gymnasium:CarRacing-v3"),
        (gymnasium.make("MountainCar-v0"), {"max_steps": 300}, "own TimeLimit is 200"),
        (gymnasium.make("MountainCar-v0", render_mode="human"), {}, "use 'rgb_array'"),
        (wrappers.TransformReward(EchoEnv(), lambda r: [r, r]), {}, "reward must be a scalar"),
        ("cartpole", {"hidden": "4", "sensors": "rich"}, "of mario, not of cartpole"),
    ],
)
def test_invalid_input_is_rejected_before_run_directory_exists(tmp_path, env, settings, message):
    with pytest.raises((ValueError, MemoryError), match=message):
        popjax.train(env, out=tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()


def test_missing_extra_error_gives_install_command():
    script = """
import sys
sys.modules.update(Box2D=None, ale_py=None)
import popjax
for name in "LunarLander-v3", "ALE/Pong-v5":
    try:
        popjax.Simulator(name)
    except ValueError as error:
        print(error)
"""
    lander_error, pong_error = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    assert 'pip install ".[gym]"' in lander_error
    assert 'pip install ".[atari]"' in pong_error
