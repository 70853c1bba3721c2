"""Tables with one row per time step, and their encoding as dense frames."""

import pandas as pd
import pytest

from dscrf_jax import DataWarning, InputError, io, read_corpus, read_time_series
from dscrf_jax.features import fit_pipeline

pytestmark = pytest.mark.filterwarnings("error::dscrf_jax.errors.DscrfWarning")

TABLE_TEXT = """\
trial,subject,time,acc_x,moving,hand,label
1,s1,0.0,0.5,False,left,sit
1,s1,0.1,,False,left,
1,s1,0.2,1.5,True,right,walk
1,s2,0.0,NaN,True,,walk
2,s2,0.0,4.5,False,left,sit
"""
EXPECTED_NAMES = ["acc_x", "acc_x is missing", "moving", "hand=left", "hand=right", "hand is missing"]
EXPECTED_FRAMES = [
    [0.5, 0, 0, 1, 0, 0],
    [1.0, 1, 0, 1, 0, 0],  # Interpolated.
    [1.5, 0, 1, 0, 1, 0],
    [1.5, 1, 1, 0, 0, 1],  # The median, since the sequence has no value.
    [4.5, 0, 0, 1, 0, 0],
]


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "table"
    path.write_text(TABLE_TEXT)
    return path


def check_series(series):
    pipeline, frames = fit_pipeline(series.X)
    assert pipeline.feature_names == EXPECTED_NAMES
    assert frames.dense.tolist() == EXPECTED_FRAMES
    assert series.y == [["sit", None, "walk"], ["walk"], ["sit"]]
    assert series.groups == ["s1", "s2", "s2"]


@pytest.mark.parametrize(
    "text",
    [
        TABLE_TEXT,
        TABLE_TEXT.replace(",", "\t"),
        TABLE_TEXT.replace(",", ";").replace(".", ","),
        TABLE_TEXT.replace("label\n", "label\n,,-,-,,,\n"),
        "Sensor export,,,,,,\n\n" + TABLE_TEXT.replace("\n", "\r\n") + ",,,,,,\n",
        "".join(f"{index - 1 if index else ''},{line}\n" for index, line in enumerate(TABLE_TEXT.splitlines())),
        "".join(f"{f'{index},' if index else ''}{line}\n" for index, line in enumerate(TABLE_TEXT.splitlines())),
        "\n".join(TABLE_TEXT.splitlines()[index] for index in (0, 1, 4, 2, 5, 3)),
    ],
    ids=["commas", "tabs", "decimal commas", "blank units", "title", "row index", "R", "alternating sequences"],
)
def test_table_is_detected_and_becomes_dense_frames(path, text):
    path.write_text(text)
    assert isinstance(io.open_corpus(path), io.SeriesReader)
    check_series(read_time_series(path))


@pytest.mark.parametrize(
    "convert", [lambda frame: frame, pd.DataFrame.convert_dtypes, lambda frame: frame.set_index(["trial", "time"])]
)
def test_dataframe_and_parquet_equal_the_csv_file(path, convert):
    dataframe = convert(pd.read_csv(path))
    check_series(read_time_series(dataframe))
    dataframe.to_parquet(path)
    check_series(read_time_series(path))


def test_fitted_pipeline_takes_dataframes_and_counts_new_values(path):
    pipeline, _ = fit_pipeline(read_time_series(path).X)
    dataframe = pd.DataFrame({"hand": ["left", "both"], "moving": [True, None], "acc_x": [None, 2.0], "note": "a"})
    with pytest.warns(DataWarning, match="'moving' has 1 missing"), pytest.warns(DataWarning, match="'hand' has 1"):
        assert pipeline.encode([dataframe]).dense.tolist() == [[2, 1, 1, 1, 0, 0], [2, 0, 1, 0, 0, 0]]


def test_categories_match_in_any_normal_form_and_other_spellings_cause_a_warning(path):
    path.write_text("x,side,label\n1,\u00e9,a\n2,e\u0301,a\n3,\u00c9,b\n", "utf-8")
    with pytest.warns(DataWarning, match="column 'side' has both"):
        series = read_time_series(path)
    assert fit_pipeline(series.X)[1].dense[:, 1:].tolist() == [[0, 1], [0, 1], [1, 0]]


def test_roles_can_be_given_and_a_label_copy_is_no_feature(path):
    path.write_text("run,lab,x,device,gait_id,gait\na,1,1,7,0,2.0\na,1,2,8,1,3.0\nb,2,3,7,0,\n")
    series = read_time_series(
        path, label_column="gait", sequence_columns=["run"], group_column="lab", categorical_columns=["device"]
    )
    assert (series.names, series.groups, series.y) == (["1/a", "2/b"], ["1", "2"], [["2", "3"], [None]])
    assert fit_pipeline(series.X)[0].feature_names == ["x", "device=7", "device=8"]


def test_sequence_label_may_be_in_one_row_but_must_be_unique(path):
    with pytest.raises(InputError, match="line 4: sequence 's1/1' needs one label"):
        read_time_series(path).get_sequence_labels()
    path.write_text(TABLE_TEXT.replace("right,walk", "right,"))
    assert read_time_series(path).get_sequence_labels() == ["sit", "walk", "sit"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TABLE_TEXT.replace("4.5", "ERR"), "line 6: column 'acc_x' is numeric, but 1 of its values"),
        (TABLE_TEXT.replace("0.2", "0.05"), "line 4: column 'time' decreases"),
        ("x,date,label\n1,2020-01-02,a\n2,2020-01-01,b\n", "line 3: column 'date' decreases"),
        (TABLE_TEXT + "2,s2\n", "line 7: 2 cells under a header of 7"),
        ("x\tlabel\n1,234\ta\n2,500\tb\n", "could separate thousands or decimals"),
        (TABLE_TEXT + "Total,,,6.5,,,\n", "line 7: the row 'Total' is a summary"),
        (TABLE_TEXT.replace("label\n", "label\n,,(s),m/s2,,,\n"), "line 2: column 'acc_x' is numeric"),
        ("x,x,label\n1,2,a\n", "'x' is named twice"),
        ("x,z\n1,2\n", "there are no labels"),
    ],
)
def test_invalid_table_is_reported(path, text, message):
    path.write_text(text)
    with pytest.raises(InputError, match=message):
        read_corpus(path)


@pytest.mark.parametrize(
    "text", ["time\t0\tO\nAda\t1\tB-PER\n", "sid,word,count,tag\n1,Ada,3,B-PER\n", "a,b O\n1,000 O\n2,500 B-X\n"]
)
def test_text_with_numbers_is_not_a_time_series(path, text):
    path.write_text(text)
    assert not isinstance(io.open_corpus(path), io.SeriesReader)


def test_counter_is_no_feature_and_a_label_copy_causes_a_warning(path):
    path.write_text("sno,x,code,label\n" + "".join(f"{i + 140},{i % 7},{i // 30},{'ab'[i // 30]}\n" for i in range(60)))
    with pytest.warns(DataWarning, match="'code' has exactly one value per label"):
        assert read_time_series(path).X[0].columns == ["x", "code"]
    assert read_time_series(path, feature_columns=["sno", "code"]).X[0].columns == ["sno", "code"]
