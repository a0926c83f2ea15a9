"""The hyperparameters of the actor-critic."""

from flax import struct

from popjax.strategies.base import static_field, validate_options
from popjax.strategies.optimizers import Optimizer, check_optimizer
from popjax_envs.validation import validate_int

MAX_LANES = 2**16
MAX_FRAMES = 2**31 - 1
"""The frames of all lanes in one generation are counted in an int32."""


class Options(struct.PyTreeNode):
    """The settings of `a2c`. The real-valued ones are pytree leaves, so changing them does not recompile.

    Attributes:
        population: The number of workers, which all run the same policy.
        sigma: The initial standard deviation of the noise on continuous actions.
        episodes: The number of lanes of each worker.
        shared_episodes: Whether all workers run the same episodes, and differ only in their random actions.
        horizon: The number of frames that each lane collects for one update.
        updates: The number of updates in a generation.
        critic_hidden: The sizes of the critic's hidden layers.
        optimizer: The name of an optax optimizer, or an optimizer that has its own learning rate.
        learning_rate: The actor's learning rate.
        critic_learning_rate: Higher than the actor's, which would otherwise follow a lagging critic's errors.
        discount: The discount factor per step.
        gae_lambda: From 0 for one-step advantages to 1 for A3C's, which extend to the end of the horizon.
        entropy: The coefficient of the entropy bonus.
    """

    population: int = static_field(32)
    sigma: float = 0.6
    episodes: int = static_field(1)
    shared_episodes: bool = static_field(False)
    horizon: int = static_field(16)
    updates: int = static_field(32)
    critic_hidden: tuple[int, ...] = static_field((32,))
    optimizer: Optimizer = static_field("adam")
    learning_rate: float = 0.003
    critic_learning_rate: float = 0.03
    discount: float = 0.99
    gae_lambda: float = 0.95
    entropy: float = 0.01

    @property
    def lane_count(self) -> int:
        """The number of lanes of all workers together."""
        return int(self.population) * int(self.episodes)

    def validate(self, weight_count: int) -> None:
        """Raises a ValueError if a setting is invalid for an actor with `weight_count` trainable weights."""
        validate_options(self)
        validate_int("episodes", self.episodes, 1, MAX_LANES)
        validate_int("a2c's lanes, population times episodes,", self.lane_count, 2, MAX_LANES)
        frame_count = self.lane_count * int(self.horizon) * int(self.updates)
        validate_int("lanes times horizon times updates", frame_count, 1, MAX_FRAMES)
        check_optimizer(self.optimizer, self.learning_rate, weight_count)
