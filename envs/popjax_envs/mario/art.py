"""Images of the player, a small robot, and of the sprites.

Each faces right and is anchored at its bottom row. Each letter is a color of the shared palette.
"""

import re
from functools import cache

from PIL import Image, ImageOps

from popjax_envs.mario.level import Kind
from popjax_envs.mario.player import FIRE, SMALL
from popjax_envs.pixel_art import GRAY, SILVER, SLATE, add_outline, make_image

# The player is composed of stacked parts. M and D are placeholders for the main and dark colors of its mode.
_MODE_COLORS = ("wi", "bn", "ou")
_ANTENNA = "....rr...... ....rr...... ....s......."
_FLAME = ".....y...... ...yyy...... ...ywyy..... ...ywwy..... ....s......."
_HEAD = """
    ..MMMMMMMM..
    .MMMMMMMMMM.
    MMMM#######M
    DMM###c##c##
    DMM###c##c##
    DMMM#######M
    .DMMMMMMMMM.
    ..DDDDDDDD..
"""
_TORSO = """
    ....ssss....
    ..MMMMMMMM..
    ssMMMMwwwMM.
    ssDDMMwywMM.
    ssDDMMwwwMM.
    ssDDMMMMMMM.
    ..wwMMMMMM..
    ..DDDDDDDD..
"""
_LEGS = {
    "stand": "...ss..ss... ...ss..ss... ...DDD.DDD..",
    "stride": "..ss....ss.. .ss......DDD .DD.........",
    "jump": "..ss...sDDD. .DDs........ .DD.........",
}

_SLIME = """
    .....vvvv.....
    ...vvvvvvvv...
    ..vvkkvvvvvv..
    .vvkvvvvvvvvv.
    .vvvvvwwvvwwv.
    vvvvvvw#vvw#vv
    vvvvvvw#vvw#vv
    vvvvvvvvvvvvvv
    pvvvvvvv###vvv
    ppvvvvvvvvvvvp
    .pppppppppppp.
"""
_SNAIL_NECK = """
    .........ww..ww
    .........w#..w#
    .........ww..ww
    ..........a..a.
    ..........a..a.
    ..........aaaa.
    .........aaaaaa
    .........aaaaaa
    .........aaa###
    ..........aaaa.
"""
_SPIRAL = """
    ...MMMMM...
    .MMMMMMMMM.
    .MMDDDDDMM.
    MMDMMMMMDMM
    MMDMMDDMMDM
    MMDMDMMMMDM
    MMDMDMMMDMM
    MMDMMDDDMMM
    .MMDMMMMMM.
    ..MMDDDDD..
"""
_SNAIL_FOOT = ".aaaaaaaaaaaaa. tttttttttttttt."
_URCHIN = """
    .......w.......
    ..w....w....w..
    ..ww..www..ww..
    ...wwssssswww..
    ....sssssss....
    wwwssssssssswww
    .wwsssyyssyyww.
    ...sssy#ssy#...
    ..wsssssssssw..
    .wwsssssssssww.
    ....sssssss....
    ....oo...oo....
"""
_LEAPING_FISH = """
    ..kk......kk..
    .kkkw....wkkk.
    .kkk......kkk.
    .kkkkw..wkkkk.
    .kkkk....kkkk.
    .kwwkk..kkkww.
    .kw#kkkkkkkww.
    .kkkkkkkkkkww.
    rkkkkkkkkkkwwr
    rrkkrkkrkkwwrr
    rrkkkrrkkkww.r
    r..kkkkkkww...
    ....kkkkww....
    .....kkkk.....
    .....rrrr.....
    ....rrrrrr....
    ...rrr..rrr...
"""
_ROCKET = """
    ...rr...........
    ...rrr..........
    ....iiiiiiiir...
    .oosiiiiinnirr..
    oyysiiiiincirrrr
    .ooseeeeeeeerr..
    ....eeeeeeeer...
    ...rrr..........
    ...rr...........
"""
_SPARK = "..oo.. .oyyo. oywwyo oywwyo .oyyo. ..oo.."
_BATTERY = """
    ...iii...
    wwwwwwwww
    bbbbbybbn
    bbbbyybbn
    bbbyybbbn
    bbyyyyybn
    bbbbyybbn
    bbbyybbbn
    bbbybbbbn
    bbbbbbbbn
    iiiiiiiii
"""
_TORCH = """
    .....r....
    ....rr....
    ...rrrr.r.
    .r.rorrrr.
    .rrooorrrr
    rrooyoorrr
    rroyyyoorr
    rroywyyorr
    .roywwyor.
    ssssssssss
    .eeeeeeee.
    ...ssss...
"""
_WINGS = (
    "ww...... wwww.... iwwwww.. .iwwwww. ..iiwwww ....iiww",
    "........ ........ ...wwwww .wwwwwww wwwwiii. iiii....",
)
_SNAIL_COLORS = {Kind.RED_KOOPA: "ru", Kind.GREEN_KOOPA: "gf"}


def _apply_colors(rows: str, colors: str) -> str:
    return rows.translate(str.maketrans("MD", colors))


_BODIES = {
    Kind.GOOMBA: _SLIME,
    Kind.SPIKY: _URCHIN,
    Kind.PIRANHA: _LEAPING_FISH,
    Kind.BULLET: _ROCKET,
    Kind.SHELL: _apply_colors(_SPIRAL, "cn"),
    Kind.FIREBALL: _SPARK,
    Kind.MUSHROOM: _BATTERY,
    Kind.FIRE_FLOWER: _TORCH,
}


@cache
def get_player_image(mode: int, facing_left: bool, pose: str, silhouette: bool = False) -> Image.Image:
    """Returns the player in `pose` "stand", "stride", "jump" or "duck". A `silhouette` has a single color."""
    parts = [_FLAME if mode == FIRE else _ANTENNA, _HEAD]
    if pose == "duck":
        parts.append(".sDDDssDDDs.")
    else:
        parts += [_TORSO, _LEGS[pose]] if mode != SMALL else _LEGS[pose].split()[1:]
    rows = " ".join(parts)
    if silhouette:
        rows = re.sub(r"\w", "M", rows)
    image = add_outline(make_image(_apply_colors(rows, _MODE_COLORS[mode])))
    return ImageOps.mirror(image) if facing_left else image


@cache
def get_sprite_image(
    kind: Kind, facing_left: bool, winged: bool, dying: bool, animation_frame: int
) -> Image.Image:
    """Returns the image of a sprite in `animation_frame` 0 or 1."""
    body = _make_snail(_SNAIL_COLORS[kind]) if kind in _SNAIL_COLORS else make_image(_BODIES[kind])
    if animation_frame and not dying and kind <= Kind.GREEN_KOOPA:  # The walk cycle squashes these kinds.
        body = body.resize((body.width, body.height - 1), Image.Resampling.NEAREST)
    image = add_outline(body)
    if winged:
        image = _add_wing(image, add_outline(make_image(_WINGS[animation_frame])))
    if dying:
        image = make_dead_image(image)
    return ImageOps.mirror(image) if facing_left else image


def make_dead_image(image: Image.Image) -> Image.Image:
    """Returns `image` flipped vertically and reduced to three grays."""
    shades = [SLATE] * 112 + [GRAY] * 58 + [SILVER] * 86
    grayscale = (
        image.convert("L").convert("RGB").point([shade[band] for band in range(3) for shade in shades])
    )
    grayscale.putalpha(image.getchannel("A"))
    return ImageOps.flip(grayscale)


def make_blink_image(image: Image.Image) -> Image.Image:
    """Returns `image` with every other row transparent."""
    striped = image.copy()
    for row in range(0, image.height, 2):
        striped.paste((0, 0, 0, 0), (0, row, image.width, row + 1))
    return striped


def _make_snail(colors: str) -> Image.Image:
    snail = make_image(_SNAIL_NECK + "..........aaaa. " * 9 + _SNAIL_FOOT)
    snail.alpha_composite(make_image(_apply_colors(_SPIRAL, colors)), (0, 9))
    return snail


def _add_wing(body: Image.Image, wing: Image.Image) -> Image.Image:
    # Both sides are padded, so that the body stays centered on its anchor.
    image = body.crop((-5, -4, body.width + 5, body.height))
    image.alpha_composite(wing, (0, image.height - 17))
    return image
