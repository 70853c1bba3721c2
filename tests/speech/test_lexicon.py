"""Reading lexicon files, and matching transcripts against a lexicon."""

import pickle
import unicodedata

import pytest

from dscrf_jax import InputError, io
from dscrf_jax.speech._lexicon import Lexicon


@pytest.fixture
def parse_lexicon(tmp_path):
    """Reads text as a lexicon file, and returns each word's pronunciations as strings."""

    def parse_text(text):
        (tmp_path / "words.dic").write_text(text, "utf-8")
        entries = io.read_lexicon(tmp_path / "words.dic")
        return {word: [" ".join(phones) for phones in pronunciations] for word, pronunciations in entries.items()}

    return parse_text


def normalize_nfd(text):
    return unicodedata.normalize("NFD", text)


def test_read_lexicon_accepts_comments_variants_probabilities_and_duplicates(parse_lexicon):
    text = "\ufeff;;; title\n\nread R IY1 D # present\nread(2)\t0.5\tR EH1 D\nread R IY0 D\n"
    assert parse_lexicon(text) == {"read": ["R IY D", "R EH D"]}


def test_read_lexicon_reports_the_line_of_a_malformed_entry(parse_lexicon):
    with pytest.raises(InputError, match="line 2: expected a word and its phones"):
        parse_lexicon("a AH\nread,R IY D\n")


@pytest.mark.parametrize("vowel", ["AX", "IX", "AXR", "OH", "EL"])
def test_read_lexicon_drops_stress_from_vowels_outside_the_cmu_set(parse_lexicon, vowel):
    assert parse_lexicon(f"about {vowel}0 B AW1 T\n") == {"about": [f"{vowel} B AW T"]}


def test_read_lexicon_does_not_infer_tones_from_one_stray_digit(parse_lexicon):
    assert parse_lexicon("be B IY1\n" * 60 + "bah B AA3\n") == {"be": ["B IY"], "bah": ["B AA"]}


@pytest.mark.parametrize(
    "vowels", [["ao1", "ao3"], ["ao1", "ao2", "a1"], ["AO1", "AO2", "AO4"], ["a1", "a2"], ["A0", "I1", "U2"]]
)
def test_read_lexicon_keeps_tones(parse_lexicon, vowels):
    assert parse_lexicon("".join(f"ma m {vowel}\n" for vowel in vowels)) == {"ma": [f"m {vowel}" for vowel in vowels]}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("new\tN UW\nnew york\tN UW Y\nnew york(2)\tN Y\n", {"new": ["N UW"], "new york": ["N UW Y", "N Y"]}),
        ("new york\tN UW Y\n", {"new york": ["N UW Y"]}),
        ("vitamin B\tV B\n", {"vitamin B": ["V B"]}),
        ("NEW  N UW\nNEW YORK  N UW Y\n", {"NEW": ["N UW"], "NEW YORK": ["N UW Y"]}),
        ("be B IY\nbib B\tIY B\nE IY\t\n", {"be": ["B IY"], "bib": ["B IY B"], "E": ["IY"]}),
        ("be\tB\tIY\nbee 0.5\tB IY\t# note\n", {"be": ["B IY"], "bee": ["B IY"]}),
    ],
)
def test_read_lexicon_separates_a_multi_word_entry_from_its_phones(parse_lexicon, text, expected):
    assert parse_lexicon(text) == expected


def test_transcripts_match_a_multi_word_entry_with_spaces_or_underscores():
    lexicon = Lexicon.from_entries({"new": "N UW", "New York": "N UW Y"})
    assert lexicon.tokenize_transcripts(["new new york new", "NEW_YORK"]) == [["new", "New York", "new"], ["New York"]]


def test_lexicon_matches_words_and_phones_in_any_normal_form():
    lexicon = Lexicon.from_entries({normalize_nfd("été"): normalize_nfd("é t é"), "été": "é t", "Bühne": "b ü"})
    assert lexicon.entries[normalize_nfd("été")] == [["é", "t", "é"], ["é", "t"]]
    assert lexicon.tokenize_transcripts([f"ÉTÉ {normalize_nfd('bühne')}"]) == [[normalize_nfd("été"), "Bühne"]]
    assert lexicon.restrict_to_phones(["<sil>", "b", normalize_nfd("ü")]).entries == {
        "Bühne": [["b", normalize_nfd("ü")]]
    }


def test_missing_words_error_keeps_its_utterance_indices_when_pickled():
    with pytest.raises(InputError, match="'yak', first in utterance 1") as error_info:
        Lexicon.from_entries({"a": "A"}).tokenize_transcripts(["a", "yak a", "utterance yak"])
    assert pickle.loads(pickle.dumps(error_info.value)).first_utterance_by_word == {"yak": 1, "utterance": 2}
