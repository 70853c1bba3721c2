"""`DeepCRF.fit_stream`: the bounded vocabulary, the samples, the shuffled blocks and the fit."""

import collections
import itertools

import numpy as np
import pytest

from dscrf_jax import DeepCRF, InputError, load, training
from dscrf_jax.errors import DataWarning, ModelError
from dscrf_jax.serialization import storage
from dscrf_jax.training import _corpus_stream, _stream_sampling, _stream_validation
from dscrf_jax.training._selection_stream import _compute_pass_count
from dscrf_jax.training._stream_sampling import draw_sample, shuffle_into_blocks
from dscrf_jax.training._stream_scaling import scale_sample
from dscrf_jax.training._stream_vocabulary import ItemCounter
from tests.estimators.streaming_data import SAMPLE_TOKENS, XOR_SETTINGS, generate_xor_examples, shrink_sizes


@pytest.fixture(autouse=True)
def use_small_sizes(monkeypatch):
    shrink_sizes(monkeypatch.setattr)


@pytest.fixture
def sorted_corpus():
    """4,010 frames that hold their own index. The labels are sorted, and only the last sequence has the third."""
    X = list(np.arange(4010.0).reshape(-1, 10, 1))
    y = [["a"] * 10] * 200 + [["b"] * 10] * 200 + [["c"] * 10]
    return training.spool_corpus(training.CorpusEncoder(), zip(X, y, strict=True), None)


def list_frame_indices(corpus):
    return corpus.frames.dense[:, 0].astype(int).tolist()


def test_bounded_counter_finds_an_item_that_is_frequent_only_at_the_end():
    counter = ItemCounter(item_limit=4)
    for chunk_index in range(40):
        counter.add_items([f"rare {chunk_index} {index}" for index in range(10)])
        counter.add_items([f"early {index}" for index in range(6)] if chunk_index < 3 else ["late"], 2)
        assert len(counter.get_items()) <= 12
    assert counter.list_frequent_items(1, 1) == ["late"]


def test_bounded_vocabulary_has_the_most_frequent_attributes(monkeypatch):
    monkeypatch.setattr(_corpus_stream, "_MAX_ATTRIBUTES", 10)
    words = np.random.default_rng(0).zipf(1.5, (400, 10)).astype(str).tolist()
    examples = [([[word] for word in sentence], ["a", "b"] * 5) for sentence in words]
    corpus = training.spool_corpus(training.CorpusEncoder(), examples, None, max_unbounded_tokens=SAMPLE_TOKENS)
    expected_counts = dict(collections.Counter(np.ravel(words)).most_common(10))
    attributes = corpus.prototype.pipeline.attributes
    ids = corpus.gather_sequences().frames.ids
    assert collections.Counter(attributes[index] for index in ids[ids >= 0]) == expected_counts


def test_gathered_chunks_may_differ_in_slots_values_and_overflow():
    X = [[{"a": 1}] * 500, [{"a": 2.5, "b": 1}] * 500, [{"b": 1}] * 499 + [dict.fromkeys(map(str, range(200)), 3.0)]]
    y = [["x", "y"] * 250] * 3
    encoder = training.CorpusEncoder()
    corpora = encoder.encode(X, y), training.spool_corpus(encoder, zip(X, y, strict=True), None).gather_sequences()

    def list_entries(corpus):
        frames = corpus.frames
        frame_indices, slots = np.nonzero(frames.ids >= 0)
        slot_entries = zip(
            frame_indices, frames.ids[frame_indices, slots], frames.values[frame_indices, slots], strict=True
        )
        entries = [*slot_entries, *zip(*frames.overflow, strict=True)]
        return sorted((frame, corpus.pipeline.attributes[index], value) for frame, index, value in entries)

    assert list_entries(corpora[1]) == list_entries(corpora[0])


def test_sample_of_a_sorted_corpus_is_proportional_and_has_every_label(sorted_corpus):
    label_counts = np.bincount(draw_sample(sorted_corpus, SAMPLE_TOKENS, seed=0).labels)
    assert label_counts == pytest.approx([SAMPLE_TOKENS / 2, SAMPLE_TOKENS / 2, 10], rel=0.1)


def spool_examples(X, y, **options):
    return training.spool_corpus(training.CorpusEncoder(), zip(X, y, strict=True), None, **options)


def split_corpus(corpus, max_length=1024, seed=0, has_lexicon=False):
    """Returns the training data and the validation data."""
    split = _stream_validation.ValidationSplit(corpus, max_length, seed, has_lexicon)
    training_data = corpus.map_chunks(split.select_training_data).gather_sequences()
    return training_data, corpus.gather_sequences(split.select_validation_data)


def test_validation_and_training_data_partition_the_corpus(sorted_corpus, monkeypatch):
    training_data, validation_data = split_corpus(sorted_corpus, max_length=5)
    assert sorted(list_frame_indices(training_data) + list_frame_indices(validation_data)) == [*range(4010)]
    assert len(validation_data.labels) == 205  # 5% of 4,010, rounded up to whole segments.
    monkeypatch.setattr(_stream_validation, "_MAX_VALIDATION_TOKENS", 100)
    assert len(split_corpus(sorted_corpus, max_length=5)[1].labels) == 100


def test_training_data_keeps_every_label(sorted_corpus, monkeypatch):
    monkeypatch.setattr(_stream_validation, "_MAX_VALIDATION_FRACTION", 1)
    training_data, _ = split_corpus(sorted_corpus)
    assert training_data.labels[training_data.find_supervised_frames()].tolist() == [0] * 10 + [1] * 10 + [2] * 10


def test_validation_takes_its_fraction_of_only_the_labeled_sequences():
    y = [["a", "b"] if index % 33 == 0 else [None, None] for index in range(3300)]
    training_data, validation_data = split_corpus(spool_examples(np.arange(6600.0).reshape(-1, 2, 1), y))
    assert [data.find_supervised_frames().sum() for data in (training_data, validation_data)] == [190, 10]


def test_duplicates_are_held_out_from_chunks_with_other_slots_and_values():
    sentences = [[{f"word {index}": 1}] * 5 for index in range(99)]
    X = [*sentences, [{"x": 1}] * 5, *sentences[::-1], [{"x": 2.5, "y": 1, "z": 1}] * 5]
    training_data, validation_data = split_corpus(spool_examples(X, [list("ababa")] * 200))
    assert len(validation_data.labels) in (50, 55)
    assert not set(validation_data.frames.ids[:, 0]) & set(training_data.frames.ids[:, 0])


def test_lexicon_entries_are_held_out_as_a_whole_and_subsampled(monkeypatch):
    monkeypatch.setattr(_stream_validation, "_MAX_VALIDATION_TOKENS", 100)
    y = [list(word) for word in itertools.permutations("abcd") for _ in range(50)]
    corpus = spool_examples(np.arange(4800.0).reshape(-1, 4, 1), y)
    training_data, validation_data = split_corpus(corpus, has_lexicon=True)
    training_words, validation_words = (
        set(map(tuple, data.labels.reshape(-1, 4))) for data in (training_data, validation_data)
    )
    assert (len(training_words), len(validation_words), len(training_words | validation_words)) == (22, 2, 24)
    assert len(validation_data.labels) == pytest.approx(100, rel=0.5)


@pytest.mark.parametrize("uses_dicts", [False, True])
def test_scaling_keeps_a_feature_that_is_constant_in_the_sample(uses_dicts):
    values = np.stack([np.random.default_rng(0).normal(size=(400, 10)), np.full((400, 10), 20.0)], -1)
    values[300:308, :, 1] = 21
    values[350, 0, 0] = 1e6
    X = [[{"a": a, "b": b} for a, b in sequence] for sequence in values.tolist()] if uses_dicts else values
    corpus = spool_examples(X, [["x", "y"] * 5] * 400)
    sample = corpus.gather_sequences(chunk_indices={0})
    with pytest.warns(DataWarning, match="outliers in 1 of 4,000 training frames") as records:
        pipeline = scale_sample(corpus, sample, lambda data: data.scale_features(0)).pipeline
    assert len(records) == 1
    frames = pipeline.scale(corpus.gather_sequences().frames, is_training=True)
    scaled_values = (frames.values if uses_dicts else frames.dense)[:, 1]
    assert np.flatnonzero(scaled_values > scaled_values[0] + 1).tolist() == [*range(3000, 3080)]


def test_bounded_vocabulary_does_not_depend_on_the_order_of_the_examples(monkeypatch):
    monkeypatch.setattr(_corpus_stream, "_MAX_ATTRIBUTES", 4)
    X = [[[word]] * 200 for word in "fbzdzaec"]
    for sequences in (X, X[::-1]):
        corpus = spool_examples(sequences, [["x", "y"] * 100] * 8, max_unbounded_tokens=SAMPLE_TOKENS)
        assert corpus.prototype.pipeline.attributes == ["z", "a", "b", "c"]


def test_each_pass_has_every_frame_once_in_mixed_blocks_of_one_shape(sorted_corpus):
    block_stream, epochs_per_pass = shuffle_into_blocks(sorted_corpus, seed=0)
    frame_orders = []
    for first_epoch in (1, 1 + epochs_per_pass):
        epochs = range(first_epoch, first_epoch + epochs_per_pass)
        blocks = [block for epoch in epochs for block in block_stream.read_blocks(epoch)]
        assert {labels.shape for _, labels in blocks} == {(32, 32)}
        assert all({0, 1} <= set(labels[inputs.mask]) for inputs, labels in blocks)
        frame_orders.append(np.concatenate([inputs.dense[inputs.mask][:, 0] for inputs, _ in blocks]).tolist())
    assert epochs_per_pass == 2
    assert frame_orders[0] != frame_orders[1]
    assert sorted(frame_orders[0]) == sorted(frame_orders[1]) == [*range(4010)]


def test_pass_count_falls_with_the_size_of_the_corpus():
    assert [_compute_pass_count(10, SAMPLE_TOKENS * factor) for factor in (1, 4, 100, 10**4)] == [10, 5, 1, 1]


def test_corpus_within_the_sample_gives_the_model_of_fit():
    X, y = generate_xor_examples(30, seed=0)
    expected_tagger = DeepCRF().fit(X, y)
    tagger = DeepCRF().fit_stream(zip(X, y, strict=True))
    assert (tagger.spec_, tagger.pipeline_) == (expected_tagger.spec_, expected_tagger.pipeline_)
    assert list(tagger.weights()) == list(expected_tagger.weights())


def test_fit_stream_learns_what_a_linear_model_cannot_and_resumes(tmp_path, monkeypatch):
    examples = list(zip(*generate_xor_examples(500, seed=0), strict=True))
    expected_tagger = DeepCRF(**XOR_SETTINGS).fit_stream(iter(examples))
    assert expected_tagger.score(*generate_xor_examples(30, seed=1)) > 0.9

    pack_block = _stream_sampling._pack_block
    block_count = 0

    def interrupt_once(*arguments):
        nonlocal block_count
        block_count += 1
        if block_count == 20:
            raise KeyboardInterrupt
        return pack_block(*arguments)

    monkeypatch.setattr(_stream_sampling, "_pack_block", interrupt_once)
    tagger = DeepCRF(checkpoint=str(tmp_path / "checkpoint"), **XOR_SETTINGS)
    with pytest.raises(KeyboardInterrupt):
        tagger.fit_stream(iter(examples))
    tagger.fit_stream(iter(examples)).save(tmp_path / "model")
    assert block_count < 35  # A run from the start reads 26 blocks.
    assert list(load(tmp_path / "model").weights()) == list(expected_tagger.weights())


@pytest.mark.parametrize("settings", [{"preset": "stacked"}, {"epochs": 0}])
def test_fit_stream_rejects_another_procedure(settings):
    with pytest.raises(InputError, match="preset='deep'"):
        DeepCRF(**settings).fit_stream([])


def test_fit_stream_rejects_hash_bits():
    with pytest.raises(InputError, match="does not support hash_bits, got 20"):
        DeepCRF(hash_bits=20).fit_stream([])


def test_fit_stream_rejects_the_checkpoint_of_a_fit_in_memory_before_training(tmp_path):
    storage.save(tmp_path, {"run": "in memory"}, {"weights": np.zeros(1)})
    with pytest.raises(ModelError, match="the checkpoint of a fit in memory"):
        DeepCRF(checkpoint=str(tmp_path)).fit_stream(zip(*generate_xor_examples(100, seed=0), strict=True))
    assert not (tmp_path / "joint").exists()
