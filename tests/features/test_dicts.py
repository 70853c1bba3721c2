"""Feature dicts and attribute lists, compared with python-crfsuite."""

import numpy as np
import pycrfsuite
import pytest

from dscrf_jax import InputError
from dscrf_jax.features import fit_pipeline
from tests.features.helpers import decode_features, decode_names, load_format_1_record

BYTES_TOKEN = {b"w": "é", "v": "é".encode(), "é".encode(): 2.0}


def test_nested_dicts_flatten_as_in_python_crfsuite():
    tokens = [
        {"w": "1.5", "n": -2.5, "t": True, "f": False, "d": {"a": "b", "c": 3}, "l": ["x", "x"], "s": {"y"}},
        ["p", "p"],
    ]
    expected_features = pycrfsuite.ItemSequence(tokens).items()
    # `items()` returns a repeated attribute once, but its values add up in the model.
    expected_features[0]["l:x"] = 2
    expected_features[1]["p"] = 2
    assert decode_features(*fit_pipeline([tokens])) == expected_features


def test_vector_values_become_dense_features():
    _, frames = fit_pipeline([[{"w": "a", "v": np.array([1, 2])}, {"w": "b"}, {"v": [3.0, 4.0]}]])
    assert frames.dense.tolist() == [[1, 2], [0, 0], [3, 4]]


def test_encode_rejects_a_vector_of_the_wrong_size():
    pipeline, _ = fit_pipeline([[{"v": np.ones(2)}]])
    with pytest.raises(InputError, match="position 0: vector 'v' has 3 values, expected 2"):
        pipeline.encode([[{"v": np.ones(3)}]])


@pytest.mark.parametrize(
    "tokens", [[BYTES_TOKEN], [[b"a", "b"]], [BYTES_TOKEN | {b"n": {b"k": b"v", "l": [b"x"]}}, [b"a"]]]
)
def test_bytes_decode_as_in_python_crfsuite(tokens):
    expected_features = list(map(sorted, pycrfsuite.ItemSequence(tokens).items()))
    assert decode_names(*fit_pipeline([tokens])) == expected_features


def test_format_1_pipeline_names_bytes_keys_by_their_repr():
    pipeline = load_format_1_record("Pipeline", {"kind": "dicts", "attributes": ["b'w':a"]})
    assert pipeline.encode([[{b"w": "a"}]]).ids.tolist() == [[0]]


def test_item_sequence_encodes_like_its_dicts():
    tokens = [{"w": "a", "n": 2.0}, {"w": "b"}]
    expected_features = [["n", "w:a"], ["w:b"]]
    pipeline, frames = fit_pipeline([pycrfsuite.ItemSequence(tokens)])
    assert decode_names(pipeline, frames) == expected_features
    assert decode_names(pipeline, pipeline.encode([pycrfsuite.ItemSequence(tokens), tokens])) == expected_features * 2


@pytest.mark.parametrize(
    ("training_token", "unseen_value_token", "unknown_key_token", "expected_key"),
    [
        ({"word": "a"}, {"word": "z"}, {"token": "a"}, "'word'"),
        ({"-1:word": "a:b"}, {"-1:word": "z"}, {"-1:token": "a"}, "'-1:word"),
        ({"length": 3}, {"length": 0}, {"size": 3}, "'length'"),
        ({"word": "a"}, {"word": "z", "other": 1}, {}, "'word'"),
        ({"grams": ["ab"]}, {"grams": ["zz"]}, ["ab"], "'grams'"),
        (["word=a"], ["word=z"], ["token=a"], "'word'"),
        (["word=a"], ["word=z"], {"word": "a"}, "'word'"),
        (["cat"], ["dog"], {"word": "cat"}, "'cat'"),
        ({f"w{index}": 1 for index in range(200)}, {"dog": 1}, {"dog": 0.5}, "'w0'"),
        ({"word": "a", "v": np.ones(2)}, {"v": np.ones(2)}, {"word": "a", "vector": np.ones(2)}, r"\['v'\]"),
    ],
)
def test_encode_requires_a_known_key(training_token, unseen_value_token, unknown_key_token, expected_key):
    pipeline, _ = fit_pipeline([[training_token]])
    assert pipeline.encode([[unseen_value_token]]).lengths.tolist() == [1]
    assert pipeline.encode([[]]).lengths.tolist() == [0]
    with pytest.raises(InputError, match=f"expect.* {expected_key}"):
        pipeline.encode([[unknown_key_token]])


def test_encode_accepts_a_batch_in_which_one_token_has_a_known_key():
    pipeline, _ = fit_pipeline([[{"word": "a"}]])
    assert pipeline.encode([[{"token": "a"}], [{"word": "z"}]]).ids.tolist() == [[-1], [-1]]


def test_encode_requires_a_known_key_with_hash_bits():
    pipeline, _ = fit_pipeline([[{"word": "a"}]], hash_bits=20)
    assert pipeline.encode([[{"word": "z"}]]).ids.tolist() == [[-1]]
    with pytest.raises(InputError, match="expected 'word', got 'token'"):
        pipeline.encode([[{"token": "a"}]])


def test_after_merges_key_prefixes():
    earlier_pipeline, _ = fit_pipeline([[{"word": "a"}]], hash_bits=20)
    pipeline, frames = fit_pipeline([[{"token": "a"}]], hash_bits=20)
    merged_pipeline, _ = pipeline.after(earlier_pipeline, frames, 0)
    assert merged_pipeline.key_prefixes == ["token:", "word:"]
