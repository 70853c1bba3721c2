"""Detecting raw text, and converting it to truecased tokens and back."""

import pytest

from dscrf_jax import DataWarning
from dscrf_jax.translation._raw_text import RawTextCodec, is_raw_parallel_text, is_raw_text
from dscrf_jax.translation._text import split_sentences


@pytest.mark.parametrize(
    ("lines", "is_raw"),
    [(["A cat.", "Why?", "A title"], True), (["a cat .", "why ?", "in the u.s."], False), (["a cat", "", "b"], False)],
)
def test_is_raw_text_looks_for_attached_final_punctuation(lines, is_raw):
    assert is_raw_text(split_sentences(lines)) == is_raw


@pytest.mark.parametrize(
    ("language", "line", "expected_tokens"),
    [
        ("en", 'The cat isn\'t "Mr. Smith", is it?', "the cat isn &apos;t &quot; Mr. Smith &quot; , is it ?"),
        ("en", "Smith paid $3.50 at https://a.org/b.", "Smith paid $ 3.50 at https://a.org/b ."),
        ("en", "iPhone sales: up 1/2 at 10:30.", "iPhone sales : up 1/2 at 10:30 ."),
        ("en", "a@b.org saw the dog. The cat saw", "a@b.org saw the dog . the cat saw"),
        ("fr", "Voici l'homme.", "Voici l&apos; homme ."),
    ],
)
def test_decode_inverts_encode(language, line, expected_tokens):
    codec, _ = RawTextCodec(language).fit_encode(split_sentences(["The cat saw the dog of Smith."]))
    codec = RawTextCodec.from_description(codec.to_description())
    assert codec.encode(line) == expected_tokens.split()
    assert codec.encode_words(line.split()) == expected_tokens.split()
    assert codec.encode_words(expected_tokens.split()) == expected_tokens.split()
    assert codec.decode(expected_tokens) == line


def test_one_raw_side_causes_a_warning():
    with pytest.warns(DataWarning, match="only the target sentences"):
        assert not is_raw_parallel_text(split_sentences(["a cat ."]), split_sentences(["Un chat."]))
