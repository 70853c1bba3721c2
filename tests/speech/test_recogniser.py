"""The estimator's handling of inputs, digital silence and saved models, with monophone models."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import dscrf_jax
from dscrf_jax import InputError, speech
from dscrf_jax.errors import DataWarning
from tests.speech.small_models import use_small_models
from tests.speech.synthetic_speech import LEXICON, SAMPLE_RATE, synthesize_corpus, synthesize_utterance

WORDS = ["MOSS", "SHE", "SAW"]
SAMPLES, WORD_STARTS = synthesize_utterance(np.random.default_rng(5), WORDS)
# The same recording with digital silence before it, before its last word, and after it.
PADDED_SAMPLES = np.pad(np.insert(SAMPLES, round(WORD_STARTS[2] * SAMPLE_RATE), np.zeros(16_000)), (8003, 4000))
PADDING_SECONDS_BEFORE_WORD = np.array([1, 1, 3])
RECORDINGS = [(SAMPLES, SAMPLE_RATE), (PADDED_SAMPLES, SAMPLE_RATE)]


def fit_monophones(*arguments):
    with use_small_models():
        return speech.Recogniser(stages=[], held_out=0).fit(*arguments)


@pytest.fixture(scope="module")
def recognizer():
    """Is trained on zero-padded recordings and one that is too short, given as Series with a shuffled index."""
    corpus = synthesize_corpus(range(11))
    utterance_rows = [
        ((np.pad(samples, 4001), rate), words, speaker)
        for (samples, rate), words, speaker, _ in zip(*corpus, strict=True)
    ]
    utterance_rows.append((corpus.recordings[0], "moss " * 40, 0))
    table = pd.DataFrame(utterance_rows, columns=["audio", "text", "speaker"]).sample(frac=1, random_state=0)
    with pytest.warns(DataWarning, match="1 of 67 utterances cannot be aligned"):
        return fit_monophones(table.audio, table.text, LEXICON, table.speaker)


def test_digital_silence_does_not_change_nbest_lists(recognizer):
    nbest_list, padded_nbest_list = recognizer.predict_nbest(RECORDINGS, 3)
    assert recognizer.system_.normalizer.front_end.pause_seconds == 0
    assert padded_nbest_list == nbest_list
    assert padded_nbest_list[0][0] == " ".join(WORDS)


def test_align_returns_times_that_include_digital_silence(recognizer):
    alignment, padded_alignment = recognizer.align(RECORDINGS, [WORDS] * 2)
    expected_starts = WORD_STARTS + PADDING_SECONDS_BEFORE_WORD
    expected_ends = [word.end for word in alignment.words] + PADDING_SECONDS_BEFORE_WORD
    np.testing.assert_allclose([word.start for word in padded_alignment.words], expected_starts, atol=0.05)
    np.testing.assert_allclose([word.end for word in padded_alignment.words], expected_ends, atol=0.02)
    assert [phone.label for phone in padded_alignment.phones] == [phone.label for phone in alignment.phones]
    assert max(phone.end - phone.start for phone in padded_alignment.phones) < 0.25
    assert padded_alignment.duration == pytest.approx(len(PADDED_SAMPLES) / SAMPLE_RATE, abs=1e-4)


def test_lattice_times_include_digital_silence(recognizer):
    lattice = recognizer.lattices(RECORDINGS[1:])[0].pruned(1e-3)
    junction_seconds = lattice.junctions["time"] / 100
    word_arcs = lattice.arcs[lattice.arcs["word"] >= 0]
    np.testing.assert_allclose(
        junction_seconds[word_arcs["source"]], WORD_STARTS + PADDING_SECONDS_BEFORE_WORD, atol=0.05
    )
    assert (junction_seconds[word_arcs["target"]] - junction_seconds[word_arcs["source"]]).max() < 0.5
    assert junction_seconds[0] == 0
    assert junction_seconds[-1] == pytest.approx(len(PADDED_SAMPLES) / SAMPLE_RATE, abs=0.03)


def test_audio_model_rejects_precomputed_features(recognizer):
    with pytest.raises(InputError, match="the model takes audio"):
        recognizer.predict([np.zeros((50, 13))])


def test_fit_trains_a_silence_model_when_all_pauses_are_digital_silence():
    corpus = synthesize_corpus(range(11), is_gated=True)
    recognizer = fit_monophones(corpus.recordings, corpus.transcripts, LEXICON, corpus.speakers)
    padded_recordings = [(np.pad(samples, SAMPLE_RATE), rate) for samples, rate in corpus.recordings]
    assert recognizer.system_.normalizer.front_end.pause_seconds > 0
    errors = recognizer.errors(padded_recordings, corpus.transcripts, corpus.speakers)
    assert errors.insertions == errors.deletions == 0
    assert errors.wer < 5
    alignments = recognizer.align(padded_recordings, corpus.transcripts, corpus.speakers)
    word_starts = [[word.start for word in alignment.words] for alignment in alignments]
    np.testing.assert_allclose(word_starts, np.add(corpus.word_starts, 1), atol=0.05)


def test_aligner_on_precomputed_features_finds_word_boundaries():
    rng = np.random.default_rng(0)
    means_by_word = {"silence": [0, 0], "a": [5, 0], "b": [0, 5]}
    transcripts = [["a", "b"], ["b", "a"]] * 8
    segment_lengths = rng.integers(6, 15, (len(transcripts), 4))
    features = [
        rng.normal(np.repeat([means_by_word[name] for name in ("silence", *words, "silence")], lengths, 0))
        for words, lengths in zip(transcripts, segment_lengths, strict=True)
    ]
    aligner = fit_monophones(features, transcripts, {"a": "A", "b": "B"}, ["speaker"] * 16)
    *alignments, failure_cause = aligner.align([*features, features[0][:5]], [*transcripts, "a b"], ["speaker"] * 17)
    second_word_starts = [alignment.words[1].start for alignment in alignments]
    assert np.median(np.abs(second_word_starts - 0.01 * segment_lengths[:, :2].sum(1))) < 0.03
    assert failure_cause == "its 5 frames are too few for its 2 word(s), which need 6"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"stages": "sat"}, "stages must be a list of names from monophones, .*, got 'sat'"),
        ({"stages": ["lda"]}, "stages must include 'triphones'"),
        ({"stages": ["untranscribed"]}, "needs untranscribed recordings"),
        ({"stages": ["triphones", "vtn"]}, "the stage 'vtn' needs audio"),
        ({"held_out": 0.6}, "held_out must be a number from 0 to 0.5, got 0.6"),
        ({"beam": 0}, "beam must be a number > 0, got 0"),
        ({"hypotheses": 0}, "hypotheses must be a number >= 1, got 0"),
    ],
)
def test_fit_rejects_invalid_settings(settings, message):
    with pytest.raises(InputError, match=message):
        speech.Recogniser(**settings).fit([np.zeros((20, 2))], ["me"], LEXICON)


def synthesize_tones(rng, frequencies_by_word):
    """Returns a recording of the kind on which the format 1 model was trained: each phone is a sine tone."""
    segments = [np.zeros(1200)]
    for frequencies in frequencies_by_word:
        for frequency in frequencies:
            segments.append(np.sin(2 * np.pi * frequency * np.arange(rng.integers(600, 1000)) / SAMPLE_RATE))
        segments.append(np.zeros(rng.integers(400, 1000)))
    samples = 0.3 * np.concatenate(segments)
    return samples + 0.02 * rng.normal(size=len(samples)), SAMPLE_RATE


def test_format_1_model_keeps_its_prediction_and_score():
    recording = synthesize_tones(np.random.default_rng(5), [[900, 400, 2800], [900, 1700], [2800, 400]])
    recognizer = dscrf_jax.load(Path(__file__).parent / "format_1")
    assert recognizer.predict_nbest([recording], 1) == [[("BOSS BE SAW", pytest.approx(142.416, abs=0.1))]]
