"""The data of `experiments.train` and `experiments.evaluate`: a named data set or the user's own files."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Int

from dscrf_jax import io
from dscrf_jax.io import datasets
from dscrf_jax.io.datasets import Split

_MANIFEST_SUFFIXES = (".csv", ".tsv")


def load_training_data(flag_values: Mapping[str, Any]) -> tuple[Split, Int[np.ndarray, " sequences"]]:
    """Returns the training data that the flags select, and each sequence's group: its speaker in a manifest."""
    if bool(flag_values["dataset"]) == bool(flag_values["train_file"]):
        raise SystemExit("exactly one of --dataset and --train_file is required")
    if sum(bool(flag_values[name]) for name in ("test_fold", "test_dataset", "test_file")) > 1:
        raise SystemExit("at most one of --test_fold, --test_dataset and --test_file may be set")
    if flag_values["dataset"] and flag_values["dataset"] == flag_values["test_dataset"]:
        raise SystemExit("--test_dataset equals --dataset; leave it out to test on a split that is not trained on")
    if flag_values["train_file"]:
        if flag_values["test_fold"]:
            raise SystemExit("--test_fold needs --dataset; with --train_file, use --test_file")
        split, speakers = _read_file(flag_values["train_file"])
        return split, io.index_speakers(speakers, len(split))
    splits = datasets.load(flag_values["dataset"])
    if "train" in splits:
        if flag_values["test_fold"]:
            raise SystemExit(f"--test_fold: {flag_values['dataset']} has a test split, and no folds")
        split = splits["train"]
    elif flag_values["test_dataset"] or flag_values["test_file"]:
        split = sum(splits.values(), Split([], []))
    else:
        split, _ = datasets.leave_out(splits, _get_test_fold(flag_values, splits))
    return split, np.arange(len(split))


def _get_test_fold(flag_values: Mapping[str, Any], splits: datasets.Splits) -> str:
    fold_name = flag_values["test_fold"] or next(iter(splits))
    if fold_name not in splits:
        raise SystemExit(f"--test_fold: unknown name {fold_name!r}; the valid names are {', '.join(map(repr, splits))}")
    return fold_name


def load_test_split(flag_values: Mapping[str, Any]) -> Split:
    """Returns the test data that the flags of `experiments.train` select."""
    if flag_values["test_file"]:
        return _read_file(flag_values["test_file"])[0]
    if not flag_values["test_dataset"] and not flag_values["dataset"]:
        raise SystemExit("this run was trained on --train_file without test data; pass --test_file")
    splits = datasets.load(flag_values["test_dataset"] or flag_values["dataset"])
    if "test" in splits:
        return splits["test"]
    if flag_values["test_dataset"]:
        return sum(splits.values(), Split([], []))
    return datasets.leave_out(splits, _get_test_fold(flag_values, splits))[1]


def _read_file(path: str) -> tuple[Split, list[Any] | None]:
    """Reads dense frames from `.npz`, a manifest of recordings, or a corpus of tokens. A manifest has speakers."""
    suffix = Path(path).suffix.lower()
    if suffix == ".npz":
        frame_arrays, frame_labels = io.read_frames(path)
        if frame_labels is None:
            raise SystemExit(f"{path} has no array named labels")
        return Split(frame_arrays, frame_labels), None
    if suffix in _MANIFEST_SUFFIXES:
        entries = io.read_manifest(path)
        return Split([entry.path for entry in entries], [entry.label for entry in entries]), [
            entry.speaker for entry in entries
        ]
    sequences, labels, _ = io.read_corpus(path)
    return Split(sequences, labels), None
