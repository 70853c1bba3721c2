"""The default recogniser's word error on AN4's test set, with digital silence added to every recording."""

import io
from collections.abc import Callable

import numpy as np
import soundfile

from dscrf_jax import Recogniser, ngram
from dscrf_jax.io import datasets, read_audio
from dscrf_jax.io.datasets import Split
from experiments import _common

_SAMPLE_RATE = 16_000


def add_dither(samples: np.ndarray) -> np.ndarray:
    leading_dither, trailing_dither = (
        np.random.default_rng(_common.get_seed()).integers(-1, 2, (2, _SAMPLE_RATE)) / 32768
    )
    return np.concatenate([leading_dither, samples, trailing_dither])


def transcode_mp3(samples: np.ndarray) -> np.ndarray:
    mp3_buffer = io.BytesIO()
    soundfile.write(mp3_buffer, samples, _SAMPLE_RATE, format="MP3")
    return read_audio(mp3_buffer)[0]


TRANSFORMS_BY_CONDITION: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "unchanged": lambda samples: samples,
    "1 s of zeros at each end": lambda samples: np.pad(samples, _SAMPLE_RATE),
    "1.0023 s at a constant 0.05 at each end": lambda samples: np.pad(samples, _SAMPLE_RATE + 37, constant_values=0.05),
    "1 s of one-bit dither at each end": add_dither,
    "1 s of zeros in the middle": lambda samples: np.insert(samples, len(samples) // 2, np.zeros(_SAMPLE_RATE)),
    "as MP3": transcode_mp3,
    "1 s of zeros at each end, as MP3": lambda samples: transcode_mp3(np.pad(samples, _SAMPLE_RATE)),
}


def main() -> None:
    splits = datasets.load("an4")
    resource_directory = datasets.folder("an4") / "etc"
    train_texts, train_speakers = zip(*splits["train"].y, strict=True)
    test_texts, test_speakers = zip(*splits["test"].y, strict=True)
    recognizer, _ = _common.fit_or_restore(
        "an4",
        Recogniser(random_state=_common.get_seed()),
        Split(splits["train"].X, list(train_texts)),
        lexicon=resource_directory / "an4.dic",
        speakers=train_speakers,
        lm=ngram.read_arpa(resource_directory / "an4.lm"),
    )
    _common.print_header("test audio", "word error", "95% interval")
    for condition_name, transform in TRANSFORMS_BY_CONDITION.items():
        recordings = [(transform(samples), sample_rate) for samples, sample_rate in splits["test"].X]
        word_errors = recognizer.errors(recordings, test_texts, test_speakers)
        _common.print_row(condition_name, word_errors.wer, f"±{word_errors.interval:.1f}")


if __name__ == "__main__":
    _common.run_main(main)
