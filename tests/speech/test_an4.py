"""An accuracy floor for the default recognizer on real speech."""

from dscrf_jax import Recogniser
from dscrf_jax.io import datasets
from dscrf_jax.speech import _hybrid

TRAINING_UTTERANCE_COUNT = 100
TEST_UTTERANCE_COUNT = 52  # Four speakers.
MAX_TRAINING_SECONDS = 2.55  # 256 frames, which is the smallest padded length of the aligner.


def test_default_recognizer_meets_the_word_error_floor_on_an4(data, monkeypatch):
    """Trains on a subset of the short utterances, and the deep CRF for fewer epochs, to bound the test's time."""
    monkeypatch.setattr(_hybrid, "_MAX_EPOCHS", 2)
    data("an4/an4_flac.tar")
    splits = datasets.load("an4")
    short_utterances = [
        ((samples, rate), text, speaker)
        for (samples, rate), (text, speaker) in zip(splits["train"].X, splits["train"].y, strict=True)
        if len(samples) < MAX_TRAINING_SECONDS * rate
    ]
    recordings, transcripts, speakers = zip(*short_utterances[:TRAINING_UTTERANCE_COUNT], strict=True)
    recognizer = Recogniser().fit(recordings, transcripts, data("an4/etc/an4.dic"), speakers, data("an4/etc/an4.lm"))

    test_transcripts, test_speakers = zip(*splits["test"].y[:TEST_UTTERANCE_COUNT], strict=True)
    errors = recognizer.errors(splits["test"].X[:TEST_UTTERANCE_COUNT], test_transcripts, test_speakers)
    assert errors.wer < 32  # Measured: 26.9, from 3 minutes of training audio.
