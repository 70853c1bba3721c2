"""The cached encoders give the features of `Pipeline.encode`, or leave the input to it."""

import numpy as np
import pytest

from dscrf_jax import ModelError, Template
from dscrf_jax.features import PackedNames, _cached_encoders, _hash_index, fit_pipeline
from dscrf_jax.features._hash_index import HashIndex, hash_strings

WORDS = ["", "a", "B", "a/", "/b", "\0", "\u00e9", "e\u0301", "\U0001f600", "\ud800", "_B-1", "McCoy's", "1984"]
DICTS = [[{"word": "a", "size": 2.5, "title": True}, {"word": "\u00e9", "size": -1, "title": False}]]


def sample_sentences(rng, count):
    return [
        [[WORDS[word], "label", f"p{tag}"] for word, tag in rng.integers([len(WORDS), 3], size=(length, 2))]
        for length in rng.integers(1, 8, count)
    ]


def to_matrix(frames, pipeline):
    values = np.ones(frames.ids.shape) if frames.values is None else frames.values
    return np.einsum("ts,tsa->ta", values, frames.ids[..., None] == np.arange(len(pipeline.attributes)))


@pytest.mark.parametrize(
    "features", ["text", Template("U:%x[-1,0]/%x[0,2].\nUbias\nu2:%suffix1[3,0]%x[-2,0]\nU3%shape[0,0]>\nB")]
)
def test_template_encoder_matches_the_pipeline(features, monkeypatch):
    monkeypatch.setattr(_cached_encoders, "_MAX_CACHE_ENTRIES", 5)
    rng = np.random.default_rng(0)
    pipeline, _ = fit_pipeline(sample_sentences(rng, 8), features, label_column=1)
    encoder = pipeline.create_cached_encoder()
    sentences = sample_sentences(rng, 20)
    assert 0.05 < (pipeline.encode(sentences).ids < 0).mean() < 0.9
    for sentence in sentences:
        expected = pipeline.encode([sentence]).ids
        np.testing.assert_array_equal(encoder.encode(sentence).ids, expected)
        np.testing.assert_array_equal(encoder.encode([(word, tag) for word, _, tag in sentence]).ids, expected)


@pytest.mark.parametrize(
    "sentence", [[], "ab", [["a"], ["a", "b"]], [["a", "b", "c"]], ["a", 1], [[1]], [[]], [{"a": 1}], ["a" * 300]]
)
def test_template_encoder_leaves_other_input_to_the_pipeline(sentence):
    pipeline, _ = fit_pipeline([["a", "b"]], "text")
    assert pipeline.create_cached_encoder().encode(sentence) is None


@pytest.mark.parametrize(
    "sentence",
    [
        DICTS[0],
        [{"word": "e\u0301", "new": 3}, {}, {"word": "unseen", "size": 0}, {"word:a": 0.5, "word": "a", "title": 1}],
        [["word:a", "size", "size"], ["unseen"]],
    ],
)
def test_dict_encoder_matches_the_pipeline(sentence):
    pipeline, _ = fit_pipeline(DICTS)
    actual = pipeline.create_cached_encoder().encode(sentence)
    np.testing.assert_array_equal(to_matrix(actual, pipeline), to_matrix(pipeline.encode([sentence]), pipeline))


@pytest.mark.parametrize(
    "token", [{"size": np.nan}, {"size": 10**400}, {"size": None}, {"word": {"a": 1}}, {1: "a"}, ["word:a"], "word:a"]
)
def test_dict_encoder_leaves_other_input_to_the_pipeline(token):
    encoder = fit_pipeline(DICTS)[0].create_cached_encoder()
    assert encoder.encode([{"word": "a"}, token]) is None


@pytest.mark.parametrize("name_count", [0, 1, 2, 5000])
def test_hash_index_finds_exactly_its_names(name_count):
    queries = [*WORDS, *(f"U{number % 7}:{number}" for number in range(6000))]
    hash_index = HashIndex.from_names(queries[:name_count])
    expected = [index if index < name_count else -1 for index in range(len(queries))]
    assert hash_index.look_up(hash_strings(queries).values).tolist() == expected
    assert list(map(hash_index.find_name, queries)) == expected


def test_hash_index_accepts_the_empty_name_in_any_vocabulary():
    for name_count in range(200, 2000, 45):
        names = [*(f"w{number}" for number in range(name_count)), ""]
        assert HashIndex.from_names(names).look_up(hash_strings(names).values).tolist() == list(range(len(names)))


def test_hash_index_raises_after_the_last_round(monkeypatch):
    monkeypatch.setattr(_hash_index, "_MAX_ROUNDS", 1)
    with pytest.raises(ModelError, match="collides in all 1 rounds"):
        HashIndex.from_names(list(map(str, range(5000))))


def test_hash_index_accepts_a_repeated_name():
    assert HashIndex.from_names(["a", "b", "a"]).find_name("a") in (0, 2)


def test_packed_names_read_like_the_list():
    names = PackedNames(PackedNames.pack(WORDS))
    assert (list(names), names[-1], names[2:4]) == (WORDS, WORDS[-1], WORDS[2:4])
