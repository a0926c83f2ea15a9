"""The benchmark `foreign`: gymnax's environments, and user-defined Flax modules."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import flax.linen as nn
from flax import nnx
from jax import Array

from bench.baselines import make_cartpole_baseline, make_gymnax_baseline, make_gymnax_cartpole
from bench.rows import Row
from bench.throughput import compare_with_gymnax, compare_with_java
from bench.timing import Options
from bench.workloads import TINY_CARTPOLE, CartPoleWorkload, Evaluation, GymnaxWorkload, MarioWorkload

ROUND_COUNT = 3
TARGETS = {"long": 1, "mixed": 5}
LONG, MIXED = CartPoleWorkload("long", max_steps=500), CartPoleWorkload("mixed", max_steps=500)
GYMNAX_WORKLOADS = [
    GymnaxWorkload("Acrobot-v1", member_count=128),
    GymnaxWorkload("MountainCar-v0"),
    GymnaxWorkload("Pendulum-v1"),
    GymnaxWorkload("Pendulum-v1", member_count=64, hidden_sizes=(64, 64)),
    GymnaxWorkload("Breakout-MinAtar"),
    GymnaxWorkload("Breakout-MinAtar", episode_count=1),
]
LINEN_WORKLOADS = [LONG, MIXED, replace(LONG, episode_count=1)] + [
    replace(workload, member_count=128, hidden_sizes=sizes)
    for sizes in ((32,), (64, 64))
    for workload in (LONG, MIXED)
]


class _LinenMLP(nn.Module):
    layer_sizes: tuple[int, ...]
    use_bias: bool = True

    @nn.compact
    def __call__(self, x: Array) -> Array:
        for index, size in enumerate(self.layer_sizes):
            x = nn.Dense(size, self.use_bias)(nn.tanh(x) if index else x)
        return x


def _make_nnx_mlp(*sizes: int) -> nnx.Module:
    layers = [nnx.Linear(*shape, rngs=nnx.Rngs(0)) for shape in itertools.pairwise(sizes)]
    return nnx.Sequential(*[module for layer in layers for module in (nnx.tanh, layer)][1:])


def _compare_cartpole(workload: CartPoleWorkload, variant: str, options: Options, **overrides: Any) -> Row:
    evaluation, baseline = Evaluation(workload, **overrides), make_cartpole_baseline(workload)
    round_count, target = options.get_round_count(ROUND_COUNT), TARGETS[workload.lengths]
    return compare_with_gymnax(f"{workload}, {variant}", evaluation, baseline, round_count, target)


def measure_environments(options: Options) -> Iterator[Row]:
    """Times popjax's MLP in gymnax's environments."""
    for cartpole in [TINY_CARTPOLE] if options.tiny else [LONG, MIXED, CartPoleWorkload("mixed")]:
        yield _compare_cartpole(cartpole, "gymnax's", options, env=make_gymnax_cartpole(cartpole.max_steps))
    round_count = options.get_round_count(ROUND_COUNT)
    for workload in [GymnaxWorkload("Pendulum-v1", 2, 2)] if options.tiny else GYMNAX_WORKLOADS:
        yield compare_with_gymnax(workload, Evaluation(workload), make_gymnax_baseline(workload), round_count)


def measure_modules(options: Options) -> Iterator[Row]:
    """Times Linen and NNX modules."""
    for workload in [TINY_CARTPOLE] if options.tiny else LINEN_WORKLOADS:
        env, network = make_gymnax_cartpole(workload.max_steps), _LinenMLP((*workload.hidden_sizes, 2))
        yield _compare_cartpole(workload, "gymnax's, Linen", options, env=env, network=network)
    workload = TINY_CARTPOLE if options.tiny else MIXED
    yield _compare_cartpole(workload, "NNX", options, network=_make_nnx_mlp(4, 10, 2))
    if not options.tiny:
        baseline, network = make_cartpole_baseline(LONG), _LinenMLP((10, 5), use_bias=False)
        round_count = options.get_round_count(ROUND_COUNT)
        row = compare_with_java(MarioWorkload(episode_count=16), baseline, round_count, network=network)
        yield replace(row, case=f"{row.case}, Linen")
