"""A strategy, a network or an environment library is added by one module, one entry and one export."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import popjax

ROOT = Path(__file__).parents[1]
PLUGIN_DIRECTORY = ROOT / "tests" / "plugins"
ENTRY_POINTS = """
[popjax.strategies]
strategy = toy_entries:STRATEGY
broken = missing_module:STRATEGY
[popjax.policies]
policy = toy_entries:POLICY
[popjax.envs]
env = toy_entries:ENV
"""
# The package, the module, its class, and the entry's class and name.
INTERNAL_PLUGINS = [
    ("strategies", "toy_strategy", "EliteMean", "StrategyEntry", "internal-es"),
    ("policies", "toy_network", "ReluNetwork", "PolicyEntry", "internal-net"),
    ("envs", "toy_library", "CorridorAdapter", "EnvEntry", "internal:ID"),
]
NAMES = [f"{origin}{suffix}" for origin in ("internal", "external") for suffix in ("-es", "-net", ":ID")]


@pytest.fixture(scope="module")
def run_python(tmp_path_factory):
    """Runs Python with a copy of popjax that has three more plug-ins, and a package that exports three."""
    site = tmp_path_factory.mktemp("site")
    shutil.copytree(Path(popjax.__file__).parent, site / "popjax")
    for package, module, class_name, entry_class, name in INTERNAL_PLUGINS:
        directory = site / "popjax" / package
        shutil.copy(PLUGIN_DIRECTORY / f"{module}.py", directory)
        entry = f'{entry_class}("{name}", "popjax.{package}.{module}:{class_name}", "A summary"),'
        registry = directory / "registry.py"
        registry.write_text(registry.read_text().replace("\n    ],\n)", f"\n{entry}\n    ],\n)", 1))
        if (stub := directory / "__init__.pyi").exists():
            stub.write_text(f"{stub.read_text()}from .{module} import {class_name} as {class_name}\n")

    (dist_info := site / "toy_plugins-1.0.dist-info").mkdir()
    (dist_info / "METADATA").write_text("Metadata-Version: 2.1\nName: toy-plugins\nVersion: 1.0\n")
    (dist_info / "entry_points.txt").write_text(ENTRY_POINTS)
    search_path = [site, PLUGIN_DIRECTORY, *filter(None, [os.environ.get("PYTHONPATH")])]
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, search_path))}

    def run(*arguments):
        command = [sys.executable, *map(str, arguments)]
        return subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True, timeout=300)

    return run


def test_list_shows_plugins_and_skips_broken_one(run_python):
    process = run_python("-m", "popjax", "list")
    assert [name for name in NAMES if f"  {name} " not in process.stdout] == []
    assert "skipping the strategy plug-in missing_module:STRATEGY" in process.stderr


def test_help_shows_plugins_and_their_flags(run_python):
    text = re.sub(r"-\s+", "-", " ".join(run_python("-m", "popjax", "train", "--help").stdout.split()))
    assert [name for name in NAMES if name not in text] == []
    assert "--step-fraction VALUE external-es: The fraction" in text
    assert "--width VALUE external-net: The number" in text


def test_plugin_option_is_validated_by_its_model(run_python):
    process = run_python("-m", "popjax", "train", "cartpole", "--strategy=external-es", "--step-fraction=2")
    assert "step_fraction = '2': should be less than or equal to 1" in process.stderr


def test_plugins_train_resume_and_load(run_python, tmp_path):
    script = f"""
import json, popjax
from popjax.envs.toy_library import Corridor
from popjax.policies import ReluNetwork
from popjax.strategies import EliteMean

common = dict(generations=2, progress=False)
popjax.train("external:corridor", policy="external-net", strategy="external-es", width=3, step_fraction=0.5,
             env_options={{"reward": 2}}, out={str(tmp_path / "external")!r}, **common)
external = popjax.resume({str(tmp_path / "external")!r}, generations=3, progress=False)
internal = popjax.train(Corridor(), policy=ReluNetwork(), strategy=EliteMean(),
                        out={str(tmp_path / "internal")!r}, **common)
print(json.dumps([popjax.load(external.folder).test().mean, internal.result.mean,
                  external.settings.to_dict(), internal.settings.to_dict()]))
"""
    process = run_python("-c", script)
    assert process.returncode == 0, process.stderr
    external_mean, internal_mean, external, internal = json.loads(process.stdout)
    assert (external_mean, internal_mean) == (10, 5)
    assert (external["env"], external["width"], external["step_fraction"]) == ("external:Corridor", 3, 0.5)
    assert (internal["policy"], internal["strategy"]) == ("internal-net", "internal-es")


def test_conformance_tests_cover_plugins(run_python):
    paths = [f"tests/{package}/test_conformance.py" for package, *_ in INTERNAL_PLUGINS]
    process = run_python("-m", "pytest", "-rp", "-p", "no:cacheprovider", "-k", "ternal", *paths)
    assert process.returncode == 0, process.stdout
    assert [name for name in NAMES if not re.search(f"PASSED .*{name}", process.stdout)] == []
