"""The benchmark rewrites its tables in the manual."""

from experiments.benchmarks import _manual, _rows

HEADER = "| Job | Size | Seconds |\n| --- | --- | --- |"


def test_update_replaces_measured_rows_and_keeps_the_rest_of_the_page(tmp_path):
    page_path = tmp_path / "page.md"
    old_table = f"{HEADER}\n| a |  | 1 |\n| b | small | 2 |\n| removed |  | 3 |"
    page_template = "Before\n\n<!-- benchmark: jobs -->\n\n{}\n\n<!-- end -->\n\nAfter\n"
    page_path.write_text(page_template.format(old_table))
    keys = [("a", ""), ("b", "small"), ("c", "large")]
    table = _manual.merge_rows(_manual.read_block(page_path, "jobs"), f"{HEADER}\n| b | small | 5 |", keys)
    _manual.write_block(page_path, "jobs", table)
    expected_table = f"{HEADER}\n| a |  | 1 |\n| b | small | 5 |\n| c | large | not run |"
    assert page_path.read_text() == page_template.format(expected_table)


def test_rows_have_distinct_keys(tmp_path):
    keys = [(row.job_name, row.size_label) for row in _rows.list_rows(tmp_path)]
    assert len(set(keys)) == len(keys) > 0
