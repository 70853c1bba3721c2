"""Runs the manual's examples, checks its links and docstrings, and builds its site."""

import importlib
import inspect
import io
import json
import re
import runpy
import shlex
import subprocess
import sys
import threading
import urllib.request
from pathlib import Path

import pytest

import dscrf_jax
from tests import example_files

ROOT = Path(__file__).resolve().parent.parent
PAGES = {
    page: page.read_text(encoding="utf-8") for page in [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
}
TUTORIAL = ROOT / "docs/tutorial.md"
DOCUMENTED_MODULES = re.findall(r"^::: (\S+)", "".join(map(Path.read_text, ROOT.glob("docs/api/*.md"))), re.MULTILINE)


def extract_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page], re.DOTALL)


def test_shell_examples_run_in_page_order(dscrf, sentences, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example_files.write_example_files(sentences)
    lines = [line for page in PAGES for block in extract_blocks(page, "sh") for line in block.splitlines()]
    command_lines = dict.fromkeys(filter(None, (tuple(shlex.split(line, comments=True)) for line in lines)))
    assert len(command_lines) > 20
    for command_words in command_lines:
        pipeline, _, _ = shlex.join(command_words).partition("'>'")
        output = ""
        for program, *arguments in map(shlex.split, pipeline.split("'|'")):
            monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(output.encode()))))
            status, output, messages = dscrf(*arguments)
            assert (program, status) == ("dscrf", 0), (command_words, messages)
        for flag in {"--plot", "--output", "--model"} & set(command_words):
            assert Path(command_words[command_words.index(flag) + 1]).exists(), command_words


@pytest.mark.parametrize(
    "page", [page for page in PAGES if extract_blocks(page, "python") and page != TUTORIAL], ids=lambda page: page.name
)
def test_python_examples_run(page, tmp_path, monkeypatch, request):
    code = "\n".join(extract_blocks(page, "python"))
    if "datasets.load" in code:
        request.getfixturevalue("data")
    if "import torch" in code:
        pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)
    Path("examples.py").write_text(code, encoding="utf-8")
    if "multiprocessing" in code:  # Its workers import the main module.
        subprocess.run([sys.executable, "examples.py"], check=True)
    else:
        runpy.run_path("examples.py", run_name="__main__")


def test_tutorial_prepares_files_and_serves_a_model(data, tmp_path, monkeypatch):
    data("mit_restaurant")
    monkeypatch.chdir(tmp_path)
    prepare_script, predict_script, server_script = extract_blocks(TUTORIAL, "python")
    exec(prepare_script, {})
    corpus = dscrf_jax.read_corpus("train.txt")
    dscrf_jax.CRF(features="text", max_iterations=20).fit(corpus[0][:40], corpus[1][:40]).save("tagger")
    exec(predict_script, {})
    namespace = {"__name__": "serve"}
    exec(server_script, namespace)
    with namespace["ThreadingHTTPServer"](("127.0.0.1", 0), namespace["TaggingHandler"]) as server:
        threading.Thread(target=server.handle_request).start()
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        text = " ".join(word for [word] in corpus[0][0])
        with opener.open(f"http://127.0.0.1:{server.server_port}", text.encode()) as response:
            spans = json.load(response)
    assert spans
    assert all(text[span["start"] : span["end"]] == span["text"] for span in spans)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_point_to_existing_pages_and_headings(page):
    for name, anchor in re.findall(r"\]\(([\w./]*)(?:#([\w-]+))?\)", PAGES[page]):
        target = (page.parent / name).resolve() if name else page
        assert target.exists(), name
        headings = re.findall(r"^#+ (.*)", PAGES.get(target, ""), re.MULTILINE)
        anchors = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
        assert not anchor or anchor in anchors, f"{name}#{anchor}"


def list_public_functions(module):
    """Yields the functions and methods that the API reference shows."""
    default_names = [name for name, value in vars(module).items() if inspect.getmodule(value) is module]
    for name in getattr(module, "__all__", default_names):
        value = getattr(module, name)
        members = [name for name in dir(value) if not name.startswith("_")] if inspect.isclass(value) else []
        for candidate in [value, *(getattr(value, member, None) for member in members)]:
            function = inspect.unwrap(getattr(candidate, "__func__", candidate))
            is_public = inspect.isfunction(function) and not function.__name__.startswith(("_", "<"))
            if is_public and function.__module__.startswith("dscrf_jax"):
                yield function


@pytest.mark.parametrize("module_name", DOCUMENTED_MODULES)
def test_public_docstrings_describe_every_parameter_and_the_result(module_name):
    if module_name == "dscrf_jax.torch":
        pytest.importorskip("torch")
    omissions = []
    for function in list_public_functions(importlib.import_module(module_name)):
        docstring = inspect.getdoc(function) or ""
        signature = inspect.signature(function)
        parameters = [name for name in signature.parameters if name not in ("self", "cls")]
        undocumented_names = [name for name in parameters if not re.search(rf"^ +\**{name}:", docstring, re.MULTILINE)]
        if signature.return_annotation is not None and not re.search("Returns:|Yields:", docstring):
            undocumented_names.append("Returns")
        if undocumented_names:
            omissions.append(f"{function.__module__}.{function.__qualname__}: {undocumented_names}")
    assert not omissions, "\n".join(omissions)
