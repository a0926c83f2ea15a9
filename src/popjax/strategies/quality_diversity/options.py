"""The options of the quality-diversity strategies. Imports no JAX."""

from typing import Annotated, Any

from pydantic import Field

from popjax.registry import Options, SettingValues
from popjax.utils.setting_types import Count, Float, Int, LayerSizes, Probability
from popjax.utils.summary_specs import SummaryText

MAX_CENTROID_COUNT = 2**15
BEHAVIOR_HISTORY_SIZE = 512
"""The number of earlier behaviors that `novelty-es` compares a member with."""


class ArchiveOptions(Options, frozen=True):
    """The options that all quality-diversity strategies have."""

    descriptor: SummaryText | None = None
    """The summaries that describe a behavior, with their bounds, such as 'x=final:state.x in -1..1'."""
    grid: Annotated[LayerSizes, Field(min_length=1)] | None = None
    """The archive's number of cells along each descriptor, or one number for all, such as 32 or 50,20."""
    centroids: Annotated[Count, Field(ge=2, le=MAX_CENTROID_COUNT)] | None = None
    """The number of cells of a centroidal Voronoi archive, which replaces the grid."""
    min_fitness: Float | None = None
    """The fitness that adds nothing to the QD score, and at which the thresholds of cma-mae start."""
    archive_episodes: Count | None = None
    """The number of test episodes for each elite of the reported archive."""


class IlluminationOptions(ArchiveOptions, frozen=True):
    """The options of a strategy whose result is the whole archive."""

    @classmethod
    def derive_defaults(cls, settings: SettingValues, overrides: SettingValues) -> dict[str, Any]:
        """Drops a preset's `target`, which would stop the run at its first good cell."""
        return {"target": None}


class MapElitesOptions(IlluminationOptions, frozen=True):
    """The options of `map-elites`."""

    line_sigma: Annotated[Float, Field(ge=0, le=1e6)] | None = None
    """The standard deviation of the step toward a second elite, as a fraction of their distance."""


class CMAMAEOptions(IlluminationOptions, frozen=True):
    """The options of `cma-mae`."""

    emitters: Count | None = None
    """The number of CMA-ES instances, which divide the population equally."""
    threshold_rate: Probability | None = None
    """The archive's learning rate, from 0 for pure optimization to 1 for CMA-ME."""


class NoveltyESOptions(ArchiveOptions, frozen=True):
    """The options of `novelty-es`."""

    learning_rate: Annotated[Float, Field(gt=0)] | None = None
    """The optimizer's learning rate."""
    novelty_weight: Probability | None = None
    """The weight of a member's novelty rank. Its fitness rank has the remainder."""
    neighbors: Annotated[Count, Field(le=BEHAVIOR_HISTORY_SIZE)] | None = None
    """The number of nearest earlier behaviors whose mean distance is a member's novelty."""
    stall_generations: Annotated[Int, Field(ge=0, le=10**6)] | None = None
    """The generations without progress after which the step size grows, until a restart. 0 disables both."""
