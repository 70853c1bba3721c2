"""The `dscrf align` command."""

import json
import subprocess
import sys

import pytest

from dscrf_jax import Aligner
from dscrf_jax.translation import format_links
from tests.translation.synthetic_corpus import generate_corpus

SOURCE_SENTENCES, TARGET_SENTENCES, GOLD_LINKS = generate_corpus(200)
TEXT_FLAGS = ["--source=source", "--target=target"]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """The current directory, with the files `source`, `target` and `gold`."""
    lines_by_name = {
        "source": map(" ".join, SOURCE_SENTENCES),
        "target": map(" ".join, TARGET_SENTENCES),
        "gold": map(format_links, GOLD_LINKS),
    }
    for file_name, lines in lines_by_name.items():
        (tmp_path / file_name).write_text("\n".join(lines) + "\n")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture(scope="module")
def model_flag(tmp_path_factory):
    model_path = tmp_path_factory.mktemp("aligner") / "model"
    Aligner().fit(SOURCE_SENTENCES, TARGET_SENTENCES).save(model_path)
    return f"--model={model_path}"


def test_align_saves_model_that_reproduces_training_links(dscrf, working_directory):
    exit_status, training_output, _ = dscrf("align", *TEXT_FLAGS, "--model=model")
    assert exit_status == 0
    assert training_output.count("\n") == 200
    assert (working_directory / "model").is_dir()
    _, stdout, _ = dscrf("align", *TEXT_FLAGS, "--model=model")
    assert stdout == training_output


def test_align_writes_plot(dscrf, model_flag, working_directory):
    dscrf("align", *TEXT_FLAGS, model_flag, "--plot=pair.png")
    assert (working_directory / "pair.png").read_bytes().startswith(b"\x89PNG")


def test_align_writes_empty_line_and_warning_for_skipped_pair(dscrf, model_flag, working_directory):
    lines = ["red\tcat  ||| mirro rubo", "", "cat |||", "cat " * 300 + "||| mirro", "a\xa0b dog ||| a\xa0b wuffa"]
    (working_directory / "pairs").write_text("\n".join(lines), encoding="utf-8-sig", newline="\r\n")
    _, stdout, stderr = dscrf("align", "pairs", model_flag)
    assert stdout == "0-1 1-0\n\n\n\n0-0 1-1\n"
    assert "empty side have no links; the first is pairs, line 3" in stderr
    assert "over 255 words on a side have no links; the first is pairs, line 4" in stderr


def test_align_with_gold_reports_error_rate(dscrf, model_flag):
    _, stdout, _ = dscrf("align", *TEXT_FLAGS, model_flag, "--gold=gold", "--json")
    assert json.loads(stdout)["aer"] < 2


def test_align_scores_only_pairs_with_gold_links(dscrf, model_flag, working_directory):
    (working_directory / "pairs").write_text("bird ||| pipsi\n" * 3)
    (working_directory / "gold").write_text("3 1 1 S\n")
    _, stdout, stderr = dscrf("align", "pairs", model_flag, "--gold=gold", "--json")
    assert json.loads(stdout)["aer"] == 0
    assert "read 3 pairs" in stderr
    assert "scored the 1 of 3 pairs" in stderr


def test_align_rejects_training_setting_for_saved_model(dscrf, model_flag):
    _, _, stderr = dscrf("align", *TEXT_FLAGS, model_flag, "--prefix=3")
    assert "--train replaces it" in stderr


@pytest.mark.parametrize(
    ("arguments", "invalid_text", "expected_message"),
    [
        ("--source=source --target=invalid", "a\n", "source has 200 lines and invalid has 1"),
        ("invalid", "a ||| b\na\tb\n", "invalid, line 2: expected one ' ||| '"),
        ("invalid", "", "invalid: there is nothing to train on"),
        ("--source=source --target=target --gold=invalid", "0-0\n0-99\n", "invalid, line 2: a link lies outside"),
        ("--source=source --target=target --plot=pair.png --plot_line=0", "", "source has 200 lines"),
        ("--source=source --target=target --model=invalid", "", "invalid is a file"),
        ("--source=source invalid", "", "usage"),
    ],
)
def test_align_reports_invalid_input_without_output(
    arguments, invalid_text, expected_message, dscrf, working_directory
):
    (working_directory / "invalid").write_text(invalid_text)
    exit_status, stdout, stderr = dscrf("align", *arguments.split())
    assert exit_status == 1
    assert stdout == ""
    assert expected_message in stderr


def test_align_command_imports_no_optional_dependency():
    python_code = (
        "import sys, dscrf_jax.cli.align; assert not {'numba', 'sacrebleu', 'matplotlib'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", python_code], check=True)


def test_align_reads_gold_links_from_one_with_the_flag_that_the_error_names(dscrf, model_flag, working_directory):
    shifted_lines = [format_links([(i + 1, j + 1) for i, j in links]) for links in GOLD_LINKS]
    (working_directory / "shifted").write_text("\n".join(shifted_lines))
    assert "--links_from_one" in dscrf("align", *TEXT_FLAGS, model_flag, "--gold=shifted")[2]
    status, scores, _ = dscrf("align", *TEXT_FLAGS, model_flag, "--gold=shifted", "--links_from_one")
    assert (status, scores) == dscrf("align", *TEXT_FLAGS, model_flag, "--gold=gold")[:2]
