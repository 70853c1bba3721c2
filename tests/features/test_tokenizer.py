"""Splitting raw text into tokens."""

import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dscrf_jax.features import Tokenizer, fit_tokenizer

TREEBANK_TEXT = "Mr. Lee does n't sell 3.5 tons , at the U.S. 's well-known price ."


@pytest.mark.parametrize(
    "word", ["မြန်မာ", "ខ្មែរ", "می\u200cخواهم", "soft\xadhyphen", "ສະບາຍດີ", "தமிழ்", "Vie\u0323\u0302t", "か\u3099"]
)
def test_tokenizer_keeps_combining_marks_and_joiners_inside_words(word):
    assert Tokenizer().split(f"({word})") == ["(", word, ")"]


@pytest.mark.parametrize(
    ("training_text", "text", "expected"),
    [
        (TREEBANK_TEXT, "Mr. Ng isn't in the U.K., 10.25.", "Mr. Ng is n't in the U.K. , 10.25 ."),
        (TREEBANK_TEXT, "Ada\u2019s ill-bred dog.", "Ada \u2019s ill-bred dog ."),
        ("the U . S . has 3 . 5 well - known tons", "U.K. 2.5 ill-bred", "U . K . 2 . 5 ill - bred"),
        ("we don't know Ada's dog .", "they're Tom's.", "they're Tom's ."),
        ("l' eau et l' air .", "l'arbre.", "l' arbre ."),
        ("Lee, A., Title, 1990.", "Ng, B. (2001).", "Ng, B. (2001)."),
        ("東京 大学 に 行く", "東京に行く", "東京 に 行く"),
        ("東 京 に 行 く", "東京に", "東 京 に"),
        ("ฉัน กิน ข้าว", "ฉันกินข้าว", "ฉัน กิน ข้าว"),
    ],
)
def test_fit_tokenizer_reproduces_the_training_boundaries(training_text, text, expected):
    assert fit_tokenizer(training_text.split()).split(text) == expected.split()


@settings(derandomize=True, deadline=None, database=None, max_examples=150)
@given(st.text("aUSné3 .,-'東がก", max_size=12))
def test_tokens_cover_the_text_in_any_normal_form(text):
    tokenizer = fit_tokenizer([*TREEBANK_TEXT.split(), "né.", "東が", "กก"])
    tokens = tokenizer.split(text)
    assert "".join(tokens) == text.replace(" ", "")
    decomposed_tokens = tokenizer.split(unicodedata.normalize("NFD", text))
    assert [unicodedata.normalize("NFC", token) for token in decomposed_tokens] == tokens
