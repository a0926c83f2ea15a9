"""The strategies that the `strategy` setting can select, and their options. Imports no JAX."""

import itertools
import sys
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from popjax.registry import Entry, Options, Registry, SettingValues, make_choice
from popjax.strategies.quality_diversity.options import CMAMAEOptions, MapElitesOptions, NoveltyESOptions
from popjax.utils.setting_types import Count, Float, Int, LayerSizes, Probability

MAX_RESTARTS = 9
"""Each allowed restart compiles one more update, and doubles the memory of the largest."""
MIN_TEAM_SIZE = 2
MIN_LOW_RANK_MATRIX_SIZE = 2**16
"""With a matrix of this size between hidden layers, rank 1 reaches a score sooner than full rank."""
QUALITY_DIVERSITY_LEARNER = "popjax.learners.quality_diversity:QualityDiversity"

PositiveFloat = Annotated[Float, Field(gt=0)]
NonNegativeFloat = Annotated[Float, Field(ge=0)]
SmallCount = Annotated[Int, Field(ge=1, le=1000)]


@dataclass(frozen=True)
class StrategyEntry(Entry):
    """Describes a training algorithm. A package exports one in the entry point group "popjax.strategies".

    `target` is a dataclass, usually a `Strategy`, with the fields `population`, `sigma` and those of
    `options`. For an entry with a prefix it also has the field `name`, for the text after the prefix.

    Attributes:
        learner: The `Learner` class that runs it, as "module:attribute".
        genome: What it optimizes: "weights" or "program graph". The policy must have the same genome.
        selects_members: Whether it ranks members by fitness, so that `fitness` and `alive_bonus` apply.
    """

    learner: str = "popjax.learners.evolution:Trainer"
    genome: str = "weights"
    selects_members: bool = True


class CMAOptions(Options, frozen=True):
    """The options of `cma-es` and `sep-cma-es`."""

    restarts: Annotated[Int, Field(ge=0, le=MAX_RESTARTS)] | None = None
    """The maximum number of restarts after convergence or stagnation. Each doubles the population."""
    max_growth: Annotated[Float, Field(ge=1)] | None = None
    """The upper bound of the step size, as a multiple of sigma."""


class OptimizerOptions(Options, frozen=True):
    """The options that the gradient-based algorithms share."""

    learning_rate: PositiveFloat | None = None
    """The optimizer's learning rate."""
    optimizer: Annotated[str, BeforeValidator(lambda name: str(name).strip().lower())] | None = None
    """The name of an Optax optimizer."""


class OpenESOptions(OptimizerOptions, frozen=True):
    """The options of `open-es`."""

    shaping: Annotated[str, make_choice("ranks", "standardised")] | None = None
    """The fitness shaping: ranks or standardised."""
    decay: Annotated[Float, Field(gt=0, le=1)] | None = None
    """The factor that multiplies sigma and the learning rate in each generation."""
    weight_decay: NonNegativeFloat | None = None
    """The coefficient of the L2 penalty on the weights."""
    rank: SmallCount | Literal["full"] | None = None
    """The rank of each weight matrix's perturbation, such as 1 for a large network, or full."""

    @classmethod
    def derive_defaults(cls, settings: SettingValues, overrides: SettingValues) -> dict[str, Any]:
        sizes = (rows * columns for rows, columns in itertools.pairwise(settings["hidden"] or ()))
        is_large = settings["policy"] != "conv" and max(sizes, default=0) >= MIN_LOW_RANK_MATRIX_SIZE
        # A config file of 0.3.0 has encoding 1, and must give the same run.
        return {"rank": 1} if is_large and settings["encoding"] != 1 else {}


class ARSOptions(Options, frozen=True):
    """The options of `ars`."""

    learning_rate: PositiveFloat | None = None
    """The step size of the update."""
    top_fraction: Annotated[Float, Field(gt=0, le=1)] | None = None
    """The fraction of the antithetic directions, the best ones, that an update uses."""


class PGPEOptions(Options, frozen=True):
    """The options of `pgpe`."""

    learning_rate: PositiveFloat | None = None
    """The step size of ClipUp. The maximum speed is twice that."""
    sigma_learning_rate: Probability | None = None
    """The learning rate of each weight's standard deviation."""


class DeepGAOptions(Options, frozen=True):
    """The options of `deep-ga`."""

    parents: Annotated[Count, Field(ge=2)] | None = None
    """The number of top members that reproduce, including the elite."""
    mutations: Count | None = None
    """The mean number of weights that a child resamples with std sigma. The default adds noise to all."""


class TPGOptions(Options, frozen=True):
    """The options of `tpg`."""

    survival: Annotated[Float, Field(gt=0, lt=1)] | None = None
    """The fraction of the root teams that survive a generation."""
    first_team_size: Annotated[Count, Field(ge=MIN_TEAM_SIZE)] | None = None
    """The maximum number of programs in a team of the first generation."""
    add_program: Probability | None = None
    """The probability that a mutated team gains an existing program."""
    delete_program: Probability | None = None
    """The probability that a mutated team loses a program."""
    new_program: Probability | None = None
    """The probability that a mutated team gains a random program."""
    mutate_program: Probability | None = None
    """The probability that each program of a mutated team is replaced by a mutated copy."""
    delete_instruction: Probability | None = None
    """The probability that a mutated program loses an instruction."""
    add_instruction: Probability | None = None
    """The probability that a mutated program gains a random instruction."""
    swap_instructions: Probability | None = None
    """The probability that two instructions of a mutated program are swapped."""
    mutate_instruction: Probability | None = None
    """The probability that one instruction gets a new operation, source or destination."""
    mutate_action: Probability | None = None
    """The probability that the action of a mutated program is resampled."""
    team_pointer: Probability | None = None
    """The probability that a resampled action is a pointer to a team."""
    profile_size: SmallCount | None = None
    """The number of observations on which a child's actions are compared with those of other teams."""
    attempts: SmallCount | None = None
    """The maximum number of attempts to produce a child that is not a duplicate."""
    burst_every: Count | None = None
    """The number of generations between mutation bursts."""
    burst_size: SmallCount | None = None
    """The number of mutations per attempt during a burst."""


class A2COptions(OptimizerOptions, frozen=True):
    """The options of `a2c`."""

    horizon: Count | None = None
    """The number of steps that each lane collects for one update."""
    updates: Count | None = None
    """The number of updates in a generation."""
    critic_hidden: LayerSizes | None = None
    """The sizes of the critic's hidden layers."""
    critic_learning_rate: PositiveFloat | None = None
    """The learning rate of the critic's optimizer."""
    discount: Annotated[Float, Field(ge=0, lt=1)] | None = None
    """The discount factor per step."""
    gae_lambda: Probability | None = None
    """From 0 for one-step advantages to 1 for advantages over the whole horizon."""
    entropy: NonNegativeFloat | None = None
    """The coefficient of the entropy bonus."""


STRATEGIES = Registry(
    "strategy",
    "popjax.strategies",
    [
        StrategyEntry(
            "cma-es",
            "popjax.strategies.cma.strategy:CMAES",
            "CMA-ES with a full covariance matrix, for up to a few thousand weights",
            CMAOptions,
        ),
        StrategyEntry(
            "sep-cma-es",
            "popjax.strategies.cma.strategy:SepCMAES",
            "CMA-ES with a diagonal covariance matrix, for larger networks",
            CMAOptions,
        ),
        StrategyEntry(
            "open-es",
            "popjax.strategies.open_es:OpenES",
            "OpenAI's evolution strategy, for large networks and large populations",
            OpenESOptions,
            defaults={"population": 128, "sigma": 0.1},
        ),
        StrategyEntry(
            "ars",
            "popjax.strategies.evosax.locomotion:ARS",
            "Augmented Random Search, for locomotion with linear policies",
            ARSOptions,
            defaults={"sigma": 0.03},
        ),
        StrategyEntry(
            "pgpe",
            "popjax.strategies.evosax.locomotion:PGPE",
            "PGPE with ClipUp, which adapts a step size for each weight",
            PGPEOptions,
            defaults={"population": 128, "sigma": 0.1},
        ),
        StrategyEntry(
            "mu-plus-lambda",
            "popjax.strategies.mu_plus_lambda:MuPlusLambda",
            "The (50 + 50) evolution strategy, the Mario benchmark's baseline",
            defaults={"population": 100, "sigma": 0.1},
        ),
        StrategyEntry(
            "deep-ga",
            "popjax.strategies.deep_ga:DeepGA",
            "A genetic algorithm with truncation selection, for large networks",
            DeepGAOptions,
            defaults={"population": 128, "sigma": 0.1},
        ),
        StrategyEntry(
            "map-elites",
            "popjax.strategies.quality_diversity.map_elites:MapElites",
            "MAP-Elites, which keeps the best policy of each behavior",
            MapElitesOptions,
            defaults={"population": 256, "sigma": 0.2},
            learner=QUALITY_DIVERSITY_LEARNER,
        ),
        StrategyEntry(
            "cma-mae",
            "popjax.strategies.quality_diversity.cma_mae:CMAMAE",
            "CMA-MAE, which fills the same archive with several instances of CMA-ES",
            CMAMAEOptions,
            defaults={"population": 256, "sigma": 0.3},
            learner=QUALITY_DIVERSITY_LEARNER,
        ),
        StrategyEntry(
            "novelty-es",
            "popjax.strategies.quality_diversity.novelty_es:NoveltyES",
            "An evolution strategy that also rewards new behaviors, for deceptive tasks",
            NoveltyESOptions,
            defaults={"population": 128, "sigma": 0.1, "generations": 1000},
            learner=QUALITY_DIVERSITY_LEARNER,
        ),
        StrategyEntry(
            "tpg",
            "popjax.strategies.tpg.strategy:TPG",
            "Tangled Program Graphs, which evolve programs instead of a network",
            TPGOptions,
            defaults={"policy": "graph"},
            genome="program graph",
        ),
        StrategyEntry(
            "a2c",
            "popjax.learners.a2c.options:Options",
            "Advantage actor-critic, the gradient-based baseline",
            A2COptions,
            learner="popjax.learners.a2c.learner:ActorCritic",
            selects_members=False,
        ),
        StrategyEntry("evosax:NAME", "popjax.strategies.evosax.adapter:Evosax", "An algorithm of evosax"),
    ],
)


def find_entry(cls: type) -> StrategyEntry | None:
    """Returns the entry whose target is exactly `cls`, or None. Imports no target's module."""
    imported_entries = (entry for entry in STRATEGIES if entry.target.partition(":")[0] in sys.modules)
    return next((entry for entry in imported_entries if entry.load() is cls), None)
