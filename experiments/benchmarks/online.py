"""Times `fit` with the online algorithms, with `CRF` and with sklearn-crfsuite, and compares their test accuracies.

Each fit runs in a new process with an empty compilation cache. The time includes converting the feature dicts and all
compilation. It excludes the imports and building the dicts.
"""

import functools
import importlib
import itertools
import json
import statistics
import time
from typing import Any
from unittest import mock

from absl import flags

from dscrf_jax import metrics
from dscrf_jax.io import datasets
from experiments import _common
from experiments.benchmarks._process import run_python
from experiments.benchmarks._small_fit_job import extract_word_features

LIBRARIES = ("dscrf", "sklearn-crfsuite")
_DATASETS_FLAG = flags.DEFINE_list("sets", ["conll2000", "mit_movie_eng"], "The data sets.")
_ALGORITHMS_FLAG = flags.DEFINE_list("algorithms", ["ap", "pa", "l2sgd"], "The algorithms.")
_EPOCH_COUNT_FLAG = flags.DEFINE_integer("epochs", 10, "The number of epochs.", lower_bound=2)
_LIBRARY_FLAG = flags.DEFINE_enum(
    "library", None, LIBRARIES, "Runs only this library, on one data set and algorithm, and prints JSON."
)


def time_fit(library: str, dataset_name: str, algorithm: str) -> dict[str, float]:
    """Returns the seconds of `fit`, the median seconds of an epoch, and the test accuracy."""
    crf_class: Any = importlib.import_module("dscrf_jax" if library == "dscrf" else "sklearn_crfsuite").CRF
    splits = datasets.load(dataset_name)
    X_train, X_test = (list(map(extract_word_features, splits[split_name].X)) for split_name in ("train", "test"))
    crf = crf_class(algorithm=algorithm, max_iterations=_EPOCH_COUNT_FLAG.value)
    if library == "dscrf":
        from dscrf_jax import training

        # The estimator has no callbacks, so one is bound to the function that it calls.
        epoch_end_times: list[float] = []
        timed_online = functools.partial(
            training.online, callbacks=[lambda _: epoch_end_times.append(time.perf_counter())]
        )
        with mock.patch.object(training, "online", timed_online):
            _, seconds = _common.time_call(crf.fit, X_train, splits["train"].y)
        epoch_durations = [stop - start for start, stop in itertools.pairwise(epoch_end_times)]
    else:
        _, seconds = _common.time_call(crf.fit, X_train, splits["train"].y)
        epoch_durations = [iteration["time"] for iteration in crf.training_log_.iterations]
    return {
        "seconds": seconds,
        "epoch_seconds": statistics.median(epoch_durations),
        "accuracy": metrics.accuracy(splits["test"].y, list(map(list, crf.predict(X_test)))),
    }


def main() -> None:
    if _LIBRARY_FLAG.value:
        [dataset_name], [algorithm] = _DATASETS_FLAG.value, _ALGORITHMS_FLAG.value
        print(json.dumps(time_fit(_LIBRARY_FLAG.value, dataset_name, algorithm)))
        return
    _common.print_header(
        "set", "algorithm", "fit, s", "peer's", "ratio", "epoch, s", "peer's", "ratio", "accuracy, %", "peer's"
    )
    for dataset_name, algorithm in itertools.product(_DATASETS_FLAG.value, _ALGORITHMS_FLAG.value):
        job_flags = (f"--sets={dataset_name}", f"--algorithms={algorithm}", f"--epochs={_EPOCH_COUNT_FLAG.value}")
        report, peer_report = (
            json.loads(run_python("-m", __spec__.name, f"--library={library}", *job_flags).output or "")
            for library in LIBRARIES
        )
        time_cells = []
        for key in ("seconds", "epoch_seconds"):
            time_cells += [report[key], peer_report[key], f"{peer_report[key] / report[key]:.1f}x"]
        _common.print_row(dataset_name, algorithm, *time_cells, 100 * report["accuracy"], 100 * peer_report["accuracy"])


if __name__ == "__main__":
    _common.run_main(main, has_model_flags=False)
