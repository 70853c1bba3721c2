"""DataFrames as dense features."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dscrf_jax.errors import InputError
from dscrf_jax.features import fit_pipeline, read_vectors

COLUMN_NAMES = ["speed", "count", "flag", "angle"]
SENSOR_TABLE = pd.DataFrame(
    {"speed": [0.5, 1.5, 2.5], "count": [3, 4, 5], "flag": [True, False, True], "angle": [9.0, 8, 7]}
)
EXPECTED_VALUES = np.array([[0.5, 3, 1, 9], [1.5, 4, 0, 8], [2.5, 5, 1, 7]])


@settings(derandomize=True, deadline=None, database=None, max_examples=15)
@given(st.permutations(COLUMN_NAMES), st.permutations(COLUMN_NAMES))
def test_pipeline_is_invariant_to_column_order(training_order, prediction_order):
    pipeline, frames = fit_pipeline([SENSOR_TABLE, SENSOR_TABLE[training_order]])
    assert pipeline.feature_names == COLUMN_NAMES
    np.testing.assert_array_equal(frames.dense, np.tile(EXPECTED_VALUES, (2, 1)))
    np.testing.assert_array_equal(pipeline.encode([SENSOR_TABLE[prediction_order]]).dense, EXPECTED_VALUES)


def test_after_adopts_the_earlier_column_order():
    pipeline, _ = fit_pipeline([SENSOR_TABLE])
    warm_pipeline, warm_frames = fit_pipeline([SENSOR_TABLE[["flag", "speed", "angle", "count"]]])
    warm_pipeline, warm_frames = warm_pipeline.after(pipeline, warm_frames, 0)
    assert warm_pipeline.feature_names == COLUMN_NAMES
    np.testing.assert_array_equal(warm_frames.dense, EXPECTED_VALUES)


@pytest.mark.parametrize(
    "table",
    [
        SENSOR_TABLE,
        SENSOR_TABLE.convert_dtypes(),
        SENSOR_TABLE.astype(object),
        SENSOR_TABLE.astype({"count": "category"}),
        SENSOR_TABLE.set_axis([2, 0, 1]),
        SENSOR_TABLE.to_numpy(),
        pd.Series(list(EXPECTED_VALUES), [2, 0, 1]),
    ],
)
def test_numeric_values_of_any_dtype_are_read_as_numbers(table):
    np.testing.assert_array_equal(fit_pipeline([table])[1].dense, EXPECTED_VALUES)
    np.testing.assert_array_equal(read_vectors(table), EXPECTED_VALUES)


def test_integer_column_labels_are_matched_by_name():
    pipeline, _ = fit_pipeline([pd.DataFrame(EXPECTED_VALUES)])
    np.testing.assert_array_equal(pipeline.encode([pd.DataFrame(EXPECTED_VALUES)[[3, 1, 0, 2]]]).dense, EXPECTED_VALUES)


def test_extra_columns_are_ignored_at_prediction_and_arrays_are_positional():
    pipeline, _ = fit_pipeline([SENSOR_TABLE])
    frames = pipeline.encode([SENSOR_TABLE.assign(label="walk"), EXPECTED_VALUES])
    np.testing.assert_array_equal(frames.dense, np.tile(EXPECTED_VALUES, (2, 1)))


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (SENSOR_TABLE.drop(columns="count"), r"sequence 1: the columns \['count'\] are missing"),
        (SENSOR_TABLE.assign(depth=1), r"sequence 1: earlier training data lacks the columns \['depth'\]"),
        (SENSOR_TABLE[[*COLUMN_NAMES, "flag"]], r"sequence 1: the column names \['flag'\] are not unique"),
        (SENSOR_TABLE.assign(flag=pd.array([True, pd.NA, False])), "sequence 1, position 1: feature 'flag' is <NA>"),
        (SENSOR_TABLE.assign(count=pd.array([1, 2, pd.NA])), "sequence 1, position 2: feature 'count' is (nan|<NA>)"),
        (SENSOR_TABLE.assign(angle="north"), "sequence 1, position 0: feature 'angle' is 'north'"),
        (
            SENSOR_TABLE.assign(angle=pd.to_timedelta([1, 2, 3], "s")),
            "sequence 1, position 0: feature 'angle' is np.timed",
        ),
    ],
)
def test_invalid_dataframe_is_rejected_with_the_column_name(table, message):
    with pytest.raises(InputError, match=message):
        fit_pipeline([SENSOR_TABLE, table])


@pytest.mark.parametrize(("sequence", "features"), [(["a", "b"], "text"), ([{"word": "a"}], None)])
def test_dataframe_of_tokens_is_rejected(sequence, features):
    token_dataframe = pd.DataFrame({"word": ["a", "b"], "tag": ["X", "Y"]})
    with pytest.raises(InputError, match="sequence 1: a DataFrame is read only as dense features"):
        fit_pipeline([sequence, token_dataframe], features)
    with pytest.raises(InputError, match="sequence 0: a DataFrame is read only as dense features"):
        fit_pipeline([sequence], features)[0].encode([token_dataframe])
