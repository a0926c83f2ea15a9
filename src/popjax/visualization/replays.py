"""`replay`: renders an episode of a policy, of a run's last generation or of its elites, as a GIF."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from PIL import Image

from popjax.backends.base import find_devices
from popjax.backends.compilation import jit
from popjax.backends.host.worker_pool import keep_worker_pool
from popjax.config.settings import validate_settings
from popjax.envs.registry import ENVS
from popjax.envs.rendering import HostWeightMatrix, Renderer, RenderRequest
from popjax.envs.task import DEFAULT_TEST_EPISODE_COUNT, MAX_REPLAY_EPISODE_COUNT, Task
from popjax.evaluation.evaluator import Evaluator
from popjax.evaluation.policy import Policy, load
from popjax.policies.actor import Actor
from popjax.registry import CUSTOM
from popjax.rollout.spec import Scores
from popjax.storage import archive_file, checkpoint, config_file, run_directory, run_state
from popjax.storage.files import PathLike
from popjax.training.context import RunContext
from popjax.training.user_objects import UserObjects
from popjax.types import EnvLike, HostWeights
from popjax.utils.threads import run_in_thread
from popjax.visualization.animation import Replay, encode_gif, quantize_pixel_art
from popjax.visualization.elites import format_label, select_cells, tile_episodes
from popjax.visualization.files import RunLike, validate_output_path
from popjax_envs.validation import validate_int

MAX_MEMBER_COUNT, MAX_TOTAL_WEIGHT_COUNT = 512, 2**26
MAX_IMAGE_INTERVAL_MS = 80
"""A replay is sped up if its images are further apart than this in simulated time."""


def replay(
    source: Policy | RunLike | PathLike,
    out: PathLike | None = None,
    *,
    level: int | None = None,
    best: int | None = None,
    worst: int | None = None,
    overlay: bool = False,
    population: bool = False,
    cell: int | Sequence[int] | str | None = None,
    elites: int | None = None,
    env: EnvLike = None,
    device: str | None = None,
    **changes: Any,
) -> Replay:
    """Renders one test episode, exactly as `eval` scores it. The default is the best of the first 100.

    Args:
        source: A run, a policy, a run directory or a policy file.
        out: A file to save the GIF to.
        level: Mario's level seed, or else the number of a test episode, from 1.
        best: Shows the best of this many test episodes.
        worst: Shows the worst of this many test episodes.
        overlay: Draws Mario's sensors and buttons.
        population: Shows a generation from the run's last checkpoint, by default in Mario's level 1.
        cell: Shows the elite of this cell of the run's archive. Up to 16 cells are shown side by side, by
            default in the first test episode.
        elites: Shows this many good elites of different behavior side by side, the best first.
        env: A name or an object. The default is the environment that the policy was trained on.
        device: "cpu" or "gpu". The default is the one that is faster for this workload.
        **changes: Settings of the environment, such as `difficulty=10` or `max_steps=200`.

    Returns:
        The GIF with its caption, which a notebook displays.

    Raises:
        ValueError: If the options conflict, or the environment cannot be rendered.
    """
    out = None if out is None else validate_output_path(out, ".gif")
    _check_selection(level=level, best=best, worst=worst)
    if population and (best or worst or overlay):
        raise ValueError("population goes with level, but not with best, worst or overlay")
    find_devices(device)
    if isinstance(source, RunLike):
        policy, path, user_objects = source.policy, source.folder, source.user_objects
    elif isinstance(source, Policy):
        policy, path, user_objects = source, None, UserObjects()
    else:
        policy, path, user_objects = load(source), Path(source).expanduser(), UserObjects()
    cells, labels, weights = [], [], policy.weights[None]
    if cell is not None or elites is not None:
        archive = _get_archive(source)
        cells = select_cells(archive, cell, elites)
        if population or (len(cells) > 1 and (best or worst)):
            raise ValueError(
                "cell and elites do not go with population, nor several cells with best or worst"
            )
        labels = [format_label(archive, index) for index in cells]
        weights = np.stack([archive.get_weights(index) for index in cells])
    user_objects = user_objects if env is None else user_objects._replace(env=env)
    task = policy.make_task(user_objects.env, **changes)
    renderer = task.adapter.make_renderer(task.env)
    view = "population" if population else None
    view = "overlay" if overlay else view
    if view and view not in task.adapter.entry.replay_views:
        names = " and ".join(entry.name for entry in ENVS if view in entry.replay_views)
        raise ValueError(f"{view} is drawn for {names} only, not for {task.adapter.entry.name}")

    if level is None and not (best or worst):
        level = task.default_replay_number
    subtitle = ""
    with keep_worker_pool():
        if population:
            weights, subtitle = run_in_thread(_load_generation, path, user_objects).result()
        elif level is None and len(weights) == 1:
            criteria = best or worst or 0, bool(worst)
            ranking = run_in_thread(_find_episode, policy.actor, weights[0], task, *criteria, device)
            request = RenderRequest(task.get_replay_episode(1), policy.actor, weights, device)
            run_in_thread(renderer.precompile, request).result()
            level, subtitle = ranking.result()
        number = 1 if level is None else level
        request = RenderRequest(task.get_replay_episode(number), policy.actor, weights, device, view)
        if cells:
            subtitle += f", cell{'s' if len(cells) > 1 else ''} {', '.join(map(str, cells))}"
        render = functools.partial(_render_side_by_side, labels) if len(cells) > 1 else _render
        animation = run_in_thread(render, renderer, request, int(number), subtitle).result()
    if out:
        animation.save(out)
    return animation


def _check_selection(**arguments: int | None) -> None:
    names = [name for name, value in arguments.items() if value is not None]
    if len(names) > 1:
        raise ValueError(f"give one of level, best and worst, not {' and '.join(names)}")
    for name in set(names) - {"level"}:
        validate_int(name, arguments[name], 1, MAX_REPLAY_EPISODE_COUNT)


def _get_archive(source: Policy | RunLike | PathLike) -> archive_file.Archive:
    if not isinstance(source, Policy | RunLike):
        return archive_file.read_archive(source)
    if isinstance(source, Policy) or source.elites is None:
        raise ValueError(f"cell and elites need a run with an archive: {archive_file.NO_ARCHIVE_REASON}")
    return source.elites


def _load_generation(path: Path | None, user_objects: UserObjects) -> tuple[HostWeightMatrix, str]:
    """Returns members sampled from the last checkpoint of the run at `path`, and their caption."""
    if path is None or not path.is_dir():
        raise ValueError("population needs a run directory, with its checkpoints, and not a policy alone")
    run_directory.check_is_run(path)
    config = config_file.read_config(path / run_directory.CONFIG_FILE)
    settings = validate_settings(config | {"device": "cpu"})
    if (stored := checkpoint.load_latest_checkpoint(path / run_directory.CHECKPOINT_DIRECTORY)) is None:
        raise FileNotFoundError(f"{path} has no complete checkpoint to draw a population from")
    user_objects = user_objects if settings.env == CUSTOM else user_objects._replace(env=None)
    context = RunContext(settings, user_objects)
    weight_count = context.actor.weight_count
    state = run_state.from_checkpoint(stored, context.get_state_shapes(), weight_count, context.fingerprints)
    count = min(settings.population, MAX_MEMBER_COUNT, max(1, MAX_TOTAL_WEIGHT_COUNT // weight_count))
    sample_members = jit(context.learner.sample_members, static_argnums=2)
    members = sample_members(state.learner_state, jax.random.key(settings.seed), count)
    shown = f"{count} of {settings.population}" if count < settings.population else count
    return np.asarray(members), f", {shown} members after generation {state.generation}"


def _find_episode(
    actor: Actor, weights: HostWeights, task: Task, count: int, worst: bool, device: str | None
) -> tuple[int, str]:
    """Returns the number of the best or worst of the first `count` test episodes, and its caption.

    A `count` of 0 selects the default.
    """
    test_set = task.get_test_set()  # If it is large enough, training or `eval` has already compiled it.
    count = count or min(DEFAULT_TEST_EPISODE_COUNT, test_set.episode_count)
    test_set = task.get_test_set(count) if count > test_set.episode_count else test_set
    if (fixed_episodes := task.env.get_fixed_episodes(test_set.resolved_env.params)) is not None:
        count = min(count, len(fixed_episodes))
    evaluator = Evaluator(task.make_evaluation_set(test_set.resolved_env, count, test_set.seed, ""), device)
    returns = np.nan_to_num(evaluator.evaluate_policy(actor, weights).returns, nan=-np.inf)
    index, label = (returns.argmin(), "worst") if worst else (returns.argmax(), "best")
    return int(index) + 1, f", the {label} of {count}"


def _render(renderer: Renderer, request: RenderRequest, number: int, subtitle: str) -> Replay:
    images, image_count, interval_ms, scores = renderer.render(request)
    if renderer.is_pixel_art:
        images = quantize_pixel_art(images)
    else:
        images = (image.quantize(method=Image.Quantize.FASTOCTREE) for image in images)
    gif = encode_gif(images, image_count, min(interval_ms, MAX_IMAGE_INTERVAL_MS))

    if np.isnan(scores.returns).all():
        outcome = "no score, as the network's output was not finite"
    elif request.view == "population":
        env, params = request.episode.resolved_env
        win_count = env.is_success(scores.steps, scores.info, params).sum()
        best, median = np.nanmax(scores.returns), np.nanmedian(scores.returns)
        outcome = f"best {best:.1f}, median {median:.1f}, {win_count} won"
    else:
        outcome = f"score {scores.returns[0]:.1f} in {scores.steps[0]} steps"
        if "outcome" in scores.info:
            outcome += f", {renderer.outcome_labels[int(scores.info['outcome'][0])]}"
    return _make_replay(gif, number, scores, f"{request.episode.title}{subtitle}: {outcome}", interval_ms)


def _render_side_by_side(
    labels: list[str], renderer: Renderer, request: RenderRequest, number: int, subtitle: str
) -> Replay:
    episodes = [renderer.render(request._replace(weights=weights[None])) for weights in request.weights]
    images, image_count, interval_ms = tile_episodes(episodes, labels)
    images = (image.quantize(method=Image.Quantize.FASTOCTREE) for image in images)
    gif = encode_gif(images, image_count, min(interval_ms, MAX_IMAGE_INTERVAL_MS))
    scores = jax.tree.map(lambda *parts: np.concatenate(parts, -1), *(episode.scores for episode in episodes))
    outcome = f"scores {', '.join(f'{score:.1f}' for score in scores.returns)}"
    return _make_replay(gif, number, scores, f"{request.episode.title}{subtitle}: {outcome}", interval_ms)


def _make_replay(gif: bytes, number: int, scores: Scores, caption: str, interval_ms: int) -> Replay:
    if interval_ms > MAX_IMAGE_INTERVAL_MS:
        caption += f"; shown at {interval_ms / MAX_IMAGE_INTERVAL_MS:,.1f} times the speed"
    best_index = np.nan_to_num(scores.returns, nan=-np.inf).argmax()
    return Replay(gif, number, float(scores.returns[best_index]), int(scores.steps[best_index]), caption)
