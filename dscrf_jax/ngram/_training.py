"""N-gram counting, with modified Kneser-Ney smoothing or Good-Turing discounting and Katz back-off."""

from collections.abc import Iterable

import numpy as np
from jaxtyping import Float, Int

from dscrf_jax.errors import InputError
from dscrf_jax.ngram._model import (
    END,
    NEVER,
    ROOT,
    START,
    UNKNOWN,
    UNKNOWN_UPPERCASE,
    Model,
    Sentences,
    create_empty_model,
    join_sentences,
    normalize_backoffs,
)
from dscrf_jax.ngram._word_index import normalize_word
from dscrf_jax.validation import check_choice, check_integer

SMOOTHINGS = ("kneser-ney", "good-turing")
"""The values that `train` accepts for `smoothing`."""

# A trained vocabulary begins with these two words.
_START_ID = 0
_END_ID = 1
_KATZ_MAX_DISCOUNTED_COUNT = 5
_FALLBACK_DISCOUNTS = np.array([0, 0.5, 1, 1.5])  # By count, for a text that is too small to estimate discounts.


def train(
    sentences: Sentences, order: int = 3, smoothing: str = "kneser-ney", vocabulary: Iterable[str] | None = None
) -> Model:
    """Estimates a back-off n-gram model from text.

    Args:
        sentences: Lists of words, without `<s>` and `</s>`.
        order: The maximum n-gram length. The model's order is lower if no sentence is long enough.
        smoothing: `"kneser-ney"` for interpolated modified Kneser-Ney, or `"good-turing"` for Good-Turing discounting
            with Katz back-off.
        vocabulary: A closed vocabulary: exactly these words get probability, whether or not the text has them. Any
            other word in the text is an error, unless the vocabulary includes `<unk>`. None means the words of the text
            and `<unk>`.

    Returns:
        The model.

    Raises:
        InputError: An argument is invalid, `sentences` is empty, or a word is outside a closed vocabulary.

    References:
        Chen and Goodman (1998), "An Empirical Study of Smoothing Techniques for Language Modeling".

        Katz (1987), "Estimation of Probabilities from Sparse Data for the Language Model Component of a Speech
        Recognizer".

    Examples:
        >>> train([["a", "b"], ["a", "c"]], order=2)
        <2-gram model of 6 words and 11 n-grams>
    """
    check_choice("smoothing", smoothing, SMOOTHINGS)
    check_integer("order", order, 1)
    tokens = join_sentences(sentences)
    if not tokens:
        raise InputError("a language model needs at least one sentence")
    words = (START, END, *_select_spellings([UNKNOWN, *tokens] if vocabulary is None else vocabulary))
    token_ids = create_empty_model(words, np.arange(-1, len(words))).ids(tokens)
    if token_ids.min() < 0:
        token_index = int(token_ids.argmin())
        sentence_index = tokens[:token_index].count(START) - 1
        raise InputError(
            f"{tokens[token_index]!r} is not in the vocabulary", sequence_index=sentence_index, unit="sentence"
        )
    trie_keys, ngram_counts = _count_ngrams(token_ids, len(words), order)
    model = create_empty_model(words, trie_keys)
    if smoothing == "kneser-ney":
        _fit_kneser_ney(model, ngram_counts)
    else:
        _fit_katz(model, ngram_counts)
    return model


def _select_spellings(words: Iterable[str]) -> list[str]:
    """Returns one spelling per word, sorted by NFC form: the NFC form if it occurs, and otherwise the first."""
    spelling_by_normal_form: dict[str, str] = {}
    for word in dict.fromkeys(words):
        normal_form = UNKNOWN if word == UNKNOWN_UPPERCASE else normalize_word(word)
        if normal_form not in spelling_by_normal_form or word == normal_form:
            spelling_by_normal_form[normal_form] = word
    return [
        spelling_by_normal_form[normal_form] for normal_form in sorted(spelling_by_normal_form.keys() - {START, END})
    ]


def _count_ngrams(
    token_ids: Int[np.ndarray, " tokens"], vocabulary_size: int, order: int
) -> tuple[Int[np.ndarray, " nodes"], Int[np.ndarray, " nodes"]]:
    """Returns the trie key and the count of each n-gram."""
    level_keys = [np.arange(-1, vocabulary_size)]
    level_counts = [np.bincount(1 + token_ids[token_ids != _START_ID], minlength=vocabulary_size + 1)]
    # The last position and the node of each n-gram occurrence of the current length.
    end_positions = np.arange(len(token_ids))
    occurrence_nodes = 1 + token_ids
    while len(level_keys) < order:
        is_extensible = token_ids[end_positions] != _END_ID
        if not is_extensible.any():
            break
        end_positions = end_positions[is_extensible] + 1
        occurrence_keys = occurrence_nodes[is_extensible] * vocabulary_size + token_ids[end_positions]
        keys, occurrence_nodes, counts = np.unique(occurrence_keys, return_inverse=True, return_counts=True)
        occurrence_nodes += sum(map(len, level_keys))
        level_keys.append(keys)
        level_counts.append(counts)
    return np.concatenate(level_keys), np.concatenate(level_counts)


def _fit_kneser_ney(model: Model, ngram_counts: Int[np.ndarray, " nodes"]) -> None:
    """Sets the model's probabilities and back-off weights in place."""
    continuation_counts = np.bincount(model.suffix_nodes, minlength=len(ngram_counts))
    # No word precedes an n-gram of the highest order or one that begins with <s>, so those keep their raw counts.
    ngram_counts = np.where(continuation_counts > 0, continuation_counts, ngram_counts)
    probabilities = np.full(len(ngram_counts), 1 / (len(model.words) - 1))
    for level in model.levels:
        level_counts = ngram_counts[level]
        history_nodes = model.history_nodes[level]
        discounts = _estimate_kneser_ney_discounts(level_counts)[np.minimum(level_counts, 3)]
        history_counts = _sum_by_history(level_counts, history_nodes)
        history_discounts = _sum_by_history(discounts, history_nodes)
        lower_order_probabilities = probabilities[model.suffix_nodes[level]]
        smoothed_counts = level_counts - discounts + history_discounts * lower_order_probabilities
        probabilities[level] = smoothed_counts / history_counts
        model.backoffs[history_nodes] = np.log(history_discounts / history_counts)
    _set_probabilities(model, probabilities)


def _estimate_kneser_ney_discounts(ngram_counts: Int[np.ndarray, " ngrams"]) -> Float[np.ndarray, " 4"]:
    """Returns the discounts for counts of 0, 1, 2, and 3 or more.

    With `n[k]` n-grams of count `k`, they are `k - (k + 1) * n[1] / (n[1] + 2 * n[2]) * n[k + 1] / n[k]`.
    """
    count_of_counts = np.bincount(ngram_counts, minlength=5)
    if not count_of_counts[1:5].all():
        return _FALLBACK_DISCOUNTS
    count_values = np.arange(1, 4)
    singleton_count, doubleton_count = count_of_counts[1:3]
    discount_factors = (count_values + 1) * singleton_count / (singleton_count + 2 * doubleton_count)
    discounts = count_values - discount_factors * count_of_counts[count_values + 1] / count_of_counts[count_values]
    return np.append(0, discounts) if (discounts > 0).all() else _FALLBACK_DISCOUNTS


def _fit_katz(model: Model, ngram_counts: Int[np.ndarray, " nodes"]) -> None:
    """Sets the model's probabilities and back-off weights in place."""
    probabilities = np.ones(len(ngram_counts))
    for level in model.levels:
        level_counts = ngram_counts[level]
        history_nodes = model.history_nodes[level]
        discounted_counts = _discount_good_turing(level_counts)
        history_counts = _sum_by_history(level_counts, history_nodes)
        history_discounts = _sum_by_history(level_counts - discounted_counts, history_nodes)
        # A history with no discounted count gets one extra count, which leaves probability for unseen words.
        probabilities[level] = discounted_counts / (history_counts + (history_discounts == 0))
    unigram_probabilities = probabilities[1 + _END_ID : 1 + len(model.words)]  # A view, without <s>.
    unigram_probabilities += (1 - unigram_probabilities.sum()) / len(unigram_probabilities)
    _set_probabilities(model, probabilities)
    normalize_backoffs(model)


def _discount_good_turing(ngram_counts: Int[np.ndarray, " ngrams"]) -> Float[np.ndarray, " ngrams"]:
    """Discounts the counts up to the largest cutoff for which every Katz discount ratio is between 0 and 1."""
    count_of_counts = np.bincount(ngram_counts, minlength=_KATZ_MAX_DISCOUNTED_COUNT + 2)
    for cutoff in range(_KATZ_MAX_DISCOUNTED_COUNT, 1, -1):
        if not count_of_counts[1 : cutoff + 2].all():
            continue
        cutoff_correction = (cutoff + 1) * count_of_counts[cutoff + 1] / count_of_counts[1]
        if cutoff_correction >= 1:
            continue
        count_values = np.arange(1, cutoff + 1)
        good_turing_ratios = (
            (count_values + 1) * count_of_counts[count_values + 1] / (count_values * count_of_counts[count_values])
        )
        katz_ratios = (good_turing_ratios - cutoff_correction) / (1 - cutoff_correction)
        if ((katz_ratios > 0) & (katz_ratios < 1)).all():
            return ngram_counts * np.concatenate([[1], katz_ratios, [1]])[np.minimum(ngram_counts, cutoff + 1)]
    return ngram_counts - _FALLBACK_DISCOUNTS[np.minimum(ngram_counts, 1)]


def _sum_by_history(
    ngram_values: np.ndarray, history_nodes: Int[np.ndarray, " ngrams"]
) -> Float[np.ndarray, " ngrams"]:
    """Returns for each n-gram the sum of `ngram_values` over all n-grams with the same history."""
    return np.bincount(history_nodes, ngram_values)[history_nodes]


def _set_probabilities(model: Model, probabilities: Float[np.ndarray, " nodes"]) -> None:
    start_node = 1 + _START_ID
    model.log_probs[start_node] = NEVER
    model.log_probs[start_node + 1 :] = np.log(probabilities[start_node + 1 :])
    model.backoffs[ROOT] = 0
