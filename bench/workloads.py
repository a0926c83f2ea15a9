"""The populations and episodes on which popjax and the baselines are timed."""

import functools
import itertools
import math
from dataclasses import dataclass
from typing import Any, Literal

import gymnax
import jax
import numpy as np

import popjax
import popjax_envs
from bench.timing import count_active_steps
from popjax.envs.resolution import resolve_env
from popjax.policies import MLP
from popjax.types import EnvLike, PolicyLike

SEED = 0
PRETRAINED_AGENT = "pretrained:mario-medium"
BALANCING_GAINS = 0.3, 0.6, 6.0, 1.2
SENSOR_GRID_SIZES = {"small": 3, "medium": 5, "large": 7}

EpisodeLengths = Literal["long", "mixed", "short"]
Layers = list[tuple[np.ndarray, np.ndarray | None]]
"""A kernel and an optional bias per layer, with the members on the first axis."""


class Workload:
    """A population of MLPs and an environment. Every member runs every episode."""

    member_count: int
    episode_count: int

    @functools.cached_property
    def env(self) -> Any:
        """The environment, which has gymnax's interface."""
        raise NotImplementedError

    @functools.cached_property
    def layers(self) -> Layers:
        """The weights of all members."""
        raise NotImplementedError

    @property
    def network(self) -> MLP:
        """The MLP that has the shapes of `layers`."""
        _, first_bias = self.layers[0]
        return MLP(tuple(kernel.shape[-1] for kernel, _ in self.layers[:-1]), bias=first_bias is not None)

    @property
    def weights(self) -> np.ndarray:
        """A flat weight vector per member."""
        arrays = [array for layer in self.layers for array in layer if array is not None]
        return np.hstack([array.reshape(self.member_count, -1) for array in arrays])


@dataclass(frozen=True)
class CartPoleWorkload(Workload):
    """All members balance the pole ("long"), a tenth do ("mixed"), or the weights are random ("short")."""

    lengths: EpisodeLengths = "long"
    member_count: int = 512
    episode_count: int = 8
    max_steps: int = 3000
    hidden_sizes: tuple[int, ...] = (10,)

    def __str__(self) -> str:
        shape = f"{self.member_count} x {self.episode_count} x {self.max_steps}"
        network = "" if self.hidden_sizes == (10,) else f", hidden {self.hidden_sizes}"
        return f"CartPole {self.lengths}, {shape}{network}"

    @functools.cached_property
    def env(self) -> Any:
        return popjax_envs.CartPole(max_steps=self.max_steps)

    @functools.cached_property
    def layers(self) -> Layers:
        rng = np.random.default_rng(SEED)
        scale = 1 if self.lengths == "short" else 0.002

        def sample_weights(*shape: int) -> np.ndarray:
            return scale * rng.standard_normal((self.member_count, *shape), np.float32)

        kernels = [sample_weights(*shape) for shape in itertools.pairwise((4, *self.hidden_sizes, 2))]
        if self.lengths != "short":
            # The first unit of each layer carries the output of a linear feedback controller.
            for index, kernel in enumerate(kernels):
                input_gains = BALANCING_GAINS if index == 0 else (1,)
                output_gains = (-1, 1) if index == len(kernels) - 1 else (1,)
                kernel[:, : len(input_gains), : len(output_gains)] += np.outer(input_gains, output_gains)
        if self.lengths == "mixed":
            kernels[-1][rng.permutation(self.member_count)[math.ceil(self.member_count / 10) :]] *= -1
        return [(kernel, sample_weights(kernel.shape[-1])) for kernel in kernels]


@dataclass(frozen=True)
class MarioWorkload(Workload):
    """Perturbed copies of a trained Medium agent on the first test levels, with no stall timeout."""

    member_count: int = 128
    episode_count: int = 64
    sensors: str = "medium"
    difficulty: int = 5
    straggler_count: int = 0
    """Members that press no button, so that only an enemy or the time limit ends their episodes."""

    def __str__(self) -> str:
        stragglers = f", {self.straggler_count} stragglers" if self.straggler_count else ""
        shape = f"{self.member_count} x {self.episode_count}"
        return f"Mario {self.sensors}, difficulty {self.difficulty}, {shape}{stragglers}"

    @functools.cached_property
    def env(self) -> Any:
        seeds = range(1, self.episode_count + 1)
        return popjax_envs.Mario(difficulty=self.difficulty, seeds=seeds, sensors=self.sensors)

    @functools.cached_property
    def layers(self) -> Layers:
        rng = np.random.default_rng(SEED)
        input_kernel, output_kernel = popjax.load(PRETRAINED_AGENT).arrays.values()
        kernels = [
            kernel + 0.02 * kernel.std() * rng.standard_normal((self.member_count, *kernel.shape), np.float32)
            for kernel in (_resize_sensor_grids(input_kernel, SENSOR_GRID_SIZES[self.sensors]), output_kernel)
        ]
        kernels[-1][rng.permutation(self.member_count)[: self.straggler_count]] = 0
        return [(kernel, None) for kernel in kernels]


@dataclass(frozen=True)
class GymnaxWorkload(Workload):
    """Random networks in a gymnax environment."""

    env_id: str
    member_count: int = 256
    episode_count: int = 8
    hidden_sizes: tuple[int, ...] = (10,)

    def __str__(self) -> str:
        return f"gymnax {self.env_id}, {self.member_count} x {self.episode_count}, hidden {self.hidden_sizes}"

    @functools.cached_property
    def env(self) -> Any:
        return gymnax.make(self.env_id)[0]

    @functools.cached_property
    def layers(self) -> Layers:
        rng, spec = np.random.default_rng(SEED), resolve_env(self.env).env.space_spec

        def sample_weights(*shape: int) -> np.ndarray:
            return rng.standard_normal((self.member_count, *shape), np.float32)

        shapes = itertools.pairwise((spec.input_size, *self.hidden_sizes, spec.output_size))
        return [(sample_weights(*shape), sample_weights(shape[-1])) for shape in shapes]


TINY_CARTPOLE = CartPoleWorkload(member_count=20, episode_count=2, max_steps=100)
TINY_MARIO = MarioWorkload(member_count=2, episode_count=2)


def _resize_sensor_grids(kernel: np.ndarray, grid_size: int) -> np.ndarray:
    """Adapts a Medium agent's input kernel to other sensors, by cropping or zero-padding its two grids."""
    grids, flags = kernel[:-3].reshape(2, 5, 5, -1), kernel[-3:]
    padded, margin = np.pad(grids, [(0, 0), (1, 1), (1, 1), (0, 0)]), (7 - grid_size) // 2
    cropped = padded[:, margin : margin + grid_size, margin : margin + grid_size]
    if grid_size == SENSOR_GRID_SIZES["small"]:  # The Small sensors are in column-major order.
        cropped = cropped.swapaxes(1, 2)
    return np.vstack([cropped.reshape(2 * grid_size**2, -1), flags])


class Evaluation:
    """`popjax.evaluate` as a `TimedFunction`. `env` and `network` replace the workload's with equivalents."""

    def __init__(
        self,
        workload: Workload,
        device: str = "cpu",
        env: EnvLike = None,
        network: PolicyLike = None,
        backend: str = "auto",
    ) -> None:
        weights = jax.device_put(workload.weights, jax.devices(device)[0])
        arguments = env or workload.env, network or workload.network, weights, workload.episode_count, SEED
        self._evaluate = functools.partial(popjax.evaluate, *arguments, device=device, backend=backend)

    def __call__(self) -> float:
        """Evaluates the population, stores `scores`, and returns the number of active steps."""
        self.scores = jax.block_until_ready(self._evaluate())
        return count_active_steps(self.scores.steps)
