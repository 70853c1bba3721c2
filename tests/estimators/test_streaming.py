"""`CRF.fit_stream` and feature hashing."""

import json

import numpy as np
import pytest

from dscrf_jax import CRF, InputError, Template, estimators, load, training
from dscrf_jax.cli import _stream
from dscrf_jax.training import _corpus_stream
from tests.estimators.tagger_data import TINY_X, TINY_Y, get_column

TEMPLATE = Template("U0:%x[0,0]\nU1:%x[-1,1]/%x[0,1]\nB\nB1:%x[0,1]")
TOKENS_PER_CHUNK = 60


@pytest.fixture(autouse=True)
def use_small_chunks(monkeypatch):
    for module in (_corpus_stream, estimators, _stream):
        monkeypatch.setattr(module, "TOKENS_PER_CHUNK", TOKENS_PER_CHUNK)
    monkeypatch.setattr(_stream, "_MAX_RECENT_TOKENS", 4 * TOKENS_PER_CHUNK)


@pytest.fixture
def corpus(sentences):
    """The last sentence has a new word and a new label."""
    sentences = [*sentences, [["ha", "UH", "B-INTJ"], ["ha", "UH", "B-INTJ"]]]
    return get_column(sentences, slice(2)), get_column(sentences, 2)


def list_frames(pipeline, shards):
    """Returns the attribute names, labels and weights of every frame, sorted so that the packing does not matter."""
    frame_records = []
    for inputs, labels in shards:
        mask = np.asarray(inputs.mask)
        weights = np.ones(mask.shape)
        for weight_factor in (inputs.weights, inputs.frame_weights):
            if weight_factor is not None:
                weights = weights * weight_factor
        for attribute_ids, label, weight in zip(inputs.ids[mask], labels[mask], weights[mask], strict=True):
            attribute_names = sorted(
                pipeline.attributes[attribute_id] for attribute_id in attribute_ids if attribute_id >= 0
            )
            frame_records.append((attribute_names, label.tolist(), round(float(weight), 5)))
    return sorted(frame_records)


def assert_stream_is_encoded_like_a_list(encoder, X, y, weights):
    expected_corpus = encoder.encode(X, y, weights)
    spooled_corpus = training.spool_corpus(encoder, zip(X, y, weights, strict=True), None)
    streamed_corpus, shards = spooled_corpus.prototype, spooled_corpus.pack_shards()
    assert len(shards) > 1
    assert streamed_corpus.states == expected_corpus.states
    np.testing.assert_array_equal(streamed_corpus.allowed, expected_corpus.allowed)
    expected_frames = list_frames(expected_corpus.pipeline, [expected_corpus.pack()])
    assert list_frames(streamed_corpus.pipeline, shards) == expected_frames
    assert list_frames(streamed_corpus.pipeline, [spooled_corpus.gather_sequences().pack()]) == expected_frames


def test_fit_stream_matches_fit(corpus):
    X, y = corpus
    weights = np.where(np.arange(len(X)) < 30, 1, 2)
    settings = {"features": TEMPLATE, "min_freq": 2, "constraints": "auto"}
    expected_crf = CRF(**settings).fit(X, y, sample_weight=weights)
    streamed_crf = CRF(**settings).fit_stream(zip(X, y, weights, strict=True))
    assert streamed_crf.spec_ == expected_crf.spec_
    assert streamed_crf.result_.objective == pytest.approx(expected_crf.result_.objective, rel=1e-4)
    assert streamed_crf.state_features_ == pytest.approx(expected_crf.state_features_, abs=0.02)


def test_spool_corpus_encodes_partial_labels(corpus):
    X, y = corpus
    y = [[None, *labels[1:]] for labels in y[:3]] + y[3:]
    encoder = training.CorpusEncoder(features="text", min_freq=2, constraints="auto")
    assert_stream_is_encoded_like_a_list(encoder, X, y, np.ones(len(X)))


def test_spool_corpus_balances_classes_over_all_chunks(corpus):
    X, y = corpus
    encoder = training.CorpusEncoder(features="text", min_freq=2, class_weight="balanced")
    assert_stream_is_encoded_like_a_list(encoder, X, y, np.where(np.arange(len(X)) < 30, 1, 2))


def test_spool_corpus_accepts_chunks_without_labels_spans_or_weight(corpus):
    X, y = corpus
    unknown_labels = [[None] * len(labels) for labels in y]
    outside_labels = [["O"] * len(labels) for labels in y]
    weights = np.repeat([1, 1, 0, 1], len(X))
    encoder = training.CorpusEncoder(features="text", constraints="BIO")
    assert_stream_is_encoded_like_a_list(encoder, X * 4, unknown_labels + outside_labels + y + y, weights)


def test_fit_stream_trains_on_chunks_without_labels_or_weight(monkeypatch):
    monkeypatch.setattr(_corpus_stream, "TOKENS_PER_CHUNK", 9)
    X = TINY_X * 3
    y = [[None] * 3] * 3 + TINY_Y * 2
    weights = np.repeat([1, 0, 1], 3)
    expected_objective = CRF().fit(X, y, sample_weight=weights).result_.objective
    assert CRF().fit_stream(zip(X, y, weights, strict=True)).result_.objective == pytest.approx(
        expected_objective, rel=1e-4
    )


def test_hash_bits_bound_the_attribute_count(corpus):
    unhashed_corpus, hashed_corpus = (
        training.CorpusEncoder(features="text", hash_bits=bits).encode(*corpus) for bits in (None, 4)
    )
    assert len(hashed_corpus.pipeline.attributes) <= 16 < len(unhashed_corpus.pipeline.attributes)


def test_hashing_without_collisions_gives_the_same_saved_model(tmp_path):
    unhashed_crf = CRF().fit(TINY_X, TINY_Y)
    CRF(hash_bits=30).fit(TINY_X, TINY_Y).save(tmp_path)
    hashed_crf = load(tmp_path)
    assert hashed_crf.result_.objective == pytest.approx(unhashed_crf.result_.objective, rel=1e-4)
    assert hashed_crf.predict(TINY_X) == unhashed_crf.predict(TINY_X)
    assert hashed_crf.predict_single(TINY_X[0]) == TINY_Y[0]


def test_warm_start_rejects_other_hash_bits():
    crf = CRF(hash_bits=30, warm_start=True).fit(TINY_X, TINY_Y)
    with pytest.raises(InputError, match="hash_bits"):
        crf.set_params(hash_bits=5).fit_stream(zip(TINY_X, TINY_Y, strict=True))


def test_fit_stream_counts_the_sequence_index_from_the_start_of_the_stream(corpus):
    X, y = corpus
    y[33] = y[33][:-1]
    with pytest.raises(InputError, match="sequence 33"):
        CRF(features="text").fit_stream(zip(X, y, strict=True))


@pytest.mark.parametrize(("examples", "message"), [([], "stream is empty"), ([1], "example 0")])
def test_fit_stream_rejects_an_invalid_stream(examples, message):
    with pytest.raises(InputError, match=message):
        CRF().fit_stream(iter(examples))


def test_fit_stream_rejects_a_missing_scratch_directory(tmp_path):
    with pytest.raises(InputError, match="scratch"):
        CRF().fit_stream([], tmp_path / "missing")


@pytest.fixture
def file_lines(sentences):
    return [line for sentence in sentences * 3 for line in [*map(" ".join, sentence), ""]]


def test_train_command_with_stream_matches_training_in_memory(dscrf, file_lines, tmp_path):
    path = tmp_path / "train.txt"
    path.write_text("\n".join(file_lines))
    command = ["train", "--train", path, "--model", tmp_path / "model", "--json"]
    _, expected_stdout, expected_stderr = dscrf(*command, "--preset", "linear", "--pairs", "seen")
    _, stdout, stderr = dscrf(*command, "--stream")
    assert json.loads(stdout)["objective"] == pytest.approx(json.loads(expected_stdout)["objective"], rel=1e-4)
    assert "read 120 sequences, 804 tokens" in stderr
    assert stderr.splitlines()[-1] == expected_stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("invalid_line", "flags", "cause"),
    [("sees W I-VP", ["--constraints", "BIO"], "the constraints"), ("sees W", [], "2 columns")],
)
def test_train_command_with_stream_locates_an_error_in_a_late_chunk(
    dscrf, file_lines, tmp_path, invalid_line, flags, cause
):
    line_index = max(index for index, line in enumerate(file_lines) if line.endswith("B-VP"))
    file_lines[line_index] = invalid_line
    path = tmp_path / "train.txt"
    path.write_text("\n".join(file_lines))
    exit_status, _, stderr = dscrf("train", "--train", path, "--model", tmp_path / "model", "--stream", *flags)
    assert exit_status == 1
    assert stderr.splitlines()[-1].startswith(f"dscrf: {path}, line {line_index + 1}: ")
    assert cause in stderr.splitlines()[-1]
