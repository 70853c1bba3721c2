"""Times every feature through the functions, the estimators and the command, beside the peers, with peak memory."""

import re
import statistics
import tempfile
from pathlib import Path

from absl import flags

from experiments import _common
from experiments.benchmarks import _manual
from experiments.benchmarks._process import MAX_RELATIVE_OBJECTIVE_EXCESS, Measurement, run_python
from experiments.benchmarks._rows import BenchmarkRow, list_rows

# The benchmarks that print tables of their own, each with the name of its module.
_MODULE_BY_TABLE_NAME = {
    "kernels": "inference",
    "pytorch": "pytorch_loop",
    "small-fit": "small_fit",
    "online": "online",
    "serving": "serving",
}
_MAIN_TABLE_NAME = "jobs"
_COLUMN_NAMES = (
    *("Job", "Size", "Runs", "Seconds", "Peak MB"),
    *("Peer's seconds", "Peer's MB", "Ratio", "Result: ours; the peer's"),
)

_ROW_PATTERN_FLAG = flags.DEFINE_string(
    "only", "", f"A regular expression for the rows' job and size, or for {', '.join(_MODULE_BY_TABLE_NAME)}."
)
_MAX_RUNS_FLAG = flags.DEFINE_integer(
    "runs", 3, "The maximum number of alternating runs per row; the median is reported."
)
_TIME_BUDGET_FLAG = flags.DEFINE_float("time_budget", 10, "A row is not repeated once it has taken this many seconds.")
_PAGE_FLAG = flags.DEFINE_string("update", None, "The Markdown page, such as docs/results.md, whose tables to rewrite.")


def describe_outcome(measurement: Measurement, peer_measurement: Measurement | None = None) -> str:
    """Describes what the runs computed. Exits if the peer disagrees, since the times would not compare."""
    if peer_measurement and measurement.objective is not None and peer_measurement.objective is not None:
        if measurement.objective > peer_measurement.objective * (1 + MAX_RELATIVE_OBJECTIVE_EXCESS):
            raise SystemExit(
                f"our objective {measurement.objective} is over 0.02% above the peer's {peer_measurement.objective}"
            )
        return "; ".join(f"{run.objective:.2f} in {run.iterations}" for run in (measurement, peer_measurement))
    if measurement.status is not None:
        return f"{measurement.status} in {measurement.iterations}, accuracy {measurement.accuracy:.1%}"
    return ""


def measure_row(row: BenchmarkRow) -> str:
    """Runs a row's jobs in turn, and returns its line of the table."""
    runs: list[Measurement] = []
    peer_runs: list[Measurement] = []
    while len(runs) < _MAX_RUNS_FLAG.value and sum(run.seconds for run in runs + peer_runs) < _TIME_BUDGET_FLAG.value:
        runs.append(row.benchmark())
        if row.peer_benchmark is not None:
            peer_runs.append(row.peer_benchmark())
    median_seconds = statistics.median(run.seconds for run in runs)
    peer_cells: list[object] = [""] * 3
    if peer_runs:
        peer_seconds = statistics.median(run.seconds for run in peer_runs)
        peer_cells = [f"{peer_seconds:.3g}", peer_runs[-1].peak_megabytes, f"{peer_seconds / median_seconds:.1f}x"]
    return _common.format_row(
        row.job_name,
        row.size_label,
        len(runs),
        f"{median_seconds:.3g}",
        runs[-1].peak_megabytes,
        *peer_cells,
        describe_outcome(runs[-1], *peer_runs[-1:]),
    )


def run_main_table(page_path: Path | None) -> None:
    """Prints the selected rows. The page is updated after each, so that an interrupted run loses only one."""
    header = _common.format_header(*_COLUMN_NAMES)
    old_table = _manual.read_block(page_path, _MAIN_TABLE_NAME) if page_path else ""
    print(header)
    with tempfile.TemporaryDirectory() as directory:
        rows = sorted(list_rows(Path(directory)), key=lambda row: row.job_name)
        row_keys = [(row.job_name, row.size_label) for row in rows]
        new_table = header
        for row, key in zip(rows, row_keys, strict=True):
            if re.search(_ROW_PATTERN_FLAG.value, " ".join(key)):
                line = measure_row(row)
                print(line, flush=True)
                new_table += f"\n{line}"
                if page_path:
                    _manual.write_block(page_path, _MAIN_TABLE_NAME, _manual.merge_rows(old_table, new_table, row_keys))


def main() -> None:
    page_path = Path(_PAGE_FLAG.value) if _PAGE_FLAG.value else None
    run_main_table(page_path)
    for table_name, module_name in _MODULE_BY_TABLE_NAME.items():
        if re.search(_ROW_PATTERN_FLAG.value, table_name):
            output = run_python("-m", f"experiments.benchmarks.{module_name}").output or ""
            print(f"\n{output}", flush=True)
            if page_path:
                _manual.write_block(page_path, table_name, output)


if __name__ == "__main__":
    _common.run_main(main, has_model_flags=False)
