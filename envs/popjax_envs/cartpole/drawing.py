"""Renders a CartPole state as an image."""

import math

from PIL import Image, ImageDraw

from popjax_envs import pixel_art as px

_WIDTH, _HEIGHT, _ZOOM = 240, 120, 2
_TRACK_Y = 100
_HINGE_Y = _TRACK_Y - 14
_CART_HALF_WIDTH = 13


def draw_cartpole(
    x: float, theta: float, step: int, x_limit: float = 2.4, half_length: float = 0.5
) -> Image.Image:
    """Returns a 480 x 240 image of the cart and the pole.

    Args:
        x: The cart's position, in meters.
        theta: The pole's angle, in radians clockwise from upright.
        step: The step number to display.
        x_limit: The distance from the center to each end of the track, in meters.
        half_length: Half the pole's length, in meters.

    Raises:
        ValueError: If `x_limit` or `half_length` is not positive.
    """
    if not (x_limit > 0 and half_length > 0):
        raise ValueError(f"x_limit and half_length must be positive, not {x_limit} and {half_length}")
    # The track and the pole share one scale, the largest at which both fit in the image.
    scale = min((_WIDTH / 2 - 20) / x_limit, (_HINGE_Y - 8) / (2 * half_length))
    image = Image.new("RGB", (_WIDTH, _HEIGHT), px.SKY)
    canvas = ImageDraw.Draw(image)
    _draw_landscape(canvas)
    for side in (-1, 1):
        _draw_flag(canvas, round(_WIDTH / 2 + side * x_limit * scale), side)
    cart_x = round(_WIDTH / 2 + float(x) * scale)
    _draw_cart(canvas, cart_x)
    _draw_pole(canvas, cart_x, float(theta), 2 * half_length * scale)
    px.write_label(image, f"STEP {int(step)}", 4, 4)
    return px.upscale_image(image, _ZOOM)


def _draw_landscape(canvas: ImageDraw.ImageDraw) -> None:
    skyline = [(0, 76), (34, 56), (72, 78), (104, 66), (140, 82), (188, 52), (_WIDTH, 80)]
    canvas.polygon([*skyline, (_WIDTH, _HEIGHT), (0, _HEIGHT)], px.FAR_RIDGE)
    for x, y in ((44, 32), (176, 20)):
        canvas.rounded_rectangle((x, y, x + 34, y + 6), 3, px.WHITE)
        canvas.rounded_rectangle((x + 6, y - 5, x + 22, y + 4), 4, px.WHITE)
    for depth, color in ((0, px.LIME), (2, px.GREEN), (5, px.FOREST), (7, px.SOIL)):
        canvas.rectangle((0, _TRACK_Y + depth, _WIDTH, _HEIGHT), color)


def _draw_flag(canvas: ImageDraw.ImageDraw, x: int, side: int) -> None:
    top = _TRACK_Y - 24
    canvas.polygon([(x, top), (x + 9 * side, top + 4), (x, top + 8)], px.RED)
    canvas.line((x, top, x, _TRACK_Y - 1), px.INK)


def _draw_cart(canvas: ImageDraw.ImageDraw, x: int) -> None:
    chassis_box = (x - _CART_HALF_WIDTH, _HINGE_Y, x + _CART_HALF_WIDTH, _TRACK_Y - 4)
    canvas.rounded_rectangle(chassis_box, 2, px.BLUE, px.INK)
    for axle in (x - 7, x + 7):
        canvas.ellipse((axle - 3, _TRACK_Y - 7, axle + 3, _TRACK_Y - 1), px.SILVER, px.INK)


def _draw_pole(canvas: ImageDraw.ImageDraw, x: int, theta: float, length: float) -> None:
    tip_x, tip_y = round(x + length * math.sin(theta)), round(_HINGE_Y - length * math.cos(theta))
    canvas.line((x, _HINGE_Y, tip_x, tip_y), px.INK, 5)
    canvas.line((x, _HINGE_Y, tip_x, tip_y), px.ORANGE, 3)
    canvas.ellipse((tip_x - 3, tip_y - 3, tip_x + 3, tip_y + 3), px.GOLD, px.INK)
    canvas.ellipse((x - 3, _HINGE_Y - 3, x + 3, _HINGE_Y + 3), px.WHITE, px.INK)
