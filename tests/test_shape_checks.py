import numpy as np

from dscrf_jax import batching


def test_shape_checker_reports_an_argument_of_the_wrong_rank(shape_checker):
    batching.segment_offsets(np.ones(3, int))
    assert not shape_checker.mismatches
    batching.segment_offsets(np.ones((3, 1), int))
    (cause,) = shape_checker.mismatches.values()
    assert "lengths does not match" in cause
    shape_checker.reset()
