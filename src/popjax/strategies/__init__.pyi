from .base import Strategy as Strategy
from .cma.strategy import CMAES as CMAES, SepCMAES as SepCMAES
from .deep_ga import DeepGA as DeepGA
from .evosax.adapter import Evosax as Evosax, as_strategy as as_strategy
from .evosax.locomotion import ARS as ARS, PGPE as PGPE
from .factory import describe_strategy as describe_strategy, make_strategy as make_strategy
from .mu_plus_lambda import MuPlusLambda as MuPlusLambda
from .open_es import OpenES as OpenES
from .quality_diversity.cma_mae import CMAMAE as CMAMAE
from .quality_diversity.map_elites import MapElites as MapElites
from .quality_diversity.novelty_es import NoveltyES as NoveltyES
from .tpg.strategy import TPG as TPG
