"""The renderers of Mario and CartPole show each part of a state at its position."""

import numpy as np
import pytest

from popjax_envs import pixel_art as px
from popjax_envs.cartpole.drawing import draw_cartpole
from popjax_envs.mario.drawing import (
    EntitySprite,
    PlayerSprite,
    Scene,
    draw_level,
    draw_population,
    draw_scene,
)
from popjax_envs.mario.generator import generate_level
from popjax_envs.mario.level import COLUMN_COUNT, ROW_COUNT, Kind, Level, Tile

TILES = np.zeros((ROW_COUNT, COLUMN_COUNT), np.uint8)
TILES[13], TILES[14] = Tile.GROUND, Tile.BURIED
FLAT_LEVEL = Level(TILES, [], 270)
PLAYER = PlayerSprite(
    1000.0, 207.0, facing=1, mode=2, ducking=False, on_ground=True, invulnerable=False, status=0
)


def make_scene(player=PLAYER, figures=(), tiles=TILES, frame=0):
    return Scene(tiles, FLAT_LEVEL.exit_col, frame, player, figures)


def make_tiles(tile, rows=10, columns=65):
    tiles = TILES.copy()
    tiles[rows, columns] = tile
    return tiles


def get_bounding_box(mask):
    rows, columns = np.nonzero(mask)
    return columns.min(), rows.min(), columns.max() + 1, rows.max() + 1


def find_changed_box(before, after):
    return get_bounding_box((np.asarray(before) != np.asarray(after)).any(axis=-1))


def find_center_x(image, color):
    left, _, right, _ = get_bounding_box((np.asarray(image) == color).all(axis=-1))
    return (left + right) / 2


def are_all_distinct(images):
    return len({image.tobytes() for image in images}) == len(images)


@pytest.mark.parametrize(("x", "expected_x"), [(32, 64), (1000, 320), (5100, 600)])
def test_camera_follows_player_within_level_bounds(x, expected_x):
    image = draw_scene(make_scene(PLAYER._replace(x=x)))
    assert (image.size, image.mode) == ((640, 480), "RGB")
    assert find_center_x(image, px.ORANGE) == pytest.approx(expected_x, abs=2)


def test_player_states_render_distinctly():
    changes = [{}, {"mode": 0}, {"mode": 1}, {"facing": -1}, {"ducking": True}, {"on_ground": False}]
    changes += [{"invulnerable": True}, {"status": 1}, {"status": 2}]
    images = [draw_scene(make_scene(PLAYER._replace(**change), frame=2)) for change in changes]
    assert are_all_distinct(images)


def test_sprites_render_distinctly():
    figures = [EntitySprite(kind, 1060, 207, -1, False, False) for kind in Kind]
    for enemy in figures[Kind.GOOMBA : Kind.PIRANHA]:
        figures += [enemy._replace(winged=True), enemy._replace(heading=1)]
    figures.append(figures[Kind.GOOMBA]._replace(dying=True))
    images = [draw_scene(make_scene(figures=[figure])) for figure in figures]
    assert are_all_distinct(images)
    assert images[Kind.NONE] == draw_scene(make_scene())


def test_tiles_render_distinctly_within_their_cell():
    images = {tile: draw_scene(make_scene(tiles=make_tiles(tile))) for tile in Tile if tile != Tile.BURIED}
    assert are_all_distinct(images.values())
    assert find_changed_box(images[Tile.EMPTY], images[Tile.BRICK]) == (400, 320, 432, 352)


def test_pipe_occludes_retracted_piranha():
    tiles = make_tiles(Tile.PIPE, slice(11, 13), slice(65, 67))
    retracted = EntitySprite(Kind.PIRANHA, 65 * 16 + 15, 11 * 16 + 24, 1, False, False)
    baseline = draw_scene(make_scene(tiles=tiles))
    assert draw_scene(make_scene(figures=[retracted], tiles=tiles)) == baseline
    assert draw_scene(make_scene(figures=[retracted._replace(y=170)], tiles=tiles)) != baseline


@pytest.mark.parametrize("grid", [0, 1])
@pytest.mark.parametrize(("y", "row"), [(207, 13), (-5, 1)])
def test_sensor_bit_highlights_its_cell(grid, y, row):
    sensors, scene = np.zeros((2, 7, 7), bool), make_scene(PLAYER._replace(y=y))
    baseline = draw_scene(scene, sensors)
    sensors[grid, 4, 6] = True
    left, top, right, bottom = find_changed_box(baseline, draw_scene(scene, sensors))
    assert ((left + right) / 2, (top + bottom) / 2) == (416, 32 * row + 16)


def test_each_button_highlights_its_indicator():
    baseline = draw_scene(make_scene(), buttons=[False] * 5)
    left_edges = [
        find_changed_box(baseline, draw_scene(make_scene(), buttons=buttons))[0]
        for buttons in np.eye(5, dtype=bool)
    ]
    assert left_edges == sorted(set(left_edges))


def test_overlay_of_wrong_shape_is_rejected():
    with pytest.raises(ValueError, match="sensors must have shape"):
        draw_scene(make_scene(), sensors=np.zeros((7, 7), bool))
    with pytest.raises(ValueError, match="five booleans"):
        draw_scene(make_scene(), buttons=[True])


def test_population_camera_ignores_dead_players():
    players = [PLAYER._replace(x=3000, status=2), PLAYER._replace(x=900), PLAYER]
    image = draw_population(FLAT_LEVEL, players, 0)
    assert find_center_x(image, px.ORANGE) == pytest.approx(640, abs=2)  # Only the leading player is opaque.
    assert find_center_x(image.crop((0, 480, 960, 525)), px.RED) == pytest.approx(3000 * 960 / 5120, abs=2)


def test_finished_and_empty_populations_render():
    populations = [[], [PLAYER._replace(status=1)], [PLAYER._replace(status=2, y=270)]]
    images = [draw_population(FLAT_LEVEL, players, 0) for players in populations]
    assert are_all_distinct(images)
    assert {image.size for image in images} == {(960, 525)}


def test_large_population_fits_one_gif_palette():
    level, rng, colors = generate_level(1, 5), np.random.default_rng(0), set()
    for max_x in range(400, 4800, 400):
        positions = rng.uniform((max_x - 320, 60), (max_x, 240), (500, 2))
        players = [PLAYER._replace(x=x, y=y, mode=index % 3) for index, (x, y) in enumerate(positions)]
        colors |= {color for _, color in draw_population(level, players, 0).getcolors()}
    assert len(colors) < 160


def test_level_image_shows_spawn_points():
    baseline, image = draw_level(FLAT_LEVEL), draw_level(Level(TILES, [(Kind.GOOMBA, 0, 100, 12)], 270))
    assert image.size == (5120, 240)
    left, _, right, bottom = find_changed_box(baseline, image)
    assert (left, right, bottom) == (1600, 1616, 208)


@pytest.mark.parametrize("x_limit", [2.4, 10.0])
def test_cartpole_image_shows_position_and_angle(x_limit):
    images = [draw_cartpole(x, 0.0, 0, x_limit) for x in (-x_limit, 0.0, x_limit)]
    assert images[0].size == (480, 240)
    assert [find_center_x(image, px.BLUE) for image in images] == pytest.approx([40, 240, 440], abs=2)
    assert find_center_x(draw_cartpole(0.0, 0.5, 0, x_limit), px.GOLD) > find_center_x(images[1], px.GOLD)
