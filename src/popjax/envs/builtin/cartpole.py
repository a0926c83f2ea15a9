"""The adapter and the renderer of `cartpole`."""

from collections.abc import Iterator

from PIL import Image

from popjax.envs.builtin.adapter import BuiltinAdapter, check_positive
from popjax.envs.params import check_params
from popjax.envs.rendering import Recording, StateRenderer
from popjax_envs.cartpole.drawing import draw_cartpole
from popjax_envs.cartpole.dynamics import BatchedCartPole, CartPoleParams


@check_params.register
def _check_cartpole_params(params: CartPoleParams) -> None:
    check_positive(params, "masscart", "length", "tau", "max_steps_in_episode")


class CartPoleRenderer(StateRenderer):
    """Draws the cart, the pole and the track."""

    def draw(self, recording: Recording) -> Iterator[Image.Image]:
        params = recording.request.episode.resolved_env.params
        for step in recording.iterate_first_member():
            state = step.episode_state.env_state
            yield draw_cartpole(state.x, state.theta, state.time, params.x_threshold, params.length)


class CartPoleAdapter(BuiltinAdapter):
    """Adapts `popjax_envs.CartPole`."""

    env_type, params_type, renderer_type = BatchedCartPole, CartPoleParams, CartPoleRenderer
