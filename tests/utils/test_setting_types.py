"""Numbers and names as users type them give the intended value, or an error that names the ambiguity."""

import re
import tomllib

import pytest

from popjax.config.resolution import resolve_settings
from popjax.envs.resolution import describe_env
from popjax.utils.setting_types import TomlFloat, parse_env_options


def resolve_setting(name, value):
    return getattr(resolve_settings({"env": "mario", name: value}), name)


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("generations", "1e+3", 1000),
        ("generations", " 1.5E3 ", 1500),
        ("generations", "1_000", 1000),
        ("generations", "1000.0", 1000),
        ("generations", "1.000e3", 1000),
        ("sigma", "1.000", 1.0),
        ("hidden", "64,128", (64, 128)),
        ("hidden", "8, 128", (8, 128)),
        ("hidden", "[8,128]", (8, 128)),
        ("hidden", "1e+2,10", (100, 10)),
        ("level_seeds", "7,100", (7, 100)),
        ("level_seeds", "999..1e3", (999, 1000)),
    ],
)
def test_unambiguous_text_is_parsed(name, text, expected):
    assert resolve_setting(name, text) == expected


@pytest.mark.parametrize(
    ("name", "text", "remedy"),
    [
        ("generations", "1.000", "1000"),
        ("generations", "1,000", "1000"),
        ("evaluations", "2.500.000", "2500000"),
        ("population", "10.000", "10000"),
        ("seed", "1.000", "1000"),
        ("sigma", "0,5", "1.5"),
        ("seconds", "1,500", "1500"),
        ("hidden", "1,024", "1024"),
        ("hidden", "1 024", "1024"),
        ("hidden", "1,500", "'1, 500'"),
        ("hidden", "512,2,048", "2048"),
        ("level_seeds", "1..10,000", "10000"),
    ],
)
def test_ambiguous_text_is_rejected(name, text, remedy):
    with pytest.raises(ValueError, match=f"{name} = .*ambiguous.*{re.escape(remedy)}"):
        resolve_setting(name, text)


def test_toml_float_is_ambiguous_only_for_an_integer_setting():
    table = tomllib.loads("grouped = 1.000\nscientific = 1e3", parse_float=TomlFloat)
    assert resolve_setting("sigma", table["grouped"]) == 1
    assert resolve_setting("generations", table["scientific"]) == 1000
    assert parse_env_options(table) == {"grouped": 1.0, "scientific": 1000.0}
    with pytest.raises(ValueError, match=r"1\.000 is ambiguous"):
        resolve_setting("generations", table["grouped"])


def test_option_values_are_parsed_as_numbers_or_rejected():
    assert parse_env_options("wind=.5, gravity=-5., size=[1,2]") == {
        "wind": 0.5,
        "gravity": -5,
        "size": [1, 2],
    }
    with pytest.raises(ValueError, match="-9,8 is ambiguous"):
        parse_env_options("gravity=-9,8")


@pytest.mark.parametrize(
    ("env_id", "expected"),
    [
        ("LunarLander-v3", ["lunar-lander", "gymnasium:LunarLander-v3"]),
        ("acrobot-v1", ["gymnax:Acrobot-v1", "gymnasium:Acrobot-v1"]),
        ("Blackjack-v0", ["gymnasium:Blackjack-v1"]),
        ("Unregistered-v1", []),
    ],
)
def test_id_without_prefix_suggests_only_environments_that_exist(env_id, expected):
    with pytest.raises(ValueError, match="unknown name") as error:
        describe_env(env_id)
    assert re.findall("'(.*?)'", str(error.value).partition("did you mean")[2]) == expected
