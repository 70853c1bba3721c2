"""A tagger finds its columns and tokens in new input, or rejects the input with the cause."""

import re

import pytest

import dscrf_jax
from dscrf_jax import CRF, InputError, Template
from dscrf_jax.features import fit_pipeline
from tests.cli.runner import get_error
from tests.cli.sample_data import CORPUS, format_rows


@pytest.fixture(scope="module")
def word_template_tagger(tmp_path_factory):
    """A reloaded tagger whose template reads the word, and not the lemma in the second column."""
    X = [[["Zoé", "zoé"], ["U.S.", "U.S."], ["3.5", "3.5"]], [["é", "é"], ["dog", "dog"], ["cat", "cat"]]] * 2
    y = [["B-A", "B-B", "B-C"], ["B-C", "O", "O"]] * 2
    path = tmp_path_factory.mktemp("template")
    CRF(features=Template("U:%x[0,0]"), c2=0.01).fit(X, y).save(path)
    return dscrf_jax.load(path)


@pytest.mark.parametrize(
    ("layout_name", "row_format", "message_pattern"),
    [
        ("columns", "{pos} {word}", "column 0 .* column 1 looks like the expected one"),
        ("columns", "{token_id} {word} {pos}", "column 0 .* holds ids|column 1 looks like"),
        ("columns", "{label} {word} {pos}", "column 0 .* holds labels"),
        ("columns", "{word} {label}", "column 1 .* holds labels"),
        ("columns", "{token_id} {word}", "column 0 .* holds ids"),
        ("jsonl", "{word},{label}", "a CSV file needs a header"),
        ("jsonl", "{token_id} {word}", "column 0 .* holds ids"),
        ("jsonl", "s{sentence_id} {word}", "column 0 .* holds ids"),
        ("label first", "{word} {label}", "column 1 .* holds labels"),
    ],
)
def test_command_and_estimator_reject_misplaced_columns(get_model, tmp_path, layout_name, row_format, message_pattern):
    model_path = get_model(layout_name)
    path = tmp_path / "new"
    path.write_text(format_rows(CORPUS, row_format), "utf-8")
    assert re.search(message_pattern, get_error("tag", "--model", model_path, path))
    with pytest.raises(InputError, match=message_pattern):
        dscrf_jax.load(model_path).predict(dscrf_jax.read_columns(path))


@pytest.mark.parametrize(
    "tokens", [[["1", "N"], ["2", "N"], ["3", "N"]], [["O", "N"]], [["new", "N", "?"], ["words", "V", "?"]]]
)
def test_unknown_words_and_numbers_are_tagged(get_model, tokens):
    assert len(dscrf_jax.load(get_model("columns")).predict_single(tokens)) == len(tokens)


def test_command_skips_a_second_gold_column_which_may_be_absent_later(get_model):
    tagger = dscrf_jax.load(get_model("two label columns"))
    assert tagger.pipeline_.read_columns() == [1]
    assert tagger.predict_single([["1", "Zoé"], ["2", "Müller"]]) == ["B-PER", "I-PER"]


@pytest.mark.parametrize("is_streamed", [False, True])
def test_estimator_skips_a_second_gold_column(is_streamed):
    X = [[["1", "Ada", "B-PER", "O"], ["2", "Lee", "I-PER", "B-LOC"]]]
    y = [["B-PER", "I-PER"]]
    tagger = CRF(features="text", label_column=2)
    with pytest.warns(dscrf_jax.DataWarning, match=r"columns \[0, 3\] look like ids or gold labels"):
        if is_streamed:
            tagger.fit_stream(zip(X, y, strict=True))
        else:
            tagger.fit(X, y)
    assert tagger.pipeline_.read_columns() == [1]


def test_unread_lemma_column_is_not_mistaken_for_the_words(word_template_tagger):
    expected_labels = word_template_tagger.predict_single([["a", "a"], ["b", "b"]])
    assert word_template_tagger.predict_single([["Dogs", "dog"], ["Cats", "cat"]]) == expected_labels


def test_template_model_normalizes_nfd_tokens(word_template_tagger):
    assert word_template_tagger.predict([["e\u0301", "Zoe\u0301"]]) == [["B-C", "B-A"]]


def test_template_model_keeps_its_tokenizer(word_template_tagger):
    [spans] = word_template_tagger.predict_spans(["Zoe\u0301 U.S. 3.5"])
    assert [span.text for span in spans] == ["Zoe\u0301", "U.S.", "3.5"]


def test_tokenizer_stores_no_token_below_min_freq():
    pipeline, _ = fit_pipeline([["Mr.", "Lee"], ["Mr.", "ada@example.org"]], "text", min_freq=2)
    assert pipeline.tokenizer.words == ["Mr."]
