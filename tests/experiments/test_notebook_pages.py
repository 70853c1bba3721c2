"""The site's notebook pages. No test here executes a notebook."""

import base64
import io
import re
from pathlib import Path

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output
from PIL import Image

from experiments.notebooks.render import NOTEBOOK_PATHS, PAGE_DIRECTORY, convert_notebook, remove_outputs


@pytest.mark.parametrize("name", NOTEBOOK_PATHS)
def test_page_is_current_and_has_its_figures(name):
    page = (PAGE_DIRECTORY / f"{name}.md").read_text(encoding="utf-8")
    expected_page, _ = convert_notebook(name, nbformat.read(NOTEBOOK_PATHS[name], 4))
    assert remove_outputs(page) == expected_page, f"run: python -m experiments.notebooks.render {name}"
    image_names = set(re.findall(r"!\[Figure \d+\]\((.*)\)", page))
    assert image_names
    assert image_names == {path.name for path in PAGE_DIRECTORY.glob(f"{name}-*.png")}


def convert_outputs(*outputs, source="show()"):
    cells = [
        new_markdown_cell("# Title"),
        new_code_cell("%pip install dscrf-jax", metadata={"tags": ["install"]}),
        new_code_cell(source, outputs=list(outputs)),
    ]
    return convert_notebook("example", new_notebook(cells=cells))


def test_page_shows_text_tables_and_figures_but_not_standard_error():
    png_buffer = io.BytesIO()
    Image.new("RGBA", (3, 2), "red").save(png_buffer, "PNG")
    page, images = convert_outputs(
        new_output("stream", name="stdout", text="```\n<b>\n"),
        new_output("stream", name="stderr", text="progress"),
        new_output("display_data", {"text/markdown": "| table |", "text/plain": "<Markdown>"}),
        new_output("display_data", {"image/png": base64.b64encode(png_buffer.getvalue()).decode()}),
    )
    assert "````text\n```\n<b>\n````\n\n| table |\n\n![Figure 1](example-1.png)" in page
    assert "%pip" not in page
    assert Image.open(io.BytesIO(images["example-1.png"])).convert("RGB").getpixel((2, 1)) == (255, 0, 0)
    assert remove_outputs(page) == convert_outputs()[0]


def test_page_is_stale_after_the_same_edit_to_page_and_notebook():
    assert convert_outputs()[0].replace("show()", "plot()") != convert_outputs(source="plot()")[0]


def test_local_path_in_output_is_rejected():
    with pytest.raises(ValueError, match="local path"):
        convert_outputs(new_output("stream", name="stdout", text=f"saved to {Path(__file__).resolve()}"))
