"""Scores the saved model of a run of `experiments.train`, or the mean of a sweep of seeds, on its test data."""

import json
import statistics
import sys
from pathlib import Path

from absl import flags

import dscrf_jax
from dscrf_jax.serialization import storage
from experiments import _common, _sources
from experiments._workdir import Workdir

_WORKDIR_FLAG = flags.DEFINE_string("workdir", None, "The --workdir of a run or of a sweep.", required=True)
_TEST_FILE_FLAG = flags.DEFINE_string("test_file", None, "A file to test on, instead of the run's test data.")
_STAGE_FLAG = flags.DEFINE_enum("stage", None, ["top", "finetune"], "The stage to score; by default the last.")
_JSON_FLAG = flags.DEFINE_bool("json", False, "Print one JSON object.")


def find_runs(path: Path) -> list[Workdir]:
    """Returns the run at `path`, or the runs of a sweep below it, which may differ only in their seed."""
    runs = [run for run in map(Workdir, [path, *sorted(path.glob("seed_*"))]) if run.has_run()]
    if not runs:
        raise SystemExit(f"{path} holds no run of experiments.train")
    for run in runs:
        if run.read_flags() | {"seed": 0} != runs[0].read_flags() | {"seed": 0}:
            raise SystemExit(f"{run.path} and {runs[0].path} differ in more than the seed; evaluate them separately")
    return runs


def get_model_path(run: Workdir) -> Path:
    model_path = run.path / "stages" / _STAGE_FLAG.value if _STAGE_FLAG.value else run.model_path
    if not storage.exists(model_path):
        raise SystemExit(f"{model_path} does not exist; if the run was interrupted, repeat its command to finish it")
    return model_path


def main() -> None:
    runs = find_runs(Path(_WORKDIR_FLAG.value))
    model_path_by_seed = {run.read_flags()["seed"]: get_model_path(run) for run in runs}
    flag_values = runs[0].read_flags()
    test_split = _sources.load_test_split(
        flag_values | {"test_file": _TEST_FILE_FLAG.value or flag_values["test_file"]}
    )
    if _common.get_seed():
        raise SystemExit("--seed has no effect here; to score one run of a sweep, pass --workdir WORKDIR/seed_N")
    print(f"scoring {len(test_split):,} test sequences", file=sys.stderr)
    accuracy_by_seed = {
        seed: 100 * dscrf_jax.load(model_path).score(test_split.X, test_split.y)
        for seed, model_path in sorted(model_path_by_seed.items())
    }
    mean_accuracy = statistics.fmean(accuracy_by_seed.values())
    deviation = statistics.stdev(accuracy_by_seed.values()) if len(accuracy_by_seed) > 1 else None
    if _JSON_FLAG.value:
        summary = {"accuracy": mean_accuracy, "standard_deviation": deviation, "accuracy_by_seed": accuracy_by_seed}
        print(json.dumps(summary))
        return
    _common.print_header("seed", "accuracy")
    for seed, accuracy in accuracy_by_seed.items():
        _common.print_row(seed, accuracy)
    if deviation is not None:
        _common.print_row("mean ± standard deviation", f"{mean_accuracy:.2f} ± {deviation:.2f}")


if __name__ == "__main__":
    _common.run_main(main, has_model_flags=False)
