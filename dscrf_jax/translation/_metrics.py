"""Translation metrics: BLEU and TER by sacreBLEU, and a differentiable BLEU from n-gram statistics for tuning.

Reference: Papineni, Roukos, Ward and Zhu (2002), "BLEU: a Method for Automatic Evaluation of Machine Translation".
"""

from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from dscrf_jax.errors import InputError, import_optional
from dscrf_jax.translation._text import SentenceList, Sentences, normalize_sentences, split_parallel_text

MAX_NGRAM_ORDER = 4
BLEU_STATISTIC_COUNT = 2 * MAX_NGRAM_ORDER + 1

# The columns are the matching n-grams of each order, all n-grams of each order, and the length of the reference.
BleuStatistics = Float[np.ndarray, "hypotheses 9"]

_BLEU_SMOOTHING = 0.01  # Keeps the logarithm finite, so that a text with no matching 4-gram can be tuned on.


def translation_scores(translations: Sentences, references: Sentences) -> dict[str, float]:
    """Scores translations against references with sacreBLEU.

    Words are compared in NFC. Nothing is tokenised or lower-cased.

    Args:
        translations: The sentences to score. Each is a list of words or a space-separated string.
        references: One reference per translation.

    Returns:
        The corpus-level `bleu` and `ter` (translation edit rate), in percent.

    Raises:
        InputError: There are no sentences, or the two counts differ.
    """
    translations, references = split_parallel_text(translations, references)
    translation_lines = _join_normalized_words(translations)
    reference_lines = _join_normalized_words(references)
    if not translation_lines:
        raise InputError("there are no sentences to score")
    sacrebleu_metrics = import_optional("sacrebleu.metrics", "translation")
    metrics_by_name = {
        "bleu": sacrebleu_metrics.BLEU(tokenize="none", force=True),
        "ter": sacrebleu_metrics.TER(case_sensitive=True),
    }
    return {
        metric_name: float(metric.corpus_score(translation_lines, [reference_lines]).score)
        for metric_name, metric in metrics_by_name.items()
    }


def _join_normalized_words(sentences: SentenceList) -> list[str]:
    return [" ".join(words) for words in normalize_sentences(sentences)]


def count_ngrams(sentences: Int[np.ndarray, "sentences max_length"]) -> Iterator[Int[np.ndarray, "sentences _ngrams"]]:
    """Yields a count matrix for each order, with one column per n-gram that occurs. Word ID 0 is padding."""
    word_id_count = np.int64(sentences.max() + 2)  # Includes -1, the ID of an unknown word.
    sentence_indices = np.arange(len(sentences))[:, None]
    ngram_ids = np.zeros(sentences.shape, np.int64)
    for history_length in range(MAX_NGRAM_ORDER):
        final_word_ids = sentences[:, history_length:]
        history_ids = ngram_ids[:, : final_word_ids.shape[1]]
        ngram_keys, ngram_ids = np.unique(history_ids * word_id_count + final_word_ids, return_inverse=True)
        flat_indices = (sentence_indices * len(ngram_keys) + ngram_ids)[final_word_ids != 0]
        ngram_counts = np.bincount(flat_indices, minlength=len(sentences) * len(ngram_keys))
        yield ngram_counts.reshape(len(sentences), -1)


def compute_bleu_statistics(
    hypotheses: Int[np.ndarray, "hypotheses max_length"], reference: Int[np.ndarray, " reference_length"]
) -> BleuStatistics:
    """Computes the sufficient statistics of BLEU for the zero-padded hypotheses of one sentence."""
    hypothesis_count, max_length = hypotheses.shape
    padded_sentences = np.zeros((1 + hypothesis_count, max(max_length, len(reference))), np.int64)
    padded_sentences[0, : len(reference)] = reference
    padded_sentences[1:, :max_length] = hypotheses
    counts_by_order = list(count_ngrams(padded_sentences))
    match_counts = [np.minimum(counts[1:], counts[0]).sum(1) for counts in counts_by_order]
    total_counts = [counts[1:].sum(1) for counts in counts_by_order]
    reference_lengths = np.full(hypothesis_count, len(reference))
    return np.column_stack([*match_counts, *total_counts, reference_lengths]).astype(np.float32)


def compute_log_bleu(statistics: Float[Array | np.ndarray, " 9"]) -> Float[Array, ""]:
    """Computes the logarithm of smoothed BLEU from statistics that are summed over a corpus."""
    match_counts = statistics[:MAX_NGRAM_ORDER] + _BLEU_SMOOTHING
    total_counts = statistics[MAX_NGRAM_ORDER:-1] + _BLEU_SMOOTHING
    mean_log_precision = jnp.log(match_counts / total_counts).mean()
    reference_length = statistics[-1]
    hypothesis_length = statistics[MAX_NGRAM_ORDER] + _BLEU_SMOOTHING
    log_brevity_penalty = jnp.minimum(0, 1 - reference_length / hypothesis_length)
    return mean_log_precision + log_brevity_penalty
