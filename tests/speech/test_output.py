"""Word error rates, ROVER, and the CTM and TextGrid formats."""

import unicodedata

from dscrf_jax import speech

NFD_WORD = unicodedata.normalize("NFD", "été")


def test_word_errors_counts_each_edit_type():
    errors = speech.word_errors(["a b c d", "", "e"], ["A x c", "y", ["e"]])
    assert (errors.wer, errors.words) == (60, 5)
    assert (errors.substitutions, errors.deletions, errors.insertions) == (1, 1, 1)


def test_word_errors_ignores_case_and_normal_form_and_splits_phrases():
    assert speech.word_errors(["été", ["New York"]], [NFD_WORD.upper(), "new york"]).wer == 0


def test_vote_takes_the_majority_and_breaks_ties_by_system_order():
    assert speech.vote([["x b c", "", "p"], ["a b", "y", "q"], ["a z c w", "", "r"]]) == ["a b c", "", "p"]


def test_vote_counts_normal_forms_as_one_word():
    assert speech.vote([["a"], ["été"], [NFD_WORD]]) == ["été"]


def test_ctm_writes_a_multi_word_entry_with_underscores():
    alignment = speech.Alignment([speech.Interval("New York", 0, 1)], [], 1)
    assert alignment.ctm("a") == ["a 1 0.0000 1.0000 New_York"]


def test_textgrid_escapes_quotes_and_fills_gaps():
    lines = [line.strip() for line in speech.Alignment([speech.Interval('"E"', 0.25, 0.5)], [], 1).textgrid()]
    labels = [line.removeprefix("text = ") for line in lines if line.startswith("text = ")]
    assert labels == ['""', '"""E"""', '""', '""']  # Three intervals of words, and one of phones.
