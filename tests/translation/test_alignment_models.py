"""Compares each alignment model with NLTK or with exhaustive enumeration."""

import collections
import itertools
import math

import jax.numpy as jnp
import numpy as np
import pytest
from nltk.translate import AlignedSent, IBMModel1, IBMModel2, IBMModel3, IBMModel4
from nltk.translate.ibm_model import AlignmentInfo

from dscrf_jax import Aligner
from dscrf_jax.translation._text import encode_text
from dscrf_jax.translation._word_classes import cluster_words
from dscrf_jax.translation.alignment import _corpus
from dscrf_jax.translation.alignment._hill_climbing import (
    CONTEXT_COUNT,
    FERTILITY_COUNT,
    MAX_DISTORTION,
    WORD_CLASS_COUNT,
    ScoreTables,
    SentencePair,
    run_hill_climbing,
    score_distortion,
    score_fertility,
)
from dscrf_jax.translation.alignment._models import MAX_JUMP, Hmm, SentenceBatch

NULL_INSERTION_PROBABILITY = 0.1
NLTK_PROBABILITY_FLOOR = 1e-12


def generate_sentences(rng, word_prefix, sentence_count=30):
    """No word repeats within a sentence, because NLTK counts repeated words differently from Brown et al."""
    return [
        [f"{word_prefix}{number}" for number in rng.permutation(8)[: rng.integers(1, 5)]] for _ in range(sentence_count)
    ]


def compute_nltk_posteriors(nltk_model, source, target):
    """Returns the link posteriors of NLTK's IBM Model 1 or 2, of shape `(source_length, target_length)`."""
    link_scores = np.array(
        [
            [nltk_model.translation_table[target_word][source_word] for target_word in target]
            for source_word in [None, *source]
        ]
    )
    if isinstance(nltk_model, IBMModel2):
        for source_position, target_index in np.ndindex(link_scores.shape):
            position_prob = nltk_model.alignment_table[source_position][target_index + 1][len(source)][len(target)]
            link_scores[source_position, target_index] *= position_prob
    return (link_scores / link_scores.sum(0))[1:]


@pytest.mark.parametrize("direction", ["forward", "reverse"])
@pytest.mark.parametrize(("schedule", "nltk_model_class"), [("ibm1:3", IBMModel1), ("ibm1:6,ibm2:3", IBMModel2)])
def test_ibm1_and_ibm2_match_nltk(schedule, nltk_model_class, direction):
    rng = np.random.default_rng(0)
    source = generate_sentences(rng, "s")
    target = generate_sentences(rng, "t")
    aligner = Aligner(schedule, agreement=False, smoothing=0, identical=0).fit(source, target)
    lexicon = aligner.lexicon()
    if direction == "forward":
        lexicon_rows = zip(lexicon.source, lexicon.target, lexicon.forward, strict=True)
        posteriors = [forward_posteriors for forward_posteriors, _ in aligner.posteriors(source, target)]
    else:
        lexicon_rows = zip(lexicon.target, lexicon.source, lexicon.reverse, strict=True)
        posteriors = [reverse_posteriors.T for _, reverse_posteriors in aligner.posteriors(source, target)]
        source, target = target, source

    nltk_model = nltk_model_class(list(map(AlignedSent, target, source)), iterations=3)
    for conditioning_word, generated_word, probability in lexicon_rows:
        if generated_word:
            expected = nltk_model.translation_table[generated_word][conditioning_word or None]
            assert probability == pytest.approx(expected, abs=1e-5)
    for source_words, target_words, pair_posteriors in zip(source, target, posteriors, strict=True):
        expected = compute_nltk_posteriors(nltk_model, source_words, target_words)
        np.testing.assert_allclose(pair_posteriors, expected, atol=1e-4)


def score_hmm_path(model, emissions, source_length, path):
    """Returns the probability of an alignment by the definition of the HMM, and its jump and opportunity counts."""

    def get_jump_index(distance):
        return MAX_JUMP + np.clip(distance, -MAX_JUMP, MAX_JUMP)

    linked_positions = [position for position in path if position != 0]
    probability = np.prod(emissions[range(1, len(path) + 1), path], dtype=float)
    probability *= model.null_probability ** path.count(0) * (1 - model.null_probability) ** len(linked_positions)
    jump_statistics = np.zeros((2, len(model.jump_weights)))
    for origin, destination in itertools.pairwise([0, *linked_positions, source_length + 1]):
        possible_jump_indices = get_jump_index(np.arange(1, source_length + 2) - origin)
        total_jump_weight = model.jump_weights[possible_jump_indices].sum()
        probability *= model.jump_weights[get_jump_index(destination - origin)] / total_jump_weight
        jump_statistics[0, get_jump_index(destination - origin)] += 1
        np.add.at(jump_statistics[1], possible_jump_indices, 1 / total_jump_weight)
    return probability, jump_statistics


@pytest.fixture(scope="module")
def hmm_inputs():
    """A random HMM, emissions and a batch. The block has the shape of the smallest bucket, to share compiled code."""
    rng = np.random.default_rng(1)
    padded_length = 16
    row_count = _corpus._choose_block_rows(padded_length)
    model = Hmm(rng.uniform(0.05, 1, 2 * MAX_JUMP + 1).astype(np.float32), np.float32(0.25))
    lengths = np.zeros((2, row_count), np.int32)
    lengths[:, :4] = [[3, 1, 15, 2], [4, 3, 2, 1]]
    emissions = np.zeros((padded_length, padded_length, row_count), np.float32)
    for row, (source_length, target_length) in enumerate(lengths.T[:4]):
        row_emissions = rng.uniform(0.001, 1, (target_length, source_length + 1)) ** 3
        emissions[1 : target_length + 1, : source_length + 1, row] = row_emissions
    return model, emissions, SentenceBatch(word_ids=None, lengths=lengths)


def enumerate_hmm_paths(model, emissions, batch):
    """Yields each row that is not padding, with the result of `score_hmm_path` for each of its alignments."""
    for row in np.flatnonzero(batch.lengths[0]):
        source_length, target_length = batch.lengths[:, row]
        paths = itertools.product(range(source_length + 1), repeat=target_length)
        yield row, {path: score_hmm_path(model, emissions[:, :, row], source_length, path) for path in paths}


def test_hmm_e_step_matches_enumeration(hmm_inputs):
    model, emissions, batch = hmm_inputs
    expected_posteriors = np.zeros_like(emissions)
    expected_counts = np.zeros((2, len(model.jump_weights)))
    for row, scores_by_path in enumerate_hmm_paths(model, emissions, batch):
        total_probability = sum(probability for probability, _ in scores_by_path.values())
        for path, (probability, path_counts) in scores_by_path.items():
            expected_posteriors[range(1, len(path) + 1), path, row] += probability / total_probability
            expected_counts += path_counts * probability / total_probability
    posteriors, counts = model.run_e_step(jnp.asarray(emissions), batch, model.create_counts())
    np.testing.assert_allclose(posteriors, expected_posteriors, atol=1e-5)
    np.testing.assert_allclose(counts, expected_counts, atol=1e-4)


def test_hmm_viterbi_matches_enumeration(hmm_inputs):
    model, emissions, batch = hmm_inputs
    alignments = model.find_best_alignments(jnp.asarray(emissions), batch).tolist()
    for row, scores_by_path in enumerate_hmm_paths(model, emissions, batch):
        best_path = max(scores_by_path, key=lambda path: scores_by_path[path][0])
        assert tuple(alignments[row][1 : len(best_path) + 1]) == best_path


def test_build_corpus_maps_each_cell_to_its_word_pair(monkeypatch):
    monkeypatch.setattr(_corpus, "_KEYS_PER_PASS", 500)  # Forces several passes.
    rng = np.random.default_rng(2)
    max_length = 40
    source = [list(map(str, rng.zipf(1.5, rng.integers(45)))) for _ in range(40)]
    target = [list(map(str, rng.zipf(1.5, rng.integers(45)))) for _ in range(40)]
    corpus = _corpus.build_corpus(encode_text(source), encode_text(target), max_length)
    entry_source_words = np.array(corpus.vocabularies[0])[corpus.entries[0]]
    entry_target_words = np.array(corpus.vocabularies[1])[corpus.entries[1]]

    pair_indices = []
    for block in corpus.blocks:
        for row, pair_index in enumerate(block.pair_indices):
            source_words = np.array(["", *source[pair_index]])
            target_words = np.array(["", *target[pair_index]])
            entry_ids = block.entry_ids[row, : len(source_words), : len(target_words)]
            assert (entry_source_words[entry_ids] == source_words[:, None]).all()
            assert (entry_target_words[entry_ids] == target_words).all()
            pair_indices.append(pair_index)
    is_usable = [all(0 < len(words) <= max_length for words in pair) for pair in zip(source, target, strict=True)]
    assert sorted(pair_indices) == np.flatnonzero(is_usable).tolist()


def generate_score_tables(rng, model_number, max_fertility=FERTILITY_COUNT - 1):
    fertility_probs = np.zeros((5, FERTILITY_COUNT))
    fertility_probs[:, : max_fertility + 1] = rng.dirichlet(np.ones(max_fertility + 1), 5)
    distortions = rng.dirichlet(np.ones(2 * MAX_DISTORTION + 1), CONTEXT_COUNT)
    log_fertilities = np.log(fertility_probs + 1e-300)
    return ScoreTables(model_number, log_fertilities, distortions, distortions.cumsum(1), NULL_INSERTION_PROBABILITY)


def generate_sentence_pair(rng, source_length, target_length):
    """Generates a pair in which the ID of each source word equals its position."""
    return SentencePair(
        log_emissions=np.log(rng.uniform(0.3, 1, (target_length + 1, source_length + 1))),
        source_ids=np.arange(source_length + 1, dtype=np.int32),
        source_classes=np.append(0, rng.integers(1, WORD_CLASS_COUNT, source_length)).astype(np.int32),
        target_classes=np.append(0, rng.integers(1, WORD_CLASS_COUNT, target_length)).astype(np.int32),
    )


def compute_alignment_probability(score_tables, pair, source_positions):
    """Combines the fertility, distortion and lexical scores of one alignment."""
    alignment = np.array([0, *source_positions])
    workspace = np.zeros((4, 12), np.int64)
    fertilities = np.bincount(alignment[1:], minlength=len(pair.source_ids))
    log_prob = sum(
        score_fertility(score_tables, pair, position, fertility) for position, fertility in enumerate(fertilities)
    )
    log_prob += score_distortion(score_tables, pair, alignment, workspace, score_tables.distortions, 0.0)
    log_prob += pair.log_emissions[range(1, len(alignment)), alignment[1:]].sum()
    return math.exp(log_prob)


def create_nltk_fertility_model(score_tables, pair):
    """Creates NLTK's IBM Model 3 or 4 with the same parameters. Each word is represented by its position."""
    source_length = len(pair.source_ids) - 1
    target_length = len(pair.target_classes) - 1
    source_words = [None, *range(1, source_length + 1)]
    nltk_model = object.__new__(IBMModel3 if score_tables.model_number == 3 else IBMModel4)
    nltk_model.MIN_PROB = 0
    nltk_model.p1 = NULL_INSERTION_PROBABILITY
    nltk_model.src_classes = pair.source_classes
    nltk_model.trg_classes = pair.target_classes
    nltk_model.translation_table = [dict(zip(source_words, row, strict=True)) for row in np.exp(pair.log_emissions)]
    nltk_model.fertility_table = np.exp(score_tables.log_fertilities).T

    nltk_model.distortion_table = np.ones((target_length + 1, source_length + 1, source_length + 1, target_length + 1))
    for target_position, source_position in itertools.product(range(1, target_length + 1), source_words[1:]):
        distance = target_position - round(target_length * source_position / source_length)
        nltk_model.distortion_table[target_position, source_position] = score_tables.distortions[
            0, MAX_DISTORTION + distance
        ]

    # After the roll, a distance is its own index, also if it is negative.
    class_distortions = np.roll(score_tables.distortions.T, -MAX_DISTORTION, 0).reshape(
        -1, WORD_CLASS_COUNT + 1, WORD_CLASS_COUNT
    )
    nltk_model.head_distortion_table = {
        distance: {None: class_distortions[distance, 0], **dict(enumerate(class_distortions[distance]))}
        for distance in range(-target_length, target_length + 1)
    }
    nltk_model.non_head_distortion_table = class_distortions[:, WORD_CLASS_COUNT]
    return nltk_model


@pytest.mark.parametrize("model_number", [3, 4])
def test_ibm3_and_ibm4_probabilities_match_nltk(model_number):
    rng = np.random.default_rng(model_number)
    score_tables = generate_score_tables(rng, model_number)
    pair = generate_sentence_pair(rng, source_length=3, target_length=4)
    nltk_model = create_nltk_fertility_model(score_tables, pair)
    source_words = (None, 1, 2, 3)
    target_words = (0, 1, 2, 3, 4)
    comparison_count = 0
    for alignment in itertools.product(range(4), repeat=4):
        cepts = [(1 + np.flatnonzero(np.array(alignment) == position)).tolist() for position in range(4)]
        expected_probability = nltk_model.prob_t_a_given_s(
            AlignmentInfo((0, *alignment), source_words, target_words, cepts)
        )
        if expected_probability <= NLTK_PROBABILITY_FLOOR:
            continue
        if model_number == 4:  # NLTK keeps the factorials of Model 3, although a cept has only one order in Model 4.
            expected_probability /= math.prod(math.factorial(len(cept)) for cept in cepts[1:])
        assert compute_alignment_probability(score_tables, pair, alignment) == pytest.approx(
            expected_probability, rel=1e-6, abs=0
        )
        comparison_count += 1
    assert comparison_count > 50


def sum_alignment_probabilities(model_number):
    """Sums the probability of all alignments of all lengths, for two source words with fertilities up to 2."""
    rng = np.random.default_rng(0)
    score_tables = generate_score_tables(rng, model_number, max_fertility=2)
    longest_pair = generate_sentence_pair(rng, source_length=2, target_length=8)._replace(
        log_emissions=np.zeros((9, 3))
    )
    total_probability = 0
    for target_length in range(9):
        pair = longest_pair._replace(target_classes=np.ones(target_length + 1, np.int32))
        for alignment in itertools.product(range(3), repeat=target_length):
            if max(alignment.count(1), alignment.count(2)) <= 2:
                total_probability += compute_alignment_probability(score_tables, pair, alignment)
    return total_probability


def test_ibm4_is_deficient_and_ibm5_is_normalized():
    assert sum_alignment_probabilities(model_number=4) < 0.5
    assert sum_alignment_probabilities(model_number=5) == pytest.approx(1)


@pytest.mark.parametrize("model_number", [3, 4, 5])
def test_hill_climbing_counts_neighborhood_of_local_maximum(model_number):
    rng = np.random.default_rng(model_number)
    score_tables = generate_score_tables(rng, model_number)
    pair = generate_sentence_pair(rng, source_length=3, target_length=5)
    alignment = np.array([0, 1, 1, 1, 1, 1])
    posteriors = np.zeros((6, 4), np.float32)
    fertility_counts = np.zeros((5, FERTILITY_COUNT))
    run_hill_climbing(
        score_tables, pair, alignment, posteriors, fertility_counts, np.zeros_like(score_tables.distortions)
    )

    final_alignment = tuple(alignment[1:].tolist())
    probability_by_neighbor = {}
    for candidate_alignment in itertools.product(range(4), repeat=5):
        changed_link_count = np.not_equal(final_alignment, candidate_alignment).sum()
        is_swap = changed_link_count == 2 and sorted(final_alignment) == sorted(candidate_alignment)
        if changed_link_count <= 1 or is_swap:
            probability_by_neighbor[candidate_alignment] = compute_alignment_probability(
                score_tables, pair, candidate_alignment
            )
    assert max(probability_by_neighbor, key=probability_by_neighbor.get) == final_alignment

    expected_posteriors = np.zeros_like(posteriors)
    expected_fertility_counts = np.zeros_like(fertility_counts)
    for neighbor, probability in probability_by_neighbor.items():
        neighbor_weight = probability / sum(probability_by_neighbor.values())
        expected_posteriors[range(1, 6), neighbor] += neighbor_weight
        expected_fertility_counts[range(1, 4), np.bincount(neighbor, minlength=4)[1:]] += neighbor_weight
    np.testing.assert_allclose(posteriors, expected_posteriors, atol=1e-3)
    np.testing.assert_allclose(fertility_counts, expected_fertility_counts, atol=1e-3)


def test_cluster_words_reaches_local_maximum_of_likelihood():
    rng = np.random.default_rng(0)
    text = encode_text([[str(number % 12) for number in rng.zipf(1.3, 6)] for _ in range(60)])
    tokens = np.insert(text.word_ids, text.offsets, 0)

    def compute_log_likelihood(class_by_word):
        token_classes = class_by_word[tokens].tolist()
        bigram_counts = collections.Counter(itertools.pairwise(token_classes)).values()
        unigram_counts = collections.Counter(token_classes[1:]).values()
        bigram_term = sum(count * math.log(count) for count in bigram_counts)
        return bigram_term - 2 * sum(count * math.log(count) for count in unigram_counts)

    class_by_word = cluster_words(text, class_count=4)
    for word_id, new_class in itertools.product(range(1, 13), range(1, 4)):
        changed_classes = class_by_word.copy()
        changed_classes[word_id] = new_class
        assert compute_log_likelihood(changed_classes) <= compute_log_likelihood(class_by_word) + 1e-9
