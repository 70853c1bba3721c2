"""Reads the directory of each data set into splits."""

import dataclasses
import functools
import io
import itertools
import re
import tarfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from dscrf_jax.io._audio import read_audio
from dscrf_jax.io._corpora import read_columns
from dscrf_jax.io._images import read_images
from dscrf_jax.io._text import read_lines
from dscrf_jax.io.datasets._preparation import COMMONVOICE_LANGUAGES, CV3_LANGUAGE_BY_DIRECTORY, FileContents

_CORA_FOLD_COUNT = 5
_CV3_CLIP_NUMBERS_BY_SPLIT = {"common_voice": range(1, 301), "fleurs": range(301, 501)}
_BACH_FOLD_COUNT = 10
_PITCH_CLASSES = ("C", "C#", "D", "D#", "E", "F", "F#", "G", "G#", "A", "A#", "B")
_HAR_CHANNEL_COUNT = 6
_NETTALK_FOLD_COUNT = 5
_TIMIT_FOLD_COUNT = 4
_USPS_IMAGE_SIDE = 16
# The columns of letter.data. The next id is -1 at the last letter of a word.
_OCR_LETTER_COLUMN = 1
_OCR_NEXT_ID_COLUMN = 2
_OCR_FOLD_COLUMN = 5
_OCR_FIRST_PIXEL_COLUMN = 6


@dataclasses.dataclass(frozen=True)
class Split:
    """One split or fold of a data set, in the form that an estimator's `fit` takes.

    `len(split)` is the number of examples, and `+` concatenates two splits.

    Attributes:
        X: The inputs: token sequences, `(time, dim)` arrays, images, or recordings as `(samples, rate)`.
        y: The label or label sequence of each input.

    Examples:
        >>> (Split(["a", "b"], [0, 1]) + Split(["c"], [2])).take([2, 0])
        Split(X=['c', 'a'], y=[2, 0])
    """

    X: list[Any]
    y: list[Any]

    def __len__(self) -> int:
        return len(self.X)

    def __add__(self, other: "Split") -> "Split":
        return Split(self.X + other.X, self.y + other.y)

    def take(self, indices: Iterable[int]) -> "Split":
        """Selects examples by index.

        Args:
            indices: The indices of the examples.

        Returns:
            A new split with those examples, in that order.
        """
        index_list = list(indices)
        return Split([self.X[index] for index in index_list], [self.y[index] for index in index_list])


Splits = dict[str, Split]


def leave_out(folds: Splits, name: str) -> tuple[Split, Split]:
    """Makes the training and test split of one round of cross-validation.

    Args:
        folds: The folds of a data set, as `load` returns them.
        name: The fold to hold out.

    Returns:
        The concatenation of all the other folds, and the fold `name`.

    Raises:
        KeyError: There is no fold `name`.

    Examples:
        >>> leave_out({"0": Split(["a"], [0]), "1": Split(["b"], [1])}, "0")
        (Split(X=['b'], y=[1]), Split(X=['a'], y=[0]))
    """
    training_folds = [fold for fold_name, fold in folds.items() if fold_name != name]
    return sum(training_folds, Split([], [])), folds[name]


def _group_examples(examples: Iterable[tuple[str, object, object]]) -> Splits:
    """Groups `(split name, input, label)` triples into splits, sorted by name."""
    splits: Splits = {}
    for split_name, observation, label in examples:
        split = splits.setdefault(split_name, Split([], []))
        split.X.append(observation)
        split.y.append(label)
    return dict(sorted(splits.items()))


def _read_tar(path: Path) -> FileContents:
    with tarfile.open(path) as archive:
        return {member.name: file.read() for member in archive if (file := archive.extractfile(member))}


def _read_column_files(
    directory: Path, file_by_split: dict[str, str], feature_columns: slice, label_column: int
) -> Splits:
    splits = {}
    for split_name, file_name in file_by_split.items():
        sentences = read_columns(directory / file_name)
        X = [[token[feature_columns] for token in sentence] for sentence in sentences]
        y = [[token[label_column] for token in sentence] for sentence in sentences]
        splits[split_name] = Split(X, y)
    return splits


def _read_an4(directory: Path) -> Splits:
    """A label is `(transcript, speaker)`. The lexicon and the language model are in `etc/`."""
    flac_by_path = _read_tar(directory / "an4_flac.tar")
    examples = []
    for split_name in ("train", "test"):
        file_ids = read_lines(directory / "etc" / f"an4_{split_name}.fileids")
        transcriptions = read_lines(directory / "etc" / f"an4_{split_name}.transcription")
        for file_id, transcription in zip(file_ids, transcriptions, strict=True):
            recording = read_audio(io.BytesIO(flac_by_path[f"wav/{file_id}.flac"]))
            transcript = re.sub(r"</?s>|\(.*\)", "", transcription).strip()
            speaker = file_id.split("/")[1]
            examples.append((split_name, recording, (transcript, speaker)))
    return _group_examples(examples)


def _read_atis(directory: Path) -> Splits:
    splits = {}
    for split_name, subdirectory in {"train": "train", "dev": "valid", "test": "test"}.items():
        X = [line.split() for line in read_lines(directory / subdirectory / "seq.in.gz")]
        y = [line.split() for line in read_lines(directory / subdirectory / "seq.out.gz")]
        splits[split_name] = Split(X, y)
    return splits


def _read_bach_chords(directory: Path) -> Splits:
    """The ten published folds of chorales. A token is an event: an interval in which no note starts or ends."""
    examples = []
    for fold in range(_BACH_FOLD_COUNT):
        for listed_path in filter(None, read_lines(directory / f"folds/test{fold + 1}.txt")):
            events = ElementTree.parse(directory / "bach" / Path(listed_path).name).findall("events/event")
            chords = [event.findtext("tag", "").partition("-")[2] for event in events]  # Without B- or I-.
            examples.append((str(fold), list(map(_describe_chord_event, events)), chords))
    return _group_examples(examples)


def _describe_chord_event(event: ElementTree.Element) -> dict[str, bool | str | float]:
    """Returns the pitch classes that sound, that of the lowest note, and the metrical accent."""
    semitones = sorted(_parse_pitch(note.findtext("pitch", "")) for note in event.iter("note"))
    pitch_classes = [_PITCH_CLASSES[semitone % len(_PITCH_CLASSES)] for semitone in semitones]
    return {
        **dict.fromkeys(pitch_classes, True),
        "bass": pitch_classes[0],
        "accent": float(event.findtext("accent", "")),
    }


def _parse_pitch(pitch: str) -> int:
    """Returns the number of semitones from C0 to a pitch such as `Bb3`."""
    octave = int(pitch[-1])
    return octave * len(_PITCH_CLASSES) + _PITCH_CLASSES.index(pitch[0]) + pitch.count("#") - pitch.count("b")


def _read_commonvoice_lid(directory: Path) -> Splits:
    """Seven languages in five folds that have no speaker in common."""
    mp3_by_path = _read_tar(directory / "commonvoice_mp3.tar")
    examples = []
    for line in read_lines(directory / "index.tsv")[1:]:
        clip_path, language, _, fold = line.split("\t")[:4]
        if language in COMMONVOICE_LANGUAGES:
            examples.append((fold, read_audio(io.BytesIO(mp3_by_path[clip_path])), language))
    return _group_examples(examples)


def _read_cora_citations(directory: Path) -> Splits:
    """Five seeded folds. Punctuation marks are separate tokens, and each field is one span."""
    corpus = Split([], [])
    for line in filter(str.strip, read_lines(directory / "cora.tagged.txt")):
        words = []
        labels = []
        for field_name, field_text in re.findall(r"<(\w+)>(.*?)</\1>", line):
            for index, word in enumerate(re.findall(r"\w+|\S", field_text)):
                words.append(word)
                labels.append(f"I-{field_name}" if index else f"B-{field_name}")
        corpus.X.append(words)
        corpus.y.append(labels)
    permutation = np.random.default_rng(0).permutation(len(corpus))
    return {str(fold): corpus.take(permutation[fold::_CORA_FOLD_COUNT]) for fold in range(_CORA_FOLD_COUNT)}


def _read_cv3_eval(directory: Path) -> Splits:
    """The languages of `commonvoice_lid`, split by the corpus that each clip appears to come from."""
    return _group_examples(
        (
            split_name,
            read_audio(directory / f"data/zero_shot/{subdirectory}/waveform/prompt_audio_{number}.wav"),
            language,
        )
        for split_name, clip_numbers in _CV3_CLIP_NUMBERS_BY_SPLIT.items()
        for subdirectory, language in CV3_LANGUAGE_BY_DIRECTORY.items()
        for number in clip_numbers
    )


def _read_fsdd(directory: Path) -> Splits:
    """One fold per speaker."""
    examples = []
    for file_name, flac_bytes in sorted(_read_tar(directory / "fsdd_flac.tar.gz").items()):
        if file_name.endswith(".flac"):
            digit, speaker, _ = Path(file_name).stem.split("_")
            examples.append((speaker, read_audio(io.BytesIO(flac_bytes)), digit))
    return _group_examples(examples)


def _read_har_sensors(directory: Path) -> Splits:
    """One fold per person. A recording has a smartwatch's accelerometer and gyroscope, with a label per sample."""
    examples = []
    for path in sorted(directory.glob("DATA/s*/*_sw.csv")):
        rows = [line.split(",") for line in read_lines(path)[1:]]
        samples = np.array([row[:_HAR_CHANNEL_COUNT] for row in rows], np.float32)
        examples.append((path.parent.name, samples, [row[-1] for row in rows]))
    return _group_examples(examples)


def _read_japanese_vowels(directory: Path) -> Splits:
    """A line has the comma-separated time series of each dimension and then the speaker, separated by colons."""
    examples = []
    for split_name in ("train", "test"):
        for line in read_lines(directory / f"JapaneseVowels_{split_name.upper()}.ts.gz"):
            if line.strip() and not line.startswith(("#", "@")):
                *series_by_dimension, speaker = line.split(":")
                frames = np.array([series.split(",") for series in series_by_dimension], np.float32).T
                examples.append((split_name, frames, speaker))
    return _group_examples(examples)


def _read_mnist(directory: Path) -> Splits:
    splits = {}
    for split_name, file_prefix in {"train": "train", "test": "t10k"}.items():
        images, labels, _ = read_images(directory / f"{file_prefix}-images-idx3-ubyte.gz")
        splits[split_name] = Split(list(images), labels or [])
    return splits


def _read_nettalk(directory: Path) -> Splits:
    """Five seeded folds that share no spelling. Each letter has one phoneme, or `-` if it is silent."""
    pronunciations_by_word: dict[str, list[str]] = {}
    for line in read_lines(directory / "nettalk.data"):
        if entry := re.match(r"([a-z]+)\t(\S+)\t", line):  # The file starts with its terms of use.
            pronunciations_by_word.setdefault(entry[1], []).append(entry[2])
    shuffled_words = np.random.default_rng(0).permutation(sorted(pronunciations_by_word)).tolist()
    return _group_examples(
        (str(index % _NETTALK_FOLD_COUNT), list(word), list(pronunciation))
        for index, word in enumerate(shuffled_words)
        for pronunciation in pronunciations_by_word[word]
    )


def _read_ocr_letters(directory: Path) -> Splits:
    """The ten published folds. A word is a `(letters, 128)` array of binary pixels."""
    rows = [line.split() for line in read_lines(directory / "letter.data.gz")]
    pixel_digits = "".join("".join(row[_OCR_FIRST_PIXEL_COLUMN:]) for row in rows).encode()
    pixels = np.frombuffer(pixel_digits, np.uint8).reshape(len(rows), -1) == ord("1")
    word_stops = [index + 1 for index, row in enumerate(rows) if row[_OCR_NEXT_ID_COLUMN] == "-1"]
    examples = []
    for start, stop in itertools.pairwise([0, *word_stops]):
        letters = [row[_OCR_LETTER_COLUMN] for row in rows[start:stop]]
        examples.append((rows[start][_OCR_FOLD_COLUMN], pixels[start:stop].astype(np.float32), letters))
    return _group_examples(examples)


def _read_protein_structure(directory: Path) -> Splits:
    """Labels each amino acid `h` (helix), `e` (sheet) or `_` (coil). A chain starts at `<>`, and may lack `<end>`."""
    examples = []
    for split_name in ("train", "test"):
        text = "\n".join(read_lines(directory / f"protein-secondary-structure.{split_name}"))
        for chain in text.split("<>"):
            if residues := re.findall(r"^(\w) (\w)", chain, re.MULTILINE):
                amino_acids, structures = map(list, zip(*residues, strict=True))
                examples.append((split_name, amino_acids, structures))
    return _group_examples(examples)


def _read_timit_sample(directory: Path) -> Splits:
    """Four folds of two men and two women each. A label is a list of `(start sample, end sample, phone)`.

    The SA sentences, which every speaker reads, are excluded.
    """
    files = _read_tar(directory / "timit_sample_flac.tar.gz")
    utterance_ids = [name.removesuffix(".flac") for name in files if name.endswith(".flac") and "/sa" not in name]
    examples = []
    for utterance_id in sorted(utterance_ids):
        dialect_region = int(utterance_id[2])  # An id has the form dr1-fvmh0/sx116.
        recording = read_audio(io.BytesIO(files[f"{utterance_id}.flac"]))
        phone_rows = map(str.split, files[f"{utterance_id}.phn"].decode().splitlines())
        phone_segments = [(int(start), int(end), phone) for start, end, phone in phone_rows]
        examples.append((str(dialect_region % _TIMIT_FOLD_COUNT), recording, phone_segments))
    return _group_examples(examples)


def _read_usps(directory: Path) -> Splits:
    """A row has the digit and then its pixels."""
    splits = {}
    for split_name in ("train", "test"):
        digit_rows = np.loadtxt(directory / f"zip.{split_name}.gz", np.float32)
        images = digit_rows[:, 1:].reshape(-1, _USPS_IMAGE_SIDE, _USPS_IMAGE_SIDE)
        splits[split_name] = Split(list(images), digit_rows[:, 0].astype(int).tolist())
    return splits


READERS: dict[str, Callable[[Path], Splits]] = {
    "an4": _read_an4,
    "atis": _read_atis,
    "bach_chords": _read_bach_chords,
    "commonvoice_lid": _read_commonvoice_lid,
    "conll2000": functools.partial(
        _read_column_files,
        file_by_split={"train": "train.txt.gz", "test": "test.txt.gz"},
        feature_columns=slice(0, 2),
        label_column=2,
    ),
    "cora_citations": _read_cora_citations,
    "cv3_eval": _read_cv3_eval,
    "fsdd": _read_fsdd,
    "har_sensors": _read_har_sensors,
    "japanese_vowels": _read_japanese_vowels,
    "mit_movie_eng": functools.partial(
        _read_column_files,
        file_by_split={"train": "train.bio.gz", "dev": "valid.bio.gz", "test": "test.bio.gz"},
        feature_columns=slice(1, 2),
        label_column=0,
    ),
    "mit_restaurant": functools.partial(
        _read_column_files,
        file_by_split={"train": "restauranttrain.bio.gz", "test": "restauranttest.bio.gz"},
        feature_columns=slice(1, 2),
        label_column=0,
    ),
    "mnist": _read_mnist,
    "nettalk": _read_nettalk,
    "ocr_letters": _read_ocr_letters,
    "protein_structure": _read_protein_structure,
    "timit_sample": _read_timit_sample,
    "ud_english_partut": functools.partial(
        _read_column_files,
        file_by_split={name: f"en_partut-ud-{name}.conllu.gz" for name in ("train", "dev", "test")},
        feature_columns=slice(1, 2),
        label_column=3,
    ),
    "usps": _read_usps,
}
