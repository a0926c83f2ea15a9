"""Renders a LunarLander state as an image."""

import functools
import itertools
import math
from collections.abc import Iterable

import numpy as np
from PIL import Image, ImageDraw

from popjax_envs import pixel_art as px
from popjax_envs.lunar_lander import engines
from popjax_envs.lunar_lander.body import HULL_VERTICES
from popjax_envs.lunar_lander.dynamics import LunarLanderState, Outcome
from popjax_envs.lunar_lander.legs import FOOT_VERTICES, Leg
from popjax_envs.lunar_lander.terrain import PAD_VERTEX_INDICES, VERTEX_X, WORLD_HALF_WIDTH, WORLD_HEIGHT
from popjax_envs.lunar_lander.vectors import Vector

_SCALE, _ZOOM = 15, 2
"""Pixels per meter, and the factor by which the finished image is upscaled."""
_VIEW_HEIGHT = WORLD_HEIGHT + 1
_IMAGE_SIZE = round(2 * WORLD_HALF_WIDTH * _SCALE), round(_VIEW_HEIGHT * _SCALE)

Point = tuple[int, int]
Polygon = Iterable[tuple[float, float]]
"""Vertices in the body frame, in meters."""

_DESCENT_STAGE = (-0.57, -0.33), (0.57, -0.33), (0.57, -0.05), (-0.57, -0.05)
_NOZZLE = (-0.1, -0.33), (0.1, -0.33), (0.18, -0.47), (-0.18, -0.47)


def draw_lunar_lander(state: LunarLanderState, action: int = engines.IDLE) -> Image.Image:
    """Returns a 600 x 430 image of the lander and the terrain.

    Args:
        state: The state of one episode, without lane axes.
        action: The action whose engine flame is drawn.
    """
    image = _render_background(tuple(np.asarray(state.heights).tolist())).copy()
    origin, outcome = state.pose.origin, Outcome(int(state.outcome))
    position, angle = Vector(float(origin.x), float(origin.y)), float(state.pose.angle)
    if math.isfinite(position.x + position.y + angle):
        renderer = _LanderRenderer(ImageDraw.Draw(image), position, _make_rotation(angle))
        renderer.draw_flame(int(action), phase=int(state.time) % 3)
        for leg in state.legs:
            renderer.draw_leg(leg)
        renderer.draw_hull()
        if outcome == Outcome.CRASHED:
            renderer.draw_explosion()
    suffix = "" if outcome == Outcome.FLYING else f" - {outcome.name}"
    px.write_label(image, f"STEP {int(state.time)}{suffix}", 4, 4)
    return px.upscale_image(image, _ZOOM)


def _make_rotation(angle: float) -> Vector:
    return Vector(math.cos(angle), math.sin(angle))


def _to_pixel(position: Vector) -> Point:
    return round((position.x + WORLD_HALF_WIDTH) * _SCALE), round((_VIEW_HEIGHT - position.y) * _SCALE)


@functools.lru_cache(maxsize=1)
def _render_background(heights: tuple[float, ...]) -> Image.Image:
    image = Image.new("RGB", _IMAGE_SIZE, px.INK)
    canvas = ImageDraw.Draw(image)
    _draw_sky(canvas)
    surface = [_to_pixel(Vector(x, y)) for x, y in zip(VERTEX_X.tolist(), heights, strict=True)]
    for depth, color in (0, px.SILVER), (3, px.GRAY):
        canvas.polygon([*((x, y + depth) for x, y in surface), _IMAGE_SIZE, (0, _IMAGE_SIZE[1])], color)
    for index, (left, right) in enumerate(itertools.pairwise(surface)):
        x, y, size = left[0] + 15, max(left[1], right[1]) + 10 + index * 11 % 26, 4 + index * 3 % 5
        canvas.ellipse((x - size, y + 1, x + size, y + size), px.SILVER)
        canvas.ellipse((x - size, y, x + size, y + size - 1), px.SLATE)
    (left_x, pad_y), (right_x, _) = (surface[index] for index in PAD_VERTEX_INDICES)
    for index, x in enumerate(range(left_x, right_x, 4)):
        canvas.rectangle((x, pad_y, x + 4, pad_y + 2), px.SLATE if index % 2 else px.GOLD)
    for x, side in (left_x, -1), (right_x, 1):
        canvas.polygon([(x, pad_y - 20), (x + 9 * side, pad_y - 16), (x, pad_y - 12)], px.RED)
        canvas.line((x, pad_y - 20, x, pad_y - 1), px.WHITE)
    return image


def _draw_sky(canvas: ImageDraw.ImageDraw) -> None:
    for index, star in enumerate(np.random.default_rng(0).integers(_IMAGE_SIZE, size=(90, 2)).tolist()):
        canvas.point(star, px.SLATE if index % 4 else px.WHITE)
    canvas.ellipse((246, 20, 268, 42), px.WATER)
    canvas.polygon([(251, 25), (258, 23), (259, 28), (255, 30), (256, 36), (252, 32)], px.GREEN)
    canvas.polygon([(261, 32), (266, 30), (265, 36), (261, 38)], px.GREEN)


class _LanderRenderer:
    def __init__(self, canvas: ImageDraw.ImageDraw, origin: Vector, rotation: Vector) -> None:
        self._canvas, self._origin, self._rotation = canvas, origin, rotation

    def _to_pixels(self, polygon: Polygon) -> list[Point]:
        return [_to_pixel(self._origin + Vector(x, y).rotate(self._rotation)) for x, y in polygon]

    def _fill(self, polygon: Polygon, color: px.Color) -> None:
        self._canvas.polygon(self._to_pixels(polygon), color)

    def draw_flame(self, action: int, phase: int) -> None:
        if action == engines.MAIN:
            for size, color in (1, px.ORANGE), (0.55, px.WHITE):
                tip = 0, -0.45 - size * (0.8 + 0.15 * phase)
                self._fill([(-0.22 * size, -0.5), (0.22 * size, -0.5), tip], color)
        elif action in (engines.LEFT, engines.RIGHT):
            side = 1 if action == engines.LEFT else -1
            self._fill([(0.5 * side, 0.3), (0.5 * side, 0.5), ((1 + 0.08 * phase) * side, 0.4)], px.CYAN)

    def draw_leg(self, leg: Leg) -> None:
        inner, outer = FOOT_VERTICES
        foot = ((inner + outer) * 0.5).rotate(_make_rotation(float(leg.joint_angle)))
        x, y = leg.side * foot.x, foot.y + 1 / _SCALE
        for anchor in (0.55 * leg.side, -0.05), (0.4 * leg.side, -0.33):
            self._canvas.line(self._to_pixels([anchor, (x, y)]), px.SILVER)
        color = px.LIME if leg.contact_sensor else px.WHITE
        self._canvas.line(self._to_pixels([(x - 0.12, y), (x + 0.12, y)]), color)

    def draw_hull(self) -> None:
        self._fill(_NOZZLE, px.GRAY)
        self._fill([(vertex.x, vertex.y) for vertex in HULL_VERTICES], px.WHITE)
        self._fill(_DESCENT_STAGE, px.GOLD)
        ((x, y),) = self._to_pixels([(0, 0.27)])
        self._canvas.ellipse((x - 2, y - 2, x + 2, y + 2), px.BLUE, px.NAVY)

    def draw_explosion(self) -> None:
        rays = [_make_rotation(index * math.tau / 14) * (0.5 if index % 2 else 1.1) for index in range(14)]
        for size, color in (1, px.RED), (0.7, px.ORANGE), (0.4, px.GOLD):
            self._fill([(ray.x * size, ray.y * size) for ray in rays], color)
