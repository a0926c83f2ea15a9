"""One of the three processes of `test_cluster`'s fixture.

Usage: `python -m tests.distributed.cluster_process DIRECTORY COORDINATOR PROCESS_ID`
"""

import gc
import json
import os
import sys
import warnings
from pathlib import Path

import numpy as np
import psutil

import popjax
from popjax.backends.host.worker_pool import keep_worker_pool
from popjax.distributed.process_group import get_process_group
from popjax.training.context import RunContext

SHORT_RUN = {
    "generations": 5,
    "validate_every": 2,
    "validation_episodes": 16,
    "test_episodes": 16,
    "progress": False,
}
UNEVEN_SHARDS = SHORT_RUN | {"env": "cartpole", "population": 13}
RUN_SETTINGS = {
    "uneven-shards": UNEVEN_SHARDS,
    "empty-shard": SHORT_RUN | {"env": "cartpole", "population": 2, "strategy": "open-es", "normalize": True},
    "simulator": {
        **SHORT_RUN,
        "env": "gymnasium:CartPole-v1",
        "strategy": "deep-ga",
        "hidden": 10,
        "population": 8,
        "shared_episodes": False,
        "episodes": 2,
        "validation_episodes": 4,
        "test_episodes": 1,
    },
}


def get_training_error(**settings):
    try:
        popjax.train(**settings)
    except (ValueError, OSError, ZeroDivisionError) as error:
        return str(error)
    return None


def train_and_count_bytes(**settings):
    """Returns the bytes that this process sends between each two calls of the callback."""
    totals = []
    popjax.train(callback=lambda _: totals.append(get_process_group().sent_byte_count), **settings)
    return np.diff(totals).tolist()


def perturb_state_after_each_call():
    """Makes this process's state diverge from the others', as different rounding would."""
    run_generations = RunContext.run_generations

    def run_and_perturb(*arguments):
        state, metrics = run_generations(*arguments)
        distribution = state.strategy_state.distribution
        distribution = distribution.replace(mean=distribution.mean + 0.1)
        return state._replace(
            strategy_state=state.strategy_state._replace(distribution=distribution)
        ), metrics

    RunContext.run_generations = run_and_perturb


def main(directory, coordinator, process_id):
    index = popjax.join_cluster(coordinator, 3, int(process_id))
    # Separate working directories stand in for hosts without a shared file system.
    (working_directory := Path(directory, str(index))).mkdir(exist_ok=True)
    os.chdir(working_directory)
    connections = psutil.Process().net_connections()
    report = {"listening_ips": [entry.laddr.ip for entry in connections if entry.status == "LISTEN"]}
    report["errors"] = {
        "mismatch": get_training_error(out="mismatch", seed=index // 2, **UNEVEN_SHARDS),
        "a2c": get_training_error(env="cartpole", strategy="a2c", out="a2c"),
        "callback": get_training_error(out="failure", callback=lambda _: 1 / (index - 1), **UNEVEN_SHARDS),
        "existing_run": get_training_error(out="failure", **UNEVEN_SHARDS),
    }

    runs = RUN_SETTINGS | {"wide-simulator": RUN_SETTINGS["simulator"] | {"hidden": 300}}
    with keep_worker_pool(max_workers=1):
        report["sent_bytes"] = {name: train_and_count_bytes(out=name, **runs[name]) for name in runs}
    popjax.resume("resumed", generations=5, progress=False)

    if index == 2:
        perturb_state_after_each_call()
    with warnings.catch_warnings(record=True, action="always") as caught:
        report["diverged_weights"] = popjax.train(out="diverged", **UNEVEN_SHARDS).policy.weights.tolist()
    report["divergence_warning_count"] = sum("round differently" in str(entry.message) for entry in caught)
    Path(directory, f"{index}.json").write_text(json.dumps(report))


if __name__ == "__main__":
    gc.set_threshold(100_000)  # As in the command line.
    main(*sys.argv[1:])
