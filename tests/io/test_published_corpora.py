"""Corpora as they are published: comments, headers, integer labels, Parquet, and a few damaged lines."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dscrf_jax import DataWarning, InputError, io, read_columns, read_corpus, read_template

pytestmark = pytest.mark.filterwarnings("error::dscrf_jax.errors.DscrfWarning")

WORDS = [["Orla", "Venn", "visits", "Tarn"], ["in", "Dunmow", "Pell", "hums"]]
LABELS = [["B-PER", "I-PER", "O", "B-LOC"], ["O", "B-LOC", "B-PER", "O"]]
LABEL_NAMES = ["O", "B-PER", "I-PER", "B-LOC"]
LABEL_INDICES = [[1, 2, 0, 3], [0, 3, 1, 0]]
PLUS_HEADER = "# global.columns = ID FORM LEMMA UPOS XPOS FEATS HEAD DEPREL DEPS MISC CORPUS:NE\n"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "file"


def format_corpus(header, comment, row_format):
    sentences = [
        comment + "".join(row_format.format(id=index, word=word, label=label) for index, (word, label) in rows)
        for rows in (enumerate(zip(*pair, strict=True), 1) for pair in zip(WORDS, LABELS, strict=True))
    ]
    return header + "\n".join(sentences)


def get_words(X):
    return [[token[-1] for token in tokens] for tokens in X]


COMMENT_LAYOUTS = {
    "HIPE": ("TOKEN\tNE-OUTER\tMISC\n", "# doc:page = 1\n", "{word}\t{label}\t_\n", None),
    "header only": ("TOKEN\tNE-OUTER\tMISC\n", "", "{word}\t{label}\t_\n", "ne-outer"),
    "header with spaces": ("word ner\n", "", "{word} {label}\n", None),
    "repeated header": ("", "TOKEN\tOUTER\n", "{word}\t{label}\n", None),
    "Universal NER": ("", "# sent_id = 1\n# text = a b\n", "{id}\t{word}\t{label}\t-\t-\n", 2),
    "GermEval": ("", "#\tgazette\t[2001-02-03]\t\n", "{id}\t{word}\t{label}\tO\n", 2),
    "KLUE": ("## columns: CHAR\tTAG\n", "## id-1\t<the whole text>\n", "{word}\t{label}\n", None),
    "comment as wide as a row": ("", "# two words\n", "{word} N {label}\n", None),
    "WebAnno": ("#FORMAT=3\n", "#Text=a\n", "{word}\t{label}\n", None),
    "CoNLL-U Plus": (
        PLUS_HEADER,
        "# text = a\n1-2\tab" + "\t_" * 9 + "\n",
        "{id}\t{word}" + "\t_" * 8 + "\t{label}\n",
        None,
    ),
    "table": ("word\ttag\n", "# sent_id = 1\n", "{word}\t{label}\n", None),
}


@pytest.mark.parametrize("layout_name", COMMENT_LAYOUTS)
def test_comments_and_headers_are_not_tokens(path, layout_name):
    *layout, label_column = COMMENT_LAYOUTS[layout_name]
    path.write_text(format_corpus(*layout))
    X, y, _ = read_corpus(path, label_column=label_column)
    assert y == LABELS
    assert all(
        word in token for words, tokens in zip(WORDS, X, strict=True) for word, token in zip(words, tokens, strict=True)
    )


@pytest.mark.parametrize("layout_name", COMMENT_LAYOUTS)
def test_tagged_file_keeps_comments_and_reads_back(path, layout_name):
    text = format_corpus(*COMMENT_LAYOUTS[layout_name][:3])
    path.write_text(text)
    reader = io.open_corpus(path)
    lines = [
        line
        for sentence in reader
        for line in reader.format_sentence(sentence, {"predicted": ["B-X"] * len(sentence.tokens)})
    ]
    assert all(output.startswith(line) for line, output in zip(text.splitlines(), lines, strict=True))
    path.write_text("\n".join(lines))
    assert read_corpus(path, label_column="predicted" if reader.header else -1)[1] == [["B-X"] * 4] * 2


@pytest.mark.parametrize("separator", [" ", "\t"])
def test_hash_sign_that_fits_the_columns_is_a_token(path, separator):
    path.write_text("# # B-NP\n5 CD I-NP\n#tag NN O\n# # B-NP\n".replace(" ", separator))
    assert [token[0] for token in read_columns(path)[0]] == ["#", "5", "#tag", "#"]


def test_column_that_is_filled_only_inside_spans_is_no_feature(path):
    path.write_text("1\tOrla\tB-PER\t-\tkim\n2\thums\tO\t-\t-\n3\tin\tO\t-\t-\n4\tTarn\tB-LOC\t-\tlee\n")
    assert io.find_feature_columns(read_columns(path), label_column=2) == [1]
    assert read_corpus(path, label_column=2)[0][0][0] == ["1", "Orla", "-"]


def test_hashtag_without_a_label_is_malformed(path):
    path.write_text("a O\n#tag\nb B-X\n")
    with pytest.raises(InputError, match="line 2: 1 columns"):
        read_columns(path)


def test_word_that_is_also_a_column_name_is_not_a_header(path):
    path.write_text("Text O\nAda B-PER\n")
    assert read_corpus(path)[1] == [["O", "B-PER"]]


@pytest.mark.parametrize("separator", ["\t", " "])
def test_blank_token_keeps_its_label(path, separator):
    path.write_text("Pell\tB-PER\n \tI-PER\nhums\tO\n\nTarn\tB-LOC\n\tO\nsleeps\tO\n".replace("\t", separator))
    assert read_corpus(path)[1] == [["B-PER", "I-PER", "O"], ["B-LOC", "O", "O"]]


def test_json_labels_are_found_under_ner_or_a_given_key(path):
    path.write_text(json.dumps({"words": ["Pell", "hums"], "ner": ["B-PER", "O"], "pos_tags": ["N", "V"], "label": 1}))
    assert read_corpus(path)[1] == [["B-PER", "O"]]
    assert read_corpus(path, label_column="pos_tags")[1] == [["N", "V"]]
    with pytest.raises(InputError, match='expected a "chunks" list'):
        read_corpus(path, label_column="chunks")


@pytest.mark.parametrize("indent", [None, 2])
def test_json_array_equals_json_lines(path, indent):
    records = [{"tokens": words, "ner_tags": labels} for words, labels in zip(WORDS, LABELS, strict=True)]
    path.write_text(json.dumps(records, indent=indent))
    X, y, _ = read_corpus(path)
    assert (get_words(X), y) == (WORDS, LABELS)


@pytest.mark.parametrize(
    "names_text",
    [
        json.dumps({name: LABEL_NAMES.index(name) for name in sorted(LABEL_NAMES)}),
        json.dumps({"id2label": dict(enumerate(LABEL_NAMES))}),
        json.dumps(LABEL_NAMES),
        "\r\n".join(LABEL_NAMES) + "\r\n",
    ],
)
def test_label_names_replace_integers(tmp_path, path, names_text):
    (tmp_path / "names").write_text(names_text)
    records = [{"tokens": words, "ner_tags": tags} for words, tags in zip(WORDS, LABEL_INDICES, strict=True)]
    path.write_text("\n".join(map(json.dumps, records)))
    assert read_corpus(path, label_names=tmp_path / "names")[1] == LABELS


def test_label_names_must_cover_every_integer(path):
    path.write_text("a 0\nb 1\nc 2\n")
    assert read_corpus(path, label_names="O,B-X,I-X")[1] == [["O", "B-X", "I-X"]]
    with pytest.raises(InputError, match="line 3: the label 2 has no name"):
        read_corpus(path, label_names=["O", "B-X"])
    with pytest.raises(InputError, match="one distinct name"):
        read_corpus(path, label_names=["O", "O", "B-X"])


@pytest.mark.parametrize("list_type", ["Sequence", "List"])
def test_parquet_uses_the_class_names_of_hugging_face(path, list_type):
    features = {"ner_tags": {"feature": {"names": LABEL_NAMES, "_type": "ClassLabel"}, "_type": list_type}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(pa.table({"id": ["0", "1"], "tokens": WORDS, "ner_tags": LABEL_INDICES}, metadata=metadata), path)
    X, y, _ = read_corpus(path)
    assert (get_words(X), y) == (WORDS, LABELS)


def test_flat_parquet_is_a_table_and_a_truncated_one_is_an_error(path):
    pq.write_table(pa.table({"sentence_id": [1, 1, 2], "word": ['"', "a,b", "c"], "tag": ["X", "Y", "X"]}), path)
    assert read_corpus(path)[:2] == ([[['"'], ["a,b"]], [["c"]]], [["X", "Y"], ["X"]])
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(InputError, match="cannot read it as Parquet"):
        read_corpus(path)


@pytest.mark.parametrize(
    ("file_bytes", "line_numbers", "expected_labels"),
    [
        (b"a\tX\nqq\nb\tY\n\nc d\tX\n\xed\xa0\tY\nz\tz\tz\n", [2, 6, 7], [["X", "Y"], ["X", "Y"]]),
        (b'{"tokens": ["a"], "tags": ["X"]}\n{"tokens": \n{"tokens": ["a"], "tags": []}\n', [2, 3], [["X"]]),
        (b"sid,word,tag\n1,a,X\n1,b,c,Y\n1,,X\n1,d,Y\n", [3, 4], [["X", "Y"]]),
    ],
)
def test_malformed_lines_are_listed_together_or_skipped(path, file_bytes, line_numbers, expected_labels):
    path.write_bytes(file_bytes)
    with pytest.raises(InputError, match="--skip_malformed") as raised:
        read_corpus(path)
    assert all(f"line {line_number}: " in str(raised.value) for line_number in line_numbers)
    with pytest.warns(DataWarning, match=f"skipped {len(line_numbers)} malformed"):
        assert read_corpus(path, skip_malformed=True)[1] == expected_labels


def test_wrong_encoding_is_not_skipped(path):
    path.write_text("Zoé B-PER\nrit O\n" * 200, "latin-1")
    with pytest.raises(InputError, match=r"--encoding.*too many to skip"):
        read_corpus(path, skip_malformed=True)


def test_stray_template_line_is_ignored_with_a_warning(path):
    path.write_text("U00:%x[0,0]\nneighbors\nU01:%x[-1,0]\nB\n")
    with pytest.warns(DataWarning, match="line 2: ignored 1 line"):
        assert [line.line_number for line in read_template(path).lines] == [1, 3]
    path.write_text("under IN O\nthe DT O\n")
    with pytest.raises(InputError, match="line 2: a template line must start"):
        read_template(path)


@pytest.mark.parametrize(
    "text",
    [
        "Text ENTITY\nme O\nTarn ENTITY\n",
        "form NOUN pos\ngood ADJ pos\nbad ADJ neg\n",
        "12 NUM\n70 NUM\n# SYM\n31 NUM\n",
        "Orla Case=Nom\nhums Tense=Pres\n# PunctType=Hash\n",
    ],
    ids=["label is a column name", "lowercase label", "numbers as words", "label with an equals sign"],
)
def test_token_that_resembles_a_header_or_a_comment_is_read(path, text):
    path.write_text(text)
    assert read_columns(path) == [[line.split() for line in text.splitlines()]]


@pytest.mark.parametrize("line", ["#tag O", "# O"])
def test_labeled_hash_token_that_lacks_a_column_is_malformed(path, line):
    path.write_text(f"a N O\nb N B-X\nc N O\n\n{line}\nd N O\n")
    with pytest.raises(InputError, match="line 5: 2 columns"):
        read_columns(path)
