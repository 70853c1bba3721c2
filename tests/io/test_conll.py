"""Column files and CoNLL-U."""

import gzip

import numpy as np
import pytest

from dscrf_jax import InputError, io, read_columns, read_corpus

COLUMN_TEXT = "# SYM O\n10\u00a0km N B\n\nb\u2028c N I\n"
EXPECTED_SENTENCES = [[["#", "SYM", "O"], ["10\u00a0km", "N", "B"]], [["b\u2028c", "N", "I"]]]
REGULAR_LINES = ["a b", "a\tb", "a", "a\xa0c b"]
IRREGULAR_LINES = [
    "",
    "",
    "",
    " ",
    "\u3000",
    "-DOCSTART- -X-",
    "a  b",
    " a b",
    "a\tb ",
    "a b\t",
    "a\tb",
    "a b",
    "a c\tb",
    "a",
]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "file"


@pytest.mark.parametrize(
    "text",
    [
        COLUMN_TEXT,
        COLUMN_TEXT.replace(" ", "\t"),
        COLUMN_TEXT.replace(" ", "  \t "),
        COLUMN_TEXT.replace(" N", "\tN").replace(" SYM", "\tSYM"),
        COLUMN_TEXT.replace("\n", "\r\n"),
        COLUMN_TEXT.replace("\n", "\r"),
        COLUMN_TEXT.replace("\n", " \t\n"),
        "\ufeff" + COLUMN_TEXT,
        COLUMN_TEXT.rstrip("\n"),
        "\n\n" + COLUMN_TEXT.replace("\n\n", "\n\n\n\n") + "\n\n",
        "-DOCSTART- -X- O\n\n" + COLUMN_TEXT,
        COLUMN_TEXT.replace("\n\n", "\n-DOCSTART-\n"),
    ],
)
def test_read_columns_accepts_common_dialects(tmp_path, text):
    (tmp_path / "plain").write_bytes(text.encode())
    (tmp_path / "compressed.gz").write_bytes(gzip.compress(text.encode()))
    assert read_columns(tmp_path / "plain") == read_columns(tmp_path / "compressed.gz") == EXPECTED_SENTENCES


def test_read_columns_keeps_spaces_in_tab_separated_tokens(tmp_path):
    (tmp_path / "file").write_text("in\tO\nNew York\tB\n")
    assert read_columns(tmp_path / "file") == [[["in", "O"], ["New York", "B"]]]


def test_read_columns_locates_a_line_of_another_width(path):
    path.write_text("title\n\na B\nb I\n")
    with pytest.raises(InputError, match="line 1: 1 columns, where most lines have 2"):
        read_columns(path)


def test_conllu_reader_skips_comments_ranges_and_empty_nodes(tmp_path):
    rows = [f"{number}\t{word}" + "\t_" * 8 for number, word in [("1-2", "du"), (1, "de"), (2, "#"), (2.1, "x")]]
    (tmp_path / "file").write_text("\n".join(["# text = du", *rows]))
    assert [[token[1] for token in sentence] for sentence in read_columns(tmp_path / "file")] == [["de", "#"]]


def format_conllu_token(token_id, form, upos):
    return f"{token_id}\t{form}\t_\t{upos}" + "\t_" * 6 + "\n"


def test_conllu_underscore_is_an_unknown_label_except_in_feats(path):
    path.write_text(format_conllu_token(1, "Ada", "PROPN") + format_conllu_token(2, "sings", "_"))
    assert read_corpus(path)[1] == [["PROPN", None]]
    assert read_corpus(path, label_column="feats")[1] == [["_", "_"]]


def test_conllu_sentence_ends_at_a_sent_id_or_a_restarting_id(path):
    lines = [format_conllu_token(1, "Ada", "PROPN"), "# sent_id = 2\n"]
    lines += [format_conllu_token(1, "Tom", "PROPN"), format_conllu_token(1, "Go", "VERB")]
    path.write_text("".join(lines))
    assert read_corpus(path)[1] == [["PROPN"], ["PROPN"], ["VERB"]]


def read_and_format_sentences(path):
    """Returns each sentence with its tagged lines, or the error message."""
    try:
        reader = io.open_corpus(path, "columns")
        return [
            (sentence, reader.format_sentence(sentence, {"predicted": ["X"] * len(sentence.tokens)}))
            for sentence in reader
        ]
    except InputError as error:
        return str(error)


def test_column_reader_fast_paths_match_the_line_by_line_paths(monkeypatch, path):
    rng = np.random.default_rng(0)
    parsed_file_count = 0
    for _ in range(300):
        regular_line = rng.choice(REGULAR_LINES)
        lines = [rng.choice(IRREGULAR_LINES) if rng.random() < 0.25 else regular_line for _ in range(14)]
        path.write_text("\n".join(lines), "utf-8")
        fast_path_output = read_and_format_sentences(path)
        with monkeypatch.context() as patch:
            patch.setattr(io.FORMATS["columns"], "_split_regular_lines", lambda *_: None)
            patch.setattr(io.FORMATS["columns"], "_find_common_separator", lambda *_: None)
            assert fast_path_output == read_and_format_sentences(path)
        parsed_file_count += isinstance(fast_path_output, list)
    assert parsed_file_count >= 50
