"""The default estimators beside the `linear` preset and tuned baselines, on tasks of different kinds.

Text has no `boosting` score, because a categorical feature is limited to 255 values. For whole sequences, `linear` is
one pooled layer. `minirocket` needs aeon: `pip install --no-deps aeon deprecated wrapt` keeps scikit-learn's version.
"""

import dataclasses
import functools
import hashlib
import importlib.util
import json
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from absl import flags
from jaxtyping import Int
from scipy import stats

from dscrf_jax import DeepCRF, DeepCRFClassifier, LayerSpec, metrics
from experiments import _baselines, _common
from experiments._baselines import Prediction
from experiments._task_suite import HELD_OUT_TASKS, SPLIT_NAMES, TASKS, TUNING_TASKS, Task, load_task

type System = Callable[[Task, int, int], Prediction]  # Takes the task, the index of a fold and the seed.
type ScoreCounts = Int[np.ndarray, "sequences 2"]

SYSTEM_NAMES = ("default", "linear", "crfsuite", "boosting", "minirocket")

_CALIBRATION_BIN_COUNT = 15
_BOOTSTRAP_RESAMPLE_COUNT = 2000

_TASKS_FLAG = flags.DEFINE_list(
    "tasks", list(TUNING_TASKS), f"The tasks, or 'all', which adds the held-out tasks {', '.join(HELD_OUT_TASKS)}."
)
_SYSTEMS_FLAG = flags.DEFINE_list(
    "systems", None, f"The systems to run, of {', '.join(SYSTEM_NAMES)}. By default all that are not in --cache."
)
_SPLIT_FLAG = flags.DEFINE_enum("split", "test", SPLIT_NAMES, "With dev, only the training data is used, and is split.")
_CACHE_FLAG = flags.DEFINE_string(
    "cache",
    None,
    "The directory that stores each system's output per split, task and seed. The systems that are not run are read "
    "from it, so an empty --systems= only prints the table.",
)


@dataclasses.dataclass(frozen=True)
class SystemOutput:
    """The output of a system on all folds of a task.

    Attributes:
        labels: The predicted label or labels of each test sequence.
        confidences: The probability of each predicted label, or nothing for a baseline.
        selections: The model or settings that were chosen in each fold.
        wall_seconds: The duration of tuning, training and prediction.
        cpu_seconds: The CPU time of the same, summed over threads.
        label_checksum: Identifies the task's gold labels, so that a cached output of other data is not used.
    """

    labels: list[Any]
    confidences: list[float]
    selections: list[str]
    wall_seconds: float
    cpu_seconds: float
    label_checksum: str


def run_estimator(model_name: str, is_linear: bool, task: Task, fold_index: int, seed: int) -> Prediction:
    """Runs the default estimator or the linear model, as a user would."""
    fold = task.folds[fold_index]
    estimator: Any
    if task.kind == "sequences":
        estimator = DeepCRFClassifier(layers=[LayerSpec(pooled=True)]) if is_linear else DeepCRFClassifier()
    else:
        estimator = DeepCRF(preset="linear") if is_linear else DeepCRF()
    estimator.set_params(random_state=seed, **task.estimator_arguments)
    # The linear tagger has no validation split for groups to constrain.
    uses_groups = fold.groups is not None and (task.kind == "sequences" or not is_linear)
    fit_arguments: dict[str, Any] = {"groups": fold.groups} if uses_groups else {}
    estimator, _ = _common.fit_or_restore(
        f"{model_name}-{fold_index}", estimator, fold.train, fold.test, **fit_arguments
    )
    labels = estimator.predict(fold.test.X)
    if task.kind == "sequences":
        label_indices = list(map(list(estimator.classes_).index, labels))
        confidences = estimator.predict_proba(fold.test.X)[np.arange(len(labels)), label_indices].tolist()
    else:
        marginals = metrics.flatten(estimator.predict_marginals(fold.test.X))
        confidences = [float(row[label]) for row, label in zip(marginals, metrics.flatten(labels), strict=True)]
    return Prediction(labels, estimator.result_.selected_model or "", confidences)


def get_systems(task: Task, model_prefix: str) -> dict[str, System]:
    """Returns the systems that apply to a task. The names of saved models start with `model_prefix`."""
    systems: dict[str, System] = {
        name: functools.partial(run_estimator, f"{model_prefix}-{name}", name == "linear")
        for name in ("default", "linear")
    }
    if task.kind == "sequences":
        return systems | {"boosting": _baselines.run_summary_boosting, "minirocket": _baselines.run_minirocket}
    systems["crfsuite"] = _baselines.run_crfsuite
    if task.kind != "text":
        systems["boosting"] = _baselines.run_window_boosting
    return systems


def _compute_label_checksum(task: Task) -> str:
    return hashlib.sha256(json.dumps([[fold.train.y, fold.test.y] for fold in task.folds]).encode()).hexdigest()


def run_system(system: System, task: Task, seed: int) -> SystemOutput:
    """Runs a system on every fold, and pools its predictions."""
    start_cpu_seconds = time.process_time()
    predictions, wall_seconds = _common.time_call(
        lambda: [system(task, fold_index, seed) for fold_index in range(len(task.folds))]
    )
    return SystemOutput(
        labels=metrics.flatten(prediction.labels for prediction in predictions),
        confidences=metrics.flatten(prediction.confidences for prediction in predictions),
        selections=[prediction.selection for prediction in predictions],
        wall_seconds=wall_seconds,
        cpu_seconds=time.process_time() - start_cpu_seconds,
        label_checksum=_compute_label_checksum(task),
    )


def _read_cached_output(path: Path, task: Task) -> SystemOutput | None:
    if not path.exists():
        return None
    output = SystemOutput(**json.loads(path.read_text(encoding="utf-8")))
    if output.label_checksum != _compute_label_checksum(task):
        print(f"Ignoring {path}, which was computed on other data", file=sys.stderr)
        return None
    return output


def _write_cached_output(path: Path, output: SystemOutput) -> None:
    partial_path = path.with_suffix(".partial")
    partial_path.write_text(json.dumps(vars(output)), encoding="utf-8")
    partial_path.replace(path)


def collect_outputs(
    task: Task, systems: dict[str, System], run_names: Sequence[str] | None, seed: int, cache_directory: Path | None
) -> dict[str, SystemOutput]:
    """Runs the systems in `run_names`, or if that is None the uncached ones, and reads the others from the cache."""
    if cache_directory:
        cache_directory.mkdir(parents=True, exist_ok=True)
    outputs = {}
    for name, system in systems.items():
        path = cache_directory / f"{name}-seed{seed}.json" if cache_directory else None
        output = _read_cached_output(path, task) if path else None
        should_run = output is None if run_names is None else name in run_names
        if should_run and name == "minirocket" and not importlib.util.find_spec("aeon"):
            print("Skipping minirocket, because aeon is not installed; see --help", file=sys.stderr)
        elif should_run:
            output = run_system(system, task, seed)
            if path:
                _write_cached_output(path, output)
        if output:
            outputs[name] = output
    return outputs


def _as_label_rows(task: Task, labels: list[Any]) -> list[Any]:
    return [[label] for label in labels] if task.kind == "sequences" else labels


def compute_score_counts(task: Task, predicted_labels: list[Any]) -> ScoreCounts:
    """Returns each test sequence's contribution to the numerator and to the denominator of the task's measure."""
    gold_rows, predicted_rows = _as_label_rows(task, task.test_labels), _as_label_rows(task, predicted_labels)
    classes = set(metrics.flatten(gold_rows + predicted_rows))
    counts = []
    for gold, predicted in zip(gold_rows, predicted_rows, strict=True):
        if task.measure == "f1":
            gold_spans, predicted_spans = set(metrics.spans(gold, classes)), set(metrics.spans(predicted, classes))
            counts.append((2 * len(gold_spans & predicted_spans), len(gold_spans) + len(predicted_spans)))
        else:
            counts.append((int(np.equal(gold, predicted).sum()), len(gold)))
    return np.array(counts)


def compute_score(counts: ScoreCounts) -> float:
    """Returns the measure in percent."""
    numerator, denominator = counts.sum(0)
    return float(100 * numerator / max(denominator, 1))


def compute_paired_interval(counts: ScoreCounts, baseline_counts: ScoreCounts, seed: int) -> tuple[float, float]:
    """Returns the 95% percentile bootstrap interval of the difference of two scores, over resampled sequences."""
    interval = stats.bootstrap(
        (np.arange(len(counts)),),
        lambda indices: compute_score(counts[indices]) - compute_score(baseline_counts[indices]),
        n_resamples=_BOOTSTRAP_RESAMPLE_COUNT,
        method="percentile",
        rng=seed,
    ).confidence_interval
    return float(interval.low), float(interval.high)


def compute_calibration_error(task: Task, predicted_labels: list[Any], confidences: Sequence[float]) -> float:
    """Returns the expected calibration error of the predicted labels' probabilities, in bins of equal width."""
    gold, predicted = (metrics.flatten(_as_label_rows(task, labels)) for labels in (task.test_labels, predicted_labels))
    probabilities = np.clip(confidences, 0, 1)
    residuals = np.equal(gold, predicted) - probabilities
    residual_sums, _ = np.histogram(probabilities, _CALIBRATION_BIN_COUNT, range=(0, 1), weights=residuals)
    return float(np.abs(residual_sums).sum() / len(probabilities))


def format_cells(task: Task, outputs: dict[str, SystemOutput], seed: int) -> list[str]:
    """Formats each system's score and seconds, then the default's difference, calibration error and selected model."""
    counts = {name: compute_score_counts(task, output.labels) for name, output in outputs.items()}
    scores = {name: compute_score(system_counts) for name, system_counts in counts.items()}
    cells = [
        f"{scores[name]:.2f} ({output.wall_seconds:.0f} s, {output.cpu_seconds:.0f} CPU s)"
        if (output := outputs.get(name))
        else ""
        for name in SYSTEM_NAMES
    ]
    if (default_output := outputs.get("default")) is None:
        return [*cells, "", "", ""]
    difference = ""
    if best_name := max((name for name in scores if name != "default"), key=scores.__getitem__, default=None):
        low, high = compute_paired_interval(counts["default"], counts[best_name], seed)
        difference = f"{scores['default'] - scores[best_name]:+.2f} ({low:+.2f} to {high:+.2f}), {best_name}"
    calibration_error = compute_calibration_error(task, default_output.labels, default_output.confidences)
    return [*cells, difference, f"{calibration_error:.3f}", ", ".join(dict.fromkeys(default_output.selections))]


def main() -> None:
    task_names = list(TASKS) if _TASKS_FLAG.value == ["all"] else _common.select_names(_TASKS_FLAG, TASKS)
    run_names = _common.select_names(_SYSTEMS_FLAG, SYSTEM_NAMES) if _SYSTEMS_FLAG.value else _SYSTEMS_FLAG.value
    if _CACHE_FLAG.value and (flags.FLAGS.restore or flags.FLAGS.plot):
        raise SystemExit("--cache cannot be combined with --restore or --plot, which change the recorded seconds")
    seed = _common.get_seed()
    _common.print_header(
        "task", "measure", *SYSTEM_NAMES, "default minus the best other system (95% interval)", "ECE", "selected model"
    )
    for task_name in task_names:
        task = load_task(task_name, _SPLIT_FLAG.value)
        cache_directory = Path(_CACHE_FLAG.value, _SPLIT_FLAG.value, task_name) if _CACHE_FLAG.value else None
        systems = get_systems(task, f"{task_name}-{_SPLIT_FLAG.value}")
        outputs = collect_outputs(task, systems, run_names, seed, cache_directory)
        _common.print_row(task_name, task.measure, *format_cells(task, outputs, seed))


if __name__ == "__main__":
    _common.run_main(main)
