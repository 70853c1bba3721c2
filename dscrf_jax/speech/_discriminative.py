"""Discriminative training of the GMMs by MMI or MCE over N-best lists (section 2.9 of Ney, 2009).

With the state paths fixed, the hypotheses of an utterance are the classes of an ordinary classifier (section 3.4). Only
the frames at which a competitor's senone differs from the reference's affect the loss, so only those are scored.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from dscrf_jax import batching, criteria, ngram, optim
from dscrf_jax.generative import Mixtures
from dscrf_jax.speech._acoustic_model import AcousticModel, create_gmm_scorer
from dscrf_jax.speech._alignment import StatePath, build_transcript_graph, find_viterbi_paths
from dscrf_jax.speech._decoder import Beam, Decoder
from dscrf_jax.speech._lexicon import Lexicon
from dscrf_jax.speech._utterances import Utterances

_MAX_COMPETITORS = 10
_NBEST_LIST_SIZE = 1 + _MAX_COMPETITORS  # The reference is hypothesis 0.
_FRAMES_PER_BLOCK = 64
_LBFGS_ITERATIONS = 20
_ACOUSTIC_SCALE = 0.03
_MARGIN_PER_FRAME = 0.1  # As in boosted MMI, a competitor gains this much for each frame with a wrong senone.
_L2_PENALTY = 1.0
_PADDING_SCORE = -1e4

# The changes of the means, in standard deviations, and of the log mixture weights.
type _GmmUpdate = tuple[Array, Array]


class _AlignedHypothesis(NamedTuple):
    path: StatePath
    score: float  # Includes the scaled LM score and the word penalty.


class _FrameTerms(NamedTuple):
    """The frame scores that make up the differences between competitors and references.

    Attributes:
        score_indices: `frame_index * senone_count + senone`.
        signs: 1 for a competitor's senone, and -1 for the reference's.
        hypothesis_indices: `utterance_index * _NBEST_LIST_SIZE + rank`.
    """

    score_indices: Int[np.ndarray, " terms"]
    signs: Int[np.ndarray, " terms"]
    hypothesis_indices: Int[np.ndarray, " terms"]


class _NBestBatch(NamedTuple):
    """All N-best lists as arrays. A hypothesis scores its offset plus a weighted sum of frame scores.

    Attributes:
        frame_blocks: The frames to score, in blocks that each have one senone.
        block_senones: The senone of each block.
        term_frame_indices: The position of each term's frame in the flattened blocks.
        term_weights: The acoustic scale, with the term's sign.
        term_hypothesis_indices: The index of each term's hypothesis in the flattened `score_offsets`.
        score_offsets: The part of each hypothesis's score that is constant in training.
    """

    frame_blocks: Float[Array, "blocks frames dim"]
    block_senones: Int[Array, " blocks"]
    term_frame_indices: Int[Array, " terms"]
    term_weights: Float[Array, " terms"]
    term_hypothesis_indices: Int[Array, " terms"]
    score_offsets: Float[Array, "utterances hypotheses"]


def refine_gmms(
    model: AcousticModel,
    features: Utterances,
    transcripts: Sequence[list[str]],
    lexicon: Lexicon,
    criterion: criteria.Criterion,
) -> AcousticModel:
    """Updates the means and the mixture weights by L-BFGS.

    Args:
        model: The maximum-likelihood model.
        features: The features that `model.gmms` expects.
        transcripts: The reference of each utterance.
        lexicon: The pronunciations.
        criterion: The loss of each N-best list, given its scores and the index of the reference.

    Returns:
        The updated model, or `model` itself if no competitor differs from its reference.
    """
    nbest_lists = _generate_nbest_lists(model, features, transcripts, lexicon)
    initial_scores, frame_terms = _compare_with_references(nbest_lists, features.lengths, len(model.gmms.means))
    if frame_terms is None:
        return model
    batch = _build_batch(frame_terms, initial_scores, np.concatenate(features.frames), model.gmms)
    zero_update = (np.zeros_like(model.gmms.means), np.zeros_like(model.gmms.log_weights))
    objective = functools.partial(_compute_loss, criterion)
    gmm_update, _ = optim.minimize(objective, zero_update, model.gmms, batch, settings=optim.Lbfgs(_LBFGS_ITERATIONS))
    return dataclasses.replace(model, gmms=jax.tree.map(np.asarray, _apply_update(model.gmms, gmm_update)))


def _generate_nbest_lists(
    model: AcousticModel, features: Utterances, transcripts: Sequence[list[str]], lexicon: Lexicon
) -> list[list[_AlignedHypothesis]]:
    """Decodes with a unigram LM, and aligns each utterance's reference, followed by its best competitors."""
    unigram_lm = ngram.train(transcripts, 1)
    scorer = create_gmm_scorer(model.gmms, features)
    decoding_weights = model.final_pass_weights
    decoder = Decoder(model, lexicon, unigram_lm, Beam(lattice_width=Beam.width))
    sentences: list[tuple[str, ...]] = []
    nbest_list_sizes = []
    for reference, lattice in zip(transcripts, decoder.run_pass(features, scorer, decoding_weights), strict=True):
        candidate_sentences = [tuple(reference), *(hypothesis.words for hypothesis in lattice.nbest(_MAX_COMPETITORS))]
        distinct_candidates = dict.fromkeys(candidate_sentences)
        sentences += distinct_candidates
        nbest_list_sizes.append(len(distinct_candidates))

    graphs = [build_transcript_graph(words, lexicon) for words in sentences]
    utterance_indices = np.repeat(np.arange(len(transcripts)), nbest_list_sizes)
    paths = find_viterbi_paths(graphs, features.lengths, scorer, model.topology, utterance_indices)
    scores = np.array([path.score for path in paths]) + decoding_weights.scale * unigram_lm.score(sentences)
    scores -= decoding_weights.penalty * np.array(list(map(len, sentences)))
    nbest_lists: list[list[_AlignedHypothesis]] = [[] for _ in transcripts]
    for utterance_index, path, score in zip(utterance_indices, paths, scores, strict=True):
        nbest_lists[utterance_index].append(_AlignedHypothesis(path, score))
    return nbest_lists


def _compare_with_references(
    nbest_lists: list[list[_AlignedHypothesis]], lengths: Int[np.ndarray, " utterances"], senone_count: int
) -> tuple[Float[np.ndarray, "utterances hypotheses"], _FrameTerms | None]:
    """Returns each hypothesis's score relative to its reference, and the frames where they differ, or None."""
    frame_offsets = batching.segment_offsets(lengths)
    relative_scores = np.full((len(nbest_lists), _NBEST_LIST_SIZE), _PADDING_SCORE)
    relative_scores[:, 0] = 0
    term_blocks = []
    for utterance_index, (reference, *competitors) in enumerate(nbest_lists):
        for rank, competitor in enumerate(competitors, 1):
            if not np.isfinite([reference.score, competitor.score]).all():
                continue
            mismatch_times = np.flatnonzero(competitor.path.senones != reference.path.senones)
            margin = _MARGIN_PER_FRAME * len(mismatch_times)
            relative_scores[utterance_index, rank] = _ACOUSTIC_SCALE * (competitor.score - reference.score) + margin
            if not len(mismatch_times):
                continue
            for path, sign in ((competitor.path, 1), (reference.path, -1)):
                score_indices = (frame_offsets[utterance_index] + mismatch_times) * senone_count + path.senones[
                    mismatch_times
                ]
                term_blocks.append(np.broadcast_arrays(score_indices, sign, utterance_index * _NBEST_LIST_SIZE + rank))
    return relative_scores, _FrameTerms(*np.concatenate(term_blocks, 1)) if term_blocks else None


def _build_batch(
    frame_terms: _FrameTerms,
    initial_scores: Float[np.ndarray, "utterances hypotheses"],
    frames: Float[np.ndarray, "frames dim"],
    initial_gmms: Mixtures,
) -> _NBestBatch:
    """Groups the distinct frame scores by senone, and sets offsets so that `initial_gmms` gives `initial_scores`."""
    unique_score_indices, unique_index_by_term = np.unique(frame_terms.score_indices, return_inverse=True)
    frame_indices, senones = np.divmod(unique_score_indices, len(initial_gmms.means))
    block_layout = batching.by_class(senones, _FRAMES_PER_BLOCK)
    block_positions = np.zeros(len(unique_score_indices), int)
    block_layout.scatter(np.arange(block_layout.source.size).reshape(block_layout.source.shape), block_positions)
    batch_fields = (
        block_layout.gather(frames[frame_indices]),
        senones[block_layout.source[:, 0]],
        block_positions[unique_index_by_term],
        _ACOUSTIC_SCALE * frame_terms.signs,
        frame_terms.hypothesis_indices,
        np.zeros_like(initial_scores),
    )
    batch = _NBestBatch(*jax.device_put(batch_fields))
    return batch._replace(score_offsets=initial_scores - _score_hypotheses(initial_gmms, batch))


@jax.jit
def _score_hypotheses(gmms: Mixtures, batch: _NBestBatch) -> Float[Array, "utterances hypotheses"]:
    frame_scores = gmms.own_scores(batch.frame_blocks, batch.block_senones).ravel()
    term_scores = frame_scores[batch.term_frame_indices] * batch.term_weights
    term_sums = jax.ops.segment_sum(term_scores, batch.term_hypothesis_indices, batch.score_offsets.size)
    return batch.score_offsets + term_sums.reshape(batch.score_offsets.shape)


def _apply_update(gmms: Mixtures, gmm_update: _GmmUpdate) -> Mixtures:
    mean_update, log_weight_update = gmm_update
    means = gmms.means + mean_update * jnp.sqrt(gmms.covariances)
    return gmms.replace(means=means, log_weights=jax.nn.log_softmax(gmms.log_weights + log_weight_update))


def _compute_loss(
    criterion: criteria.Criterion, gmm_update: _GmmUpdate, initial_gmms: Mixtures, batch: _NBestBatch
) -> Float[Array, ""]:
    scores = _score_hypotheses(_apply_update(initial_gmms, gmm_update), batch)
    reference_indices = jnp.zeros(len(scores), int)
    loss = criterion(scores, reference_indices).sum()
    return loss + _L2_PENALTY * sum(jnp.square(array).sum() for array in gmm_update)
