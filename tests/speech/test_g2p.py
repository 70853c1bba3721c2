"""Letter-to-phoneme conversion, on a language whose spelling rules are known."""

import re

import numpy as np

from dscrf_jax import speech
from dscrf_jax.speech._lexicon import Lexicon
from dscrf_jax.speech._unknown_words import pronounce_unknown_words

PHONES_BY_SPELLING = {"sh": "SH", "x": "K S", "c": "K", "s": "S", "t": "T", "a": "AA", "i": "IY", "o": "OW"}


def pronounce_by_rule(word):
    """A `c` before `i` is S, a final `e` is silent, and the first vowel is stressed."""
    spellings = re.findall("sh|.", word.removesuffix("e").replace("ci", "si"))
    phones = " ".join(map(PHONES_BY_SPELLING.get, spellings))
    return re.sub("AA|IY|OW", r"\g<0>0", phones).replace("0", "1", 1).split()


def generate_words(word_count):
    rng = np.random.default_rng(0)
    syllables = [consonant + vowel for consonant in ("sh", "x", "c", "s", "t") for vowel in "aio"]
    words = ("".join(rng.choice(syllables, 2)) + rng.choice(["", "t", "te"]) for _ in range(3 * word_count))
    return list(dict.fromkeys(words))[:word_count]


def test_guess_pronunciations_learns_context_rules_and_stress():
    words = generate_words(230)
    lexicon = {word.upper(): [pronounce_by_rule(word)] for word in words[30:]}
    *predictions, accented, with_digit, other_script = speech.guess_pronunciations(
        [*words[:30], "Sh\xe1-ci", "ta2", "да"], lexicon
    )
    assert predictions == list(map(pronounce_by_rule, words[:30]))
    assert accented == ["SH", "AA1", "S", "IY0"]
    assert with_digit is other_script is None


def test_no_model_is_trained_for_numbers_and_annotations(monkeypatch):
    monkeypatch.delattr("dscrf_jax.speech._unknown_words.LetterToPhonemeModel")
    pronunciations = pronounce_unknown_words(["1984", "[cough]"], Lexicon.from_entries({"a": "A"}))
    assert pronunciations == {"1984": ["spn"], "[cough]": ["spn"]}
