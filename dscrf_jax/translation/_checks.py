"""Checks of a parallel text: sentence pairs that are skipped, and languages that do not match a model."""

import itertools
from collections.abc import Callable, Container, Iterator, Sequence

from dscrf_jax import ngram
from dscrf_jax.errors import DataWarning, InputError, format_location, warn
from dscrf_jax.translation._text import SentenceList

_SAMPLE_TOKEN_COUNT = 10_000
_MIN_SHARED_WORD_FRACTION = 0.1
_MIN_SWAPPED_WORDS = 10
_MIN_SWAPPED_WORD_RATIO = 4


def warn_skipped_pairs(source: SentenceList, target: SentenceList, max_length: int, message_predicate: str) -> None:
    """Issues one `DataWarning` for the pairs with one empty side, and one for those that are too long.

    Args:
        source: The source sentences, as lists of words.
        target: The target sentences, as lists of words.
        max_length: The maximum number of words on each side.
        message_predicate: The predicate of the message, such as "have no links".
    """
    pair_lengths = list(zip(map(len, source), map(len, target), strict=True))
    empty_pair_indices = [index for index, lengths in enumerate(pair_lengths) if min(lengths) == 0 < max(lengths)]
    too_long_indices = [index for index, lengths in enumerate(pair_lengths) if max(lengths) > max_length]
    indices_by_cause = {"an empty side": empty_pair_indices, f"over {max_length} words on a side": too_long_indices}
    for cause, skipped_indices in indices_by_cause.items():
        if skipped_indices:
            location = format_location(**source.get_location(skipped_indices[0]))
            warn(
                f"{len(skipped_indices):,} pair(s) with {cause} {message_predicate}; the first is {location}",
                DataWarning,
            )


def check_direction(
    source: SentenceList,
    target: SentenceList,
    vocabularies: Sequence[Container[str]],
    normalizers: Sequence[Callable[[str], str]] = (str, str),
    model_name: str = "the model",
) -> None:
    """Rejects a parallel text whose languages are swapped relative to a model.

    Args:
        source: The source sentences, as lists of words.
        target: The target sentences, as lists of words.
        vocabularies: The source and the target vocabulary of the model.
        normalizers: For each vocabulary, a function that converts a word to the form that it stores.
        model_name: How the message refers to the model.

    Raises:
        InputError: Far more words are only in the opposite vocabulary than only in the expected one.
    """
    matching_word_count = 0
    swapped_word_count = 0
    for side_index, sentences in enumerate((source, target)):
        opposite_side_index = 1 - side_index
        for word in set(_sample_tokens(sentences)):
            in_expected_vocabulary = normalizers[side_index](word) in vocabularies[side_index]
            in_opposite_vocabulary = normalizers[opposite_side_index](word) in vocabularies[opposite_side_index]
            if in_expected_vocabulary and not in_opposite_vocabulary:
                matching_word_count += 1
            elif in_opposite_vocabulary and not in_expected_vocabulary:
                swapped_word_count += 1
    if swapped_word_count >= max(_MIN_SWAPPED_WORDS, _MIN_SWAPPED_WORD_RATIO * matching_word_count):
        raise InputError(
            f"the source and the target are swapped: {swapped_word_count:,} of their words are only in the "
            f"opposite vocabulary of {model_name}, and {matching_word_count:,} only in the expected one",
            file=source.file,
        )


def check_language_model(model: ngram.Model, target: SentenceList) -> None:
    """Rejects a model that has almost none of the target text's words, unless the text has many of the model's."""
    sampled_words = [word for word in _sample_tokens(target) if isinstance(word, str) and any(map(str.isalpha, word))]
    shared_words = [word for word in sampled_words if model.word_index.find_word_id(word) >= 0]
    is_text_covered = len(shared_words) >= _MIN_SHARED_WORD_FRACTION * len(sampled_words)
    is_model_covered = len(set(shared_words)) >= _MIN_SHARED_WORD_FRACTION * len(model.words)
    if not is_text_covered and not is_model_covered:
        raise InputError(
            f"the language model has {len(shared_words):,} of the first {len(sampled_words):,} words of the "
            "target text; it must be of the target language, in the same case",
            file=target.file,
        )


def _sample_tokens(sentences: SentenceList) -> Iterator[str]:
    """Yields the tokens at the start of a text."""
    return itertools.islice(itertools.chain.from_iterable(sentences), _SAMPLE_TOKEN_COUNT)
