"""The adapter and the renderer of `mario`."""

from collections.abc import Iterator
from typing import Any, ClassVar

import jax
import numpy as np
from PIL import Image

from popjax.envs.builtin.adapter import BuiltinAdapter
from popjax.envs.mario.task import CustomLevelTask, GeneratedLevelTask
from popjax.envs.params import check_params
from popjax.envs.rendering import Recording, StateRenderer
from popjax.envs.task import RunSettings, Task
from popjax.types import EnvLike, EnvParams, LibraryEnv
from popjax_envs.mario.drawing import LOST, draw_population, draw_scene
from popjax_envs.mario.dynamics import BatchedMario
from popjax_envs.mario.level import Outcome
from popjax_envs.mario.scene import SceneBuilder, get_player_sprites, get_sensor_grids
from popjax_envs.mario.state import MarioParams
from popjax_envs.validation import validate_int


@check_params.register
def _check_mario_params(params: MarioParams) -> None:
    if not isinstance(params.start_mode, jax.core.Tracer):
        validate_int("start_mode", int(params.start_mode), 0, 2)  # type: ignore[arg-type]


class MarioRenderer(StateRenderer):
    """Draws one player, optionally with its sensors and buttons, or a whole population."""

    step_ms = 40
    outcome_labels: ClassVar = {
        Outcome.RUNNING: "cut short",
        Outcome.WON: "won",
        Outcome.FELL: "fell into a pit",
        Outcome.KILLED: "killed by an enemy",
        Outcome.OUT_OF_TIME: "out of time",
    }

    def draw(self, recording: Recording) -> Iterator[Image.Image]:
        return (_draw_population if recording.request.view == "population" else _draw_player)(recording)


def _draw_player(recording: Recording) -> Iterator[Image.Image]:
    make_scene = SceneBuilder(recording.request.episode.level)
    for step in recording.iterate_first_member():
        scene = make_scene(step.episode_state.env_state)
        if recording.request.view == "overlay" and step.is_active:
            yield draw_scene(scene, get_sensor_grids(np.asarray(step.observation)), np.asarray(step.action))
        else:
            yield draw_scene(scene)


def _draw_population(recording: Recording) -> Iterator[Image.Image]:
    """Marks a member that makes no more progress as lost, so that the camera does not stay with it."""
    for step in recording.steps:
        state = step.episode_state.env_state
        stalled_mask = (state.time > recording.last_shown_steps) & (state.player.outcome == Outcome.RUNNING)
        sprites = get_player_sprites(state.player)
        for index in np.flatnonzero(stalled_mask):
            sprites[index] = sprites[index]._replace(status=LOST)
        yield draw_population(recording.request.episode.level, sprites, int(state.frame.max()))


class MarioAdapter(BuiltinAdapter):
    """Adapts `popjax_envs.Mario`."""

    env_type, renderer_type = BatchedMario, MarioRenderer

    def describe(self, env: LibraryEnv, params: EnvParams) -> dict[str, Any]:
        if env.difficulty is None:
            return {}
        start_mode = int((env.default_params if params is None else params).start_mode)
        levels = {"difficulty": env.difficulty, "level_seeds": env.seeds}
        return {"env": "mario", **levels, "sensors": env.batched_env.sensors, "start_mode": start_mode}

    def make_task(self, settings: RunSettings, env: EnvLike, input_shape: tuple[int, ...] | None) -> Task:
        return GeneratedLevelTask(self, settings) if env is None else CustomLevelTask(self, settings, env)
