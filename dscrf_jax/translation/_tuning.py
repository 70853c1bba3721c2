"""Tunes the weights of the log-linear model for BLEU on a development set.

The outer loop is that of minimum error rate training (MERT): decode, merge the N-best lists with those of earlier
rounds, and optimise the weights on the merged lists. In place of MERT's line searches, L-BFGS maximises the BLEU of the
expected n-gram statistics under the model's posterior, which is differentiable.

Reference for the outer loop: Och (2003), "Minimum Error Rate Training in Statistical Machine Translation".
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from dscrf_jax import limits, optim
from dscrf_jax.batching import round_up
from dscrf_jax.translation._features import RESCORING_FEATURES, NBestList, compute_rescoring_features
from dscrf_jax.translation._metrics import BLEU_STATISTIC_COUNT, BleuStatistics, compute_log_bleu
from dscrf_jax.translation._text import map_sentences
from dscrf_jax.translation.phrases import Ibm1Lexicon

FeatureWeights = Float[np.ndarray, " features"]
FeatureMask = Bool[np.ndarray, " features"]

_L2_PENALTY = 2e-4  # On the weights of the standardised features. It keeps the posteriors from becoming peaked.
_MIN_FEATURE_STD = 1e-3
_HYPOTHESIS_COUNT_MULTIPLE = 256  # Limits the number of compiled shapes.
_BYTES_PER_VALUE = 12  # Up to three float32 copies exist at once.
_LBFGS_SETTINGS = optim.Lbfgs(max_iterations=100, period=5)


class ScoredNBestList(NamedTuple):
    """The hypotheses for a development sentence, with their BLEU statistics against its reference."""

    nbest: NBestList
    statistics: BleuStatistics


class TuningRound(NamedTuple):
    """The decoder weights of one round, and the lists that they gave."""

    weights: FeatureWeights
    scored_lists: list[ScoredNBestList]


class _NBestBatch(NamedTuple):
    """The padded N-best lists of all sentences.

    Attributes:
        features: The standardised features. Those whose weight is fixed are zero.
        fixed_scores: The score of the features whose weight is fixed. It is `-inf` in the padding.
        statistics: The BLEU statistics.
    """

    features: Float[Array | np.ndarray, "features sentences hypotheses"]
    fixed_scores: Float[Array | np.ndarray, "sentences hypotheses"]
    statistics: Float[Array | np.ndarray, "9 sentences hypotheses"]


class _NBestPool:
    """The distinct hypotheses of each sentence from all rounds so far, as rows of features and BLEU statistics."""

    def __init__(self, sentence_count: int, feature_count: int) -> None:
        self._feature_count = feature_count
        self._column_count = feature_count + BLEU_STATISTIC_COUNT
        self._rows_by_sentence = [np.zeros((0, self._column_count), np.float32)] * sentence_count

    def add_hypotheses(
        self, sentence_index: int, features: Float[np.ndarray, "hypotheses features"], statistics: BleuStatistics
    ) -> None:
        """Merges an N-best list into the pool. Rows are compared as bytes, after rounding the features."""
        rounded_features = features.round(3) + 0  # Adding 0 converts -0.0 to 0.0.
        new_rows = np.hstack([rounded_features, statistics])
        merged_rows = np.vstack([self._rows_by_sentence[sentence_index], new_rows], dtype=np.float32)
        _, distinct_indices = np.unique(merged_rows.view(f"V{merged_rows[0].nbytes}"), return_index=True)
        self._rows_by_sentence[sentence_index] = merged_rows[distinct_indices]

    def optimize_weights(self, initial_weights: FeatureWeights, is_trainable: FeatureMask) -> FeatureWeights:
        """Maximises expected BLEU. A weight is unchanged if it is not trainable or its feature does not vary."""
        list_sizes = np.array(list(map(len, self._rows_by_sentence)))
        padded_rows, hypothesis_mask = self._pad_lists(list_sizes)
        features = padded_rows[..., : self._feature_count]
        bleu_statistics = padded_rows[..., self._feature_count :]

        # The posterior depends only on differences within a list, so each list is centred separately.
        features -= features.sum(1, keepdims=True) / list_sizes[:, None, None] * hypothesis_mask[..., None]
        feature_stds = np.sqrt(np.einsum("snf,snf->f", features, features) / list_sizes.sum())
        is_trainable = is_trainable & (feature_stds > _MIN_FEATURE_STD)
        # Without this floor, a feature that rarely varies could get a very large weight at almost no penalty.
        feature_stds = np.maximum(feature_stds, 1)
        feature_scales = is_trainable / feature_stds

        fixed_weights = np.where(is_trainable, 0, initial_weights).astype(np.float32)
        batch = _NBestBatch(
            features=(features * feature_scales.astype(np.float32)).transpose(2, 0, 1),
            fixed_scores=np.where(hypothesis_mask, features @ fixed_weights, -np.inf),
            statistics=bleu_statistics.transpose(2, 0, 1),
        )
        scaled_weights = (initial_weights * feature_stds * is_trainable).astype(np.float32)
        scaled_weights, _ = optim.minimize(
            _compute_risk, scaled_weights, jax.device_put(batch), settings=_LBFGS_SETTINGS
        )
        return np.where(is_trainable, np.asarray(scaled_weights) * feature_scales, initial_weights)

    def _pad_lists(
        self, list_sizes: np.ndarray
    ) -> tuple[Float[np.ndarray, "sentences hypotheses columns"], Bool[np.ndarray, "sentences hypotheses"]]:
        """Returns the rows of all sentences in one zero-padded array, and the mask of the real rows."""
        padded_list_size = round_up(list_sizes.max(), _HYPOTHESIS_COUNT_MULTIPLE)
        padded_shape = (len(list_sizes), padded_list_size, self._column_count)
        limits.check_memory(_BYTES_PER_VALUE * math.prod(padded_shape), "tuning", "use fewer development sentences")
        hypothesis_mask = np.arange(padded_list_size) < list_sizes[:, None]
        padded_rows = np.zeros(padded_shape, np.float32)
        padded_rows[hypothesis_mask] = np.concatenate(self._rows_by_sentence)
        return padded_rows, hypothesis_mask


def _compute_risk(weights: Float[Array, " features"], batch: _NBestBatch) -> Float[Array, ""]:
    """Returns the L2 penalty minus the log BLEU of the expected statistics."""
    hypothesis_scores = jnp.tensordot(weights, batch.features, 1, precision="highest") + batch.fixed_scores
    expected_statistics = (batch.statistics * jax.nn.softmax(hypothesis_scores)).sum(2).sum(1)
    return _L2_PENALTY * weights @ weights - compute_log_bleu(expected_statistics)


def tune_decoder_weights(
    decode_dev_sentence: Callable[[int, FeatureWeights], ScoredNBestList],
    sentence_count: int,
    initial_weights: FeatureWeights,
    is_trainable: FeatureMask,
    round_count: int,
) -> tuple[TuningRound, list[float]]:
    """Alternates between decoding the development set and optimising the weights.

    Args:
        decode_dev_sentence: Decodes the development sentence with an index. It is called from several threads.
        sentence_count: The number of development sentences.
        initial_weights: The decoder weights of the first round.
        is_trainable: Which weights may change.
        round_count: The number of times that the development set is decoded.

    Returns:
        The last round with the highest BLEU, and the BLEU of every round in percent.
    """
    nbest_pool = _NBestPool(sentence_count, len(initial_weights))

    def run_round(previous_round: TuningRound, round_number: int) -> tuple[TuningRound, optim.Metrics]:
        weights = previous_round.weights
        if round_number > 1:
            weights = nbest_pool.optimize_weights(weights, is_trainable)

        def decode_and_pool_sentence(sentence_index: int) -> ScoredNBestList:
            scored_list = decode_dev_sentence(sentence_index, weights)
            nbest_pool.add_hypotheses(sentence_index, scored_list.nbest.features, scored_list.statistics)
            return scored_list

        scored_lists = map_sentences(decode_and_pool_sentence, range(sentence_count), f"round {round_number}")
        top_hypothesis_statistics = np.sum([scored_list.statistics[0] for scored_list in scored_lists], 0)
        bleu = 100 * float(np.exp(compute_log_bleu(top_hypothesis_statistics)))
        return TuningRound(weights, scored_lists), {"dev_bleu": bleu}

    best_round, loop_result = optim.run_loop(
        run_round,
        TuningRound(initial_weights, scored_lists=[]),
        description="tuning",
        unit="rounds",
        max_iterations=round_count,
        best_key=lambda round_metrics: -round_metrics["dev_bleu"],
    )
    return best_round, [round_metrics["dev_bleu"] for round_metrics in loop_result.history]


def tune_rescoring_weights(
    tuning_round: TuningRound, is_trainable: Bool[np.ndarray, " rescoring_features"], lexicon: Ibm1Lexicon
) -> Float[np.ndarray, " all_features"]:
    """Returns weights for all `FEATURES`, tuned on the lists of one round.

    The decoder score is a single feature here, because tuning all its weights again would overfit the short lists.
    """
    decoder_weights = tuning_round.weights
    rescoring_weights = np.append(1.0, np.zeros(len(RESCORING_FEATURES)))
    if is_trainable.any():
        nbest_pool = _NBestPool(len(tuning_round.scored_lists), len(rescoring_weights))
        for sentence_index, (nbest, statistics) in enumerate(tuning_round.scored_lists):
            decoder_scores = nbest.features @ decoder_weights
            rescoring_features = compute_rescoring_features(nbest, decoder_weights, lexicon)
            nbest_pool.add_hypotheses(sentence_index, np.column_stack([decoder_scores, rescoring_features]), statistics)
        rescoring_weights = nbest_pool.optimize_weights(rescoring_weights, np.append(True, is_trainable))
    return np.append(rescoring_weights[0] * decoder_weights, rescoring_weights[1:])
