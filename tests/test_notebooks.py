"""The notebooks execute at a reduced size, and Chromium renders their outputs."""

import os
import re
import shutil
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from nbconvert import HTMLExporter
from nbconvert.preprocessors import CoalesceStreamsPreprocessor
from playwright.sync_api import sync_playwright

# Without optimization, Mario's test levels would take longer to run than to compile.
MARIO_NAMES = "1-quick-start", "2-inside-mario"
NOTEBOOKS = [
    pytest.param(path, id=path.stem, marks=[pytest.mark.optimized] if path.stem in MARIO_NAMES else [])
    for path in sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
]


def get_outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


def count_matching_cells(notebook, *patterns):
    sources = [cell.source for cell in notebook.cells if cell.cell_type == "code"]
    return sum(any(re.search(pattern, source) for pattern in patterns) for source in sources)


@pytest.fixture(scope="module", params=NOTEBOOKS)
def executed_notebook(request, tmp_path_factory):
    notebook = nbformat.read(request.param, 4)
    assert not get_outputs(notebook), f"{request.param} must be committed without outputs"
    resources = {"metadata": {"path": tmp_path_factory.mktemp("cwd")}}
    client = NotebookClient(notebook, timeout=600, resources=resources)
    return client.execute(env=os.environ | {"POPJAX_SMALL": "1"})


@pytest.fixture(scope="module")
def page():
    if not (chromium := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("chromium is not installed")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium) as browser:
        yield browser.new_page(offline=True)


def test_each_figure_is_displayed_once_without_warnings(executed_notebook):
    mime_bundles = [output.get("data", {}) for output in get_outputs(executed_notebook)]
    png_count = sum("image/png" in bundle for bundle in mime_bundles)
    gif_count = sum("data:image/gif" in bundle.get("text/html", "") for bundle in mime_bundles)
    assert png_count == count_matching_cells(executed_notebook, r"\.plot\b", r"plt\.subplots") > 0
    assert gif_count == count_matching_cells(executed_notebook, r"\.replay\(")
    assert [
        output.text for output in get_outputs(executed_notebook) if "Warning" in output.get("text", "")
    ] == []


def test_browser_renders_progress_bars_and_animations(executed_notebook, page):
    exporter = HTMLExporter(template_name="basic", preprocessors=[CoalesceStreamsPreprocessor])
    page.set_content(exporter.from_notebook_node(executed_notebook)[0])

    stderr_texts = page.locator(".output_stderr").all_inner_texts()
    bars = [text.strip() for text in stderr_texts if "generation" in text]
    assert len(bars) == count_matching_cells(executed_notebook, r"popjax\.train\((?!.*progress=False)")
    for bar in bars:
        assert re.fullmatch(r"Back end .*\n.*generation \d+/\d+, best .* left", bar)
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    for animation in page.locator('img[src^="data:image/gif"]').all():
        first_screenshot = animation.screenshot()
        assert any(animation.screenshot() != first_screenshot for _ in range(50))
