"""Line terminators, encodings and size limits of text files."""

import gzip

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dscrf_jax import InputError, io, limits, read_columns
from dscrf_jax.io import _text

PROPERTY_SETTINGS = settings(derandomize=True, deadline=None, database=None, max_examples=60)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """One file for all tests of the module, since Hypothesis rejects function-scoped fixtures."""
    return tmp_path_factory.mktemp("input") / "file"


@PROPERTY_SETTINGS
@given(
    lines=st.lists(st.text("ab é\u2028\x0c\x85", max_size=4), min_size=1, max_size=8),
    terminator=st.sampled_from(["\n", "\r\n", "\r\r\n", "\r"]),
    block_bytes=st.integers(1, 9),
    split_at_cr=st.booleans(),
)
def test_read_lines_is_independent_of_terminator_and_block_size(path, lines, terminator, block_bytes, split_at_cr):
    path.write_bytes("".join(line + terminator for line in lines).encode())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_text, "_FILE_BLOCK_BYTES", block_bytes)
        assert io.read_lines(path, split_at_cr=split_at_cr) == lines


def test_lone_cr_ends_a_line_only_in_column_files(path):
    path.write_bytes(b"a X\rb Y\n\nc Z\n")
    assert io.read_lines(path) == ["a X\rb Y", "", "c Z"]
    assert read_columns(path) == [[["a", "X"], ["b", "Y"]], [["c", "Z"]]]


def test_read_lines_names_a_missing_file(tmp_path):
    with pytest.raises(InputError, match="absent: cannot read it: No such file"):
        io.read_lines(tmp_path / "absent")


def test_read_lines_locates_an_undecodable_byte(path):
    path.write_bytes("a B\né I\n".encode("latin-1"))
    with pytest.raises(InputError, match=r"line 2: byte 0xe9 .*--encoding"):
        io.read_lines(path)


def test_read_columns_uses_the_given_encoding(path):
    path.write_bytes("a B\né I\n".encode("latin-1"))
    assert read_columns(path, "latin-1") == [[["a", "B"], ["é", "I"]]]


def test_stream_lines_rejects_gzip_expansion_before_the_first_line(path):
    path.write_bytes(gzip.compress(b"a B\n\n" * 2**22))
    with pytest.raises(InputError, match="limit of 100 times its compressed size"):
        next(io.stream_lines(path))


def test_stream_line_blocks_rejects_a_file_that_fills_memory(path, monkeypatch):
    monkeypatch.setattr(_text, "_BLOCKS_PER_MEMORY_CHECK", 1)
    monkeypatch.setattr(limits, "get_memory_limit", lambda: 10**6)
    path.write_bytes(b"word\n" * 2**16)
    retained_buffers = []
    with pytest.raises(InputError, match="half of the"):
        for _ in io.stream_line_blocks(path):
            retained_buffers.append(b"x" * 2**25)
