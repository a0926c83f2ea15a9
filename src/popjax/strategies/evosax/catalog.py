"""The properties of evosax's algorithms: their names, limits and memory use, and which are unsupported."""

from evosax import algorithms
from evosax.algorithms.base import EvolutionaryAlgorithm

from popjax.strategies.base import check_even_population, check_matrix_size
from popjax.utils.names import resolve_name

AlgorithmClass = type[EvolutionaryAlgorithm]

ALGORITHMS: dict[str, AlgorithmClass] = {cls.__name__: cls for cls in algorithms.algorithms.values()}

_PICKLE_REASON = "it loads its weights from a pickle, which can run any code; to trust it, pass an instance"
MULTI_MEAN_REASON = "it has several populations with a mean each, and a run has one mean"
UNSUPPORTED_REASONS = {
    **dict.fromkeys(["CMAAnchoredLES", "EvoTF_ES", "LearnedES", "LearnedGA"], _PICKLE_REASON),
    **dict.fromkeys(["SV_CMA_ES", "SV_Open_ES"], MULTI_MEAN_REASON),
    "DiffusionEvolution": "it searches around zero, not the initial weights, and for 128 generations only; "
    "pass an instance with your own num_generations and scale_factor",
    "RandomSearch": "it needs a sampling function; pass an instance that has one",
    "Rm_ES": "its step size collapses under noisy or tied fitness; LM_MA_ES needs as little memory",
}

NON_ELITIST_CLASSES = (algorithms.SimpleGA, algorithms.SAMR_GA)
"""These mutate every member, and so would lose the best solution."""
TIE_SENSITIVE_CLASSES = (algorithms.ASEBO, algorithms.DifferentialEvolution, algorithms.iAMaLGaM_Full)
"""While all members tie, their variance would collapse or explode, or their mean would diverge."""
POPULATION_COPY_COUNTS = {
    **dict.fromkeys(["ARS", "ESMC"], 2),
    **dict.fromkeys(["ASEBO", "NoiseReuseES", "Open_ES", "PGPE"], 3),
    **dict.fromkeys(["CMA_ES", "GuidedES", "iAMaLGaM_Full", "iAMaLGaM_Univariate"], 4),
    **dict.fromkeys(["CR_FM_NES", "GradientlessDescent", "HillClimbing", "SimulatedAnnealing"], 5),
    "SimpleGA": 9,
    "PSO": 14,
}
"""The peak number of copies of the population, by XLA's memory analysis. Other algorithms hold about 7."""


def get_algorithm_class(name: str) -> AlgorithmClass:
    """Returns the class that `name` selects, or raises a ValueError if it is unknown or unsupported."""
    classes = algorithms.algorithms | ALGORITHMS  # evosax abbreviates a few names, such as DES.
    cls = classes[resolve_name("evosax algorithm", name, classes)]
    if reason := UNSUPPORTED_REASONS.get(cls.__name__):
        raise ValueError(f"strategy evosax:{cls.__name__} is not supported: {reason}")
    return cls


def check_size_limits(cls: AlgorithmClass, population: int, weight_count: int) -> None:
    """Raises a ValueError if a size exceeds a limit that evosax does not check itself."""
    if _count_square_matrices(cls, population):
        check_matrix_size(f"evosax:{cls.__name__}", weight_count)
    if issubclass(cls, algorithms.ESMC):
        check_even_population(population, "evosax:ESMC samples antithetic pairs")
    if issubclass(cls, algorithms.LM_MA_ES) and population > 2 * weight_count:
        reason = "above twice the weight count, evosax:LM_MA_ES takes the root of a negative learning rate"
        raise ValueError(f"population must be at most {2 * weight_count}, not {population}: {reason}")


def estimate_float_count(cls: AlgorithmClass, population: int, weight_count: int) -> int:
    """Estimates the peak number of floats that one generation holds."""
    is_pairwise = issubclass(cls, algorithms.DifferentialEvolution | algorithms.DiffusionEvolution)
    pairwise_size = 6 * population**2 if is_pairwise else 0
    vector_count = 16 + POPULATION_COPY_COUNTS.get(cls.__name__, 7) * population
    return (
        _count_square_matrices(cls, population) * weight_count**2
        + vector_count * weight_count
        + pairwise_size
    )


def _count_square_matrices(cls: AlgorithmClass, population: int) -> int:
    """Returns the peak number of weights-by-weights matrices that one generation holds.

    MA-ES and xNES compute one for each member. The classes with 0 subclass another entry, but store only
    vectors.
    """
    counts = {
        **dict.fromkeys([algorithms.ASEBO, algorithms.CMA_ES, algorithms.iAMaLGaM_Full], 6),
        algorithms.DiffusionEvolution: 4,
        **dict.fromkeys([algorithms.MA_ES, algorithms.xNES], 3 + population),
        **dict.fromkeys([algorithms.iAMaLGaM_Univariate, algorithms.LM_MA_ES, algorithms.Rm_ES], 0),
        **dict.fromkeys([algorithms.Sep_CMA_ES, algorithms.SNES], 0),
    }
    return next((counts[base] for base in cls.__mro__ if base in counts), 0)
