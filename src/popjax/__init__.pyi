from . import policies as policies, strategies as strategies
from .api.run import Run as Run
from .api.sweeps import Sweep as Sweep, sweep as sweep
from .api.training import resume as resume, train as train
from .backends.compilation import jit as jit
from .backends.histories import Trajectories as Trajectories
from .distributed.cluster import join_cluster as join_cluster
from .envs.gymnasium.simulator import Simulator as Simulator
from .evaluation.evaluate import evaluate as evaluate
from .evaluation.policy import Policy as Policy, load as load
from .learners.a2c import ActorCritic as ActorCritic
from .learners.evolution import Trainer as Trainer
from .learners.quality_diversity import QualityDiversity as QualityDiversity
from .rollout.spec import Scores as Scores
from .utils.summary_specs import Summary as Summary
from .version import __version__ as __version__
from .visualization.animation import Replay as Replay
from .visualization.curves import plot as plot
from .visualization.graphs import graph as graph
from .visualization.replays import replay as replay
