from .actor import Actor, InterpretedActor
from .network_actor import NetworkActor, Normalized, Sampled
from .networks import GRU, MLP, SRN, Conv, Linear, Network, PerAction
from .program_graph.actor import TangledGraph

__all__ = ["GRU", "MLP", "SRN", "Conv", "Linear", "Network", "Normalized", "Sampled", "TangledGraph"]
__all__ += ["Actor", "InterpretedActor", "NetworkActor", "PerAction"]
