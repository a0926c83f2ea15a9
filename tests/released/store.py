"""Stores reference runs with the installed popjax: `python -m tests.released.store [NAME...]`.

Each run has two generations. Its `next_metrics.csv` holds the two rows that a resume added to a copy.
"""

import shutil
import sys
import tempfile
from importlib import metadata
from pathlib import Path

import numpy as np
from evosax.algorithms import xNES
from gymnasium import spaces

import popjax
from popjax.strategies import as_strategy
from tests.released import objects

DIRECTORY = Path(__file__).parent
NEXT_METRICS = "next_metrics.csv"

# Episodes are short, so that they do not amplify differences in rounding between processors.
COMMON_SETTINGS = {
    "generations": 2,
    "population": 8,
    "episodes": 2,
    "validate_every": 2,
    "validation_episodes": 8,
    "test_episodes": 8,
}
CARTPOLE = {"env": "cartpole", "hidden": (3,), "max_steps": 40}
LANDER = {"env": "lunar-lander", "hidden": (3,), "max_steps": 20}
PENDULUM = {"env": "gymnax:Pendulum-v1", "hidden": (3,), "max_steps": 10}
FROZEN_LAKE = {
    "env": "gymnax:FrozenLake-misc",
    "hidden": (3,),
    "max_steps": 60,
    "test_episodes": 256,
    "population": 32,
}
MARIO = {"env": "mario", "hidden": (3,), "sensors": "small", "max_steps": 60}
A2C = {"strategy": "a2c", "episodes": 1, "horizon": 4, "updates": 4, "critic_hidden": (3,)}
TPG = {"strategy": "tpg", "max_teams": 64, "max_programs": 256, "max_team_size": 8, "max_instructions": 8}
EVOSAX_NAMES = (
    *("PGPE", "SimpleGA", "xNES", "MA_ES", "LM_MA_ES"),
    *("iAMaLGaM_Full", "iAMaLGaM_Univariate", "SAMR_GA", "PSO"),
)

# With the seed 0, the FrozenLake policies score 0 under any encoding.
SETTINGS = {
    "cma-es": CARTPOLE,
    "cma-es-restarts": PENDULUM | {"restarts": 1},
    "sep-cma-es": CARTPOLE | {"strategy": "sep-cma-es", "sample": True},
    "open-es": LANDER | {"strategy": "open-es", "policy": "srn"},
    "deep-ga": PENDULUM | {"strategy": "deep-ga", "policy": "gru"},
    "mu-plus-lambda": CARTPOLE | {"strategy": "mu-plus-lambda", "shared_episodes": False},
    "tpg": {"env": "cartpole", "max_steps": 40} | TPG,
    "custom-strategy": {"env": "cartpole", "hidden": (3,), "max_steps": 40},
    "evosax-instance": PENDULUM,
    **{f"evosax-{name}": PENDULUM | {"strategy": f"evosax:{name}"} for name in EVOSAX_NAMES},
    "a2c-cartpole": CARTPOLE | A2C | {"max_steps": 1000},
    "a2c-lunar-lander": LANDER | A2C,
    "a2c-continuous-action": PENDULUM | A2C,
    "a2c-discrete-observation": FROZEN_LAKE | A2C | {"seed": 3},
    "a2c-boolean-observation": A2C | {"hidden": (3,)},
    "a2c-mario": MARIO | A2C,
    "mario": MARIO,
    "gymnax-discrete-observation": FROZEN_LAKE | {"seed": 4},
    "gymnax-boolean-observation": {"hidden": (3,)},
    "gymnax-dict-observation": {"hidden": (3,)},
    "gymnax-learned-carry": {"env": "gymnax:Pendulum-v1", "max_steps": 10},
    "gymnax-conv": {
        "env": "gymnax:Breakout-MinAtar",
        "policy": "conv",
        "channels": (1,),
        "hidden": (3,),
        "max_steps": 20,
    },
    "gymnasium-continuous-action": {"env": "gymnasium:Pendulum-v1", "hidden": (3,), "max_steps": 10},
    "gymnasium-multidiscrete-action": {"hidden": (3,)},
    "gymnasium-multibinary-action": {"hidden": (3,)},
    "gymnasium-board": {"strategy": "sep-cma-es"},
}


def make_objects(name):
    """Returns the user-defined `env`, `policy` and `strategy` of the run `name`, as keyword arguments."""
    match name:
        case "custom-strategy":
            return {"strategy": objects.BestMemberStrategy(population=8)}
        case "evosax-instance":
            algorithm = xNES(8, np.zeros(16, np.float32))
            return {"strategy": as_strategy(algorithm, algorithm.default_params.replace(std_init=0.3))}
        case "a2c-boolean-observation" | "gymnax-boolean-observation":
            return {"env": objects.BooleanSwitches()}
        case "gymnax-dict-observation":
            return {"env": objects.DictSwitches()}
        case "gymnax-learned-carry":
            return {"policy": objects.LearnedCarryNetwork()}
        case "gymnasium-multidiscrete-action":
            observation_space = spaces.Dict(index=spaces.Discrete(3, start=1), mask=spaces.MultiBinary(2))
            action_space = spaces.MultiDiscrete([3, 2], start=[1, 4])
            return {"env": objects.RandomObservations(observation_space, action_space)}
        case "gymnasium-multibinary-action":
            observation_space = spaces.Box(0, 1, (3,), np.bool_)
            return {"env": objects.RandomObservations(observation_space, spaces.MultiBinary(3))}
        case "gymnasium-board":
            env = objects.RandomObservations(spaces.Box(0, 1, (4, 4, 16)), spaces.Discrete(3))
            return {"env": env, "policy": objects.BoardNetwork()}
    return {}


def store_run(name):
    run_directory = DIRECTORY / metadata.version("popjax") / name
    popjax.train(out=run_directory, progress=False, **COMMON_SETTINGS | SETTINGS[name] | make_objects(name))
    with tempfile.TemporaryDirectory() as copy_directory:
        shutil.copytree(run_directory, copy_directory, dirs_exist_ok=True)
        run = popjax.resume(copy_directory, generations=4, progress=False, **make_objects(name))
    run.history[2:].drop(columns="seconds").to_csv(run_directory / NEXT_METRICS, index=False)

    (run_directory / ".lock").unlink()
    shutil.rmtree(run_directory / "checkpoints" / "1", ignore_errors=True)
    # Orbax writes the absolute path into this file.
    (run_directory / "checkpoints" / "2" / "commit_success.txt").write_text(
        "Checkpoint commit was successful\n"
    )


if __name__ == "__main__":
    for run_name in sys.argv[1:] or SETTINGS:
        store_run(run_name)
