"""Mario's training, validation and test levels, which come from disjoint ranges of seeds."""

import functools
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from popjax.envs import task
from popjax.envs.base import EnvAdapter, split_params
from popjax.envs.params import set_params
from popjax.envs.registry import MarioOptions
from popjax.envs.task import TEST_SEED, EvaluatePolicy, EvaluationSet, ReplayEpisode, RunSettings, Task
from popjax.policies import MLP, factory
from popjax.rollout.sampling import attach_action_seeds
from popjax.rollout.spec import ResolvedEnv, Scores
from popjax.types import EnvLike, HostWeights
from popjax_envs.mario import Outcome, state
from popjax_envs.mario.dynamics import BatchedMario
from popjax_envs.mario.state import MAX_LEVELS, TEST_SEEDS, LevelBank, MarioParams
from popjax_envs.validation import validate_int

VALIDATION_SEEDS = range(2**20, 2**20 + 9973 * len(TEST_SEEDS), 9973)
"""Strided, because consecutive seeds give slightly correlated levels."""
TRAINING_SEEDS = range(2**24, 2**31)
TRAINING_LEVEL_COUNT, MIN_LEVELS_PER_DIFFICULTY = 1024, 128
LEVEL_REFRESH_INTERVAL = 256
DEATHS = {"pit": Outcome.FELL, "enemy": Outcome.KILLED, "time": Outcome.OUT_OF_TIME, "cut": Outcome.RUNNING}
"""The outcome that each key of a result's `deaths` counts."""
BENCHMARK_AGENT = MLP(hidden=(10,), bias=False)


def make_runner_weights(input_size: int) -> HostWeights:
    """Returns the Runner baseline as weights of `BENCHMARK_AGENT`.

    The Runner holds right and run, and holds jump unless it must release it before it can jump again.
    """
    hidden_kernel, output_kernel = np.zeros((input_size, 10), np.float32), np.zeros((10, 5), np.float32)
    hidden_kernel[-1, 0], output_kernel[0, [1, 4]] = 1, 1
    hidden_kernel[-3:, 1], output_kernel[1, 3] = (-1, 1, 0.5), 1  # may_jump - on_ground + 1/2 > 0
    return np.concatenate([hidden_kernel.ravel(), output_kernel.ravel()])


@functools.lru_cache(maxsize=4)
def _make_level_bank(difficulties: Sequence[int], seeds: Sequence[int], padding_multiple: int) -> LevelBank:
    levels = state.generate_levels(difficulties, seeds)
    return state.pack_levels(levels + levels[:1] * (-len(levels) % padding_multiple))


def _format_overflows(details: dict[str, Any]) -> list[str]:
    count = details["overflows"]
    return [f"{count} spawns or contacts were dropped from a full sprite table"] if count else []


class CustomLevelTask(Task):
    """The levels of the user's object `env`, which serve for training, validation and test alike."""

    def __init__(self, adapter: EnvAdapter, settings: RunSettings, env: EnvLike) -> None:
        resolved_env = adapter.resolve(settings.env, env, settings.env_options, settings.encoding)
        super().__init__(adapter, resolved_env, settings)
        self._levels = split_params(env)[0].levels

    def get_replay_episode(self, number: int) -> ReplayEpisode:
        episode = super().get_replay_episode(number)
        return episode._replace(title=f"Level {number}", level=self._levels[number - 1])

    format_details = staticmethod(_format_overflows)


class GeneratedLevelTask(Task):
    """Levels from the benchmark's generator."""

    episode_limits: ClassVar = {"validation_episodes": len(VALIDATION_SEEDS), "test_episodes": MAX_LEVELS}

    def __init__(self, adapter: EnvAdapter, settings: RunSettings) -> None:
        self.options = options = MarioOptions.model_construct(**dict(settings))
        super().__init__(adapter, ResolvedEnv(BatchedMario(str(options.sensors)), None), settings)
        self.difficulties, self.level_seeds = options.train_difficulties or (), options.level_seeds or ()
        self.stage_count = len(self.difficulties) if options.curriculum else 1
        self.refresh_interval = None if self.level_seeds else LEVEL_REFRESH_INTERVAL
        self.default_replay_number = self.level_seeds[0] if len(self.level_seeds) == 1 else None

    def _make_env(self, difficulties: Sequence, seeds: Sequence, padding_multiple: int = 1) -> ResolvedEnv:
        """Returns the environment with a level for each difficulty and seed."""
        levels = _make_level_bank(difficulties, seeds, padding_multiple)
        start_mode = np.int32(self.options.start_mode or 0)
        params = set_params(MarioParams(levels, start_mode), self.settings.env_options or {})
        return ResolvedEnv(self.env, params.replace(max_steps_in_episode=self.settings.max_steps or 0))

    def get_training_env(self, generation: int) -> ResolvedEnv:
        if self.refresh_interval is None:
            return self.limit_training_steps(self._make_env(self.difficulties, self.level_seeds))
        rng = np.random.default_rng([self.settings.seed, generation // self.refresh_interval])
        seed_count = max(TRAINING_LEVEL_COUNT // len(self.difficulties), MIN_LEVELS_PER_DIFFICULTY)
        seeds = rng.integers(TRAINING_SEEDS.start, TRAINING_SEEDS.stop, seed_count)
        return self.limit_training_steps(self._make_env(self.difficulties, tuple(seeds.tolist())))

    def _make_level_set(self, seeds: range, purpose: str) -> EvaluationSet:
        title = f"{purpose} levels at difficulty {self.options.difficulty}"
        if trained_count := sum(seed in seeds for seed in set(self.level_seeds)):
            title += f" ({trained_count} of their seeds were trained on)"
        # With the padding, sets of any common size share one compiled program.
        resolved_env = self._make_env((self.options.difficulty,), seeds, padding_multiple=len(TEST_SEEDS))
        return self.make_evaluation_set(resolved_env, len(seeds), TEST_SEED, title)

    def get_validation_set(self) -> EvaluationSet:
        return self._make_level_set(VALIDATION_SEEDS[: self.settings.validation_episodes], "validation")

    def get_test_set(self, episode_count: int | None = None) -> EvaluationSet:
        if episode_count is None:
            episode_count = self.settings.test_episodes or len(TEST_SEEDS)
        last_seed = validate_int("episodes", episode_count, 1, MAX_LEVELS)
        return self._make_level_set(range(1, last_seed + 1), "test")

    def get_replay_episode(self, number: int) -> ReplayEpisode:
        """Returns the level with the seed `number`, which need not be a test level.

        A test level gets the action seed that it has in the test. Any other level gets the first one.
        """
        seed, difficulty = validate_int("level", number, -(2**31), 2**31 - 1), self.options.difficulty or 0
        starts = jnp.zeros(seed if 1 <= seed <= MAX_LEVELS else 1, jnp.int32)
        seeds = task.get_last_episode(attach_action_seeds(jax.random.key(TEST_SEED), starts))
        (level,) = state.generate_levels([difficulty], [seed])
        # The level is alone in its bank, so that all levels share one compiled program.
        resolved_env = self._make_env((difficulty,), (seed,))
        return ReplayEpisode(resolved_env, seeds, f"Level {seed} at difficulty {difficulty}", level)

    def get_stage_columns(self) -> dict[str, list[int]]:
        return {"difficulty": list(self.difficulties)} if self.options.curriculum else {}

    def compute_details(self, scores: Scores, evaluate_policy: EvaluatePolicy) -> dict[str, Any]:
        rates = np.bincount(scores.info["outcome"], minlength=len(Outcome)) / len(scores.returns)
        runner_weights = make_runner_weights(self.env.space_spec.input_size)
        runner_scores = evaluate_policy(factory.make_env_actor(BENCHMARK_AGENT, self.env), runner_weights)
        return super().compute_details(scores, evaluate_policy) | {
            "win_rate": float(rates[Outcome.WON]),
            "deaths": {cause: float(rates[outcome]) for cause, outcome in DEATHS.items()},
            "runner": float(runner_scores.returns.mean(dtype=float)),
        }

    def format_details(self, details: dict[str, Any]) -> list[str]:
        deaths = ", ".join(f"{cause} {rate:.1%}" for cause, rate in details["deaths"].items() if rate)
        outcomes = f"won {details['win_rate']:.1%}; lost to {deaths or 'nothing'}"
        baseline = f"the Runner, a fixed rule, scores {details['runner']:.1f} on the same levels"
        return [outcomes, baseline, *_format_overflows(details)]
