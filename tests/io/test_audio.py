"""Decoding of audio files, and conversion of recordings to frames."""

import io
import struct

import kaldiio
import numpy as np
import pytest
import soundfile

from dscrf_jax import FrontEnd, InputError, limits
from dscrf_jax.errors import DataWarning
from dscrf_jax.io import read_audio, read_recording

SAMPLE_RATE = 44100
# Noise and then a tone, so that a variable-rate MP3 starts at a higher bit rate than its mean.
SAMPLES = np.r_[
    0.2 * np.random.default_rng(0).normal(size=SAMPLE_RATE // 2), 0.1 * np.sin(0.05 * np.arange(3 * SAMPLE_RATE // 2))
]


def encode_audio(container, samples=SAMPLES, rate=SAMPLE_RATE, **encoder_settings):
    file = io.BytesIO()
    soundfile.write(file, samples, rate, format=container, **encoder_settings)
    return file.getvalue()


def decode_samples(audio_bytes):
    return read_audio(io.BytesIO(audio_bytes))[0]


def set_flac_length(audio_bytes, sample_count):
    """STREAMINFO's sample count is the last 36 bits of bytes 18 to 25; 0 means unknown."""
    streaminfo_bits = int.from_bytes(audio_bytes[18:26]) >> 36 << 36 | sample_count
    return audio_bytes[:18] + streaminfo_bits.to_bytes(8) + audio_bytes[26:]


def set_wav_sizes(audio_bytes, declared_size):
    return (
        audio_bytes[:4]
        + struct.pack("<I", declared_size)
        + audio_bytes[8:40]
        + struct.pack("<I", declared_size)
        + audio_bytes[44:]
    )


def remove_xing_frame(audio_bytes):
    assert b"Xing" in audio_bytes[:64]
    return audio_bytes[audio_bytes.index(audio_bytes[:2], 64) :]


@pytest.mark.parametrize("id3_tag", [b"", b"ID3\3\0\0\0\0\0\x20" + bytes(32)])
def test_read_audio_decodes_all_of_a_vbr_mp3_without_xing_header(id3_tag):
    audio_bytes = encode_audio("MP3", bitrate_mode="VARIABLE", compression_level=0.2)
    samples = decode_samples(id3_tag + remove_xing_frame(audio_bytes))
    encoder_delay = 1105
    np.testing.assert_allclose(samples[encoder_delay:][: len(SAMPLES)], decode_samples(audio_bytes), atol=1e-5)


def test_read_audio_decodes_all_of_a_flac_of_unknown_length():
    audio_bytes = encode_audio("FLAC")
    np.testing.assert_array_equal(
        decode_samples(set_flac_length(audio_bytes, 0)), soundfile.read(io.BytesIO(audio_bytes))[0]
    )


@pytest.mark.parametrize("declared_size", [0, 0x7FFFF000, 0xFFFFFFFF])
def test_read_audio_decodes_all_of_a_wav_of_unknown_length(declared_size):
    audio_bytes = encode_audio("WAV")
    np.testing.assert_array_equal(
        decode_samples(set_wav_sizes(audio_bytes, declared_size)), soundfile.read(io.BytesIO(audio_bytes))[0]
    )


def test_read_audio_rejects_a_wav_with_an_understated_length():
    with pytest.raises(InputError, match="declares 8,000 bytes, and there are 176,400"):
        decode_samples(set_wav_sizes(encode_audio("WAV"), 8000))


@pytest.mark.parametrize("container", ["WAV", "FLAC", "MP3", "OGG"])
def test_read_audio_ignores_a_trailing_tag(container):
    assert len(decode_samples(encode_audio(container) + b"TAG" + bytes(125))) == len(SAMPLES)


@pytest.mark.parametrize("container", ["FLAC", "MP3", "OGG"])
def test_read_audio_decodes_all_concatenated_streams(container):
    encoded_streams = [encode_audio(container), encode_audio(container, SAMPLES[::-2])]
    np.testing.assert_array_equal(
        decode_samples(b"".join(encoded_streams)), np.concatenate(list(map(decode_samples, encoded_streams)))
    )


@pytest.mark.parametrize("container", ["FLAC", "MP3", "OGG"])
def test_read_audio_rejects_concatenated_streams_of_different_rates(container):
    with pytest.raises(InputError, match=r"joins streams of 44100 Hz .* and 16000 Hz"):
        decode_samples(encode_audio(container) + encode_audio(container, rate=16000))


def test_read_audio_decodes_mp3_frames_beyond_the_xing_length(capfd):
    encoded_streams = [encode_audio("MP3"), remove_xing_frame(encode_audio("MP3"))]
    expected_samples = np.concatenate(list(map(decode_samples, encoded_streams)))
    assert not capfd.readouterr().err
    np.testing.assert_array_equal(decode_samples(b"".join(encoded_streams)), expected_samples)


@pytest.mark.parametrize("container", ["WAV", "WAVEX", "RF64", "AIFF", "AU", "FLAC", "MP3", "OGG"])
def test_read_audio_rejects_a_truncated_file(container, tmp_path):
    audio_bytes = encode_audio(container)
    (tmp_path / "audio").write_bytes(audio_bytes[: len(audio_bytes) * 4 // 5])
    with pytest.raises(InputError, match=r"truncated:|truncated or") as error_info:
        read_audio(tmp_path / "audio")
    assert error_info.value.file == str(tmp_path / "audio")


def test_read_audio_warns_about_an_ogg_without_end_of_stream():
    audio_bytes = encode_audio("OGG", np.tile(SAMPLES, 2))
    with pytest.warns(DataWarning, match="no end-of-stream flag"):
        samples = decode_samples(audio_bytes[: audio_bytes.rindex(b"OggS")])
    assert len(samples) > SAMPLE_RATE
    np.testing.assert_array_equal(samples, decode_samples(audio_bytes)[: len(samples)])


def test_read_audio_checks_limits_before_decoding(monkeypatch):
    flac_bytes = encode_audio("FLAC")
    wav_bytes = encode_audio("WAV")
    monkeypatch.setattr(soundfile.SoundFile, "read", None)
    with pytest.raises(InputError, match="longer than the limit of 4 hours"):
        decode_samples(set_flac_length(flac_bytes, 4 * 3600 * SAMPLE_RATE + 1))
    with pytest.raises(InputError, match="samples in all channels"):
        decode_samples(set_flac_length(encode_audio("FLAC", np.zeros((100, 8))), 3 * 3600 * SAMPLE_RATE))
    for sample_rate in (1, 10**9):
        with pytest.raises(InputError, match="sample rate in Hz must be"):
            decode_samples(wav_bytes[:24] + struct.pack("<I", sample_rate) + wav_bytes[28:])
    with pytest.raises(InputError, match="number of audio channels"):
        decode_samples(encode_audio("WAV", np.zeros((10, 500))))
    monkeypatch.setattr(limits, "MAX_AUDIO_SECONDS", 1)
    for audio_bytes in (
        set_flac_length(flac_bytes, 0),
        set_wav_sizes(wav_bytes, 0),
        remove_xing_frame(encode_audio("MP3")),
    ):
        with pytest.raises(InputError, match="longer than the limit"):
            decode_samples(audio_bytes)


INT16_SAMPLES = (SAMPLES[:SAMPLE_RATE] * 32767).astype(np.int16)
UNNORMALIZED_FRONT_END = FrontEnd(normalise=False)


@pytest.mark.parametrize(
    "samples",
    [
        INT16_SAMPLES,
        INT16_SAMPLES.astype(">i2"),
        INT16_SAMPLES.astype(np.int32) << 16,
        INT16_SAMPLES.astype(np.int32),
        INT16_SAMPLES.astype(np.int64) << 8,
        (INT16_SAMPLES.astype(int) + 32768).astype(np.uint16),
        INT16_SAMPLES.astype(np.float32),
        INT16_SAMPLES.tolist(),
        INT16_SAMPLES[None],
        np.array([INT16_SAMPLES, INT16_SAMPLES]),
        np.c_[INT16_SAMPLES, -INT16_SAMPLES],
    ],
)
def test_read_recording_is_independent_of_sample_dtype_and_layout(samples):
    expected_frames = UNNORMALIZED_FRONT_END(decode_samples(encode_audio("WAV", INT16_SAMPLES)), SAMPLE_RATE)
    np.testing.assert_array_equal(read_recording((samples, SAMPLE_RATE), UNNORMALIZED_FRONT_END), expected_frames)


def test_front_end_scales_uint8_samples_like_the_decoder():
    audio_bytes = encode_audio("WAV", subtype="PCM_U8")
    samples = np.frombuffer(audio_bytes[44:], np.uint8)
    np.testing.assert_array_equal(
        UNNORMALIZED_FRONT_END(samples, SAMPLE_RATE), UNNORMALIZED_FRONT_END(decode_samples(audio_bytes), SAMPLE_RATE)
    )


@pytest.mark.parametrize(
    ("ranges", "expected_slice"),
    [("0:9", np.s_[:10]), ("3:3,1:2", np.s_[3:4, 1:3]), (":,0:1", np.s_[:, :2]), ("15:22,:", np.s_[15:])],
)
def test_read_recording_includes_both_bounds_of_a_kaldi_range(tmp_path, ranges, expected_slice):
    frames = np.arange(60, dtype=np.float32).reshape(20, 3)
    kaldiio.save_ark(str(tmp_path / "f.ark"), {"a": frames})
    np.testing.assert_array_equal(read_recording(f"{tmp_path}/f.ark:2[{ranges}]", FrontEnd()), frames[expected_slice])


@pytest.mark.parametrize("ranges", ["0:23", "20:21", "5:4", "0:9,0:3", "", "3", "0:9,", "-1:4"])
def test_read_recording_rejects_an_invalid_kaldi_range(tmp_path, ranges):
    kaldiio.save_ark(str(tmp_path / "f.ark"), {"a": np.zeros((20, 3), np.float32)})
    with pytest.raises(InputError, match="range must be"):
        read_recording(f"{tmp_path}/f.ark:2[{ranges}]", FrontEnd())
