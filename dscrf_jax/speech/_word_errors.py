"""The word error rate (WER), with a bootstrap confidence interval."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from dscrf_jax.errors import InputError, import_optional
from dscrf_jax.speech._lexicon import Sentence, fold_word, split_words

_BOOTSTRAP_SAMPLE_COUNT = 1000
_EDIT_TYPES = ("substitute", "delete", "insert")  # As jiwer names them.


class WordErrors(NamedTuple):
    """The word errors of a test set.

    Attributes:
        wer: The word error rate in percent: `100 * (substitutions + deletions + insertions) / words`.
        interval: Half the width of the 95% confidence interval of `wer`, from a bootstrap over the utterances.
        words: The number of reference words.
        substitutions: The number of reference words that were replaced.
        deletions: The number of reference words that are missing.
        insertions: The number of extra words.
    """

    wer: float
    interval: float
    words: int
    substitutions: int
    deletions: int
    insertions: int


def word_errors(references: Sequence[Sentence], hypotheses: Sequence[Sentence]) -> WordErrors:
    """Computes the word error rate with jiwer, ignoring letter case and Unicode normal form.

    Args:
        references: The correct transcript of each utterance, as a string or a list of words.
        hypotheses: The recognized text of each utterance, in either form.

    Returns:
        The error rate, its confidence interval and the counts.

    Raises:
        InputError: The lists are empty or differ in length, or the references contain no word.

    Examples:
        >>> word_errors(["a b c d"], ["a x c"]).wer
        50.0
    """
    word_counts, edit_counts = count_edits(references, hypotheses)
    if not word_counts.any():
        raise InputError("the references have no words")
    error_counts = edit_counts.sum(1)
    rng = np.random.default_rng(0)
    bootstrap_rates = []
    for _ in range(_BOOTSTRAP_SAMPLE_COUNT):
        resampled_indices = rng.integers(len(word_counts), size=len(word_counts))
        bootstrap_rates.append(
            100 * error_counts[resampled_indices].sum() / max(word_counts[resampled_indices].sum(), 1)
        )
    substitutions, deletions, insertions = edit_counts.sum(0).tolist()
    return WordErrors(
        wer=float(100 * error_counts.sum() / word_counts.sum()),
        interval=float(np.ptp(np.quantile(bootstrap_rates, [0.025, 0.975])) / 2),
        words=int(word_counts.sum()),
        substitutions=substitutions,
        deletions=deletions,
        insertions=insertions,
    )


def count_edits(
    references: Sequence[Sentence], hypotheses: Sequence[Sentence]
) -> tuple[Int[np.ndarray, " utterances"], Int[np.ndarray, "utterances 3"]]:
    """Returns each utterance's number of reference words, and its substitutions, deletions and insertions."""
    if len(references) != len(hypotheses) or not len(references):
        raise InputError(
            f"references and hypotheses must have the same nonzero length, got {len(references)} and {len(hypotheses)}"
        )
    jiwer = import_optional("jiwer", "speech")
    word_alignment = jiwer.process_words(_fold_sentences(references), _fold_sentences(hypotheses))
    edit_counts = np.zeros((len(references), len(_EDIT_TYPES)), int)
    for utterance_edit_counts, chunks in zip(edit_counts, word_alignment.alignments, strict=True):
        for chunk in chunks:
            if chunk.type != "equal":
                edited_word_count = max(
                    chunk.ref_end_idx - chunk.ref_start_idx, chunk.hyp_end_idx - chunk.hyp_start_idx
                )
                utterance_edit_counts[_EDIT_TYPES.index(chunk.type)] += edited_word_count
    return np.array(list(map(len, word_alignment.references))), edit_counts


def _fold_sentences(sentences: Sequence[Sentence]) -> list[str]:
    return [fold_word(" ".join(split_words(sentence))) for sentence in sentences]
