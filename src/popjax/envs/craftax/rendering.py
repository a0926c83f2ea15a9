"""Draws replays with Craftax's pixel renderer, without its texture cache.

That cache is a pickle, which Craftax would write into its own package and load from there.
"""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from types import ModuleType
from unittest import mock

import jax
import numpy as np

from popjax.envs.rendering import LibraryRenderer
from popjax.types import EnvParams, EnvState, LibraryEnv

CLASSIC_PACKAGE, FULL_PACKAGE = "craftax.craftax_classic", "craftax.craftax"
IMAGE_SCALE = 3


class _Textures(dict):
    """The textures of each block size, which are built from the package's images on first use."""

    def __init__(self, renderer: ModuleType) -> None:
        self._renderer = renderer

    def __missing__(self, block_size: int) -> dict:
        with jax.ensure_compile_time_eval():
            return self.setdefault(block_size, self._renderer.load_all_textures_given_size(block_size))


@contextlib.contextmanager
def bypass_texture_cache(package: str) -> Iterator[ModuleType]:
    """Yields the renderer module of `package`, which builds its textures in memory within this context."""
    renderer = importlib.import_module(f"{package}.renderer")
    with mock.patch.object(renderer, "load_all_textures", return_value=_Textures(renderer)):
        yield renderer


@functools.cache
def _make_render_function(package: str) -> Callable[[EnvState], jax.Array]:
    with bypass_texture_cache(package) as renderer:
        return jax.jit(renderer.make_craftax_pixel_renderer(renderer.BLOCK_PIXEL_SIZE_IMG))


def get_package(value: object) -> str | None:
    """Returns the package of the game that defines the class of `value` or one of its bases, or None."""
    packages = (".".join(cls.__module__.split(".")[:2]) for cls in type(value).__mro__)
    return next((package for package in packages if package in (CLASSIC_PACKAGE, FULL_PACKAGE)), None)


class CraftaxRenderer(LibraryRenderer):
    """Draws the player's view and inventory."""

    step_ms = 100

    def draw_states(
        self, env: LibraryEnv, states: Iterator[EnvState], params: EnvParams
    ) -> Iterator[np.ndarray]:
        for state in states:
            # A wrapper's state contains that of the game.
            game_state = next(
                filter(get_package, jax.tree.leaves(state, is_leaf=lambda x: bool(get_package(x))))
            )
            image = np.asarray(_make_render_function(get_package(game_state))(game_state))
            yield image.clip(0, 255).astype(np.uint8).repeat(IMAGE_SCALE, axis=0).repeat(IMAGE_SCALE, axis=1)
