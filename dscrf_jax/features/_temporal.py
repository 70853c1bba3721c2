"""Features that tell a frame's position and context, so that a model that averages over frames can see their order."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from dscrf_jax import batching
from dscrf_jax._array_types import Float, Int
from dscrf_jax.features._frames import Frames
from dscrf_jax.serialization import saved_as

Matrix = Float[np.ndarray, "frames dim"]

_TIME_FEATURE_COUNT = 2
_MIN_STANDARD_DEVIATION = 0.05  # The input is standardized. Smaller differences are not amplified to variance 1.
_MAX_SAMPLE_SEQUENCES = 500
_MAX_SAMPLE_SEQUENCE_FRAMES = 1000
_MIN_DEVIATION_RATIO = 0.05  # Of a column's standard deviation within sequences to the largest one.
_MAX_CONSTANT_DEVIATION = 1e-5
_SMOOTHNESS_LAG = 2


@saved_as("TemporalFeatures")
@dataclasses.dataclass(frozen=True)
class TemporalFeatures:
    """Appends context differences and relative time to scaled dense frames.

    A context difference is the mean of a column over the next or the previous `span` frames, minus its current value.
    Relative time is `cos(pi k u)` for `k` of 1 and 2, where `u` goes from 0 to 1 over the sequence.

    Attributes:
        columns: The indices of the features that get context differences.
        spans: The numbers of frames that are averaged.
        scales: The divisor of each context difference. They are ordered by span, then direction, then column.
        time_amplitude: The factor of the relative time features. With 0 they are omitted.
    """

    columns: list[int]
    spans: list[int]
    scales: list[float]
    time_amplitude: float

    def __call__(self, frames: Frames, max_length: int | None = None) -> Frames:
        """Appends the features.

        Args:
            frames: Scaled dense frames.
            max_length: If set, a longer sequence keeps at most this many evenly spaced frames. Their features are still
                computed from the whole sequence.

        Returns:
            The frames with `feature_count` more dense features.
        """
        assert frames.dense is not None
        input_dim = frames.dense.shape[1]
        time_start = input_dim + len(self.scales)
        scales = np.array(self.scales)
        frequencies = np.pi * np.arange(1, _TIME_FEATURE_COUNT + 1)
        strides = _choose_strides(frames.lengths, max_length)
        lengths = -(-frames.lengths // strides)
        dense = np.empty((lengths.sum(), input_dim + self.feature_count), frames.dense.dtype)
        sequences = batching.split_sequences(frames.dense, frames.lengths)
        outputs = batching.split_sequences(dense, lengths)  # Each is a view of `dense`.
        for sequence, output, stride in zip(sequences, outputs, strides.tolist(), strict=True):
            output[:, :input_dim] = sequence[::stride]
            if self.spans and len(sequence):
                differences = compute_context_differences(sequence[:, self.columns], self.spans, stride)
                output[:, input_dim:time_start] = differences / scales
            if self.time_amplitude:
                relative_times = np.arange(0.5, len(sequence), stride) / len(sequence)
                output[:, time_start:] = self.time_amplitude * np.cos(np.outer(relative_times, frequencies))
        return dataclasses.replace(frames, lengths=lengths, dense=dense)

    @property
    def feature_count(self) -> int:
        """The number of appended features."""
        return len(self.scales) + (_TIME_FEATURE_COUNT if self.time_amplitude else 0)

    def get_feature_names(self, input_names: Sequence[str]) -> list[str]:
        """Names the appended features.

        Args:
            input_names: The name of each scaled input feature.

        Returns:
            Names such as `"x[0] over the next 3"` and `"relative time 1"`.
        """
        context_names = [
            f"{input_names[column]} over the {direction} {span}"
            for span in self.spans
            for direction in ("next", "previous")
            for column in self.columns
        ]
        time_feature_count = self.feature_count - len(context_names)
        return context_names + [f"relative time {index + 1}" for index in range(time_feature_count)]


def fit_temporal_features(
    frames: Frames, spans: Sequence[int], max_columns: int, time_variance_ratio: float
) -> TemporalFeatures:
    """Selects the columns that get context differences, and scales the new features.

    Args:
        frames: Standardized dense training frames.
        spans: The spans of the context differences. It may be empty.
        max_columns: If there are more features, those with the highest autocorrelation are selected. A feature that is
            almost constant within each sequence is never selected.
        time_variance_ratio: The variance of the relative time features, as a fraction of that of all the others.

    Returns:
        The transform, which gives each context difference a variance of about 1.
    """
    assert frames.dense is not None
    sequences = [sequence for sequence in batching.split_sequences(frames.dense, frames.lengths) if len(sequence)]
    sequences = sequences[:: 1 + len(sequences) // _MAX_SAMPLE_SEQUENCES]
    columns = _select_context_columns(sequences, max_columns) if spans else []
    scales = []
    if columns:
        strides = _choose_strides(np.array(list(map(len, sequences))), _MAX_SAMPLE_SEQUENCE_FRAMES)
        differences = [
            compute_context_differences(sequence[:, columns], spans, stride)
            for sequence, stride in zip(sequences, strides.tolist(), strict=True)
        ]
        scales = np.maximum(np.concatenate(differences).std(0, dtype=float), _MIN_STANDARD_DEVIATION).tolist()
    time_variance = time_variance_ratio * (frames.dense.shape[1] + len(scales)) / _TIME_FEATURE_COUNT
    return TemporalFeatures(columns, list(spans) if columns else [], scales, time_amplitude=(2 * time_variance) ** 0.5)


def _select_context_columns(sequences: Sequence[np.ndarray], max_columns: int) -> list[int]:
    """Returns the columns with the highest autocovariance, among those that vary within sequences."""
    autocovariances = np.zeros(sequences[0].shape[1])
    squared_deviations = np.zeros_like(autocovariances)
    for sequence in sequences:
        autocovariances += (sequence[_SMOOTHNESS_LAG:] * sequence[:-_SMOOTHNESS_LAG]).sum(0, dtype=float)
        squared_deviations += len(sequence) * sequence.var(0, dtype=float)
    deviations = np.sqrt(squared_deviations / sum(map(len, sequences)))
    is_varying = deviations > max(_MIN_DEVIATION_RATIO * deviations.max(), _MAX_CONSTANT_DEVIATION)
    ranked_columns = np.argsort(-autocovariances, kind="stable")
    return sorted(ranked_columns[is_varying[ranked_columns]][:max_columns].tolist())


def _choose_strides(lengths: Int[np.ndarray, " sequences"], max_length: int | None) -> Int[np.ndarray, " sequences"]:
    """Returns the smallest stride with which each sequence has at most `max_length` frames."""
    return np.ones_like(lengths) if max_length is None else np.maximum(-(-lengths // max_length), 1)


def compute_context_differences(
    frames: Matrix, spans: Sequence[int], stride: int = 1
) -> Float[np.ndarray, "strided_frames context_dim"]:
    """Subtracts each frame from the means of the next and of the previous `span` frames, for each span.

    The result has a row for each of `frames[::stride]`. The first and last frames are repeated. The cost does not
    depend on the spans.
    """
    margin = max(spans)
    padded_frames = frames.take(np.arange(-margin - 1, len(frames) + margin), 0, mode="clip")
    cumulative_sums = padded_frames.cumsum(0, dtype=float)

    def get_sums_through(offset: int) -> np.ndarray:
        """Returns the cumulative sum up to and including frame `t + offset`, for each `t`."""
        return cumulative_sums[margin + 1 + offset :][: len(frames) : stride]

    differences = []
    for span in spans:
        differences.append((get_sums_through(span) - get_sums_through(0)) / span - frames[::stride])
        differences.append((get_sums_through(-1) - get_sums_through(-1 - span)) / span - frames[::stride])
    return np.concatenate(differences, 1, dtype=frames.dtype)
