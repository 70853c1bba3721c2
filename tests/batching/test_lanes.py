import numpy as np
import pytest

from dscrf_jax import batching


@pytest.mark.parametrize("seed", range(10))
def test_pack_keeps_each_sequence_contiguous_and_scatter_inverts_gather(seed):
    lengths = np.random.default_rng(seed).integers(0, 10 * seed + 2, 300)
    frames = np.arange(lengths.sum())
    restored_frames = np.full_like(frames, -1)
    unpacked_sequences = []
    for lanes in batching.pack(lengths).batches(1000):
        packed_frames = lanes.gather(frames, -1)
        lanes.scatter(packed_frames, restored_frames)
        for row, resets in zip(packed_frames, lanes.resets, strict=True):
            unpacked_sequences += [
                sequence.tolist() for sequence in np.split(row[row >= 0], np.flatnonzero(resets)) if len(sequence)
            ]
    assert (restored_frames == frames).all()
    assert sorted(unpacked_sequences) == [
        sequence.tolist() for sequence in np.split(frames, np.cumsum(lengths)) if len(sequence)
    ]


def test_pack_pads_under_ten_percent():
    assert batching.pack(np.random.default_rng(0).integers(1, 80, 5000)).mask.mean() > 0.9
