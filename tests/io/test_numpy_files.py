"""`.npy` arrays and `.npz` archives of frames."""

import contextlib
import io
import tracemalloc
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_strategies

from dscrf_jax import InputError, limits, read_frames
from dscrf_jax.io._numpy_files import read_npy

DTYPE_STRATEGY = numpy_strategies.floating_dtypes() | numpy_strategies.integer_dtypes() | st.sampled_from(["?", "U3"])


def encode_array(array):
    stream = io.BytesIO()
    np.save(stream, array)
    return stream.getvalue()


def encode_header(shape, dtype_literal="'<f4'"):
    header = f"{{'descr': {dtype_literal}, 'fortran_order': False, 'shape': {shape}}}\n".encode()
    return b"\x93NUMPY\x01\x00" + len(header).to_bytes(2, "little") + header


def write_archive(path, frames_member, compression=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        archive.writestr("frames.npy", frames_member)
        archive.writestr("lengths.npy", encode_array([3]))
    return path


@settings(derandomize=True, deadline=None, database=None, max_examples=40)
@given(numpy_strategies.arrays(DTYPE_STRATEGY, numpy_strategies.array_shapes(min_dims=0, min_side=0)), st.booleans())
def test_read_npy_inverts_numpy_save(array, is_transposed):
    expected_array = array.T if is_transposed else array
    loaded_array = read_npy(io.BytesIO(encode_array(expected_array)))
    np.testing.assert_array_equal(loaded_array, expected_array)
    assert loaded_array.shape == expected_array.shape
    assert loaded_array.dtype.isnative


@pytest.mark.parametrize(
    ("member_bytes", "error_pattern"),
    [
        (b"hello", "expected an array in .npy format"),
        (encode_header((10**12, 40)), "needs about"),
        (encode_header((10**15, 0)), "needs about"),
        (encode_header((10**15,), "'<U0'"), "needs about"),
        (encode_header((0, *[2**62] * 20)), "malformed|needs about"),
        (encode_header((10**400,)), "malformed"),
        (encode_header((-3, -2)), "malformed"),
        (encode_header("(" * 3000), "malformed"),
        (encode_header((3, 2), "()"), "malformed"),
        (encode_header((3, 2), "'|O'"), "got dtype object"),
        (encode_header((3, 2)) + bytes(8), "truncated: 8 of 24 bytes"),
        (encode_header((3, 2)) + bytes(48), "more data than its shape"),
        (encode_header((3, 0)), r"'frames' is float32 \(3, 0\)"),
        (b"\x93NUMPY\x02\x00\xff\xff\xff\xff", "header has 4,294,967,295 bytes"),
    ],
    ids=range(14),
)
def test_read_frames_rejects_a_malformed_member(tmp_path, member_bytes, error_pattern):
    path = write_archive(tmp_path / "a.npz", member_bytes)
    with pytest.raises(InputError, match=error_pattern) as error_info:
        read_frames(path)
    assert error_info.value.file == str(path)


def test_read_frames_rejects_a_decompression_bomb_before_allocation(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "ARCHIVE_EXEMPT_BYTES", 2**20)
    path = write_archive(tmp_path / "a.npz", encode_array(np.zeros((3, 2**19))))
    tracemalloc.start()
    with pytest.raises(InputError, match="limit of 200 times its compressed size"):
        read_frames(path)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 2**20


def test_read_frames_rejects_lengths_whose_sum_overflows(tmp_path):
    np.savez(tmp_path / "a.npz", frames=np.ones((3, 2)), lengths=[2**63 - 1, 2**63 - 1, 5])
    with pytest.raises(InputError, match="add up to the 3 frames"):
        read_frames(tmp_path / "a.npz")


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_read_frames_never_returns_corrupted_values(tmp_path, compression):
    expected_array = np.arange(6.0).reshape(3, 2)
    path = write_archive(tmp_path / "a.npz", encode_array(expected_array), compression)
    archive_bytes = path.read_bytes()
    for index in range(len(archive_bytes)):
        path.write_bytes(archive_bytes[:index] + bytes([archive_bytes[index] ^ 0xFF]) + archive_bytes[index + 1 :])
        with contextlib.suppress(InputError):
            np.testing.assert_array_equal(read_frames(path)[0], [expected_array])


def test_read_frames_splits_frames_and_labels_by_length(tmp_path):
    np.savez(tmp_path / "a.npz", frames=np.arange(6.0).reshape(3, 2), lengths=[1, 0, 2], labels=["a", "b", "c"])
    sequences, labels = read_frames(tmp_path / "a.npz")
    assert [sequence.tolist() for sequence in sequences] == [[[0, 1]], [], [[2, 3], [4, 5]]]
    assert labels == [["a"], [], ["b", "c"]]


@pytest.mark.parametrize(
    ("arrays", "error_pattern"),
    [
        ({"X": np.ones((3, 2))}, r"holds \['X'\]"),
        ({"frames": np.ones((3, 2)), "lengths": [1, 1]}, "add up to the 3 frames"),
        ({"frames": np.array([{}]), "lengths": [1]}, "numbers and strings"),
    ],
)
def test_read_frames_rejects_missing_or_inconsistent_arrays(tmp_path, arrays, error_pattern):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(InputError, match=error_pattern):
        read_frames(tmp_path / "a.npz")
