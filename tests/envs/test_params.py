"""`env_options`: setting the fields of an environment's params by name."""

from typing import NamedTuple

import gymnasium
import gymnax
import jax
import numpy as np
import pytest
from flax import struct

import popjax_envs
from popjax.envs.params import refresh_params, set_params
from popjax.envs.resolution import make_task, resolve_env
from popjax.training.context import resolve_arguments
from popjax.utils.setting_types import parse_env_options


class Link(NamedTuple):
    mass: np.ndarray
    friction: float = 0.5


@struct.dataclass
class Params:
    links: dict
    gravity: tuple = (0.0, 0.0, -9.8)
    scale: float = 1
    count: int = 3
    is_slippery: bool = False
    solver: str = struct.field(pytree_node=False, default="newton")


PARAMS = Params({"arm": Link(np.ones(2, np.float32)), "leg": Link(np.ones((2, 3), np.float32))})


def make_training_params(env, **settings):
    settings, user_objects, _ = resolve_arguments(env, None, settings)
    return make_task(settings, user_objects.env).get_training_env(0).params


@pytest.mark.parametrize(
    "options",
    [
        "arm.mass=[2, 3], links.leg.mass[1]=4,gravity[-1]=-1, scale=0.5, count=5, is_slippery=true,solver=cg",
        {"links": {"arm": {"mass": np.array([2, 3])}}, "leg.mass": [[1] * 3, [4] * 3], "gravity": (0, 0, -1)}
        | {"scale": np.float32(0.5), "count": 5.0, "is_slippery": True, "solver": "cg"},
    ],
)
def test_fields_are_set_by_path_and_keep_their_types(options):
    params = set_params(PARAMS, parse_env_options(options))
    np.testing.assert_array_equal(params.links["arm"].mass, np.float32([2, 3]), strict=True)
    np.testing.assert_array_equal(params.links["leg"].mass, np.float32([[1] * 3, [4] * 3]), strict=True)
    assert repr((params.gravity, params.scale, params.count)) == "((0.0, 0.0, -1.0), 0.5, 5)"
    assert (params.is_slippery, params.solver) == (True, "cg")
    assert PARAMS.links["leg"].mass.max() == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gravty": 1}, "unknown name 'gravty'; did you mean 'gravity'.*links.arm.mass"),
        ({"friction": 1}, "ambiguous; choose from links.arm.friction, links.leg.friction"),
        ({"arm.mass": [1, 2, 3]}, r"list of shape \[2\], not shape \[3\]"),
        ({"gravity[3]": 1}, r"out of range for shape \[3\]"),
        ({"scale": "big"}, "scale = 'big': expected a number"),
        ({"scale": True}, "expected a number"),
        ({"scale": float("nan")}, "expected a number"),
        ({"count": 1.5}, "expected an integer"),
        ({"is_slippery": 2}, "expected true or false"),
        ({"solver": 2}, "holds a str"),
    ],
)
def test_invalid_option_is_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        set_params(PARAMS, options)


def test_traced_value_is_accepted():
    masses = jax.vmap(lambda x: set_params(PARAMS, {"arm.mass[0]": x}).links["arm"].mass)(np.float32([2, 3]))
    np.testing.assert_array_equal(masses, [[2, 1], [3, 1]])


def test_options_reach_named_environments_and_objects():
    assert make_training_params("cartpole", env_options="length=1").length == 1
    assert make_training_params("cartpole", env_options="max_steps_in_episode=9").max_steps_in_episode == 9
    assert make_training_params("lunar-lander", env_options={"gravity": -5}).gravity == -5
    assert make_training_params("mario", level_seeds=1, env_options="start_mode=1").start_mode == 1
    env = popjax_envs.CartPole()
    params = make_training_params((env, env.default_params.replace(gravity=5.0)), env_options="length=1")
    assert (params.gravity, params.length) == (5, 1)


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        ("cartpole", "length=0", "length must be positive"),
        ("lunar-lander", "continuous=true", "unknown name 'continuous'.*main_engine_power"),
        ("mario", "start_mode=3", "start_mode"),
        (gymnasium.make("CartPole-v1"), "length=1", "cannot change a Gymnasium object"),
    ],
)
def test_invalid_option_of_an_environment_is_rejected(env, options, message):
    with pytest.raises(ValueError, match=message):
        make_training_params(env, env_options=options, **({"level_seeds": 1} if env == "mario" else {}))


def test_derived_fields_of_a_gymnax_pair_follow_unless_they_were_set():
    env, params = gymnax.make("CartPole-v1")
    heavy = params.replace(masscart=100.0, length=2.0)
    derived = resolve_env((env, heavy)).params
    assert (derived.total_mass, derived.polemass_length) == pytest.approx((100.1, 0.2))
    assert resolve_env((env, heavy.replace(total_mass=7.0))).params.total_mass == 7
    assert jax.jit(refresh_params)(heavy).total_mass == pytest.approx(100.1)
    assert resolve_env((env, heavy), encoding=1).params == heavy  # Stored runs keep their dynamics.


@pytest.mark.parametrize("env", ["cartpole", "gymnax:CartPole-v1", "gymnasium:CartPole-v1", "mario"])
@pytest.mark.parametrize(("train_max_steps", "expected"), [(20, 20), (900, 100)])
def test_train_max_steps_only_lowers_the_training_limit(env, train_max_steps, expected):
    settings = {"max_steps": 100, "train_max_steps": train_max_steps}
    task = make_task(
        resolve_arguments(env, None, settings | ({"level_seeds": 1} if env == "mario" else {}))[0]
    )
    resolved_envs = task.get_training_env(0), task.get_replay_episode(1).resolved_env
    assert [env.get_step_limit(params) for env, params in resolved_envs] == [expected, 100]
