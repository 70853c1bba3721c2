"""The header, quoting and errors of manifests."""

import csv
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dscrf_jax import InputError
from dscrf_jax.io import read_manifest

MANIFEST_TEXT = 'path,label\na b.wav,yes\n"c,d.wav",no\n'
PROPERTY_SETTINGS = settings(derandomize=True, deadline=None, database=None, max_examples=60)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """One file for all tests of the module, since Hypothesis rejects function-scoped fixtures."""
    return tmp_path_factory.mktemp("input") / "file"


@pytest.mark.parametrize(
    "text",
    [
        MANIFEST_TEXT,
        "\ufeff" + MANIFEST_TEXT.replace("\n", "\r\n"),
        "My recordings\n\n" + MANIFEST_TEXT + ",\n\n",
        "Label ; Path;note\nyes; a b.wav\nno;c,d.wav;x",
        'path\tlabel\ttext\na b.wav\tyes\t"Open quote\nc,d.wav\tno\t\n',
    ],
)
def test_read_manifest_accepts_common_dialects(tmp_path, text):
    (tmp_path / "list").write_bytes(text.encode())
    rows = [(entry.path, entry.label) for entry in read_manifest(tmp_path / "list")]
    assert rows == [(tmp_path / "a b.wav", "yes"), (tmp_path / "c,d.wav", "no")]


@pytest.mark.parametrize(
    ("text", "error_pattern"),
    [
        ("a.wav,yes\n", "no header"),
        ("path,class\na.wav,yes\n", "no 'label' column"),
        ("path,label\na.wav,\n", "line 2: the label is empty"),
        ("path,label\nc,d.wav,no\n", "line 2: 3 cells"),
        ("path,label\n", "no rows"),
    ],
)
def test_read_manifest_rejects_malformed_files(tmp_path, text, error_pattern):
    (tmp_path / "list").write_text(text)
    with pytest.raises(InputError, match=error_pattern):
        read_manifest(tmp_path / "list")


def test_read_manifest_rejects_a_directory(tmp_path):
    with pytest.raises(InputError, match="is a directory; expected a table"):
        read_manifest(tmp_path)


@PROPERTY_SETTINGS
@given(
    labels=st.lists(
        st.text('ab,;\t"\n ', min_size=1, max_size=6).map(lambda text: f"x{text}y"), min_size=1, max_size=4
    ),
    separator=st.sampled_from(",;"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    is_label_last=st.booleans(),
)
def test_read_manifest_inverts_csv_writer(path, labels, separator, quoting, is_label_last):
    column_names = ["path", "speaker", "label"] if is_label_last else ["path", "label", "speaker"]
    buffer = io.StringIO()
    writer = csv.DictWriter(buffer, column_names, delimiter=separator, quoting=quoting)
    writer.writeheader()
    writer.writerows({"path": "a.wav", "label": label, "speaker": "s"} for label in labels)
    path.write_bytes(buffer.getvalue().encode())
    assert [(entry.label, entry.speaker) for entry in read_manifest(path)] == [(label, "s") for label in labels]


@pytest.mark.parametrize(
    "text",
    [
        'path,label,speaker\na.wav,"zero\nsecond line",s\nb.wav,one,s\n',
        'path\tlabel\tspeaker\na.wav\t"zero\nsecond line"\ts\nb.wav\tone\ts\n',
        'path\tspeaker\tlabel\na.wav\ts\t"zero\nsecond line"\nb.wav\ts\tone\n',
    ],
)
def test_read_manifest_keeps_a_quoted_line_break_in_one_row(path, text):
    path.write_text(text)
    rows = [(entry.label, entry.location["line"]) for entry in read_manifest(path)]
    assert rows == [("zero\nsecond line", 2), ("one", 4)]


def test_read_manifest_locates_an_unclosed_quote(path):
    path.write_text('path,label\na.wav,yes\nb.wav,"no\nc.wav,yes\n')
    with pytest.raises(InputError, match="quotation marks") as error_info:
        read_manifest(path)
    assert (error_info.value.file, error_info.value.line) == (str(path), 3)


def test_read_manifest_distinguishes_literal_quotes_from_a_multiline_cell(path):
    path.write_text('path,label\na.wav,"Hello" she said\nb.wav,"one\ntwo, three"\n')
    assert [entry.label for entry in read_manifest(path)] == ['"Hello" she said', "one\ntwo, three"]


def test_read_manifest_rejects_a_quoted_cell_that_spans_rows(path):
    path.write_text('path,label\na.wav,"Hello there\nb.wav,middle\nc.wav,goodbye"\n')
    with pytest.raises(InputError, match=r"line 2: .* lines that look like rows"):
        read_manifest(path)
