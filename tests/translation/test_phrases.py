"""Compares phrase extraction and scoring with their definitions, and tests the Moses file format."""

import collections
import itertools
import math
from typing import NamedTuple

import numpy as np
import pytest

from dscrf_jax import InputError
from dscrf_jax.errors import DataWarning
from dscrf_jax.translation import phrase_table, read_table, write_table
from dscrf_jax.translation.phrases import SCORES, Ibm1Lexicon, compute_noisy_or_scores

SOURCE_SIDE, TARGET_SIDE = range(2)
MONOTONE, SWAP, DISCONTINUOUS = range(3)


class PhraseOccurrence(NamedTuple):
    """A consistent pair of spans in one sentence pair."""

    source: list[str]
    target: list[str]
    links: list[tuple[int, int]]
    source_span: range
    target_span: range

    @property
    def phrase_pair(self):
        source_phrase = " ".join(self.source[position] for position in self.source_span)
        target_phrase = " ".join(self.target[position] for position in self.target_span)
        return source_phrase, target_phrase


def generate_aligned_text(seed):
    """Generates source sentences, target sentences, and random links that favour the diagonal."""
    rng = np.random.default_rng(seed)
    source = [rng.choice(list("abc"), rng.integers(7)).tolist() for _ in range(25)]
    target = [rng.choice(list("xyz"), rng.integers(7)).tolist() for _ in range(25)]
    links = []
    for source_words, target_words in zip(source, target, strict=True):
        candidate_links = itertools.product(range(len(source_words)), range(len(target_words)))
        links.append([link for link in candidate_links if rng.random() < 0.4 / (1 + abs(link[0] - link[1]))])
    return source, target, links


def list_spans(words, max_length):
    span_bounds = itertools.combinations(range(len(words) + 1), 2)
    return [range(start, stop) for start, stop in span_bounds if stop - start <= max_length]


def enumerate_occurrences(aligned_text, max_length):
    """Yields the span pairs that contain a link, and in which every link has both ends inside or both outside."""
    for source, target, links in zip(*aligned_text, strict=True):
        for source_span, target_span in itertools.product(
            list_spans(source, max_length), list_spans(target, max_length)
        ):
            has_source_inside = [source_position in source_span for source_position, _ in links]
            has_target_inside = [target_position in target_span for _, target_position in links]
            if any(has_source_inside) and has_source_inside == has_target_inside:
                yield PhraseOccurrence(source, target, links, source_span, target_span)


def compute_relative_frequency(counts_by_pair, pair, conditioning_side):
    conditioning_text = pair[conditioning_side]
    conditioning_total = sum(
        count for other_pair, count in counts_by_pair.items() if other_pair[conditioning_side] == conditioning_text
    )
    return counts_by_pair[pair] / conditioning_total


def count_linked_words(aligned_text):
    """Counts the word pairs of all links. An unaligned word is paired with None."""
    word_pair_counts = collections.Counter()
    for source, target, links in zip(*aligned_text, strict=True):
        aligned_sources = {source_position for source_position, _ in links}
        aligned_targets = {target_position for _, target_position in links}
        word_pair_counts.update(
            (source[source_position], target[target_position]) for source_position, target_position in links
        )
        word_pair_counts.update((word, None) for position, word in enumerate(source) if position not in aligned_sources)
        word_pair_counts.update((None, word) for position, word in enumerate(target) if position not in aligned_targets)
    return word_pair_counts


def compute_target_lexical_weight(occurrence, word_pair_counts):
    word_probs = []
    for position in occurrence.target_span:
        linked_words = [
            occurrence.source[source_position]
            for source_position, target_position in occurrence.links
            if target_position == position
        ]
        word_pairs = [(source_word, occurrence.target[position]) for source_word in linked_words or [None]]
        link_probs = [compute_relative_frequency(word_pair_counts, pair, SOURCE_SIDE) for pair in word_pairs]
        word_probs.append(np.mean(link_probs))
    return math.prod(word_probs)


def classify_orientations(occurrence):
    """Returns the orientations to the preceding and to the following target word."""
    links = {(-1, -1), *occurrence.links, (len(occurrence.source), len(occurrence.target))}

    def classify_corner(target_position, monotone_position, swap_position):
        if (monotone_position, target_position) in links:
            return MONOTONE
        return SWAP if (swap_position, target_position) in links else DISCONTINUOUS

    left_position = occurrence.source_span.start - 1
    right_position = occurrence.source_span.stop
    return (
        classify_corner(occurrence.target_span.start - 1, left_position, right_position),
        classify_corner(occurrence.target_span.stop, right_position, left_position),
    )


def get_probabilities(table, score_name):
    return np.exp(table.scores[:, SCORES.index(score_name)])


@pytest.fixture(scope="module", params=[(0, 1), (1, 2), (2, 3), (3, 7)], ids=lambda param: f"longest={param[1]}")
def extracted_phrases(request):
    """A random aligned text, its unsmoothed table, and its occurrences by the definition."""
    seed, max_length = request.param
    aligned_text = generate_aligned_text(seed)
    table = phrase_table(*aligned_text, longest=max_length, smoothed=False)
    return aligned_text, table, list(enumerate_occurrences(aligned_text, max_length))


def test_phrase_table_contains_exactly_the_consistent_pairs(extracted_phrases):
    _, table, occurrences = extracted_phrases
    assert sorted(table) == sorted({occurrence.phrase_pair for occurrence in occurrences})


def test_unsmoothed_phrase_scores_are_relative_frequencies(extracted_phrases):
    _, table, occurrences = extracted_phrases
    counts_by_pair = collections.Counter(occurrence.phrase_pair for occurrence in occurrences)
    for score_name, conditioning_side in (("source_phrase", TARGET_SIDE), ("target_phrase", SOURCE_SIDE)):
        expected_frequencies = [compute_relative_frequency(counts_by_pair, pair, conditioning_side) for pair in table]
        np.testing.assert_allclose(get_probabilities(table, score_name), expected_frequencies, rtol=1e-5)


def test_lexical_weight_is_maximum_over_occurrences(extracted_phrases):
    aligned_text, table, occurrences = extracted_phrases
    word_pair_counts = count_linked_words(aligned_text)
    weights_by_pair = collections.defaultdict(list)
    for occurrence in occurrences:
        weights_by_pair[occurrence.phrase_pair].append(compute_target_lexical_weight(occurrence, word_pair_counts))
    expected_weights = [max(weights_by_pair[pair]) for pair in table]
    np.testing.assert_allclose(get_probabilities(table, "target_lexical"), expected_weights, rtol=1e-5)


def test_orientation_probabilities_are_smoothed_counts(extracted_phrases):
    _, table, occurrences = extracted_phrases
    counts_by_pair = collections.defaultdict(lambda: np.zeros((2, 3)))
    for occurrence in occurrences:
        counts_by_pair[occurrence.phrase_pair][[0, 1], classify_orientations(occurrence)] += 1
    orientation_counts = np.array([counts_by_pair[pair] for pair in table])
    prior_count = 1.5
    pseudo_counts = prior_count * (orientation_counts.sum(0) + 1) / (len(occurrences) + 3)
    expected_probabilities = (orientation_counts + pseudo_counts) / (
        orientation_counts.sum(2, keepdims=True) + prior_count
    )
    np.testing.assert_allclose(np.exp(table.orientations), expected_probabilities.reshape(-1, 6), rtol=1e-5)


def test_swapping_languages_swaps_source_and_target_scores():
    source, target, links = generate_aligned_text(4)
    table = phrase_table(source, target, links)
    swapped_table = phrase_table(target, source, [[link[::-1] for link in pair_links] for pair_links in links])
    swapped_scores_by_pair = dict(zip(swapped_table, swapped_table.scores[:, [2, 3, 0, 1]], strict=True))
    np.testing.assert_allclose(table.scores[:, :4], [swapped_scores_by_pair[pair[::-1]] for pair in table], atol=1e-5)


def test_noisy_or_scores_match_formula():
    lexicon = Ibm1Lexicon(keys=np.array([1 << 32 | 1, 2 << 32 | 1]), probabilities=np.array([[0.5, 0.2], [0.1, 0.3]]))
    scores = compute_noisy_or_scores(lexicon, source_phrases=np.array([[1, 2]]), target_phrases=np.array([[1, 0]]))
    np.testing.assert_allclose(np.exp(scores), [[0.5 * 0.2, 1 - 0.9 * 0.7]])


def test_write_table_and_read_table_round_trip(tmp_path):
    def get_values_by_pair(table):
        return dict(zip(table, np.hstack([table.scores, table.orientations]), strict=True))

    table = phrase_table(*generate_aligned_text(5))
    write_table(table, tmp_path / "table.gz", tmp_path / "reordering")
    expected_by_pair = get_values_by_pair(table)
    actual_by_pair = get_values_by_pair(read_table(tmp_path / "table.gz", tmp_path / "reordering"))
    assert actual_by_pair.keys() == expected_by_pair.keys()
    np.testing.assert_allclose(
        [actual_by_pair[pair] for pair in expected_by_pair], list(expected_by_pair.values()), atol=1e-5
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("b ||| y", "expected source"),
        ("b ||| y ||| 1 1", "expected 4 scores"),
        ("b ||| y ||| 1 1 1 -2", "not logs"),
        ("a ||| x ||| 1 1 1 1", "twice"),
    ],
)
def test_read_table_reports_malformed_line(line, message, tmp_path):
    (tmp_path / "table").write_text(f"a ||| x ||| 0.5 1 0 1 ||| 0-0 ||| 2 2 1 ||| |||\n\n{line}\n")
    with pytest.raises(InputError, match=f"line 3: .*{message}"):
        read_table(tmp_path / "table")


def test_read_table_converts_words_to_nfc(tmp_path):
    (tmp_path / "table").write_text("e\u0301 ||| x ||| 0.25\n\xe9 ||| x ||| 0.5\na ||| e\u0301 ||| 1\n", "utf-8")
    table = read_table(tmp_path / "table")
    probability_by_pair = dict(zip(table, get_probabilities(table, "source_phrase"), strict=True))
    assert probability_by_pair == {("\xe9", "x"): 0.5, ("a", "\xe9"): 1}


def test_read_table_gives_mean_orientations_to_missing_pair(tmp_path):
    (tmp_path / "table").write_text("a ||| x ||| 1\nb ||| y ||| 1\n")
    (tmp_path / "reordering").write_text("a ||| x ||| 0.5 0.25 0.25 0.5 0.25 0.25\n")
    with pytest.warns(DataWarning, match="1 phrase pair"):
        table = read_table(tmp_path / "table", tmp_path / "reordering")
    np.testing.assert_allclose(table.orientations[0], table.orientations[1])
