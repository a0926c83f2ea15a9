"""Collects trajectories from lanes that share one policy and reset automatically.

After the last step of an episode, a lane spends one step only on the final observation. The observation
that follows a valid step therefore belongs to the same episode, and a learner can bootstrap from it.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float32, Int32

from popjax.backends.lanes.planning import LanePlan
from popjax.backends.registry import AUTO, CPU_KERNEL, XLA, validate_backend
from popjax.backends.selection import check_support, make_rollout
from popjax.backends.xla.executors import ScanExecutor
from popjax.policies import NetworkActor, layers
from popjax.policies.actor import ActorOutput, ActorState
from popjax.rollout.failures import FAILED_EPISODES_KEY
from popjax.rollout.host_env import HostEnv
from popjax.rollout.spec import EpisodeSeeds, EpisodeState, RolloutSpec, StepResult
from popjax.types import EnvParams, LaneMask, NamedArrays, Observations, Weights
from popjax.utils.loops import get_row

MAX_KERNEL_LANE_COUNT = 1024
"""The CPU kernel scans all lanes for each one that it resets, which is quadratic."""

Noise = Float32[Array, "steps outputs lanes"]


class CollectorState(NamedTuple):
    """The state of the lanes between two calls. Every leaf has the lanes on its last axis."""

    episode_state: EpisodeState
    is_done: LaneMask
    """Whether the episode has ended, so that the next step only yields its final observation."""
    last_return: Float32[Array, " lanes"]
    """The return of the last episode that the lane finished: -inf if it failed, or NaN if there is none."""
    counts: Mapping[str, Int32[Array, " lanes"]]
    """Running totals: `steps`, `episodes` (resets), `wins`, `failed_episodes`, and the env's counters."""


class Trajectory(NamedTuple):
    """Consecutive steps of each lane, which may span several episodes."""

    observations: Float32[Array, "steps+1 inputs lanes"]
    actions: Array
    rewards: Float32[Array, "steps lanes"]
    terminated: Bool[Array, "steps lanes"]
    is_valid: Bool[Array, "steps lanes"]
    """False for a final observation, before time 0, and for non-finite values. Updates skip such steps."""


def apply_shared_network(
    actor: NetworkActor, arrays: NamedArrays, observations: Observations, affine: layers.Affine | None
) -> Float32[Array, "outputs lanes"]:
    """Applies one stateless network to a batch of observations. If `affine` is None, it uses `vmap`."""
    if affine is None or not actor.supports_lane_axis:
        apply_network = functools.partial(actor.apply_network, arrays, (), affine=layers.matmul_affine)
        return jax.vmap(apply_network, -1, -1)(observations)[1]
    shared_arrays = {name: array[..., None] for name, array in arrays.items()}
    return actor.apply_network(shared_arrays, (), observations, affine)[1]


@dataclass(frozen=True)
class TrajectoryCollector:
    """Steps one batch of lanes. It is hashable, so it can be a static argument of `jit`."""

    spec: RolloutSpec
    execution_plan: LanePlan

    @classmethod
    def from_spec(
        cls, spec: RolloutSpec, lane_count: int, device: str | None = None, backend: str | None = None
    ) -> "TrajectoryCollector":
        """Returns a collector on a single device, as several would have to synchronize every few steps.

        Raises:
            ValueError: If `backend` cannot collect trajectories of `spec` with `lane_count` lanes.
        """
        if isinstance(env := spec.env, HostEnv):
            raise ValueError(f"a2c needs an environment written in JAX, and {env.name} steps on the host")
        if (backend := validate_backend(backend)) not in (AUTO, CPU_KERNEL, XLA):
            raise ValueError(f"backend = {backend!r} cannot run a2c, which needs every step's observation")
        check_support(backend, spec, params=None, device=device)
        plan = cast(LanePlan, make_rollout(spec, 1, lane_count, device, backend).execution_plan)
        plan = replace(plan, devices=plan.devices[:1], executor=replace(plan.executor, lane_count=lane_count))
        if lane_count > MAX_KERNEL_LANE_COUNT:
            reason = f"{lane_count} lanes exceed the CPU kernel's limit of {MAX_KERNEL_LANE_COUNT}"
            if backend == CPU_KERNEL:
                raise ValueError(f"backend = {backend!r} cannot run this: {reason}")
            plan = replace(plan, executor=ScanExecutor(lane_count), backend=XLA, reason=reason)
        return cls(spec, plan)

    def init_state(self, episodes: EpisodeSeeds, params: EnvParams) -> CollectorState:
        """Returns the initial state, with a lane for each of `episodes`."""
        episode_state = jax.vmap(self.spec.init_episode, (0, None), -1)(episodes, params)
        zeros = jnp.zeros(len(episodes.seed), jnp.int32)
        count_names = "steps", "episodes", "wins", FAILED_EPISODES_KEY, *self.spec.env.counter_names
        is_done, last_return = zeros > 0, jnp.full(len(zeros), jnp.nan)
        return CollectorState(episode_state, is_done, last_return, dict.fromkeys(count_names, zeros))

    def __call__(
        self, params: EnvParams, weights: Weights, noise: Noise, episodes: EpisodeSeeds, state: CollectorState
    ) -> tuple[CollectorState, Trajectory]:
        """Runs one step for each row of `noise`.

        Args:
            params: The environment's parameters.
            weights: The weights of the policy.
            noise: Exploration noise, which is added to the network's outputs.
            episodes: The episodes to reset to, as a flattened [rows, lanes] table. Each lane cycles through
                its column.
            state: The result of the previous call, or the initial state.
        """
        spec, executor = self.spec, self.execution_plan.executor
        wrap_env_call = executor.compile_env_call

        def collect_steps(arrays: NamedArrays, state: CollectorState) -> tuple[CollectorState, Trajectory]:
            lane_ops = executor.make_lane_ops(jnp.ones(executor.lane_count, bool))

            def run_step(state: CollectorState, noise: Array) -> tuple[CollectorState, Trajectory]:
                act = functools.partial(self._act, arrays, noise)
                step = spec.step_episode(lane_ops, act, params, state.episode_state, wrap_env_call)
                is_valid = ~state.is_done & (state.episode_state.env_state.time >= 0)
                transition = Trajectory(step.observation, step.action, step.reward, step.terminated, is_valid)
                return self._update_state(params, episodes, state, step, is_valid), transition

            state, trajectory = lax.scan(run_step, state, noise)
            observation = wrap_env_call(spec.env.observe)(lane_ops, state.episode_state.env_state, params)
            observations = jnp.concatenate([trajectory.observations, observation[None]])
            return state, trajectory._replace(observations=observations)

        state, trajectory = executor.compile_rollout(collect_steps)(spec.actor.unpack_weights(weights), state)
        return state, _mask_non_finite_steps(trajectory)

    def _act(self, arrays: NamedArrays, noise: Array, state: ActorState, inputs: Observations) -> ActorOutput:
        """Selects each lane's action from the network's outputs plus `noise`."""
        actor = cast(NetworkActor, self.spec.actor)
        outputs = apply_shared_network(actor, arrays, inputs, self.execution_plan.executor.affine)
        return ActorOutput(actor.select_action(outputs + noise), actor.are_outputs_valid(outputs), state)

    def _update_state(
        self, params: EnvParams, episodes: EpisodeSeeds, state: CollectorState, step: StepResult, valid: Array
    ) -> CollectorState:
        """Counts `step`, and resets the lanes that have yielded their final observation."""
        env, executor, score = self.spec.env, self.execution_plan.executor, step.episode_state.score

        def init_lane(lane: Array) -> EpisodeState:
            row_count = jnp.int32(len(episodes.seed) // executor.lane_count)
            row = lax.rem(get_row(state.counts["episodes"], lane), row_count)
            index = row * executor.lane_count + lane.astype(jnp.int32)
            return self.spec.init_episode(episodes.get_episode(index), params)

        is_last = step.is_done & ~state.is_done
        deltas = {name: jnp.where(is_last, score.info[name], 0) for name in env.counter_names}
        deltas["wins"] = is_last & env.is_success(score.steps, score.info, params)
        has_failed = is_last & ~jnp.isfinite(score.returns)
        deltas |= {"steps": valid, "episodes": state.is_done, FAILED_EPISODES_KEY: has_failed}
        episode_state = executor.reset_lanes(state.is_done, init_lane, step.episode_state)
        last_return = jnp.where(has_failed, -jnp.inf, jnp.where(is_last, score.returns, state.last_return))
        counts = {name: count + deltas[name].astype(jnp.int32) for name, count in state.counts.items()}
        return CollectorState(episode_state, is_last, last_return, counts)


def _mask_non_finite_steps(trajectory: Trajectory) -> Trajectory:
    """Clears `is_valid` where the reward, the observation or the bootstrapped observation is not finite."""
    is_finite = jnp.isfinite(trajectory.observations).all(axis=1)
    is_usable = jnp.isfinite(trajectory.rewards) & is_finite[:-1] & (is_finite[1:] | trajectory.terminated)
    return trajectory._replace(is_valid=trajectory.is_valid & is_usable)
