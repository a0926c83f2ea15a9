"""Draws replays with a Jumanji environment's own viewer."""

import copy
import functools
from collections.abc import Iterator
from typing import Any

import jax
import matplotlib.pyplot as plt
import numpy as np
from jumanji.viewer import MatplotlibViewer

from popjax.envs.rendering import LibraryRenderer
from popjax.types import EnvParams, EnvState, LibraryEnv

MATPLOTLIB_SETTINGS: Any = {"figure.dpi": 50, "interactive": False}
"""The viewers' figures are 10 inches wide."""


class JumanjiRenderer(LibraryRenderer):
    """Calls `render` on a copy of the environment whose viewer opens no window."""

    step_ms = 200

    def draw_states(
        self, env: LibraryEnv, states: Iterator[EnvState], params: EnvParams
    ) -> Iterator[np.ndarray]:
        env = copy.copy(env.unwrapped)
        images: list[np.ndarray] = []
        viewers = {name: x for name, x in vars(env).items() if isinstance(x, MatplotlibViewer)}
        viewers = {name: _make_offscreen(viewer, images) for name, viewer in viewers.items()}
        env.__dict__.update(viewers)
        try:
            for state in states:
                with plt.rc_context(MATPLOTLIB_SETTINGS):
                    result = env.render(jax.device_put(state))
                if result is None and not images:
                    raise ValueError(f"env has no drawing: {type(env).__name__}.render returns no RGB array")
                yield images.pop() if images else result
        finally:
            for viewer in viewers.values():
                viewer.close()


def _make_offscreen(viewer: Any, images: list[np.ndarray]) -> MatplotlibViewer:
    """Returns a copy that appends to `images`, because some environments drop their viewer's result.

    Jumanji has no public way to change a viewer's `render_mode`.
    """
    viewer = copy.copy(viewer)
    viewer._name += " "  # The name is a title, and selects a figure, which must not be that of the user.
    viewer._display = lambda figure: images.append(np.array(viewer._display_rgb_array(figure)))
    viewer._clear_display = lambda: None
    viewer._get_fig_ax = functools.partial(viewer._get_fig_ax, show=False)
    return viewer
