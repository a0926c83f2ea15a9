"""The adapter and the renderer of `lunar-lander`."""

from collections.abc import Iterator
from typing import ClassVar

from PIL import Image

from popjax.envs.builtin.adapter import BuiltinAdapter
from popjax.envs.rendering import Recording, StateRenderer
from popjax_envs.lunar_lander import drawing, engines
from popjax_envs.lunar_lander.dynamics import BatchedLunarLander, LunarLanderParams, Outcome


class LunarLanderRenderer(StateRenderer):
    """Draws the terrain, the lander and the engine that fires."""

    skips_idle_steps = False
    outcome_labels: ClassVar = {
        Outcome.FLYING: "out of time",
        Outcome.LANDED: "landed",
        Outcome.CRASHED: "crashed",
        Outcome.STRAYED: "flew out of sight",
    }

    def draw(self, recording: Recording) -> Iterator[Image.Image]:
        for step in recording.iterate_first_member():
            action = int(step.action) if step.is_active else engines.IDLE
            yield drawing.draw_lunar_lander(step.episode_state.env_state, action)


class LunarLanderAdapter(BuiltinAdapter):
    """Adapts `popjax_envs.LunarLander`."""

    env_type, params_type, renderer_type = BatchedLunarLander, LunarLanderParams, LunarLanderRenderer
