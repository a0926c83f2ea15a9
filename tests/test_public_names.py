"""Every name that the user docs of 0.3.0 show still exists, with its keywords, and its examples run."""

import dataclasses
import inspect
import pkgutil
import re
import subprocess
from pathlib import Path

import pytest

import popjax
from popjax.cli import app
from popjax.config.settings import Settings

RELEASE_COMMIT = "df14013"
NAMES = {
    "popjax": "ActorCritic Policy Replay Run Scores Simulator Sweep Trainer evaluate graph jit "
    "join_cluster load plot policies replay resume strategies sweep train",
    "popjax.policies": "Conv GRU Linear MLP Normalized SRN Sampled TangledGraph",
    "popjax.strategies": "CMAES DeepGA Evosax MuPlusLambda OpenES SepCMAES Strategy TPG as_strategy "
    "describe_strategy make_strategy",
    "popjax_envs": "CartPole LunarLander Mario check",
    "popjax_envs.mario": "Kind Level Outcome Tile generate_level",
    "popjax_envs.mario.drawing": "draw_level",
    "popjax_envs.mario.rich_sensors": "RICH_INPUTS",
    "popjax_envs.lunar_lander.drawing": "draw_lunar_lander",
    "popjax:Run": "folder graph history plot policy replay result settings stopped_by",
    "popjax:Policy": "__call__ act arrays as_flax prepare reset save test",
    "popjax:Replay": "episode save score",
    "popjax:Scores": "info returns steps",
    "popjax:Sweep": "folder history plot summary table",
    "popjax:Trainer": "candidates init step",
    "popjax:ActorCritic": "between_episodes candidates init step",
    "popjax.strategies:Strategy": "ask batch bytes_needed centre check facts init member "
    "population sigma tell",
}
KEYWORDS = {
    "popjax:train": "env out config callback progress",
    "popjax:resume": "env callback progress",
    "popjax:sweep": "env vary seeds out config progress",
    "popjax:load": "path policy",
    "popjax:evaluate": "env policy weights episodes seed params device",
    "popjax:replay": "source out level best worst overlay population env device",
    "popjax:plot": "x out",
    "popjax:graph": "source out",
    "popjax:join_cluster": "coordinator processes process_id",
    "popjax:Simulator": "env options hang_seconds",
    "popjax:Trainer": "env policy strategy episodes shared_episodes patience stages init_scale device",
    "popjax:Trainer.init": "key weights",
    "popjax:Trainer.step": "state params",
    "popjax:Policy.test": "env episodes",
    "popjax_envs:Mario": "levels difficulty seeds sensors start_mode max_steps",
    "popjax_envs.mario:generate_level": "seed difficulty",
}
SETTINGS = """
env policy hidden bias channels normalize sample strategy population sigma init_scale start episodes
shared_episodes max_steps patience validate_every validation_episodes test_episodes env_options hang_seconds
seed device tensorboard generations evaluations seconds target stop_at_goal sensors start_mode difficulty
train_difficulties level_seeds curriculum restarts max_growth learning_rate optimizer shaping decay
weight_decay parents horizon updates critic_hidden critic_learning_rate discount gae_lambda entropy
max_teams max_programs max_team_size max_instructions survival first_team_size add_program delete_program
new_program mutate_program delete_instruction add_instruction swap_instructions mutate_instruction
mutate_action team_pointer profile_size attempts burst_every burst_size
"""
PAGES = "cartpole environments lunar-lander mario policies replays runs simulators strategies sweeps trainer"


@pytest.mark.parametrize("owner_name", NAMES)
def test_documented_names_exist(owner_name):
    owner = pkgutil.resolve_name(owner_name)
    fields = [field.name for field in dataclasses.fields(owner)] if dataclasses.is_dataclass(owner) else []
    assert [
        name for name in NAMES[owner_name].split() if name not in fields and not hasattr(owner, name)
    ] == []


@pytest.mark.parametrize("function_name", KEYWORDS)
def test_documented_keywords_exist(function_name):
    parameters = inspect.signature(pkgutil.resolve_name(function_name)).parameters
    assert set(KEYWORDS[function_name].split()) <= set(parameters)


def test_documented_settings_and_commands_exist():
    assert set(SETTINGS.split()) <= set(Settings.model_fields)
    commands = {command.name or command.callback.__name__ for command in app.registered_commands}
    assert commands >= {"train", "resume", "eval", "replay", "plot", "graph", "list"}


def test_every_export_has_docstring():
    assert [name for name in popjax.__all__ if not inspect.getdoc(getattr(popjax, name))] == []


@pytest.mark.slow
@pytest.mark.parametrize("page", ["README.md", *(f"docs/{name}.md" for name in PAGES.split())])
def test_released_examples_run_unchanged(page, tmp_path, monkeypatch):
    command = "git", "show", f"{RELEASE_COMMIT}:{page}"
    text = subprocess.check_output(command, cwd=Path(__file__).parent, text=True)
    monkeypatch.chdir(tmp_path)
    namespace = {}
    exec(compile("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), page, "exec"), namespace)
    assert len(namespace) > 1
