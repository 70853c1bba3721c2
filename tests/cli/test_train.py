"""`dscrf train`."""

import shutil

import pytest

import dscrf_jax
from dscrf_jax import DeepCRF, InputError
from tests.cli.runner import get_error, get_json_output, get_output, run_command
from tests.cli.sample_data import CORPUS, LAYOUTS, TOKENS, format_rows, write_corpus


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def train_on_text(tmp_path):
    """Returns a function that trains the model `model` on a text, and returns the messages."""

    def train_model(train_text, *flags):
        (tmp_path / "train").write_text(train_text, "utf-8")
        command_result = run_command("train", "--train=train", "--model=model", *flags)
        assert command_result.exit_status == 0, command_result.stderr
        return command_result.stderr

    return train_model


@pytest.fixture
def template_flag(tmp_path):
    (tmp_path / "template").write_text("U:%x[0,0]\n")
    return "--template=template"


@pytest.mark.parametrize("layout_name", ["columns", "label first, with pos", "table, with pos", "jsonl", "crfsuite"])
def test_train_prints_its_result_and_dev_scores(tmp_path, layout_name):
    path = write_corpus(tmp_path / "train", layout_name)
    flags = ["--preset=linear", *LAYOUTS[layout_name].train_flags]
    training_summary = get_json_output("train", "--train", path, "--dev", path, "--model=model", *flags)
    assert training_summary.keys() >= {"objective", "iterations", "status", "seconds"}
    assert training_summary["dev_f1"] == 100


@pytest.mark.parametrize("layout_name", ["columns", "label first, with pos"])
def test_saved_model_predicts_from_unlabeled_tokens(get_model, layout_name):
    tagger = dscrf_jax.load(get_model(layout_name))
    assert tagger.predict_single([token[:2] for token in CORPUS[0]]) == [label for _, _, label in CORPUS[0]]


def test_train_reports_its_columns_before_it_fits(tmp_path, monkeypatch):
    def raise_error(*_, **__):
        raise InputError("stopped")

    monkeypatch.setattr(DeepCRF, "fit", raise_error)
    path = write_corpus(tmp_path / "train", "columns")
    stderr = get_error("train", "--train", path, "--model=model", "--feature_columns=0")
    assert stderr.startswith("read 4 sequences, 16 tokens; features from column 0; labels from column 2")


@pytest.mark.parametrize(
    ("flags", "is_constrained"), [([], True), (["--pairs=seen"], False), (["--constraints=none"], False)]
)
def test_template_model_is_constrained_unless_disabled_or_crfsuite(
    train_on_text, template_flag, tmp_path, flags, is_constrained
):
    train_on_text(LAYOUTS["columns"].format_corpus(CORPUS), template_flag, *flags)
    (tmp_path / "new").write_text("Müller\n", "utf-8")
    _, label = get_output("tag", "--model=model", "new").split()
    assert (label != "I-PER") == is_constrained


def test_constraint_warning_names_the_line(train_on_text, template_flag):
    corpus = [[TOKENS[1], *CORPUS[0][1:]], *CORPUS[1:]]
    stderr = train_on_text(LAYOUTS["columns"].format_corpus(corpus), template_flag)
    assert "train, line 1: the constraints forbid 'I-PER' after the start" in stderr


def test_warm_start_keeps_gazetteers_and_adds_labels(train_on_text, tmp_path):
    (tmp_path / "cities.txt").write_text("Rome\n\nOslo\nLima\n")
    (tmp_path / "pairs").write_text("_EDGE_ O\nO CITY\nO O\n")
    partially_labeled_text = "in ?\nRome CITY\n\nin O\nOslo CITY\n\nin O|CITY\ntime O\n\nin O\nvain O\n"
    train_on_text(partially_labeled_text, "--partial", "--gazetteer=cities.txt", "--constraints=pairs")
    (tmp_path / "pairs").write_text("_EDGE_ O\nO CITY\nO O\nO NAME\n")
    train_on_text("dear O\nAda NAME\n\nin O\nOslo CITY\n\nin O\nvain O\n", "--warm_start=model", "--constraints=pairs")
    predicted_labels = dscrf_jax.load("model").predict([["in", "Lima"], ["dear", "Ada"], ["Rome"]])
    assert predicted_labels == [["O", "CITY"], ["O", "NAME"], ["O"]]


def test_warm_start_matches_table_columns_by_name(train_on_text, get_model, tmp_path):
    shutil.copytree(get_model("table"), "model")
    renamed_corpus = [[(word.replace("Köln", "Bonn"), pos, label) for word, pos, label in tokens] for tokens in CORPUS]
    reordered_table = format_rows(renamed_corpus, "{word},{sentence_id},{label}", "word,sid,tag\n", sentence_end="")
    train_on_text(reordered_table, "--warm_start=model")
    assert any("Bonn" in name for name in dscrf_jax.load("model").pipeline_.attributes)
    (tmp_path / "new").write_text("Bonn O\n\nvisits B-LOC\n")
    assert get_output("tag", "--model=model", "new") == "Bonn O B-LOC\n\nvisits B-LOC O\n"
    assert get_json_output("eval", "--model=model", "new")["accuracy"] == 0


JSON_LINE = '{"tokens": [{"a": 1}, {}], "tags": ["A", "B"]}\n'
COLUMNS_TEXT = LAYOUTS["columns"].format_corpus(CORPUS)
LABEL_FIRST_TEXT = LAYOUTS["label first"].format_corpus(CORPUS)


@pytest.mark.parametrize(
    ("train_text", "dev_text", "flags", "expected_message"),
    [
        (LABEL_FIRST_TEXT, None, [], "--label_column 0"),
        ("N\tw=cat\tcap=0\nV\tw=is\tcap=1\n", None, [], "--format crfsuite"),
        ("Ada N -\nsings V -\n", None, [], "in column 2 every label is '-'"),
        ("a B-PER\nb O\nc O\n\nd o\n", None, [], "line 5: the labels 'O' and 'o' differ only in letter case"),
        ("a B-PER\nb I-per\nc B-PER\n", None, [], "line 2: the labels 'B-PER' and 'I-per' differ"),
        (JSON_LINE.replace("1", "9" * 400), None, [], "line 1: feature 'a' is inf"),
        (JSON_LINE, None, ["--label_column=pos_tags"], 'expected a "pos_tags" list'),
        (JSON_LINE, None, ["--feature_columns=0"], "--feature_columns does not apply"),
        (JSON_LINE, JSON_LINE * 2 + JSON_LINE.replace("1", "null"), [], "dev, line 3: feature 'a' is None"),
        (COLUMNS_TEXT, LABEL_FIRST_TEXT, [], "dev, line 1: 2 columns"),
        (COLUMNS_TEXT, None, ["--model=."], "not a model"),
        (COLUMNS_TEXT, None, ["--checkpoint=model/checkpoint"], "--checkpoint must differ from --model"),
        (COLUMNS_TEXT, None, ["--preset=deep", "--algorithm=ap"], "preset must be 'linear' with algorithm"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_train_rejects_invalid_input_and_saves_nothing(tmp_path, train_text, dev_text, flags, expected_message):
    (tmp_path / "train").write_text(train_text, "utf-8")
    if dev_text is not None:
        (tmp_path / "dev").write_text(dev_text, "utf-8")
        flags = [*flags, "--dev=dev"]
    *progress_lines, error_line = get_error("train", "--train=train", "--model=model", *flags).splitlines()
    assert expected_message in error_line
    assert all(line.startswith("read ") for line in progress_lines)
    assert not (tmp_path / "model").exists()


def test_stream_counts_the_labels_of_the_whole_file(tmp_path, monkeypatch):
    def report_labels(_, examples, *arguments, **keywords):
        raise InputError(f"read the labels {sorted({labels[0] for _, labels, _ in examples})}")

    monkeypatch.setattr("dscrf_jax.estimators.TOKENS_PER_CHUNK", 10)
    monkeypatch.setattr(DeepCRF, "fit_stream", report_labels)
    flags = ["train", "--train=train", "--model=model", "--stream", "--preset=deep"]
    (tmp_path / "train").write_text("ein de\nHaus de\n\n" * 20)
    assert "every label is 'de'" in get_error(*flags)
    (tmp_path / "train").write_text("ein de\nHaus de\n\n" * 20 + "a en\nhouse en\n")
    assert "read the labels ['de', 'en']" in get_error(*flags)
