"""Prepares the arguments of a tagger's `fit`: groups and development data."""

import dataclasses
import os
from collections.abc import Hashable, Iterable, Mapping, Sequence, Set

import numpy as np
from jaxtyping import Int

from dscrf_jax import io, metrics, training
from dscrf_jax.errors import InputError, locate_errors
from dscrf_jax.features import Frames
from dscrf_jax.labels import encoding
from dscrf_jax.labels.encoding import LabelSequences
from dscrf_jax.prediction import check_columns
from dscrf_jax.training import Corpus, RawSequence


@dataclasses.dataclass(frozen=True)
class AuxiliaryFitData:
    """The raw sequences of a `fit` call that can only be encoded after the scaling of the features is fitted.

    Attributes:
        groups: The group index of each training sequence, numbered in order of first appearance, or None.
    """

    X: list[RawSequence]
    X_dev: list[RawSequence] | None
    y_dev: LabelSequences | None
    X_unlabeled: Sequence[RawSequence] | None
    groups: Int[np.ndarray, " sequences"] | None = None

    def encode_dev(self, corpus: Corpus, warn_if_dropped: bool = False) -> Corpus | None:
        """Validates the development data, and encodes the sequences that satisfy the constraints, if there are any."""
        if self.X_dev is None or self.y_dev is None:
            return None
        with locate_errors(dataset="X_dev"):
            frames = corpus.pipeline.encode(self.X_dev)
            check_columns(corpus.pipeline, corpus.states, self.X_dev, frames)
            encoding.check_aligned(self.X_dev, self.y_dev)
            label_sequences = metrics.match_spelling(map(encoding.to_list, self.y_dev), corpus.states)
            raw_labels = encoding.concatenate_labels(label_sequences)
        return training.build_dev_corpus(corpus, frames, raw_labels, warn_if_dropped)

    def encode_pretraining_frames(self, corpus: Corpus) -> Frames | None:
        """Encodes the labeled and the unlabeled sequences together. Returns None without unlabeled ones."""
        if self.X_unlabeled is None:
            return None
        return corpus.pipeline.encode([*self.X, *self.X_unlabeled])


def check_scratch_argument(scratch: object) -> None:
    """Rejects a call of `fit_stream` with the arguments of `fit`."""
    if not isinstance(scratch, str | os.PathLike | None):
        raise InputError("fit_stream takes pairs and a scratch directory; for X and y, pass zip(X, y)")


def index_groups(groups: Iterable[Hashable], sequence_count: int) -> Int[np.ndarray, " sequences"]:
    """Validates the `groups` argument of `fit`, and numbers the groups in order of first appearance."""
    requirement = f"groups needs one hashable value for each of the {sequence_count:,} training sequences"
    group_names = encoding.to_list(groups)
    if isinstance(group_names, str | bytes | Mapping | Set) or not isinstance(group_names, Iterable):
        raise InputError(f"{requirement}, got {groups!r:.80}")
    group_names = list(group_names)
    if len(group_names) != sequence_count:
        raise InputError(f"{requirement}, got {len(group_names):,} values")
    for index, group_name in enumerate(group_names):
        if not isinstance(group_name, Hashable):
            raise InputError(f"{requirement}, but groups[{index}] is {group_name!r:.80}")
    return io.index_speakers(group_names, sequence_count)
