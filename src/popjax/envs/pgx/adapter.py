"""The adapter of `pgx:ID`, and of any one-player game with the interface of `pgx.Env`."""

import inspect
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import jax
import pgx
from jaxtyping import Array, Bool, PyTree

from popjax.envs.library import LibraryAdapter
from popjax.envs.pgx import rendering
from popjax.envs.rendering import Renderer
from popjax.envs.vmapped import KeyData, LibraryBatchedEnv, LibraryStep
from popjax.rollout.spec import ResolvedEnv
from popjax.types import EnvLike, EnvParams, EnvState, LibraryEnv, RawObservation
from popjax.utils.names import normalize_name
from popjax_envs.codec import Codec
from popjax_envs.codec.spaces import read_observation
from popjax_envs.codec.specs import CategoricalSpec, Spec

DEFAULT_STEP_LIMIT = 10_000
"""Pgx has no step limit, and a good policy never ends some MinAtar games."""
ONE_PLAYER_IDS = [env_id for env_id in pgx.available_envs() if env_id.startswith(("2048", "minatar-"))]
DEFAULTS = {
    "policy": "linear",
    "strategy": "open-es",
    "normalize": False,
    "generations": 160,
    "seconds": 300,
    "validate_every": 16,
    "with": {"open-es": {"population": 128, "episodes": 4, "learning_rate": 0.01, "init_scale": 0}},
}


class MaskedObservation(NamedTuple):
    """The fields of a `pgx.State` that a policy sees."""

    observation: Array
    legal_action_mask: Bool[Array, " actions"]


class UnmaskedObservation(NamedTuple):
    """The observation of a game in which every action is always legal."""

    observation: Array


class PgxBatchedEnv(LibraryBatchedEnv):
    """A game whose only player is the policy."""

    @staticmethod
    def call_reset(env: LibraryEnv, key: KeyData, params: EnvParams) -> tuple[RawObservation, EnvState]:
        state = env.init(key)
        return _observe(env, state), state

    @staticmethod
    def call_step(
        env: LibraryEnv, key: KeyData, state: EnvState, action: PyTree, params: EnvParams
    ) -> LibraryStep:
        state = env.step(state, action, key)
        return LibraryStep(_observe(env, state), state, state.rewards, state.terminated, state.truncated)

    @staticmethod
    def read_action_spec(env: LibraryEnv, params: EnvParams) -> Spec:
        """`env.num_actions` would compile and run a reset."""
        mask = jax.eval_shape(env.init, jax.ShapeDtypeStruct((2,), "uint32")).legal_action_mask
        return CategoricalSpec((), "int32", counts=(mask.size,), starts=(0,))

    @classmethod
    def make_codec(cls, env: LibraryEnv, params: EnvParams, observation: RawObservation) -> Codec:
        codec = Codec(read_observation(observation, None), cls.read_action_spec(env, params))
        return codec.with_action_mask("legal_action_mask", is_input=False)


def _observe(env: LibraryEnv, state: pgx.State) -> RawObservation:
    if type(env).__module__.startswith("pgx.minatar."):
        return UnmaskedObservation(state.observation)
    return MaskedObservation(state.observation, state.legal_action_mask)


class PgxAdapter(LibraryAdapter):
    """Adapts Pgx games. They have no params."""

    def accepts(self, env: object) -> bool:
        return not isinstance(env, type) and all(
            hasattr(env, name) for name in ("init", "step", "num_players")
        )

    def list_ids(self) -> list[str]:
        return ONE_PLAYER_IDS

    def get_canonical_id(self, env_id: str) -> str:
        if normalize_name(env_id) in map(normalize_name, set(pgx.available_envs()) - set(ONE_PLAYER_IDS)):
            raise ValueError(_describe_player_count_error(f"pgx:{env_id}", "two or more"))
        return super().get_canonical_id(env_id)

    def list_constructor_options(self, env_id: str) -> Collection[str]:
        return list(inspect.signature(type(self.make(env_id, {}))).parameters)

    def construct(self, env_id: str, options: dict[str, Any]) -> EnvLike:
        return type(pgx.make(env_id))(**options)

    def wrap(self, env: LibraryEnv, params: EnvParams, encoding: int) -> ResolvedEnv:
        if env.num_players != 1:
            raise ValueError(_describe_player_count_error(type(env).__name__, env.num_players))
        return ResolvedEnv(PgxBatchedEnv.from_library(env, {}, DEFAULT_STEP_LIMIT), {})

    def guess_ids(self, env: LibraryEnv, params: EnvParams) -> Iterator[tuple[str, dict[str, Any]]]:
        if type(env).__module__.startswith("pgx.") and env.id in ONE_PLAYER_IDS:
            keywords = inspect.signature(type(env)).parameters.values()
            yield (
                env.id,
                {x.name: getattr(env, x.name) for x in keywords if getattr(env, x.name) != x.default},
            )

    def infer_settings(self, name: str, env: EnvLike, options: dict[str, Any] | None) -> dict[str, Any]:
        return dict(DEFAULTS)

    def make_renderer(self, env: Any) -> Renderer:
        env_id = getattr(env.snapshot.value, "id", None)
        if env_id not in ONE_PLAYER_IDS:
            raise ValueError(f"env has no drawing: replays show {', '.join(ONE_PLAYER_IDS)}, not {env_id!r}")
        return rendering.Play2048Renderer() if env_id == "2048" else rendering.MinAtarRenderer()


def _describe_player_count_error(name: str, player_count: int | str) -> str:
    return (
        f"env must be a game for one player, and {name} has {player_count} players; choose from "
        f"{', '.join('pgx:' + env_id for env_id in ONE_PLAYER_IDS)}, or write a one-player pgx.Env "
        "whose step also moves the opponents"
    )
