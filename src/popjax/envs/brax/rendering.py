"""Draws the poses of a MuJoCo model with MuJoCo's OpenGL renderer, with or without a display."""

import contextlib
import copy
import importlib
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import mujoco
import numpy as np
from jaxtyping import UInt8

from popjax.envs.rendering import LibraryRenderer
from popjax.types import EnvParams, EnvState, LibraryEnv

WIDTH, HEIGHT = 320, 240
MAX_GEOM_COUNT = 10_000


class MujocoRenderer(LibraryRenderer):
    """Uses the model's first camera, which follows the robot in most models, or else the free camera.

    Args:
        model: The model.
        step_seconds: The simulated duration of one step.
        get_pose: Maps a state of the library to the fields of `mujoco.MjData` that position the bodies.

    Raises:
        ValueError: If there is no OpenGL context.
    """

    def __init__(
        self,
        model: mujoco.MjModel,
        step_seconds: float,
        get_pose: Callable[[EnvState], Mapping[str, np.ndarray]],
    ) -> None:
        self._model, self._get_pose = copy.copy(model), get_pose
        self._model.vis.global_.offwidth, self._model.vis.global_.offheight = WIDTH, HEIGHT
        self._model.vis.quality.shadowsize = 0  # Shadows take most of a software renderer's time.
        self.step_ms = max(1, round(1000 * step_seconds))
        with _open_context(self._model):  # This fails before any episode is compiled.
            pass

    def draw_states(
        self, env: LibraryEnv, states: Iterator[EnvState], params: EnvParams
    ) -> Iterator[UInt8[np.ndarray, "height width 3"]]:
        model, viewport = self._model, mujoco.MjrRect(0, 0, WIDTH, HEIGHT)
        data, scene, camera = mujoco.MjData(model), mujoco.MjvScene(model, MAX_GEOM_COUNT), mujoco.MjvCamera()
        mujoco.mjv_defaultFreeCamera(model, camera)
        if model.ncam:
            camera.type, camera.fixedcamid = mujoco.mjtCamera.mjCAMERA_FIXED, 0
        scene.flags[mujoco.mjtRndFlag.mjRND_SHADOW] = False
        with _open_context(model) as (gl_context, render_context):
            for state in states:
                for name, value in self._get_pose(state).items():
                    getattr(data, name)[:] = value
                mujoco.mj_fwdPosition(model, data)
                categories = mujoco.mjtCatBit.mjCAT_ALL
                mujoco.mjv_updateScene(model, data, mujoco.MjvOption(), None, camera, categories, scene)
                gl_context.make_current()
                mujoco.mjr_render(viewport, scene, render_context)
                image = np.empty((HEIGHT, WIDTH, 3), np.uint8)
                mujoco.mjr_readPixels(image, None, viewport, render_context)
                yield image[::-1]


@contextlib.contextmanager
def _open_context(model: mujoco.MjModel) -> Iterator[tuple[Any, mujoco.MjrContext]]:
    """`mujoco.Renderer` needs a display unless `MUJOCO_GL` was set before the import."""
    is_headless = sys.platform == "linux" and not any(map(os.environ.get, ("MUJOCO_GL", "DISPLAY")))
    with contextlib.ExitStack() as stack:
        try:
            gl_context = importlib.import_module("mujoco.egl" if is_headless else "mujoco").GLContext(
                WIDTH, HEIGHT
            )
            stack.callback(gl_context.free)
            gl_context.make_current()
            render_context = mujoco.MjrContext(model, mujoco.mjtFontScale.mjFONTSCALE_100)
            stack.callback(render_context.free)
        except Exception as error:  # Each OpenGL binding has its own exception types.
            raise ValueError(
                f"a replay of a MuJoCo model needs OpenGL, which failed with {error!r:.120}; on Debian or "
                "Ubuntu, install libegl1 and libgl1-mesa-dri, and set MUJOCO_GL=egl"
            ) from error
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, render_context)
        yield gl_context, render_context
