"""Building strategies through the registry, describing them, and validating their settings."""

import json
import subprocess
import sys

import numpy as np
import optax
import pytest
from hypothesis import given, strategies as st

from popjax.registry import Options
from popjax.strategies import CMAES, Evosax, OpenES, Strategy, describe_strategy, make_strategy
from popjax.strategies.base import static_field
from popjax.strategies.factory import make_algorithm
from popjax.strategies.registry import STRATEGIES, StrategyEntry
from popjax.utils.setting_types import Probability

NAMES = "cma-es", "sep-cma-es", "open-es", "mu-plus-lambda", "deep-ga", "tpg", "evosax:des"
OPTIONS = {
    "cma-es": {"restarts": 2},
    "open-es": {"optimizer": "sgd", "shaping": "standardised", "learning_rate": np.float32(0.5)},
    "deep-ga": {"parents": 2},
}


@given(st.sampled_from(NAMES), st.integers(2, 500), st.floats(0.01, 9), st.booleans())
def test_description_rebuilds_equal_strategy(name, population, sigma, has_options):
    strategy = make_strategy(name, population, sigma, **(OPTIONS.get(name, {}) if has_options else {}))
    settings = json.loads(json.dumps(describe_strategy(strategy)))
    assert None not in settings.values()
    assert len({strategy, make_strategy(settings.pop("strategy"), **settings)}) == 1


def test_subclass_or_optimizer_object_has_no_description():
    class CustomCMAES(CMAES):
        pass

    assert describe_strategy(CustomCMAES()) is None
    assert describe_strategy(OpenES(optimizer=optax.adam(0.1))) is None


def test_subclass_inherits_option_bounds():
    class CustomCMAES(CMAES):
        pass

    CustomCMAES(max_growth=1e9).check(10)
    with pytest.raises(ValueError, match="restarts = 10"):
        CustomCMAES(restarts=10).check(10)


def test_a2c_description_has_all_options():
    settings = describe_strategy(make_algorithm("a2c", 8, 0.1, critic_hidden=(4, 4)))
    option_names = STRATEGIES.get_entry("a2c").options.model_fields
    assert settings.keys() == {"strategy", "population", "sigma", *option_names}
    assert (settings["strategy"], settings["critic_hidden"], settings["horizon"]) == ("a2c", (4, 4), 16)


class PluginOptions(Options, frozen=True):
    elite_fraction: Probability | None = None


class PluginStrategy(Strategy):
    name: str = static_field("default")
    elite_fraction: float = 0.25
    undeclared_setting: float = 1.0


def test_plugin_is_built_described_and_validated_through_its_entry(monkeypatch):
    entry = StrategyEntry("plugin:NAME", f"{__name__}:PluginStrategy", "A plug-in", PluginOptions)
    monkeypatch.setitem(STRATEGIES._entries, entry.name, entry)
    strategy = make_strategy("Plugin:Variant", 8, 0.1, elite_fraction=0.5)
    assert strategy == PluginStrategy(8, 0.1, name="Variant", elite_fraction=0.5)
    expected = {"strategy": "plugin:Variant", "population": 8, "sigma": 0.1, "elite_fraction": 0.5}
    assert describe_strategy(strategy) == expected
    assert describe_strategy(strategy.replace(undeclared_setting=2.0)) is None
    with pytest.raises(ValueError, match="elite_fraction = 2: should be less than or equal to 1"):
        strategy.replace(elite_fraction=2).check(10)


def test_registry_imports_no_jax():
    code = "import sys; from popjax.strategies.registry import STRATEGIES; print(*STRATEGIES, *sys.modules)"
    assert "jax" not in subprocess.check_output([sys.executable, "-c", code], text=True).split()


def test_names_ignore_case_and_separators():
    assert make_strategy("EvoSax:sep-cmaes", 8, 0.1) == Evosax(8, 0.1, "Sep_CMA_ES")
    assert make_strategy("CMA_ES", 8, 0.1) == CMAES(8, 0.1)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("opn-es", {}, "unknown strategy 'opn-es'; did you mean 'open-es'"),
        ("evosax:PGP", {}, "did you mean 'PGPE'"),
        ("evosax", {}, "choose from ARS"),
        ("cma-es", {"parents": 3}, "cma-es has no option parents; its options are restarts"),
        ("evosax:PSO", {"restarts": 1}, "has no option restarts; it has none"),
        ("cma-es", {"population": 1}, "population must be .*2.*, not 1"),
        ("evosax:CMA_ES", {"population": 1}, "population must be .*2.*, not 1"),
        ("cma-es", {"population": 8.0}, "population must be an integer"),
        ("cma-es", {"sigma": 0}, "sigma = 0: should be greater than 0"),
        ("deep-ga", {"sigma": np.nan}, "sigma = nan: should be a finite number"),
        ("sep-cma-es", {"restarts": 10}, "restarts = 10: should be less than or equal to 9"),
        ("cma-es", {"restarts": 2.0}, "restarts = 2.0: should have the type int"),
        ("cma-es", {"max_growth": np.float32([2, 0.5])}, "max_growth = 0.5: should be greater than or equal"),
        ("cma-es", {"restarts": (1, 2)}, "should have the type int"),
        ("open-es", {"decay": "0.5"}, "decay = '0.5': should have the type float"),
        ("open-es", {"decay": None}, "decay = None: omit it"),
        ("a2c", {}, "'a2c' is not an ask-and-tell strategy"),
        ("open-es", {"population": 7}, "population must be even, not 7"),
        ("open-es", {"optimizer": "adan_w"}, "unknown optimizer 'adan_w'; did you mean 'adan'"),
        ("open-es", {"shaping": "standardized"}, "did you mean 'standardised'"),
        ("open-es", {"learning_rate": -1}, "learning_rate = -1: should be greater than 0"),
        ("open-es", {"decay": 1.5}, "decay = 1.5: should be less than or equal to 1"),
        ("open-es", {"weight_decay": "much"}, "weight_decay = 'much': should be a valid number"),
        ("mu-plus-lambda", {"population": 7}, "population must be even"),
        ("deep-ga", {"parents": 8}, "parents must be from 2 to 7"),
        ("deep-ga", {"population": 2}, "population must be .*3.*, not 2"),
        ("evosax:Open_ES", {"population": 7}, "population 7 is invalid for evosax:Open_ES.*even"),
        ("evosax:PGPE", {"population": 7}, "population 7 is invalid for evosax:PGPE.*even"),
        ("evosax:ESMC", {"population": 7}, "population must be even"),
        ("evosax:LM_MA_ES", {"population": 22}, "population must be at most 20, not 22"),
    ],
)
def test_error_names_invalid_setting(name, settings, message):
    with pytest.raises(ValueError, match=message):
        make_strategy(name, **{"population": 8, "sigma": 0.1} | settings).check(10)


@pytest.mark.parametrize("name", ["cma-es", "evosax:CMA_ES", "evosax:xNES"])
def test_oversized_covariance_is_rejected_with_alternative(name):
    strategy = make_strategy(name, 8, 0.1)
    assert strategy.bytes_needed(10**6) > 8e12
    with pytest.raises(ValueError, match="4,000 GB each; sep-cma-es"):
        strategy.check(10**6)
    assert make_strategy("sep-cma-es", 8, 0.1).bytes_needed(10**6) < 1e9
