"""The tasks of `experiments.defaults`: fixed splits of different kinds of data, without hand-made context features."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Literal

import numpy as np

from dscrf_jax import FrontEnd
from dscrf_jax.io import datasets
from dscrf_jax.io.datasets import Split, Splits
from dscrf_jax.validation import check_choice
from experiments import _common
from experiments._timit_phones import CLASS_OF_PHONE

SPLIT_NAMES = ("test", "dev")

_DEV_STRIDE = 5  # One group in this many is held out.
_TIMIT_FRONT_END = FrontEnd(rate=16000, gate=None)
_TIMIT_UTTERANCES_PER_SPEAKER = 8
_WORD_FOLD_COUNT = 3
_HAR_TRAIN_PERSON_COUNT = 8
_HAR_TEST_PERSON_COUNT = 8


@dataclasses.dataclass(frozen=True)
class Fold:
    """Training and test data.

    Attributes:
        train: The training data.
        test: The data to score.
        groups: The person or word of each training sequence, or None. No test sequence is in one of these groups.
    """

    train: Split
    test: Split
    groups: list[Hashable] | None = None


@dataclasses.dataclass(frozen=True)
class Task:
    """A labeling or classification task.

    Attributes:
        kind: What a token is: a word (`"text"`), a feature dict (`"symbols"`) or an array row (`"frames"`). With
            `"sequences"`, each whole sequence has one label.
        folds: One fold, or several whose predictions are pooled.
        measure: Span F1, or accuracy over all labels.
        window_radii: The candidate numbers of tokens on each side that a baseline reads.
    """

    kind: Literal["text", "symbols", "frames", "sequences"]
    folds: list[Fold]
    measure: Literal["f1", "accuracy"] = "accuracy"
    window_radii: tuple[int, ...] = (1, 2, 3)

    @property
    def estimator_arguments(self) -> dict[str, Any]:
        """The arguments that a user has to give the estimator."""
        return {"features": "text"} if self.kind == "text" else {}

    @property
    def test_labels(self) -> list[Any]:
        """The gold labels of the test sequences of all folds."""
        return [labels for fold in self.folds for labels in fold.test.y]


def make_dev_fold(task: Task, fold_index: int = 0) -> Fold:
    """Splits the training data of a fold, whose test data is not used.

    Every fifth group is held out, starting at `fold_index`, so that the folds of a task hold out different groups.
    Without groups, it is the last fifth of a tagging corpus, or every fifth of the sequences to classify, which may be
    sorted by class.
    """
    fold = task.folds[fold_index]
    if fold.groups is None and task.kind != "sequences":
        return Fold(*_common.split_train_dev(fold.train))
    groups = fold.groups or list(range(len(fold.train)))
    dev_groups = set(list(dict.fromkeys(groups))[fold_index % _DEV_STRIDE :: _DEV_STRIDE])
    train_indices = [index for index, group in enumerate(groups) if group not in dev_groups]
    dev_indices = [index for index, group in enumerate(groups) if group in dev_groups]
    train_groups = [groups[index] for index in train_indices] if fold.groups else None
    return Fold(fold.train.take(train_indices), fold.train.take(dev_indices), train_groups)


def load_task(name: str, split: str = "test") -> Task:
    """Loads a task of `TASKS`. With `split="dev"`, each fold is replaced by its `make_dev_fold`."""
    check_choice("the task", name, TASKS)
    check_choice("split", split, SPLIT_NAMES)
    task = TASKS[name]()
    if split == "test":
        return task
    return dataclasses.replace(task, folds=[make_dev_fold(task, index) for index in range(len(task.folds))])


def label_timit_frames(split: Split) -> Split:
    """Computes the frames, and labels each with the phone at its center: frames are 400 samples long, every 160."""
    frames = [_TIMIT_FRONT_END(*clip) for clip in split.X]
    labels = []
    for clip, phone_intervals in zip(frames, split.y, strict=True):
        _, end_samples, phones = zip(*phone_intervals, strict=True)
        phone_indices = np.searchsorted(end_samples[:-1], 160 * np.arange(len(clip)) + 200, side="right")
        labels.append([CLASS_OF_PHONE.get(phones[index], phones[index]) for index in phone_indices])
    return Split(frames, labels)


def split_by_word(folds: Splits) -> Splits:
    """Assigns the distinct words of `ocr_letters` to three folds in turn, in alphabetical order."""
    corpus = _concatenate(folds)
    words = ["".join(labels) for labels in corpus.y]
    fold_of_word = {word: index % _WORD_FOLD_COUNT for index, word in enumerate(sorted(set(words)))}
    return {
        str(fold): corpus.take(index for index, word in enumerate(words) if fold_of_word[word] == fold)
        for fold in range(_WORD_FOLD_COUNT)
    }


def _concatenate(folds: Splits) -> Split:
    return sum(folds.values(), Split([], []))


def _load_published_fold(dataset_name: str) -> Fold:
    splits = datasets.load(dataset_name)
    return Fold(splits["train"], splits["test"])


def _make_person_fold(split_by_person: Splits, train_people: list[str], test_people: list[str]) -> Fold:
    return Fold(
        _concatenate({person: split_by_person[person] for person in train_people}),
        _concatenate({person: split_by_person[person] for person in test_people}),
        [person for person in train_people for _ in split_by_person[person].y],
    )


def _convert_to_feature_dicts(split: Split, key: str) -> Split:
    return Split([[{key: symbol} for symbol in sequence] for sequence in split.X], split.y)


def _load_conll2000() -> Task:
    return Task("text", [_load_published_fold("conll2000")], "f1", window_radii=(1, 2))


def _load_mit_restaurant() -> Task:
    return Task("text", [_load_published_fold("mit_restaurant")], "f1")


def _load_atis() -> Task:
    return Task("text", [_load_published_fold("atis")], "f1", window_radii=(2, 4))


def _load_ud_english_partut() -> Task:
    return Task("text", [_load_published_fold("ud_english_partut")], window_radii=(1, 2))


def _load_ocr_letters() -> Task:
    """Fold 0 of the published ten. All folds have the same 55 words."""
    return Task("frames", [Fold(*datasets.leave_out(datasets.load("ocr_letters"), "0"))], window_radii=(0, 1, 2))


def _load_ocr_disjoint() -> Task:
    """Fold 0 of three that share no word. The groups are the words."""
    train_split, test_split = datasets.leave_out(split_by_word(datasets.load("ocr_letters")), "0")
    fold = Fold(train_split, test_split, ["".join(letters) for letters in train_split.y])
    return Task("frames", [fold], window_radii=(0, 1))


def _load_timit_sample() -> Task:
    """Fold 0. The utterances of a speaker are consecutive."""
    train_split, test_split = map(label_timit_frames, datasets.leave_out(datasets.load("timit_sample"), "0"))
    speakers: list[Hashable] = [index // _TIMIT_UTTERANCES_PER_SPEAKER for index in range(len(train_split))]
    return Task("frames", [Fold(train_split, test_split, speakers)], window_radii=(0, 2, 6))


def _load_har_sensors() -> Task:
    """Trains on the first eight people, and tests on the last eight."""
    folds = datasets.load("har_sensors")
    people = list(folds)
    fold = _make_person_fold(folds, people[:_HAR_TRAIN_PERSON_COUNT], people[-_HAR_TEST_PERSON_COUNT:])
    return Task("frames", [fold], window_radii=(32, 96, 256))


def _load_protein() -> Task:
    splits = datasets.load("protein_structure")
    train_split, test_split = (_convert_to_feature_dicts(splits[name], "residue") for name in ("train", "test"))
    return Task("symbols", [Fold(train_split, test_split)], window_radii=(2, 4, 6, 8))


def _load_fsdd() -> Task:
    """Leaves out each speaker in turn."""
    folds = datasets.load("fsdd")
    return Task(
        "sequences",
        [_make_person_fold(folds, [other for other in folds if other != speaker], [speaker]) for speaker in folds],
    )


def _load_chords() -> Task:
    return Task("symbols", [Fold(*datasets.leave_out(datasets.load("bach_chords"), "0"))], window_radii=(0, 1, 2))


def _load_nettalk() -> Task:
    """Trains on folds 1 and 2, about 8,000 words, and tests on fold 0."""
    folds = {name: _convert_to_feature_dicts(fold, "letter") for name, fold in datasets.load("nettalk").items()}
    return Task("symbols", [Fold(folds["1"] + folds["2"], folds["0"])], window_radii=(2, 3, 4))


def _load_cora_citations() -> Task:
    return Task("text", [Fold(*datasets.leave_out(datasets.load("cora_citations"), "0"))], "f1")


def _load_japanese_vowels() -> Task:
    """The classes are the speakers."""
    return Task("sequences", [_load_published_fold("japanese_vowels")])


TUNING_TASKS: Mapping[str, Callable[[], Task]] = {
    "conll2000": _load_conll2000,
    "mit_restaurant": _load_mit_restaurant,
    "atis": _load_atis,
    "ud_english_partut": _load_ud_english_partut,
    "ocr_letters": _load_ocr_letters,
    "ocr_disjoint": _load_ocr_disjoint,
    "timit_sample": _load_timit_sample,
    "har_sensors": _load_har_sensors,
    "protein": _load_protein,
    "fsdd": _load_fsdd,
}
# No default may be chosen on these.
HELD_OUT_TASKS: Mapping[str, Callable[[], Task]] = {
    "chords": _load_chords,
    "nettalk": _load_nettalk,
    "cora_citations": _load_cora_citations,
    "japanese_vowels": _load_japanese_vowels,
}
TASKS = {**TUNING_TASKS, **HELD_OUT_TASKS}
