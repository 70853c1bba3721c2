"""Outliers, corrupt values and constant features in dense training data."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dscrf_jax import LogLinearClassifier
from dscrf_jax.errors import DataWarning
from dscrf_jax.features import Scaling, fit_scaling, remove_outliers

pytestmark = pytest.mark.filterwarnings("ignore::dscrf_jax.errors.DataWarning")

PROPERTY_SETTINGS = settings(derandomize=True, deadline=None, database=None, max_examples=40)


def make_frames(seed, row_count):
    """Returns normal, binary, one-hot, zero-inflated, count and constant features."""
    rng = np.random.default_rng(seed)
    row_indices = np.arange(row_count)
    zero_inflated_column = (row_indices % 7 == 0) * rng.uniform(1, 5, row_count)
    columns = [
        rng.normal(size=row_count),
        row_indices % 2,
        row_indices % 10 == 1,
        zero_inflated_column,
        rng.poisson(2, row_count),
    ]
    return np.column_stack([*columns, np.full(row_count, 0.1)])


@PROPERTY_SETTINGS
@given(
    st.integers(0, 100),
    st.sampled_from([30, 100, 600, 9000]),
    st.sampled_from([-9999, 1e9]),
    st.sampled_from([0, 1, 2, 3, 4, slice(0, 5)]),
    st.sampled_from([np.float32, np.float64]),
)
def test_one_corrupt_frame_barely_changes_the_scaling(seed, row_count, value, features, dtype):
    frames = make_frames(seed, row_count).astype(dtype)
    corrupt_frames = np.insert(frames, 5, frames[5], 0)
    corrupt_frames[5, features] = value
    with pytest.warns(DataWarning, match="outliers in 1 of"):
        scaling = fit_scaling(corrupt_frames)
    np.testing.assert_allclose(scaling(frames), fit_scaling(frames)(frames), atol=0.1, rtol=0.1)
    assert np.abs(scaling(scaling.fill_corrupt_values(corrupt_frames))[5, features]).max() < 0.01


@PROPERTY_SETTINGS
@given(
    st.integers(0, 100),
    st.sampled_from([(1, 1e9), (1e-9, 0), (1e9, -1e12), (-1, 0), (-2.54, 273.15)]),
    st.sampled_from([0, 4]),
)
def test_scaling_is_equivariant_under_an_affine_change_of_units(seed, units, knots):
    factor, offset = units
    train_frames = make_frames(seed, 200)
    train_frames[3] = -9999
    test_frames = 3 * make_frames(seed + 1, 50)
    test_frames[4] = 500
    expected_frames = fit_scaling(train_frames, knots)(test_frames)
    scaled_frames = fit_scaling(train_frames * factor + offset, knots)(test_frames * factor + offset)
    np.testing.assert_allclose(np.abs(scaled_frames), np.abs(expected_frames), atol=1e-4)


@pytest.mark.parametrize(("rounding_dtype", "dtype"), [("f4", "f4"), ("f4", "f8"), ("f8", "f8")])
@pytest.mark.parametrize("knots", [0, 4])
def test_feature_that_is_constant_up_to_rounding_maps_to_zero(rounding_dtype, dtype, knots):
    factors = np.random.default_rng(0).uniform(1, 9, (600, 1)).astype(rounding_dtype)
    frames = (0.1 * factors / factors).astype(dtype)
    assert np.ptp(frames) > 0
    assert not fit_scaling(frames, knots)(np.array([[0.1], [0.1001], [-7e6]], dtype)).any()


@pytest.mark.parametrize("sentinel_count", [2, 5, 60])
def test_repeated_sentinel_is_clipped_and_stays_distinct(sentinel_count):
    frames = np.random.default_rng(0).normal(size=(600, 1))
    frames[:sentinel_count] = -9999
    scaled_frames = fit_scaling(frames)(frames)
    assert scaled_frames[sentinel_count:].std() > 0.4
    assert scaled_frames[0] < scaled_frames[sentinel_count:].min() - 1


def test_fit_scaling_preserves_the_order_of_a_heavy_tail():
    frames = np.sort(np.random.default_rng(0).lognormal(0, 2, (5000, 1)), 0)
    assert (np.diff(fit_scaling(frames)(frames)[:-1], axis=0) > 0).all()


@pytest.mark.parametrize("one_hot_indices", [np.arange(40), np.r_[np.arange(39) % 6, 6]])
def test_rare_indicators_are_kept(one_hot_indices):
    frames = np.eye(one_hot_indices.max() + 1)[one_hot_indices]
    np.testing.assert_array_equal(fit_scaling(frames)(frames).argmax(1), one_hot_indices)
    np.testing.assert_array_equal(remove_outliers(frames), frames)


@pytest.mark.parametrize("has_bounds", [True, False])
def test_extend_bounds_covers_new_values_but_not_a_corrupt_one(has_bounds):
    frames = make_frames(0, 100)
    new_frames = frames + 100
    new_frames[0, 0] = 1e9
    scaling = fit_scaling(frames) if has_bounds else Scaling([0.0] * 6, [1.0] * 6)
    expected_frames = (new_frames - scaling.mean) / scaling.scale
    expected_frames[0, 0] = 0
    extended_scaling = scaling.extend_bounds(new_frames)
    np.testing.assert_allclose(
        extended_scaling(extended_scaling.fill_corrupt_values(new_frames)), expected_frames, atol=1e-9
    )


def test_remove_outliers_imputes_from_the_same_class_and_keeps_a_rare_class():
    frames = make_frames(0, 600)
    frames[:3, 0] = 1000
    labels = np.arange(600) % 2
    labels[:3] = 2
    corrupt_frames = frames.copy()
    corrupt_frames[11, 1:] = -9999
    imputed_frames = remove_outliers(corrupt_frames, labels)
    np.testing.assert_array_equal(np.delete(imputed_frames, 11, 0), np.delete(frames, 11, 0))
    np.testing.assert_array_equal(imputed_frames[11, [0, 1, 5]], frames[11, [0, 1, 5]])


def test_rare_distant_classes_remain_separable():
    labels = np.repeat([0, 1, 2], [2000, 8, 8])
    frames = np.random.default_rng(0).normal(size=(len(labels), 1)) + np.array([0, 50, 100])[labels, None]
    scaled_frames = fit_scaling(frames, labels=labels)(frames)
    values_by_class = [scaled_frames[labels == label] for label in range(3)]
    assert values_by_class[0].max() < values_by_class[1].min() < values_by_class[1].max() < values_by_class[2].min()
    assert LogLinearClassifier(c2=0.01).fit(frames, labels).score(frames, labels) == 1
