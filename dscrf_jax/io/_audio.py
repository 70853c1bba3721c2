"""Converts recordings to feature frames. A recording is an audio file, a waveform, or saved or in-memory frames."""

import contextlib
import os
import re
import struct
from collections.abc import Iterable, Iterator, Sized
from pathlib import Path
from typing import IO, Any, TypeGuard

import numpy as np
from numpy.typing import ArrayLike

from dscrf_jax._array_types import Float, Int
from dscrf_jax.errors import InputError, import_optional, locate_errors
from dscrf_jax.features import FrontEnd, Timeline, as_sample_array, intern
from dscrf_jax.io._audio_blocks import BLOCK_SECONDS, extract_block_frames
from dscrf_jax.io._audio_files import decode_audio, read_header_sample_rate, stream_audio
from dscrf_jax.io._numpy_files import read_npy
from dscrf_jax.serialization import PathLike

type FrameArray = Any  # A `(time, dim)` NumPy array, or whatever array-like object the caller passed as frames.

_KALDI_SPECIFIER_PATTERN = re.compile(r"(?P<path>.*\.ark):(?P<offset>\d+)(?:\[(?P<ranges>[^][]*)\])?", re.IGNORECASE)
_KALDI_RANGE_PATTERN = re.compile(r"(\d+):(\d+)")
_KALDI_ROW_TOLERANCE = 3  # Kaldi lets a row range exceed the matrix by this much, since segment times are rounded.


def read_audio(file: PathLike | IO[bytes]) -> tuple[Float[np.ndarray, "samples *channels"], int]:
    """Decodes a complete WAV, FLAC, MP3 or Ogg file.

    Args:
        file: A path, or a seekable binary file.

    Returns:
        The float32 samples, of shape `(samples,)` or `(samples, channels)`, and the sample rate in Hz.

    Raises:
        InputError: The file is unreadable, is truncated, or exceeds a size limit.
    """
    if not isinstance(file, str | os.PathLike):
        return decode_audio(file)
    with _open_recording(file) as binary_file:
        return decode_audio(binary_file)


def read_recording(recording: object, front_end: FrontEnd, dim: int | None = None) -> FrameArray:
    """Returns the frames of a recording on its original timeline, including any digital silence.

    Args:
        recording: As for `extract_frames`.
        front_end: Converts audio to frames.
        dim: The required dimension of the frames from a file, or None for any.

    Returns:
        The frames, of shape `(time, dim)`.

    Raises:
        InputError: The recording is unreadable, is silent, has another dimension, or exceeds a size limit.
    """
    frames, timeline = extract_frames(recording, front_end, dim)
    return frames if timeline is None else front_end.restore_frames(frames, timeline)


def extract_frames(
    recording: object, front_end: FrontEnd, dim: int | None = None, max_seconds: float | None = None
) -> tuple[FrameArray, Timeline | None]:
    """Returns the frames of a recording, without those of digital silence.

    Args:
        recording: Audio, as a path or as `(samples, rate)`. Or precomputed frames, which are returned unchanged: a
            `(time, dim)` array, the path of a `.npy` file, or a Kaldi specifier `feats.ark:offset[ranges]`.
        front_end: Converts audio to frames.
        dim: The required dimension of the frames from a file, or None for any.
        max_seconds: The limit on the duration of audio. The default is `limits.MAX_AUDIO_SECONDS`.

    Returns:
        The frames, of shape `(time, dim)`, and their timeline from `FrontEnd.extract_frames`. The timeline is None for
        precomputed frames.

    Raises:
        InputError: The recording is unreadable, is silent, has another dimension, or exceeds a size limit.
    """
    if isinstance(recording, str | os.PathLike):
        return _extract_file_frames(recording, front_end, dim, max_seconds)
    if _is_waveform(recording):
        samples, sample_rate = recording
        return front_end.extract_frames(as_sample_array(samples, sample_rate, max_seconds), sample_rate)
    if not isinstance(recording, Sized) or not len(recording):
        raise InputError("it has no frames")
    if getattr(recording, "ndim", 2) == 1:
        raise InputError("expected a (time, dim) array; pass a waveform with its rate, as (samples, rate)")
    return recording, None


def extract_frames_in_blocks(
    recording: object, front_end: FrontEnd, dim: int | None = None
) -> tuple[FrameArray, Timeline | None]:
    """Does the same as `extract_frames`, but holds only two minutes of an audio file in memory at a time.

    Args:
        recording: As for `extract_frames`.
        front_end: Converts audio to frames. It must have no deltas, gate or normalization, which span blocks.
        dim: The required dimension of the frames from a file, or None for any.

    Returns:
        The frames, of shape `(time, dim)`, and their timeline, which is None for precomputed frames.

    Raises:
        InputError: The recording is unreadable, is silent, has another dimension, or exceeds a size limit.
    """
    if not isinstance(recording, str | os.PathLike) or _is_frames_path(recording):
        return extract_frames(recording, front_end, dim)
    with _open_recording(recording) as file:
        sample_rate = read_header_sample_rate(file)
        sample_blocks = stream_audio(file, block_size=BLOCK_SECONDS * sample_rate)
        return extract_block_frames(sample_blocks, sample_rate, front_end)


def read_sample_rate(recording: object) -> int | None:
    """Returns the sample rate of a recording without decoding it.

    Args:
        recording: As for `extract_frames`.

    Returns:
        The rate in Hz, or None for precomputed frames.

    Raises:
        InputError: The file is unreadable, or the waveform is invalid.
    """
    if _is_waveform(recording):
        samples, sample_rate = recording
        as_sample_array(samples, sample_rate)  # Validates both.
        return int(sample_rate)
    if not isinstance(recording, str | os.PathLike) or _is_frames_path(recording):
        return None
    with _open_recording(recording) as file:
        return read_header_sample_rate(file)


def index_speakers(speakers: Iterable[object] | None, recording_count: int) -> Int[np.ndarray, " recordings"]:
    """Numbers the speakers in order of first appearance.

    Args:
        speakers: The name of each recording's speaker, or None for no names. Each missing name (None, NaN, pandas's NA
            or an empty string) is a separate speaker.
        recording_count: The number of recordings.

    Returns:
        The speaker index of each recording.

    Examples:
        >>> index_speakers(["bo", None, "bo", None], 4).tolist()
        [0, 1, 0, 2]
    """
    speaker_names = [None] * recording_count if speakers is None else speakers
    speaker_keys = [(index,) if _is_missing_name(name) else str(name) for index, name in enumerate(speaker_names)]
    _, speaker_indices = intern(speaker_keys)
    return speaker_indices.astype(int)


def _is_missing_name(speaker_name: object) -> bool:
    return not speaker_name if isinstance(speaker_name, str) else str(speaker_name) in ("None", "nan", "<NA>")


def _is_waveform(recording: object) -> TypeGuard[tuple[ArrayLike, int]]:
    """Returns whether the recording is a pair `(samples, rate)`."""
    if not isinstance(recording, tuple | list) or len(recording) != 2:
        return False
    samples, sample_rate = recording
    return isinstance(samples, Sized) and not isinstance(samples, str) and np.ndim(sample_rate) == 0


def _is_frames_path(path: PathLike) -> bool:
    """Returns whether the path names precomputed frames and not audio."""
    return Path(path).suffix.lower() == ".npy" or bool(_KALDI_SPECIFIER_PATTERN.fullmatch(str(path)))


@contextlib.contextmanager
def _open_recording(path: PathLike) -> Iterator[IO[bytes]]:
    """Opens the file or the Kaldi archive that `path` names. Errors in the block get `path` as their file."""
    kaldi_specifier = _KALDI_SPECIFIER_PATTERN.fullmatch(str(path))
    with locate_errors(file=path):
        if "\0" in str(path):
            raise InputError("the path contains a NUL character")
        try:
            with Path(kaldi_specifier["path"] if kaldi_specifier else path).open("rb") as file:
                yield file
        except OSError as error:
            raise InputError(error.strerror or str(error)) from None


def _extract_file_frames(
    path: PathLike, front_end: FrontEnd, dim: int | None, max_seconds: float | None
) -> tuple[np.ndarray, Timeline | None]:
    timeline = None
    with _open_recording(path) as file:
        if specifier := _KALDI_SPECIFIER_PATTERN.fullmatch(str(path)):
            frames = _slice_kaldi_matrix(_read_kaldi_matrix(file, int(specifier["offset"])), specifier["ranges"])
        elif _is_frames_path(path):
            frames = read_npy(file)
        else:
            samples, sample_rate = decode_audio(file, max_seconds)
            frames, timeline = front_end.extract_frames(samples, sample_rate)
        _check_frames(frames, dim)
    return frames, timeline


def _check_frames(frames: np.ndarray, dim: int | None) -> None:
    if frames.ndim != 2 or frames.dtype.kind not in "biuf" or not frames.size or dim not in (None, frames.shape[1]):
        raise InputError(f"expected (time, {dim or 'dim'}) frames of numbers, got {frames.dtype} {frames.shape}")
    if not np.isfinite(frames).all():
        raise InputError("some values are not finite")


def _read_kaldi_matrix(file: IO[bytes], offset: int) -> np.ndarray:
    """Avoids `kaldiio.load_mat`, which executes a name that ends in `|` and unpickles data."""
    try:
        file.seek(offset)
        return import_optional("kaldiio.matio", "speech").read_matrix_or_vector(file)
    except (AssertionError, ValueError, OverflowError, struct.error, MemoryError):
        raise InputError(f"no whole binary Kaldi matrix begins at offset {offset}") from None


def _slice_kaldi_matrix(matrix: np.ndarray, ranges: str | None) -> np.ndarray:
    """Applies the `rows` or `rows,columns` ranges of a Kaldi specifier."""
    if ranges is None or matrix.ndim != 2:
        return matrix
    row_range, comma, column_range = ranges.partition(",")
    row_slice = _parse_kaldi_range(row_range, "row", len(matrix), _KALDI_ROW_TOLERANCE)
    column_slice = _parse_kaldi_range(column_range if comma else ":", "column", matrix.shape[1], tolerance=0)
    return matrix[row_slice, column_slice].copy()


def _parse_kaldi_range(range_text: str, axis_name: str, axis_length: int, tolerance: int) -> slice:
    """Parses `first:last`, which includes both bounds, or `:` for the entire axis."""
    if range_text == ":":
        return slice(None)
    if match := _KALDI_RANGE_PATTERN.fullmatch(range_text):
        start = int(match[1])
        stop = int(match[2]) + 1
        if start < min(stop, axis_length) and stop <= axis_length + tolerance:
            return slice(start, stop)
    raise InputError(
        f"the {axis_name} range must be ':' or 'first:last' within 0:{axis_length - 1}, got {range_text!r}"
    )
