"""Reads recordings into feature frames, and groups them by speaker."""

import dataclasses
import itertools
from collections.abc import Callable, Hashable, Sequence

import numpy as np
from jaxtyping import Float, Int

from dscrf_jax import batching, io, limits
from dscrf_jax.errors import InputError
from dscrf_jax.features import FrontEnd, Timeline, read_vectors
from dscrf_jax.serialization import PathLike

FrameMatrix = Float[np.ndarray, "time dim"]

# An audio file, a `.npy` file or a Kaldi archive offset; samples with their rate; or precomputed features.
type Recording = PathLike | tuple[np.typing.ArrayLike, int] | np.typing.ArrayLike
type Speakers = Sequence[Hashable] | None
type Indices = Sequence[int] | Int[np.ndarray, " _indices"]

FRAMES_PER_SECOND = 100

_NARROWBAND_RATE_HZ = 8000
_WIDEBAND_RATE_HZ = 16_000
_RETAINED_PAUSE_SECONDS = 0.05  # Three frames, which is the minimum duration of the silence model.
_GAP_EDGE_FRAMES = 10
_SPEECH_ENERGY_RANGE = 1.5 * np.log(10)  # 15 dB, in natural log energy.
_MAX_UTTERANCE_SECONDS = (limits.MAX_UTTERANCE_FRAMES + 3) / FRAMES_PER_SECOND


@dataclasses.dataclass(frozen=True)
class Utterances:
    """The feature frames of some utterances.

    Attributes:
        frames: An array of shape `(time, dim)` for each utterance.
        speaker_ids: The speaker of each utterance.
    """

    frames: list[FrameMatrix]
    speaker_ids: Int[np.ndarray, " utterances"]

    def __len__(self) -> int:
        return len(self.frames)

    def __add__(self, other: "Utterances") -> "Utterances":
        """Concatenates two sets, and treats the speakers of `other` as new speakers."""
        first_new_speaker_id = self.speaker_ids.max(initial=-1) + 1
        return Utterances(self.frames + other.frames, np.r_[self.speaker_ids, other.speaker_ids + first_new_speaker_id])

    @property
    def lengths(self) -> Int[np.ndarray, " utterances"]:
        """The frame count of each utterance."""
        return np.array(list(map(len, self.frames)), int)

    def select(self, indices: Indices) -> "Utterances":
        """Returns the utterances at `indices`."""
        return Utterances([self.frames[index] for index in indices], self.speaker_ids[np.asarray(indices, int)])

    def split_into_segments(self, max_length: int) -> "Utterances":
        """Splits each utterance into nearly equal segments of at most `max_length` frames."""
        segments = [np.array_split(frames, batching.ceil_div(len(frames), max_length)) for frames in self.frames]
        return Utterances(list(itertools.chain(*segments)), np.repeat(self.speaker_ids, list(map(len, segments))))

    def join_segments(self, original_utterances: "Utterances") -> "Utterances":
        """Inverts `original_utterances.split_into_segments`."""
        if len(self) == len(original_utterances):
            return self
        return Utterances(
            batching.split_sequences(np.concatenate(self.frames), original_utterances.lengths),
            original_utterances.speaker_ids,
        )

    def group_by_speaker(self) -> dict[int, Int[np.ndarray, " _indices"]]:
        """Returns the utterance indices of each speaker id, in ascending order of id."""
        if not len(self):
            return {}
        utterance_order = np.argsort(self.speaker_ids, kind="stable")
        index_groups = np.split(utterance_order, np.flatnonzero(np.diff(self.speaker_ids[utterance_order])) + 1)
        return {int(self.speaker_ids[indices[0]]): indices for indices in index_groups}

    def map_speakers(self, transform: Callable[[int, list[FrameMatrix]], Sequence[FrameMatrix]]) -> "Utterances":
        """Replaces each speaker's frames by `transform(speaker_id, frames)`, in float32."""
        frames = list(self.frames)
        for speaker_id, indices in self.group_by_speaker().items():
            for index, new_frames in zip(indices, transform(speaker_id, self.select(indices).frames), strict=True):
                frames[index] = new_frames.astype(np.float32, copy=False)
        return Utterances(frames, self.speaker_ids)


def choose_front_end(recordings: Sequence[Recording]) -> FrontEnd | None:
    """Returns an MFCC front end at the highest rate that all the audio supports, or None for precomputed features."""
    sample_rates = io.read_items(io.read_sample_rate, recordings, "utterance")
    audio_rates = [rate for rate in sample_rates if rate is not None]
    if not audio_rates:
        return None
    if len(audio_rates) < len(sample_rates):
        is_audio = [rate is not None for rate in sample_rates]
        raise InputError(
            f"got {_describe_input(not is_audio[0])}, but the first recording is {_describe_input(is_audio[0])}; "
            "all recordings must be of one kind",
            sequence_index=is_audio.index(not is_audio[0]),
            unit="utterance",
        )
    rate = _WIDEBAND_RATE_HZ if min(audio_rates) >= _WIDEBAND_RATE_HZ else _NARROWBAND_RATE_HZ
    return FrontEnd(rate=rate, deltas=0, gate=None, normalise=False)


def read_utterances(
    recordings: Sequence[Recording],
    speakers: Speakers,
    front_end: FrontEnd | None,
    feature_dim: int | None,
    allow_long: bool = False,
) -> tuple[Utterances, list[Timeline | None]]:
    """Reads recordings as frames.

    Args:
        recordings: The recordings.
        speakers: The speaker of each. A recording without one is treated as a separate speaker.
        front_end: The front end for audio, or None if the recordings must be precomputed features.
        feature_dim: The required width of a frame. None means that of the first recording.
        allow_long: Whether a recording may exceed `limits.MAX_UTTERANCE_FRAMES`, because it will be segmented.

    Returns:
        The utterances, and for each audio recording the timeline of the digital silence that was removed.
    """
    if isinstance(recordings, str):
        raise InputError(f"X must be a list of recordings, got the string {recordings!r:.80}")
    if speakers is not None and len(speakers) != len(recordings):
        raise InputError(
            f"speakers must have a name or None for each of the {len(recordings)} recordings, got {len(speakers)} items"
        )

    def read_recording(recording: Recording) -> tuple[FrameMatrix, Timeline | None]:
        nonlocal feature_dim
        _check_sample_rate(io.read_sample_rate(recording), front_end)
        if allow_long:
            frames, timeline = io.extract_frames_in_blocks(recording, front_end or FrontEnd(), feature_dim)
        else:
            frames, timeline = io.extract_frames(
                recording, front_end or FrontEnd(), feature_dim, _MAX_UTTERANCE_SECONDS
            )
        frames = read_vectors(frames, feature_dim)
        if not allow_long and len(frames) > limits.MAX_UTTERANCE_FRAMES:
            raise InputError(
                f"the recording has {len(frames):,} frames; the limit is {limits.MAX_UTTERANCE_FRAMES:,}, so split it"
            )
        feature_dim = frames.shape[1]
        return frames.astype(np.float32, copy=False), timeline

    frames_and_timelines = io.read_items(read_recording, recordings, "utterance")
    utterances = Utterances(
        [frames for frames, _ in frames_and_timelines], io.index_speakers(speakers, len(recordings))
    )
    return utterances, [timeline for _, timeline in frames_and_timelines]


def read_training_utterances(
    recordings: Sequence[Recording], speakers: Speakers, front_end: FrontEnd | None, allow_long: bool = False
) -> tuple[Utterances, FrontEnd | None]:
    """Reads the training set, and returns it with the front end that was finally used.

    In synthesized or noise-gated speech, all pauses are digital silence. Removing it would leave no frames on which to
    train the silence model, so if most recordings are like that, the front end retains a part of each pause.
    """
    utterances, timelines = read_utterances(recordings, speakers, front_end, None, allow_long)
    if front_end is None:
        return utterances, None
    gated_recording_count = sum(map(_has_digital_pauses, utterances.frames, timelines))
    if gated_recording_count > len(utterances) / 2:
        front_end = dataclasses.replace(front_end, pause_seconds=_RETAINED_PAUSE_SECONDS)
        utterances, _ = read_utterances(recordings, speakers, front_end, None, allow_long)
    return utterances, front_end


def _describe_input(is_audio: bool) -> str:
    return "audio" if is_audio else "precomputed features"


def _check_sample_rate(rate: int | None, front_end: FrontEnd | None) -> None:
    """Checks that a recording suits the model. Both arguments are None for precomputed features."""
    if (rate is None) != (front_end is None):
        raise InputError(
            f"the model takes {_describe_input(front_end is not None)}, as in training; "
            f"got {_describe_input(rate is not None)}"
        )
    if rate and front_end and front_end.rate > max(rate, _NARROWBAND_RATE_HZ):
        raise InputError(f"sample rate is {rate} Hz; the model requires at least {front_end.rate} Hz")


def _has_digital_pauses(frames: FrameMatrix, timeline: Timeline | None) -> bool:
    """Returns whether most edges of the removed gaps border on speech and not on a natural pause.

    Speech is found by an energy-based VAD: a frame is speech if it is within 15 dB of the 95th percentile.
    """
    if timeline is None or not timeline.has_gaps:
        return False
    log_energies = frames[:, 0]
    is_speech = log_energies >= np.quantile(log_energies, 0.95) - _SPEECH_ENERGY_RANGE
    start_frames = np.round(FRAMES_PER_SECOND * timeline.to_compact_times(timeline.segments[:, 0])).astype(int)
    edge_is_speech = []
    for (start, end), speech_mask in zip(timeline.segments, np.split(is_speech, start_frames[1:]), strict=True):
        if start > 0:
            edge_is_speech.append(speech_mask[:_GAP_EDGE_FRAMES].any())
        if end < timeline.duration:
            edge_is_speech.append(speech_mask[-_GAP_EDGE_FRAMES:].any())
    return bool(np.mean(edge_is_speech) > 0.5)
