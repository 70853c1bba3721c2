"""Decodes complete audio files with libsndfile.

libsndfile returns part of a file without an error if the file is truncated, if its header has no length, or if it
holds several streams. This module therefore lists and measures the streams first, and then decodes each to its end.
"""

import collections
import contextlib
import dataclasses
import os
import re
import struct
from collections.abc import Iterable, Iterator
from typing import IO, TYPE_CHECKING, NamedTuple

import numpy as np

from dscrf_jax import limits
from dscrf_jax._array_types import Float
from dscrf_jax.errors import DataWarning, InputError, import_optional, warn
from dscrf_jax.features import check_audio_size

if TYPE_CHECKING:
    from soundfile import SoundFile

_UNKNOWN_SAMPLE_COUNT = 2**63 - 1
_SAMPLES_PER_BLOCK = 2**20
_BYTES_PER_SAMPLE = 12  # The float32 samples and the front end's copies.
_MAX_TRAILING_BYTES = 1024
_SIZE_FIELD_BYTES = 4
_MAX_HEADER_BYTES = 64
_SCAN_CHUNK_BYTES = 2**22
_SIZE_MISMATCH_LOG_PATTERN = re.compile(
    r"(?:SSND|Data Size|Riff size|riff) *: (?P<declared>\d+) \(should be (?P<available>\d+)\)"
)

_MIN_PLACEHOLDER_SIZE = 0x7FFF0000  # Programs that write a WAV to a pipe declare about 2 or 4 GB of data.
_WAV_CHUNK_OR_TAG_PATTERN = re.compile(rb"\0?([A-Za-z_][\w ]{3}|ID3|TAG)")
_FLAC_HEADER_PATTERN = re.compile(rb"fLaC[\0\x80]\0\0\x22")
_FLAC_LENGTH_OFFSET = 22
_MP3_XING_FRAME_PATTERN = re.compile(rb"\xff[\xe2-\xfb].{2,4}\0{7,32}(Xing|Info)", re.DOTALL)
_MP3_PREFIX_SIZE_FACTOR = 1.02
_ID3V1_TAG_BYTES = 128
_OGG_PAGE_HEADER = struct.Struct("<4sxB20xB")
_OGG_FIRST_PAGE_FLAG = 2
_OGG_LAST_PAGE_FLAG = 4


@dataclasses.dataclass
class _ByteRangeStream:
    """A byte range of a file, with the file interface that libsndfile needs.

    Attributes:
        file: The underlying file.
        start: The offset of the first byte.
        stop: The offset after the last byte.
        hides_size: Whether to report a size of 0 once reading has begun. The MP3 decoder then counts the frames;
            otherwise it estimates the length from the bit rate of the first frame, and libsndfile stops there.
        size_field_offset: The offset in `file` of a 4-byte length field that is to be read as its maximum value.
        position: The read position, relative to `start`.
        has_been_read: Whether `read` was called since the stream was last opened.
    """

    file: IO[bytes]
    start: int
    stop: int
    hides_size: bool = False
    size_field_offset: int | None = None
    position: int = 0
    has_been_read: bool = False

    def tell(self) -> int:
        return self.position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        is_size_hidden = self.hides_size and self.has_been_read and offset == 0
        reported_size = 0 if is_size_hidden else self.stop - self.start
        origin_offset = {os.SEEK_SET: 0, os.SEEK_CUR: self.position, os.SEEK_END: reported_size}[whence]
        self.position = max(origin_offset + offset, 0)
        return self.position

    def read(self, size: int) -> bytes:
        file_offset = self.start + self.position
        self.file.seek(file_offset)
        chunk = self.file.read(min(size, max(self.stop - file_offset, 0)))
        self.position += len(chunk)
        self.has_been_read = True
        if self.size_field_offset is None:
            return chunk
        field_offset = self.size_field_offset - file_offset
        field_start = min(max(field_offset, 0), len(chunk))
        field_stop = min(max(field_offset + _SIZE_FIELD_BYTES, 0), len(chunk))
        return chunk[:field_start] + b"\xff" * (field_stop - field_start) + chunk[field_stop:]

    def readinto(self, buffer: memoryview) -> int:
        chunk = self.read(len(buffer))
        buffer[: len(chunk)] = chunk
        return len(chunk)


class _AudioHeader(NamedTuple):
    container_format: str
    sample_rate: int
    channel_count: int
    sample_count: int


def decode_audio(
    file: IO[bytes], max_seconds: float | None = None
) -> tuple[Float[np.ndarray, "samples *channels"], int]:
    """Decodes every stream of an audio file.

    Args:
        file: A seekable binary file.
        max_seconds: The limit on the duration. The default is `limits.MAX_AUDIO_SECONDS`.

    Returns:
        The float32 samples, of shape `(samples,)` or `(samples, channels)`, and the sample rate in Hz.

    Raises:
        InputError: The file is not audio, is truncated, mixes formats, or exceeds a size limit.
    """
    sample_blocks = []
    decoded_value_count = 0
    for block in stream_audio(file, max_seconds):
        decoded_value_count += block.size
        _check_memory(decoded_value_count)
        sample_blocks.append(block)
    samples = sample_blocks[0] if len(sample_blocks) == 1 else np.concatenate(sample_blocks)
    return samples, read_header_sample_rate(file)


def stream_audio(
    file: IO[bytes], max_seconds: float | None = None, block_size: int | None = None
) -> Iterator[Float[np.ndarray, "_samples *channels"]]:
    """Yields the samples of `decode_audio` in blocks of `block_size`. None means as few blocks as possible."""
    file_stream = _wrap_file(file)
    header = _read_header(file_stream)
    _check_declared_length(file_stream, header, max_seconds)
    declared_sample_count = 0

    def measure_stream(stream: _ByteRangeStream) -> _ByteRangeStream:
        """Checks the total declared length, so that a file over the limit is rejected before it is decoded."""
        nonlocal declared_sample_count
        declared_sample_count += _count_declared_samples(stream, header)
        check_audio_size(declared_sample_count, header.channel_count, header.sample_rate, max_seconds)
        return stream

    pending_streams = collections.deque(map(measure_stream, _list_streams(file_stream, header.container_format)))
    decoded_sample_count = 0
    while pending_streams:
        stream = pending_streams.popleft()
        for block in _decode_blocks(stream, block_size):
            decoded_sample_count += len(block)
            check_audio_size(decoded_sample_count, header.channel_count, header.sample_rate, max_seconds)
            yield block
        if header.container_format == "MP3" and (unread_stream := _find_unread_mp3_stream(stream)):
            pending_streams.appendleft(measure_stream(unread_stream))


def read_header_sample_rate(file: IO[bytes]) -> int:
    """Returns the sample rate in the header of a seekable audio file."""
    with _open_decoder(_wrap_file(file)) as decoder:
        return decoder.samplerate


def _wrap_file(file: IO[bytes]) -> _ByteRangeStream:
    return _ByteRangeStream(file, 0, file.seek(0, os.SEEK_END))


@contextlib.contextmanager
def _open_decoder(stream: _ByteRangeStream) -> Iterator["SoundFile"]:
    """Opens the stream from its start, and converts libsndfile's errors to `InputError`."""
    soundfile = import_optional("soundfile", "audio")
    stream.position = 0
    stream.has_been_read = False
    cause = "not readable as audio"
    try:
        with soundfile.SoundFile(stream) as decoder:
            # soundfile seeks after every read of a seekable file, which fails at the end of a FLAC of unknown length.
            decoder.seekable = lambda: False
            cause = "truncated or damaged"
            yield decoder
    except soundfile.LibsndfileError as error:
        raise InputError(f"{cause}: {error.error_string}") from None


def _read_header(file_stream: _ByteRangeStream) -> _AudioHeader:
    """Reads the format, and rejects a file whose data libsndfile logs as shorter than declared."""
    with _open_decoder(file_stream) as decoder:
        check_audio_size(0, decoder.channels, decoder.samplerate)
        size_mismatch = _SIZE_MISMATCH_LOG_PATTERN.search(decoder.extra_info)
        if size_mismatch and int(size_mismatch["declared"]) < _MIN_PLACEHOLDER_SIZE:
            _check_data_size(int(size_mismatch["declared"]), int(size_mismatch["available"]))
        return _AudioHeader(decoder.format, decoder.samplerate, decoder.channels, decoder.frames)


def _check_declared_length(file_stream: _ByteRangeStream, header: _AudioHeader, max_seconds: float | None) -> None:
    """Rejects a file quickly if its header gives no length, or an estimate over the limit, and it is too long."""
    max_duration_samples = int((max_seconds or limits.MAX_AUDIO_SECONDS) * header.sample_rate)
    max_sample_count = min(max_duration_samples, limits.MAX_AUDIO_SAMPLES // header.channel_count)
    if header.sample_count > max_sample_count:
        min_sample_count = _count_min_samples(file_stream, header, max_sample_count)
        check_audio_size(min_sample_count, header.channel_count, header.sample_rate, max_seconds)


def _count_min_samples(file_stream: _ByteRangeStream, header: _AudioHeader, max_sample_count: int) -> int:
    """Returns a lower bound on the length, looking only slightly beyond `max_sample_count`."""
    if header.container_format == "MP3":
        prefix_size = int(file_stream.stop * _MP3_PREFIX_SIZE_FACTOR * max_sample_count / header.sample_count)
        prefix_stream = _ByteRangeStream(file_stream.file, 0, min(prefix_size, file_stream.stop), hides_size=True)
        with _open_decoder(prefix_stream) as decoder:
            return decoder.frames
    if header.container_format == "FLAC" and header.sample_count == _UNKNOWN_SAMPLE_COUNT:
        # The seek succeeds only if that sample exists, and libFLAC needs an upper bound for its search.
        bounded_stream = dataclasses.replace(file_stream, size_field_offset=_FLAC_LENGTH_OFFSET)
        with contextlib.suppress(InputError), _open_decoder(bounded_stream) as decoder:
            return decoder.seek(max_sample_count) + 1
    return 0


def _count_declared_samples(stream: _ByteRangeStream, header: _AudioHeader) -> int:
    """Returns the length of a stream, or 0 if it is unknown. The stream must have the format of `header`."""
    with _open_decoder(stream) as decoder:
        if decoder.samplerate != header.sample_rate or decoder.channels != header.channel_count:
            raise InputError(
                f"the file joins streams of {header.sample_rate} Hz with {header.channel_count} channel(s) and "
                f"{decoder.samplerate} Hz with {decoder.channels}; convert it to one format"
            )
        return 0 if decoder.frames == _UNKNOWN_SAMPLE_COUNT else decoder.frames


def _decode_blocks(stream: _ByteRangeStream, block_size: int | None) -> Iterator[np.ndarray]:
    """Yields at least one block of samples. Without `block_size`, a stream of known length is a single block."""
    with _open_decoder(stream) as decoder:
        has_length = decoder.frames != _UNKNOWN_SAMPLE_COUNT
        block_size = block_size or (decoder.frames if has_length else _SAMPLES_PER_BLOCK)
        _check_memory(block_size * decoder.channels)
        sample_count = 0
        while True:
            block = decoder.read(min(block_size, decoder.frames - sample_count), dtype="float32")
            sample_count += len(block)
            yield block
            if len(block) < block_size or sample_count == decoder.frames:
                break
        if has_length and sample_count < decoder.frames:
            raise InputError(
                f"truncated: the header declares {decoder.frames:,} samples, and there are {sample_count:,}"
            )


def _check_memory(sample_count: int) -> None:
    limits.check_memory(_BYTES_PER_SAMPLE * sample_count, "decoding it", "split the recording")


def _check_data_size(declared_bytes: int, available_bytes: int) -> None:
    if declared_bytes > available_bytes + 1:  # Some writers count a pad byte that they do not write.
        raise InputError(f"truncated: the header declares {declared_bytes:,} bytes, and there are {available_bytes:,}")


def _list_streams(file_stream: _ByteRangeStream, container_format: str) -> Iterable[_ByteRangeStream]:
    """Returns the parts of a file that must be decoded separately."""
    match container_format:
        case "WAV" | "WAVEX":
            return [_make_wav_stream(file_stream)]
        case "MP3":
            return _split_at_headers(dataclasses.replace(file_stream, hides_size=True), _MP3_XING_FRAME_PATTERN)
        case "FLAC":
            return _split_at_headers(file_stream, _FLAC_HEADER_PATTERN)
        case "OGG":
            return _list_ogg_streams(file_stream)
    return [file_stream]


def _make_wav_stream(file_stream: _ByteRangeStream) -> _ByteRangeStream:
    """Checks the declared size against the file. A placeholder size is replaced, so that all the data is read."""
    data_start, declared_bytes = _find_wav_data(file_stream.file)
    available_bytes = file_stream.stop - data_start
    if declared_bytes == 0 or declared_bytes >= max(_MIN_PLACEHOLDER_SIZE, available_bytes):
        return dataclasses.replace(file_stream, size_field_offset=data_start - _SIZE_FIELD_BYTES)
    _check_data_size(declared_bytes, available_bytes)
    file_stream.seek(data_start + declared_bytes)
    if available_bytes - declared_bytes > _MAX_TRAILING_BYTES and not _WAV_CHUNK_OR_TAG_PATTERN.match(
        file_stream.read(9)
    ):
        raise InputError(f"damaged: the header declares {declared_bytes:,} bytes, and there are {available_bytes:,}")
    return file_stream


def _find_wav_data(file: IO[bytes]) -> tuple[int, int]:
    """Returns the offset and the declared size of the contents of the data chunk."""
    file.seek(0)
    is_big_endian = file.read(12).startswith(b"RIFX")
    chunk_header = struct.Struct(">4sI" if is_big_endian else "<4sI")
    while len(header_bytes := file.read(chunk_header.size)) == chunk_header.size:
        chunk_name, chunk_size = chunk_header.unpack(header_bytes)
        if chunk_name == b"data":
            return file.tell(), chunk_size
        file.seek(chunk_size + chunk_size % 2, os.SEEK_CUR)
    raise InputError("damaged: the WAV header's chunk sizes do not lead to a data chunk")


def _split_at_headers(file_stream: _ByteRangeStream, header_pattern: re.Pattern[bytes]) -> Iterator[_ByteRangeStream]:
    """Yields one stream per header, since the decoder stops at the length that the first header declares."""
    stream_start = 0
    has_header = False
    for chunk_start in range(0, file_stream.stop, _SCAN_CHUNK_BYTES):
        file_stream.seek(chunk_start)
        for match in header_pattern.finditer(file_stream.read(_SCAN_CHUNK_BYTES + _MAX_HEADER_BYTES)):
            if match.start() >= _SCAN_CHUNK_BYTES:  # The next chunk has this header too.
                continue
            if has_header:
                header_offset = chunk_start + match.start()
                yield dataclasses.replace(file_stream, start=stream_start, stop=header_offset)
                stream_start = header_offset
            has_header = True
    yield dataclasses.replace(file_stream, start=stream_start)


def _find_unread_mp3_stream(decoded_stream: _ByteRangeStream) -> _ByteRangeStream | None:
    """Returns the audio without a Xing header that follows the decoded part of a stream, if there is any."""
    unread_offset = decoded_stream.start + decoded_stream.position
    if decoded_stream.read(3) == b"TAG":
        unread_offset += _ID3V1_TAG_BYTES
    if not decoded_stream.position or decoded_stream.stop - unread_offset <= _MAX_TRAILING_BYTES:
        return None
    unread_stream = dataclasses.replace(decoded_stream, start=unread_offset)
    try:
        with _open_decoder(unread_stream):
            return unread_stream
    except InputError:  # The remaining bytes are a tag, such as cover art.
        return None


def _list_ogg_streams(file_stream: _ByteRangeStream) -> Iterator[_ByteRangeStream]:
    """Yields one stream per link of a chained Ogg file."""
    file = file_stream.file
    stream_start = 0
    page_start = 0
    previous_flags = _OGG_FIRST_PAGE_FLAG
    while page_start < file_stream.stop:
        file.seek(page_start)
        header_bytes = file.read(_OGG_PAGE_HEADER.size).ljust(_OGG_PAGE_HEADER.size)
        magic, page_flags, segment_count = _OGG_PAGE_HEADER.unpack(header_bytes)
        segment_sizes = file.read(segment_count)
        page_stop = page_start + _OGG_PAGE_HEADER.size + segment_count + sum(segment_sizes)
        if magic != b"OggS" and previous_flags & _OGG_LAST_PAGE_FLAG:  # Trailing data, such as a tag.
            break
        if magic != b"OggS" or page_stop > file_stream.stop:
            raise InputError(f"truncated or damaged: there is no complete Ogg page at byte {page_start:,}")
        if page_flags & _OGG_FIRST_PAGE_FLAG and not previous_flags & _OGG_FIRST_PAGE_FLAG:
            yield _ByteRangeStream(file, stream_start, page_start)
            stream_start = page_start
        page_start = page_stop
        previous_flags = page_flags
    if not previous_flags & _OGG_LAST_PAGE_FLAG:
        file_name = getattr(file, "name", "an Ogg file")
        warn(f"{file_name} has no end-of-stream flag, so it may be truncated; all its pages are read", DataWarning)
    yield _ByteRangeStream(file, stream_start, page_start)
