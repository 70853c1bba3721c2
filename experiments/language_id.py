"""The paper's Table 1 on seven languages: trained on CV3-Eval and tested on commonvoice_lid.

The paper's own corpus is not public. `--split=dev` trains on one source of CV3-Eval and scores the other, which is how
the settings were chosen. The row `default` is `DeepCRFClassifier()` on the audio, with its own front end.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from absl import flags
from jaxtyping import Bool

from dscrf_jax import DeepCRFClassifier, LayerSpec, features, io, training
from dscrf_jax.io import datasets
from dscrf_jax.io.datasets import Split
from dscrf_jax.io.datasets._preparation import CV3_LANGUAGE_BY_DIRECTORY
from experiments import _common
from experiments._language_mixtures import LanguageMixtures

_FRONT_END = dataclasses.replace(training.CLASSIFIER_PRESETS["paper"].front_end, normalise=False)
_CLIPS_PER_JOINED_SEGMENT = 6  # The test clips last 5.1 seconds on average.
_EQUAL_SIZE_COMPONENTS = 37  # Per language. The 259 Gaussians have as many weights as 128 states over splines.
_CV3_CLIP_COUNT = 500  # Per language. Those from Common Voice come first.
_COMMON_VOICE_CLIP_COUNT = 300
_LINEAR_LAYERS = [LayerSpec(pooled=True)]
_LAYERS_WITHOUT_TANDEM = [LayerSpec(states=128), LayerSpec(pooled=True, observations=False)]


class Row(NamedTuple):
    """A row of the table. `settings` are changes to `preset="paper"`, or None for a row of Gaussian mixtures."""

    settings: dict[str, Any] | None
    published_accuracy: str = ""
    is_normalized_per_clip: bool = True


ROWS = {
    "crf": Row({"layers": _LINEAR_LAYERS, "knots": 0, "epochs": 0}, "34.3"),
    "crf_splines": Row({"layers": _LINEAR_LAYERS, "epochs": 0}, "44.6"),
    "pretrained": Row({"layers": _LAYERS_WITHOUT_TANDEM, "knots": 0, "epochs": 0}, "79.5"),
    "pretrained_splines": Row({"layers": _LAYERS_WITHOUT_TANDEM, "epochs": 0}, "83.6"),
    "pretrained_splines_tandem": Row({"epochs": 0}, "85.1"),
    "finetuned_splines_tandem": Row({}, "86.4"),
    "finetuned": Row({"layers": _LAYERS_WITHOUT_TANDEM, "knots": 0}),
    "crf_without_cmvn": Row(
        {"layers": _LINEAR_LAYERS, "knots": 0, "epochs": 0, "front_end": _FRONT_END}, is_normalized_per_clip=False
    ),
    "gmm": Row(None),
    "gmm_mmi": Row(None, "82.5"),
    "gmm_mmi_equal_size": Row(None),
    "default": Row({}),
}
_REFERENCE_ROW = "finetuned_splines_tandem"

_ROWS_FLAG = flags.DEFINE_list("rows", None, "The rows to run; by default all.")
_SEED_COUNT_FLAG = flags.DEFINE_integer("seed_count", 3, "The number of seeds, from --seed on.", lower_bound=1)
_SPLIT_FLAG = flags.DEFINE_enum("split", "test", ["test", "dev"], "The data to score.")
_CACHE_FLAG = flags.DEFINE_string("cache", None, "A directory that keeps the features and each finished run's result.")


class RowResult(NamedTuple):
    """The result of one row with one seed."""

    is_clip_correct: Bool[np.ndarray, " clips"]
    is_segment_correct: Bool[np.ndarray, " segments"]
    training_seconds: float


def load_or_compute(name: str, compute: Callable[[], tuple[Any, ...]]) -> tuple[Any, ...]:
    """Returns the arrays of `compute`, from `--cache` if they are there."""
    if not _CACHE_FLAG.value:
        return compute()
    path = Path(_CACHE_FLAG.value) / f"{name}.npz"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        np.savez(path.with_suffix(".tmp.npz"), *compute())
        path.with_suffix(".tmp.npz").replace(path)
    with np.load(path) as arrays:
        return tuple(arrays.values())


def read_audio_split(dataset_name: str, split_names: tuple[str, ...]) -> Split:
    """Joins the named splits of a data set, or all of them."""
    splits = datasets.load(dataset_name)
    return sum((splits[name] for name in split_names or splits), Split([], []))


def load_features(dataset_name: str, split_names: tuple[str, ...], is_normalized: bool) -> Split:
    def extract_features() -> tuple[np.ndarray, ...]:
        split = read_audio_split(dataset_name, split_names)
        clips = io.read_items(lambda clip: io.extract_frames(clip, _FRONT_END)[0], split.X, "sequence")
        return np.concatenate(clips), np.cumsum(list(map(len, clips)))[:-1], np.array(split.y)

    frames, boundaries, languages = load_or_compute("-".join((dataset_name, *split_names)), extract_features)
    clips = np.split(frames, boundaries)
    return Split(list(map(features.normalize_clip, clips)) if is_normalized else clips, languages.tolist())


@functools.lru_cache(maxsize=1)
def load_splits(is_normalized: bool) -> tuple[Split, Split]:
    if _SPLIT_FLAG.value == "dev":
        train_split = load_features("cv3_eval", ("common_voice",), is_normalized)
        return train_split, load_features("cv3_eval", ("fleurs",), is_normalized)
    return load_features("cv3_eval", (), is_normalized), load_features("commonvoice_lid", (), is_normalized)


def join_clips(split: Split) -> Split:
    """Concatenates the features of clips of one language to about 30 seconds. A segment has several speakers."""
    joined_split = Split([], [])
    for language in sorted(set(split.y)):
        clips = [clip for clip, label in zip(split.X, split.y, strict=True) if label == language]
        for segment_clips in itertools.batched(clips, _CLIPS_PER_JOINED_SEGMENT, strict=False):
            if len(segment_clips) == _CLIPS_PER_JOINED_SEGMENT:
                joined_split += Split([np.concatenate(segment_clips)], [language])
    return joined_split


@functools.cache
def fit_mixtures(component_count: int, seed: int) -> tuple[LanguageMixtures, float]:
    train_split, _ = load_splits(True)
    return _common.time_call(
        LanguageMixtures(component_count=component_count, seed=seed).fit, train_split.X, train_split.y
    )


def list_cv3_paths(clip_count: int) -> Split:
    """Lists the first clips of each language of CV3-Eval. Decoded all at once, they would take 1.5 GB."""
    directory = datasets.folder("cv3_eval") / "data" / "zero_shot"
    examples = list(itertools.product(CV3_LANGUAGE_BY_DIRECTORY, range(1, clip_count + 1)))
    return Split(
        [directory / name / "waveform" / f"prompt_audio_{number}.wav" for name, number in examples],
        [CV3_LANGUAGE_BY_DIRECTORY[name] for name, _ in examples],
    )


def run_default_classifier(seed: int) -> RowResult:
    is_dev = _SPLIT_FLAG.value == "dev"
    train_split = list_cv3_paths(_COMMON_VOICE_CLIP_COUNT if is_dev else _CV3_CLIP_COUNT)
    test_split = read_audio_split("cv3_eval", ("fleurs",)) if is_dev else read_audio_split("commonvoice_lid", ())
    classifier, seconds = _common.fit_or_restore(
        f"lid-{_SPLIT_FLAG.value}-default", DeepCRFClassifier(random_state=seed), train_split, test_split
    )
    test_frames = [classifier.front_end_.extract_frames(*clip)[0] for clip in test_split.X]
    return score_classifier(classifier, Split(test_frames, test_split.y), seconds)


def run_row(row_name: str, seed: int) -> RowResult:
    if row_name == "default":
        return run_default_classifier(seed)
    row = ROWS[row_name]
    train_split, test_split = load_splits(row.is_normalized_per_clip)
    classifier: DeepCRFClassifier | LanguageMixtures
    if row.settings is not None:
        estimator = DeepCRFClassifier(preset="paper", random_state=seed, **row.settings)
        classifier, seconds = _common.fit_or_restore(
            f"lid-{_SPLIT_FLAG.value}-{row_name}", estimator, train_split, test_split
        )
    else:
        classifier, seconds = fit_mixtures(_EQUAL_SIZE_COMPONENTS if row_name == "gmm_mmi_equal_size" else 256, seed)
        if row_name != "gmm":
            classifier, mmi_seconds = _common.time_call(classifier.refine_by_mmi, train_split.X, train_split.y)
            seconds += mmi_seconds
    return score_classifier(classifier, test_split, seconds)


def score_classifier(classifier: DeepCRFClassifier | LanguageMixtures, test_split: Split, seconds: float) -> RowResult:
    def compute_correct_mask(split: Split) -> np.ndarray:
        return classifier.classes_[classifier.predict_proba(split.X).argmax(1)] == np.array(split.y)

    return RowResult(compute_correct_mask(test_split), compute_correct_mask(join_clips(test_split)), seconds)


def format_paired_difference(clip_accuracies: np.ndarray, baseline_accuracies: np.ndarray | None) -> str:
    """Formats the mean difference and its 95% interval, in points. Each clip's accuracy is its mean over the seeds."""
    if baseline_accuracies is None or baseline_accuracies is clip_accuracies:
        return ""
    differences = 100 * (clip_accuracies - baseline_accuracies)
    return f"{differences.mean():+.1f} ± {1.96 * differences.std(ddof=1) / len(differences) ** 0.5:.1f}"


def main() -> None:
    row_names = _common.select_names(_ROWS_FLAG, ROWS)
    seeds = range(_common.get_seed(), _common.get_seed() + _SEED_COUNT_FLAG.value)
    row_results_by_row = {
        name: [
            RowResult(*load_or_compute(f"{_SPLIT_FLAG.value}-{name}-{seed}", functools.partial(run_row, name, seed)))
            for seed in seeds
        ]
        for name in row_names
    }
    clip_accuracies_by_row = {
        name: np.mean([row_result.is_clip_correct for row_result in row_results], 0)
        for name, row_results in row_results_by_row.items()
    }
    _common.print_header(
        "row",
        "accuracy",
        "range over seeds",
        "minus the row above",
        'minus preset="paper"',
        "30-second segments",
        "maximum seconds",
        "the paper, on its corpus",
    )
    previous_accuracies = None
    for name, row_results in row_results_by_row.items():
        clip_accuracies = clip_accuracies_by_row[name]
        seed_accuracies = [100 * row_result.is_clip_correct.mean() for row_result in row_results]
        _common.print_row(
            name,
            f"{100 * clip_accuracies.mean():.1f}",
            f"{min(seed_accuracies):.1f} to {max(seed_accuracies):.1f}",
            format_paired_difference(clip_accuracies, previous_accuracies),
            format_paired_difference(clip_accuracies, clip_accuracies_by_row.get(_REFERENCE_ROW)),
            f"{100 * np.mean([row_result.is_segment_correct for row_result in row_results]):.1f}",
            round(max(float(row_result.training_seconds) for row_result in row_results)),
            ROWS[name].published_accuracy,
        )
        previous_accuracies = clip_accuracies


if __name__ == "__main__":
    _common.run_main(main)
