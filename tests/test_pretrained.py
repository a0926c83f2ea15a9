"""The pretrained policies reach their documented scores, and their config files match them."""

import re
from pathlib import Path

import pytest

import popjax
from popjax import pretrained
from popjax.training.context import resolve_arguments

pytestmark = pytest.mark.optimized

STUDIES_PAGE = (Path(__file__).parents[1] / "docs" / "studies.md").read_text("utf-8")
MIN_SCORES = {"mario-medium": (4290, 2650, 2250, 1730), "mario": (4290, 3286, 2816, 2266)}


@pytest.mark.parametrize("name", pretrained.list_names())
def test_scores_match_docs(name):
    policy = popjax.load(f"pretrained:{name}")
    means = [policy.test(difficulty=difficulty).mean for difficulty in (0, 3, 5, 10)]
    documented_cells = re.search(rf"^\| `pretrained:{name}` \|(.*)", STUDIES_PAGE, re.MULTILINE)[1].split(
        "|"
    )[:4]
    # Rounding differs between processors, which can flip an action and change the score of a few levels.
    assert means == pytest.approx([float(cell.split()[0]) for cell in documented_cells], abs=15)
    assert all(mean >= min_score for mean, min_score in zip(means, MIN_SCORES[name], strict=True))


@pytest.mark.parametrize("name", pretrained.list_names())
def test_config_trains_same_network_from_scratch(name):
    settings, _, start = resolve_arguments(None, f"Pretrained:{name.upper()}", {})
    assert popjax.load(f"pretrained:{name}").settings.items() <= settings.to_dict().items()
    assert (start, settings.seconds, settings.level_seeds) == (None, None, None)


def test_misspelled_name_gets_suggestion():
    with pytest.raises(ValueError, match="did you mean 'mario-medium'"):
        popjax.load("pretrained:mario-medum")
