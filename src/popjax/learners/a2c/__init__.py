"""A synchronous advantage actor-critic (A2C): the gradient baseline that evolution is compared with."""

from popjax.learners.a2c.learner import ActorCritic
from popjax.learners.a2c.options import Options

__all__ = ["ActorCritic", "Options"]
