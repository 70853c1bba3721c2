"""The tagging commands on public corpora, against conlleval and CRFsuite."""

import re

import pycrfsuite
import pytest

import dscrf_jax
from tests.cli.runner import get_json_output, get_output, slow_test


def expand_template(template_text, tokens):
    """Returns each token's attributes for the unigram lines of a CRF++ template, independently of the package."""
    template_lines = [line for line in template_text.splitlines() if line.startswith("U")]

    def expand_line(line, token_index):
        def get_cell(match):
            row_index = token_index + int(match[1])
            if row_index < 0:
                return f"_B{row_index}"
            return tokens[row_index][int(match[2])] if row_index < len(tokens) else f"_B+{row_index - len(tokens) + 1}"

        return re.sub(r"%x\[(-?\d+),(\d+)]", get_cell, line)

    return [[expand_line(line, token_index) for line in template_lines] for token_index in range(len(tokens))]


def test_score_matches_conlleval(data):
    scores = get_json_output("score", data("conlleval_sample/output.txt"))
    expected_scores = {"accuracy": 84.08, "precision": 68.83, "recall": 80.83, "f1": 74.35}
    assert {example_name: round(scores[example_name], 2) for example_name in expected_scores} == expected_scores


def test_seen_pairs_model_matches_crfsuite_on_a_chunking_sample(data, tmp_path):
    train_path = data("crfpp_examples/chunking/train.data.gz")
    test_path = train_path.with_name("test.data.gz")
    template_path = train_path.with_name("template")
    template_text = template_path.read_text()
    trainer = pycrfsuite.Trainer(params={"c2": 1.0}, verbose=False)
    for tokens in dscrf_jax.read_columns(train_path):
        trainer.append(expand_template(template_text, tokens), [token[-1] for token in tokens])
    trainer.train(str(tmp_path / "peer"))
    peer_tagger = pycrfsuite.Tagger()
    peer_tagger.open(str(tmp_path / "peer"))
    test_sentences = dscrf_jax.read_columns(test_path)
    expected_labels = [
        label for tokens in test_sentences for label in peer_tagger.tag(expand_template(template_text, tokens))
    ]

    model_flags = ["--template", template_path, "--preset=linear", "--pairs=seen", "--c2=1"]
    training_summary = get_json_output("train", "--train", train_path, "--model", tmp_path / "model", *model_flags)
    assert training_summary["objective"] == pytest.approx(trainer.logparser.last_iteration["loss"], rel=2e-4)
    output = get_output("tag", "--model", tmp_path / "model", test_path)
    labels = [line.split()[-1] for line in output.splitlines() if line]
    agreement_count = sum(label == expected for label, expected in zip(labels, expected_labels, strict=True))
    assert agreement_count > 0.999 * len(labels) > 10_000


@slow_test
def test_seen_pairs_model_matches_crfsuite_on_conll2000(data, tmp_path):
    model_flags = ["--template", data("crfpp_examples/chunking/template"), "--preset=linear", "--pairs=seen", "--c2=1"]
    training_summary = get_json_output(
        "train", "--train", data("conll2000/train.txt.gz"), "--model", tmp_path, *model_flags
    )
    assert training_summary["objective"] == pytest.approx(12887.22, rel=2e-4)
    scores = get_json_output("eval", "--model", tmp_path, data("conll2000/test.txt.gz"))
    assert scores["f1"] == pytest.approx(93.56, abs=0.06)


@pytest.mark.parametrize(
    ("example_name", "encoding", "min_accuracy"),
    [
        ("JapaneseNE", "euc-jp", 90),
        pytest.param("chunking", "utf-8", 88, marks=slow_test),
        pytest.param("basenp", "utf-8", 91, marks=slow_test),
        pytest.param("seg", "utf-8", 80, marks=slow_test),
    ],
)
def test_crfpp_example_trains_and_tags(data, tmp_path, example_name, encoding, min_accuracy):
    train_path = data(f"crfpp_examples/{example_name}/train.data.gz")
    test_path = train_path.with_name("test.data.gz")
    flags = ["--model", tmp_path, "--encoding", encoding]
    get_output("train", "--train", train_path, "--template", train_path.with_name("template"), *flags)
    output = get_output("tag", *flags, test_path, output_encoding=encoding)
    rows = [line.split() for line in output.split("\n") if line.strip()]
    assert len(rows) == sum(map(len, dscrf_jax.read_columns(test_path, encoding=encoding)))
    assert 100 * sum(row[-1] == row[-2] for row in rows) / len(rows) > min_accuracy


def test_conllu_is_tagged_from_its_words_alone(data, tmp_path):
    train_path = data("ud_english_partut/en_partut-ud-dev.conllu.gz")
    test_path = data("ud_english_partut/en_partut-ud-test.conllu.gz")
    get_output("train", "--train", train_path, "--model", tmp_path, "--preset", "linear")
    assert 75 < get_json_output("eval", "--model", tmp_path, test_path)["accuracy"] < 95
    assert dscrf_jax.load(tmp_path).predict_single(["the", "work"]) == ["DET", "NOUN"]
