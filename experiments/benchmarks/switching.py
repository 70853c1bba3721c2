"""`CRF` beside sklearn-crfsuite on the same feature dicts: objective, labels, weights and the time of `fit`."""

from typing import Any

import sklearn_crfsuite
from absl import flags

from dscrf_jax import CRF, metrics
from dscrf_jax.io import datasets
from experiments import _common
from experiments.benchmarks._cold_start import force_recompilation
from experiments.benchmarks._small_fit_job import extract_word_features

PENALTIES: dict[str, dict[str, Any]] = {"c2": {"c2": 1.0}, "both": {"c1": 0.1, "c2": 0.1}}

_DATASETS_FLAG = flags.DEFINE_list(
    "sets", ["conll2000", "mit_movie_eng", "ud_english_partut", "mit_restaurant"], "The data sets."
)
_PENALTIES_FLAG = flags.DEFINE_list("penalties", list(PENALTIES), "c2 alone, or both c1 and c2.")


def time_cold_fit(estimator: Any, X: list[Any], y: list[Any]) -> tuple[Any, float]:
    force_recompilation()
    return _common.time_call(estimator.fit, X, y)


def main() -> None:
    _common.print_header(
        "set", "penalties", "objective", "peer's", "same labels, %", "weights", "peer's", "s", "peer's", "ratio"
    )
    for dataset_name in _DATASETS_FLAG.value:
        splits = datasets.load(dataset_name)
        X_train, X_test = (list(map(extract_word_features, splits[split_name].X)) for split_name in ("train", "test"))
        for penalties in map(PENALTIES.__getitem__, _PENALTIES_FLAG.value):
            models, fit_durations = zip(
                *(
                    time_cold_fit(crf_class(**penalties), X_train, splits["train"].y)
                    for crf_class in (CRF, sklearn_crfsuite.CRF)
                ),
                strict=True,
            )
            agreement_percent = 100 * metrics.accuracy(*(model.predict(X_test) for model in models))
            _common.print_row(
                dataset_name,
                ", ".join(f"{key} {value:g}" for key, value in penalties.items()),
                *(model.training_log_.last_iteration["loss"] for model in models),
                agreement_percent,
                *(len(model.state_features_) + len(model.transition_features_) for model in models),
                *(f"{value:.1f}" for value in (*fit_durations, fit_durations[1] / fit_durations[0])),
            )


if __name__ == "__main__":
    _common.run_main(main)
