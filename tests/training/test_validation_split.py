"""The validation split of the `deep` preset."""

import dataclasses

import numpy as np
import pytest

from dscrf_jax import DeepCRF
from dscrf_jax.features import Frames, Pipeline
from dscrf_jax.training import Corpus, _selection
from dscrf_jax.training._validation_split import index_duplicates, index_lexicon_entries, select_validation_folds


def create_corpus(values, length, labels=None):
    frames = Frames(np.full(len(values), length), np.repeat(values, length)[:, None].astype(np.float32))
    labels = np.zeros(len(values) * length, int) if labels is None else np.ravel(labels)
    return Corpus(Pipeline("arrays", dense_dim=1), list(range(labels.max() + 1)), frames, labels)


@pytest.mark.parametrize("seed", range(3))
def test_duplicates_and_segments_of_a_sequence_stay_on_one_side(seed):
    corpus = create_corpus(np.arange(200) % 50, 30)
    folds = np.reshape(select_validation_folds(corpus, index_duplicates(corpus), 10, seed), (2, 4, 50, 3))
    assert (folds == folds[:, :1, :, :1]).all()
    assert folds.mean((1, 2, 3)).tolist() == [0.2, 0.2]
    assert not folds.all(0).any()


@pytest.mark.parametrize(("group_count", "expected_fractions"), [(1000, [0.1]), (50, [0.2]), (5, [0.2, 0.2])])
def test_fewer_groups_need_more_validation_data(group_count, expected_fractions):
    folds = select_validation_folds(create_corpus(np.arange(1000), 50), np.arange(1000) % group_count, 64, seed=0)
    assert np.mean(folds, 1).tolist() == expected_fractions


def test_smallest_of_two_large_groups_is_held_out():
    groups = np.array([0] * 6 + [1] * 4)
    np.testing.assert_array_equal(select_validation_folds(create_corpus(range(10), 5), groups, 10, 0), [groups == 1])


def test_single_sequence_holds_out_its_end():
    [is_held_out] = select_validation_folds(create_corpus([0], 200), np.zeros(1, int), 10, seed=0)
    assert np.flatnonzero(is_held_out).tolist() == [16, 17, 18, 19]


def test_only_recording_of_a_label_is_not_held_out_as_a_whole():
    corpus = create_corpus(range(6), 100, np.repeat(np.arange(6), 100))
    [is_held_out] = select_validation_folds(corpus, np.arange(6), 10, seed=0)
    assert is_held_out.reshape(6, 10).tolist() == [[False] * 8 + [True] * 2] * 6


def test_tiny_group_is_not_enough_for_validation():
    groups = np.array([0] * 50 + [1] * 49 + [2])
    [is_held_out] = select_validation_folds(create_corpus(range(100), 5), groups, 10, seed=0)
    np.testing.assert_array_equal(is_held_out, groups > 0)


def test_sequences_of_weight_zero_are_not_held_out():
    corpus = create_corpus(range(100), 5)
    frames = dataclasses.replace(corpus.frames, weights=np.repeat(np.arange(100) < 10, 5).astype(float))
    folds = np.array(select_validation_folds(dataclasses.replace(corpus, frames=frames), np.arange(100), 10, seed=0))
    assert folds[:, :10].sum(1).tolist() == folds.sum(1).tolist() == [2, 2]


def test_label_sequences_that_repeat_by_chance_are_not_a_lexicon():
    labels = np.random.default_rng(0).integers(2, size=(500, 8))
    assert index_lexicon_entries(create_corpus(range(500), 8, labels)) is None


def test_repeated_label_sequences_are_a_lexicon():
    words = np.random.default_rng(0).integers(26, size=(100, 6))
    word_indices = np.arange(100) % 20
    entry_indices = index_lexicon_entries(create_corpus(range(100), 6, words[word_indices]))
    np.testing.assert_array_equal(entry_indices, word_indices)
    assert index_lexicon_entries(create_corpus(range(100), 6, words)) is None


def test_constant_label_sequences_are_not_a_lexicon():
    assert index_lexicon_entries(create_corpus(range(100), 6, np.repeat(np.arange(100) % 20, 6))) is None


def test_fit_holds_out_whole_groups(monkeypatch):
    def exit_with_masks(recipe, data):
        raise SystemExit(data.held_out_masks)

    monkeypatch.setattr(_selection, "_DeepTrainer", exit_with_masks)
    X = np.random.default_rng(0).normal(size=(200, 20, 2))
    with pytest.raises(SystemExit) as exit_request:
        DeepCRF().fit(X, (X[..., 0] > 0).astype(int), groups=[f"speaker {index % 20}" for index in range(200)])
    masks = np.reshape(exit_request.value.code, (2, 10, 20))
    assert (masks == masks[:, :1]).all()
    assert masks.mean() == 0.2
