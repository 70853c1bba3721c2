"""`dscrf eval` and `dscrf score`."""

import numpy as np
import pytest
from hypothesis import given

import dscrf_jax
from dscrf_jax import HiddenCRF
from tests.cli.runner import get_error, get_json_output, get_output
from tests.cli.sample_data import CORPUS, LAYOUTS, write_corpus
from tests.cli.strategies import corpora, property_settings


@pytest.fixture(scope="module")
def shared_directory(tmp_path_factory):
    """Hypothesis cannot use `tmp_path`, which has function scope."""
    return tmp_path_factory.mktemp("score")


def assert_score_equals_eval(model_path, path, tag_flags=()):
    tagged_path = path.with_name("tagged")
    tagged_path.write_text(get_output("tag", "--model", model_path, path, *tag_flags), "utf-8")
    assert get_json_output("score", tagged_path) == get_json_output("eval", "--model", model_path, path)


@pytest.mark.parametrize("layout_name", LAYOUTS)
@property_settings
@given(corpus=corpora)
def test_tag_then_score_equals_eval_in_every_format(get_model, shared_directory, layout_name, corpus):
    model_path = get_model(layout_name)
    path = write_corpus(shared_directory / "test", layout_name, corpus)
    assert_score_equals_eval(model_path, path, LAYOUTS[layout_name].tag_flags)
    assert get_output("tag", "--model", model_path, path).count("\n") == path.read_text("utf-8").count("\n")


@pytest.mark.parametrize("layout_name", LAYOUTS)
def test_eval_scores_each_label_in_every_format(get_model, tmp_path, layout_name):
    scores = get_json_output("eval", "--model", get_model(layout_name), write_corpus(tmp_path / "test", layout_name))
    assert scores["f1"] == 100
    assert scores["labels"]["PER"]["support"] == 4
    assert scores["labels"]["PER"]["f1"] == 100


def test_stacked_preset_trains_tags_and_scores_frames(tmp_path):
    labels = np.random.default_rng(0).integers(3, size=60)
    path = tmp_path / "frames.npz"
    model_path = tmp_path / "model"
    np.savez(path, frames=5 * np.eye(3)[labels], lengths=[20] * 3, labels=labels)
    get_output("train", "--train", path, "--model", model_path, "--preset", "stacked")
    assert get_json_output("eval", "--model", model_path, path)["accuracy"] == 100
    assert get_output("tag", "--model", model_path, path).split() == list(map(str, labels))
    np.savez(path, frames=5 * np.eye(3)[labels], lengths=[20] * 3, labels=np.roll(labels, 1))
    assert_score_equals_eval(model_path, path, ["--json"])


def test_tag_and_eval_use_the_default_decoding_of_a_hidden_crf(tmp_path):
    rng = np.random.default_rng(0)
    sequences = rng.normal(size=(30, 8, 2))
    labels = rng.integers(3, size=(30, 8))
    tagger = HiddenCRF(states=2, c2=0.1).fit(sequences, labels)
    tagger.save(tmp_path / "model")
    # The test would pass with either decoder if they agreed on this data.
    assert tagger.predict(sequences) != tagger.predict(sequences, decode="viterbi")
    np.savez(tmp_path / "test.npz", frames=sequences.reshape(-1, 2), labels=labels.ravel(), lengths=[8] * 30)
    assert_score_equals_eval(tmp_path / "model", tmp_path / "test.npz", ["--json"])


def test_eval_matches_gold_labels_in_another_case(get_model, tmp_path):
    corpus = [[(word, pos, label.lower()) for word, pos, label in tokens] for tokens in CORPUS]
    path = write_corpus(tmp_path / "test", "columns", corpus)
    assert get_json_output("eval", "--model", get_model("columns"), path)["f1"] == 100
    assert_score_equals_eval(get_model("columns"), path)


def test_eval_rejects_a_file_without_labels(get_model, tmp_path):
    (tmp_path / "test").write_text("visits V\n")
    assert "training data had 3" in get_error("eval", "--model", get_model("columns"), tmp_path / "test")


def test_conllu_underscore_is_not_learned_or_scored(tmp_path):
    corpus = [[(word, "", "_" if word == "in" else pos) for word, pos, _ in tokens] for tokens in CORPUS]
    path = write_corpus(tmp_path / "test", "conllu", corpus)
    model_path = tmp_path / "model"
    get_output("train", "--train", path, "--model", model_path)
    assert dscrf_jax.load(model_path).classes_ == ["N", "V"]
    assert get_json_output("eval", "--model", model_path, path)["tokens"] == 14
    assert_score_equals_eval(model_path, path, ["--json"])


@pytest.mark.parametrize(
    ("tagged_text", "expected_message"),
    [
        ("Ada B-PER\nsings O\n", "almost no value in common"),
        ("a B-X B-X 0.93\nb O O 0.71\n", "almost no value in common"),
        ("1\tde" + "\t_" * 8, "dscrf eval"),
    ],
    ids=["words", "probabilities", "conllu"],
)
def test_score_rejects_a_file_without_two_label_columns(tmp_path, tagged_text, expected_message):
    (tmp_path / "tagged").write_text(tagged_text)
    assert expected_message in get_error("score", tmp_path / "tagged")
