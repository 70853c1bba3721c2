"""Metrics, scorers and the parsing of span labels."""

import pytest

from dscrf_jax import CRF, InputError, metrics, scorers

TOKENS = [["a"], ["b"], ["c"]]


@pytest.mark.parametrize(
    "label_text",
    ["B-X I-X B-X O B-Y", "I-X I-X B-X O I-Y", "B-X E-X S-X O S-Y", "B-X L-X U-X O U-Y", "I-X E-X I-X O I-Y"],
)
def test_spans_are_equal_in_every_scheme(label_text):
    assert metrics.spans(label_text.split()) == [(0, 2, "X"), (2, 3, "X"), (4, 5, "Y")]


def test_report_ends_a_span_at_a_type_change_or_sequence_boundary():
    scores = metrics.report([["B-X", "I-X"], ["I-X"]], [["B-X", "I-Y"], ["I-X"]])
    assert (scores["gold_spans"], scores["found_spans"], scores["correct_spans"]) == (2, 3, 1)
    assert scores["f1"] == pytest.approx(40)


def test_report_has_only_accuracy_for_non_span_labels():
    assert metrics.report([["NOUN", "B"]], [["NOUN", "VERB"]]) == {"tokens": 2, "accuracy": 50}


@pytest.fixture(scope="module")
def span_tagger():
    return CRF(c2=0.01).fit([TOKENS], [["B-X", "I-X", "B-Y"]])


@pytest.fixture(scope="module")
def part_of_speech_tagger():
    return CRF(c2=0.01).fit([TOKENS], [["DET", "NOUN", "VERB"]])


@pytest.mark.parametrize(
    ("scorer", "expected_score"),
    [(scorers.span_f1, 2 / 3), (scorers.flat_accuracy, 2 / 3), (scorers.sequence_accuracy, 0)],
)
def test_scorer_returns_a_fraction(span_tagger, scorer, expected_score):
    assert scorer(span_tagger, [TOKENS], [["B-X", "I-X", "O"]]) == pytest.approx(expected_score)


def test_span_f1_is_zero_without_gold_spans(span_tagger):
    assert scorers.span_f1(span_tagger, [TOKENS], [["O", "O", "O"]]) == 0


def test_span_f1_rejects_non_span_labels(part_of_speech_tagger):
    with pytest.raises(InputError, match="span_f1 needs span labels"):
        scorers.span_f1(part_of_speech_tagger, [TOKENS], [["DET", "NOUN", "VERB"]])


def test_score_rejects_a_label_that_differs_only_in_case(part_of_speech_tagger):
    with pytest.raises(InputError, match="'det' against 'DET'"):
        part_of_speech_tagger.score([TOKENS], [["det", "NOUN", "VERB"]])


def test_grobid_prefix_begins_a_span():
    gold = [["I-<name>", "<name>", "<name>"], ["I-<month>", "I-<year>", "<year>"]]
    predicted = [["I-<name>", "<town>", "<town>"], ["I-<month>", "I-<year>", "<town>"]]
    assert metrics.report(gold, predicted)["f1"] == 25
    assert metrics.spans([*gold[0], "I-<name>", "I-<other>", "<other>"]) == [(0, 3, "<name>"), (3, 4, "<name>")]
    assert metrics.spans(["I-<name>", "I-<name>"], classes=["B-<name>"]) == [(0, 2, "<name>")]
    assert metrics.spans(["B-X", "X", "O", "B-X"]) == [(0, 2, "X"), (3, 4, "X")]


@pytest.mark.parametrize(
    "gold_label_text",
    [
        "B-RATING I-RATING O B-DISH",
        "b-rating i-rating o b-dish",
        "B-Rating i-Rating o B-Dish",
        "B_Rating I_Rating O B-Dish ",
    ],
)
def test_span_labels_match_in_any_case(gold_label_text):
    predicted = [["B-Rating", "I-Rating", "O", "O"]]
    expected_report = metrics.report([["B-Rating", "I-Rating", "O", "B-Dish"]], predicted)
    assert metrics.report([gold_label_text.split()], predicted) == expected_report
    assert expected_report["f1"] == pytest.approx(200 / 3)


@pytest.mark.parametrize("label_text", ["b-per i-per o b-per", "B_Person I_Person O B_Person"])
def test_spans_accepts_lower_case_and_underscore_prefixes(label_text):
    assert [span[:2] for span in metrics.spans(label_text.split())] == [(0, 2), (3, 4)]


def test_accuracy_distinguishes_labels_whose_case_is_significant():
    assert metrics.accuracy([["a", "A", "q"]], [["a", "A", "Q"]]) == pytest.approx(2 / 3)


def test_are_span_labels_requires_a_variant_prefix_on_every_label():
    assert not metrics.are_span_labels(["B_M", "E_m", "C_M"])


def test_accuracy_rejects_non_span_labels_that_all_differ_in_case():
    with pytest.raises(InputError, match="only in letter case"):
        metrics.accuracy([["det", "noun"]], [["DET", "NOUN"]])


def test_accuracy_matches_labels_in_any_normal_form():
    assert metrics.accuracy([["e\u0301"]], [["é"]]) == 1


def test_untyped_labels_are_spans_only_within_a_scheme():
    scores = metrics.report([["S", "M", "L", "O", "B-X"], ["S"]], [["S", "O", "L", "O", "B-X"], ["M"]])
    assert (scores["gold_spans"], scores["found_spans"], scores["f1"]) == (1, 1, 100)
    assert not metrics.are_span_labels(["B", "S", "M", "L"])
    assert metrics.spans(["B", "M", "E", "S"]) == [(0, 3, ""), (3, 4, "")]


def test_unknown_gold_labels_are_not_scored():
    assert metrics.report([["N", None, "V"]], [["N", "N", "N"]]) == {"tokens": 2, "accuracy": 50}
    assert metrics.flat_accuracy_score([["N", None, {"N", "V"}]], [["N", "N", "V"]]) == 1
