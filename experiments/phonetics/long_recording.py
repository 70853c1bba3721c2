"""Trains on one long recording and aligns it, in one command: the peak memory, the time and the word boundary errors.

The recording joins the test speakers of the TIMIT sample, over and over, as a 44.1 kHz stereo WAV file.
"""

import itertools
import resource
import tempfile
from pathlib import Path

import numpy as np
import soundfile
import soxr
from absl import flags

from experiments import _common
from experiments.phonetics import _timit_alignment

_SAMPLE_RATE = 44_100

_MINUTES_FLAG = flags.DEFINE_float("minutes", 60, "The minimum length of the recording.")


def write_recording(workdir: Path) -> list[tuple[str, float, float]]:
    """Writes `corpus/long.wav` and its transcript. Returns the name, the start and the end of each utterance in it."""
    utterances = []
    (workdir / "corpus").mkdir()
    with soundfile.SoundFile(workdir / "corpus/long.wav", "w", _SAMPLE_RATE, 2) as audio_file:
        for name in itertools.cycle(_timit_alignment.list_recordings(workdir, "test")):
            start_time = audio_file.frames / _SAMPLE_RATE
            if start_time >= 60 * _MINUTES_FLAG.value:
                break
            samples, sample_rate = soundfile.read(workdir / "reference" / f"{name}.flac")
            audio_file.write(np.repeat(soxr.resample(samples, sample_rate, _SAMPLE_RATE)[:, None], 2, 1))
            utterances.append((name, start_time, audio_file.frames / _SAMPLE_RATE))
    sentences = [_timit_alignment.read_sentence(workdir, name) for name, _, _ in utterances]
    (workdir / "corpus/long.txt").write_text("".join(sentences))
    return utterances


def measure_word_errors(workdir: Path, utterances: list[tuple[str, float, float]]) -> np.ndarray:
    """Compares each utterance's reference with the aligned words that overlap it. A missing word has the error NaN."""
    words = _timit_alignment.read_tier(workdir / "dscrf", "long", "words")
    errors = []
    for name, start_time, end_time in utterances:
        hypothesis = [
            word._replace(start=word.start - start_time, end=word.end - start_time)
            for word in words
            if word.start < end_time and word.end > start_time
        ]
        errors.append(
            _timit_alignment.measure_errors(_timit_alignment.read_reference(workdir, name, "words"), hypothesis)
        )
    return np.concatenate(errors)


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        workdir = Path(directory)
        _timit_alignment.prepare_inputs(workdir)
        utterances = write_recording(workdir)
        seconds = _timit_alignment.run_dscrf(workdir, "corpus", "dscrf")
        errors = measure_word_errors(workdir, utterances)
    peak_gigabytes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e9  # Linux counts in KiB.
    _common.print_header("minutes", "wall seconds", "CPU seconds", "peak GB", "boundaries", "mean error, ms")
    boundary_counts = f"{np.isfinite(errors).sum()} of {len(errors)}"
    _common.print_row(utterances[-1][2] / 60, *seconds, peak_gigabytes, boundary_counts, 1000 * np.nanmean(errors))


if __name__ == "__main__":
    flags.mark_flag_as_required("cmudict")
    _common.run_main(main, has_model_flags=False)
