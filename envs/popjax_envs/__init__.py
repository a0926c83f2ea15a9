"""Pure-JAX environments with the gymnax interface."""

from typing import TYPE_CHECKING

import lazy_loader

if TYPE_CHECKING:
    from popjax_envs.cartpole.env import CartPole as CartPole
    from popjax_envs.env_checker import check as check
    from popjax_envs.lunar_lander.env import LunarLander as LunarLander
    from popjax_envs.mario.env import Mario as Mario

# Importing gymnax takes seconds and starts a JAX back end, so these names are imported on first access.
__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__,
    submod_attrs={
        "cartpole.env": ["CartPole"],
        "lunar_lander.env": ["LunarLander"],
        "mario.env": ["Mario"],
        "env_checker": ["check"],
    },
)
