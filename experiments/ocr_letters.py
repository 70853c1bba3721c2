"""Letter error on the OCR words: the published ten folds, or folds that share no word."""

import statistics

from absl import flags

from dscrf_jax import DeepCRF
from dscrf_jax.estimators import PRESETS
from dscrf_jax.io import datasets
from experiments import _common
from experiments._task_suite import split_by_word

PUBLISHED_ERROR_BY_PRESET = {
    "linear": "14.20",
    "deep": "4.44 (NeuroCRF); 4.05, and 1.99 at second order (hidden-unit CRF)",
}

_SYSTEMS_FLAG = flags.DEFINE_list("systems", list(PRESETS), "The presets.")
_FOLDS_FLAG = flags.DEFINE_list("folds", None, "The folds to test on; by default all.")
_DISJOINT_FLAG = flags.DEFINE_bool("disjoint", False, "Three folds that share none of the 55 words.")


def main() -> None:
    presets = _common.select_names(_SYSTEMS_FLAG, PRESETS)
    folds = datasets.load("ocr_letters")
    folds = split_by_word(folds) if _DISJOINT_FLAG.value else folds
    fold_names = _common.select_names(_FOLDS_FLAG, folds)
    _common.print_header("preset", "letter error", "range over folds", "maximum seconds per fold", "published")
    for preset in presets:
        fold_error_rates, fold_durations = [], []
        for fold in fold_names:
            train_split, test_split = datasets.leave_out(folds, fold)
            model_name = f"{'ocr-disjoint' if _DISJOINT_FLAG.value else 'ocr'}-{preset}-{fold}"
            tagger, training_seconds = _common.fit_or_restore(
                model_name, DeepCRF(preset=preset, random_state=_common.get_seed()), train_split, test_split
            )
            fold_error_rates.append(100 * (1 - tagger.score(test_split.X, test_split.y)))
            fold_durations.append(training_seconds)
        published_error = "" if _DISJOINT_FLAG.value else PUBLISHED_ERROR_BY_PRESET.get(preset, "")
        _common.print_row(
            preset,
            statistics.fmean(fold_error_rates),
            f"{min(fold_error_rates):.2f} to {max(fold_error_rates):.2f}",
            round(max(fold_durations)),
            published_error,
        )


if __name__ == "__main__":
    _common.run_main(main)
