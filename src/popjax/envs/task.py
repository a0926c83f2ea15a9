"""An environment with its training, validation and test episodes."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeAlias

import jax
import numpy as np

from popjax.backends.compilation import jit
from popjax.envs.randomization import Randomize, randomize_env
from popjax.policies.actor import Actor
from popjax.registry import CUSTOM
from popjax.rollout.sampling import sample_evaluation_episodes
from popjax.rollout.spec import MAX_JOB_COUNT, EpisodeSeeds, ResolvedEnv, Scores
from popjax.types import HostWeights
from popjax_envs.base import get_concrete_step_limit
from popjax_envs.codec import Codec
from popjax_envs.validation import validate_int

if TYPE_CHECKING:
    from popjax.config.settings import Settings
    from popjax.envs.base import EnvAdapter

TEST_SEED, VALIDATION_SEED = 0, 1
DEFAULT_TEST_EPISODE_COUNT = 100
MAX_REPLAY_EPISODE_COUNT = 10_000

RunSettings: TypeAlias = "Settings"
"""For annotations only, because `popjax.config` is in a higher import layer."""
EvaluatePolicy = Callable[[Actor, HostWeights], Scores]
"""Scores one policy on an evaluation set."""


class EvaluationSet(NamedTuple):
    """The episodes that `popjax.evaluate` runs for `seed`, without a stall timeout.

    Attributes:
        padded_count: `episode_count`, rounded up so that sets of similar sizes share a compiled program.
        title: Names the episodes in a report, such as "test episodes".
    """

    resolved_env: ResolvedEnv
    episode_count: int
    padded_count: int
    seed: int
    title: str


class ReplayEpisode(NamedTuple):
    """One episode to render. `level` is for the renderer of an environment that has levels."""

    resolved_env: ResolvedEnv
    seeds: EpisodeSeeds
    title: str
    level: Any = None


class Task:
    """The episodes of an environment that samples them from keys, or that has a fixed list of them.

    The constructor applies the `max_steps` setting to `resolved_env`.

    Attributes:
        stage_count: The number of curriculum stages.
        refresh_interval: The number of generations after which `get_training_env` returns new params.
        default_replay_number: The test episode that a replay shows by default, or None for the best.
        episode_limits: The highest value of each setting that counts evaluation episodes.
        codec: Converts between the environment's observations and actions and a policy's, if they differ.
        randomize: The ranges or the function that draw an episode's params, or None. The `get_` methods
            return the nominal environment regardless.
    """

    stage_count = 1
    refresh_interval: int | None = None
    default_replay_number: int | None = None
    episode_limits: ClassVar = {"validation_episodes": MAX_JOB_COUNT, "test_episodes": MAX_JOB_COUNT}

    def __init__(self, adapter: "EnvAdapter", resolved_env: ResolvedEnv, settings: RunSettings) -> None:
        self.adapter, self.settings = adapter, settings
        self._resolved_env = adapter.limit_steps(resolved_env, settings.max_steps)
        self.env = self._resolved_env.env
        self.codec: Codec | None = getattr(self.env, "codec", None)
        self.randomize: Randomize = None if settings.randomize == CUSTOM else settings.randomize

    def _count_fixed_episodes(self) -> int | None:
        episodes = jax.eval_shape(self.env.get_fixed_episodes, self._resolved_env.params)
        return None if episodes is None else len(episodes)

    def make_evaluation_set(self, env: ResolvedEnv, count: int, seed: int, title: str) -> EvaluationSet:
        """Returns the set of the first `count` episodes for `seed`."""
        count = validate_int("episodes", count, 1, MAX_JOB_COUNT)
        padded_count = count + -count % self.adapter.episode_count_multiple
        return EvaluationSet(env, count, padded_count, seed, title)

    def randomize_set(self, evaluation_set: EvaluationSet) -> EvaluationSet:
        """Returns the same episodes, each with params that `randomize` draws."""
        return evaluation_set._replace(
            resolved_env=randomize_env(evaluation_set.resolved_env, self.randomize)
        )

    def get_training_env(self, generation: int) -> ResolvedEnv:
        """Returns the environment and the params that `generation` trains on."""
        return self.limit_training_steps(self._resolved_env)

    def limit_training_steps(self, resolved_env: ResolvedEnv) -> ResolvedEnv:
        """Applies the `train_max_steps` setting, unless the environment's limit is lower."""
        env, params = resolved_env
        if (max_steps := self.settings.train_max_steps) is None:
            return resolved_env
        if max_steps >= (env.get_step_limit(params) or get_concrete_step_limit(params) or math.inf):
            return resolved_env
        return self.adapter.limit_steps(resolved_env, max_steps)

    def get_validation_set(self) -> EvaluationSet:
        """Returns the validation episodes. By default they outnumber the test's, so a perfect score holds."""
        default_count = self._count_fixed_episodes() or self.adapter.episode_count_multiple
        count = self.settings.validation_episodes or default_count
        return self.make_evaluation_set(self._resolved_env, count, VALIDATION_SEED, "validation episodes")

    def get_test_set(self, episode_count: int | None = None) -> EvaluationSet:
        """Returns the test episodes. `episode_count` overrides the `test_episodes` setting."""
        fixed_count = self._count_fixed_episodes()
        if episode_count is None:
            episode_count = self.settings.test_episodes or fixed_count or DEFAULT_TEST_EPISODE_COUNT
        title = "levels, the same as in training" if fixed_count else "test episodes"
        return self.make_evaluation_set(self._resolved_env, episode_count, TEST_SEED, title)

    def get_replay_episode(self, number: int) -> ReplayEpisode:
        """Returns test episode `number`, counted from 1."""
        number = validate_int("level", number, 1, self._count_fixed_episodes() or MAX_REPLAY_EPISODE_COUNT)
        seeds = _sample_episodes(self.env, jax.random.key(TEST_SEED), self._resolved_env.params, number)
        return ReplayEpisode(self._resolved_env, get_last_episode(seeds), f"Test episode {number}")

    def get_stage_columns(self) -> dict[str, list[int]]:
        """Returns extra columns of the metrics, each with its value in every curriculum stage."""
        return {}

    def compute_details(self, scores: Scores, evaluate_policy: EvaluatePolicy) -> dict[str, Any]:
        """Returns the entries that a result has in addition to the statistics of the returns."""
        return {name: int(scores.info[name].sum(dtype=np.int64)) for name in self.env.counter_names}

    def format_details(self, details: dict[str, Any]) -> list[str]:
        """Returns the lines that a printed result has for `details`."""
        return []


def get_last_episode(seeds: EpisodeSeeds) -> EpisodeSeeds:
    """Returns the seeds of the last episode, as NumPy values."""
    return jax.tree.map(lambda values: np.asarray(values)[-1], seeds)


_sample_episodes = jit(sample_evaluation_episodes, static_argnums=(0, 3))
