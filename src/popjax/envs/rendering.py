"""The base classes that turn an episode into a bounded number of images."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from typing import ClassVar, NamedTuple

import jax
import numpy as np
from jaxtyping import Float32, Int32, UInt8
from PIL import Image

from popjax.backends.recording import RecordedStep, Recorder
from popjax.envs.task import ReplayEpisode
from popjax.policies.actor import Actor
from popjax.rollout.spec import Scores
from popjax.types import EnvParams, EnvState, LibraryEnv

MAX_IMAGE_COUNT = 600
IDLE_STEP_COUNT = 50
"""A replay skips to its last step this long after the last new highest return."""

HostWeightMatrix = Float32[np.ndarray, "members weights"]


class RenderRequest(NamedTuple):
    """Policies that each run `episode`. `view` is None, or one of the entry's `replay_views`."""

    episode: ReplayEpisode
    actor: Actor
    weights: HostWeightMatrix
    device: str | None = None
    view: str | None = None


class RenderedEpisode(NamedTuple):
    """The images of an episode, the simulated time between two of them, and each member's score."""

    images: Iterator[Image.Image]
    image_count: int
    interval_ms: int
    scores: Scores


class Renderer(ABC):
    """Renders episodes of one environment.

    Attributes:
        outcome_labels: A caption's text for each value of `outcome` in the environment's `info`.
        is_pixel_art: Whether all images together have at most 256 colors.
    """

    outcome_labels: ClassVar[Mapping[int, str]] = {}
    is_pixel_art: ClassVar[bool] = False

    def precompile(self, request: RenderRequest) -> None:  # noqa: B027
        """Compiles what `render` needs for any episode of this shape."""

    @abstractmethod
    def render(self, request: RenderRequest) -> RenderedEpisode:
        """Runs the episode, and returns at most `MAX_IMAGE_COUNT` images of it."""


class Recording(NamedTuple):
    """The recorded steps of a request. A member has nothing new to show after its `last_shown_steps`."""

    request: RenderRequest
    steps: Iterable[RecordedStep]
    last_shown_steps: Int32[np.ndarray, " members"]

    def iterate_first_member(self) -> Iterator[RecordedStep]:
        """Yields the steps without their member axis."""
        return (jax.tree.map(lambda values: values[..., 0], step) for step in self.steps)


class StateRenderer(Renderer):
    """Draws the recorded states of a `BatchedEnv`.

    Attributes:
        step_ms: The simulated duration of one step.
        skips_idle_steps: Whether nothing of interest happens while the return does not rise.
    """

    step_ms: int = 20
    skips_idle_steps: ClassVar[bool] = True
    is_pixel_art = True

    @abstractmethod
    def draw(self, recording: Recording) -> Iterator[Image.Image]:
        """Yields an image for each recorded step."""

    def _make_recorder(self, request: RenderRequest) -> Recorder:
        episode = request.episode
        return Recorder(episode.resolved_env, request.actor, request.weights, episode.seeds, request.device)

    def precompile(self, request: RenderRequest) -> None:
        next(self._make_recorder(request).record_steps([0]))

    def render(self, request: RenderRequest) -> RenderedEpisode:
        recorder = self._make_recorder(request)
        final_step = recorder.record_final_step()
        scores = final_step.episode_state.score
        last_steps = np.asarray(scores.steps)
        if self.skips_idle_steps:
            last_steps = np.minimum(last_steps, final_step.episode_state.best_return_step + IDLE_STEP_COUNT)
        step_count = max(int(last_steps.max()), 1)
        times = range(0, step_count, get_image_stride(step_count))
        steps = itertools.chain(recorder.record_steps(times), [final_step])
        images = self.draw(Recording(request, steps, last_steps))
        return RenderedEpisode(images, len(times) + 1, times.step * self.step_ms, scores)


class LibraryRenderer(StateRenderer):
    """Draws the states of a `VmappedEnv` with its library's own renderer."""

    skips_idle_steps = False
    is_pixel_art = False

    @abstractmethod
    def draw_states(
        self, env: LibraryEnv, states: Iterator[EnvState], params: EnvParams
    ) -> Iterable[UInt8[np.ndarray, "height width channels"]]:
        """Yields an RGB or RGBA image for each of the library's states, whose leaves are NumPy arrays."""

    def draw(self, recording: Recording) -> Iterator[Image.Image]:
        env, params = recording.request.episode.resolved_env
        states = (step.episode_state.env_state.inner for step in recording.iterate_first_member())
        images = self.draw_states(env.snapshot.value, states, params)
        return (Image.fromarray(np.asarray(image)).convert("RGB") for image in images)


def get_image_stride(step_count: int) -> int:
    """Returns the fewest steps between images that keep an episode within `MAX_IMAGE_COUNT` images."""
    return -(-step_count // (MAX_IMAGE_COUNT - 1))
