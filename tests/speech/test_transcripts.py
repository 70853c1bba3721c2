"""Punctuation in transcripts, and stress marks in the lexicon."""

import pytest

from dscrf_jax.speech._lexicon import Lexicon

WORDS = ["well", "known", "don't", "'em", "U.S.", "x-ray", "dogs'", "dogs", "St. Louis", "Mr", "qu\xe9"]


@pytest.mark.parametrize(
    ("text", "expected_words"),
    [
        ('"Well, KNOWN!" — (well)...', ["well", "known", "well"]),
        ("well-known well—known well,known", ["well", "known"] * 3),
        ("‘Don’t,’ 'em.", ["don't", "'em"]),
        ("(U.S.), Mr. X-ray?", ["U.S.", "Mr", "x-ray"]),
        ("dogs', 'well' ¿Qué?", ["dogs'", "well", "qu\xe9"]),
        ("St. Louis, well", ["St. Louis", "well"]),
        ("<s> [laughter], <sil> </s>", ["[laughter]"]),
        ("Yak's, 3.5 50% & yak-well", ["Yak's", "3.5", "50%", "&", "yak", "well"]),
        ("well [door slams] known", ["well", "[door_slams]", "known"]),
        ("well[noise], {cough}<sil>known", ["well", "[noise]", "{cough}", "known"]),
        ("... ?", []),
    ],
)
def test_tokenize_transcripts_keeps_only_the_punctuation_of_entries(text, expected_words):
    lexicon = Lexicon.from_entries(dict.fromkeys(WORDS, "A"))
    assert lexicon.tokenize_transcripts([text], strict=False) == [expected_words]


def test_variants_that_differ_in_stress_share_their_states():
    lexicon = Lexicon.from_entries({"the": ["DH AH0", "DH AH1", "DH IY0"], "zoo": "Z UW1"})
    lexicon = lexicon.restrict_to_training_phones([["the"]])
    assert lexicon.phones == ["<sil>", "AH", "DH", "IY"]
    assert len(lexicon.get_pronunciation_states("the")) == 2
    assert lexicon.restore_stress("the", ["DH", "AH"]) == ["DH", "AH0"]
    assert lexicon.restore_stress("the", ["DH", "IY"]) == ["DH", "IY0"]


def test_model_with_stressed_phones_keeps_them_distinct():
    lexicon = Lexicon.from_entries({"a": "AH0", "uh": "AH1"}).restrict_to_phones(["<sil>", "AH0", "AH1"])
    assert [lexicon.get_pronunciation_states(word)[0][0, 0] for word in ("a", "uh")] == [1, 2]
