"""The benchmarks' data at any multiple of its usual size. Further copies are perturbed, as more real data would be."""

import collections
import itertools
import math
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from dscrf_jax.io import datasets

SCALES = {"small": 0.1, "usual": 1.0, "large": 10.0}
CAPPED_ITERATIONS = 10  # At the large size, where the peer would take most of an hour to converge.

_MAX_RARE_WORD_COUNT = 3
_PIXEL_FLIP_RATE = 0.02


def get_template_path() -> Path:
    return datasets.folder("crfpp_examples") / "chunking/template"


def generate_chunking_sentences(corpus_scale: float) -> Iterator[tuple[list[list[str]], list[str]]]:
    """Yields CoNLL-2000's training sentences with their labels. Each further copy respells the rare words."""
    train_split = datasets.load("conll2000")["train"]
    word_counts = collections.Counter(word for sentence in train_split.X for word, _ in sentence)

    def respell_word(word: str, copy_index: int) -> str:
        return f"{word}{copy_index}" if copy_index and word_counts[word] <= _MAX_RARE_WORD_COUNT else word

    examples = (
        ([[respell_word(word, copy_index), tag] for word, tag in sentence], labels)
        for copy_index in itertools.count()
        for sentence, labels in zip(train_split.X, train_split.y, strict=True)
    )
    return itertools.islice(examples, math.ceil(corpus_scale * len(train_split.X)))


def write_column_file(examples: Iterable[tuple[list[list[str]], list[str]]], path: Path) -> Path:
    """Writes sentences with their labels in the last column, unless the file exists."""
    if not path.exists():
        with path.open("w", encoding="utf-8") as file:
            for sentence, labels in examples:
                file.writelines(f"{' '.join(token)} {label}\n" for token, label in zip(sentence, labels, strict=True))
                file.write("\n")
    return path


def write_chunking_file(corpus_scale: float, directory: Path) -> Path:
    """Writes the sentences of `generate_chunking_sentences`."""
    return write_column_file(generate_chunking_sentences(corpus_scale), directory / f"chunking-{corpus_scale:g}.txt")


def write_movie_file(directory: Path) -> Path:
    """Writes the training sentences of `mit_movie_eng`, on which no optimizer was tuned."""
    train_split = datasets.load("mit_movie_eng")["train"]
    return write_column_file(zip(train_split.X, train_split.y, strict=True), directory / "movies.txt")


def write_word_template(directory: Path) -> Path:
    """Writes a template of the words and word pairs within two tokens."""
    lines = [f"Uword{offset}:%x[{offset},0]" for offset in range(-2, 3)]
    lines += [f"Upair{offset}:%x[{offset},0]/%x[{offset + 1},0]" for offset in range(-2, 2)]
    path = directory / "word-template"
    path.write_text("\n".join([*lines, "B", ""]))
    return path


def sample_ocr_words(corpus_scale: float) -> tuple[list[np.ndarray], list[list[str]]]:
    """Returns the OCR words of folds 1 to 9 in random order. Each further copy has 2% of its pixels flipped."""
    train_split, _ = datasets.leave_out(datasets.load("ocr_letters"), "0")
    rng = np.random.default_rng(0)
    word_indices = np.resize(rng.permutation(len(train_split.X)), math.ceil(corpus_scale * len(train_split.X)))
    word_images = []
    for position, word_index in enumerate(word_indices):
        flip_rate = _PIXEL_FLIP_RATE if position >= len(train_split.X) else 0
        is_flipped = rng.random(train_split.X[word_index].shape) < flip_rate
        word_images.append((train_split.X[word_index] != is_flipped).astype(np.float32))
    return word_images, [train_split.y[word_index] for word_index in word_indices]
