"""Statistical machine translation: word alignment, phrase tables and a log-linear phrase-based decoder.

`Translator` and the fertility models of `Aligner` (IBM Models 3 to 5) require the `translation` extra.
"""

from dscrf_jax.translation._features import FEATURES
from dscrf_jax.translation._features import REORDERING_CONSTRAINTS as REORDERING_CONSTRAINTS
from dscrf_jax.translation._metrics import translation_scores
from dscrf_jax.translation._text import SentenceList as SentenceList
from dscrf_jax.translation._text import read_joined, read_parallel, split
from dscrf_jax.translation._translator import Translation, Translator
from dscrf_jax.translation.alignment import DECODING_METHODS as DECODING_METHODS
from dscrf_jax.translation.alignment import SYMMETRIZATION_HEURISTICS as SYMMETRIZATION_HEURISTICS
from dscrf_jax.translation.alignment import (
    Aligner,
    Gold,
    WordPairs,
    alignment_error,
    format_links,
    plot_alignment,
    read_links,
    symmetrise,
)
from dscrf_jax.translation.phrases import PhraseTable, phrase_table, read_table, write_table

__all__ = [
    "FEATURES",
    "Aligner",
    "Gold",
    "PhraseTable",
    "Translation",
    "Translator",
    "WordPairs",
    "alignment_error",
    "format_links",
    "phrase_table",
    "plot_alignment",
    "read_joined",
    "read_links",
    "read_parallel",
    "read_table",
    "split",
    "symmetrise",
    "translation_scores",
    "write_table",
]
