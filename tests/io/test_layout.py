"""The column resolver: `ColumnLayout`, and the functions that apply it to files."""

import pytest

from dscrf_jax import InputError, io, read_corpus
from dscrf_jax.columns import ColumnLayout

LABEL_FIRST_LAYOUT = ColumnLayout(3, feature_columns=(1, 2), label_column=0)
HEADER_LAYOUT = ColumnLayout(4, feature_columns=(1, 2), label_column=3, header=("sid", "word", "pos", "tag"))
EXTRA_COLUMNS_LAYOUT = ColumnLayout(2, feature_columns=(0, 1), allows_extra_columns=True)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "file"


def open_corpus_text(path, text):
    """Returns a reader of the text, and its sentences."""
    path.write_text(text)
    reader = io.open_corpus(path)
    return reader, reader.read_sentences()


@pytest.mark.parametrize(
    ("layout", "width", "expected_indices"),
    [
        pytest.param(LABEL_FIRST_LAYOUT, 3, {1: 1, 2: 2}, id="with the label"),
        pytest.param(LABEL_FIRST_LAYOUT, 2, {1: 0, 2: 1}, id="without the label"),
        pytest.param(ColumnLayout(4, (1,), 2), 2, {1: 1}, id="ends before the label"),
        pytest.param(ColumnLayout(4, (1,), 2), 1, {1: 0}, id="only the word"),
        pytest.param(HEADER_LAYOUT, 2, {1: 0, 2: 1}, id="only the features"),
        pytest.param(HEADER_LAYOUT, 3, {1: 0, 2: 1}, id="the features and the label"),
        pytest.param(EXTRA_COLUMNS_LAYOUT, 7, {0: 0, 1: 1}, id="extra columns"),
    ],
)
def test_map_columns_locates_the_features_by_width(layout, width, expected_indices):
    assert layout.map_columns(width) == expected_indices


def test_map_columns_rejects_an_unexplained_width():
    with pytest.raises(InputError, match="tokens have 5 columns; the model takes 2"):
        LABEL_FIRST_LAYOUT.map_columns(5)


@pytest.mark.parametrize(
    ("layout", "text", "expected_token", "expected_gold_column"),
    [
        (HEADER_LAYOUT, "tag,pos,word\nB-PER,N,Ada\n", ["", "Ada", "N", ""], 0),
        (HEADER_LAYOUT, "Ada N B-PER\n", ["", "Ada", "N", ""], -1),
        (LABEL_FIRST_LAYOUT, "B-PER Ada N\n", ["B-PER", "Ada", "N"], 0),
        (LABEL_FIRST_LAYOUT, "pos,token,ner\nN,Ada,B-PER\n", ["", "Ada", "N"], 2),
        (EXTRA_COLUMNS_LAYOUT, "Ada N x B-PER\n", ["Ada", "N"], -1),
    ],
)
def test_file_columns_are_matched_to_the_training_layout(path, layout, text, expected_token, expected_gold_column):
    reader, sentences = open_corpus_text(path, text)
    assert io.arrange_tokens(layout, reader, sentences) == [[expected_token]]
    assert io.find_gold_column(layout, reader, sentences[0]) == expected_gold_column


def test_arrange_tokens_names_a_missing_column(path):
    with pytest.raises(InputError, match="nothing for column 'pos'") as error_info:
        io.arrange_tokens(HEADER_LAYOUT, *open_corpus_text(path, "word,tag\nAda,B-PER\n"))
    assert error_info.value.file == str(path)


def test_find_gold_column_locates_a_file_without_labels(path):
    reader, sentences = open_corpus_text(path, "\nAda N\n")
    with pytest.raises(InputError, match="line 2: 2 columns, but the training data had 3"):
        io.find_gold_column(LABEL_FIRST_LAYOUT, reader, sentences[0])


@pytest.mark.parametrize(("text", "is_ambiguous"), [("B-PER Ada N\n", False), ("B-PER Ada B-LOC\n", True)])
def test_is_gold_column_ambiguous_detects_a_second_label_column(path, text, is_ambiguous):
    assert io.is_gold_column_ambiguous(*open_corpus_text(path, text), 0, ["B-PER", "O"]) == is_ambiguous


@pytest.mark.parametrize(
    ("text", "expected_column"),
    [
        ("Ada B-PER B-PER\n", 1),
        ("B-PER Ada B-PER\n", 0),
        ("word,tag,eval_label,predicted\nAda,B-LOC,B-PER,B-PER\n", 2),
    ],
)
def test_find_reference_column_finds_the_gold_labels_of_a_tagged_file(path, text, expected_column):
    assert io.find_reference_column(*open_corpus_text(path, text), {"B-PER"}) == expected_column


@pytest.mark.parametrize(
    ("column_values", "has_span_labels"),
    [
        ({"O", "B-PER", "I-PER"}, True),
        ({"o", "b_per", "e_per", "s_per", "tag"}, True),
        ({"I-<title>", "<title>", "<other>"}, True),
        ({"B", "I", "O"}, False),
        ({"e-mail", "x-ray", "dog"}, False),
    ],
)
def test_is_span_column_accepts_every_typed_spelling(column_values, has_span_labels):
    assert io.is_span_column(column_values) == has_span_labels


@pytest.mark.parametrize(
    ("text", "label_column", "expected_token"),
    [
        ("1 Ada B-PER O\n2 Lee I-PER B-LOC\n", 2, ["Ada"]),
        ("1 Ada B-PER O\n2 Lee I-PER B-LOC\n", 3, ["Ada"]),
        ("Ada NNP B-NP B-PER\nsings VBZ B-VP O\n", None, ["Ada", "NNP", "B-NP"]),
        ("Ada NNP B-NP B-PER\nsings VBZ B-VP O\n", 1, ["Ada"]),
        ("Ada 1 B-PER\nsings 0 O\nTom 1 B-PER\n", None, ["Ada"]),
        ("Ada PER B-PER\nLee PER I-PER\nsings O O\n", None, ["Ada"]),
        ('"New York"\t"B-LOC"\n""""\t"O"\n', None, ["New York"]),
        ("12 4 7 A\n3 9 1 B\n5 2 8 A\n", None, ["4", "7"]),
        ("Ada B B-PER\nLee I I-PER\nsings O O\n", None, ["Ada"]),
        ('"Ada"\tB-PER\n"sings"\tO\n', None, ["Ada"]),
        ("doc1 Ada N\ndoc1 Lee N\ndoc1 sings V\n", None, ["Ada"]),
    ],
)
def test_find_feature_columns_excludes_ids_and_gold_annotation(path, text, label_column, expected_token):
    reader, sentences = open_corpus_text(path, text)
    label_index = io.find_label_column(reader, sentences, None if label_column is None else str(label_column))
    tokens = sentences[0].tokens
    assert [tokens[0][index] for index in io.find_feature_columns([tokens], label_index)] == expected_token


def test_read_corpus_keeps_id_columns(path):
    path.write_text("1990 CD Number=Sing\n1991 CD Number=Sing\n1992 CD Number=Plur\n")
    assert read_corpus(path)[0][0][0] == ["1990", "CD"]


def test_read_corpus_drops_other_span_label_columns(path):
    path.write_text("1 Ada B-PER O\n2 Lee I-PER B-LOC\n")
    assert read_corpus(path, label_column=2)[:2] == ([[["1", "Ada"], ["2", "Lee"]]], [["B-PER", "I-PER"]])
