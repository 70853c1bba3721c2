"""Precomputed features in Kaldi archives."""

import kaldiio
import numpy as np
import pytest

from dscrf_jax import FrontEnd, InputError, io

FRAMES = np.random.default_rng(0).normal(size=(20, 3)).astype(np.float32)


def write_archive(directory, **options):
    """Writes two matrices, and returns the `path:offset` of the second, which is `FRAMES`."""
    matrices = {"first": FRAMES * 2, "second": FRAMES}
    kaldiio.save_ark(str(directory / "feats.ark"), matrices, scp=str(directory / "feats.scp"), **options)
    return (directory / "feats.scp").read_text().split()[-1]


@pytest.mark.parametrize(("options", "tolerance"), [({}, 0), ({"compression_method": 2}, 0.05)])
def test_read_recording_reads_a_kaldi_matrix(options, tolerance, tmp_path):
    frames = io.read_recording(write_archive(tmp_path, **options), FrontEnd())
    np.testing.assert_allclose(frames, FRAMES, atol=tolerance)


def test_read_recording_rejects_a_pickled_kaldi_entry(tmp_path):
    with pytest.raises(InputError, match="binary Kaldi matrix"):
        io.read_recording(write_archive(tmp_path, write_function="pickle"), FrontEnd())
