"""The environments and environment libraries that `env` can name. Imports no JAX."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from popjax.registry import Entry, Options, Registry, make_choice
from popjax.utils.setting_types import Count, Int, IntegerList, NonEmpty, parse_env_options

MARIO_MAX_DIFFICULTY, MARIO_MAX_STEPS = 15, 3000
"""Importing these limits from `popjax_envs.mario` would import JAX. A test keeps them equal."""

Difficulty = Annotated[Int, Field(ge=0, le=MARIO_MAX_DIFFICULTY)]
LevelSeed = Annotated[Int, Field(ge=-(2**31), lt=2**31)]


class LibraryOptions(Options, frozen=True):
    """The settings of an environment that a library makes from an ID."""

    env_options: Annotated[dict[str, Any] | None, BeforeValidator(parse_env_options)] = None
    """Keywords for the constructor, and fields of the params."""


class MarioOptions(Options, frozen=True):
    """The settings of `mario`."""

    max_steps: Annotated[Count, Field(le=MARIO_MAX_STEPS)] | None = None
    sensors: Annotated[str, make_choice("small", "medium", "large", "rich")] | None = None
    """The observation: small, medium, large or rich."""
    difficulty: Difficulty | None = None
    """The difficulty of validation and test levels, and of training unless --train-difficulties is given."""
    start_mode: Annotated[Int, Field(ge=0, le=2)] | None = None
    """The player's initial mode: 0 small, 1 large, 2 fire."""
    train_difficulties: Annotated[tuple[Difficulty, ...], IntegerList, NonEmpty] | None = None
    """The difficulties to train on, such as 3,5,10."""
    level_seeds: Annotated[tuple[LevelSeed, ...], IntegerList, NonEmpty] | None = None
    """Train on these levels only, such as 7 or 1..100. The default is newly generated levels."""
    curriculum: bool | None = None
    """Advance through the training difficulties (default 0..15) after each generation with a win."""

    @classmethod
    def derive_defaults(cls, settings: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
        if settings["curriculum"]:
            return {"train_difficulties": range(MARIO_MAX_DIFFICULTY + 1)}
        return {"train_difficulties": settings["difficulty"]} if "difficulty" in overrides else {}


@dataclass(frozen=True)
class EnvEntry(Entry):
    """An environment or a library of them. `target` is a subclass of `EnvAdapter`.

    Attributes:
        object_module: A module that is imported whenever one of the library's objects exists. The adapter is
            only loaded to identify an object if that module is. With "", it is asked after all others.
        distributions: Packages whose versions a run records, in addition to popjax's dependencies.
        extra: The extra of popjax that installs `object_module`, or "" if it is a dependency.
        training_options: The options that only affect training, and that a policy file omits.
        observation_options: The options that a run inherits from its `start` policy.
        replay_views: The options of `popjax.replay`, such as "overlay", that its renderer implements.
        uses_encoding: Whether the `encoding` setting affects its observations and actions.
    """

    object_module: str = ""
    distributions: tuple[str, ...] = ()
    extra: str = ""
    training_options: tuple[str, ...] = ()
    observation_options: tuple[str, ...] = ("env_options",)
    replay_views: tuple[str, ...] = ()
    uses_encoding: bool = True


ENVS = Registry(
    "env",
    "popjax.envs",
    [
        EnvEntry(
            "mario",
            "popjax.envs.mario.adapter:MarioAdapter",
            "The 2009 Mario AI benchmark, with small, medium, large or rich sensors",
            MarioOptions,
            object_module="popjax_envs.mario.env",
            training_options=("train_difficulties", "curriculum"),
            observation_options=("sensors",),
            replay_views=("overlay", "population"),
            uses_encoding=False,
        ),
        EnvEntry(
            "cartpole",
            "popjax.envs.builtin.cartpole:CartPoleAdapter",
            "Gymnasium's CartPole-v1, in JAX",
            object_module="popjax_envs.cartpole.env",
            uses_encoding=False,
        ),
        EnvEntry(
            "lunar-lander",
            "popjax.envs.builtin.lunar_lander:LunarLanderAdapter",
            "Gymnasium's LunarLander-v3, in JAX",
            object_module="popjax_envs.lunar_lander.env",
            uses_encoding=False,
        ),
        EnvEntry(
            "gymnax:ID", "popjax.envs.gymnax.adapter:GymnaxAdapter", "Any gymnax environment", LibraryOptions
        ),
        EnvEntry(
            "gymnasium:ID",
            "popjax.envs.gymnasium.adapter:GymnasiumAdapter",
            "Any Gymnasium environment, stepped in worker processes",
            LibraryOptions,
            object_module="gymnasium",
            distributions=("gymnasium", "ale-py", "box2d", "mujoco"),
        ),
        EnvEntry(
            "brax:NAME",
            "popjax.envs.brax.adapter:BraxAdapter",
            "A Brax environment",
            LibraryOptions,
            object_module="brax",
            distributions=("brax", "mujoco", "mujoco-mjx"),
            extra="brax",
        ),
        EnvEntry(
            "playground:NAME",
            "popjax.envs.playground.adapter:PlaygroundAdapter",
            "A MuJoCo Playground environment, on MJX",
            LibraryOptions,
            object_module="mujoco_playground",
            distributions=("playground", "mujoco", "mujoco-mjx"),
            extra="playground",
        ),
        EnvEntry(
            "jumanji:ID",
            "popjax.envs.jumanji.adapter:JumanjiAdapter",
            "A Jumanji environment",
            LibraryOptions,
            object_module="jumanji",
            distributions=("jumanji",),
            extra="jumanji",
        ),
        EnvEntry(
            "pgx:ID",
            "popjax.envs.pgx.adapter:PgxAdapter",
            "A one-player game of Pgx",
            LibraryOptions,
            object_module="pgx",
            distributions=("pgx",),
            extra="pgx",
        ),
        EnvEntry(
            "craftax:ID",
            "popjax.envs.craftax.adapter:CraftaxAdapter",
            "A Craftax environment",
            LibraryOptions,
            object_module="craftax",
            distributions=("craftax",),
            extra="craftax",
        ),
    ],
)
