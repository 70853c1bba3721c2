"""Linear interpolation of language models."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float

from dscrf_jax import optim
from dscrf_jax.errors import InputError
from dscrf_jax.ngram._model import END, NEVER, Model, Sentences, build_trie, create_empty_model, normalize_backoffs
from dscrf_jax.ngram._word_index import WordIndex
from dscrf_jax.validation import check_argument

_EM_SETTINGS = optim.Rounds(delta=1e-12)


def interpolation_weights(models: Sequence[Model], held_out: Sentences) -> Float[np.ndarray, " models"]:
    """Estimates by EM the mixture weights that maximize the likelihood of held-out text.

    Args:
        models: The models to interpolate.
        held_out: Lists of words on which the models were not trained.

    Returns:
        One weight per model, for `mix`. The weights sum to 1.

    Raises:
        InputError: `models` or `held_out` is empty.
    """
    if not models or not len(held_out):
        raise InputError(
            f"interpolation needs at least one model and one held_out sentence, got {len(models)} and {len(held_out)}"
        )
    token_log_probs = np.stack([model.token_scores(held_out) for model in models], axis=1)
    # As in `mix`, a model gives no probability to a word that is only in the vocabularies of other models.
    tokens = [word for sentence in held_out for word in (*sentence, END)]
    is_in_vocabulary = np.array([_get_vocabulary_mask(model, tokens) for model in models]).T
    token_log_probs[~is_in_vocabulary & is_in_vocabulary.any(1, keepdims=True)] = NEVER
    token_probabilities = np.exp(token_log_probs[token_log_probs.max(1) > NEVER])

    def run_em_step(weights: np.ndarray) -> tuple[float, np.ndarray]:
        mixture_probabilities = token_probabilities @ weights
        loss = float(-np.log(mixture_probabilities).sum())
        return loss, weights * (token_probabilities / mixture_probabilities[:, None]).mean(0)

    uniform_weights = np.full(len(models), 1 / len(models))
    weights, _ = optim.iterate(run_em_step, uniform_weights, _EM_SETTINGS, "interpolating")
    return weights


def mix(models: Sequence[Model], weights: Sequence[float] | np.ndarray) -> Model:
    """Merges models into one back-off model by static linear interpolation.

    An n-gram that any model lists gets exactly `sum(weights[i] * p_i(word | history))`. The other n-grams back off,
    with weights that normalize each history.

    Args:
        models: The models to interpolate. Their orders and vocabularies may differ.
        weights: One non-negative weight per model, with a sum of 1.

    Returns:
        A model over the union of the vocabularies.

    Raises:
        InputError: `weights` has the wrong length, a negative value, or a sum other than 1.
    """
    model_weights = np.asarray(weights, float)
    is_distribution = (model_weights >= 0).all() and np.isclose(model_weights.sum(), 1)
    check_argument(
        model_weights.shape == (len(models),) and is_distribution,
        "weights",
        f"{len(models)} non-negative numbers, one per model, that sum to 1",
        model_weights.tolist(),
    )
    words = _merge_vocabularies(models)
    word_index = WordIndex(words)
    ngram_tables = []
    for model in models:
        merged_word_ids = np.array([word_index.find_word_id(word) for word in model.words])
        ngram_tables += [merged_word_ids[model.grams(ngram_length)] for ngram_length in range(1, model.order + 1)]
    trie_keys, _ = build_trie(len(words), ngram_tables)
    mixture = create_empty_model(words, trie_keys)
    for ngram_length, level in enumerate(mixture.levels, 1):
        ngrams = mixture.grams(ngram_length)
        probabilities = np.zeros(len(ngrams))
        for weight, model in zip(model_weights, models, strict=True):
            is_in_vocabulary = _get_vocabulary_mask(model, words)[ngrams[:, -1]]
            probabilities += weight * np.exp(model.conditional(model.ids(words)[ngrams])) * is_in_vocabulary
        mixture.log_probs[level] = np.log(np.maximum(probabilities, np.exp(NEVER)))
    normalize_backoffs(mixture)
    return mixture


def _merge_vocabularies(models: Sequence[Model]) -> tuple[str, ...]:
    merged_words: tuple[str, ...] = ()
    for model in models:
        word_index = WordIndex(merged_words)
        merged_words += tuple(word for word in model.words if word_index.find_word_id(word) < 0)
    return merged_words


def _get_vocabulary_mask(model: Model, words: Sequence[str]) -> Bool[np.ndarray, " words"]:
    """Returns whether each word is in the model's vocabulary."""
    return np.array([model.word_index.find_word_id(word) >= 0 for word in words])
