"""Frame-level phone labelling on the TIMIT sample, in four folds that share no speaker."""

import statistics

from absl import flags

from dscrf_jax import DeepCRF
from dscrf_jax.estimators import PRESETS
from dscrf_jax.io import datasets
from experiments import _common
from experiments._task_suite import label_timit_frames

_SYSTEMS_FLAG = flags.DEFINE_list("systems", list(PRESETS), "The presets.")
_FOLDS_FLAG = flags.DEFINE_list("folds", None, "The folds to test on; by default all.")


def main() -> None:
    presets = _common.select_names(_SYSTEMS_FLAG, PRESETS)
    audio_folds = datasets.load("timit_sample")
    fold_names = _common.select_names(_FOLDS_FLAG, audio_folds)
    folds = {name: label_timit_frames(split) for name, split in audio_folds.items()}
    _common.print_header("preset", "frame accuracy", "range over folds", "seconds per fold", "published")
    for preset in presets:
        fold_accuracies, fold_durations = [], []
        for fold in fold_names:
            train_split, test_split = datasets.leave_out(folds, fold)
            tagger, training_seconds = _common.fit_or_restore(
                f"timit-{preset}-{fold}",
                DeepCRF(preset=preset, random_state=_common.get_seed()),
                train_split,
                test_split,
            )
            fold_accuracies.append(100 * tagger.score(test_split.X, test_split.y))
            fold_durations.append(training_seconds)
        score_range = f"{min(fold_accuracies):.2f} to {max(fold_accuracies):.2f}"
        _common.print_row(
            preset,
            statistics.fmean(fold_accuracies),
            score_range,
            round(statistics.fmean(fold_durations)),
            "none for this sample",
        )


if __name__ == "__main__":
    _common.run_main(main)
