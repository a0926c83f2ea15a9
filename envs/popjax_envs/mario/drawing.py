"""Draws an episode, a population or a level from plain Python and NumPy values.

A position is the bottom center of a sprite, in level pixels, with y increasing downward.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, UInt8
from PIL import Image, ImageDraw

from popjax_envs import pixel_art as px
from popjax_envs.mario import art, background
from popjax_envs.mario.background import HEIGHT, WIDTH
from popjax_envs.mario.level import CELL_SIZE, COLUMN_COUNT, ROW_COUNT, Kind, Level, Tile

ZOOM = 2
SCENE_WIDTH = 320
POPULATION_WIDTH = 480

_RUNNING, _WON, LOST = range(3)
"""The values of `PlayerSprite.status`. `LOST` covers every outcome except a win."""
_POPULATION_OPACITY = 0.55
_MINIMAP_CELL_SIZE = POPULATION_WIDTH * ZOOM // COLUMN_COUNT
_MINIMAP_COLORS = np.full((len(Tile), 3), px.GRAY, np.uint8)
_MINIMAP_COLORS[[Tile.EMPTY, Tile.COIN]] = px.INK
_MINIMAP_COLORS[[Tile.GROUND, Tile.BURIED]] = px.SLATE
_MINIMAP_COLORS[Tile.PLATFORM] = px.FOREST
_STATUS_COLORS = {_RUNNING: px.GOLD, _WON: px.CYAN, LOST: px.RED}
_CROSS = px.make_image("r...r .r.r. ..r.. .r.r. r...r")
_BUTTON_ICONS = (
    px.make_image("...#. ..##. .###. ..##. ...#."),
    px.make_image(".#... .##.. .###. .##.. .#..."),
    px.make_image("..... ##### .###. ..#.. ....."),
    px.make_image("..#.. .###. ##### ..#.. ..#.."),
    px.make_image("#.#.. .#.#. ..#.# .#.#. #.#.."),
)


class PlayerSprite(NamedTuple):
    """The player's appearance in one frame."""

    x: float
    y: float
    facing: int  # -1 left, +1 right
    mode: int  # 0 small, 1 large, 2 fire
    ducking: bool
    on_ground: bool
    invulnerable: bool
    status: int  # 0 running, 1 won, 2 lost


class EntitySprite(NamedTuple):
    """The appearance of an enemy, item or projectile in one frame."""

    kind: int  # `Kind.NONE` is not drawn.
    x: float
    y: float
    heading: int
    winged: bool
    dying: bool


class Scene(NamedTuple):
    """Everything that is visible in one frame of an episode."""

    tiles: UInt8[np.ndarray, "15 320"]  # The current tiles, after block hits and coin pickups.
    exit_col: int
    frame: int
    player: PlayerSprite
    sprites: Sequence[EntitySprite]


def draw_scene(
    scene: Scene,
    sensors: Bool[np.ndarray, "2 size size"] | None = None,
    buttons: Sequence[bool] | Bool[np.ndarray, "5"] | None = None,
) -> Image.Image:
    """Draws the camera's view of one episode, at 640 x 480.

    Args:
        scene: The frame to draw.
        sensors: The terrain and sprite bits at [row, column], centered on the player's cell.
        buttons: Whether left, right, down, jump and run are held.

    Raises:
        ValueError: If `sensors` or `buttons` has the wrong shape.
    """
    player = scene.player
    left = _clamp_camera(player.x - SCENE_WIDTH // 2, SCENE_WIDTH)
    view = _draw_viewport(scene.tiles, scene.exit_col, scene.sprites, scene.frame, left, SCENE_WIDTH)
    _draw_player(view, player, scene.frame, left)
    outcome = {_RUNNING: "", _WON: " - WON", LOST: " - LOST"}[int(player.status)]
    px.write_label(view, f"DISTANCE {int(player.x)}{outcome}", 4, 4)
    if buttons is not None:
        _draw_buttons(view, buttons)
    view = px.upscale_image(view, ZOOM)
    if sensors is not None:
        _draw_sensors(view, np.asarray(sensors), player, left)
    return view


def draw_population(level: Level, players: Sequence[PlayerSprite], frame: int) -> Image.Image:
    """Draws a population in one level, above a minimap, at 960 x 525.

    The camera follows the furthest player that is still running, or the furthest of all if none is. Enemies
    are omitted, because they differ between the players' episodes.
    """
    running = [player for player in players if player.status == _RUNNING]
    leader = max(running or players, key=lambda player: player.x, default=None)
    left = _clamp_camera(leader.x - POPULATION_WIDTH * 2 // 3 if leader else 0, POPULATION_WIDTH)
    view = _draw_viewport(level.tiles, level.exit_col, (), frame, left, POPULATION_WIDTH)
    view = _blend_population(view, players, left)
    if leader:
        _draw_player(view, leader, frame, left)
        px.write_label(view, f"DISTANCE {int(leader.x)}", 4, 17)
    win_count = sum(player.status == _WON for player in players)
    win_label = f" - WON {win_count}" if win_count else ""
    px.write_label(view, f"RUNNING {len(running)}/{len(players)}{win_label}", 4, 4)
    image = Image.new("RGB", (POPULATION_WIDTH * ZOOM, HEIGHT * ZOOM + ROW_COUNT * _MINIMAP_CELL_SIZE))
    image.paste(px.upscale_image(view, ZOOM))
    image.paste(_draw_minimap(level, players, left), (0, HEIGHT * ZOOM))
    return image


def draw_level(level: Level) -> Image.Image:
    """Draws a whole level, at 5120 x 240, with an enemy on each spawn point."""
    view = _draw_viewport(level.tiles, level.exit_col, (), 0, 0, WIDTH)
    for kind, winged, column, row in level.spawns.tolist():
        # A piranha is drawn partly raised from the center of its pipe, which is two cells wide.
        x, y = (CELL_SIZE - 1, 3) if kind == Kind.PIRANHA else (CELL_SIZE // 2, CELL_SIZE - 1)
        _draw_sprite(
            view, EntitySprite(kind, column * CELL_SIZE + x, row * CELL_SIZE + y, -1, winged, False), 0, 0
        )
    return view


def _clamp_camera(left: float, width: int) -> int:
    return min(max(int(left), 0), WIDTH - width)


def _draw_viewport(
    tiles: UInt8[np.ndarray, "15 320"],
    exit_col: int,
    sprites: Sequence[EntitySprite],
    frame: int,
    left: int,
    width: int,
) -> Image.Image:
    view = background.draw_sky(left, width)
    piranhas = [sprite for sprite in sprites if sprite.kind == Kind.PIRANHA and not sprite.dying]
    others = [sprite for sprite in sprites if sprite.kind != Kind.NONE and sprite not in piranhas]
    layers = background.get_level_layers(tiles, exit_col)
    for layer, layer_sprites in zip(layers, (piranhas, others), strict=True):
        view.paste(layer, (-left, 0), layer)
        for sprite in layer_sprites:
            _draw_sprite(view, sprite, frame, left)
    return view


def _paste_anchored(view: Image.Image, image: Image.Image, x: int, y: int) -> None:
    view.paste(image, (x - image.width // 2, y + 1 - image.height), image)


def _draw_sprite(view: Image.Image, sprite: EntitySprite, frame: int, left: int) -> None:
    kind, animation_frame = Kind(int(sprite.kind)), int(frame) // 4 % 2
    image = art.get_sprite_image(
        kind, bool(sprite.heading < 0), bool(sprite.winged), bool(sprite.dying), animation_frame
    )
    _paste_anchored(view, image, int(sprite.x) - left, int(sprite.y))


def _get_player_image(player: PlayerSprite, silhouette: bool = False) -> Image.Image:
    if player.ducking:
        pose = "duck"
    elif not player.on_ground:
        pose = "jump"
    else:  # The walk cycle depends on x, so it pauses when the player stops.
        pose = "stride" if player.x // 12 % 2 else "stand"
    return art.get_player_image(int(player.mode), bool(player.facing < 0), pose, silhouette)


def _draw_player(view: Image.Image, player: PlayerSprite, frame: int, left: int) -> None:
    image = _get_player_image(player)
    if player.status == LOST:
        image = art.make_dead_image(image)
    elif player.invulnerable and frame // 2 % 2:
        image = art.make_blink_image(image)
    _paste_anchored(view, image, int(player.x) - left, int(player.y))


def _blend_population(view: Image.Image, players: Sequence[PlayerSprite], left: int) -> Image.Image:
    in_view = [player for player in players if -CELL_SIZE < player.x - left < view.width + CELL_SIZE]
    overlay = view.copy()
    for player in in_view:
        if player.status != LOST:
            image = _get_player_image(player, silhouette=True)
            _paste_anchored(overlay, image, int(player.x) - left, int(player.y))
    # Silhouettes and a single blend keep the number of colors within a GIF's palette.
    view = Image.blend(view, overlay, _POPULATION_OPACITY)
    for x, y in {(int(player.x), int(player.y)) for player in in_view if player.status == LOST}:
        _paste_anchored(view, _CROSS, x - left, min(y, HEIGHT - 2))
    return view


def _draw_minimap(level: Level, players: Sequence[PlayerSprite], left: int) -> Image.Image:
    image = px.upscale_image(Image.fromarray(_MINIMAP_COLORS[level.tiles]), _MINIMAP_CELL_SIZE)
    canvas, scale, bottom = ImageDraw.Draw(image), _MINIMAP_CELL_SIZE / CELL_SIZE, image.height - 1
    canvas.line(
        (level.exit_col * _MINIMAP_CELL_SIZE, 0, level.exit_col * _MINIMAP_CELL_SIZE, bottom), px.CYAN
    )
    canvas.rectangle((left * scale, 0, (left + POPULATION_WIDTH) * scale - 1, bottom), outline=px.SILVER)
    markers = {(int(player.status), int(player.x * scale), int(player.y * scale)) for player in players}
    for status, x, y in sorted(markers, reverse=True):  # Running players are drawn last, on top.
        y = min(max(y, 2), bottom)
        canvas.rectangle((x - 1, y - 2, x + 1, y), _STATUS_COLORS[status])
    return image


def _draw_buttons(view: Image.Image, buttons: Sequence[bool] | Bool[np.ndarray, "5"]) -> None:
    if len(buttons) != len(_BUTTON_ICONS):
        raise ValueError(f"buttons must be five booleans (left, right, down, jump, run), not {len(buttons)}")
    canvas = ImageDraw.Draw(view)
    for index, (held, icon) in enumerate(zip(buttons, _BUTTON_ICONS, strict=True)):
        x = view.width - 63 + 12 * index
        canvas.rounded_rectangle(
            (x, 4, x + 10, 14), 2, px.GOLD if held else px.SILVER, px.INK if held else px.GRAY
        )
        view.paste(px.INK if held else px.GRAY, (x + 3, 7), icon)


def _draw_sensors(
    view: Image.Image, sensors: Bool[np.ndarray, "2 size size"], player: PlayerSprite, left: int
) -> None:
    size = sensors.shape[-1] if sensors.ndim else 0
    if sensors.shape != (2, size, size):
        raise ValueError(f"sensors must have shape (2, size, size), not {sensors.shape}")
    canvas, cell_size = ImageDraw.Draw(view), CELL_SIZE * ZOOM
    # int() truncates toward zero, as the game does above the top of the level.
    x0 = (int(player.x / CELL_SIZE) - size // 2) * cell_size - left * ZOOM
    y0 = (int(player.y / CELL_SIZE) - size // 2) * cell_size
    canvas.rectangle((x0 - 1, y0 - 1, x0 + size * cell_size, y0 + size * cell_size), outline=px.SLATE)
    canvas.point(
        [(x0 + i * cell_size, y0 + j * cell_size) for i in range(1, size) for j in range(1, size)], px.SLATE
    )
    for grid, color, inset in zip(sensors, (px.WHITE, px.RED), (2, 0), strict=True):
        for row, column in np.argwhere(grid).tolist():
            x, y = x0 + column * cell_size, y0 + row * cell_size
            box = (x + inset, y + inset, x + cell_size - 1 - inset, y + cell_size - 1 - inset)
            canvas.rounded_rectangle(box, 4, outline=color, width=2)
