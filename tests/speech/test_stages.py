"""Trains every stage once on noisy synthetic speech, and checks what each stage is meant to improve."""

import pickle
from typing import NamedTuple

import numpy as np
import pytest

import dscrf_jax
from dscrf_jax import ngram, speech
from dscrf_jax.speech import _features, _stages
from dscrf_jax.speech._acoustic_model import AcousticModel, create_gmm_scorer
from dscrf_jax.speech._adaptation import gather_aligned_frames
from dscrf_jax.speech._corpus import Corpus
from dscrf_jax.speech._decoder import Beam, Decoder
from dscrf_jax.speech._discriminative import _generate_nbest_lists
from dscrf_jax.speech._utterances import read_utterances
from tests.speech.small_models import use_small_models
from tests.speech.synthetic_speech import (
    LEXICON,
    SAMPLE_RATE,
    get_vocal_tract_scale,
    synthesize_corpus,
    synthesize_utterance,
)

pytestmark = pytest.mark.compute_bound

NOISE_LEVEL = 0.07
TRAINING_SET = synthesize_corpus(range(14), noise_level=NOISE_LEVEL)
UNTRANSCRIBED_SET = synthesize_corpus([14, 15], noise_level=NOISE_LEVEL)
TEST_SET = synthesize_corpus(range(16, 24), noise_level=NOISE_LEVEL)


class StageCall(NamedTuple):
    corpus: Corpus
    input_model: AcousticModel
    output_model: AcousticModel


class TrainingRun(NamedTuple):
    recognizer: speech.Recogniser
    calls: dict[str, StageCall]
    test_corpus: Corpus


@pytest.fixture(scope="module")
def training_run():
    calls = {}

    def record_calls(stage, train_stage):
        def train_and_record(corpus, model):
            calls[stage] = StageCall(corpus, model, train_stage(corpus, model))
            return calls[stage].output_model

        return train_and_record

    with use_small_models(), pytest.MonkeyPatch.context() as patch:
        for stage, train_stage in _stages.REFINEMENT_STAGES.items():
            patch.setitem(_stages.REFINEMENT_STAGES, stage, record_calls(stage, train_stage))
        recognizer = speech.Recogniser(stages=speech.STAGES, held_out=0.2).fit(
            TRAINING_SET.recordings,
            TRAINING_SET.transcripts,
            LEXICON,
            TRAINING_SET.speakers,
            lm=ngram.train([list(LEXICON)], 1),  # Uniform, so that only the acoustic model decides.
            X_unlabelled=UNTRANSCRIBED_SET.recordings,
            speakers_unlabelled=UNTRANSCRIBED_SET.speakers,
        )
    utterances, _ = read_utterances(
        TEST_SET.recordings, TEST_SET.speakers, recognizer.system_.normalizer.front_end, None
    )
    return TrainingRun(recognizer, calls, Corpus(utterances, TEST_SET.transcripts, recognizer.lexicon_, 0))


def create_decoder(training_run, model):
    return Decoder(model, training_run.recognizer.lexicon_, training_run.recognizer.lm_, Beam())


def compute_test_wer(training_run, model):
    lattices = create_decoder(training_run, model).decode(training_run.test_corpus.utterances)
    return speech.word_errors(TEST_SET.transcripts, [lattice.best() for lattice in lattices]).wer


def compute_log_likelihood_per_frame(corpus, model):
    features, paths = corpus.align(model)
    return sum(path.score for path in paths) / features.lengths.sum()


def test_word_error_rate_falls_from_monophones_to_the_final_model(training_run):
    monophone_wer = compute_test_wer(training_run, training_run.calls["triphones"].input_model)
    final_wer = training_run.recognizer.errors(TEST_SET.recordings, TEST_SET.transcripts, TEST_SET.speakers).wer
    assert 8 < monophone_wer < 30  # The lower bound checks that the task leaves room for the later stages.
    assert final_wer < 0.6 * monophone_wer


def test_history_has_the_documented_keys(training_run):
    history = training_run.recognizer.history_
    assert tuple(stage_metrics["stage"] for stage_metrics in history) == speech.STAGES
    for stage_metrics in history:
        assert stage_metrics.keys() - {"guessed"} == {"stage", "held_out_wer", "states", "gaussians", "seconds"}


def test_triphones_raise_the_training_likelihood(training_run):
    corpus, monophone_model, triphone_model = training_run.calls["triphones"]
    log_likelihood_before = compute_log_likelihood_per_frame(corpus, monophone_model)
    log_likelihood_after = compute_log_likelihood_per_frame(corpus, triphone_model)
    assert triphone_model.topology.tree.senone_count > monophone_model.topology.tree.senone_count
    assert log_likelihood_after > log_likelihood_before + 0.1


def test_lda_features_separate_the_senones_better_than_deltas(training_run):
    _, delta_model, lda_model = training_run.calls["lda"]

    def compute_mean_variance_ratio(model):
        """Returns the total variance over the within-senone variance, averaged over the features."""
        frames, senones = gather_aligned_frames(*training_run.test_corpus.align(model))
        residuals = [frames[senones == senone] - frames[senones == senone].mean(0) for senone in np.unique(senones)]
        return np.mean(frames.var(0) / np.concatenate(residuals).var(0))

    assert compute_mean_variance_ratio(lda_model) > 1.3 * compute_mean_variance_ratio(delta_model)


def test_vtln_warps_follow_the_vocal_tract_lengths_of_test_speakers(training_run):
    normalizer = training_run.calls["vtn"].output_model.normalizer
    warp_matrices = _features._get_warp_matrices(normalizer.front_end)
    utterances = training_run.test_corpus.utterances
    warp_factors = []
    for indices in utterances.group_by_speaker().values():
        frames = np.concatenate(utterances.select(indices).frames)
        warp_index = _features._select_warp_index(normalizer.vtln_gmm, warp_matrices, frames - frames.mean(0))
        warp_factors.append(_features.VTLN_WARP_FACTORS[warp_index])
    true_scales = list(map(get_vocal_tract_scale, dict.fromkeys(TEST_SET.speakers)))
    assert np.corrcoef(warp_factors, true_scales)[0, 1] > 0.85


def test_sat_raises_the_likelihood_of_test_speakers(training_run):
    _, unadapted_model, sat_model = training_run.calls["sat"]
    log_likelihood_before = compute_log_likelihood_per_frame(training_run.test_corpus, unadapted_model)
    log_likelihood_after = compute_log_likelihood_per_frame(training_run.test_corpus, sat_model)
    assert log_likelihood_after > log_likelihood_before + 0.7


def test_untranscribed_stage_trains_on_mostly_correct_pseudo_labels(training_run):
    corpus, input_model, output_model = training_run.calls["untranscribed"]
    pseudo_labels = corpus.transcripts[len(training_run.calls["sat"].corpus.transcripts) :]
    [stage_metrics] = [
        stage_metrics for stage_metrics in training_run.recognizer.history_ if "guessed" in stage_metrics
    ]
    correct_count = sum(words in UNTRANSCRIBED_SET.transcripts for words in pseudo_labels)
    assert stage_metrics["guessed"] == len(pseudo_labels) >= 6
    assert correct_count >= 0.6 * len(pseudo_labels)
    assert not np.array_equal(output_model.gmms.means, input_model.gmms.means)


@pytest.mark.parametrize("stage", ["mmi", "mce"])
def test_discriminative_training_raises_the_margin_of_the_references(training_run, stage):
    corpus, input_model, output_model = training_run.calls[stage]
    features, _ = corpus.align(input_model)

    def compute_mean_margin(model):
        nbest_lists = _generate_nbest_lists(model, features, corpus.transcripts, corpus.lexicon)
        margins = [hypotheses[0].score - hypotheses[1].score for hypotheses in nbest_lists if len(hypotheses) > 1]
        return np.mean(margins)

    margin_before = compute_mean_margin(input_model)
    margin_after = compute_mean_margin(output_model)
    assert margin_after > margin_before + 1.5


def test_mllr_raises_the_likelihood_of_test_speakers(training_run):
    _, input_model, output_model = training_run.calls["mllr"]
    utterances = training_run.test_corpus.utterances.select(range(12))
    mllr_scorer, features = create_decoder(training_run, output_model).run_adaptation_passes(utterances)
    paths = input_model.align(features, training_run.test_corpus.graphs[:12])
    _, senones = gather_aligned_frames(features, paths)

    def score_paths(scorer):
        return np.concatenate(scorer(range(12)))[np.arange(len(senones)), senones].mean()

    log_likelihood_gain = score_paths(mllr_scorer) - score_paths(create_gmm_scorer(input_model.gmms, features))
    assert log_likelihood_gain > 0.1


def test_hybrid_model_predicts_the_senones_of_test_speakers(training_run):
    model = training_run.calls["crf"].output_model
    features, paths = training_run.test_corpus.align(model)
    _, senones = gather_aligned_frames(features, paths)
    predictions = (model.hybrid.compute_scores(features.frames) + model.hybrid.log_priors).argmax(1)
    is_speech = senones >= 3
    assert np.mean(predictions[is_speech] == senones[is_speech]) > 0.5  # Chance is about 0.03.


def test_saved_and_pickled_model_gives_the_same_nbest_lists(training_run, tmp_path):
    training_run.recognizer.save(tmp_path / "model")
    restored_recognizer = pickle.loads(pickle.dumps(dscrf_jax.load(tmp_path / "model")))
    arguments = (TEST_SET.recordings[:12], 3, TEST_SET.speakers[:12])
    assert restored_recognizer.predict_nbest(*arguments) == training_run.recognizer.predict_nbest(*arguments)
    assert restored_recognizer.history_ == training_run.recognizer.history_


def test_use_adds_a_new_word_that_is_recognized_in_a_long_recording(training_run):
    recognizer = pickle.loads(pickle.dumps(training_run.recognizer))
    lexicon = {"SHIN": ["SH", "IH", "N"], "SAW": ["S", "AA"], "ME": ["M", "IY"]}
    recognizer.use({word: [phones] for word, phones in lexicon.items()}, ngram.train([["shin", "saw", "me"]], 1))
    words = ["SHIN", "SAW", "ME"] * 24
    samples, _ = synthesize_utterance(np.random.default_rng(1), words, noise_level=NOISE_LEVEL, lexicon=lexicon)
    assert len(samples) > 20.48 * SAMPLE_RATE  # Adaptation splits such a recording into segments.
    assert recognizer.predict([(samples, SAMPLE_RATE)]) == [" ".join(words)]
