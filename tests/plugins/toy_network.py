"""A network as a third party would write it."""

import flax.linen as nn

from popjax.policies.networks import Network


class ReluNetwork(Network):
    width: int = 4

    @nn.compact
    def __call__(self, observation):
        return nn.Dense(self.outputs)(nn.relu(nn.Dense(self.width)(observation.ravel())))
