"""The `dscrf translate` command."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from dscrf_jax import load
from dscrf_jax.translation import read_parallel
from tests.translation.synthetic_corpus import generate_corpus

MODEL_FLAG = f"--model={Path(__file__).parent.parent / 'translation/format_1/translator'}"
TRAIN_COMMAND = ["translate", "train", "--source=train.src", "--target=train.tgt"]
TUNING_FLAGS = ["--dev_source=dev.src", "--dev_target=dev.tgt", "--rounds=2"]


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    """The current directory, with `.src` and `.tgt` files for `train`, `dev` and `test`."""
    monkeypatch.chdir(tmp_path)
    for seed, (split_name, pair_count) in enumerate([("train", 300), ("dev", 30), ("test", 30)]):
        source_sentences, target_sentences, _ = generate_corpus(pair_count, seed)
        for suffix, sentences in (("src", source_sentences), ("tgt", target_sentences)):
            (tmp_path / f"{split_name}.{suffix}").write_text("".join(" ".join(words) + "\n" for words in sentences))
    return tmp_path


def test_train_tunes_and_saves_model_that_translates(dscrf, working_directory):
    _, stdout, _ = dscrf(*TRAIN_COMMAND, *TUNING_FLAGS, "--model=model", "--json", "--plot=tuning.svg")
    assert json.loads(stdout)["dev_bleu"] > 95
    assert "BLEU" in (working_directory / "tuning.svg").read_text()
    _, translations, _ = dscrf("translate", "run", "--model=model", "test.src")
    assert translations == (working_directory / "test.tgt").read_text()


def test_train_accepts_exported_tables_and_language_model(dscrf, working_directory):
    component_flags = ["--phrase_table=table.gz", "--orientations=reordering", "--lm=model.arpa"]
    for arguments in (
        [*TRAIN_COMMAND, "--model=original"],
        ["translate", "export", "--model=original", *component_flags],
        [*TRAIN_COMMAND, *TUNING_FLAGS, "--model=rebuilt", *component_flags],
    ):
        exit_status, _, stderr = dscrf(*arguments)
        assert exit_status == 0, stderr
    _, stdout, _ = dscrf("translate", "eval", "--model=rebuilt", "--source=test.src", "--target=test.tgt", "--json")
    assert json.loads(stdout) == pytest.approx({"bleu": 100, "ter": 0})


def test_run_prints_nbest_lists_in_moses_format(dscrf, working_directory):
    (working_directory / "input").write_text("\nred cat\n")
    _, stdout, _ = dscrf("translate", "run", MODEL_FLAG, "input", "--nbest=2")
    sentence_ids, texts, features, scores = zip(*(line.split(" ||| ") for line in stdout.splitlines()), strict=True)
    assert sentence_ids == ("0", "1", "1")
    assert texts == ("", "mirro rubo", "rubo mirro")
    assert "language_model= -" in features[1]
    assert float(scores[1]) > float(scores[2])


def test_run_answers_keyed_line_before_pipe_closes():
    command = [sys.executable, "-m", "dscrf_jax", "translate", "run", MODEL_FLAG, "--keyed"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        print("a b.flac\tOLD DOG", file=process.stdin, flush=True)
        assert process.stdout.readline() == "a b.flac\twuffa velo\n"
    assert process.returncode == 0


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["run", MODEL_FLAG, "long"], "long, line 2: 1,001 words"),
        (["run", MODEL_FLAG, "train.src", "--keyed"], "train.src, line 1: --keyed needs a tab"),
        (["run", MODEL_FLAG, "train.src", "--order=3"], "does not take --order"),
        (["run", MODEL_FLAG, "train.src", "--beam=0"], "beam must be"),
        (["export", MODEL_FLAG, "--lm=train.tgt"], "would replace a file"),
        (
            ["train", "--model=model", "--source=train.src", "--target=dev.tgt"],
            "train.src has 300 lines and dev.tgt has 30",
        ),
        (
            ["train", "--model=model", "--source=train.src", "--target=train.tgt", "--dev_source=dev.src"],
            "needs --dev_target",
        ),
    ],
)
def test_translate_reports_invalid_input_without_output(arguments, expected_message, dscrf, working_directory):
    (working_directory / "long").write_text("cat\n" + "cat " * 1001)
    exit_status, stdout, stderr = dscrf("translate", *arguments)
    assert exit_status == 1
    assert stdout == ""
    assert expected_message in stderr


def test_raw_training_text_gives_raw_translations(dscrf, working_directory):
    for suffix, file_name, name in (("src", "raw.en", "Rex"), ("tgt", "raw.de", "Reks")):
        lines = (working_directory / f"train.{suffix}").read_text().splitlines()
        raw_lines = [f"{line.capitalize()}{['.', f', {name}!', '?'][index % 3]}\n" for index, line in enumerate(lines)]
        (working_directory / file_name).write_text("".join(raw_lines))
    _, _, stderr = dscrf("translate", "train", "--source=raw.en", "--target=raw.de", "--model=model")
    assert "by the rules for en and de" in stderr
    (working_directory / "input").write_text("Red cat bites dog, Rex!\n\nCow sees R&D.\n")
    run_command = ["translate", "run", "--model=model", "input"]
    assert dscrf(*run_command)[1] == "Mirro rubo happa wuffa, Reks!\n\nMumuh luka R & D.\n"
    assert dscrf(*run_command, "--nodetokenize")[1].startswith("mirro rubo happa wuffa , Reks !\n")
    _, stdout, _ = dscrf("translate", "eval", "--model=model", "--source=raw.en", "--target=raw.de", "--json")
    assert json.loads(stdout)["bleu"] > 95
    source, target = read_parallel("raw.en", "raw.de")
    assert load("model").score(source[:30], target[:30]) > 95


def test_run_detokenizes_the_output_of_a_tokenized_model(dscrf, working_directory):
    (working_directory / "input").write_text("Red cat.\n")
    flags = ["--detokenize", "--reordering=monotone"]
    assert dscrf("translate", "run", MODEL_FLAG, "input", *flags)[1] == "Mirro rubo.\n"
