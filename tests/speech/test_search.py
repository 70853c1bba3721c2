"""The beam search and the forced aligner against exhaustive search, and the state-tying tree."""

import itertools
from typing import NamedTuple

import numpy as np
import pytest

from dscrf_jax import ngram, speech
from dscrf_jax.speech._acoustic_model import AcousticModel
from dscrf_jax.speech._alignment import HmmTopology, build_transcript_graph, find_viterbi_paths
from dscrf_jax.speech._decoder import Beam, Decoder
from dscrf_jax.speech._lexicon import SILENCE_STATES, STATES_PER_PHONE, Lexicon
from dscrf_jax.speech._state_tying import TyingTree, grow_tying_tree
from dscrf_jax.speech._utterances import Utterances

# It has a word that is a prefix of another, two homophones, and a word with two pronunciations.
LEXICON = Lexicon.from_entries({"a": ["A"], "ab": ["A B"], "be": ["B"], "bee": ["B", "B A"]})
FRAME_COUNT = 14
SENTENCES = [words for length in range(5) for words in itertools.product(LEXICON.entries, repeat=length)]


class SearchProblem(NamedTuple):
    topology: HmmTopology
    frame_scores: np.ndarray
    sentence_scores: np.ndarray  # The best acoustic score of each of SENTENCES.
    seed: int


def score_state_sequence(frame_scores, senones, topology):
    """Runs Viterbi through one left-to-right chain of states."""
    self_loop_scores = np.log(topology.self_loop_probs[senones])
    exit_scores = np.log1p(-topology.self_loop_probs[senones])
    path_scores = np.r_[frame_scores[0, senones[0]], np.full(len(senones) - 1, -np.inf)]
    for scores in frame_scores[1:]:
        entry_scores = np.r_[-np.inf, (path_scores + exit_scores)[:-1]]
        path_scores = np.maximum(path_scores + self_loop_scores, entry_scores) + scores[senones]
    return path_scores[-1] + exit_scores[-1]


def score_sentence_exhaustively(frame_scores, words, topology):
    """Returns the best acoustic score over every choice of pronunciations and silences."""
    best_score = -np.inf
    for pronunciations in itertools.product(*map(LEXICON.get_pronunciation_states, words)):
        max_silences = (FRAME_COUNT - sum(map(len, pronunciations))) // STATES_PER_PHONE
        for silence_counts in itertools.product(range(max_silences + 1), repeat=len(words) + 1):
            state_chains = [SILENCE_STATES] * silence_counts[0]
            for states, silence_count in zip(pronunciations, silence_counts[1:], strict=True):
                state_chains += [states] + [SILENCE_STATES] * silence_count
            if 0 < sum(map(len, state_chains)) <= FRAME_COUNT:
                senones = topology.tree.find_senones(np.concatenate(state_chains))
                best_score = max(best_score, score_state_sequence(frame_scores, senones, topology))
    return best_score


@pytest.fixture(scope="module", params=range(4))
def problem(request):
    """Has random scores and transitions, and a tree with twice as many splits as the seed."""
    seed = request.param
    rng = np.random.default_rng(seed)
    pronunciations = [states for word in LEXICON.entries for states in LEXICON.get_pronunciation_states(word)]
    contexts = np.concatenate([SILENCE_STATES, *pronunciations] * 200)
    tree = grow_tying_tree(rng.normal(size=(len(contexts), 4)) + contexts, contexts, 3, 9 + 2 * seed)
    assert tree.senone_count == 9 + 2 * seed
    topology = HmmTopology(tree, rng.uniform(0.2, 0.8, tree.senone_count))
    frame_scores = 3 * rng.normal(size=(FRAME_COUNT, tree.senone_count)).astype(np.float32)
    sentence_scores = np.array([score_sentence_exhaustively(frame_scores, words, topology) for words in SENTENCES])
    return SearchProblem(topology, frame_scores, sentence_scores, seed)


def test_unpruned_beam_search_matches_exhaustive_search(problem):
    rng = np.random.default_rng(problem.seed)
    lm = ngram.train([rng.choice(list(LEXICON.entries), 3).tolist() for _ in range(12)], 3)
    weights = speech.Weights(2.0, problem.seed - 2.0)
    word_counts = np.array(list(map(len, SENTENCES)))
    total_scores = problem.sentence_scores + weights.scale * lm.score(SENTENCES) - weights.penalty * word_counts
    expected_scores = dict(zip(SENTENCES, total_scores, strict=True))

    decoder = Decoder(AcousticModel(None, problem.topology, None), LEXICON, lm, Beam(np.inf, 10**9, np.inf))
    utterances = Utterances([problem.frame_scores], np.zeros(1, int))
    [lattice] = decoder.run_pass(utterances, lambda _: [problem.frame_scores], weights)
    best_hypothesis, *competitors = lattice.nbest(5)

    assert best_hypothesis.score == pytest.approx(total_scores.max(), abs=1e-3)
    assert best_hypothesis.score == pytest.approx(expected_scores[best_hypothesis.words], abs=1e-3)
    assert len({competitor.words for competitor in competitors}) == 4
    for competitor in competitors:  # The lattice may lack a competitor's best path.
        assert competitor.score <= min(best_hypothesis.score, expected_scores[competitor.words]) + 1e-3
    assert lattice.pruned(1e-3).best() == list(best_hypothesis.words)


def test_forced_alignment_matches_exhaustive_search(problem):
    graphs = [build_transcript_graph(words, LEXICON) for words in SENTENCES[:90]]
    paths = find_viterbi_paths(
        graphs, np.array([FRAME_COUNT]), lambda _: [problem.frame_scores], problem.topology, np.zeros(90, int)
    )
    np.testing.assert_allclose([path.score for path in paths], problem.sentence_scores[:90], atol=1e-3)


def test_tying_tree_splits_the_context_dependent_state_and_maps_unseen_contexts():
    rng = np.random.default_rng(0)
    contexts = np.c_[rng.integers(1, 5, 20_000), rng.integers(3, size=20_000), rng.integers(4, size=(20_000, 2))]
    phones, positions, _, right_phones = contexts.T
    frames = rng.normal(size=(20_000, 2)) + np.array([0, 9, 9.5, -9, -9.5])[phones, None]
    frames[:, 1] += 3 * ((phones == 1) & (positions == 2) & (right_phones == 3))
    tree = grow_tying_tree(frames, contexts, 5, TyingTree.create_monophone_tree(5).senone_count + 1)
    unseen_left_phone = 4
    senones = tree.find_senones(np.array([(1, 2, unseen_left_phone, right_phone) for right_phone in range(4)]))
    assert senones[0] == senones[1] == senones[2] != senones[3]
