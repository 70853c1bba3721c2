"""The features of the log-linear model: their names, their default weights, and those for N-best rescoring."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from dscrf_jax.translation._metrics import count_ngrams
from dscrf_jax.translation.phrases import ORIENTATIONS, SCORES, Ibm1Lexicon

REORDERING_CONSTRAINTS = (
    "monotone",
    "distance",
    "ibm",
    "itg",
)  # The reordering constraints, in the order of their search IDs.

# These depend only on the phrase pair, and not on its context.
PHRASE_FEATURES = (*SCORES, "word_penalty", "phrase_penalty", "copied")
DECODER_FEATURES = (*PHRASE_FEATURES, *ORIENTATIONS, "distance", "language_model", "class_model")
# These depend on a complete translation or on the entire N-best list.
RESCORING_FEATURES = (
    "source_ibm1",
    "target_ibm1",
    "deletions",
    "posterior_1",
    "posterior_2",
    "posterior_3",
    "posterior_4",
    "length_posterior",
)
FEATURES = (*DECODER_FEATURES, *RESCORING_FEATURES)
"""The names of all features of the log-linear model: those of the decoder, and then those for N-best rescoring."""

# The weights of an untuned translator, and the initial point of tuning.
DEFAULT_WEIGHTS = (
    dict.fromkeys(FEATURES, 0.0)
    | dict.fromkeys(SCORES[:4] + ORIENTATIONS, 0.2)
    | {"word_penalty": 0.8, "copied": -3.0, "distance": -0.2, "language_model": 0.5, "class_model": 0.1}
)

# Flattens the N-best posteriors. Unscaled, tuned weights give nearly all the probability to the top few hypotheses.
_POSTERIOR_SCALE = 0.4
# A source word counts as deleted if no target word generates it with a higher probability than this.
_DELETION_PROBABILITY_THRESHOLD = 0.05


class NBestList(NamedTuple):
    """The hypotheses for one source sentence, best first.

    Attributes:
        source_ids: The source sentence. An unknown word is -1.
        target_ids: The hypotheses, padded with zeros.
        features: The values of `DECODER_FEATURES`.
        copied_words: The source words that are not in the target vocabulary. Their target IDs follow those of the
            vocabulary.
    """

    source_ids: Int[np.ndarray, " source_length"]
    target_ids: Int[np.ndarray, "hypotheses max_length"]
    features: Float[np.ndarray, "hypotheses decoder_features"]
    copied_words: list[str]


def compute_rescoring_features(
    nbest: NBestList, decoder_weights: Float[np.ndarray, " decoder_features"], lexicon: Ibm1Lexicon
) -> Float[np.ndarray, "hypotheses rescoring_features"]:
    """Computes `RESCORING_FEATURES`. The posterior of each hypothesis comes from its decoder score."""
    hypothesis_lengths = (nbest.target_ids > 0).sum(1)
    # The extra column ensures that ID 0 occurs, so that column 0 of the unigram counts can stand for the NULL word.
    counts_by_order = list(count_ngrams(np.pad(nbest.target_ids, ((0, 0), (0, 1)))))
    ibm1_features = _compute_ibm1_features(nbest, counts_by_order[0], hypothesis_lengths, lexicon)

    scaled_scores = _POSTERIOR_SCALE * nbest.features @ decoder_weights
    hypothesis_posteriors = np.exp(scaled_scores - np.logaddexp.reduce(scaled_scores))
    ngram_posterior_sums = []
    for ngram_counts in counts_by_order:
        has_ngram = ngram_counts > 0
        ngram_posteriors = hypothesis_posteriors @ has_ngram
        ngram_posterior_sums.append(has_ngram @ ngram_posteriors)
    log_length_posteriors = np.log(np.bincount(hypothesis_lengths, hypothesis_posteriors)[hypothesis_lengths] + 1e-6)
    return np.column_stack([*ibm1_features, *ngram_posterior_sums, log_length_posteriors])


def _compute_ibm1_features(
    nbest: NBestList,
    unigram_counts: Int[np.ndarray, "hypotheses words"],
    hypothesis_lengths: Int[np.ndarray, " hypotheses"],
    lexicon: Ibm1Lexicon,
) -> list[np.ndarray]:
    """Returns `source_ibm1`, `target_ibm1` and `deletions` for each hypothesis."""
    target_vocabulary = np.unique(np.append(0, nbest.target_ids))
    source_ids_with_null = np.append(0, nbest.source_ids)
    source_probs, target_probs = lexicon.get_probabilities(source_ids_with_null[:, None], target_vocabulary)
    source_probs = source_probs[1:]
    counts_with_null = unigram_counts + (target_vocabulary == 0)
    source_log_probs = np.log(counts_with_null @ source_probs.T / (hypothesis_lengths[:, None] + 1)).sum(1)
    target_log_probs = unigram_counts @ np.log(target_probs.mean(0))
    translation_counts = unigram_counts @ (source_probs > _DELETION_PROBABILITY_THRESHOLD).T
    deletion_counts = (translation_counts == 0).sum(1)
    return [source_log_probs, target_log_probs, deletion_counts]
