"""The speed and the fidelity of popjax's LunarLander, against Gymnasium's Box2D implementation."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

import popjax
import popjax_envs
from bench import lander_parity as parity
from bench.rows import Measurement, Row
from bench.timing import Options, TimedFunction, compare_rates, time_interleaved
from bench.training import run_training
from bench.workloads import SEED, Evaluation, Layers, Workload

GYMNASIUM = "Gymnasium"
SPEED_TARGET, SOLVED_SCORE, MAX_DIFFERENCE_PERCENT = 200, 200, 10
BOX2D_EPISODE_COUNT = 32


@dataclass(frozen=True)
class LanderWorkload(Workload):
    """Perturbed copies of a trained policy, which land, or random networks of its shape, which crash."""

    policy: popjax.Policy
    is_trained: bool
    member_count: int
    episode_count: int

    def __str__(self) -> str:
        weights = "trained" if self.is_trained else "random"
        return f"LunarLander {weights}, {self.member_count} x {self.episode_count}"

    @functools.cached_property
    def env(self) -> Any:
        return popjax_envs.LunarLander()

    @functools.cached_property
    def layers(self) -> Layers:
        rng = np.random.default_rng(SEED)

        def sample_weights(array: np.ndarray) -> np.ndarray:
            noise = rng.standard_normal((self.member_count, *array.shape), np.float32)
            return array + 0.01 * array.std() * noise if self.is_trained else noise

        # `Policy.arrays` lists each kernel before its bias.
        arrays = [sample_weights(array) for array in self.policy.arrays.values()]
        return list(zip(arrays[::2], arrays[1::2], strict=True))


def _make_box2d_baseline(workload: LanderWorkload) -> TimedFunction:
    """Replays recorded actions without wrappers or a network, which is Gymnasium's fastest form."""
    env = parity.make_box2d()

    def select_action(index: int, x: np.ndarray) -> int:
        for depth, (kernel, bias) in enumerate(workload.layers):
            x = (np.tanh(x) if depth else x) @ kernel[index] + (0 if bias is None else bias[index])
        return int(x.argmax())

    def record_actions(member_index: int) -> list[int]:
        observation, terminated = env.reset(seed=member_index)[0], False
        actions: list[int] = []
        while not terminated and len(actions) < parity.MAX_STEPS:
            actions.append(select_action(member_index, observation))
            observation, _, terminated, *_ = env.step(actions[-1])
        return actions

    recordings = [record_actions(index) for index in range(min(BOX2D_EPISODE_COUNT, workload.member_count))]

    def replay_actions() -> float:
        for member_index, actions in enumerate(recordings):
            env.reset(seed=member_index)
            for action in actions:
                env.step(action)
        return sum(map(len, recordings))

    return replay_actions


def measure_policies(options: Options) -> Iterator[Row]:
    """Trains a policy and tests it in Box2D, then times trained and random populations."""
    parity.make_box2d()  # If Box2D is missing, this fails before the training.
    policy = run_training("lunar-lander", **({"generations": 2} if options.tiny else {})).policy
    episode_count = 2 if options.tiny else 100
    jax_score = policy.test(episodes=episode_count).mean
    box2d_score = policy.test(f"gymnasium:{parity.BOX2D_ENV_ID}", episode_count).mean
    case = f"popjax train lunar-lander, over {episode_count} episodes in Box2D"
    details = {"score_in_ours": jax_score, "note": f"it scores {jax_score:.1f} in popjax"}
    yield Row(case, "score", Measurement([box2d_score or float("nan")]), bound=SOLVED_SCORE, details=details)

    for is_trained in True, False:
        workload = LanderWorkload(policy, is_trained, *((4, 2) if options.tiny else (512, 16)))
        evaluation, baseline = Evaluation(workload), _make_box2d_baseline(workload)
        timings = time_interleaved({"popjax": evaluation, GYMNASIUM: baseline}, options.get_round_count(5))
        yield compare_rates(workload, timings, GYMNASIUM, SPEED_TARGET)


def measure_pilots(options: Options) -> Iterator[Row]:
    """Compares the scores of two fixed policies on the same episodes in both implementations."""
    episodes = parity.sample_episodes(8 if options.tiny else 500)
    for name, policy, bound in (
        ("Gymnasium's heuristic", parity.make_heuristic_policy(), MAX_DIFFERENCE_PERCENT),
        ("random actions", parity.make_random_policy(len(episodes)), None),
    ):
        runs = parity.run_in_jax(policy, episodes), parity.run_in_box2d(policy, episodes)
        jax_score, box2d_score = map(parity.compute_mean_return, runs)
        jax_outcomes, box2d_outcomes = np.array([[x.terminal_reward for x in run] for run in runs])
        note = (
            f"scores {jax_score:.1f} in popjax and {box2d_score:.1f} in Box2D, "
            f"lands {np.mean(jax_outcomes > 0):.1%} and {np.mean(box2d_outcomes > 0):.1%}; "
            f"{np.mean(jax_outcomes == box2d_outcomes):.1%} of episodes have the same outcome"
        )
        details = {"score_in_ours": jax_score, "score_in_box2d": box2d_score, "note": note}
        difference = Measurement([100 * abs(jax_score / box2d_score - 1)])
        case = f"{name}, {len(episodes)} episodes in both"
        yield Row(case, "% apart", difference, bound=bound, details=details)
