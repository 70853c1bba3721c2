"""DeepCRFClassifier() on Japanese vowels, and on spoken digits beside hmmlearn's GMM-HMM, leaving one speaker out."""

import logging
from typing import TYPE_CHECKING

import numpy as np
from absl import flags

from dscrf_jax import DeepCRFClassifier, FrontEnd
from dscrf_jax.io import datasets
from dscrf_jax.io.datasets import Split
from experiments import _common

if TYPE_CHECKING:
    from hmmlearn.hmm import GMMHMM

STATE_COUNT = 6
COMPONENT_COUNT = 2
EM_ITERATIONS = 8
PEER_FRONT_END = FrontEnd(deltas=1, shifted_deltas=(7, 1, 3, 7))

_RUN_PEER_FLAG = flags.DEFINE_bool("peer", True, "Run hmmlearn too.")


def fit_word_hmm(clips: list[np.ndarray]) -> "GMMHMM":
    """Fits a left-to-right GMM-HMM, initialised from an even split of each clip over the states."""
    from hmmlearn.hmm import GMMHMM
    from sklearn.mixture import GaussianMixture

    state_frames = [
        np.concatenate(frames) for frames in zip(*(np.array_split(clip, STATE_COUNT) for clip in clips), strict=True)
    ]
    mixtures = [
        GaussianMixture(COMPONENT_COUNT, covariance_type="diag", random_state=_common.get_seed()).fit(frames)
        for frames in state_frames
    ]
    hmm = GMMHMM(
        STATE_COUNT,
        COMPONENT_COUNT,
        covariance_type="diag",
        n_iter=EM_ITERATIONS,
        init_params="",
        params="tmcw",
        random_state=_common.get_seed(),
    )
    transitions = 0.8 * np.eye(STATE_COUNT) + 0.2 * np.eye(STATE_COUNT, k=1)
    hmm.startprob_ = np.eye(STATE_COUNT)[0]
    hmm.transmat_ = transitions / transitions.sum(1, keepdims=True)
    hmm.weights_, hmm.means_, hmm.covars_ = (
        np.array([getattr(mixture, name) for mixture in mixtures], float)
        for name in ("weights_", "means_", "covariances_")
    )
    return hmm.fit(np.concatenate(clips).astype(float), list(map(len, clips)))


def predict_with_hmms(train_split: Split, test_split: Split) -> list[str]:
    train_clips, test_clips = ([PEER_FRONT_END(*clip) for clip in split.X] for split in (train_split, test_split))
    words = sorted(set(train_split.y))
    word_hmms = [
        fit_word_hmm([clip for clip, label in zip(train_clips, train_split.y, strict=True) if label == word])
        for word in words
    ]
    return [words[int(np.argmax([hmm.score(clip) for hmm in word_hmms]))] for clip in test_clips]


def print_accuracy(
    dataset_name: str,
    system_name: str,
    gold_labels: list[str],
    predicted_labels: list[str],
    published_accuracy: str = "",
) -> None:
    error_count = sum(
        gold_label != predicted_label for gold_label, predicted_label in zip(gold_labels, predicted_labels, strict=True)
    )
    accuracy = 1 - error_count / len(gold_labels)
    _common.print_row(
        dataset_name,
        system_name,
        f"{error_count} of {len(gold_labels)}",
        100 * accuracy,
        _common.format_confidence_interval(accuracy, len(gold_labels)),
        published_accuracy,
    )


def main() -> None:
    logging.getLogger("hmmlearn").setLevel(logging.ERROR)
    _common.print_header("set", "system", "errors", "accuracy", "95% interval", "published")
    vowel_splits = datasets.load("japanese_vowels")
    classifier, _ = _common.fit_or_restore(
        "vowels", DeepCRFClassifier(random_state=_common.get_seed()), vowel_splits["train"], vowel_splits["test"]
    )
    predicted_labels = classifier.predict(vowel_splits["test"].X)
    print_accuracy(
        "japanese_vowels",
        "DeepCRFClassifier()",
        vowel_splits["test"].y,
        predicted_labels,
        "94.1 (the makers), 96.2 (an HMM)",
    )

    splits_by_speaker = datasets.load("fsdd")
    gold_labels, predictions, peer_predictions = [], [], []
    for speaker in splits_by_speaker:
        train_split, test_split = datasets.leave_out(splits_by_speaker, speaker)
        train_speakers = [
            other_speaker
            for other_speaker, split in splits_by_speaker.items()
            if other_speaker != speaker
            for _ in split.y
        ]
        gold_labels += test_split.y
        classifier, _ = _common.fit_or_restore(
            f"fsdd-{speaker}",
            DeepCRFClassifier(random_state=_common.get_seed()),
            train_split,
            test_split,
            groups=train_speakers,
        )
        predictions += classifier.predict(test_split.X)
        if _RUN_PEER_FLAG.value:
            peer_predictions += predict_with_hmms(train_split, test_split)
    print_accuracy("fsdd", "DeepCRFClassifier()", gold_labels, predictions)
    if peer_predictions:
        print_accuracy(
            "fsdd", f"hmmlearn, {STATE_COUNT} states of {COMPONENT_COUNT} Gaussians", gold_labels, peer_predictions
        )


if __name__ == "__main__":
    _common.run_main(main)
