"""`dscrf classify` on a table with one row per time step."""

from tests.cli.runner import get_error, get_json_output, get_output
from tests.cli.sample_data import format_sensor_table


def test_classify_gives_each_sequence_of_a_table_one_label(tmp_path):
    table_path, model_path = tmp_path / "table.csv", tmp_path / "model"
    table_path.write_text(format_sensor_table(has_one_label_per_recording=True).replace("label", "gesture"))
    get_output("classify", "train", "--train", table_path, "--model", model_path, "--label_column=gesture")
    assert get_json_output("classify", "eval", "--model", model_path, table_path) == {"sequences": 6, "accuracy": 100}
    assert get_output("classify", "predict", "--model", model_path, table_path).startswith("s0/r0\tsit\t")


def test_classify_rejects_a_label_that_changes_within_a_sequence(tmp_path):
    (tmp_path / "table.csv").write_text(format_sensor_table())
    message = get_error("classify", "train", "--train", tmp_path / "table.csv", "--model", tmp_path / "model")
    assert "line 7: sequence 's0/r0' needs one label" in message
