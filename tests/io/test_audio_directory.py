"""Directories of recordings and transcripts, and reading a long recording in blocks."""

import numpy as np
import pytest
import soundfile

from dscrf_jax import FrontEnd, InputError, io
from dscrf_jax.io import _audio

FRONT_END = FrontEnd(deltas=0, gate=None, normalise=False)


def write_files(directory, contents_by_name):
    for name, content in contents_by_name.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content.encode())


def test_read_transcribed_directory_pairs_files_and_reports_the_others(tmp_path):
    audio_names = ["ann/1.WAV", "ann/._1.WAV", "bo/day.2/1.flac", "caf\xe9.mp3", "empty.wav", "lone.wav", ".git/x.wav"]
    transcripts = {
        "ann/1.lab": "\ufeffOne,\r\n\r\n two.\r\n",
        "ann/1.txt": "notes",
        "bo/day.2/1.TXT": "three",
        "cafe\u0301.txt": "four",
        "empty.lab": " \n",
        "README.txt": "about",
    }
    write_files(tmp_path, dict.fromkeys(audio_names, "") | transcripts)
    (tmp_path / "ann" / "loop").symlink_to(tmp_path)
    entries, skipped_files = io.read_transcribed_directory(tmp_path)
    assert [(entry.listed_path, entry.label, entry.speaker) for entry in entries] == [
        ("ann/1.WAV", "One, two.", "ann"),
        ("bo/day.2/1.flac", "three", "bo/day.2"),
        ("caf\xe9.mp3", "four", None),
    ]
    assert {path.name for path in skipped_files} == {"empty.wav", "lone.wav", "README.txt"}


@pytest.mark.parametrize("text", ["...", "0 46797 -", "0.0\t1.5\t"])
def test_transcript_without_words_is_skipped(tmp_path, text):
    write_files(tmp_path, {"a.wav": "", "a.lab": "a", "b.wav": "", "b.lab": text})
    assert io.read_transcribed_directory(tmp_path).skipped_files == {tmp_path / "b.wav": "b.lab has no words"}


def test_speaker_characters_takes_the_speaker_from_the_file_name(tmp_path):
    write_files(tmp_path, {"x/s01_a.wav": "", "x/s01_a.lab": "a"})
    assert io.read_transcribed_directory(tmp_path, speaker_characters=3).entries[0].speaker == "s01"


@pytest.mark.parametrize(
    ("text", "expected_transcript"),
    [
        ("0 46797 Go home.", "Go home."),
        ("0 1200000 go\n1200000 3400000 home", "go home"),
        ("0.00\t0.52\tgo\n0.52\t0.90\thome", "go home"),
        ("1.25\t1.52\tgo\n1.52\t2.00\t\n2.00\t2.90\thome", "go home"),
        ("1,25\t1,52\tgo", "go"),
        ("1.5 2.5 percent", "1.5 2.5 percent"),
        ("0 1 2 3", "0 1 2 3"),
        ("1990 2000 and later", "1990 2000 and later"),
    ],
)
def test_transcript_loses_only_leading_times(tmp_path, text, expected_transcript):
    write_files(tmp_path, {"a.wav": "", "a.lab": text})
    assert io.read_transcribed_directory(tmp_path).entries[0].label == expected_transcript


@pytest.mark.parametrize(
    ("file_names", "message"),
    [
        (["a.wav", "a.flac", "a.lab"], "a.flac would have the same transcript"),
        (["a.wav", "a.lab", "b.m4a", "b.lab"], "b.m4a: this audio format is not supported"),
        (["a.wav", "b.lab"], "no audio file has a non-empty .lab or .txt"),
        (["a.lab"], "no file that ends in .wav"),
    ],
)
def test_read_transcribed_directory_rejects_an_unusable_layout(tmp_path, file_names, message):
    write_files(tmp_path, dict.fromkeys(file_names, "word"))
    with pytest.raises(InputError, match=message):
        io.read_transcribed_directory(tmp_path)


def test_list_recordings_accepts_a_file_a_directory_or_a_manifest(tmp_path):
    write_files(tmp_path, {"b.wav": "", "a/c.npy": "", "list.csv": "path\nb.wav"})
    for source, expected_names in {"b.wav": ["b.wav"], "": ["a/c.npy", "b.wav"], "list.csv": ["b.wav"]}.items():
        paths = [entry.path for entry in io.list_recordings(str(tmp_path / source))]
        assert paths == [tmp_path / name for name in expected_names]


@pytest.mark.parametrize("sample_count", [24_000, 24_100, 27_777])
@pytest.mark.parametrize("silent_samples", [slice(0), slice(7000, 17_000)])
def test_frames_of_blocks_have_the_times_of_the_whole_file(tmp_path, monkeypatch, sample_count, silent_samples):
    monkeypatch.setattr(_audio, "BLOCK_SECONDS", 1)
    samples = np.random.default_rng(0).normal(0, 0.01, sample_count)
    samples[20_000:20_400] *= 20
    samples[silent_samples] = 0
    soundfile.write(tmp_path / "a.wav", samples, 8000)
    frames, timeline = io.extract_frames_in_blocks(tmp_path / "a.wav", FRONT_END)
    expected_frames, expected_timeline = io.extract_frames(tmp_path / "a.wav", FRONT_END)
    assert timeline.duration == expected_timeline.duration
    assert timeline.restore_starts(np.argmax(frames[:, 0] > frames[:, 0].max() - 1) / 100) == pytest.approx(
        2.49, abs=0.015
    )
    if not expected_timeline.has_gaps:
        assert len(timeline.segments) == 1
        np.testing.assert_allclose(frames, expected_frames[: len(frames)], atol=1e-3)
        assert len(frames) >= len(expected_frames) - 2
